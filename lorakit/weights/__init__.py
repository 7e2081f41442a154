"""Pretrained models, models on meta, and streaming weights into them."""
