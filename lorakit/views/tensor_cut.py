"""One tensor, drawn as the blocks that the ranks hold."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import FigureBase
from matplotlib.transforms import Bbox, TransformedBbox

from lorakit.errors import some
from lorakit.views import style
from lorakit.views.boxes import Box, Boxes


def holders_of(parts: Sequence[Any]) -> dict[Any, list[int]]:
    """The ranks that hold each block of a tensor, by the block's start and shape."""
    blocks = defaultdict(list)
    for rank, part in enumerate(parts):
        if part and part["bytes"]:
            blocks[tuple(part["start"]), tuple(part["shape"])].append(rank)
    return blocks


def draw_tensor(figure: FigureBase, shape: Sequence[int], parts: Sequence[Any]) -> None:
    is_matrix = len(shape) > 1
    across, down = ("columns", "rows") if len(shape) < 3 else ("dimension 1", "dimension 0")
    axes = style.axes(figure, across if is_matrix else "", down, top=1.38)
    rows, columns = [*shape, 1, 1][:2]
    axes.set(xlim=(0, columns), ylim=(rows, 0))
    axes.grid(False)
    row_cuts, column_cuts = {0, rows}, {0, columns}
    blocks, boxes = holders_of(parts), []
    for (start, extent), holders in blocks.items():
        (top, left), (height, width) = [*start, 0, 0][:2], [*extent, 1, 1][:2]
        row_cuts.add(top)
        column_cuts.add(left)
        is_copied = len(holders) > 1
        amount = style.size(parts[holders[0]]["bytes"]) + (" each" if is_copied else "")
        words = [who(holders), dimensions(extent), amount]
        colour = style.tint(style.PAPER, 0) if is_copied else style.rank_colour(holders[0])
        boxes.append(Box(left, top, width, height, colour, f"{', '.join(words)}\nfrom {list(start)}"))
        if is_copied:
            _stripe(axes, boxes[-1], holders)
        if height / rows > 0.085 and width / columns > 0.2:
            if width < columns:
                words = words[:2] if 2 * width >= columns else words[:1]
            label = " · ".join(words)
            look: dict[str, Any] = {"color": style.text_colour_on(colour), "size": style.TEXT_SIZE}
            if is_copied:
                look["bbox"] = {"facecolor": style.PAPER, "edgecolor": "none", "pad": 1}
            axes.text(left + width / 2, top + height / 2, label, ha="center", va="center_baseline", **look)
    axes.add_artist(Boxes(boxes, axes.transData))
    if len(blocks) < 17:
        axes.hlines(sorted(row_cuts)[1:-1], 0, columns, color=style.PAPER, linewidth=2)
        axes.vlines(sorted(column_cuts)[1:-1], 0, rows, color=style.PAPER, linewidth=2)
    axes.set_yticks(sorted(row_cuts)[:: math.ceil(len(row_cuts) / 9)])
    axes.set_xticks(sorted(column_cuts)[:: math.ceil(len(column_cuts) / 5)] if is_matrix else [])


def who(ranks: Sequence[int]) -> str:
    return f"rank {ranks[0]}" if len(ranks) == 1 else f"ranks {some(map(str, ranks))}"


def _stripe(axes: Axes, block: Box, holders: Sequence[int]) -> None:
    """Copies are striped on a slant, which no one takes for a cut into rows or columns."""
    columns, rows = axes.get_xlim()[1], axes.get_ylim()[0]
    step = columns / 12
    starts = [at * step for at in range(24)]
    stripes = [[(x, 0), (x + step, 0), (x + step - columns, rows), (x - columns, rows)] for x in starts]
    colours = [style.rank_colour(rank) for rank in holders]
    paint = PolyCollection(stripes, facecolors=colours, edgecolors=style.PAPER, linewidths=1)
    axes.add_collection(paint, autolim=False)
    bounds = Bbox.from_bounds(*block[:4])
    paint.set_clip_box(TransformedBbox(bounds, axes.transData))


def dimensions(shape: Sequence[int]) -> str:
    return " \u00d7 ".join(map(str, shape)) or "one number"
