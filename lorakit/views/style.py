"""One look for every figure: the ranks' colours, the axes, and numbers and names made readable.

Places are in inches from the top left corner of a panel. In a page, INK, FAINT, GRID, PAPER, ALARM and STRONG
follow the theme, so no other colour may be very dark or very light.
"""

import colorsys
import math
import re
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

from matplotlib.axes import Axes
from matplotlib.colors import to_hex, to_rgb, to_rgba
from matplotlib.figure import FigureBase
from matplotlib.lines import Line2D
from matplotlib.text import Text
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator
from matplotlib.transforms import Affine2D, Transform

from lorakit.views.boxes import Box, Boxes
from lorakit.views.parts import Key

INK, FAINT, GRID, PAPER, ALARM, STRONG = "#1c1c1c", "#5f6368", "#e3e5e8", "#ffffff", "#c5221f", "#6527d0"
# For what belongs to no one rank.
ROSE, INDIGO, OLIVE, GREY = "#c8407f", "#7566e8", "#999933", "#8a8f96"
BLACK, WHITE = "#000000", "#fefefe"  # For text on a colour, whatever the theme.
# Okabe and Ito's colours, which colour-blind readers can tell apart. The first four differ most.
_PALETTE = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#8c7ae6", "#b8a500")
_MARKERS = "os^Dv<>P"
TEXT_SIZE = 8.5  # Points: 11.3 pixels. Nothing is smaller.
CHARACTER = 0.068  # Inches, on average.


@cache
def rank_colour(rank: int) -> str:
    """The colour of a rank, the same in every figure. After eight ranks they come again, darker."""
    red, green, blue = to_rgb(_PALETTE[rank % len(_PALETTE)])
    hue, lightness, saturation = colorsys.rgb_to_hls(red, green, blue)
    return to_hex(colorsys.hls_to_rgb(hue, lightness * 0.8 ** (rank // len(_PALETTE) % 3), saturation))


def rank_marker(rank: int) -> str:
    """A rank's shape, so that colour is never the only difference."""
    return _MARKERS[rank % len(_MARKERS)]


def rank_key(ranks: int, *, markers: bool = False) -> list[Key]:
    """For the first eight ranks."""
    shown = range(min(ranks, len(_PALETTE)))
    return [Key(f"rank {rank}", rank_colour(rank), rank_marker(rank) if markers else "box") for rank in shown]


@cache
def tint(colour: str, strength: float) -> str:
    """`colour` with the paper showing through: all of it at a `strength` of 1."""
    return to_hex((*to_rgb(colour), strength), keep_alpha=True)


@cache
def text_colour_on(colour: str) -> str:
    red, green, blue, strength = to_rgba(colour)
    if strength < 0.7 or colour in (GRID, PAPER):
        return INK
    if colour in (INK, ALARM, STRONG):
        return PAPER
    return BLACK if 0.3 * red + 0.59 * green + 0.11 * blue > 0.5 else WHITE


def inches(figure: FigureBase) -> tuple[float, float]:
    """A panel's width and height."""
    width, height = figure.bbox.size / figure.dpi  # type: ignore[attr-defined]
    return width, height


def _from_corner(figure: FigureBase) -> Transform:
    # In the figure's own coordinates, things move together when it is saved with a tight box.
    width, height = inches(figure)
    return Affine2D().scale(1 / width, -1 / height).translate(0, 1) + figure.transSubfigure  # type: ignore[attr-defined]


def axes(figure: FigureBase, x: str = "", y: str = "", *, left: float = 0.7, top: float = 0.08) -> Axes:
    """Axes that fill a panel, with these labels and margins.

    Placing axes and labels by hand draws twice as fast as a layout engine, which keeps controls quick.
    """
    width, height = inches(figure)
    right, bottom = 0.25, 0.38 if x else 0.22
    made = figure.add_axes(  # type: ignore[attr-defined]
        (left / width, bottom / height, 1 - (left + right) / width, 1 - (bottom + top) / height),
        facecolor="none",
    )
    made.spines[["top", "right", "left"]].set_visible(False)
    made.spines["bottom"].set_color(FAINT)
    made.tick_params(bottom=False, left=False, length=0, labelcolor=INK, labelsize=TEXT_SIZE)
    made.set_axisbelow(True)
    made.grid(False)
    made.grid(axis="y", color=GRID, linewidth=0.8)
    for axis, label in ((made.xaxis, x), (made.yaxis, y)):
        axis.set_label_text(label, color=FAINT, size=TEXT_SIZE, va="top")
        axis.set_major_locator(MaxNLocator(4, steps=[1, 2, 2.5, 5, 10]))
        axis.set_major_formatter(FuncFormatter(lambda value, _: number(value, digits=6)))
    place = _from_corner(figure)
    made.xaxis.set_label_coords((left + width - right) / 2, height - 0.17, place)
    made.yaxis.set_label_coords(0.02, (height - bottom + top) / 2, place)
    if x.startswith("step"):
        made.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))
    return made


def write(figure: FigureBase, left: float, middle: float, text: str, **style: Any) -> Text:
    """A line of text."""
    width, height = inches(figure)
    look: dict[str, Any] = {"color": INK, "size": TEXT_SIZE, "va": "center_baseline"} | style
    return figure.text(left / width, 1 - middle / height, text, **look)


def fill(figure: FigureBase, boxes: Sequence[Box]) -> None:
    figure.add_artist(Boxes(boxes, _from_corner(figure)))


def outline(box: Box, line: float = 0.02) -> list[Box]:
    """Four sides around a box, which mark it as the chosen one."""
    left, top, width, height = box[:4]
    across = [Box(left - line, y, width + 2 * line, line, INK) for y in (top - line, top + height)]
    return across + [Box(x, top, line, height, INK) for x in (left - line, left + width)]


def dot(figure: FigureBase, left: float, middle: float, label: str, colour: str) -> None:
    """A disc with a character in it."""
    look: dict[str, Any] = {"marker": "o", "markersize": 11.5, "color": colour, "markeredgecolor": PAPER}
    figure.add_artist(Line2D([left], [middle], transform=_from_corner(figure), **look))
    write(figure, left, middle, label, ha="center", weight="bold", color=text_colour_on(colour))


def logarithmic(axes: Axes, values: Iterable[float]) -> None:
    """Make the y axis logarithmic if `values` span more than a factor of 30."""
    positive = [value for value in values if 0 < value < math.inf]
    if positive and max(positive) > 30 * min(positive):
        axes.set_yscale("log", nonpositive="mask")
        between = (1, 3) if max(positive) < 100 * min(positive) else (1,)
        axes.yaxis.set_major_locator(LogLocator(subs=between, numticks=6))
        axes.yaxis.set_minor_locator(NullLocator())
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: number(value)))


def number(value: float, digits: int = 3) -> str:
    if not math.isfinite(value):
        return str(value)
    if 1000 <= abs(value) < 1e7:
        return f"{value:,.0f}"
    # Ticks such as 0.1 + 0.2 - 0.3 are zero.
    return "0" if abs(value) < 1e-15 else re.sub(r"e\+?(-?)0*", r"e\1", f"{value:.{digits}g}")


def spread(values: Iterable[float]) -> str:
    """From the least to the most of the finite ones."""
    known = [value for value in values if math.isfinite(value)]
    return " to ".join(dict.fromkeys(map(number, (min(known), max(known))))) if known else "undefined"


def byte_unit(most: float) -> tuple[int, str]:
    """The unit in which `most` bytes read best: its size and its name."""
    power = min(4, max(0, int(math.log10(max(most, 1)) // 3)))
    return 1000**power, ("B", "kB", "MB", "GB", "TB")[power]


def size(count: float) -> str:
    """Bytes, in decimal units: `size(2_500_000)` is `"2.5 MB"`."""
    unit, name = byte_unit(count * 1.0005)
    return f"{count / unit:.3g} {name}"


def duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{seconds * 1000:.3g} ms"
    if seconds < 99.5:
        return f"{seconds:.3g} s" if seconds < 10 else f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def shorten(text: str, most: int) -> str:
    """`text` on one line, cut at its start, where names differ least."""
    line = " ".join(text.split())
    if len(line) <= most:
        return line
    end = line[1 - most :]
    return "…" + (end.partition(".")[2] if "." in end[: most // 2] else end)
