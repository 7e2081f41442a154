"""A run's progress in words, and what this process is doing with the run. It imports no drawing library."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from html import escape
from pathlib import Path
from typing import Any, Literal, Self

from lorakit.storage.folder import Log, RunFolder
from lorakit.views import style, tables

#: What this process is doing with a run. While it "trains", an interrupt stops the run; while it "waits",
#: an interrupt only ends the wait. A `Trainer` between its calls "idles", with nothing to stop.
Activity = Literal["trains", "waits", "idles"]
_activities: dict[Path, list[tuple[Activity, int | None]]] = defaultdict(list)
_RECENT_STEPS = 30
# A run is quiet once it has logged no step for this many seconds, and for the time of this many steps.
_QUIET_SECONDS, _QUIET_STEPS = 30, 5


@contextmanager
def attending(folder: RunFolder, how: Activity, *, until: int | None = None) -> Iterator[None]:
    """Tell the run's dashboards what this process is doing with it, which decides how Stop works.

    A `Trainer` goes only as far as it is told to, so the time left is that `until` a step, if there is one.
    """
    _activities[folder.path].append((how, until))
    try:
        yield
    finally:
        _activities[folder.path].remove((how, until))


@dataclass(frozen=True)
class Progress:
    """A run as it was at the time `read_at`."""

    path: Path
    #: The folder's status, or "idle" or "stopping" in place of "running".
    status: str
    reason: str
    #: The planned number of steps. A `Trainer` may go past it.
    steps: int | None
    recent: list[dict[str, Any]]
    unit: str
    activity: Activity | None
    #: The step at which training will end or pause, if that is known.
    until: int | None
    logged_at: float
    read_at: float = field(default_factory=time.time, compare=False)

    @classmethod
    def read(cls, folder: RunFolder, metrics: Log) -> Self:
        (status, reason), steps = folder.status(), tables.info(folder).get("steps")
        doing = list(_activities[folder.path])
        activity = doing[-1][0] if doing else None
        if status == "running" and activity == "idles":
            status = "idle"
        elif status == "running" and folder.stop_requested():
            status = "stopping"
        until = next((until for _, until in doing if until), None) if ("idles", None) in doing else steps
        recent = metrics.rows()[-_RECENT_STEPS:]
        logged_at = stat.st_mtime if (stat := metrics.stat()) else math.inf
        unit = tables.unit(folder)
        return cls(folder.path, status, reason, steps, recent, unit, activity, until, logged_at)

    @property
    def step(self) -> int:
        return self.recent[-1]["step"] if self.recent else 0

    @property
    def total(self) -> int | None:
        """The planned number of steps, unless the run has gone past it."""
        return self.steps if self.steps and self.step <= self.steps else None

    @property
    def is_going(self) -> bool:
        return self.status in ("running", "stopping", "idle")

    def statistics(self, *, is_live: bool = True) -> list[str]:
        """Return the loss, the speed and the time left, as far as they are known."""
        if not self.recent:
            return []
        timed = self.recent[1:] or self.recent  # The first step is slow: it warms everything up.
        seconds, tokens = (sum(row.get(key) or 0 for row in timed) for key in ("seconds", "tokens"))
        seconds = max(seconds, 1e-9)
        done, unit = (tokens, self.unit) if tokens else (len(timed), "steps")
        loss = f"loss {style.number(self.recent[-1]['loss'], digits=4)}"
        speed = f"{style.number(done / seconds)} {unit}/s"
        if is_live and self.status == "running":
            quiet, step_seconds = self.read_at - self.logged_at, seconds / len(timed)
            if quiet > max(_QUIET_SECONDS, _QUIET_STEPS * step_seconds):
                return [loss, f"no step for {style.duration(round(quiet))}"]
            if self.until and self.step < self.until:
                left = math.ceil((self.until - self.step) * step_seconds)
                return [loss, speed, f"{style.duration(left)} left"]
        return [loss, speed]

    def words(self, *, is_live: bool = False) -> list[str]:
        """Return the status line's parts. Unless it `is_live`, it is worded to stay true for good."""
        status = self.status
        if self.is_going and not is_live:
            status = time.strftime("snapshot of %d %b %Y, %H:%M:%S %Z", time.localtime(self.read_at))
        elif status == "running" and not self.recent:
            status = "starting"
        elif status == "finished" and self.total and self.step < self.total:
            status = "ended early"
        step = f"step {self.step:,}" + (f" of {self.total:,}" if self.total else "")
        if self.steps and not self.total:
            step += f", past the {self.steps:,} planned"
        return [status, step, *self.statistics(is_live=is_live), *self.reason.splitlines()[:1]]

    def html(self, *, is_live: bool = False, with_path: bool = True) -> str:
        """Return the bar and the status line. A snapshot also says how to reach the run."""
        status, *words = map(escape, self.words(is_live=is_live))
        share = min(1, self.step / self.steps) if self.steps else 0
        kind, where = self.status, f"<span class='lk-faint'>{escape(str(self.path))}</span>" * with_path
        if self.is_going and not is_live:
            kind, run = "snapshot", escape(f"lk.Run({str(self.path)!r})")
            where = (
                f"<div class='lk-faint'>The run had not ended then. To follow it, call {run}.dashboard() "
                "in a free kernel. To stop it, call its stop(), or interrupt the cell that trains it.</div>"
            )
        bar = f"<div class='lk-bar'><div class='lk-{escape(kind)}' style='width:{share:.1%}'></div></div>"
        return f"<div class='lk-status'>{bar}<span><b>{status}</b> · {' · '.join(words)}</span>{where}</div>"
