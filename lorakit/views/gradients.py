"""The gradients view: each rank's own gradient before the sync, and the common one after it."""

import base64
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import FigureBase

from lorakit.errors import some
from lorakit.storage.folder import RunFolder
from lorakit.views import curves, drawing, style, tables
from lorakit.views.drawing import Box, Boxes, Key, Panel, Table
from lorakit.views.grid import WHOLE_MODEL, LayerGrid, Scores, TensorView, short_name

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
        if not np.isfinite(synced):
            return f"Step {step:,}: the gradient is not finite"
        if not np.isfinite(cosine).any():
            return f"Step {step:,}: the gradient's norm is {style.number(synced)}"
        return (
            f"Step {step:,}: the ranks' own gradients agree with the synced one at cosine {_mean(cosine):.2f}"
        )

    def notes(self, **choices: Any) -> list[str]:
        row, notes = self._rows[choices["step"]], []

        def listed(tensors: Any) -> str:
            which = some([row["names"][index] for index in sorted(tensors)], 2)
            return f"{style.counted(len(tensors), 'tensor')} ({which})"

        if row["unequal"]:
            notes.append(
                f"Warning: replicas differ after the sync in {listed(row['unequal'])}, so the ranks will "
                "drift apart. Add adapters before parallelizing, call DDP's wrapper and not the model inside "
                "it, and sync gradients before the optimizer."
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
        notes += self._reading_note(row)
        notes += self._noise_note(choices["step"])
        if row["trainable"] > len(row["names"]):
            notes.append(
                f"To save memory, {len(row['names'])} of {row['trainable']} trainable tensors are watched."
            )
        return notes

    def key(self, **choices: Any) -> list[Key]:
        return [*self._rank_key, Key("synced", style.INK, "", "-")] if self._rank_key else []

    def panels(self, **choices: Any) -> list[Panel | Table]:
        step, name, row = choices["step"], choices["name"], self._rows[choices["step"]]
        steps, scores = self._steps, self._scores(step)
        local, synced, cosine = zip(*(self._summary(self._rows[at], name) for at in steps), strict=True)
        now, is_averaged = steps.index(step), _data_ranks(row) > 1
        what = (
            "the split tensors"
            if name == WHOLE_MODEL and is_averaged and row["tensor"] > 1
            else short_name(name)
        )
        alt = f"Norms by step. At step {step:,} the ranks' own are {style.spread(local[now])}"
        alt += f", and the synced one is {style.number(synced[now])}."
        has_agreement = np.isfinite(np.concatenate(cosine)).any()
        draw = partial(self._draw_norms, local, synced, step)
        panels = [Panel(f"Gradient norm of {what}", alt, draw, wide=not has_agreement, gutter=0.7)]
        if has_agreement:
            alt = f"Each rank's cosine by step. At step {step:,}: {style.spread(cosine[now])}."
            draw = partial(self._draw_cosines, cosine, step)
            panels.append(Panel("Agreement with the synced gradient", alt, draw, gutter=0.7))
        shown = self._names[next(iter(scores.worst()), 0)] if name == WHOLE_MODEL else name
        values = self._values_by_data_rank(step, shown)
        alt = f"{len(values)} entries of the gradient of {shown}, on each rank and synced."
        heading, height = (
            f"{len(values)} entries of {short_name(shown)}",
            min(max(1.45, self._grid.height), 2.6),
        )
        return [
            *panels,
            self._grid.panel(f"{scores.measure.capitalize()} in each tensor", scores, name),
            Panel(heading, alt, partial(self._draw_values, values), height, gutter=0.7),
            *self._worst(**choices),
        ]

    def _worst(self, **choices: Any) -> list[Table]:
        row, scores = self._rows[choices["step"]], self._scores(choices["step"])
        _, synced, cosine = self._summary(row, WHOLE_MODEL)
        heading, whole = "Tensors with the largest gradients", synced
        if _data_ranks(row) > 1:
            heading, whole = "Tensors on which the ranks agree least", _mean(cosine)
        return self._grid.worst(
            "The worst tensors" if scores.faults else heading, scores, choices["name"], whole
        )

    @cached_property
    def _grid(self) -> LayerGrid:
        """The map leaves out the tensors that have nothing to show at any step."""
        shown: set[int] = set()
        for row in map(self._rows.__getitem__, self._steps):
            shown.update(_faults(row), np.arange(len(self._names))[_comparable(row)].tolist())
        return LayerGrid(self._names, set(range(len(self._names))) - shown if shown else ())

    @cached_property
    def _rank_key(self) -> list[Key]:
        row = max(map(self._rows.__getitem__, self._steps), key=_data_ranks)
        ranks = len(row["cosine"]) if _data_ranks(row) > 1 else 0
        return drawing.rank_key(ranks, markers=True, together=row["tensor"])

    def _scores(self, step: int) -> Scores:
        row = self._rows[step]
        if _data_ranks(row) == 1:
            return Scores(row["synced_norm"][0], "gradient norm", faults=_faults(row))
        return Scores(
            _mean(row["cosine"]), "mean cosine", low_is_worst=True, min_span=0.05, faults=_faults(row)
        )

    def _summary(self, row: dict[str, Any], name: str) -> tuple[np.ndarray, float, np.ndarray]:
        """Return the data ranks' norms, the synced norm and their cosines, for a tensor or the model.

        The slices that the ranks of a tensor group hold are put together, so that all three cover the same
        entries.
        """
        comparable = np.arange(len(row["names"]))[_comparable(row)]
        tensors = comparable if name == WHOLE_MODEL else [row["names"].index(name)]
        synced = float(np.linalg.norm(row["synced_norm"][0, tensors]))
        if _data_ranks(row) == 1 or not np.isin(tensors, comparable).all():
            return np.array([np.nan]), synced, np.array([np.nan])
        local, matching, cosine = (
            row[key][:, tensors].reshape(_data_ranks(row), -1)
            for key in ("local_norm", "part_norm", "cosine")
        )
        with np.errstate(all="ignore"):
            norms = np.linalg.norm(local, axis=1)
            cosines = np.nansum(cosine * local * matching, axis=1) / (
                norms * np.linalg.norm(matching, axis=1)
            )
        return norms, synced, cosines * np.nan if np.isin(tensors, row["unequal"]).any() else cosines

    def _values_by_data_rank(self, step: int, name: str) -> pd.DataFrame:
        """Return `values` with each tensor group's slices in one column. Partial sums are left out."""
        values, row = self.values(step, name), self._rows[step]
        own = values.filter(like="rank").T
        if row["tensor"] > 1 and self._names.index(name) not in row["split"]:
            own = own.iloc[:0]
        return (
            own.groupby(np.arange(len(own)) // row["tensor"])
            .first()
            .T.join(values.filter(["synced"]), how="right")
        )

    def _reading_note(self, row: dict[str, Any]) -> list[str]:
        if len(row["cosine"]) == 1:
            return ["There is only one rank, so there is nothing to sync."]
        if _data_ranks(row) == 1:
            return [
                "The ranks compute one gradient together, from the same examples, so nothing is averaged."
            ]
        notes = []
        if not row["unequal"]:
            notes.append(
                "Each rank computes a gradient from its own examples, and the synced gradient is their "
                "mean. A cosine of 1 means that two gradients point the same way, and 0 that they are "
                "unrelated."
            )
        if not row["synced_norm"].all():
            notes.append(
                "A gradient of zero has no cosine. In the first step B is zero, so A's gradient is too."
            )
        if row["tensor"] > 1:
            notes.append(
                "The ranks of a tensor group see the same examples, so they count as one here. Only the "
                "tensors that are split between them are compared: of any other, a rank may hold just a "
                "partial sum."
            )
        return notes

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
            return ["The gradient noise scale is over 100 batches, so a larger batch should help."]
        batch = self._batch
        examples = f", or {style.counted(round(scale * batch), 'example')}" if isinstance(batch, int) else ""
        hint = "the batch size is about right"
        if not 0.5 < scale < 2:
            hint = "a larger batch should need fewer steps" if scale > 1 else "a smaller batch may do as well"
        size = f"roughly {style.number(scale, digits=2)} times the batch{examples}"
        return [f"The gradient noise scale is {size}. At this stage, {hint}."]

    def _draw_norms(self, local: Any, synced: Any, step: int, figure: FigureBase) -> None:
        axes = curves.sample_axes(figure, self._steps, step, "L2 norm")
        curves.plot_ranks(axes, local, self._rank_key)
        axes.plot(synced, color=style.INK, linewidth=1.8, marker="_" if len(synced) < 3 else "")
        drawing.logarithmic(axes, synced)
        if axes.get_yscale() == "linear":
            axes.set_ylim(0, axes.get_ylim()[1] * 1.04)

    def _draw_cosines(self, cosines: Any, step: int, figure: FigureBase) -> None:
        axes = curves.sample_axes(figure, self._steps, step, "cosine")
        curves.plot_ranks(axes, cosines, self._rank_key)
        axes.set_ylim(min(0, np.nan_to_num(np.concatenate(cosines)).min()) - 0.05, 1.05)

    def _draw_values(self, values: pd.DataFrame, figure: FigureBase) -> None:
        axes = drawing.axes(figure, "Each bar is one entry of the synced gradient.", "gradient")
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
        for key, column in zip(self._rank_key, values.columns[:-1], strict=False):
            # Hollow markers stay visible where ranks have equal values.
            curves.plot(
                axes, values.index, values[column], key, markersize=5, fillstyle="none", markevery=None
            )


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


def _faults(row: dict[str, Any]) -> dict[int, str]:
    faults = dict.fromkeys(_not_finite(row), "not finite")
    for index in row["unequal"]:
        faults.setdefault(index, "differs after the sync")
    for rank, missing in enumerate(row["missing"]):
        for index in missing:
            faults.setdefault(index, f"no gradient on rank {rank}")
    return faults


def _comparable(row: dict[str, Any]) -> Any:
    """Index the tensors that can be compared across data ranks. Of a tensor group's, only split ones can."""
    return row["split"] if row["tensor"] > 1 and _data_ranks(row) > 1 else slice(None)


def _mean(cosines: np.ndarray) -> Any:
    """Average over the ranks whose cosine is defined."""
    with np.errstate(all="ignore"):
        return np.nansum(cosines, 0) / np.isfinite(cosines).sum(0)
