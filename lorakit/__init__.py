"""Distributed LoRA experiments from a notebook cell. Only the names in `__all__` are public."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lorakit.adapters.config import LoRA
    from lorakit.adapters.inject import inject
    from lorakit.adapters.merge import merge
    from lorakit.adapters.peft_files import load_adapter, save_adapter
    from lorakit.embedded import bundled
    from lorakit.errors import (
        CheckpointError,
        ConfigError,
        DataError,
        LorakitError,
        MissingKeyError,
        RankError,
    )
    from lorakit.experiments.plan import plan
    from lorakit.experiments.run import Run
    from lorakit.experiments.shards import shards
    from lorakit.experiments.sweep import compare, sweep
    from lorakit.experiments.train import train
    from lorakit.experiments.verify import Parity, verify
    from lorakit.parallel.gradients import clip_gradients, no_sync, sync_gradients
    from lorakit.parallel.layout import Layout
    from lorakit.parallel.loader import loader
    from lorakit.parallel.parallelize import parallelize
    from lorakit.parallel.process import device, rank, world_size
    from lorakit.parallel.scaler import GradScaler
    from lorakit.ranks.magic import fetch, load_ipython_extension
    from lorakit.ranks.pool import Ranks
    from lorakit.ranks.warm import launch, shutdown
    from lorakit.records.recorder import record
    from lorakit.state.checkpoint import consolidate, load, save
    from lorakit.state.ema import EMA
    from lorakit.state.empty import empty_model, init_weights
    from lorakit.state.posthoc import PostHoc
    from lorakit.state.pretrained import Pretrained
    from lorakit.state.weights import load_weights
    from lorakit.tasks.data import Data
    from lorakit.training.experiment import Experiment

__version__ = "0.1.0"

# Each name is imported on first use, so `import lorakit` costs nothing.
_HOMES = {
    "adapters.config": "LoRA",
    "adapters.inject": "inject",
    "adapters.merge": "merge",
    "adapters.peft_files": "load_adapter save_adapter",
    "embedded": "bundled",
    "errors": "CheckpointError ConfigError DataError LorakitError MissingKeyError RankError",
    "experiments.plan": "plan",
    "experiments.run": "Run",
    "experiments.shards": "shards",
    "experiments.sweep": "compare sweep",
    "experiments.train": "train",
    "experiments.verify": "Parity verify",
    "parallel.gradients": "clip_gradients no_sync sync_gradients",
    "parallel.layout": "Layout",
    "parallel.loader": "loader",
    "parallel.parallelize": "parallelize",
    "parallel.process": "device rank world_size",
    "parallel.scaler": "GradScaler",
    "ranks.magic": "fetch load_ipython_extension",
    "ranks.pool": "Ranks",
    "ranks.warm": "launch shutdown",
    "records.recorder": "record",
    "state.checkpoint": "consolidate load save",
    "state.ema": "EMA",
    "state.empty": "empty_model init_weights",
    "state.posthoc": "PostHoc",
    "state.pretrained": "Pretrained",
    "state.weights": "load_weights",
    "tasks.data": "Data",
    "training.experiment": "Experiment",
}
_HOME_OF = {name: module for module, names in _HOMES.items() for name in names.split()}
__all__ = sorted(_HOME_OF.keys() - {"load_ipython_extension"})


def __getattr__(name: str) -> Any:
    if name not in _HOME_OF:
        raise AttributeError(f"module 'lorakit' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"lorakit.{_HOME_OF[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
