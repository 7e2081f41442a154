from task_fixtures import build, cache_folder, tiny  # noqa: F401
