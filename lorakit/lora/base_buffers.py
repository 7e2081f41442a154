"""The buffers that training moves, such as a batch norm's statistics, and the values that the base had.

A module's persistent buffers are copied to the CPU at its first forward, or before an adapter fills them.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from lorakit.compat.modules import buffer_slots, own_tensors

_ATTRIBUTE = "_lorakit_base_buffers"


def watch_buffers(model: nn.Module) -> None:
    owners = [module for module in model.modules() if _persistent(module)]
    for module in owners:
        vars(module)[_ATTRIBUTE] = {}
        module.register_forward_pre_hook(_remember)


def stop_watching_buffers(model: nn.Module) -> None:
    for module in model.modules():
        vars(module).pop(_ATTRIBUTE, None)


def remember_buffers(model: nn.Module) -> None:
    for module in model.modules():
        _remember(module)


def remember_base_value(model: nn.Module, name: str, value: Any) -> None:
    """A base is being loaded, which has this value for one of the model's tensors."""
    path, _, key = name.rpartition(".")
    with suppress(AttributeError):  # A wrapper's state_dict may have names that lead to no module.
        module = model.get_submodule(path)
        if _ATTRIBUTE in vars(module) and key in buffer_slots(module):
            vars(module)[_ATTRIBUTE][key] = value[...].to("cpu", copy=True)


def moved_buffers(model: nn.Module) -> list[str]:
    """The names of those that aren't the base's any more."""
    return [
        f"{path}.{key}".lstrip(".")
        for path, module, kept in _watched(model)
        for key, buffer in _persistent(module).items()
        if key in kept and not torch.equal(buffer.cpu(), kept[key].to(buffer.dtype))
    ]


@contextmanager
def with_base_buffers(model: nn.Module) -> Iterator[None]:
    """Forwards see copies of the base's buffers, so they leave no trace in the model's own."""
    remember_buffers(model)
    swapped = [
        (buffer_slots(module), key, buffer, kept[key])
        for _, module, kept in _watched(model)
        for key, buffer in _persistent(module).items()
        if key in kept
    ]
    try:
        for slots, key, buffer, base in swapped:
            slots[key] = base.to(buffer, copy=True)
        yield
    finally:
        for slots, key, buffer, _ in swapped:
            slots[key] = buffer


def _remember(module: nn.Module, args: Any = ()) -> None:
    kept = vars(module).get(_ATTRIBUTE)
    if kept is not None:
        for key, buffer in _persistent(module).items():
            if key not in kept and not buffer.is_meta:
                kept[key] = buffer.detach().to("cpu", copy=True)


def _watched(model: nn.Module) -> Iterator[tuple[str, nn.Module, dict[str, Tensor]]]:
    for path, module in model.named_modules():
        if _ATTRIBUTE in vars(module):
            yield path, module, vars(module)[_ATTRIBUTE]


def _persistent(module: nn.Module) -> dict[str, Tensor]:
    return {key: tensor for table, key, tensor in own_tensors(module) if table is buffer_slots(module)}
