"""From what one process and the ranks saw to a list of checks, each failed one with its likely cause.

One tensor on the ranks against the same in one process: its error, and what pattern that error has.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.linalg import norm

from lorakit.parity import causes, draws
from lorakit.parity.causes import Evidence
from lorakit.parity.trace import (
    AverageCounts,
    Sketch,
    Sketches,
    Trace,
    by_piece,
    compare_inputs,
    copies_of,
    signature,
)

# In fewer elements, rounding noise can be a multiple of other rounding noise by chance.
_FEWEST_FOR_A_PATTERN = 4


class Verdict(NamedTuple):
    error: float
    cause: str = ""
    #: Whether the ranks agree with each other, and the error has no pattern. Then the cause lies further up.
    is_shapeless: bool = False


def judge(
    kind: str, name: str, goal: np.ndarray, parts: Sequence[Sketch], scale: float, evidence: Evidence
) -> Verdict:
    """The error of the worst copy that the ranks hold, relative to `scale`."""
    copies, tolerance = copies_of(parts), evidence.tolerance
    if not np.isfinite([goal, *copies]).all():
        return Verdict(math.inf, causes.NOT_FINITE)
    distance = max(float(norm(copy - goal)) for copy in copies)
    if kind in ("gradient", "clipped") and _is_small_but_wrong(goal, copies, evidence):
        scale = min(scale, max(float(norm(goal)), distance / 10))
    error, allowed = distance / scale, tolerance * scale
    if error <= tolerance:
        return Verdict(error)
    if any(norm(copy - copies[0]) > allowed for copy in copies):
        add_up = norm(np.sum(copies, axis=0) / evidence.data_ranks - goal) <= allowed
        return Verdict(error, evidence.disagreement(kind, name, bool(add_up)))
    if kind in ("gradient", "clipped") and goal.any():
        allowed = min(allowed, distance / 3)  # An explanation must account for most of the error.
        factor = _factor(goal, copies[0], allowed)
        is_telling = factor is not None and (len(goal) > 1 or causes.whole_ratio(factor, tolerance))
        if kind == "gradient" and factor is not None and is_telling:
            return Verdict(error, evidence.off_by(name, factor, goal))
        shards = np.stack([held[0] for held in by_piece(parts)], axis=1)
        # lorakit's own step clips rightly, and another loss explains any gradient.
        may_be_clipping = not evidence.is_experiment and (
            evidence.loss_error() is None or evidence.loss_matches()
        )
        if (
            may_be_clipping
            and 1 < shards.shape[1] < len(goal)
            and norm(shards @ np.linalg.lstsq(shards, goal)[0] - goal) <= allowed
        ):
            return Verdict(error, causes.LOCAL_CLIPPING)
    return Verdict(error, evidence.difference(kind), is_shapeless=True)


def _is_small_but_wrong(goal: np.ndarray, copies: list[np.ndarray], evidence: Evidence) -> bool:
    """A gradient far below the model's others may be all rounding. These patterns can't come from that."""
    allowed = evidence.tolerance * float(norm(goal))
    if any(norm(copy - copies[0]) > evidence.tolerance * norm(copies[0]) for copy in copies):
        # A reduction leaves every rank the same bits. Only a tensor group computes a gradient twice over.
        totals = (np.sum(copies, axis=0) / count for count in (evidence.data_ranks, len(copies)))
        return evidence.tensor_ranks == 1 or any(norm(total - goal) <= allowed for total in totals)
    if np.count_nonzero(goal) < _FEWEST_FOR_A_PATTERN:
        return False
    factor = _factor(goal, copies[0], allowed)
    if factor is None:
        return False
    return causes.whole_ratio(factor, evidence.tolerance) in (evidence.data_ranks, evidence.tensor_ranks)


def _factor(goal: np.ndarray, actual: np.ndarray, allowed: float) -> float | None:
    """The number that `goal` has to be multiplied by, if there is one."""
    factor = float(actual @ goal / (goal @ goal))
    return factor if norm(actual - factor * goal) <= allowed * max(abs(factor), 1) else None


# The relative error that rounding explains, and the share of the model's typical gradient or change
# below which a tensor may be noise: some gradients, such as a key bias's, are zero but for rounding.
_LIMITS = {"bf16": (0.1, 0.1), "fp16": (0.04, 0.1), "fp32": (2e-4, 0.01)}
# Each block rounds anew, so errors add up as a random walk. Through 30, bf16's alone pass its limit.
_SHALLOW, _DEEP = 5, 30
_NARROW = {torch.bfloat16: "bf16", torch.float16: "fp16"}  # The coarser comes first.
_SPOKEN = {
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
        return f"the {_SPOKEN[self.kind]} of {self.name}" if self.kind in _SPOKEN else f"the {self.name}"


class Comparison:
    """All `checks` of a pair of runs, in the order in which one fault leads to the next."""

    def __init__(self, alone: Trace, ranks: Sequence[Trace], tolerance: float | None) -> None:
        self.alone, self.ranks = alone, ranks
        self.tensor_ranks = max(trace.tensor_ranks for trace in ranks)
        self.data_ranks = len(ranks) // self.tensor_ranks
        dtypes = alone.dtypes.union(*(trace.dtypes for trace in ranks))
        self.precision = next((name for dtype, name in _NARROW.items() if dtype in dtypes), "fp32")
        usual, self.floor = _LIMITS[self.precision]
        if self.precision == "bf16":
            usual = round(usual * math.sqrt(min(max(alone.depth, _SHALLOW), _DEEP) / _SHALLOW), 2)
        self.tolerance = usual if tolerance is None else tolerance
        self.steps = [step for step in alone.steps if all(step in trace.steps for trace in ranks)]
        # With other numbers of steps, draws that add up may be whole datasets of other lengths.
        one_of_each_group = [t.draws for t in ranks[:: self.tensor_ranks] if t.taken == alone.taken]
        self.shares = draws.divided(alone.draws, one_of_each_group) if one_of_each_group else {}
        self._differing_draws = draws.differing(alone.draws, [trace.draws for trace in ranks])
        self._frozen = self._differing_frozen_weight()
        self._unsplit = self._steps_on_the_same_data()
        self._first_values: Sketches = {}
        #: The steps whose gradients differ in a way that other examples or other draws would explain.
        self.unexplained: set[int] = set()
        self.checks = [check for step in self.steps for check in self._step(step)] + self._step_counts()
        self.first_mismatch = next((check for check in self.checks if not check.ok), None)

    def _step_counts(self) -> list[Check]:
        counts = [trace.taken for trace in self.ranks]
        if set(counts) == {self.alone.taken}:
            return []
        cause = f"One process took {self.alone.taken} and the ranks {counts}. Keep the global batch size."
        return [_fact(min(self.alone.taken, *counts) + 1, "steps", "number of steps", cause)]

    def _step(self, step: int) -> Iterator[Check]:
        alone, ranks = self.alone.steps[step], [trace.steps[step] for trace in self.ranks]
        # Each step starts from weights that carry the rounding of the steps before it.
        tolerance = self.tolerance * (1 + (step - 1) / 4) if self.precision == "fp32" else self.tolerance
        inputs = compare_inputs(alone.inputs, [r.inputs for r in ranks], self.tensor_ranks, tolerance / 20)
        draws = next((site.where for at, site in self._differing_draws if at <= step), "")
        evidence = Evidence(alone, ranks, self.tensor_ranks, tolerance, draws, self._frozen, inputs)
        self._first_values |= alone.tensors["initial"]
        gradients = list(self._tensors(step, "gradient", evidence))
        # In a user's loop, inputs and loss conventions may differ harmlessly. Then gradients have the say.
        decisive = evidence.is_experiment or step in self.unexplained

        yield from self._tensors(step, "initial", evidence)
        if step in self._unsplit:
            yield _fact(step, "input", "inputs", causes.SAME_DATA)
        yield from self._noise(step, evidence)
        if evidence.is_experiment:
            taken = Counter(index for rank in ranks for index in rank.indices or ())
            same = taken == Counter((alone.indices or []) * self.tensor_ranks)
            yield _fact(
                step, "input", "inputs", "" if same else "The ranks took other examples than one process."
            )
        elif inputs is not None and (decisive or not evidence.other_data()):
            yield _fact(step, "input", "inputs", evidence.other_data())
        yield from self._dropout(step, evidence)
        yield from gradients
        if (error := evidence.loss_error()) is not None and (decisive or error <= tolerance):
            yield Check(
                step, "loss", "loss", error, tolerance, "" if error <= tolerance else evidence.other_loss()
            )
        yield from self._tensors(step, "clipped", evidence)
        for check in self._tensors(step, "weight", evidence):
            yield replace(check, cause=evidence.other_settings(check.name) or check.cause)
        yield from self._averages(step, evidence)

    def _steps_on_the_same_data(self) -> set[int]:
        """The steps of each optimizer for which some data ranks always had the same inputs and losses."""
        by_optimizer: dict[frozenset[str], list[int]] = {}
        for step in self.steps:
            by_optimizer.setdefault(frozenset(self.alone.steps[step].tensors["gradient"]), []).append(step)
        # A step that calls no module may be a penalty's. In a loop that never calls one, the losses decide.
        calls_modules = any(seen.inputs for seen in self.alone.steps.values())
        found = set()
        for steps in by_optimizer.values():
            seen = [[trace.steps[step] for step in steps] for trace in self.ranks]
            fed = {tuple((signature(s.inputs), s.loss, repr(s.indices)) for s in each) for each in seen}
            is_fed = any(s.inputs or (s.loss is not None and not calls_modules) for s in seen[0])
            if is_fed and len(fed) < self.data_ranks:
                found.update(steps)
        return found

    def _groups(self) -> list[range]:
        return [range(at, at + self.tensor_ranks) for at in range(0, len(self.ranks), self.tensor_ranks)]

    def _dropout(self, step: int, evidence: Evidence) -> Iterator[Check]:
        calls = list(zip(*(rank.masks for rank in evidence.ranks), strict=False))
        cause = ""
        for masks in calls:
            if len({mask.generator for mask in masks}) < self.data_ranks:
                cause = cause or causes.SAME_MASKS
            for group in ([masks[rank] for rank in group] for group in self._groups()):
                is_replicated = group[0].norm and len({mask.norm for mask in group}) == 1
                if is_replicated and len({mask.generator for mask in group}) > 1:
                    cause = cause or causes.OTHER_MASKS
        if calls:
            yield _fact(step, "dropout", "dropout masks", cause)

    def _noise(self, step: int, evidence: Evidence) -> Iterator[Check]:
        """Draws that the data ranks divide have to differ between them, and agree inside a tensor group."""
        for at, site in self.shares:
            if at != step or evidence.is_experiment:
                continue
            sources, cause = [trace.draws[at, site][0].source for trace in self.ranks], ""
            if len(set(sources)) < self.data_ranks:
                cause = (
                    f"Data ranks draw the same random numbers {site.where}, so their examples share noise."
                )
            elif any(len({sources[rank] for rank in group}) > 1 for group in self._groups()):
                cause = f"The ranks of a tensor group draw different random numbers {site.where}."
            yield _fact(
                step, "noise", "random numbers", cause and f"{cause} Seed each data rank differently."
            )

    def _differing_frozen_weight(self) -> str:
        for name, expected in self.alone.frozen.items():
            if all(name in trace.frozen for trace in self.ranks):
                copies = copies_of([trace.frozen[name] for trace in self.ranks])
                if any(abs(copy - expected.values) > self.tolerance * expected.values for copy in copies):
                    return name
        return ""

    def _averages(self, step: int, evidence: Evidence) -> Iterator[Check]:
        for label in dict.fromkeys(label for trace in self.ranks for label in trace.averages):
            # Where every rank holds the whole model, one that keeps the average is enough.
            having = [trace for trace in self.ranks if label in trace.averages]
            keepers = [trace for trace in having if trace.averages[label].updates] or having
            faults = (self._miscount(step, label, trace.averages[label]) for trace in keepers)
            yield _fact(step, "ema_updates", f"{label} updates", next(filter(None, faults), ""))
            expected = evidence.alone.averages.get(label)
            actual = [found for trace in keepers if (found := trace.steps[step].averages.get(label))]
            if expected and actual:
                for check in self._compare(step, "ema", expected, actual, evidence):
                    if not check.ok and len(keepers) < len(self.ranks) and _is_sharded(actual[0], expected):
                        check = replace(check, cause=causes.PARTLY_AVERAGED)
                    yield check if label == "EMA" else replace(check, name=f"{check.name} ({label})")

    def _miscount(self, step: int, label: str, counts: AverageCounts) -> str:
        found = f"The {label} was updated {counts.updates} times in {counts.steps} optimizer steps"
        expected = self.alone.averages.get(label, counts)
        if counts.repeated_at is not None and counts.updates > counts.steps:
            is_due = step >= min(counts.repeated_at, self.steps[-1])
            return f"{found}. Update it once per step, not per micro-batch." if is_due else ""
        if counts.steps and not counts.updates and not counts.may_wait:
            return f"{found}. Update it after each step."
        if counts.updates != expected.updates and counts.steps == expected.steps:
            return f"{found}, but {expected.updates} times in one process. Update it as often on any ranks."
        return ""

    def _tensors(self, step: int, kind: str, evidence: Evidence) -> Iterator[Check]:
        sides = [seen.tensors for seen in (evidence.alone, *evidence.ranks)]
        # Where only one run was seen to clip, the gradients that the optimizers got are all there is.
        clips = all("clipped" in tensors for tensors in sides)
        if kind != "clipped" or clips:
            wanted = "clipped" if kind == "gradient" and not clips else kind
            expected, *actual = (tensors.get(wanted, tensors[kind]) for tensors in sides)
            yield from self._compare(step, kind, expected, actual, evidence)

    def _compare(
        self, step: int, kind: str, expected: Sketches, actual: list[Sketches], evidence: Evidence
    ) -> Iterator[Check]:
        actual, tolerance = [_renamed(sketches, expected) for sketches in actual], evidence.tolerance
        # A weight is judged by how far it has moved, which can be a tiny share of its length.
        origins = self._first_values if kind in ("weight", "ema") else {}
        moved = {n: s.values - (origins[n].values if n in origins else 0) for n, s in expected.items()}
        elements = sum(math.prod(sketch.shape) for sketch in expected.values())
        typical = math.sqrt(sum(values @ values for values in moved.values()) / max(elements, 1))
        for name in dict.fromkeys(name for sketches in (expected, *actual) for name in sketches):
            # Ranks may divide an optimizer's parameters between them, but all must end with the new values.
            held = [sketches[name] for sketches in actual if name in sketches]
            if name not in expected or len(held) < (len(actual) if kind == "weight" else 1):
                verdict = Verdict(math.inf, causes.NOT_TRAINED)
            elif shapes := {part.shape for part in held} - {expected[name].shape}:
                verdict = Verdict(
                    math.inf, f"Its shape is {expected[name].shape} alone but {min(shapes)} on a rank."
                )
            else:
                goal = expected[name]
                scale = max(float(norm(moved[name])), self.floor * typical * math.sqrt(math.prod(goal.shape)))
                if origins:
                    scale += step * goal.eps * float(norm(goal.values)) / tolerance
                verdict = judge(kind, name, goal.values, held, scale or 1e-30, evidence)
            if kind == "gradient" and verdict.is_shapeless:
                self.unexplained.add(step)
            yield Check(step, kind, name, verdict.error, tolerance, verdict.cause)


def _is_sharded(sketches: Sketches, whole: Sketches) -> bool:
    return any(sketch.piece != whole[name].piece for name, sketch in sketches.items() if name in whole)


def _fact(step: int, kind: str, name: str, cause: str) -> Check:
    """A check that holds or doesn't."""
    return Check(step, kind, name, math.inf if cause else 0.0, 0.0, cause)


def _renamed(sketches: Sketches, expected: Sketches) -> Sketches:
    """A reference function may call the same parameters otherwise. Then their order pairs them."""
    if sketches.keys() == expected.keys() or len(sketches) != len(expected):
        return sketches
    return dict(zip(expected, sketches.values(), strict=True))
