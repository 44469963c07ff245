"""Writes quantised checkpoints."""
