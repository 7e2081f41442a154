import functools

import pytest
from tiny_models import tiny_model

import lorakit as lk


@pytest.fixture
def train(tmp_path):
    def run(experiment, name="run", **options):
        return lk.train(experiment, tmp_path / name, device="cpu", **options)

    return run


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return functools.cache(lambda family: tiny_model(family, tmp_path_factory.mktemp(family)))
