"""Temporary patches that let `lk.record`, `lk.verify` and `lk.plan` observe a user's own code.

torch has no hook for any of these:

- `before_torch_clips` replaces the functions inside torch's gradient clipping.
- `after_recomputing` replaces the hook with which `torch.utils.checkpoint` collects recomputed tensors.
- `without_dropout` replaces the dropout operators. `eval()` would also change batch norm, and would miss
  `F.dropout`.
- `intercept_draws` registers a kernel in front of the operators that draw random numbers. A dispatch mode
  would slow all other operators too.
- `loss_divisors` reads the values that autograd's nodes have saved.
- `intercepting` replaces a method such as `nn.Module.__call__`, whose global hook sees no keyword arguments.
"""

import functools
import inspect
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils import checkpoint

from lorakit.compat.versions import require_compatible

_NODES_THAT_KEEP_SCALE = (
    "Add",
    "Sub",
    "Neg",
    "ToCopy",
    "View",
    "Reshape",
    "Squeeze",
    "Clone",
    "_DependOnDummy",
)
_recomputation_hooks: list[Callable[[Iterable[Tensor]], None]] = []


@contextmanager
def before_torch_clips(hook: Callable[[list[Tensor]], None]) -> Iterator[None]:
    """Call `hook(parameters)` before torch's own clipping changes their gradients."""

    def hooked(original: Callable[..., Any], parameters: Any, *args: Any, **kwargs: Any) -> Any:
        hook(parameters := [parameters] if isinstance(parameters, Tensor) else list(parameters))
        return original(parameters, *args, **kwargs)

    with ExitStack() as undo:
        for cell in _clipping_functions():
            undo.callback(setattr, cell, "cell_contents", cell.cell_contents)
            cell.cell_contents = functools.partial(hooked, cell.cell_contents)
        yield


@contextmanager
def after_recomputing(hook: Callable[[Iterable[Tensor]], None]) -> Iterator[None]:
    """Call `hook(tensors)` with what a non-reentrant checkpoint has computed again for backward."""
    stock = getattr(checkpoint._recomputation_hook, "stock", checkpoint._recomputation_hook)

    @contextmanager
    def recomputing(frame: Any, graph: Any) -> Iterator[None]:
        try:
            with stock(frame, graph):
                yield
        finally:  # torch ends a recomputation early with an exception.
            # Some are inputs that outlive backward. Their detached twins are freed when it has used them.
            saved = frame().recomputed[graph]
            saved.update({handle: tensor.detach() for handle, tensor in saved.items() if tensor is not None})
            for each in _recomputation_hooks:
                each([tensor for tensor in saved.values() if tensor is not None])

    # Two recorders share the replacement, because they may finish in any order.
    vars(recomputing)["stock"], vars(checkpoint)["_recomputation_hook"] = stock, recomputing
    _recomputation_hooks.append(hook)
    try:
        yield
    finally:
        _recomputation_hooks.remove(hook)
        if not _recomputation_hooks:
            vars(checkpoint)["_recomputation_hook"] = stock


def check_recomputing() -> None:
    """Raise unless `after_recomputing` fits torch's checkpoints."""
    keeps_tensors = "recomputed" in checkpoint._CheckpointFrame.__init__.__code__.co_names
    arguments = inspect.signature(checkpoint._recomputation_hook).parameters
    require_compatible(keeps_tensors and len(arguments) == 2, "seeing recomputation")


def check_clipping() -> None:
    """Raise unless `before_torch_clips` would see `clip_grad_norm_` and `clip_grad_value_`."""
    by_norm = inspect.unwrap(nn.utils.clip_grad_norm_).__code__
    require_compatible(
        bool(_clipping_functions()) and "_clip_grads_with_norm_" in by_norm.co_names, "seeing clipping"
    )


@contextmanager
def without_dropout(on_mask: Callable[[Tensor], None]) -> Iterator[None]:
    """Disable dropout inside the block, and call `on_mask(x)` wherever a mask would have been drawn.

    This replaces the operators themselves, so it also covers calls from C++ and recomputation in backward.
    """

    def keep(x: Tensor, p: float, train: bool) -> Tensor:
        if train and p > 0:
            note_mask(x)
        return x

    def attend(
        q: Tensor, k: Tensor, v: Tensor, mask: Any = None, p: float = 0, *rest: Any, **more: Any
    ) -> Any:
        composite = torch._C.DispatchKey.CompositeImplicitAutograd
        operator = torch.ops.aten.scaled_dot_product_attention.default
        return operator._op_dk(composite, keep(q, p, True), k, v, mask, 0.0, *rest, **more)

    kinds = ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
    kernels: dict[str, Callable[..., Any]] = {"scaled_dot_product_attention": attend}
    kernels |= {name: keep for kind in kinds for name in (kind, f"{kind}_")}
    with ExitStack() as undo, _kernel_library(on_mask) as (library, note_mask):
        for name, kernel in kernels.items():
            # The compiler's dispatcher would remember the replacement, and trace later graphs differently.
            undo.callback(getattr(torch.ops.aten, name).default._dispatch_cache.clear)
            for key in ("AutogradCPU", "AutogradCUDA"):
                library.impl(name, kernel, key)
        yield


class Sampling(NamedTuple):
    """A call of an operator that draws random numbers. `draw()` makes the call, and returns the result."""

    device: torch.device
    generator: torch.Generator | None
    draw: Callable[[], Tensor]
    #: Computes the result from given uniform numbers, one for each element.
    from_uniform: Callable[[Tensor], Tensor] | None


@contextmanager
def intercept_draws(handle: Callable[[Sampling], Tensor]) -> Iterator[None]:
    """Pass every random draw to `handle`, which returns its result. `handle`'s own draws aren't passed."""
    below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
    is_handling = False

    def kernel(operator: Any, quantile: Any, keys: Any, *args: Any, **kwargs: Any) -> Tensor:
        nonlocal is_handling
        draw = functools.partial(operator.redispatch, keys & below, *args, **kwargs)
        given = [*args, *kwargs.values()]
        device = next(each.device for each in given if isinstance(each, Tensor))
        if is_handling or device.type == "meta":
            return draw()
        generator = next((each for each in given if isinstance(each, torch.Generator)), None)
        is_handling = True
        try:
            return pass_on(Sampling(device, generator, draw, quantile and (lambda u: quantile(u, *args))))
        finally:
            is_handling = False

    with _kernel_library(handle) as (library, pass_on):
        for name, quantile in _SAMPLERS.items():
            operator = functools.reduce(getattr, name.split("."), torch.ops.aten)
            bound = functools.partial(kernel, operator, quantile)
            library.impl(name.removesuffix(".default"), bound, "BackendSelect", with_keyset=True)
        yield


def loss_divisors(loss: Tensor) -> tuple[float, float]:
    """What the loss is divided by: the product of the code's own divisors, and the count in its last mean.

    This follows the autograd graph from the loss to the first reduction, so call it before backward frees the
    graph.
    """
    node: Any = loss.grad_fn
    written, output = 1.0, loss.output_nr
    while node is not None:
        name = node.name()
        inputs = [edge for edge in node.next_functions if edge[0] is not None]
        if name.startswith("_DDPSink"):  # It passes all of a model's outputs through.
            inputs = [node.next_functions[output]]
        elif name.startswith(("MulBackward", "DivBackward")) and len(inputs) == 1:
            on_left = node.next_functions[0][0] is not None
            number = torch.as_tensor(node._saved_other if on_left else node._saved_self)
            if number.numel() != 1 or not (on_left or name.startswith("Mul")):
                break
            value = number.item()
            if name.startswith("Div"):
                written *= value
            else:
                written *= 1 / value if value else math.inf
        elif name.startswith("MeanBackward"):
            return written, float(node._saved_self_sym_numel)
        elif getattr(node, "_saved_reduction", None) == 1:  # One of torch's losses, with reduction="mean".
            weight = getattr(node, "_saved_total_weight", None)
            return written, float(node._saved_target.numel() if weight is None else weight)
        elif not name.startswith(_NODES_THAT_KEEP_SCALE):
            break
        node, output = inputs[0] if inputs else (None, 0)
    return written, 1.0


@contextmanager
def intercepting(owner: Any, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """Inside the block, `owner.name(...)` calls `replacement(original, ...)` instead."""
    original = getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: replacement(original, *args, **kwargs))
    try:
        yield
    finally:
        setattr(owner, name, original)


def allowing_autocast_on_meta() -> AbstractContextManager[None]:
    """Let a model on meta enter `torch.autocast` for its tensors' device, which torch would refuse."""

    def make(original: Callable[..., None], self: Any, device_type: str, *args: Any, **kwargs: Any) -> None:
        original(self, "cpu" if device_type == "meta" else device_type, *args, **kwargs)

    return intercepting(torch.autocast, "__init__", make)


def _clipping_functions() -> list[Any]:
    """The closure cells that hold torch's clipping functions. Patching these covers every imported name."""
    wrappers: list[Any] = [nn.utils.clip_grads_with_norm_, nn.utils.clip_grad_value_]
    return [wrapper.__closure__[wrapper.__code__.co_freevars.index("func")] for wrapper in wrappers]


@contextmanager
def _kernel_library(callback: Callable[..., Any]) -> Iterator[tuple[Any, Callable[..., Any]]]:
    """A kernel library, and a proxy that drops `callback` afterwards, since torch never frees a kernel."""
    held = [callback]
    try:
        with torch.library._scoped_library("aten", "IMPL") as library:
            yield library, lambda *args: held[0](*args)
    finally:
        held.clear()


def _normal(u: Tensor, mean: Any = 0.0, std: Any = 1.0) -> Tensor:
    return mean + std * torch.special.ndtri(u)


# The operators behind `randn`, `rand_like`, `randint`, `multinomial` and the like. Each maps to a function
# that computes its result from uniform numbers and its arguments, or to None if there is no simple one.
_SAMPLERS: dict[str, Callable[..., Tensor] | None] = {
    "normal_.default": lambda u, _, *moments: _normal(u, *moments),
    "normal.Tensor_Tensor": _normal,
    "normal.Tensor_float": _normal,
    "normal.float_Tensor": _normal,
    "uniform_.default": lambda u, _, low=0.0, high=1.0: low + (high - low) * u,
    "random_.from": lambda u, _, low, high: (low + ((low + 128 if high is None else high) - low) * u).floor(),
    "random_.to": lambda u, _, high: (high * u).floor(),
    "bernoulli_.Tensor": lambda u, _, p: u < p,
    "bernoulli_.float": lambda u, _, p=0.5: u < p,
    "exponential_.default": lambda u, _, rate=1.0: -u.log() / rate,
    **dict.fromkeys(["randperm.generator_out", "poisson.default"]),
    **dict.fromkeys(["_standard_gamma.default", "_sample_dirichlet.default"]),
}
