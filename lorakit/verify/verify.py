"""`verify`: do the same work on one process and on the ranks, and compare every step."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from typing import Any

import pandas as pd

from lorakit.checks import require_count, require_number
from lorakit.errors import ConfigError
from lorakit.parallel import process
from lorakit.ranks.pool import Ranks, already_on_ranks
from lorakit.ranks.warm import warm_ranks
from lorakit.runs.preflight import rank_count
from lorakit.train.experiment import Experiment
from lorakit.verify.both_sides import compare_experiment, compare_function
from lorakit.verify.comparison import Check, Comparison
from lorakit.views import style
from lorakit.views.parity import ParityView

_EXPERIMENT_STEPS, _FUNCTION_STEPS = 3, 20


class Parity(ParityView):
    """What `verify` found. It is true if the ranks match one process, and displays as a table and a picture.

    `first_mismatch` is None, or has the `.step`, `.name`, `.kind` and likely `.cause` of the first check that
    failed. `data` has a row per check: `step, kind, name, error, tolerance, cause, ok`.
    """

    def __init__(self, comparison: Comparison, notes: Sequence[str] = ()) -> None:
        checks = comparison.checks
        self.first_mismatch: Check | None = comparison.first_mismatch
        self.ok = self.first_mismatch is None
        ranks = style.counted(len(comparison.ranks), "rank")
        steps = style.counted(len(comparison.steps), "step")
        remarks = [*_remarks(comparison), *notes]
        if (found := self.first_mismatch) is None:
            headline = f"{steps} on {ranks} gave what one process gives"
        else:
            headline = f"The first mismatch on {ranks} is at step {found.step}: {found.subject}"
            remarks.insert(0, found.cause)
        super().__init__(
            pd.DataFrame([asdict(check) | {"ok": check.ok} for check in checks]), headline, remarks
        )

    def __bool__(self) -> bool:
        return self.ok


def verify(
    work: Experiment | Callable[..., Any],
    /,
    *args: Any,
    steps: int | None = None,
    ranks: int | Ranks | None = None,
    reference: Callable[..., Any] | None = None,
    device: str = "auto",
    tolerance: float | None = None,
) -> Parity:
    """Check that training on several ranks gives what one process gives. Returns a `Parity`.

    `verify(exp)` runs 3 steps of an `Experiment` on its layout, and writes no run folder.

    `verify(fn, *args, ranks=2)` calls `fn(*args)`, a training function that splits its data by
    `lk.world_size()`, and compares the first 20 steps of each optimizer. It may use lorakit's building
    blocks or plain PyTorch. `reference(*args)`, if given, is the one-process function to compare with.

    Both runs have dropout off, small values in trainable matrices that start at zero, and a larger eps in
    Adam, so that neither can a bug hide nor rounding pass for one. Noise is drawn alike for each example.
    `steps` changes how many steps are compared. `tolerance`, a relative error per tensor, follows the
    precision by default.
    """
    _check_arguments(work, args, steps, ranks, reference, tolerance)
    if isinstance(ranks, Ranks):
        count, device = ranks.size, ranks.device
    else:
        count = ranks or (rank_count(work.layout, device) if isinstance(work, Experiment) else 2)
        device = process.choose_device(device, count)
    group = ranks if isinstance(ranks, Ranks) else warm_ranks(count, device)
    if isinstance(work, Experiment):
        return Parity(*compare_experiment(work, group, steps or _EXPERIMENT_STEPS, tolerance))
    return Parity(
        *compare_function(work, reference or work, args, group, steps or _FUNCTION_STEPS, tolerance)
    )


def _remarks(comparison: Comparison) -> Iterator[str]:
    alone = comparison.alone
    growth = " at step 1, and grows as rounding adds up" if comparison.precision == "fp32" else ""
    yield f"Errors are relative; in {comparison.precision} the tolerance is {comparison.tolerance:g}{growth}."
    if comparison.precision != "fp32":
        yield "At this precision only gross errors stand out from rounding. Verify in fp32 for a sharp check."
    if alone.taken > (compared := len(alone.steps)):
        which = "the first " if max(alone.steps) == compared else ""
        yield f"Only {which}{compared} of {alone.taken} steps were compared. Pass steps= for more."
    if any(seen.masks for trace in (alone, *comparison.ranks) for seen in trace.steps.values()):
        yield "Dropout was switched off for the comparison."
    if next(iter(alone.steps.values())).indices is not None and alone.draws:
        yield "The experiment draws random numbers. Where possible, each example got the same twice."
    elif comparison.shares:
        _, site = next(iter(comparison.shares))
        yield f"The function draws random numbers for each rank's examples, {site.where}."
    if alone.guide.nudged:
        yield "Matrices that start at zero, such as lora_B, got small values, so that no gradient hides."
    if alone.calmed:
        yield "The optimizer's eps was raised to the gradient's size, so that it doesn't amplify rounding."


def _check_arguments(
    work: object, args: tuple[Any, ...], steps: object, ranks: object, reference: object, tolerance: object
) -> None:
    if already_on_ranks():
        raise ConfigError("verify starts ranks of its own. Call it from a plain cell or script.")
    if isinstance(work, Experiment):
        if args or reference is not None:
            raise ConfigError("arguments and reference= are for a function. Call verify(exp, steps=3).")
    elif not callable(work):
        raise ConfigError(f"verify takes an lk.Experiment or a training function, not {work!r:.80}.")
    if not (reference is None or callable(reference)):
        raise ConfigError(f"reference must be a one-process training function, not {reference!r:.80}.")
    if steps is not None:
        require_count("steps", steps)
    if not (ranks is None or isinstance(ranks, Ranks)):
        require_count("ranks", ranks)
    if tolerance is not None:
        require_number("tolerance", tolerance, 1e-12)
