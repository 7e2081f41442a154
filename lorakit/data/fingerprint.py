"""A digest of a user's own dataset."""

import hashlib
import random
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lorakit.tasks.task import Examples


def dataset_fingerprint(dataset: Examples, seed: int) -> str:
    """A hash of the length and a few examples; of the length alone if they differ from read to read."""
    indices = sorted(set(np.linspace(0, len(dataset) - 1, 16).astype(int).tolist()))

    def read() -> list[Any]:
        states = random.getstate(), np.random.get_state()
        try:
            with torch.random.fork_rng(devices=[]):
                random.seed(seed)
                np.random.seed(seed % 2**32)
                torch.default_generator.manual_seed(seed)
                return [_summary(dataset[index]) for index in indices]
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])

    examples = read()
    stable = all(read() == examples for _ in range(2))
    return hashlib.sha256(repr((len(dataset), examples if stable else None)).encode()).hexdigest()


def _summary(value: Any) -> Any:
    if isinstance(value, Tensor):
        value = value.detach().cpu()
        value = (value.double() if value.is_floating_point() else value).to_dense().numpy()
    if isinstance(value, np.ndarray):
        content = value.tolist() if value.dtype == object else hashlib.sha256(value.tobytes()).hexdigest()
        return value.shape, _summary(content)
    if isinstance(value, Mapping):
        return [(str(key), _summary(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return [_summary(item) for item in value]
    # Another object's repr may hold its address.
    return repr(value) if isinstance(value, str | bytes | int | float | np.generic) else type(value).__name__
