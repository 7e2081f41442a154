"""Local shards: where this rank's part of a tensor lies in the whole, and how to gather the whole."""

import math
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from lorakit.compat.tensors import dtensor_like, is_dtensor, local_tensor
from lorakit.parallel import process

Region = tuple[slice, ...]
_GATHER_BYTES = 64 * 2**20
_ALIGNMENT = 16
_has_rank_0: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class LocalShard:
    """Where this rank's part lies in the whole tensor. For a plain tensor, the part is the whole."""

    #: The shape of the whole tensor.
    shape: tuple[int, ...]
    #: A slice for each dimension. Under FSDP1 it is a single slice of the flattened tensor.
    region: Region
    #: How many ranks hold this same part, and whether this rank is the first of them.
    copies: int
    is_first_copy: bool = True

    @property
    def is_split(self) -> bool:
        return self.copies < process.world_size()

    def cut(self, whole: Any) -> Tensor:
        """This rank's part of `whole`, as a view. If `whole` is in a file, only this part is read."""
        return whole[self.region] if len(self.region) == len(self.shape) else whole.reshape(-1)[self.region]


def local_shard(tensor: Tensor) -> LocalShard:
    spans, is_first_copy = [slice(0, size) for size in tensor.shape], True
    if is_dtensor(tensor):
        mesh, placements = tensor.device_mesh, tensor.placements
        coordinate = mesh.get_coordinate() or ()
        if mesh not in _has_rank_0:  # Listing a mesh's ranks takes longer than the rest of this function.
            _has_rank_0[mesh] = 0 in mesh.mesh.flatten().tolist()
        is_first_copy = _has_rank_0[mesh]  # The mesh may be part of a larger one.
        # Tensor parallelism splits first, and FSDP2 splits the result. A split factor marks FSDP2's axis.
        for axis in sorted(range(mesh.ndim), key=lambda axis: hasattr(placements[axis], "split_factor")):
            dim = getattr(placements[axis], "dim", None)
            if dim is not None:
                spans[dim] = chunk(spans[dim], mesh.size(axis), coordinate[axis])
            elif coordinate[axis] > 0:
                is_first_copy = False
    return LocalShard(tuple(tensor.shape), tuple(spans), copies(tensor), is_first_copy)


def copies(tensor: Tensor) -> int:
    """How many ranks hold the same part of the tensor as this rank."""
    pieces = 1
    if is_dtensor(tensor):
        for axis, placement in enumerate(tensor.placements):
            if hasattr(placement, "dim"):
                pieces *= tensor.device_mesh.size(axis)
    return process.world_size() // pieces


def chunk(span: slice, parts: int, index: int) -> slice:
    """Part `index` of a span as `torch.chunk` cuts it: the last parts may be short or empty."""
    size = math.ceil((span.stop - span.start) / parts)
    return slice(min(span.start + index * size, span.stop), min(span.start + (index + 1) * size, span.stop))


def fill(target: Tensor, whole: Tensor) -> None:
    """Copy this rank's part of `whole` into `target`."""
    local_tensor(target).copy_(local_shard(target).cut(whole))


def like(template: Tensor, part: Tensor) -> Tensor:
    """Wrap `part` as this rank's shard of a tensor with the same layout as `template`."""
    if not is_dtensor(template):
        return part
    if part.device.type != template.device_mesh.device_type:
        return dtensor_like(template, part)
    return DTensor.from_local(
        part, template.device_mesh, template.placements, shape=template.shape, stride=template.stride()
    )


def to_host(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Copy small tensors to the CPU, in one copy per device and dtype, since each copy waits for the GPU."""
    moved = list(tensors)
    for kind in {(tensor.device, tensor.dtype) for tensor in tensors if not tensor.is_cpu}:
        alike = {at: tensor for at, tensor in enumerate(tensors) if (tensor.device, tensor.dtype) == kind}
        flat = torch.cat([tensor.flatten() for tensor in alike.values()]).cpu()
        for at, piece in zip(alike, flat.split([tensor.numel() for tensor in alike.values()]), strict=True):
            moved[at] = piece.view(tensors[at].shape)
    return moved


def add_up(numbers: Sequence[Any]) -> float:
    """The sum of numbers, some of which may be GPU tensors. This waits for the GPU only once."""
    on_host = iter(to_host([number.detach() for number in numbers if isinstance(number, Tensor)]))
    total = 0.0
    for number in numbers:
        total += float(next(on_host) if isinstance(number, Tensor) else number)
    return total


def gather(parts: Sequence[tuple[LocalShard, Tensor]]) -> list[Tensor]:
    """The whole tensor for each part, in one collective. Call it on every rank."""
    wholes = [part for _, part in parts]
    sizes = {
        index: math.ceil(math.prod(shard.shape) * part.element_size() / _ALIGNMENT) * _ALIGNMENT
        for index, (shard, part) in enumerate(parts)
        if shard.is_split
    }
    if not sizes:
        return wholes
    # Exactly one rank writes each part into a buffer of zeros, so summing the bits is exact for any dtype.
    buffer = torch.zeros(sum(sizes.values()), dtype=torch.uint8, device=process.device())
    for index, space in zip(sizes, buffer.split(list(sizes.values())), strict=True):
        shard, part = parts[index]
        wholes[index] = space.view(part.dtype)[: math.prod(shard.shape)].view(shard.shape)
        if shard.is_first_copy:
            shard.cut(wholes[index]).copy_(part)
    dist.all_reduce(buffer.view(torch.int64))  # gloo adds one element at a time, so wide ones are quicker.
    return wholes


def full_tensors(tensors: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """Whole CPU copies, gathered a few at a time. Every rank must consume the whole iterator."""
    batches: list[dict[str, Tensor]] = [{}]
    size = 0
    for name, tensor in tensors.items():
        batches[-1][name] = tensor
        size += tensor.numel() * tensor.element_size()
        if size > _GATHER_BYTES:
            batches.append({})
            size = 0
    for batch in batches:
        wholes = gather([(local_shard(tensor), local_tensor(tensor)) for tensor in batch.values()])
        for name, whole in zip(batch, wholes, strict=True):
            yield name, whole.to("cpu", copy=True, memory_format=torch.contiguous_format)


def full_tensor(tensor: Tensor) -> Tensor:
    """A whole CPU copy. Call it on every rank."""
    return next(full_tensors({"": tensor}))[1]
