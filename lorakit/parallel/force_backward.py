"""Make backward visit a module's output on every rank, even on one that used none of its adapters."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from lorakit.torch_private import is_view, map_tensors


class _Tie(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, anchor: Tensor) -> Tensor:
        ctx.zero = torch.zeros_like(anchor)
        # Not a view of the input, so that the caller may still change it in place.
        return output.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        return gradient, ctx.zero


class _Reach(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, *parameters: Tensor) -> Tensor:
        return anchor.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return gradient, *[None] * (len(ctx.needs_input_grad) - 1)


def reaching(anchor: Tensor, parameters: Iterable[Tensor]) -> Tensor:
    """An anchor through which backward visits each of `parameters`, and gives none of them a gradient."""
    return _Reach.apply(anchor, *parameters)


def tie(output: Any, anchor: Tensor, *, always: bool) -> Any:
    """`output`, with its float tensors depending on `anchor`: all of them, or only those that need it.

    One outside the graph does. So does a view, which would lose its hooks if the caller changed it in place.
    """

    def tied(tensor: Tensor) -> Tensor:
        wanted = tensor.is_floating_point() and (always or not tensor.requires_grad or is_view(tensor))
        return _Tie.apply(tensor, anchor) if wanted else tensor

    return map_tensors(tied, output)
