"""Showing a run to its caller as it goes: the dashboard, and callbacks."""

import warnings
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

from lorakit.runs.folder import RunFolder
from lorakit.views.dashboard import Dashboard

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
