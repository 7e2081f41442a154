"""What one process records about a training loop and sends back to `verify`.

Whole tensors are too large to send, so a `Trace` holds two kinds of summary:

- A `Sketch` of each gradient or weight. Its elements get fixed random signs and are summed into buckets,
  which roughly preserves distances. This is linear, so the sketches of a tensor's shards add up to the sketch
  of the whole tensor, and the ranks don't have to communicate.
- An `InputSummary` of each model input: a few sums for each example, which ignore padding.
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

# A sketch's norm is within a few percent of its tensor's. It is exact for a tensor of up to this size.
BUCKETS = 1024


class Sketch(NamedTuple):
    shape: tuple[int, ...]
    #: Identifies the shard. Ranks with the same one should hold equal values.
    shard: Any
    values: np.ndarray
    #: The relative rounding error of the tensor's dtype.
    eps: float


Sketches = dict[str, Sketch]


class InputSummary(NamedTuple):
    """One tensor argument of one model call. Each row is assumed to be an example."""

    shape: tuple[int, ...]
    #: Three sums for each row: of all entries, without trailing padding, and without leading padding.
    sums: np.ndarray


#: The summaries of a step's calls, keyed by the model's position in the step and the argument's position.
Inputs = dict[tuple[int, int], list[InputSummary]]


@dataclass
class Guide:
    """What the one-process run tells the ranks, so that both runs are set up alike."""

    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    #: The matrices that started at zero and were given small random values.
    nudged: set[str] = field(default_factory=set)
    #: For each compared step: the root mean square of the gradient, and the parameters that the step updates.
    gradient_sizes: dict[int, float] = field(default_factory=dict)
    trained: dict[int, set[str]] = field(default_factory=dict)
    #: The lines at which an experiment draws one row of random numbers for each example.
    per_example: set[Site] = field(default_factory=set)


class DropoutCall(NamedTuple):
    """A dropout call that was switched off: a digest of the generator's state, and the input's norm."""

    generator: bytes
    norm: float


class Divisors(NamedTuple):
    """What a loss was divided by: explicit divisors in the code, and the number of terms in its mean."""

    explicit: float
    terms: float


@dataclass
class ObservedStep:
    """One call of an optimizer's `step`, and everything that happened since the previous one."""

    inputs: Inputs = field(default_factory=dict)
    #: The sum of the losses that backward was called on, and the divisors of each.
    loss: float | None = None
    divisors: list[Divisors] = field(default_factory=list)
    #: Only for an experiment: the examples' indices, and the number of terms that `loss` sums.
    indices: list[int] | None = None
    count: float | None = None
    masks: list[DropoutCall] = field(default_factory=list)
    #: Whether a batch norm took statistics from this rank's examples alone.
    has_batch_norm: bool = False
    #: By kind: "initial", "gradient" (before any clipping), "clipped" and "weight".
    tensors: dict[str, Sketches] = field(default_factory=dict)
    #: Each weight average by its label, as it was just before the next step.
    averages: dict[str, Sketches] = field(default_factory=dict)
    #: The optimizer's settings for each parameter.
    settings: dict[str, dict[str, object]] = field(default_factory=dict)
    #: For each parameter, why its gradient may not have been reduced: a key of `causes.UNSYNCED`, or "".
    unsynced: dict[str, str] = field(default_factory=dict)
    #: Only in the one-process run: each gradient's norm right after backward.
    norms_from_backward: dict[str, float] = field(default_factory=dict)


@dataclass
class UpdateCounts:
    """How often a weight average was updated, and how many optimizer steps its parameters took."""

    updates: int = 0
    steps: int = 0
    #: The first step at which it was updated twice from the same weights.
    repeated_at: int | None = None
    #: Whether it may go without updates, as torch's AveragedModel does when averaging starts late in a run.
    may_start_late: bool = False


@dataclass
class Trace:
    """Everything that one process recorded."""

    guide: Guide
    #: The steps to compare, by step number, and how many steps were taken in all.
    steps: dict[int, ObservedStep] = field(default_factory=dict)
    taken: int = 0
    averages: dict[str, UpdateCounts] = field(default_factory=dict)
    draws: DrawLog = field(default_factory=dict)
    frozen: Sketches = field(default_factory=dict)
    dtypes: set[torch.dtype] = field(default_factory=set)
    tensor_ranks: int = 1
    #: How many repeated blocks the deepest model has.
    depth: int = 0
    #: Whether an optimizer's eps was raised.
    raised_eps: bool = False
    #: Whether the blocks were compiled.
    compiled: bool = False

    @property
    def has_dropout(self) -> bool:
        return any(seen.masks for seen in self.steps.values())


def sketch(tensor: Tensor | None, shard: LocalShard) -> Sketch:
    """This rank's contribution to the whole tensor's sketch. A gradient of None counts as zero."""
    size = math.prod(shard.shape)
    rows = math.ceil(size / BUCKETS)
    padded = torch.zeros(rows * BUCKETS if rows > 1 else size, dtype=torch.float64, device="cpu")
    summand: list[int] = []
    if is_dtensor(tensor):  # A gradient can have other placements than its parameter.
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


def sum_of_squares(tensor: Tensor, shard: LocalShard) -> Sketch:
    """A cheaper sketch for frozen weights: the sum of the squares of this rank's shard."""
    # In fp32, the norm of millions of elements is off by more than verify's tolerance.
    pieces = local_tensor(tensor).flatten().split(2**22)
    total = sum(piece.double().square().sum().item() for piece in pieces)
    return Sketch(shard.shape, str(shard.region), np.array([total]), 0.0)


def whole_copies(parts: Sequence[Sketch]) -> list[np.ndarray]:
    """Add up the ranks' sketches into one for each whole copy of the tensor that they hold."""
    by_shard = group_by_shard(parts)
    return [
        np.sum([held[copy % len(held)] for held in by_shard], axis=0)
        for copy in range(max(map(len, by_shard)))
    ]


def group_by_shard(parts: Sequence[Sketch]) -> list[list[np.ndarray]]:
    by_shard: dict[object, list[np.ndarray]] = {}
    for part in parts:
        by_shard.setdefault(part.shard, []).append(part.values)
    return list(by_shard.values())


def shard_of(parameter: Tensor, known: LocalShard | None, whole: tuple[int, ...] | None) -> LocalShard:
    """This rank's shard of a parameter, also if the user split it by hand from one of shape `whole`."""
    shard = known or shards.local_shard(parameter)
    if whole is None or not (split := manual_split(shard.shape, whole)):
        return shard
    (dim, parts), spans = split, list(shard.region)
    spans[dim] = shards.chunk(slice(0, whole[dim]), parts, process.rank() % parts)
    return LocalShard(whole, tuple(spans), process.world_size() // parts, process.rank() < parts)


def manual_split(shape: tuple[int, ...], whole: tuple[int, ...]) -> tuple[int, int] | None:
    """If the user split a tensor by hand, return the dimension and the number of chunks."""
    if len(shape) != len(whole):
        return None
    dims = [dim for dim, size in enumerate(shape) if size != whole[dim]]
    ranks = process.world_size()
    for parts in (n for n in range(ranks, 1, -1) if ranks % n == 0 and len(dims) == 1):
        span = shards.chunk(slice(0, whole[dims[0]]), parts, process.rank() % parts)
        if span.stop - span.start == shape[dims[0]]:
            return dims[0], parts
    return None


@functools.lru_cache(maxsize=8)
def _signs(rows: int) -> np.ndarray:
    return np.random.RandomState(0).randint(2, size=(rows, BUCKETS), dtype=np.int8) * 2 - 1


def record_inputs(inputs: Inputs, model: int, arguments: Any) -> None:
    for position, tensor in enumerate(nested_tensors(arguments)):
        is_plain = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_meta)
        if is_plain and tensor.grad_fn is None and tensor.ndim and tensor.numel():
            inputs.setdefault((model, position), []).append(_summarize(local_tensor(tensor).cpu()))


def inputs_key(inputs: Inputs) -> tuple[bytes, ...]:
    """A value that is equal on ranks that got identical inputs."""
    return tuple(rows.sums.tobytes() for calls in inputs.values() for rows in calls)


class InputComparison(NamedTuple):
    """How many examples one process and the ranks saw, and whether they were the same examples."""

    expected: int
    actual: int
    same_examples: bool

    @property
    def matches(self) -> bool:
        return self.expected == self.actual and self.same_examples


def compare_inputs(
    alone: Inputs, ranks: Sequence[Inputs], tensor_ranks: int, tolerance: float
) -> InputComparison | None:
    """Compare the examples of one process with those of the ranks. Returns None if the inputs can't tell.

    For each model, only the first argument that isn't the same in every process is compared.
    """
    found, compared = None, set()
    for (model, position), calls in alone.items():
        theirs = [inputs.get((model, position), []) for inputs in ranks]
        if model in compared or not all(theirs):
            continue
        expected, parts = _sums(calls), [_sums(each) for each in theirs]
        is_shared = all(_same_rows(expected, part, tolerance) for part in parts)
        if is_shared and len(ranks) > tensor_ranks:
            continue
        compared.add(model)
        if not _rows_are_examples(calls, [rows for each in theirs for rows in each]):
            continue
        actual = np.concatenate(parts)
        same_examples = _same_rows(expected, actual, tolerance)
        found = InputComparison(len(expected), len(actual) // tensor_ranks, same_examples)
        if not found.matches:
            break
    return found


def _rows_are_examples(alone: list[InputSummary], ranks: list[InputSummary]) -> bool:
    """Rows aren't examples if a batch is packed into one row, or if the batch dimension comes second."""
    if {rows.shape[1:] for rows in alone} == {rows.shape[1:] for rows in ranks}:
        return any(rows.shape[0] > 1 for rows in alone) or len(alone[0].shape) == 1
    return {rows.shape[0] for rows in alone} != {rows.shape[0] for rows in ranks} and (
        max(rows.shape[1:] for rows in alone) in {rows.shape[1:] for rows in ranks}
    )


def _sums(calls: list[InputSummary]) -> np.ndarray:
    return np.concatenate([rows.sums for rows in calls])


def _same_rows(first: np.ndarray, second: np.ndarray, tolerance: float) -> bool:
    def all_among(rows: np.ndarray, others: np.ndarray) -> bool:
        known = np.sort(others, axis=None)
        low, high = (np.searchsorted(known, rows * (1 + tolerance * sign) + 1e-30 * sign) for sign in (-1, 1))
        return bool((high > low).any(axis=1).all())

    return all_among(first, second) and all_among(second, first)


def _summarize(batch: Tensor) -> InputSummary:
    entries = batch.reshape(len(batch), batch.shape[1] if batch.ndim > 1 else 1, -1)
    if entries.is_floating_point() or entries.is_complex():
        values = entries.real.float().nan_to_num(0, 0, 0)
        sizes = (values.abs() + values / 2).sum(2, dtype=torch.float64)
    else:  # Hash token ids, so that different ids with the same sum look different.
        sizes = (1.5 + (entries.double() * 12.9898).sin()).sum(2)
    sums = [sizes.sum(1)]
    for ordered, sized in ((entries.flip(1), sizes.flip(1)), (entries, sizes)):
        is_padding = (ordered == ordered[:, :1]).all(2).cumprod(1).bool()
        sums.append(torch.where(is_padding.all(1), sums[0], sized.masked_fill(is_padding, 0).sum(1)))
    return InputSummary(tuple(batch.shape), torch.stack(sums, 1).numpy())
