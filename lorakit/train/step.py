"""One training step, the same for every layout and task, made of the public building blocks."""

import math
import random
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from lorakit.ema.ema import EMA
from lorakit.ema.posthoc import PowerAverages
from lorakit.lora.layers import AdapterDropout, seed_for
from lorakit.parallel.fsdp import explaining_freed_weights
from lorakit.parallel.gradients import clip_gradients, no_sync, sync_gradients
from lorakit.parallel.model_tensors import trainable
from lorakit.parallel.scaler import GradScaler
from lorakit.parallel.shards import add_up
from lorakit.tasks.task import Examples, Prepared, Task
from lorakit.train.batches import MicroBatch, load_batch, micro_batches, pads, step_indices
from lorakit.train.build import precision_of
from lorakit.train.experiment import Experiment
from lorakit.train.optimizer import Schedule, make_optimizer
from lorakit.train.references import fill_references


class GlobalBatch(NamedTuple):
    """What a step trains on: this rank's micro-batches of some examples, and all ranks' tokens."""

    task: Task
    examples: Examples
    indices: list[int]
    parts: list[MicroBatch]
    tokens: int


@dataclass
class StepResult:
    """What a data rank did in a step."""

    #: The summed loss, and how many tokens or examples it sums.
    loss: float = 0.0
    count: float = 0.0
    tokens: int = 0
    indices: list[int] = field(default_factory=list)
    #: False if an fp16 overflow or a NaN made all ranks skip the update.
    updated: bool = True


class TrainState:
    """A model with its optimizer, loss scaler and averages, and the `step` that moves them on.

    Every rank has one, and calls `step` with the same number. The number alone decides the step's examples
    and its learning rate. The ranks meet in backward, in `sync_gradients` and in `clip_gradients`.
    """

    def __init__(
        self, experiment: Experiment, prepared: Prepared, model: nn.Module, base_digest: str
    ) -> None:
        self.experiment, self.task = experiment, prepared.task
        self.examples, self.held_out = prepared.train, prepared.eval
        self.layout = experiment.layout.resolved()
        self.last_step = experiment.last_step(len(self.examples))
        self.base_digest = base_digest
        self.model = _in_training_mode(model)
        self.optimizer = make_optimizer(experiment, trainable(model))
        self.schedule = Schedule(experiment, self.optimizer)
        self.scaler = GradScaler(enabled=precision_of(experiment) == "fp16")
        self.ema = None if experiment.ema is None else EMA(model, experiment.ema)
        self.averages = PowerAverages(model) if experiment.ema_snapshots else None
        self.seed_dropout(0)

    def seed_dropout(self, step: int) -> None:
        # Masks differ between data ranks, and agree inside a tensor group.
        torch.manual_seed(seed_for(self.experiment.seed, step, self.layout.data_rank()))

    def step(self, number: int, batch: GlobalBatch | None = None) -> StepResult:
        """Train on the experiment's batch of this number, or on the one given."""
        self.schedule.set_rates(number, self.last_step)
        self._seed_dataset(number)
        if batch is None:
            indices = step_indices(self.experiment, len(self.examples), number)
            batch = self.batch_of(self.examples, indices, self.experiment.micro_batch_size)
        fill_references(self.model, batch.task, self.experiment, batch.examples, batch.indices)
        with nullcontext() if batch.task.base_dropout else _without_base_dropout(self.model):
            result = self._accumulate_gradients(batch)
        self.scaler.unscale_(self.optimizer)
        norm = clip_gradients(self.model, max_norm=self.experiment.max_grad_norm)
        # The scaler skips an overflow itself. Without one, a NaN must not reach the weights either.
        result.updated = (self.scaler.enabled or math.isfinite(norm)) and self.scaler.step(self.optimizer)
        self.scaler.update()
        self.model.zero_grad()
        for average in (self.ema, self.averages):
            if average is not None and result.updated:
                average.update()
        return result

    def batch_of(self, examples: Examples, indices: list[int], max_rows: int | None) -> GlobalBatch:
        sizes = self.task.sizes(examples, indices)
        parts = micro_batches(indices, sizes, self.layout, max_rows, padded=pads(self.task, self.model))
        return GlobalBatch(self.task, examples, indices, parts, sum(sizes))

    def _seed_dataset(self, number: int) -> None:
        # A dataset's own randomness follows the step, so a resume repeats it.
        seed = seed_for(self.experiment.seed, number, self.layout.data_rank())
        random.seed(seed)
        np.random.seed(seed % 2**32)

    def _accumulate_gradients(self, batch: GlobalBatch) -> StepResult:
        """Leave the gradient of the step's mean loss on every rank."""
        experiment, model, task, parts = self.experiment, self.model, batch.task, batch.parts
        # The global count is known only after the forwards. Until then this keeps fp16 gradients in range.
        estimated_count = max(batch.tokens, 1)
        # Deferring FSDP2's reduction keeps whole gradients, which only adapters can afford.
        may_defer_sync = experiment.lora is not None or self.layout.shard == 1
        result, losses, counts = StepResult(), [], []
        for position, part in enumerate(parts, start=1):
            with no_sync(model) if may_defer_sync and position < len(parts) else nullcontext():
                inputs = load_batch(task, batch.examples, part.indices)
                total, count = task.loss(model, inputs, len(part.indices))
                with explaining_freed_weights():
                    self.scaler.scale(total * (part.weight / estimated_count)).backward()
            if part.weight:
                losses.append(total.detach())
                counts.append(count)
                result.tokens += part.tokens
                result.indices += part.indices
        result.loss, result.count = add_up(losses), add_up(counts)
        sync_gradients(model, count=result.count / estimated_count)
        task.after_backward()
        return result


def _in_training_mode(model: nn.Module) -> nn.Module:
    """A norm that was put in eval mode by itself was frozen on purpose, and keeps its statistics."""
    norms = [module for module in model.modules() if getattr(module, "track_running_stats", False)]
    frozen = [norm for norm in norms if model.training and not norm.training]
    model.train()
    for norm in frozen:
        norm.eval()
    return model


@contextmanager
def _without_base_dropout(model: nn.Module) -> Iterator[None]:
    """Noise would pass for a change in log-probabilities. The dropout that `LoRA` was given stays on."""
    inside = (module for child in model.children() for module in child.modules())
    switched = [module for module in inside if module.training and not isinstance(module, AdapterDropout)]
    try:
        for module in switched:
            module.training = False
        yield
    finally:
        for module in switched:
            module.training = True
