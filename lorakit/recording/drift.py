"""How far the EMA trails the live weights, and how far EMA(B) @ EMA(A) is from the average of B @ A."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from lorakit.lora.layers import factor_pairs
from lorakit.parallel.model_tensors import ModelTensor
from lorakit.parallel.shards import LocalShard, Region, gather, to_host
from lorakit.recording.gradients import rounded
from lorakit.recording.shard_sizes import shadow_of

# B @ A is as large as the base weight, so its average is followed on a grid of its entries, in some layers.
_GRID = 32
_LAYERS = 24
_UPDATES_PER_COLLECTIVE = 64


def distances(trainable: list[ModelTensor], ema: Any) -> dict[str, list[float]]:
    """By name, on this rank's part: the L2 distance between a weight and its EMA, and the weight's norm."""
    norms = {}
    for each in trainable:
        if (shadow := shadow_of(each, ema)) is not None:
            live = each.local.to(shadow)
            norms[each.name] = torch.stack([(live - shadow).norm(), live.norm()])
    return {name: pair.tolist() for name, pair in zip(norms, to_host(list(norms.values())), strict=True)}


def drift_row(by_rank: list[dict[str, list[float]]]) -> dict[str, Any]:
    distance, norm = torch.tensor([list(report.values()) for report in by_rank]).unbind(-1)
    return {"names": list(by_rank[0]), "distance": rounded(distance), "norm": rounded(norm)}


@dataclass(frozen=True)
class _SampledFactor:
    """Evenly spaced rows of B, or columns of A. `taken` picks this rank's, and `shard` places them."""

    factor: ModelTensor
    shard: LocalShard
    taken: Region

    @classmethod
    def of(cls, factor: ModelTensor, dim: int) -> "_SampledFactor":
        shape, region, taken = list(factor.shard.shape), list(factor.shard.region), [slice(None)] * 2
        stride, span = math.ceil(shape[dim] / _GRID), region[dim]
        shape[dim] = math.ceil(shape[dim] / stride)
        region[dim] = slice(math.ceil(span.start / stride), math.ceil(span.stop / stride))
        taken[dim] = slice(-span.start % stride, None, stride)
        return cls(factor, replace(factor.shard, shape=tuple(shape), region=tuple(region)), tuple(taken))

    def stacked(self, count: int) -> LocalShard:
        """The shard of a stack of `count` such samples."""
        return replace(self.shard, shape=(count, *self.shard.shape), region=(slice(None), *self.shard.region))


class ProductAverage:
    """Averages B @ A with the EMA's own decays.

    An update only copies this rank's samples of the factors. Every so many updates, and for a `row`, the
    ranks gather those copies in one collective, multiply them, and add the products to the average.
    """

    def __init__(self, trainable: list[ModelTensor], ema: Any) -> None:
        matrices = (each for each in trainable if each.tensor.ndim == 2)
        averaged = {each.name: each for each in matrices if shadow_of(each, ema) is not None}
        pairs = factor_pairs(averaged)
        self._ema = ema
        self._layers = list(pairs)[:: max(1, math.ceil(len(pairs) / _LAYERS))]
        self._factors: list[_SampledFactor] = []
        for a, b in (pairs[layer] for layer in self._layers):
            self._factors += [_SampledFactor.of(averaged[b], 0), _SampledFactor.of(averaged[a], 1)]
        self._averages: list[Tensor] = []
        # The average starts where the EMA stands now, as if by an update that keeps nothing.
        self._updates = [(0.0, self._copy_shadow())]

    def updated(self, decay: float) -> None:
        self._updates.append((decay, self._copy_live()))

    def catch_up_if_behind(self) -> None:
        if len(self._updates) >= _UPDATES_PER_COLLECTIVE:
            self._catch_up()

    def row(self) -> dict[str, Any]:
        """Per layer, relative to the average of B @ A: the distances of EMA(B) @ EMA(A) and of live B @ A."""
        self._catch_up()
        errors = [
            ((both - average).norm(dim=(1, 2)) / average.norm()).tolist()
            for both, average in zip(
                self._products([self._copy_shadow(), self._copy_live()]), self._averages, strict=True
            )
        ]
        gap, live = rounded(torch.tensor(errors).reshape(-1, 2).T)
        return {"layers": self._layers, "gap": gap, "live_gap": live}

    def _catch_up(self) -> None:
        updates, self._updates = self._updates, []
        if not updates:
            return
        weights: list[float] = []
        kept = 1.0
        for decay, _ in reversed(updates):
            weights.insert(0, kept * (1 - decay))
            kept *= decay
        weighing = torch.tensor(weights, dtype=torch.float64)
        added = [
            torch.tensordot(weighing, stack, 1) for stack in self._products([copy for _, copy in updates])
        ]
        before = self._averages or added
        self._averages = [kept * old + new for old, new in zip(before, added, strict=True)]

    def _products(self, copies: list[list[Tensor]]) -> list[Tensor]:
        """For each layer, the grid of B @ A at each of these moments."""
        parts = [
            (sample.stacked(len(copies)), torch.stack(taken))
            for sample, taken in zip(self._factors, zip(*copies, strict=True), strict=True)
        ]
        wholes = [whole.double() for whole in to_host(gather(parts))]
        return [b @ a for b, a in zip(wholes[::2], wholes[1::2], strict=True)]

    def _copy_live(self) -> list[Tensor]:
        return [sample.factor.local[sample.taken].clone() for sample in self._factors]

    def _copy_shadow(self) -> list[Tensor]:
        shadows: list[Any] = [shadow_of(sample.factor, self._ema) for sample in self._factors]
        return [
            shadow[sample.taken].to(sample.factor.local, copy=True)
            for sample, shadow in zip(self._factors, shadows, strict=True)
        ]
