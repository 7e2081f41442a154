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
from lorakit.views.grid import WHOLE_MODEL, Scores, TensorView
from lorakit.views.view import View

_NO_EMA = "This run has no EMA, so nothing drifts. Train with ema=0.99, or pass ema= to lk.record."
_GAPS = {
    "live_gap": HELD_OUT["live"]._replace(label="live B @ A"),
    "gap": HELD_OUT["ema"]._replace(label="EMA(B) @ EMA(A)"),
}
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
        row, tensors = self._rows[choices["step"]], self._tensors(choices["name"])
        share = float(_ratio(*(np.linalg.norm(row[key][:, tensors]) for key in ("distance", "norm"))))
        what = "the live weights" if choices["name"] == WHOLE_MODEL else "this tensor's live weights"
        return f"Step {row['step']:,}: the EMA trails {what} by {style.number(100 * share)}% of their norm"

    def notes(self, **choices: Any) -> list[str]:
        worst = self._grid.describe_worst("Furthest from their EMA", self._scores(choices["step"]))
        notes = [worst] if worst else []
        gaps = self._gaps.loc[choices["step"]] if choices["step"] in self._gaps.index else None
        if gaps is not None and not gaps.isna().any():
            notes.append(
                "Averaging the factors is not averaging their product: EMA(B) @ EMA(A) is "
                f"{style.number(gaps['gap'])}% from the average of B @ A, and the live B @ A is "
                f"{style.number(gaps['live_gap'])}% from it."
            )
        return notes

    def key(self, **choices: Any) -> list[Key]:
        return drawing.rank_key(len(self._rows[choices["step"]]["distance"]), markers=True)

    def panels(self, **choices: Any) -> list[Panel | Table]:
        step, name = choices["step"], choices["name"]
        distances = np.linalg.norm(self._rows[step]["distance"][:, self._tensors(name)], axis=1)
        alt = f"Each rank's distance from its EMA, by step. At step {step:,}: {style.spread(distances)}."
        return [
            Panel(
                f"On each rank's shard: {style.shorten(name, 40)}",
                alt,
                partial(self._draw_history, step, name),
            ),
            self._held_out_panel(),
            self._grid.panel("In each tensor, as % of its norm", self._scores(step), name),
            self._gaps_panel(),
        ]

    @cached_property
    def _gaps(self) -> pd.DataFrame:
        """The median layer's gaps, in percent."""
        return self.products.groupby("step")[["gap", "live_gap"]].median() * 100

    def _tensors(self, name: str) -> Any:
        return slice(None) if name == WHOLE_MODEL else [self._names.index(name)]

    def _scores(self, step: int) -> Scores:
        relative = _ratio(*(np.linalg.norm(self._rows[step][key], axis=0) for key in ("distance", "norm")))
        faults = dict.fromkeys(np.flatnonzero(np.isnan(relative)).tolist(), "not finite")
        return Scores(100 * relative, "{}%", faults=faults)

    def _draw_history(self, step: int, name: str, figure: FigureBase) -> None:
        steps, tensors = self._steps, self._tensors(name)
        series = [np.linalg.norm(self._rows[at]["distance"][:, tensors], axis=1) for at in steps]
        top = np.nan_to_num(np.concatenate(series)).max()
        overlap = all(len(each) > 1 and np.ptp(each) <= 0.02 * top for each in series)
        axes = drawing.axes(figure, "step (the ranks' lines overlap)" if overlap else "step", "L2 distance")
        curves.plot_ranks(axes, steps, series, step)
        axes.set_ylim(0, 1.08 * top or 1)

    def _held_out_panel(self) -> Panel:
        losses = {key: curves.evaluated(self._evals, weights, "loss") for weights, key in HELD_OUT.items()}
        steps = {step for rows in losses.values() for step in rows.index}
        if not steps:
            return Panel("Held-out loss", "Not measured yet. It needs Data(eval=) and eval_every=.")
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

    def _gaps_panel(self) -> Panel:
        heading = "Distance from the average of B @ A"
        if self._gaps.empty:
            return Panel(heading, "This model has no LoRA factors.")
        last = " and ".join(
            f"{style.number(self._gaps[gap].iloc[-1])}% for {key.label}" for gap, key in _GAPS.items()
        )
        alt = f"{heading}, by step. It ends at {last}."
        return Panel(
            heading, alt, self._draw_gaps, max(1.45, self._grid.height - 0.2), key=list(_GAPS.values())
        )

    def _draw_gaps(self, figure: FigureBase) -> None:
        axes = drawing.axes(figure, "step", "%, median layer")
        # Until A has moved, the gap is only rounding error, which would take up most of a log axis.
        gaps = self._gaps.where(self._gaps > 1e-3)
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
        return f"sigma_rel {best['sigma_rel']:.3g} is best: held-out loss {loss}, against {live} live"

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
