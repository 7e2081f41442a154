"""Attention over packed rows, on tensors of (tokens, heads, size)."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from lorakit.tasks.packed_rows import PackedRows, Stretch
from lorakit.tasks.rebuilding import rebuilt_in_backward

#: Takes the query, key and value of one stretch, each as (1, heads, tokens, size).
Attend = Callable[[Stretch, Tensor, Tensor, Tensor], Tensor]


def packed_attention(
    packed: PackedRows,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    scale: float | None = None,
    window: int | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """One call of flash attention where the device has it, and otherwise one of SDPA for each stretch."""
    result_dtype, sizes = value.dtype, (query.shape[1], key.shape[1], key.shape[2], value.shape[2])
    # A CPU's low-precision attention is slower than its fp32.
    dtype = torch.float32 if query.is_cpu else result_dtype
    query, key, value = (_cast(states, dtype) for states in (query, key, value))
    with torch.autocast("cuda" if query.is_cuda else "cpu", enabled=False):
        if query.is_cuda and not dropout and varlen_works(query.device, dtype, *sizes):
            return _in_one_call(packed, query, key, value, scale, window)
        attend = functools.partial(_sdpa, packed, scale, window, dropout)
        return _cast(by_stretches(packed, query, key, value, attend), result_dtype)


def by_stretches(packed: PackedRows, query: Tensor, key: Tensor, value: Tensor, attend: Attend) -> Tensor:
    stretches = packed.stretches
    queries = _split(query, [stretch.queries for stretch in stretches])
    keys, values = (
        _split(_gathered(states, packed.stretch_keys), [stretch.keys for stretch in stretches])
        for states in (key, value)
    )
    outputs = [attend(*parts) for parts in zip(stretches, queries, keys, values, strict=True)]
    return _joined(*outputs) if len(outputs) == 1 else rebuilt_in_backward(_joined, *outputs)


def _cast(states: Tensor, dtype: torch.dtype) -> Tensor:
    # On a GPU this only narrows what autocast left wide, and the narrow one is the one to keep.
    if states.dtype == dtype or not states.is_cpu:
        return states.to(dtype)
    return rebuilt_in_backward(lambda x: x.to(dtype), states)


def _split(states: Tensor, sizes: list[int]) -> list[Tensor]:
    parts = states[None].split(sizes, 1) if len(sizes) > 1 else [states[None]]
    return [part.transpose(1, 2) for part in parts]


def _joined(*outputs: Tensor) -> Tensor:
    parts = [output.transpose(1, 2) for output in outputs]
    return (torch.cat(parts, 1) if len(parts) > 1 else parts[0]).squeeze(0)


def _gathered(states: Tensor, places: Tensor | None) -> Tensor:
    return states if places is None else rebuilt_in_backward(lambda x: x.index_select(0, places), states)


def _sdpa(
    packed: PackedRows,
    scale: float | None,
    window: int | None,
    dropout: float,
    stretch: Stretch,
    query: Tensor,
    key: Tensor,
    value: Tensor,
) -> Tensor:
    shared, groups, mask = len(stretch.prefix), query.shape[1] // key.shape[1], None
    if not stretch.is_one_row or shared > stretch.queries or (window is not None and window < stretch.keys):
        mask = packed.mask(stretch, window, query.dtype)
    elif shared:
        # Stand-ins for a short prefix's queries make it plain causal attention, which needs no mask.
        query = rebuilt_in_backward(lambda x: functional.pad(x, (0, 0, shared, 0)), query)
    if groups > 1 and not query.is_cpu:
        # The memory-efficient kernel refuses grouped heads, and torch would then hold all the scores.
        key, value = (rebuilt_in_backward(lambda x: x.repeat_interleave(groups, 1), x) for x in (key, value))
    output = functional.scaled_dot_product_attention(
        query,
        key,
        value,
        attn_mask=mask,
        dropout_p=dropout,
        is_causal=mask is None,
        scale=scale,
        enable_gqa=query.shape[1] != key.shape[1],
    )
    return output[:, :, shared:] if mask is None and shared else output


def _in_one_call(
    packed: PackedRows, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    # Where a row has more keys than queries, flash attention lines up their ends.
    query_offsets, key_offsets = packed.row_offsets
    grouped: dict[str, Any] = {"enable_gqa": True} if query.shape[1] != key.shape[1] else {}
    output: Any = varlen_attn(
        query,
        _gathered(key, packed.row_keys),
        _gathered(value, packed.row_keys),
        query_offsets,
        key_offsets,
        max(row.queries for row in packed.rows),
        max(row.keys for row in packed.rows),
        scale=scale,
        window_size=(-1 if window is None else window - 1, 0),
        **grouped,
    )
    return output


@functools.cache
def varlen_works(
    device: torch.device, dtype: torch.dtype, heads: int, key_heads: int, size: int, value_size: int
) -> bool:
    """Whether `varlen_attn` runs on such heads here, with SDPA's outputs and gradients."""
    rows = [np.arange(40), np.r_[:24, 50:59], np.r_[:3, 60:80], np.arange(90, 97)]
    packed = PackedRows(rows, device, share=True)
    generator = torch.Generator().manual_seed(0)
    *states, weights = (
        torch.randn(len(packed.tokens), *shape, generator=generator, device="cpu").to(device, dtype)
        for shape in [(heads, size), (key_heads, size), (key_heads, value_size), (heads, value_size)]
    )

    def results(attention: Callable[..., Tensor], dtype: torch.dtype) -> Tensor:
        leaves = [each.detach().to(dtype).requires_grad_() for each in states]
        output = attention(*leaves)
        gradients = torch.autograd.grad(output, leaves, weights.to(dtype))
        return torch.cat([each.detach().float().flatten() for each in (output, *gradients)])

    # A block that is recomputed must not count these saved tensors among its own.
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):
        for scale, window in [(None, None), (0.5 / size**0.5, 5)]:
            try:
                found = results(functools.partial(_in_one_call, packed, scale=scale, window=window), dtype)
            except (ImportError, RuntimeError, TypeError):  # an older GPU or torch, or fp32
                return False
            attend = functools.partial(_sdpa, packed, scale, window, 0.0)
            expected = results(functools.partial(by_stretches, packed, attend=attend), torch.float32)
            if not (found - expected).norm() <= 4 * torch.finfo(dtype).eps * expected.norm() + 1e-3:
                warnings.warn("varlen_attn differs from SDPA on this device, so SDPA is used.", stacklevel=2)
                return False
    return True
