"""One frame of a scene as a matplotlib panel, for `figure()` and for viewers that show only pictures."""

import textwrap
from functools import partial

import numpy as np
from matplotlib.figure import FigureBase

from lorakit.views import drawing, style
from lorakit.views.drawing import Box, Panel
from lorakit.views.replay.scene import COLUMN, CURVE_HEIGHT, INSIDE, LANES, PAINTS, TRACK, Scene

_PIXEL = 1 / 96
_HEADINGS, _SENTENCE, _CURVE, _PHASES = 0.4, 0.72, CURVE_HEIGHT * _PIXEL, 0.25  # Heights, in inches.
_SENTENCE_COLUMNS = 125


def still_panel(scene: Scene, frame: int, sentence: str) -> Panel:
    height = _HEADINGS + scene.rows * scene.pitch * _PIXEL + _SENTENCE + _CURVE + _PHASES
    return Panel("", sentence, partial(_draw, scene, frame, sentence), height, wide=True)


def _draw(scene: Scene, frame: int, sentence: str, figure: FigureBase) -> None:
    labels = scene.labels()
    left = 0.15 + style.CHARACTER * max(7, *map(len, labels.values()))
    across = (drawing.inches(figure)[0] - left) / (scene.ranks * COLUMN)
    below = _HEADINGS + scene.rows * scene.pitch * _PIXEL
    for y, label in labels.items():
        drawing.write(figure, left - 0.1, _HEADINGS + y * _PIXEL, label, ha="right")
    _draw_blocks(figure, scene, frame, left, across)
    for number, line in enumerate(textwrap.wrap(sentence, _SENTENCE_COLUMNS), start=1):
        drawing.write(figure, 0, below + 0.18 * number, line, size=9)
    for share, text in ((0, style.size(scene.total.max())), (0.5, "memory"), (1, "0")):
        y = below + _SENTENCE + share * _CURVE
        drawing.write(figure, left - 0.1, y, text, ha="right", color=style.FAINT)
    for rank in range(scene.ranks):
        x = left + rank * COLUMN * across
        drawing.write(figure, x, 0.1, f"rank {rank}", weight="bold")
        for lane, (start, _) in scene.lanes.items() if scene.ranks <= 2 else ():
            drawing.write(figure, x + start * across, 0.3, LANES[lane].heading, color=style.FAINT)
        _draw_curve(figure, scene, frame, rank, Box(x, below + _SENTENCE, INSIDE * across, _CURVE, ""))


def _draw_blocks(figure: FigureBase, scene: Scene, frame: int, left: float, across: float) -> None:
    def box(x: float, y: float, width: float, height: float, colour: str = "") -> Box:
        return Box(left + x * across, _HEADINGS + y * _PIXEL, width * across, height * _PIXEL, colour)

    shown = (bars for bars in scene.bars if bars.first <= frame <= bars.last)
    rows = [(row, TRACK, tuple(scene.tracks())) for row in range(scene.rows)]
    rows += [(bars.row, PAINTS[bars.paint].colour, bars.extents) for bars in shown]
    boxes = [
        box(start, scene.middle(row) - scene.thickness / 2, end - start, scene.thickness, colour)
        for row, colour, extents in rows
        for start, _, end in extents
    ]
    focus = scene.focus(frame)
    sides = (side for outline in focus.outlines for side in drawing.outline(box(*outline), 0.015))
    drawing.fill(figure, [*boxes, *(side._replace(colour=focus.colour) for side in sides)])
    for x, y in focus.arrows:
        drawing.write(figure, *box(x, y, 0, 0)[:2], "⇄", ha="center", color=focus.colour, size=11)


def _draw_curve(figure: FigureBase, scene: Scene, frame: int, rank: int, area: Box) -> None:
    width, floor = area.width / len(scene.frames), area.top + area.height
    heights = np.array([layer[:, rank] for layer in scene.layers.values()]) * area.height / scene.total.max()
    boxes = [
        Box(area.left + at * width, floor - top, width, height, PAINTS[holds].colour)
        for holds, layer, tops in zip(scene.layers, heights, heights.cumsum(0), strict=True)
        for at, (height, top) in enumerate(zip(layer, tops, strict=True))
    ]
    cursor = Box(area.left + (frame + 0.5) * width - 0.008, area.top, 0.016, area.height, style.INK)
    drawing.fill(figure, [*boxes, cursor])
    drawing.write(figure, area.left, area.top - 0.12, style.size(scene.total[frame, rank]))
    left = area.left
    for name, frames in scene.phases():
        drawing.fill(figure, [Box(left, floor + 0.02, frames * width, 0.03, style.PHASES[name])])
        if frames * width > style.CHARACTER * (len(name) + 1):
            drawing.write(
                figure, left + frames * width / 2, floor + 0.14, name, ha="center", color=style.FAINT
            )
        left += frames * width
