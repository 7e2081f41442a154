"""A map of a model's tensors, with a row per kind of layer and a column per block, and a table of the worst.

Parameter names are folded, so that thirty repeated blocks share their rows.
"""

import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby, takewhile
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import FigureBase

from lorakit.views import drawing, style
from lorakit.views.drawing import Box, Control, Key, Panel, Shortcut, Table
from lorakit.views.view import View

_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")
_PARAMETER = re.compile(r"(\.(weight|bias|default|lora_\w+))*")
# Numbered lists inside a block, such as `attentions.0.transformer_blocks.1.` or `mlp.experts.7.`.
_INNER_LISTS = re.compile(r"^.*s\.\d+\.(?!weight|bias|lora_)")
_MAX_PLAIN_LAYERS = 8
WHOLE_MODEL = "whole model"
_FACTOR = re.compile(r"\.lora_(?:embedding_)?([AB])\b.*")
_MAX_ROWS, _WORST = 16, 3
_ROW, _GAP, _SCALE, _DOT = 0.15, 0.1, 0.7, 0.17  # Inches.
_SHADES = [style.tint(style.STRONG, round(0.07 + 0.93 * (at / 11) ** 1.3, 2)) for at in range(12)]


@dataclass(frozen=True)
class Scores:
    """A value for each tensor, or NaN where it is undefined. `faults` describes broken tensors, by index.

    The colour scale spans at least `min_span`, by default a tenth of the largest value, so that rounding
    errors don't get a strong colour.
    """

    values: np.ndarray
    measure: str  # Such as "mean cosine".
    unit: str = ""
    low_is_worst: bool = False
    min_span: float = 0.0
    faults: Mapping[int, str] = field(default_factory=dict)
    #: False where neither end is bad, so that no tensor is marked.
    is_ranked: bool = True

    def worst(self) -> list[int]:
        if not self.is_ranked:
            return []
        order = np.argsort(self.values if self.low_is_worst else -self.values, kind="stable").tolist()
        known = [at for at in order if np.isfinite(self.values[at]) and at not in self.faults]
        if known and self.values[known[0]] == self.values[known[-1]] and len(known) > 1:
            known = []  # All values are equal.
        return [*self.faults, *known][:_WORST]

    def describe(self, index: int) -> str:
        return self.faults.get(index) or self.written(self.values[index])

    def written(self, value: float, digits: int = 3) -> str:
        return style.number(value, digits) + self.unit if np.isfinite(value) else "undefined"


class LayerGrid:
    """LoRA's A factors, its B factors and all other tensors each get a band of rows, on one colour scale.

    Tensors that share a cell, as a block's experts do, show the worst of them. Those whose indices are
    `left_out` get no cell.
    """

    def __init__(self, tensors: Sequence[str], left_out: Collection[int] = ()) -> None:
        self._names = list(tensors)
        folded = {at: pair for at, pair in enumerate(fold(tensors)) if at not in left_out}
        self._columns = block_labels(block for _, block in folded.values())
        self._letters: dict[float, str] = {}  # These two are keyed by the distance from the top.
        self._labels: dict[float, str] = {}
        tops, top = {}, 0.08
        kinds = sorted(dict.fromkeys(kind for kind, _ in folded.values()), key=lambda k: _letter(k) or "Z")
        for letter, band in groupby(kinds, _letter):
            for row, kind in enumerate(band):
                tops[kind] = top + min(row, _MAX_ROWS - 1) * _ROW
                label = _FACTOR.sub("", kind) if row < _MAX_ROWS else "all the others"
                self._labels[tops[kind]] = style.shorten(label, 24)
            height = min(row + 1, _MAX_ROWS) * _ROW
            self._letters[top + height / 2] = letter
            top += height + _GAP
        columns = {block: column for column, block in enumerate(self._columns)}
        self._cells = {at: (tops[kind], columns[block]) for at, (kind, block) in folded.items()}
        self._bottom = top - _GAP
        self.height = max(0.8, self._bottom + 0.22 + _ROW * any(stack for stack, _ in self._columns.values()))

    def panel(self, heading: str, scores: Scores, chosen: str = "") -> Panel:
        key = [Key("broken", style.ALARM)] if scores.faults else []
        if any(not np.isfinite(scores.values[at]) for at in self._cells if at not in scores.faults):
            key.append(Key("undefined", style.FAINT, "."))
        alt = f"{heading}, as a map of layers by block."
        return Panel(heading, alt, partial(self._draw, scores, chosen), self.height, key=key)

    def worst(self, heading: str, scores: Scores, chosen: str, whole: float | None = None) -> list[Table]:
        """Return the table of the numbered tensors, if any stands out. It ends with the `whole` model."""
        rows = [(str(n), self._names[at], scores.describe(at)) for n, at in enumerate(scores.worst(), 1)]
        if not rows:
            return []
        rows += [] if whole is None else [("", WHOLE_MODEL, scores.written(whole))]
        picks = {index: {"name": name} for index, (_, name, _) in enumerate(rows, 1)}
        bold = next((index for index in picks if picks[index]["name"] == chosen), None)
        return [Table("", [("", heading, scores.measure), *rows], bold=bold, picks=picks)]

    def _draw(self, scores: Scores, chosen: str, figure: FigureBase) -> None:
        left = max(0.55, 0.3 + style.CHARACTER * max(map(len, self._labels.values())))
        right = drawing.inches(figure)[0] - _SCALE
        width = (right - left) / len(self._columns)
        for top, label in self._labels.items():
            drawing.write(figure, left - 0.06, top + _ROW / 2, label, ha="right")
        for middle, letter in self._letters.items():
            drawing.write(figure, 0.02, middle, letter, weight="bold", size=10)
        if len(self._columns) > 1:
            self._label_columns(figure, left, width)
        gap = min(0.012, width / 8)
        boxes = {
            at: Box(left + column * width, top, width - gap, _ROW - 0.012, "")
            for at, (top, column) in self._cells.items()
        }
        self._paint(figure, scores, boxes, right + 0.1)
        drawing.fill(
            figure, [s for at in boxes if self._names[at] == chosen for s in drawing.outline(boxes[at])]
        )
        worst = scores.worst()
        sharing, placed = Counter(boxes[at] for at in worst), Counter[Box]()
        for number, box in enumerate((boxes[at] for at in worst), 1):
            middle = box.left + box.width / 2 + _DOT * (placed[box] - (sharing[box] - 1) / 2)
            drawing.dot(figure, middle, box.top + box.height / 2, str(number), style.INK)
            placed[box] += 1

    def _label_columns(self, figure: FigureBase, left: float, width: float) -> None:
        """Write the blocks' numbers, and below them the names of their stacks, as far as there is room."""
        line, labels = self._bottom + 0.11, list(self._columns.values())
        drawing.write(figure, left - 0.06, line, "block", ha="right", color=style.FAINT)
        for column in range(0, len(labels), math.ceil(0.25 / width)):
            drawing.write(figure, left + (column + 0.5) * width, line, labels[column][1], ha="center")
        for stack, members in groupby(labels, lambda label: label[0]):
            span = width * len(list(members))
            if stack and (room := round(span / style.CHARACTER) + 1) > 2:
                drawing.write(
                    figure, left + span / 2, line + _ROW, stack[:room], ha="center", color=style.FAINT
                )
            left += span

    def _paint(self, figure: FigureBase, scores: Scores, boxes: dict[int, Box], scale_left: float) -> None:
        known = scores.values[np.isfinite(scores.values)]
        strengths = np.full(len(scores.values), -1.0)
        if len(known):
            span = max(np.ptp(known), scores.min_span or 0.1 * np.abs(known).max()) or 1.0
            best = known.max() if scores.low_is_worst else known.min()
            worst = best - span if scores.low_is_worst else best + span
            strengths = np.nan_to_num((scores.values - best) / (worst - best), nan=-1, posinf=-1, neginf=-1)
            _draw_scale(figure, scale_left, max(self._bottom - 0.08, 2 * _ROW), scores, best, worst)
        strengths[list(scores.faults)] = 2
        cells, dots = [], []
        for at in {self._cells[at]: at for at in sorted(boxes, key=strengths.__getitem__)}.values():
            box, strength = boxes[at], strengths[at]
            if strength < 0:
                colour = style.tint(style.PAPER, 0)
                side = min(0.03, box.width / 2)
                x, y = box.left + (box.width - side) / 2, box.top + box.height / 2 - 0.015
                dots.append(Box(x, y, side, 0.03, style.FAINT))
            else:
                colour = style.ALARM if strength > 1.5 else _SHADES[round(strength * (len(_SHADES) - 1))]
            tip = f"{self._names[at]}\n{scores.measure}: {scores.describe(at)}"
            cells.append(box._replace(colour=colour, tip=tip))
        drawing.fill(figure, cells + dots)


def _letter(kind: str) -> str:
    factor = _FACTOR.search(kind)
    return factor[1] if factor else ""


def _draw_scale(
    figure: FigureBase, left: float, height: float, scores: Scores, best: float, worst: float
) -> None:
    top, step = 0.08, height / len(_SHADES)
    drawing.fill(figure, [Box(left, top + at * step, 0.09, step, c) for at, c in enumerate(_SHADES[::-1])])
    digits = 2 if style.number(best, 2) != style.number(worst, 2) else 3
    for middle, value in ((top + 0.07, worst), (top + height - 0.07, best)):
        drawing.write(figure, left + 0.13, middle, scores.written(value, digits))


class MapView(View):
    """A view with a map. Its text names the worst tensors, and a saved page keeps a frame for each."""

    def _worst(self, **choices: Any) -> list[Table]:
        raise NotImplementedError

    def shortcuts(self, **choices: Any) -> list[Shortcut]:
        rows = [row for table in self._worst(**self.choose(choices)) for row in table.rows]
        return [Shortcut(f"no. {number}", {"name": name}) for number, name, _ in rows if number]

    def text(self, **choices: Any) -> str:
        lines = [super().text(**choices)]
        for table in [] if self.empty_message else self._worst(**self.choose(choices)):
            (_, heading, measure), *rows = table.rows
            listed = "; ".join(f"({number}) {name}, {value}" for number, name, value in rows if number)
            lines.append(f"{heading} ({measure}): {listed}.")
        return "\n".join(lines)


class TensorView(MapView):
    """A view of a log that has numbers for each sampled step, rank and tensor."""

    def __init__(self, rows: Sequence[dict[str, Any]]) -> None:
        self._rows = {row["step"]: row for row in rows}
        self._names = rows[-1]["names"] if rows else []
        self._steps = [step for step, row in self._rows.items() if row["names"] == self._names]

    def controls(self) -> list[Control]:
        return [
            Control("step", self._steps, self._steps[-1], "slider"),
            Control("name", [WHOLE_MODEL, *self._names], WHOLE_MODEL),
        ]

    def _long_table(self, columns: Sequence[str]) -> pd.DataFrame:
        """Return a row per step, tensor and rank. Each column is an array by rank and tensor in the log."""
        tables = []
        for step, row in self._rows.items():
            ranks, tensors = row[columns[0]].shape
            keys = {"name": np.repeat(row["names"], ranks), "rank": np.tile(range(ranks), tensors)}
            tables.append(pd.DataFrame({"step": step} | keys | {key: row[key].T.ravel() for key in columns}))
        if not tables:
            return pd.DataFrame(columns=["step", "name", "rank", *columns])
        return pd.concat(tables, ignore_index=True)


def fold(names: Sequence[str]) -> list[tuple[str, str]]:
    """Split each name into a kind and a block: `layers.3.up.weight` gives `("up", "layers.3")`.

    Names outside the repeated blocks get the block "". So do the plain layers of a short `nn.Sequential`.
    """
    found = [_NUMBER.search(name) for name in names]
    plain = {m: m.string[: m.end()] for m in found if m and _PARAMETER.fullmatch(m.string, m.end())}
    folded = []
    for name, number in zip(names, found, strict=True):
        if number is None or (number in plain and len(set(plain.values())) <= _MAX_PLAIN_LAYERS):
            kind, block = name, ""
        elif number in plain:
            kind, block = _NUMBER.sub("*", name, count=1), plain[number]
        else:
            kind, block = _INNER_LISTS.sub("", name[number.end() + 1 :]), name[: number.end()]
        kind = kind.replace(".default", "")
        folded.append(
            (kind if re.fullmatch(r"[\d*]+\.weight", kind) else kind.removesuffix(".weight"), block)
        )
    return folded


def block_labels(blocks: Iterable[str]) -> dict[str, tuple[str, str]]:
    """Map each block to a short name of its stack and its number: `up_blocks.1` gives `("up", "1")`.

    The name is "" if there is only one stack. The block "", which stands for all other layers, comes last.
    """
    stacks: dict[str, list[tuple[str, str]]] = {}
    for block in sorted(dict.fromkeys(blocks), key=lambda block: not block):
        stem = block.rstrip("0123456789")
        stacks.setdefault(block and f".{stem}", []).append((block, block[len(stem) :]))
    levels = zip(*(stack.split(".") for stack in stacks if stack), strict=False)
    common = len(list(takewhile(lambda words: len(set(words)) == 1, levels)))
    labels = {}
    for stack, members in stacks.items():
        word = "".join(stack.split(".")[common : common + 1]) if stack else "rest" * (len(stacks) > 1)
        for block, number in sorted(members, key=lambda member: int(member[1] or 0)):
            labels[block] = word.partition("_")[0], number
    return labels


def short_name(name: str) -> str:
    """Shorten a tensor's name for a heading, which has room for its end only."""
    return style.shorten(name, 42) if name != WHOLE_MODEL else f"the {name}"
