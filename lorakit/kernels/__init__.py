"""Fast paths for language models. Each gives the same result as a plain twin."""
