"""Held-out loss against the width of an EMA that was chosen after training."""

from typing import Any

import pandas as pd
from matplotlib.figure import FigureBase

from lorakit.views import style
from lorakit.views.curves import HELD_OUT, plot
from lorakit.views.parts import Key, Panel, Table
from lorakit.views.view import View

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
