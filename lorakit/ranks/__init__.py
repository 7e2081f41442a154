"""Worker processes and their jobs. Knows nothing of training."""
