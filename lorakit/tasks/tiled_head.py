"""A linear head and its log-softmax in tiles of tokens by vocabulary, so that no logits outlive their tile.

As in flash attention, one pass keeps a running maximum and sum for each token. The same pass adds up the
derivative of each token's log-probability by its hidden state, so backward only has to scale that, and a
frozen head costs no matmul more than with whole logits. A head that trains makes its tiles again in backward.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

#: What a family does to each logit after its head, such as scaling or softcapping.
Finish = Callable[[Tensor], Tensor] | None

# The most tokens and logits of a tile. It stays in a CPU's cache, while a GPU prefers few, large kernels.
CPU_TILE, GPU_TILE = (1024, 1 << 20), (2048, 1 << 24)
_LOWEST = -1e30  # It stands for minus infinity, which would give NaN when taken from itself.


def tiled_logprobs(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    finish: Finish = None,
    group: Any = None,
) -> Tensor:
    """The fp32 log-probability of each label, computed in the dtype of `hidden`.

    With a tensor `group`, `weight` is this rank's part of the vocabulary and `labels` count from its start.
    The gradient of `hidden` is then this rank's term of a sum.
    """
    differentiates = torch.is_grad_enabled() and hidden.requires_grad
    return _TiledLogprobs.apply(hidden, weight, bias, labels, finish, group, differentiates)


class _TiledLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        finish: Finish,
        group: Any,
        differentiates: bool,
    ) -> Tensor:
        # Each token's own logit stays apart from the others', or a probability near 1 would round them away.
        own, own_slope, total = hidden.new_zeros(3, len(hidden), dtype=torch.float32)
        top = torch.full_like(total, _LOWEST)
        mean_row = torch.zeros_like(hidden, dtype=torch.float32) if differentiates else None
        chunks, blocks = _tiles(hidden, weight)
        for block in blocks:
            rows, offsets = _part(weight, block, hidden), _part(bias, block, hidden)
            for chunk in chunks:
                logits, slopes = _logits(hidden[chunk], rows, offsets, finish, with_slopes=differentiates)
                column, is_here = _columns(labels[chunk], block)
                picked = logits.gather(1, column)
                own[chunk] += picked.where(is_here, 0)[:, 0]
                own_slope[chunk] += (is_here if slopes is None else is_here * slopes.gather(1, column))[:, 0]
                logits.scatter_(1, column, picked.masked_fill(is_here, -torch.inf))
                new_top = torch.maximum(top[chunk], logits.amax(1))
                shrink = (top[chunk] - new_top).exp_()
                shares = logits.sub_(new_top[:, None]).exp_()
                top[chunk] = new_top
                total[chunk].mul_(shrink).add_(shares.sum(1))
                if mean_row is not None:
                    shares = shares if slopes is None else shares.mul_(slopes)
                    mean_row[chunk].mul_(shrink[:, None]).add_(shares.to(rows.dtype) @ rows)
        others = top + total.log()
        if group is not None:
            own, others = _over_group(own, others, group)
        normaliser = torch.logaddexp(own, others)
        missing, derivative = (others - normaliser).exp(), None
        if mean_row is not None:
            own_rows = weight[labels.clamp(0, len(weight) - 1)].to(hidden.dtype)
            derivative = mean_row.mul_(-(top - normaliser).exp()[:, None])
            derivative.addcmul_(own_rows, (missing * own_slope)[:, None])
        ctx.finish, ctx.dtype = finish, hidden.dtype
        trains = any(ctx.needs_input_grad[1:3])
        ctx.save_for_backward(
            derivative, *((hidden, weight, bias, labels, normaliser, missing) if trains else ())
        )
        return functional.logsigmoid(own - others)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        derivative, *for_head = ctx.saved_tensors
        of_hidden = None if derivative is None else (derivative * scale[:, None]).to(ctx.dtype)
        of_head = _head_gradients(ctx, scale, *for_head) if for_head else (None, None)
        return of_hidden, *of_head, None, None, None, None


def _head_gradients(
    ctx: Any,
    scale: Tensor,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    normaliser: Tensor,
    missing: Tensor,
) -> tuple[Tensor | None, Tensor | None]:
    of_weight = torch.zeros_like(weight) if ctx.needs_input_grad[1] else None
    of_bias = torch.zeros_like(bias) if bias is not None and ctx.needs_input_grad[2] else None
    chunks, blocks = _tiles(hidden, weight)
    for block in blocks:
        rows, offsets = _part(weight, block, hidden), _part(bias, block, hidden)
        for chunk in chunks:
            logits, slopes = _logits(hidden[chunk], rows, offsets, ctx.finish, with_slopes=True)
            column, is_here = _columns(labels[chunk], block)
            change = logits.sub_(normaliser[chunk, None]).exp_()
            change.scatter_(1, column, torch.where(is_here, -missing[chunk, None], change.gather(1, column)))
            # Scaled before it is cast down, so that fp16's loss scale saves the small values.
            change *= -scale[chunk, None] if slopes is None else slopes * -scale[chunk, None]
            if of_weight is not None:
                of_weight[block] += change.to(hidden.dtype).T @ hidden[chunk]
            if of_bias is not None:
                of_bias[block] += change.sum(0)
    return of_weight, of_bias


def _tiles(hidden: Tensor, weight: Tensor) -> tuple[list[slice], list[slice]]:
    tokens, logits = CPU_TILE if hidden.is_cpu else GPU_TILE
    chunks = even_slices(len(hidden), tokens)
    return chunks, even_slices(len(weight), logits // (chunks[0].stop if chunks else 1))


def even_slices(length: int, most: int) -> list[slice]:
    count = -(-length // most)
    return [slice(length * index // count, length * (index + 1) // count) for index in range(count)]


def _part(parameter: Tensor | None, block: slice, like: Tensor) -> Any:
    return None if parameter is None else parameter[block].detach().to(like.dtype)


def _columns(labels: Tensor, block: slice) -> tuple[Tensor, Tensor]:
    """Each label's column in a block of the vocabulary, and whether it is in that block at all."""
    wanted = labels[:, None] - block.start
    column = wanted.clamp(0, block.stop - block.start - 1)
    return column, column == wanted


def _logits(
    hidden: Tensor, rows: Tensor, bias: Tensor | None, finish: Finish, *, with_slopes: bool
) -> tuple[Tensor, Tensor | None]:
    """A tile's fp32 logits, and the derivative of `finish` at each of them."""
    raw = functional.linear(hidden, rows, bias)
    if finish is None or not with_slopes:
        return (raw if finish is None else finish(raw)).float(), None
    with torch.enable_grad():
        logits = finish(raw.requires_grad_())
        (slopes,) = torch.autograd.grad(logits, raw, torch.ones_like(logits))
    return logits.detach().float(), slopes


def _over_group(own: Tensor, others: Tensor, group: Any) -> tuple[Tensor, Tensor]:
    """Two numbers a token are all that the ranks of a split vocabulary exchange."""
    mine = torch.stack([own, others])
    by_rank = [torch.empty_like(mine) for _ in range(group.size())]
    dist.all_gather(by_rank, mine, group=group)
    all_own, all_others = torch.stack(by_rank, 1)
    return all_own.sum(0), all_others.logsumexp(0)
