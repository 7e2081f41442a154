"""A digest of a model's frozen weights, by which a run knows its base again."""

import functools
import hashlib

import torch
from torch import Tensor, nn

from lorakit.compat.tensors import local_tensor
from lorakit.compat.transformers_models import kept_in_fp32
from lorakit.parallel import process, shards
from lorakit.parallel.model_tensors import frozen

_ELEMENTS_AT_ONCE = 2**18  # Each piece is widened to 64 bits.


def base_digest(model: nn.Module) -> str:
    """Two digests in a row. Both are the same in every layout, because sums of integers don't round.

    The first sums each weight's bits, and so can't see their order. It is all that the earliest checkpoints
    have, so a stored digest fits if it is the start of this one. The second first multiplies each element by
    a number for each of its indices.
    """
    weights = frozen(model)
    # The earliest runs held these as narrow as the rest, so they count as that.
    narrow = next((w.dtype for w in weights.values() if w.dtype in (torch.float16, torch.bfloat16)), None)
    kept = kept_in_fp32(model, narrow or torch.float32)
    by_device: dict[torch.device, dict[str, Tensor]] = {}
    local: dict[str, list[int]] = {}
    for name, weight in weights.items():
        counted_as = weight.to(narrow) if weight in kept and weight.is_floating_point() else weight
        if local_tensor(weight).is_cpu:  # Small tensors that stayed would keep the heap from shrinking.
            local[name] = _sums(counted_as).tolist()
        else:
            by_device.setdefault(local_tensor(weight).device, {})[name] = _sums(counted_as)
    for sums in by_device.values():  # One copy to the host for all weights.
        local |= zip(sums, torch.stack(list(sums.values())).tolist(), strict=True)
    by_rank = process.all_gather(local)
    plain, ordered = [], []
    for name, weight in weights.items():
        # Of a weight that isn't split, every rank has counted all.
        counted = by_rank if shards.copies(weight) < process.world_size() else by_rank[:1]
        plain.append((name, tuple(weight.shape), sum(sums[name][0] for sums in counted)))
        ordered.append((name, sum(sums[name][1] for sums in counted) % 2**64))
    return f"{_hash(plain)}-{_hash(ordered)}"


def _sums(weight: Tensor) -> Tensor:
    """This rank's terms of the plain and of the ordered sum. Products overflow, which wraps exactly."""
    shard, part = shards.local_shard(weight), local_tensor(weight)
    sums = torch.zeros(2, dtype=torch.int64, device=part.device)
    if not shard.is_first_copy or not part.numel():
        return sums
    *outer, columns = (
        _multipliers(dim, span, part.device) for dim, span in enumerate(shard.region or [slice(0, 1)])
    )
    rows = functools.reduce(torch.kron, outer, columns.new_ones(1))
    integers = {1: torch.int8, 2: torch.int16}.get(part.element_size(), torch.int32)
    bits = part.reshape(len(rows), len(columns), 1).contiguous().view(integers)
    count = max(1, _ELEMENTS_AT_ONCE * (1 if part.is_cpu else 64) // len(columns))
    for piece, multipliers in zip(bits.split(count), rows.split(count), strict=True):
        wide = piece.sum(-1, dtype=torch.int64) if piece.shape[-1] > 1 else piece[..., 0].long()
        sums[0] += wide.sum()
        sums[1] += (wide.mul_(columns).sum(1) * multipliers).sum()
    return sums


def _multipliers(dim: int, span: slice, device: torch.device) -> Tensor:
    """An odd number that looks random, for each index of a dimension."""
    numbers = (torch.arange(span.start, span.stop, device=device) * 8 + dim + 1) * 0x2545F4914F6CDD1D
    return (numbers ^ (numbers >> 29)) * 0x1B03738712FAD5C9 | 1


def _hash(entries: object) -> str:
    return hashlib.sha256(repr(entries).encode()).hexdigest()
