"""Merging adapters into the base weights."""

import random
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from lorakit.compat.modules import parameter_slots
from lorakit.errors import ConfigError
from lorakit.lora.inject import injected_root, injection
from lorakit.lora.layers import Adapted, LowRank, adapted_layers, remove_adapter
from lorakit.lora.weight_use import uses_weight_plainly
from lorakit.parallel import shards
from lorakit.parallel.layer_weights import base_weight
from lorakit.parallel.model_tensors import parameter_owners, reshard
from lorakit.parallel.state import is_distributed, mark_stale, state_of, update_state

Model = TypeVar("Model", bound=nn.Module)
#: The share of an update that rounding may take away, and how many weights it is measured on.
MAX_LOST, _MEASURED_WEIGHTS = 0.05, 24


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
