"""A private part of torch's Adam, which has no public way to step on the local shards of DTensors.

`step_on_local_shards` patches one optimizer's `_init_group`, which lists the tensors for a step. If torch
stops calling that, the step runs on DTensors again: slower, with the same result.
"""

import weakref
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from lorakit.compat.tensors import is_dtensor


def step_on_local_shards(optimizer: Optimizer) -> None:
    """Spare Adam and AdamW the dispatch of DTensors, which takes longer than their arithmetic on adapters.

    They treat each element alone, so the shards are all that they need. Their state still holds DTensors.
    """
    if type(optimizer) in (torch.optim.Adam, torch.optim.AdamW):
        # A cycle would keep the optimizer's state in memory until the next garbage collection.
        vars(optimizer)["_init_group"] = partial(_list_local_shards, weakref.ref(optimizer))


def _list_local_shards(reference: Any, group: Any, *lists: list[Any]) -> Any:
    optimizer = reference()
    has_complex = type(optimizer)._init_group(optimizer, group, *lists)
    for tensors in lists:
        tensors[:] = [tensor._local_tensor if is_dtensor(tensor) else tensor for tensor in tensors]
    return has_complex
