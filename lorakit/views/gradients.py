"""Each rank's own gradient before the sync, and the common one after it."""

import base64
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from lorakit.errors import some
from lorakit.runs.folder import RunFolder
from lorakit.runs.logs import Log
from lorakit.views import style
from lorakit.views.controls import Control
from lorakit.views.grid import LayerGrid
from lorakit.views.tables import NO_STEPS
from lorakit.views.view import View

_ALL = "whole model"
_NUMBERS = ("local_norm", "synced_norm", "cosine")
_NOISE_SAMPLES = 10


class Gradients(View):
    """Norms, agreement and values of the ranks' gradients. Choose with `step=` and `name=`."""

    def __init__(self, folder: RunFolder) -> None:
        rows = folder.rows("gradients")
        self._folder = folder
        self._names = rows[-1]["names"] if rows else []
        self._rows = {row["step"]: row | {key: np.array(row[key], float) for key in _NUMBERS} for row in rows}
        self.nothing = "" if rows else NO_STEPS

    def table(self) -> pd.DataFrame:
        tables = []
        for step, row in self._rows.items():
            ranks, tensors = row["cosine"].shape
            keys = {
                "step": step,
                "name": np.repeat(row["names"], ranks),
                "rank": np.tile(range(ranks), tensors),
            }
            tables.append(pd.DataFrame(keys | {key: row[key].T.ravel() for key in _NUMBERS}))
        empty = pd.DataFrame(columns=["step", "name", "rank", *_NUMBERS])
        return pd.concat(tables, ignore_index=True) if tables else empty

    def controls(self) -> list[Control]:
        steps = [step for step, row in self._rows.items() if row["names"] == self._names]
        return [Control("step", steps, steps[-1], "slider"), Control("name", [_ALL, *self._names], _ALL)]

    def values(self, step: int, name: str) -> pd.DataFrame:
        """Up to 16 evenly spaced entries of a tensor's gradient: `synced`, and each rank's own."""
        self.choose({"step": step, "name": name})
        row = self._values.at(step)
        packed = {f"rank {rank}": text for rank, text in enumerate(row.get("local", ()))}
        packed |= {"synced": row["synced"]} if row else {}
        tables = {key: np.frombuffer(base64.b64decode(text), "<f4") for key, text in packed.items()}
        index = self._names.index(name)
        table = pd.DataFrame({key: flat.reshape(len(self._names), -1)[index] for key, flat in tables.items()})
        return table.dropna(how="all")

    def noise_scale(self, step: int | None = None) -> float:
        """The batch size, as a multiple of the run's, at which noise and signal in a gradient are equal.

        It is the simple noise scale of McCandlish et al. (arXiv 1812.06162), from the ten samples up to
        `step`: infinite if they show no signal, and NaN with a single data rank.
        """
        noise = signal = 0.0
        for row in [row for at, row in self._rows.items() if step is None or at <= step][-_NOISE_SAMPLES:]:
            data_ranks = len(row["cosine"]) // row["tensor"]
            tensors = _comparable(row)
            small = np.sum(row["local_norm"][:, tensors] ** 2) / data_ranks
            big = np.sum(row["synced_norm"][0, tensors] ** 2)
            if data_ranks > 1 and np.isfinite(small + big):
                noise, signal = noise + max(small - big, 0), signal + data_ranks * big - small
        return noise / signal if signal > 0 else np.inf if noise else np.nan

    def title(self, **choices: Any) -> str:
        step, row = choices["step"], self._rows[choices["step"]]
        _, synced, cosine = self._summary(row, choices["name"])
        if row["unequal"]:
            return f"Step {step:,}: the ranks still hold different gradients after the sync"
        if len(cosine) == 1:
            return f"Step {step:,}: one rank, so there is nothing to sync; the norm is {style.number(synced)}"
        if not np.isfinite(cosine).any():
            return f"Step {step:,}: no rank has a gradient here that is finite and not zero"
        mean = np.mean(cosine[np.isfinite(cosine)])
        return f"Step {step:,}: the ranks' own gradients agree with the synced one at cosine {mean:.2f}"

    def notes(self, **choices: Any) -> list[str]:
        row, notes = self._rows[choices["step"]], []

        def listed(tensors: Any) -> str:
            which = some([row["names"][index] for index in sorted(tensors)], 2)
            return f"{style.counted(len(tensors), 'tensor')} ({which})"

        if row["unequal"]:
            notes.append(
                f"Warning: replicas differ after the sync in {listed(row['unequal'])}, so the ranks will "
                "drift apart. Add adapters before parallelizing, and sync gradients before the optimizer."
            )
        if len(broken := np.flatnonzero(~np.isfinite(row["synced_norm"]).all(0))):
            notes.append(f"Warning: the gradient is not finite in {listed(broken)}.")
        unused = set.intersection(*map(set, row["missing"]))
        if unused:
            notes.append(f"Warning: no rank had a gradient for {listed(unused)}.")
        lacking = [(rank, set(missing) - unused) for rank, missing in enumerate(row["missing"])]
        for rank, tensors in [pair for pair in lacking if pair[1]][:4]:
            notes.append(f"Warning: rank {rank} had no gradient for {listed(tensors)}, and counts as zero.")
        notes += self._scale_note(row) + self._noise_note(choices["step"])
        if row["tensor"] > 1:
            notes.append("Under tensor parallelism a rank's own gradient is that of its part of the layer.")
        if row["trainable"] > len(row["names"]):
            notes.append(
                f"To save memory, {len(row['names'])} of {row['trainable']} trainable tensors are watched."
            )
        return notes

    def height(self, **choices: Any) -> float:
        return 4.15 + self._grid.height

    def draw(self, figure: Figure, **choices: Any) -> None:
        step, name, row = choices["step"], choices["name"], self._rows[choices["step"]]
        ranks = len(row["cosine"])
        entries = style.rank_entries(ranks, markers=True)
        style.legend(figure, 0.2, 0.5, [*entries, style.line_entry("synced", style.INK, linewidth=2)])
        self._draw_history(figure, step, name)
        chosen = None if name == _ALL else self._names.index(name)
        if ranks == 1:
            self._grid.draw(figure, 3.65, "Norm in each tensor", row["synced_norm"][0], chosen)
        else:
            cosines = np.ma.masked_invalid(row["cosine"]).mean(0).filled(np.nan)
            title = "Agreement in each tensor: mean cosine"
            self._grid.draw(figure, 3.65, title, cosines, chosen, limits=(0, 1))
        largest = self._names[int(np.argmax(np.nan_to_num(row["synced_norm"][0])))]
        self._draw_values(figure, step, largest if name == _ALL else name)

    @cached_property
    def _grid(self) -> LayerGrid:
        return LayerGrid(self._names)

    @cached_property
    def _values(self) -> Log:
        return self._folder.log("values")

    def _summary(self, row: dict[str, Any], name: str) -> tuple[np.ndarray, float, np.ndarray]:
        """Each rank's norm, the synced norm and each rank's cosine, of one tensor or of all as one vector."""
        local, synced, cosine = (row[key] for key in _NUMBERS)
        if name != _ALL:
            index = row["names"].index(name)
            return local[:, index], synced[0, index], cosine[:, index]
        matching = np.array(row.get("part_norm", synced))
        with np.errstate(all="ignore"):
            norms = np.linalg.norm(local, axis=1)
            dots = np.nansum(cosine * local * matching, axis=1)
            return norms, float(np.linalg.norm(synced[0])), dots / (norms * np.linalg.norm(matching, axis=1))

    def _draw_history(self, figure: Figure, step: int, name: str) -> None:
        steps = self.controls()[0].options
        local, synced, cosine = zip(*(self._summary(self._rows[at], name) for at in steps), strict=True)
        norms = style.panel(
            figure, (0.85, 1.15, 4.1, 1.6), f"Norm: {style.shorten(name, 40)}", "step", "L2 norm"
        )
        cosines = style.panel(
            figure, (6.3, 1.15, 3.4, 1.6), "Agreement with the synced gradient", "step", "cosine"
        )
        for axes, series in ((norms, local), (cosines, cosine)):
            for rank in range(min(8, max(map(len, series)))):
                points = [each[rank] if rank < len(each) else np.nan for each in series]
                look = {"color": style.rank_colour(rank), "marker": style.rank_marker(rank)}
                axes.plot(steps, points, linewidth=1, markersize=3, **look)  # type: ignore[arg-type]
            axes.axvline(step, color=style.FAINT, linewidth=1, linestyle=":")
        norms.plot(steps, synced, color=style.INK, linewidth=1.6, marker="_")
        norms.set_ylim(bottom=0)
        if max(synced) > 30 * min(synced) > 0:
            norms.autoscale(axis="y")
            style.logarithmic(norms, synced)
        cosines.set_ylim(min(0, np.nan_to_num(np.concatenate(cosine)).min()) - 0.05, 1.05)

    def _draw_values(self, figure: Figure, step: int, name: str) -> None:
        values = self.values(step, name)
        title = f"Values: {style.shorten(name, 31)}"
        axes = style.panel(
            figure, (6.3, 3.65, 3.4, self._grid.height), title, "evenly spaced entries", "gradient"
        )
        axes.set_xticks([])
        if "synced" in values:
            axes.vlines(values.index, 0, values["synced"], color="#d0d3d8", linewidth=9)
            axes.hlines(
                values["synced"], values.index - 0.4, values.index + 0.4, color=style.INK, linewidth=2
            )
            for rank, column in enumerate(values.columns[:-1]):
                look = {"color": style.rank_colour(rank), "marker": style.rank_marker(rank)}
                # Hollow, so that ranks with equal values all show.
                axes.plot(values[column], linestyle="", markersize=5, fillstyle="none", **look)  # type: ignore[arg-type]

    def _scale_note(self, row: dict[str, Any]) -> list[str]:
        local, synced, cosine = (row[key] for key in _NUMBERS)
        with np.errstate(all="ignore"):
            ratio = np.sum(synced**2) / np.nansum(cosine * local * synced)
        if row["tensor"] > 1 or row["unequal"] or not np.isfinite(ratio) or abs(ratio - 1) < 0.05:
            return []
        return [
            f"Warning: the synced gradient is {style.number(ratio)} times the mean of the ranks' own. "
            "It was summed instead of averaged, or scaled by something other than lorakit."
        ]

    def _noise_note(self, step: int) -> list[str]:
        scale, row = self.noise_scale(step), self._rows[step]
        if np.isnan(scale) or row["unequal"] or self._scale_note(row):
            return []
        if scale < 1e-5:
            return ["Warning: every data rank had the same gradient, so they probably got the same batch."]
        if scale > 100:
            return ["Gradient noise scale: over 100 batches. Noise dominates, so a larger batch should help."]
        batch = (self._folder.info().get("experiment") or {}).get("batch_size")
        examples = f", or {style.counted(round(scale * batch), 'example')}" if isinstance(batch, int) else ""
        hint = "the batch size is about right"
        if not 0.5 < scale < 2:
            hint = "a larger batch should need fewer steps" if scale > 1 else "a smaller batch may do as well"
        size = f"roughly {style.number(scale, digits=2)} times the batch{examples}"
        return [f"Gradient noise scale: {size}. At this stage {hint}."]


def _comparable(row: dict[str, Any]) -> Any:
    """The tensors whose own norms add up to those of the data ranks: in a tensor group, the split ones."""
    return row["split"] if row["tensor"] > 1 else slice(None)
