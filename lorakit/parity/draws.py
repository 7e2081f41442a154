"""Give each example the same random numbers in one process and on the ranks. Dropout is handled elsewhere.

A generator hands out numbers in order, so the noise that an example gets depends on the batch that it is in.
To remove that dependence, each row of a random tensor gets its own seed, and its values are hashed from that
seed.

In a user's loop, nothing says which example a row of noise belongs to. A first pair of runs shows which draws
the data ranks split between them. Later runs number the rows by each of the usual ways to split a batch. A
wrong guess can cause a mismatch, but never a false match.
"""

import hashlib
import math
import os
import random
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lorakit.compat.observing import Sampling
from lorakit.compat.tensors import running_node_number
from lorakit.lora.layers import seed_for
from lorakit.parallel import process

_TORCH, _LORAKIT = (f"{Path(file).parent}{os.sep}" for file in (torch.__file__, Path(__file__).parent))
_OBSERVER_CODE = (f"{_LORAKIT}parity", f"{_LORAKIT}compat{os.sep}observing")
_JUST_SEEDED = 624  # The position of a Mersenne Twister that has drawn nothing yet.


class Site(NamedTuple):
    """The line of the user's code that drew random numbers, and the bytecode offset within its function."""

    where: str
    instruction: int = 0


class Draw(NamedTuple):
    """One call of a random function."""

    shape: tuple[int, ...]
    #: A digest of the generator's state before the call.
    source: bytes
    is_replaceable: bool = False

    @property
    def rows(self) -> int:
        return self.shape[0] if self.shape else 1


#: The draws at each step and site.
DrawLog = dict[tuple[int, Site], list[Draw]]
#: Maps a step, a site and a draw to a seed for each row (None keeps the drawn values) and the draw to log.
Seeder = Callable[[int, Site, Draw], tuple[np.ndarray | None, Draw]]

#: For each step and site, the number of rows in each draw of each data rank.
Shares = dict[tuple[int, Site], list[list[int]]]


class Draws:
    """Logs random draws, except those that initialise a model, and replaces those that `seeder` seeds."""

    def __init__(self, log: DrawLog) -> None:
        self.log, self.step = log, 1
        self.seeder: Seeder = lambda step, site, draw: (None, draw)
        self._is_paused = False
        self._replaced: dict[tuple[Site, bytes], np.ndarray] = {}
        self._outside_torch = _generators_outside_torch()

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False

    def handle(self, sampling: Sampling) -> Tensor:
        if self._is_paused or (site := _calling_line()) is None:
            return sampling.draw()
        get_state, set_state = _state_of(sampling)
        before, result = get_state(), sampling.draw()
        draw = Draw(tuple(result.shape), digest(before), sampling.from_uniform is not None)
        # Recomputation restores the generator, so reuse the forward pass's seeds.
        if running_node_number() is not None:
            seeds = self._replaced.get((site, draw.source))
        else:
            seeds, logged = self.seeder(self.step, site, draw) if draw.is_replaceable else (None, draw)
            self.log.setdefault((self.step, site), []).append(logged)
        if seeds is not None and sampling.from_uniform is not None:
            self._replaced[site, draw.source] = seeds
            uniform = _uniform(seeds, draw.shape)
            result.detach().copy_(sampling.from_uniform(uniform.to(result.device)))
            # Advance the generator by one number whatever the batch size, so that later draws still match.
            set_state(before)
            torch.rand((), generator=sampling.generator, device=sampling.device)
        return result

    def note_other_generators(self, batch: Sequence[int] = ()) -> None:
        """Log draws from Python and NumPy. They can't be intercepted, but they change their generators."""
        before, self._outside_torch = self._outside_torch, _generators_outside_torch()
        for name, state in self._outside_torch.items():
            if state and state != before[name]:
                self.log.setdefault((self.step, Site(f"by {name}")), []).append(
                    Draw((), state + repr(batch).encode())
                )

    def next_step(self) -> None:
        self.note_other_generators()
        self.step += 1


@dataclass
class RowSeeder:
    """A seeder that numbers a step's rows as one process would. The one process itself has no `order`."""

    shares: Shares
    order: str | None = None
    tensor_ranks: int = 1
    _rows_drawn: Counter[tuple[int, Site]] = field(default_factory=Counter)

    def __call__(self, step: int, site: Site, draw: Draw) -> tuple[np.ndarray | None, Draw]:
        if (step, site) not in self.shares:
            return None, draw
        start = self._rows_drawn[step, site]
        self._rows_drawn[step, site] += draw.rows
        rows = self._my_rows(self.shares[step, site])[start : start + draw.rows]
        return row_seeds(rows, step, site) if len(rows) == draw.rows else None, draw

    def _my_rows(self, by_rank: list[list[int]]) -> np.ndarray:
        rank = np.concatenate([np.full(sum(rows), number) for number, rows in enumerate(by_rank)])
        if self.order is None:
            return np.arange(len(rank))
        draw = np.concatenate([np.repeat(np.arange(len(rows)), rows) for rows in by_rank])
        row = np.concatenate([np.arange(sum(rows)) for rows in by_rank])
        last_key_first = {"rank": (row, rank), "draw": (row, rank, draw), "row": (rank, row)}[self.order]
        return np.argsort(np.lexsort(last_key_first))[rank == process.rank() // self.tensor_ranks]


def differing_draws(alone: DrawLog, ranks: Sequence[DrawLog]) -> list[tuple[int, Site]]:
    """The steps and sites at which every rank draws other numbers than the one process does."""
    return [
        at
        for at in ranks[0]
        if all(at in log for log in ranks)
        and {draw for log in ranks for draw in log[at]} != set(alone.get(at, ()))
    ]


def split_draws(alone: DrawLog, data_ranks: Sequence[DrawLog]) -> Shares:
    """The differing draws that the data ranks split: their rows add up to the one process's."""
    shares = {
        at: [[draw.rows for draw in log[at]] for log in data_ranks]
        for at in differing_draws(alone, data_ranks)
        if len(data_ranks) > 1 and at in alone and all(draw.is_replaceable for draw in alone[at])
    }
    return {at: rows for at, rows in shares.items() if sum(map(sum, rows)) == sum(d.rows for d in alone[at])}


def split_orders(shares: Shares) -> list[str]:
    """The orders in which the ranks may have split a batch, without those that give the same result.

    With "rank", each rank takes consecutive rows. With "draw" and "row", the ranks take turns.
    """
    draws = [rows for by_rank in shares.values() for rows in by_rank]
    useful = {
        "rank": True,
        "draw": any(len(rows) > 1 for rows in draws),
        "row": any(max(rows) > 1 for rows in draws),
    }
    return [order for order, differs in useful.items() if differs]


def digest(state: Tensor) -> bytes:
    return hashlib.blake2b(state.numpy().tobytes(), digest_size=8).digest()


def row_seeds(rows: Any, *key: object) -> np.ndarray:
    return _splitmix64(np.asarray(rows, dtype=np.uint64) + np.uint64(seed_for(0, *key)))


def _uniform(seeds: np.ndarray, shape: tuple[int, ...]) -> Tensor:
    """Numbers strictly between 0 and 1. Padding a row doesn't change its first numbers."""
    bits = _splitmix64(seeds[:, None] + np.arange(math.prod(shape[1:]), dtype=np.uint64))
    return torch.from_numpy(((bits >> np.uint64(41)) + 0.5) / 2**23).view(shape)


def _splitmix64(x: np.ndarray) -> np.ndarray:
    x = x * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def _state_of(sampling: Sampling) -> tuple[Callable[[], Tensor], Callable[[Tensor], Any]]:
    if sampling.generator is None and sampling.device.type == "cuda":
        at = sampling.device
        return partial(torch.cuda.get_rng_state, at), partial(torch.cuda.set_rng_state, device=at)
    generator = sampling.generator or torch.default_generator
    return generator.get_state, generator.set_state


def _calling_line() -> Site | None:
    """The line that asked for this draw, or None if the draw is lorakit's own or a model's first weights."""
    frame: Any = sys._getframe(1)
    while frame is not None:
        code = frame.f_code
        initialises = code.co_name in ("__init__", "reset_parameters", "_init_weights")
        if code.co_filename == nn.init.__file__ or (
            initialises and isinstance(frame.f_locals.get("self"), nn.Module)
        ):
            return None
        if not code.co_filename.startswith((_TORCH, *_OBSERVER_CODE)):
            site = Site(f"in {code.co_name}, line {frame.f_lineno}", frame.f_lasti)
            return None if code.co_filename.startswith(_LORAKIT) else site
        frame = frame.f_back
    return None


def _generators_outside_torch() -> dict[str, bytes]:
    """A digest of each generator's state, or no bytes if it has drawn nothing since it was seeded."""
    numpy: Any = np.random.get_state()
    states = {"Python's random": random.getstate()[1], "numpy.random": (*numpy[1].tolist(), numpy[2])}
    return {
        name: b"" if state[-1] == _JUST_SEEDED else digest(torch.tensor(state, device="cpu"))
        for name, state in states.items()
    }
