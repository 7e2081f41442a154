"""Every use of torch's private API, so that a new torch release has one file to break."""

import functools
import pickle
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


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


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def running_node_number() -> int | None:
    """The number of the autograd node that is running, or None outside a backward."""
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def next_node_number() -> int:
    return torch.autograd._get_sequence_nr()


def saved_tensors_are_hooked() -> bool:
    autograd: Any = torch._C._autograd
    return not autograd._saved_tensors_hooks_is_enabled() or bool(
        autograd._top_saved_tensors_default_hooks(False)
    )


@contextmanager
def before_torch_clips(hook: Callable[[list[Tensor]], None]) -> Iterator[None]:
    """Call `hook(parameters)` before torch's own clipping changes their gradients. torch has no such hook."""

    def hooked(original: Callable[..., Any], parameters: Any, *args: Any, **kwargs: Any) -> Any:
        hook(parameters := [parameters] if isinstance(parameters, Tensor) else list(parameters))
        return original(parameters, *args, **kwargs)

    places = [
        (nn.utils.clip_grad, "_clip_grads_with_norm_"),  # clip_grad_norm_ looks this up when it is called.
        (nn.utils, "clip_grads_with_norm_"),
        (nn.utils, "clip_grad_value_"),
    ]
    with ExitStack() as undo:
        for module, name in places:
            undo.callback(setattr, module, name, getattr(module, name))
            setattr(module, name, functools.partial(hooked, getattr(module, name)))
        yield


def cpu_features() -> set[str]:
    if hasattr(torch.cpu, "get_capabilities"):
        return {name for name, present in torch.cpu.get_capabilities().items() if present is True}
    return {"avx512_bf16"} if torch.cpu._is_avx512_bf16_supported() else set()


@contextmanager
def replacing_cpu_kernels(kernels: Mapping[str, Callable[..., Tensor]]) -> Iterator[None]:
    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings(action="ignore"):
            for name, kernel in kernels.items():
                library.impl(name, kernel, "CPU")
        yield


def reshape_new(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Reshape a tensor that nothing else holds. The result is no view, so changing it keeps its hooks."""
    return torch.ops.aten._unsafe_view(tensor, shape)


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()


def release_recurrent_weights(model: nn.Module) -> None:
    """An RNN keeps weak references to its weights, and a tensor that has one can't be swapped."""
    for module in model.modules():
        if isinstance(module, nn.RNNBase):
            module._flat_weight_refs = []
