"""Distributed LoRA experiments from a notebook cell. Only the names in `__all__` are public."""

import os
import sys
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lorakit.checkpoint.save_load import consolidate, load, save
    from lorakit.data.data import Data
    from lorakit.ema.ema import EMA
    from lorakit.ema.posthoc import PostHoc
    from lorakit.errors import (
        CheckpointError,
        ConfigError,
        DataError,
        LorakitError,
        MissingKeyError,
        RankError,
    )
    from lorakit.files import bundled
    from lorakit.lora.config import LoRA
    from lorakit.lora.inject import inject
    from lorakit.lora.merge import merge
    from lorakit.lora.peft_files import load_adapter, save_adapter
    from lorakit.lora.switch import without_adapters
    from lorakit.notebook.magic import fetch, load_ipython_extension
    from lorakit.parallel.gradients import clip_gradients, no_sync, sync_gradients
    from lorakit.parallel.layout import Layout
    from lorakit.parallel.loader import loader
    from lorakit.parallel.parallelize import parallelize
    from lorakit.parallel.process import device, rank, world_size
    from lorakit.parallel.scaler import GradScaler
    from lorakit.plan.plan import plan
    from lorakit.ranks.pool import Ranks
    from lorakit.ranks.warm import launch, shutdown
    from lorakit.record.recorder import record, shards
    from lorakit.runs.run import Run
    from lorakit.runs.sweep import compare, sweep
    from lorakit.runs.train import train
    from lorakit.runs.trainer import Trainer
    from lorakit.train.experiment import Experiment
    from lorakit.verify.verify import Parity, verify
    from lorakit.weights.meta import empty_model, init_weights
    from lorakit.weights.pretrained import Pretrained
    from lorakit.weights.quantize import quantize
    from lorakit.weights.streaming import load_weights

__version__ = "0.1.0"

# Each name is imported on first use, so `import lorakit` costs nothing.
_HOMES = {
    "checkpoint.save_load": "consolidate load save",
    "data.data": "Data",
    "ema.ema": "EMA",
    "ema.posthoc": "PostHoc",
    "errors": "CheckpointError ConfigError DataError LorakitError MissingKeyError RankError",
    "files": "bundled",
    "lora.config": "LoRA",
    "lora.inject": "inject",
    "lora.merge": "merge",
    "lora.peft_files": "load_adapter save_adapter",
    "lora.switch": "without_adapters",
    "notebook.magic": "fetch load_ipython_extension",
    "parallel.gradients": "clip_gradients no_sync sync_gradients",
    "parallel.layout": "Layout",
    "parallel.loader": "loader",
    "parallel.parallelize": "parallelize",
    "parallel.process": "device rank world_size",
    "parallel.scaler": "GradScaler",
    "plan.plan": "plan",
    "ranks.pool": "Ranks",
    "ranks.warm": "launch shutdown",
    "record.recorder": "record shards",
    "runs.run": "Run",
    "runs.sweep": "compare sweep",
    "runs.train": "train",
    "runs.trainer": "Trainer",
    "train.experiment": "Experiment",
    "verify.verify": "Parity verify",
    "weights.meta": "empty_model init_weights",
    "weights.pretrained": "Pretrained",
    "weights.quantize": "quantize",
    "weights.streaming": "load_weights",
}
_HOME_OF = {name: module for module, names in _HOMES.items() for name in names.split()}
__all__ = sorted(_HOME_OF.keys() - {"load_ipython_extension"})


def __getattr__(name: str) -> Any:
    if name not in _HOME_OF:
        raise AttributeError(f"module 'lorakit' has no attribute {name!r}")
    if os.environ.get("RANK", "0") == "0":
        import_module("lorakit.compat.versions").warn_if_untried()
    value = globals()[name] = getattr(import_module(f"lorakit.{_HOME_OF[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__


class _Package(ModuleType):
    """Keeps `lk.train` a function: importing the folder `train/` would bind that name to the folder."""

    def __setattr__(self, name: str, value: Any) -> None:
        if not (name in _HOME_OF and isinstance(value, ModuleType)):
            super().__setattr__(name, value)

    def __reduce__(self) -> Any:
        return import_module, (self.__name__,)  # cloudpickle knows only plain modules.


sys.modules[__name__].__class__ = _Package
