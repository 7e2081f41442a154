"""Compare the one-process trace with the ranks' traces. Each failed check names its likely cause."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.linalg import norm

from lorakit.parity import causes
from lorakit.parity.causes import Evidence
from lorakit.parity.draws import differing_draws, split_draws
from lorakit.parity.trace import (
    Sketch,
    Sketches,
    Trace,
    UpdateCounts,
    compare_inputs,
    group_by_shard,
    inputs_key,
    whole_copies,
)

# With fewer elements, one tensor of rounding noise can be a multiple of another by chance.
_MIN_ELEMENTS_FOR_A_FACTOR = 4

# For each precision: the relative error that rounding can explain, and the fraction of the model's typical
# gradient or update below which a tensor may be noise. A key bias's gradient, for example, is only rounding.
_LIMITS = {"bf16": (0.1, 0.1), "fp16": (0.04, 0.1), "fp32": (2e-4, 0.01)}
# Each block adds rounding error, so bf16's tolerance grows with the square root of the depth in this range.
_SHALLOW, _DEEP = 5, 30
_LOW_PRECISION = {torch.bfloat16: "bf16", torch.float16: "fp16"}  # The less precise comes first.
_KIND_NAMES = {
    "initial": "first value",
    "gradient": "gradient",
    "clipped": "clipped gradient",
    "weight": "new value",
    "ema": "average",
}


@dataclass(frozen=True)
class Check:
    """One comparison. `error` is relative, and `cause` is empty if the check holds."""

    step: int
    kind: str
    name: str
    error: float
    tolerance: float
    cause: str = ""

    @property
    def ok(self) -> bool:
        return not self.cause

    @property
    def subject(self) -> str:
        kind = _KIND_NAMES.get(self.kind)
        return f"the {kind} of {self.name}" if kind else f"the {self.name}"


class Comparison:
    """All `checks` of the two runs. They are in causal order, so the first failure is the root cause."""

    def __init__(self, alone: Trace, ranks: Sequence[Trace], tolerance: float | None) -> None:
        self.alone, self.ranks = alone, ranks
        self.tensor_ranks = max(trace.tensor_ranks for trace in ranks)
        self.data_ranks = len(ranks) // self.tensor_ranks
        dtypes = alone.dtypes.union(*(trace.dtypes for trace in ranks))
        self.precision = next((name for dtype, name in _LOW_PRECISION.items() if dtype in dtypes), "fp32")
        usual, self.floor = _LIMITS[self.precision]
        if self.precision == "bf16":
            usual = round(usual * math.sqrt(min(max(alone.depth, _SHALLOW), _DEEP) / _SHALLOW), 2)
        self.tolerance = usual if tolerance is None else tolerance
        self.steps = [step for step in alone.steps if all(step in trace.steps for trace in ranks)]
        # If the step counts differ, draws can add up only because the datasets have different lengths.
        one_of_each_group = [t.draws for t in ranks[:: self.tensor_ranks] if t.taken == alone.taken]
        self.shares = split_draws(alone.draws, one_of_each_group) if one_of_each_group else {}
        self._differing_draws = differing_draws(alone.draws, [trace.draws for trace in ranks])
        self._frozen = self._differing_frozen_weight()
        self._same_data_steps = self._steps_on_the_same_data()
        self._first_values: Sketches = {}
        #: The steps whose gradients differ in a way that different examples or random numbers would explain.
        self.unexplained: set[int] = set()
        self.checks = [check for step in self.steps for check in self._step(step)] + self._step_counts()
        self.first_mismatch = next((check for check in self.checks if not check.ok), None)

    def _step_counts(self) -> list[Check]:
        counts = [trace.taken for trace in self.ranks]
        if set(counts) == {self.alone.taken}:
            return []
        cause = (
            f"One process took {self.alone.taken} steps and the ranks took {counts}. "
            "Use the same global batch size in both."
        )
        return [_yes_or_no(min(self.alone.taken, *counts) + 1, "steps", "number of steps", cause)]

    def _step(self, step: int) -> Iterator[Check]:
        alone, ranks = self.alone.steps[step], [trace.steps[step] for trace in self.ranks]
        # Each step starts from weights that carry the rounding of the steps before it.
        tolerance = self.tolerance * (1 + (step - 1) / 4) if self.precision == "fp32" else self.tolerance
        inputs = compare_inputs(alone.inputs, [r.inputs for r in ranks], self.tensor_ranks, tolerance / 20)
        draws = next((site.where for at, site in self._differing_draws if at <= step), "")
        evidence = Evidence(alone, ranks, self.tensor_ranks, tolerance, draws, self._frozen, inputs)
        self._first_values |= alone.tensors["initial"]
        gradients = list(self._tensors(step, "gradient", evidence))
        # In a user's loop, inputs and losses can differ harmlessly. They count only if gradients differ too.
        decisive = evidence.is_experiment or step in self.unexplained

        yield from self._tensors(step, "initial", evidence)
        if step in self._same_data_steps:
            yield _yes_or_no(step, "input", "inputs", causes.SAME_DATA)
        yield from self._noise(step, evidence)
        if evidence.is_experiment:
            taken = Counter(index for rank in ranks for index in rank.indices or ())
            is_same = taken == Counter((alone.indices or []) * self.tensor_ranks)
            cause = "" if is_same else "The ranks and the one process took different examples."
            yield _yes_or_no(step, "input", "inputs", cause)
        elif inputs is not None and (decisive or inputs.matches):
            yield _yes_or_no(step, "input", "inputs", evidence.data_cause())
        yield from self._dropout(step, evidence)
        yield from gradients
        if (error := evidence.loss_error()) is not None and (decisive or error <= tolerance):
            cause = "" if error <= tolerance else evidence.loss_cause()
            yield Check(step, "loss", "loss", error, tolerance, cause)
        yield from self._tensors(step, "clipped", evidence)
        for check in self._tensors(step, "weight", evidence):
            yield replace(check, cause=evidence.settings_cause(check.name) or check.cause)
        yield from self._averages(step, evidence)

    def _steps_on_the_same_data(self) -> set[int]:
        """The steps of each optimizer for which some data ranks always had the same inputs and losses."""
        by_optimizer: dict[frozenset[str], list[int]] = {}
        for step in self.steps:
            by_optimizer.setdefault(frozenset(self.alone.steps[step].tensors["gradient"]), []).append(step)
        # A step that calls no module may only apply a penalty, which is the same on all ranks. If no step
        # calls a module, compare the losses.
        calls_modules = any(seen.inputs for seen in self.alone.steps.values())
        found = set()
        for steps in by_optimizer.values():
            seen = [[trace.steps[step] for step in steps] for trace in self.ranks]
            distinct = {tuple((inputs_key(s.inputs), s.loss, repr(s.indices)) for s in each) for each in seen}
            uses_data = any(s.inputs or (s.loss is not None and not calls_modules) for s in seen[0])
            if uses_data and len(distinct) < self.data_ranks:
                found.update(steps)
        return found

    def _tensor_groups(self) -> list[range]:
        return [range(at, at + self.tensor_ranks) for at in range(0, len(self.ranks), self.tensor_ranks)]

    def _dropout(self, step: int, evidence: Evidence) -> Iterator[Check]:
        calls = list(zip(*(rank.masks for rank in evidence.ranks), strict=False))
        cause = ""
        for masks in calls:
            if len({mask.generator for mask in masks}) < self.data_ranks:
                cause = cause or causes.SAME_MASKS
            for group in ([masks[rank] for rank in group] for group in self._tensor_groups()):
                is_replicated = group[0].norm and len({mask.norm for mask in group}) == 1
                if is_replicated and len({mask.generator for mask in group}) > 1:
                    cause = cause or causes.DIFFERENT_MASKS
        if calls:
            yield _yes_or_no(step, "dropout", "dropout masks", cause)

    def _noise(self, step: int, evidence: Evidence) -> Iterator[Check]:
        """Random numbers for each example must differ between data ranks, and agree in a tensor group."""
        for at, site in self.shares:
            if at != step or evidence.is_experiment:
                continue
            sources, cause = [trace.draws[at, site][0].source for trace in self.ranks], ""
            if len(set(sources)) < self.data_ranks:
                cause = causes.SAME_NOISE
            elif any(len({sources[rank] for rank in group}) > 1 for group in self._tensor_groups()):
                cause = causes.DIFFERENT_NOISE
            yield _yes_or_no(step, "noise", "random numbers", cause.format(site.where))

    def _differing_frozen_weight(self) -> str:
        for name, expected in self.alone.frozen.items():
            if all(name in trace.frozen for trace in self.ranks):
                copies = whole_copies([trace.frozen[name] for trace in self.ranks])
                if any(abs(copy - expected.values) > self.tolerance * expected.values for copy in copies):
                    return name
        return ""

    def _averages(self, step: int, evidence: Evidence) -> Iterator[Check]:
        for label in dict.fromkeys(label for trace in self.ranks for label in trace.averages):
            # If every rank holds the whole model, it is enough that one rank keeps the average.
            with_average = [trace for trace in self.ranks if label in trace.averages]
            updating = [trace for trace in with_average if trace.averages[label].updates] or with_average
            faults = (self._update_count_cause(step, label, trace.averages[label]) for trace in updating)
            yield _yes_or_no(step, "ema_updates", f"{label} updates", next(filter(None, faults), ""))
            expected = evidence.alone.averages.get(label)
            actual = [found for trace in updating if (found := trace.steps[step].averages.get(label))]
            if expected and actual:
                for check in self._compare(step, "ema", expected, actual, evidence):
                    if not check.ok and len(updating) < len(self.ranks) and _is_sharded(actual[0], expected):
                        check = replace(check, cause=causes.PARTLY_AVERAGED)
                    yield check if label == "EMA" else replace(check, name=f"{check.name} ({label})")

    def _update_count_cause(self, step: int, label: str, counts: UpdateCounts) -> str:
        found = f"The {label} was updated {counts.updates} times in {counts.steps} optimizer steps"
        expected = self.alone.averages.get(label, counts)
        if counts.repeated_at is not None and counts.updates > counts.steps:
            is_due = step >= min(counts.repeated_at, self.steps[-1])
            return f"{found}. Update it once per step, not per micro-batch." if is_due else ""
        if counts.steps and not counts.updates and not counts.may_start_late:
            return f"{found}. Update it after each step."
        if counts.updates != expected.updates and counts.steps == expected.steps:
            return f"{found}, but {expected.updates} times in one process. Update it equally often in both."
        return ""

    def _tensors(self, step: int, kind: str, evidence: Evidence) -> Iterator[Check]:
        sides = [seen.tensors for seen in (evidence.alone, *evidence.ranks)]
        # If only one run was seen to clip, compare the gradients that the optimizers received.
        clips = all("clipped" in tensors for tensors in sides)
        if kind != "clipped" or clips:
            wanted = "clipped" if kind == "gradient" and not clips else kind
            expected, *actual = (tensors.get(wanted, tensors[kind]) for tensors in sides)
            yield from self._compare(step, kind, expected, actual, evidence)

    def _compare(
        self, step: int, kind: str, expected: Sketches, actual: list[Sketches], evidence: Evidence
    ) -> Iterator[Check]:
        actual, tolerance = [_paired_by_order(sketches, expected) for sketches in actual], evidence.tolerance
        # A weight's error is relative to how far it has moved, which can be a tiny fraction of its norm.
        origins = self._first_values if kind in ("weight", "ema") else {}
        moved = {n: s.values - (origins[n].values if n in origins else 0) for n, s in expected.items()}
        elements = sum(math.prod(sketch.shape) for sketch in expected.values())
        mean_square = sum(values @ values for values in moved.values()) / max(elements, 1)
        noise_floor = self.floor * math.sqrt(mean_square)
        for name in dict.fromkeys(name for sketches in (expected, *actual) for name in sketches):
            # Ranks may split an optimizer's parameters between them, but all must end with the new values.
            held = [sketches[name] for sketches in actual if name in sketches]
            if name not in expected or len(held) < (len(actual) if kind == "weight" else 1):
                verdict = _Verdict(math.inf, causes.NOT_TRAINED)
            elif shapes := {part.shape for part in held} - {expected[name].shape}:
                cause = f"The shape is {expected[name].shape} in one process but {min(shapes)} on a rank."
                verdict = _Verdict(math.inf, cause)
            else:
                whole = expected[name]
                scale = max(float(norm(moved[name])), noise_floor * math.sqrt(math.prod(whole.shape)))
                if origins:
                    scale += step * whole.eps * float(norm(whole.values)) / tolerance
                verdict = _compare_tensor(kind, name, whole.values, held, scale or 1e-30, evidence)
            if kind == "gradient" and verdict.is_unexplained:
                self.unexplained.add(step)
            yield Check(step, kind, name, verdict.error, tolerance, verdict.cause)


class _Verdict(NamedTuple):
    error: float
    cause: str = ""
    #: Whether the ranks agree with each other and the error has no pattern, so that the inputs may be at
    #: fault.
    is_unexplained: bool = False


def _compare_tensor(
    kind: str, name: str, expected: np.ndarray, parts: Sequence[Sketch], scale: float, evidence: Evidence
) -> _Verdict:
    """Measure the error of the ranks' worst copy relative to `scale`, and explain it if it is too large."""
    copies, tolerance = whole_copies(parts), evidence.tolerance
    if not np.isfinite([expected, *copies]).all():
        return _Verdict(math.inf, causes.NOT_FINITE)
    distance = max(float(norm(copy - expected)) for copy in copies)
    if kind in ("gradient", "clipped") and _is_small_but_wrong(expected, copies, evidence):
        scale = min(scale, max(float(norm(expected)), distance / 10))
    error, allowed = distance / scale, tolerance * scale
    if error <= tolerance:
        return _Verdict(error)
    if any(norm(copy - copies[0]) > allowed for copy in copies):
        add_up = norm(np.sum(copies, axis=0) / evidence.data_ranks - expected) <= allowed
        return _Verdict(error, evidence.disagreement_cause(kind, name, bool(add_up)))
    if kind in ("gradient", "clipped") and expected.any():
        allowed = min(allowed, distance / 3)  # An explanation must account for most of the error.
        factor = _scale_factor(expected, copies[0], allowed)
        is_meaningful = factor is not None and (len(expected) > 1 or causes.integer_ratio(factor, tolerance))
        if kind == "gradient" and factor is not None and is_meaningful:
            return _Verdict(error, evidence.factor_cause(name, factor, expected))
        # lorakit's own step clips correctly, and a different loss would explain any gradient.
        has_same_loss = evidence.loss_error() is None or evidence.loss_matches()
        if has_same_loss and not evidence.is_experiment and _scales_each_shard(expected, parts, allowed):
            return _Verdict(error, causes.LOCAL_CLIPPING)
    return _Verdict(error, evidence.difference_cause(kind), is_unexplained=True)


def _is_small_but_wrong(expected: np.ndarray, copies: list[np.ndarray], evidence: Evidence) -> bool:
    """Whether a gradient that is small enough to be noise shows a pattern that noise wouldn't have."""
    allowed = evidence.tolerance * float(norm(expected))
    if any(norm(copy - copies[0]) > evidence.tolerance * norm(copies[0]) for copy in copies):
        # A reduction gives every rank the same bits. Only a tensor group computes a gradient more than once.
        totals = (np.sum(copies, axis=0) / count for count in (evidence.data_ranks, len(copies)))
        return evidence.tensor_ranks == 1 or any(norm(total - expected) <= allowed for total in totals)
    if np.count_nonzero(expected) < _MIN_ELEMENTS_FOR_A_FACTOR:
        return False
    factor = _scale_factor(expected, copies[0], allowed)
    if factor is None:
        return False
    return causes.integer_ratio(factor, evidence.tolerance) in (evidence.data_ranks, evidence.tensor_ranks)


def _scales_each_shard(expected: np.ndarray, parts: Sequence[Sketch], allowed: float) -> bool:
    """Whether each shard is right apart from a factor of its own."""
    shards = np.stack([copies[0] for copies in group_by_shard(parts)], axis=1)
    if not 1 < shards.shape[1] < len(expected):
        return False
    return bool(norm(shards @ np.linalg.lstsq(shards, expected)[0] - expected) <= allowed)


def _scale_factor(expected: np.ndarray, actual: np.ndarray, allowed: float) -> float | None:
    """The factor by which `actual` is a multiple of `expected`, if it is one."""
    factor = float(actual @ expected / (expected @ expected))
    return factor if norm(actual - factor * expected) <= allowed * max(abs(factor), 1) else None


def _is_sharded(sketches: Sketches, whole: Sketches) -> bool:
    return any(sketch.shard != whole[name].shard for name, sketch in sketches.items() if name in whole)


def _yes_or_no(step: int, kind: str, name: str, cause: str) -> Check:
    """A check with no numerical error. It fails if there is a `cause`."""
    return Check(step, kind, name, math.inf if cause else 0.0, 0.0, cause)


def _paired_by_order(sketches: Sketches, expected: Sketches) -> Sketches:
    """Pair parameters by their order if a reference function gives them different names."""
    if sketches.keys() == expected.keys() or len(sketches) != len(expected):
        return sketches
    return dict(zip(expected, sketches.values(), strict=True))
