"""A checkpoint's tensors as the model wants them: renamed, fused, split or grown, but not yet read."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lorakit.compat.transformers_loading import ConversionRules, Route, natural_order
from lorakit.errors import CheckpointError, some
from lorakit.parallel.shards import Region
from lorakit.weights.stored import StoredTensor

Rename = Callable[[str], str | None] | Mapping[str, str]


class Arrival(NamedTuple):
    """A tensor under the name that the model would have for it, and the source's keys that it comes from."""

    name: str
    value: Tensor | StoredTensor
    keys: list[str]


def arrivals(
    model: nn.Module, targets: Mapping[str, Tensor], tensors: Iterable[Any], rename: Rename | None
) -> Iterator[Arrival]:
    """A mapping's or an iterator's tensors, through `rename` and then through transformers' rules.

    Tensors that are fused wait for each other. An iterator's take memory meanwhile, so they go on as soon as
    they have as many values as the model needs.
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
                yield Arrival(route.name, value, [key])
            else:
                waiting.setdefault(route.name, Conversion(rules, route)).add(route.pattern, key, value)
                if not is_mapping and waiting[route.name].fills(targets):
                    yield from waiting.pop(route.name).arrivals()
        del value  # Before the iterator makes the next one.
    for name in list(waiting):
        yield from waiting.pop(name).arrivals()


def _renamed(key: str, rename: Rename | None) -> str | None:
    if callable(rename):
        return rename(key)
    for pattern, replacement in (rename or {}).items():
        key = re.sub(pattern, replacement, key)
    return key


class Conversion:
    """The stored tensors that one of transformers' converters takes together, such as a layer's experts.

    `arrivals` runs the converter on meta tensors, for names and shapes. It runs on values when one is read.
    """

    def __init__(self, rules: ConversionRules, route: Route) -> None:
        self._rules, self._route = rules, route
        self._by_pattern: dict[str, dict[str, Any]] = {}

    def add(self, pattern: str, key: str, value: Tensor | StoredTensor) -> None:
        self._by_pattern.setdefault(pattern, {})[key] = value

    def fills(self, targets: Mapping[str, Tensor]) -> bool:
        held = sum(value.shape.numel() for group in self._by_pattern.values() for value in group.values())
        needed = sum(targets[name].numel() for name in self._rules.outputs(self._route) if name in targets)
        return held >= needed and len(self._by_pattern) == len(self._rules.inputs(self._route))

    def arrivals(self) -> Iterator[Arrival]:
        keys = [key for group in self._by_pattern.values() for key in group]
        try:
            shapes = self._convert(lambda value: torch.empty(value.shape, dtype=value.dtype, device="meta"))
        except (RuntimeError, ValueError, LookupError) as error:
            raise CheckpointError(
                f"can't make {self._route.name} from the weights' {some(keys, 2)}: "
                f"{str(error).splitlines()[0].rstrip('.')}. Some of them are missing, or have other shapes."
            ) from error
        for name, like in shapes.items():
            yield Arrival(name, ConvertedTensor(self, name, like), keys)

    @property
    def stacks_experts(self) -> bool:
        return self._rules.stacks_experts(self._route)

    def read(self, name: str, region: Region) -> Tensor:
        if not self.stacks_experts:
            return self._results[name][region]
        # An expert at a time, and only those in the region.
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
    def __init__(self, conversion: Conversion, name: str, like: Tensor) -> None:
        self._conversion, self._name = conversion, name
        self.shape, self.dtype = like.shape, like.dtype
        self.stacks_experts = conversion.stacks_experts

    def read(self, region: Region) -> Tensor:
        return self._conversion.read(self._name, region)


class GrownTensor(StoredTensor):
    """A stored tensor with more rows along `dim`, for new tokens.

    Each new row is the mean of the old ones, which leaves the other tokens' probabilities much as they were.
    """

    def __init__(self, stored: Tensor | StoredTensor, dim: int, shape: torch.Size) -> None:
        self._stored, self._dim = stored, dim
        self.shape, self.dtype = shape, torch.promote_types(stored.dtype, torch.float32)

    def read(self, region: Region) -> Tensor:
        dim, old = self._dim, self._stored[...]
        # In fp64 and in pieces: the order of the sum then doesn't show, and no wide copy is made.
        total: Any = sum(piece.sum(dim, keepdim=True, dtype=torch.float64) for piece in old.split(1024, dim))
        mean = (total / old.shape[dim]).to(self.dtype).expand(self.shape)
        part, kept = mean[region].clone(memory_format=torch.contiguous_format), old[region]
        part.narrow(dim, 0, kept.shape[dim]).copy_(kept)
        return part
