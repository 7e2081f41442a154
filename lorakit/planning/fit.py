"""Predict whether an experiment fits its device, and suggest settings that would. This runs on the ranks."""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from lorakit.data.prepare import Prepared
from lorakit.engine.build import adapted_model, precision_of
from lorakit.engine.experiment import Experiment
from lorakit.parallel import process
from lorakit.parallel.host_memory import host_memory
from lorakit.parallel.layout import Layout
from lorakit.parallel.precision import FROZEN_DTYPE
from lorakit.parallel.randomness import own_random_state
from lorakit.planning.costs import USABLE, Costs, Workload, largest_micro_batch, workload
from lorakit.tasks.text.generating import DEFAULT_NEW_TOKENS
from lorakit.tasks.text.prompts import lacks_answers
from lorakit.views.style import size

_GENERAL_ADVICE = (
    "Try a smaller micro_batch_size or max_length, Layout(recompute=True), shard=, a precision of 16 bits, "
    "or 4 bits."
)
#: If a run that was predicted to fit runs out of memory, the advice aims for this share of the prediction.
_TARGET_SHARE = 0.7


def micro_batch_size(experiment: Experiment, prepared: Prepared) -> int | None:
    """Resolve the micro-batch size, and warn if the run can't fit its device. Call it on every rank."""
    given = experiment.micro_batch_size
    if given != "auto" and process.device().type == "cpu":
        return given
    room = min(process.all_gather(_available_bytes()))
    return process.on_first_rank(lambda: _checked_size(experiment, prepared, room))


def fitting_size(experiment: Experiment, prepared: Prepared) -> int | None:
    """The micro-batch size, lowered if the plan says that it doesn't fit the GPU. Call it on every rank.

    A user's loss may depend on which examples it sees together, so it keeps its size.
    """
    given, layout = experiment.micro_batch_size, experiment.layout.resolved()
    if process.device().type == "cpu" or experiment.loss is not None:
        return given
    room = min(process.all_gather(_available_bytes()))

    def lowered() -> int | None:
        work = _workload(experiment, prepared)
        if work is None or Costs(work, layout).peak() <= room:
            return given
        return largest_micro_batch(work, layout, room) or 1

    return process.on_first_rank(lowered)


@contextmanager
def advising_on_memory(prepared: Prepared, in_use: Callable[[], tuple[Experiment, bool]]) -> Iterator[None]:
    """Add settings that would fit to an out-of-memory error. This needs no other rank.

    `in_use` gives the experiment as it is by then, and whether it could run in a lower precision.
    """
    try:
        yield
    except torch.OutOfMemoryError as error:
        experiment, may_narrow = in_use()
        advice, room = _GENERAL_ADVICE, _available_bytes()
        if work := _workload(experiment, prepared):
            peak = Costs(work, experiment.layout.resolved()).peak()
            target = _TARGET_SHARE * peak if peak <= room else room
            advice = _what_fits(experiment, prepared, work, target, may_narrow)
        raise torch.OutOfMemoryError(f"{error}\n\n{advice}").with_traceback(error.__traceback__) from None


def _checked_size(experiment: Experiment, prepared: Prepared, room: float) -> int | None:
    given: Any = experiment.micro_batch_size
    work, layout = _workload(experiment, prepared), experiment.layout.resolved()
    if work is None:
        if given == "auto":
            print("This run's memory can't be predicted, so micro_batch_size=\"auto\" sets no limit.")
        return None if given == "auto" else given
    if given == "auto":
        work = replace(work, micro_batch_size=largest_micro_batch(work, layout, room) or 1)
        print(f'micro_batch_size="auto" is {work.micro_batch_size}.')
    if (peak := Costs(work, layout).peak()) > room:
        warnings.warn(
            f"With its longest examples this run needs about {size(peak)} a rank, and has {size(room)}. "
            + _what_fits(experiment, prepared, work, room),
            stacklevel=1,
        )
    return work.micro_batch_size


def _what_fits(
    experiment: Experiment, prepared: Prepared, work: Workload, room: float, may_narrow: bool = True
) -> str:
    """Return advice that combines remedies, cheapest first, until at least one example at a time fits."""
    layout, changes = experiment.layout.resolved(), []
    for change, changed_layout, changed_work in _remedies(experiment, prepared, work, layout, may_narrow):
        changes += [change] if change else []
        if rows := largest_micro_batch(changed_work, changed_layout, room):
            return f"By the plan it fits with {', '.join([*changes, f'micro_batch_size={rows}'])}."
    return "By the plan no setting makes it fit these devices. Use more of them, or smaller examples."


def _remedies(
    experiment: Experiment, prepared: Prepared, work: Workload, layout: Layout, may_narrow: bool
) -> Iterator[tuple[str, Layout, Workload]]:
    yield "", layout, work
    if not layout.recompute:
        yield "recompute=True", (layout := replace(layout, recompute=True)), work
    one_row = replace(work, micro_batch_size=1)
    if Costs(replace(one_row, compile=False), layout).peak() < Costs(one_row, layout).peak():
        experiment = experiment.replace(compile=False)
        yield "compile=False", layout, (work := replace(work, compile=False))
    if layout.replicate != 1 or not layout.reshard:
        layout = replace(layout, replicate=1, shard=layout.data_size(), reshard=True)
        yield f"shard={layout.shard} with replicate=1 and reshard=True", layout, work
    narrow = precision_of(experiment.replace(precision="auto"))
    if may_narrow and FROZEN_DTYPE[narrow].itemsize < FROZEN_DTYPE[precision_of(experiment)].itemsize:
        experiment = experiment.replace(precision=narrow)
        yield f'precision="{narrow}"', layout, (work := _workload(experiment, prepared) or work)
    base = experiment.pretrained
    if base and not base.quantize and experiment.lora is not None:
        work = _workload(experiment.replace(model=base.changed(quantize="nf4")), prepared) or work
        yield 'quantize="nf4"', layout, work
    if not layout.offload_activations and process.device().type == "cuda":
        yield "offload_activations=True", (layout := replace(layout, offload_activations=True)), work
    if not layout.cpu_offload and process.device().type == "cuda":
        yield "cpu_offload=True", replace(layout, cpu_offload=True), work


def _workload(experiment: Experiment, prepared: Prepared) -> Workload | None:
    """Return a step of the longest examples, or None if the model or their size isn't known."""
    objective = prepared.task.objective
    if not ((prepared.longest or objective.has_meta_forward) and experiment.pretrained):
        return None
    precision, given = precision_of(experiment), experiment.micro_batch_size
    with process.using_device("cpu"), own_random_state(0):
        work, _ = workload(
            adapted_model(experiment, objective.spec, shapes_only=True),
            experiment.layout.resolved(),
            precision=precision,
            example=objective.meta_forward if objective.has_meta_forward else None,
            length=prepared.longest + (DEFAULT_NEW_TOKENS if lacks_answers(objective) else 0),
            own_loss=experiment.loss is not None,
            adapted=experiment.lora is not None,
            optimizer="sgd" if experiment.optimizer == "sgd" else "adamw",
            ema=experiment.ema is not None,
            batch_size=experiment.batch_size,
            micro_batch_size=None if isinstance(given, str) else given,
            compile=experiment.compile,
        )
    return work if work.trace else None


def _available_bytes() -> float:
    """Return the bytes that a rank may use. It ignores what is free now, so a resume gets the same answer."""
    if process.device().type == "cuda":
        return USABLE * torch.cuda.mem_get_info()[1]
    ranks_here = int(os.environ.get("LOCAL_WORLD_SIZE", process.world_size()))
    return host_memory().total / ranks_here / 2
