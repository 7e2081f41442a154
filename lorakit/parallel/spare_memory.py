"""What a process keeps only to save time, and gives up when other work needs its GPU."""

import gc
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from lorakit.compat.tensors import empty_pinned_cache

Function = TypeVar("Function", bound=Callable[..., Any])
#: Anything in here may be dropped between jobs. Take an entry out for as long as it is in use.
spares: dict[str, Any] = {}


def keeps_resident(function: Function) -> Function:
    """Mark a job as one that the `"resident"` spare needn't make way for."""
    vars(function)["keeps_resident"] = True
    return function


def park_resident() -> None:
    """That spare's state exists nowhere else, so it writes it to disk before it goes. All ranks call it."""
    if "resident" in spares:
        spares["resident"].park()
        del spares["resident"]


def drop_spares() -> None:
    """Free the spares, and hand their GPU memory and pinned memory back to the system."""
    if not spares:
        return
    spares.clear()
    gc.collect()  # Hooks tie a model into cycles.
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
        empty_pinned_cache()
