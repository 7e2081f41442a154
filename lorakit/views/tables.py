"""Reading a run's logs: its tables, and rows one at a time where a log is large."""

import json
import re
from contextlib import suppress
from typing import Any

import pandas as pd

from lorakit.runs.folder import RunFolder

_METRICS = ["step", "loss", "grad_norm", "lr", "tokens", "seconds"]
NO_STEPS = "This run has not finished a step yet, so there is nothing to show."


def metrics(folder: RunFolder) -> pd.DataFrame:
    """A row per finished step."""
    return metrics_table(folder.rows("metrics"))


def metrics_table(rows: list[dict[str, Any]]) -> pd.DataFrame:
    table = pd.DataFrame(rows) if rows else pd.DataFrame(columns=_METRICS, dtype=float)
    return table.assign(tokens=pd.to_numeric(table["tokens"]))


def unit(folder: RunFolder) -> str:
    """What the `tokens` column counts. lorakit can't see the tokens of a user's own task."""
    task = folder.info().get("task") if folder.holds_run() else None
    return "examples" if task and task["kind"] == "own" else "tokens"


def evals(folder: RunFolder) -> pd.DataFrame:
    """A row per evaluation of the live or the EMA weights."""
    rows = folder.rows("evals")
    return pd.DataFrame(rows) if rows else pd.DataFrame(columns=["step", "weights", "loss"])


class Samples:
    """The rows of a log by step, each parsed when it is first asked for."""

    def __init__(self, folder: RunFolder, log: str) -> None:
        file = folder.records / f"{log}.jsonl"
        lines = file.read_bytes().split(b"\n")[:-1] if file.exists() else []
        starts = ((re.match(rb'\{"step": (\d+),', line), line) for line in lines if line.endswith(b"}"))
        self._lines = {int(start[1]): line for start, line in starts if start}
        self.steps = sorted(self._lines)

    def at(self, step: int) -> dict[str, Any]:
        """The row of a step, or an empty one if it is absent or damaged."""
        with suppress(KeyError, ValueError):
            return json.loads(self._lines[step])
        return {}

    def last(self) -> dict[str, Any]:
        return next((row for step in reversed(self.steps) if (row := self.at(step))), {})


class Tail:
    """Follows a growing log, and reads each line once."""

    def __init__(self, folder: RunFolder, log: str) -> None:
        self.rows: list[dict[str, Any]] = []
        self._file = folder.records / f"{log}.jsonl"
        self._offset, self._last_line = 0, b""

    def read(self) -> list[dict[str, Any]]:
        with suppress(OSError), open(self._file, "rb") as file:
            file.seek(self._offset - len(self._last_line))
            if file.read(len(self._last_line)) != self._last_line:  # A resume has rewound the log.
                self.rows, self._offset, self._last_line = [], 0, b""
                file.seek(0)
            for line in file:
                if not line.endswith(b"\n"):
                    break
                self._offset, self._last_line = self._offset + len(line), line
                with suppress(ValueError):
                    self.rows.append(json.loads(line))
        return self.rows
