"""Several runs side by side: their curves, and a table of what differed and what came of it."""

import math
import textwrap
from collections.abc import Sequence
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from lorakit.runs.folder import RunFolder
from lorakit.train.settings import differences
from lorakit.views import style, tables
from lorakit.views.controls import Control
from lorakit.views.curves import plot_thinned
from lorakit.views.view import View

_MOST_RUNS, _MOST_SETTINGS = 24, 4
_ROW, _TABLE_TOP = 0.24, 3.65
_HEADINGS = {"train_loss": "train loss", "peak_bytes": "peak memory"}


class RunComparison(View):
    """A row per run: the settings that differ, status, quality, speed and memory. Choose with `metric=`."""

    def __init__(self, folders: Sequence[RunFolder]) -> None:
        self._folders = list(folders)
        self.nothing = "" if self._folders else "There are no runs to compare."
        self._metrics = [tables.metrics(folder) for folder in self._folders]
        self._evals = [tables.evals(folder) for folder in self._folders]
        self._answers = [_latest_answer(folder) for folder in self._folders]
        self._statuses = [
            f.status() if f.holds_run() else ("failed", "it never started") for f in self._folders
        ]
        experiments = (f.info().get("experiment") or {} if f.holds_run() else {} for f in self._folders)
        self._settings = differences(*experiments)
        measured = dict.fromkeys(key for table in self._evals if len(table) for key in table.columns)
        self._qualities = [key for key in measured if key not in ("step", "weights", "examples")]

    def table(self) -> pd.DataFrame:
        rows = []
        for index, folder in enumerate(self._folders):
            metrics, evals = self._metrics[index], self._evals[index]
            row = {"run": folder.path.name} | {key: values[index] for key, values in self._settings.items()}
            row |= {"status": self._statuses[index][0], "steps_done": len(metrics)}
            row["train_loss"] = metrics["loss"].tail(max(1, len(metrics) // 20)).mean()
            for weights, prefix in (("live", "eval"), ("ema", "ema")):
                for _, last in evals[evals["weights"] == weights].tail(1).iterrows():
                    row |= {f"{prefix}_{key}": last.get(key, math.nan) for key in self._qualities}
            if answer := self._answers[index]:
                row |= {"prompt": answer["prompt"], "answer": answer["answer"]}
            timed = metrics.iloc[1:] if len(metrics) > 1 else metrics  # The first step warms everything up.
            row["tokens_per_second"] = timed["tokens"].sum(min_count=1) / max(timed["seconds"].sum(), 1e-9)
            peaks = [rank["peak"] for sample in folder.rows("memory") for rank in sample["ranks"]]
            rows.append(row | {"peak_bytes": max(peaks, default=math.nan)})
        table = pd.DataFrame(rows)
        last = ["tokens_per_second", "peak_bytes"]
        return table.reindex(columns=[column for column in table if column not in last] + last)

    def controls(self) -> list[Control]:
        options = self._qualities or ["loss"]
        return [Control("metric", options, "accuracy" if "accuracy" in options else options[0], "buttons")]

    def title(self, **choices: Any) -> str:
        runs, (column, best) = style.counted(len(self._folders), "run"), self._best(choices["metric"])
        if best is None:
            return runs
        differing = [f"{key}={_cell(key, values[best])}" for key, values in self._settings.items()]
        who = ", ".join(differing) if 0 < len(differing) <= 3 else self.data["run"][best]
        what = column.replace("eval_", "held-out ").replace("train_", "training ")
        extreme = "lowest" if _lower_is_better(column) else "highest"
        value = _cell(column, self.data[column][best])
        return f"{runs}: {style.shorten(who, 50)} has the {extreme} {what}, {value}"

    def notes(self, **choices: Any) -> list[str]:
        notes = [
            f"Warning: {folder.path.name} failed: {textwrap.shorten(reason, 200) or 'no reason is known'}"
            for folder, (status, reason) in zip(self._folders, self._statuses, strict=True)
            if status == "failed"
        ][:5]
        for folder, answer in zip(self._folders[:8], self._answers, strict=False):
            if answer:
                notes.append(
                    f"{folder.path.name} answers {answer['prompt']!r:.70} with {answer['answer']!r:.140}"
                )
        if len(self._folders) > _MOST_RUNS or len(self._settings) > _MOST_SETTINGS:
            notes.append("Not all runs or differing settings fit here; `.data` has them all.")
        return notes

    def height(self, **choices: Any) -> float:
        return _TABLE_TOP + (min(len(self._folders), _MOST_RUNS) + 1) * _ROW + 0.1

    def draw(self, figure: Figure, **choices: Any) -> None:
        metric = choices["metric"]
        training = style.panel(figure, (0.85, 0.85, 4.0, 2.15), "Training loss", "step", "loss")
        label = style.shorten(metric, 24)
        held_out = style.panel(figure, (5.8, 0.85, 3.9, 2.15), f"Held-out {label}", "step", label)
        drawn = []
        for index, (metrics, evals) in enumerate(zip(self._metrics[:_MOST_RUNS], self._evals, strict=False)):
            smooth = metrics["loss"].rolling(max(1, len(metrics) // 40), min_periods=1, center=True).mean()
            drawn += list(
                plot_thinned(training, metrics["step"], smooth, **_look(index) | {"marker": ""}).get_ydata()
            )
            live = evals[evals["weights"] == "live"]
            if metric in live:
                held_out.plot(live["step"], live[metric], markevery=max(1, len(live) // 12), **_look(index))
        style.logarithmic(training, drawn)
        if not self._qualities:
            held_out.set_axis_off()
            style.write(figure, 5.8, 0.95, "No run was evaluated.", color=style.FAINT)
        self._draw_table(figure, metric)

    def _best(self, metric: str) -> tuple[str, int | None]:
        column = f"eval_{metric}" if f"eval_{metric}" in self.data else "train_loss"
        values = self.data[column].where(self.data["status"] != "failed").dropna()
        if values.empty:
            return column, None
        return column, int(values.idxmin() if _lower_is_better(column) else values.idxmax())

    def _draw_table(self, figure: Figure, metric: str) -> None:
        table, best = self.data.head(_MOST_RUNS), self._best(metric)[1]
        outcomes = [
            "status",
            "train_loss",
            f"eval_{metric}",
            f"ema_{metric}",
            "tokens_per_second",
            "peak_bytes",
        ]
        columns = {"run": [style.shorten(name, 24) for name in ["run", *table["run"]]]}
        for key in list(self._settings)[:_MOST_SETTINGS]:
            columns[key] = [
                style.shorten(key, 18),
                *(_cell(key, v) for v in self._settings[key][:_MOST_RUNS]),
            ]
        units = sorted({tables.unit(folder) for folder in self._folders if folder.holds_run()})
        headings = _HEADINGS | {"tokens_per_second": f"{units[0]}/s" if len(units) == 1 else "items/s"}
        for key in (key for key in outcomes if key in table):
            heading = headings.get(key, key.replace("eval_", "held-out ").replace("ema_", "EMA "))
            columns[key] = [style.shorten(heading, 18), *(_cell(key, value) for value in table[key])]
        widths = [max(map(len, cells)) + 2 for cells in columns.values()]
        inches = min(0.1, 9.1 / sum(widths))  # For each character.
        keys = style.panel(figure, (0.2, _TABLE_TOP, 9.6, (len(table) + 1) * _ROW), bare=True)
        keys.set(xlim=(0, 9.6), ylim=(len(table) + 1, 0))
        keys.hlines(range(1, len(table) + 1), 0, 9.6, color=style.GRID, linewidth=0.8)
        for index in range(len(table)):
            keys.plot([0, 0.2, 0.4], [index + 1.5] * 3, markevery=[1], **_look(index))
        left = 0.75
        for cells, width in zip(columns.values(), widths, strict=True):
            for row, cell in enumerate(cells):
                weight = "bold" if row == 0 or row - 1 == best else "normal"
                look = {"size": min(9.5, inches * 112), "weight": weight, "va": "center_baseline"}
                style.write(figure, left, _TABLE_TOP + (row + 0.5) * _ROW, cell, **look)
            left += width * inches


def compare(folders: Sequence[RunFolder]) -> View:
    return RunComparison(folders)


def _latest_answer(folder: RunFolder) -> dict[str, Any] | None:
    """To the first held-out prompt."""
    rows = folder.rows("samples")
    return next((row for row in rows if row["step"] == rows[-1]["step"]), None)


def _lower_is_better(column: str) -> bool:
    return any(word in column for word in ("loss", "error", "perplexity"))


def _look(index: int) -> dict[str, Any]:
    dashes = ("-", "--", ":")[index // 8 % 3]
    look = {"color": style.rank_colour(index % 8), "marker": style.rank_marker(index), "linestyle": dashes}
    return look | {"markersize": 4, "linewidth": 1.4}


def _cell(column: str, value: Any) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return "none" if value is None else "-"
    if column == "peak_bytes":
        return style.size(value)
    return style.number(value, digits=4) if isinstance(value, float) else style.shorten(str(value), 22)
