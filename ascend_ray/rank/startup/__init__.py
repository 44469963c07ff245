"""Takes a rank from its settings to ready."""
