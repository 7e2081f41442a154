"""Lay a frame out as one matplotlib figure, for `view.figure()`, and render figures as PNGs."""

import io
import textwrap
import threading
import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure, FigureBase
from matplotlib.lines import Line2D
from matplotlib.text import Text
from PIL import Image

from lorakit.views import drawing, style
from lorakit.views.drawing import PANEL_WIDTH, Box, Frame, Key, Panel, Table

_DOTS_PER_INCH = 130
_MARGIN, _LINE = 0.2, 0.19  # Inches.
_WIDTH = 2 * PANEL_WIDTH + 2 * _MARGIN
PIXELS_WIDE = round(96 * _WIDTH)
_TITLE_COLUMNS, _NOTE_COLUMNS, _TABLE_COLUMNS = 88, 130, 122
#: Controls and dashboards draw from other threads than the cell's, and matplotlib's fonts are shared.
lock = threading.RLock()


class NotebookFigure(Figure):
    """A figure that a notebook can display without pyplot."""

    def _repr_png_(self) -> tuple[bytes, dict[str, int]]:
        return png(self), {"width": PIXELS_WIDE}


def blank(width: float, height: float, colour: str = style.PAPER) -> Figure:
    figure = NotebookFigure(figsize=(width, height), facecolor=colour, linewidth=0)
    figure.set_layout_engine("none")
    return figure


def without_math(figure: Figure) -> Figure:
    """Turn off formula parsing, because a user's names may contain dollar signs."""
    for text in figure.findobj(Text):
        text.set_parse_math(False)
        text.set_usetex(False)
    return figure


def figure_of(frame: Frame) -> Figure:
    """Lay out the title, then the panels two to a row, then the notes."""
    titles = textwrap.wrap(frame.title, _TITLE_COLUMNS)
    notes = [(line, note) for note in frame.notes for line in textwrap.wrap(note, _NOTE_COLUMNS)]
    top = 0.15 + 0.25 * len(titles) + _LINE * len(_key_lines(frame.key, 2 * PANEL_WIDTH))
    rows = [[_as_drawing(part) for part in row] for row in _rows(frame.parts)]
    above = [0.12 + _LINE * max(_heading_lines(panel) for panel in row) for row in rows]
    heights = [max(panel.height for panel in row) for row in rows]
    bottom = top + sum(above) + sum(heights) + 0.1
    figure = blank(_WIDTH, bottom + _LINE * len(notes) + 0.1)
    FigureCanvasAgg(figure)
    for at, line in enumerate(titles):
        drawing.write(figure, _MARGIN, 0.25 * (at + 1), line, size=11.5, weight="bold" if rows else "normal")
    _draw_key(figure, _MARGIN, 0.25 * (len(titles) + 1), frame.key, 2 * PANEL_WIDTH)
    for row, heading, height in zip(rows, above, heights, strict=True):
        for column, panel in enumerate(row):
            _draw_panel(figure, panel, _MARGIN + column * PANEL_WIDTH, top, heading)
        top += heading + height
    for at, (line, note) in enumerate(notes):
        colour = style.ALARM if note.startswith("Warning") else style.INK
        drawing.write(figure, _MARGIN, bottom + (at + 0.5) * _LINE, line, color=colour, size=9)
    return without_math(figure)


def _rows(parts: Sequence[Panel | Table]) -> list[list[Panel | Table]]:
    rows: list[list[Panel | Table]] = []
    has_room = False
    for part in parts:
        is_half = isinstance(part, Panel) and not part.wide
        if has_room and is_half:
            rows[-1].append(part)
        else:
            rows.append([part])
        has_room = is_half and not has_room
    return rows


def _as_drawing(part: Panel | Table) -> Panel:
    """Turn a table or a text panel into a panel that draws its wrapped lines."""
    if isinstance(part, Table):
        widths = _column_widths(part.rows)
        cells = [[textwrap.wrap(*each) for each in zip(row, widths, strict=True)] for row in part.rows]
        height = sum(_row_height(row) for row in cells)
        return Panel(part.heading, "", partial(_draw_table, part, widths, cells), height, wide=True)
    if part.draw is None:
        lines = textwrap.wrap(part.alt, _NOTE_COLUMNS // 2)
        return Panel(part.heading, "", partial(_draw_lines, lines), _LINE * (len(lines) + 1))
    return part


def _width(panel: Panel) -> float:
    return PANEL_WIDTH * (2 if panel.wide else 1)


def _heading(panel: Panel) -> list[str]:
    return textwrap.wrap(panel.heading, round(11.5 * _width(panel)))


def _heading_lines(panel: Panel) -> int:
    return len(_heading(panel)) + len(_key_lines(panel.key, _width(panel)))


def _draw_panel(figure: Figure, panel: Panel, left: float, top: float, heading: float) -> None:
    width, lines = _width(panel), _heading(panel)
    for at, line in enumerate(lines, 1):
        drawing.write(figure, left, top + _LINE * at, line, size=9.5, weight="bold")
    _draw_key(figure, left, top + _LINE * (1 + len(lines)), panel.key, width)
    top += heading
    grid = figure.add_gridspec(
        3,
        3,
        width_ratios=[left, width, _WIDTH - left - width],
        height_ratios=[top, panel.height, figure.get_figheight() - top - panel.height],
    )
    assert panel.draw
    panel.draw(figure.add_subfigure(grid[1, 1], facecolor="none"))


def _key_lines(key: Sequence[Key], width: float) -> list[list[tuple[float, Key]]]:
    lines: list[list[tuple[float, Key]]] = []
    left = width
    for entry in key:
        needed = 0.45 + style.CHARACTER * len(entry.label)
        if left + needed > width:
            lines.append([])
            left = 0.0
        lines[-1].append((left, entry))
        left += needed
    return lines


def _draw_key(figure: FigureBase, left: float, middle: float, key: Sequence[Key], width: float) -> None:
    for at, line in enumerate(_key_lines(key, width)):
        for offset, entry in line:
            _draw_mark(figure, left + offset, middle + at * _LINE, entry)
            drawing.write(figure, left + offset + 0.29, middle + at * _LINE, entry.label)


def _draw_mark(figure: FigureBase, left: float, middle: float, entry: Key) -> None:
    width, height = drawing.inches(figure)
    is_box = entry.marker == "box"
    look: dict[str, Any] = {"marker": "s" if is_box else entry.marker, "markersize": 8 if is_box else 5}
    look |= {"color": entry.colour, "linestyle": entry.line, "markevery": [1], "markeredgewidth": 0}
    places = [(left + offset) / width for offset in (0, 0.12, 0.24)]
    figure.add_artist(Line2D(places, [1 - middle / height] * 3, **look))


def _draw_lines(lines: Sequence[str], figure: FigureBase) -> None:
    for at, line in enumerate(lines):
        drawing.write(figure, 0, (at + 0.5) * _LINE, line, color=style.FAINT)


def _column_widths(rows: Sequence[Sequence[str]]) -> list[int]:
    """Return each column's width in characters. The widest columns shrink until the table fits."""
    widths = [max(1, *map(len, column)) for column in zip(*rows, strict=True)]
    most = max(widths)
    while most > 1 and sum(min(width, most) + 2 for width in widths) > _TABLE_COLUMNS - 4:
        most -= 1
    return [min(width, most) for width in widths]


def _row_height(cells: Sequence[Sequence[str]]) -> float:
    return _LINE * max(1, *map(len, cells)) + 0.06


def _draw_table(table: Table, widths: list[int], cells: list[list[list[str]]], figure: FigureBase) -> None:
    top, character = 0.0, 2 * PANEL_WIDTH / _TABLE_COLUMNS
    for index, row in enumerate(cells):
        left, weight = 0.35 if table.marks else 0.0, "bold" if index in (0, table.bold) else "normal"
        if index in table.marks:
            _draw_mark(figure, 0, top + 0.12, table.marks[index])
        for lines, width in zip(row, widths, strict=True):
            for at, line in enumerate(lines):
                drawing.write(figure, left, top + 0.12 + at * _LINE, line, weight=weight)
            left += (width + 2) * character
        top += _row_height(row)
        drawing.fill(figure, [Box(0, top - 0.01, 2 * PANEL_WIDTH, 0.01, style.GRID)])


def png(figure: Figure) -> bytes:
    """Render a figure as a PNG of 256 colours, which is small enough to store in a notebook."""
    with lock, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The HTML version has the browser's fonts.
        figure.set_dpi(_DOTS_PER_INCH)
        pixels, size = FigureCanvasAgg(figure).print_to_buffer()
    image = Image.frombytes("RGBA", size, pixels).convert("RGB")
    with io.BytesIO() as file:
        image.quantize(256, Image.Quantize.FASTOCTREE, dither=Image.Dither.NONE).save(file, "png")
        return file.getvalue()
