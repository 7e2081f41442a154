"""What c10d knows of its groups and their collectives. Nothing is replaced.

Warm ranks must know which groups a job left behind and which collectives are unfinished, and only torch's
registry and its flight recorder say so. These stay until either has a public reader.
"""

import pickle
import time
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch

# The recorder can't be emptied, and new groups take the names of destroyed ones.
_groups_began_ns = 0


def forget_collectives() -> None:
    """Leave all so far out of `recent_collectives`. Call it when the groups are destroyed."""
    global _groups_began_ns
    _groups_began_ns = time.time_ns()


def group_names() -> set[str]:
    return set(torch.distributed.distributed_c10d._world.pg_names.values())


def operation_counts() -> dict[str, int]:
    """How many operations this rank has begun in each "backend:group". A group's backends count apart."""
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
    """From the flight recorder, oldest first: kind, "backend:group", number there, ranks, and if done."""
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
    """Clear DTensor's caches. They find a mesh by its shape, and would bring back its destroyed groups."""
    from torch.distributed.tensor import _redistribute, debug

    debug._clear_sharding_prop_cache()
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
    """A mesh's groups get torch's default timeout, whatever the world's is."""
    world = torch.distributed.group.WORLD
    for group in mesh.get_all_groups():
        if group is not world:
            torch.distributed.distributed_c10d._set_pg_timeout(timeout_of(world), group)
