"""Every use of torch's private API, so that a new torch release has one file to break."""

import pickle
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn


def lerp_all(starts: list[Tensor], ends: list[Tensor], weight: float) -> None:
    torch._foreach_lerp_(starts, ends, weight)


def local_tensor(tensor: Tensor) -> Tensor:
    """A DTensor's own part, without the cost of `to_local`. Other tensors are their own part."""
    return getattr(tensor, "_local_tensor", tensor)


def own_tensors(module: nn.Module) -> Iterator[tuple[Mapping[str, Tensor | None], str, Tensor]]:
    """A module's own parameters and persistent buffers, each after the table and the key that hold it."""
    for table in (module._parameters, module._buffers):
        for key, tensor in table.items():
            if tensor is not None and key not in module._non_persistent_buffers_set:
                yield table, key, tensor


def _fsdp1_handles(model: nn.Module) -> list[Any]:
    wrappers = (vars(module) for module in model.modules() if "_fsdp_wrapped_module" in module._modules)
    return [state["_handle"] for state in wrappers if state.get("_handle") is not None]


def reshard_fsdp1(model: nn.Module) -> None:
    for handle in _fsdp1_handles(model):
        if handle.uses_sharded_strategy and hasattr(handle.flat_param, "_local_shard"):
            handle.reshard(True)
            handle.post_reshard()


def fsdp1_pieces(model: nn.Module) -> dict[int, tuple[torch.Size, int, Any]]:
    """By the id of each parameter that FSDP1 cut: its shape, where this rank's piece starts, its group."""
    pieces = {}
    for handle in _fsdp1_handles(model):
        flat = handle.flat_param
        if handle.uses_sharded_strategy and flat._params is not None:
            for parameter, shape, info in zip(
                flat._params, flat._shapes, flat._shard_param_infos, strict=True
            ):
                pieces[id(parameter)] = (shape, info.intra_param_start_idx or 0, handle.process_group)
    return pieces


def global_hook_tables() -> list[dict]:
    """The hooks that apply to every module and every optimizer in the process."""
    spaces = (vars(sys.modules["torch.nn.modules.module"]), vars(sys.modules["torch.optim.optimizer"]))
    return [
        v for space in spaces for k, v in space.items() if k.startswith("_global_") and isinstance(v, dict)
    ]


def forget_backward_hook_kind() -> None:
    nn.modules.module._global_is_full_backward_hook = None


def collective_counts() -> dict[str, int]:
    """By the name of each process group of this rank, how many collectives it has begun there."""
    groups = list(torch.distributed.distributed_c10d._world.pg_names.items())
    return {name: group._get_sequence_number_for_group() for group, name in groups}


def unfinished_collectives() -> Iterator[tuple[str, str, int, list[int]]]:
    """From the flight recorder, oldest first: each one's kind, group name, number in the group, and ranks."""
    world, c10d = torch.distributed.distributed_c10d._world, torch._C._distributed_c10d
    members = {name: list(world.pg_group_ranks[group]) for group, name in list(world.pg_names.items())}
    for recorder in ("_dump_fr_trace", "_dump_nccl_trace"):
        if hasattr(c10d, recorder):
            for entry in pickle.loads(getattr(c10d, recorder)(True, False, True)).get("entries", ()):
                group = entry["process_group"][0]
                if not entry["retired"] and not entry["is_p2p"] and group in members:
                    kind = entry["profiling_name"].partition(":")[2]
                    yield kind, group, entry["collective_seq_id"], members[group]


def mesh_group_names(held: Any) -> set[str]:
    """The process groups of the device meshes in `held`, however nested, and of their flattened views."""
    if isinstance(held, torch.distributed.device_mesh.DeviceMesh):
        return set(getattr(held, "_dim_group_names", ())) | mesh_group_names(
            list(held._flatten_mapping.values())
        )
    return set().union(*map(mesh_group_names, held)) if isinstance(held, list | tuple) else set()


def forget_meshes() -> None:
    """Clear DTensor's caches. They find a mesh by its shape, and would bring back its destroyed groups."""
    from torch.distributed.tensor import _redistribute, debug

    debug._clear_sharding_prop_cache()
    _redistribute._gen_transform_infos.cache_clear()
    _redistribute.clear_redistribute_planner_cache()


# All that the pickle in a Distributed Checkpoint's .metadata may refer to, beside dtypes and paths.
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
