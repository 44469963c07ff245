"""Tokenizers, chat templates and detokenising."""
