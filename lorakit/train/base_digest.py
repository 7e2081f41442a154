"""A digest of a model's frozen weights, by which a run knows its base again."""

import hashlib

import torch
from torch import Tensor, nn

from lorakit.compat.tensors import local_tensor
from lorakit.parallel import process, shards
from lorakit.parallel.model_tensors import frozen


def base_digest(model: nn.Module) -> str:
    """A digest of the frozen weights that is the same in every layout: integer sums don't round."""
    weights = frozen(model)
    mine = [_sum_of_bits(local_tensor(weight)) for weight in weights.values()]
    sums = map(sum, zip(*process.all_gather(mine), strict=True))
    entries = [
        (name, tuple(weight.shape), total // shards.copies(weight))
        for (name, weight), total in zip(weights.items(), sums, strict=True)
    ]
    return hashlib.sha256(repr(entries).encode()).hexdigest()


def _sum_of_bits(part: Tensor) -> int:
    bits = part.reshape(-1).view({1: torch.int8, 2: torch.int16}.get(part.element_size(), torch.int32))
    return sum(int(piece.sum()) for piece in bits.split(2**18))  # Each piece is widened to 64 bits.
