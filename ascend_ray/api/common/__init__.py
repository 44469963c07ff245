"""What the dialects share: fields, and their translation for the gateway."""
