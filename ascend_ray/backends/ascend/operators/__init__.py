"""Each operator's fused forms, and its rows of the table."""
