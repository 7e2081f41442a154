"""Views turn a run folder into tables, figures and widgets. They know nothing of ranks."""
