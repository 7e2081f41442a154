"""The reference model's log-probabilities for preference pairs, each computed once."""

from collections.abc import Sequence

import torch
from torch import nn

from lorakit.compat.tensors import map_tensors
from lorakit.parallel import process
from lorakit.parallel.randomness import own_random_state
from lorakit.tasks.preference import Preference, first_weights, pair_key
from lorakit.tasks.task import Examples, Task
from lorakit.tasks.transfer import to_device
from lorakit.train.batches import micro_batches
from lorakit.train.experiment import Experiment


def fill_references(
    model: nn.Module, task: Task, experiment: Experiment, examples: Examples, indices: Sequence[int]
) -> None:
    """Compute those that the task lacks. Call it on every rank, with the same indices, and between steps."""
    if not isinstance(task, Preference):
        return
    by_key = {pair_key(pair): pair for pair in map(examples.__getitem__, indices)}
    missing = [(key, pair) for key, pair in by_key.items() if key not in task.references]
    if not missing:
        return
    layout = experiment.layout.resolved()
    found: dict[int, list[float]] = {}
    with torch.no_grad(), own_random_state(0), first_weights(model).apply():
        for start in range(0, len(missing), experiment.batch_size):
            keys, pairs = zip(*missing[start : start + experiment.batch_size], strict=True)
            numbers = range(len(pairs))
            for part in micro_batches(
                numbers, task.sizes(pairs, numbers), layout, experiment.micro_batch_size
            ):
                batch = task.both_answers([pairs[number] for number in part.indices])
                batch = map_tensors(lambda tensor: to_device(tensor, process.device()), batch)
                values = task.answer_logprobs(model, batch).tolist()
                if part.weight:
                    found |= zip((keys[number] for number in part.indices), values, strict=True)
    for theirs in process.all_gather(found):
        task.references |= theirs
