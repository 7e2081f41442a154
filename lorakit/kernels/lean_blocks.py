"""Decoder blocks that save about half as much for backward.

A stock Llama block saves 19 vectors of the hidden size for each token. Nine of them are cheap to compute
again from tensors that are saved anyway: the norms' outputs, the activation, its product, and a copy of
attention's output. A saved-tensor hook stores a recipe for each of those instead of its values.

A norm or an MLP gets a lean forward only if that matches its stock forward on a test copy. Any other module
stays as it is.
"""

import inspect
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from lorakit.compat.modules import child_slots, parameter_slots, shallow_copy
from lorakit.compat.tensors import can_nest_saved_tensor_hooks, current_saved_tensor_hooks, version_of
from lorakit.parallel.blocks import find_blocks
from lorakit.parallel.state import add_fast_path, is_wrapped, state_of, wrap_forward

#: Autograd stores one of these instead of a saved tensor. Calling it returns the tensor.
Loader = Callable[[], Tensor]
_savers: list["_Saver"] = []
_WIDTH = 32  # The hidden size of a test copy.


def make_lean(model: nn.Module) -> None:
    """Give the model's blocks, and the norms and MLPs in them, forwards that save less for backward."""
    if "lean blocks" in state_of(model).fast_paths or not can_nest_saved_tensor_hooks():
        return
    add_fast_path(model, "lean blocks")
    mlps = set(known_mlps(model))
    for block in find_blocks(model):
        for module in block.modules():
            lean_form = _lean_mlp if module in mlps else _lean_norm
            if "forward" not in vars(module) and (lean := lean_form(module)):
                wrap_forward(module, "fast paths", partial(_instead_of_stock, lean, module))
        wrap_forward(block, "fast paths", partial(_forward_rebuilding, block))


def known_mlps(model: nn.Module) -> list[nn.Module]:
    """The MLPs in the model's blocks that have a known form. Each treats every token by itself."""
    if "known MLPs" not in state_of(model).fast_paths:
        modules = (module for block in find_blocks(model) for module in block.modules())
        add_fast_path(model, "known MLPs", (m for m in modules if "forward" not in vars(m) and _lean_mlp(m)))
    return state_of(model).fast_paths["known MLPs"]


@contextmanager
def rebuilding() -> Iterator[None]:
    """Inside the block, autograd saves how to compute a result of `rebuilt_in_backward`, not its values."""
    saver = _Saver(current_saved_tensor_hooks())
    _savers.append(saver)
    try:
        with torch.autograd.graph.saved_tensors_hooks(saver.save, operator.call):
            yield
    finally:
        _savers.pop().close()


def rebuilt_in_backward(make: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """Return `make(*inputs)`, which backward may compute again. It must be a new, deterministic tensor."""
    return rebuildable(make(*inputs), make, *inputs)


def rebuildable(tensor: Tensor, make: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """Record that `tensor` equals `make(*inputs)`, and return it."""
    if _savers and type(tensor) is Tensor:
        _savers[-1].rebuildable[id(tensor.untyped_storage())] = (tensor, version_of(tensor), make, inputs)
    return tensor


def saved_once(tensor: Tensor) -> Loader:
    """Save a tensor through the active saved-tensor hooks. Backward may load it any number of times."""
    return _Recipe(Tensor.detach, [_Saver(current_saved_tensor_hooks()).save(tensor)])


def differentiable_gradients(
    plain: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor], gradients: Sequence[Tensor | None]
) -> list[Tensor | None]:
    """A fast path's backward under `create_graph=True`: that of its `plain` twin, by autograd."""
    # Views keep autograd from also following the paths that lead from one input to another.
    inputs = [each.view_as(each) for each in inputs]
    reached = {
        output: each for output, each in zip(plain(*inputs), gradients, strict=True) if each is not None
    }
    wanted = [each for each in inputs if each.requires_grad and reached]
    found = wanted and torch.autograd.grad(
        list(reached), wanted, list(reached.values()), create_graph=True, allow_unused=True
    )
    by_input = dict(zip(wanted, found, strict=True))
    return [by_input.get(each) for each in inputs]


class _Saver:
    """The saved-tensor hook for one block's forward. Tensors it can't rebuild go to the outer hooks."""

    def __init__(self, outer: tuple[Callable[..., Any], Callable[..., Any]] | None) -> None:
        self._outer = outer
        #: By storage id: the tensor, its version, and the function and inputs that compute it.
        self.rebuildable: dict[int, tuple[Tensor, int, Callable[..., Tensor], tuple[Tensor, ...]]] = {}
        self._recipes: dict[int, _Recipe] = {}

    def save(self, tensor: Tensor) -> Loader:
        key = id(tensor.untyped_storage()) if type(tensor) is Tensor and not tensor.is_sparse else 0
        if key in self.rebuildable:
            whole, version, make, inputs = self.rebuildable[key]
            if version_of(whole) == version and whole.dtype == tensor.dtype:
                if key not in self._recipes:
                    self._recipes[key] = _Recipe(make, [self.save(each) for each in inputs])
                recipe, view = self._recipes[key], (tensor.shape, tensor.stride(), tensor.storage_offset())
                return lambda: recipe().as_strided(*view)
        if self._outer is None:
            return _kept(tensor)
        pack, unpack = self._outer
        packed = pack(tensor)
        return lambda: unpack(packed)

    def close(self) -> None:
        # Autograd keeps this hook alive for as long as it keeps the saved tensors.
        self.rebuildable.clear()
        self._recipes.clear()


class _Recipe:
    """Computes a tensor at the first call, and caches it for as long as autograd refers to the recipe."""

    def __init__(self, make: Callable[..., Tensor], inputs: list[Loader]) -> None:
        self._make, self._inputs = make, inputs
        self._made: Tensor | None = None

    def __call__(self) -> Tensor:
        if self._made is None:
            with torch.no_grad():
                self._made = self._make(*(load() for load in self._inputs))
            self._inputs = []
        return self._made


def _kept(tensor: Tensor) -> Loader:
    """Save the tensor itself. Autograd doesn't check for in-place changes under hooks, so this does."""
    kept, version = tensor.detach(), version_of(tensor)

    def load() -> Tensor:
        if version_of(kept) != version:
            raise RuntimeError(
                f"a tensor of shape {tuple(kept.shape)} that backward needs was changed in place."
            )
        return kept

    return load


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


def _lean_norm(module: Any) -> Callable[..., Tensor] | None:
    """A lean forward that gives this norm's output, or None."""
    if type(module) is nn.LayerNorm:
        return _layer_norm if module.elementwise_affine else None
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    names = [name for name, _ in module.named_parameters()] if isinstance(eps, float) else None
    if eps is None or names != ["weight"] or module.weight.ndim != 1 or module.weight.requires_grad:
        return None
    test_copy, width = shallow_copy(module), len(module.weight)
    for form in _RMS_FORMS:
        lean = partial(_rms_norm, form, eps)
        agree = []
        for dtype in (torch.float32, torch.bfloat16):
            parameter_slots(test_copy)["weight"] = _random(1, width)[0].to(dtype)
            agree.append(_agree(lean, test_copy, _sample(width).to(dtype)))
        if all(agree):
            return lean
    return None


def _rms_norm(
    form: Callable[..., Tensor], eps: float, norm: Any, x: Tensor, *more: Any, **named: Any
) -> Tensor:
    weight = norm.weight
    if more or named or weight.requires_grad or weight.dtype != x.dtype or x.dtype == torch.float64:
        return type(norm).forward(norm, x, *more, **named)
    if form is _scaled_after_rounding and _has_fused_rms_norm(x):
        return rebuilt_in_backward(
            lambda x, weight: weight * functional.rms_norm(x, weight.shape, None, eps), x, weight
        )
    inverse = _inverse_rms(x.detach(), eps)
    needs_graph = x.requires_grad and torch.is_grad_enabled()
    output = _FrozenRMSNorm.apply(x, inverse, weight, eps, form) if needs_graph else form(x, inverse, weight)
    return rebuildable(output, form, x, inverse, weight)


def _layer_norm(norm: nn.LayerNorm, x: Tensor) -> Tensor:
    if x.dtype != norm.weight.dtype:
        return nn.LayerNorm.forward(norm, x)
    parameters = [each for each in (norm.weight, norm.bias) if each is not None]
    return rebuilt_in_backward(
        lambda x, *scales: functional.layer_norm(x, norm.normalized_shape, *scales, eps=norm.eps),  # type: ignore[misc]
        x,
        *parameters,
    )


class _FrozenRMSNorm(torch.autograd.Function):
    """An RMS norm that saves its input as it is. The stock norms save an fp32 copy."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, inverse: Tensor, weight: Tensor, eps: float, form: Callable[..., Tensor]
    ) -> Tensor:
        ctx.save_for_backward(x, inverse)
        ctx.weight, ctx.eps, ctx.form = weight, eps, form
        return form(x, inverse, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        x, inverse = ctx.saved_tensors
        if torch.is_grad_enabled():
            (x_grad,) = differentiable_gradients(
                lambda x: [ctx.form(x, _inverse_rms(x, ctx.eps), ctx.weight)], [x], [gradient]
            )
            return x_grad, None, None, None, None
        scaled = (gradient * inverse).mul_(
            1 + ctx.weight.float() if ctx.form is _scaled_around_one else ctx.weight
        )
        along_x = (scaled * x).mean(-1, keepdim=True).mul_(inverse.square())
        return torch.addcmul(scaled, x, along_x, value=-1, out=torch.empty_like(x)), None, None, None, None


def _has_fused_rms_norm(x: Tensor) -> bool:
    """Whether `rms_norm` and its backward are one kernel each, and save only the input."""
    return x.is_cuda and torch.backends.cuda.is_built()


def _inverse_rms(x: Tensor, eps: float) -> Tensor:
    return x.float().square().mean(-1, keepdim=True).add_(eps).rsqrt_()


def _rounded_product(first: Tensor, second: Tensor, like: Tensor) -> Tensor:
    """The product in the dtype of `like`. Without autograd, a GPU needs no fp32 copy of it."""
    if first.requires_grad and torch.is_grad_enabled():
        return (first * second).to(like.dtype)
    return torch.mul(first, second, out=torch.empty_like(like))


def _scaled_after_rounding(x: Tensor, inverse: Tensor, weight: Tensor) -> Tensor:
    return _rounded_product(x, inverse, x).mul_(weight)


def _scaled_before_rounding(x: Tensor, inverse: Tensor, weight: Tensor) -> Tensor:
    return _rounded_product(x * inverse, weight, x)


def _scaled_around_one(x: Tensor, inverse: Tensor, weight: Tensor) -> Tensor:
    return _rounded_product(x * inverse, 1 + weight.float(), x)


#: The RMS norms of Llama, OLMo and Gemma.
_RMS_FORMS = (_scaled_after_rounding, _scaled_before_rounding, _scaled_around_one)


def _lean_mlp(module: nn.Module) -> Callable[..., Tensor] | None:
    """A lean forward that gives this MLP's output, or None."""
    children = child_slots(module)
    for lean, activation, layers in _MLP_FORMS:
        is_alike = set(children) == {activation, *layers} and not parameter_slots(module)
        if is_alike and not list(children[activation].parameters()) and _takes_one_input(module):
            test_copy = shallow_copy(module)
            test_copy.training = True
            for seed, (name, outputs) in enumerate(layers.items()):
                child_slots(test_copy)[name] = partial(
                    functional.linear, weight=_random(outputs * _WIDTH, _WIDTH, seed)
                )
            return lean if _agree(lean, test_copy, _sample(_WIDTH)) else None
    return None


def _gated(activation: nn.Module, gate: Tensor, up: Tensor) -> Tensor:
    active = activation(gate)
    # Backward runs without autocast, so it couldn't rebuild this.
    if active.dtype != gate.dtype or active is gate:
        return active * up
    return rebuilt_in_backward(torch.mul, rebuildable(active, activation.forward, gate), up)


def _gated_mlp(mlp: Any, x: Tensor) -> Tensor:
    return mlp.down_proj(_gated(mlp.act_fn, mlp.gate_proj(x), mlp.up_proj(x)))


def _fused_gated_mlp(mlp: Any, x: Tensor) -> Tensor:
    return mlp.down_proj(_gated(mlp.activation_fn, *mlp.gate_up_proj(x).chunk(2, dim=-1)))


#: Each lean forward, with its activation's name and its layers' output sizes in multiples of the width.
_MLP_FORMS: list[tuple[Callable[..., Tensor], str, dict[str, int]]] = [
    (_gated_mlp, "act_fn", {"gate_proj": 1, "up_proj": 1, "down_proj": 1}),
    (_fused_gated_mlp, "activation_fn", {"gate_up_proj": 2, "down_proj": 1}),
]


def _takes_one_input(module: nn.Module) -> bool:
    return len(inspect.signature(type(module).forward).parameters) == 2


def _random(rows: int, width: int, seed: int = 0) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(rows, width, generator=generator, dtype=torch.float32, device="cpu")


def _sample(width: int) -> Tensor:
    """Test input, from rows small enough for an epsilon to matter to rows large enough for a clamp to."""
    return (_random(7, width, seed=7) * torch.logspace(-4, 2, 7, device="cpu")[:, None])[None]


def _agree(lean: Callable[..., Tensor], test_copy: nn.Module, x: Tensor) -> bool:
    """Whether the lean and the stock forward give the same output. In bf16, they must also round alike."""
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            stock, ours = type(test_copy).forward(test_copy, x), lean(test_copy, x)
        return (
            stock.dtype == ours.dtype and stock.shape == ours.shape and torch.allclose(stock, ours, 1e-6, 0)
        )
    except (AttributeError, RuntimeError, TypeError, ValueError):  # The module only resembles a known one.
        return False
