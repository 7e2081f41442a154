"""Digests of a user's functions and classes, and of the globals that they read."""

import copyreg
import dataclasses
import hashlib
import inspect
import sys
from collections.abc import Mapping
from contextlib import suppress
from enum import Enum
from functools import partial
from pathlib import PurePath
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lorakit.compat.tensors import local_tensor
from lorakit.ranks.serialization import names_read, own_file

_MAX_DEPTH = 12
_ATOMS = (str, bytes, int, float, complex, type(None), Enum, PurePath, range, np.generic, torch.dtype)


def code_digests(value: Any, *, private: bool = False) -> dict[str, str]:
    """A digest of `value` under "", and one for each global that its code reads, under that global's name.

    The user's own code counts by its bytecode, so comments and line numbers don't. A library's counts by its
    name, and a library's object by its public attributes. With `private`, an object that keeps its state
    elsewhere, such as a compiled pattern or a DataFrame, counts by that state. Stored runs and the names of
    a sweep's folders hold the digests without it, so those can't change.
    """
    walk = _Walk(private)
    digests = {"": _digest(walk.summary(value))}
    while pending := [name for name in walk.globals if name not in digests]:
        digests |= {name: _digest(walk.summary(walk.globals[name])) for name in pending}
    return digests


def function_name(function: Any) -> str:
    return getattr(function, "__name__", type(function).__name__)


def function_label(function: Any) -> str:
    """Its name and a short digest, which tells one lambda or redefinition from another."""
    return f"{function_name(function)} #{code_digests(function)[''][:8]}"


class _Walk:
    def __init__(self, private: bool) -> None:
        self._private = private
        # Pickled state nests deeply. Each value is kept beside its digest, so that its id isn't used again.
        self._max_depth = 2 * _MAX_DEPTH if private else _MAX_DEPTH
        self._known: dict[int, tuple[Any, str]] = {}
        self.globals: dict[str, Any] = {}
        self._path: list[int] = []

    def summary(self, value: Any) -> Any:
        """Plain data whose repr changes with `value`, and is the same in another process."""
        if isinstance(value, _ATOMS):
            return value
        if isinstance(value, ModuleType):
            return value.__name__
        if id(value) in self._path or len(self._path) > self._max_depth:
            return None
        self._path.append(id(value))
        try:
            if not self._private:
                return self._contents(value)
            if id(value) not in self._known:
                self._known[id(value)] = value, _digest(self._contents(value))
            return self._known[id(value)][1]
        finally:
            self._path.pop()

    def _contents(self, value: Any) -> Any:
        if self._private and isinstance(value, np.ndarray) and value.dtype == object:
            return self.summary(value.tolist())  # The repr of an object may be its address.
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
        if self._private and inspect.isroutine(value) and (owner := _owner(value)) is not None:
            # random.choice is a method of a generator that each process seeds anew.
            name = getattr(value, "__name__", "")
            if getattr(sys.modules.get(type(owner).__module__), name, None) is value:
                return name
            return self.summary((getattr(value, "__func__", name), owner))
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
        elif self._private and not dataclasses.is_dataclass(value):
            with suppress(Exception):  # What can't be pickled never reaches a rank.
                attributes = _private_state(value, attributes) or attributes
        return self.summary(dict(sorted(attributes.items())))


def _private_state(value: Any, public: dict[str, Any]) -> dict[str, Any]:
    """The state of an object that its `public` attributes don't describe, as NumPy or pickle reads it."""
    kind = type(value)
    if public and _is_users(kind.__module__):
        return {}
    if hasattr(kind, "__array__"):  # How a table pickles depends on how it was made.
        return {"values": np.asarray(value), "labels": getattr(value, "axes", None)}
    methods = ("__reduce_ex__", "__reduce__", "__getstate__")
    if public and all(getattr(kind, name) is getattr(object, name) for name in methods):
        return {}
    reduced = (
        copyreg.dispatch_table[kind](value) if kind in copyreg.dispatch_table else value.__reduce_ex__(4)
    )
    if isinstance(reduced, str):
        return {"name": reduced}
    return {"arguments and state": reduced[1:3], "items": [list(items or ()) for items in reduced[3:5]]}


def _owner(method: Any) -> Any:
    owner = getattr(method, "__self__", None)
    return None if isinstance(owner, ModuleType | type) else owner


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
