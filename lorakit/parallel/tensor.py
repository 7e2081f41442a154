"""Tensor parallelism. Layers store DTensors and compute on their local parts, between two collectives.

Each collective's backward is written with the others, so that a backward can be differentiated again.
"""

import math
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.nn import functional

from lorakit.parallel import shards
from lorakit.parallel.forward_parameters import forward_parameters
from lorakit.parallel.layer_weights import adapter_factors, base_weight
from lorakit.parallel.randomness import random_state, set_random_state
from lorakit.parallel.tensor_plan import TensorStyle, split_dim


def _all_reduced(tensor: Tensor, group: Any) -> Tensor:
    total = tensor.to(torch.promote_types(tensor.dtype, torch.float32), copy=True).contiguous()
    dist.all_reduce(total, group=group)
    return total.to(tensor.dtype)


class CopyToTensorGroup(torch.autograd.Function):
    """Identity in forward, all-reduce in backward."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Any) -> Tensor:
        ctx.group = group
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return ReduceFromTensorGroup.apply(gradient, ctx.group), None


class ReduceFromTensorGroup(torch.autograd.Function):
    """All-reduce in forward, identity in backward."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Any) -> Tensor:
        ctx.group = group
        return _all_reduced(tensor, group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return CopyToTensorGroup.apply(gradient, ctx.group), None


class GatherFromTensorGroup(torch.autograd.Function):
    """All-gather along the last dimension in forward, this rank's columns in backward."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Any, columns: slice, width: int) -> Tensor:
        ctx.group, ctx.columns = group, columns
        padded = functional.pad(tensor, (0, math.ceil(width / group.size()) - tensor.shape[-1])).contiguous()
        parts = [torch.empty_like(padded) for _ in range(group.size())]
        dist.all_gather(parts, padded, group=group)
        return torch.cat(parts, dim=-1)[..., :width].clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:  # type: ignore[override]
        return CopyToTensorGroup.apply(gradient, ctx.group)[..., ctx.columns], None, None, None


class SplitLayer:
    """Hooks that put the collectives around one split layer. Make it while its parameters are still whole.

    A column layer splits its outputs: the input is copied to the group, and each rank computes some columns.
    A row layer splits its inputs: each rank computes a term of the output, and the terms are all-reduced. A
    parameter that isn't split is copied to the group as well, so that its gradient is the sum of the ranks'.
    """

    def __init__(self, layer: Any, style: TensorStyle, mesh: DeviceMesh) -> None:
        self.style, self.group = style, mesh.get_group()
        for name, _ in layer.named_parameters(recurse=False):
            if split_dim(layer, style, name) is None:
                forward_parameters(layer).transforms[name] = self._copy_to_group
        if style.splits is None:
            return
        self.width = base_weight(layer).shape[base_weight(layer).dim(style.splits)]
        self.columns = shards.chunk(slice(0, self.width), mesh.size(), mesh.get_local_rank())
        self.is_embedding = isinstance(layer, nn.Embedding)
        self._on_other_ranks: Tensor | None = None
        if style.splits == "inputs":
            self._split_inputs(layer)
        elif hasattr(layer, "nf"):  # GPT-2's Conv1D shapes its output by this.
            layer.nf = self.columns.stop - self.columns.start
        if style.splits == "outputs" and adapter_factors(layer):
            layer.split_outputs(self.columns)
        layer.register_forward_pre_hook(self._before)
        layer.register_forward_hook(self._after)

    def _split_inputs(self, layer: Any) -> None:
        # The bias must be in the sum once.
        forward_parameters(layer).transforms["bias"] = lambda bias: (
            self._copy_to_group(bias) * (self.group.rank() == 0)
        )
        if adapter_factors(layer):
            layer.split_inputs(self.columns, self.width, partial(_all_reduced, group=self.group))
        if self.is_embedding and layer.padding_idx is not None:
            here = self.columns.start <= layer.padding_idx < self.columns.stop
            layer.padding_idx = layer.padding_idx - self.columns.start if here else None

    def _copy_to_group(self, tensor: Tensor) -> Tensor:
        return CopyToTensorGroup.apply(tensor, self.group) if tensor.requires_grad else tensor

    def _before(self, layer: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        x = args[0]
        if self.style.splits == "outputs":
            x = self._copy_to_group(x)
        elif self.is_embedding:
            self._on_other_ranks = (x < self.columns.start) | (x >= self.columns.stop)
            x = (x - self.columns.start).masked_fill(self._on_other_ranks, 0)
        elif self.style.whole:
            x = self._copy_to_group(x)[..., self.columns]
        elif layer.training and self.width % self.group.size():
            _broadcast_random_state(self.group, x.device)
        return (x, *args[1:])

    def _after(self, layer: nn.Module, args: Any, result: Any) -> Any:
        output, *rest = result if isinstance(result, tuple) else (result,)
        if self.style.splits == "inputs":
            if self._on_other_ranks is not None:
                output = output.masked_fill(self._on_other_ranks[..., None], 0)
            output = ReduceFromTensorGroup.apply(output, self.group)
            rest = [
                ReduceFromTensorGroup.apply(bias, self.group) if isinstance(bias, Tensor) else bias
                for bias in rest
            ]
        elif self.style.whole:
            output = GatherFromTensorGroup.apply(output, self.group, self.columns, self.width)
        return (output, *rest) if isinstance(result, tuple) else output


def _broadcast_random_state(group: Any, device: torch.device) -> None:
    # Dropout on parts of unequal size draws unequal amounts, and later masks must still agree.
    state = random_state().to(device)
    dist.broadcast(state, group=group, group_src=0)
    set_random_state(state)
