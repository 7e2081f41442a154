"""Using a model: held-out metrics in which each example counts once, answers and predictions."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn

from lorakit.parallel import process
from lorakit.parallel.fsdp import staying_gathered
from lorakit.parallel.randomness import own_random_state
from lorakit.tasks.preference import Preference
from lorakit.tasks.task import Examples, Task
from lorakit.train.batches import load_batch, micro_batches, pads
from lorakit.train.experiment import Experiment
from lorakit.train.references import fill_references


@contextmanager
def inference(model: nn.Module, seed: int) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    try:
        with torch.no_grad(), own_random_state(seed), staying_gathered(model.eval()):
            yield
    finally:
        for module, training in modes.items():
            module.training = training


def evaluate(
    model: nn.Module,
    task: Task,
    experiment: Experiment,
    examples: Examples,
    *,
    give_up: Callable[[], bool] = lambda: False,
) -> dict[str, float]:
    """The metrics of all examples, the same on every rank, or none once the ranks agree to `give_up`."""
    layout = experiment.layout.resolved()
    sizes = task.sizes(examples, range(len(examples)))
    # Examples of like length waste little on padding.
    order = sorted(range(len(examples)), key=sizes.__getitem__)
    padded = pads(task, model)
    if isinstance(task, Preference):
        task = task.for_evaluation()
        fill_references(model, task, experiment, examples, order)
    sums: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))
    with inference(model, experiment.seed + layout.data_rank()):
        for start in range(0, len(order), experiment.batch_size):
            if give_up():
                return {}
            indices = order[start : start + experiment.batch_size]
            lengths = [sizes[i] for i in indices]
            for part in micro_batches(indices, lengths, layout, experiment.micro_batch_size, padded=padded):
                measured = task.measure(model, load_batch(task, examples, part.indices), len(part.indices))
                if part.weight:
                    for name, pair in measured.items():
                        sums[name] += pair
    totals: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))
    for theirs in process.all_gather(dict(sums))[:: layout.sizes()[2]]:  # One rank of each tensor group.
        for name, summed in theirs.items():
            totals[name] += summed
    means = {name: float(total / count) if count else math.nan for name, (total, count) in totals.items()}
    return task.summarise(means) | {"examples": len(examples)}


def generate(
    model: nn.Module, task: Task, prompts: Sequence[Any], seed: int, options: Mapping[str, Any]
) -> list[str]:
    with inference(model, seed):
        return task.generate(model, prompts, **options)


def predict(model: nn.Module, task: Task, texts: Sequence[Any]) -> list[Any]:
    with inference(model, seed=0):
        return task.predict(model, texts)
