"""An experiment as plain values, for a run's record and for a TOML file that moves to a cluster."""

import dataclasses
import importlib
import inspect
import json
import os
import re
import sys
import tomllib
from collections.abc import Callable, Mapping
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w

import lorakit
from lorakit.checks import Settings, require_known
from lorakit.errors import ConfigError
from lorakit.files import FileList, StrPath, names_files, replacing
from lorakit.lora.config import LoRA
from lorakit.models.pretrained import Pretrained

#: The public class that each table stands for.
_TABLES = {"data": "Data", "lora": "LoRA", "layout": "Layout"}
#: The settings that may hold a path.
PATHS = ("model", "model.name", "model.tokenizer", "weights", "adapter", "data.train", "data.eval")
# Format 1 always writes these. Any other setting is left out while it has its default.
_ALWAYS_WRITTEN = frozenset(
    """
    model data lora layout steps epochs batch_size micro_batch_size lr optimizer weight_decay warmup schedule
    max_grad_norm precision seed shuffle eval_every save_every keep ema ema_snapshots loss metrics weights
    adapter metadata train eval text label prompt response messages max_length eval_limit split_seed collate
    encoding delimiter quoted rank alpha targets dropout exclude rank_pattern alpha_pattern rslora dora
    also_train replicate shard tensor adapters reshard prefetch cpu_offload recompute blocks tensor_plan name
    revision tokenizer trust_remote_code config
    """.split()  # noqa: SIM905
)
IN_MEMORY = "<in memory>"


def to_plain(experiment: Settings, special: Callable[[str, Any], Any]) -> dict[str, Any]:
    """Nested plain values. `special(field, value)` gives those for paths, functions and in-memory data."""

    def plain(field: str, value: Any) -> Any:
        if isinstance(value, Settings):
            value = _written_fields(value)
        elif field in PATHS and isinstance(value, str | os.PathLike):
            return special(field, os.fspath(value))
        elif isinstance(value, FileList):
            return [special(field, path) for path in value]
        elif field in (*PATHS, "data") and not isinstance(value, float | None):
            return special(field, value)
        if isinstance(value, Mapping):
            return {str(key): plain(f"{field}.{key}".lstrip("."), inner) for key, inner in value.items()}
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, list | tuple):
            return [plain(field, inner) for inner in value]
        if field == "layout.blocks" and isinstance(value, type):
            return value.__name__
        return value if isinstance(value, str | int | float | None) else special(field, value)

    return plain("", experiment)


def _written_fields(settings: Any) -> dict[str, Any]:
    parameters = inspect.signature(type(settings)).parameters

    def is_set(name: str, value: Any) -> bool:
        if value is None:
            return isinstance(parameters[name].default, int | float)
        return value != parameters[name].default if isinstance(value, str | int | float) else bool(value)

    values = {entry.name: getattr(settings, entry.name) for entry in dataclasses.fields(settings)}
    return {name: value for name, value in values.items() if name in _ALWAYS_WRITTEN or is_set(name, value)}


def leaves_lora_to_adapter(settings: Mapping[str, Any]) -> bool:
    """Whether there is a starting adapter, beside the whole table that is written for the default LoRA."""
    default = to_plain(LoRA(), lambda field, value: value)
    table = settings.get("lora")
    if not settings.get("adapter") or not isinstance(table, Mapping):
        return False
    # A TOML file leaves out what is None or empty.
    return {name: value for name, value in default.items() if value in (None, {})} | dict(table) == default


def with_paths_from(directory: Path, experiment: Settings) -> Any:
    """The experiment with its relative paths taken from `directory`."""

    def special(field: str, value: Any) -> Any:
        return str(directory / value) if isinstance(value, str) and names_files(directory / value) else value

    settings = to_plain(experiment, special)
    del settings["lora"]  # It holds no path, and must stay marked if it is the default.
    return from_plain(settings | {"lora": vars(experiment)["lora"]})


def is_placeholder(value: Any) -> bool:
    return isinstance(value, str) and (value == IN_MEMORY or value.startswith("<function "))


def flattened(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings under dotted names, such as `lora.rank`."""
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        flat |= flattened(value, f"{prefix}{name}.") if isinstance(value, Mapping) else {prefix + name: value}
    return flat


def differences(*described: Mapping[str, Any]) -> dict[str, list[Any]]:
    """By dotted name, each run's value of the settings in which they differ. Empty records are ignored."""
    flat = [flattened(settings) for settings in described]
    names = dict.fromkeys(name for settings in flat for name in settings)
    return {
        name: [settings.get(name) for settings in flat]
        for name in names
        if any(one.get(name) != other.get(name) for one, other in pairwise(filter(None, flat)))
    }


def from_plain(settings: Mapping[str, Any]) -> Any:
    """The `Experiment` that these plain values describe."""
    fields = dict(settings)
    for name, kind in _TABLES.items():
        if isinstance(fields.get(name), Mapping):
            fields[name] = _build(getattr(lorakit, kind), fields[name])
    if isinstance(model := fields.get("model"), Mapping):
        if "name" not in model:
            raise ConfigError("the model's table needs a name.")
        fields["model"] = Pretrained(
            **{k: v for k, v in model.items() if k != "config"}, **model.get("config", {})
        )
    return _build(lorakit.Experiment, fields)


def _build(kind: Any, given: Mapping[str, Any]) -> Any:
    entries = {entry.name: entry for entry in dataclasses.fields(kind)}
    require_known(kind.__name__, given, entries)
    for name, entry in entries.items():
        if name not in given and entry.default is entry.default_factory is dataclasses.MISSING:
            raise ConfigError(f"{kind.__name__} needs the setting {name!r}.")
    return kind(**given)


# TOML has no None. These aren't None by default, so they say it with `false`.
_SWITCHED_OFF = ("lora", "max_grad_norm", "save_minutes")
_FREE_FORM = ("metadata", "config", "template_options", "sample_options", "processor_options")
_FILES = (*PATHS, "model.chat_template")
_FUNCTIONS = re.compile(r"model|optimizer|loss|grade|metrics(\..*)?|data\.collate")
_REFERENCE = re.compile(r"[A-Za-z_][\w.]*:[A-Za-z_][\w.]*")


def save_toml(experiment: Settings, file: StrPath) -> None:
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
    settings |= {name: False for name in _SWITCHED_OFF if settings.get(name, False) is None}
    if leaves_lora_to_adapter(settings) and not getattr(experiment, "takes_lora_from_adapter", False):
        # The whole table would read as the default, which the adapter's config overrides.
        settings["lora"] = {"rank": settings["lora"]["rank"]}
    with replacing(path) as draft:
        draft.write_text(tomli_w.dumps(_without_unset(settings)), encoding="utf-8")


def load_toml(file: StrPath) -> Any:
    path = Path(file).expanduser()
    try:
        raw = path.read_bytes()
        settings = tomllib.loads(raw.decode(json.detect_encoding(raw)))
    except (OSError, ValueError) as error:
        raise ConfigError(
            f"can't read {path} as TOML: {getattr(error, 'strerror', None) or error}."
        ) from error

    def from_toml(field: str, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: from_toml(f"{field}.{key}".lstrip("."), inner) for key, inner in value.items()}
        if isinstance(value, list) and field in _FILES:
            return [from_toml(field, inner) for inner in value]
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
        return from_plain(from_toml("", settings))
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
            value = _without_unset(value, free_form or name in _FREE_FORM)
        if free_form or value not in (None, {}):
            kept[name] = value
    return kept
