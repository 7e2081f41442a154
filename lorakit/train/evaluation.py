"""Held-out metrics in which each example counts once, on any number of ranks."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import nn

from lorakit.parallel import process
from lorakit.parallel.gradients import sum_over_ranks
from lorakit.parallel.randomness import own_random_state
from lorakit.parallel.state import staying_gathered
from lorakit.tasks.task import Examples, Task
from lorakit.train.batches import deal, load_batch
from lorakit.train.experiment import Experiment


@contextmanager
def inference(model: nn.Module, seed: int) -> Iterator[None]:
    was_training = model.training
    with torch.no_grad(), own_random_state(seed), staying_gathered(model.eval()):
        yield
    model.train(was_training)


def evaluate(
    model: nn.Module,
    task: Task,
    examples: Examples,
    experiment: Experiment,
    *,
    give_up: Callable[[], bool] | None = None,
) -> dict[str, float]:
    """The metrics of all examples, the same on every rank, or none if any rank wants to `give_up`."""
    layout = experiment.layout.resolved()
    sizes = task.sizes(examples, range(len(examples)))
    # Examples of like length waste little on padding.
    order = sorted(range(len(examples)), key=sizes.__getitem__)
    sums: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))
    with inference(model, experiment.seed + layout.data_rank()):
        for start in range(0, len(order), experiment.batch_size):
            if give_up is not None and sum_over_ranks(float(give_up())):
                return {}
            indices = order[start : start + experiment.batch_size]
            for part in deal(indices, [sizes[i] for i in indices], layout, experiment.micro_batch_size):
                measured = task.measure(model, load_batch(task, examples, part.indices), len(part.indices))
                for name, pair in measured.items() if part.weight else ():
                    sums[name] += pair
    totals: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))
    for theirs in process.gather(dict(sums))[:: layout.sizes()[2]]:  # One rank of each tensor group.
        for name, summed in theirs.items():
            totals[name] += summed
    means = {name: float(total / count) if count else math.nan for name, (total, count) in totals.items()}
    return means | {"examples": len(examples)}
