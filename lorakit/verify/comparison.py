"""From what one process and the ranks saw to a list of checks, each failed one with its likely cause."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.linalg import norm

from lorakit.verify.observer import ObservedStep, Sketches, Trace
from lorakit.verify.sketch import Sketch

# The relative error that rounding explains, and the share of the model's typical gradient or change
# below which a tensor counts as noise: some gradients, such as a key bias's, are zero but for rounding.
_LIMITS = {"bf16": (0.1, 0.1), "fp16": (0.04, 0.1), "fp32": (2e-4, 0.01)}
# Each block rounds anew, so errors add up as a random walk. Through 30, bf16's alone pass its limit.
_SHALLOW, _DEEP = 5, 30
_SPOKEN = {
    "initial": "first value",
    "gradient": "gradient",
    "clipped": "clipped gradient",
    "weight": "new value",
    "ema": "average",
}
_CAUSES = {
    "initial": "The ranks start from other weights than one process does. Seed the model alike in both.",
    "gradient": "The loss matches but its gradient doesn't. Look at the sync, and clip only after it.",
    "clipped": "The gradient matches until it is clipped. Clip by the whole model's norm: lk.clip_gradients.",
    "weight": "The gradient matches but the update doesn't. Do the optimizer's settings depend on the ranks?",
    "ema": "The weights match but their average doesn't. Use the same decay, and update it after the step.",
}
_DISAGREEMENTS = {
    "initial": "they start from different weights. Seed them alike, or broadcast rank 0's.",
    "gradient": (
        "this gradient isn't reduced over them. Add adapters before wrapping the model; under tensor "
        "parallelism, sum the gradient of a replicated factor."
    ),
    "clipped": "each clips by a norm of its own. Use lk.clip_gradients.",
    "weight": "their optimizers made different updates from the same gradient.",
    "ema": "their averages of the same weights differ.",
}
_OTHER_LOSS = (
    "The ranks minimise another loss. A mean of per-rank means is wrong when the counts differ: divide by "
    "the global count (lk.sync_gradients has count=). BatchNorm does this too, and so do frozen weights "
    "that differ between the runs."
)
_OTHER_DATA = "The ranks saw other data than one process did. Split the same global batch between them."


@dataclass(frozen=True)
class Check:
    """One comparison. `error` is relative, and `cause` is empty unless it is above `tolerance`."""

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
    def __init__(self, alone: Trace, ranks: Sequence[Trace], tolerance: float | None) -> None:
        self.alone, self.ranks = alone, ranks
        self.tensor_ranks = max(trace.tensor_ranks for trace in ranks)
        self.data_ranks = len(ranks) // self.tensor_ranks
        dtypes = alone.dtypes.union(*(trace.dtypes for trace in ranks))
        self.precision = "bf16" if torch.bfloat16 in dtypes else "fp16" if torch.float16 in dtypes else "fp32"
        usual, self.floor = _LIMITS[self.precision]
        if self.precision == "bf16":
            usual = round(usual * math.sqrt(min(max(alone.depth, _SHALLOW), _DEEP) / _SHALLOW), 2)
        self.tolerance = usual if tolerance is None else tolerance
        self.steps = min(len(trace.steps) for trace in (alone, *ranks))
        self._first_values: Sketches = {}

    def checks(self) -> Iterator[Check]:
        for step in range(1, self.steps + 1):
            yield from self._step(step, self.alone.steps[step - 1], [t.steps[step - 1] for t in self.ranks])
        counts = [trace.taken for trace in self.ranks]
        if set(counts) != {self.alone.taken}:
            cause = f"One process took {self.alone.taken} and the ranks {counts}. Keep the global batch size."
            yield _fact(min(self.alone.taken, *counts) + 1, "steps", "number of steps", cause)

    def _step(self, step: int, alone: ObservedStep, ranks: list[ObservedStep]) -> Iterator[Check]:
        # Each step starts from weights that carry the rounding of the steps before it.
        tolerance = self.tolerance * (1 + (step - 1) / 4 * (self.precision == "fp32"))
        self._first_values |= alone.tensors["initial"]
        loss_error = self._loss_error(alone, ranks)
        causes = _CAUSES | ({"gradient": _OTHER_LOSS} if loss_error is None or loss_error > tolerance else {})
        found = {
            kind: list(self._tensors(step, kind, alone, ranks, tolerance, causes[kind])) for kind in causes
        }
        # In a user's loop, padding and loss conventions may differ harmlessly. Then gradients have the say.
        decisive = alone.count is not None or any(check.cause == _OTHER_LOSS for check in found["gradient"])

        yield from found["initial"]
        if self._share_inputs():
            cause = "Data ranks get the same data. Give each its own part of the batch, as lk.loader does."
            yield _fact(step, "input", "inputs", cause)
        elif alone.rows:
            seen = Counter(row for rank in ranks for row in rank.rows)
            same = seen == Counter(alone.rows * self.tensor_ranks)
            if same or decisive or any(check.cause == _CAUSES["gradient"] for check in found["gradient"]):
                yield _fact(step, "input", "inputs", "" if same else _OTHER_DATA)
        if step == 1 and (masks := [trace.dropout for trace in self.ranks if trace.dropout]):
            cause = "Data ranks draw the same dropout masks. Seed each differently once the model is built."
            shared = len(masks) == len(self.ranks) and len(set(masks)) < self.data_ranks
            yield _fact(step, "dropout", "dropout masks", cause if shared else "")
        yield from found["gradient"]
        if loss_error is not None and (decisive or loss_error <= tolerance):
            yield Check(
                step, "loss", "loss", loss_error, tolerance, "" if loss_error <= tolerance else _OTHER_LOSS
            )
        yield from found["clipped"] + found["weight"]
        yield from self._ema_counts(step)
        yield from found["ema"]

    def _share_inputs(self) -> bool:
        """Whether some data ranks got the very same rows in all the steps."""
        # A loop that calls no module shows no inputs, but the same losses give it away.
        fed = [
            tuple(row for step in trace.steps for row in step.rows or filter(None, [step.loss]))
            for trace in self.ranks
        ]
        return all(fed) and len(set(fed)) < self.data_ranks

    def _loss_error(self, alone: ObservedStep, ranks: list[ObservedStep]) -> float | None:
        if alone.loss is None or any(rank.loss is None for rank in ranks):
            return None
        total, expected = sum(rank.loss or 0.0 for rank in ranks), alone.loss
        if alone.count is None:  # Each rank's loss is either a mean or its part of a sum.
            candidates = [total / len(ranks), total / self.tensor_ranks]
        else:
            candidates = [total / (sum(rank.count or 0.0 for rank in ranks) or 1)]
            expected /= alone.count or 1
        error = min(abs(loss - expected) for loss in candidates) / max(abs(expected), 1e-3)
        return error if math.isfinite(error) else math.inf

    def _ema_counts(self, step: int) -> Iterator[Check]:
        for label in self.ranks[0].averages:
            cause = ""
            for trace in self.ranks:
                updates, steps = trace.averages.get(label, (0, 0))
                odd = [n for n, seen in enumerate(trace.steps, start=1) if seen.ema_updates[label] != 1]
                if updates != steps and step in (odd or [self.steps]):
                    cause = (
                        f"The {label} was updated {updates} times in {steps} optimizer steps. "
                        "Update it once per step, not per micro-batch."
                    )
            yield _fact(step, "ema_updates", f"{label} updates", cause)

    def _tensors(
        self,
        step: int,
        kind: str,
        alone: ObservedStep,
        ranks: list[ObservedStep],
        tolerance: float,
        cause: str,
    ) -> Iterator[Check]:
        # Where only one run was seen to clip, the gradients that the optimizers got are all there is.
        clips = all("clipped" in seen.tensors for seen in (alone, *ranks))
        if kind == "clipped" and not clips:
            return
        wanted = "clipped" if kind == "gradient" and not clips else kind
        expected, *actual = (seen.tensors.get(wanted, seen.tensors.get(kind, {})) for seen in (alone, *ranks))
        if kind == "ema" and not (expected and any(actual)):
            return
        actual = [_renamed(sketches, expected) for sketches in actual]
        # A weight is judged by how far it has moved, which can be a tiny share of its length.
        origins = self._first_values if kind in ("weight", "ema") else {}
        moved = {
            name: s.values - (origins[name].values if name in origins else 0) for name, s in expected.items()
        }
        elements = sum(math.prod(sketch.shape) for sketch in expected.values())
        typical = math.sqrt(sum(values @ values for values in moved.values()) / max(elements, 1))
        for name in expected | actual[0]:
            parts = [sketches.get(name) for sketches in actual]
            held = [part for part in parts if part is not None]
            if name not in expected or len(held) < len(parts):
                yield _fact(
                    step, kind, name, "It isn't trained everywhere. Give all optimizers the same parameters."
                )
            elif shapes := {part.shape for part in held} - {expected[name].shape}:
                yield _fact(
                    step,
                    kind,
                    name,
                    f"Its shape is {expected[name].shape} alone but {min(shapes)} on a rank.",
                )
            else:
                goal = expected[name]
                scale = max(float(norm(moved[name])), self.floor * typical * math.sqrt(math.prod(goal.shape)))
                if origins:
                    scale += step * goal.eps * float(norm(goal.values)) / tolerance
                error, found = _judge(kind, goal.values, held, scale or 1e-30, tolerance, cause)
                yield Check(step, kind, name, error, tolerance, found)


def _judge(
    kind: str, goal: np.ndarray, parts: list[Sketch], scale: float, tolerance: float, otherwise: str
) -> tuple[float, str]:
    """The error of the worst copy that the ranks hold, and its likely cause if it is too large."""
    pieces: dict[object, list[np.ndarray]] = {}
    for part in parts:
        pieces.setdefault(part.piece, []).append(part.values)
    copies = [
        np.sum([held[copy % len(held)] for held in pieces.values()], axis=0)
        for copy in range(max(map(len, pieces.values())))
    ]
    if not np.isfinite([goal, *copies]).all():
        return (
            math.inf,
            "It isn't finite, so nothing can be compared. Lower the learning rate or the loss scale.",
        )
    error, allowed = max(float(norm(copy - goal)) for copy in copies) / scale, tolerance * scale
    if error <= tolerance:
        return error, ""
    if any(norm(copy - copies[0]) > allowed for copy in copies):
        return error, f"The ranks disagree: {_DISAGREEMENTS[kind]}"
    if kind in ("gradient", "clipped") and goal.any():
        factor = float(copies[0] @ goal / (goal @ goal))
        allowed = min(allowed, error * scale / 3)  # An explanation must account for most of the error.
        if kind == "gradient" and norm(copies[0] - factor * goal) <= allowed * max(abs(factor), 1):
            return error, _off_by(factor, tolerance)
        shards = np.stack([held[0] for held in pieces.values()], axis=1)
        if (
            1 < shards.shape[1] < len(goal)
            and norm(shards @ np.linalg.lstsq(shards, goal)[0] - goal) <= allowed
        ):
            return (
                error,
                "Each shard is scaled on its own, as in clipping by a local norm. Use lk.clip_gradients.",
            )
    return error, otherwise


def _off_by(factor: float, tolerance: float) -> str:
    if factor == 0:
        return "It is zero on the ranks. Is this parameter the one that the model uses?"
    times = max(factor, 1 / factor)
    if round(times) < 2 or abs(times / round(times) - 1) > tolerance:
        return (
            f"It is off by a factor of {factor:.4g}. Divide by the global count, and clip by the global norm."
        )
    if factor > 1:
        return f"It is too large by a factor of {times:.0f}: a sum over the ranks where a mean is wanted."
    return f"It is too small by a factor of {times:.0f}: it is divided by the number of ranks once too often."


def _fact(step: int, kind: str, name: str, cause: str) -> Check:
    """A check that holds or doesn't."""
    return Check(step, kind, name, math.inf if cause else 0.0, 0.0, cause)


def _renamed(sketches: Sketches, expected: Sketches) -> Sketches:
    """A reference function may call the same parameters otherwise. Then their order pairs them."""
    if sketches.keys() == expected.keys() or len(sketches) != len(expected):
        return sketches
    return dict(zip(expected, sketches.values(), strict=True))
