"""The parts that views are made of, and the matplotlib primitives that draw them.

Positions are in inches from the top left corner of a panel.
"""

import io
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import FigureBase
from matplotlib.lines import Line2D
from matplotlib.text import Text
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator
from matplotlib.transforms import Affine2D, Transform
from PIL import Image

from lorakit.views import style

PANEL_WIDTH = 4.6  # Inches, or 442 pixels. That fits a notebook in half of a laptop's screen.
#: Legends, lines and bars show at most this many ranks, which is the number of distinct colours.
MAX_RANKS = 8
#: The longer side of a picture on a page. Two of them fit in a panel.
PICTURE_PIXELS = 192
_THICKNESS, _GAP, _VALUE, _PICTURE = 0.16, 0.08, 0.85, 1.0  # Inches.


class Key(NamedTuple):
    """A legend entry. `marker` is a matplotlib marker or "box", and `line` is a matplotlib line style."""

    label: str
    colour: str
    marker: str = "box"
    line: str = ""


class Thumbnail(NamedTuple):
    """A small copy of a picture or a clip. If the original `is_tiny`, it is enlarged with sharp pixels."""

    webp: bytes
    width: int
    height: int
    is_tiny: bool


@dataclass(frozen=True)
class Panel:
    """One drawing, `height` inches tall, below a heading. `alt` says in words what it shows.

    In HTML, two panels sit side by side if there is room. They stretch to the page's width, except for their
    first `gutter` inches, and text keeps its size. A `wide` panel has a row to itself. If `draw` is None,
    `alt` is shown instead of a drawing. If there are `pictures`, HTML shows those under their labels instead.
    """

    heading: str
    alt: str
    draw: Callable[[FigureBase], None] | None = None
    height: float = 1.45
    _: KW_ONLY
    key: Sequence[Key] = ()
    wide: bool = False
    gutter: float = 0.0
    pictures: Mapping[str, Thumbnail | None] = field(default_factory=dict)


@dataclass(frozen=True)
class Table:
    """Rows of text, starting with the headings. The other fields refer to rows by index.

    A click on a row that has `picks` sets those controls of the view.
    """

    heading: str
    rows: Sequence[Sequence[str]]
    marks: Mapping[int, Key] = field(default_factory=dict)
    bold: int | None = None
    picks: Mapping[int, Mapping[str, Any]] = field(default_factory=dict)


@dataclass(frozen=True)
class Frame:
    """Everything that a view shows for one set of choices."""

    title: str
    key: Sequence[Key]
    parts: Sequence[Panel | Table]
    notes: Sequence[str]


@dataclass(frozen=True)
class Control:
    """A choice that `figure` takes as the keyword `name`, and that a notebook shows as a widget."""

    name: str
    options: Sequence[Any]
    default: Any
    kind: Literal["slider", "menu", "buttons", "player"] = "menu"


class Shortcut(NamedTuple):
    """A button that sets some of a view's controls."""

    label: str
    choices: Mapping[str, Any]


class Box(NamedTuple):
    """A rectangle with a tooltip. A click selects the menu option named by the tooltip's first line."""

    left: float
    top: float
    width: float
    height: float
    colour: str
    tip: str = ""


class Boxes(Artist):
    """Many boxes as one artist, which draws much faster than an artist for each."""

    zorder = 1

    def __init__(self, boxes: Sequence[Box], transform: Transform) -> None:
        super().__init__()
        self.boxes = list(boxes)
        self.set_transform(transform)

    def draw(self, renderer: Any) -> None:
        if not self.boxes:
            return
        left, top, width, height = np.array([box[:4] for box in self.boxes], float).T
        xs, ys = np.array([left, left + width, left + width, left]), np.array([top, top, *[top + height] * 2])
        corners = np.stack([xs.T, ys.T], axis=-1)
        if hasattr(renderer, "draw_boxes"):
            pixels = self.get_transform().transform(corners.reshape(-1, 2)).reshape(corners.shape)
            renderer.draw_boxes(pixels.min(1), pixels.max(1), self.boxes)
            return
        colours = [box.colour for box in self.boxes]
        shapes = PolyCollection(list(corners), facecolors=colours, linewidths=0)
        shapes.set(transform=self.get_transform(), figure=self.figure)
        shapes.draw(renderer)


def inches(figure: FigureBase) -> tuple[float, float]:
    """Return a panel's width and height."""
    width, height = figure.bbox.size / figure.dpi  # type: ignore[attr-defined]
    return width, height


def _from_corner(figure: FigureBase) -> Transform:
    # Build on the subfigure's transform, so that everything stays in place under bbox_inches="tight".
    width, height = inches(figure)
    return Affine2D().scale(1 / width, -1 / height).translate(0, 1) + figure.transSubfigure  # type: ignore[attr-defined]


def axes(figure: FigureBase, x: str = "", y: str = "", *, left: float = 0.7, top: float = 0.08) -> Axes:
    """Add axes that fill a panel, with these labels and margins.

    Placing axes and labels by hand draws twice as fast as a layout engine, which keeps controls quick.
    """
    width, height = inches(figure)
    right, bottom = 0.25, 0.38 if x else 0.22
    created = figure.add_axes(  # type: ignore[attr-defined]
        (left / width, bottom / height, 1 - (left + right) / width, 1 - (bottom + top) / height),
        facecolor="none",
    )
    created.spines[["top", "right", "left"]].set_visible(False)
    created.spines["bottom"].set_color(style.FAINT)
    created.tick_params(bottom=False, left=False, length=0, labelcolor=style.INK, labelsize=style.TEXT_SIZE)
    created.set_axisbelow(True)
    created.grid(False)
    created.grid(axis="y", color=style.GRID, linewidth=0.8)
    for axis, label in ((created.xaxis, x), (created.yaxis, y)):
        axis.set_label_text(label, color=style.FAINT, size=style.TEXT_SIZE, va="top")
        axis.set_major_locator(MaxNLocator(4, steps=[1, 2, 2.5, 5, 10]))
        axis.set_major_formatter(FuncFormatter(lambda value, _: style.number(value, digits=6)))
    place = _from_corner(figure)
    created.xaxis.set_label_coords((left + width - right) / 2, height - 0.17, place)
    created.yaxis.set_label_coords(0.02, (height - bottom + top) / 2, place)
    if x.startswith("step"):
        created.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=True))
    return created


def logarithmic(axes: Axes, values: Iterable[float]) -> None:
    """Make the y axis logarithmic if `values` span more than a factor of 30."""
    positive = [value for value in values if 0 < value < math.inf]
    if positive and max(positive) > 30 * min(positive):
        axes.set_yscale("log", nonpositive="mask")
        between = (1, 3) if max(positive) < 100 * min(positive) else (1,)
        axes.yaxis.set_major_locator(LogLocator(subs=between, numticks=6))
        axes.yaxis.set_minor_locator(NullLocator())
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: style.number(value)))


def write(figure: FigureBase, left: float, middle: float, text: str, **options: Any) -> Text:
    """Write a line of text."""
    width, height = inches(figure)
    look: dict[str, Any] = {"color": style.INK, "size": style.TEXT_SIZE, "va": "center_baseline"} | options
    return figure.text(left / width, 1 - middle / height, text, **look)


def fill(figure: FigureBase, boxes: Sequence[Box]) -> None:
    figure.add_artist(Boxes(boxes, _from_corner(figure)))


def outline(box: Box, line: float = 0.02) -> list[Box]:
    """Return the four sides of a border that marks `box` as selected."""
    left, top, width, height = box[:4]
    across = [Box(left - line, y, width + 2 * line, line, style.INK) for y in (top - line, top + height)]
    return across + [Box(x, top, line, height, style.INK) for x in (left - line, left + width)]


def dot(figure: FigureBase, left: float, middle: float, label: str, colour: str) -> None:
    """Draw a disc with a one-character label."""
    look: dict[str, Any] = {
        "marker": "o",
        "markersize": 11.5,
        "color": colour,
        "markeredgecolor": style.PAPER,
    }
    figure.add_artist(Line2D([left], [middle], transform=_from_corner(figure), **look))
    write(figure, left, middle, label, ha="center", weight="bold", color=style.text_colour_on(colour))


def rank_key(ranks: int, *, markers: bool = False, together: int = 1) -> list[Key]:
    """Return legend entries for the first eight ranks, or for groups of ranks that work `together`."""
    entries = []
    for at, rank in enumerate(range(0, ranks, together)[:MAX_RANKS]):
        last = f"{'and' if together == 2 else 'to'} {rank + together - 1}"
        label = f"rank {rank}" if together == 1 else f"ranks {rank} {last}"
        entries.append(Key(label, style.rank_colour(rank), style.rank_marker(at) if markers else "box"))
    return entries


def picture_panel(heading: str, pictures: Mapping[str, Thumbnail | None]) -> Panel:
    """Return a panel of labelled pictures, side by side. None stands for a file that can't be read."""
    return Panel(heading, heading, partial(_draw_pictures, pictures), _PICTURE + 0.25, pictures=pictures)


def _draw_pictures(pictures: Mapping[str, Thumbnail | None], figure: FigureBase) -> None:
    width, height = inches(figure)
    for at, (label, picture) in enumerate(pictures.items()):
        left = at * (_PICTURE + _GAP)
        write(figure, left, 0.12, label if picture else "no file", color=style.FAINT)
        if picture:
            place = figure.add_axes((left / width, 0, _PICTURE / width, _PICTURE / height), anchor="NW")  # type: ignore[attr-defined]
            place.imshow(Image.open(io.BytesIO(picture.webp)).convert("RGB"))
            place.set_axis_off()


class Bar(NamedTuple):
    length: float
    text: str
    colour: str
    tip: str = ""


BarGroups = Sequence[tuple[str, Sequence[Bar]]]


def bar_panel(heading: str, groups: BarGroups, key: Sequence[Key] = ()) -> Panel:
    """Return a panel of horizontal bars, in labelled groups."""
    values = (f"{label} {' and '.join(bar.text for bar in bars)}" for label, bars in groups)
    height = _GAP + sum(_THICKNESS * len(bars) + _GAP for _, bars in groups)
    return Panel(heading, f"{heading}: {'; '.join(values)}.", partial(_draw_bars, groups), height, key=key)


def _draw_bars(groups: BarGroups, figure: FigureBase) -> None:
    labels = [style.shorten(label, 36) for label, _ in groups]
    left = 0.15 + style.CHARACTER * max(map(len, labels))
    room = inches(figure)[0] - left - _VALUE
    most = max(abs(bar.length) for _, bars in groups for bar in bars) or 1
    boxes, top = [], _GAP
    for label, (name, bars) in zip(labels, groups, strict=True):
        write(figure, left - 0.08, top + _THICKNESS * len(bars) / 2, label, ha="right")
        for bar in bars:
            length, tip = room * abs(bar.length) / most, bar.tip or f"{name}\n{bar.text}"
            boxes.append(Box(left, top, max(length, 0.01), _THICKNESS * 0.88, bar.colour, tip))
            write(figure, left + length + 0.06, top + _THICKNESS * 0.44, bar.text)
            top += _THICKNESS
        top += _GAP
    fill(figure, boxes)
