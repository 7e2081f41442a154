"""Every use of torch's private API, so that a new torch release has one file to break."""

import functools
import pickle
import sys
from collections.abc import Callable, Iterator, Mapping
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


def group_names() -> set[str]:
    return set(torch.distributed.distributed_c10d._world.pg_names.values())


def operation_counts() -> dict[str, int]:
    """How many operations this rank has begun in each "backend:group". A group's backends count apart."""
    groups = list(torch.distributed.distributed_c10d._world.pg_names.items())
    backends = [(name, group._get_backend(kind)) for group, name in groups for kind in group._device_types]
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
                if not entry["is_p2p"] and name in members:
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


def foreach(operation: str, *args: Any, **kwargs: Any) -> Any:
    """One of torch's operations on a list of tensors at once."""
    return getattr(torch, f"_foreach_{operation}")(*args, **kwargs)


def map_tensors(change: Callable[[Tensor], Any], nested: Any) -> Any:
    from torch.distributed.utils import _apply_to_tensors

    return _apply_to_tensors(change, nested)


def tensors_in(nested: Any) -> list[Tensor]:
    from torch.nn.parallel.distributed import _find_tensors

    return list(_find_tensors(nested))


def parameter_slots(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def buffer_slots(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def child_slots(module: nn.Module) -> dict[str, Any]:
    return module._modules


def was_written(tensor: Tensor) -> bool:
    return tensor._version > 0


def drop_forward_pre_hook(module: nn.Module, hook: Callable[..., Any]) -> None:
    for key in [key for key, held in module._forward_pre_hooks.items() if held is hook]:
        del module._forward_pre_hooks[key]


def convolve_as(layer: Any, x: Tensor, weight: Tensor) -> Tensor:
    """Convolve with another weight, but the layer's own stride and padding."""
    return layer._conv_forward(x, weight, None)


def mesh_without_group(device_type: str, axes: tuple[str, ...]) -> Any:
    ranks = torch.zeros((1,) * len(axes), dtype=torch.int, device="cpu")
    return torch.distributed.device_mesh.DeviceMesh(
        device_type, ranks, mesh_dim_names=axes, _init_backend=False, _rank=0
    )


def _fsdp2_groups(module: Any) -> list[Any]:
    state = module._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None)
    return groups if groups is not None else [group for group in [state._fsdp_param_group] if group]


def adopt_shards(module: nn.Module) -> None:
    """Tell FSDP2 that a module's shards have new storage."""
    for group in _fsdp2_groups(module):
        for parameter in group.fsdp_params:
            parameter.reset_sharded_param()


def before_gradient_reduction(module: nn.Module, hook: Callable[..., None]) -> None:
    """Call `hook(module, pairs)` as FSDP2 ends the module's backward, with (shard, gathered) parameters."""

    def post_backward(group: Any, original: Callable[[], None], *unused: Any) -> None:
        gathered = (p for p in group.fsdp_params if hasattr(p, "_unsharded_param"))
        hook(
            module, [(p.sharded_param, p._unsharded_param) for p in gathered if p.sharded_param.requires_grad]
        )
        original()

    for group in _fsdp2_groups(module):
        group.post_backward = functools.partial(post_backward, group, group.post_backward)


def reduce_gradients_now(module: nn.Module) -> None:
    """Reduce the gradients that FSDP2 accumulated while its sync was off."""
    for group in _fsdp2_groups(module):
        group.post_backward()
        group.finalize_backward()
        group._training_state = type(group._training_state).IDLE


def dropout_kernels() -> list[tuple[Any, str]]:
    """Where to intercept all of `torch.nn.functional`'s dropouts, however a caller imported them."""
    kinds = ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
    return [(torch._VF, kind + in_place) for kind in kinds for in_place in ("", "_")]


def clipping_kernel() -> tuple[Any, str]:
    """Where to intercept `clip_grad_norm_`, however a caller imported it."""
    return nn.utils.clip_grad, "_clip_grads_with_norm_"
