"""What the adapters learnt: how much they changed each layer, and how much of their rank they use."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import FigureBase

from lorakit.formats.spectra import Spectrum
from lorakit.views import drawing, style
from lorakit.views.drawing import Box, Boxes, Control, Key, Panel, Table
from lorakit.views.grid import LayerGrid, MapView, Scores, short_name

_KEPT = 0.95  # The share of the squared norm that a smaller rank must keep.


class Updates(MapView):
    """A row per adapted layer: `name, norm, relative, effective_rank`. Choose a layer with `name=`."""

    def __init__(self, spectra: Mapping[str, Spectrum]) -> None:
        self._values = {name: np.array(spectrum.values) for name, spectrum in spectra.items()}
        self._base_norms = [spectrum.base_norm for spectrum in spectra.values()]
        self._grid = LayerGrid(list(spectra))
        if not spectra:
            self.empty_message = "This run has no LoRA adapters, so it has no low-rank updates to show."
        elif not self.data["norm"].any():
            self.empty_message = "The adapters are still zero: they have not changed the model."

    def table(self) -> pd.DataFrame:
        norms = pd.Series([np.linalg.norm(values) for values in self._values.values()], dtype=float)
        ranks = [_effective_rank(values) for values in self._values.values()]
        columns = {"norm": norms, "relative": norms / self._base_norms, "effective_rank": ranks}
        return pd.DataFrame({"name": list(self._values)} | columns)

    def singular_values(self, name: str) -> np.ndarray:
        """Return the singular values of a layer's update, `scale B A`, largest first."""
        return self._values[self.choose({"name": name})["name"]].copy()

    def controls(self) -> list[Control]:
        names = list(self._values)
        return [Control("name", names, names[next(iter(self._sizes().worst()), 0)])]

    def title(self, **choices: Any) -> str:
        typical, most = (style.number(100 * self.data["relative"].agg(how), 2) for how in ("median", "max"))
        return f"The adapters changed the median layer by {typical}% of its norm, and none by over {most}%"

    def notes(self, **choices: Any) -> list[str]:
        return [self._advice()]

    def panels(self, **choices: Any) -> list[Panel | Table]:
        name = choices["name"]
        values = self._values[name]
        ranks = Scores(self.data["effective_rank"].to_numpy(float), "effective rank", is_ranked=False)
        alt = f"The {len(values)} singular values of the update of {name}: {style.spread(values)}."
        key = [Key(f"{_KEPT:.0%} of the squared norm", style.INDIGO), Key("the rest", style.GREY)]
        heading = f"Singular values of {short_name(name)}"
        return [
            self._grid.panel("Size of each update, as a share of its weight's norm", self._sizes(), name),
            self._grid.panel("Effective rank of each update", ranks, name),
            Panel(heading, alt, partial(_draw_values, values), key=key, wide=True, gutter=0.7),
            *self._worst(**choices),
        ]

    def _worst(self, **choices: Any) -> list[Table]:
        return self._grid.worst("Layers that changed most", self._sizes(), choices["name"])

    def _sizes(self) -> Scores:
        faults = dict.fromkeys(np.flatnonzero(self.data["norm"].isna()).tolist(), "not finite")
        return Scores(100 * self.data["relative"].to_numpy(float), "size of the update", "%", faults=faults)

    def _advice(self) -> str:
        rank = max(map(len, self._values.values()))
        squares = sum(np.pad(values**2, (0, rank - len(values))) for values in self._values.values())
        if not np.isfinite(squares).all():
            return "Warning: some adapters are not finite."
        needed = _rank_needed(np.sqrt(squares))
        kept = f"{_KEPT:.0%} of the updates' squared norm"
        if needed > 0.75 * rank:
            return (
                f"It takes rank {needed} of {rank} to keep {kept}, so a smaller rank would lose some of it."
            )
        return (
            f"Rank {needed} of {rank} keeps {kept}, so a smaller rank may do. To see, export with "
            f"rank={needed} or train with it, and evaluate."
        )


def _effective_rank(values: np.ndarray) -> float:
    """Return the exponential of the entropy of the normalised singular values, or 0 for a zero update."""
    if not values.sum() > 0:
        return 0.0 if values.sum() == 0 else math.nan
    shares = values[values > 0] / values.sum()
    return math.exp(-(shares * np.log(shares)).sum())


def _rank_needed(values: np.ndarray) -> int:
    return int(np.searchsorted(np.cumsum(values**2), _KEPT * np.sum(values**2))) + 1


def _draw_values(values: np.ndarray, figure: FigureBase) -> None:
    axes, values = drawing.axes(figure, "direction, strongest first", "singular value"), np.nan_to_num(values)
    needed = _rank_needed(values)
    bars = []
    for at, value in enumerate(values, 1):
        colour = style.INDIGO if at <= needed else style.GREY
        bars.append(Box(at - 0.4, 0, 0.8, value, colour, f"{at}: {style.number(value)}"))
    axes.add_artist(Boxes(bars, axes.transData))
    axes.set(xlim=(0.4, len(values) + 0.6), ylim=(0, 1.08 * values.max() or 1))
    axes.set_xticks(range(1, len(values) + 1, math.ceil(len(values) / 16)))
