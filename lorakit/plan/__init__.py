"""Memory and traffic, predicted with no weights and no ranks."""
