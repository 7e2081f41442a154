"""How far the EMA is from the live weights, and what that does to held-out loss and to B @ A.

Held-out loss against the width of an EMA that was chosen after training.
"""

from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import FigureBase

from lorakit.storage.folder import RunFolder
from lorakit.views import bars, curves, style, tables
from lorakit.views.curves import HELD_OUT, plot
from lorakit.views.grid import LayerGrid, Scores
from lorakit.views.parts import Control, Key, Panel, Shortcut, Table
from lorakit.views.view import View

_ALL = "whole model"
_NO_EMA = "This run has no EMA, so nothing drifts. Train with ema=0.99, or pass ema= to lk.record."
_GAPS = {
    "live_gap": curves.HELD_OUT["live"]._replace(label="live B @ A"),
    "gap": curves.HELD_OUT["ema"]._replace(label="EMA(B) @ EMA(A)"),
}


class Drift(View):
    """The distance between EMA and live weights on each rank's shard. Choose with `step=` and `name=`."""

    def __init__(self, folder: RunFolder) -> None:
        rows = folder.rows("drift")
        self._names = rows[-1]["names"] if rows else []
        self._rows = {
            r["step"]: r | {key: np.array(r[key], float) for key in ("distance", "norm")} for r in rows
        }
        self._evals = tables.evals(folder)
        if not rows:
            self.nothing = _NO_EMA if folder.log("memory").steps() else tables.NO_STEPS

    def table(self) -> pd.DataFrame:
        tables = []
        for step, row in self._rows.items():
            ranks, tensors = row["distance"].shape
            keys = {
                "step": step,
                "name": np.repeat(row["names"], ranks),
                "rank": np.tile(range(ranks), tensors),
            }
            distance, norm = row["distance"].T.ravel(), row["norm"].T.ravel()
            tables.append(pd.DataFrame(keys | {"distance": distance, "relative": _ratio(distance, norm)}))
        empty = pd.DataFrame(columns=["step", "name", "rank", "distance", "relative"])
        return pd.concat(tables, ignore_index=True) if tables else empty

    @cached_property
    def products(self) -> pd.DataFrame:
        """By step and layer, how far EMA(B) @ EMA(A) (`gap`) and the live B @ A (`live_gap`) are from
        the average of B @ A, relative to its norm."""
        rows = [
            (step, *numbers)
            for step, row in self._rows.items()
            for numbers in zip(row["layers"], row["gap"], row["live_gap"], strict=True)
        ]
        return pd.DataFrame(rows, columns=["step", "layer", "gap", "live_gap"])

    def controls(self) -> list[Control]:
        steps = [step for step, row in self._rows.items() if row["names"] == self._names]
        return [Control("step", steps, steps[-1], "slider"), Control("name", [_ALL, *self._names], _ALL)]

    def title(self, **choices: Any) -> str:
        row, tensors = self._rows[choices["step"]], self._tensors(choices["name"])
        share = float(_ratio(*(np.linalg.norm(row[key][:, tensors]) for key in ("distance", "norm"))))
        what = "the live weights" if choices["name"] == _ALL else "this tensor's live weights"
        return f"Step {row['step']:,}: the EMA trails {what} by {style.number(100 * share)}% of their norm"

    def notes(self, **choices: Any) -> list[str]:
        worst = self._grid.listed("Furthest from their EMA", self._scores(choices["step"]))
        notes = [worst] if worst else []
        gaps = self._gaps.loc[choices["step"]] if choices["step"] in self._gaps.index else None
        if gaps is not None and not gaps.isna().any():
            notes.append(
                "Averaging the factors is not averaging their product: EMA(B) @ EMA(A) is "
                f"{style.number(gaps['gap'])}% from the average of B @ A, and the live B @ A is "
                f"{style.number(gaps['live_gap'])}% from it."
            )
        return notes

    def shortcuts(self, **choices: Any) -> list[Shortcut]:
        return self._grid.shortcuts(self._scores(choices["step"]))

    def key(self, **choices: Any) -> list[Key]:
        return style.rank_key(len(self._rows[choices["step"]]["distance"]), markers=True)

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
    def _grid(self) -> LayerGrid:
        return LayerGrid(self._names)

    @cached_property
    def _gaps(self) -> pd.DataFrame:
        """The median layer's gaps, in percent."""
        return self.products.groupby("step")[["gap", "live_gap"]].median() * 100

    def _tensors(self, name: str) -> Any:
        return slice(None) if name == _ALL else [self._names.index(name)]

    def _scores(self, step: int) -> Scores:
        relative = _ratio(*(np.linalg.norm(self._rows[step][key], axis=0) for key in ("distance", "norm")))
        faults = dict.fromkeys(np.flatnonzero(np.isnan(relative)).tolist(), "not finite")
        return Scores(100 * relative, "{}%", faults=faults)

    def _draw_history(self, step: int, name: str, figure: FigureBase) -> None:
        steps, tensors = self.controls()[0].options, self._tensors(name)
        series = [np.linalg.norm(self._rows[at]["distance"][:, tensors], axis=1) for at in steps]
        top = np.nan_to_num(np.concatenate(series)).max()
        overlap = all(len(each) > 1 and np.ptp(each) <= 0.02 * top for each in series)
        axes = style.axes(figure, "step (the ranks' lines overlap)" if overlap else "step", "L2 distance")
        curves.plot_ranks(axes, steps, series, step)
        axes.set_ylim(0, 1.08 * top or 1)

    def _held_out_panel(self) -> Panel:
        losses = {
            key: curves.evaluated(self._evals, weights, "loss") for weights, key in curves.HELD_OUT.items()
        }
        steps = {step for rows in losses.values() for step in rows.index}
        if not steps:
            return Panel("Held-out loss", "Not measured yet. It takes an eval set in Data, and eval_every.")
        alt = curves.held_out_words(self._evals, "loss")
        if len(steps) > 1:
            return Panel(
                "Held-out loss", alt, self._draw_held_out, key=curves.held_out_key(self._evals, "loss")
            )
        groups = [
            (key.label, [bars.Bar(loss, style.number(loss, 4), key.colour)])
            for key, rows in losses.items()
            for loss in rows
        ]
        heading = f"Held-out loss, measured once, at step {min(steps):,.0f}"
        return Panel(heading, alt, partial(bars.draw, groups), bars.height(groups))

    def _draw_held_out(self, figure: FigureBase) -> None:
        axes = style.axes(figure, "step", "loss")
        curves.plot_held_out(axes, self._evals)
        style.logarithmic(axes, self._evals["loss"])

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
        axes = style.axes(figure, "step", "%, median layer")
        # Until A has moved the gap is only rounding, which would take up most of a log axis.
        gaps = self._gaps.where(self._gaps > 1e-3)
        for column, key in _GAPS.items():
            curves.plot(axes, gaps.index, gaps[column], key, markersize=3)
        style.logarithmic(axes, gaps.to_numpy().ravel())


def _ratio(distance: Any, norm: Any) -> np.ndarray:
    """An empty or all-zero shard that hasn't moved is at no distance."""
    with np.errstate(all="ignore"):
        return np.where(distance == 0, 0.0, distance / norm)


_AVERAGES = HELD_OUT["ema"]._replace(label="post-hoc EMA", line="-")
_LIVE = HELD_OUT["live"]._replace(marker="", line="--")


class Widths(View):
    """A row per width: `sigma_rel` and the held-out `loss` of that average."""

    def __init__(self, data: pd.DataFrame, live_loss: float) -> None:
        self._data, self.live_loss = data, live_loss
        self._known = data[data["loss"].abs() < float("inf")].sort_values("sigma_rel").reset_index(drop=True)
        self.nothing = "No width has a finite held-out loss to show." if self._known.empty else ""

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
            return [
                "An average trails the weights, so it helps only once they wander more than they improve."
            ]
        return [f"Use it with weights=lk.PostHoc({best['sigma_rel']:.3g})."]

    def panels(self, **choices: Any) -> list[Panel | Table]:
        key = [_AVERAGES, _LIVE]
        if self._best()["loss"] < self.live_loss:
            key.append(Key("best width", style.STRONG, "*"))
        alt = f"Held-out loss by the width of the average. {self.title()}."
        return [Panel("", alt, self._draw, 2.8, key=key, wide=True, gutter=0.7)]

    def _draw(self, figure: FigureBase) -> None:
        width = "sigma_rel: the width of the average, as a share of the run"
        axes, best = style.axes(figure, width, "held-out loss"), self._best()
        plot(axes, self._known["sigma_rel"], self._known["loss"], _AVERAGES)
        axes.axhline(self.live_loss, color=_LIVE.colour, linestyle=_LIVE.line)
        if best["loss"] < self.live_loss:
            axes.plot(
                best["sigma_rel"], best["loss"], "*", color=style.STRONG, markersize=14, markeredgewidth=0
            )
        axes.margins(y=0.12)
        axes.set_xlim(left=0)
        style.logarithmic(axes, self._known["loss"])

    def _best(self) -> pd.Series:
        return self._known.loc[self._known["loss"].idxmin()]


def ema_widths(data: pd.DataFrame, live_loss: float) -> View:
    return Widths(data, live_loss)
