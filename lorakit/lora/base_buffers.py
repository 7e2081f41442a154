"""The base model's values of buffers that training changes, such as a batch norm's statistics.

A module's persistent buffers are copied to the CPU at its first forward, or before an adapter file overwrites
them.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from lorakit.compat.modules import buffer_slots, own_tensors
from lorakit.parallel.state import state_of, update_state


def watch_buffers(model: nn.Module) -> None:
    """Make each module remember its buffers' values at its first forward."""
    for module in model.modules():
        if _persistent(module):
            update_state(module, base_buffers={})
            module.register_forward_pre_hook(_remember)


def remember_buffers(model: nn.Module) -> None:
    """Remember the current value of each buffer that has no base value yet."""
    for module in model.modules():
        _remember(module)


def remember_base_value(model: nn.Module, name: str, value: Any) -> None:
    """Remember `value` as the base value of the tensor `name`, if that is a buffer."""
    path, _, key = name.rpartition(".")
    with suppress(AttributeError):  # A name in a wrapper's state_dict may not be a module's path.
        module = model.get_submodule(path)
        if (kept := state_of(module).base_buffers) is not None and key in buffer_slots(module):
            kept[key] = value[...].to("cpu", copy=True)


def moved_buffers(model: nn.Module) -> list[str]:
    """The names of the buffers that training has changed."""
    return [
        f"{path}.{key}".lstrip(".")
        for path, module in model.named_modules()
        for _, key, buffer, base in _with_base_values(module)
        if not torch.equal(buffer.cpu(), base.to(buffer.dtype))
    ]


@contextmanager
def with_base_buffers(model: nn.Module) -> Iterator[None]:
    """Inside the block the model uses copies of the base's buffers, and its own stay unchanged."""
    remember_buffers(model)
    swapped = [entry for module in model.modules() for entry in _with_base_values(module)]
    try:
        for slots, key, buffer, base in swapped:
            slots[key] = base.to(buffer, copy=True)
        yield
    finally:
        for slots, key, buffer, _ in swapped:
            slots[key] = buffer


def _remember(module: nn.Module, args: Any = ()) -> None:
    kept = state_of(module).base_buffers
    if kept is not None:
        for key, buffer in _persistent(module).items():
            if key not in kept and not buffer.is_meta:
                kept[key] = buffer.detach().to("cpu", copy=True)


def _persistent(module: nn.Module) -> dict[str, Tensor]:
    return {key: tensor for table, key, tensor in own_tensors(module) if table is buffer_slots(module)}


def _with_base_values(module: nn.Module) -> list[tuple[dict[str, Any], str, Tensor, Tensor]]:
    """For each buffer with a remembered base value: its table, its key, the buffer and that value."""
    kept = state_of(module).base_buffers or {}
    return [
        (buffer_slots(module), key, b, kept[key]) for key, b in _persistent(module).items() if key in kept
    ]
