"""A tensor boiled down to a short vector that keeps its distances, made with no communication.

Elements get fixed random signs and are summed into buckets. That is linear, so the sketches of a tensor's
shards add up to the sketch of the whole, and a difference anywhere in the tensor shows.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import Partial

from lorakit.compat.tensors import is_dtensor, local_tensor
from lorakit.parallel import process, shards
from lorakit.parallel.shards import LocalShard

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
