"""Horizontal bars, each with its value written at its end."""

from collections.abc import Sequence
from typing import NamedTuple

from matplotlib.figure import FigureBase

from lorakit.views import style
from lorakit.views.boxes import Box

_THICKNESS, _GAP, _VALUE = 0.16, 0.08, 0.95  # Inches.


class Bar(NamedTuple):
    length: float
    text: str
    colour: str
    tip: str = ""


Groups = Sequence[tuple[str, Sequence[Bar]]]


def height(groups: Groups) -> float:
    return _GAP + sum(_thickness(bars) * len(bars) + _GAP for _, bars in groups)


def described(groups: Groups) -> str:
    return "; ".join(f"{label} {_range(bars)}" for label, bars in groups) + "."


def draw(groups: Groups, figure: FigureBase) -> None:
    """Each group has a label. More than two bars in one are thin, and share the range of their values."""
    labels = [style.shorten(label, 34) for label, _ in groups]
    left = 0.15 + style.CHARACTER * max(map(len, labels))
    has_ranges = any(len(bars) > 2 for _, bars in groups)
    room = style.inches(figure)[0] - left - _VALUE - (0.3 if has_ranges else 0)
    most = max(abs(bar.length) for _, bars in groups for bar in bars) or 1
    boxes, top = [], _GAP
    for label, (name, bars) in zip(labels, groups, strict=True):
        thickness, ends = _thickness(bars), [left + room * abs(bar.length) / most for bar in bars]
        middle = top + thickness * len(bars) / 2
        style.write(figure, left - 0.08, middle, label, ha="right")
        for bar, end in zip(bars, ends, strict=True):
            tip = bar.tip or f"{name}\n{bar.text}"
            boxes.append(Box(left, top, max(end - left, 0.01), thickness * 0.88, bar.colour, tip))
            if thickness == _THICKNESS:
                style.write(figure, end + 0.06, top + thickness * 0.44, bar.text)
            top += thickness
        if thickness != _THICKNESS:
            style.write(figure, max(ends) + 0.06, middle, _range(bars))
        top += _GAP
    style.fill(figure, boxes)


def _thickness(bars: Sequence[Bar]) -> float:
    return _THICKNESS if len(bars) <= 2 else max(0.02, min(0.11, 0.48 / len(bars)))


def _range(bars: Sequence[Bar]) -> str:
    low, high = min(bars).text, max(bars).text
    return high if low == high else f"{low} to {high}"
