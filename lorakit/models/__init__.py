"""Pretrained checkpoints, models on meta, streaming weights in, and 4-bit storage."""
