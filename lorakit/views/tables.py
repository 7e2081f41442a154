"""Read a run's logs as tables."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pandas as pd

from lorakit.storage.folder import Log, RunFolder

_METRICS = ["step", "loss", "grad_norm", "lr", "tokens", "seconds"]
NO_STEPS = "This run has not finished a step yet, so there is nothing to show."


def metrics(folder: RunFolder) -> pd.DataFrame:
    """Return a row per finished step."""
    return metrics_table(folder.rows("metrics"))


def metrics_table(rows: list[dict[str, Any]]) -> pd.DataFrame:
    table = pd.DataFrame(rows) if rows else pd.DataFrame(columns=_METRICS, dtype=float)
    return table.assign(tokens=pd.to_numeric(table["tokens"]))


def unit(folder: RunFolder) -> str:
    """Return what the `tokens` column counts. If the training data has no tokens, it counts examples."""
    known = info(folder)
    tokens = known.get("data", {}).get("counts", {}).get("train", {}).get("tokens")
    return "examples" if tokens == 0 or known.get("task", {}).get("kind") == "own" else "tokens"


def evals(folder: RunFolder) -> pd.DataFrame:
    """Return a row per evaluation of the live or the EMA weights."""
    rows = folder.rows("evals")
    return pd.DataFrame(rows) if rows else pd.DataFrame(columns=["step", "weights", "loss"])


def samples(folder: RunFolder) -> pd.DataFrame:
    """Return a row per answer to a prompt. A picture or a clip has a `file` in the run folder."""
    rows = folder.rows("samples")
    answer = ["weights", "file"] if rows and "file" in rows[0] else ["answer", "expected"]
    return pd.DataFrame(rows, columns=["step", "prompt", *answer])


def eval_metrics(evaluations: Iterable[pd.DataFrame]) -> list[str]:
    """Return the names of the metrics in these tables of evaluations."""
    measured = dict.fromkeys(key for table in evaluations if len(table) for key in table.columns)
    return [key for key in measured if key not in ("step", "weights", "examples")]


def info(folder: RunFolder) -> dict[str, Any]:
    return folder.info() if folder.holds_run() else {}


def why_empty(folder: RunFolder, view: str) -> str:
    """Return why a view has no samples: the recorder had to turn it off, or there is no step yet."""
    return info(folder).get("views_off", {}).get(view, NO_STEPS)


class FrozenLog(Log):
    """A snapshot of a log. Views parse rows lazily, and by then another run may have replaced the file."""

    def __init__(self, file: Path) -> None:
        super().__init__(file)
        super()._read_new_lines()

    def _read_new_lines(self) -> None:
        pass
