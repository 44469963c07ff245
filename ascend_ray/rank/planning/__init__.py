"""What a model needs, worked out before any memory is spent on it."""
