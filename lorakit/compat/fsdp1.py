"""FSDP1's flat parameters, for a model that the user wrapped in it. Nothing is replaced.

FSDP1 has no public way to ask where a parameter's shard lies. This file goes when torch drops FSDP1.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn


def _fsdp1_handles(model: nn.Module) -> list[Any]:
    wrappers = (vars(module) for module in model.modules() if "_fsdp_wrapped_module" in module._modules)
    return [state["_handle"] for state in wrappers if state.get("_handle") is not None]


def reshard_fsdp1(model: nn.Module) -> None:
    for handle in _fsdp1_handles(model):
        if handle.uses_sharded_strategy and hasattr(handle.flat_param, "_local_shard"):
            handle.reshard(True)
            handle.post_reshard()


def fsdp1_pieces(model: nn.Module) -> dict[int, tuple[torch.Size, int, Any]]:
    """By the id of each parameter that FSDP1 cut: its shape, where this rank's piece starts, its group."""
    pieces = {}
    for handle in _fsdp1_handles(model):
        flat = handle.flat_param
        if handle.uses_sharded_strategy and flat._params is not None:
            for parameter, shape, info in zip(
                flat._params, flat._shapes, flat._shard_param_infos, strict=True
            ):
                pieces[id(parameter)] = (shape, info.intra_param_start_idx or 0, handle.process_group)
    return pieces


def hides_parameters(names: Iterable[str]) -> bool:
    """Whether these are the names of a model that was wrapped without `use_orig_params=True`."""
    return any(name.endswith("_flat_param") for name in names)
