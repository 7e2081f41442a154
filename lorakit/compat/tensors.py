"""Private parts of tensors and autograd. Nothing is patched.

torch has no public `foreach` operators, no public way to walk nested tensors, and none to read a DTensor's
local tensor outside autograd. Autograd has no public callback for the end of a backward, and doesn't say
which node is running or which saved-tensor hooks are active.
"""

import inspect
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeGuard

import torch
from torch import Tensor

from lorakit.compat.versions import require_compatible

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


def is_dtensor(value: object) -> TypeGuard["DTensor"]:
    """Whether `value` is a DTensor. This avoids DTensor's slow import, before which none can exist."""
    return isinstance(value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def local_tensor(tensor: Tensor) -> Tensor:
    """This rank's part of a DTensor, or a plain tensor itself. It shares memory and is detached."""
    return (tensor._local_tensor if is_dtensor(tensor) else tensor).detach()


def foreach(operation: str, *args: Any, **kwargs: Any) -> Any:
    """Run one of torch's `_foreach_*` operations, which work on a list of tensors at once."""
    return getattr(torch, f"_foreach_{operation}")(*args, **kwargs)


def map_tensors(change: Callable[[Tensor], Any], nested: Any) -> Any:
    from torch.distributed.utils import _apply_to_tensors

    return _apply_to_tensors(change, nested)


def tensors_in(nested: Any) -> list[Tensor]:
    from torch.nn.parallel.distributed import _find_tensors

    return list(_find_tensors(nested))


def reshape_new(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Reshape a tensor that nothing else uses. The result isn't a view, so it keeps its hooks if changed."""
    return torch.ops.aten._unsafe_view(tensor, shape)


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()


def version_of(tensor: Tensor) -> int:
    """A counter that increases each time the tensor is changed in place."""
    return tensor._version


def dtensor_like(template: "DTensor", part: Tensor) -> "DTensor":
    """Like `DTensor.from_local`, but an offloaded part stays on the CPU instead of moving to the GPU."""
    from torch.distributed.tensor import DTensor

    spec = template._spec
    assert spec.tensor_meta is not None
    spec = replace(spec, tensor_meta=spec.tensor_meta._replace(dtype=part.dtype))
    return DTensor(part.detach(), spec, requires_grad=False)  # type: ignore[call-arg, arg-type]


def empty_pinned_cache() -> None:
    """Return torch's cache of pinned memory to the system. CPU builds have no such cache."""
    if hasattr(torch._C, "_host_emptyCache"):
        torch._C._host_emptyCache()


def varlen_attention(query: Tensor, key: Tensor, *arguments: Any, **options: Any) -> Any:
    """torch's `varlen_attn`, with grouped heads. torch 2.11 takes them as they are, and has no flag."""
    from torch.nn.attention.varlen import varlen_attn

    takes = inspect.signature(varlen_attn).parameters
    if "window_size" not in takes:
        raise NotImplementedError("before torch 2.11 it takes no scale and no window")
    if "enable_gqa" in takes:
        options["enable_gqa"] = query.shape[1] != key.shape[1]
    return varlen_attn(query, key, *arguments, **options)


def after_backward(callback: Callable[[], None]) -> None:
    """Call `callback` when the running backward ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def running_node_number() -> int | None:
    """The sequence number of the autograd node that is running, or None outside a backward."""
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def is_between_nodes() -> bool:
    """Whether backward is accumulating a parameter's gradient, with its hooks, or running its callbacks."""
    node = torch._C._current_autograd_node()
    return node is None or node.name().endswith("AccumulateGrad")


def next_node_number() -> int:
    return torch.autograd._get_sequence_nr()


def saved_tensors_are_hooked() -> bool:
    """Whether hooks on saved tensors are already active, or are disabled."""
    autograd: Any = torch._C._autograd
    return not autograd._saved_tensors_hooks_is_enabled() or bool(current_saved_tensor_hooks())


def check_node_numbers() -> None:
    """Raise unless backward reports the sequence number that a node got in forward."""
    seen: list[object] = []
    with torch.enable_grad():
        leaf = torch.ones((), device="cpu", requires_grad=True)
        expected, output = next_node_number(), leaf * 2
        output.register_hook(lambda _: seen.append(running_node_number()))
        output.register_hook(lambda _: after_backward(lambda: seen.append("ended")))
        torch.autograd.grad(output, leaf)
    require_compatible(seen == [expected, "ended"], "timing a backward")


def current_saved_tensor_hooks() -> tuple[Callable[..., Any], Callable[..., Any]] | None:
    """The active (pack, unpack) hooks. torch runs only the innermost pair, so a new pair must call these."""
    autograd: Any = torch._C._autograd
    return autograd._top_saved_tensors_default_hooks(False)


def can_nest_saved_tensor_hooks() -> bool:
    autograd: Any = torch._C._autograd
    return (
        hasattr(autograd, "_top_saved_tensors_default_hooks") and autograd._saved_tensors_hooks_is_enabled()
    )
