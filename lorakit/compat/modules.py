"""Private parts of `nn.Module`: its dicts of parameters, buffers, children and hooks. Nothing is patched.

A module's public setters accept only an `nn.Parameter` and run registration hooks. A hook can't be listed or
removed without its handle, and there is no hook for casts such as `model.to(dtype)`.
"""

import copy
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

COMPILED_MODULE_NAME = "_orig_mod"
#: The attributes under which FSDP1, torch's checkpoint wrapper and `torch.compile` hold the real module.
WRAPPED_MODULE_NAMES = ("_fsdp_wrapped_module", "_checkpoint_wrapped_module", COMPILED_MODULE_NAME)


def own_tensors(module: nn.Module) -> Iterator[tuple[Mapping[str, Tensor | None], str, Tensor]]:
    """A module's own parameters and persistent buffers, as (the dict that holds it, key, tensor)."""
    for table in (module._parameters, module._buffers):
        for key, tensor in table.items():
            if tensor is not None and key not in module._non_persistent_buffers_set:
                yield table, key, tensor


def trainable_parameters(model: nn.Module) -> list[nn.Parameter]:
    """The trainable ones of `model.parameters()`, in order. This is faster, since it builds no names."""
    found: dict[int, nn.Parameter] = {}
    seen: set[int] = set()
    waiting: list[nn.Module | None] = [model]
    while waiting:
        module = waiting.pop()
        if module is None or id(module) in seen:
            continue
        seen.add(id(module))
        for parameter in module._parameters.values():
            if parameter is not None and parameter.requires_grad:
                found[id(parameter)] = parameter
        waiting += reversed(module._modules.values())
    return list(found.values())


def parameter_slots(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def buffer_slots(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def child_slots(module: nn.Module) -> dict[str, Any]:
    return module._modules


def drop_forward_pre_hook(module: nn.Module, hook: Callable[..., Any]) -> None:
    for key in [key for key, held in module._forward_pre_hooks.items() if held is hook]:
        del module._forward_pre_hooks[key]


def hooks_of(module: nn.Module) -> list[Any]:
    tables = (
        module._forward_pre_hooks,
        module._forward_hooks,
        module._backward_pre_hooks,
        module._backward_hooks,
    )
    return [hook for table in tables for hook in table.values()]


@contextmanager
def keeping_hooks(module: nn.Module, keep: Callable[[Any], bool]) -> Iterator[tuple[list[Any], list[Any]]]:
    """Inside the block a call runs only the hooks to `keep`. Yields the other pre-hooks and forward hooks.

    The kept hooks are numbered by position, since `torch.compile` tells modules apart by their hooks' ids.
    """
    before, after, always = tables = (
        module._forward_pre_hooks,
        module._forward_hooks,
        module._forward_hooks_always_called,
    )
    kept = [dict(enumerate(key for key in table if keep(table[key]))) for table in (before, after)]
    module._forward_pre_hooks = OrderedDict((number, before[key]) for number, key in kept[0].items())
    module._forward_hooks = OrderedDict((number, after[key]) for number, key in kept[1].items())
    module._forward_hooks_always_called = OrderedDict(
        (number, True) for number, key in kept[1].items() if key in always
    )
    try:
        yield (
            [hook for hook in before.values() if not keep(hook)],
            [hook for hook in after.values() if not keep(hook)],
        )
    finally:
        module._forward_pre_hooks, module._forward_hooks, module._forward_hooks_always_called = tables


def convolve_as(layer: Any, x: Tensor, weight: Tensor) -> Tensor:
    """Convolve with another weight, using the layer's stride and padding."""
    return layer._conv_forward(x, weight, None)


def release_recurrent_weights(model: nn.Module) -> None:
    """Drop the RNNs' weak references to their weights, which would make `swap_tensors` fail."""
    for module in model.modules():
        if isinstance(module, nn.RNNBase):
            module._flat_weight_refs = []


def global_hook_tables() -> list[dict]:
    """The hooks that apply to every module and every optimizer in the process."""
    spaces = (vars(sys.modules["torch.nn.modules.module"]), vars(sys.modules["torch.optim.optimizer"]))
    return [
        v for space in spaces for k, v in space.items() if k.startswith("_global_") and isinstance(v, dict)
    ]


def forget_backward_hook_kind() -> None:
    nn.modules.module._global_is_full_backward_hook = None


class FollowsCasts(nn.Module):
    """A module that is told about casts such as `model.to(dtype)`, because no tensor holds its dtype."""

    def follow_cast(self, convert: Callable[[Tensor], Tensor]) -> None:
        """Called before `convert` is applied to each of the module's tensors."""

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        self.follow_cast(fn)
        return super()._apply(fn, *args, **kwargs)


def shallow_copy(module: nn.Module) -> nn.Module:
    """Like `copy.copy`, but replacing the copy's parameters or children doesn't affect the original."""
    made = copy.copy(module)
    made._parameters, made._modules = dict(module._parameters), dict(module._modules)
    return made
