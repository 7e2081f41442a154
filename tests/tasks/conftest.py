from task_fixtures import build, cache_folder, never_gathered, tiny  # noqa: F401
