"""lorakit's exceptions, their short tracebacks in IPython, and helpers for writing error messages."""

import difflib
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from types import TracebackType

_HIDDEN_PACKAGES = ("lorakit", "IPython", "contextlib")


class LorakitError(Exception):
    """Base of all lorakit errors."""

    def _render_traceback_(self) -> list[str]:
        return _users_traceback(self)


class ConfigError(LorakitError, ValueError):
    """A setting, or an order of calls, that can't work."""


class DataError(LorakitError, ValueError):
    """Data that can't be read or trained on."""


class CheckpointError(LorakitError):
    """A run folder, checkpoint or adapter that can't be written or read."""


class MissingKeyError(CheckpointError, KeyError):
    """A strict load needs a key that the source lacks."""

    __str__ = Exception.__str__  # KeyError's __str__ would put the whole message in quotes.


class RankError(LorakitError):
    """A rank raised, died or stalled. `.rank` is its number, and `.cause` is its exception, if any."""

    def __init__(self, message: str, rank: int | None = None, cause: BaseException | None = None) -> None:
        super().__init__(message)
        self.rank = rank
        self.cause = cause


@contextmanager
def brief_interrupt(note: str = "") -> Iterator[None]:
    """In IPython, show a KeyboardInterrupt at the user's line, without lorakit's frames."""
    try:
        yield
    except KeyboardInterrupt as interrupt:
        interrupt._render_traceback_ = partial(_users_traceback, interrupt)  # type: ignore[attr-defined]
        if note:
            interrupt.add_note(note)
        raise


def _users_traceback(error: BaseException) -> list[str]:
    """IPython's traceback without lorakit's frames. `error` keeps its own frames for `%debug`."""
    earlier = error.__cause__ or error.__context__
    while earlier is not None and earlier.__traceback__ is not None and earlier is not error:
        earlier.__traceback__ = _outside_lorakit(earlier.__traceback__)
        earlier = earlier.__cause__ or earlier.__context__
    frames = _outside_lorakit(error.__traceback__)
    formatter = sys.modules["IPython"].get_ipython().InteractiveTB
    lines = formatter.structured_traceback(type(error), error, frames, tb_offset=0)
    # IPython 7 leaves out an exception's notes.
    return lines + [note for note in getattr(error, "__notes__", ()) if note not in "\n".join(lines)]


def _outside_lorakit(frames: TracebackType | None) -> TracebackType | None:
    if frames is None:
        return None
    rest = _outside_lorakit(frames.tb_next)
    if frames.tb_frame.f_globals.get("__name__", "").partition(".")[0] in _HIDDEN_PACKAGES:
        return rest
    return TracebackType(rest, frames.tb_frame, frames.tb_lasti, frames.tb_lineno)


def nearest(name: str, known: Iterable[str]) -> str:
    """The known names that are most similar to `name`, as a hint for an error message."""
    names, initials = sorted(set(known)), "".join(word[:1] for word in name.split("_"))
    if len(initials) > 1 and initials in names:  # Such as lr for learning_rate.
        return initials
    return ", ".join(difflib.get_close_matches(name, names, n=3, cutoff=0)) or "none"


def first_line(error: BaseException) -> str:
    """The start of another library's error, as a clause for a message."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0].rstrip(".")


def some(names: Iterable[str], limit: int = 4) -> str:
    """The first few names, and how many more there are, for a message."""
    listed = list(names)
    rest = f" and {len(listed) - limit} more" if len(listed) > limit else ""
    return ", ".join(listed[:limit]) + rest
