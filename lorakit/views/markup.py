"""Render a frame as HTML with inline SVG, which is the same in a widget, a saved notebook and a report."""

import base64
import json
import re
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from html import escape
from importlib import resources
from itertools import groupby
from typing import Any

import numpy as np
from matplotlib.backend_bases import RendererBase
from matplotlib.colors import to_hex, to_rgba
from matplotlib.figure import Figure
from matplotlib.markers import MarkerStyle
from matplotlib.path import Path
from matplotlib.transforms import Affine2D

from lorakit.views import figures, style
from lorakit.views.drawing import (
    PANEL_WIDTH,
    PICTURE_PIXELS,
    Box,
    Frame,
    Key,
    Panel,
    Table,
    Thumbnail,
)

DOTS_PER_INCH = 96
#: A text with this gid is shown only where the page is wide enough for two panels.
IF_WIDE = "lk-if-wide"
_THEMED = {
    style.INK: "currentColor",
    style.FAINT: "var(--lk-faint)",
    style.GRID: "var(--lk-grid)",
    style.PAPER: "var(--lk-paper)",
    style.ALARM: "var(--lk-alarm)",
    style.STRONG: "var(--lk-strong)",
}
_COMMANDS = {Path.MOVETO: "M", Path.LINETO: "L", Path.CURVE3: "Q", Path.CURVE4: "C"}
_ANCHORS = {"center": (0.5, " text-anchor='middle'"), "right": (1.0, " text-anchor='end'")}
_MAX_TIPS = 1300  # For each artist. The widest boxes get tooltips, since the others are too thin to hover.
_DASHES = {"-": "none", "--": "5 2", ":": "1.5 2"}


def _stylesheet() -> str:
    rules = re.sub(
        r"/\*.*?\*/", "", resources.files(__package__).joinpath("views.css").read_text(), flags=re.DOTALL
    )
    return f"<style>{' '.join(rules.split())}</style>"


STYLE = _stylesheet()


def html_of(frame: Frame) -> str:
    parts = "".join(_table(part) if isinstance(part, Table) else _panel(part) for part in frame.parts)
    head = f"<div class='lk-head'><b class='lk-title'>{escape(frame.title)}</b>{_key(frame.key)}</div>"
    return f"{head}<div class='lk-panels'>{parts}<div class='lk-notes'>{paragraphs(frame.notes)}</div></div>"


def without_tips(html: str) -> str:
    """Return a frame without its boxes' tooltips. Boxes of one colour then share a path."""
    joined = re.sub(r"'><title>[^<]*</title></path><path d='", "", html)
    return re.sub(r"<g class='lk-tips'>(<path d='[^']*'>)<title>[^<]*</title>", r"<g>\1", joined)


def paragraphs(notes: Sequence[str]) -> str:
    return "".join(
        f"<div class='lk-note{' lk-warning' if note.startswith('Warning') else ''}'>{escape(note)}</div>"
        for note in notes
    )


def _panel(panel: Panel) -> str:
    if panel.pictures:
        body = f"<div class='lk-pictures'>{''.join(_picture(*each) for each in panel.pictures.items())}</div>"
    elif panel.draw is None:
        body = f"<div class='lk-note lk-faint'>{escape(panel.alt)}</div>"
    else:
        with figures.lock:
            figure = figures.blank(PANEL_WIDTH, panel.height, "none")
            panel.draw(figure)
            body = _svg(figures.without_math(figure), panel.alt, panel.gutter)
    head = f"<div class='lk-head'><b>{escape(panel.heading)}</b>{_key(panel.key)}</div>"
    return f"<div class='lk-panel{' lk-wide' if panel.wide else ''}'>{head}{body}</div>"


def _picture(label: str, picture: Thumbnail | None) -> str:
    shown = f"<div style='width:{PICTURE_PIXELS}px'>The run folder has no such picture.</div>"
    if picture:
        width = PICTURE_PIXELS * picture.width // max(picture.width, picture.height)
        look = f"width:{width}px" + ";image-rendering:pixelated" * picture.is_tiny
        source = f"data:image/webp;base64,{base64.b64encode(picture.webp).decode()}"
        shown = f"<img alt='Sample of the {escape(label)}' style='{look}' src='{source}'>"
    return f"<div class='lk-faint'>{escape(label)}{shown}</div>"


def _table(table: Table) -> str:
    rows = []
    for index, cells in enumerate(table.rows):
        tag, texts = "td" if index else "th", [escape(cell) for cell in cells]
        if index in table.picks:  # These rows hold long names, which may break after a dot.
            texts = [re.sub(r"\.(?=\D)", ".<wbr>", text) for text in texts]
        if index in table.marks:
            texts[0] = _mark(table.marks[index]) + texts[0]
        row = "".join(f"<{tag}>{text}</{tag}>" for text in texts)
        attributes = " class='lk-best'" if index == table.bold else ""
        if index in table.picks:
            attributes += f" data-pick='{escape(json.dumps(table.picks[index]))}'"
        rows.append(f"<tr{attributes}>{row}</tr>")
    head = f"<div class='lk-head'><b>{escape(table.heading)}</b></div>"
    return f"<div class='lk-panel lk-wide lk-table'>{head}<table>{''.join(rows)}</table></div>"


def _key(key: Sequence[Key]) -> str:
    entries = "".join(f"<span>{_mark(entry)}{escape(entry.label)}</span>" for entry in key)
    return f"<span class='lk-key'>{entries}</span>" if key else ""


def _mark(entry: Key) -> str:
    shapes = ""
    if entry.marker:
        marker, size = (MarkerStyle("s"), 10) if entry.marker == "box" else (MarkerStyle(entry.marker), 7)
        placed = Affine2D(marker.get_transform().get_matrix()).scale(size).translate(10, 5)
        outline = _outline(marker.get_path(), placed, 10)
        shapes = f"<path d='{outline}' style='{_paint(entry.colour)}'/>"
    if entry.line:
        look = f"{_paint(entry.colour, 'stroke')};stroke-width:1.8;stroke-dasharray:{_DASHES[entry.line]}"
        shapes += f"<path d='M0 5h20' style='{look}'/>"
    box = "viewBox='0 0 20 10' width='20'" if entry.line else "viewBox='4 0 12 10' width='12'"
    return f"<svg class='lk-mark' aria-hidden='true' {box} height='10'>{shapes}</svg>"


def _svg(figure: Figure, alt: str, gutter: float) -> str:
    """Render a figure as SVG that stretches to the page's width, except for its first `gutter` inches."""
    figure.set_dpi(DOTS_PER_INCH)
    width, height = figure.bbox.size
    renderer = _SvgRenderer(width, height, round(gutter * DOTS_PER_INCH))
    figure.draw(renderer)
    box = f"margin-left:{renderer.gutter}px;width:calc(100% - {renderer.gutter}px)"
    label = f"role='img' aria-label='{escape(alt)}'"
    return f"<svg {label} height='{height:.0f}' style='{box}'>{renderer.markup()}</svg>"


@lru_cache(maxsize=1024)
def _paint(colour: Any, what: str = "fill") -> str:
    """Return the CSS that sets `what`, which is "fill" or "stroke", to a colour."""
    *rgb, opacity = to_rgba("none" if colour is None else colour)
    if colour is None:
        return f"{what}:none"
    solid = to_hex(rgb)  # type: ignore[arg-type]
    return f"{what}:{_THEMED.get(solid, solid)}" + (f";{what}-opacity:{opacity:.2g}" if opacity < 1 else "")


class _SvgRenderer(RendererBase):
    """Writes SVG in which shapes stretch, while text, markers and line widths keep their size.

    matplotlib's own SVG scales its text with the picture, has fixed colours, and is three times as large.
    """

    def __init__(self, width: float, height: float, gutter: int) -> None:
        super().__init__()
        self.width, self.height, self.gutter = width, height, gutter
        self._elements: list[tuple[str, str, str]] = []  # Viewport (if it stretches), style and markup.

    def markup(self) -> str:
        pieces = []
        for viewport, inside in groupby(self._elements, lambda element: element[0]):
            groups = "".join(
                f"<g style='{look}'>{''.join(element[2] for element in alike)}</g>"
                for look, alike in groupby(inside, lambda element: element[1])
            )
            pieces.append(f"{viewport}{groups}</svg>" if viewport else groups)
        return "".join(pieces)

    def get_canvas_width_height(self) -> tuple[float, float]:
        return self.width, self.height

    def points_to_pixels(self, points: Any) -> Any:
        return points * DOTS_PER_INCH / 72

    def get_text_width_height_descent(self, s: str, prop: Any, ismath: Any) -> tuple[float, float, float]:
        # An estimate is enough, because the browser picks the font and aligns the text by its anchor.
        size = self.points_to_pixels(prop.get_size_in_points())
        return 0.58 * size * len(s), 0.97 * size, 0.21 * size

    def draw_text(  # type: ignore[override]
        self, gc: Any, x: float, y: float, s: str, prop: Any, angle: float, ismath: Any, mtext: Any = None
    ) -> None:
        share, anchor = _ANCHORS.get(mtext.get_horizontalalignment() if mtext else "", (0.0, ""))
        along = share * self.get_text_width_height_descent(s, prop, ismath)[0]
        look = f"{_paint(gc.get_rgb())};font-size:{self.points_to_pixels(prop.get_size_in_points()):.1f}px"
        look += ";font-weight:600" if prop.get_weight() == "bold" else ""
        anchor += f" class='{IF_WIDE}'" if mtext and mtext.get_gid() == IF_WIDE else ""
        if angle:  # A label of the y axis.
            text = f"<text transform='rotate(-90)'{anchor}>{escape(s)}</text>"
            element = f"<svg x='{self._across(x)}' y='{y - along:.0f}'>{text}</svg>"
        else:
            element = f"<text x='{self._across(x + along)}' y='{y:.0f}'{anchor}>{escape(s)}</text>"
        self._elements.append(("", look, element))

    def draw_path(self, gc: Any, path: Path, transform: Any, rgbFace: Any = None) -> None:
        is_filled = rgbFace is not None and to_rgba(rgbFace)[3] > 0
        if is_filled or (gc.get_linewidth() and gc.get_rgb()[3]):
            shape = f"<path d='{_outline(path, transform, self.height)}'/>"
            self._elements.append((self._viewport(gc.get_clip_rectangle()), self._look(gc, rgbFace), shape))

    def draw_markers(
        self, gc: Any, marker_path: Path, marker_trans: Any, path: Path, trans: Any, rgbFace: Any = None
    ) -> None:
        look, clip = self._look(gc, rgbFace), gc.get_clip_rectangle()
        is_round = marker_path.codes is not None and Path.CURVE4 in np.asarray(marker_path.codes)
        radius = marker_trans.transform(marker_path.vertices)[:, 0].max()
        shape = "" if is_round else _outline(marker_path, marker_trans, 0)
        bounds = clip.padded(1) if clip else None
        for x, y in trans.transform(path.vertices):
            if np.isfinite(x + y) and (bounds is None or bounds.contains(x, y)):
                left, top = self._across(x), f"{self.height - y:.1f}"
                if is_round:
                    element = f"<circle cx='{left}' cy='{top}' r='{radius:.1f}'/>"
                else:
                    element = f"<svg x='{left}' y='{top}'><path d='{shape}'/></svg>"
                self._elements.append(("", look, element))

    def draw_boxes(self, lows: np.ndarray, highs: np.ndarray, boxes: Sequence[Box]) -> None:
        """Draw the boxes grouped by colour, in the order in which the colours first appear."""
        sizes = highs - lows
        widest = [at for at in np.argsort(-sizes[:, 0], kind="stable").tolist() if boxes[at].tip]
        with_tips = set(widest[:_MAX_TIPS])
        by_colour: dict[str, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
        places = np.column_stack([lows[:, 0], self.height - highs[:, 1], sizes]).round(1).tolist()
        for at, (box, (x, y, width, height)) in enumerate(zip(boxes, places, strict=True)):
            shape, (plain, tipped) = f"M{x:g} {y:g}h{width:g}v{height:g}H{x:g}z", by_colour[box.colour]
            if at in with_tips:
                tipped.append(f"<path d='{shape}'><title>{escape(box.tip)}</title></path>")
            else:
                plain.append(shape)
        for colour, (plain, tipped) in by_colour.items():
            shapes = f"<path d='{''.join(plain)}'/>" if plain else ""
            shapes += f"<g class='lk-tips'>{''.join(tipped)}</g>" if tipped else ""
            self._elements.append((self._viewport(None), _paint(colour), shapes))

    def _across(self, x: float) -> str:
        if x < self.gutter:
            return f"{x - self.gutter:.0f}"
        return f"{100 * (x - self.gutter) / (self.width - self.gutter):.1f}%"

    def _viewport(self, clip: Any) -> str:
        left, bottom, right, top = clip.extents if clip else (self.gutter, 0, self.width, self.height)
        width, y, height = right - left, self.height - top, top - bottom
        share = 100 / (self.width - self.gutter)
        place = f"x='{(left - self.gutter) * share:.2f}%' y='{y:.1f}' width='{width * share:.2f}%'"
        inside = f"viewBox='{left:.1f} {y:.1f} {width:.1f} {height:.1f}' preserveAspectRatio='none'"
        clipping = " style='overflow:hidden'" if clip else ""
        return f"<svg {place} height='{height:.1f}' {inside}{clipping}>"

    def _look(self, gc: Any, face: Any) -> str:
        look = _paint(None if face is None else tuple(face))
        if gc.get_linewidth() and gc.get_rgb()[3]:
            look += f";{_paint(tuple(gc.get_rgb()), 'stroke')}"
            look += f";stroke-width:{self.points_to_pixels(gc.get_linewidth()):.1f}"
            if (dashes := gc.get_dashes()[1]) is not None:
                look += f";stroke-dasharray:{' '.join(f'{self.points_to_pixels(d):.1f}' for d in dashes)}"
        return look


def _outline(path: Path, transform: Any, height: float) -> str:
    """Return SVG path data, whose y axis points down."""
    pieces = []
    for points, code in path.iter_segments(transform, simplify=False):
        if code == Path.CLOSEPOLY:
            pieces.append("z")
        else:
            pairs = zip(points[::2].tolist(), points[1::2].tolist(), strict=True)
            pieces.append(_COMMANDS[code] + " ".join(f"{x:.1f} {height - y:.1f}" for x, y in pairs))
    return re.sub(r"\.0(?!\d)", "", "".join(pieces))
