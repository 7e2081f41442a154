"""Every error that lorakit raises on purpose."""

import difflib
from collections.abc import Iterable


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
