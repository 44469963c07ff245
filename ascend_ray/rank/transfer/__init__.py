"""Moves caches from the ranks of a prefill replica to those of a decode replica, beside the steps."""
