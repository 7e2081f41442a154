"""One tensor on the ranks against the same in one process: its error, and what pattern that error has."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.linalg import norm

from lorakit.verify import causes
from lorakit.verify.causes import Evidence
from lorakit.verify.sketch import Sketch, by_piece, copies_of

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
