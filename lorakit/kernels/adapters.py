"""Adapted linear layers in few kernels. The plain twin is `AdaptedLinear.adapted_forward`.

Layers that take the same input, such as the query, key and value projections, are computed together when the
first of them is called. Their A factors are stacked, so they share one matmul in forward and two in backward.
All their factors are cast at once, and each scale and each sum of gradients is part of an `addmm`.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from lorakit.compat.modules import child_slots
from lorakit.compat.tensors import is_dtensor, reshape_new, version_of
from lorakit.kernels.lean_blocks import differentiable_gradients
from lorakit.lora.layers import AdaptedLinear
from lorakit.parallel.blocks import find_blocks
from lorakit.parallel.layer_weights import base_weight, dense_class
from lorakit.parallel.state import add_fast_path, state_of, wrap_forward

#: The layers of a module that usually take the same input. One that gets another is computed again.
_SIBLINGS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))


def fuse_adapters(model: nn.Module) -> None:
    """Give the adapted linear layers in the model's blocks their fast path."""
    if "fused adapters" in state_of(model).fast_paths:
        return
    add_fast_path(model, "fused adapters")
    for parent in {module for block in find_blocks(model) for module in block.modules()}:
        layers = {name: child for name, child in child_slots(parent).items() if _is_plain_lora(child)}
        groups = {layer: [layer] for layer in layers.values()}
        for names in () if "Cross" in type(parent).__name__ else _SIBLINGS:
            if siblings := [layers[name] for name in names if name in layers]:
                groups[siblings[0]] = siblings
        if groups and type(parent).forward is not nn.Module.forward:
            wrap_forward(parent, "fast paths", partial(_forward_fusing, groups))


def _is_plain_lora(layer: Any) -> bool:
    return (
        isinstance(layer, AdaptedLinear) and dense_class(layer.base_class) is nn.Linear and not layer.is_dora
    )


def _forward_fusing(
    groups: dict[Any, list[Any]], forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    shortcut = partial(_output, groups, {})
    try:
        for layer in groups:
            vars(layer)["lora_shortcut"] = shortcut
        return forward(*args, **kwargs)
    finally:
        for layer in groups:
            vars(layer).pop("lora_shortcut", None)


def _output(
    groups: dict[Any, list[Any]], ahead: dict[Any, tuple[Tensor, int, Tensor]], layer: Any, x: Tensor
) -> Tensor | None:
    """The layer's output, or None if it needs the plain path. `ahead` has the outputs that are waiting."""
    if layer in ahead:
        source, version, output = ahead.pop(layer)
        if source is x and version == version_of(x):
            return output
    is_ordinary = type(x) is Tensor and not (x.is_meta or x.is_nested) and torch.is_grad_enabled()
    if not is_ordinary or torch.is_autocast_enabled(x.device.type) or (own := _base_of(layer, x)) is None:
        return None
    bases = {layer: own} | {each: base for each in groups[layer][1:] if (base := _base_of(each, x))}
    factors = [each.lora_A for each in bases] + [each.lora_B for each in bases]
    output, *others = _Products.apply(x, list(bases.values()), *factors)
    ahead |= {each: (x, version_of(x), other) for each, other in zip(list(bases)[1:], others, strict=True)}
    return output


class _Base(NamedTuple):
    """The frozen part of a layer."""

    #: Called as `matrix(*stored, dtype)`, it gives the weight.
    matrix: Callable[..., Tensor]
    stored: tuple[Tensor, ...]
    bias: Tensor | None
    scale: float


def _base_of(layer: Any, x: Tensor) -> _Base | None:
    if not layer.lora_on or (layer.lora_dropout.p and layer.lora_dropout.training):
        return None
    weight, bias, lora_A = base_weight(layer), layer.bias, layer.lora_A
    stored = weight.parts
    # A layer's DTensors become plain tensors only when it is called, so it can't be computed ahead.
    if is_dtensor(lora_A) or is_dtensor(stored[0]) or lora_A.shape[1] != x.shape[-1]:
        return None
    for tensor in stored if bias is None else (*stored, bias):
        if tensor.requires_grad or (tensor.is_floating_point() and tensor.dtype != x.dtype):
            return None
    return _Base(weight.decoder, stored, bias, layer.lora_scale)


class _Products(torch.autograd.Function):
    """`x W^T + bias + scale x A^T B^T` for each of several layers. `factors` are all the As, then the Bs."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bases: list[_Base], *factors: Tensor) -> tuple[Tensor, ...]:
        *batch, width = x.shape
        downs, ups = factors[: len(bases)], list(factors[len(bases) :])
        rows = x.reshape(math.prod(batch), width)
        ranks = [each.shape[0] for each in downs]
        shapes = [(sum(ranks), width), *(each.shape for each in ups)]
        if all(each.dtype == x.dtype for each in factors):
            down = torch.cat(downs) if len(downs) > 1 else downs[0]
        else:
            down, *ups = _matrices(torch.cat([each.flatten() for each in factors]).to(x.dtype), shapes)
        hidden, outputs = functional.linear(rows, down), []
        for base, part, up in zip(bases, _split(hidden, ranks, 1), ups, strict=True):
            output = functional.linear(rows, base.matrix(*base.stored, x.dtype), base.bias)
            output.addmm_(part, up.T, alpha=base.scale)
            outputs.append(reshape_new(output, (*batch, up.shape[0])))
        ctx.set_materialize_grads(False)  # A layer that was never called gets no gradient.
        ctx.save_for_backward(x, hidden, down, *ups)
        ctx.bases, ctx.factors, ctx.ranks, ctx.shapes = bases, factors, ranks, shapes
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        x, hidden, down, *ups = ctx.saved_tensors
        if torch.is_grad_enabled():
            plain = partial(_plain_products, ctx.bases)
            x_grad, *factor_grads = differentiable_gradients(plain, (x, *ctx.factors), gradients)
            return x_grad, None, *factor_grads
        flat = hidden.new_empty(sum(rows * columns for rows, columns in ctx.shapes))
        down_grad, *up_grads = _matrices(flat, ctx.shapes)
        tokens, hidden_grad, x_grad = hidden.shape[0], torch.empty_like(hidden), None
        parts = (_split(hidden, ctx.ranks, 1), _split(hidden_grad, ctx.ranks, 1))
        for base, gradient, up, up_grad, part, part_grad in zip(
            ctx.bases, gradients, ups, up_grads, *parts, strict=True
        ):
            if gradient is None:
                part_grad.zero_()
                continue
            gradient = gradient.reshape(tokens, up.shape[0])
            part_grad.addmm_(gradient, up, beta=0, alpha=base.scale)
            up_grad.addmm_(gradient.T, part, beta=0, alpha=base.scale)
            if ctx.needs_input_grad[0]:
                weight = base.matrix(*base.stored, x.dtype)
                x_grad = gradient.mm(weight) if x_grad is None else x_grad.addmm_(gradient, weight)
        down_grad.addmm_(hidden_grad.T, x.reshape(tokens, x.shape[-1]), beta=0)
        if x_grad is not None:
            x_grad = reshape_new(x_grad.addmm_(hidden_grad, down), x.shape)
        if flat.dtype != ctx.factors[0].dtype:
            down_grad, *up_grads = _matrices(flat.to(ctx.factors[0].dtype), ctx.shapes)
        found = zip((*_split(down_grad, ctx.ranks, 0), *up_grads), 2 * gradients, strict=True)
        return x_grad, None, *(None if gradient is None else each for each, gradient in found)


def _matrices(flat: Tensor, shapes: Sequence[Sequence[int]]) -> list[Tensor]:
    """Views of the matrices that lie one after another in a buffer."""
    matrices, start = [], 0
    for rows, columns in shapes:
        matrices.append(flat.as_strided((rows, columns), (columns, 1), start))
        start += rows * columns
    return matrices


def _split(matrix: Tensor, sizes: list[int], dim: int) -> Sequence[Tensor]:
    return matrix.split_with_sizes(sizes, dim) if len(sizes) > 1 else [matrix]


def _plain_products(bases: list[_Base], x: Tensor, *factors: Tensor) -> list[Tensor]:
    return [
        functional.linear(x, base.matrix(*base.stored, x.dtype), base.bias)
        + base.scale * functional.linear(functional.linear(x, down.to(x.dtype)), up.to(x.dtype))
        for base, down, up in zip(bases, factors, factors[len(bases) :], strict=False)
    ]
