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

from lorakit.compat.tensors import version_of
from lorakit.parallel import shards
from lorakit.parallel.forward_parameters import forward_parameters
from lorakit.parallel.layer_weights import adapter_factors, base_weight
from lorakit.parallel.randomness import random_state, set_random_state
from lorakit.parallel.tensor_plan import TensorStyle, split_dim


def _all_reduced(tensor: Tensor, group: Any) -> Tensor:
    total = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total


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


class SharedInput:
    """Lets a module's column layers, such as q, k and v, share one copy of their input to the group.

    Autograd then adds up their gradients first, and one all-reduce serves them all. A copy is remembered only
    for the length of the module's forward.
    """

    def __init__(self, parent: nn.Module) -> None:
        self._copies: dict[tuple[Tensor, int, bool], Tensor] | None = None
        parent.register_forward_pre_hook(self._begin)
        parent.register_forward_hook(self._end, always_call=True)

    def copy_to_group(self, x: Tensor, group: Any) -> Tensor:
        if not (x.requires_grad and torch.is_grad_enabled()):
            return x
        copies = {} if self._copies is None else self._copies
        is_autocast = torch.is_autocast_enabled(x.device.type)
        if (key := (x, version_of(x), is_autocast)) not in copies:
            # Autocast would cast it inside the layer, and the gradient would be sent in fp32.
            narrow = x.to(torch.get_autocast_dtype(x.device.type)) if is_autocast else x
            copies[key] = CopyToTensorGroup.apply(narrow, group)
        return copies[key]

    def _begin(self, *_: Any) -> None:
        self._copies = {}

    def _end(self, *_: Any) -> None:
        self._copies = None


class SplitLayer:
    """Hooks that put the collectives around one split layer. Make it while its parameters are still whole.

    A column layer splits its outputs: the input is copied to the group, and each rank computes some columns.
    A row layer splits its inputs: each rank computes a term of the output, and the terms are all-reduced. A
    parameter that isn't split is copied to the group as well, so that its gradient is the sum of the ranks'.
    """

    def __init__(self, layer: Any, style: TensorStyle, mesh: DeviceMesh, shared: SharedInput) -> None:
        self.style, self.group, self._shared = style, mesh.get_group(), shared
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
        base_weight(layer).keep_inputs(self.columns)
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
            x = self._shared.copy_to_group(x, self.group)
        elif self.is_embedding:
            self._on_other_ranks = (x < self.columns.start) | (x >= self.columns.stop)
            x = (x - self.columns.start).masked_fill(self._on_other_ranks, 0)
        elif self.style.whole:
            x = self._shared.copy_to_group(x, self.group)[..., self.columns]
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
    # The state is on the host, so gloo spares two waits for the GPU.
    state = random_state().to("cpu" if "cpu:" in dist.get_backend_config(group) else device)
    dist.broadcast(state, group=group, group_src=0)
    set_random_state(state)
