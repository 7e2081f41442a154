"""Every error that lorakit raises on purpose."""

import difflib
from collections.abc import Iterable
from numbers import Integral, Real


class LorakitError(Exception):
    """Base of all lorakit errors."""


class ConfigError(LorakitError, ValueError):
    """A setting, or an order of calls, that can't work."""


class DataError(LorakitError, ValueError):
    """Data that can't be read or trained on."""


class CheckpointError(LorakitError):
    """A run folder, checkpoint or adapter that can't be written or read."""


class MissingKeyError(CheckpointError, KeyError):
    """A strict load asked for something that the source lacks."""

    __str__ = Exception.__str__  # KeyError's own would quote the whole message.


class RankError(LorakitError):
    """A rank raised, died or stalled: `.rank` is which, `.cause` its exception if it raised one."""

    def __init__(self, message: str, rank: int | None = None, cause: BaseException | None = None) -> None:
        super().__init__(message)
        self.rank = rank
        self.cause = cause


def nearest(name: str, known: Iterable[str]) -> str:
    """The known names most like `name`, for an error's hint."""
    return ", ".join(difflib.get_close_matches(name, sorted(set(known)), n=3, cutoff=0)) or "none"


def some(names: Iterable[str], limit: int = 4) -> str:
    """A list of names, cut short enough for an error."""
    listed = list(names)
    rest = f" and {len(listed) - limit} more" if len(listed) > limit else ""
    return ", ".join(listed[:limit]) + rest


def plain_numbers(settings: object) -> None:
    """Turn NumPy's scalars among a frozen dataclass's fields into Python's, which JSON can hold."""
    for name, value in vars(settings).items():
        if type(value).__module__ == "numpy" and value.ndim == 0:
            vars(settings)[name] = value.item()


def require_count(name: str, value: object, minimum: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ConfigError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")


def require_number(name: str, value: object, low: float, below: float = float("inf")) -> None:
    if isinstance(value, bool) or not isinstance(value, Real) or not low <= float(value) < below:
        limit = f" and below {below}" if below != float("inf") else ""
        raise ConfigError(f"{name} must be a number of at least {low}{limit}, not {value!r}.")


def require_choice(name: str, value: object, choices: Iterable[object]) -> None:
    listed = list(choices)
    if value not in listed:
        raise ConfigError(f"{name} must be one of {', '.join(map(repr, listed))}, not {value!r}.")
