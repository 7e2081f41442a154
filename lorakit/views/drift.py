"""The views of the EMA: its distance from the live weights, and held-out loss by post-hoc EMA width."""

from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import FigureBase

from lorakit.storage.folder import RunFolder
from lorakit.views import curves, drawing, style, tables
from lorakit.views.curves import HELD_OUT
from lorakit.views.drawing import Bar, Key, Panel, Table, bar_panel
from lorakit.views.grid import WHOLE_MODEL, LayerGrid, Scores, TensorView, short_name
from lorakit.views.view import View

_NO_EMA = "This run has no EMA, so nothing drifts. Train with ema=0.99, or pass ema= to lk.record."
_GAPS = {
    "gap": HELD_OUT["ema"]._replace(label="the EMA's error"),
    "live_gap": HELD_OUT["live"]._replace(label="live weights, for scale"),
}
_RESUMED = Key("resumed", style.OLIVE, "", "--")
_AVERAGES = HELD_OUT["ema"]._replace(label="post-hoc EMA", line="-")
_LIVE = HELD_OUT["live"]._replace(marker="", line="--")


class Drift(TensorView):
    """The distance between EMA and live weights on each rank's shard. Choose with `step=` and `name=`."""

    def __init__(self, folder: RunFolder) -> None:
        super().__init__([_as_arrays(row) for row in folder.rows("drift")])
        self._evals = tables.evals(folder)
        if not self._rows:
            self.empty_message = _NO_EMA if folder.log("memory").steps() else tables.NO_STEPS

    def table(self) -> pd.DataFrame:
        return self._long_table(["distance", "relative"])

    @cached_property
    def products(self) -> pd.DataFrame:
        """Relative distances from the average of B @ A, by step and layer.

        `gap` is the distance to EMA(B) @ EMA(A), and `live_gap` is the distance to the live B @ A.
        """
        rows = [
            (step, *numbers)
            for step, row in self._rows.items()
            for numbers in zip(row["layers"], row["gap"], row["live_gap"], strict=True)
        ]
        return pd.DataFrame(rows, columns=["step", "layer", "gap", "live_gap"])

    def title(self, **choices: Any) -> str:
        step, name = choices["step"], choices["name"]
        what = "the live weights" if name == WHOLE_MODEL else "this tensor's live weights"
        percent = style.number(self._percent(step, name))
        return f"Step {step:,}: the EMA trails {what} by {percent}% of their norm"

    def notes(self, **choices: Any) -> list[str]:
        step, notes, series = choices["step"], [], self._history(choices["name"])
        top = np.nan_to_num(np.concatenate(series)).max()
        if all(len(each) > 1 and np.ptp(each) <= 0.02 * top for each in series):
            notes.append("The ranks' distances are so alike that their lines lie on top of each other.")
        if step in self._gaps.dropna().index:
            gap, live = (style.number(self._gaps.loc[step, column], 2) for column in _GAPS)
            notes.append(
                "A layer uses the product B @ A, but the EMA averages A and B separately. In the median "
                f"layer, that puts the EMA's product {gap}% away from a true average of the product. For "
                f"scale, the live product is {live}% away from it."
            )
        if self._resumed:
            notes.append(
                f"The error drops at step {self._resumed[-1]:,} only because the run was resumed. No "
                "checkpoint holds the true average, so it starts again from the EMA's product."
            )
        return notes

    def panels(self, **choices: Any) -> list[Panel | Table]:
        step, name = choices["step"], choices["name"]
        series = self._history(name)
        now = style.spread(series[self._steps.index(step)])
        alt = f"Each rank's distance from its EMA, by step. At step {step:,}: {now}."
        key = drawing.rank_key(max(map(len, series)), markers=True)
        draw = partial(self._draw_history, step, series, key)
        return [
            Panel(f"Distance on each rank, for {short_name(name)}", alt, draw, key=key),
            self._held_out_panel(),
            self._grid.panel("Distance in each tensor, as a share of its norm", self._scores(step), name),
            self._gaps_panel(step),
            *self._worst(**choices),
        ]

    def _worst(self, **choices: Any) -> list[Table]:
        scores, whole = self._scores(choices["step"]), self._percent(choices["step"], WHOLE_MODEL)
        return self._grid.worst("Tensors furthest from their EMA", scores, choices["name"], whole)

    @cached_property
    def _grid(self) -> LayerGrid:
        return LayerGrid(self._names)

    @cached_property
    def _gaps(self) -> pd.DataFrame:
        """The median layer's gaps, in percent."""
        return self.products.groupby("step")[["gap", "live_gap"]].median() * 100

    @cached_property
    def _resumed(self) -> list[int]:
        """The first sampled step after each time that the average of B @ A started again."""
        return [step for step in self._gaps.index[1:] if self._rows[step].get("is_first")]

    def _tensors(self, name: str) -> Any:
        return slice(None) if name == WHOLE_MODEL else [self._names.index(name)]

    def _history(self, name: str) -> list[np.ndarray]:
        """Return each rank's distance, for each sampled step."""
        tensors = self._tensors(name)
        return [np.linalg.norm(self._rows[step]["distance"][:, tensors], axis=1) for step in self._steps]

    def _percent(self, step: int, name: str) -> float:
        norms = (
            np.linalg.norm(self._rows[step][key][:, self._tensors(name)]) for key in ("distance", "norm")
        )
        return 100 * float(_ratio(*norms))

    def _scores(self, step: int) -> Scores:
        relative = _ratio(*(np.linalg.norm(self._rows[step][key], axis=0) for key in ("distance", "norm")))
        faults = dict.fromkeys(np.flatnonzero(np.isnan(relative)).tolist(), "not finite")
        return Scores(100 * relative, "distance", "%", faults=faults)

    def _draw_history(self, step: int, series: list[np.ndarray], key: list[Key], figure: FigureBase) -> None:
        axes = curves.sample_axes(figure, self._steps, step, "L2 distance")
        curves.plot_ranks(axes, series, key)
        axes.set_ylim(0, 1.08 * np.nan_to_num(np.concatenate(series)).max() or 1)

    def _held_out_panel(self) -> Panel:
        losses = {key: curves.evaluated(self._evals, weights, "loss") for weights, key in HELD_OUT.items()}
        steps = {step for rows in losses.values() for step in rows.index}
        if not steps:
            return Panel(
                "Held-out loss", "It has not been measured yet. That needs Data(eval=) and eval_every=."
            )
        alt = curves.describe_held_out(self._evals, "loss")
        if len(steps) > 1:
            return Panel(
                "Held-out loss", alt, self._draw_held_out, key=curves.held_out_key(self._evals, "loss")
            )
        groups = [
            (key.label, [Bar(loss, style.number(loss, 4), key.colour)])
            for key, rows in losses.items()
            for loss in rows
        ]
        return bar_panel(f"Held-out loss, measured once, at step {min(steps):,.0f}", groups)

    def _draw_held_out(self, figure: FigureBase) -> None:
        axes = drawing.axes(figure, "step", "loss")
        curves.plot_held_out(axes, self._evals)
        drawing.logarithmic(axes, self._evals["loss"])

    def _gaps_panel(self, step: int) -> Panel:
        heading = "The error from averaging A and B separately"
        if self._gaps.empty:
            return Panel(heading, "This model has no LoRA factors.")
        alt = f"{heading}, by step. It ends at {style.number(self._gaps['gap'].iloc[-1])}%."
        key = [*_GAPS.values(), *[_RESUMED] * bool(self._resumed)]
        return Panel(
            heading,
            alt,
            partial(self._draw_gaps, step),
            min(max(1.45, self._grid.height - 0.2), 2.4),
            key=key,
        )

    def _draw_gaps(self, step: int, figure: FigureBase) -> None:
        steps = self._gaps.index.tolist()
        axes = curves.sample_axes(figure, steps, step, "% from the true average")
        # Until A has moved, the gap is only rounding error, which would take up most of a log axis.
        gaps = self._gaps.where(self._gaps > 1e-3).reset_index(drop=True)
        for resumed in self._resumed:
            between = steps.index(resumed) - 0.5
            gaps.loc[between] = np.nan  # This breaks the lines.
            axes.axvline(between, color=_RESUMED.colour, linestyle=_RESUMED.line, linewidth=1.3)
        gaps = gaps.sort_index()
        for column, key in _GAPS.items():
            curves.plot(axes, gaps.index, gaps[column], key, markersize=3)
        drawing.logarithmic(axes, gaps.to_numpy().ravel())


def _as_arrays(row: dict[str, Any]) -> dict[str, Any]:
    distance, norm = np.array(row["distance"], float), np.array(row["norm"], float)
    return row | {"distance": distance, "norm": norm, "relative": _ratio(distance, norm)}


def _ratio(distance: Any, norm: Any) -> np.ndarray:
    """Divide, with 0 / 0 as 0 for shards that are empty or all zero."""
    with np.errstate(all="ignore"):
        return np.where(distance == 0, 0.0, distance / norm)


class Widths(View):
    """A row per width: `sigma_rel` and the held-out `loss` of that average."""

    def __init__(self, data: pd.DataFrame, live_loss: float) -> None:
        self._data, self.live_loss = data, live_loss
        self._finite = data[data["loss"].abs() < float("inf")].sort_values("sigma_rel").reset_index(drop=True)
        self.empty_message = "No width has a finite held-out loss to show." if self._finite.empty else ""

    def table(self) -> pd.DataFrame:
        return self._data

    def title(self, **choices: Any) -> str:
        best, live = self._best(), style.number(self.live_loss, digits=4)
        if best["loss"] >= self.live_loss:
            return f"No average beats the live weights, whose held-out loss is {live}"
        loss = style.number(best["loss"], digits=4)
        return f"The width {best['sigma_rel']:.3g} is best: it lowers the held-out loss from {live} to {loss}"

    def notes(self, **choices: Any) -> list[str]:
        best = self._best()
        if best["loss"] >= self.live_loss:
            return ["An average lags the weights, so it helps only once their noise exceeds their progress."]
        return [f"Use it with weights=lk.PostHoc({best['sigma_rel']:.3g})."]

    def panels(self, **choices: Any) -> list[Panel | Table]:
        key = [_AVERAGES, _LIVE]
        if self._best()["loss"] < self.live_loss:
            key.append(Key("best width", style.STRONG, "*"))
        alt = f"Held-out loss by the width of the average. {self.title()}."
        return [Panel("", alt, self._draw, 2.8, key=key, wide=True, gutter=0.7)]

    def _draw(self, figure: FigureBase) -> None:
        width = "sigma_rel: the width of the average, as a share of the run"
        axes, best = drawing.axes(figure, width, "held-out loss"), self._best()
        curves.plot(axes, self._finite["sigma_rel"], self._finite["loss"], _AVERAGES)
        axes.axhline(self.live_loss, color=_LIVE.colour, linestyle=_LIVE.line)
        if best["loss"] < self.live_loss:
            axes.plot(
                best["sigma_rel"], best["loss"], "*", color=style.STRONG, markersize=14, markeredgewidth=0
            )
        axes.margins(y=0.12)
        axes.set_xlim(left=0)
        drawing.logarithmic(axes, self._finite["loss"])

    def _best(self) -> pd.Series:
        return self._finite.loc[self._finite["loss"].idxmin()]
