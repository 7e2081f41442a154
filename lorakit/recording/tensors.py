"""Statistics of the trainable tensors, for the gradients and drift views.

`GradientProbe` compares each rank's own gradient, caught before the reduction, with the synced gradient.
`distances` and `ProductAverage` measure how far the EMA is from the live weights and from the mean of B @ A.
"""

import base64
import math
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lorakit.compat.tensors import foreach, is_dtensor, local_tensor
from lorakit.lora.layers import factor_pairs
from lorakit.parallel import shards
from lorakit.parallel.model_tensors import ModelTensor
from lorakit.parallel.shards import LocalShard, Region, gather, to_host
from lorakit.recording.memory import shadow_of

# A rank's own gradient is as large as the unsharded tensor, so only some tensors of a huge model are watched.
_WATCHED_ELEMENTS = 50_000_000
_VALUES_KEPT = 16
_RANKS_WITH_VALUES = 8


@dataclass
class StepGradients:
    """One step's gradients on this rank. `scale` is what the synced ones were multiplied by."""

    own: dict[ModelTensor, Tensor] = field(default_factory=dict)
    synced: dict[ModelTensor, Tensor] = field(default_factory=dict)
    scale: float = 1.0


class GradientProbe:
    """Accumulates this rank's own gradients during backward. `keep_synced` then copies the synced ones.

    For a sampled step every rank calls `measure`, which gathers the synced gradients and reduces each
    tensor to a few numbers. Rank 0 turns all ranks' numbers into the logs' `rows`.
    """

    def __init__(self, model: nn.Module, trainable: list[ModelTensor], device: torch.device) -> None:
        self.watched = _within_budget(trainable)
        self._trainable, self._device = len(trainable), device
        self._layers = _layers_holding(model, self.watched)
        self._leaves: dict[ModelTensor, Tensor] = {}
        self.current = StepGradients()

    def attach(self, hooks: ExitStack) -> None:
        """Collect into `current` until `hooks` closes."""
        self._hooks = hooks
        hooks.callback(self._leaves.clear)
        for each in self.watched:
            if not is_dtensor(each.tensor):
                self._watch(each, each.tensor)
        for layer, places in self._layers.items():
            hooks.enter_context(layer.register_forward_pre_hook(partial(self._watch_layer, places)))

    def keep_synced(self) -> None:
        for each in self.watched:
            if each.tensor.grad is not None:
                self.current.synced[each] = _dense_copy(each.tensor.grad)

    def measure(self, gradients: StepGradients) -> dict[str, Any]:
        """Return this rank's statistics of a step. All ranks call it."""
        if not self.watched:
            return {}
        synced = [
            gradients.synced[each] if each in gradients.synced else torch.zeros_like(each.local).float()
            for each in self.watched
        ]
        gathered = gather([(each.shard, part) for each, part in zip(self.watched, synced, strict=True)])
        numbers, values, is_part = [], [], []
        for each, whole, part in zip(self.watched, gathered, synced, strict=True):
            whole, part = whole.to(self._device), part.to(self._device)
            own = gradients.own[each] * gradients.scale if each in gradients.own else torch.zeros_like(whole)
            is_part.append(own.shape != whole.shape)
            matching, placed = whole, own
            if is_part[-1]:
                region = _own_region(each)
                matching, placed = whole[region], torch.full_like(whole, math.nan)
                placed[region] = own
            numbers += [*foreach("norm", [own, whole, matching, part]), (own * matching).sum(), part.sum()]
            values += [_spaced_values(placed), _spaced_values(whole)]
        return {
            "numbers": torch.stack(numbers).view(len(synced), -1).tolist(),
            "values": torch.stack(values).view(len(synced), 2, -1).cpu().numpy(),
            "has_own": [each in gradients.own for each in self.watched],
            "is_part": is_part,
            "regions": [str(each.shard.region) for each in self.watched],
        }

    def rows(self, by_rank: list[dict[str, Any]], tensor_size: int) -> dict[str, dict[str, Any]]:
        """Combine every rank's `measure` into a row each for the gradients and values logs."""
        if not self.watched:
            return {}
        # Each of these is indexed by rank, then by tensor.
        local, whole, matching, part, dot, total = torch.tensor(
            [report["numbers"] for report in by_rank], dtype=torch.float64
        ).unbind(-1)
        row = {
            "names": [each.name for each in self.watched],
            "trainable": self._trainable,
            "local_norm": rounded(local),
            "synced_norm": rounded(whole),
            "cosine": rounded((dot / (local * matching)).clamp(-1, 1)),
            "missing": [_indices([not has for has in report["has_own"]]) for report in by_rank],
            "tensor": tensor_size,
            "unequal": _unequal_replicas([report["regions"] for report in by_rank], part, total),
        }
        if tensor_size > 1:
            row |= {"split": _indices(by_rank[0]["is_part"]), "part_norm": rounded(matching)}
        own = [report["values"][:, 0] for report in by_rank[:_RANKS_WITH_VALUES]]
        packed = [
            base64.b64encode(values.astype("<f4").tobytes()).decode()
            for values in (by_rank[0]["values"][:, 1], *own)
        ]
        return {"gradients": row, "values": {"synced": packed[0], "local": packed[1:]}}

    def _watch_layer(self, places: list[tuple[ModelTensor, nn.Module, str]], *_: Any) -> None:
        # The rank's own gradient flows into the gathered or local tensor, which only exists during forward.
        if torch.is_grad_enabled():
            for each, owner, key in places:
                self._watch(each, getattr(owner, key))

    def _watch(self, parameter: ModelTensor, tensor: Tensor) -> None:
        if tensor.requires_grad and self._leaves.get(parameter) is not tensor:
            handle = tensor.register_hook(partial(self._add, parameter))
            if tensor.is_leaf:  # Any other tensor lives for one forward, and its hook goes with it.
                self._leaves[parameter] = tensor
                self._hooks.enter_context(handle)

    def _add(self, parameter: ModelTensor, gradient: Tensor | None) -> None:
        if gradient is not None:
            own, copy = self.current.own, _dense_copy(gradient)
            own[parameter] = own[parameter].add_(copy) if parameter in own else copy


def rounded(numbers: Tensor) -> list[list[float]]:
    """Return a matrix as lists, rounded to fp32's seven digits so that the logs stay small."""
    return [[float(f"{number:.7g}") for number in row] for row in numbers.tolist()]


def _dense_copy(gradient: Tensor) -> Tensor:
    part = local_tensor(gradient)
    return (part.to_dense() if part.is_sparse else part).to(torch.float32, copy=True)


def _within_budget(trainable: list[ModelTensor]) -> list[ModelTensor]:
    stride = max(1, math.ceil(sum(each.tensor.numel() for each in trainable) / _WATCHED_ELEMENTS))
    watched, room = [], _WATCHED_ELEMENTS
    for each in trainable[::stride]:
        if each.tensor.numel() <= room:
            watched.append(each)
            room -= each.tensor.numel()
    return watched


def _layers_holding(
    model: nn.Module, watched: list[ModelTensor]
) -> dict[nn.Module, list[tuple[ModelTensor, nn.Module, str]]]:
    """Map each layer to the watched DTensors that its forward uses, as (tensor, owner, attribute name)."""
    wanted = {id(each.tensor): each for each in watched if is_dtensor(each.tensor)}
    layers: dict[nn.Module, list[tuple[ModelTensor, nn.Module, str]]] = {}
    for path, owner in model.named_modules():
        parent = model.get_submodule(path.rpartition(".")[0])
        never_called = isinstance(owner, nn.ParameterDict | nn.ParameterList) or isinstance(
            parent, nn.MultiheadAttention
        )
        for key, parameter in owner.named_parameters(recurse=False):
            if id(parameter) in wanted:
                place = (wanted[id(parameter)], owner, key)
                layers.setdefault(parent if never_called else owner, []).append(place)
    return layers


def _own_region(parameter: ModelTensor) -> Region:
    """Return the tensor-parallel slice that a rank's own gradient covers."""
    tensor: Any = parameter.tensor
    spans = [slice(0, size) for size in tensor.shape]
    mesh, dim = tensor.device_mesh, getattr(tensor.placements[-1], "dim", 0)
    spans[dim] = shards.chunk(spans[dim], mesh.size(-1), mesh.get_local_rank(mesh.ndim - 1))
    return tuple(spans)


def _spaced_values(whole: Tensor) -> Tensor:
    stride = max(1, whole.numel() // _VALUES_KEPT)
    picked = whole.flatten()[: stride * _VALUES_KEPT : stride].clone()  # A view would keep `whole` alive.
    if len(picked) == _VALUES_KEPT:
        return picked
    return nn.functional.pad(picked, (0, _VALUES_KEPT - len(picked)), value=math.nan)


def _unequal_replicas(regions: list[list[str]], norms: Tensor, sums: Tensor) -> list[int]:
    """Return the indices of tensors whose synced gradient differs between ranks that hold the same region."""
    fingerprints = torch.stack([norms, sums], -1).transpose(0, 1).tolist()
    unequal = []
    for index, by_rank in enumerate(fingerprints):
        first: dict[str, list[float]] = {}
        for (norm, total), rank_regions in zip(by_rank, regions, strict=True):
            other_norm, other_total = first.setdefault(rank_regions[index], [norm, total])
            if max(abs(norm - other_norm), abs(total - other_total)) > 1e-4 * max(norm, abs(total)):
                unequal.append(index)
                break
    return unequal


def _indices(flags: list[bool]) -> list[int]:
    return [index for index, flag in enumerate(flags) if flag]


# B @ A is as large as the base weight, so only a grid of its entries is averaged, in a subset of layers.
_GRID = 32
_LAYERS = 24
_UPDATES_PER_COLLECTIVE = 64


def distances(trainable: list[ModelTensor], ema: Any) -> dict[str, list[float]]:
    """Return, for this rank's shard of each weight, its L2 distance from its EMA and its norm."""
    norms = {}
    for each in trainable:
        if (shadow := shadow_of(each, ema)) is not None:
            live = each.local.to(shadow)
            norms[each.name] = torch.stack(foreach("norm", [live - shadow, live]))
    return {name: pair.tolist() for name, pair in zip(norms, to_host(list(norms.values())), strict=True)}


def drift_row(by_rank: list[dict[str, list[float]]]) -> dict[str, Any]:
    distance, norm = torch.tensor([list(report.values()) for report in by_rank]).unbind(-1)
    return {"names": list(by_rank[0]), "distance": rounded(distance), "norm": rounded(norm)}


@dataclass(frozen=True)
class _SampledFactor:
    """Evenly spaced rows of B, or columns of A. `taken` indexes this rank's, and `shard` places them."""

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
        """Return the shard of a stack of `count` such samples."""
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
        self._has_row = False
        # An update with decay 0 starts the average at the EMA's current factors.
        self._updates = [(0.0, self._copy_shadow())]

    def updated(self, decay: float) -> None:
        self._updates.append((decay, self._copy_live()))

    def catch_up_if_behind(self) -> None:
        if len(self._updates) >= _UPDATES_PER_COLLECTIVE:
            self._catch_up()

    def row(self) -> dict[str, Any]:
        """Return each layer's relative distances from the average to EMA(B) @ EMA(A) and to live B @ A."""
        self._catch_up()
        is_first, self._has_row = not self._has_row, True
        errors = [
            ((both - average).norm(dim=(1, 2)) / average.norm()).tolist()
            for both, average in zip(
                self._products([self._copy_shadow(), self._copy_live()]), self._averages, strict=True
            )
        ]
        gap, live = rounded(torch.tensor(errors).reshape(-1, 2).T)
        return {"layers": self._layers, "gap": gap, "live_gap": live, "is_first": is_first}

    def _catch_up(self) -> None:
        updates, self._updates = self._updates, []
        if not updates:
            return
        weights: list[float] = []
        kept = 1.0
        for decay, _ in reversed(updates):
            weights.insert(0, kept * (1 - decay))
            kept *= decay
        coefficients = torch.tensor(weights, dtype=torch.float64)
        added = [
            torch.tensordot(coefficients, stack, 1) for stack in self._products([copy for _, copy in updates])
        ]
        before = self._averages or added
        self._averages = [kept * old + new for old, new in zip(before, added, strict=True)]

    def _products(self, copies: list[list[Tensor]]) -> list[Tensor]:
        """Return, for each layer, the grid of B @ A for each of these copies of the factors."""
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
