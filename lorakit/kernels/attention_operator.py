"""Packed attention as one operator of a compiled graph.

Which kernels attention calls depends on the rows of each batch, so a graph can't hold them. It holds this
operator instead, and gets a handle to the batch's attention function as an input. The operator saves only its
inputs, and its backward calls that function again.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lorakit.compat.compiler import autograd_inside_operator
from lorakit.kernels.lean_blocks import rebuilding
from lorakit.parallel.randomness import random_state, set_random_state


@dataclass
class _Attention:
    #: Called as `function(settings, query, key, value, *parameters)`.
    function: Callable[..., Tensor]
    #: The generator's state before the forward, if there is dropout for backward to repeat.
    random_state: Tensor | None = None


def attention_handle(function: Callable[..., Tensor], device: torch.device) -> Tensor:
    """A tensor that stands for `function` in one call of a graph. Its value means nothing."""
    handle = torch.empty(1, dtype=torch.uint8, device=device)
    # Autograd saves another tensor object, but the same storage.
    vars(handle.untyped_storage())["attention"] = _Attention(function)
    return handle


@torch.library.custom_op("lorakit::attend", mutates_args=())
def attend(handle: Tensor, states: list[Tensor], settings: str, has_dropout: bool) -> Tensor:
    """`states` begins with the query, key and value, each of the shape (tokens, heads, size)."""
    attention = vars(handle.untyped_storage())["attention"]
    # The first call tests a kernel's gradients. And the graph may reuse the output's memory for
    # another tensor, so an inner `rebuilding` keeps the block from learning how to rebuild the output.
    with autograd_inside_operator(), torch.no_grad(), rebuilding(), _same_dropout(attention, has_dropout):
        return attention.function(settings, *states).contiguous()


@torch.library.custom_op("lorakit::attend_backward", mutates_args=())
def _attend_backward(
    handle: Tensor, states: list[Tensor], settings: str, has_dropout: bool, gradient: Tensor
) -> list[Tensor]:
    attention = vars(handle.untyped_storage())["attention"]
    with autograd_inside_operator(), _same_dropout(attention, has_dropout):
        leaves = [each.detach().requires_grad_() for each in states]
        output = attention.function(settings, *leaves)
        gradients = torch.autograd.grad(output, leaves, gradient, materialize_grads=True)
    return [each.contiguous() for each in gradients]


@attend.register_fake
def _empty_output(handle: Tensor, states: list[Tensor], *_: Any) -> Tensor:
    query, _key, value, *_parameters = states
    return value.new_empty(*query.shape[:2], value.shape[2])


@_attend_backward.register_fake
def _empty_gradients(handle: Tensor, states: list[Tensor], *_: Any) -> list[Tensor]:
    return [each.new_empty(each.shape) for each in states]


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    handle, states, *ctx.settings = inputs
    ctx.save_for_backward(handle, *states)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    handle, *states = ctx.saved_tensors
    return None, _attend_backward(handle, states, *ctx.settings, gradient), None, None


attend.register_autograd(_backward, setup_context=_save_inputs)


@contextmanager
def _same_dropout(attention: _Attention, has_dropout: bool) -> Iterator[None]:
    """The first call draws new masks. Later ones draw the same, and leave the generator as it was."""
    before = random_state() if has_dropout else None
    if before is None or attention.random_state is None:
        attention.random_state = before
        yield
        return
    set_random_state(attention.random_state)
    try:
        yield
    finally:
        set_random_state(before)
