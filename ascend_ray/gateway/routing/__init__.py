"""Which replica runs a sequence, and what happens when it fails."""
