"""The loss curve of a run, and the line plots that other views share."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import FigureBase

from lorakit.views import drawing, style
from lorakit.views.drawing import Key, Panel, Table
from lorakit.views.tables import NO_STEPS, eval_metrics
from lorakit.views.view import View

_MAX_POINTS, _MAX_MARKERS = 400, 14  # A line has at most this many points, and this many markers.
_SMOOTHED_FROM = 60  # Steps.
_EACH_STEP = style.tint(style.GREY, 0.55)
HELD_OUT = {"live": Key("live weights", style.ROSE, "o", "-"), "ema": Key("EMA", style.INDIGO, "D", "--")}


class Curves(View):
    """Loss, gradient norm and speed so far. `best` is the experiment's setting, such as "min loss"."""

    def __init__(
        self,
        metrics: pd.DataFrame,
        evals: pd.DataFrame,
        unit: str = "tokens",
        best: str | None = None,
    ) -> None:
        self._metrics, self._evals, self._unit = metrics, evals, unit
        self.empty_message = NO_STEPS if metrics.empty else ""
        self._best = best_evaluation(evals, best)

    def table(self) -> pd.DataFrame:
        return self._metrics

    def title(self, **choices: Any) -> str:
        first, last = self._metrics.iloc[0], self._metrics.iloc[-1]
        now = f"{style.number(last['loss'])} at step {last['step']:,.0f}"
        if len(self._metrics) == 1:
            return f"The loss is {now}"
        return f"The loss went from {style.number(first['loss'])} to {now}"

    def notes(self, **choices: Any) -> list[str]:
        notes = []
        if len(broken := self._metrics["step"][~np.isfinite(self._metrics["loss"].astype(float))]):
            notes.append(f"Warning: the loss is not finite, first at step {broken.iloc[0]:,.0f}.")
        if self._best:
            metric, step, value = self._best
            notes.append(f"The best held-out {metric} so far is {style.number(value, 4)}, at step {step:,}.")
        return notes

    def panels(self, **choices: Any) -> list[Panel | Table]:
        metrics = self._metrics
        key = [Key("training", style.INK, "", "-")]
        if (window := smoothing_window(len(metrics))) > 1:
            key = [
                Key("training", _EACH_STEP, "", "-"),
                key[0]._replace(label=f"its mean over {window:,} steps"),
            ]
        key += held_out_key(self._evals, "loss", "held out, ") + self._best_key("loss")
        alt = f"Loss by step. {self.title()}."
        panels: list[Panel | Table] = [Panel("", alt, self._draw_loss, 2.3, key=key, wide=True, gutter=0.7)]
        has_tokens = metrics["tokens"].notna().any()
        speed = (metrics["tokens"] if has_tokens else 1) / metrics["seconds"]
        unit = (self._unit if has_tokens else "steps").capitalize()
        for heading, values in (
            ("Gradient norm, before clipping", metrics["grad_norm"]),
            (f"{unit} per second", speed),
        ):
            alt = f"{heading}, by step. The last is {style.number(values.iloc[-1])}."
            panels.append(Panel(heading, alt, partial(self._draw_small, values), 1.15))
        wanted = ("grade", "accuracy", "wer", *(self._best[:1] if self._best else ()))
        for metric in (name for name in eval_metrics([self._evals]) if name in wanted and name != "loss"):
            key = held_out_key(self._evals, metric) + self._best_key(metric)
            alt = describe_held_out(self._evals, metric)
            panels.append(Panel(f"Held-out {metric}", alt, partial(self._draw_metric, metric), 1.15, key=key))
        return panels

    def _axes(self, figure: FigureBase, y: str = "") -> Axes:
        axes = drawing.axes(figure, "step", y)
        last = self._metrics["step"].iloc[-1]
        axes.set_xlim(-0.01 * last, 1.02 * last)
        return axes

    def _draw_loss(self, figure: FigureBase) -> None:
        axes, steps, loss = self._axes(figure, "loss"), self._metrics["step"], self._metrics["loss"]
        if smoothing_window(len(loss)) > 1:
            _plot_thinned(axes, steps, loss, _EACH_STEP)
        _plot_thinned(axes, steps, smoothed(loss), style.INK)
        plot_held_out(axes, self._evals)
        self._mark_best(axes, "loss")
        drawing.logarithmic(axes, thinned(steps, loss)[1])

    def _draw_small(self, values: pd.Series, figure: FigureBase) -> None:
        axes = self._axes(figure)
        _plot_thinned(axes, self._metrics["step"], values, style.FAINT)
        axes.set_ylim(0, axes.get_ylim()[1] * 1.1)
        axes.locator_params(axis="y", nbins=3)

    def _draw_metric(self, metric: str, figure: FigureBase) -> None:
        axes = self._axes(figure)
        plot_held_out(axes, self._evals, metric)
        self._mark_best(axes, metric)
        axes.margins(y=0.15)
        axes.locator_params(axis="y", nbins=3)

    def _best_key(self, metric: str) -> list[Key]:
        return [Key("best", style.STRONG, "*")] if self._best and self._best[0] == metric else []

    def _mark_best(self, axes: Axes, metric: str) -> None:
        if self._best and self._best[0] == metric:
            axes.plot(*self._best[1:], "*", color=style.STRONG, markersize=13, markeredgewidth=0)


def best_evaluation(evals: pd.DataFrame, best: str | None) -> tuple[str, int, float] | None:
    direction, _, metric = (best or "").partition(" ")
    rows = evaluated(evals, "live", metric)
    if rows.empty:
        return None
    at = rows.idxmin() if direction == "min" else rows.idxmax()
    return metric, int(at), float(rows[at])


def evaluated(evals: pd.DataFrame, weights: str, metric: str) -> pd.Series:
    """Return a metric's finite values, by step."""
    if metric not in evals:
        return pd.Series(dtype=float)
    rows = evals[evals["weights"] == weights].drop_duplicates("step", keep="last")
    values = rows.set_index("step")[metric].astype(float)
    return values[np.isfinite(values)]


def thinned(steps: pd.Series, values: pd.Series) -> tuple[np.ndarray, np.ndarray]:
    """Reduce a curve to a few hundred points, each the mean of neighbouring steps."""
    table = pd.DataFrame({"step": steps.to_numpy(float), "value": values.to_numpy(float)})
    table = table.replace([np.inf, -np.inf], np.nan)
    if len(table) > _MAX_POINTS:
        table = table.groupby(np.arange(len(table)) * _MAX_POINTS // len(table)).mean()
    return table["step"].to_numpy(), table["value"].to_numpy()


def smoothing_window(steps: int) -> int:
    """Return how many steps to average, which is odd so that the mean is centred."""
    return 1 if steps < _SMOOTHED_FROM else steps // 40 * 2 + 1


def smoothed(values: pd.Series) -> pd.Series:
    return values.rolling(smoothing_window(len(values)), min_periods=1, center=True).mean()


def _plot_thinned(axes: Axes, steps: pd.Series, values: pd.Series, colour: str) -> None:
    marker = "o" if len(steps) <= 20 else ""
    axes.plot(*thinned(steps, values), color=colour, linewidth=1.3, marker=marker, markersize=3)


def plot(axes: Axes, steps: Any, values: Any, key: Key, **look: Any) -> None:
    """Plot a line in the style of its legend entry. On a long line, only some points get a marker."""
    known = np.flatnonzero(np.isfinite(np.asarray(values, float)))
    stride = max(1, math.ceil(len(known) / _MAX_MARKERS))
    look = {"linewidth": 1.3, "markersize": 4, "markevery": known[::stride].tolist()} | look
    axes.plot(steps, values, color=key.colour, marker=key.marker, linestyle=key.line, **look)


def sample_axes(figure: FigureBase, steps: Sequence[int], chosen: int, y: str) -> Axes:
    """Return axes on which sample `n` is at x = `n`, with the `chosen` step marked.

    Samples are taken most often at first. On an axis of steps, the early ones would crowd together.
    """
    is_even = len(set(np.diff(steps))) <= 1
    axes = drawing.axes(figure, "step" if is_even else "step (early steps are spread out)", y)
    ticks = np.linspace(0, len(steps) - 1, len(steps) if len(steps) <= 9 else 6).round().astype(int)
    axes.set_xticks(ticks, [f"{steps[at]:,}" for at in ticks])
    axes.set_xlim(-0.3 - 0.02 * len(steps), 1.02 * len(steps) - 0.7)
    if chosen in steps:
        axes.axvline(steps.index(chosen), color=style.FAINT, linewidth=1, linestyle=":")
    return axes


def plot_ranks(axes: Axes, by_sample: Sequence[np.ndarray], keys: Sequence[Key]) -> None:
    """Plot a line for each rank in `keys`. The number of ranks may change after a resume."""
    for rank, key in enumerate(keys):
        values = [each[rank] if rank < len(each) else np.nan for each in by_sample]
        # The lines of replicas coincide, so each rank's markers are smaller than the previous rank's.
        size = max(2.2, 4.6 - 0.8 * rank)
        plot(axes, range(len(values)), values, key._replace(line="-"), linewidth=1, markersize=size)


def held_out_key(evals: pd.DataFrame, metric: str, prefix: str = "") -> list[Key]:
    counts = {weights: len(evaluated(evals, weights, metric)) for weights in HELD_OUT}
    return [
        key._replace(label=prefix + key.label, line=key.line if counts[weights] > 1 else "")
        for weights, key in HELD_OUT.items()
        if counts[weights]
    ]


def describe_held_out(evals: pd.DataFrame, metric: str) -> str:
    found = {key.label: evaluated(evals, weights, metric) for weights, key in HELD_OUT.items()}
    last = [
        f"{style.number(rows.iloc[-1], 4)} for the {label} at step {rows.index[-1]:,.0f}"
        for label, rows in found.items()
        if len(rows)
    ]
    return f"Held-out {metric} is {', and '.join(last) or 'not finite'}."


def plot_held_out(axes: Axes, evals: pd.DataFrame, metric: str = "loss") -> None:
    for weights, key in HELD_OUT.items():
        if len(rows := evaluated(evals, weights, metric)):
            plot(axes, rows.index, rows, key)
