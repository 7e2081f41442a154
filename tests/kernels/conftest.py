import pytest
from task_fixtures import build, cache_folder, tiny  # noqa: F401

from lorakit import kernels


@pytest.fixture(autouse=True)
def fast_paths_for_tiny_models(monkeypatch):
    monkeypatch.setattr(kernels, "_SMALLEST_MODEL", 0)
