"""Tasks in which a language model reads and writes text."""
