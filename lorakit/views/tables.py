"""A run's metrics and evaluations as tables."""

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


def samples(folder: RunFolder) -> pd.DataFrame:
    """A row per answer to a held-out prompt."""
    return pd.DataFrame(folder.rows("samples"), columns=["step", "prompt", "answer", "expected"])
