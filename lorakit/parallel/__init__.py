"""Spreading a model over ranks: layouts, DDP, FSDP2, tensor parallelism, gradient sync and precision."""
