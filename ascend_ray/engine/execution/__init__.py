"""How steps reach the ranks."""
