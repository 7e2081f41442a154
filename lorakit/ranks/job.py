"""A call that was submitted to ranks."""

import threading
import time
from collections.abc import Callable
from typing import Any

from lorakit.ranks.failures import Cancelled
from lorakit.ranks.output import Output


class Job:
    """What `Ranks.submit` returns. Any thread may use it. Interrupting a wait leaves the job running."""

    def __init__(self, *, on_cancel: Callable[["Job"], None] = lambda job: None) -> None:
        self.output = Output()
        self.cancelled = self.interrupted = False
        self._on_cancel = on_cancel
        self._ended = False
        # A bare lock: an interrupt at the wrong moment can leave an Event's own lock held for good.
        self._gate = threading.Lock()
        self._gate.acquire()
        self._values: list[Any] = []
        self._error: BaseException | None = None

    def done(self) -> bool:
        """Whether it has ended, in any way."""
        return self._ended

    def wait(self, timeout: float | None = None) -> bool:
        """Wait for at most `timeout` seconds, and say whether it has ended. Raises none of its errors."""
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        # In slices, because an interrupt that lands on another thread doesn't wake this one.
        while not self.done() and (left := deadline - time.monotonic()) > 0:
            if self._gate.acquire(timeout=min(left, 0.2)):
                self._gate.release()
        return self.done()

    def result(self, timeout: float | None = None) -> list[Any]:
        """Every rank's value. Raises RankError if it failed or was cancelled, TimeoutError if it goes on."""
        if not self.wait(timeout):
            raise TimeoutError(f"The job is still going after {timeout} s. Wait again, or call .cancel().")
        if self._error is not None:
            raise self._error.with_traceback(None)
        return self._values

    def cancel(self) -> bool:
        """Stop it, whether it is queued or running. False if it had already ended by itself."""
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
        """Called once, by whatever runs the job."""
        self._values, self._error = values or [], error
        self._ended = True
        self._gate.release()

    def __repr__(self) -> str:
        if not self.done():
            return "<Job in progress>"
        if isinstance(self._error, Cancelled):
            return "<Job cancelled>"
        return "<Job failed>" if self._error else "<Job finished>"
