"""Predictions of memory, traffic and time."""
