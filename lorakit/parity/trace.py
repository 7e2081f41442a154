"""What one process saw of a training loop, as it travels back to `verify`.

What went into the models, as a few numbers for each example that ignore padding and forgive rounding.

A tensor boiled down to a short vector that keeps its distances, made with no communication.

Elements get fixed random signs and are summed into buckets. That is linear, so the sketches of a tensor's
shards add up to the sketch of the whole, and a difference anywhere in the tensor shows.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import Partial

from lorakit.compat.tensors import is_dtensor, local_tensor
from lorakit.parallel import process, shards
from lorakit.parallel.model_tensors import nested_tensors
from lorakit.parallel.shards import LocalShard
from lorakit.parity.draws import DrawLog, Site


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


# Lengths come out within a few percent, and exactly for tensors that have no more elements than this.
BUCKETS = 1024


class Sketch(NamedTuple):
    shape: tuple[int, ...]
    #: Equal on ranks that should hold the same values. The whole is the sum over different pieces.
    piece: Any
    values: np.ndarray
    #: The relative rounding error of the tensor's dtype.
    eps: float


Sketches = dict[str, Sketch]


def copies_of(parts: Sequence[Sketch]) -> list[np.ndarray]:
    """The sketch of each whole copy that the ranks hold between them."""
    pieces = by_piece(parts)
    return [
        np.sum([held[copy % len(held)] for held in pieces], axis=0) for copy in range(max(map(len, pieces)))
    ]


def by_piece(parts: Sequence[Sketch]) -> list[list[np.ndarray]]:
    pieces: dict[object, list[np.ndarray]] = {}
    for part in parts:
        pieces.setdefault(part.piece, []).append(part.values)
    return list(pieces.values())


def hand_split(shape: tuple[int, ...], whole: tuple[int, ...]) -> tuple[int, int] | None:
    """The dimension and the number of parts, if a plain tensor is this rank's chunk of a larger one."""
    if len(shape) != len(whole):
        return None
    dims = [dim for dim, size in enumerate(shape) if size != whole[dim]]
    ranks = process.world_size()
    for parts in (n for n in range(ranks, 1, -1) if ranks % n == 0 and len(dims) == 1):
        span = shards.chunk(slice(0, whole[dims[0]]), parts, process.rank() % parts)
        if span.stop - span.start == shape[dims[0]]:
            return dims[0], parts
    return None


def shard_within(parameter: Tensor, known: LocalShard | None, whole: tuple[int, ...] | None) -> LocalShard:
    """The `known` shard, unless a plain tensor was split by hand from one that is `whole` in one process."""
    shard = known or shards.local_shard(parameter)
    if whole is None or not (split := hand_split(shard.shape, whole)):
        return shard
    (dim, parts), spans = split, list(shard.region)
    spans[dim] = shards.chunk(slice(0, whole[dim]), parts, process.rank() % parts)
    return LocalShard(whole, tuple(spans), process.world_size() // parts, process.rank() < parts)


def sketch(tensor: Tensor | None, shard: LocalShard) -> Sketch:
    """This rank's term of the whole tensor's sketch. A gradient that is None counts as zero."""
    size = math.prod(shard.shape)
    rows = math.ceil(size / BUCKETS)
    padded = torch.zeros(rows * BUCKETS if rows > 1 else size, dtype=torch.float64, device="cpu")
    summand: list[int] = []
    if is_dtensor(tensor):  # A gradient may be laid out otherwise than its parameter.
        shard = replace(shards.local_shard(tensor), shape=shard.shape)
    if tensor is not None:
        part = local_tensor(tensor).to_dense()
        if part.is_complex():  # An irrational weight keeps errors in the two parts from cancelling.
            part = part.real + math.sqrt(2) * part.imag
        shard.cut(padded[:size].view(shard.shape)).copy_(part)
    if is_dtensor(tensor):
        for axis, placement in enumerate(tensor.placements):
            if isinstance(placement, Partial):
                summand.append(tensor.device_mesh.get_local_rank(axis))
                padded /= tensor.device_mesh.size(axis) if placement.reduce_op == "avg" else 1
    values = padded.numpy()
    if rows > 1:
        values = np.einsum("rb,rb->b", values.reshape(rows, BUCKETS), _signs(rows))
    eps = torch.finfo(tensor.dtype).eps if tensor is not None and tensor.is_floating_point() else 0.0
    return Sketch(shard.shape, (*((span.start, span.stop) for span in shard.region), *summand), values, eps)


def squares(tensor: Tensor, shard: LocalShard) -> Sketch:
    """A cheaper sketch, for frozen weights: this rank's term of the sum of squares."""
    length = torch.linalg.vector_norm(local_tensor(tensor).float()).item()
    return Sketch(shard.shape, str(shard.region), np.array([length**2]), 0.0)


@functools.lru_cache(maxsize=8)
def _signs(rows: int) -> np.ndarray:
    return np.random.RandomState(0).randint(2, size=(rows, BUCKETS), dtype=np.int8) * 2 - 1


@dataclass
class Guide:
    """What the ranks need to know of the one-process run in order to be compared with it."""

    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    #: The matrices that started at zero, and were given small values.
    nudged: set[str] = field(default_factory=set)
    #: For each step that is compared: the root mean square of its gradient, and the parameters that it moves.
    gradient_sizes: dict[int, float] = field(default_factory=dict)
    trained: dict[int, set[str]] = field(default_factory=dict)
    #: Where an experiment draws random numbers with a row for each example.
    per_example: set[Site] = field(default_factory=set)


class Mask(NamedTuple):
    """A dropout mask that would have been drawn: the generator's digest, and the norm of what it masks."""

    generator: bytes
    norm: float


class Divisors(NamedTuple):
    """What a loss's terms were divided by: the numbers that the code wrote, and the count of its mean."""

    written: float
    terms: float


@dataclass
class ObservedStep:
    """One call of an optimizer's `step`, and all that led to it since the last."""

    inputs: Inputs = field(default_factory=dict)
    #: The sum of what backward was called on, and each call's divisors.
    loss: float | None = None
    divisors: list[Divisors] = field(default_factory=list)
    #: In an experiment: the examples, and how many things `loss` sums.
    indices: list[int] | None = None
    count: float | None = None
    masks: list[Mask] = field(default_factory=list)
    #: Whether a batch norm took statistics from this rank's examples alone.
    has_batch_norm: bool = False
    #: By kind: "initial", "gradient" (before any clipping), "clipped" and "weight".
    tensors: dict[str, Sketches] = field(default_factory=dict)
    #: Each average by its label, as it was before the next step.
    averages: dict[str, Sketches] = field(default_factory=dict)
    #: By parameter: the optimizer's settings, why its gradient may not be reduced, and in the one-process
    #: run the gradient's norm as backward left it.
    settings: dict[str, dict[str, object]] = field(default_factory=dict)
    unsynced: dict[str, str] = field(default_factory=dict)
    norms_from_backward: dict[str, float] = field(default_factory=dict)


@dataclass
class AverageCounts:
    """How often an average was updated, and how often its parameters were stepped since it was made."""

    updates: int = 0
    steps: int = 0
    #: The first step around which it was updated twice on the same weights.
    repeated_at: int | None = None
    #: torch's AveragedModel also serves averages that begin late in a run.
    may_wait: bool = False


@dataclass
class Trace:
    guide: Guide
    #: The steps that are compared, by their number among all `taken`.
    steps: dict[int, ObservedStep] = field(default_factory=dict)
    taken: int = 0
    averages: dict[str, AverageCounts] = field(default_factory=dict)
    draws: DrawLog = field(default_factory=dict)
    frozen: Sketches = field(default_factory=dict)
    dtypes: set[torch.dtype] = field(default_factory=set)
    tensor_ranks: int = 1
    #: How many repeated blocks the deepest model has.
    depth: int = 0
    #: Whether an optimizer's eps was raised.
    calmed: bool = False
