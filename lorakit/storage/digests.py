"""Digests of a user's functions and classes, and of the globals that they read.

A digest of a model's frozen weights, by which a run knows its base again.
"""

import dataclasses
import functools
import hashlib
import inspect
import sys
from collections.abc import Mapping
from enum import Enum
from functools import partial
from pathlib import PurePath
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lorakit.compat.tensors import local_tensor
from lorakit.compat.transformers_internals import kept_in_fp32
from lorakit.parallel import process, shards
from lorakit.parallel.model_tensors import frozen
from lorakit.ranks.serialization import names_read, own_file

_MAX_DEPTH = 12
_ATOMS = (str, bytes, int, float, complex, type(None), Enum, PurePath, range, np.generic, torch.dtype)


def code_digests(value: Any) -> dict[str, str]:
    """A digest of `value` under "", and one for each global that its code reads, under that global's name.

    The user's own code counts by its bytecode, so comments and line numbers don't. A library's counts by its
    name, and a library's object by its public attributes. Nothing that is found is called.
    """
    walk = _Walk()
    digests = {"": _digest(walk.summary(value))}
    while pending := [name for name in walk.globals if name not in digests]:
        digests |= {name: _digest(walk.summary(walk.globals[name])) for name in pending}
    return digests


class _Walk:
    def __init__(self) -> None:
        self.globals: dict[str, Any] = {}
        self._path: list[int] = []

    def summary(self, value: Any) -> Any:
        """Plain data whose repr changes with `value`, and is the same in another process."""
        if isinstance(value, _ATOMS):
            return value
        if isinstance(value, ModuleType):
            return value.__name__
        if id(value) in self._path or len(self._path) > _MAX_DEPTH:
            return None
        self._path.append(id(value))
        try:
            return self._contents(value)
        finally:
            self._path.pop()

    def _contents(self, value: Any) -> Any:
        if isinstance(value, Tensor | np.ndarray):
            return _array_summary(value)
        if isinstance(value, Mapping):
            return [self.summary(item) for item in value.items()]
        if isinstance(value, list | tuple):
            return [self.summary(item) for item in value]
        if isinstance(value, set | frozenset):
            return sorted(repr(self.summary(item)) for item in value)
        if isinstance(value, CodeType):
            return value.co_code, value.co_names, self.summary(value.co_consts)
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, partial):
            return self.summary((value.func, value.args, value.keywords))
        if isinstance(value, MethodType):
            return self.summary((value.__func__, value.__self__))
        if isinstance(value, property):
            return self.summary(value.fget)
        if isinstance(value, staticmethod | classmethod):
            return self.summary(value.__func__)
        if inspect.isroutine(value):
            return getattr(value, "__name__", None), self.summary(getattr(value, "__wrapped__", None))
        return self.summary(type(value)), self._state(value)

    def _function(self, function: FunctionType) -> Any:
        if not _is_users(function.__globals__.get("__name__")):
            # A library's decorator, such as torch.no_grad, may hold the user's function.
            return function.__qualname__, self.summary(getattr(function, "__wrapped__", None))
        names = sorted(set(names_read(function.__code__)))
        for name in names:
            if name in function.__globals__ and not name.startswith("__"):
                self._note_global(name, function.__globals__[name], names)
        cells = [cell.cell_contents for cell in function.__closure__ or () if cell != CellType()]
        return self.summary((function.__code__, function.__defaults__, function.__kwdefaults__, cells))

    def _note_global(self, name: str, value: Any, attributes: list[str]) -> None:
        if isinstance(value, ModuleType) and own_file(value.__name__):
            used = {f"{name}.{key}": vars(value)[key] for key in attributes if key in vars(value)}
            self.globals = used | self.globals
        # Two modules may each have a global of this name.
        while self.globals.setdefault(name, value) is not value:
            name += "'"

    def _class(self, kind: type) -> Any:
        if not _is_users(kind.__module__):
            return kind.__qualname__
        members = {
            name: member
            for name, member in sorted(vars(kind).items())
            if isinstance(member, FunctionType) or not name.startswith(("__", "_abc_"))
        }
        return self.summary((kind.__bases__, members))

    def _state(self, value: Any) -> Any:
        attributes = getattr(value, "__dict__", {})
        if dataclasses.is_dataclass(value):
            attributes = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
        elif isinstance(value, nn.Module) or not _is_users(type(value).__module__):
            # A library's private attributes are often caches.
            attributes = {name: each for name, each in attributes.items() if not name.startswith("_")}
        if isinstance(value, nn.Module):
            attributes |= dict(value.named_children()) | dict(value.named_parameters(recurse=False))
            attributes |= dict(value.named_buffers(recurse=False))
        return self.summary(dict(sorted(attributes.items())))


def _is_users(module: str | None) -> bool:
    """Whether it is a notebook, a script, or a file that the user may be editing."""
    return module is None or module == "__main__" or module not in sys.modules or own_file(module) is not None


def _array_summary(array: Tensor | np.ndarray) -> Any:
    if isinstance(array, Tensor):
        if array.is_meta:
            return tuple(array.shape)
        flat = local_tensor(array).to_dense().cpu().reshape(-1).contiguous()
        return (
            tuple(array.shape),
            array.dtype,
            hashlib.sha256(flat.view(torch.uint8).numpy().data).hexdigest(),
        )
    content = repr(array.tolist()).encode() if array.dtype == object else array.tobytes()
    return array.shape, str(array.dtype), hashlib.sha256(content).hexdigest()


def _digest(summary: Any) -> str:
    return hashlib.sha256(repr(summary).encode()).hexdigest()[:16]


_ELEMENTS_AT_ONCE = 2**18  # Each piece is widened to 64 bits.


def base_digest(model: nn.Module) -> str:
    """Two digests in a row. Both are the same in every layout, because sums of integers don't round.

    The first sums each weight's bits, and so can't see their order. It is all that the earliest checkpoints
    have, so a stored digest fits if it is the start of this one. The second first multiplies each element by
    a number for each of its indices.
    """
    weights = frozen(model)
    # The earliest runs held these as narrow as the rest, so they count as that.
    narrow = next((w.dtype for w in weights.values() if w.dtype in (torch.float16, torch.bfloat16)), None)
    kept = kept_in_fp32(model, narrow or torch.float32)
    by_device: dict[torch.device, dict[str, Tensor]] = {}
    local: dict[str, list[int]] = {}
    for name, weight in weights.items():
        counted_as = weight.to(narrow) if weight in kept and weight.is_floating_point() else weight
        if local_tensor(weight).is_cpu:  # Small tensors that stayed would keep the heap from shrinking.
            local[name] = _sums(counted_as).tolist()
        else:
            by_device.setdefault(local_tensor(weight).device, {})[name] = _sums(counted_as)
    for sums in by_device.values():  # One copy to the host for all weights.
        local |= zip(sums, torch.stack(list(sums.values())).tolist(), strict=True)
    by_rank = process.all_gather(local)
    plain, ordered = [], []
    for name, weight in weights.items():
        # Of a weight that isn't split, every rank has counted all.
        counted = by_rank if shards.copies(weight) < process.world_size() else by_rank[:1]
        plain.append((name, tuple(weight.shape), sum(sums[name][0] for sums in counted)))
        ordered.append((name, sum(sums[name][1] for sums in counted) % 2**64))
    return f"{_hash(plain)}-{_hash(ordered)}"


def _sums(weight: Tensor) -> Tensor:
    """This rank's terms of the plain and of the ordered sum. Products overflow, which wraps exactly."""
    shard, part = shards.local_shard(weight), local_tensor(weight)
    sums = torch.zeros(2, dtype=torch.int64, device=part.device)
    if not shard.is_first_copy or not part.numel():
        return sums
    *outer, columns = (
        _multipliers(dim, span, part.device) for dim, span in enumerate(shard.region or [slice(0, 1)])
    )
    rows = functools.reduce(torch.kron, outer, columns.new_ones(1))
    integers = {1: torch.int8, 2: torch.int16}.get(part.element_size(), torch.int32)
    bits = part.reshape(len(rows), len(columns), 1).contiguous().view(integers)
    count = max(1, _ELEMENTS_AT_ONCE * (1 if part.is_cpu else 64) // len(columns))
    for piece, multipliers in zip(bits.split(count), rows.split(count), strict=True):
        wide = piece.sum(-1, dtype=torch.int64) if piece.shape[-1] > 1 else piece[..., 0].long()
        sums[0] += wide.sum()
        sums[1] += (wide.mul_(columns).sum(1) * multipliers).sum()
    return sums


def _multipliers(dim: int, span: slice, device: torch.device) -> Tensor:
    """An odd number that looks random, for each index of a dimension."""
    numbers = (torch.arange(span.start, span.stop, device=device) * 8 + dim + 1) * 0x2545F4914F6CDD1D
    return (numbers ^ (numbers >> 29)) * 0x1B03738712FAD5C9 | 1


def _hash(entries: object) -> str:
    return hashlib.sha256(repr(entries).encode()).hexdigest()
