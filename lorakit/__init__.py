"""Distributed LoRA experiments from a notebook cell. Only the names in `__all__` are public."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lorakit.api.run import Run
    from lorakit.api.sweep import compare, sweep
    from lorakit.api.train import train
    from lorakit.api.trainer import Trainer
    from lorakit.api.verify import Parity, verify
    from lorakit.data.data import Data
    from lorakit.ema.ema import EMA
    from lorakit.ema.posthoc import PostHoc
    from lorakit.engine.experiment import Experiment
    from lorakit.errors import (
        CheckpointError,
        ConfigError,
        DataError,
        LorakitError,
        MissingKeyError,
        RankError,
    )
    from lorakit.files import bundled
    from lorakit.formats.peft_files import load_adapter, save_adapter
    from lorakit.lora.config import LoRA
    from lorakit.lora.inject import inject, without_adapters
    from lorakit.lora.merge import merge
    from lorakit.models.loading import load_weights
    from lorakit.models.meta import empty_model, init_weights
    from lorakit.models.pretrained import Pretrained
    from lorakit.models.quantize import quantize
    from lorakit.parallel.gather_rows import gather
    from lorakit.parallel.gradients import GradScaler, clip_gradients, no_sync, sync_gradients
    from lorakit.parallel.layout import Layout, loader
    from lorakit.parallel.parallelize import parallelize
    from lorakit.parallel.process import device, rank, world_size
    from lorakit.planning.plan import plan
    from lorakit.ranks.magic import fetch, load_ipython_extension
    from lorakit.ranks.pool import Ranks, launch, shutdown
    from lorakit.recording.recorder import record, shards
    from lorakit.storage.save_load import consolidate, load, save

__version__ = "0.1.0"

# Each name is imported on first use, so `import lorakit` costs nothing.
_HOMES = {
    "api.run": "Run",
    "api.sweep": "compare sweep",
    "api.train": "train",
    "api.trainer": "Trainer",
    "api.verify": "Parity verify",
    "data.data": "Data",
    "ema.ema": "EMA",
    "ema.posthoc": "PostHoc",
    "engine.experiment": "Experiment",
    "errors": "CheckpointError ConfigError DataError LorakitError MissingKeyError RankError",
    "files": "bundled",
    "formats.peft_files": "load_adapter save_adapter",
    "lora.config": "LoRA",
    "lora.inject": "inject without_adapters",
    "lora.merge": "merge",
    "models.meta": "empty_model init_weights",
    "models.pretrained": "Pretrained",
    "models.quantize": "quantize",
    "models.loading": "load_weights",
    "parallel.gather_rows": "gather",
    "parallel.gradients": "GradScaler clip_gradients no_sync sync_gradients",
    "parallel.layout": "Layout loader",
    "parallel.parallelize": "parallelize",
    "parallel.process": "device rank world_size",
    "planning.plan": "plan",
    "ranks.magic": "fetch load_ipython_extension",
    "ranks.pool": "Ranks launch shutdown",
    "recording.recorder": "record shards",
    "storage.save_load": "consolidate load save",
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
