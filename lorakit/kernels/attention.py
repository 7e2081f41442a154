"""Attention over a batch that is packed into one row, without padding and with shared prefixes stored once.

The rows are sorted, so each shares its longest prefix with the row before it, and adds only the tokens after
that prefix:

    rows      S S a a x      packed      S S a a x y y b
              S S a a y y    position    0 1 2 3 4 4 5 2
              S S b

The packed row is the rows' prefix tree in depth-first order, and a token attends to its ancestors in that
tree. Queries, keys and values have the shape (tokens, heads, size).
"""

import functools
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from lorakit.compat.tensors import varlen_attention
from lorakit.errors import first_line
from lorakit.kernels.lean_blocks import rebuilt_in_backward
from lorakit.parallel.process import to_device

# A prefix shorter than this fraction of its row isn't shared: gathering its keys would cost more.
_SMALLEST_SHARE = 1 / 16
# The overhead of one attention call, measured in attention scores.
_CALL_COST = {"cpu": 1 << 13, "cuda": 1 << 19}
# The most elements in a mask that covers several rows.
_LARGEST_MASK = 1 << 22


@dataclass(frozen=True)
class Stretch:
    """The packed tokens from `start` to `stop`, with the indices of the earlier `prefix` they attend to."""

    start: int
    stop: int
    prefix: np.ndarray
    is_one_row: bool = True

    @property
    def queries(self) -> int:
        return self.stop - self.start

    @property
    def keys(self) -> int:
        return len(self.prefix) + self.queries

    def key_places(self) -> np.ndarray:
        return np.concatenate([self.prefix, np.arange(self.start, self.stop)])


class PackedRows:
    """A packed batch. It is built on the CPU, and its indices move to the device once for all layers."""

    def __init__(
        self, rows: list[np.ndarray], device: torch.device, *, share: bool, in_order: bool = False
    ) -> None:
        self.device = device
        #: For each input row, the indices of its tokens in the packed row.
        self.places: list[np.ndarray] = [np.arange(0)] * len(rows)
        #: The tokens that each row adds, in packed order.
        self.rows: list[Stretch] = []
        before, places, size = np.arange(0), np.arange(0), 0
        for index in sorted(range(len(rows)), key=lambda index: index if in_order else rows[index].tobytes()):
            row = rows[index]
            shared = _common_length(row, before) if share else 0
            if shared < _SMALLEST_SHARE * len(row):
                shared = 0
            added = Stretch(size, size + len(row) - shared, places[:shared])
            before, places, size = row, added.key_places(), added.stop
            self.places[index] = places
            if added.queries:
                self.rows.append(added)
        self.tokens, self.positions = np.empty(size, np.int64), np.empty(size, np.int64)
        for row, places in zip(rows, self.places, strict=True):
            self.tokens[places], self.positions[places] = row, np.arange(len(row))
        self._masks: dict[tuple[int, int | None, torch.dtype], Tensor] = {}

    @cached_property
    def stretches(self) -> list[Stretch]:
        """The rows, with neighbours joined where one masked call of attention is cheaper than two calls."""
        joined = self.rows[:1]
        for row in self.rows[1:]:
            last = joined[-1]
            both = Stretch(last.start, row.stop, last.prefix, is_one_row=False)
            scores, *apart = (each.queries * each.keys for each in (both, last, row))
            if scores <= min(sum(apart) + _CALL_COST.get(self.device.type, 0), _LARGEST_MASK):
                joined[-1] = both
            else:
                joined.append(row)
        return joined

    @cached_property
    def stretch_keys(self) -> Tensor | None:
        """The indices of all stretches' keys, concatenated. None if there are no shared prefixes."""
        return self._key_places(self.stretches)

    @cached_property
    def row_keys(self) -> Tensor | None:
        return self._key_places(self.rows)

    @cached_property
    def row_offsets(self) -> Tensor:
        """The offsets of each row's queries in the packed row, and of its keys in `row_keys`."""
        sizes = [(0, 0), *((row.queries, row.keys) for row in self.rows)]
        return to_device(np.cumsum(sizes, 0).T.astype(np.int32, order="C"), self.device)

    def mask(self, stretch: Stretch, window: int | None, dtype: torch.dtype) -> Tensor:
        """An additive mask with which each token of the stretch sees only its ancestors within `window`."""
        key = (stretch.start, window, dtype)
        if key not in self._masks:
            places = stretch.key_places()
            columns = np.stack([places, self._subtree_ends[places], self.positions[places]])
            keys, ends, positions = to_device(columns, self.device)
            queries = keys[-stretch.queries :, None]
            hidden = (keys > queries) | (queries >= ends)
            if window is not None:
                hidden |= positions[-stretch.queries :, None] - positions >= window
            mask = torch.zeros(hidden.shape, dtype=dtype, device=self.device)
            self._masks[key] = mask.masked_fill_(hidden, -torch.inf)
        return self._masks[key]

    @cached_property
    def _subtree_ends(self) -> np.ndarray:
        ends = np.empty_like(self.tokens)
        for row in self.rows:
            ends[row.key_places()] = row.stop
        return ends

    def _key_places(self, stretches: list[Stretch]) -> Tensor | None:
        if not any(len(stretch.prefix) for stretch in stretches):
            return None
        return to_device(np.concatenate([stretch.key_places() for stretch in stretches]), self.device)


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
    """Attend with one call of flash attention if the device has it, or else one SDPA call per stretch."""
    result_dtype, sizes = value.dtype, (query.shape[1], key.shape[1], key.shape[2], value.shape[2])
    # On a CPU, attention is faster in fp32 than in low precision.
    dtype = torch.float32 if query.is_cpu else result_dtype
    query, key, value = (_cast(states, dtype) for states in (query, key, value))
    with torch.autocast("cuda" if query.is_cuda else "cpu", enabled=False):
        if query.is_cuda and not dropout and not varlen_obstacle(query.device, dtype, *sizes):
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


@functools.cache
def varlen_obstacle(
    device: torch.device, dtype: torch.dtype, heads: int, key_heads: int, size: int, value_size: int
) -> str | None:
    """Why `varlen_attn` can't be used here, or None if it runs and gives SDPA's outputs and gradients."""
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

    # These hooks hide this test's saved tensors from a surrounding recomputed block.
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):
        for scale, window in [(None, None), (0.5 / size**0.5, 5)]:
            try:
                found = results(functools.partial(_in_one_call, packed, scale=scale, window=window), dtype)
            # The GPU or torch is too old, or the dtype is fp32.
            except (RuntimeError, TypeError) as error:
                return first_line(error)
            attend = functools.partial(_sdpa, packed, scale, window, 0.0)
            expected = results(functools.partial(by_stretches, packed, attend=attend), torch.float32)
            if not (found - expected).norm() <= 4 * torch.finfo(dtype).eps * expected.norm() + 1e-3:
                warnings.warn("varlen_attn differs from SDPA on this device, so SDPA is used.", stacklevel=2)
                return "its results differ from SDPA's"
    return None


def _common_length(one: np.ndarray, other: np.ndarray) -> int:
    length = min(len(one), len(other))
    differences = np.flatnonzero(one[:length] != other[:length])
    return int(differences[0]) if len(differences) else length


def _cast(states: Tensor, dtype: torch.dtype) -> Tensor:
    # On a GPU this can only cast down, and the smaller result is the better one to save for backward.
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
        # Padding the queries to the length of the keys makes this plain causal attention, with no mask.
        query = rebuilt_in_backward(lambda x: functional.pad(x, (0, 0, shared, 0)), query)
    if groups > 1 and not query.is_cpu:
        # The memory-efficient kernel doesn't take grouped heads, and torch's fallback stores all scores.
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
    # If a row has more keys than queries, flash attention aligns their ends.
    query_offsets, key_offsets = packed.row_offsets
    return varlen_attention(
        query,
        _gathered(key, packed.row_keys),
        _gathered(value, packed.row_keys),
        query_offsets,
        key_offsets,
        max(row.queries for row in packed.rows),
        max(row.keys for row in packed.rows),
        scale=scale,
        window_size=(-1 if window is None else window - 1, 0),
    )
