"""Conversations: reading messages, and writing them in a model's chat template."""
