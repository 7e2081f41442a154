"""Make backward visit a module's output on every rank, even on one that used none of its adapters."""

from typing import Any

import torch
from torch import Tensor

from lorakit.torch_private import map_tensors


class _Tie(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, anchor: Tensor) -> Tensor:
        ctx.zero = torch.zeros_like(anchor)
        # Not a view of the input, so that the caller may still change it in place.
        return output.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        return gradient, ctx.zero


def tie(output: Any, anchor: Tensor, *, always: bool) -> Any:
    """`output`, with its float tensors depending on `anchor`: all of them, or those outside the graph."""

    def tied(tensor: Tensor) -> Tensor:
        wanted = tensor.is_floating_point() and (always or not tensor.requires_grad)
        return _Tie.apply(tensor, anchor) if wanted else tensor

    return map_tensors(tied, output)
