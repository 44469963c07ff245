"""Runs OpenAI batch files."""
