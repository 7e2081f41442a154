"""A job as its caller sees it: the `Job` handle, the ranks' prints, and the error if it fails.

When one rank fails, the others usually lose their connection to it. `first_cause` picks the error to show.
"""

import concurrent.futures
import contextlib
import copy
import re
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lorakit.compat.notebooks import cell_label, writer_to_this_cell
from lorakit.errors import LorakitError, RankError
from lorakit.ranks.serialization import Serialized, serialize

_THIS_PACKAGE = str(Path(__file__).parent)
_LOST_CONNECTION = re.compile(r"Connection (closed|reset) by|Broken pipe|ncclRemoteError|gloo/transport/tcp")
_GLOO_CONNECTED = "[Gloo] Rank "  # torch 2.10 prints such a line for every new process group.
_LINE = re.compile(r"[^\r\n]*(?:\r?\n|\r)")


class Job:
    """What `Ranks.submit` returns. Any thread may use it. Interrupting a wait leaves the job running."""

    def __init__(self, *, on_cancel: Callable[["Job"], None] = lambda job: None) -> None:
        self.output = Output()
        self.cancelled = self.interrupted = False
        self._on_cancel = on_cancel
        self._ended = False
        # This is no Event, since an interrupt at the wrong moment can leave an Event locked forever.
        self._running = threading.Lock()
        self._running.acquire()
        self._values: list[Any] = []
        self._error: BaseException | None = None

    def done(self) -> bool:
        """Whether it has ended, in any way."""
        return self._ended

    def wait(self, timeout: float | None = None) -> bool:
        """Wait for at most `timeout` seconds, and return whether it has ended. Its error isn't raised."""
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        # Each wait is short, because a signal that another thread receives doesn't wake this one.
        while not self.done() and (left := deadline - time.monotonic()) > 0:
            if self._running.acquire(timeout=min(left, 0.2)):
                self._running.release()
        return self.done()

    def result(self, timeout: float | None = None) -> list[Any]:
        """Every rank's value. Raises RankError if it failed or was cancelled, or else TimeoutError."""
        if not self.wait(timeout):
            raise TimeoutError(f"The job is still going after {timeout} s. Wait again, or call .cancel().")
        if self._error is not None:
            raise self._error.with_traceback(None)
        return self._values

    def cancel(self) -> bool:
        """Stop it, whether it is queued or running. Returns False if it had already ended by itself."""
        if not self.done():
            self.cancelled = True
            self._on_cancel(self)
            self.wait()
        return isinstance(self._error, Cancelled)

    def interrupt(self) -> None:
        """Cancel it, and print at which line each rank was."""
        self.interrupted = True
        self.cancel()

    def end(self, values: list[Any] | None = None, error: BaseException | None = None) -> None:
        """Record the outcome and wake the waiting threads. Whatever runs the job calls this once."""
        self._values, self._error = values or [], error
        self._ended = True
        self._running.release()

    def __repr__(self) -> str:
        if not self.done():
            return "<Job in progress>"
        if isinstance(self._error, Cancelled):
            return "<Job cancelled>"
        return "<Job failed>" if self._error else "<Job finished>"


class Output:
    """Writes the ranks' prints, from any thread, to the streams and the cell that submitted the job."""

    def __init__(self) -> None:
        self._writers = {"stdout": _writer(sys.stdout), "stderr": _writer(sys.stderr)}
        self._unfinished: dict[tuple[int, str], bytes] = {}

    def relay(self, rank: int, stream: str, data: bytes) -> None:
        """Pass on whole lines only, so that ranks never interleave within one."""
        data = self._unfinished.pop((rank, stream), b"") + data
        end = max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1  # A last \r may be half of \r\n.
        if data[end:]:
            self._unfinished[rank, stream] = data[end:]
        lines = _LINE.findall(data[:end].decode(errors="replace"))
        shown = (line for line in lines if line != "\r" and not line.startswith(_GLOO_CONNECTED))
        self._write(stream, "".join(f"[rank {rank}] {line}" for line in shown))

    def note(self, text: str) -> None:
        self._write("stderr", f"lorakit: {text}\n")

    def finish(self) -> None:
        for rank, stream in list(self._unfinished):
            self.relay(rank, stream, b"\n")

    def _write(self, name: str, text: str) -> None:
        if text:
            with contextlib.suppress(OSError, ValueError):  # The stream may have been closed since.
                self._writers[name](text)


def _writer(stream: Any) -> Callable[[str], object]:
    if hasattr(stream, "parent_header"):  # A kernel's streams flush in batches by themselves.
        return writer_to_this_cell(stream)
    return lambda text: stream is None or print(text, end="", file=stream, flush=True)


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
            sent = self.error.load()  # type: ignore[union-attr]
            return sent[0] if len(sent) == 1 else _rebuild(*sent)
        return LorakitError(self.summary)


def _serialize_error(error: BaseException) -> Serialized | None:
    """Pickle the error itself if it survives that, or else its attributes, or else only its message."""
    with contextlib.suppress(Exception):
        if copy.copy(error).args == error.args:
            return serialize({"error": error}, back=True)
    for args, attributes in ((error.args, vars(error)), ((str(error),), {})):
        with contextlib.suppress(Exception):
            return serialize({"type": type(error), "args": args, "attributes": attributes}, back=True)
    return None


def _rebuild(kind: type[BaseException], args: tuple, attributes: dict) -> BaseException:
    """Make an exception without calling `__init__`, which often takes other arguments than `args`."""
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
        signal.SIGABRT: " One cause is a collective whose tensors have different sizes on different ranks.",
        signal.SIGBUS: " That often means that shared memory (/dev/shm) is full.",
    }
    name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
    return f"was killed by {name}.{hints.get(-code, '')}"  # type: ignore[call-overload]


def name_ranks(ranks: Iterable[int]) -> str:
    numbers = [str(rank) for rank in sorted(ranks)]
    return f"{'ranks' if len(numbers) > 1 else 'rank'} {', '.join(numbers)}"


def name_cells(text: str) -> str:
    """In a traceback, replace the temporary file names of cells with labels such as `Cell In[3]`."""
    return re.sub(r'File "([^"]+)"', lambda match: cell_label(match[1]) or match[0], text)
