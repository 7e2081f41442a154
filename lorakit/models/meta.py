"""Build a model on the meta device, and initialise it with the same values under every layout."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import (
    register_module_buffer_registration_hook,
    register_module_parameter_registration_hook,
)
from torch.utils.weak import WeakIdKeyDictionary

from lorakit.compat.modules import buffer_slots, child_slots, parameter_slots
from lorakit.compat.tensors import version_of
from lorakit.compat.transformers_internals import member_initialiser, own_initialisers
from lorakit.errors import ConfigError, some
from lorakit.lora.layers import Adapted, seed_for
from lorakit.parallel.layer_weights import base_weight, packed_weights
from lorakit.parallel.model_tensors import finish_loading, load_shard, refuse_meta_forward, reshard
from lorakit.parallel.state import loading_onto


@contextmanager
def empty_model(*, dtype: torch.dtype = torch.float32) -> Iterator[None]:
    """Build a model whose parameters are on meta and take no memory. Buffers keep their real values.

    Fill it with `load_weights` or `init_weights`, before or after `parallelize`.
    """
    on_meta = WeakIdKeyDictionary()  # Keeps tied parameters tied.
    modules: set[nn.Module] = set()
    buffers: list[tuple[nn.Module, str]] = []

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        modules.add(module)
        if not parameter.is_meta and parameter not in on_meta:
            on_meta[parameter] = nn.Parameter(
                torch.empty_like(parameter, device="meta"), parameter.requires_grad
            )
        return on_meta.get(parameter, parameter)

    def record_buffer(module: nn.Module, name: str, buffer: Tensor | None) -> None:
        if buffer is not None and buffer.dtype == dtype and dtype.itemsize < 4:
            buffers.append((module, name))

    previous = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        with (
            register_module_parameter_registration_hook(to_meta),
            register_module_buffer_registration_hook(record_buffer),
        ):
            yield
    finally:
        torch.set_default_dtype(previous)
    for module in modules:
        refuse_meta_forward(module)
    if low_precision := {name for module, name in buffers if name not in module.state_dict()}:
        warnings.warn(
            f"The buffers {some(sorted(low_precision))} were computed in {dtype}, the default inside "
            "empty_model, and no weights file restores them. Compute them with dtype=torch.float32.",
            stacklevel=3,
        )


def init_weights(model: nn.Module, *, seed: int = 0, device: str = "auto") -> None:
    """Fill a meta model from scratch, with the same values under every layout. Call it on every rank.

    Each layer runs its own initialiser (`reset_parameters`, or transformers'), seeded by `seed` and its
    name. Only one layer is ever whole in memory. `device` is as for `load_weights`.
    """
    reshard(model)
    with loading_onto(model, device):
        initialise(model, seed)
        finish_loading(model)


def initialise(model: nn.Module, seed: int) -> None:
    """Initialise the tensors that are still on meta."""
    tensors = dict(model.named_parameters()) | dict(model.named_buffers())
    packed = packed_weights(model)
    weight_of = {name.removesuffix(w.name) + part: name for name, w in packed.items() for part in w.names}
    names = dict.fromkeys(weight_of.get(name, name) for name, tensor in tensors.items() if tensor.is_meta)
    by_module: dict[str, list[str]] = {}
    factors = []
    for path, _, leaf in (name.rpartition(".") for name in names):
        if isinstance(layer := model.get_submodule(path), Adapted) and leaf in layer.lora_factors:
            factors.append((layer, leaf))
        else:
            by_module.setdefault(path, []).append(leaf)
    scratch = _skeleton(model) if by_module else model
    for path, leaves in by_module.items():
        for leaf, value in _initial_values(scratch, path, leaves, seed).items():
            base_weight(model.get_submodule(path), leaf).load(model, value)
    for layer, leaf in factors:  # Last, because DoRA starts from the base weight's norms.
        load_shard(model, getattr(layer, leaf), layer.initial_value(leaf))


def _skeleton(module: nn.Module) -> nn.Module:
    """A copy with unsharded meta tensors, on which initialisers can run without changing the model."""
    skeleton = object.__new__(type(module))
    vars(skeleton).update(
        {k: copy.copy(v) if isinstance(v, dict | set) else v for k, v in vars(module).items()}
    )
    for name, child in module.named_children():
        child_slots(skeleton)[name] = _skeleton(child)
    for slots in (parameter_slots(skeleton), buffer_slots(skeleton)):
        for name, tensor in slots.items():
            if tensor is not None:
                slots[name] = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    for name in list(vars(skeleton).get("weight_storage", ())):
        base_weight(skeleton, name).make_dense()
    return skeleton


@torch.no_grad()
def _initial_values(scratch: nn.Module, path: str, leaves: list[str], seed: int) -> dict[str, Tensor]:
    """Run the initialisers of the module at `path` and of its ancestors, and return these tensors."""
    module = scratch.get_submodule(path)
    slots = {leaf: s for s in (parameter_slots(module), buffer_slots(module)) for leaf in s if leaf in leaves}
    is_parameter = {leaf: leaf in parameter_slots(module) for leaf in leaves}
    unset = {leaf: _unset(slots[leaf][leaf]) for leaf in leaves}
    for leaf in leaves:
        slots[leaf][leaf] = unset[leaf]
    parts = path.split(".") if path else []
    ancestors = [scratch.get_submodule(".".join(parts[:depth])) for depth in range(len(parts), -1, -1)]
    values = {}
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        torch.default_generator.manual_seed(seed_for(seed, path))
        # Inner modules go first, because a parent may initialise its children again.
        for depth, member in enumerate(ancestors):
            for initialiser in own_initialisers(member):
                initialiser()
            if initialise_member := next(filter(None, map(member_initialiser, ancestors[depth:])), None):
                initialise_member(member)
        for leaf in leaves:
            value = getattr(module, leaf).detach()
            if value.is_meta or not _was_initialised(getattr(module, leaf), unset[leaf]):
                value = _default_value(f"{path}.{leaf}".lstrip("."), value, is_parameter[leaf])
            values[leaf], slots[leaf][leaf] = value, value.to("meta")
    return values


def _unset(like: Tensor) -> Tensor:
    """A tensor in which it will show whether an initialiser wrote to it."""
    if like.is_floating_point():
        return torch.full(like.shape, torch.nan, dtype=torch.float32, device="cpu")
    return torch.zeros(like.shape, dtype=like.dtype, device="cpu")


def _was_initialised(value: Tensor, unset: Tensor) -> bool:
    if value.is_floating_point():
        return not value.isnan().any()
    return value is not unset or version_of(value) > 0


def _default_value(name: str, like: Tensor, is_parameter: bool) -> Tensor:
    if not is_parameter:
        raise ConfigError(
            f"the buffer {name} is on meta, and its module can't recompute it. Build the model inside "
            "lk.empty_model(), which keeps buffers real, or set the buffer in a reset_parameters() method."
        )
    if like.ndim > 1:
        value, how = torch.randn(like.shape, dtype=torch.float32) * 0.02, "normal values with std 0.02"
    elif name.endswith(("weight", "scale", "gamma")):
        value, how = torch.ones(like.shape), "ones"
    else:
        value, how = torch.zeros(like.shape), "zeros"
    warnings.warn(f"{name} gets {how}, because its module has no reset_parameters().", stacklevel=2)
    return value
