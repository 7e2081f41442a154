"""Data sources, and one file per task: rows to batches to loss and metrics."""
