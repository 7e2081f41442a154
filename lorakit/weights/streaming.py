"""Stream weights into a model, so that no rank holds more than its slices and one tensor."""

import copy
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from lorakit.compat.tensors import local_tensor
from lorakit.compat.transformers_loading import forget_tie, renamings
from lorakit.errors import CheckpointError, MissingKeyError, some
from lorakit.lora.inject import injection
from lorakit.lora.layers import adapted_layers, factor_names
from lorakit.parallel import shards
from lorakit.parallel.layer_weights import BaseWeight, adapter_factors, base_weight
from lorakit.parallel.materialize import finish_loading, load_shard
from lorakit.parallel.model_tensors import reshard
from lorakit.parallel.state import is_distributed
from lorakit.weights.meta import initialise
from lorakit.weights.sources import FileTensor, Source, open_source

Rename = Callable[[str], str | None] | Mapping[str, str]


@dataclass
class LoadReport:
    #: The model's names that the source lacks. Adapters aren't expected there.
    missing: list[str] = field(default_factory=list)
    #: The source's names that the model has no place for.
    unexpected: list[str] = field(default_factory=list)
    #: The source's name for each of the model's.
    source_names: dict[str, str] = field(default_factory=dict)


def load_weights(
    model: nn.Module, source: Source, *, rename: Rename | None = None, strict: bool = True
) -> LoadReport:
    """Stream weights into `model`, before or after `parallelize`. Each rank keeps only its slices.

    `source` is a hub name, folder, file, dict or iterator of `(name, tensor)`. `rename`, a function or
    `{regex: replacement}`, is applied to its names first. Adapters that are still on meta get their
    first values. A tensor that the source lacks is an error, or with `strict=False` is initialised.
    Returns `.missing`, `.unexpected` and `.source_names`.
    """
    return stream(model, source, rename=rename, optional=() if strict else None)


def stream(
    model: nn.Module,
    source: Source,
    *,
    rename: Rename | None = None,
    optional: Collection[str] | None = (),
    filled: Collection[str] = (),
    seed: int = 0,
) -> LoadReport:
    """`load_weights`, but only `optional` names may be absent (None: any), and `filled` are left alone."""
    reshard(model)
    tensors = open_source(source)
    if isinstance(tensors, Mapping) and not is_distributed(model):
        untie_what_differs(model, tensors, rename)
    names = _NameMatcher(model, rename, optional or ())
    injected = injection(model)
    filled = {*filled, *(injected.loaded if injected else ())}

    def require_all(report: LoadReport) -> None:
        report.missing = [name for name in names.absent(report.source_names) if name not in filled]
        absent = [] if optional is None else [name for name in report.missing if name not in optional]
        if absent:
            unused = f" It has unused {some(report.unexpected)}." if report.unexpected else ""
            raise MissingKeyError(
                f"the weights lack {some(absent)}.{unused} Map other names with rename=, "
                "or pass strict=False to lk.load_weights to initialise what is missing."
            )

    if isinstance(tensors, Mapping):
        # Where the names are known beforehand, a load that can't work changes nothing.
        rehearsal = LoadReport()
        for key, value in tensors.items():
            names.place(key, value, rehearsal)
        require_all(rehearsal)
        tensors = iter(tensors.items())
    report = LoadReport()
    loaded: dict[int, str] = {}
    for key, value in tensors:
        for name in names.place(key, value, report):
            if name not in filled:
                _load_once(model, names.state[name], name, value, loaded)
        del value  # Before the iterator makes the next one.
    require_all(report)
    initialise(model, seed)
    given = {*report.source_names, *filled}
    for path, layer in adapted_layers(model).items():
        if f"{path}.weight" in given and not any(
            f"{path}.{factor}" in given for factor in layer.lora_factors
        ):
            layer.follow_new_weight()
    finish_loading(model)
    return report


def untie_what_differs(model: nn.Module, tensors: Mapping[str, Any], rename: Rename | None = None) -> None:
    """A config may tie two weights that the checkpoint holds apart, as flan-T5's does. The weights win."""
    names, first = _NameMatcher(model, rename, ()), dict[int, Any]()
    # In the model's order, so that an embedding keeps the tie and a head leaves it.
    by_name = {names.find(key): value for key, value in tensors.items()}
    for name, tied in names.state.items():
        value: Any = by_name.get(name)
        if not isinstance(tied, nn.Parameter) or getattr(value, "shape", None) != tied.shape:
            continue
        other = first.setdefault(id(tied), value)
        if other is not value and not torch.equal(other[...], value[...]):
            path, _, leaf = name.rpartition(".")
            model.get_submodule(path).register_parameter(leaf, copy.deepcopy(tied))
            forget_tie(model, name)


def _load_once(model: nn.Module, target: Tensor, name: str, value: Any, loaded: dict[int, str]) -> None:
    """Load a tensor, or check that it equals the one which its tied twin was loaded from."""
    earlier = loaded.setdefault(id(target), name)
    if earlier != name:
        part = shards.local_shard(target).cut(value)
        if not torch.equal(local_tensor(target), part.to(target.device, target.dtype)):
            raise CheckpointError(
                f"{earlier} and {name} are one tensor in the model, but differ in the weights. "
                f"Give {name} a parameter of its own before lk.parallelize and lk.load_weights."
            )
    elif weight := _base_weight_named(model, name):
        weight.load(model, value)
    else:
        load_shard(model, target, value)


def _base_weight_named(model: nn.Module, name: str) -> BaseWeight | None:
    path, _, leaf = name.rpartition(".")
    layer = model.get_submodule(path) if leaf == "weight" else None
    return base_weight(layer) if layer is not None and adapter_factors(layer) else None


class _NameMatcher:
    """Finds the model's tensors for a source's names."""

    def __init__(self, model: nn.Module, rename: Rename | None, optional: Collection[str]) -> None:
        self.state: dict[str, Tensor] = {
            name: value
            for name, value in model.state_dict(keep_vars=True).items()
            if isinstance(value, Tensor)
        }
        self._rename, self._optional = rename, optional
        self._prefix = f"{getattr(model, 'base_model_prefix', '')}."
        self._buffers = {name for name, _ in model.named_buffers()}
        self._factors = factor_names(model)
        self._renamings = renamings(model)
        injected = injection(model)
        self._twins = {name: group for group in (injected.untied if injected else ()) for name in group}

    def place(self, key: str, value: Any, report: LoadReport) -> list[str]:
        """The model's names that the source's `key` fills, noted in `report`."""
        if not isinstance(value, Tensor | FileTensor):
            raise CheckpointError(
                f"the weights' entry {key!r} is a {type(value).__name__}, not a tensor. Pass the state dict "
                "itself, or read a whole checkpoint with lk.load."
            )
        name, shape = self.find(key), value.shape
        if name not in self.state:
            if name is not None and name not in self._buffers:
                report.unexpected.append(key)
            return []
        if shape != self.state[name].shape:
            if name in self._optional:  # A head for other labels.
                return []
            raise CheckpointError(
                f"{key} is {tuple(shape)} in the weights but {tuple(self.state[name].shape)} in the model. "
                "Build the model with the config that belongs to these weights."
            )
        names = [name, *(twin for twin in self._twins.get(name, ()) if twin not in report.source_names)]
        report.source_names |= dict.fromkeys(names, key)
        return list(dict.fromkeys(names))

    def absent(self, found: Collection[str]) -> list[str]:
        present = {self.state[name] for name in found}
        return [n for n, t in self.state.items() if t not in present and n not in self._factors]

    def find(self, key: str) -> str | None:
        name: str | None = key
        if callable(self._rename):
            name = self._rename(key)
        elif self._rename:
            for pattern, replacement in self._rename.items():
                name = key = re.sub(pattern, replacement, key)
        if name is None or name in self.state:
            return name
        for renaming in self._renamings:
            name = renaming.rename_source_key(name)[0]
        # A checkpoint of the bare model lacks the prefix that one with a head has, and the other way round.
        spellings = (name, self._prefix + name, name.removeprefix(self._prefix))
        return next((s for s in spellings if s in self.state or s in self._buffers), name)
