"""Requests that do not generate from a prompt: pooling and transcription."""
