"""Signals as a count to look at between steps, in place of an exception at any moment."""

import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any


@contextmanager
def counting_signals(numbers: Sequence[int], *, raise_at: int | None = None) -> Iterator[list[int]]:
    """A list that gains each of these signals as it arrives. Interrupt number `raise_at` raises as usual."""
    received: list[int] = []

    def note(number: int, frame: Any) -> None:
        received.append(number)
        if received.count(signal.SIGINT) == raise_at:
            raise KeyboardInterrupt

    # Only the main thread may handle signals.
    wanted = numbers if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, note) for number in wanted}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler if handler is not None else signal.SIG_DFL)
