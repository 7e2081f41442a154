"""A step's examples, divided among the data ranks and cut into micro-batches."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from lorakit.compat.tensors import map_tensors
from lorakit.parallel import process
from lorakit.parallel.layout import Layout
from lorakit.parallel.loader import epoch_order, split_evenly
from lorakit.tasks.task import Examples, Task
from lorakit.train.experiment import Experiment


class MicroBatch(NamedTuple):
    indices: list[int]
    tokens: int
    #: 0 for a dummy, which a rank with too few examples runs to keep in step with the others.
    weight: int = 1


def step_indices(experiment: Experiment, examples: int, step: int) -> list[int]:
    """The global batch of a step. It depends on the step's number alone, so a resume needs no other state."""
    epoch, batch = divmod(step - 1, math.ceil(examples / experiment.batch_size))
    order = epoch_order(examples, epoch, experiment.seed, experiment.shuffle)
    return order[batch * experiment.batch_size :][: experiment.batch_size].tolist()


def micro_batches(
    indices: Sequence[int], sizes: Sequence[int], layout: Layout, max_rows: int | None
) -> list[MicroBatch]:
    """This rank's part of a global batch. Every rank gets the same number of micro-batches."""
    by_rank = _balanced(sizes, layout.data_size())
    count = math.ceil(max(map(len, by_rank)) / max_rows) if max_rows else 1
    cuts = (split_evenly(by_rank[layout.data_rank()], count, number) for number in range(count))
    dummy = MicroBatch([indices[sizes.index(min(sizes))]], tokens=0, weight=0)
    return [
        MicroBatch([indices[i] for i in cut], sum(sizes[i] for i in cut)) if cut else dummy for cut in cuts
    ]


def _balanced(sizes: Sequence[int], ranks: int) -> list[list[int]]:
    """Positions for each rank: about as many examples each, and as near the same tokens as swaps can get."""
    by_rank = [split_evenly(range(len(sizes)), ranks, rank) for rank in range(ranks)]
    loads = [sum(sizes[i] for i in positions) for positions in by_rank]
    for _ in range(2 * ranks):
        heavy, light = loads.index(max(loads)), loads.index(min(loads))
        gap = loads[heavy] - loads[light]
        swaps = (
            (abs(gap - 2 * (sizes[a] - sizes[b])), a, b)
            for a in by_rank[heavy][:32]
            for b in by_rank[light][:32]
        )
        left, a, b = min(swaps, default=(gap, 0, 0))
        if left >= gap:
            break
        by_rank[heavy][by_rank[heavy].index(a)], by_rank[light][by_rank[light].index(b)] = b, a
        loads[heavy], loads[light] = loads[heavy] - sizes[a] + sizes[b], loads[light] + sizes[a] - sizes[b]
    return by_rank


def load_batch(task: Task, examples: Examples, indices: Sequence[int]) -> Any:
    batch = task.collate([examples[index] for index in indices])
    if process.device().type == "cpu":
        return batch
    # transformers' BatchEncoding, among others, moves itself.
    return batch.to(process.device()) if hasattr(batch, "to") else map_tensors(_to_device, batch)


def _to_device(tensor: Tensor) -> Tensor:
    return tensor.to(process.device(), non_blocking=True)
