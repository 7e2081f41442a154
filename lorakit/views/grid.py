"""A number for each layer of a model, as a map: a row per kind of layer, a column per block."""

from collections.abc import Sequence

import numpy as np
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from lorakit.views import names, style

_MOST_ROWS = 16
_LABELS = 2.15  # Inches.
# From light to dark, so it reads without colour vision, in a hue that none of the first ranks has.
_SHADES = LinearSegmentedColormap.from_list("shades", ["#f1eef8", "#b7a6dc", "#6a4fb0", "#1f0f4d"])


class LayerGrid:
    def __init__(self, layers: Sequence[str]) -> None:
        folded = [names.fold(layer) for layer in layers]
        kinds = list(dict.fromkeys(kind for kind, _ in folded))
        self._blocks = sorted({block for _, block in folded if block is not None}) or [0]
        # Rows beyond the limit share the last one, and show their mean.
        rows = {kind: min(row, _MOST_ROWS - 1) for row, kind in enumerate(kinds)}
        columns = {block: column for column, block in enumerate(self._blocks)}
        self._cells = [(rows[kind], columns[block] if block is not None else 0) for kind, block in folded]
        self._labels = names.brief(kinds)
        if len(kinds) > _MOST_ROWS:
            self._labels[_MOST_ROWS - 1 :] = ["all the others"]
        self.height = max(1.7, 0.16 * len(self._labels))

    def draw(
        self,
        figure: Figure,
        top: float,
        title: str,
        values: np.ndarray,
        chosen: int | None,
        limits: tuple[float, float] | None = None,
    ) -> None:
        """Fill the left half of the figure from `top` down, and frame the layer numbered `chosen`."""
        shape, is_known = (len(self._labels), len(self._blocks)), np.isfinite(values)
        sums, counts = np.zeros(shape), np.zeros(shape)
        cells = tuple(np.array(self._cells)[is_known].T)
        np.add.at(sums, cells, values[is_known])
        np.add.at(counts, cells, 1)
        means = np.ma.masked_where(counts == 0, sums / np.maximum(counts, 1))
        low, high = limits or (0, float(means.filled(0).max()) or 1)
        colours = _SHADES.with_extremes(bad=style.PAPER)
        style.write(figure, 0.2, top - 0.1, title, size=10.5, weight="bold", va="baseline")
        axes = style.panel(figure, (_LABELS, top, 2.6, self.height), x="block" if shape[1] > 1 else "")
        axes.grid(False)
        axes.spines[:].set_visible(False)
        axes.pcolormesh(means, cmap=colours, vmin=low, vmax=high)
        ticks = range(0, shape[1], -(-shape[1] // 6)) if shape[1] > 1 else []
        axes.set_xticks([tick + 0.5 for tick in ticks], [str(self._blocks[tick]) for tick in ticks])
        axes.set(yticks=[], ylim=(shape[0], 0))
        for row, label in enumerate(self._labels):
            middle = top + (row + 0.5) / shape[0] * self.height
            style.write(
                figure, _LABELS - 0.06, middle, style.shorten(label, 30), size=8.5, ha="right", va="center"
            )
        if chosen is not None:
            row, column = self._cells[chosen]
            axes.add_patch(
                Rectangle((column, row), 1, 1, fill=False, edgecolor="#e8112d", linewidth=2, clip_on=False)
            )
        band = self.height / 48
        style.fill(
            figure, [(_LABELS + 2.68, top + at * band, 0.1, band, colours(1 - at / 47)) for at in range(48)]
        )
        for share, align in ((0, "bottom"), (0.5, "center"), (1, "top")):
            label = style.number(low + share * (high - low), digits=2)
            style.write(figure, _LABELS + 2.83, top + (1 - share) * self.height, label, size=8.5, va=align)
