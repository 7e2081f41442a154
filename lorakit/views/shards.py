"""The shards view: which rank holds which part of each tensor."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import pandas as pd
from matplotlib.figure import FigureBase

from lorakit.errors import some
from lorakit.views import drawing, grid, style
from lorakit.views.drawing import Box, Control, Panel, Table
from lorakit.views.view import View

_STATES = {
    "weights": "weights",
    "gradients": "gradients",
    "optimizer": "optimizer state",
    "ema": "EMA weights",
}
_COLUMNS = [
    *("name", "rank", "trainable", "placements", "shape"),
    *("local_shape", "bytes", "start", "dtype"),
    *("gradient_bytes", "optimizer_bytes", "ema_bytes"),
]
_MAX_ROWS, _MAX_DRAWN_RANKS = 16, 64
_ROW, _HEADING = 0.16, 0.26  # Inches.
Parameter = Mapping[str, Any]


class Shards(View):
    """A map of the model, and one tensor as each rank of the mesh holds it.

    Choose with `name=` and `state=`.
    """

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
        # Start with a trainable matrix that is cut into as many parts as any.
        first = max(
            parameters,
            key=lambda p: (p["trainable"], len(p["shape"]) > 1, len(_ranks_by_block(p["parts"]["weights"]))),
        )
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
            layers = some(dict.fromkeys(kind for kind, _ in grid.fold(list(packed))), 8)
            kinds = "/".join(sorted({weight["kind"] for weight in packed.values()}))
            notes.append(f"{len(packed)} weights are 4-bit ({kinds}), stored as codes and scales: {layers}.")
        if self._ranks > 1:
            notes.append("Each box is a whole tensor. A rank holds the coloured part, and not the grey part.")
        if copies := [ranks for ranks in _ranks_by_block(parts).values() if 1 < len(ranks) < self._ranks]:
            groups = [f"ranks {style.listed(map(str, ranks))}" for ranks in copies[:2] if len(ranks) <= 8]
            if groups:
                also = f", and so do {groups[1]}" if len(groups) > 1 else ""
                notes.append(
                    f"{groups[0].capitalize()} hold copies of the same part of the chosen tensor{also}."
                )
        if self._ranks > drawing.MAX_RANKS:
            mesh = f" and the mesh the first {_MAX_DRAWN_RANKS}" * (self._ranks > _MAX_DRAWN_RANKS)
            notes.append(f"The map shows the first {drawing.MAX_RANKS} ranks{mesh}; `.data` has all.")
        return notes

    def panels(self, **choices: Any) -> list[Panel | Table]:
        state, parameter = choices["state"], self._parameters[choices["name"]]
        height = sum(len(rows) * _ROW + _HEADING for rows in self._groups.values()) + 0.05
        alt = f"A row for each kind of tensor, with each rank's share of it. {self.title(**choices)}."
        model = Panel(
            "What each rank holds of the model", alt, partial(self._draw_map, state, parameter), height
        )
        heading, parts = (
            f"What each rank holds of {grid.short_name(parameter['name'])}",
            parameter["parts"].get(state, []),
        )
        if not any(parts):
            why = "It is frozen, so it has no" if not parameter["trainable"] else "No rank holds its"
            return [model, Panel(heading, f"{why} {_STATES[state]}.")]
        held = (f"rank {rank} holds {_extent(part, parameter['shape'])}" for rank, part in enumerate(parts))
        alt = f"Of {parameter['name']}, {some(held, 8)}."
        rows = -(-min(self._ranks, _MAX_DRAWN_RANKS) // self._columns)
        return [
            model,
            Panel(heading, alt, partial(self._draw_mesh, state, parameter), 0.62 + min(2.1 * rows, 3.3)),
        ]

    @property
    def _columns(self) -> int:
        """A row of the picture is a group along the mesh's last axis. A mesh of one axis is wrapped."""
        sizes = [size for size in self._mesh.values() if size > 1]
        return min(sizes[-1], 8) if len(sizes) > 1 else min(self._ranks, 4 if self._ranks <= 16 else 8)

    def _draw_map(self, state: str, chosen: Parameter, figure: FigureBase) -> None:
        top, left, width = 0.0, 2.05, 1.85
        ranks = range(min(self._ranks, drawing.MAX_RANKS))
        column = width / len(ranks)
        for section, rows in sorted(self._groups.items(), reverse=True):
            wholes = [sum(_whole_bytes(member, state) for member in members) for _, members in rows]
            name, middle = section if len(self._groups) > 1 else "Model", top + _HEADING / 2 + 0.03
            total = style.size(sum(wholes)) if any(wholes) else "none"
            drawing.write(figure, 0, middle, f"{name}: {total}", weight="bold", size=9)
            for rank in ranks:
                label = f"rank {rank}" if len(ranks) <= 3 or (rank, len(ranks)) == (0, 4) else str(rank)
                drawing.write(
                    figure, left + (rank + 0.42) * column, middle, label, ha="center", color=style.FAINT
                )
            top += _HEADING
            boxes = []
            for (label, members), whole in zip(rows, wholes, strict=True):
                layers = len({member["name"].rpartition(".")[0] for member in members})
                count = f" \u00d7{layers}" if layers > 1 else ""
                weight = "bold" if any(member is chosen for member in members) else "normal"
                label = style.shorten(label, 29 - len(count)) + count
                drawing.write(figure, left - 0.07, top + _ROW / 2, label, ha="right", weight=weight)
                amount = style.size(whole) if whole else "none"
                drawing.write(figure, left + width + 0.02, top + _ROW / 2, amount, color=style.FAINT)
                for rank in ranks:
                    bar = Box(left + rank * column, top + 0.02, 0.84 * column, _ROW - 0.04, style.GRID)
                    boxes += [bar, *_share(members, state, rank, whole, bar)]
                top += _ROW
            drawing.fill(figure, boxes)

    def _draw_mesh(self, state: str, parameter: Parameter, figure: FigureBase) -> None:
        """Draw the whole tensor once for each rank, in the rank's place in the mesh, and colour its part."""
        shape, parts = parameter["shape"], parameter["parts"][state][:_MAX_DRAWN_RANKS]
        dtype = next(part["dtype"] for part in parameter["parts"][state] if part)
        mesh = " \u00d7 ".join(f"{name} {size}" for name, size in self._mesh.items() if size > 1)
        lines = [
            f"Whole tensor: {_shape_text(shape)}, {dtype}, {style.size(_whole_bytes(parameter, state))}",
            *([f"Mesh: {mesh}", f"Placement: {parameter['placements']}"] if mesh else []),
        ]
        for at, line in enumerate(lines):
            drawing.write(figure, 0, 0.13 + 0.17 * at, style.shorten(line, 68), color=style.FAINT)
        across, down = drawing.inches(figure)
        width, height = (
            (across - 0.05) / max(self._columns, 2),
            (down - 0.62) / -(-len(parts) // self._columns),
        )
        has_words = width > 1 and height > 0.9
        rows, columns = [*shape, 1, 1][:2]
        boxes = []
        for rank, part in enumerate(parts):
            left, top = rank % self._columns * width, 0.62 + rank // self._columns * height
            words = _extent(part, shape)
            size = style.size(part["bytes"] if part else 0)
            label = f"rank {rank}: {size}" if has_words and width > 1.3 else f"rank {rank}"
            drawing.write(figure, left, top + 0.09, label if width > 0.6 else str(rank), weight="bold")
            tip = f"rank {rank} holds {words}: {size}"
            whole = Box(
                left, top + 0.19, 0.9 * width, height - (0.64 if has_words else 0.23), style.GRID, tip
            )
            boxes.append(whole)
            if part and part["bytes"]:
                (row, column), (tall, wide) = [*part["start"], 0, 0][:2], [*part["shape"], 1, 1][:2]
                x, y = whole.width / columns, whole.height / rows
                colour = style.rank_colour(rank)
                boxes.append(
                    Box(
                        left + column * x,
                        whole.top + row * y,
                        max(wide * x, 0.015),
                        max(tall * y, 0.015),
                        colour,
                        tip,
                    )
                )
            for at, line in enumerate(words.split(" and ")[:2] if has_words else ()):
                drawing.write(figure, left, whole.top + whole.height + 0.1 + 0.15 * at, line)
        drawing.fill(figure, boxes)


def _grouped(parameters: Sequence[Parameter]) -> dict[str, list[tuple[str, list[Parameter]]]]:
    """Group parameters into the map's labelled rows, by section.

    A and B, a weight and its bias, or codes and scales share a row if they are sharded alike. If there are
    too many rows, the smallest share the last one.
    """
    kinds = [kind for kind, _ in grid.fold([parameter["name"] for parameter in parameters])]
    labels = [
        re.sub(r"\.lora_[AB]$", ".lora_A, B", re.sub(r"(\.weight)?_(codes|scales)$|(?<=\D)\.bias$", "", kind))
        for kind in kinds
    ]
    cuts = defaultdict(set)
    for label, parameter in zip(labels, parameters, strict=True):
        cuts[label].add(
            str([parameter["placements"], *_ranks_by_block(parameter["parts"]["weights"]).values()])
        )
    sections: dict[str, dict[str, list[Parameter]]] = {}
    for kind, label, parameter in zip(kinds, labels, parameters, strict=True):
        section = sections.setdefault("Adapters" if parameter["adapter"] else "Base", {})
        section.setdefault(label if len(cuts[label]) == 1 else kind, []).append(parameter)
    for section in sections.values():
        if len(section) > _MAX_ROWS:
            sizes = {
                label: sum(_whole_bytes(each, "weights") for each in section[label]) for label in section
            }
            smallest = sorted(sizes, key=sizes.__getitem__)[: 1 - _MAX_ROWS]
            section["all the others"] = [each for label in smallest for each in section.pop(label)]
    return {name: list(section.items()) for name, section in sections.items()}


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


def _share(members: Sequence[Parameter], state: str, rank: int, whole: int, bar: Box) -> list[Box]:
    """Return the part of a bar that a rank holds. It lies where the rank's block of the first tensor does."""
    held = sum(_bytes(member, state, rank) for member in members)
    if not held:
        return []
    blocks = list(_ranks_by_block(members[0]["parts"].get(state, [])).values())
    place = next((at / len(blocks) for at, holders in enumerate(blocks) if rank in holders), 1)
    left = bar.left + bar.width * min(place, 1 - held / whole)
    others = f" of this and {len(members) - 1} like it" if len(members) > 1 else ""
    tip = f"{members[0]['name']}\nrank {rank} holds {style.size(held)}{others}"
    return [Box(left, bar.top, bar.width * held / whole, bar.height, style.rank_colour(rank), tip)]


def _extent(part: Any, shape: Sequence[int]) -> str:
    """Say which part of a tensor this is, such as "rows 0 to 3 and columns 48 to 95"."""
    if not part or not part["bytes"]:
        return "none of it"
    nouns = [("entry", "entries")] if len(shape) == 1 else [("row", "rows"), ("column", "columns")]
    nouns += [("slice", "slices")] * (len(shape) - 2)
    cuts = [
        f"{one} {start}" if size == 1 else f"{many} {start} to {start + size - 1}"
        for (one, many), start, size, whole in zip(nouns, part["start"], part["shape"], shape, strict=False)
        if size < whole
    ]
    return " and ".join(cuts) or "all of it"


def _shape_text(shape: Sequence[int]) -> str:
    return " \u00d7 ".join(map(str, shape)) or "one number"
