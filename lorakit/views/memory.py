"""What fills each rank's memory, and the most that it used."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import pandas as pd

from lorakit.storage.folder import RunFolder
from lorakit.views import bars, style
from lorakit.views.bars import Bar
from lorakit.views.parts import Key, Panel, Table
from lorakit.views.tables import NO_STEPS
from lorakit.views.view import View

KINDS = ("base", "adapters", "gradients", "optimizer", "ema", "activations")
_LABELS = {"base": "base weights", "optimizer": "optimizer state", "ema": "EMA", "peak": "measured peak"}
_MOST_RANKS = 8
_PEAKS = {
    "cuda": "The peak is the most that torch had on the GPU, with gathered weights and scratch space.",
    "cpu": "The peak is the whole process's, with Python, torch, gathered weights and scratch space.",
}


class Memory(View):
    """Bytes by rank and kind: the most that any sampled step held."""

    def __init__(self, folder: RunFolder) -> None:
        rows = folder.rows("memory")
        self.nothing = "" if rows else NO_STEPS
        self._device = rows[-1]["device"] if rows else "cpu"
        # After a resume on another number of ranks, the earlier samples are of another layout.
        alike = [row["ranks"] for row in rows if len(row["ranks"]) == len(rows[-1]["ranks"])]
        self._ranks = [
            {kind: max(sample[kind] for sample in samples) for kind in (*KINDS, "peak")}
            for samples in zip(*alike, strict=True)
        ]

    def table(self) -> pd.DataFrame:
        rows = [(rank, kind, size) for rank, kinds in enumerate(self._ranks) for kind, size in kinds.items()]
        return pd.DataFrame(rows, columns=["rank", "kind", "bytes"])

    def title(self, **choices: Any) -> str:
        fullest = max(self._ranks, key=_counted)
        kind = max(KINDS, key=fullest.__getitem__)
        share = f"{fullest[kind] / max(_counted(fullest), 1):.0%} of it {_LABELS.get(kind, kind)}"
        who = "The one rank holds" if len(self._ranks) == 1 else "A rank holds up to"
        return f"{who} {style.size(_counted(fullest))} for training, {share}"

    def notes(self, **choices: Any) -> list[str]:
        notes = ["Activations are what one forward keeps for its backward.", _PEAKS[self._device]]
        if len(self._ranks) > _MOST_RANKS:
            notes.append(f"The first {_MOST_RANKS} ranks are drawn; `.data` has all.")
        return notes

    def key(self, **choices: Any) -> list[Key]:
        return style.rank_key(len(self._ranks))

    def panels(self, **choices: Any) -> list[Panel | Table]:
        ranks = self._ranks[:_MOST_RANKS]
        totals = [{"all kinds": _counted(kinds), "peak": kinds["peak"]} for kinds in ranks]
        return [_panel("By kind", KINDS, ranks), _panel("In all", ("all kinds", "peak"), totals)]


def _counted(kinds: Mapping[str, int]) -> int:
    return sum(kinds[kind] for kind in KINDS)


def _panel(heading: str, kinds: Sequence[str], ranks: Sequence[Mapping[str, int]]) -> Panel:
    def bar(rank: int, kind: str) -> Bar:
        size = ranks[rank][kind]
        tip = f"{_LABELS.get(kind, kind)} of rank {rank}\n{size:,} bytes"
        return Bar(size, style.size(size), style.rank_colour(rank), tip)

    groups = [(_LABELS.get(kind, kind), [bar(rank, kind) for rank in range(len(ranks))]) for kind in kinds]
    alt = f"Bars of each rank's memory: {bars.described(groups)}"
    return Panel(heading, alt, partial(bars.draw, groups), bars.height(groups))
