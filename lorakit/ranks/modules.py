"""The user's own modules: making sure that ranks have them, and have them as they are on disk now."""

import contextlib
import functools
import importlib
import os
import sys
import sysconfig
from importlib.machinery import PathFinder
from types import ModuleType

import cloudpickle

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
