"""Why a check failed. Each cause rests on something that was observed; with none, it says what differs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.linalg import norm

from lorakit.parity.trace import ObservedStep

SAME_DATA = "Data ranks get the same data. Give each its own part of the batch, as lk.loader does."
SAME_MASKS = "Data ranks draw the same dropout masks. Seed each differently once the model is built."
OTHER_MASKS = (
    "The ranks of a tensor group draw different dropout masks for an activation that they all hold, so their "
    "copies drift apart. Seed by the data rank, not by the rank."
)
NOT_FINITE = "It isn't finite, so nothing can be compared. Lower the learning rate or the loss scale."
NOT_TRAINED = "It isn't trained everywhere. Give all optimizers the same parameters."
PARTLY_AVERAGED = "Only some ranks update the average, and each holds only its shards. Update it on all."
LOCAL_CLIPPING = "Each shard is scaled on its own, as in clipping by a local norm. Use lk.clip_gradients."
UNSYNCED = {
    "bypassed": "the forward went past DDP, so nothing was all-reduced. Call the wrapper, not its .module.",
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
    "clipped": "each clips by a norm of its own. Use lk.clip_gradients.",
    "weight": "their optimizers made different updates from the same gradient.",
    "ema": "their averages of the same weights differ.",
}
_DIFFERENCES = {
    "initial": "The ranks start from other weights than one process does. Seed the model alike in both.",
    "clipped": "The gradient matches until it is clipped. Clip by the whole model's norm: lk.clip_gradients.",
    "weight": "The gradient matches but the update doesn't, though the optimizer's settings are the same.",
    "ema": "The weights match but their average doesn't. Use the same decay, and update it after the step.",
}
_ONE_PROCESS_IS_OFF = "If so, the ranks are right and the one process isn't. "


@dataclass
class Evidence:
    """What both sides saw of one step."""

    alone: ObservedStep
    ranks: Sequence[ObservedStep]
    tensor_ranks: int
    tolerance: float
    #: Where random numbers have differed by now, and a frozen weight that differs. Each may be empty.
    draws: str
    frozen: str
    #: What `compare_inputs` found.
    inputs: tuple[int, int, bool] | None

    @property
    def is_experiment(self) -> bool:
        return self.alone.indices is not None

    @property
    def data_ranks(self) -> int:
        return len(self.ranks) // self.tensor_ranks

    def loss_error(self, *, summed: bool | None = None) -> float | None:
        """A rank's loss is either a mean or, if `summed`, its part of a sum. By default, whichever fits."""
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

    def other_data(self) -> str:
        """How the ranks' examples differ from the one process's, if they do."""
        if self.inputs is None:
            return ""
        expected, actual, same_rows = self.inputs
        advice = "Split the same global batch between them."
        if actual != expected:
            return (
                f"The ranks saw other data than one process did: {actual} examples for {expected}. {advice}"
            )
        if same_rows:
            return ""
        return self._randomness() or f"The ranks saw other data than one process did. {advice}"

    def other_loss(self) -> str:
        found = []
        if self.frozen:
            found.append(f"The frozen weight {self.frozen} isn't the one process's. Build or load it alike.")
        if any(rank.has_batch_norm for rank in self.ranks) and self.data_ranks > 1:
            found.append(
                "BatchNorm takes its statistics from each rank's own examples. Use SyncBatchNorm, another "
                "norm, or eval mode."
            )
        if self._has_uneven_means():
            fix = "divide by the global count (lk.sync_gradients has count=)"
            fix = "return (sum, count) from the loss" if self.is_experiment else fix
            found.append(f"It is a mean of per-rank means whose counts differ: {fix}.")
        if self.draws:
            found.append(self._randomness())
        elif self.is_experiment and self.inputs and self.inputs[0] == self.inputs[1] and not self.inputs[2]:
            found.append(
                "The same examples reach the model with other values, as when a dataset draws random "
                "numbers from a generator of its own, or a batch's examples are mixed."
            )
        unknown = "Nothing observed says why. Look for targets that differ, and terms that span examples."
        return " ".join(["The ranks minimise another loss.", *(found or [unknown])])

    def difference(self, kind: str) -> str:
        """The cause where the ranks agree with each other, and no simple factor explains their result."""
        if kind != "gradient":
            return _DIFFERENCES[kind]
        if self.loss_matches() and not self._has_uneven_means():  # Such means may be near the true one.
            return "The loss matches but its gradient doesn't. Look at the sync, and clip only after it."
        if self.loss_error() is None:
            return f"The ranks agree on another gradient than one process's. {self._randomness()}".strip()
        return self.other_loss()

    def disagreement(self, kind: str, name: str, copies_add_up: bool) -> str:
        if kind != "gradient":
            return f"The ranks disagree: {_DISAGREEMENTS[kind]}"
        reason = self.ranks[0].unsynced.get(name, "")
        if self.tensor_ranks > 1 and copies_add_up:
            found = "their gradients add up to the right one. Sum that of a replicated factor over the group."
        elif reason and self.data_ranks > 1 and not self.is_experiment:
            found = UNSYNCED[reason]
        else:
            found = "each has a gradient of its own at the step. Reduce it over the ranks first."
        return f"The ranks disagree: {found} {self._randomness() if self.data_ranks == 1 else ''}".strip()

    def other_settings(self, name: str) -> str:
        for key, expected in self.alone.settings.get(name, {}).items():
            for actual in (rank.settings.get(name, {}).get(key, expected) for rank in self.ranks):
                if actual != expected and not _close(actual, expected, self.tolerance):
                    return (
                        f"The gradient matches but the update doesn't: the optimizer's {key} is {actual} on "
                        f"a rank and {expected} in one process. Does it depend on the number of ranks?"
                    )
        return ""

    def off_by(self, name: str, factor: float, goal: np.ndarray) -> str:
        if factor == 0:
            return "It is zero on the ranks. Is this parameter the one that the model uses?"
        times = whole_ratio(factor, self.tolerance)
        if times is None:
            advice = "Divide by the global count, and clip by the global norm."
            return f"It is off by a factor of {factor:.4g}. {advice}"
        constant = self._constant_divisor()
        if factor > 1:
            from_backward = self.alone.norms_from_backward.get(name, 0.0)
            # A sketch's length is only within a few percent of its tensor's.
            if _close(from_backward, times * norm(goal), 0.15) or (constant == times and self._once()):
                return (
                    f"It is {times} times one process's, which divides by {times} although it is alone: a "
                    f"constant seems to stand for the number of ranks. {_ONE_PROCESS_IS_OFF}"
                    "Divide by lk.world_size()."
                )
            return f"It is too large by a factor of {times}: a sum over the ranks where a mean is wanted."
        too_small = f"It is too small by a factor of {times}"
        if not self.loss_matches(summed=True) or self.is_experiment:
            return f"{too_small}: it is divided by the number of ranks once too often."
        averaged = f"{too_small}: the ranks' losses add up to one process's, yet the sync averages."
        if constant is None:
            return f"{averaged} It is divided by the number of ranks once too often."
        if constant == 1:
            return f"{averaged} Take a mean in the loss, or use lk.sync_gradients with count=."
        return (
            f"{averaged} Both sides divide by the constant {constant:g}. Is that a rank's share of the "
            f"batch? {_ONE_PROCESS_IS_OFF}Take a mean, or use lk.sync_gradients with count=."
        )

    def _randomness(self) -> str:
        if not self.draws:
            return ""
        return (
            f"The random numbers drawn {self.draws} differ from one process's, and verify couldn't give each "
            "example the same ones. Draw them for the global batch from one seed, or seed them by example."
        )

    def _has_uneven_means(self) -> bool:
        """Whether a term of the loss weighs more on one rank than on another."""
        divisors = [each.written * each.terms for rank in self.ranks for each in rank.divisors]
        finite = [abs(divisor) for divisor in divisors if math.isfinite(divisor)]
        return bool(finite) and not _close(min(finite), max(finite), self.tolerance)

    def _constant_divisor(self) -> float | None:
        """What the code divides its loss by, if that is the same on both sides."""
        written = {each.written for seen in (self.alone, *self.ranks) for each in seen.divisors}
        return round(written.pop(), 6) if len(written) == 1 else None

    def _once(self) -> bool:
        """Whether a step has one backward, so that no divisor is there for micro-batches."""
        return len(self.alone.divisors) == 1


def whole_ratio(factor: float, tolerance: float) -> int | None:
    """N, if the factor is N or 1 / N."""
    times = max(factor, 1 / factor) if factor > 0 else 0.0
    return round(times) if round(times) >= 2 and abs(times / round(times) - 1) <= tolerance else None


def _close(actual: object, expected: object, tolerance: float) -> bool:
    numbers = isinstance(actual, float) and isinstance(expected, float)
    return numbers and math.isclose(actual, expected, rel_tol=tolerance)  # type: ignore[arg-type]
