"""What fills each rank's memory, and the most that it used."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from lorakit.runs.folder import RunFolder
from lorakit.views import style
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

    def height(self, **choices: Any) -> float:
        return 1.55 + self._panel_height()

    def draw(self, figure: Figure, **choices: Any) -> None:
        ranks, height = self._ranks[:_MOST_RANKS], self._panel_height()
        style.legend(figure, 0.2, 0.5, style.rank_entries(len(ranks)))
        _draw_bars(figure, (1.4, 1.05, 4.5, height - 0.1), "By kind", KINDS, ranks)
        totals = [{"all kinds": _counted(kinds), "peak": kinds["peak"]} for kinds in ranks]
        _draw_bars(figure, (7.3, 1.05, 2.4, height - 0.1), "In all", ("all kinds", "peak"), totals)

    def _panel_height(self) -> float:
        return len(KINDS) * (0.15 * max(2, min(len(self._ranks), _MOST_RANKS)) + 0.12)


def _counted(kinds: Mapping[str, int]) -> int:
    return sum(kinds[kind] for kind in KINDS)


def _draw_bars(
    figure: Figure, box: Sequence[float], title: str, kinds: Sequence[str], ranks: Sequence[Mapping[str, int]]
) -> None:
    most = max(sizes[kind] for sizes in ranks for kind in kinds)
    unit, unit_name = style.byte_unit(most)
    axes = style.panel(figure, box, title, unit_name)
    axes.grid(False)
    thickness = min(0.8 / len(ranks), 0.2 * len(kinds) / box[3])
    for rank, sizes in enumerate(ranks):
        places = [row + (rank - (len(ranks) - 1) / 2) * thickness for row in range(len(kinds))]
        lengths = [sizes[kind] / unit for kind in kinds]
        axes.barh(places, lengths, thickness * 0.9, color=style.rank_colour(rank))
        for place, length, kind in zip(places, lengths, kinds, strict=True):
            axes.text(length, place, f" {style.size(sizes[kind])}", va="center", size=8.5, color=style.INK)
    axes.set_yticks(range(len(kinds)), [_LABELS.get(kind, kind) for kind in kinds])
    axes.set(xlim=(0, max(most, 1) / unit * box[2] / (box[2] - 0.6)), ylim=(len(kinds) - 0.5, -0.5))
