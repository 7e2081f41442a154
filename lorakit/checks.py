"""Validation of the settings that users pass."""

import functools
import inspect
from collections.abc import Iterable
from numbers import Integral, Real
from typing import Any, TypeVar

from lorakit.errors import ConfigError, nearest

Kind = TypeVar("Kind", bound=type)


class Settings:
    """Base of the frozen dataclasses whose fields are written by name to TOML files and run.json."""


class UnknownSetting(ConfigError, TypeError):
    """An unknown keyword. It is also a TypeError, which is what Python would raise."""


def require_known(owner: str, given: Iterable[str], known: Iterable[str]) -> None:
    names = list(known)
    if unknown := [name for name in given if name not in names]:
        raise UnknownSetting(f"{owner} has no setting {unknown[0]!r}. Nearest: {nearest(unknown[0], names)}.")


def suggesting_names(kind: Kind) -> Kind:
    """A class decorator: a misspelt keyword raises an error that suggests the nearest ones."""
    init, known = vars(kind)["__init__"], inspect.signature(kind).parameters

    @functools.wraps(init)
    def checked(self: object, *args: Any, **options: Any) -> None:
        require_known(kind.__name__, options, known)
        init(self, *args, **options)

    kind.__init__ = checked  # type: ignore[misc]
    return kind


def plain_numbers(settings: object) -> None:
    """Replace NumPy scalars in a frozen dataclass with Python numbers, which JSON can store."""
    for name, value in vars(settings).items():
        if type(value).__module__ == "numpy" and value.ndim == 0:
            vars(settings)[name] = value.item()


def require_count(name: str, value: object, minimum: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ConfigError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")


def require_optional_counts(**counts: object) -> None:
    for name, count in counts.items():
        if count is not None:
            require_count(name, count)


def require_seed(seed: Any) -> None:
    require_count("seed", seed, 0)
    if seed >= 2**64:
        raise ConfigError(f"seed must be below 2**64, which is torch's limit, not {seed}.")


def require_number(name: str, value: object, low: float, below: float = float("inf")) -> None:
    if isinstance(value, bool) or not isinstance(value, Real) or not low <= float(value) < below:
        limit = f" and below {below}" if below != float("inf") else ""
        raise ConfigError(f"{name} must be a number of at least {low}{limit}, not {value!r}.")


def require_choice(name: str, value: object, choices: Iterable[object]) -> None:
    listed = list(choices)
    if value not in listed:
        raise ConfigError(f"{name} must be one of {', '.join(map(repr, listed))}, not {value!r}.")
