"""A run's progress, and what this process is doing with the run. It imports no drawing library."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from lorakit.storage.folder import RunFolder
from lorakit.views import style

#: What this process is doing with a run. While it "trains", an interrupt stops the run; while it "waits",
#: an interrupt only ends the wait. A `Trainer` between its calls "idles", with nothing to stop.
Activity = Literal["trains", "waits", "idles"]
_activities: dict[Path, list[Activity]] = defaultdict(list)


@contextmanager
def attending(folder: RunFolder, how: Activity) -> Iterator[None]:
    """Tell the run's dashboards what this process is doing with it, which decides how Stop works."""
    _activities[folder.path].append(how)
    try:
        yield
    finally:
        _activities[folder.path].remove(how)


def current_activity(folder: RunFolder) -> Activity | None:
    return next(iter(_activities[folder.path][::-1]), None)


@dataclass(frozen=True)
class Progress:
    status: str
    reason: str
    steps: int | None
    recent: list[dict[str, Any]]
    unit: str = "tokens"

    @property
    def step(self) -> int:
        return self.recent[-1]["step"] if self.recent else 0

    def statistics(self) -> list[str]:
        """Return the loss, the speed and the time left, as far as they are known."""
        if not self.recent:
            return []
        timed = self.recent[1:] or self.recent  # The first step is slow: it warms everything up.
        seconds, tokens = (sum(row.get(key) or 0 for row in timed) for key in ("seconds", "tokens"))
        seconds = max(seconds, 1e-9)
        done, unit = (tokens, self.unit) if tokens else (len(timed), "steps")
        speed = f"{style.number(done / seconds)} {unit}/s"
        parts = [f"loss {style.number(self.recent[-1]['loss'], digits=4)}", speed]
        if self.status == "running" and self.steps and self.step < self.steps:
            left = (self.steps - self.step) * seconds / len(timed)
            parts.append(f"{style.duration(math.ceil(left))} left")
        return parts
