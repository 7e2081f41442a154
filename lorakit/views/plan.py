"""A prediction of what a rank holds and sends, and of which layouts fit a GPU."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import pandas as pd
from matplotlib.figure import FigureBase

from lorakit.parallel.layout import Layout
from lorakit.views import bars, memory, style
from lorakit.views.bars import Bar
from lorakit.views.boxes import Box
from lorakit.views.parts import Key, Panel, Table
from lorakit.views.view import View

_ESTIMATED = ("activations", "scratch")
KINDS = (*memory.KINDS, "scratch")
#: The share of a GPU left for tensors, beside CUDA's context, NCCL's buffers and fragmentation.
USABLE = 0.9
_LABELS = {"base": "base weights", "optimizer": "optimizer state", "ema": "EMA"}
_FITS, _BETWEEN, _INSIDE = style.tint("#009e73", 0.35), style.INDIGO, style.tint(style.INDIGO, 0.4)
_CELL, _TOP, _LEFT = 0.42, 0.24, 0.75  # Inches.
_MOST_COLUMNS = 6


class Plan(View):
    """What `lk.plan` predicts. It displays as a picture.

    - `data`: `rank, kind, bytes, place`. The kinds are those of `Run.memory`, and `scratch`.
    - `traffic`: one step of rank 0, the busiest: `purpose, kind, axis, bytes, sent, between_machines`.
    - `layouts`: each arrangement of as many ranks: its sizes, `memory, sent, between_machines, fits`.
    - `peak`: the fullest GPU's bytes. `fits`: whether they take at most 90% of it.
    - `seconds`: if rates were stated, a step's `compute` and `traffic`. `layouts` then has them too.
    """

    def __init__(
        self,
        layout: Layout,
        *,
        memory: pd.DataFrame,
        traffic: pd.DataFrame,
        layouts: pd.DataFrame,
        gpu: tuple[str, int],
        remarks: Sequence[str],
        seconds: Mapping[str, float] | None = None,
    ) -> None:
        self.seconds = seconds and {name.removesuffix("_seconds"): value for name, value in seconds.items()}
        self.layout, self.traffic, self.layouts = layout, traffic, layouts
        self._memory, self._remarks = memory, list(remarks)
        self._gpu = f"the {style.size(gpu[1])} {gpu[0]}"
        first = memory[memory["rank"] == 0]
        self._on_gpu = first[first["place"] == "gpu"].set_index("kind")["bytes"]
        self._on_host = int(first[first["place"] == "host"]["bytes"].sum())
        self.peak = int(self._on_gpu.sum())
        self.fits = self.peak <= USABLE * gpu[1]

    def table(self) -> pd.DataFrame:
        return self._memory

    def title(self, **choices: Any) -> str:
        verdict = "fits" if self.fits else "doesn't fit"
        sent = f", and sends {style.size(self.traffic['sent'].sum())} a step" if len(self.traffic) else ""
        return f"Prediction: a rank needs {style.size(self.peak)}, which {verdict} {self._gpu}{sent}"

    def notes(self, **choices: Any) -> list[str]:
        notes = [f"{self.layout!r}. Nothing was run: all of this is computed from shapes.", *self._remarks]
        if self.seconds and not math.isnan(self.seconds["compute"]):
            compute, traffic = (style.duration(self.seconds[part]) for part in ("compute", "traffic"))
            notes.append(
                f"At the stated rates a step computes for {compute} and sends for {traffic}. It takes at "
                "least the longer of the two, and their sum if they don't overlap."
            )
        room = f"What fits takes at most {USABLE:.0%} of the GPU."
        notes.append("A layout's cell has a rank's memory, and what it sends in a step.")
        notes.append(f"Scratch is gathered weights, logits and working space. {room}")
        if self._on_host:
            notes.append(f"Each rank also keeps {style.size(self._on_host)} in the host's memory.")
        if not self.layouts["fits"].any():
            notes.append("No layout fits. Try recompute=True, a smaller micro_batch_size, or more ranks.")
        return notes

    def panels(self, **choices: Any) -> list[Panel | Table]:
        heading = f"Layouts of {style.counted(self.layout.ranks or 1, 'rank')}; replicate takes what is left"
        key = [Key("fits", _FITS), Key("too large", style.GRID), Key("the one above", style.INK, "", "-")]
        alt = f"A rank's memory and traffic in {len(self.layouts)} layouts. {self.layouts['fits'].sum()} fit."
        height = _TOP + _CELL * self.layouts["tensor"].nunique() + 0.05
        layouts = Panel(heading, alt, self._draw_layouts, height, key=key, wide=True, gutter=_LEFT)
        return [self._memory_panel(), self._traffic_panel(), layouts]

    def __repr__(self) -> str:
        held = ", ".join(f"{kind} {style.size(size)}" for kind, size in self._on_gpu.items())
        layouts = self.layouts.copy()
        for column in ("memory", "sent", "between_machines"):
            layouts[column] = layouts[column].map(style.size)
        return f"{self.text()}\nRank 0: {held}.\n{layouts.to_string(index=False)}"

    def _memory_panel(self) -> Panel:
        exact, estimate = style.rank_colour(0), style.tint(style.rank_colour(0), 0.4)
        sizes = [
            (_LABELS.get(kind, kind), self._on_gpu[kind], estimate if kind in _ESTIMATED else exact)
            for kind in KINDS
        ]
        return _bars_panel("Memory of rank 0", sizes, [Key("exact", exact), Key("estimate", estimate)])

    def _traffic_panel(self) -> Panel:
        heading, large = "Sent by rank 0 in a step", self.traffic[self.traffic["purpose"] != "bookkeeping"]
        if large.empty:
            return Panel(heading, "One process sends nothing.")
        sizes = [
            (
                f"{row.kind} {row.purpose} ({row.axis})",
                row.sent,
                _BETWEEN if row.between_machines else _INSIDE,
            )
            for row in large.itertuples()
        ]
        return _bars_panel(heading, sizes, [Key("in a machine", _INSIDE), Key("between", _BETWEEN)])

    def _draw_layouts(self, figure: FigureBase) -> None:
        table, chosen = self.layouts, (self.layout.shard, self.layout.tensor)
        shards, tensors = sorted(set(table["shard"])), sorted(set(table["tensor"]))
        while len(shards) > _MOST_COLUMNS:  # Drop the size that is most like the one before it.
            inner = [at for at in range(1, len(shards)) if shards[at] != chosen[0]]
            del shards[min(inner, key=lambda at: shards[at] / shards[at - 1])]
        width = (style.inches(figure)[0] - _LEFT - 0.05) / max(len(shards), 4)
        for column, shard in enumerate(shards):
            style.write(figure, _LEFT + (column + 0.5) * width, _TOP - 0.12, f"shard {shard}", ha="center")
        for line, tensor in enumerate(tensors):
            style.write(figure, _LEFT - 0.08, _TOP + (line + 0.5) * _CELL, f"tensor {tensor}", ha="right")
        for row in table[table["shard"].isin(shards)].itertuples():
            left, top = _LEFT + shards.index(row.shard) * width, _TOP + tensors.index(row.tensor) * _CELL
            held, sent = style.size(row.memory), style.size(row.sent)
            tip = f"shard {row.shard}, tensor {row.tensor}\nholds {held}, sends {sent}"
            cell = Box(
                left + 0.01, top + 0.015, width - 0.02, _CELL - 0.03, _FITS if row.fits else style.GRID, tip
            )
            style.fill(figure, [cell, *(style.outline(cell) if (row.shard, row.tensor) == chosen else ())])
            weight = "bold" if row.fits else "normal"
            style.write(figure, left + width / 2, top + 0.13, held, weight=weight, ha="center")
            style.write(figure, left + width / 2, top + 0.29, f"↑{sent}", color=style.FAINT, ha="center")


def _bars_panel(heading: str, sizes: Sequence[tuple[str, int, str]], key: list[Key]) -> Panel:
    groups = [(label, [Bar(size, style.size(size), colour)]) for label, size, colour in sizes]
    alt = f"{heading}: {bars.described(groups)}"
    return Panel(heading, alt, partial(bars.draw, groups), bars.height(groups), key=key)
