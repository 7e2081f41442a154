"""One file per task: a row's tokens, their batch, its loss and metrics."""
