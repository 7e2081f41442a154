"""One training step, the same for every layout and task, made of the public building blocks."""

import math
import random
from contextlib import nullcontext
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from lorakit.ema.ema import EMA
from lorakit.ema.posthoc import PowerAverages
from lorakit.errors import ConfigError
from lorakit.lora.layers import seed_for
from lorakit.parallel.fsdp import explaining_freed_weights
from lorakit.parallel.gradients import clip_gradients, no_sync, sync_gradients
from lorakit.parallel.model_tensors import trainable
from lorakit.parallel.scaler import GradScaler
from lorakit.tasks.task import Prepared
from lorakit.train.batches import load_batch, micro_batches, step_indices
from lorakit.train.build import precision_of
from lorakit.train.experiment import Experiment


@dataclass
class StepResult:
    """What a data rank did in a step."""

    #: The summed loss, and how many tokens or examples it sums.
    loss: float = 0.0
    count: float = 0.0
    tokens: int = 0
    indices: list[int] = field(default_factory=list)
    #: False if an fp16 overflow made all ranks skip the update.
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
        self.optimizer = _optimizer(experiment, list(trainable(model).values()))
        rates = [group["lr"] for group in self.optimizer.param_groups]
        self.peak_rates = [None if lr is None else float(lr) for lr in rates]
        self.scaler = GradScaler(enabled=precision_of(experiment) == "fp16")
        self.ema = None if experiment.ema is None else EMA(model, experiment.ema)
        self.averages = PowerAverages(model) if experiment.ema_snapshots else None
        self.seed_dropout(0)

    def seed_dropout(self, step: int) -> None:
        # Masks differ between data ranks, and agree inside a tensor group.
        torch.manual_seed(seed_for(self.experiment.seed, step, self.layout.data_rank()))

    def step(self, number: int) -> StepResult:
        self._set_rates(number)
        self._seed_dataset(number)
        result = self._accumulate_gradients(number)
        self.scaler.unscale_(self.optimizer)
        clip_gradients(self.model, max_norm=self.experiment.max_grad_norm)
        result.updated = self.scaler.step(self.optimizer)
        self.scaler.update()
        self.model.zero_grad()
        for average in (self.ema, self.averages):
            if average is not None and result.updated:
                average.update()
        return result

    def _set_rates(self, number: int) -> None:
        for group, peak in zip(self.optimizer.param_groups, self.peak_rates, strict=True):
            if peak is not None:  # Adafactor may set its own.
                group["lr"] = peak * rate(self.experiment, number, self.last_step)

    def _seed_dataset(self, number: int) -> None:
        # A dataset's own randomness follows the step, so a resume repeats it.
        seed = seed_for(self.experiment.seed, number, self.layout.data_rank())
        random.seed(seed)
        np.random.seed(seed % 2**32)

    def _accumulate_gradients(self, number: int) -> StepResult:
        """Leave the gradient of the step's mean loss on every rank."""
        experiment, model = self.experiment, self.model
        indices = step_indices(experiment, len(self.examples), number)
        sizes = self.task.sizes(self.examples, indices)
        parts = micro_batches(indices, sizes, self.layout, experiment.micro_batch_size)
        # The global count is known only after the forwards. Until then this keeps fp16 gradients in range.
        estimated_count = max(sum(sizes), 1)
        # Deferring FSDP2's reduction keeps whole gradients, which only adapters can afford.
        may_defer_sync = experiment.lora is not None or self.layout.shard == 1
        result = StepResult()
        for position, part in enumerate(parts, start=1):
            with no_sync(model) if may_defer_sync and position < len(parts) else nullcontext():
                batch = load_batch(self.task, self.examples, part.indices)
                total, count = self.task.loss(model, batch, len(part.indices))
                with explaining_freed_weights():
                    self.scaler.scale(total * (part.weight / estimated_count)).backward()
            if part.weight:
                result.loss += total.item()
                result.count += float(count)
                result.tokens += part.tokens
                result.indices += part.indices
        sync_gradients(model, count=result.count / estimated_count)
        return result


def rate(experiment: Experiment, step: int, last_step: int) -> float:
    """The share of the peak learning rate. No step gets zero: decay would reach it after the last."""
    if step <= experiment.warmup:
        return step / experiment.warmup
    progress = (step - 1 - experiment.warmup) / max(last_step - experiment.warmup, 1)
    shares = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return shares[experiment.schedule]


def _in_training_mode(model: nn.Module) -> nn.Module:
    """A norm that was put in eval mode by itself was frozen on purpose, and keeps its statistics."""
    norms = [module for module in model.modules() if getattr(module, "track_running_stats", False)]
    frozen = [norm for norm in norms if model.training and not norm.training]
    model.train()
    for norm in frozen:
        norm.eval()
    return model


def _optimizer(experiment: Experiment, parameters: list[torch.Tensor]) -> Optimizer:
    if not parameters:
        raise ConfigError("the model has no trainable parameter. Give it lora=, or unfreeze some.")
    lr, decay = experiment.lr, experiment.weight_decay
    if experiment.optimizer == "adamw":
        return torch.optim.AdamW(parameters, lr=lr, weight_decay=decay, fused=True)
    if isinstance(experiment.optimizer, str):
        return torch.optim.SGD(parameters, lr=lr, weight_decay=decay, foreach=True)
    made = experiment.optimizer(parameters)
    if not isinstance(made, Optimizer):
        raise ConfigError(f"the optimizer function must return a torch optimizer, but returned {made!r:.80}.")
    return made
