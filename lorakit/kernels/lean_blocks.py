"""Decoder blocks that keep about half as much for backward.

A stock Llama block keeps 19 vectors of the hidden size for each token. Nine of them are cheap to make again:
the norms' outputs, the activation, its product, and a copy of attention's output. A module gets
its lean forward only if that gave the stock one's answer on a stand-in. Any other stays as it is.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from lorakit.compat.autograd import can_nest_saved_tensor_hooks
from lorakit.compat.modules import child_slots, parameter_slots, shallow_copy
from lorakit.kernels.rebuilding import rebuildable, rebuilding, rebuilt_in_backward
from lorakit.parallel.blocks import find_blocks
from lorakit.parallel.state import add_fast_path, is_wrapped, state_of, wrap_forward

_WIDTH = 32  # Of a stand-in.


def make_lean(model: nn.Module) -> None:
    """Give the model's blocks, and the norms and MLPs in them, forwards that save less for backward."""
    if "lean blocks" in state_of(model).fast_paths or not can_nest_saved_tensor_hooks():
        return
    add_fast_path(model, "lean blocks")
    for block in find_blocks(model):
        for module in block.modules():
            if "forward" not in vars(module) and (lean := _lean_norm(module) or _lean_mlp(module)):
                wrap_forward(module, "fast paths", partial(_instead_of_stock, lean, module))
        wrap_forward(block, "fast paths", partial(_forward_rebuilding, block))


def _instead_of_stock(
    lean: Callable[..., Any], module: nn.Module, stock: Any, /, *args: Any, **kwargs: Any
) -> Any:
    return lean(module, *args, **kwargs)


def _forward_rebuilding(block: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    # A recomputed block already drops its activations, so rebuilding them as well would only cost time.
    if not torch.is_grad_enabled() or not can_nest_saved_tensor_hooks() or is_wrapped(block, "recompute"):
        return forward(*args, **kwargs)
    with rebuilding():
        return forward(*args, **kwargs)


def _scaled_after_rounding(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return weight * functional.rms_norm(x, weight.shape, None, eps)


def _scaled_before_rounding(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return functional.rms_norm(x, weight.shape, weight, eps)


def _scaled_around_one(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return functional.rms_norm(x.float(), weight.shape, 1 + weight.float(), eps).to(x.dtype)


#: Llama's, OLMo's and Gemma's.
_RMS_FORMS = (_scaled_after_rounding, _scaled_before_rounding, _scaled_around_one)


class _FrozenRMSNorm(torch.autograd.Function):
    """Keeps only its input, as it is: the stock norms keep an fp32 copy."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float, form: Callable[..., Tensor]) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.eps, ctx.form = eps, form
        return form(x, weight, eps)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        x, weight = ctx.saved_tensors
        gain = 1 + weight.float() if ctx.form is _scaled_around_one else weight.float()
        squares = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32).square()
        variance, scaled = squares / x.shape[-1] + ctx.eps, gradient * gain
        along_x = (scaled * x).mean(-1, keepdim=True) / variance
        return (scaled.addcmul(x, along_x, value=-1) * variance.rsqrt()).to(x.dtype), None, None, None


def _rms_norm(
    form: Callable[..., Tensor], eps: float, norm: Any, x: Tensor, *more: Any, **named: Any
) -> Tensor:
    weight = norm.weight
    if more or named or weight.requires_grad or weight.dtype != x.dtype or x.dtype == torch.float64:
        return type(norm).forward(norm, x, *more, **named)
    needs_graph = x.requires_grad and torch.is_grad_enabled()
    output = _FrozenRMSNorm.apply(x, weight, eps, form) if needs_graph else form(x, weight, eps)
    return rebuildable(output, partial(form, eps=eps), x, weight)


def _layer_norm(norm: nn.LayerNorm, x: Tensor) -> Tensor:
    if x.dtype != norm.weight.dtype:
        return nn.LayerNorm.forward(norm, x)
    parameters = [each for each in (norm.weight, norm.bias) if each is not None]
    return rebuilt_in_backward(
        lambda x, *scales: functional.layer_norm(x, norm.normalized_shape, *scales, eps=norm.eps),  # type: ignore[misc]
        x,
        *parameters,
    )


def _lean_norm(module: Any) -> Callable[..., Tensor] | None:
    if type(module) is nn.LayerNorm:
        return _layer_norm if module.elementwise_affine else None
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    names = [name for name, _ in module.named_parameters()] if isinstance(eps, float) else None
    if eps is None or names != ["weight"] or module.weight.ndim != 1 or module.weight.requires_grad:
        return None
    stand_in, width = shallow_copy(module), len(module.weight)
    for form in _RMS_FORMS:
        lean = partial(_rms_norm, form, eps)
        agree = []
        for dtype in (torch.float32, torch.bfloat16):
            parameter_slots(stand_in)["weight"] = _random(1, width)[0].to(dtype)
            agree.append(_agree(lean, stand_in, _sample(width).to(dtype)))
        if all(agree):
            return lean
    return None


def _gated(activation: nn.Module, gate: Tensor, up: Tensor) -> Tensor:
    active = activation(gate)
    if active.dtype != gate.dtype or active is gate:  # Autocast isn't on in backward.
        return active * up
    return rebuilt_in_backward(torch.mul, rebuildable(active, activation.forward, gate), up)


def _gated_mlp(mlp: Any, x: Tensor) -> Tensor:
    return mlp.down_proj(_gated(mlp.act_fn, mlp.gate_proj(x), mlp.up_proj(x)))


def _fused_gated_mlp(mlp: Any, x: Tensor) -> Tensor:
    return mlp.down_proj(_gated(mlp.activation_fn, *mlp.gate_up_proj(x).chunk(2, dim=-1)))


#: Each forward, with the name of its activation and its layers' outputs as multiples of the width.
_MLP_FORMS: list[tuple[Callable[..., Tensor], str, dict[str, int]]] = [
    (_gated_mlp, "act_fn", {"gate_proj": 1, "up_proj": 1, "down_proj": 1}),
    (_fused_gated_mlp, "activation_fn", {"gate_up_proj": 2, "down_proj": 1}),
]


def _lean_mlp(module: nn.Module) -> Callable[..., Tensor] | None:
    children = child_slots(module)
    for lean, activation, layers in _MLP_FORMS:
        is_alike = set(children) == {activation, *layers} and not parameter_slots(module)
        if is_alike and not list(children[activation].parameters()) and _takes_one_input(module):
            stand_in = shallow_copy(module)
            stand_in.training = True
            for seed, (name, outputs) in enumerate(layers.items()):
                child_slots(stand_in)[name] = partial(
                    functional.linear, weight=_random(outputs * _WIDTH, _WIDTH, seed)
                )
            return lean if _agree(lean, stand_in, _sample(_WIDTH)) else None
    return None


def _takes_one_input(module: nn.Module) -> bool:
    return len(inspect.signature(type(module).forward).parameters) == 2


def _random(rows: int, width: int, seed: int = 0) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(rows, width, generator=generator, dtype=torch.float32, device="cpu")


def _sample(width: int) -> Tensor:
    """Rows so small that an epsilon matters, up to rows so large that any clamp does."""
    return (_random(7, width, seed=7) * torch.logspace(-4, 2, 7, device="cpu")[:, None])[None]


def _agree(lean: Callable[..., Tensor], stand_in: nn.Module, x: Tensor) -> bool:
    """Whether the lean forward gives the stock one's output. In bf16 that shows where each of them rounds."""
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            stock, ours = type(stand_in).forward(stand_in, x), lean(stand_in, x)
        return (
            stock.dtype == ours.dtype and stock.shape == ours.shape and torch.allclose(stock, ours, 1e-6, 0)
        )
    except (AttributeError, RuntimeError, TypeError, ValueError):  # It isn't what it looks like.
        return False
