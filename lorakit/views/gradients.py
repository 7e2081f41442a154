"""The gradients view: each rank's own gradient before the sync, and the common one after it."""

import base64
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import FigureBase

from lorakit.errors import some
from lorakit.storage.folder import RunFolder
from lorakit.views import curves, drawing, style, tables
from lorakit.views.drawing import Box, Boxes, Key, Panel, Table
from lorakit.views.grid import WHOLE_MODEL, Scores, TensorView

_NUMBERS = ("local_norm", "synced_norm", "cosine")
_NOISE_SAMPLES = 10


class Gradients(TensorView):
    """Norms, agreement and values of the ranks' gradients. Choose with `step=` and `name=`."""

    def __init__(self, folder: RunFolder) -> None:
        super().__init__([_as_arrays(row) for row in folder.rows("gradients")])
        self._values = tables.FrozenLog(folder.log("values").file)
        self._batch = (tables.info(folder).get("experiment") or {}).get("batch_size")
        self.empty_message = "" if self._rows else tables.why_empty(folder, "gradients")

    def table(self) -> pd.DataFrame:
        return self._long_table(_NUMBERS)

    def values(self, step: int, name: str) -> pd.DataFrame:
        """Return up to 16 evenly spaced entries of a tensor's gradient: `synced`, and each rank's own."""
        self.choose({"step": step, "name": name})
        row = self._values.at(step)
        packed = {f"rank {rank}": text for rank, text in enumerate(row.get("local", ()))}
        packed |= {"synced": row["synced"]} if row else {}
        arrays = {key: np.frombuffer(base64.b64decode(text), "<f4") for key, text in packed.items()}
        index = self._names.index(name)
        table = pd.DataFrame({key: flat.reshape(len(self._names), -1)[index] for key, flat in arrays.items()})
        return table.dropna(how="all")

    def noise_scale(self, step: int | None = None) -> float:
        """Return the batch size at which a gradient is half noise, as a multiple of the run's.

        It is the simple noise scale of McCandlish et al. (arXiv 1812.06162), from the ten samples up to
        `step`: infinite if they show no signal, and NaN with a single data rank.
        """
        noise = signal = 0.0
        for row in [row for at, row in self._rows.items() if step is None or at <= step][-_NOISE_SAMPLES:]:
            data_ranks = _data_ranks(row)
            tensors = _comparable(row)
            small = np.sum(row["local_norm"][:, tensors] ** 2) / data_ranks
            big = np.sum(row["synced_norm"][0, tensors] ** 2)
            if data_ranks > 1 and np.isfinite(small + big):
                noise, signal = noise + max(small - big, 0), signal + data_ranks * big - small
        if signal > 0:
            return noise / signal
        return np.inf if noise else np.nan

    def title(self, **choices: Any) -> str:
        step, row = choices["step"], self._rows[choices["step"]]
        _, synced, cosine = self._summary(row, choices["name"])
        if row["unequal"]:
            return f"Step {step:,}: the ranks still hold different gradients after the sync"
        if len(cosine) == 1:
            return f"Step {step:,}: one rank, so there is nothing to sync; the norm is {style.number(synced)}"
        if not np.isfinite(synced):
            return f"Step {step:,}: the gradient is not finite"
        if _data_ranks(row) == 1:
            return f"Step {step:,}: one data rank, so nothing is averaged; the norm is {style.number(synced)}"
        if not np.isfinite(cosine).any():
            return f"Step {step:,}: agreement is undefined here; the norm is {style.number(synced)}"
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
        if broken := _not_finite(row):
            notes.append(f"Warning: the gradient is not finite in {listed(broken)}.")
        unused = set.intersection(*map(set, row["missing"]))
        if unused:
            notes.append(f"Warning: no rank had a gradient for {listed(unused)}.")
        lacking = [(rank, set(missing) - unused) for rank, missing in enumerate(row["missing"])]
        for rank, tensors in [pair for pair in lacking if pair[1]][:4]:
            notes.append(f"Warning: rank {rank} had no gradient for {listed(tensors)}, and counts as zero.")
        notes += self._scale_note(row)
        heading = "Least agreement" if _data_ranks(row) > 1 else "Largest gradients"
        scores = self._scores(choices["step"])
        notes += filter(None, [self._grid.describe_worst("Worst" if scores.faults else heading, scores)])
        notes += self._noise_note(choices["step"])
        if row["tensor"] > 1:
            notes.append(
                "Under tensor parallelism a rank has a slice of each split tensor's gradient. For the other "
                "tensors it may have only a partial sum, so their agreement is undefined."
            )
        if row["trainable"] > len(row["names"]):
            notes.append(
                f"To save memory, {len(row['names'])} of {row['trainable']} trainable tensors are watched."
            )
        return notes

    def key(self, **choices: Any) -> list[Key]:
        ranks = drawing.rank_key(len(self._rows[choices["step"]]["cosine"]), markers=True)
        return [*ranks, Key("synced", style.INK, "", "-")]

    def panels(self, **choices: Any) -> list[Panel | Table]:
        step, name, row = choices["step"], choices["name"], self._rows[choices["step"]]
        steps, scores = self._steps, self._scores(step)
        local, synced, cosine = zip(*(self._summary(self._rows[at], name) for at in steps), strict=True)
        now, short = steps.index(step), style.shorten(name, 44)
        alt = f"Norms by step. At step {step:,} the ranks' own are {style.spread(local[now])}"
        alt += f", and the synced one is {style.number(synced[now])}."
        norms = Panel(f"Norm: {short}", alt, partial(_draw_norms, steps, local, synced, step))
        heading = "Agreement with the synced gradient"
        if _data_ranks(row) == 1:
            agreement = Panel(heading, "With one data rank there is no other gradient to agree with.")
        elif not np.isfinite(np.concatenate(cosine)).any():
            why = "the ranks have no common gradient" if row["unequal"] else "see the notes below"
            agreement = Panel(heading, f"It is undefined at every sampled step: {why}.")
        else:
            alt = f"Each rank's cosine by step. At step {step:,}: {style.spread(cosine[now])}."
            agreement = Panel(heading, alt, partial(_draw_cosines, steps, cosine, step))
        heading = "Mean cosine in each tensor" if _data_ranks(row) > 1 else "Norm in each tensor"
        shown = self._names[next(iter(scores.worst()), 0)] if name == WHOLE_MODEL else name
        values = self.values(step, shown)
        alt = f"{len(values)} entries of the gradient of {shown}, on each rank and synced."
        height = max(1.45, self._grid.height)
        return [
            norms,
            agreement,
            self._grid.panel(heading, scores, name),
            Panel(f"Values: {style.shorten(shown, 44)}", alt, partial(_draw_values, values), height),
        ]

    def _scores(self, step: int) -> Scores:
        row = self._rows[step]
        faults = dict.fromkeys(_not_finite(row), "not finite")
        for index in row["unequal"]:
            faults.setdefault(index, "differs after the sync")
        for rank, missing in enumerate(row["missing"]):
            for index in missing:
                faults.setdefault(index, f"no gradient on rank {rank}")
        if _data_ranks(row) == 1:
            return Scores(row["synced_norm"][0], "norm {}", faults=faults)
        cosines = np.ma.masked_invalid(row["cosine"]).mean(0).filled(np.nan)
        return Scores(cosines, "cosine {}", low_is_worst=True, min_span=0.05, faults=faults)

    def _summary(self, row: dict[str, Any], name: str) -> tuple[np.ndarray, float, np.ndarray]:
        """Return each rank's norm, the synced norm and each rank's cosine, for a tensor or the model."""
        local, synced, cosine = (row[key] for key in _NUMBERS)
        if name != WHOLE_MODEL:
            index = row["names"].index(name)
            return local[:, index], synced[0, index], cosine[:, index]
        whole = float(np.linalg.norm(synced[0]))
        matching, local = row["part_norm"][:, _comparable(row)], local[:, _comparable(row)]
        with np.errstate(all="ignore"):
            norms = np.linalg.norm(local, axis=1)
            dots = np.nansum(cosine[:, _comparable(row)] * local * matching, axis=1)
            cosines = dots / (norms * np.linalg.norm(matching, axis=1))
        return norms, whole, cosines * np.nan if row["unequal"] else cosines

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
        if np.isnan(scale) or _not_finite(row) or row["unequal"] or self._scale_note(row):
            return []
        if scale < 1e-5:
            return ["Warning: every data rank had the same gradient, so they probably got the same batch."]
        if scale > 100:
            return ["Gradient noise scale: over 100 batches. Noise dominates, so a larger batch should help."]
        batch = self._batch
        examples = f", or {style.counted(round(scale * batch), 'example')}" if isinstance(batch, int) else ""
        hint = "the batch size is about right"
        if not 0.5 < scale < 2:
            hint = "a larger batch should need fewer steps" if scale > 1 else "a smaller batch may do as well"
        size = f"roughly {style.number(scale, digits=2)} times the batch{examples}"
        return [f"Gradient noise scale: {size}. At this stage {hint}."]


def _as_arrays(row: dict[str, Any]) -> dict[str, Any]:
    """Convert a log row to arrays, and set the cosines that have no meaning to NaN."""
    row = row | {key: np.array(row[key], float) for key in _NUMBERS}
    row["part_norm"] = np.array(row.get("part_norm", row["synced_norm"]))
    # Under tensor parallelism, a rank's gradient of an unsplit tensor may be only a partial sum.
    unsplit = sorted(set(range(len(row["names"]))) - set(row["split"])) if row["tensor"] > 1 else []
    # A rank that never synced would be compared with itself.
    row["cosine"][:, unsplit + row["unequal"]] = np.nan
    return row


def _data_ranks(row: dict[str, Any]) -> int:
    return len(row["cosine"]) // row["tensor"]


def _not_finite(row: dict[str, Any]) -> list[int]:
    return np.flatnonzero(~np.isfinite(row["synced_norm"]).all(0)).tolist()


def _comparable(row: dict[str, Any]) -> Any:
    """Index the tensors that can be compared across ranks. Under tensor parallelism, only split ones can."""
    return row["split"] if row["tensor"] > 1 else slice(None)


def _draw_norms(steps: Any, local: Any, synced: Any, step: int, figure: FigureBase) -> None:
    axes = drawing.axes(figure, "step", "L2 norm")
    curves.plot_ranks(axes, steps, local, step)
    axes.plot(steps, synced, color=style.INK, linewidth=1.6, marker="_" if len(steps) < 3 else "")
    drawing.logarithmic(axes, synced)
    if axes.get_yscale() == "linear":
        axes.set_ylim(0, axes.get_ylim()[1] * 1.04)


def _draw_cosines(steps: Any, cosines: Any, step: int, figure: FigureBase) -> None:
    axes = drawing.axes(figure, "step", "cosine")
    curves.plot_ranks(axes, steps, cosines, step)
    axes.set_ylim(min(0, np.nan_to_num(np.concatenate(cosines)).min()) - 0.05, 1.05)


def _draw_values(values: pd.DataFrame, figure: FigureBase) -> None:
    axes = drawing.axes(figure, "evenly spaced entries", "gradient")
    axes.set_xticks([])
    if "synced" not in values:
        return
    synced = values["synced"][np.isfinite(values["synced"])]
    bars = [
        Box(at - 0.3, 0, 0.6, value, style.tint(style.GREY, 0.35), f"synced: {style.number(value)}")
        for at, value in synced.items()
    ]
    axes.add_artist(Boxes(bars, axes.transData))
    axes.hlines(synced, synced.index - 0.4, synced.index + 0.4, color=style.INK, linewidth=2)
    axes.update_datalim([(0, 0)])
    for key, column in zip(drawing.rank_key(len(values.columns) - 1, markers=True), values, strict=False):
        # Hollow markers stay visible where ranks have equal values.
        curves.plot(axes, values.index, values[column], key, markersize=5, fillstyle="none", markevery=None)
