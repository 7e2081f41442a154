"""The views of a rank's memory: as a run measured it, and as `lk.plan` predicts it with its traffic."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd
from matplotlib.figure import FigureBase

from lorakit.parallel.layout import Layout
from lorakit.storage.folder import RunFolder
from lorakit.views import drawing, style
from lorakit.views.drawing import Bar, Box, Key, Panel, Table, bar_panel
from lorakit.views.tables import why_empty
from lorakit.views.view import View

KINDS = ("base", "adapters", "gradients", "optimizer", "ema", "activations")
_LABELS = {"base": "base weights", "optimizer": "optimizer state", "ema": "EMA"}
_PEAKS = {
    "cuda": "That is the most that torch allocated on the GPU, with gathered weights and working space.",
    "cpu": "That is the whole process, with Python, torch, gathered weights and working space.",
}
_ESTIMATED = ("activations", "scratch")
PLANNED_KINDS = (*KINDS, "scratch")
_FITS, _BETWEEN, _INSIDE = style.tint("#009e73", 0.35), style.INDIGO, style.tint(style.INDIGO, 0.5)
_CELL, _TOP, _LEFT = 0.42, 0.24, 0.75  # Inches.
_MAX_COLUMNS = 6


class Memory(View):
    """Bytes by rank and kind. Each is the maximum over the sampled steps."""

    def __init__(self, folder: RunFolder) -> None:
        rows = folder.rows("memory")
        self.empty_message = "" if rows else why_empty(folder, "memory")
        self._device = rows[-1]["device"] if rows else "cpu"
        # After a resume on another number of ranks, the earlier samples describe another layout.
        alike = [row["ranks"] for row in rows if len(row["ranks"]) == len(rows[-1]["ranks"])]
        self._ranks = [
            {kind: max(sample[kind] for sample in samples) for kind in (*KINDS, "peak")}
            for samples in zip(*alike, strict=True)
        ]

    def table(self) -> pd.DataFrame:
        rows = [(rank, kind, size) for rank, kinds in enumerate(self._ranks) for kind, size in kinds.items()]
        return pd.DataFrame(rows, columns=["rank", "kind", "bytes"])

    def title(self, **choices: Any) -> str:
        fullest = max(self._ranks, key=_total)
        kind = max(KINDS, key=fullest.__getitem__)
        share = f"{fullest[kind] / max(_total(fullest), 1):.0%} of that is {_LABELS.get(kind, kind)}"
        who = "The one rank holds" if len(self._ranks) == 1 else "A rank holds up to"
        return f"{who} {style.size(_total(fullest))} for training, and {share}"

    def notes(self, **choices: Any) -> list[str]:
        peak = style.size(max(kinds["peak"] for kinds in self._ranks))
        notes = [
            "Activations are what a forward pass keeps for its backward pass.",
            f"At its peak, a rank used {peak}. {_PEAKS[self._device]}",
        ]
        if len(self._ranks) > drawing.MAX_RANKS:
            notes.append(f"The totals of the first {drawing.MAX_RANKS} ranks are drawn; `.data` has all.")
        return notes

    def panels(self, **choices: Any) -> list[Panel | Table]:
        rank = max(range(len(self._ranks)), key=lambda rank: _total(self._ranks[rank]))
        colour = style.rank_colour(rank)
        kinds = [(_LABELS.get(kind, kind), [_bar(self._ranks[rank][kind], colour)]) for kind in KINDS]
        # On a CPU the peak is mostly Python and torch, and would dwarf the other bars.
        key = [Key("peak", style.GREY)] if self._device == "cuda" else []
        totals = [
            (
                f"rank {at}",
                [
                    _bar(_total(held), style.rank_colour(at)),
                    *(_bar(held["peak"], each.colour) for each in key),
                ],
            )
            for at, held in enumerate(self._ranks[: drawing.MAX_RANKS])
        ]
        return [bar_panel(f"What rank {rank} holds", kinds), bar_panel("The total on each rank", totals, key)]


def _total(kinds: Mapping[str, int]) -> int:
    return sum(kinds[kind] for kind in KINDS)


def _bar(size: int, colour: str) -> Bar:
    return Bar(size, style.size(size), colour, f"{size:,.0f} bytes")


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
        usable: float,
        remarks: Sequence[str],
    ) -> None:
        own = layouts[(layouts["shard"] == layout.shard) & (layouts["tensor"] == layout.tensor)].iloc[0]
        parts = ("compute", "traffic") if "compute_seconds" in own else ()
        self.seconds = {part: float(own[f"{part}_seconds"]) for part in parts} or None
        self.layout, self.traffic, self.layouts = layout, traffic, layouts
        self._memory, self._usable, self._remarks = memory, usable, list(remarks)
        self._gpu = f"the {style.size(gpu[1])} {gpu[0]}"
        first = memory[memory["rank"] == 0]
        self._on_gpu = first[first["place"] == "gpu"].set_index("kind")["bytes"]
        self._on_host = int(first[first["place"] == "host"]["bytes"].sum())
        self.peak = int(self._on_gpu.sum())
        self.fits = self.peak <= self._usable * gpu[1]

    def table(self) -> pd.DataFrame:
        return self._memory

    def title(self, **choices: Any) -> str:
        verdict = "fits" if self.fits else "doesn't fit"
        sent = f", and sends {style.size(self.traffic['sent'].sum())} per step" if len(self.traffic) else ""
        return f"Prediction: a rank needs {style.size(self.peak)}, which {verdict} {self._gpu}{sent}"

    def notes(self, **choices: Any) -> list[str]:
        notes = [
            f"This plan is for {self.layout!r}. Nothing was run: it is computed from shapes.",
            *self._remarks,
        ]
        if self.seconds and not math.isnan(self.seconds["compute"]):
            compute, traffic = (style.duration(self.seconds[part]) for part in ("compute", "traffic"))
            notes.append(
                f"At the stated rates a step computes for {compute} and sends for {traffic}. It takes at "
                "least the longer of the two, and their sum if they don't overlap."
            )
        room = f"A layout fits if it takes at most {self._usable:.0%} of the GPU."
        notes.append(
            "Each layout's cell shows a rank's memory and, after the arrow, what the rank sends in a step. "
            "The ranks that shard and tensor leave over are replicas."
        )
        notes.append(f"Scratch is gathered weights, logits and working space. {room}")
        if self._on_host:
            notes.append(f"Each rank also keeps {style.size(self._on_host)} in the host's memory.")
        if not self.layouts["fits"].any():
            notes.append("No layout fits. Try recompute=True, a smaller micro_batch_size, or more ranks.")
        return notes

    def panels(self, **choices: Any) -> list[Panel | Table]:
        heading = f"Ways to arrange {style.counted(self.layout.ranks or 1, 'rank')}"
        key = [Key("fits", _FITS), Key("too large", style.GRID), Key("this plan", style.INK, "", "-")]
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
        exact, estimate = style.rank_colour(0), style.tint(style.rank_colour(0), 0.5)
        bars = [
            (_LABELS.get(kind, kind), [_bar(self._on_gpu[kind], estimate if kind in _ESTIMATED else exact)])
            for kind in PLANNED_KINDS
        ]
        return bar_panel("What rank 0 holds", bars, [Key("exact", exact), Key("estimated", estimate)])

    def _traffic_panel(self) -> Panel:
        heading, large = "What rank 0 sends in a step", self.traffic[self.traffic["purpose"] != "bookkeeping"]
        if large.empty:
            return Panel(heading, "One process sends nothing.")
        keys = {False: Key("within a machine", _INSIDE), True: Key("between machines", _BETWEEN)}
        bars = [
            (f"{row.kind} {row.purpose} ({row.axis})", [_bar(row.sent, keys[row.between_machines].colour)])
            for row in large.itertuples()
        ]
        return bar_panel(heading, bars, [keys[each] for each in large["between_machines"].unique()])

    def _draw_layouts(self, figure: FigureBase) -> None:
        table, chosen = self.layouts, (self.layout.shard, self.layout.tensor)
        shards, tensors = sorted(set(table["shard"])), sorted(set(table["tensor"]))
        while len(shards) > _MAX_COLUMNS:  # Drop the size that is closest to the one before it.
            inner = [at for at in range(1, len(shards)) if shards[at] != chosen[0]]
            del shards[min(inner, key=lambda at: shards[at] / shards[at - 1])]
        width = (drawing.inches(figure)[0] - _LEFT - 0.05) / max(len(shards), 4)
        for column, shard in enumerate(shards):
            drawing.write(figure, _LEFT + (column + 0.5) * width, _TOP - 0.12, f"shard {shard}", ha="center")
        for line, tensor in enumerate(tensors):
            drawing.write(figure, _LEFT - 0.08, _TOP + (line + 0.5) * _CELL, f"tensor {tensor}", ha="right")
        for row in table[table["shard"].isin(shards)].itertuples():
            left, top = _LEFT + shards.index(row.shard) * width, _TOP + tensors.index(row.tensor) * _CELL
            held, sent = style.size(row.memory), style.size(row.sent)
            tip = f"shard {row.shard}, tensor {row.tensor}\nholds {held}, sends {sent}"
            cell = Box(
                left + 0.01, top + 0.015, width - 0.02, _CELL - 0.03, _FITS if row.fits else style.GRID, tip
            )
            drawing.fill(
                figure, [cell, *(drawing.outline(cell) if (row.shard, row.tensor) == chosen else ())]
            )
            weight = "bold" if row.fits else "normal"
            drawing.write(figure, left + width / 2, top + 0.13, held, weight=weight, ha="center")
            drawing.write(figure, left + width / 2, top + 0.29, f"↑{sent}", color=style.FAINT, ha="center")
