"""What `verify` runs on one process and on the ranks."""

import copy
import math
import random
from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from lorakit.data.prepare import Prepared
from lorakit.engine.batches import step_indices
from lorakit.engine.engine import Engine
from lorakit.engine.experiment import Experiment
from lorakit.engine.objective import UserFunctions, batch_loss
from lorakit.files import diverting_writes
from lorakit.lora.layers import seed_for
from lorakit.parallel import process
from lorakit.parallel.gradients import GradScaler
from lorakit.parallel.randomness import own_random_state, seed_everything
from lorakit.parity.draws import Draw, Seeder, Site, row_seeds
from lorakit.parity.observer import Observer
from lorakit.parity.trace import Guide, Trace
from lorakit.ranks.rank_state import RankState, takes_rank_state

# At the usual scale the first steps overflow, and not the same ones in every layout.
_LOSS_SCALE = 2.0**8


def observe_function(
    fn: Callable[..., Any],
    args: tuple[Any, ...],
    steps: int,
    guide: Guide | None,
    seeder: Seeder | None,
    scratch: Path,
) -> Trace:
    """The observer changes the weights, so what `fn` saves goes to `scratch` instead of the user's files."""
    # Unseeded, real ranks all draw different numbers. Rank 0 draws what the one process does.
    seed_everything(process.rank())
    with diverting_writes(scratch), Observer(steps, guide).watching() as observer:
        observer.draws.seeder = seeder or observer.draws.seeder
        fn(*args)
    return observer.trace


@takes_rank_state
def observe_experiment(
    state: RankState,
    experiment: Experiment,
    prepared: Prepared,
    steps: int,
    guide: Guide | None,
    regroup: bool = False,
) -> Trace:
    """With `regroup`, micro-batches put other examples together than the ranks of a layout would."""
    prepared.precompute(experiment, state.take_cache)
    with Observer(steps, guide).watching(compiles=experiment.compile) as observer:
        engine = Engine.to_train(experiment, prepared.task.objective, prepared.train, state.take_cache)
        engine.last_step = max(engine.last_step, steps)
        engine.scaler = GradScaler(init_scale=_LOSS_SCALE, enabled=engine.scaler.enabled)
        observer.models.notice(engine.model)
        observer.draws.note_other_generators()
        observer.draws.log.clear()  # Both sides built the model from one seed.
        examples = _SeededExamples(engine, observer)
        with engine.active():
            for number in range(1, steps + 1):
                examples.begin_step(number, regroup)
                done = engine.step()
                if done.updated:
                    seen = observer.trace.steps[observer.trace.taken]
                    seen.indices, seen.loss, seen.count = (
                        list(done.indices),
                        float(done.loss),
                        float(done.count),
                    )
    state.cache = engine.release()
    return observer.trace


class _SeededExamples:
    """Replaces an engine's examples and wraps its objective, so that draws depend on the example alone.

    The dataset reads each example under a seed of its own. In `collate` and `loss`, a draw with a row for
    each example takes each row from that example's seed, and any other draw is the same for all batches.
    """

    def __init__(self, engine: Engine, observer: Observer) -> None:
        self._experiment, self._examples, self._objective = (
            engine.experiment,
            engine.examples,
            engine.objective,
        )
        self._draws, self._models = observer.draws, observer.models
        self._step, self._draws_made = 0, 0
        self._swaps: dict[int, int] = {}
        self._read: list[int] = []
        self._collated: deque[list[int]] = deque()
        engine.examples, engine.objective = self, copy.copy(engine.objective)
        vars(engine.objective).update(collate=self._collate, user=UserFunctions(self._loss))
        vars(engine.objective).update(
            {name: getattr(self._objective, name) for name in ("prepare", "pads", "shapes")}
        )

    def begin_step(self, number: int, regroup: bool) -> None:
        self._step, self._swaps = number, {}
        if regroup:
            # The ranks take runs of the batch, and even out their tokens. This does the opposite of both.
            indices = step_indices(self._experiment, len(self), number)
            parts = math.ceil(len(indices) / int(self._experiment.micro_batch_size or 1))
            sizes = dict(zip(indices, self._objective.sizes(self, indices), strict=True))
            mixed = [index for start in range(parts) for index in indices[start::parts]]
            self._swaps = dict(zip(indices, sorted(mixed, key=sizes.__getitem__), strict=True))

    def __len__(self) -> int:
        return len(self._examples)

    def __getitem__(self, index: int) -> Any:
        self._read.append(index := self._swaps.get(index, index))
        with self._draws.paused(), own_random_state(seed_for(self._experiment.seed, self._step, index)):
            return self._examples[index]

    def _collate(self, examples: list[Any]) -> Any:
        self._collated.append(self._read[-len(examples) :])
        return self._seeded("collate", self._collated[-1], partial(self._objective.collate, examples))

    def _loss(self, model: Any, batch: Any) -> Any:
        indices = self._collated.popleft()
        return self._seeded("loss", indices, partial(batch_loss, self._objective, model, batch, len(indices)))

    def _seeded(self, phase: str, indices: list[int], action: Callable[[], Any]) -> Any:
        random.seed(seed := seed_for(self._experiment.seed, self._step, phase))
        np.random.seed(seed % 2**32)
        self._draws.seeder, self._draws_made = partial(self._seeds, seed, indices), 0
        result = action()
        # Those two generators give every batch the same numbers, whichever examples it has.
        self._draws.note_other_generators(indices)
        return result

    def _seeds(self, seed: int, indices: list[int], step: int, site: Site, draw: Draw) -> tuple[Any, Draw]:
        self._draws_made += 1
        fits, per_example = draw.shape[:1] == (len(indices),), self._models.guide.per_example
        if fits and self._models.is_reference:
            per_example.add(site)
        if fits and site in per_example:
            return row_seeds(indices, seed, self._draws_made), Draw((), b"")
        return row_seeds(range(draw.rows), seed, self._draws_made), Draw(draw.shape, b"")
