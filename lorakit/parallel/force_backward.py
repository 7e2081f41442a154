"""Make backward visit a module's output on every rank, even on one that used none of its adapters.

DDP and FSDP2 start their collectives from hooks in backward, and a rank whose backward skipped one would hang
the others. So outputs are made to depend on a dummy: a one-element tensor that needs a gradient, and gets
zero.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from lorakit.compat.tensors import is_view, map_tensors


class _DependOnDummy(torch.autograd.Function):
    """Identity in forward and in backward, with an edge to the dummy."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, dummy: Tensor) -> Tensor:
        ctx.zero = torch.zeros_like(dummy)
        # Not a view of the input, so that the caller may still change it in place.
        return output.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        return gradient, ctx.zero


class _VisitParameters(torch.autograd.Function):
    """The dummy, with an edge to each parameter that carries no gradient."""

    @staticmethod
    def forward(ctx: Any, dummy: Tensor, *parameters: Tensor) -> Tensor:
        return dummy.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return gradient, *[None] * (len(ctx.needs_input_grad) - 1)


def visiting(dummy: Tensor, parameters: Iterable[Tensor]) -> Tensor:
    """A dummy through which backward visits each of `parameters`, and gives none of them a gradient."""
    return _VisitParameters.apply(dummy, *parameters)


def force_backward(output: Any, dummy: Tensor, *, always: bool) -> Any:
    """`output`, with its float tensors depending on `dummy`: all of them, or only those that need it.

    One outside the graph does. So does a view, which would lose its hooks if the caller changed it in place.
    """

    def forced(tensor: Tensor) -> Tensor:
        wanted = tensor.is_floating_point() and (always or not tensor.requires_grad or is_view(tensor))
        return _DependOnDummy.apply(tensor, dummy) if wanted else tensor

    return map_tensors(forced, output)
