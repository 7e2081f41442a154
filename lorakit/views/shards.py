"""The shards view: which rank holds which part of each tensor."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import FigureBase
from matplotlib.transforms import Bbox, TransformedBbox

from lorakit.errors import some
from lorakit.views import drawing, grid, style
from lorakit.views.drawing import Box, Boxes, Control, Panel, Table
from lorakit.views.view import View

_STATES = {"weights": "weights", "gradients": "gradients", "optimizer": "optimizer state", "ema": "EMA"}
_COLUMNS = [
    *("name", "rank", "trainable", "placements", "shape"),
    *("local_shape", "bytes", "start", "dtype"),
    *("gradient_bytes", "optimizer_bytes", "ema_bytes"),
]
_MAX_ROWS = 18
_ROW, _HEADING = 0.16, 0.26  # Inches.
Parameter = Mapping[str, Any]


class Shards(View):
    """The mesh, a map of the model, and the shards of one tensor. Choose with `name=` and `state=`."""

    def __init__(self, record: Mapping[str, Any]) -> None:
        self._parameters = {parameter["name"]: parameter for parameter in record.get("parameters", ())}
        self._mesh, self._ranks = record.get("mesh", {}), record.get("ranks", 0)
        self.empty_message = "" if self._parameters else "No parameters have been recorded yet."
        self._groups = _grouped(list(self._parameters.values()))

    def table(self) -> pd.DataFrame:
        rows = [
            (
                *(name, rank, parameter["trainable"], parameter["placements"], tuple(parameter["shape"])),
                *(tuple(part["shape"]), part["bytes"], tuple(part["start"]), part["dtype"]),
                *(_bytes(parameter, state, rank) for state in ("gradients", "optimizer", "ema")),
            )
            for name, parameter in self._parameters.items()
            for rank, part in enumerate(parameter["parts"]["weights"])
        ]
        table = pd.DataFrame(rows, columns=_COLUMNS)
        kinds = {name: p["quantized"]["kind"] for name, p in self._parameters.items() if "quantized" in p}
        return table.assign(quantized=table["name"].map(kinds).fillna("")) if kinds else table

    def controls(self) -> list[Control]:
        parameters = self._parameters.values()
        first = max(parameters, key=lambda parameter: (parameter["trainable"], len(parameter["shape"]) > 1))
        states = [state for state in _STATES if any(state in parameter["parts"] for parameter in parameters)]
        return [
            Control("name", list(self._parameters), first["name"]),
            Control("state", states, "weights", "buttons"),
        ]

    def title(self, **choices: Any) -> str:
        state = choices["state"]
        held = [sum(_bytes(p, state, rank) for p in self._parameters.values()) for rank in range(self._ranks)]
        whole = sum(_whole_bytes(parameter, state) for parameter in self._parameters.values())
        total = f"{style.size(whole)} of {_STATES[state]}"
        if self._ranks == 1:
            return f"One rank holds all {total}"
        if min(held) == whole:
            return f"Each of {self._ranks} ranks holds all {total}"
        low, high = style.size(min(held)), style.size(max(held))
        return (
            f"Each of {self._ranks} ranks holds {low if low == high else f'{low} to {high}'} of the {total}"
        )

    def notes(self, **choices: Any) -> list[str]:
        parts = self._parameters[choices["name"]]["parts"].get(choices["state"], [])
        empty = [str(rank) for rank, part in enumerate(parts) if part and not part["bytes"]]
        notes = []
        if empty:
            who = f"Rank {empty[0]} holds" if len(empty) == 1 else f"Ranks {some(empty, 8)} hold"
            notes.append(f"{who} none of this tensor: it is too small to give every rank a share.")
        formats = [p["quantized"] for p in self._parameters.values() if "quantized" in p]
        if packed := {each["weight"]: each for each in formats}:
            layers = grid.short_labels(list(dict.fromkeys(kind for kind, _ in grid.fold(list(packed)))))
            kinds = "/".join(sorted({weight["kind"] for weight in packed.values()}))
            notes.append(
                f"{len(packed)} weights are 4-bit ({kinds}), as codes and scales: {some(layers, 8)}."
            )
        if any(len(holders) > 1 for holders in _ranks_by_block(parts).values()):
            notes.append("Stripes mark a part that is replicated on several ranks.")
        return notes

    def panels(self, **choices: Any) -> list[Panel | Table]:
        state, parameter = choices["state"], self._parameters[choices["name"]]
        rows = sum(min(len(groups), _MAX_ROWS) * _ROW + _HEADING for groups in self._groups.values())
        alt = f"A bar for each kind of tensor, cut into the ranks' shares. {self.title(**choices)}."
        blocks = _ranks_by_block(parameter["parts"].get(state, []))
        cut = some(
            (f"{_name_ranks(ranks)}: {_shape_text(extent)}" for (_, extent), ranks in blocks.items()), 8
        )
        words = f"The mesh, and {parameter['name']} as it is cut. {cut.capitalize() or 'No rank has a part'}."
        axes_used = " \u00d7 ".join(f"{name} {size}" for name, size in self._mesh.items() if size > 1)
        return [
            Panel(
                "Each rank's share of the model", alt, partial(self._draw_map, state, parameter), rows + 0.05
            ),
            Panel(
                f"Mesh: {axes_used or 'one process'}", words, partial(self._draw_cut, state, parameter), 3.7
            ),
        ]

    def _draw_map(self, state: str, chosen: Parameter, figure: FigureBase) -> None:
        top, left, width = 0.0, 2.35, 1.5
        for section in sorted(self._groups, reverse=True):
            groups = list(self._groups[section].values())
            labels = grid.short_labels(list(self._groups[section]))
            if len(groups) > _MAX_ROWS:
                groups[_MAX_ROWS - 1 :] = [[each for members in groups[_MAX_ROWS - 1 :] for each in members]]
                labels[_MAX_ROWS - 1 :] = ["all the others"]
            wholes = [sum(_whole_bytes(member, state) for member in members) for members in groups]
            name = section if len(self._groups) > 1 else "Model"
            total = style.size(sum(wholes)) if any(wholes) else "none"
            drawing.write(figure, 0, top + _HEADING / 2 + 0.03, f"{name}: {total}", weight="bold", size=9)
            top += _HEADING
            boxes = []
            for members, label, whole in zip(groups, labels, wholes, strict=True):
                layers = len({member["name"].rpartition(".")[0] for member in members})
                count = f" \u00d7{layers}" if layers > 1 else ""
                weight = "bold" if any(member is chosen for member in members) else "normal"
                label = style.shorten(label, 32 - len(count)) + count
                drawing.write(figure, left - 0.07, top + _ROW / 2, label, ha="right", weight=weight)
                amount = style.size(whole) if whole else "none"
                drawing.write(figure, left + width + 0.07, top + _ROW / 2, amount, color=style.FAINT)
                held = [sum(_bytes(member, state, rank) for member in members) for rank in range(self._ranks)]
                boxes += _shares(members, state, held, Box(left, top + 0.015, width, _ROW - 0.03, style.GRID))
                top += _ROW
            drawing.fill(figure, boxes)

    def _draw_cut(self, state: str, parameter: Parameter, figure: FigureBase) -> None:
        self._draw_mesh(figure)
        parts = parameter["parts"].get(state, [])
        drawing.write(figure, 0, 0.85, style.shorten(parameter["name"], 54), weight="bold", size=9)
        if not any(parts):
            why = "It is frozen, so it has no" if not parameter["trainable"] else "No rank holds its"
            drawing.write(figure, 0, 1.04, f"{why} {_STATES[state]}.", color=style.FAINT)
            return
        dtype = next(part["dtype"] for part in parts if part)
        facts = f"{_shape_text(parameter['shape'])}, {dtype}, {style.size(_whole_bytes(parameter, state))}"
        for middle, line in ((1.03, facts), (1.2, parameter["placements"])):
            drawing.write(figure, 0, middle, style.shorten(line, 64), color=style.FAINT)
        _draw_tensor(figure, parameter["shape"], parts)

    def _draw_mesh(self, figure: FigureBase) -> None:
        columns = [1, *(size for size in self._mesh.values() if size > 1)][-1]
        rows = self._ranks // columns
        width, height = min(0.8, 4.3 / columns), min(0.28, 0.66 / rows)
        cells = []
        for rank in range(self._ranks):
            left, top = rank % columns * width, 0.05 + rank // columns * height
            colour = style.rank_colour(rank)
            cells.append(Box(left, top, 0.96 * width, 0.92 * height, colour, f"rank {rank}"))
            if rows <= 4 and columns <= 16:
                look = {"ha": "center", "color": style.text_colour_on(colour)}
                label = f"rank {rank}" if columns <= 8 and self._ranks <= 10 else str(rank)
                drawing.write(figure, left + 0.48 * width, top + 0.46 * height, label, **look)
        drawing.fill(figure, cells)


def _grouped(parameters: Sequence[Parameter]) -> dict[str, dict[str, list[Parameter]]]:
    """Group parameters into the map's rows. A and B, or codes and scales, share a row if sharded alike."""
    kinds = [kind for kind, _ in grid.fold([parameter["name"] for parameter in parameters])]
    labels = [re.sub(r"\.lora_[AB]$", ".lora_A, B", re.sub(r"_(codes|scales)$", "", kind)) for kind in kinds]
    cuts = defaultdict(set)
    for label, parameter in zip(labels, parameters, strict=True):
        cuts[label].add(
            str([parameter["placements"], *_ranks_by_block(parameter["parts"]["weights"]).values()])
        )
    sections: dict[str, dict[str, list[Parameter]]] = {}
    for kind, label, parameter in zip(kinds, labels, parameters, strict=True):
        section = sections.setdefault("Adapters" if parameter["adapter"] else "Base", {})
        section.setdefault(label if len(cuts[label]) == 1 else kind, []).append(parameter)
    return sections


def _bytes(parameter: Parameter, state: str, rank: int) -> int:
    parts = parameter["parts"].get(state)
    return parts[rank]["bytes"] if parts and parts[rank] else 0


def _whole_bytes(parameter: Parameter, state: str) -> int:
    parts = parameter["parts"].get(state, [])
    return sum(parts[holders[0]]["bytes"] for holders in _ranks_by_block(parts).values())


def _ranks_by_block(parts: Sequence[Any]) -> dict[Any, list[int]]:
    """Map the start and shape of each block of a tensor to the ranks that hold it."""
    blocks = defaultdict(list)
    for rank, part in enumerate(parts):
        if part and part["bytes"]:
            blocks[tuple(part["start"]), tuple(part["shape"])].append(rank)
    return blocks


def _shares(members: Sequence[Parameter], state: str, held: Sequence[int], bar: Box) -> list[Box]:
    """Split a bar into a section per block. Ranks that hold the same block are stacked in its section."""
    blocks = list(_ranks_by_block(members[0]["parts"].get(state, [])).values())
    total, left, boxes = sum(held[holders[0]] for holders in blocks), bar.left, []
    others = f" of this and {len(members) - 1} like it" if len(members) > 1 else ""
    for holders in blocks:
        width, height = bar.width * held[holders[0]] / total, bar.height / len(holders)
        for at, rank in enumerate(holders):
            tip = f"{members[0]['name']}\nrank {rank} holds {style.size(held[rank])}{others}"
            boxes.append(Box(left, bar.top + at * height, width, height, style.rank_colour(rank), tip))
        left += width
    return boxes or [bar]


def _draw_tensor(figure: FigureBase, shape: Sequence[int], parts: Sequence[Any]) -> None:
    """Draw one tensor as the blocks that the ranks hold."""
    is_matrix = len(shape) > 1
    across, down = ("columns", "rows") if len(shape) < 3 else ("dimension 1", "dimension 0")
    axes = drawing.axes(figure, across if is_matrix else "", down, top=1.38)
    rows, columns = [*shape, 1, 1][:2]
    axes.set(xlim=(0, columns), ylim=(rows, 0))
    axes.grid(False)
    row_cuts, column_cuts = {0, rows}, {0, columns}
    blocks, boxes = _ranks_by_block(parts), []
    for (start, extent), holders in blocks.items():
        (top, left), (height, width) = [*start, 0, 0][:2], [*extent, 1, 1][:2]
        row_cuts.add(top)
        column_cuts.add(left)
        is_copied = len(holders) > 1
        amount = style.size(parts[holders[0]]["bytes"]) + (" each" if is_copied else "")
        words = [_name_ranks(holders), _shape_text(extent), amount]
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


def _stripe(axes: Axes, block: Box, holders: Sequence[int]) -> None:
    """Mark a replicated block with diagonal stripes, which can't be mistaken for a split."""
    columns, rows = axes.get_xlim()[1], axes.get_ylim()[0]
    step = columns / 12
    starts = [at * step for at in range(24)]
    stripes = [[(x, 0), (x + step, 0), (x + step - columns, rows), (x - columns, rows)] for x in starts]
    colours = [style.rank_colour(rank) for rank in holders]
    paint = PolyCollection(stripes, facecolors=colours, edgecolors=style.PAPER, linewidths=1)
    axes.add_collection(paint, autolim=False)
    bounds = Bbox.from_bounds(*block[:4])
    paint.set_clip_box(TransformedBbox(bounds, axes.transData))


def _name_ranks(ranks: Sequence[int]) -> str:
    return f"rank {ranks[0]}" if len(ranks) == 1 else f"ranks {some(map(str, ranks))}"


def _shape_text(shape: Sequence[int]) -> str:
    return " \u00d7 ".join(map(str, shape)) or "one number"
