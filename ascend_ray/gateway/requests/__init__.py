"""A request, from its options to its last output."""
