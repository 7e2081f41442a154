"""Pretrained models, models on the meta device, loading weights, and 4-bit storage."""
