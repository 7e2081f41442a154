"""`lk.load_weights`: stream weights into a model, so that a rank holds only its shards and one more tensor.

`convert_names` gives the source's tensors the model's names, and fuses or splits them by transformers' rules.
`TensorMatcher` checks them against the model. Neither reads a value, so a load is first tried as a dry run.
"""

import copy
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lorakit.compat.tensors import local_tensor
from lorakit.compat.transformers_internals import (
    ConversionRules,
    Route,
    forget_tie,
    is_expected_extra,
    is_expected_missing,
    natural_order,
)
from lorakit.errors import CheckpointError, MissingKeyError, first_line, some
from lorakit.lora.inject import injection, remember_base_value
from lorakit.lora.layers import adapted_layers, factor_names
from lorakit.models.meta import initialise
from lorakit.models.sources import Source, StoredFourBit, StoredTensor, TransposedFourBit, open_source
from lorakit.parallel import shards
from lorakit.parallel.layer_weights import packed_weights
from lorakit.parallel.model_tensors import finish_loading, load_shard, reshard
from lorakit.parallel.shards import Region
from lorakit.parallel.state import is_distributed, loading_onto

Rename = Callable[[str], str | None] | Mapping[str, str]


@dataclass
class LoadReport:
    """What `load_weights` returns."""

    #: The model's names that the source lacks. Adapters aren't expected there.
    missing: list[str] = field(default_factory=list)
    #: The source's names that the model lacks, except those that its library knows are safe to ignore.
    unexpected: list[str] = field(default_factory=list)
    #: The source's name for each of the model's tensors. For a fused tensor, the first of its names.
    source_names: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class LoadOptions:
    """How a load may differ from a plain copy."""

    rename: Rename | None = None
    #: Tensors that are initialised if the source lacks them or has another shape. None lets any be missing.
    optional: Collection[str] | None = ()
    #: Tensors that already have their values.
    filled: Collection[str] = ()
    #: The size to which a vocabulary may grow.
    vocabulary: int | None = None
    #: The advice in the error for a missing tensor.
    advice: str = "Check that these weights belong to this model."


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
        return stream(model, source, LoadOptions(rename, optional=() if strict else None, advice=advice))


def stream(
    model: nn.Module,
    source: Source,
    options: LoadOptions,
    *,
    seed: int = 0,
    after_each: Callable[[Tensor], None] | None = None,
) -> LoadReport:
    """`load_weights` with more options. `after_each` is called with each tensor once it is loaded."""
    reshard(model)
    tensors = open_source(source)
    if isinstance(tensors, Mapping):
        if not is_distributed(model):
            untie_differing_weights(model, tensors, options.rename)
        dry_run(model, tensors, options)  # Fail before anything has changed.
    matcher = TensorMatcher(model, options)
    loaded: dict[int, str] = {}
    for name, value in matcher.match(tensors):
        remember_base_value(model, name, value)
        if name not in matcher.filled:
            _load_or_compare(matcher, name, value, loaded)
            if after_each:
                for part in matcher.parts(name):
                    after_each(matcher.targets[part])
        del value  # Free it before an iterator makes the next tensor.
    report = matcher.finish()
    initialise(model, seed)
    given = {*report.source_names, *matcher.filled}
    for path, layer in adapted_layers(model).items():
        has_factors = any(f"{path}.{factor}" in given for factor in layer.lora_factors)
        if f"{path}.weight" in given and not has_factors:
            layer.on_weight_loaded()
    finish_loading(model)
    return report


def dry_run(model: nn.Module, tensors: Mapping[str, Any], options: LoadOptions) -> LoadReport:
    """A dry run: return the load's report or raise its error, from names and shapes alone."""
    matcher = TensorMatcher(model, options)
    for _ in matcher.match(tensors):
        pass
    return matcher.finish()


def untie_differing_weights(
    model: nn.Module, tensors: Mapping[str, Any], rename: Rename | None = None
) -> None:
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


def load_targets(model: nn.Module) -> dict[str, Tensor]:
    """The tensors that a load can fill. A 4-bit weight is there as its parts, and as a whole on meta."""
    state = {n: v for n, v in model.state_dict(keep_vars=True).items() if isinstance(v, Tensor)}
    return state | {n: torch.empty(w.shape, device="meta") for n, w in packed_weights(model).items()}


class SourceTensor(NamedTuple):
    """A tensor of the source under the model's name for it, and the source keys that it comes from."""

    name: str
    value: Tensor | StoredTensor
    keys: list[str]


class TensorMatcher:
    """One pass over a source: `match` pairs its tensors with the model's, and `finish` checks what is left.

    Neither reads a value or changes the model, so they also serve as a dry run.
    """

    def __init__(self, model: nn.Module, options: LoadOptions) -> None:
        self.model, self.options, self.report = model, options, LoadReport()
        self.packed, self.targets = packed_weights(model), load_targets(model)
        injected = injection(model)
        self.filled = {*options.filled, *(injected.loaded if injected else ())}
        self.filled |= {name for name in self.packed if self.filled.issuperset(self.parts(name))}
        self._untied = {name: group for group in (injected.untied if injected else ()) for name in group}
        self._buffers = {name for name, _ in model.named_buffers()}
        self._eight_bit: dict[str, torch.dtype] = {}

    def match(self, tensors: Iterable[Any]) -> Iterator[tuple[str, Any]]:
        """Yield the model's name and the value for each tensor that the source provides."""
        for source in convert_names(self.model, self.targets, tensors, self.options.rename):
            if source.name not in self.targets:
                if not self._can_ignore(source.name):
                    self.report.unexpected += source.keys
            elif (value := self._in_target_shape(source)) is not None:
                untied = [n for n in self._untied.get(source.name, ()) if n not in self.report.source_names]
                for name in dict.fromkeys([source.name, *untied]):
                    self.report.source_names[name] = source.keys[0]
                    yield name, value
                del value
            del source  # Free it before an iterator makes the next tensor.

    def finish(self) -> LoadReport:
        report, optional = self.report, self.options.optional
        self._refuse_8_bit_quantisation()
        present = {self.targets[name] for name in report.source_names}
        parts = {part for name in self.packed for part in self.parts(name)}
        has_parts = {name for name in self.packed if report.source_names.keys() >= set(self.parts(name))}
        unneeded = factor_names(self.model) | self.filled | parts | has_parts
        report.missing = [n for n, t in self.targets.items() if t not in present and n not in unneeded]
        needed = [] if optional is None else [name for name in report.missing if name not in optional]
        if absent := [name for name in needed if not is_expected_missing(self.model, name)]:
            unused = f" They have unused tensors: {some(report.unexpected)}." if report.unexpected else ""
            raise MissingKeyError(f"the weights lack {some(absent)}.{unused} {self.options.advice}")
        return report

    def parts(self, name: str) -> list[str]:
        """The names of the parameters that store this weight: its codes and scales, or just itself."""
        if (weight := self.packed.get(name)) is None:
            return [name]
        return [name.removesuffix(weight.name) + part for part in weight.names]

    def _can_ignore(self, name: str) -> bool:
        prefix = f"{getattr(self.model, 'base_model_prefix', '')}."
        is_computed = not self._buffers.isdisjoint((name, prefix + name, name.removeprefix(prefix)))
        return is_computed or is_expected_extra(self.model, name)

    def _in_target_shape(self, source: SourceTensor) -> Any:
        """The value in the model's shape, or None for an optional tensor whose shape differs."""
        name, value, keys = source
        target = self.targets[name]
        layer = name.rpartition(".")[0]
        if isinstance(value, StoredFourBit) and hasattr(self.model.get_submodule(layer), "nf"):  # Conv1D
            value = TransposedFourBit(value)
        if value.dtype.itemsize == 1 and target.is_floating_point() and name not in self._buffers:
            self._eight_bit[keys[0]] = value.dtype
        if value.shape == target.shape:
            return value
        if name in (self.options.optional or ()):
            return None
        self._refuse_8_bit_quantisation()
        for dim, size in enumerate(value.shape):
            grown = torch.Size([*value.shape[:dim], self.options.vocabulary or 0, *value.shape[dim + 1 :]])
            if grown == target.shape and size < grown[dim]:
                return GrownTensor(value, dim, grown)
        raise CheckpointError(
            f"{keys[0] if len(keys) == 1 else name} is {tuple(value.shape)} in the weights but "
            f"{tuple(target.shape)} in the model. Build it with the config that belongs to these weights."
        )

    def _refuse_8_bit_quantisation(self) -> None:
        """An 8-bit tensor is a usable weight only if it is a float with no scale stored beside it."""
        owners = {key.rpartition(".")[0]: key for key in self.report.unexpected}
        for key, dtype in self._eight_bit.items():
            scale = owners.get(key.rpartition(".")[0])
            if scale or not dtype.is_floating_point:
                kind = "FP8" if dtype.is_floating_point else "integer"
                raise CheckpointError(
                    f"{key} is stored as {dtype}{f', with {scale} beside it' if scale else ''}. "
                    f"lorakit doesn't read this {kind} quantisation. Use the checkpoint it was made from."
                )


def _load_or_compare(matcher: TensorMatcher, name: str, value: Any, loaded: dict[int, str]) -> None:
    """Load a tensor. If it is tied to one that is already loaded, check that the values are equal."""
    target = matcher.targets[name]
    earlier = loaded.setdefault(id(target), name)
    if name in matcher.packed:
        matcher.packed[name].load(matcher.model, value)
    elif earlier == name:
        load_shard(matcher.model, target, value)
    else:
        part = shards.local_shard(target).cut(value)
        if not torch.equal(local_tensor(target), part.to(target.device, target.dtype)):
            raise CheckpointError(
                f"{earlier} and {name} are one tensor in the model, but differ in the weights. "
                f"Give {name} a parameter of its own before lk.parallelize and lk.load_weights."
            )


def convert_names(
    model: nn.Module, targets: Mapping[str, Tensor], tensors: Iterable[Any], rename: Rename | None
) -> Iterator[SourceTensor]:
    """Apply `rename` and then transformers' conversion rules to a mapping or an iterator of tensors.

    Tensors that have to be fused are held back until the rest of their group has come. An iterator's tensors
    are in memory, so their group is released as soon as it is complete.
    """
    rules = ConversionRules(model, targets)
    is_mapping = isinstance(tensors, Mapping)
    if isinstance(tensors, Mapping):
        by_key = tensors
        tensors = ((key, by_key[key]) for key in sorted(by_key, key=lambda key: natural_order(str(key))))
    waiting: dict[str, Conversion] = {}
    for key, value in tensors:
        if not isinstance(value, Tensor | StoredTensor):
            raise CheckpointError(
                f"the weights' entry {key!r} is a {type(value).__name__}, not a tensor. Pass the state dict "
                "itself, or read a whole checkpoint with lk.load."
            )
        if (renamed := _renamed(key, rename)) is not None:
            route = rules.route(renamed)
            if route.pattern is None or route.name not in targets:
                yield SourceTensor(route.name, value, [key])
            else:
                waiting.setdefault(route.name, Conversion(rules, route)).add(route.pattern, key, value)
                if not is_mapping and waiting[route.name].is_complete(targets):
                    yield from waiting.pop(route.name).outputs()
        del value  # Free it before the iterator makes the next tensor.
    for name in list(waiting):
        yield from waiting.pop(name).outputs()


def _renamed(key: str, rename: Rename | None) -> str | None:
    if callable(rename):
        return rename(key)
    for pattern, replacement in (rename or {}).items():
        key = re.sub(pattern, replacement, key)
    return key


class Conversion:
    """A group of stored tensors that one of transformers' converters combines, such as a layer's experts.

    `outputs` runs the converter on meta tensors to get names and shapes. `read` runs it on the values.
    """

    def __init__(self, rules: ConversionRules, route: Route) -> None:
        self._rules, self._route = rules, route
        self._by_pattern: dict[str, dict[str, Any]] = {}

    def add(self, pattern: str, key: str, value: Tensor | StoredTensor) -> None:
        self._by_pattern.setdefault(pattern, {})[key] = value

    def is_complete(self, targets: Mapping[str, Tensor]) -> bool:
        held = sum(value.shape.numel() for group in self._by_pattern.values() for value in group.values())
        needed = sum(targets[name].numel() for name in self._rules.outputs(self._route) if name in targets)
        return held >= needed and len(self._by_pattern) == len(self._rules.inputs(self._route))

    def outputs(self) -> Iterator[SourceTensor]:
        keys = [key for group in self._by_pattern.values() for key in group]
        try:
            shapes = self._convert(lambda value: torch.empty(value.shape, dtype=value.dtype, device="meta"))
        except (RuntimeError, ValueError, LookupError) as error:
            raise CheckpointError(
                f"can't make {self._route.name} from the weights' {some(keys, 2)}: "
                f"{first_line(error)}. Some are missing or have the wrong shape."
            ) from error
        for name, like in shapes.items():
            yield SourceTensor(name, ConvertedTensor(self, name, like), keys)

    @property
    def stacks_experts(self) -> bool:
        return self._rules.stacks_experts(self._route)

    def read(self, name: str, region: Region) -> Tensor:
        if not self.stacks_experts:
            return self._results[name][region]
        # Convert one expert at a time, and only those in the region.
        experts = range(len(next(iter(self._groups.values()))))[region[0]]
        first = self._expert(name, 0)[region[1:]]
        part = first.new_empty(len(experts), *first.shape)
        for row, expert in zip(part, experts, strict=True):
            row.copy_(self._expert(name, expert)[region[1:]])
        return part

    def _expert(self, name: str, number: int) -> Tensor:
        return self._convert(lambda value: value[...], slice(number, number + 1))[name][0]

    @cached_property
    def _results(self) -> dict[str, Tensor]:
        return self._convert(lambda value: value[...])

    @cached_property
    def _groups(self) -> dict[str, list[Any]]:
        return {
            pattern: [group[key] for key in sorted(group, key=natural_order)]
            for pattern, group in self._by_pattern.items()
        }

    def _convert(self, read: Callable[[Any], Tensor], among: slice = slice(None)) -> dict[str, Tensor]:
        tensors = {
            pattern: [read(value) for value in group[among]] for pattern, group in self._groups.items()
        }
        return self._rules.convert(self._route, tensors)


class ConvertedTensor(StoredTensor):
    """One output of a `Conversion`."""

    def __init__(self, conversion: Conversion, name: str, like: Tensor) -> None:
        self._conversion, self._name = conversion, name
        self.shape, self.dtype = like.shape, like.dtype
        self.stacks_experts = conversion.stacks_experts

    def read(self, region: Region) -> Tensor:
        return self._conversion.read(self._name, region)


class GrownTensor(StoredTensor):
    """A stored tensor with extra rows along `dim` for new tokens.

    Each new row is the mean of the old ones, which barely changes the other tokens' probabilities.
    """

    def __init__(self, stored: Tensor | StoredTensor, dim: int, shape: torch.Size) -> None:
        self._stored, self._dim = stored, dim
        self.shape, self.dtype = shape, torch.promote_types(stored.dtype, torch.float32)

    def read(self, region: Region) -> Tensor:
        dim, old = self._dim, self._stored[...]
        # Sum in fp64 so that the order doesn't matter, and in pieces to avoid a whole fp64 copy.
        total: Any = sum(piece.sum(dim, keepdim=True, dtype=torch.float64) for piece in old.split(1024, dim))
        mean = (total / old.shape[dim]).to(self.dtype).expand(self.shape)
        part, kept = mean[region].clone(memory_format=torch.contiguous_format), old[region]
        part.narrow(dim, 0, kept.shape[dim]).copy_(kept)
        return part
