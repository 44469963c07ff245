"""A group that several commands form. Each starts its own ranks, and the head also runs the engine."""
