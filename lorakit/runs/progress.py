"""Showing a run to its caller as it goes: the dashboard, and callbacks."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

from lorakit.runs.folder import RunFolder
from lorakit.views.dashboard import Dashboard
from lorakit.views.tables import Tail

Callback = Callable[[dict[str, Any]], object]


class Follower:
    """Reads what the ranks log. Callbacks run here, not on a rank, so they may hold anything."""

    def __init__(self, folder: RunFolder, callbacks: Sequence[Callback], after_step: int) -> None:
        self._folder, self._callbacks, self._after_step = folder, list(callbacks), after_step
        info = folder.info()
        self._every, self._last_step = info["experiment"]["eval_every"], info["steps"]
        self._dashboard = Dashboard(folder)
        self._log, self._seen = Tail(folder, "metrics"), 0
        self._waiting: list[dict[str, Any]] = []

    def refresh(self) -> None:
        self._dashboard.refresh()
        self._deliver(final=False)

    def close(self) -> None:
        self._deliver(final=True)
        self._dashboard.close()

    def _deliver(self, *, final: bool) -> None:
        if not self._callbacks:
            return
        rows = self._log.read()
        self._waiting += [dict(row) for row in rows[self._seen :] if row["step"] > self._after_step]
        self._seen = len(rows)
        # A step's evaluation comes after its row, and is certainly in once the next row is.
        while self._waiting and (final or len(self._waiting) > 1 or not self._evaluates(self._waiting[0])):
            row = self._waiting.pop(0)
            for found in self._folder.rows("evals") if self._evaluates(row) else ():
                prefix = "eval_" if found.pop("weights") == "live" else "eval_ema_"
                if found.pop("step") == row["step"]:
                    row |= {prefix + name: value for name, value in found.items()}
            for callback in list(self._callbacks):
                try:
                    callback(dict(row))
                except Exception as error:
                    self._callbacks.remove(callback)
                    message = (
                        f"A callback raised {error!r} at step {row['step']}. The run goes on without it."
                    )
                    warnings.warn(message, stacklevel=2)

    def _evaluates(self, row: dict[str, Any]) -> bool:
        return row["step"] == self._last_step or bool(self._every and row["step"] % self._every == 0)
