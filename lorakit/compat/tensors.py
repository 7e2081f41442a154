"""Private operations on tensors. Nothing is replaced.

torch has no public `foreach` operators, no public walk over nested tensors, and no way to reach a DTensor's
local tensor that skips autograd. Each function stays until it has.
"""

import sys
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeGuard

import torch
from torch import Tensor

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


def is_dtensor(value: object) -> TypeGuard["DTensor"]:
    """The one test for a DTensor. None exists before its slow import, so this doesn't cause that import."""
    return isinstance(value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def local_tensor(tensor: Tensor) -> Tensor:
    """This rank's part of a tensor, sharing its memory and outside autograd. A plain tensor is its own."""
    return (tensor._local_tensor if is_dtensor(tensor) else tensor).detach()


def foreach(operation: str, *args: Any, **kwargs: Any) -> Any:
    """One of torch's operations on a list of tensors at once."""
    return getattr(torch, f"_foreach_{operation}")(*args, **kwargs)


def map_tensors(change: Callable[[Tensor], Any], nested: Any) -> Any:
    from torch.distributed.utils import _apply_to_tensors

    return _apply_to_tensors(change, nested)


def tensors_in(nested: Any) -> list[Tensor]:
    from torch.nn.parallel.distributed import _find_tensors

    return list(_find_tensors(nested))


def was_written(tensor: Tensor) -> bool:
    return tensor._version > 0


def reshape_new(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Reshape a tensor that nothing else holds. The result is no view, so changing it keeps its hooks."""
    return torch.ops.aten._unsafe_view(tensor, shape)


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()


def version_of(tensor: Tensor) -> int:
    """A number that rises each time the tensor is changed in place."""
    return tensor._version


def dtensor_like(template: "DTensor", part: Tensor) -> "DTensor":
    """`DTensor.from_local` would copy an offloaded part to the mesh's GPU. This leaves it where it is."""
    from torch.distributed.tensor import DTensor

    spec = template._spec
    assert spec.tensor_meta is not None
    spec = replace(spec, tensor_meta=spec.tensor_meta._replace(dtype=part.dtype))
    return DTensor(part.detach(), spec, requires_grad=False)  # type: ignore[call-arg, arg-type]


def empty_pinned_cache() -> None:
    """torch keeps freed pinned memory for itself. CPU builds have no such cache."""
    if hasattr(torch._C, "_host_emptyCache"):
        torch._C._host_emptyCache()
