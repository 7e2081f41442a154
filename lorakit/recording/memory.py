"""Measure a rank's memory: its shards of weights, gradients, optimizer state and EMA, and its activations."""

import re
import resource
import sys
import weakref
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from lorakit.compat.fsdp import fsdp1_pieces
from lorakit.compat.tensors import (
    current_saved_tensor_hooks,
    is_dtensor,
    local_tensor,
    saved_tensors_are_hooked,
)
from lorakit.errors import ConfigError
from lorakit.lora.layers import is_factor_name
from lorakit.models.quantize import FourBitWeight
from lorakit.parallel import process
from lorakit.parallel.layer_weights import packed_weights
from lorakit.parallel.model_tensors import ModelTensor, bare_name, model_tensors, unwrap
from lorakit.parallel.state import parallel_state

Sizes = dict[str, dict[str, Any]]
_TENSOR_AXES = {"tensor", "tp", "model"}


@dataclass(frozen=True, eq=False)
class FourBitPart(ModelTensor):
    """The codes or the scales of a 4-bit weight."""

    #: The 4-bit weight's kind, name and shape.
    quantized: dict[str, Any]


def measured_parameters(model: nn.Module) -> list[ModelTensor]:
    if fsdp1_pieces(model):
        raise ConfigError("FSDP1's flat shards can't be measured. Shard with fully_shard or lk.parallelize.")
    parts = {
        bare_name(name.removesuffix(weight.name) + part): {
            "kind": weight.format.kind,
            "weight": bare_name(name),
            "shape": list(weight.shape),
        }
        for name, weight in packed_weights(unwrap(model)).items()
        if isinstance(weight, FourBitWeight)
        for part in weight.names
    }
    return [
        FourBitPart(**vars(each), quantized=parts[each.name]) if each.name in parts else each
        for each in model_tensors(model)
        if each.is_parameter
    ]


def shadow_of(parameter: ModelTensor, ema: Any) -> Tensor | None:
    """Return this rank's shard of the parameter's EMA, if it has one."""
    return None if ema is None else ema.shadow.get(parameter.name)


def moments_of(parameter: ModelTensor, optimizer: torch.optim.Optimizer | None) -> list[Tensor]:
    """Return the optimizer's tensors for the parameter, without its step counter."""
    state = optimizer.state.get(parameter.tensor, {}) if optimizer else {}
    return [value for key, value in state.items() if torch.is_tensor(value) and key != "step"]


def local_bytes(tensors: Iterable[Tensor]) -> int:
    """Return the bytes of this rank's parts of these tensors. A sparse one counts as its values."""
    parts = map(local_tensor, tensors)
    return sum((part.coalesce().values() if part.is_sparse else part).nbytes for part in parts)


def mesh_sizes(model: nn.Module) -> dict[str, int]:
    """Return the sizes of the three mesh axes. For a model sharded by hand, infer them from its DTensors."""
    sizes = {"replicate": 1, "shard": 1, "tensor": 1}
    if parallel := parallel_state(model):
        sizes |= {"shard": int(parallel.layout.shard), "tensor": int(parallel.layout.tensor)}
    else:
        for tensor in model.parameters():
            if is_dtensor(tensor):
                names = tensor.device_mesh.mesh_dim_names or [""] * tensor.device_mesh.ndim
                for name, size, placement in zip(
                    names, tensor.device_mesh.shape, tensor.placements, strict=True
                ):
                    if name in _TENSOR_AXES or hasattr(placement, "dim"):
                        sizes["tensor" if name in _TENSOR_AXES else "shard"] = size
    return sizes | {"replicate": max(1, process.world_size() // (sizes["shard"] * sizes["tensor"]))}


def local_sizes(
    parameters: list[ModelTensor], optimizer: torch.optim.Optimizer | None, ema: Any
) -> dict[str, Sizes]:
    """Describe this rank's shards, by the kind of state and then by the parameter's name."""
    sizes: dict[str, Sizes] = {
        "weights": {},
        "gradients": gradient_sizes(parameters),
        "optimizer": {},
        "ema": {},
    }
    for each in parameters:
        sizes["weights"][each.name] = _describe(each, [each.tensor])
        if moments := moments_of(each, optimizer):
            sizes["optimizer"][each.name] = _describe(each, moments)
        if (shadow := shadow_of(each, ema)) is not None:
            sizes["ema"][each.name] = _describe(each, [shadow])
    return sizes


def gradient_sizes(parameters: Iterable[ModelTensor]) -> Sizes:
    return {
        each.name: _describe(each, [each.tensor.grad]) for each in parameters if each.tensor.grad is not None
    }


def shard_record(
    parameters: list[ModelTensor], mesh: dict[str, int], by_rank: list[dict[str, Any]]
) -> dict[str, Any]:
    """Combine every rank's `local_sizes` into a row of the shards log."""
    adapters = adapter_parameters(parameters)
    described = [
        {
            "name": each.name,
            "shape": list(each.tensor.shape),
            "trainable": each.tensor.requires_grad,
            "adapter": each in adapters,
            "placements": _placements(each.tensor),
            **({"quantized": each.quantized} if isinstance(each, FourBitPart) else {}),
            "parts": {
                state: parts
                for state in by_rank[0]
                if any(parts := [states[state].get(each.name) for states in by_rank])
            },
        }
        for each in parameters
    ]
    return {"mesh": mesh, "ranks": len(by_rank), "parameters": described}


def adapter_parameters(parameters: list[ModelTensor]) -> set[ModelTensor]:
    """Return the LoRA factors, and the other trainable parameters that are saved with them."""
    factors = {each for each in parameters if is_factor_name(each.name)}
    return factors | {each for each in parameters if factors and each.tensor.requires_grad}


def _describe(parameter: ModelTensor, tensors: Sequence[Tensor]) -> dict[str, Any]:
    parts = [local_tensor(tensor) for tensor in tensors]
    are_scales = isinstance(parameter, FourBitPart) and parts[0].dtype == torch.int32  # Stored as their bits.
    return {
        "start": [span.start for span in parameter.shard.region],
        "shape": list(parts[0].shape),
        "dtype": "float32" if are_scales else str(parts[0].dtype).removeprefix("torch."),
        "bytes": local_bytes(parts),
    }


def _placements(tensor: Tensor) -> str:
    if not is_dtensor(tensor):
        return "Replicate"
    mesh = tensor.device_mesh
    words = [
        f"Shard({placement.dim})" if hasattr(placement, "dim") else type(placement).__name__
        for placement in tensor.placements
    ]
    named = zip(
        words, mesh.mesh_dim_names or [f"axis {axis}" for axis in range(mesh.ndim)], mesh.shape, strict=True
    )
    # Leave out axes of size one, which don't affect the placement.
    real = [(word, axis) for word, axis, size in named if size > 1] or [("Replicate", "")]
    return real[0][0] if len(real) == 1 else ", ".join(f"{word} on {axis}" for word, axis in real)


class Activations:
    """Counts the bytes that forwards have saved for backward, for as long as autograd keeps them.

    `held` has those bytes by the `owner` that was set when they were saved. `most` is the largest number
    that one forward has saved so far.
    """

    def __init__(self, model: nn.Module) -> None:
        self.most = self.owner = 0
        self.held: Counter[int] = Counter()
        self._model = model
        # A storage counts once, until the last of the saved tensors that share it is freed.
        self._storages: weakref.WeakValueDictionary[int, _SavedStorage] = weakref.WeakValueDictionary()
        self._tensors = WeakIdKeyDictionary()
        self._of_forward: weakref.WeakSet[_SavedStorage] = weakref.WeakSet()
        self._weights: weakref.WeakValueDictionary[int, torch.UntypedStorage] = weakref.WeakValueDictionary()
        self._counting = ExitStack()
        self._hook = torch.compiler.disable(self._pack)  # The user may have compiled the model.

    def forward_starts(self) -> None:
        # Only the innermost hooks run, so these would disable the user's own, such as offloading.
        if not saved_tensors_are_hooked():
            self.leave_out(chain(self._model.parameters(), self._model.buffers()))
            self._counting.enter_context(
                torch.autograd.graph.saved_tensors_hooks(self._hook, lambda kept: kept)
            )

    def forward_ends(self) -> None:
        self._counting.close()
        if self._of_forward:
            self.leave_out(self._model.parameters())  # Under FSDP2 these may be gathered copies by now.
            saved = (each.storage for each in self._of_forward)
            self.most = max(self.most, sum(each.nbytes() for each in saved if id(each) not in self._weights))
            self._of_forward.clear()

    def leave_out(self, weights: Iterable[Tensor]) -> None:
        """Autograd saves weights too, and they aren't activations."""
        for storage in map(_storage_of, weights):
            if storage is not None:
                self._weights[id(storage)] = storage

    def count(self, saved: Tensor) -> "_SavedStorage | None":
        """Count the storage of a tensor that only autograd refers to, until that tensor is freed."""
        storage = _storage_of(saved)
        if storage is None or id(storage) in self._weights:
            return None
        counted = self._storages.get(id(storage)) or _SavedStorage(storage, self.held, self.owner)
        self._storages[id(storage)] = self._tensors[saved] = counted
        return counted

    def reassign(self, tensors: Iterable[Tensor], old: int, new: int) -> None:
        """Inside a checkpoint, which has saved these tensors, give those of the owner `old` to `new`."""
        hooks = current_saved_tensor_hooks()
        if hooks and hooks[0] is not self._hook:
            for counted in (self._storages.get(id(_storage_of(tensor))) for tensor in tensors):
                if counted and counted.owner == old:
                    counted.move_to(new)

    def _pack(self, tensor: Tensor) -> Tensor:
        saved = tensor.detach()  # Saving an output undetached would keep its own graph alive.
        if counted := self.count(saved):
            self._of_forward.add(counted)
        return saved


class _SavedStorage:
    """Adds a storage's bytes to its owner's count for as long as this object lives."""

    def __init__(self, storage: torch.UntypedStorage, held: Counter[int], owner: int) -> None:
        self.storage, self.owner, self._held, self._bytes = storage, owner, held, storage.nbytes()
        held[owner] += self._bytes

    def move_to(self, owner: int) -> None:
        self._held[self.owner] -= self._bytes
        self._held[owner] += self._bytes
        self.owner = owner

    def __del__(self) -> None:
        self._held[self.owner] -= self._bytes


def _storage_of(tensor: Tensor) -> torch.UntypedStorage | None:
    with suppress(RuntimeError):  # Sparse tensors have no single storage.
        return (local_tensor(tensor) if is_dtensor(tensor) else tensor).untyped_storage()
    return None


def reset_peak(device: torch.device) -> None:
    """Forget the peaks of earlier jobs in this process, where the system allows that."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    else:
        with suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")


def peak(device: torch.device) -> int:
    """Return torch's peak allocated bytes on a GPU, or the process's peak resident size on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    with suppress(OSError):
        if found := re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text()):
            return int(found[1]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
