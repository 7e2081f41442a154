"""What a process keeps only to save time, and gives up when other work needs its GPU."""

import gc
from typing import Any

import torch

from lorakit.compat.tensors import empty_pinned_cache

#: Anything in here may be dropped between jobs. Take an entry out for as long as it is in use.
spares: dict[str, Any] = {}


def drop_spares() -> None:
    """Free the spares, and hand their GPU memory and pinned memory back to the system."""
    if not spares:
        return
    spares.clear()
    gc.collect()  # Hooks tie a model into cycles.
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
        empty_pinned_cache()
