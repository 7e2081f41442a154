"""Patches that let `record` and `verify` watch a loop that they didn't write. Each lasts for one block.

- `before_torch_clips` replaces the functions inside torch's gradient clipping, which has no hook.
- `without_dropout` replaces the dropout operators: `eval()` would change batch norm too, and miss
  `F.dropout`.
- `intercepting` replaces a method such as `nn.Module.__call__`, whose global hook sees no keyword arguments.

Each stays until torch has a hook for it.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lorakit.compat.versions import require_fit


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


def _clipping_functions() -> list[Any]:
    """The closure cells in which torch's no-grad wrappers hold them, so that any imported name is patched."""
    wrappers: list[Any] = [nn.utils.clip_grads_with_norm_, nn.utils.clip_grad_value_]
    return [wrapper.__closure__[wrapper.__code__.co_freevars.index("func")] for wrapper in wrappers]


def check_clipping() -> None:
    """Raise unless `before_torch_clips` would see `clip_grad_norm_` and `clip_grad_value_`."""
    by_norm = inspect.unwrap(nn.utils.clip_grad_norm_).__code__
    require_fit(
        bool(_clipping_functions()) and "_clip_grads_with_norm_" in by_norm.co_names, "seeing clipping"
    )


@contextmanager
def without_dropout(on_mask: Callable[[], None]) -> Iterator[None]:
    """Inside the block nothing is dropped, and `on_mask` is called wherever a mask would have been drawn.

    This replaces the operators themselves, so it reaches every caller: C++, and recomputation in backward.
    """

    def keep(x: Tensor, p: float, train: bool) -> Tensor:
        if train and p > 0:
            on_mask()
        return x

    def attend(
        q: Tensor, k: Tensor, v: Tensor, mask: Any = None, p: float = 0, *rest: Any, **more: Any
    ) -> Any:
        composite = torch._C.DispatchKey.CompositeImplicitAutograd
        operator = torch.ops.aten.scaled_dot_product_attention.default
        return operator._op_dk(composite, keep(q, p, True), k, v, mask, 0.0, *rest, **more)

    kinds = ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
    with torch.library._scoped_library("aten", "IMPL") as library:
        for key in ("AutogradCPU", "AutogradCUDA"):
            library.impl("scaled_dot_product_attention", attend, key)
            for name in (*kinds, *(f"{kind}_" for kind in kinds)):
                library.impl(name, keep, key)
        yield


@contextmanager
def intercepting(owner: Any, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """Inside the block, calls of `owner.name(...)` become `replacement(the original, ...)`."""
    original = getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: replacement(original, *args, **kwargs))
    try:
        yield
    finally:
        setattr(owner, name, original)
