"""Giving values to a model's tensors, which may be on meta, sharded or tied."""

import weakref
from typing import Any

import torch
from torch import Tensor, nn

from lorakit.compat.fsdp import adopt_shards, fsdp_modules
from lorakit.compat.modules import release_recurrent_weights
from lorakit.compat.tensors import is_dtensor, local_tensor
from lorakit.parallel import process, shards
from lorakit.parallel.model_tensors import allow_meta_forward
from lorakit.parallel.state import parallel_state


def load_shard(model: nn.Module, target: Tensor, whole: Any) -> None:
    """Load this rank's part of `whole` into `target`. If `whole` is in a file, only that part is read."""
    assign(model, target, shards.local_shard(target).cut(whole))


def assign(model: nn.Module, target: Tensor, part: Tensor, *, copy: bool = True) -> None:
    """Make `part` this rank's shard of `target`, which stays the same object so that ties are kept."""
    if not target.is_meta:
        local_tensor(target).copy_(part)
        return
    state = parallel_state(model)
    offloaded = (
        state and state.layout.cpu_offload and is_dtensor(target) and target not in set(state.replicated)
    )
    device = torch.device("cpu") if offloaded else process.device()
    value = shards.like(
        target, part.to(device, target.dtype, copy=copy, memory_format=torch.contiguous_format)
    )
    if isinstance(target, nn.Parameter):
        value = nn.Parameter(value, requires_grad=target.requires_grad)
    vars(value).update(vars(target))
    if weakref.getweakrefs(target):
        release_recurrent_weights(model)
    torch.utils.swap_tensors(target, value)


def finish_loading(model: nn.Module) -> None:
    """Call after the last `assign`. It tells FSDP2 about the new storage, and moves buffers to the device."""
    if any(parameter.is_meta for parameter in model.parameters()):
        return
    allow_meta_forward(model)
    for module in model.modules():
        if isinstance(module, nn.RNNBase):
            module.to()  # This makes the RNN look up its weights again.
    for module in fsdp_modules(model):
        adopt_shards(module)
    if any(parameter.device == process.device() for parameter in model.parameters()):
        for buffer in model.buffers():
            if not buffer.is_meta:
                buffer.data = buffer.data.to(process.device())
