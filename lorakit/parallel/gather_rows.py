"""`gather`: the rows of all data ranks, for a loss in which the examples of a batch depend on each other."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from lorakit.compat.tensors import is_dtensor
from lorakit.errors import ConfigError
from lorakit.parallel import process
from lorakit.parallel.layout import Layout

#: The ranks of a tensor group differ by rounding at most, which is far below this share of the norm.
_SAME_ROWS = 0.05


class SplitBatchError(ConfigError):
    """`gather` was called on a micro-batch, so it can't give the rows of the whole batch."""


@dataclass
class _Current:
    """What `gather` needs to know. It is no context variable, since a GPU's backward has its own thread."""

    #: The layout of the engine that is calling the user's code, and that of the last `parallelize`.
    layout: Layout | None = None
    parallelized: Layout | None = None
    micro_batches: int = 1
    is_dummy: bool = False


_current = _Current()


def gather(tensor: Tensor, *, layout: Layout | None = None) -> Tensor:
    """All data ranks' rows in rank order, with gradients. Call it on every rank, as with any collective.

    The ranks may have different numbers of rows, or none. Each row gets the sum of all ranks' gradients for
    it, so a loss that every rank computes from the gathered rows trains as it does in one process.
    Micro-batches are refused. In a loop of your own, `layout` is by default that of the last `parallelize`.
    """
    if not isinstance(tensor, Tensor) or tensor.ndim == 0:
        found = "a tensor with no dimensions" if isinstance(tensor, Tensor) else f"a {type(tensor).__name__}"
        raise ConfigError(f"lk.gather takes a tensor with a row for each example, not {found}.")
    if _current.micro_batches > 1:
        raise SplitBatchError(
            "lk.gather needs the whole batch at once, and each rank's share is cut into "
            f"{_current.micro_batches} micro-batches, which would change the loss. Leave micro_batch_size "
            "out, and give a step at most batch_size rows. To save memory, use Layout(recompute=True), more "
            "ranks or a smaller batch_size."
        )
    if tensor.is_meta or process.world_size() == 1:  # A plan traces one rank's work on meta.
        return tensor
    if is_dtensor(tensor):
        tensor = tensor.full_tensor()  # type: ignore[attr-defined]
    layout = layout or _current.layout or _current.parallelized
    needs_grad = tensor.requires_grad and torch.is_grad_enabled()
    rows = tensor[:0] if _current.is_dummy else tensor
    parts = process.all_gather(_RankRows(len(rows), tuple(rows.shape[1:]), rows.dtype, needs_grad))
    kind = _common_kind(parts)
    if not len(rows):  # It may be a bare `torch.empty(0)`.
        rows = rows.reshape(0, *kind.row_shape).to(kind.dtype)
    if not needs_grad and any(part.needs_grad for part in parts):  # This rank must join the backward.
        rows = rows.detach().requires_grad_()
    counts, group_size = [part.rows for part in parts], layout.sizes()[2] if layout else 1
    return _GatherRows.apply(rows, counts, group_size, _current.is_dummy)


@contextmanager
def gathering(layout: Layout, *, micro_batches: int = 1, is_dummy: bool = False) -> Iterator[None]:
    """Inside the block, `gather` follows this layout, and leaves out the rows of a dummy batch."""
    before = dict(vars(_current))
    vars(_current).update(layout=layout, micro_batches=micro_batches, is_dummy=is_dummy)
    try:
        yield
    finally:
        vars(_current).update(before)


def note_parallelized(layout: Layout) -> None:
    _current.parallelized = layout


class _RankRows(NamedTuple):
    """What a rank tells the others about its rows."""

    rows: int
    row_shape: tuple[int, ...]
    dtype: torch.dtype
    needs_grad: bool


def _common_kind(parts: list[_RankRows]) -> _RankRows:
    filled = {rank: part for rank, part in enumerate(parts) if part.rows} or {0: parts[0]}
    (first, kind), *others = filled.items()
    for rank, part in others:
        if (part.row_shape, part.dtype) != (kind.row_shape, kind.dtype):
            raise ConfigError(
                f"lk.gather got {kind.dtype} rows of shape {kind.row_shape} on rank {first}, and "
                f"{part.dtype} rows of shape {part.row_shape} on rank {rank}. Only the number of rows may "
                "differ, so pool or pad them first."
            )
    return kind


class _GatherRows(torch.autograd.Function):
    """Exchanges rows among all ranks, and keeps those of the first rank of each tensor group."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, counts: list[int], group_size: int, is_dummy: bool) -> Tensor:
        padded = rows.new_zeros(max(counts), *rows.shape[1:], device=process.device())
        padded[: len(rows)] = rows
        received = [torch.empty_like(padded) for _ in counts]
        if padded.numel():
            dist.all_gather(received, padded)
        by_rank = [part[:count] for part, count in zip(received, counts, strict=True)]
        _require_same_rows_in_groups(by_rank, group_size)
        start = sum(counts[::group_size][: process.rank() // group_size])
        ctx.own, ctx.group_size, ctx.is_dummy = slice(start, start + len(rows)), group_size, is_dummy
        return torch.cat(by_rank[::group_size]).to(rows.device)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        dtype = torch.promote_types(gradient.dtype, torch.float32)
        total = gradient.to(process.device(), dtype, copy=True, memory_format=torch.contiguous_format)
        if ctx.is_dummy:  # Its loss has weight zero, which wouldn't stop a NaN.
            total.zero_()
        dist.all_reduce(total)
        return (total[ctx.own] / ctx.group_size).to(gradient), None, None, None


def _require_same_rows_in_groups(by_rank: list[Tensor], group_size: int) -> None:
    """With the wrong layout, rows would be dropped unnoticed."""
    for rank, rows in enumerate(by_rank):
        first = by_rank[rank - rank % group_size]
        if rows is not first and (
            rows.shape != first.shape
            or (rows.double() - first.double()).norm() > _SAME_ROWS * first.double().norm()
        ):
            raise ConfigError(
                f"lk.gather got different rows on ranks {rank - rank % group_size} and {rank}, which are in "
                "one tensor group. Give a group's ranks the same batch, as lk.loader does. If this model has "
                "another layout than the last one that was parallelized, pass it as layout=."
            )
