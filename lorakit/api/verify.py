"""`verify`: do the same work on one process and on the ranks, and compare every step.

Run the work on one process and on the ranks, and once more where a mismatch may be verify's own doing.
"""

import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from lorakit.api.calls import lorakit_errors_as_themselves
from lorakit.api.jobs import for_ranks
from lorakit.api.preflight import preflight, rank_count, with_adapters_tokenizer
from lorakit.checks import require_count, require_number
from lorakit.engine.experiment import Experiment
from lorakit.engine.overflow import Fp16Overflow
from lorakit.errors import ConfigError, RankError
from lorakit.parallel import process
from lorakit.parallel.gather_rows import SplitBatchError
from lorakit.parallel.layout import Layout
from lorakit.parity.comparison import Check, Comparison
from lorakit.parity.draws import RowSeeder, split_orders
from lorakit.parity.observed_runs import observe_experiment, observe_function
from lorakit.parity.trace import Guide, Trace
from lorakit.planning.fit import micro_batch_size
from lorakit.ranks.pool import Ranks, already_on_ranks, warm_ranks
from lorakit.views import style
from lorakit.views.parity import ParityView

#: A comparison, and what the user should know about how it was made.
Compared = tuple[Comparison, list[str]]


def compare_experiment(experiment: Experiment, ranks: Ranks, steps: int, tolerance: float | None) -> Compared:
    """One process takes no more examples at once than a rank does, so that their activations fit.

    It groups them otherwise, or a loss that depends on the grouping would pass. A loss that gathers the
    ranks' examples is right and depends on it too, so after a mismatch the whole batch has the last word.
    """
    experiment = with_adapters_tokenizer(experiment)
    prepared, layout = preflight(experiment, ranks.size), experiment.layout
    if experiment.micro_batch_size == "auto":
        experiment = experiment.replace(
            micro_batch_size=ranks.run(micro_batch_size, for_ranks(experiment), prepared)[0]
        )
    one_rank = Layout(
        recompute=layout.recompute, offload_activations=layout.offload_activations, blocks=layout.blocks
    )
    unsplit = experiment.replace(layout=one_rank, compile=False)

    def compare(rows: int | None) -> Comparison:
        one = unsplit.replace(micro_batch_size=rows) if rows else unsplit
        with lorakit_errors_as_themselves():
            arguments = (for_ranks(one), prepared, steps, None, bool(rows))
            alone = _stepped(warm_ranks(1, ranks.device).run(observe_experiment, *arguments)[0])
            split = experiment.replace(compile=experiment.compile and _can_compare_compiled(alone))
            traces = ranks.run(observe_experiment, for_ranks(split), prepared, steps, alone.guide)
        return _compared(alone, traces, tolerance)

    replicate, shard, _ = layout.sizes(ranks.size)
    share = math.ceil(experiment.batch_size / (replicate * shard))
    if experiment.loss is not None:  # Examples that come one at a time can't be grouped otherwise.
        share = max(share, 2)
    if experiment.micro_batch_size or share >= experiment.batch_size:
        return compare(None), []
    try:
        in_parts, remark = compare(share), f"One process took each batch in parts of {share}, as a rank does."
    except SplitBatchError:
        return compare(None), []
    if not in_parts.unexplained:
        return in_parts, [remark]
    try:
        return compare(None), []
    except RankError as error:
        if not isinstance(error.cause, torch.OutOfMemoryError | MemoryError):
            raise
        return in_parts, [f"{remark} The whole batch didn't fit, which matters if the loss spans examples."]


def _can_compare_compiled(alone: Trace) -> bool:
    """Whether compiled ranks can be expected to match this eager run.

    Random numbers inside a compiled graph can't be controlled. In 16 bits, a correct graph rounds differently
    enough to be reported as a mismatch.
    """
    return not (alone.has_dropout or alone.draws or alone.dtypes & {torch.bfloat16, torch.float16})


def compare_function(
    fn: Callable[..., Any],
    reference: Callable[..., Any],
    args: tuple[Any, ...],
    ranks: Ranks,
    steps: int,
    tolerance: float | None,
) -> Compared:
    """Run the function as it is. If random noise spoils the comparison, seed each example and retry."""

    def observe(
        on: Ranks, work: Callable[..., Any], guide: Guide | None, seeder: RowSeeder | None
    ) -> list[Trace]:
        with tempfile.TemporaryDirectory() as scratch:
            return on.run(observe_function, work, args, steps, guide, seeder, Path(scratch))

    def run_alone(seeder: RowSeeder | None) -> Trace:
        try:
            trace = observe(warm_ranks(1, ranks.device), reference, None, seeder)[0]
        except Exception as error:
            error.add_note(
                "This was verify's one-process run. Size layouts and batches by lk.world_size(), "
                "or pass a one-process function as reference=."
            )
            raise
        return _stepped(trace)

    def compare(alone: Trace, seeder: RowSeeder | None) -> Comparison:
        return _compared(alone, observe(ranks, fn, alone.guide, seeder), tolerance)

    as_it_is = compare(run_alone(None), None)
    if not (as_it_is.shares and _may_be_the_draws(as_it_is)):
        return as_it_is, []
    alone, tried = run_alone(RowSeeder(as_it_is.shares)), []
    for order in split_orders(as_it_is.shares):
        tried.append(compare(alone, RowSeeder(as_it_is.shares, order, as_it_is.tensor_ranks)))
        if not _may_be_the_draws(tried[-1]):
            return tried[-1], [
                "The function was run again, with the same draws for each example on both sides."
            ]
    return max(tried, key=_checks_passed), []


def _may_be_the_draws(comparison: Comparison) -> bool:
    found = comparison.first_mismatch
    return found is not None and found.kind in ("input", "gradient") and found.step in comparison.unexplained


def _checks_passed(comparison: Comparison) -> int:
    return next(at for at, check in enumerate(comparison.checks) if not check.ok)


def _compared(alone: Trace, ranks: list[Trace], tolerance: float | None) -> Comparison:
    _stepped(max(ranks, key=lambda trace: trace.taken))
    return Comparison(alone, ranks, tolerance)


def _stepped(trace: Trace) -> Trace:
    if not trace.steps:
        raise ConfigError(
            "verify saw no optimizer step, so it has nothing to compare. "
            "Train with a torch.optim optimizer, and call its step() at least once."
        )
    return trace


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
        steps = steps or _EXPERIMENT_STEPS
        try:
            comparison, notes = compare_experiment(work, group, steps, tolerance)
        except Fp16Overflow:
            comparison, notes = compare_experiment(work.replace(precision="fp32"), group, steps, tolerance)
            notes.append("The model overflows in fp16, so it ran in fp32, as training would.")
        if comparison.ranks[0].compiled:
            notes.append("The ranks ran with compile=True, and the one process ran eagerly.")
        elif work.compile:
            notes.append("The blocks weren't compiled. That takes fp32, with no dropout or random draws.")
        return Parity(comparison, notes)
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
    if any(trace.has_dropout for trace in (alone, *comparison.ranks)):
        yield "Dropout was switched off for the comparison."
    if next(iter(alone.steps.values())).indices is not None and alone.draws:
        yield "The experiment draws random numbers. Where possible, each example got the same twice."
    elif comparison.shares:
        _, site = next(iter(comparison.shares))
        yield f"The function draws random numbers for each rank's examples, {site.where}."
    if alone.guide.nudged:
        yield "Matrices that start at zero, such as lora_B, got small values, so that no gradient hides."
    if alone.raised_eps:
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
