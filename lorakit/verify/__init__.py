"""One process against the ranks."""
