"""Worker processes, jobs and the cell magic. Knows nothing of training."""
