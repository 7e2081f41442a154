"""Serializing functions and values for another process, and saying which one can't be.

The user's own modules: making sure that ranks have them, and have them as they are on disk now.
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

_STDLIB = sysconfig.get_path("stdlib")
_NEVER_RELOADED = ("__main__", "__mp_main__", "lorakit", "torch")
_loaded: dict[str, tuple[str, object]] = {}


def own_file(name: str) -> str | None:
    """The file of a loaded module, if it is one that the user may be editing."""
    module = sys.modules.get(name)
    if type(module) is not ModuleType or name.partition(".")[0] in _NEVER_RELOADED:
        return None
    file = vars(module).get("__file__")
    editable = file and file.endswith(".py") and not file.startswith(_STDLIB) and "-packages/" not in file
    return file if editable else None


def version(file: str) -> tuple[int, int] | None:
    """Something that changes when the file does."""
    with contextlib.suppress(OSError):
        status = os.stat(file)
        return status.st_mtime_ns, status.st_size
    return None


def send_by_value_unless_importable(name: str, file: str) -> None:
    """A module loaded from a path, as pytest and `runpy` do it, can't be imported by its name on a rank."""
    if not _importable(name.partition(".")[0], file, os.getcwd(), tuple(sys.path)):
        cloudpickle.register_pickle_by_value(sys.modules[name])


@functools.lru_cache(maxsize=256)
def _importable(package: str, file: str, *_search_path: object) -> bool:
    for finder in sys.meta_path:
        if spec := finder.find_spec(package, None):
            return spec.origin == file or file.startswith(tuple(spec.submodule_search_locations or ()))
    return False


def note_loaded(started: int) -> None:
    """On a rank, after a job that `started` at this time: record which of the user's modules it holds."""
    for name in sys.modules.keys() - _loaded.keys():
        file = own_file(name)
        seen = version(file) if file else None
        _loaded[name] = (file or "", seen if seen and seen[0] < started else None)  # Or edited since import.


def forget_edited() -> None:
    """On a rank, before a job: if a module changed, forget them all, as they hold each other's names."""
    importlib.invalidate_caches()
    own = {name: entry for name, entry in _loaded.items() if entry[0]}
    stale = [name for name, (file, seen) in own.items() if version(file) != seen or _shadowed(name, file)]
    if not stale:
        return
    for name in stale:
        # Bytecode is dated to the second, so a quick edit can pass for the old file.
        with contextlib.suppress(OSError, KeyError, AttributeError, TypeError):
            os.remove(sys.modules[name].__cached__)
    for name in own:
        sys.modules.pop(name, None)
        del _loaded[name]
        package, _, attribute = name.rpartition(".")
        if package in sys.modules and package not in own:  # A namespace package has no file, and stays.
            vars(sys.modules[package]).pop(attribute, None)


def _shadowed(name: str, file: str) -> bool:
    spec = None if "." in name else PathFinder.find_spec(name)
    return spec is not None and spec.origin not in (None, file)


HUGE_BYTES = 100 * 2**20

# A cell's class goes to the ranks by value and comes back by number. By value again, cloudpickle would
# overwrite the kernel's methods with copies that no longer see the kernel's globals.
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
    """Let tracebacks and `inspect` show lines that are in no file."""
    linecache.cache[filename] = (sum(map(len, lines)), None, lines, filename)


def serialize(named: Mapping[str, Any], *, back: bool = False) -> Serialized:
    """The list of `named`'s values for the ranks, or `back` for their caller. The names are for errors."""
    file = io.BytesIO()
    pickler = _Pickler(file, back)
    try:
        pickler.dump(list(named.values()))
    except Exception as error:
        name, part = _trace(named, back, lambda size: size is None)
        fix = "Return tensors, numbers or other plain data." if back else "Create it on the ranks instead."
        raise ConfigError(
            f"{name}, of type {type(part).__name__}, can't be sent {'back from' if back else 'to'} the ranks "
            f"({error}). {fix}"
        ) from None
    pickler.dump(dict(pickler.classes))
    pickler.dump(dict(pickler.versions))  # Never read: it makes the bytes differ when a module was edited.
    return Serialized(file.getvalue(), pickler.sources)


def warn_if_huge(named: Mapping[str, Any], serialized: Serialized) -> None:
    """Point out a large variable that a function drags along. Large arguments are taken to be meant."""
    if len(serialized.data) > HUGE_BYTES:
        functions = {name: value for name, value in named.items() if isinstance(value, types.FunctionType)}
        name, part = _trace(functions, False, lambda size: size > HUGE_BYTES)
        if part is not None:
            warnings.warn(
                f"{name} is {_size(part, False) / 2**20:,.0f} MB, and is copied to every rank on every call. "
                "Create or load it inside the function instead.",
                stacklevel=4,
            )


def _sent_class(number: int) -> type:
    return _sent_classes[number]


def _same(value: Any) -> Any:
    return value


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
            if self.back and value.is_cuda:  # Or the kernel would take memory on every rank's GPU.
                copy = value.detach().cpu()
                is_parameter = isinstance(value, torch.nn.Parameter)
                return (torch.nn.Parameter, (copy, value.requires_grad)) if is_parameter else (_same, (copy,))
        if isinstance(value, types.CodeType):  # cloudpickle would drop its file name.
            if not self.back and not os.path.exists(value.co_filename):
                self.sources[value.co_filename] = linecache.getlines(value.co_filename)
            return marshal.loads, (marshal.dumps(value, 2),)  # Later versions vary with reference counts.
        if isinstance(value, types.ModuleType) and type(value) is not types.ModuleType:
            return import_module, (value.__name__,)  # cloudpickle refuses torch.backends.cudnn.
        if isinstance(value, type) and self.back and value in _received_classes:
            return _sent_class, (_received_classes[value],)
        if isinstance(value, type | types.FunctionType | types.ModuleType):
            name = value.__name__ if isinstance(value, types.ModuleType) else value.__module__
            if file := own_file(name):
                send_by_value_unless_importable(name, file)
                self.versions[file] = version(file)
        reduced = super().reducer_override(value)
        if reduced is not NotImplemented and isinstance(value, type) and not self.back:
            _sent_classes[id(value)], self.classes[value] = value, id(value)
        return reduced


class _Counter:
    size = 0

    def write(self, data: Any) -> None:
        self.size += memoryview(data).nbytes


def _size(value: Any, back: bool) -> Any:
    """Bytes when serialized, or None if it can't be."""
    counter = _Counter()
    try:
        _Pickler(counter, back).dump(value)
    except Exception:
        return None
    return counter.size


def _trace(named: Mapping[str, Any], back: bool, is_culprit: Any) -> tuple[str, Any]:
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
            break  # For a huge variable its name says enough.
        parts = _parts(*found)
    return found


def _parts(name: str, value: Any) -> Iterator[tuple[str, Any]]:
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
    """The globals and attributes that the code, or a function inside it, names."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from names_read(constant)
