"""Adapters and models in other tools' files."""
