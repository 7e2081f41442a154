"""A step's examples, dealt to the data ranks and cut into micro-batches."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from lorakit.parallel import process
from lorakit.parallel.layout import Layout
from lorakit.parallel.loader import epoch_order, share
from lorakit.tasks.task import Examples, Task
from lorakit.torch_private import map_tensors
from lorakit.train.experiment import Experiment


class MicroBatch(NamedTuple):
    indices: list[int]
    tokens: int
    #: 0 for a stand-in, which a rank with too few examples runs to keep in step with the others.
    weight: int = 1


def step_indices(experiment: Experiment, examples: int, step: int) -> list[int]:
    """The global batch of a step. It depends on the step's number alone, so a resume needs no other state."""
    epoch, batch = divmod(step - 1, math.ceil(examples / experiment.batch_size))
    order = epoch_order(examples, epoch, experiment.seed, experiment.shuffle)
    return order[batch * experiment.batch_size :][: experiment.batch_size].tolist()


def deal(
    indices: Sequence[int], sizes: Sequence[int], layout: Layout, most_rows: int | None
) -> list[MicroBatch]:
    """This rank's part of a global batch. Every rank gets the same number of micro-batches."""
    hands = _balanced(sizes, layout.data_size())
    count = math.ceil(max(map(len, hands)) / most_rows) if most_rows else 1
    cuts = (share(hands[layout.data_rank()], count, number) for number in range(count))
    stand_in = MicroBatch([indices[sizes.index(min(sizes))]], tokens=0, weight=0)
    return [
        MicroBatch([indices[i] for i in cut], sum(sizes[i] for i in cut)) if cut else stand_in for cut in cuts
    ]


def _balanced(sizes: Sequence[int], ranks: int) -> list[list[int]]:
    """Positions for each rank: about as many examples each, and as near the same tokens as swaps can get."""
    hands = [share(range(len(sizes)), ranks, rank) for rank in range(ranks)]
    loads = [sum(sizes[i] for i in hand) for hand in hands]
    for _ in range(2 * ranks):
        heavy, light = loads.index(max(loads)), loads.index(min(loads))
        gap = loads[heavy] - loads[light]
        swaps = (
            (abs(gap - 2 * (sizes[a] - sizes[b])), a, b) for a in hands[heavy][:32] for b in hands[light][:32]
        )
        left, a, b = min(swaps, default=(gap, 0, 0))
        if left >= gap:
            break
        hands[heavy][hands[heavy].index(a)], hands[light][hands[light].index(b)] = b, a
        loads[heavy], loads[light] = loads[heavy] - sizes[a] + sizes[b], loads[light] + sizes[a] - sizes[b]
    return hands


def load_batch(task: Task, examples: Examples, indices: Sequence[int]) -> Any:
    batch = task.collate([examples[index] for index in indices])
    if process.device().type == "cpu":
        return batch
    # transformers' BatchEncoding, among others, moves itself.
    return batch.to(process.device()) if hasattr(batch, "to") else map_tensors(_to_device, batch)


def _to_device(tensor: Tensor) -> Tensor:
    return tensor.to(process.device(), non_blocking=True)
