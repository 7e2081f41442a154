"""`Job`, the caller's handle on a submitted call, and `Output`, which relays what its ranks print."""

import codecs
import contextlib
import contextvars
import re
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from lorakit.ranks.failures import Cancelled

_LINE = re.compile(r"[^\r\n]*(?:\r?\n|\r)")


class Output:
    """Writes the ranks' prints, from any thread, to the streams and the cell that submitted the job."""

    def __init__(self) -> None:
        self._streams = {"stdout": sys.stdout, "stderr": sys.stderr}
        # ipykernel keeps the current cell in a context variable, which other threads don't inherit.
        self._context = contextvars.copy_context()
        for stream in self._streams.values():
            if hasattr(stream, "set_thread_parent"):
                self._context.run(stream.set_thread_parent, stream.parent_header)  # type: ignore[union-attr]
        self._decoders: dict[tuple[int, str], codecs.IncrementalDecoder] = defaultdict(
            lambda: codecs.getincrementaldecoder("utf-8")("replace")
        )
        self._unfinished: dict[tuple[int, str], str] = {}

    def relay(self, rank: int, stream: str, data: bytes) -> None:
        """Pass on whole lines only, so that ranks never interleave within one."""
        text = self._unfinished.pop((rank, stream), "") + self._decoders[rank, stream].decode(data)
        end = max(text.rfind("\n"), text.rfind("\r", 0, -1)) + 1  # A last \r may be half of \r\n.
        if text[end:]:
            self._unfinished[rank, stream] = text[end:]
        lines = [f"[rank {rank}] {line}" for line in _LINE.findall(text, 0, end) if line != "\r"]
        self._write(stream, "".join(lines))

    def note(self, text: str) -> None:
        self._write("stderr", f"lorakit: {text}\n")

    def finish(self) -> None:
        for rank, stream in list(self._unfinished):
            self.relay(rank, stream, b"\n")

    def _write(self, name: str, text: str) -> None:
        stream = self._streams[name]
        if text and stream is not None:
            with contextlib.suppress(OSError, ValueError):  # The stream may have been closed since.
                self._context.copy().run(stream.write, text)
                if not hasattr(stream, "parent_header"):  # A kernel's streams flush in batches by themselves.
                    stream.flush()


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
