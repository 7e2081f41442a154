"""A tensor boiled down to a short vector that keeps its distances, made with no communication.

Elements get fixed random signs and are summed into buckets. That is linear, so the sketches of a tensor's
shards add up to the sketch of the whole, and a difference anywhere in the tensor shows.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial

from lorakit.parallel import process, shards

# Lengths come out within a few percent, and exactly for tensors that have no more elements than this.
BUCKETS = 1024


class Place(NamedTuple):
    """Where a rank's part lies in a whole tensor: a span per dimension, or one in the flattened tensor."""

    shape: tuple[int, ...]
    spans: tuple[slice, ...]

    def within(self, whole: Tensor) -> Tensor:
        return (whole if len(self.spans) == whole.ndim else whole.view(-1))[self.spans]


class Sketch(NamedTuple):
    shape: tuple[int, ...]
    #: Equal on ranks that should hold the same values. The whole is the sum over different pieces.
    piece: Any
    values: np.ndarray
    #: The relative rounding error of the tensor's dtype.
    eps: float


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


def place_of(tensor: Tensor, whole: tuple[int, ...] | None, flat: tuple[Any, ...] | None) -> Place:
    """`whole` is the tensor's shape in one process, and `flat` its piece of FSDP1's buffer."""
    if flat is not None:
        return Place(tuple(flat[0]), (slice(flat[1], flat[1] + tensor.numel()),))
    spans = list(shards.region(tensor))
    if whole is not None and (split := hand_split(tuple(tensor.shape), whole)):
        dim, parts = split
        spans[dim] = shards.chunk(slice(0, whole[dim]), parts, process.rank() % parts)
        return Place(whole, tuple(spans))
    return Place(tuple(tensor.shape), tuple(spans))


def sketch(tensor: Tensor | None, place: Place) -> Sketch:
    """This rank's share of the whole tensor's sketch. A gradient that is None counts as zero."""
    size = math.prod(place.shape)
    rows = -(-size // BUCKETS)
    padded = torch.zeros(rows * BUCKETS if rows > 1 else size, dtype=torch.float64, device="cpu")
    summand: list[int] = []
    if isinstance(tensor, DTensor):  # A gradient may be laid out otherwise than its parameter.
        place = Place(place.shape, shards.region(tensor))
    if tensor is not None:
        place.within(padded[:size].view(place.shape)).copy_(shards.local(tensor))
    if isinstance(tensor, DTensor):
        for axis, placement in enumerate(tensor.placements):
            if isinstance(placement, Partial):
                summand.append(tensor.device_mesh.get_local_rank(axis))
                padded /= tensor.device_mesh.size(axis) if placement.reduce_op == "avg" else 1
    values = padded.numpy()
    if rows > 1:
        values = np.einsum("rb,rb->b", values.reshape(rows, BUCKETS), _signs(rows))
    eps = torch.finfo(tensor.dtype).eps if tensor is not None and tensor.is_floating_point() else 0.0
    return Sketch(place.shape, (*((span.start, span.stop) for span in place.spans), *summand), values, eps)


@functools.lru_cache(maxsize=8)
def _signs(rows: int) -> np.ndarray:
    return np.random.RandomState(0).randint(2, size=(rows, BUCKETS), dtype=np.int8) * 2 - 1
