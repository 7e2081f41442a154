"""A step's examples, divided among the data ranks and cut into micro-batches."""

import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from lorakit.compat.tensors import map_tensors
from lorakit.engine.experiment import Experiment
from lorakit.engine.objective import Examples, Objective
from lorakit.parallel import process
from lorakit.parallel.layout import Layout, epoch_order, split_evenly


class MicroBatch(NamedTuple):
    indices: list[int]
    tokens: int
    #: 0 for a dummy batch, which a rank with too few examples runs to keep in step with the others.
    weight: int = 1


class GlobalBatch(NamedTuple):
    """What a step trains on. `indices` and `tokens` cover all ranks, and `parts` are this rank's."""

    objective: Objective
    examples: Examples
    indices: list[int]
    parts: list[MicroBatch]
    tokens: int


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

    If batches are `padded`, examples of similar size go together. Otherwise the ranks get about equal tokens.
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


def same_shape_micro_batches(
    indices: Sequence[int], shapes: Sequence[Hashable], layout: Layout, max_rows: int | None
) -> list[MicroBatch]:
    """Like `micro_batches`, where only examples of one shape can go together."""
    ranks, rank = layout.data_size(), layout.data_rank()
    most = min(max_rows or len(indices), math.ceil(len(indices) / ranks))
    groups: dict[Hashable, list[int]] = {}
    for index, shape in zip(indices, shapes, strict=True):
        groups.setdefault(shape, []).append(index)
    counts = ((group, math.ceil(len(group) / most)) for group in groups.values())
    cuts = sorted((split_evenly(group, count, at) for group, count in counts for at in range(count)), key=len)
    mine = [MicroBatch(list(cut), len(cut)) for cut in cuts[::-1][rank::ranks]]
    return mine + [MicroBatch([indices[0]], tokens=0, weight=0)] * (math.ceil(len(cuts) / ranks) - len(mine))


def _sorted_cuts(sizes: Sequence[int], ranks: int, rank: int, count: int) -> list[list[int]]:
    """The longest examples come first, so a lack of memory shows at once. Ranks take turns at longer cuts."""
    order = sorted(range(len(sizes)), key=lambda position: -sizes[position])
    turns = (number * ranks + (ranks - 1 - rank if number % 2 else rank) for number in range(count))
    return [split_evenly(order, count * ranks, turn) for turn in turns]


def _balanced(sizes: Sequence[int], ranks: int) -> list[list[int]]:
    """Each rank's positions in the batch: an even split, with examples swapped to even out the tokens."""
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


def load_batch(objective: Objective, examples: Examples, indices: Sequence[int]) -> Any:
    return on_device(objective.collate([examples[index] for index in indices]))


def on_device(batch: Any) -> Any:
    device = process.device()
    if device.type == "cpu":
        return batch
    if hasattr(batch, "to"):  # transformers' BatchEncoding, among others, moves itself.
        return batch.to(device)
    return map_tensors(lambda tensor: process.to_device(tensor, device), batch)
