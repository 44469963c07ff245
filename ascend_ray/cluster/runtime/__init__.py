"""The Ray to run on, and what we use of its insides."""
