"""The loss curve of a run, with its gradient norm and its speed."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lorakit.views import style
from lorakit.views.tables import NO_STEPS
from lorakit.views.view import View

_POINTS = 400
# Never a rank's colour: these lines belong to no one rank.
HELD_OUT = {
    "live": {"color": "#882255", "marker": "o", "markersize": 5, "label": "held out, live weights"},
    "ema": {"color": "#332288", "marker": "D", "markersize": 4, "linestyle": "--", "label": "held out, EMA"},
}


class Curves(View):
    def __init__(
        self, metrics: pd.DataFrame, evals: pd.DataFrame, steps: int | None = None, unit: str = "tokens"
    ) -> None:
        self._metrics, self._evals, self._steps, self._unit = metrics, evals, steps, unit
        self.nothing = NO_STEPS if metrics.empty else ""

    def table(self) -> pd.DataFrame:
        return self._metrics

    def title(self, **choices: Any) -> str:
        first, last = self._metrics.iloc[0], self._metrics.iloc[-1]
        now = f"{style.number(last['loss'])} at step {last['step']:,.0f}"
        return (
            f"Loss {now}"
            if len(self._metrics) == 1
            else f"Loss went from {style.number(first['loss'])} to {now}"
        )

    def height(self, **choices: Any) -> float:
        return 3.9

    def draw(self, figure: Figure, **choices: Any) -> None:
        metrics, steps = self._metrics, self._metrics["step"]
        loss = style.panel(figure, (0.8, 0.85, 5.3, 2.55), x="step", y="loss")
        entries = [plot_thinned(loss, steps, metrics["loss"], color=style.INK, label="training")]
        entries += plot_held_out(loss, self._evals)
        style.logarithmic(loss, thinned(steps, metrics["loss"])[1])
        style.legend(figure, 0.8, 0.55, entries)
        norm = style.panel(figure, (7.0, 0.85, 2.7, 0.9), "Gradient norm, before clipping")
        plot_thinned(norm, steps, metrics["grad_norm"], color=style.FAINT)
        has_tokens = metrics["tokens"].notna().any()
        unit = self._unit if has_tokens else "steps"
        speed = style.panel(figure, (7.0, 2.5, 2.7, 0.9), f"{unit.capitalize()} a second", "step")
        plot_thinned(
            speed, steps, (metrics["tokens"] if has_tokens else 1) / metrics["seconds"], color=style.FAINT
        )
        norm.xaxis.set_major_locator(speed.xaxis.get_major_locator())
        for axes in (norm, speed):
            axes.set_ylim(0, axes.get_ylim()[1] * 1.1)
            axes.locator_params(axis="y", nbins=3)
        for axes in (loss, norm, speed):
            axes.set_xlim(0, max(self._steps or 0, steps.iloc[-1]) * 1.02)


def thinned(steps: pd.Series, values: pd.Series) -> tuple[np.ndarray, np.ndarray]:
    """At most a few hundred points, each the mean of neighbouring steps."""
    table = pd.DataFrame({"step": steps.to_numpy(float), "value": values.to_numpy(float)})
    table = table.replace([np.inf, -np.inf], np.nan)
    if len(table) > _POINTS:
        table = table.groupby(np.arange(len(table)) * _POINTS // len(table)).mean()
    return table["step"].to_numpy(), table["value"].to_numpy()


def plot_thinned(axes: Axes, steps: pd.Series, values: pd.Series, **look: Any) -> Any:
    look = {"linewidth": 1.3, "marker": "o" if len(steps) <= 20 else "", "markersize": 3} | look
    return axes.plot(*thinned(steps, values), **look)[0]


def plot_held_out(axes: Axes, evals: pd.DataFrame) -> list[Any]:
    lines = []
    for weights, look in HELD_OUT.items():
        rows = evals[evals["weights"] == weights]
        if "loss" in rows and len(rows):
            lines += axes.plot(rows["step"], rows["loss"], markevery=max(1, len(rows) // 25), **look)  # type: ignore[arg-type]
    return lines
