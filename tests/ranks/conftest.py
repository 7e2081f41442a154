from rank_fixtures import kernel, ranks, three_ranks  # noqa: F401
