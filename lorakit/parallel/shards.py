"""My slice of this tensor: which part of a DTensor a rank holds, and how to get the whole back."""

from collections.abc import Iterator, Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from lorakit.parallel import process

_GATHER_BYTES = 64 * 2**20


def local(tensor: Tensor) -> Tensor:
    """The part that this rank holds, sharing its memory and outside autograd."""
    if not isinstance(tensor, DTensor):
        return tensor.detach()
    with torch.no_grad():
        return tensor.to_local().detach()


def chunk(span: slice, parts: int, index: int) -> slice:
    """Part `index` of a span as `torch.chunk` cuts it: the last parts may be short or empty."""
    size = -(-(span.stop - span.start) // parts)
    return slice(min(span.start + index * size, span.stop), min(span.start + (index + 1) * size, span.stop))


def region(tensor: Tensor, coordinate: Sequence[int] | None = None) -> tuple[slice, ...]:
    """Where in the whole tensor this rank's part lies, or that of the rank at a mesh `coordinate`."""
    spans = [slice(0, size) for size in tensor.shape]
    if isinstance(tensor, DTensor):
        mesh = tensor.device_mesh
        at = coordinate or mesh.get_coordinate() or ()
        # FSDP2 cuts what tensor parallelism left, and marks that order with a split factor.
        order = sorted(range(mesh.ndim), key=lambda axis: hasattr(tensor.placements[axis], "split_factor"))
        for axis in order:
            dim = getattr(tensor.placements[axis], "dim", None)
            if dim is not None:
                spans[dim] = chunk(spans[dim], mesh.size(axis), at[axis])
    return tuple(spans)


def copies(tensor: Tensor) -> int:
    """How many ranks hold the same part as this one. A plain tensor is taken to be on all of them."""
    pieces = 1
    if isinstance(tensor, DTensor):
        for axis, placement in enumerate(tensor.placements):
            pieces *= tensor.device_mesh.size(axis) if hasattr(placement, "dim") else 1
    return process.world_size() // pieces


def fill(target: Tensor, whole: Tensor) -> None:
    """Copy this rank's part of `whole` into `target`."""
    local(target).copy_(whole[region(target)])


def like(template: Tensor, part: Tensor) -> Tensor:
    """`part` as this rank's share of a tensor that is laid out as `template` is."""
    if not isinstance(template, DTensor):
        return part
    shaped = DTensor.from_local(
        part, template.device_mesh, template.placements, shape=template.shape, stride=template.stride()
    )
    return shaped.to(part.device)


def wholes(tensors: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """Whole CPU copies, a few at a time. Every rank must run through all of them."""
    batch: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors.items():
        batch[name] = tensor
        size += tensor.numel() * tensor.element_size()
        if size > _GATHER_BYTES:
            yield from _gather(batch)
            batch, size = {}, 0
    yield from _gather(batch)


def _gather(tensors: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """One collective for many tensors: each rank writes its parts into zeros."""
    split = {name: tensor for name, tensor in tensors.items() if copies(tensor) < process.world_size()}
    sizes = [-(-tensor.numel() * tensor.element_size() // 16) * 16 for tensor in split.values()]
    joined = {}
    if split:
        flat = torch.zeros(sum(sizes), dtype=torch.uint8, device=process.device())
        for (name, tensor), raw in zip(split.items(), flat.split(sizes), strict=True):
            joined[name] = raw.view(tensor.dtype)[: tensor.numel()].view(tensor.shape)
            joined[name][region(tensor)] = local(tensor)
        # Replicas write the same bytes and everyone else zero, so the largest byte is the right one.
        dist.all_reduce(flat, dist.ReduceOp.MAX)
    for name, tensor in tensors.items():
        whole = joined[name] if name in joined else local(tensor)
        yield name, whole.to("cpu", copy=True, memory_format=torch.contiguous_format)
