"""The colours of every view, and how numbers and names are written. It needs only the standard library.

In HTML, INK, FAINT, GRID, PAPER, ALARM and STRONG follow the page's theme. All other colours are fixed, so
none of them may be very dark or very light.
"""

import colorsys
import math
import re
from collections.abc import Iterable
from functools import cache

INK, FAINT, GRID, PAPER, ALARM, STRONG = "#1c1c1c", "#5f6368", "#e3e5e8", "#ffffff", "#c5221f", "#6527d0"
# For things that don't belong to a single rank.
ROSE, INDIGO, OLIVE, GREY = "#c8407f", "#7566e8", "#999933", "#8a8f96"
#: What a rank is busy with. Computing is calm and light, and communicating is strong.
PHASES = {"forward": "#8fbce6", "backward": "#7cc5b0", "optimizer": "#dcc565"}
COLLECTIVES = {"all-gather": INDIGO, "reduce-scatter": ROSE, "all-reduce": "#e0762b"}
BLACK, WHITE = "#000000", "#fefefe"  # For text on a colour, whatever the theme.
# Okabe and Ito's colours, which colour-blind readers can tell apart. The first four differ most.
_PALETTE = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#8c7ae6", "#b8a500")
_MARKERS = "os^Dv<>P"
TEXT_SIZE = 8.5  # Points, or 11.3 pixels. No text is smaller.
CHARACTER = 0.068  # The average width of a character, in inches.


@cache
def rank_colour(rank: int) -> str:
    """Return a rank's colour, which is the same in every figure. After eight ranks they repeat, darker."""
    repeat, index = divmod(rank, len(_PALETTE))
    hue, lightness, saturation = colorsys.rgb_to_hls(*_channels(_PALETTE[index]))
    darker = colorsys.hls_to_rgb(hue, lightness * 0.8 ** (repeat % 3), saturation)
    return "#" + bytes(round(255 * channel) for channel in darker).hex()


def rank_marker(rank: int) -> str:
    """Return a rank's marker shape, so that colour is never the only difference."""
    return _MARKERS[rank % len(_MARKERS)]


def tint(colour: str, opacity: float) -> str:
    return f"{colour[:7]}{round(255 * opacity):02x}"


@cache
def text_colour_on(colour: str) -> str:
    red, green, blue, *opacity = _channels(colour)
    if min(opacity, default=1) < 0.7 or colour in (GRID, PAPER):
        return INK
    if colour in (INK, ALARM, STRONG):
        return PAPER
    return BLACK if 0.3 * red + 0.59 * green + 0.11 * blue > 0.5 else WHITE


def _channels(colour: str) -> list[float]:
    return [byte / 255 for byte in bytes.fromhex(colour[1:])]


def number(value: float, digits: int = 3) -> str:
    if not math.isfinite(value):
        return str(value)
    if min(10**digits, 1000) - 0.5 <= abs(value) < 1e7:
        return f"{value:,.0f}"
    # Ticks such as 0.1 + 0.2 - 0.3 are zero.
    return "0" if abs(value) < 1e-15 else re.sub(r"e\+?(-?)0*", r"e\1", f"{value:.{digits}g}")


def spread(values: Iterable[float]) -> str:
    """Return the range of the finite values, such as "0.2 to 0.9"."""
    known = [value for value in values if math.isfinite(value)]
    return " to ".join(dict.fromkeys(map(number, (min(known), max(known))))) if known else "undefined"


def size(count: float) -> str:
    """Write bytes in decimal units: `size(2_500_000)` is `"2.5 MB"`."""
    power = min(4, int(math.log10(max(count * 1.0005, 1)) // 3))  # 999,500 rounds up to 1 MB.
    return f"{count / 1000**power:.3g} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"


def duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{seconds * 1000:.3g} ms"
    if seconds < 99.5:
        return f"{seconds:.3g} s" if seconds < 10 else f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(items: Iterable[str]) -> str:
    """Join items as a sentence does: "a, b and c"."""
    *first, last = items
    return f"{', '.join(first)} and {last}" if first else last


def shorten(text: str, most: int) -> str:
    """Fit `text` on one line of `most` characters. Cut its start, where parameter names differ least."""
    line = " ".join(text.split())
    if len(line) <= most:
        return line
    end = line[1 - most :]
    return "…" + (end.partition(".")[2] if "." in end[: most // 2] else end)


def excerpt(text: str, most: int = 240) -> str:
    """Return the start of a text, on one line."""
    line = "".join(character if character.isprintable() else " " for character in text.replace("\n", "↵"))
    return line if len(line) <= most else f"{line[:most]}…"
