"""How far the ranks are from one process: each step's checks as a table, and each tensor as a dot."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from lorakit.views import style
from lorakit.views.view import View

_LABELS = {
    "initial": "first weights",
    "input": "inputs",
    "noise": "random numbers",
    "dropout": "dropout masks",
    "gradient": "gradients",
    "loss": "loss",
    "clipped": "clipped gradients",
    "weight": "weights",
    "ema_updates": "EMA updates",
    "ema": "EMA",
    "steps": "number of steps",
}
_MARKERS = {"gradient": "o", "clipped": "v", "weight": "s", "ema": "D"}
_COLOURS = {"gradient": "#332288", "clipped": "#88ccee", "weight": style.FAINT, "ema": "#999933"}
_LEFT, _SPAN, _TOP, _ROW, _PLOT = 1.6, 8.1, 0.8, 0.27, 2.0  # Inches.
_SMALLEST, _LARGEST = 1e-9, 10.0
_MOST_STEPS = 20


class ParityView(View):
    """`checks` has a row per comparison: `step, kind, name, error, tolerance, cause, ok`."""

    def __init__(self, checks: pd.DataFrame, headline: str, remarks: Sequence[str]) -> None:
        self._checks, self._headline, self._remarks = checks, headline, list(remarks)
        steps, failed = sorted(set(checks["step"])), checks["step"][~checks["ok"]]
        # Of many steps, those up to and around the first mismatch are the ones to see.
        end = max(steps.index(failed.min()) + 5 if len(failed) else len(steps), _MOST_STEPS)
        self._steps = steps[:end][-_MOST_STEPS:]
        self._kinds = [kind for kind in _LABELS if kind in set(checks["kind"])]

    def table(self) -> pd.DataFrame:
        return self._checks

    def title(self, **choices: Any) -> str:
        return self._headline

    def notes(self, **choices: Any) -> list[str]:
        return self._remarks

    def height(self, **choices: Any) -> float:
        return _TOP + _ROW * len(self._kinds) + _PLOT + 1.15

    def draw(self, figure: Figure, **choices: Any) -> None:
        shown = self._checks[self._checks["step"].isin(self._steps)]
        self._draw_table(figure, shown)
        self._draw_tensors(figure, shown[shown["kind"].isin(_MARKERS.keys())])

    def __repr__(self) -> str:
        cells = self._cells(self._checks[self._checks["step"].isin(self._steps)])
        table = {
            f"step {step}": [cells.get((kind, step), ("", True))[0] for kind in self._kinds]
            for step in self._steps
        }
        return f"{self.text()}\n{pd.DataFrame(table, [_LABELS[kind] for kind in self._kinds]).to_string()}"

    def _cells(self, checks: pd.DataFrame) -> dict[tuple[str, int], tuple[str, bool]]:
        """For each kind and step: the largest error in words, and whether all its checks hold."""
        cells = {}
        for (kind, step), rows in checks.groupby(["kind", "step"]):
            ok, worst = bool(rows["ok"].all()), rows["error"].max()
            measured = rows["tolerance"].any() and worst < math.inf
            text = style.number(worst, digits=1 if worst < 0.1 else 2) if measured else ""
            cells[kind, step] = ((text or "ok") if ok else f"✗ {text}".strip(), ok)
        return cells

    def _draw_table(self, figure: Figure, checks: pd.DataFrame) -> None:
        width, boxes = _SPAN / len(self._steps), []
        look = {"ha": "center", "va": "center", "size": min(style.TEXT_SIZE - 0.5, 17 * width)}
        for column, step in enumerate(self._steps):
            style.write(figure, _LEFT + (column + 0.5) * width, _TOP - 0.13, f"step {step}", **look)
        for row, kind in enumerate(self._kinds):
            style.write(
                figure, _LEFT - 0.1, _TOP + (row + 0.5) * _ROW, _LABELS[kind], ha="right", va="center"
            )
        for (kind, step), (text, ok) in self._cells(checks).items():
            left, top = _LEFT + self._steps.index(step) * width, _TOP + self._kinds.index(kind) * _ROW
            colour = style.GRID if ok else style.ALARM
            boxes.append((left, top, width, _ROW, colour))
            style.write(
                figure, left + width / 2, top + _ROW / 2, text, color=style.text_colour_on(colour), **look
            )
        style.fill(figure, boxes, gap=2)

    def _draw_tensors(self, figure: Figure, checks: pd.DataFrame) -> None:
        top = _TOP + _ROW * len(self._kinds) + 0.6
        axes = style.panel(figure, (_LEFT, top, _SPAN, _PLOT), x="step", y="relative error of each tensor")
        kinds, entries = [kind for kind in self._kinds if kind in _MARKERS], []
        for (kind, step), rows in checks.groupby(["kind", "step"]):
            # Within its lane, a step's tensors run from the model's first to its last.
            lane = kinds.index(kind) + np.linspace(0.1, 0.9, len(rows) + 2)[1:-1]
            axes.scatter(
                self._steps.index(step) - 0.45 + 0.9 * lane / len(kinds),
                rows["error"].clip(_SMALLEST, _LARGEST),
                c=[_COLOURS[kind] if ok else style.ALARM for ok in rows["ok"]],
                marker=_MARKERS[kind],
                s=22 if len(checks) < 500 else 5,
                linewidths=0,
            )
        for kind in kinds:
            entries.append(
                style.line_entry(_LABELS[kind], _COLOURS[kind], marker=_MARKERS[kind], linestyle="")
            )
        limits = checks.groupby("step")["tolerance"].max()
        at = np.array([self._steps.index(step) for step in limits.index])
        axes.hlines(limits, at - 0.5, at + 0.5, color=style.INK, linestyle="--", linewidth=1)
        entries.append(style.line_entry("what rounding explains", style.INK, linestyle="--", linewidth=1))
        axes.set(yscale="log", ylim=(_SMALLEST / 3, _LARGEST * 3), xlim=(-0.5, len(self._steps) - 0.5))
        axes.set_yticks([_SMALLEST, 1e-6, 1e-3, 1], ["≤ 1e-9", "1e-6", "0.001", "1"])
        axes.set_xticks(range(len(self._steps)), [str(step) for step in self._steps])
        axes.minorticks_off()
        style.legend(figure, _LEFT, top - 0.32, entries)
