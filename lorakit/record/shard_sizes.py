"""Which part of each parameter this rank holds, and of its gradient, optimizer state and EMA."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lorakit.errors import ConfigError
from lorakit.parallel import process, shards
from lorakit.parallel.model_tensors import bare_name, drop_gathered, unwrap
from lorakit.parallel.state import applied
from lorakit.torch_private import fsdp1_pieces, local_tensor

Region = tuple[slice, ...]
_TENSOR_AXES = {"tensor", "tp", "model"}


@dataclass(frozen=True, eq=False)
class Holding:
    """A parameter as it rests between steps. This rank holds `region`, as `copies` ranks do in all."""

    name: str
    parameter: nn.Parameter
    region: Region
    copies: int

    @property
    def part(self) -> Tensor:
        return local_tensor(self.parameter).detach()

    @property
    def is_split(self) -> bool:
        return self.copies < process.world_size()

    def shadow(self, ema: Any) -> Tensor | None:
        return None if ema is None else ema.shadow.get(self.name)


def held_parameters(model: nn.Module) -> list[Holding]:
    if fsdp1_pieces(model):
        raise ConfigError("FSDP1's flat shards can't be measured. Shard with fully_shard or lk.parallelize.")
    drop_gathered(model)
    return [
        Holding(bare_name(name), parameter, shards.region(parameter), shards.copies(parameter))
        for name, parameter in unwrap(model).named_parameters()
    ]


def mesh_sizes(model: nn.Module) -> dict[str, int]:
    """The sizes of the replicate, shard and tensor axes; for a model sharded by hand, from its DTensors."""
    sizes = {"replicate": 1, "shard": 1, "tensor": 1}
    if parallel := applied(model):
        sizes |= {"shard": int(parallel.layout.shard), "tensor": int(parallel.layout.tensor)}
    else:
        for tensor in model.parameters():
            if isinstance(tensor, DTensor):
                names = tensor.device_mesh.mesh_dim_names or [""] * tensor.device_mesh.ndim
                for name, size, placement in zip(
                    names, tensor.device_mesh.shape, tensor.placements, strict=True
                ):
                    if name in _TENSOR_AXES or hasattr(placement, "dim"):
                        sizes["tensor" if name in _TENSOR_AXES else "shard"] = size
    return sizes | {"replicate": max(1, process.world_size() // (sizes["shard"] * sizes["tensor"]))}


def join(parts: Sequence[tuple[Sequence[int], Region, int, Tensor]], device: torch.device) -> list[Tensor]:
    """Whole fp32 tensors in one collective, from each one's shape, region, copies and this rank's part."""
    sizes = [math.prod(shape) for shape, *_ in parts]
    flat = torch.zeros(sum(sizes), dtype=torch.float32, device=device)
    wholes = [piece.view(shape) for piece, (shape, *_) in zip(flat.split(sizes), parts, strict=True)]
    for whole, (_, region, copies, part) in zip(wholes, parts, strict=True):
        whole[region] = part if copies == 1 else part / copies
    if parts and process.world_size() > 1:
        dist.all_reduce(flat)
    return wholes


def weights_held(parameters: Iterable[Holding]) -> dict[str, dict[str, Any]]:
    return {held.name: _describe(held, [held.parameter]) for held in parameters}


def gradients_held(parameters: Iterable[Holding]) -> dict[str, dict[str, Any]]:
    found = ((held, held.parameter.grad) for held in parameters)
    return {held.name: _describe(held, [gradient]) for held, gradient in found if gradient is not None}


def optimizer_held(
    parameters: Iterable[Holding], optimizer: torch.optim.Optimizer
) -> dict[str, dict[str, Any]]:
    described = {}
    for held in parameters:
        state = optimizer.state.get(held.parameter, {})
        if tensors := [value for key, value in state.items() if torch.is_tensor(value) and key != "step"]:
            described[held.name] = _describe(held, tensors)
    return described


def ema_held(parameters: Iterable[Holding], ema: Any) -> dict[str, dict[str, Any]]:
    found = ((held, held.shadow(ema)) for held in parameters)
    return {held.name: _describe(held, [shadow]) for held, shadow in found if shadow is not None}


def shard_record(
    parameters: list[Holding], mesh: dict[str, int], by_rank: list[dict[str, Any]]
) -> dict[str, Any]:
    """One description of the model from what each rank holds: `by_rank[rank][state][name]`."""
    adapted = any("lora_" in held.name for held in parameters)
    described = [
        {
            "name": held.name,
            "shape": list(held.parameter.shape),
            "trainable": held.parameter.requires_grad,
            "adapter": is_adapter(held, adapted),
            "placements": _placements(held.parameter),
            "parts": {
                state: parts
                for state in by_rank[0]
                if any(parts := [states[state].get(held.name) for states in by_rank])
            },
        }
        for held in parameters
    ]
    return {"mesh": mesh, "ranks": len(by_rank), "parameters": described}


def is_adapter(held: Holding, adapted: bool) -> bool:
    """In an adapted model, modules trained whole travel with the adapter and count as part of it."""
    return adapted and ("lora_" in held.name or held.parameter.requires_grad)


def _describe(held: Holding, tensors: Sequence[Tensor]) -> dict[str, Any]:
    parts = [local_tensor(tensor) for tensor in tensors]
    return {
        "start": [span.start for span in held.region],
        "shape": list(parts[0].shape),
        "dtype": str(parts[0].dtype).removeprefix("torch."),
        "bytes": sum(part.nbytes for part in parts),
    }


def _placements(tensor: Tensor) -> str:
    if not isinstance(tensor, DTensor):
        return "Replicate"
    mesh = tensor.device_mesh
    words = [
        f"Shard({placement.dim})" if hasattr(placement, "dim") else type(placement).__name__
        for placement in tensor.placements
    ]
    named = zip(
        words, mesh.mesh_dim_names or [f"axis {axis}" for axis in range(mesh.ndim)], mesh.shape, strict=True
    )
    # An axis of one rank places nothing.
    real = [(word, axis) for word, axis, size in named if size > 1] or [("Replicate", "")]
    return real[0][0] if len(real) == 1 else ", ".join(f"{word} on {axis}" for word, axis in real)
