"""Sends functions and values between the caller and its ranks.

They are pickled with cloudpickle. When that fails, or the result is huge, the variable at fault is named. The
user's own modules are imported on the ranks, and imported again when their files change.
"""

import contextlib
import functools
import importlib
import io
import linecache
import marshal
import os
import pickle
import reprlib
import sys
import sysconfig
import types
import warnings
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib import import_module
from importlib.machinery import PathFinder
from types import ModuleType
from typing import Any

import cloudpickle
import torch

from lorakit.compat.tensors import is_dtensor
from lorakit.errors import ConfigError

HUGE_BYTES = 100 * 2**20

# A class defined in a cell goes to the ranks by value, and comes back as its id. If it came back by value,
# cloudpickle would overwrite its methods with copies that no longer see the kernel's globals.
_sent_classes: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()
_received_classes: weakref.WeakKeyDictionary[type, int] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Serialized:
    """A pickled value, with the source of the cells that its functions came from."""

    data: bytes
    sources: dict[str, list[str]]

    def load(self) -> Any:
        for filename, lines in self.sources.items():
            remember_source(filename, lines)
        unpickler = pickle.Unpickler(io.BytesIO(self.data))
        value = unpickler.load()
        _received_classes.update(unpickler.load())
        return value


def remember_source(filename: str, lines: list[str]) -> None:
    """Let tracebacks and `inspect` show source code that has no file, such as a cell's."""
    linecache.cache[filename] = (sum(map(len, lines)), None, lines, filename)


def serialize(named: Mapping[str, Any], *, back: bool = False) -> Serialized:
    """Pickle `named`'s values as a list, for the ranks or `back` for the caller. Errors use the names."""
    file = io.BytesIO()
    pickler = _Pickler(file, back)
    try:
        pickler.dump(list(named.values()))
    except Exception as error:
        name, part = _find_culprit(named, back, lambda size: size is None)
        fix = "Return tensors, numbers or other plain data." if back else "Create it on the ranks instead."
        raise ConfigError(
            f"{name}, of type {type(part).__name__}, can't be sent {'back from' if back else 'to'} the ranks "
            f"({error}). {fix}"
        ) from None
    pickler.dump(dict(pickler.classes))
    pickler.dump(dict(pickler.versions))  # An edit to a module changes the bytes, so %%ranks resends.
    return Serialized(file.getvalue(), pickler.sources)


def warn_if_huge(named: Mapping[str, Any], serialized: Serialized) -> None:
    """Warn about a huge variable that a function captures. A huge argument is assumed to be deliberate."""
    if len(serialized.data) > HUGE_BYTES:
        functions = {name: value for name, value in named.items() if isinstance(value, types.FunctionType)}
        name, part = _find_culprit(functions, False, lambda size: size > HUGE_BYTES)
        if part is not None:
            warnings.warn(
                f"{name} is {_size(part, False) / 2**20:,.0f} MB, and is copied to every rank on every call. "
                "Create or load it inside the function instead.",
                stacklevel=4,
            )


def _sent_class(number: int) -> type:
    return _sent_classes[number]


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: Any, back: bool) -> None:
        super().__init__(file, protocol=5)
        self.back = back
        self.sources: dict[str, list[str]] = {}
        self.classes: dict[type, int] = {}
        self.versions: dict[str, object] = {}

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            if is_dtensor(value):
                raise TypeError("a DTensor belongs to its ranks: take .full_tensor() or .to_local()")
            if self.back and value.is_cuda:  # Otherwise the caller would take memory on every rank's GPU.
                if isinstance(value, torch.nn.Parameter):
                    return torch.nn.Parameter, (value.detach().cpu(), value.requires_grad)
                return torch.Tensor.detach, (value.detach().cpu(),)
        if isinstance(value, types.CodeType):  # cloudpickle would drop its file name.
            if not self.back and not os.path.exists(value.co_filename):
                self.sources[value.co_filename] = linecache.getlines(value.co_filename)
            return marshal.loads, (marshal.dumps(value, 2),)  # Later formats vary with reference counts.
        if isinstance(value, types.ModuleType) and type(value) is not types.ModuleType:
            return import_module, (value.__name__,)  # cloudpickle refuses torch.backends.cudnn.
        if isinstance(value, type) and self.back and value in _received_classes:
            return _sent_class, (_received_classes[value],)
        if isinstance(value, type | types.FunctionType | types.ModuleType):
            name = value.__name__ if isinstance(value, types.ModuleType) else value.__module__
            if file := own_file(name):
                _send_by_value_unless_importable(name, file)
                self.versions[file] = _file_version(file)
        reduced = super().reducer_override(value)
        if reduced is not NotImplemented and isinstance(value, type) and not self.back:
            _sent_classes[id(value)], self.classes[value] = value, id(value)
        return reduced


def _size(value: Any, back: bool) -> Any:
    """The value's size in bytes when pickled, or None if it can't be pickled."""
    with contextlib.suppress(Exception):
        _Pickler(file := io.BytesIO(), back).dump(value)
        return file.tell()
    return None


def _find_culprit(named: Mapping[str, Any], back: bool, is_culprit: Any) -> tuple[str, Any]:
    """The name and value of the innermost part for whose serialized size `is_culprit` holds."""
    found: tuple[str, Any] = ("The value", None)
    seen: set[int] = set()
    parts: Iterator[tuple[str, Any]] = iter(named.items())
    while len(seen) < 20:
        suspect = next(((n, p) for n, p in parts if id(p) not in seen and is_culprit(_size(p, back))), None)
        if suspect is None:
            break
        found = suspect
        seen.add(id(found[1]))
        if not isinstance(found[1], types.FunctionType | type) and _size(found[1], back) is not None:
            break  # It is enough to name a huge variable, without its parts.
        parts = _parts(*found)
    return found


def _parts(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """What pickling the value would include, each with a name that the user can recognise."""
    if isinstance(value, types.FunctionType):
        variables = {
            key: value.__globals__[key] for key in names_read(value.__code__) if key in value.__globals__
        }
        for key, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            if cell != types.CellType():
                variables[key] = cell.cell_contents
        yield from ((f"`{key}` (used by {value.__qualname__})", part) for key, part in variables.items())
        yield from ((f"A default of {value.__qualname__}", part) for part in value.__defaults__ or ())
    elif isinstance(value, functools.partial):
        yield from ((name, part) for part in (value.func, *value.args, *value.keywords.values()))
    elif isinstance(value, types.MethodType):
        yield f"{name}.__self__", value.__self__
    elif isinstance(value, Mapping):
        yield from ((f"{name}[{reprlib.repr(key)}]", part) for key, part in value.items())
    elif isinstance(value, list | tuple):
        yield from ((f"{name}[{index}]", part) for index, part in enumerate(value))
    elif not isinstance(value, io.IOBase) and "ipywidgets" not in type(value).__module__:
        yield from ((f"{name}.{key}", part) for key, part in getattr(value, "__dict__", {}).items())
        yield name, type(value)


def names_read(code: types.CodeType) -> Iterator[str]:
    """The names of the globals and attributes that the code uses, nested functions included."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from names_read(constant)


_STDLIB = sysconfig.get_path("stdlib")
_NEVER_RELOADED = ("__main__", "__mp_main__", "lorakit", "torch")
_loaded: dict[str, tuple[str, object]] = {}


def own_file(name: str) -> str | None:
    """The file of a loaded module that the user may be editing, or None for a library's module."""
    module = sys.modules.get(name)
    if type(module) is not ModuleType or name.partition(".")[0] in _NEVER_RELOADED:
        return None
    file = vars(module).get("__file__")
    editable = file and file.endswith(".py") and not file.startswith(_STDLIB) and "-packages/" not in file
    return file if editable else None


def _file_version(file: str) -> tuple[int, int] | None:
    with contextlib.suppress(OSError):
        status = os.stat(file)
        return status.st_mtime_ns, status.st_size
    return None


def _send_by_value_unless_importable(name: str, file: str) -> None:
    """A module loaded from a path, as pytest and `runpy` do it, can't be imported by its name on a rank."""
    if not _importable(name.partition(".")[0], file, os.getcwd(), tuple(sys.path)):
        cloudpickle.register_pickle_by_value(sys.modules[name])


@functools.lru_cache(maxsize=256)
def _importable(package: str, file: str, *_search_path: object) -> bool:
    """The search path is an argument only because the cached answer depends on it."""
    for finder in sys.meta_path:
        if spec := finder.find_spec(package, None):
            return spec.origin == file or file.startswith(tuple(spec.submodule_search_locations or ()))
    return False


def record_loaded_modules(started: int) -> None:
    """On a rank, after a job that began at `started`: record the versions of the user's loaded modules."""
    for name in sys.modules.keys() - _loaded.keys():
        file = own_file(name)
        seen = _file_version(file) if file else None
        # A file that was written during the job may be newer than its import, so it counts as edited.
        _loaded[name] = (file or "", seen if seen and seen[0] < started else None)


def unload_edited_modules() -> None:
    """On a rank, before a job: if one of the user's modules changed, unload all, since they share names."""
    importlib.invalidate_caches()
    own = {name: entry for name, entry in _loaded.items() if entry[0]}
    stale = [
        name for name, (file, seen) in own.items() if _file_version(file) != seen or _shadowed(name, file)
    ]
    if not stale:
        return
    for name in stale:
        # Byte code is dated to the second, so Python could miss a quick edit.
        with contextlib.suppress(OSError, KeyError, AttributeError, TypeError):
            os.remove(sys.modules[name].__cached__)
    for name in own:
        sys.modules.pop(name, None)
        del _loaded[name]
        package, _, attribute = name.rpartition(".")
        if package in sys.modules and package not in own:  # A namespace package has no file, and stays.
            vars(sys.modules[package]).pop(attribute, None)


def _shadowed(name: str, file: str) -> bool:
    """Whether importing `name` would now find another file, as after a change of directory."""
    spec = None if "." in name else PathFinder.find_spec(name)
    return spec is not None and spec.origin not in (None, file)
