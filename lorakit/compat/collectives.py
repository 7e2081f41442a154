"""Seeing every collective of a step, for the timeline.

This puts a kernel in front of each c10d operator, and reads FSDP2's stack for the module that it works for.
torch's profiler would do neither from Python nor cheaply. It stays until c10d has a public hook.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from lorakit.compat.versions import require_fit


class Collective(NamedTuple):
    """A call of a c10d operator. `start()` makes the call and returns its work, if it has any."""

    name: str
    #: The arguments that are tensors or lists of them.
    tensors: tuple[Any, ...]
    group: Any
    is_async: bool
    start: Callable[[], Any]


@contextmanager
def intercept_collectives(handle: Callable[[Collective], None]) -> Iterator[None]:
    """Pass every collective to `handle`, which must start it. Those from C++, such as DDP's, come too."""
    below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)

    def kernel(name: str, operator: Any, places: list[str], keys: Any, *args: Any, **kwargs: Any) -> Any:
        results = []

        def start() -> Any:
            results.append(result := operator.redispatch(keys & below, *args, **kwargs))
            return torch.distributed.Work.unbox(result[-1] if isinstance(result, tuple) else result)

        at = places.index("process_group")
        is_async = dict(zip(places, args, strict=False)).get("async_op", True)
        handle(Collective(name, args[:at], torch.distributed.ProcessGroup.unbox(args[at]), is_async, start))
        return results[0]

    with torch.library._scoped_library("c10d", "IMPL") as library:
        for name, operator in _collective_operators().items():
            # With two recorders at once, the first one gets the collectives.
            if not torch._C._dispatch_has_kernel_for_dispatch_key(f"c10d::{name}", "BackendSelect"):
                places = [argument.name for argument in operator._schema.arguments]
                bound = functools.partial(kernel, name, operator, places)
                library.impl(name, bound, "BackendSelect", with_keyset=True)
        yield


@functools.cache
def _collective_operators() -> dict[str, Any]:
    names = (name[6:] for name in torch._C._dispatch_get_all_op_names() if name.startswith("c10d::"))
    operators = {name: getattr(torch.ops.c10d, name).default for name in names if "." not in name}
    return {name: operator for name, operator in operators.items() if "Work" in str(operator._schema)}


def fsdp_caller() -> tuple[str, str] | None:
    """If FSDP2 is calling: for which module, and for which of its collectives, however that is built."""
    frame: Any = sys._getframe(1)
    while caller := frame.f_back:
        if caller.f_code.co_name in ("foreach_all_gather", "foreach_reduce"):
            module = _fsdp2_module_name(caller)
            if caller.f_code.co_name == "foreach_all_gather":
                return module, "all-gather"
            # Those two go through objects that users can swap; HSDP's all-reduce is a plain call.
            return module, "reduce-scatter" if frame.f_code.co_name == "__call__" else "all-reduce"
        frame = caller
    return None


def _fsdp2_module_name(frame: Any) -> str:
    while not frame.f_code.co_filename.endswith("_fsdp_param_group.py") and frame.f_back:
        frame = frame.f_back
    return getattr(frame.f_locals.get("self"), "_module_fqn", None) or ""


def check_collectives() -> None:
    """Raise unless collectives can be intercepted, and FSDP2's can be told by their callers' names."""
    with intercept_collectives(lambda call: call.start()):
        require_fit("allreduce_" in _collective_operators(), "timing collectives")
    if "torch.distributed.fsdp" in sys.modules:
        from torch.distributed.fsdp._fully_shard import _fsdp_param_group as caller

        names = ("foreach_all_gather", "foreach_reduce")
        knows_module = "_module_fqn" in caller.FSDPParamGroup.__init__.__code__.co_names
        require_fit(
            knows_module and all(hasattr(caller, name) for name in names), "naming FSDP2's collectives"
        )
