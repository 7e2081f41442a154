"""The engine: a model with its optimizer and averages on one rank, and all that can be done with them."""

import math
import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from lorakit.compat.cpu_matmul import fp32_matmuls
from lorakit.compat.onednn import onednn_matmuls
from lorakit.ema.ema import EMA
from lorakit.ema.posthoc import PowerAverages
from lorakit.engine.batches import (
    GlobalBatch,
    load_batch,
    micro_batches,
    same_shape_micro_batches,
    step_indices,
)
from lorakit.engine.build import build_model, precision_of
from lorakit.engine.checkpoint import AtRest, LiveState, load_checkpoint, save_checkpoint, set_random_states
from lorakit.engine.experiment import Experiment
from lorakit.engine.model_cache import BuiltModel, StartWeights, differs_from_base_only_by_adapters, model_for
from lorakit.engine.objective import Examples, Objective, Summed, batch_loss, batch_metrics
from lorakit.engine.optimizer import Schedule, make_optimizer
from lorakit.engine.overflow import Fp16Overflow, raise_if_any_overflowed, watching_outputs
from lorakit.errors import ConfigError
from lorakit.lora.inject import without_adapters
from lorakit.lora.layers import AdapterDropout, seed_for
from lorakit.parallel import process
from lorakit.parallel.fsdp import explaining_freed_weights, staying_gathered
from lorakit.parallel.gather_rows import SplitBatchError, gathering
from lorakit.parallel.gradients import GradScaler, clip_gradients, no_sync, sync_gradients
from lorakit.parallel.model_tensors import reshard, tensors_by_name, trainable
from lorakit.parallel.randomness import own_random_state
from lorakit.parallel.shards import add_up
from lorakit.storage.checkpoints import Checkpoint, SavedWeights

#: "live", "ema", "start", "base", or weights from a checkpoint, which then replace the live ones.
WeightChoice = str | SavedWeights


@dataclass
class StepResult:
    """What one data rank did in a step."""

    #: The summed loss, and the number of tokens or examples in that sum.
    loss: float = 0.0
    count: float = 0.0
    tokens: int = 0
    indices: list[int] = field(default_factory=list)
    #: False if an fp16 overflow or a NaN made all ranks skip the update.
    updated: bool = True
    #: What the objective adds to the step's metrics.
    metrics: dict[str, float] = field(default_factory=dict)


class Engine:
    """Every rank has one, and makes the same calls on it, inside `active`.

    `lk.train`, `Trainer`, `Run` and `verify` all work through it. A step's number alone decides its examples
    and its learning rate, so a resumed run needs no state of a data loader or a scheduler.
    """

    def __init__(
        self, experiment: Experiment, objective: Objective, built: BuiltModel, examples: Examples = ()
    ) -> None:
        self.experiment, self.objective, self.examples = experiment, objective, examples
        self.built, self.model = built, _in_training_mode(built.model)
        self.layout = experiment.layout.resolved()
        #: How many steps have been taken, and how many the schedule spans.
        self.done, self.last_step = 0, experiment.last_step(len(examples))
        self.trained = trainable(self.model)
        persistent = tensors_by_name(self.model)
        self.buffer_names = [name for name, _ in self.model.named_buffers() if name in persistent]
        self.optimizer = make_optimizer(experiment, self.trained)
        self.schedule = Schedule(experiment, self.optimizer)
        self.scaler = GradScaler(enabled=precision_of(experiment) == "fp16")
        self.ema = None if experiment.ema is None else EMA(self.model, experiment.ema)
        self.averages = PowerAverages(self.model) if experiment.ema_snapshots else None
        self.seed_dropout()
        #: The state after the last good step.
        self.rest = self._before = AtRest(self)
        #: Whether the parameters, the optimizer and the averages are as that step left them.
        self.is_intact = True
        #: Whether the run left fp16 because the model overflows in it.
        self.has_overflowed = False

    @classmethod
    def to_train(
        cls,
        experiment: Experiment,
        objective: Objective,
        examples: Examples,
        take_cached: Callable[[], BuiltModel | None],
        resume: Checkpoint | None = None,
    ) -> "Engine":
        """An engine before its first step, or as a checkpoint left it."""
        made_for = resume.adapter_format if resume else None
        built = model_for(experiment, objective, None, made_for, take_cached)
        engine = cls(experiment, objective, built, examples)
        if resume is not None:
            engine.load(resume)
        return engine

    @classmethod
    def to_use(
        cls,
        experiment: Experiment,
        objective: Objective,
        weights: WeightChoice,
        take_cached: Callable[[], BuiltModel | None],
    ) -> "Engine":
        """An engine for a stored run's results. It keeps no averages, and never calls a user's optimizer."""
        made_for = weights.checkpoint.adapter_format if isinstance(weights, SavedWeights) else None
        built = model_for(experiment, objective, weights, made_for, take_cached)
        return cls(
            experiment.replace(optimizer="sgd", lr_scales=None, ema=None, ema_snapshots=None),
            objective,
            built,
        )

    def release(self) -> BuiltModel | None:
        """The model, for a later engine to use again, or None if it can't be."""
        reshard(self.model)
        self.model.zero_grad()
        return None if self.built.base_key is None else self.built

    def switch_to_fp32(self, micro_batch_size: int | None) -> None:
        """Go on in a new model in fp32, whose base is loaded again. The fp16 one is freed before that."""
        state, made_for, self.is_intact = LiveState(self), self.built.made_for, False
        del self.built, self.model, self.trained, self.optimizer, self.schedule, self.ema, self.averages
        process.return_freed_memory()
        experiment = self.experiment.replace(precision="fp32", micro_batch_size=micro_batch_size)
        self.experiment, self.has_overflowed = experiment, True  # The advice on memory needs these.
        built = BuiltModel(experiment, self.objective, made_for)
        Engine.__init__(self, experiment, self.objective, built, self.examples)
        state.restore(self)
        self.has_overflowed = True

    @contextmanager
    def active(self) -> Iterator[None]:
        """Select the kernels for this model, and go on with the random numbers where the last step ended."""
        uses_cudnn = torch.backends.cuda.cudnn_sdp_enabled()
        set_random_states(self.rest.random_states)
        # cuDNN's attention builds a plan for each new length, which takes far longer than a step.
        torch.backends.cuda.enable_cudnn_sdp(uses_cudnn and not self.objective.varies_in_length)
        try:
            precision, device = precision_of(self.experiment), process.device()
            is_fp32_on_cpu = precision == "fp32" and device.type == "cpu"
            matmuls = onednn_matmuls(self.model) if is_fp32_on_cpu else fp32_matmuls(precision, device)
            with matmuls, gathering(self.layout):
                yield
        finally:
            torch.backends.cuda.enable_cudnn_sdp(uses_cudnn)

    def step(self, batch: GlobalBatch | None = None) -> StepResult:
        """Take the next optimizer step, on the experiment's own batch or on the one given."""
        experiment, number = self.experiment, self.done + 1
        self.schedule.set_rates(number, self.last_step)
        self._seed_dataset(number)
        if batch is None:
            indices = step_indices(experiment, len(self.examples), number)
            batch = self.batch_of(self.examples, indices, experiment.micro_batch_size)
        self.built.holds = None
        with nullcontext() if batch.objective.base_dropout else _without_base_dropout(self.model):
            result = self._accumulate_gradients(batch)
        self.scaler.unscale_(self.optimizer)
        norm = clip_gradients(self.model, max_norm=experiment.max_grad_norm)
        # The scaler skips an overflow itself. Without one, a NaN must not reach the weights either.
        self.is_intact = False
        result.updated = (self.scaler.enabled or math.isfinite(norm)) and self.scaler.step(self.optimizer)
        self.scaler.update()
        self.model.zero_grad()
        for average in (self.ema, self.averages):
            if average is not None and result.updated:
                average.update()
        self.done, self._before = number, self.rest
        self.rest, self.is_intact = AtRest(self), True
        if self.scaler.enabled and not result.updated:
            try:  # A lower loss scale helps only if the forward was in range.
                raise_if_any_overflowed(not math.isfinite(result.loss) or self.scaler.get_scale() < 1)
            except Fp16Overflow:
                self.rest = self._before
                self.rest.restore(self)
                raise
        return result

    def undo_skipped_step(self) -> None:
        """Go back to before the last step, which must have made no update. A lowered loss scale stays."""
        self._before.scaler, self.rest = self.rest.scaler, self._before
        self.rest.restore(self)

    def batch_of(self, examples: Examples, indices: list[int], max_rows: int | None) -> GlobalBatch:
        """These examples for the next step, divided among the ranks in micro-batches of up to `max_rows`."""
        self.objective.prepare(self, examples, indices, training=True)
        return self._divided(examples, indices, max_rows)

    def evaluate(
        self, examples: Examples, weights: WeightChoice = "live", give_up: Callable[[], bool] = lambda: False
    ) -> dict[str, float]:
        """The metrics over all examples, each counted once, or none if the ranks agree to `give_up`."""
        experiment, objective = self.experiment, self.objective
        sizes = objective.sizes(examples, range(len(examples)))
        order = sorted(range(len(examples)), key=sizes.__getitem__)  # Similar sizes need little padding.
        objective.prepare(self, examples, order, training=False)
        sums: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))
        max_rows = experiment.micro_batch_size
        with self.inference(weights, seed=experiment.seed + self.layout.data_rank()) as model:
            for start in range(0, len(order), experiment.batch_size):
                if give_up():
                    return {}
                indices = order[start : start + experiment.batch_size]
                try:
                    measured = self._measure(model, examples, indices, max_rows)
                except SplitBatchError:  # Without gradients, a rank's whole share needs little memory.
                    measured = self._measure(model, examples, indices, max_rows := None)
                for name, summed in measured:
                    sums[name] += summed
            of_answers = objective.answer_metrics(model, examples)
        totals: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))
        for theirs in process.all_gather(dict(sums))[:: self.layout.sizes()[2]]:  # One of each tensor group.
            for name, pair in theirs.items():
                totals[name] += pair
        if self.scaler.enabled and "loss" in totals:
            raise_if_any_overflowed(not math.isfinite(totals["loss"][0]))
        means = {name: float(total / count) if count else math.nan for name, (total, count) in totals.items()}
        return objective.summarise(means) | of_answers | {"examples": len(examples)}

    def answer(
        self, inputs: Sequence[Any], options: Mapping[str, Any], seed: int = 0, weights: WeightChoice = "live"
    ) -> list[Any]:
        """What the objective generates or predicts for each input."""
        with self.inference(weights, seed=seed) as model:
            return self.objective.answer(model, inputs, **options)

    @contextmanager
    def inference(self, weights: WeightChoice = "live", *, seed: int = 0) -> Iterator[nn.Module]:
        """The model with these weights, in eval mode and without gradients. Training is left undisturbed."""
        with (
            self.using(weights) as model,
            _in_eval_mode(model),
            torch.no_grad(),
            own_random_state(seed),
            staying_gathered(model),
        ):
            yield model

    @contextmanager
    def using(self, weights: WeightChoice) -> Iterator[nn.Module]:
        """The model with these weights. If it overflows in fp16, that is raised after the block."""
        with (
            self._holding(weights) as model,
            watching_outputs(model) if self.scaler.enabled else nullcontext(),
        ):
            yield model

    @contextmanager
    def _holding(self, weights: WeightChoice) -> Iterator[nn.Module]:
        """This is the one place that chooses among the weights."""
        built, is_untrained = self.built, self.built.holds == "start"
        if weights == "start" and built.start_weights is None:  # With no starting adapter, it is the base.
            if is_untrained or differs_from_base_only_by_adapters(self.model):
                with _in_eval_mode(self.model), self._holding("base") as model:
                    yield model
                return
            # A loss may ask at every step, so the second model is built only once.
            start = StartWeights(self.model, self.experiment)
            start.shadow = StartWeights(self._second_base(), self.experiment).shadow
            built.start_weights = start
            process.return_freed_memory()
        if isinstance(weights, SavedWeights):
            built.load(weights)
            yield self.model
        elif weights == "live" or (weights == "base" and is_untrained and not self.experiment.adapter):
            yield self.model
        elif weights in ("ema", "start"):
            average = self.ema if weights == "ema" else built.start_weights
            if average is None:
                raise ConfigError(f"this run keeps no copy of its {weights!r} weights. Use weights='live'.")
            self.is_intact = False
            try:
                with average.apply():
                    yield self.model
            finally:
                self.is_intact = True
        elif differs_from_base_only_by_adapters(self.model):
            with without_adapters(self.model):
                yield self.model
        else:
            yield self._second_base()

    def save(self, run: Path, *, into: Path | None = None) -> None:
        """Write a checkpoint of the last step into the run's folder, or `into` another."""
        save_checkpoint(self, run, into)

    def load(self, checkpoint: Checkpoint) -> None:
        """Restore all that `save` wrote, from any layout."""
        load_checkpoint(self, checkpoint)
        self.rest = AtRest(self)

    def seed_dropout(self) -> None:
        # Masks differ between data ranks, and agree inside a tensor group.
        torch.manual_seed(seed_for(self.experiment.seed, self.done, self.layout.data_rank()))

    def _second_base(self) -> nn.Module:
        """Training has overwritten some of the base, so a second model loads that and shares the rest."""
        with own_random_state(self.experiment.seed):
            return build_model(
                self.experiment,
                self.objective.spec,
                base=self.built.base_tensors(),
                made_for=self.built.made_for,
                with_adapter=False,
            )

    def _divided(self, examples: Examples, indices: list[int], max_rows: int | None) -> GlobalBatch:
        objective, layout = self.objective, self.layout
        sizes = objective.sizes(examples, indices)
        if shapes := objective.shapes(examples, indices):
            parts = same_shape_micro_batches(indices, shapes, layout, max_rows)
        else:
            parts = micro_batches(indices, sizes, layout, max_rows, padded=objective.pads(self.model))
        return GlobalBatch(objective, examples, indices, parts, sum(sizes))

    def _measure(
        self, model: nn.Module, examples: Examples, indices: list[int], max_rows: int | None
    ) -> list[tuple[str, Summed]]:
        """The metrics of each of this rank's micro-batches."""
        measured, parts = [], self._divided(examples, indices, max_rows).parts
        for part in parts:
            batch = load_batch(self.objective, examples, part.indices)
            with gathering(self.layout, micro_batches=len(parts), is_dummy=not part.weight):
                found = batch_metrics(self.objective, model, batch, len(part.indices))
            measured += [(name, summed if part.weight else (0, 0)) for name, summed in found.items()]
        return measured

    def _seed_dataset(self, number: int) -> None:
        # A dataset's own randomness follows the step's number, so a resumed run repeats it.
        seed = seed_for(self.experiment.seed, number, self.layout.data_rank())
        random.seed(seed)
        np.random.seed(seed % 2**32)

    def _accumulate_gradients(self, batch: GlobalBatch) -> StepResult:
        """Leave the gradient of the step's mean loss on every rank."""
        model, objective = self.model, batch.objective
        # The global count is known only after the forwards. Until then this keeps fp16 gradients in range.
        estimated_count = max(batch.tokens, 1)
        # Deferring FSDP2's reduction keeps whole gradients in memory, which only adapters can afford.
        may_defer_sync = self.experiment.lora is not None or self.layout.shard == 1
        result, losses, counts = StepResult(), [], []
        for position, part in enumerate(batch.parts, start=1):
            with (
                no_sync(model) if may_defer_sync and position < len(batch.parts) else nullcontext(),
                gathering(self.layout, micro_batches=len(batch.parts), is_dummy=not part.weight),
            ):
                inputs = load_batch(objective, batch.examples, part.indices)
                total, count = batch_loss(objective, model, inputs, len(part.indices))
                with explaining_freed_weights():
                    self.scaler.scale(total * (part.weight / estimated_count)).backward()
            if part.weight:
                losses.append(total.detach())
                counts.append(count)
                result.tokens += part.tokens
                result.indices += part.indices
        result.loss, result.count = add_up(losses), add_up(counts)
        # A NaN loss can have a finite gradient. A count of NaN makes every rank skip that update too.
        sync_gradients(
            model, count=result.count / estimated_count if math.isfinite(result.loss) else math.nan
        )
        objective.after_backward()
        result.metrics = objective.step_metrics()
        return result


@contextmanager
def _in_eval_mode(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        yield
    finally:
        for module, training in modes.items():
            module.training = training


def _in_training_mode(model: nn.Module) -> nn.Module:
    """A norm that is in eval mode while its model isn't was frozen on purpose, and keeps its statistics."""
    norms = [module for module in model.modules() if getattr(module, "track_running_stats", False)]
    frozen_norms = [norm for norm in norms if model.training and not norm.training]
    model.train()
    for norm in frozen_norms:
        norm.eval()
    return model


@contextmanager
def _without_base_dropout(model: nn.Module) -> Iterator[None]:
    """For losses that would mistake dropout's noise for a change in the model. LoRA's dropout stays on."""
    inside = (module for child in model.children() for module in child.modules())
    switched = [module for module in inside if module.training and not isinstance(module, AdapterDropout)]
    try:
        for module in switched:
            module.training = False
        yield
    finally:
        for module in switched:
            module.training = True
