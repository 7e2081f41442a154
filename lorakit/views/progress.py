"""How far a run has come, and how it can be stopped from here."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from lorakit.storage.folder import RunFolder
from lorakit.views import style

#: What this process is doing about a run. While it "trains", an interrupt stops the run; while it "waits",
#: an interrupt only ends the wait. A `Trainer` between its calls "idles", with nothing to stop.
Attention = Literal["trains", "waits", "idles"]
_attention: dict[Path, list[Attention]] = defaultdict(list)


@contextmanager
def attending(folder: RunFolder, how: Attention) -> Iterator[None]:
    """Tell this process's dashboards of the run what their Stop has to do."""
    _attention[folder.path].append(how)
    try:
        yield
    finally:
        _attention[folder.path].remove(how)


def attention(folder: RunFolder) -> Attention | None:
    return next(iter(_attention[folder.path][::-1]), None)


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

    def figures(self) -> list[str]:
        """Loss, speed and time left, as far as they are known."""
        if not self.recent:
            return []
        timed = self.recent[1:] or self.recent  # The first step is slow: it warms everything up.
        seconds, tokens = (sum(row.get(key) or 0 for row in timed) for key in ("seconds", "tokens"))
        seconds = max(seconds, 1e-9)
        done, unit = (tokens, self.unit) if tokens else (len(timed), "steps")
        speed = f"{style.number(done / seconds)} {unit}/s"
        figures = [f"loss {style.number(self.recent[-1]['loss'], digits=4)}", speed]
        if self.status == "running" and self.steps and self.step < self.steps:
            left = (self.steps - self.step) * seconds / len(timed)
            figures.append(f"{style.duration(math.ceil(left))} left")
        return figures
