"""An experiment as a TOML file that moves from a notebook to a cluster."""

import importlib
import json
import os
import re
import sys
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w

from lorakit.checks import Settings
from lorakit.errors import ConfigError
from lorakit.files import StrPath, names_files, replacing
from lorakit.train.settings import PATHS, Made, from_plain, leaves_lora_to_adapter, to_plain

# TOML has no None. These two aren't None by default, so they say it with `false`.
_SWITCHED_OFF = ("lora", "max_grad_norm")
_FILES = (*PATHS, "model.chat_template")
_FUNCTIONS = re.compile(r"model|optimizer|loss|grade|metrics(\..*)?|data\.collate")
_REFERENCE = re.compile(r"[A-Za-z_][\w.]*:[A-Za-z_][\w.]*")


def save(experiment: Settings, file: StrPath) -> None:
    path = Path(file).expanduser()

    def special(field: str, value: Any) -> str:
        if isinstance(value, str):
            is_relative = not os.path.isabs(value) and names_files(value)
            return os.path.relpath(value, path.parent) if is_relative else value
        if callable(value):
            return _reference(field, value)
        raise ConfigError(
            f"{field} is held in memory, which a TOML file can't name. Write it to a file, and give the path."
        )

    settings = to_plain(experiment, special)
    settings |= {name: False for name in _SWITCHED_OFF if settings[name] is None}
    if leaves_lora_to_adapter(settings) and not getattr(experiment, "takes_lora_from_adapter", False):
        # The whole table would read as nobody's choice.
        settings["lora"] = {"rank": settings["lora"]["rank"]}
    with replacing(path) as draft:
        draft.write_text(tomli_w.dumps(_without_unset(settings)), encoding="utf-8")


def load(experiment_class: type[Made], file: StrPath) -> Made:
    path = Path(file).expanduser()
    try:
        raw = path.read_bytes()
        settings = tomllib.loads(raw.decode(json.detect_encoding(raw)))
    except (OSError, ValueError) as error:
        raise ConfigError(
            f"can't read {path} as TOML: {getattr(error, 'strerror', None) or error}."
        ) from error

    def revived(field: str, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: revived(f"{field}.{key}".lstrip("."), inner) for key, inner in value.items()}
        if isinstance(value, list) and field in _FILES:
            return [revived(field, inner) for inner in value]
        if isinstance(value, str) and _FUNCTIONS.fullmatch(field) and _REFERENCE.fullmatch(value):
            return _imported(value, path.parent)
        is_relative_path = field in _FILES and isinstance(value, str) and not os.path.isabs(value)
        if is_relative_path and names_files(path.parent / value):
            beside = os.path.abspath(path.parent / value)
            return os.path.relpath(beside) if Path(beside).is_relative_to(Path.cwd()) else beside
        return None if value is False and field in _SWITCHED_OFF else value

    if leaves_lora_to_adapter(settings):
        del settings["lora"]
    try:
        return from_plain(experiment_class, revived("", settings))
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from error


def _reference(field: str, function: Any) -> str:
    module, name = getattr(function, "__module__", None), getattr(function, "__qualname__", "<unnamed>")
    if module in (None, "__main__") or "<" in name:
        raise ConfigError(
            f"{field} is a function from a cell, a script or another function, which a TOML file can't name. "
            "Move it to the top level of a .py file beside the TOML file, and import it from there."
        )
    return f"{module}:{name}"


def _imported(reference: str, folder: Path) -> Any:
    module, _, name = reference.partition(":")
    # They stay on the path, so that the ranks find the module too.
    sys.path += [place for place in (str(folder.absolute()), os.getcwd()) if place not in sys.path]
    importlib.invalidate_caches()
    try:
        found = importlib.import_module(module)
        for part in name.split("."):
            found = getattr(found, part)
    except (ImportError, AttributeError) as error:
        raise ConfigError(f"can't import {reference!r}: {error}. Put {module}.py beside the file.") from error
    return found


def _without_unset(table: Mapping[str, Any], free_form: bool = False) -> dict[str, Any]:
    kept = {}
    for name, value in table.items():
        if free_form and (value is None or (isinstance(value, list) and None in value)):
            raise ConfigError(f"TOML can't hold the None in {name!r}. Leave that entry out.")
        if isinstance(value, Mapping):
            value = _without_unset(value, free_form or name in ("metadata", "config", "template_options"))
        if free_form or value not in (None, {}):
            kept[name] = value
    return kept
