"""Held-out loss against the width of an EMA that was chosen after training."""

from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from lorakit.views import style
from lorakit.views.curves import HELD_OUT
from lorakit.views.view import View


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

    def draw(self, figure: Figure, **choices: Any) -> None:
        width = "sigma_rel: the width of the average, as a share of the run"
        axes = style.panel(figure, (1.0, 0.85, 8.6, 2.55), x=width, y="held-out loss")
        look: dict[str, Any] = HELD_OUT["ema"] | {"label": "post-hoc EMA", "linestyle": "-"}
        (curve,) = axes.plot(self._known["sigma_rel"], self._known["loss"], **look)
        live = axes.axhline(
            self.live_loss, color=HELD_OUT["live"]["color"], linestyle="--", label="live weights"
        )
        entries, best = [curve, live], self._best()
        if best["loss"] < self.live_loss:
            ring = {"markersize": 13, "markerfacecolor": "none", "color": style.INK, "label": "best width"}
            entries += axes.plot(best["sigma_rel"], best["loss"], "o", **ring)  # type: ignore[arg-type]
        axes.margins(y=0.12)
        axes.set_xlim(left=0)
        style.logarithmic(axes, self._known["loss"])
        style.legend(figure, 1.0, 0.53, entries)

    def _best(self) -> pd.Series:
        return self._known.loc[self._known["loss"].idxmin()]


def ema_widths(data: pd.DataFrame, live_loss: float) -> View:
    return Widths(data, live_loss)
