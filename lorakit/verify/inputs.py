"""What went into the models, as a few numbers for each example that ignore padding and forgive rounding."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lorakit.compat.tensors import local_tensor
from lorakit.parallel.model_tensors import nested_tensors


class Rows(NamedTuple):
    """One tensor argument of one call. Its rows are taken to be examples."""

    shape: tuple[int, ...]
    #: For each row: its sum, and the same without the run of equal entries at its end, and at its start.
    sums: np.ndarray


#: For each model, in the order in which a step calls them, and each of its arguments: the calls.
Inputs = dict[tuple[int, int], list[Rows]]


def note_inputs(inputs: Inputs, model: int, arguments: Any) -> None:
    for position, tensor in enumerate(nested_tensors(arguments)):
        is_plain = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_meta)
        if is_plain and tensor.grad_fn is None and tensor.ndim and tensor.numel():
            inputs.setdefault((model, position), []).append(_rows(local_tensor(tensor).cpu()))


def signature(inputs: Inputs) -> tuple[bytes, ...]:
    """Equal on ranks that got the very same inputs."""
    return tuple(rows.sums.tobytes() for calls in inputs.values() for rows in calls)


def compare_inputs(
    alone: Inputs, ranks: Sequence[Inputs], tensor_ranks: int, tolerance: float
) -> tuple[int, int, bool] | None:
    """The examples of one process and of the ranks, and whether they are the same. None if that is unknown.

    Of each model, this looks at the first argument that isn't simply the same everywhere.
    """
    found, judged = None, set()
    for (model, position), calls in alone.items():
        theirs = [inputs.get((model, position), []) for inputs in ranks]
        if model in judged or not all(theirs):
            continue
        expected, parts = _sums(calls), [_sums(each) for each in theirs]
        is_shared = all(_same_rows(expected, part, tolerance) for part in parts)
        if is_shared and len(ranks) > tensor_ranks:
            continue
        judged.add(model)
        if not _rows_are_examples(calls, [rows for each in theirs for rows in each]):
            continue
        actual = np.concatenate(parts)
        found = len(expected), len(actual) // tensor_ranks, _same_rows(expected, actual, tolerance)
        if found[0] != found[1] or not found[2]:
            break
    return found


def _rows_are_examples(alone: list[Rows], ranks: list[Rows]) -> bool:
    """Not if a batch is packed into one row, or lies along the second dimension."""
    if {rows.shape[1:] for rows in alone} == {rows.shape[1:] for rows in ranks}:
        return any(rows.shape[0] > 1 for rows in alone) or len(alone[0].shape) == 1
    return {rows.shape[0] for rows in alone} != {rows.shape[0] for rows in ranks} and (
        max(rows.shape[1:] for rows in alone) in {rows.shape[1:] for rows in ranks}
    )


def _sums(calls: list[Rows]) -> np.ndarray:
    return np.concatenate([rows.sums for rows in calls])


def _same_rows(first: np.ndarray, second: np.ndarray, tolerance: float) -> bool:
    def all_among(rows: np.ndarray, others: np.ndarray) -> bool:
        known = np.sort(others, axis=None)
        low, high = (np.searchsorted(known, rows * (1 + tolerance * sign) + 1e-30 * sign) for sign in (-1, 1))
        return bool((high > low).any(axis=1).all())

    return all_among(first, second) and all_among(second, first)


def _rows(batch: Tensor) -> Rows:
    entries = batch.reshape(len(batch), batch.shape[1] if batch.ndim > 1 else 1, -1)
    if entries.is_floating_point() or entries.is_complex():
        values = entries.real.float().nan_to_num(0, 0, 0)
        sizes = (values.abs() + values / 2).sum(2, dtype=torch.float64)
    else:  # Token ids that add up alike shouldn't look alike.
        sizes = (1.5 + (entries.double() * 12.9898).sin()).sum(2)
    sums = [sizes.sum(1)]
    for ordered, sized in ((entries.flip(1), sizes.flip(1)), (entries, sizes)):
        is_padding = (ordered == ordered[:, :1]).all(2).cumprod(1).bool()
        sums.append(torch.where(is_padding.all(1), sums[0], sized.masked_fill(is_padding, 0).sum(1)))
    return Rows(tuple(batch.shape), torch.stack(sums, 1).numpy())
