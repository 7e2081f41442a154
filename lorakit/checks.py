"""Checks of the settings that users give."""

import functools
import inspect
from collections.abc import Iterable
from numbers import Integral, Real
from typing import Any, TypeVar

from lorakit.errors import ConfigError, nearest

Kind = TypeVar("Kind", bound=type)


class Settings:
    """A frozen dataclass whose fields are written to TOML files and to run.json, each under its name."""


class UnknownSetting(ConfigError, TypeError):
    """Also the TypeError that Python raises for an unknown keyword."""


def require_known(owner: str, given: Iterable[str], known: Iterable[str]) -> None:
    names = list(known)
    if unknown := [name for name in given if name not in names]:
        raise UnknownSetting(f"{owner} has no setting {unknown[0]!r}. Nearest: {nearest(unknown[0], names)}.")


def suggesting_names(kind: Kind) -> Kind:
    """Make a class answer a misspelt keyword with the nearest ones."""
    init, known = vars(kind)["__init__"], inspect.signature(kind).parameters

    @functools.wraps(init)
    def checked(self: object, *args: Any, **options: Any) -> None:
        require_known(kind.__name__, options, known)
        init(self, *args, **options)

    kind.__init__ = checked  # type: ignore[misc]
    return kind


def plain_numbers(settings: object) -> None:
    """Turn NumPy's scalars among a frozen dataclass's fields into Python's, which JSON can hold."""
    for name, value in vars(settings).items():
        if type(value).__module__ == "numpy" and value.ndim == 0:
            vars(settings)[name] = value.item()


def require_count(name: str, value: object, minimum: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ConfigError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")


def require_seed(seed: Any) -> None:
    require_count("seed", seed, 0)
    if seed >= 2**64:
        raise ConfigError(f"seed must be below 2**64, which is all that torch takes, not {seed}.")


def require_number(name: str, value: object, low: float, below: float = float("inf")) -> None:
    if isinstance(value, bool) or not isinstance(value, Real) or not low <= float(value) < below:
        limit = f" and below {below}" if below != float("inf") else ""
        raise ConfigError(f"{name} must be a number of at least {low}{limit}, not {value!r}.")


def require_choice(name: str, value: object, choices: Iterable[object]) -> None:
    listed = list(choices)
    if value not in listed:
        raise ConfigError(f"{name} must be one of {', '.join(map(repr, listed))}, not {value!r}.")
