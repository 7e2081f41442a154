"""Layouts, and everything that differs between them."""
