"""Each rank's own gradient, caught before the reduction, beside the common one after it."""

import base64
import math
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lorakit.compat.tensors import is_dtensor, local_tensor
from lorakit.parallel import shards
from lorakit.parallel.model_tensors import ModelTensor
from lorakit.parallel.shards import Region

# A rank's own gradient is as large as the unsharded tensor, so a huge model has only some of them watched.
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
    """Tensor hooks add up this rank's own gradients in backward, and `keep_synced` copies the common ones.

    For a sampled step every rank calls `measure`, which gathers the synced gradients and boils each tensor
    down to a few numbers. Rank 0 turns all ranks' numbers into the logs' `rows`.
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
        """This rank's numbers for a step. All ranks call it."""
        parts = {
            each: gradients.synced[each] if each in gradients.synced else torch.zeros_like(each.local).float()
            for each in self.watched
        }
        gathered = shards.gather([(each.shard, part) for each, part in parts.items()])
        wholes = dict(zip(parts, gathered, strict=True))
        numbers, values, is_part = [], [], []
        for each in self.watched:
            whole, part = wholes[each].to(self._device), parts[each].to(self._device)
            own, region = gradients.own.get(each), _own_region(each, gradients.own.get(each))
            own = torch.zeros_like(whole) if own is None else own * gradients.scale
            norms = [torch.linalg.vector_norm(tensor.float()) for tensor in (own, whole, whole[region], part)]
            numbers.append(torch.stack([*norms, (own * whole[region]).sum(), part.float().sum()]))
            values.append(torch.stack([_some_values(own, whole, region), _some_values(whole, whole, ...)]))
            is_part.append(own.shape != whole.shape)
        return {
            "numbers": torch.stack(numbers).tolist() if numbers else [],
            "values": torch.stack(values).cpu().numpy() if values else None,
            "has_own": [each in gradients.own for each in self.watched],
            "is_part": is_part,
            "regions": [str(each.shard.region) for each in self.watched],
        }

    def rows(self, by_rank: list[dict[str, Any]], tensor_size: int) -> dict[str, dict[str, Any]]:
        """The rows of the gradients and values logs, from every rank's `measure`."""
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
        # Only now does the layer hold the gathered or local tensor that the rank's own gradient flows into.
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
    """A table of fp32 numbers with no more digits than they have."""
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
    """For each layer that is called with a watched DTensor: the tensor, its owner and its key there."""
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


def _own_region(parameter: ModelTensor, own: Tensor | None) -> Region:
    """Where a rank's own gradient lies: everywhere, or in the part that tensor parallelism gave it."""
    tensor = parameter.tensor
    spans = [slice(0, size) for size in tensor.shape]
    if own is not None and own.shape != tensor.shape and is_dtensor(tensor):
        mesh, dim = tensor.device_mesh, getattr(tensor.placements[-1], "dim", 0)
        spans[dim] = shards.chunk(spans[dim], mesh.size(-1), mesh.get_local_rank(mesh.ndim - 1))
    return tuple(spans)


def _some_values(part: Tensor, whole: Tensor, region: Any) -> Tensor:
    if part.shape != whole.shape:
        part, placed = torch.full_like(whole, math.nan), part
        part[region] = placed
    picked = part.flatten()[:: max(1, whole.numel() // _VALUES_KEPT)][:_VALUES_KEPT].float()
    if len(picked) == _VALUES_KEPT:
        return picked
    return nn.functional.pad(picked, (0, _VALUES_KEPT - len(picked)), value=math.nan)


def _unequal_replicas(regions: list[list[str]], norms: Tensor, sums: Tensor) -> list[int]:
    """Tensors for which two ranks hold the same region of the synced gradient, with other numbers in it."""
    prints = torch.stack([norms, sums], -1).transpose(0, 1).tolist()
    unequal = []
    for index, by_rank in enumerate(prints):
        first: dict[str, list[float]] = {}
        for (norm, total), rank_regions in zip(by_rank, regions, strict=True):
            other_norm, other_total = first.setdefault(rank_regions[index], [norm, total])
            if max(abs(norm - other_norm), abs(total - other_total)) > 1e-4 * max(norm, abs(total)):
                unequal.append(index)
                break
    return unequal


def _indices(flags: list[bool]) -> list[int]:
    return [index for index, flag in enumerate(flags) if flag]
