"""Tables to figures to widgets. Knows nothing of ranks."""
