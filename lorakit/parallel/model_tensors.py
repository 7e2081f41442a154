"""Finding a model's tensors by name, and giving them values, in any layout.

Names leave out the parts that wrappers such as `torch.compile` and FSDP1 add. Tensors may be sharded, tied or
on the meta device.
"""

import re
import weakref
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, is_dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from lorakit.compat.fsdp import adopt_shards, fsdp1_pieces, fsdp_modules, reshard_fsdp1
from lorakit.compat.modules import (
    WRAPPED_MODULE_NAMES,
    drop_forward_pre_hook,
    own_tensors,
    release_recurrent_weights,
)
from lorakit.compat.tensors import is_dtensor, local_tensor
from lorakit.errors import ConfigError, some
from lorakit.parallel import process, shards
from lorakit.parallel.shards import LocalShard, local_shard
from lorakit.parallel.state import parallel_state

_WRAPPER = re.compile(rf"(?<![^.])({'|'.join(WRAPPED_MODULE_NAMES)})\.")


@dataclass(frozen=True, eq=False)
class ModelTensor:
    """A parameter or a persistent buffer, as this rank stores it between steps."""

    name: str
    tensor: Tensor
    shard: LocalShard
    #: The owning module's dict of parameters or buffers, and this tensor's key in it.
    table: Mapping[str, Tensor | None]
    key: str

    @property
    def local(self) -> Tensor:
        return local_tensor(self.tensor)

    @property
    def is_parameter(self) -> bool:
        return isinstance(self.tensor, nn.Parameter)


def model_tensors(model: nn.Module) -> list[ModelTensor]:
    """The parameters and persistent buffers. A tied tensor appears once, under its first name."""
    found: dict[int, ModelTensor] = {}
    pieces = fsdp1_pieces(model)
    for name, table, key, tensor in _walk(model):
        if id(tensor) not in found:
            shard = _flat_shard(tensor, *pieces[id(tensor)]) if id(tensor) in pieces else local_shard(tensor)
            found[id(tensor)] = ModelTensor(name, tensor, shard, table, key)
    return list(found.values())


def named_tensors(model: nn.Module) -> dict[str, Tensor]:
    """The parameters and persistent buffers by bare name. A tied tensor appears under each of its names."""
    return {name: tensor for name, _, _, tensor in _walk(model)}


def tensors_by_name(model: nn.Module) -> dict[str, Tensor]:
    """Like `state_dict`, but with the names of `named_parameters`. Under some wrappers the two differ."""
    return {
        f"{path}.{key}".lstrip("."): tensor
        for path, module in model.named_modules(remove_duplicate=False)
        for _, key, tensor in own_tensors(module)
    }


def frozen(model: nn.Module) -> dict[str, Tensor]:
    return {name: parameter for name, parameter in model.named_parameters() if not parameter.requires_grad}


def trainable(model: nn.Module) -> dict[str, Tensor]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def parameter_owners(model: nn.Module) -> dict[Tensor, list[tuple[nn.Module, str]]]:
    """The modules and keys under which each parameter is registered. A tied parameter has several."""
    owners: dict[Tensor, list[tuple[nn.Module, str]]] = defaultdict(list)
    for module in model.modules():
        for key, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            owners[parameter].append((module, key))
    return owners


def nested_tensors(value: Any) -> Iterator[Tensor]:
    """The tensors in a model's input or output, including those in a mapping such as a tokenizer's."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping):
        yield from nested_tensors(list(value.values()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from nested_tensors(item)
    elif is_dataclass(value):
        yield from nested_tensors(getattr(value, "__dict__", None))


def bare_name(name: str) -> str:
    """A tensor's name without the parts that wrappers add."""
    return _WRAPPER.sub("", name)


def bare_path(path: str) -> str:
    """A module's name without the parts that wrappers add. Users and files use this name."""
    return bare_name(f"{path}.").removesuffix(".")


def paths_by_bare_name(model: nn.Module) -> dict[str, str]:
    """Map each bare module name to the path of the unwrapped module. A shared module has its first path."""
    first: dict[nn.Module, str] = {}
    modules = model.named_modules(remove_duplicate=False)
    return {bare_path(path): first.setdefault(module, path) for path, module in modules}


def unwrap(model: nn.Module) -> nn.Module:
    """The module inside DDP's, FSDP1's or `torch.compile`'s wrapper."""
    if isinstance(model, DistributedDataParallel):
        return unwrap(model.module)
    for name, child in model.named_children():
        if name in WRAPPED_MODULE_NAMES:
            return unwrap(child)
    return model


def reshard(model: nn.Module) -> None:
    """Put the shards back in the model. FSDP's root stays gathered after a forward with no backward."""
    for module in fsdp_modules(model):
        module.reshard()
    reshard_fsdp1(model)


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


def refuse_meta_forward(module: nn.Module) -> None:
    """Make a forward raise a clear error for as long as the module has parameters on the meta device."""
    drop_forward_pre_hook(module, _check_not_meta)
    if any(parameter.is_meta for parameter in module.parameters()):
        module.register_forward_pre_hook(_check_not_meta, prepend=True)


def allow_meta_forward(model: nn.Module) -> None:
    """Remove the hooks of `refuse_meta_forward` from the model and all its modules."""
    for module in model.modules():
        drop_forward_pre_hook(module, _check_not_meta)


def _walk(model: nn.Module) -> Iterator[tuple[str, Mapping[str, Tensor | None], str, Tensor]]:
    reshard(model)
    for path, module in unwrap(model).named_modules(remove_duplicate=False):
        for table, key, tensor in own_tensors(module):
            yield bare_name(f"{path}.{key}".lstrip(".")), table, key, tensor


def _flat_shard(part: Tensor, shape: tuple[int, ...], start: int, group: Any) -> LocalShard:
    """FSDP1 has no DTensors. It flattens all parameters into one buffer, and cuts that into equal parts."""
    region, copies = (slice(start, start + part.numel()),), process.world_size() // group.size()
    return LocalShard(tuple(shape), region, copies, is_first_copy=0 in dist.get_process_group_ranks(group))


def _check_not_meta(module: nn.Module, args: Any) -> None:
    if any(isinstance(value, Tensor) and value.is_meta for value in args):
        return  # A caller that passes meta tensors only wants the shapes.
    if empty := [name for name, parameter in module.named_parameters() if parameter.is_meta]:
        raise ConfigError(
            f"{type(module).__name__} is still on meta, with no values for {some(empty)}. "
            "Call lk.load_weights(model, source) or lk.init_weights(model) first."
        )
    drop_forward_pre_hook(module, _check_not_meta)
