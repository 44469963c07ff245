"""The books of the cache: who holds which page, and which prefixes can be found."""
