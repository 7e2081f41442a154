"""Streamed weights, EMA and checkpoints."""
