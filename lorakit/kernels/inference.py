"""Batches for inference, shared out among the data ranks."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import groupby
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from lorakit.compat.tensors import is_dtensor, map_tensors
from lorakit.errors import DataError, LorakitError
from lorakit.kernels.padding import Batch
from lorakit.lora.layers import seed_for
from lorakit.parallel import process
from lorakit.parallel.fsdp import staying_gathered
from lorakit.parallel.layout import split_evenly
from lorakit.parallel.randomness import own_random_state
from lorakit.parallel.state import parallel_state

Result = TypeVar("Result")
#: How many prompts or texts go through the model at once, unless the caller says otherwise.
INFERENCE_BATCH_SIZE = 32


def require_tokens(sequences: list[list[int]]) -> None:
    if [] in sequences:
        raise DataError(
            f"the text at index {sequences.index([])} is empty. Give the model something to read."
        )


def batches_by_length(sequences: list[list[int]], size: int) -> list[list[int]]:
    """The sequences' indices, batched with others of similar length so that little is padding."""
    require_tokens(sequences)
    order = sorted(range(len(sequences)), key=lambda index: len(sequences[index]))
    return [order[start : start + size] for start in range(0, len(order), size)]


def device_of(model: nn.Module) -> torch.device:
    """Where the model computes. Offloaded parameters are stored on another device."""
    parameter = next(model.parameters())
    return process.device() if is_dtensor(parameter) else parameter.device


def to_model(batch: Batch, model: nn.Module) -> Batch:
    place = device_of(model)
    return map_tensors(lambda tensor: tensor.to(place), batch)


def batch_size_for_all(model: nn.Module, rows: int, most: int) -> int:
    """A batch size of at most `most`, with which every data rank gets as many batches."""
    ranks = _data_ranks(model)[1]
    batches = ranks * math.ceil(rows / (ranks * most))
    return math.ceil(rows / batches) if rows else most


def balanced_batches(model: nn.Module, sequences: list[list[int]], new_tokens: int = 0) -> list[list[int]]:
    """The sequences' indices in batches. Those that the data ranks run side by side take about as long."""
    ranks = _data_ranks(model)[1]
    batches = batches_by_length(sequences, batch_size_for_all(model, len(sequences), INFERENCE_BATCH_SIZE))
    lengths = [len(sequence) + new_tokens for sequence in sequences]
    turns = (batches[start : start + ranks] for start in range(0, len(batches), ranks))
    return [batch for turn in turns for batch in _with_equal_tokens(turn, lengths)]


def even_shares(model: nn.Module, sequences: list[list[int]]) -> list[list[int]]:
    """The sequences' indices, in one batch for each data rank. Each has long and short ones, longest first.

    Equal sequences are neighbours, and few of them are parted, so that a rank can compute them once.
    """
    ranks = _data_ranks(model)[1]
    order = sorted(range(len(sequences)), key=lambda index: (-len(sequences[index]), sequences[index]))
    groups = [list(group) for _, group in groupby(order, sequences.__getitem__)]
    dealt = [index for rank in range(ranks) for group in groups[rank::ranks] for index in group]
    shares = (split_evenly(dealt, ranks, rank) for rank in range(ranks))
    return [sorted(share, key=lambda index: -len(sequences[index])) for share in shares if share]


def _with_equal_tokens(batches: list[list[int]], lengths: list[int]) -> list[list[int]]:
    """Cut rows that are sorted by length anew, so that the largest padded batch is as small as it can be."""
    rows = [row for batch in batches for row in batch]

    def cut(tokens: int) -> list[list[int]]:
        parts, left = [], rows
        while left:
            count = tokens // lengths[left[-1]]
            parts.append(left[-count:])
            left = left[:-count]
        return parts[::-1]

    longest = lengths[rows[-1]]
    budgets = range(longest, longest * len(rows) + 1)
    return cut(budgets[bisect_left(budgets, True, key=lambda tokens: len(cut(tokens)) <= len(batches))])


def on_data_ranks(
    model: Any, batches: Sequence[Sequence[int]], work: Callable[[Any], Sequence[Result]]
) -> list[Result]:
    """`work(indices)` for each batch, done by one data rank. Every rank gets all results, ordered by index.

    All ranks call it with the same batches. `work` returns a result for each index. It may call the model any
    number of times, but makes no collective of its own. Its random numbers follow torch's seed and the
    batch's number, so they are the same in every layout. A `LorakitError` on one rank is raised on all.
    """
    (rank, ranks), seed = _data_ranks(model), torch.initial_seed()

    def results_of(numbers: range) -> dict[int, Result]:
        results: dict[int, Result] = {}
        for number in numbers:
            with own_random_state(seed_for(seed, number)) if number else nullcontext():
                results |= zip(batches[number], work(batches[number]), strict=True)
        return results

    with torch.no_grad(), staying_gathered(model) as is_whole:
        # Only a decoder has a dummy forward that matches another rank's real one.
        is_decoder = getattr(getattr(model, "config", None), "is_encoder_decoder", None) is False
        is_decoder &= getattr(model, "main_input_name", "input_ids") == "input_ids"
        if ranks == 1 or not (is_whole or is_decoder):
            return [result for _, result in sorted(results_of(range(len(batches))).items())]
        outcome: dict[int, Result] | LorakitError
        with process.waiting_for_all_ranks() if is_whole else _in_step(model):
            try:
                outcome = results_of(range(rank, len(batches), ranks))
            except LorakitError as error:
                outcome = error
        outcomes = process.all_gather(outcome)
    results: dict[int, Result] = {}
    for theirs in outcomes:
        if isinstance(theirs, LorakitError):
            raise outcome if isinstance(outcome, LorakitError) else theirs
        results |= theirs
    return [results[index] for index in sorted(results)]


def _data_ranks(model: nn.Module) -> tuple[int, int]:
    """This rank's number among the data ranks, and how many there are."""
    state = parallel_state(model)
    return (state.layout.data_rank(), state.layout.data_size()) if state else (0, 1)


@contextmanager
def _in_step(model: nn.Module) -> Iterator[None]:
    """Every forward of a sharded model needs all ranks, so a rank that has finished runs dummy ones."""

    def any_rank_goes_on(this_one: bool) -> bool:
        flag = torch.tensor(
            [int(this_one)], device="cpu" if "gloo" in dist.get_backend() else process.device()
        )
        dist.all_reduce(flag, dist.ReduceOp.MAX)
        return bool(flag)

    def announce(*_: Any) -> None:
        any_rank_goes_on(True)

    with model.register_forward_pre_hook(announce, prepend=True):
        yield
    while any_rank_goes_on(False):
        model(input_ids=torch.zeros(1, 1, dtype=torch.long, device=process.device()))
