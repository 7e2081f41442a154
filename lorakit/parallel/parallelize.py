"""Apply a layout to a model, in reading order: precision, tensor parallel, recomputation, data parallel."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from lorakit.errors import ConfigError
from lorakit.parallel import guards, process, shards
from lorakit.parallel.blocks import find_blocks, recompute
from lorakit.parallel.ddp import Reducer, follow_first_rank
from lorakit.parallel.forward_parameters import operands, readers
from lorakit.parallel.layout import Layout, uses_fsdp
from lorakit.parallel.precision import resolve_precision, set_precision
from lorakit.parallel.randomness import separate_dropout
from lorakit.parallel.state import Applied, is_distributed
from lorakit.parallel.tensor import SplitLayer
from lorakit.parallel.tensor_plan import plan_layers, split_dim
from lorakit.torch_private import map_tensors

Model = TypeVar("Model", bound=nn.Module)


def parallelize(model: Model, layout: Layout, *, precision: str | None = None) -> Model:
    """Spread `model` over the ranks as `layout` says, in place, and return it. Call it on every rank.

    There is no wrapper: names, `.config` and `.generate` stay as they are. The model may be on meta;
    values that it already has are taken from rank 0. `precision` is `"fp32"`, `"bf16"`, `"fp16"`,
    `"bf16-mixed"` or `"auto"`; None leaves dtypes alone. Make the optimizer afterwards.
    """
    if is_distributed(model):
        raise ConfigError("this model is already parallelized. Build it anew for another layout.")
    layout = layout.resolved()
    replicate, _, tensor = layout.sizes()
    blocks = find_blocks(model, layout.blocks)
    styles = plan_layers(model, layout.tensor_plan, tensor) if tensor > 1 else {}
    state = Applied(layout)
    before = list(model.parameters())
    with_fsdp = uses_fsdp(layout)
    process.join_torchrun()
    if with_fsdp and not dist.is_initialized():
        raise ConfigError(
            "cpu_offload needs FSDP2, and so ranks. Run this with lk.launch, even for one rank."
        )

    if precision is not None:
        set_precision(model, resolve_precision(precision, pretrained=hasattr(model, "name_or_path")))
    mesh = layout.mesh()
    # FSDP2 moves a block at a time, so that the whole model never has to fit one GPU.
    _move_to_device([*model.buffers(), *([] if with_fsdp or styles else before)])
    if process.world_size() > 1:
        follow_first_rank([*before, *model.buffers()])
        separate_dropout(model, layout)

    dims: dict[Tensor, int | None] = {}
    for layer, style in styles.items():
        SplitLayer(layer, style, mesh["tensor"])
        dims |= {p: split_dim(layer, style, name) for name, p in layer.named_parameters(recurse=False)}
    data_axes = ("replicate", "shard") if replicate > 1 else ("shard",)

    def stays_whole(parameter: Tensor) -> bool:
        # FSDP2 can't cut a scalar.
        return with_fsdp and (
            not parameter.ndim or (layout.adapters == "replicated" and parameter.requires_grad)
        )

    def distributed(parameter: Tensor) -> Tensor:
        axes = (data_axes if stays_whole(parameter) else ()) + ("tensor",) * (tensor > 1)
        return _distribute(parameter, mesh[axes], dims.get(parameter)) if axes else parameter

    _replace_parameters(model, distributed)
    for module in readers(model, lambda name, parameter: isinstance(parameter, DTensor)):
        operands(module)
    state.replicated = list(filter(stays_whole, model.parameters()))

    if layout.recompute:
        for block in blocks or [model]:
            recompute(block)

    if with_fsdp:
        from lorakit.parallel.fsdp import Sharding  # FSDP2 is slow to import.

        state.engine = Sharding(model, blocks, layout, mesh[data_axes], ignored=set(state.replicated))
    elif replicate > 1:
        state.engine = Reducer(model)

    if process.device().type == "cuda":
        model.register_forward_pre_hook(_inputs_to_device, with_kwargs=True, prepend=True)
    kept = set(model.parameters())
    guards.mark((parameter for parameter in before if parameter not in kept), "replaced")
    guards.refuse_meta_forward(model)
    vars(model)["_lorakit_applied"] = state
    return model


def _inputs_to_device(model: nn.Module, *inputs: Any) -> Any:
    return map_tensors(lambda tensor: tensor.to(process.device()), inputs)


def _move_to_device(tensors: list[Tensor]) -> None:
    for tensor in tensors:
        if not tensor.is_meta:
            tensor.data = tensor.data.to(process.device())


def _distribute(whole: Tensor, mesh: DeviceMesh, dim: int | None) -> Tensor:
    """A DTensor that is split along `dim` over the mesh's last axis, and otherwise replicated."""
    placements: list[Placement] = [Replicate()] * mesh.ndim
    part = whole.detach()
    if dim is not None:
        placements[-1] = Shard(dim)
        mine = shards.chunk(slice(0, whole.shape[dim]), mesh.size(-1), mesh.get_local_rank("tensor"))
        part = part.narrow(dim, mine.start, mine.stop - mine.start)
    part = part.to(
        "meta" if whole.is_meta else process.device(), copy=True, memory_format=torch.contiguous_format
    )
    stride = torch.empty(whole.shape, device="meta").stride()
    value = DTensor.from_local(part, mesh, placements, shape=whole.shape, stride=stride)
    return nn.Parameter(value, requires_grad=whole.requires_grad)


def _replace_parameters(model: nn.Module, replacement: Callable[[Tensor], Any]) -> None:
    made = {parameter: replacement(parameter) for parameter in model.parameters()}
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            module.register_parameter(name, made[parameter])
