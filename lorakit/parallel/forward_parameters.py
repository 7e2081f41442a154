"""What a layer computes with, where that differs from what it stores.

A stored parameter may be a DTensor, or fp32 beside a bf16 base. For the length of a forward the layer
holds a plain tensor of the right dtype instead, and autograd carries the gradient back.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lorakit.parallel import shards
from lorakit.torch_private import parameter_slots


class Operands:
    def __init__(self) -> None:
        self.dtype: torch.dtype | None = None
        #: A last change to a parameter, by its name.
        self.rules: dict[str, Callable[[Tensor], Tensor]] = {}
        self._stored: list[list[tuple[dict[str, Any], str, Tensor]]] = []

    def swap_in(self, module: nn.Module, args: Any) -> None:
        self._stored.append([])
        for owner in _read_by(module):
            slots = parameter_slots(owner)
            for name, stored in slots.items():
                if stored is not None and (operand := self._operand(name, stored)) is not stored:
                    self._stored[-1].append((slots, name, stored))
                    slots[name] = operand

    def swap_out(self, module: nn.Module, args: Any, output: Any) -> None:
        for slots, name, stored in self._stored.pop() if self._stored else ():
            slots[name] = stored

    def _operand(self, name: str, tensor: Tensor) -> Tensor:
        if hasattr(tensor, "to_local"):
            tensor = _LocalPart.apply(tensor)
        if name in self.rules:
            tensor = self.rules[name](tensor)
        # Adapted layers cast their own factors.
        if self.dtype and tensor.is_floating_point() and not name.startswith("lora_"):
            tensor = tensor.to(self.dtype)
        return tensor


class _LocalPart(torch.autograd.Function):
    """Like `to_local`, whose gradient has wrong strides on an uneven split, and is whole on torch 2.11."""

    @staticmethod
    def forward(ctx: Any, stored: Tensor) -> Tensor:
        ctx.stored = stored
        return shards.local(stored)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return shards.like(ctx.stored, gradient.contiguous())


def operands(module: nn.Module) -> Operands:
    """The module's operands, hooked in on first use."""
    if "_lorakit_operands" not in vars(module):
        made = vars(module)["_lorakit_operands"] = Operands()
        module.register_forward_pre_hook(made.swap_in)
        module.register_forward_hook(made.swap_out, always_call=True)
    return vars(module)["_lorakit_operands"]


def readers(model: nn.Module, wanted: Callable[[str, Tensor], bool]) -> list[nn.Module]:
    """The modules whose own forward reads a wanted parameter."""
    return [
        module
        for module in model.modules()
        if any(
            wanted(*named) for owner in _read_by(module) for named in owner.named_parameters(recurse=False)
        )
    ]


def _read_by(module: nn.Module) -> list[nn.Module]:
    """The module, and those of its children that it reads without calling them."""
    if isinstance(module, nn.MultiheadAttention):
        return [module, module.out_proj]
    return [module, *(c for c in module.children() if isinstance(c, nn.ParameterList | nn.ParameterDict))]
