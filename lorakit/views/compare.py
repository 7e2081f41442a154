"""Several runs side by side: their curves, and a table of their differing settings and their results."""

import math
import textwrap
from collections.abc import Sequence
from functools import partial
from typing import Any

import pandas as pd
from matplotlib.figure import FigureBase

from lorakit.storage.folder import RunFolder
from lorakit.storage.settings import differences
from lorakit.views import curves, drawing, style, tables
from lorakit.views.drawing import Control, Key, Panel, Table
from lorakit.views.samples import MAX_SHOWN, Samples
from lorakit.views.view import View

_MAX_RUNS, _MAX_SETTING_COLUMNS = 24, 3
_HEADINGS = {
    "steps_done": "steps done",
    "best_step": "best step",
    "train_loss": "training loss",
    "peak_bytes": "peak memory",
}
#: The direction of each metric that lorakit itself defines. Only `best=` gives one to a user's metric.
_DIRECTIONS = {"loss": "min", "wer": "min"} | dict.fromkeys(("accuracy", "f1", "pearson", "margin"), "max")


class RunComparison(View):
    """A row per run: the settings that differ, status, quality, speed and memory. Choose with `metric=`.

    A run with `best=` or `patience=` has the held-out scores of its best step, and any other its last.
    Runs of pipelines also show their pictures. Choose those with `step=` and `prompt=`.
    """

    def __init__(self, folders: Sequence[RunFolder]) -> None:
        self._folders = list(folders)
        self.empty_message = "" if self._folders else "There are no runs to compare."
        self._metrics = [tables.metrics(folder) for folder in self._folders]
        self._evals = [tables.evals(folder) for folder in self._folders]
        self._answers = [_latest_answer(folder) for folder in self._folders]
        samples = ((folder.path.name, Samples(folder)) for folder in self._folders)
        self._galleries = [(name, each) for name, each in samples if each.has_pictures][:MAX_SHOWN]
        self._statuses = [
            f.status() if f.holds_run() else ("failed", "it never started") for f in self._folders
        ]
        self._infos = [tables.info(folder) for folder in self._folders]
        self._experiments = [info.get("experiment") or {} for info in self._infos]
        self._settings = differences(*self._experiments)
        self._goals = [
            each.get("best") or ("min loss" if each.get("patience") else "") for each in self._experiments
        ]
        self._metric_names = tables.eval_metrics(self._evals)

    def table(self) -> pd.DataFrame:
        rows = []
        for index, folder in enumerate(self._folders):
            metrics, evals = self._metrics[index], self._evals[index]
            row = {"run": folder.path.name} | {key: values[index] for key, values in self._settings.items()}
            row |= {"status": self._statuses[index][0], "steps_done": len(metrics)}
            row["train_loss"] = metrics["loss"].tail(max(1, len(metrics) // 20)).mean()
            if best := curves.best_evaluation(evals, self._goals[index]):
                row["best_step"], evals = best[1], evals[evals["step"] == best[1]]
            for weights, prefix in (("live", "eval"), ("ema", "ema")):
                for _, last in evals[evals["weights"] == weights].tail(1).iterrows():
                    row |= {f"{prefix}_{key}": last.get(key, math.nan) for key in self._metric_names}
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
        options = self._metric_names or ["loss"]
        preferred = [*(goal.partition(" ")[2] for goal in self._goals), "accuracy", options[0]]
        metric = Control("metric", options, next(name for name in preferred if name in options), "buttons")
        if not self._galleries:
            return [metric]
        rows = pd.concat(samples.data for _, samples in self._galleries)
        steps, prompts = sorted(rows["step"].unique().tolist()), rows["prompt"].unique().tolist()
        return [Control("step", steps, steps[-1], "slider"), Control("prompt", prompts, prompts[0]), metric]

    def title(self, **choices: Any) -> str:
        runs, column = style.counted(len(self._folders), "run"), self._column(choices["metric"])
        if not self._is_comparable(column):
            return f"These {runs} were scored on different data"
        if (best := self._best(column)) is None:
            return f"A comparison of {runs}"
        winner = f"the one with {self._settings_of(best)}"
        if not self._settings or len(winner) > 60:
            winner = style.shorten(self.data["run"][best], 50)
        what = column.replace("eval_", "held-out ").replace("train_", "training ")
        extreme = "lowest" if self._direction(column) == "min" else "highest"
        return f"Of {runs}, {winner} has the {extreme} {what}, {_cell(column, self.data[column][best])}"

    def notes(self, **choices: Any) -> list[str]:
        notes = [
            f"Warning: {folder.path.name} failed: {textwrap.shorten(reason, 200) or 'no reason is known'}"
            for folder, (status, reason) in zip(self._folders, self._statuses, strict=True)
            if status == "failed"
        ][:5]
        if not self._is_comparable(column := self._column(choices["metric"])):
            rows = "training rows" if column == "train_loss" else "held-out sets"
            notes.append(
                f"Warning: these runs have different {rows}, or tokenise them differently, so none is named "
                "the best. Score them on one file with run.evaluate(data)."
            )
        elif self._direction(column) is None:
            metric = choices["metric"]
            notes.append(
                f"No run is named the best, since the runs don't say which way {metric} improves. "
                f'Train them all with best="min {metric}" or best="max {metric}".'
            )
        for folder, info, status, metrics in zip(
            self._folders[:_MAX_RUNS], self._infos, self._statuses, self._metrics, strict=False
        ):
            if status[0] == "stopped" and info.get("steps"):
                notes.append(
                    f"{folder.path.name} was stopped after {len(metrics):,} of {info['steps']:,} steps."
                )
        for folder, answer in zip(self._folders[:MAX_SHOWN], self._answers, strict=False):
            if answer:
                notes.append(
                    f"{folder.path.name} answers {answer['prompt']!r:.70} with {answer['answer']!r:.140}"
                )
        if self._galleries and choices["prompt"]:
            notes.append(f"The pictures are of the prompt {style.excerpt(choices['prompt'])!r}.")
        if len(self._folders) > _MAX_RUNS:
            notes.append(f"The first {_MAX_RUNS} runs are shown; `.data` has all.")
        return notes

    def key(self, **choices: Any) -> list[Key]:
        """With more runs than this, the table is the legend."""
        names = [folder.path.name for folder in self._folders] if len(self._folders) <= MAX_SHOWN else []
        return [_key(run)._replace(label=style.shorten(name, 40)) for run, name in enumerate(names)]

    def panels(self, **choices: Any) -> list[Panel | Table]:
        metric = choices["metric"]
        ends = style.spread(self.data["train_loss"].astype(float))
        training = Panel(
            "Training loss", f"A line for each run. They end at {ends}.", self._draw_training, 2.2
        )
        held_out = Panel("Held-out loss", "No run was evaluated.")
        if self._metric_names:
            alt = f"A line for each run. {self.title(**choices)}."
            held_out = Panel(f"Held-out {metric}", alt, partial(self._draw_held_out, metric), 2.2)
        pictures = [
            samples.pictures(f"{name}, step {rows['step'].iloc[0]:,}", rows, len(self._galleries))
            for name, samples in self._galleries
            if len(rows := samples.latest(choices["prompt"], choices["step"]))
        ]
        return [training, held_out, self._results(metric), *pictures]

    def _draw_training(self, figure: FigureBase) -> None:
        axes, drawn = drawing.axes(figure, "step", "loss"), []
        for index, metrics in enumerate(self._metrics[:_MAX_RUNS]):
            steps, losses = curves.thinned(metrics["step"], curves.smoothed(metrics["loss"]))
            curves.plot(axes, steps, losses, _key(index)._replace(marker=""))
            drawn += list(losses)
        drawing.logarithmic(axes, drawn)

    def _draw_held_out(self, metric: str, figure: FigureBase) -> None:
        axes, drawn = drawing.axes(figure, "step", style.shorten(metric, 24)), []
        for index, evals in enumerate(self._evals[:_MAX_RUNS]):
            values = curves.evaluated(evals, "live", metric)
            curves.plot(axes, values.index, values, _key(index), markersize=5)
            drawn += list(values)
        axes.set_xlim(left=0)
        drawing.logarithmic(axes, drawn if metric == "loss" else ())

    def _results(self, metric: str) -> Table:
        table = self.data.head(_MAX_RUNS)
        columns = [["run", *table["run"]]]
        if len(self._settings) > _MAX_SETTING_COLUMNS:
            columns.append(["settings", *map(self._settings_of, table.index)])
        else:
            for key, values in self._settings.items():
                columns.append([key, *(_cell(key, value) for value in values[:_MAX_RUNS])])
        units = sorted({tables.unit(folder) for folder in self._folders if folder.holds_run()})
        headings = _HEADINGS | {"tokens_per_second": f"{units[0]}/s" if len(units) == 1 else "items/s"}
        scores = ("train_loss", f"eval_{metric}", f"ema_{metric}")
        for key in ("status", "steps_done", "best_step", *scores, "tokens_per_second", "peak_bytes"):
            if key in table:
                heading = headings.get(key, key.replace("eval_", "held-out ").replace("ema_", "EMA "))
                columns.append([heading, *(_cell(key, value) for value in table[key])])
        best = self._best(self._column(metric))
        marks = {index + 1: _key(index) for index in table.index}
        return Table("", list(zip(*columns, strict=True)), marks, None if best is None else best + 1)

    def _settings_of(self, run: int) -> str:
        return ", ".join(f"{key}={_cell(key, values[run])}" for key, values in self._settings.items())

    def _column(self, metric: str) -> str:
        return f"eval_{metric}" if f"eval_{metric}" in self.data else "train_loss"

    def _scores(self, column: str) -> pd.Series:
        return self.data[column].where(self.data["status"] != "failed").dropna()

    def _is_comparable(self, column: str) -> bool:
        """Return whether the runs that have this score were all scored on the same rows."""
        runs = self._scores(column).index
        records = [self._infos[run].get("data") or {} for run in runs]
        if column == "train_loss":
            return len({record.get("fingerprint") for record in records} - {None}) <= 1
        if all("held_out" in record for record in records):
            return len({record["held_out"] for record in records}) <= 1
        # Runs from `lk.record` or from the first release have no fingerprint of their held-out rows.
        sizes = {self._evals[run].iloc[-1].get("examples") for run in runs}
        return len(sizes) <= 1 and not any(key.startswith("data.") for key in self._settings)

    def _best(self, column: str) -> int | None:
        scores = self._scores(column)
        if scores.empty or not self._is_comparable(column) or not (direction := self._direction(column)):
            return None
        return int(scores.idxmin() if direction == "min" else scores.idxmax())

    def _direction(self, column: str) -> str | None:
        """Return "min" or "max", or None if the runs don't say or don't agree."""
        if column == "train_loss":
            return "min"
        metric = column.removeprefix("eval_")
        if stated := {goal.partition(" ")[0] for goal in self._goals if goal.partition(" ")[2] == metric}:
            return stated.pop() if len(stated) == 1 else None
        if any(metric in (each.get("metrics") or ()) for each in self._experiments):
            return None
        if metric == "grade" and {each.get("grade") for each in self._experiments} <= {"exact", None}:
            return "max"
        return _DIRECTIONS.get(metric)


def _latest_answer(folder: RunFolder) -> dict[str, Any] | None:
    """Return the latest answer to the first prompt, if the answers are text."""
    rows = [row for row in folder.rows("samples") if "answer" in row]
    return next((row for row in rows if row["step"] == rows[-1]["step"]), None)


def _key(run: int) -> Key:
    return Key("", style.rank_colour(run % 8), style.rank_marker(run), ("-", "--", ":")[run // 8 % 3])


def _cell(column: str, value: Any) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return "none" if value is None else "-"
    if column == "peak_bytes":
        return style.size(value)
    return style.number(value, digits=4) if isinstance(value, float) else style.excerpt(str(value))
