"""An experiment as plain values, for a TOML file and for a run's record, and back."""

import dataclasses
import os
from collections.abc import Callable, Mapping
from typing import Any

from lorakit.adapters.config import LoRA
from lorakit.errors import ConfigError, nearest
from lorakit.parallel.layout import Layout
from lorakit.state.pretrained import Pretrained
from lorakit.tasks.data import Data
from lorakit.training.experiment import Experiment

#: Where a path may stand.
PATHS = ("model", "model.name", "model.tokenizer", "weights", "adapter", "data.train", "data.eval")
IN_MEMORY = "<in memory>"


def to_plain(experiment: Experiment, special: Callable[[str, Any], Any]) -> dict[str, Any]:
    """Nested plain values. `special(field, value)` gives those for paths, functions and in-memory data."""

    def plain(field: str, value: Any) -> Any:
        if isinstance(value, Experiment | Data | LoRA | Layout | Pretrained):
            value = {entry.name: getattr(value, entry.name) for entry in dataclasses.fields(value)}
        elif field in PATHS and isinstance(value, str | os.PathLike):
            return special(field, os.fspath(value))
        elif field in (*PATHS, "data") and not isinstance(value, float | None):
            return special(field, value)
        if isinstance(value, Mapping):
            return {key: plain(f"{field}.{key}".lstrip("."), inner) for key, inner in value.items()}
        if isinstance(value, list | tuple):
            return [plain(field, inner) for inner in value]
        if field == "layout.blocks" and isinstance(value, type):
            return value.__name__
        return value if isinstance(value, str | int | float | None) else special(field, value)

    return plain("", experiment)


def describe(experiment: Experiment) -> dict[str, Any]:
    """The settings as JSON for a run's record. What JSON can't hold is only named, in angle brackets."""

    def special(field: str, value: Any) -> str:
        if isinstance(value, str):
            path = os.path.expanduser(value)
            return os.path.abspath(path) if os.path.exists(path) else value
        return (
            f"<function {getattr(value, '__name__', type(value).__name__)}>" if callable(value) else IN_MEMORY
        )

    return to_plain(experiment, special)


def is_placeholder(value: Any) -> bool:
    return isinstance(value, str) and (value == IN_MEMORY or value.startswith("<function "))


def from_plain(settings: Mapping[str, Any]) -> Experiment:
    fields = dict(settings)
    for name, kind in (("data", Data), ("lora", LoRA), ("layout", Layout)):
        if isinstance(fields.get(name), Mapping):
            fields[name] = _build(kind, fields[name])
    if isinstance(model := fields.get("model"), Mapping):
        if "name" not in model:
            raise ConfigError("the model's table needs a name.")
        fields["model"] = Pretrained(
            **{k: v for k, v in model.items() if k != "config"}, **model.get("config", {})
        )
    return _build(Experiment, fields)


def flattened(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings under dotted names."""
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        flat |= flattened(value, f"{prefix}{name}.") if isinstance(value, Mapping) else {prefix + name: value}
    return flat


def _build(kind: Any, given: Mapping[str, Any]) -> Any:
    entries = {entry.name: entry for entry in dataclasses.fields(kind)}
    for name in given.keys() - entries.keys():
        raise ConfigError(f"{kind.__name__} has no setting {name!r}. Nearest: {nearest(name, entries)}.")
    for name, entry in entries.items():
        if name not in given and entry.default is entry.default_factory is dataclasses.MISSING:
            raise ConfigError(f"{kind.__name__} needs the setting {name!r}.")
    return kind(**given)
