"""Predictions of memory, traffic and time, computed from a model on the meta device."""
