"""A step's examples, divided among the data ranks and cut into micro-batches."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from lorakit.compat.tensors import map_tensors
from lorakit.engine.experiment import Experiment
from lorakit.engine.objective import IGNORE, Examples, Task
from lorakit.parallel import process
from lorakit.parallel.layout import Layout, epoch_order, split_evenly
from lorakit.parallel.process import to_device
from lorakit.tasks.text.causal import CausalTask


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
    indices: Sequence[int],
    sizes: Sequence[int],
    layout: Layout,
    max_rows: int | None,
    *,
    padded: bool = False,
) -> list[MicroBatch]:
    """This rank's part of a global batch. Every rank gets the same number of micro-batches.

    Examples that are `padded` go with others of like length. Otherwise the ranks get about the same tokens.
    """
    ranks, rank = layout.data_size(), layout.data_rank()
    count = math.ceil(len(sizes) / (ranks * max_rows)) if max_rows else 1
    if padded and count > 1 and min(sizes) < max(sizes):
        cuts = _sorted_cuts(sizes, ranks, rank, count)
    else:
        mine = _balanced(sizes, ranks)[rank]
        cuts = [split_evenly(mine, count, number) for number in range(count)]
    dummy = MicroBatch([indices[sizes.index(min(sizes))]], tokens=0, weight=0)
    return [
        MicroBatch([indices[i] for i in cut], sum(sizes[i] for i in cut)) if cut else dummy for cut in cuts
    ]


def grouped_micro_batches(examples: Sequence[Any], layout: Layout, max_rows: int) -> list[MicroBatch]:
    """Like `micro_batches`, but responses to one prompt stay together, so that it is computed once."""
    by_prompt: dict[bytes, list[int]] = defaultdict(list)
    for index, example in enumerate(examples):
        by_prompt[example["input_ids"][: (example["labels"] != IGNORE).argmax()].tobytes()].append(index)
    size = min(max_rows, math.ceil(len(examples) / layout.data_size())) if len(by_prompt) == 1 else max_rows
    groups = [
        rows[start : start + size] for rows in by_prompt.values() for start in range(0, len(rows), size)
    ]
    sizes = [sum(len(examples[index]["input_ids"]) for index in group) for group in groups]
    parts = micro_batches(range(len(groups)), sizes, layout, max(max_rows // max(map(len, groups)), 1))
    return [part._replace(indices=[index for at in part.indices for index in groups[at]]) for part in parts]


def pads(task: Task, model: nn.Module) -> bool:
    """Whether the task's loss computes a micro-batch's padding too."""
    return not (isinstance(task, CausalTask) and task.packs(model))


def _sorted_cuts(sizes: Sequence[int], ranks: int, rank: int, count: int) -> list[list[int]]:
    """The longest come first, which shows at once if they don't fit. Ranks take turns at the longer cut."""
    order = sorted(range(len(sizes)), key=lambda position: -sizes[position])
    turns = (number * ranks + (ranks - 1 - rank if number % 2 else rank) for number in range(count))
    return [split_evenly(order, count * ranks, turn) for turn in turns]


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
    return to_device(tensor, process.device())
