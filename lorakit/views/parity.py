"""The result of `lk.verify`: each step's checks as a table, and each tensor's error as a dot."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import FigureBase

from lorakit.views import drawing, style
from lorakit.views.drawing import Box, Key, Panel, Table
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
_COLOURS = {"gradient": style.INDIGO, "clipped": "#56b4e9", "weight": style.GREY, "ema": style.OLIVE}
_LEFT, _TOP, _ROW = 1.3, 0.24, 0.22  # Inches.
_MAX_STEPS_WITH_NUMBERS = 7
_SMALLEST, _LARGEST = 1e-9, 10.0
_MAX_STEPS = 20
_MAX_DOTS = 5000  # Beyond this, only the largest errors are drawn.


class ParityView(View):
    """`checks` has a row per comparison: `step, kind, name, error, tolerance, cause, ok`."""

    def __init__(self, checks: pd.DataFrame, headline: str, remarks: Sequence[str]) -> None:
        self._checks, self._headline, self._remarks = checks, headline, list(remarks)
        steps, failed = sorted(set(checks["step"])), checks["step"][~checks["ok"]]
        # If there are too many steps to show, show those around the first mismatch.
        end = max(steps.index(failed.min()) + 5 if len(failed) else len(steps), _MAX_STEPS)
        self._steps = steps[:end][-_MAX_STEPS:]
        self._kinds = [kind for kind in _LABELS if kind in set(checks["kind"])]

    def table(self) -> pd.DataFrame:
        return self._checks

    def title(self, **choices: Any) -> str:
        return self._headline

    def notes(self, **choices: Any) -> list[str]:
        return self._remarks

    def panels(self, **choices: Any) -> list[Panel | Table]:
        shown = self._checks[self._checks["step"].isin(self._steps)]
        tensors = shown[shown["kind"].isin(_MARKERS.keys())]
        alt = f"The largest error by kind and step. {(~shown['ok']).sum()} of {len(shown)} checks fail."
        key = [Key("the same", style.GRID), Key("different", style.ALARM)]
        height = _TOP + _ROW * len(self._kinds) + 0.05
        table = Panel(
            "The largest error, against one process", alt, partial(self._draw_table, shown), height, key=key
        )
        key = [Key(_LABELS[kind], _COLOURS[kind], _MARKERS[kind]) for kind in self._kinds if kind in _MARKERS]
        key.append(Key("the most that rounding explains", style.INK, "", "--"))
        alt = f"A dot for each tensor and step. The errors are {style.spread(tensors['error'])}."
        return [
            table,
            Panel("The error of each tensor", alt, partial(self._draw_tensors, tensors), 2.0, key=key),
        ]

    def __repr__(self) -> str:
        cells = self._cells(self._checks[self._checks["step"].isin(self._steps)])
        table = {
            f"step {step}": [cells.get((kind, step), ("", True))[0] for kind in self._kinds]
            for step in self._steps
        }
        return f"{self.text()}\n{pd.DataFrame(table, [_LABELS[kind] for kind in self._kinds]).to_string()}"

    def _cells(self, checks: pd.DataFrame) -> dict[tuple[str, int], tuple[str, bool]]:
        """Return, for each kind and step, the largest error as text and whether all its checks pass."""
        cells = {}
        for (kind, step), rows in checks.groupby(["kind", "step"]):
            ok, worst = bool(rows["ok"].all()), rows["error"].max()
            measured = rows["tolerance"].any() and worst < math.inf
            text = style.number(worst, digits=1 if worst < 0.1 else 2) if measured else ""
            cells[kind, step] = ((text or "ok") if ok else f"✗ {text}".strip(), ok)
        return cells

    def _draw_table(self, checks: pd.DataFrame, figure: FigureBase) -> None:
        width, boxes = (drawing.inches(figure)[0] - _LEFT - 0.1) / len(self._steps), []
        has_room = len(self._steps) <= _MAX_STEPS_WITH_NUMBERS
        drawing.write(figure, _LEFT - 0.08, _TOP / 2, "step", ha="right", color=style.FAINT)
        for column, step in list(enumerate(self._steps))[:: self._label_every()]:
            drawing.write(figure, _LEFT + (column + 0.5) * width, _TOP / 2, str(step), ha="center")
        for row, kind in enumerate(self._kinds):
            drawing.write(figure, _LEFT - 0.08, _TOP + (row + 0.5) * _ROW, _LABELS[kind], ha="right")
        for (kind, step), (text, ok) in self._cells(checks).items():
            left, top = _LEFT + self._steps.index(step) * width, _TOP + self._kinds.index(kind) * _ROW
            colour, tip = style.GRID if ok else style.ALARM, f"{_LABELS[kind]} at step {step}\n{text}"
            boxes.append(Box(left + 0.01, top + 0.01, width - 0.02, _ROW - 0.02, colour, tip))
            if has_room or not ok:
                look = {"ha": "center", "color": style.text_colour_on(colour)}
                drawing.write(figure, left + width / 2, top + _ROW / 2, text if has_room else "✗", **look)
        drawing.fill(figure, boxes)

    def _draw_tensors(self, checks: pd.DataFrame, figure: FigureBase) -> None:
        axes = drawing.axes(figure, "step", "relative error")
        kinds = [kind for kind in self._kinds if kind in _MARKERS]
        for (kind, step), rows in checks.groupby(["kind", "step"]):
            # Within its lane, a step's tensors run from the model's first to its last.
            lane = kinds.index(kind) + np.linspace(0.1, 0.9, len(rows) + 2)[1:-1]
            rows = rows.assign(place=self._steps.index(step) - 0.45 + 0.9 * lane / len(kinds))
            rows = rows.nlargest(max(5, _MAX_DOTS * len(rows) // len(checks)), "error")
            size = 4 if len(checks) < 500 else 2.2
            look: Any = {"marker": _MARKERS[kind], "markersize": size, "linestyle": ""}
            for ok, dots in rows.groupby("ok"):
                colour = _COLOURS[kind] if ok else style.ALARM
                errors = dots["error"].clip(_SMALLEST, _LARGEST)
                axes.plot(dots["place"], errors, color=colour, markeredgewidth=0, **look)
        limits = checks.groupby("step")["tolerance"].max()
        at = np.array([self._steps.index(step) for step in limits.index])
        axes.hlines(limits, at - 0.5, at + 0.5, color=style.INK, linestyle="--", linewidth=1)
        axes.set(yscale="log", ylim=(_SMALLEST / 3, _LARGEST * 3), xlim=(-0.5, len(self._steps) - 0.5))
        axes.set_yticks([_SMALLEST, 1e-6, 1e-3, 1], ["≤1e-9", "1e-6", "0.001", "1"])
        every = self._label_every()
        axes.set_xticks(range(0, len(self._steps), every), [str(step) for step in self._steps[::every]])
        axes.minorticks_off()

    def _label_every(self) -> int:
        return math.ceil(len(self._steps) / _MAX_STEPS_WITH_NUMBERS)
