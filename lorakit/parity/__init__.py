"""How `verify` observes training and compares the ranks with one process."""
