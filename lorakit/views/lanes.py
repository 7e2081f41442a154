"""The timeline's drawing. A rank's lane has its phases and blocks above, and its collectives below."""

import re
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import FigureBase

from lorakit.views import style
from lorakit.views.boxes import Box, Boxes
from lorakit.views.parts import PANEL_WIDTH, Key
from lorakit.views.svg import IF_WIDE

#: How strongly each takes the rank's colour.
PHASES = {"forward": 0.3, "backward": 0.55, "optimizer": 1.0}
BLOCK_KINDS = ("block forward", "block backward")
MOST, LEFT = 16, 0.62
_TRAFFIC = {"all-gather": style.INDIGO, "reduce-scatter": style.ROSE, "all-reduce": style.INK}
_WAITING = style.tint(style.GREY, 0.45)
_UPPER, _LOWER = (0.06, 0.46), (0.55, 0.33)  # Top and height, in lanes.
_RULER = 0.2  # Inches.


def belongs(spans: pd.DataFrame, module: str) -> pd.Series:
    """Which spans are of this module, or of one inside it."""
    return (spans["module"] == module) | spans["module"].str.startswith(f"{module}.")


def key(spans: pd.DataFrame) -> list[Key]:
    kinds = [kind for kind in spans["kind"].unique() if kind not in PHASES]
    entries = [Key(phase, style.tint(style.rank_colour(0), strength)) for phase, strength in PHASES.items()]
    entries += [Key(kind, colour) for kind, colour in _TRAFFIC.items() if kind in kinds]
    if others := [kind for kind in kinds if kind not in _TRAFFIC]:
        entries.append(Key(others[0] if len(others) == 1 else "other", style.OLIVE))
    return [*entries, Key("waiting", _WAITING)] if kinds else entries


def height(spans: pd.DataFrame) -> float:
    count = _count(spans)
    return _RULER + 0.4 + count * (0.75 if count <= 4 else 0.48)


def draw(spans: pd.DataFrame, first: float, last: float, marked: str, figure: FigureBase) -> None:
    """The window from `first` to `last` seconds. If a module is `marked`, the others are pale."""
    count = _count(spans)
    unit, scale = ("seconds", 1) if last > 10 else ("milliseconds", 1000)
    axes = style.axes(figure, f"{unit} since the step began", left=LEFT, top=_RULER)
    axes.grid(False)
    axes.set(xlim=(first * scale, last * scale), ylim=(count, 0), yticks=[])
    lane = (style.inches(figure)[1] - _RULER - 0.38) / count
    for rank in range(count):
        style.write(figure, LEFT - 0.07, _RULER + (rank + 0.45) * lane, f"rank {rank}", ha="right")
    shown = spans[
        (spans["rank"] < count) & (spans["start"] + spans["seconds"] > first) & (spans["start"] < last)
    ]
    is_marked = belongs(shown, marked) if marked else [True] * len(shown)
    painter = _Painter(axes, scale, is_zoomed=bool(marked))
    for span, is_strong in zip(shown.itertuples(), is_marked, strict=True):
        painter.add(span, is_strong)
    painter.finish()
    blocks = shown[(shown["rank"] == 0) & shown["module"].str.contains(r"\d")]
    if blocks["kind"].isin(BLOCK_KINDS).any():
        blocks = blocks[blocks["kind"].isin(BLOCK_KINDS)]
    if len(blocks):
        style.write(figure, LEFT - 0.07, _RULER / 2, "block", ha="right", color=style.FAINT)
        painter.number_blocks(blocks)


def _count(spans: pd.DataFrame) -> int:
    return min(int(spans["rank"].max()) + 1, MOST)


class _Painter:
    """Turns spans into boxes, and labels those that have room. A wide page has room for more labels."""

    def __init__(self, axes: Axes, scale: float, *, is_zoomed: bool) -> None:
        self._axes, self._scale = axes, scale
        self._first, self._last = axes.get_xlim()
        self._inch = (self._last - self._first) / (PANEL_WIDTH - LEFT - 0.25)
        self._wide_inch = self._inch if is_zoomed else self._inch / 2.1
        self._layers: tuple[list[Box], ...] = ([], [], [], [])  # Phases, blocks, waiting and collectives.
        self._is_zoomed = is_zoomed

    def add(self, span: Any, is_strong: bool) -> None:
        start, end, took = span.start, span.start + span.seconds, style.duration(span.seconds)
        if span.kind in PHASES:
            colour = style.tint(style.rank_colour(span.rank), PHASES[span.kind])
            box = self._box(0, span, start, end, colour, f"{span.kind} on rank {span.rank}: {took}")
            if not self._is_zoomed:
                self._label(box, span.kind)
        elif span.kind in BLOCK_KINDS:
            colour = style.tint(style.rank_colour(span.rank), 0.4 if is_strong else 0.12)
            box = self._box(1, span, start, end, colour, f"{span.module}\n{span.kind[6:]}: {took}")
            if self._is_zoomed and is_strong:
                self._label(box, took)
        else:
            tip = f"{span.module}\n{span.kind} of {style.size(span.bytes)}: {took}".lstrip()
            if span.waited:
                tip += f", {style.duration(span.waited)} waiting for rank {span.waited_for:.0f}"
                is_long = span.waited * self._scale > self._wide_inch / 20
                pale = _WAITING if is_strong else style.tint(style.GREY, 0.15)
                self._box(2, span, start, start + span.waited, pale, tip if is_long else "")
            colour = _TRAFFIC.get(span.kind, style.OLIVE)
            box = self._box(
                3, span, start + span.waited, end, colour if is_strong else style.tint(colour, 0.2), tip
            )
            if is_strong:
                self._label(box, style.size(span.bytes))

    def finish(self) -> None:
        for boxes in self._layers:
            self._axes.add_artist(Boxes(boxes, self._axes.transData))

    def number_blocks(self, spans: pd.DataFrame) -> None:
        """Above the lanes, the numbers of as many of rank 0's blocks as fit."""
        placed = dict.fromkeys((self._inch, self._wide_inch), self._first - self._inch)
        last_number = ""
        for span in spans.sort_values("start").itertuples():
            start, end = span.start * self._scale, (span.start + span.seconds) * self._scale
            middle = (max(start, self._first) + min(end, self._last)) / 2
            number = re.findall(r"\d+", span.module)[0]
            if middle - placed[self._wide_inch] < 0.24 * self._wide_inch:
                continue
            if number == last_number and span.kind not in BLOCK_KINDS:
                continue
            is_always = middle - placed[self._inch] >= 0.24 * self._inch
            placed[self._wide_inch], last_number = middle, number
            if is_always:
                placed[self._inch] = middle
            self._text(middle, 0, number, style.INK, "bottom", is_always)

    def _box(self, layer: int, span: Any, start: float, end: float, colour: str, tip: str) -> Box:
        left, right = (min(max(time * self._scale, self._first), self._last) for time in (start, end))
        top, height = _UPPER if layer < 2 else _LOWER
        width = right - left
        if layer == 1:  # A gap shows where one block ends and the next begins.
            width = max(width - self._wide_inch / 90, width / 2)
        elif layer == 3 and width:  # The shortest collective still gets a hairline.
            width = max(width, self._wide_inch / 90)
        box = Box(left, span.rank + top, width, height, colour, tip)
        if width:
            self._layers[layer].append(box)
        return box

    def _label(self, box: Box, text: str) -> None:
        needed = style.CHARACTER * len(text) + 0.08
        if box.width > needed * self._wide_inch:
            x, y = box.left + box.width / 2, box.top + box.height / 2
            colour = style.text_colour_on(box.colour)
            self._text(x, y, text, colour, "center_baseline", box.width > needed * self._inch)

    def _text(self, x: float, y: float, text: str, colour: str, align: str, is_always: bool) -> None:
        look: dict[str, Any] = {"size": style.TEXT_SIZE, "color": colour, "ha": "center", "va": align}
        self._axes.text(x, y, text, gid=None if is_always else IF_WIDE, **look)
