"""Everything that uses Ray. `deploy` and `drain_node` are public."""
