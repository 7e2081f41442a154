"""Private parts of torch.distributed: process groups, their collectives, and checkpoint metadata.

Reused ranks need to know which groups a job left behind and which collectives are unfinished. Only c10d's
private registry and its flight recorder have that information.

The timeline needs to see every collective of a step, and c10d has no hook for that. So
`intercept_collectives` registers a kernel in front of each c10d operator, and `fsdp_caller` inspects the
stack to find the module that FSDP2 is working on.
"""

import functools
import pickle
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, NamedTuple

import torch

from lorakit.compat.versions import require_compatible

# The flight recorder can't be cleared, and new groups reuse the names of destroyed ones.
_groups_began_ns = 0
# A Distributed Checkpoint's `.metadata` is a pickle, which torch loads without restrictions. lorakit allows
# only these names in it, apart from dtypes and paths.
DCP_METADATA_CLASSES = {
    "torch": ("Size",),
    "torch.serialization": ("_get_layout",),
    "torch.distributed.checkpoint.filesystem": ("_StorageInfo",),
    "torch.distributed.checkpoint.metadata": (
        "BytesStorageMetadata",
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    ),
}


def forget_collectives() -> None:
    """Leave all earlier collectives out of `recent_collectives`. Call it when the groups are destroyed."""
    global _groups_began_ns
    _groups_began_ns = time.time_ns()


def group_names() -> set[str]:
    return set(torch.distributed.distributed_c10d._world.pg_names.values())


def operation_counts() -> dict[str, int]:
    """How many operations this rank has started, by "backend:group"."""
    groups = list(torch.distributed.distributed_c10d._world.pg_names.items())
    backends: list[Any] = [
        (name, group._get_backend(kind)) for group, name in groups for kind in group._device_types
    ]
    return {
        f"{backend.name()}:{name}": backend._get_sequence_number_for_group()
        for name, backend in backends
        if backend.name() in ("gloo", "nccl")
    }


def recent_collectives() -> Iterator[tuple[str, str, int, list[int], bool]]:
    """The flight recorder's entries, oldest first: (kind, "backend:group", number, ranks, is done)."""
    world, c10d = torch.distributed.distributed_c10d._world, torch._C._distributed_c10d
    members = {name: list(world.pg_group_ranks[group]) for group, name in list(world.pg_names.items())}
    for recorder in ("_dump_fr_trace", "_dump_nccl_trace"):
        if hasattr(c10d, recorder):
            for entry in pickle.loads(getattr(c10d, recorder)(True, False, False)).get("entries", ()):
                name, (backend, _, kind) = entry["process_group"][0], entry["profiling_name"].partition(":")
                if not entry["is_p2p"] and name in members and entry["time_created_ns"] >= _groups_began_ns:
                    number = entry["collective_seq_id"]
                    yield kind, f"{backend}:{name}", number, members[name], entry["retired"]


def mesh_group_names(mesh: Any) -> set[str]:
    """The process groups of a device mesh, and of its flattened views."""
    return {name for view in (mesh, *mesh._flatten_mapping.values()) for name in view._dim_group_names}


def forget_meshes() -> None:
    """Clear DTensor's caches, which look up a mesh by its shape and could return destroyed groups."""
    from torch.distributed.tensor import _redistribute, debug

    debug._clear_python_sharding_prop_cache()
    debug._clear_fast_path_sharding_prop_cache()
    _redistribute._gen_transform_infos.cache_clear()
    _redistribute.clear_redistribute_planner_cache()


def mesh_without_group(device_type: str, axes: tuple[str, ...]) -> Any:
    ranks = torch.zeros((1,) * len(axes), dtype=torch.int, device="cpu")
    return torch.distributed.device_mesh.DeviceMesh(
        device_type, ranks, mesh_dim_names=axes, _init_backend=False, _rank=0
    )


def timeout_of(group: Any) -> timedelta:
    return min(group._get_backend(kind).options._timeout for kind in group._device_types)


def copy_world_timeout(mesh: Any) -> None:
    """Give a mesh's groups the default group's timeout. torch would give them its own default."""
    world = torch.distributed.group.WORLD
    for group in mesh.get_all_groups():
        if group is not world:
            set_timeout(timeout_of(world), group)


def set_timeout(timeout: timedelta, group: Any) -> None:
    c10d: Any = torch.distributed.distributed_c10d
    # It is public from torch 2.14 on.
    (c10d.set_timeout if hasattr(c10d, "set_timeout") else c10d._set_pg_timeout)(timeout, group)


class Collective(NamedTuple):
    """A call of a c10d operator. `start()` makes the call and returns its `Work`, if there is one."""

    name: str
    #: The arguments that are tensors or lists of them.
    tensors: tuple[Any, ...]
    group: Any
    is_async: bool
    start: Callable[[], Any]


@contextmanager
def intercept_collectives(handle: Callable[[Collective], None]) -> Iterator[None]:
    """Pass every collective to `handle`, which must start it. This includes DDP's, which come from C++."""
    below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
    # torch goes on referring to a kernel that is removed, and `handle` may refer to a whole model.
    handlers = [handle]

    def kernel(name: str, operator: Any, places: list[str], keys: Any, *args: Any, **kwargs: Any) -> Any:
        results = []

        def start() -> Any:
            results.append(result := operator.redispatch(keys & below, *args, **kwargs))
            return torch.distributed.Work.unbox(result[-1] if isinstance(result, tuple) else result)

        at = places.index("process_group")
        is_async = dict(zip(places, args, strict=False)).get("async_op", True)
        group = torch.distributed.ProcessGroup.unbox(args[at])
        handlers[0](Collective(name, args[:at], group, is_async, start))
        return results[0]

    with torch.library._scoped_library("c10d", "IMPL") as library:
        for name, operator in _collective_operators().items():
            # If two recorders are active, only the first sees the collectives.
            if not torch._C._dispatch_has_kernel_for_dispatch_key(f"c10d::{name}", "BackendSelect"):
                places = [argument.name for argument in operator._schema.arguments]
                bound = functools.partial(kernel, name, operator, places)
                library.impl(name, bound, "BackendSelect", with_keyset=True)
        try:
            yield
        finally:
            handlers.clear()


@functools.cache
def _collective_operators() -> dict[str, Any]:
    names = (name[6:] for name in torch._C._dispatch_get_all_op_names() if name.startswith("c10d::"))
    operators = {name: getattr(torch.ops.c10d, name).default for name in names if "." not in name}
    return {name: operator for name, operator in operators.items() if "Work" in str(operator._schema)}


def fsdp_caller() -> tuple[str, str] | None:
    """If FSDP2 started the current collective, the module's name and what the collective is for."""
    frame: Any = sys._getframe(1)
    while caller := frame.f_back:
        if caller.f_code.co_name in ("foreach_all_gather", "foreach_reduce"):
            module = _fsdp2_module_name(caller)
            if caller.f_code.co_name == "foreach_all_gather":
                return module, "all-gather"
            # The reduce-scatter goes through a replaceable object, while HSDP's all-reduce is a direct call.
            return module, "reduce-scatter" if frame.f_code.co_name == "__call__" else "all-reduce"
        frame = caller
    return None


def _fsdp2_module_name(frame: Any) -> str:
    while not frame.f_code.co_filename.endswith("_fsdp_param_group.py") and frame.f_back:
        frame = frame.f_back
    return getattr(frame.f_locals.get("self"), "_module_fqn", None) or ""


def check_collectives() -> None:
    """Raise unless collectives can be intercepted, and FSDP2's can be recognised from the stack."""
    with intercept_collectives(lambda call: call.start()):
        require_compatible("allreduce_" in _collective_operators(), "timing collectives")
    if "torch.distributed.fsdp" in sys.modules:
        from torch.distributed.fsdp._fully_shard import _fsdp_param_group as caller

        names = ("foreach_all_gather", "foreach_reduce")
        knows_module = "_module_fqn" in caller.FSDPParamGroup.__init__.__code__.co_names
        require_compatible(
            knows_module and all(hasattr(caller, name) for name in names), "naming FSDP2's collectives"
        )
