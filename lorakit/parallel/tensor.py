"""Tensor parallelism. Layers store DTensors and compute on their local parts, between two exchanges."""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.nn import functional

from lorakit.parallel import shards
from lorakit.parallel.forward_parameters import operands
from lorakit.parallel.randomness import random_state, set_random_state
from lorakit.parallel.tensor_plan import Style, split_dim


def _summed(tensor: Tensor, group: Any) -> Tensor:
    total = tensor.to(torch.promote_types(tensor.dtype, torch.float32), copy=True).contiguous()
    dist.all_reduce(total, group=group)
    return total.to(tensor.dtype)


class _Share(torch.autograd.Function):
    """Every rank uses the same value for its own part of the work, so its gradient is their sum."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Any) -> Tensor:
        ctx.group = group
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return _summed(gradient, ctx.group), None


class _Sum(torch.autograd.Function):
    """Each rank has a part of a sum, and gets the total's gradient."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Any) -> Tensor:
        return _summed(tensor, group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return gradient, None


class _Join(torch.autograd.Function):
    """Each rank has some columns, and gets their gradient."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Any, mine: slice, width: int) -> Tensor:
        ctx.mine = mine
        padded = functional.pad(tensor, (0, -(-width // group.size()) - tensor.shape[-1])).contiguous()
        parts = [torch.empty_like(padded) for _ in range(group.size())]
        dist.all_gather(parts, padded, group=group)
        return torch.cat(parts, dim=-1)[..., :width].clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:  # type: ignore[override]
        return gradient[..., ctx.mine], None, None, None


class SplitLayer:
    """The exchanges around one split layer. Make it while the layer's parameters are still whole."""

    def __init__(self, layer: Any, style: Style, mesh: DeviceMesh) -> None:
        self.style, self.group = style, mesh.get_group()
        for name, _ in layer.named_parameters(recurse=False):
            if split_dim(layer, style, name) is None:
                operands(layer).rules[name] = self._share
        if style.splits is None:
            return
        self.width = layer.weight.shape[split_dim(layer, style, "weight")]
        self.mine = shards.chunk(slice(0, self.width), mesh.size(), mesh.get_local_rank())
        self.looks_up = isinstance(layer, nn.Embedding)
        self._elsewhere: Tensor | None = None
        if style.splits == "inputs":
            self._split_inputs(layer)
        elif hasattr(layer, "nf"):  # GPT-2's Conv1D shapes its output by this.
            layer.nf = self.mine.stop - self.mine.start
        layer.register_forward_pre_hook(self._before)
        layer.register_forward_hook(self._after)

    def _split_inputs(self, layer: Any) -> None:
        # The bias must be in the sum once.
        operands(layer).rules["bias"] = lambda bias: self._share(bias) * (self.group.rank() == 0)
        if hasattr(layer, "lora_dropout"):
            layer.lora_dropout.columns = (self.mine, self.width)
            layer.sum_parts = partial(_summed, group=self.group)
        if self.looks_up and layer.padding_idx is not None:
            here = self.mine.start <= layer.padding_idx < self.mine.stop
            layer.padding_idx = layer.padding_idx - self.mine.start if here else None

    def _share(self, tensor: Tensor) -> Tensor:
        return _Share.apply(tensor, self.group) if tensor.requires_grad else tensor

    def _before(self, layer: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        x = args[0]
        if self.style.splits == "outputs":
            x = self._share(x)
        elif self.looks_up:
            self._elsewhere = (x < self.mine.start) | (x >= self.mine.stop)
            x = (x - self.mine.start).masked_fill(self._elsewhere, 0)
        elif self.style.whole:
            x = self._share(x)[..., self.mine]
        elif layer.training and self.width % self.group.size():
            _follow_random_state(self.group, x.device)
        return (x, *args[1:])

    def _after(self, layer: nn.Module, args: Any, result: Any) -> Any:
        output, *rest = result if isinstance(result, tuple) else (result,)
        if self.style.splits == "inputs":
            if self._elsewhere is not None:
                output = output.masked_fill(self._elsewhere[..., None], 0)
            output = _Sum.apply(output, self.group)
            rest = [_Sum.apply(bias, self.group) if isinstance(bias, Tensor) else bias for bias in rest]
        elif self.style.whole:
            output = _Join.apply(output, self.group, self.mine, self.width)
        return (output, *rest) if isinstance(result, tuple) else output


def _follow_random_state(group: Any, device: torch.device) -> None:
    # Dropout on parts of unequal size draws unequal amounts, and later masks must still agree.
    state = random_state().to(device)
    dist.broadcast(state, group=group, group_src=0)
    set_random_state(state)
