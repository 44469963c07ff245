"""Gateways and engines as a Ray Serve application."""
