"""Which rank holds which part of each tensor."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.transforms import Bbox, TransformedBbox

from lorakit.errors import some
from lorakit.views import names, style
from lorakit.views.controls import Control
from lorakit.views.style import Box
from lorakit.views.view import View

_STATES = {"weights": "weights", "gradients": "gradients", "optimizer": "optimizer state", "ema": "EMA"}
_MOST_ROWS = 18
_ROW, _TOP = 0.2, 1.0
Parameter = Mapping[str, Any]


class Shards(View):
    """The mesh, a map of the model, and one tensor as it is cut. Choose with `name=` and `state=`."""

    # `%%ranks` shows rank 0's once, where it would otherwise print every rank's.
    shown_by_kernel = True

    def __init__(self, record: Mapping[str, Any]) -> None:
        self._parameters = {parameter["name"]: parameter for parameter in record.get("parameters", ())}
        self._mesh, self._ranks = record.get("mesh", {}), record.get("ranks", 0)
        self.nothing = "" if self._parameters else "No parameters have been recorded yet."
        self._groups: dict[str, dict[str, list[Parameter]]] = {}
        for name, parameter in self._parameters.items():
            section = self._groups.setdefault("Adapters" if parameter["adapter"] else "Base", {})
            section.setdefault(names.fold(name)[0], []).append(parameter)

    def table(self) -> pd.DataFrame:
        rows = []
        for name, parameter in self._parameters.items():
            for rank, part in enumerate(parameter["parts"]["weights"]):
                head = (
                    name,
                    rank,
                    parameter["trainable"],
                    parameter["placements"],
                    tuple(parameter["shape"]),
                )
                others = (_bytes(parameter, state, rank) for state in list(_STATES)[1:])
                rows.append(
                    (*head, tuple(part["shape"]), part["bytes"], tuple(part["start"]), part["dtype"], *others)
                )
        columns = "name rank trainable placements shape local_shape bytes start dtype"
        table = pd.DataFrame(
            rows, columns=[*columns.split(), "gradient_bytes", "optimizer_bytes", "ema_bytes"]
        )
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
            notes.append(f"{who} none of this tensor: it runs out before every rank has had a share.")
        if packed := {
            p["quantized"]["weight"]: p["quantized"] for p in self._parameters.values() if "quantized" in p
        }:
            layers = names.brief(
                list(dict.fromkeys(names.fold(name.removesuffix(".weight"))[0] for name in packed))
            )
            kinds = "/".join(sorted({weight["kind"] for weight in packed.values()}))
            notes.append(
                f"{len(packed)} weights are 4-bit ({kinds}), as codes and scales: {some(layers, 8)}."
            )
        if any(len(holders) > 1 for holders in _holders(parts).values()):
            notes.append("Stripes mark a part of which several ranks each hold a copy.")
        return notes

    def height(self, **choices: Any) -> float:
        rows = sum(min(len(groups), _MOST_ROWS) * _ROW + 0.5 for groups in self._groups.values())
        return max(_TOP + rows - 0.3, 4.9)

    def draw(self, figure: Figure, **choices: Any) -> None:
        top = _TOP - 0.15
        for section in sorted(self._groups, reverse=True):
            top += (
                self._draw_map(figure, top, section, choices["state"], names.fold(choices["name"])[0]) + 0.5
            )
        self._draw_mesh(figure)
        self._draw_tensor(figure, self._parameters[choices["name"]], choices["state"])

    def _draw_map(self, figure: Figure, top: float, section: str, state: str, chosen: str) -> float:
        groups = list(self._groups[section].items())
        labels = names.brief([pattern for pattern, _ in groups])
        if len(groups) > _MOST_ROWS:
            rest = [parameter for _, members in groups[_MOST_ROWS - 1 :] for parameter in members]
            groups[_MOST_ROWS - 1 :], labels[_MOST_ROWS - 1 :] = [("", rest)], ["all the others"]
        height = len(groups) * _ROW
        boxes: list[Box] = []
        total = 0
        for row, ((pattern, members), label) in enumerate(zip(groups, labels, strict=True)):
            held = [sum(_bytes(member, state, rank) for member in members) for rank in range(self._ranks)]
            whole = sum(_whole_bytes(member, state) for member in members)
            total += whole
            boxes += _shares(members[0]["parts"].get(state, []), held, row)
            look = {"size": 8.5, "va": "center_baseline", "weight": "bold" if pattern == chosen else "normal"}
            label = style.shorten(label, 35) + (f" \u00d7{len(members)}" if len(members) > 1 else "")
            style.write(figure, 2.93, top + (row + 0.5) * _ROW, label, ha="right", **look)
            amount = style.size(whole) if whole else "none"
            style.write(figure, 4.97, top + (row + 0.5) * _ROW, amount, color=style.FAINT, **look)
        style.fill(figure, [(3.0 + 1.9 * x, top + _ROW * y, 1.9 * w, _ROW * h, c) for x, y, w, h, c in boxes])
        heading = f"{section if len(self._groups) > 1 else 'Model'}: {style.size(total) if total else 'none'}"
        style.write(figure, 0.2, top - 0.08, heading, size=10.5, weight="bold", va="baseline")
        for left, label in ((3.0, "share of each rank"), (4.97, "whole")):
            style.write(figure, left, top - 0.08, label, size=9, color=style.FAINT, va="baseline")
        return height

    def _draw_mesh(self, figure: Figure) -> None:
        axes_used = {name: size for name, size in self._mesh.items() if size > 1}
        columns = list(axes_used.values())[-1] if axes_used else 1
        rows = self._ranks // columns
        words = " \u00d7 ".join(f"{name} {size}" for name, size in axes_used.items()) or "one process"
        width, height = min(0.75, 3.4 / columns), min(0.28, 0.66 / rows)
        style.write(figure, 6.3, _TOP - 0.23, f"Mesh: {words}", size=10.5, weight="bold", va="baseline")
        cells = [
            (6.3 + rank % columns * width, _TOP - 0.15 + rank // columns * height, width, height, colour)
            for rank, colour in enumerate(map(style.rank_colour, range(self._ranks)))
        ]
        style.fill(figure, cells, gap=2 if self._ranks <= 32 else 0)
        for rank, (left, top, _, _, colour) in enumerate(cells if rows <= 4 and columns <= 8 else ()):
            look = {"ha": "center", "va": "center", "size": 8.5, "color": style.text_colour_on(colour)}
            style.write(
                figure,
                left + width / 2,
                top + height / 2,
                f"rank {rank}" if columns <= 4 else str(rank),
                **look,
            )

    def _draw_tensor(self, figure: Figure, parameter: Parameter, state: str) -> None:
        shape, parts = parameter["shape"], parameter["parts"].get(state, [])
        style.write(figure, 6.3, 1.75, style.shorten(parameter["name"], 42), size=9.5, weight="bold")
        if not any(parts):
            why = "It is frozen, so it has no" if not parameter["trainable"] else "No rank holds its"
            style.write(figure, 6.3, 2.0, f"{why} {_STATES[state]}.", color=style.FAINT)
            return
        dtype = next(part["dtype"] for part in parts if part)
        facts = f"{_dimensions(shape)}, {dtype}, {style.size(_whole_bytes(parameter, state))}"
        style.write(figure, 6.3, 1.95, f"{facts}\n{parameter['placements']}", size=9, color=style.FAINT)
        is_matrix = len(shape) > 1
        axes = style.panel(figure, (6.85, 2.38, 2.85, 2.0), x="columns" if is_matrix else "", y="rows")
        rows, columns = [*shape, 1, 1][:2]
        axes.set(xlim=(0, columns), ylim=(rows, 0))
        axes.grid(False)
        row_cuts, column_cuts = {0, rows}, {0, columns}
        blocks = _holders(parts)
        for (start, extent), holders in blocks.items():
            (top, left), (height, width) = [*start, 0, 0][:2], [*extent, 1, 1][:2]
            row_cuts.add(top)
            column_cuts.add(left)
            _fill_block(axes, left, top, width, height, holders)
            if height / rows > 0.09 and width / columns > 0.2:
                who = f"rank {holders[0]}" if len(holders) == 1 else f"ranks {some(map(str, holders))}"
                amount = style.size(parts[holders[0]]["bytes"]) + (" each" if len(holders) > 1 else "")
                joint = ", " if height / rows < 0.24 else "\n"
                words = [who, _dimensions(extent), amount]
                label = joint.join(words if width == columns or joint == "\n" else words[:1])
                colour = style.rank_colour(holders[0]) if len(holders) == 1 else style.PAPER
                _label(axes, left + width / 2, top + height / 2, label, colour, boxed=len(holders) > 1)
        axes.hlines(
            sorted(row_cuts)[1:-1], 0, columns, color=style.PAPER, linewidth=2 if len(blocks) < 17 else 0
        )
        axes.vlines(
            sorted(column_cuts)[1:-1], 0, rows, color=style.PAPER, linewidth=2 if len(blocks) < 17 else 0
        )
        axes.set_yticks(sorted(row_cuts)[:: math.ceil(len(row_cuts) / 9)])
        axes.set_xticks(sorted(column_cuts)[:: math.ceil(len(column_cuts) / 5)] if is_matrix else [])


def _bytes(parameter: Parameter, state: str, rank: int) -> int:
    parts = parameter["parts"].get(state)
    return parts[rank]["bytes"] if parts and parts[rank] else 0


def _holders(parts: Sequence[Any]) -> dict[Any, list[int]]:
    """The ranks that hold each block of a tensor, by the block's start and shape."""
    blocks = defaultdict(list)
    for rank, part in enumerate(parts):
        if part and part["bytes"]:
            blocks[tuple(part["start"]), tuple(part["shape"])].append(rank)
    return blocks


def _whole_bytes(parameter: Parameter, state: str) -> int:
    parts = parameter["parts"].get(state, [])
    return sum(parts[holders[0]]["bytes"] for holders in _holders(parts).values())


def _shares(parts: Sequence[Any], held: Sequence[int], row: int) -> list[Box]:
    """A bar with a section per block. Ranks that hold the same block lie on top of each other in it."""
    blocks = list(_holders(parts).values())
    total = sum(held[holders[0]] for holders in blocks)
    boxes: list[Box] = [(0, row + 0.1, 1, 0.8, style.GRID)]
    left = 0.0
    for holders in blocks:
        width, height = held[holders[0]] / total, 0.8 / len(holders)
        boxes += [
            (left, row + 0.1 + at * height, width, height, style.rank_colour(r))
            for at, r in enumerate(holders)
        ]
        left += width
    return boxes


def _fill_block(axes: Axes, left: int, top: int, width: int, height: int, holders: Sequence[int]) -> None:
    """Copies are striped on a slant, which no one takes for a cut into rows or columns."""
    columns, rows = axes.get_xlim()[1], axes.get_ylim()[0]
    step = columns / 12 if len(holders) > 1 else 2 * columns
    starts = [at * step for at in range(math.ceil(2 * columns / step))]
    stripes = [[(x, 0), (x + step, 0), (x + step - columns, rows), (x - columns, rows)] for x in starts]
    colours, gap = [style.rank_colour(rank) for rank in holders], int(len(holders) > 1)
    paint = PolyCollection(stripes, facecolors=colours, edgecolors=style.PAPER, linewidths=gap)
    axes.add_collection(paint, autolim=False)
    paint.set_clip_box(TransformedBbox(Bbox.from_bounds(left, top + height, width, -height), axes.transData))


def _label(axes: Axes, x: float, y: float, text: str, on: str, boxed: bool = False) -> None:
    box = {"facecolor": style.PAPER, "edgecolor": "none", "pad": 2} if boxed else None
    axes.text(x, y, text, ha="center", va="center", size=8.5, color=style.text_colour_on(on), bbox=box)


def _dimensions(shape: Sequence[int]) -> str:
    return " \u00d7 ".join(map(str, shape)) or "one number"
