"""Random seeds. Dropout must differ between data ranks, and be the same within a tensor group."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lorakit.parallel import process
from lorakit.parallel.layout import Layout

_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout)


def seed_everything(seed: int) -> None:
    # `torch.manual_seed` also reseeds the GPUs, which a CPU process must leave alone.
    (torch.default_generator if process.device().type == "cpu" else torch).manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)


@contextmanager
def own_random_state(seed: int) -> Iterator[None]:
    """Seed Python, NumPy and torch for the block, and restore their generators afterwards."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=[process.device()] if process.device().type == "cuda" else []):
        seed_everything(seed)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


def random_state() -> Tensor:
    """The state of the generator that dropout draws from on this rank."""
    return torch.cuda.get_rng_state() if process.device().type == "cuda" else torch.get_rng_state()


def set_random_state(state: Tensor) -> None:
    (torch.cuda.set_rng_state if process.device().type == "cuda" else torch.set_rng_state)(state.cpu())


def separate_dropout(model: nn.Module, layout: Layout) -> None:
    """At the first training forward with dropout, reseed the ranks unless their seeds suit the layout."""
    model.register_forward_pre_hook(_DropoutSeeder(layout))


class _DropoutSeeder:
    """A pre-hook that runs once. It compares digests of the ranks' generators, and reseeds if needed."""

    def __init__(self, layout: Layout) -> None:
        self.layout: Layout | None = layout

    def __call__(self, model: nn.Module, args: Any) -> None:
        if self.layout is None or not (model.training and torch.is_grad_enabled()):
            return
        layout, self.layout = self.layout, None
        if layout.ranks != process.world_size() or not any(map(_has_dropout, model.modules())):
            return
        states = process.all_gather(hashlib.sha256(random_state().numpy().tobytes()).digest())
        tensor = layout.sizes()[2]
        groups = [set(states[start : start + tensor]) for start in range(0, len(states), tensor)]
        if any(len(group) > 1 for group in groups) or len(set(states)) < len(groups):
            torch.manual_seed(int.from_bytes(states[0][:7]) + layout.data_rank())


def _has_dropout(module: nn.Module) -> bool:
    if isinstance(module, _DROPOUTS):
        return module.p > 0
    rates = (vars(module).get(name) for name in ("dropout", "attention_dropout"))
    return any(isinstance(rate, float) and rate > 0 for rate in rates)
