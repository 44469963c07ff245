"""Text in and out: templates, tokens, stop strings, and the link to engines."""
