"""Structured output: from a schema or a pattern to a checked grammar."""
