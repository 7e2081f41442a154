"""State on disk: `lk.save`'s format and a run's, over one sealed folder."""
