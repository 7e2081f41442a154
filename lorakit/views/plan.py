"""A prediction of what a rank holds and sends, and of which layouts fit a GPU."""

from collections.abc import Sequence
from typing import Any

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from lorakit.parallel.layout import Layout
from lorakit.views import memory, style
from lorakit.views.view import View

_ESTIMATED = ("activations", "scratch")
KINDS = (*memory.KINDS, "scratch")
#: The share of a GPU left for tensors, beside CUDA's context, NCCL's buffers and fragmentation.
USABLE = 0.9
_LABELS = {"base": "base weights", "optimizer": "optimizer state", "ema": "EMA"}
_FITS, _BETWEEN, _INSIDE = style.tint("#009e73", 0.3), "#332288", "#a9a2cd"
_BARS_TOP, _BARS_HEIGHT, _GRID_TOP, _CELL = 1.15, 1.9, 4.55, 0.46  # Inches.
_MOST_COLUMNS = 10


class Plan(View):
    """What `lk.plan` predicts. It displays as a picture.

    - `data`: `rank, kind, bytes, place`. The kinds are those of `Run.memory`, and `scratch`.
    - `traffic`: one step of rank 0, the busiest: `purpose, kind, axis, bytes, sent, between_machines`.
    - `layouts`: each arrangement of as many ranks: its sizes, `memory, sent, between_machines, fits`.
    - `peak`: the fullest GPU's bytes. `fits`: whether they take at most 90% of it.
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
    ) -> None:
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
        room = f"What fits takes at most {USABLE:.0%} of the GPU."
        notes.append(f"Scratch is gathered weights, logits and working space. {room}")
        if self._on_host:
            notes.append(f"Each rank also keeps {style.size(self._on_host)} in the host's memory.")
        if not self.layouts["fits"].any():
            notes.append("No layout fits. Try recompute=True, a smaller micro_batch_size, or more ranks.")
        return notes

    def height(self, **choices: Any) -> float:
        return _GRID_TOP + _CELL * self.layouts["tensor"].nunique() + 0.2

    def draw(self, figure: Figure, **choices: Any) -> None:
        self._draw_memory(figure)
        self._draw_traffic(figure)
        self._draw_layouts(figure)

    def __repr__(self) -> str:
        held = ", ".join(f"{kind} {style.size(size)}" for kind, size in self._on_gpu.items())
        layouts = self.layouts.copy()
        for column in ("memory", "sent", "between_machines"):
            layouts[column] = layouts[column].map(style.size)
        return f"{self.text()}\nRank 0: {held}.\n{layouts.to_string(index=False)}"

    def _draw_memory(self, figure: Figure) -> None:
        exact, estimate = style.rank_colour(0), style.tint(style.rank_colour(0), 0.4)
        bars = [
            (_LABELS.get(kind, kind), self._on_gpu[kind], estimate if kind in _ESTIMATED else exact)
            for kind in KINDS
        ]
        _draw_bars(figure, 1.4, 3.2, "Memory of rank 0", bars, {"exact": exact, "estimate": estimate})

    def _draw_traffic(self, figure: Figure) -> None:
        large = self.traffic[self.traffic["purpose"] != "bookkeeping"]
        if large.empty:
            style.write(figure, 6.0, _BARS_TOP, "One process sends nothing.")
            return
        bars = [
            (
                f"{row.kind} {row.purpose} ({row.axis})",
                row.sent,
                _BETWEEN if row.between_machines else _INSIDE,
            )
            for row in large.itertuples()
        ]
        key = {"in a machine": _INSIDE, "between": _BETWEEN}
        _draw_bars(figure, 7.3, 2.4, "Sent by rank 0 in a step", bars, key)

    def _draw_layouts(self, figure: Figure) -> None:
        table, chosen = self.layouts, (self.layout.shard, self.layout.tensor)
        shards, tensors = sorted(set(table["shard"])), sorted(set(table["tensor"]))
        while len(shards) > _MOST_COLUMNS:  # Drop the size that is most like the one before it.
            inner = [at for at in range(1, len(shards)) if shards[at] != chosen[0]]
            del shards[min(inner, key=lambda at: shards[at] / shards[at - 1])]
        title = f"Layouts of {style.counted(self.layout.ranks or 1, 'rank')}; replicate takes what is left"
        style.write(figure, 0.2, _GRID_TOP - 0.85, title, size=style.TEXT_SIZE + 0.5, weight="bold")
        key = [Patch(facecolor=_FITS, label="fits"), Patch(facecolor=style.GRID, label="too large")]
        key.append(Patch(facecolor=style.PAPER, edgecolor=style.INK, linewidth=2, label="the one above"))
        style.legend(figure, 0.2, _GRID_TOP - 0.58, key)
        style.write(figure, 3.9, _GRID_TOP - 0.58, "A cell has a rank's memory, and what it sends in a step.")
        width, boxes = min(1.3, 8.7 / len(shards)), []
        centred: dict[str, Any] = {"ha": "center", "va": "center", "size": 9}
        for column, shard in enumerate(shards):
            style.write(figure, 1.1 + (column + 0.5) * width, _GRID_TOP - 0.13, f"shard {shard}", **centred)
        for line, tensor in enumerate(tensors):
            style.write(figure, 0.62, _GRID_TOP + (line + 0.5) * _CELL, f"tensor {tensor}", **centred)
        for row in table[table["shard"].isin(shards)].itertuples():
            left, top = 1.1 + shards.index(row.shard) * width, _GRID_TOP + tensors.index(row.tensor) * _CELL
            inset = 0.0
            if (row.shard, row.tensor) == chosen:
                boxes.append((left + 0.01, top + 0.01, width - 0.02, _CELL - 0.02, style.INK))
                inset = 0.025
            edge, colour = 0.015 + inset, _FITS if row.fits else style.GRID
            boxes.append((left + edge, top + edge, width - 2 * edge, _CELL - 2 * edge, colour))
            weight = "bold" if row.fits else "normal"
            style.write(
                figure, left + width / 2, top + 0.16, style.size(row.memory), weight=weight, **centred
            )
            sent = centred | {"size": 8, "color": style.FAINT}
            style.write(figure, left + width / 2, top + 0.32, f"↑ {style.size(row.sent)}", **sent)
        style.fill(figure, boxes)


def _draw_bars(
    figure: Figure,
    left: float,
    width: float,
    title: str,
    bars: Sequence[tuple[str, int, str]],
    key: dict[str, str],
) -> None:
    labels, sizes, colours = zip(*bars, strict=True)
    unit, unit_name = style.byte_unit(max(sizes))
    style.write(figure, left, _BARS_TOP - 0.55, title, size=style.TEXT_SIZE + 0.5, weight="bold")
    style.legend(figure, left, _BARS_TOP - 0.28, [Patch(facecolor=c, label=name) for name, c in key.items()])
    axes = style.panel(figure, (left, _BARS_TOP, width, _BARS_HEIGHT), x=unit_name)
    axes.grid(False)
    axes.barh(range(len(bars)), [size / unit for size in sizes], 0.7, color=colours)
    for place, size in enumerate(sizes):
        axes.text(size / unit, place, f" {style.size(size)}", va="center", size=8.5, color=style.INK)
    axes.set_yticks(range(len(bars)), labels)
    most = max(*sizes, 1) / unit * width / (width - 0.6)
    axes.set(xlim=(0, most), ylim=(max(len(bars), len(KINDS)) - 0.5, -0.5))
