"""A map of a model's tensors, with a row per kind of layer and a column per block.

Parameter names are folded, so that thirty repeated blocks share their rows.
"""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import takewhile
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import FigureBase

from lorakit.views import drawing, style
from lorakit.views.drawing import Box, Control, Key, Panel, Shortcut
from lorakit.views.view import View

_BLOCK = re.compile(r"(?<![^.])\d+(?![^.])")
_PARAMETER = re.compile(r"(\.(weight|bias|default|lora_\w+))*")
_MAX_PLAIN_LAYERS = 8
WHOLE_MODEL = "whole model"
_FACTOR = re.compile(r"\.lora_(?:embedding_)?([AB])\b.*")
_MAX_ROWS, _WORST = 12, 3
_ROW, _GAP, _SCALE = 0.15, 0.1, 0.7  # Inches.
# Only the top of a scale has a strong colour, so that the worst tensors stand out.
_SHADES = [style.tint(style.STRONG, round(0.07 + 0.93 * (at / 11) ** 1.8, 2)) for at in range(12)]


@dataclass(frozen=True)
class Scores:
    """A value for each tensor, or NaN where it is undefined. `faults` describes broken tensors, by index.

    A colour scale spans at least `min_span`, by default a tenth of the largest value, so that rounding
    errors don't get a strong colour.
    """

    values: np.ndarray
    template: str  # Such as "cosine {}".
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
        if index in self.faults:
            return self.faults[index]
        value = self.values[index]
        return self.template.format(style.number(value)) if np.isfinite(value) else "undefined"


class LayerGrid:
    """LoRA's A factors, its B factors and all other tensors each get a band of rows, with its own scale."""

    def __init__(self, tensors: Sequence[str]) -> None:
        self._names = list(tensors)
        folded = fold(tensors)
        self._blocks = sorted({block for _, block in folded if block is not None}) or [0]
        kinds = list(dict.fromkeys(kind for kind, _ in folded))
        bands: dict[str, dict[str, str]] = {}
        for kind, label in zip(kinds, short_labels(kinds), strict=True):
            factor = _FACTOR.search(kind)
            bands.setdefault(factor[1] if factor else "", {})[kind] = _FACTOR.sub("", label)
        self._bands: list[tuple[str, float, float, list[int]]] = []  # Letter, top, height and tensors.
        self._labels: dict[float, str] = {}
        tops, top = {}, 0.08
        for letter in sorted(bands, key=lambda letter: letter or "Z"):
            for row, (kind, label) in enumerate(bands[letter].items()):
                # Rows beyond the limit share the last one, which shows the worst of them.
                tops[kind] = top + min(row, _MAX_ROWS - 1) * _ROW
                self._labels[tops[kind]] = label if row < _MAX_ROWS else "all the others"
            height = max(2, min(len(bands[letter]), _MAX_ROWS)) * _ROW
            members = [at for at, (kind, _) in enumerate(folded) if kind in bands[letter]]
            self._bands.append((letter, top, height, members))
            top += height + _GAP
        columns = {block: column for column, block in enumerate(self._blocks)}
        self._cells = [(tops[kind], 0 if block is None else columns[block]) for kind, block in folded]
        self._bottom = top - _GAP
        self.height = max(1.2, self._bottom + 0.22)

    def panel(self, heading: str, scores: Scores, chosen: str = "") -> Panel:
        key = [Key("fault", style.ALARM)] if scores.faults else []
        if any(at not in scores.faults for at in np.flatnonzero(~np.isfinite(scores.values))):
            key.append(Key("undefined", style.FAINT, "."))
        alt = f"{heading}, as a map of layers by block. {self.describe_worst('Marked', scores)}".strip()
        return Panel(heading, alt, partial(self._draw, scores, chosen), self.height, key=key)

    def describe_worst(self, heading: str, scores: Scores) -> str:
        """Return a sentence that names the worst tensors, or "" if none stands out."""
        worst = [f"({n}) {self._names[at]}, {scores.describe(at)}" for n, at in enumerate(scores.worst(), 1)]
        return f"{heading}: {'; '.join(worst)}." if worst else ""

    def shortcuts(self, scores: Scores) -> list[Shortcut]:
        worst = [self._names[at] for at in scores.worst()]
        return [
            Shortcut(f"({n}) {style.shorten(_without_prefix(name), 34)}", {"name": name})
            for n, name in enumerate(worst, 1)
        ]

    def _draw(self, scores: Scores, chosen: str, figure: FigureBase) -> None:
        labels = {top: style.shorten(label, 22) for top, label in self._labels.items()}
        left = max(0.55, 0.3 + style.CHARACTER * max(map(len, labels.values())))
        right = drawing.inches(figure)[0] - _SCALE
        width = (right - left) / len(self._blocks)
        for top, label in labels.items():
            drawing.write(figure, left - 0.06, top + _ROW / 2, label, ha="right")
        if len(self._blocks) > 1:
            drawing.write(figure, left - 0.06, self._bottom + 0.11, "block", ha="right", color=style.FAINT)
            for column in range(0, len(self._blocks), math.ceil(len(self._blocks) / 6)):
                middle = left + (column + 0.5) * width
                drawing.write(figure, middle, self._bottom + 0.11, str(self._blocks[column]), ha="center")
        gap = min(0.012, width / 8)
        boxes = [Box(left + at * width, top, width - gap, _ROW - 0.012, "") for top, at in self._cells]
        for letter, top, height, members in self._bands:
            drawing.write(figure, 0.02, top + height / 2, letter, weight="bold", size=10)
            self._draw_band(figure, scores, {at: boxes[at] for at in members}, (right + 0.1, top, height))
        if chosen in self._names:
            drawing.fill(figure, drawing.outline(boxes[self._names.index(chosen)]))
        for number, at in reversed(list(enumerate(scores.worst(), 1))):
            box = boxes[at]
            drawing.dot(figure, box.left + box.width / 2, box.top + box.height / 2, str(number), style.INK)

    def _draw_band(
        self, figure: FigureBase, scores: Scores, boxes: dict[int, Box], scale: tuple[float, float, float]
    ) -> None:
        values = scores.values[list(boxes)]
        known = values[np.isfinite(values)]
        strengths = np.full(len(values), np.nan)
        if len(known):
            span = max(np.ptp(known), scores.min_span or 0.1 * np.abs(known).max()) or 1.0
            best = known.max() if scores.low_is_worst else known.min()
            worst = best - span if scores.low_is_worst else best + span
            strengths = (values - best) / (worst - best)
            _draw_scale(figure, *scale, best, worst)
        ranked = [
            (2.0 if at in scores.faults else np.nan_to_num(strength, nan=-1.0), at)
            for at, strength in zip(boxes, strengths.tolist(), strict=True)
        ]
        cells, dots = [], []
        for strength, at in {self._cells[at]: (strength, at) for strength, at in sorted(ranked)}.values():
            box = boxes[at]
            if strength < 0:
                colour = style.tint(style.PAPER, 0)
                side = min(0.03, box.width / 2)
                x, y = box.left + (box.width - side) / 2, box.top + box.height / 2 - 0.015
                dots.append(Box(x, y, side, 0.03, style.FAINT))
            else:
                colour = style.ALARM if strength > 1.5 else _SHADES[round(strength * (len(_SHADES) - 1))]
            cells.append(box._replace(colour=colour, tip=f"{self._names[at]}\n{scores.describe(at)}"))
        drawing.fill(figure, cells + dots)


def _draw_scale(
    figure: FigureBase, left: float, top: float, height: float, best: float, worst: float
) -> None:
    step = height / len(_SHADES)
    drawing.fill(figure, [Box(left, top + at * step, 0.09, step, c) for at, c in enumerate(_SHADES[::-1])])
    digits = 2 if style.number(best, 2) != style.number(worst, 2) else 3
    for middle, value in ((top + 0.07, worst), (top + height - 0.07, best)):
        drawing.write(figure, left + 0.13, middle, style.number(value, digits))


class TensorView(View):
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

    def shortcuts(self, **choices: Any) -> list[Shortcut]:
        return self._grid.shortcuts(self._scores(choices["step"]))

    def _scores(self, step: int) -> Scores:
        raise NotImplementedError

    @cached_property
    def _grid(self) -> LayerGrid:
        return LayerGrid(self._names)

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


def fold(names: Sequence[str]) -> list[tuple[str, int | None]]:
    """Split each name into a pattern and a block number: `layers.3.up` gives `("layers.*.up", 3)`.

    Names outside the repeated blocks get None. So do the plain layers of a short `nn.Sequential`.
    """
    found = [_BLOCK.search(name) for name in names]
    plain = {m: m.string[: m.end()] for m in found if m and _PARAMETER.fullmatch(m.string, m.end())}
    kept = plain if len(set(plain.values())) <= _MAX_PLAIN_LAYERS else {}
    return [
        (_BLOCK.sub("*", name, count=1), int(match[0])) if match and match not in kept else (name, None)
        for name, match in zip(names, found, strict=True)
    ]


def short_labels(patterns: Sequence[str]) -> list[str]:
    """Shorten folded names by dropping the blocks' common prefix and the suffix `.weight`."""
    parts = [pattern.replace(".default", "").split(".") for pattern in patterns]
    columns = zip(*(part[: part.index("*") + 1] for part in parts if "*" in part[:-1]), strict=False)
    common = len(list(takewhile(lambda words: len(set(words)) == 1, columns)))
    labels = [".".join(part[common:] if "*" in part[:-1] else part) for part in parts]
    return [
        label if re.fullmatch(r"[\d*]+\.weight", label) else label.removesuffix(".weight") for label in labels
    ]


def _without_prefix(name: str) -> str:
    """Drop the part of a name that comes before its block number."""
    found = _BLOCK.search(name)
    return name[found.start() :] if found else name
