"""Stream weights into a model, so that no rank holds more than its slices and one tensor."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lorakit.compat.tensors import local_tensor
from lorakit.compat.transformers_internals import forget_tie
from lorakit.errors import CheckpointError
from lorakit.lora.base_buffers import remember_base_value
from lorakit.lora.layers import adapted_layers
from lorakit.models.account import LoadAccount, LoadReport, LoadTerms, Rename, convert_names, load_targets
from lorakit.models.meta import initialise
from lorakit.models.sources import Source, open_source
from lorakit.parallel import shards
from lorakit.parallel.materialize import finish_loading, load_shard
from lorakit.parallel.model_tensors import reshard
from lorakit.parallel.state import is_distributed, loading_onto


def load_weights(
    model: nn.Module,
    source: Source,
    *,
    rename: Rename | None = None,
    strict: bool = True,
    device: str = "auto",
) -> LoadReport:
    """Stream weights into `model`, before or after `parallelize`. Each rank keeps only its slices.

    `source` is a hub name, folder, file, dict or iterator of `(name, tensor)`. `rename`, a function or
    `{regex: replacement}`, is applied to its names first, and then a transformers model's own rules.
    Adapters that are still on meta get their first values. A tensor that the source lacks is an error, or
    with `strict=False` is initialised. Returns `.missing`, `.unexpected` and `.source_names`.
    Tensors on meta go to this rank's GPU if it has one, or with `device="cpu"` to the CPU.
    """
    advice = "Map other names with rename=, or pass strict=False to initialise what is missing."
    with loading_onto(model, device):
        return stream(model, source, LoadTerms(rename, optional=() if strict else None, advice=advice))


def stream(
    model: nn.Module,
    source: Source,
    terms: LoadTerms,
    *,
    seed: int = 0,
    after_each: Callable[[Tensor], None] | None = None,
) -> LoadReport:
    """`load_weights` with more options. `after_each` is called with each tensor once it is loaded."""
    reshard(model)
    tensors = open_source(source)
    if isinstance(tensors, Mapping):
        if not is_distributed(model):
            untie_what_differs(model, tensors, terms.rename)
        rehearse(model, tensors, terms)  # Fail before anything has changed.
    account = LoadAccount(model, terms)
    loaded: dict[int, str] = {}
    for name, value in account.match(tensors):
        remember_base_value(model, name, value)
        if name not in account.filled:
            _load_or_compare(account, name, value, loaded)
            if after_each:
                for part in account.parts(name):
                    after_each(account.targets[part])
        del value  # Free it before an iterator makes the next tensor.
    report = account.close()
    initialise(model, seed)
    given = {*report.source_names, *account.filled}
    for path, layer in adapted_layers(model).items():
        has_factors = any(f"{path}.{factor}" in given for factor in layer.lora_factors)
        if f"{path}.weight" in given and not has_factors:
            layer.follow_new_weight()
    finish_loading(model)
    return report


def rehearse(model: nn.Module, tensors: Mapping[str, Any], terms: LoadTerms) -> LoadReport:
    """A dry run: return the load's report or raise its error, from names and shapes alone."""
    account = LoadAccount(model, terms)
    for _ in account.match(tensors):
        pass
    return account.close()


def untie_what_differs(model: nn.Module, tensors: Mapping[str, Any], rename: Rename | None = None) -> None:
    """Untie weights that the config ties but that differ in the checkpoint, as in flan-T5."""
    names_of: dict[nn.Parameter, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names_of.setdefault(parameter, []).append(name)
    tied = {name: parameter for parameter, names in names_of.items() if len(names) > 1 for name in names}
    if not tied:
        return
    converted = convert_names(model, load_targets(model), tensors, rename)
    stored = {name: value for name, value, _ in converted if name in tied}
    first: dict[Tensor, Any] = {}
    # Go in the model's order, so that the embedding keeps the shared parameter and the head gets a copy.
    for name in (name for name in tied if name in stored):
        other = first.setdefault(tied[name], stored[name])
        if other is not stored[name] and not torch.equal(other[...], stored[name][...]):
            path, _, leaf = name.rpartition(".")
            model.get_submodule(path).register_parameter(leaf, copy.deepcopy(tied[name]))
            forget_tie(model, name)


def _load_or_compare(account: LoadAccount, name: str, value: Any, loaded: dict[int, str]) -> None:
    """Load a tensor. If it is tied to one that is already loaded, check that the values are equal."""
    target = account.targets[name]
    earlier = loaded.setdefault(id(target), name)
    if name in account.packed:
        account.packed[name].load(account.model, value)
    elif earlier == name:
        load_shard(account.model, target, value)
    else:
        part = shards.local_shard(target).cut(value)
        if not torch.equal(local_tensor(target), part.to(target.device, target.dtype)):
            raise CheckpointError(
                f"{earlier} and {name} are one tensor in the model, but differ in the weights. "
                f"Give {name} a parameter of its own before lk.parallelize and lk.load_weights."
            )
