"""Every use of torch's private API, so that a new torch release has one file to break."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn


def lerp_all(starts: list[Tensor], ends: list[Tensor], weight: float) -> None:
    torch._foreach_lerp_(starts, ends, weight)


def local_tensor(tensor: Tensor) -> Tensor:
    """A DTensor's own part, without the cost of `to_local`. Other tensors are their own part."""
    return getattr(tensor, "_local_tensor", tensor)


def own_tensors(module: nn.Module) -> Iterator[tuple[Mapping[str, Tensor | None], str, Tensor]]:
    """A module's own parameters and persistent buffers, each after the table and the key that hold it."""
    for table in (module._parameters, module._buffers):
        for key, tensor in table.items():
            if tensor is not None and key not in module._non_persistent_buffers_set:
                yield table, key, tensor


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
