"""Sockets, and the framing of messages on them."""
