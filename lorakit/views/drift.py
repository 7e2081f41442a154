"""How far the EMA is from the live weights, and what that does to held-out loss and to B @ A."""

from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from lorakit.runs.folder import RunFolder
from lorakit.views import style, tables
from lorakit.views.controls import Control
from lorakit.views.curves import plot_held_out
from lorakit.views.grid import LayerGrid
from lorakit.views.view import View

_ALL = "whole model"
_NO_EMA = "This run has no EMA, so nothing drifts. Train with ema=0.99, or pass ema= to lk.record."


class Drift(View):
    """The distance between EMA and live weights on each rank's shard. Choose with `step=` and `name=`."""

    def __init__(self, folder: RunFolder) -> None:
        rows = folder.rows("drift")
        self._names = rows[-1]["names"] if rows else []
        self._rows = {
            r["step"]: r | {key: np.array(r[key], float) for key in ("distance", "norm")} for r in rows
        }
        self._evals = tables.evals(folder)
        self.nothing = "" if rows else _NO_EMA if folder.log("memory").steps() else tables.NO_STEPS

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
        gaps = self._gaps.loc[choices["step"]] if choices["step"] in self._gaps.index else None
        if gaps is None or gaps.isna().any():
            return []
        return [
            "Averaging the factors is not averaging their product: EMA(B) @ EMA(A) is "
            f"{style.number(gaps['gap'])}% from the average of B @ A, and the live B @ A is "
            f"{style.number(gaps['live_gap'])}% from it."
        ]

    def height(self, **choices: Any) -> float:
        return 4.15 + self._grid.height

    def draw(self, figure: Figure, **choices: Any) -> None:
        step, name = choices["step"], choices["name"]
        row, steps, tensors = self._rows[step], self.controls()[0].options, self._tensors(name)
        style.legend(figure, 0.2, 0.5, style.rank_entries(len(row["distance"]), markers=True))
        title = f"On each rank's shard: {style.shorten(name, 27)}"
        axes = style.panel(figure, (0.85, 1.15, 4.1, 1.6), title, "step", "L2 distance")
        series = [np.linalg.norm(self._rows[at]["distance"][:, tensors], axis=1) for at in steps]
        for rank in range(min(8, max(map(len, series)))):
            points = [each[rank] if rank < len(each) else np.nan for each in series]
            look = {"color": style.rank_colour(rank), "marker": style.rank_marker(rank)}
            # Replicas lie on one line, so each rank's markers are smaller than the last one's.
            axes.plot(steps, points, linewidth=1, markersize=max(2, 4.5 - 0.8 * rank), **look)  # type: ignore[arg-type]
        axes.axvline(step, color=style.FAINT, linewidth=1, linestyle=":")
        axes.set_ylim(bottom=0)
        if all(len(each) > 1 and np.ptp(each) <= 0.02 * axes.get_ylim()[1] for each in series):
            axes.set_xlabel("step (the ranks' lines overlap)")
        relative = _ratio(*(np.linalg.norm(row[key], axis=0) for key in ("distance", "norm")))
        chosen = None if name == _ALL else self._names.index(name)
        self._grid.draw(figure, 3.65, "In each tensor, as % of its norm", 100 * relative, chosen)
        self._draw_held_out(figure)
        self._draw_gaps(figure)

    @cached_property
    def _grid(self) -> LayerGrid:
        return LayerGrid(self._names)

    @cached_property
    def _gaps(self) -> pd.DataFrame:
        """The median layer's gaps, in percent."""
        return self.products.groupby("step")[["gap", "live_gap"]].median() * 100

    def _tensors(self, name: str) -> Any:
        return slice(None) if name == _ALL else [self._names.index(name)]

    def _draw_held_out(self, figure: Figure) -> None:
        box = (6.3, 1.15, 3.4, 1.6)
        if self._evals.empty or "loss" not in self._evals:
            style.panel(figure, box, "Held-out loss", bare=True)
            style.write(
                figure,
                6.3,
                1.25,
                "Not measured. Give Data an eval set,\nand set eval_every.",
                color=style.FAINT,
            )
            return
        axes = style.panel(figure, box, "Held-out loss", "step", "loss")
        lines = plot_held_out(axes, self._evals)
        for line in lines:
            line.set_label(line.get_label().removeprefix("held out, ").removesuffix(" weights"))
        style.logarithmic(axes, self._evals["loss"])
        style.legend(figure, 8.1, 0.9, lines)

    def _draw_gaps(self, figure: Figure) -> None:
        box, title = (6.3, 3.85, 3.4, self._grid.height - 0.2), "Distance from the average of B @ A"
        style.write(figure, 6.3, 3.55, title, size=10.5, weight="bold", va="baseline")
        if self._gaps.empty:
            style.write(figure, 6.3, 3.75, "This model has no LoRA factors.", color=style.FAINT)
            return
        axes = style.panel(figure, box, x="step", y="%, median layer")
        look = {"marker": "o", "markersize": 2.5, "linewidth": 1.3}
        # Until A has moved the gap is only rounding, which would take up most of a log axis.
        gaps = self._gaps.where(self._gaps > 1e-3)
        lines = axes.plot(gaps["live_gap"], color="#882255", label="live B @ A", **look)  # type: ignore[arg-type]
        lines += axes.plot(gaps["gap"], "--", color="#332288", label="EMA(B) @ EMA(A)", **look)  # type: ignore[arg-type]
        style.logarithmic(axes, gaps.to_numpy().ravel())
        style.legend(figure, 6.3, 3.64, lines)


def _ratio(distance: Any, norm: Any) -> np.ndarray:
    """An empty or all-zero shard that hasn't moved is at no distance."""
    with np.errstate(all="ignore"):
        return np.where(distance == 0, 0.0, distance / norm)
