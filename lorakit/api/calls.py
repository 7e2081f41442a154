"""What callers pass to `generate` and `predict`: one item, or many.

Signals as a count to look at between steps, in place of an exception at any moment.

Showing a run to its caller as it goes: the dashboard, and callbacks.
"""

import signal
import threading
import warnings
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from lorakit.errors import ConfigError
from lorakit.storage.folder import RunFolder
from lorakit.views.dashboard import Dashboard


def listed_texts(given: Any) -> tuple[list[Any], bool]:
    """The items, and whether there was just one, not in a list. A DataFrame's items are its rows."""
    if isinstance(given, str | Mapping):
        return [given], True
    if hasattr(given, "iterrows"):
        return given.to_dict("records"), False
    if not isinstance(given, Iterable):
        raise ConfigError(f"give a string, a dict of columns or a list of those, not {given!r:.80}.")
    return list(given), False


def listed_prompts(given: Any) -> tuple[list[Any], bool]:
    """Likewise, where a list of messages is one prompt."""
    items, is_one = listed_texts(given)
    if not items:
        raise ConfigError("there is no prompt to answer: the list is empty.")
    if not is_one and all(isinstance(item, Mapping) and ("role" in item or "from" in item) for item in items):
        return [items], True
    return items, is_one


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


Callback = Callable[[dict[str, Any]], object]
in_callback = ContextVar("in_callback", default=False)


class RunProgress:
    """Reads what the ranks log. Callbacks run here, not on a rank, so they may hold anything."""

    def __init__(
        self, folder: RunFolder, callbacks: Sequence[Callback], after_step: int, *, quiet: bool = False
    ) -> None:
        self._callbacks, self._after_step = list(callbacks), after_step
        info = folder.info()
        self._folder, self._settings, self._last_step = folder, info["experiment"], info["steps"]
        self._dashboard = None if quiet else Dashboard(folder)
        self._metrics, self._evals = folder.log("metrics"), folder.log("evals")
        self._metrics_seen = self._evals_seen = 0
        self._waiting: deque[dict[str, Any]] = deque()
        self._evaluations: dict[int, dict[str, Any]] = defaultdict(dict)

    def refresh(self) -> None:
        if self._dashboard:
            self._dashboard.refresh()
        self._deliver(final=False)

    def close(self) -> None:
        self._deliver(final=True)
        if self._dashboard:
            self._dashboard.close()

    def _deliver(self, *, final: bool) -> None:
        if not self._callbacks:
            return
        self._read_new_rows()
        # A step's checkpoint and evaluation come after its row, and are certainly in once the next row is.
        while self._waiting and (
            final or len(self._waiting) > 1 or not self._has_more_coming(self._waiting[0])
        ):
            row = self._waiting.popleft()
            row = row | self._evaluations.pop(row["step"], {})
            for callback in list(self._callbacks):
                inside = in_callback.set(True)
                try:
                    callback(dict(row))
                except Exception as error:
                    self._callbacks.remove(callback)
                    message = (
                        f"A callback raised {error!r} at step {row['step']}. The run goes on without it."
                    )
                    warnings.warn(message, stacklevel=2)
                finally:
                    in_callback.reset(inside)

    def _read_new_rows(self) -> None:
        metrics, evals = self._metrics.rows(), self._evals.rows()
        self._waiting += (row for row in metrics[self._metrics_seen :] if row["step"] > self._after_step)
        for found in evals[self._evals_seen :]:
            prefix = "eval_" if found["weights"] == "live" else "eval_ema_"
            numbers = {
                prefix + name: value for name, value in found.items() if name not in ("step", "weights")
            }
            self._evaluations[found["step"]] |= numbers
        self._metrics_seen, self._evals_seen = len(metrics), len(evals)

    def _has_more_coming(self, row: dict[str, Any]) -> bool:
        intervals = filter(None, (self._settings["eval_every"], self._settings["save_every"]))
        is_due = row["step"] == self._last_step or any(row["step"] % every == 0 for every in intervals)
        return is_due or self._folder.stop_requested()
