"""`verify`: do the same work on one process and on the ranks, and compare every step."""

from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import Any

import pandas as pd

from lorakit.checks import require_count, require_number
from lorakit.errors import ConfigError
from lorakit.parallel import process
from lorakit.parallel.layout import Layout
from lorakit.ranks.pool import Ranks, already_on_ranks
from lorakit.ranks.warm import warm_ranks
from lorakit.runs.preflight import for_ranks, preflight, rank_count
from lorakit.runs.run import lorakit_errors_as_themselves
from lorakit.train.experiment import Experiment
from lorakit.verify.comparison import Check, Comparison
from lorakit.verify.observed_runs import observe_experiment, observe_function
from lorakit.verify.observer import Trace
from lorakit.views import style
from lorakit.views.parity import ParityView

_EXPERIMENT_STEPS, _FUNCTION_STEPS = 3, 20


class Parity(ParityView):
    """What `verify` found. It is true if the ranks match one process, and displays as a table and a picture.

    `first_mismatch` is None, or has the `.step`, `.name`, `.kind` and likely `.cause` of the first check that
    failed. `data` has a row per check: `step, kind, name, error, tolerance, cause, ok`.
    """

    def __init__(self, comparison: Comparison) -> None:
        checks = list(comparison.checks())
        self.first_mismatch: Check | None = next((check for check in checks if not check.ok), None)
        self.ok = self.first_mismatch is None
        ranks, steps = style.counted(len(comparison.ranks), "rank"), style.counted(comparison.steps, "step")
        remarks = list(_remarks(comparison))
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
    `lk.world_size()`, and compares its first 20 optimizer steps. It may use lorakit's building blocks or
    plain PyTorch. `reference(*args)`, if given, is the one-process function to compare with.

    Both runs have dropout off, small values in trainable matrices that start at zero, and a larger eps in
    Adam, so that neither can a bug hide nor rounding pass for one. `steps` changes how many steps are
    compared. `tolerance`, a relative error per tensor, follows the precision by default.
    """
    _check_arguments(work, args, steps, ranks, reference, tolerance)
    if isinstance(ranks, Ranks):
        count, device = ranks.size, ranks.device
    else:
        count = ranks or (rank_count(work.layout, device) if isinstance(work, Experiment) else 2)
        device = process.choose_device(device, count)
    group = ranks if isinstance(ranks, Ranks) else warm_ranks(count, device)
    if isinstance(work, Experiment):
        prepared, steps = preflight(work, count), steps or _EXPERIMENT_STEPS
        unsplit = for_ranks(work.replace(layout=Layout()))
        with lorakit_errors_as_themselves():
            alone = _stepped(warm_ranks(1, device).run(observe_experiment, unsplit, prepared, steps, None)[0])
            traces = group.run(observe_experiment, for_ranks(work), prepared, steps, alone.guide)
    else:
        steps = steps or _FUNCTION_STEPS
        try:
            alone = warm_ranks(1, device).run(observe_function, reference or work, args, steps, None)[0]
        except Exception as error:
            error.add_note(
                "This was verify's one-process run. Size layouts and batches by lk.world_size(), "
                "or pass a one-process function as reference=."
            )
            raise
        traces = group.run(observe_function, work, args, steps, _stepped(alone).guide)
    _stepped(max(traces, key=lambda trace: trace.taken))
    return Parity(Comparison(alone, traces, tolerance))


def _remarks(comparison: Comparison) -> Iterator[str]:
    alone = comparison.alone
    growth = " at step 1, and grows as rounding adds up" if comparison.precision == "fp32" else ""
    yield f"Errors are relative; in {comparison.precision} the tolerance is {comparison.tolerance:g}{growth}."
    if comparison.precision != "fp32":
        yield "At this precision only gross errors stand out from rounding. Verify in fp32 for a sharp check."
    if alone.taken > len(alone.steps):
        yield f"Only the first {len(alone.steps)} of {alone.taken} steps were compared. Pass steps= for more."
    if any(trace.dropout for trace in (alone, *comparison.ranks)):
        yield "Dropout was switched off for the comparison."
    if alone.draws:
        yield "Warning: the model draws random numbers beside dropout's, which alone can cause a mismatch."
    if alone.guide.nudged:
        yield "Matrices that start at zero, such as lora_B, got small values, so that no gradient hides."
    if alone.calmed:
        yield "The optimizer's eps was raised to the gradient's size, so that it doesn't amplify rounding."


def _stepped(trace: Trace) -> Trace:
    if not trace.steps:
        raise ConfigError(
            "verify saw no optimizer step, so it has nothing to compare. "
            "Train with a torch.optim optimizer, and call its step() at least once."
        )
    return trace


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
