"""Fixtures for the tests of tasks and of data."""

import functools
from unittest.mock import patch

import pytest
import torch
from tiny_models import tiny_model

import lorakit as lk
from lorakit.engine.build import configure
from lorakit.parallel import process


@pytest.fixture(autouse=True)
def cache_folder(tmp_path, monkeypatch):
    """An empty cache for each test."""
    monkeypatch.setenv("LORAKIT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "data"


@pytest.fixture
def never_gathered(two_ranks):
    """Two ranks that have no room to keep a whole model gathered."""

    def leave_no_room():
        process.no_room = patch.object(process, "free_bytes", lambda: 0)
        process.no_room.start()

    two_ranks.run(leave_no_room)
    yield
    two_ranks.run(lambda: vars(process).pop("no_room").stop())


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny(family, **settings)` is a `Pretrained`."""

    @functools.cache
    def make(family, **settings):
        return lk.Pretrained(tiny_model(family, tmp_path_factory.mktemp(family), **settings))

    return make


@pytest.fixture(scope="session")
def build():
    """`build(task, pretrained)` is the model for a task, as plain transformers loads it."""
    import transformers

    def load(task, pretrained):
        config = pretrained.load_config()
        configure(config, task.objective.spec)
        torch.manual_seed(0)
        auto_class = getattr(transformers, task.objective.spec.auto_class)
        return auto_class.from_pretrained(pretrained.name, config=config, dtype=torch.float32)

    return load
