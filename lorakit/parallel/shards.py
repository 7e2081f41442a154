"""This rank's part of a tensor: where it lies in the whole, and how to get the whole back."""

import math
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


@dataclass(frozen=True)
class LocalShard:
    """Where this rank's part lies in a whole tensor. A plain tensor is all of itself, on every rank."""

    #: The shape of the whole.
    shape: tuple[int, ...]
    #: A span for each dimension. FSDP1 cuts the flattened tensor, so there it is one span.
    region: Region
    #: How many ranks hold this same part, and whether this rank is the first of them.
    copies: int
    is_first_copy: bool = True

    @property
    def is_split(self) -> bool:
        return self.copies < process.world_size()

    def cut(self, whole: Any) -> Tensor:
        """This rank's part of `whole`: a view of a tensor, or all that is read of a stored one."""
        return whole[self.region] if len(self.region) == len(self.shape) else whole.reshape(-1)[self.region]


def local_shard(tensor: Tensor) -> LocalShard:
    spans, is_first_copy = [slice(0, size) for size in tensor.shape], True
    if is_dtensor(tensor):
        mesh, placements = tensor.device_mesh, tensor.placements
        coordinate = mesh.get_coordinate() or ()
        is_first_copy = 0 in mesh.mesh.flatten().tolist()  # It may be one slice of a larger mesh.
        # FSDP2 cuts what tensor parallelism left, and marks that order with a split factor.
        for axis in sorted(range(mesh.ndim), key=lambda axis: hasattr(placements[axis], "split_factor")):
            dim = getattr(placements[axis], "dim", None)
            if dim is not None:
                spans[dim] = chunk(spans[dim], mesh.size(axis), coordinate[axis])
            elif coordinate[axis] > 0:
                is_first_copy = False
    return LocalShard(tuple(tensor.shape), tuple(spans), copies(tensor), is_first_copy)


def copies(tensor: Tensor) -> int:
    """How many ranks hold the same part as this one."""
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
    """`part` as this rank's shard of a tensor that is laid out as `template` is."""
    if not is_dtensor(template):
        return part
    if part.device.type != template.device_mesh.device_type:
        return dtensor_like(template, part)
    return DTensor.from_local(
        part, template.device_mesh, template.placements, shape=template.shape, stride=template.stride()
    )


def to_host(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Small tensors on the CPU, by one copy for each device and dtype: each copy waits for the GPU."""
    moved = list(tensors)
    for kind in {(tensor.device, tensor.dtype) for tensor in tensors if not tensor.is_cpu}:
        alike = {at: tensor for at, tensor in enumerate(tensors) if (tensor.device, tensor.dtype) == kind}
        flat = torch.cat([tensor.flatten() for tensor in alike.values()]).cpu()
        for at, piece in zip(alike, flat.split([tensor.numel() for tensor in alike.values()]), strict=True):
            moved[at] = piece.view(tensors[at].shape)
    return moved


def add_up(numbers: Sequence[Any]) -> float:
    """The sum of numbers, some of which may be tensors on a GPU, with one wait for all of them."""
    on_host = iter(to_host([number.detach() for number in numbers if isinstance(number, Tensor)]))
    total = 0.0
    for number in numbers:
        total += float(next(on_host) if isinstance(number, Tensor) else number)
    return total


def gather(parts: Sequence[tuple[LocalShard, Tensor]]) -> list[Tensor]:
    """The whole of each part, in one collective that every rank must join. A whole part is its own."""
    wholes = [part for _, part in parts]
    sizes = {
        index: math.ceil(math.prod(shard.shape) * part.element_size() / _ALIGNMENT) * _ALIGNMENT
        for index, (shard, part) in enumerate(parts)
        if shard.is_split
    }
    if not sizes:
        return wholes
    # One rank writes each part into zeros, so a sum of the bytes is exact for every dtype.
    buffer = torch.zeros(sum(sizes.values()), dtype=torch.uint8, device=process.device())
    for index, room in zip(sizes, buffer.split(list(sizes.values())), strict=True):
        shard, part = parts[index]
        wholes[index] = room.view(part.dtype)[: math.prod(shard.shape)].view(shard.shape)
        if shard.is_first_copy:
            shard.cut(wholes[index]).copy_(part)
    dist.all_reduce(buffer)
    return wholes


def full_tensors(tensors: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """Whole CPU copies, gathered a few at a time. Every rank must run through all of them."""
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
