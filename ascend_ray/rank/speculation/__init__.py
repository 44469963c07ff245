"""Guessing tokens, and verifying the guesses."""
