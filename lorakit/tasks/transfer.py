"""Batches on their way to a GPU and back, without making the host wait for it."""

import numpy as np
import torch
from torch import Tensor

from lorakit.compat.tensors import was_written

_ORIGINAL = "_lorakit_on_host"


def to_device(values: Tensor | np.ndarray, device: torch.device) -> Tensor:
    """The copy remembers its original, for `on_host`."""
    original = torch.from_numpy(values) if isinstance(values, np.ndarray) else values
    moved = original.to(device, non_blocking=True)
    if moved is not original:
        vars(moved)[_ORIGINAL] = original
    return moved


def on_host(tensor: Tensor) -> np.ndarray:
    """A tensor's values, to read. Only one that has changed since `to_device` has to be copied back."""
    original = tensor if was_written(tensor) else vars(tensor).get(_ORIGINAL, tensor)
    return original.cpu().numpy()
