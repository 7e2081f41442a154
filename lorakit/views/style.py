"""One look for every figure: the ranks' colours, the axes, and numbers and names made readable."""

import colorsys
import math
import re
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.colors import to_hex, to_rgb
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator
from matplotlib.transforms import Affine2D

INK, FAINT, GRID, PAPER, ALARM = "#1c1c1c", "#5f6368", "#e3e5e8", "#ffffff", "#b3261e"
# Okabe and Ito's colours, which colour-blind readers can tell apart. The first four differ most.
_PALETTE = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#8c7ae6", "#b8a500")
_MARKERS = "os^Dv<>P"
TEXT_SIZE = 10
Box = tuple[float, float, float, float, Any]  # Left, top, width, height and colour.


@cache
def rank_colour(rank: int) -> str:
    """The colour of a rank, the same in every figure. After eight ranks they come again, darker."""
    red, green, blue = to_rgb(_PALETTE[rank % len(_PALETTE)])
    hue, lightness, saturation = colorsys.rgb_to_hls(red, green, blue)
    return to_hex(colorsys.hls_to_rgb(hue, lightness * 0.7 ** (rank // len(_PALETTE) % 3), saturation))


def rank_marker(rank: int) -> str:
    """A rank's shape, so that colour is never the only difference."""
    return _MARKERS[rank % len(_MARKERS)]


@cache
def tint(colour: str, strength: float) -> str:
    """`colour` mixed with white: all of it at a `strength` of 1."""
    red, green, blue = (1 - strength * (1 - channel) for channel in to_rgb(colour))
    return to_hex((red, green, blue))


def text_colour_on(colour: str) -> str:
    red, green, blue = to_rgb(colour)
    return INK if 0.3 * red + 0.59 * green + 0.11 * blue > 0.5 else PAPER


def panel(
    figure: Figure, box: Sequence[float], title: str = "", x: str = "", y: str = "", *, bare: bool = False
) -> Axes:
    """Axes at `box`: left, top, width and height, in inches from the figure's top left corner.

    Placing axes by hand draws twice as fast as a layout engine, which is what keeps controls quick.
    """
    (left, top, width, height), (page_width, page_height) = box, figure.get_size_inches()
    rectangle = (
        left / page_width,
        1 - (top + height) / page_height,
        width / page_width,
        height / page_height,
    )
    axes = figure.add_axes(rectangle, facecolor=PAPER)
    if title:
        write(figure, left, top - 0.1, title, size=TEXT_SIZE + 0.5, weight="bold", va="baseline")
    if bare:
        axes.set_axis_off()
        return axes
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color(FAINT)
    axes.tick_params(colors=FAINT, labelcolor=INK, labelsize=TEXT_SIZE - 1, length=3)
    axes.set_axisbelow(True)
    axes.grid(False)
    axes.grid(axis="y", color=GRID, linewidth=0.8)
    for axis, label in ((axes.xaxis, x), (axes.yaxis, y)):
        axis.set_label_text(label, color=FAINT, size=TEXT_SIZE - 0.5)
        axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        axis.set_major_formatter(FuncFormatter(lambda value, _: number(value, digits=6)))
    if x == "step":
        axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))
    return axes


def write(figure: Figure, left: float, top: float, text: str, **style: Any) -> None:
    """Text at so many inches from the figure's top left corner."""
    width, height = figure.get_size_inches()
    look: dict[str, Any] = {"color": INK, "size": TEXT_SIZE, "va": "top"} | style
    figure.text(left / width, 1 - top / height, text, **look)


def fill(figure: Figure, boxes: Sequence[Box], gap: float = 0) -> None:
    """Rectangles, in inches from the figure's top left corner, with `gap` points of paper between them."""
    # In the figure's own coordinates they move with the text when it is saved with a tight box.
    width, height = figure.get_size_inches()
    inches = Affine2D().scale(1 / width, -1 / height).translate(0, 1) + figure.transFigure
    corners = [[(x, y), (x + w, y), (x + w, y + h), (x, y + h)] for x, y, w, h, _ in boxes]
    look = {"facecolors": [box[-1] for box in boxes], "edgecolors": PAPER, "linewidths": gap}
    figure.add_artist(PolyCollection(corners, transform=inches, **look))  # type: ignore[arg-type]


def logarithmic(axes: Axes, values: Iterable[float]) -> None:
    """Make the y axis logarithmic if `values` span more than a factor of 30."""
    positive = [value for value in values if 0 < value < math.inf]
    if positive and max(positive) > 30 * min(positive):
        axes.set_yscale("log", nonpositive="mask")
        between = (1, 3) if max(positive) < 300 * min(positive) else (1,)
        axes.yaxis.set_major_locator(LogLocator(subs=between, numticks=7))
        axes.yaxis.set_minor_locator(NullLocator())
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: number(value)))


def legend(figure: Figure, left: float, top: float, entries: Sequence[Any], columns: int = 9) -> None:
    """A row of `entries`, which are labelled artists, at so many inches from the top left corner."""
    width, height = figure.get_size_inches()
    figure.legend(
        entries,
        [entry.get_label() for entry in entries],
        loc="upper left",
        bbox_to_anchor=(left / width, 1 - top / height),
        ncols=columns,
        frameon=False,
        borderpad=0,
        borderaxespad=0,
        columnspacing=1.2,
        handlelength=1.6,
        handletextpad=0.5,
        fontsize=TEXT_SIZE - 0.5,
        labelcolor=INK,
    )


def rank_entries(ranks: int, *, markers: bool = False) -> list[Any]:
    """Legend entries for the first eight ranks."""
    shown = range(min(ranks, len(_PALETTE)))
    if markers:
        return [line_entry(f"rank {r}", rank_colour(r), marker=rank_marker(r), markersize=5) for r in shown]
    return [Patch(facecolor=rank_colour(r), label=f"rank {r}") for r in shown]


def line_entry(label: str, colour: str, **style: Any) -> Line2D:
    return Line2D([], [], color=colour, label=label, **style)


def number(value: float, digits: int = 3) -> str:
    if not math.isfinite(value):
        return str(value)
    if 1000 <= abs(value) < 1e7:
        return f"{value:,.0f}"
    # Ticks such as 0.1 + 0.2 - 0.3 are zero.
    return "0" if abs(value) < 1e-15 else re.sub(r"e\+?(-?)0*", r"e\1", f"{value:.{digits}g}")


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
