"""Merging adapters into the base weights, for good or into temporary copies."""

import math
import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from lorakit.compat.modules import parameter_slots
from lorakit.errors import ConfigError
from lorakit.lora.inject import injected_root, injection
from lorakit.lora.layers import Adapted, LowRank, adapted_layers, remove_adapter, shadowed
from lorakit.lora.weight_use import uses_weight_plainly
from lorakit.parallel import process, shards
from lorakit.parallel.fsdp import staying_gathered
from lorakit.parallel.layer_weights import base_weight, dense_class
from lorakit.parallel.model_tensors import parameter_owners, reshard
from lorakit.parallel.state import is_distributed, mark_stale, parallel_state, state_of, update_state

Model = TypeVar("Model", bound=nn.Module)
#: The share of an update that rounding may take away, and how many weights it is measured on.
MAX_LOST, _MEASURED_WEIGHTS = 0.05, 24
#: The same for a layer's temporary copy, whose samples are trained on as if the adapter had made them.
_MAX_LOST_IN_COPY, _MEASURED_ROWS = 0.01, 64


def merge(model: Model) -> Model:
    """Add each adapter into its layer's weight, in place, and return the model. Its outputs stay the same.

    An ordinary model loses its adapters. A parallelized model keeps them, reset to add nothing, because its
    layout is fixed. A tied weight is copied first, so the other layer that uses it doesn't change. If merging
    would change the outputs, or round a small update away, this raises an error and changes nothing.
    """
    layers = adapted_layers(model)
    if not layers:
        raise ConfigError("this model has no adapters to merge. Call lk.inject or lk.load_adapter first.")
    reshard(model)
    if any(parameter.is_meta for layer in layers.values() for parameter in layer.parameters()):
        raise ConfigError("this model is on meta, with no values to merge. Call lk.load_weights first.")
    for path, layer in layers.items():
        _require_mergeable(path, layer)
    if (lost := lost_in_merge(model)) > MAX_LOST:
        raise ConfigError(
            f"the update is so small that rounding it into this model's 16-bit weights would lose {lost:.0%} "
            "of it. Load the adapter into an fp32 model and merge there, or use run.export(merge=True)."
        )
    tied, distributed = _weights_to_untie(model), is_distributed(model)
    if tied and distributed:
        raise ConfigError(
            f"{tied[0][0]} shares its weight, and a parallelized model can't be untied. "
            "Save the adapter, load it into an unsharded model and merge there."
        )
    _untie(model, tied)
    for layer in layers.values():
        if _has_stored_weights(layer):
            for name in layer.lora_weights:
                merged = layer.merged_weight(name)
                base_weight(layer, name).make_dense()
                base_weight(layer, name).load(model, merged)
        if distributed:
            for factor, parameter in layer.factors().items():
                shards.fill(parameter, layer.initial_value(factor))
        else:
            remove_adapter(layer)
    if not distributed:
        update_state(injected_root(model), injection=None)
        for module in model.modules():
            if state_of(module).base_buffers is not None:
                update_state(module, base_buffers=None)
        mark_stale(model.parameters(), None)
    return model


@contextmanager
def merged_copies(model: nn.Module) -> Iterator[None]:
    """For many forwards without gradients: each linear layer multiplies by one float matrix.

    That is a copy of its weight, decoded from 4 bits and with its adapter added, so the model's own weights
    don't change. Nothing is copied if memory is short. Call it on every rank.
    """
    layers = [layer for layer in model.modules() if _gains_from_copy(layer)]
    with ExitStack() as stack:
        if stack.enter_context(staying_gathered(model)) and _copies_fit(model, layers):
            for layer in layers:
                replaced = {"forward": partial(_forward_with_new_copy, layer)}
                if isinstance(layer, Adapted):
                    replaced["base_forward"] = partial(Adapted.base_forward, layer)
                stack.enter_context(shadowed(layer, replaced))
        yield


def lost_in_merge(model: nn.Module, dtype: torch.dtype | None = None) -> float:
    """`lost_in_rounding` for the adapters, in `dtype` or their base weights' own. Call it on every rank."""
    weights = [(layer, name) for layer in adapted_layers(model).values() for name in layer.lora_weights]
    sample = random.Random(0).sample(weights, min(len(weights), _MEASURED_WEIGHTS))
    bases = ((base_weight(layer, name).gathered(), layer, name) for layer, name in sample)
    return lost_in_rounding(
        (base, layer.merged_weight(name), dtype or base.dtype)
        for base, layer, name in bases
        if (dtype or base.dtype).itemsize < 4
    )


@torch.no_grad()
def lost_in_rounding(changes: Iterable[tuple[Tensor, Tensor, torch.dtype]]) -> float:
    """The mean share of an update that is gone once a weight, before and after it, is rounded to a dtype.

    Rounding also adds noise, which doesn't count: only the part along the update does.
    """
    shares = []
    for before, after, dtype in changes:
        update, kept = after.float() - before.float(), after.to(dtype).float() - before.to(dtype).float()
        if update.norm() > 1e-6 * after.norm():  # An untrained DoRA adapter differs by fp32's own rounding.
            shares.append(1 - ((kept * update).sum() / update.square().sum()).item())
    return sum(shares) / max(len(shares), 1)


def _gains_from_copy(layer: nn.Module) -> bool:
    kind = dense_class(layer.base_class if isinstance(layer, Adapted) else type(layer))
    if not (kind is nn.Linear or kind.__name__ == "Conv1D") or "forward" in vars(layer):
        return False
    if not isinstance(layer, Adapted) or not layer.lora_on:
        return base_weight(layer).names != ("weight",)
    # If a tensor group splits DoRA's inputs, its ranks would have to agree on whether they merge.
    return isinstance(layer, LowRank) and not (layer.is_dora and layer.lora_all_reduce)


def _copies_fit(model: nn.Module, layers: list[nn.Module]) -> bool:
    """Most of the free memory is left for keys and values. All ranks get the same answer."""
    state = parallel_state(model)
    itemsize = 2 if any(each.is_floating_point() and each.itemsize == 2 for each in model.parameters()) else 4
    size = itemsize * sum(math.prod(base_weight(layer).shape) for layer in layers)
    if state is None:
        return 3 * size < process.free_bytes()
    return all(process.all_gather(3 * size / state.layout.sizes()[2] < process.free_bytes()))


def _forward_with_new_copy(layer: Any, x: Tensor) -> Tensor:
    """Only inside a forward are a layer's parameters this rank's plain tensors, so the copy is made here."""
    device, weight = x.device.type, base_weight(layer)
    dense = weight.dense()
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else dense.dtype
    matrix, attributes = dense.T if weight.transposed else dense, vars(layer)

    def product_with(matrix: Tensor) -> Callable[[Tensor], Tensor]:
        return lambda x: functional.linear(x, matrix, layer.bias)

    if not isinstance(layer, LowRank) or not layer.lora_on:
        attributes["forward"] = product_with(matrix.to(dtype))
        return layer.forward(x)
    with torch.autocast(device, enabled=False):
        merged = layer.updated(dense, layer.lora_A, layer.lora_B)
    if layer.lora_magnitude is not None:
        merged *= layer.lora_magnitude.view(-1, 1) / merged.norm(dim=1, keepdim=True)
    sample = (matrix[:_MEASURED_ROWS], merged[:_MEASURED_ROWS], dtype)
    if dtype.itemsize >= 4 or lost_in_rounding([sample]) <= _MAX_LOST_IN_COPY:
        attributes["forward"] = product_with(merged.to(dtype))
    else:  # The adapter stays apart, and 4 bits are still decoded only once.
        attributes |= {"forward": layer.adapted_forward, "base_forward": product_with(matrix)}
    return layer.forward(x)


def _require_mergeable(path: str, layer: Adapted) -> None:
    """Raise if merging would change the outputs. An untrained adapter passes. Call it on every rank."""
    if not _has_stored_weights(layer):
        reason = (
            "its weight is computed by a parametrisation, such as weight_norm, which would undo the merge"
        )
    elif layer.lora_read_elsewhere:
        reason = "the model also reads its weight without calling it, and that code would see the merge"
    elif isinstance(layer, LowRank) and not uses_weight_plainly(layer):
        reason = (
            f"{layer.base_class.__name__} does more with its weight than multiply, and the adapter doesn't"
        )
    else:
        return
    for name in layer.lora_weights:
        if not torch.allclose(layer.merged_weight(name), base_weight(layer, name).gathered().float(), 1e-6):
            raise ConfigError(
                f"can't merge {path or 'the model'} and keep the outputs: {reason}. "
                "Use the adapter unmerged, or train one that has this layer in `exclude`."
            )


def _weights_to_untie(model: nn.Module) -> list[tuple[str, str]]:
    """The (layer, weight) names of tied weights whose other users have a different adapter, or none."""
    owners = parameter_owners(model)

    def has_same_adapter(layer: Adapted, other: nn.Module) -> bool:
        return isinstance(other, Adapted) and set(other.factors().values()) == set(layer.factors().values())

    return [
        (path, name)
        for path, layer in adapted_layers(model).items()
        for name in layer.lora_weights
        if name in parameter_slots(layer)
        and not all(has_same_adapter(layer, other) for other, _ in owners[getattr(layer, name)])
    ]


def _untie(model: nn.Module, weights: list[tuple[str, str]]) -> None:
    """Give these weights their own copies, and record that in a transformers model's config."""
    for path, name in weights:
        layer = model.get_submodule(path)
        setattr(layer, name, nn.Parameter(getattr(layer, name).detach().clone(), requires_grad=False))
    injected = injection(injected_root(model))
    if weights or (injected and injected.untied):
        for module in model.modules():
            config: Any = vars(module).get("config")
            if getattr(config, "tie_word_embeddings", False):
                config.tie_word_embeddings = False


def _has_stored_weights(layer: Adapted) -> bool:
    slots = parameter_slots(layer)
    return all(part in slots for name in layer.lora_weights for part in base_weight(layer, name).names)
