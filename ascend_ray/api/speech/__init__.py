"""Transcription and translation."""
