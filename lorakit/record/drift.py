"""How far the EMA trails the live weights, and how far EMA(B) @ EMA(A) is from the average of B @ A."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lorakit.record.gradients import short
from lorakit.record.shard_sizes import Holding, Region, join

# B @ A is as large as the base weight, so its average is followed on a grid of its entries, in some layers.
_GRID = 32
_LAYERS = 24
_UPDATES_PER_COLLECTIVE = 64


def distances(trainable: list[Holding], ema: Any) -> dict[str, list[float]]:
    """By name, on this rank's part: the L2 distance between a weight and its EMA, and the weight's norm."""
    norms = {}
    for held in trainable:
        if (shadow := held.shadow(ema)) is not None:
            live = held.part.to(shadow)
            norms[held.name] = torch.stack([(live - shadow).norm(), live.norm()])
    return dict(zip(norms, torch.stack(list(norms.values())).tolist(), strict=True)) if norms else {}


def drift_row(by_rank: list[dict[str, list[float]]]) -> dict[str, Any]:
    distance, norm = torch.tensor([list(report.values()) for report in by_rank]).unbind(-1)
    return {"names": list(by_rank[0]), "distance": short(distance), "norm": short(norm)}


@dataclass(frozen=True)
class _Lines:
    """Evenly spaced rows of B, or columns of A, of which this rank's part `taken` belongs at `region`."""

    held: Holding
    shape: tuple[int, ...]
    region: Region
    taken: Region

    @classmethod
    def of(cls, held: Holding, dim: int) -> "_Lines":
        shape, region, taken = list(held.parameter.shape), list(held.region), [slice(None)] * 2
        stride, span = math.ceil(shape[dim] / _GRID), held.region[dim]
        shape[dim] = math.ceil(shape[dim] / stride)
        region[dim] = slice(math.ceil(span.start / stride), math.ceil(span.stop / stride))
        taken[dim] = slice(-span.start % stride, None, stride)
        return cls(held, tuple(shape), tuple(region), tuple(taken))


class ProductAverage:
    """Averages B @ A with the EMA's own decays. An update only copies a little; the ranks join them later."""

    def __init__(self, trainable: list[Holding], ema: Any, device: torch.device) -> None:
        averaged = {held.name: held for held in trainable if held.shadow(ema) is not None}
        pairs = [
            (name.partition("lora_A")[0].rstrip("."), averaged[name.replace("lora_A", "lora_B")], held)
            for name, held in averaged.items()
            if "lora_A" in name and name.replace("lora_A", "lora_B") in averaged and held.parameter.ndim == 2
        ]
        pairs = pairs[:: max(1, math.ceil(len(pairs) / _LAYERS))]
        self._ema, self._device = ema, device
        self._layers = [layer for layer, _, _ in pairs]
        self._factors = [lines for _, b, a in pairs for lines in (_Lines.of(b, 0), _Lines.of(a, 1))]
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
        gap, live = short(torch.tensor(errors).reshape(-1, 2).T)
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
            ((len(copies), *lines.shape), (slice(None), *lines.region), lines.held.copies, torch.stack(taken))
            for lines, taken in zip(self._factors, zip(*copies, strict=True), strict=True)
        ]
        wholes = [whole.cpu().double() for whole in join(parts, self._device)]
        return [b @ a for b, a in zip(wholes[::2], wholes[1::2], strict=True)]

    def _copy_live(self) -> list[Tensor]:
        return [lines.held.part[lines.taken].clone() for lines in self._factors]

    def _copy_shadow(self) -> list[Tensor]:
        shadows: list[Any] = [lines.held.shadow(self._ema) for lines in self._factors]
        return [
            shadow[lines.taken].to(lines.held.part, copy=True)
            for lines, shadow in zip(self._factors, shadows, strict=True)
        ]
