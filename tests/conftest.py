import functools
import gc
import os
from pathlib import Path

import pytest
import torch
from tiny_models import tiny_model

import lorakit as lk
from lorakit.ranks import forkserver, pool

# Most tests need these on their ranks. In the fork server they are imported once, and never collected.
PRELOADED = (
    "lorakit.api.trainer",
    "lorakit.api.verify",
    "lorakit.storage.save_load",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.llama.modeling_llama",
)


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs two GPUs; `make test-gpu` brings pretend ones")
    forkserver.preload(PRELOADED)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What the test files import lives to the end, so the garbage collector needn't look at it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs: `make test-gpu` brings pretend ones")


def pytest_runtest_teardown(nextitem):
    # The lessons come last and start their own ranks, and gloo's threads poll even while a rank is idle.
    if nextitem is not None and nextitem.path.suffix == ".ipynb":
        lk.shutdown()


@pytest.fixture(scope="module", autouse=True)
def freeze_imports_on_warm_ranks():
    """A rank collects garbage after every job, which takes ten times as long once it has imported PEFT."""
    yield
    for ranks in list(pool._warm.values()):
        if ranks.device == "cpu" and not (ranks.closed or ranks.is_busy):
            ranks.run(gc.freeze)


@pytest.fixture(scope="session", autouse=True)
def own_token_cache(tmp_path_factory):
    os.environ["LORAKIT_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def ranks_of():
    """Warm CPU ranks by their number: the same ones that `lk.train` and `lk.launch` use."""
    yield lambda count: pool.warm_ranks(count, "cpu")
    lk.shutdown()


@pytest.fixture(scope="session")
def gpu_ranks_of():
    """Warm GPU ranks by their number, for tests that are marked `gpu`."""

    def ranks(count):
        if count > torch.cuda.device_count():
            pytest.skip(f"needs {count} GPUs")
        return pool.warm_ranks(count, "cuda")

    yield ranks
    lk.shutdown()


@pytest.fixture
def pretend():
    """The pretend GPU's counters, for a test that a real one can't run."""
    return pytest.importorskip("pretend_cuda", reason="reads the pretend GPU's counters")


@pytest.fixture
def two_ranks(ranks_of):
    return ranks_of(2)


@pytest.fixture(scope="session")
def real_data():
    """The folder with gsm8k/ and banking77/."""
    folder = Path(os.environ.get("LORAKIT_REAL_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not (folder / "gsm8k").is_dir():
        pytest.skip("set LORAKIT_REAL_DATA to a folder with gsm8k/ and banking77/")
    return folder


@pytest.fixture
def train(tmp_path):
    def run(experiment, name="run", **options):
        return lk.train(experiment, tmp_path / name, device="cpu", **options)

    return run


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny(family, **settings)` is the folder of a small model."""
    return functools.cache(
        lambda family, **settings: tiny_model(family, tmp_path_factory.mktemp(family), **settings)
    )


@pytest.fixture(scope="session")
def tiny_pipelines(tmp_path_factory):
    """`tiny_pipelines(name)` is the folder of a small diffusers pipeline."""
    from tiny_pipelines import tiny_pipeline

    return functools.cache(lambda name: tiny_pipeline(name, tmp_path_factory.mktemp(name)))
