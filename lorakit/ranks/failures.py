"""Finds the error that made a job fail, among the lost connections that follow it, and describes it."""

import concurrent.futures
import contextlib
import copy
import re
import signal
import sys
import time
import traceback
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from lorakit.errors import LorakitError, RankError
from lorakit.ranks.serialization import Serialized, serialize

_THIS_PACKAGE = str(Path(__file__).parent)
_LOST_CONNECTION = re.compile(r"Connection (closed|reset) by|Broken pipe|ncclRemoteError|gloo/transport/tcp")


class Cancelled(RankError, concurrent.futures.CancelledError):
    """The job was cancelled, or its ranks were closed or restarted while it ran."""


@dataclass(frozen=True)
class RemoteError:
    """An exception that a rank raised, in a form that can be sent to the caller."""

    summary: str
    traceback: str
    error: Serialized | None
    time: float

    @classmethod
    def of(cls, error: BaseException) -> "RemoteError":
        now = time.monotonic()
        report = traceback.TracebackException.from_exception(error)
        report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(_THIS_PACKAGE)]
        summary = "".join(traceback.format_exception_only(error)).strip()
        return cls(summary, "".join(report.format()).rstrip(), _serialize_error(error), now)

    @property
    def breaks_rank(self) -> bool:
        """After a lost connection or a fault on the GPU, the process can't run another job."""
        return bool(_LOST_CONNECTION.search(self.summary) or re.search("CUDA error|NCCL error", self.summary))

    def cause(self) -> BaseException:
        with contextlib.suppress(Exception):
            return self.error.load()[0]  # type: ignore[union-attr]
        return LorakitError(self.summary)


def _serialize_error(error: BaseException) -> Serialized | None:
    """Pickle the error itself if it survives that, or else its attributes, or else only its message."""
    with contextlib.suppress(Exception):
        if copy.copy(error).args == error.args:
            return serialize({"error": error}, back=True)
    for args, attributes in ((error.args, vars(error)), ((str(error),), {})):
        with contextlib.suppress(Exception):
            return serialize({"error": _Rebuilt(type(error), args, attributes)}, back=True)
    return None


@dataclass
class _Rebuilt:
    """Unpickles as an exception without calling `__init__`, which often takes other arguments than `args`."""

    kind: type[BaseException]
    args: tuple
    attributes: dict

    def __reduce__(self) -> tuple:
        return _rebuild, (self.kind, self.args, self.attributes)


def _rebuild(kind: type[BaseException], args: tuple, attributes: dict) -> BaseException:
    error = kind.__new__(kind)
    error.args = args
    vars(error).update(attributes)
    return error


def first_cause(raised: Mapping[int, RemoteError], died: Mapping[int, int | None], size: int) -> RankError:
    """The error to show, given the ranks' exceptions and the exit codes of those that died."""
    causes = {rank: error for rank, error in raised.items() if not _LOST_CONNECTION.search(error.summary)}
    if died and not causes:
        rank = min(died, key=lambda rank: died[rank] == -signal.SIGABRT)  # gloo aborts when a peer dies.
        return RankError(f"Rank {rank} {describe_exit(died[rank])}", rank)
    causes = causes or dict(raised)
    first = min(causes.values(), key=lambda error: error.time)
    alike = sorted(rank for rank, error in causes.items() if error.summary == first.summary)
    shown = causes[alike[0]]
    who = f"All {size} ranks" if len(alike) == size > 1 else name_ranks(alike).capitalize()
    text = f"{who} raised {shown.summary.partition(':')[0].splitlines()[-1]}:\n\n{shown.traceback}"
    for rank, other in sorted(causes.items()):
        if rank not in alike:
            text += f"\n\nRank {rank} then raised {other.summary}"
    for rank, code in died.items():
        text += f"\n\nRank {rank} {describe_exit(code)}"
    return RankError(name_cells(text), alike[0], shown.cause())


def describe_exit(code: int | None) -> str:
    if code is None:
        return "was lost: the process that it was forked from has ended."
    if code >= 0:
        return f"exited with code {code}."
    hints = {
        signal.SIGKILL: " That is how the system ends a process when it runs out of memory: try a smaller "
        "micro-batch, more sharding or fewer ranks.",
        signal.SIGBUS: " That often means that shared memory (/dev/shm) is full.",
    }
    name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
    return f"was killed by {name}.{hints.get(-code, '')}"  # type: ignore[call-overload]


def name_ranks(ranks: Iterable[int]) -> str:
    numbers = [str(rank) for rank in sorted(ranks)]
    return f"{'ranks' if len(numbers) > 1 else 'rank'} {', '.join(numbers)}"


def name_cells(text: str) -> str:
    """In a traceback, replace the temporary file names of cells with labels such as `Cell In[3]`."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None

    def rename(match: re.Match) -> str:
        label = shell.compile.format_code_name(match[1]) if shell else None
        return " ".join(label) if label else match[0]

    return re.sub(r'File "([^"]+)"', rename, text)
