"""The plots of the gradients view: norms and cosines by step, and some entries of one tensor."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import FigureBase

from lorakit.views import curves, style
from lorakit.views.boxes import Box, Boxes


def draw_norms(steps: Any, local: Any, synced: Any, step: int, figure: FigureBase) -> None:
    axes = style.axes(figure, "step", "L2 norm")
    curves.plot_ranks(axes, steps, local, step)
    axes.plot(steps, synced, color=style.INK, linewidth=1.6, marker="_" if len(steps) < 3 else "")
    style.logarithmic(axes, synced)
    if axes.get_yscale() == "linear":
        axes.set_ylim(0, axes.get_ylim()[1] * 1.04)


def draw_cosines(steps: Any, cosines: Any, step: int, figure: FigureBase) -> None:
    axes = style.axes(figure, "step", "cosine")
    curves.plot_ranks(axes, steps, cosines, step)
    axes.set_ylim(min(0, np.nan_to_num(np.concatenate(cosines)).min()) - 0.05, 1.05)


def draw_values(values: pd.DataFrame, figure: FigureBase) -> None:
    axes = style.axes(figure, "evenly spaced entries", "gradient")
    axes.set_xticks([])
    if "synced" not in values:
        return
    synced = values["synced"][np.isfinite(values["synced"])]
    bars = [
        Box(at - 0.3, 0, 0.6, value, style.tint(style.GREY, 0.35), f"synced: {style.number(value)}")
        for at, value in synced.items()
    ]
    axes.add_artist(Boxes(bars, axes.transData))
    axes.hlines(synced, synced.index - 0.4, synced.index + 0.4, color=style.INK, linewidth=2)
    axes.update_datalim([(0, 0)])
    for key, column in zip(style.rank_key(len(values.columns) - 1, markers=True), values, strict=False):
        # Hollow, so that ranks with equal values all show.
        curves.plot(axes, values.index, values[column], key, markersize=5, fillstyle="none", markevery=None)
