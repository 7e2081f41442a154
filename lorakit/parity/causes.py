"""Explain why a check failed, from what was observed. If nothing explains it, say what differs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.linalg import norm

from lorakit.parity.trace import InputComparison, ObservedStep

SAME_DATA = "Data ranks get the same data. Give each its own part of the batch, as lk.loader does."
SAME_MASKS = "Data ranks draw the same dropout masks. Seed each differently once the model is built."
DIFFERENT_MASKS = (
    "The ranks of a tensor group draw different dropout masks for an activation that they all hold, so their "
    "copies drift apart. Seed by the data rank, not by the rank."
)
SAME_NOISE = "Data ranks draw the same random numbers {}, so their examples share noise. Seed by data rank."
DIFFERENT_NOISE = "The ranks of a tensor group draw different random numbers {}. Seed by the data rank."
NOT_FINITE = "The tensor isn't finite, so it can't be compared. Lower the learning rate or the loss scale."
NOT_TRAINED = "Only some processes train this parameter. Give all optimizers the same parameters."
PARTLY_AVERAGED = (
    "Only some ranks update the average, and each holds only its shards. Update it on all ranks."
)
LOCAL_CLIPPING = "Each shard is scaled separately, as in clipping by a local norm. Use lk.clip_gradients."
UNSYNCED = {
    "bypassed": "the forward bypassed DDP, so nothing was all-reduced. Call the wrapper, not its .module.",
    "no_sync": "the step's last forward ran under no_sync. Run the last micro-batch outside that block.",
    "late": (
        "this parameter was added or unfrozen after the model was wrapped, so nothing reduces its gradient. "
        "Add adapters before wrapping the model."
    ),
    "not_sharded": (
        "FSDP2 doesn't own this parameter, so nothing reduces its gradient. Add adapters before fully_shard, "
        "and all-reduce the gradients of parameters that it is told to ignore."
    ),
    "outside": "this parameter is outside the wrapped model, so nothing reduces its gradient. Wrap it too.",
    "sync_gradients": "backward left this gradient unreduced. Call lk.sync_gradients before the step.",
}
_DISAGREEMENTS = {
    "initial": "they start from different weights. Seed them alike, or broadcast rank 0's.",
    "clipped": "each rank clips by its own norm. Use lk.clip_gradients.",
    "weight": "their optimizers made different updates from the same gradient.",
    "ema": "their averages of the same weights differ.",
}
_DIFFERENCES = {
    "initial": "The ranks and the one process start from different weights. Use the same seed in both.",
    "clipped": "The gradient matches until it is clipped. Clip by the whole model's norm: lk.clip_gradients.",
    "weight": "The gradient matches but the update doesn't, though the optimizer's settings are the same.",
    "ema": "The weights match but their average doesn't. Use the same decay, and update it after the step.",
}
_REFERENCE_IS_WRONG = "If so, the ranks are right and the one-process run is wrong. "


@dataclass
class Evidence:
    """What the one process and the ranks recorded in one step. Each `*_cause` method returns a message."""

    alone: ObservedStep
    ranks: Sequence[ObservedStep]
    tensor_ranks: int
    tolerance: float
    #: Where the two runs have drawn different random numbers so far, or "".
    draws: str
    #: The name of a frozen weight that differs, or "".
    frozen: str
    inputs: InputComparison | None

    @property
    def is_experiment(self) -> bool:
        return self.alone.indices is not None

    @property
    def data_ranks(self) -> int:
        return len(self.ranks) // self.tensor_ranks

    def loss_error(self, *, summed: bool | None = None) -> float | None:
        """The loss's relative error, or None if a loss wasn't observed.

        `summed` says whether the ranks' losses are added up or averaged. By default the closer one counts.
        """
        if self.alone.loss is None or any(rank.loss is None for rank in self.ranks):
            return None
        total, expected = sum(rank.loss or 0.0 for rank in self.ranks), self.alone.loss
        if self.is_experiment:
            candidates = [total / (sum(rank.count or 0.0 for rank in self.ranks) or 1)]
            expected /= self.alone.count or 1
        else:
            forms = {False: total / len(self.ranks), True: total / self.tensor_ranks}
            candidates = list(forms.values()) if summed is None else [forms[summed]]
        error = min(abs(loss - expected) for loss in candidates) / max(abs(expected), 1e-3)
        return error if math.isfinite(error) else math.inf

    def loss_matches(self, *, summed: bool | None = None) -> bool:
        error = self.loss_error(summed=summed)
        return error is not None and error <= self.tolerance

    def data_cause(self) -> str:
        """How the ranks' examples differ from the one process's, if they do."""
        if self.inputs is None or self.inputs.matches:
            return ""
        expected, actual, _ = self.inputs
        found = "The ranks saw other data than one process did"
        advice = "Split the same global batch between them."
        if actual != expected:
            return f"{found}: {actual} examples for {expected}. {advice}"
        return self._randomness_cause() or f"{found}. {advice}"

    def loss_cause(self) -> str:
        found, inputs = [], self.inputs
        if self.frozen:
            found.append(f"The frozen weight {self.frozen} differs on the ranks. Load the same one in both.")
        if any(rank.has_batch_norm for rank in self.ranks) and self.data_ranks > 1:
            found.append(
                "BatchNorm takes its statistics from each rank's own examples. Use SyncBatchNorm, another "
                "norm, or eval mode."
            )
        if self._has_uneven_means():
            fix = "divide by the global count (lk.sync_gradients has count=)"
            fix = "return (sum, count) from the loss" if self.is_experiment else fix
            found.append(f"The loss is a mean of per-rank means whose counts differ: {fix}.")
        if self.draws:
            found.append(self._randomness_cause())
        elif self.is_experiment and inputs and inputs.expected == inputs.actual and not inputs.same_examples:
            found.append(
                "The same examples reach the model with different values. This happens when a dataset draws "
                "random numbers from a generator of its own, or when a batch's examples are mixed together."
            )
        unknown = "The cause is unknown. Look for targets that differ, and terms that span several examples."
        return " ".join(["The ranks minimise a different loss.", *(found or [unknown])])

    def difference_cause(self, kind: str) -> str:
        """For ranks that agree with each other, but not with the one process up to any constant factor."""
        if kind != "gradient":
            return _DIFFERENCES[kind]
        # A mean of per-rank means can be close to the true mean by chance.
        if self.loss_matches() and not self._has_uneven_means():
            return "The loss matches but its gradient doesn't. Check the gradient sync, and clip after it."
        if self.loss_error() is None:
            found = "The ranks agree with each other, but their gradient differs from the one process's."
            return f"{found} {self._randomness_cause()}".strip()
        return self.loss_cause()

    def disagreement_cause(self, kind: str, name: str, copies_add_up: bool) -> str:
        if kind != "gradient":
            return f"The ranks disagree: {_DISAGREEMENTS[kind]}"
        reason = self.ranks[0].unsynced.get(name, "")
        if self.tensor_ranks > 1 and copies_add_up:
            found = (
                "their gradients add up to the right one. "
                "Sum the gradient of a replicated factor over the tensor group."
            )
        elif reason and self.data_ranks > 1 and not self.is_experiment:
            found = UNSYNCED[reason]
        else:
            found = "each rank steps with its own gradient. Reduce it over the ranks first."
        return (
            f"The ranks disagree: {found} {self._randomness_cause() if self.data_ranks == 1 else ''}".strip()
        )

    def settings_cause(self, name: str) -> str:
        for key, expected in self.alone.settings.get(name, {}).items():
            for actual in (rank.settings.get(name, {}).get(key, expected) for rank in self.ranks):
                if actual != expected and not _close(actual, expected, self.tolerance):
                    return (
                        f"The gradient matches but the update doesn't: the optimizer's {key} is {actual} on "
                        f"a rank and {expected} in one process. Does it depend on the number of ranks?"
                    )
        return ""

    def factor_cause(self, name: str, factor: float, goal: np.ndarray) -> str:
        if factor == 0:
            return "The gradient is zero on the ranks. Check that the model uses this parameter."
        times = integer_ratio(factor, self.tolerance)
        if times is None:
            advice = "Divide by the global count, and clip by the global norm."
            return f"The gradient is off by a factor of {factor:.4g}. {advice}"
        constant = self._constant_divisor()
        if factor > 1:
            from_backward = self.alone.norms_from_backward.get(name, 0.0)
            # The tolerance is wide because a sketch's norm only approximates its tensor's.
            divides_after_backward = _close(from_backward, times * norm(goal), 0.15)
            if divides_after_backward or (constant == times and self._has_one_backward()):
                return (
                    f"The gradient is {times} times the one process's, because that run also divides by "
                    f"{times}: a constant seems to stand for the number of ranks. {_REFERENCE_IS_WRONG}"
                    "Divide by lk.world_size()."
                )
            return f"The gradient is too large by a factor of {times}: it is summed over ranks, not averaged."
        too_small = f"The gradient is too small by a factor of {times}"
        if not self.loss_matches(summed=True) or self.is_experiment:
            return f"{too_small}: it is divided by the number of ranks once too often."
        averaged = f"{too_small}: the ranks' losses are parts of a sum, but the sync averages gradients."
        if constant is None:
            return f"{averaged} It is divided by the number of ranks once too often."
        if constant == 1:
            return f"{averaged} Take a mean in the loss, or use lk.sync_gradients with count=."
        return (
            f"{averaged} Both runs divide by the constant {constant:g}. Is that a rank's share of the "
            f"batch? {_REFERENCE_IS_WRONG}Take a mean, or use lk.sync_gradients with count=."
        )

    def _randomness_cause(self) -> str:
        if not self.draws:
            return ""
        return (
            f"The random numbers drawn {self.draws} differ from one process's, and verify couldn't give each "
            "example the same ones. Draw them for the global batch from one seed, or seed them by example."
        )

    def _has_uneven_means(self) -> bool:
        """Whether a term of the loss weighs more on one rank than on another."""
        divisors = [each.explicit * each.terms for rank in self.ranks for each in rank.divisors]
        finite = [abs(divisor) for divisor in divisors if math.isfinite(divisor)]
        return bool(finite) and not _close(min(finite), max(finite), self.tolerance)

    def _constant_divisor(self) -> float | None:
        """The number that the code divides its loss by, if it is the same in both runs."""
        divisors = {each.explicit for seen in (self.alone, *self.ranks) for each in seen.divisors}
        return round(divisors.pop(), 6) if len(divisors) == 1 else None

    def _has_one_backward(self) -> bool:
        """With one backward in a step, no divisor can be the number of micro-batches."""
        return len(self.alone.divisors) == 1


def integer_ratio(factor: float, tolerance: float) -> int | None:
    """The integer N of at least 2 for which the factor is N or 1 / N, if there is one."""
    times = max(factor, 1 / factor) if factor > 0 else 0.0
    return round(times) if round(times) >= 2 and abs(times / round(times) - 1) <= tolerance else None


def _close(actual: object, expected: object, tolerance: float) -> bool:
    numbers = isinstance(actual, float) and isinstance(expected, float)
    return numbers and math.isclose(actual, expected, rel_tol=tolerance)  # type: ignore[arg-type]
