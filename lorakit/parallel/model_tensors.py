"""A model's tensors as this rank holds them, under the same names whatever wraps the model."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from lorakit import torch_private
from lorakit.errors import ConfigError, some
from lorakit.parallel import process, shards
from lorakit.parallel.state import reshard

_WRAPPER = re.compile(r"(?<![^.])(_fsdp_wrapped_module|_checkpoint_wrapped_module|_orig_mod)\.")


class _Slot(NamedTuple):
    table: Mapping[str, Tensor | None]
    key: str
    tensor: Tensor
    part_shape: torch.Size
    trainable: bool


def bare_name(name: str) -> str:
    return _WRAPPER.sub("", name)


def unwrap(model: nn.Module) -> nn.Module:
    """The module inside DDP's, FSDP1's or `torch.compile`'s wrapper."""
    if isinstance(model, DistributedDataParallel):
        return unwrap(model.module)
    for name, child in model.named_children():
        if _WRAPPER.match(f"{name}."):
            return unwrap(child)
    return model


def drop_gathered(model: nn.Module) -> None:
    """FSDP's root keeps its gathered parameters after a forward with no backward, and would reuse them."""
    reshard(model)
    torch_private.reshard_fsdp1(model)


def named_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Parameters and persistent buffers. A tied tensor appears under each of its names."""
    return {name: slot.tensor for name, slot in _slots(model).items()}


def _slots(model: nn.Module) -> dict[str, _Slot]:
    drop_gathered(model)
    slots = {}
    for path, module in unwrap(model).named_modules(remove_duplicate=False):
        for table, key, tensor in torch_private.own_tensors(module):
            name = bare_name(f"{path}.{key}".lstrip("."))
            slots[name] = _Slot(
                table, key, tensor, torch_private.local_tensor(tensor).shape, tensor.requires_grad
            )
    return slots


class Held:
    """The tensors of `model` that `keep` chooses, each once, and the way between their parts and wholes."""

    def __init__(self, model: nn.Module, keep: Callable[[Tensor], bool]) -> None:
        self.model = model
        slots = _slots(model)
        if any(name.endswith("_flat_param") for name in slots):
            raise ConfigError("FSDP1 hides this model's parameters. Wrap it with use_orig_params=True.")
        self._known = set(slots)
        first_names = {id(slot.tensor): name for name, slot in reversed(slots.items())}
        self._slots = {
            name: slot
            for name, slot in slots.items()
            if first_names[id(slot.tensor)] == name and keep(slot.tensor)
        }
        self.is_everything = len(self._slots) == len(first_names)
        # FSDP1 cuts parameters where they happen to lie in one flat buffer, and uses no DTensors.
        pieces = torch_private.fsdp1_pieces(model)
        self._flat = {name: pieces[id(t)] for name, t in self.tensors.items() if id(t) in pieces}

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: slot.tensor for name, slot in self._slots.items()}

    def shape(self, name: str) -> torch.Size:
        """The whole tensor's shape."""
        return self._flat[name][0] if name in self._flat else self._slots[name].tensor.shape

    def parts(self) -> list[Tensor]:
        """This rank's parts, sharing the model's memory. Cheap enough for every step."""
        parts = []
        for table, key, tensor, shape, trainable in self._slots.values():
            part = torch_private.local_tensor(tensor)
            if table.get(key) is not tensor or part.shape != shape or tensor.requires_grad != trainable:
                self.refresh()
                return [torch_private.local_tensor(slot.tensor) for slot in self._slots.values()]
            parts.append(part)
        return parts

    def refresh(self) -> None:
        """Find the tensors in the model again, and refuse one that is no longer laid out as it was."""
        slots = _slots(self.model)
        changed = [name for name, slot in self._slots.items() if not _alike(slot, slots.get(name))]
        changed += [name for name in slots if name not in self._known and slots[name].trainable]
        if changed:
            raise ConfigError(
                f"the model's layout changed since its EMA was made ({some(changed)}). "
                "Make the EMA after inject and parallelize."
            )
        self._slots = {name: slots[name] for name in self._slots}

    def laid_out(self, name: str, part: Tensor) -> Tensor:
        """`part` as a DTensor where the model's tensor is one. Under FSDP1 it is gathered whole."""
        if name not in self._flat:
            return shards.like(self._slots[name].tensor, part)
        shape, start, group = self._flat[name]
        whole = torch.zeros(shape.numel(), dtype=part.dtype, device=process.device())
        whole[start : start + part.numel()] = part
        dist.all_reduce(whole, group=group)
        return whole.view(shape).to(part.device)

    def wholes(self, parts: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        """Whole CPU tensors from every rank's `parts`. Every rank must run through all of them."""
        return shards.wholes({name: self.laid_out(name, part) for name, part in parts.items()})

    def cut(self, name: str, source: Tensor) -> Tensor:
        """This rank's part of `source`, a whole tensor or a DTensor on any layout."""
        slot = self._slots[name]
        if _placement(source) is not None:
            if _placement(source) == _placement(slot.tensor):
                return shards.local(source)
            source = dict(shards.wholes({name: source}))[name]
        if name in self._flat:
            return source.flatten()[self._flat[name][1] :][: slot.part_shape.numel()]
        return source[shards.region(slot.tensor)]


def _placement(tensor: Tensor) -> tuple[object, ...] | None:
    return (tensor.device_mesh, *tensor.placements) if isinstance(tensor, DTensor) else None


def _alike(old: _Slot, new: _Slot | None) -> bool:
    return (
        new is not None
        and new.part_shape == old.part_shape
        and _placement(new.tensor) == _placement(old.tensor)
    )
