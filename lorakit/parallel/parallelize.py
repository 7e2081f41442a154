"""Applying a layout to a model."""

from collections.abc import Mapping
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from lorakit.checks import require_choice
from lorakit.compat.tensors import is_dtensor, map_tensors
from lorakit.errors import ConfigError
from lorakit.parallel import process, shards
from lorakit.parallel.blocks import find_blocks, recompute
from lorakit.parallel.compile import compile_blocks
from lorakit.parallel.ddp import DDPReducer, broadcast_from_first_rank
from lorakit.parallel.fsdp import FSDPReducer
from lorakit.parallel.gather_rows import note_parallelized
from lorakit.parallel.layout import Layout, uses_fsdp
from lorakit.parallel.model_tensors import refuse_meta_forward
from lorakit.parallel.precision import (
    compute_dtypes,
    forward_parameters,
    modules_reading,
    resolve_precision,
    set_precision,
)
from lorakit.parallel.randomness import separate_dropout
from lorakit.parallel.state import GradientReducer, ParallelState, is_distributed, mark_stale, update_state
from lorakit.parallel.tensor import plan_layers, split_layers

Model = TypeVar("Model", bound=nn.Module)


def parallelize(
    model: Model, layout: Layout, *, precision: str | None = None, device: str = "auto", compile: bool = False
) -> Model:
    """Spread `model` over the ranks as `layout` says, in place, and return it. Call it on every rank.

    There is no wrapper: names, `.config` and `.generate` stay as they are. The model may be on meta. Any
    values that it already has are taken from rank 0. `precision` is `"fp32"`, `"bf16"`, `"fp16"`,
    `"bf16-mixed"` or `"auto"`, and None leaves the dtypes alone. `device="cpu"` keeps a single process off
    its GPU; ranks use the device that they were started on. `compile=True` compiles each block's training
    forward and backward with `torch.compile`. Make the optimizer afterwards.
    """
    require_choice("compile", compile, (True, False))
    layout = layout.resolved()
    process.join_torchrun(device)
    if dist.is_initialized() and device in ("cpu", "cuda") and device != process.device().type:
        raise ConfigError(
            f"these ranks were started on {process.device().type}, so a model can't be spread over them "
            f"on {device}. Pass device= to the call that starts them."
        )
    original_parameters = set(model.parameters())
    with process.using_device(device):
        apply_layout(model, layout, precision, compile=compile)
    # These two catch mistakes in the user's own loop: an optimizer made too early, and missing weights.
    mark_stale(original_parameters - set(model.parameters()), "replaced")
    refuse_meta_forward(model)
    note_parallelized(layout)
    return model


def apply_layout(model: nn.Module, layout: Layout, precision: str | None, *, compile: bool = False) -> None:
    """The stages of the build from precision on: tensor parallel, compile, recompute, data parallel."""
    layout = layout.resolved()
    if is_distributed(model):
        raise ConfigError("this model is already parallelized. Build it again to use another layout.")
    process.join_torchrun()
    if uses_fsdp(layout) and not dist.is_initialized():
        raise ConfigError(
            "cpu_offload uses FSDP2, which needs ranks. Run this with lk.launch, even for one rank."
        )
    blocks = find_blocks(model, layout.blocks)
    styles = plan_layers(model, layout.tensor_plan, layout.sizes()[2]) if layout.tensor != 1 else {}

    if precision is not None:
        precision = resolve_precision(precision, pretrained=hasattr(model, "name_or_path"))
        set_precision(model, precision)
    _synchronize_ranks(model, layout)
    split_dims = split_layers(model, blocks, styles, layout.mesh()["tensor"]) if styles else {}
    replicated = _distribute_parameters(model, layout, split_dims)
    if compile:
        compile_blocks(model, blocks)
    if layout.recompute:
        for block in blocks or [model]:
            recompute(block, offload=layout.offload_activations)
    reducer = _data_parallel(model, layout, blocks, replicated, precision)

    device = process.device()
    if device.type == "cuda":
        model.register_forward_pre_hook(_inputs_to_device, with_kwargs=True, prepend=True)
    update_state(model, parallel=ParallelState(layout, reducer, replicated, set(model.parameters()), device))


def _synchronize_ranks(model: nn.Module, layout: Layout) -> None:
    """Move the model to this rank's device, copy rank 0's values, and seed dropout to suit the layout."""
    _move_to_device(list(model.buffers()))
    # Sharded parameters move later, one at a time, so the whole model never has to fit on one GPU.
    if not uses_fsdp(layout) and layout.tensor == 1:
        _move_to_device(list(model.parameters()))
    if process.world_size() > 1:
        broadcast_from_first_rank([*model.parameters(), *model.buffers()])
        separate_dropout(model, layout)


def _distribute_parameters(
    model: nn.Module, layout: Layout, dims: Mapping[Tensor, int | None]
) -> list[Tensor]:
    """Make DTensors on the axes that FSDP2 doesn't handle. Returns the parameters that it must ignore."""
    mesh, made = layout.mesh(), {}
    for parameter in model.parameters():
        axes = _data_axes(layout) if _stays_replicated(parameter, layout) else ()
        if layout.tensor != 1:
            axes = (*axes, "tensor")
        made[parameter] = _distribute(parameter, mesh[axes], dims.get(parameter)) if axes else parameter
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            module.register_parameter(name, made[parameter])
    for module in modules_reading(model, is_dtensor):
        forward_parameters(module)
    return [parameter for parameter in model.parameters() if _stays_replicated(parameter, layout)]


def _data_parallel(
    model: nn.Module, layout: Layout, blocks: list[nn.Module], replicated: list[Tensor], precision: str | None
) -> GradientReducer | None:
    if uses_fsdp(layout):
        mesh, dtypes = layout.mesh()[_data_axes(layout)], compute_dtypes(model, precision)
        if precision == "bf16-mixed":
            for module in modules_reading(model, dtypes.__contains__):
                forward_parameters(module).fp32_outside_autocast = True
        return FSDPReducer(model, blocks, layout, mesh, set(replicated), dtypes)
    return DDPReducer(model) if layout.replicate != 1 else None


def _data_axes(layout: Layout) -> tuple[str, ...]:
    return ("replicate", "shard") if layout.replicate != 1 else ("shard",)


def _stays_replicated(parameter: Tensor, layout: Layout) -> bool:
    is_scalar = parameter.ndim == 0  # FSDP2 can't shard a scalar.
    return uses_fsdp(layout) and (is_scalar or (layout.adapters == "replicated" and parameter.requires_grad))


def _inputs_to_device(model: nn.Module, *inputs: Any) -> Any:
    # A copy from pinned memory must block, or the caller could overwrite the buffer before it is read.
    return map_tensors(
        lambda tensor: tensor.to(process.device(), non_blocking=not tensor.is_pinned()), inputs
    )


def _move_to_device(tensors: list[Tensor]) -> None:
    for tensor in tensors:
        if not tensor.is_meta:
            tensor.data = tensor.data.to(process.device())


def _distribute(whole: Tensor, mesh: DeviceMesh, dim: int | None) -> nn.Parameter:
    """A DTensor that is split along `dim` over the mesh's last axis, and otherwise replicated."""
    placements: list[Placement] = [Replicate()] * mesh.ndim
    part = whole.detach()
    if dim is not None:
        placements[-1] = Shard(dim)
        span = shards.chunk(slice(0, whole.shape[dim]), mesh.size(-1), mesh.get_local_rank("tensor"))
        part = part.narrow(dim, span.start, span.stop - span.start)
    part = part.to(
        "meta" if whole.is_meta else process.device(), copy=True, memory_format=torch.contiguous_format
    )
    stride = torch.empty(whole.shape, device="meta").stride()
    value = DTensor.from_local(part, mesh, placements, shape=whole.shape, stride=stride)
    return nn.Parameter(value, requires_grad=whole.requires_grad)
