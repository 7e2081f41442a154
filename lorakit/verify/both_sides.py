"""Run the work on one process and on the ranks, and once more where a mismatch may be verify's own doing."""

import math
from collections.abc import Callable
from typing import Any

import torch

from lorakit.errors import ConfigError, RankError
from lorakit.parallel.layout import Layout
from lorakit.plan.fit import micro_batch_size
from lorakit.ranks.pool import Ranks
from lorakit.ranks.warm import warm_ranks
from lorakit.runs.preflight import for_ranks, preflight
from lorakit.runs.run import lorakit_errors_as_themselves
from lorakit.train.experiment import Experiment
from lorakit.verify.comparison import Comparison
from lorakit.verify.dealing import Dealer, orders
from lorakit.verify.observed_runs import observe_experiment, observe_function
from lorakit.verify.trace import Trace

#: A comparison, and what the user should know about how it was made.
Compared = tuple[Comparison, list[str]]


def compare_experiment(experiment: Experiment, ranks: Ranks, steps: int, tolerance: float | None) -> Compared:
    """One process takes no more examples at once than a rank does, so that their activations fit.

    It groups them otherwise, or a loss that depends on the grouping would pass. A loss that gathers the
    ranks' examples is right and depends on it too, so after a mismatch the whole batch has the last word.
    """
    prepared, layout = preflight(experiment, ranks.size), experiment.layout
    if experiment.micro_batch_size == "auto":
        experiment = experiment.replace(
            micro_batch_size=ranks.run(micro_batch_size, for_ranks(experiment), prepared)[0]
        )
    unsplit = experiment.replace(layout=Layout(recompute=layout.recompute, blocks=layout.blocks))

    def compare(rows: int | None) -> Comparison:
        one = unsplit.replace(micro_batch_size=rows) if rows else unsplit
        with lorakit_errors_as_themselves():
            arguments = (for_ranks(one), prepared, steps, None, bool(rows))
            alone = _stepped(warm_ranks(1, ranks.device).run(observe_experiment, *arguments)[0])
            traces = ranks.run(observe_experiment, for_ranks(experiment), prepared, steps, alone.guide)
        return _compared(alone, traces, tolerance)

    replicate, shard, _ = layout.sizes(ranks.size)
    share = math.ceil(experiment.batch_size / (replicate * shard))
    if experiment.loss is not None:  # Examples that come one at a time can't be grouped otherwise.
        share = max(share, 2)
    if experiment.micro_batch_size or share >= experiment.batch_size:
        return compare(None), []
    in_parts, remark = compare(share), f"One process took each batch in parts of {share}, as a rank does."
    if not in_parts.unexplained:
        return in_parts, [remark]
    try:
        return compare(None), []
    except RankError as error:
        if not isinstance(error.cause, torch.OutOfMemoryError | MemoryError):
            raise
        return in_parts, [f"{remark} The whole batch didn't fit, which matters if the loss spans examples."]


def compare_function(
    fn: Callable[..., Any],
    reference: Callable[..., Any],
    args: tuple[Any, ...],
    ranks: Ranks,
    steps: int,
    tolerance: float | None,
) -> Compared:
    """The function runs as it is. If the ranks' own noise then spoils the comparison, that is dealt out."""

    def run_alone(dealer: Dealer | None) -> Trace:
        try:
            trace = warm_ranks(1, ranks.device).run(observe_function, reference, args, steps, None, dealer)[0]
        except Exception as error:
            error.add_note(
                "This was verify's one-process run. Size layouts and batches by lk.world_size(), "
                "or pass a one-process function as reference=."
            )
            raise
        return _stepped(trace)

    def compare(alone: Trace, dealer: Dealer | None) -> Comparison:
        return _compared(alone, ranks.run(observe_function, fn, args, steps, alone.guide, dealer), tolerance)

    as_it_is = compare(run_alone(None), None)
    if not (as_it_is.shares and _may_be_the_draws(as_it_is)):
        return as_it_is, []
    alone, tried = run_alone(Dealer(as_it_is.shares)), []
    for order in orders(as_it_is.shares):
        tried.append(compare(alone, Dealer(as_it_is.shares, order, as_it_is.tensor_ranks)))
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
