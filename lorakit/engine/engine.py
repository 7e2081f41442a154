"""One training step, the same for every layout and task, made of the public building blocks.

Using a model: held-out metrics in which each example counts once, answers and predictions.

The reference model's log-probabilities for preference pairs, each computed once.

The one model that warm ranks keep between jobs, so that the next needn't read its base again.

A `TrainState` into a checkpoint and back. It is stored whole, so any layout can resume from it.
"""

import gc
import math
import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from lorakit.compat.cpu_matmul import fp32_matmuls
from lorakit.compat.tensors import local_tensor, map_tensors
from lorakit.ema.ema import EMA
from lorakit.ema.posthoc import PowerAverages
from lorakit.engine.batches import MicroBatch, load_batch, micro_batches, pads, step_indices
from lorakit.engine.build import build_model, precision_of
from lorakit.engine.experiment import Experiment
from lorakit.engine.objective import Examples, Prepared, Task
from lorakit.engine.optimizer import Schedule, make_optimizer
from lorakit.errors import LorakitError, some
from lorakit.files import write_json, write_tensors
from lorakit.formats.peft_files import adapter_format
from lorakit.lora.inject import injection
from lorakit.lora.layers import AdapterDropout, seed_for
from lorakit.models.sources import weight_files
from lorakit.parallel import process, shards
from lorakit.parallel.fsdp import explaining_freed_weights, staying_gathered
from lorakit.parallel.gradients import GradScaler, clip_gradients, no_sync, sync_gradients
from lorakit.parallel.model_tensors import frozen, reshard, tensors_by_name, trainable
from lorakit.parallel.process import to_device
from lorakit.parallel.randomness import own_random_state
from lorakit.parallel.shards import add_up
from lorakit.parallel.spare_memory import drop_spares, spares
from lorakit.storage.checkpoints import (
    Checkpoint,
    SavedWeights,
    stored_snapshots,
    write_checkpoint,
    write_weights,
)
from lorakit.storage.digests import base_digest
from lorakit.storage.save_format import optimized_parameters, state_by_name, state_by_position
from lorakit.tasks.text.base import TextTask
from lorakit.tasks.text.preference import Preference, first_weights, pair_key


def fill_references(
    model: nn.Module, task: Task, experiment: Experiment, examples: Examples, indices: Sequence[int]
) -> None:
    """Compute those that the task lacks. Call it on every rank, with the same indices, and between steps."""
    if not isinstance(task, Preference):
        return
    by_key = {pair_key(pair): pair for pair in map(examples.__getitem__, indices)}
    missing = [(key, pair) for key, pair in by_key.items() if key not in task.references]
    if not missing:
        return
    layout = experiment.layout.resolved()
    found: dict[int, list[float]] = {}
    with torch.no_grad(), own_random_state(0), first_weights(model).apply():
        for start in range(0, len(missing), experiment.batch_size):
            keys, pairs = zip(*missing[start : start + experiment.batch_size], strict=True)
            numbers = range(len(pairs))
            for part in micro_batches(
                numbers, task.sizes(pairs, numbers), layout, experiment.micro_batch_size
            ):
                batch = task.both_answers([pairs[number] for number in part.indices])
                batch = map_tensors(lambda tensor: to_device(tensor, process.device()), batch)
                values = task.answer_logprobs(model, batch).tolist()
                if part.weight:
                    found |= zip((keys[number] for number in part.indices), values, strict=True)
    for theirs in process.all_gather(found):
        task.references |= theirs


@dataclass
class WarmModel:
    """A built model, and what it was built from.

    A job takes the kept one. If `model_key` is the same, it only loads other weights, unless the model
    `holds` them already. Otherwise it builds anew, with the old frozen tensors if `base_key` is the same.
    Between jobs it is a spare, which is dropped when other work needs the GPU.
    """

    model: nn.Module
    base_digest: str
    #: What decides the frozen weights and their slices, and what decides the rest of the model.
    base_key: Any
    model_key: Any
    #: Which weights it holds, where that is known.
    holds: Any = None


@contextmanager
def warm_model(
    experiment: Experiment,
    task: Task,
    weights: SavedWeights | Literal["first", "base"] = "first",
    resuming: Checkpoint | None = None,
) -> Iterator[WarmModel]:
    """The experiment's model with saved weights, with its `"first"` ones, or as the `"base"` alone."""
    wanted = _identity(weights, experiment)
    base_key = _base_key(experiment)
    model_key = (experiment.lora, experiment.layout, task.describe(), dist.group.WORLD)
    # A job that fails leaves its model in an unknown state, so it is kept only on success.
    if "model" in spares and (base_key is None or spares["model"].base_key != base_key):
        drop_spares()  # Two bases may not fit.
    warm: WarmModel | None = spares.pop("model", None)
    usable = False
    if warm is not None and warm.model_key == model_key:
        usable = isinstance(weights, SavedWeights) or (weights == "base" and warm.holds == wanted)
    if not all(process.all_gather(usable)) or warm is None:
        base = {}
        if warm is not None:
            base, warm = {name: local_tensor(tensor) for name, tensor in frozen(warm.model).items()}, None
            gc.collect()  # Hooks tie a model into cycles.
        checkpoint = weights.checkpoint if isinstance(weights, SavedWeights) else resuming
        made_for = checkpoint.adapter_format if checkpoint else None
        model = build_model(experiment, task, untrained=weights == "base", base=base, made_for=made_for)
        task.attach(model)
        warm = WarmModel(model, base_digest(model), base_key, model_key)
    if isinstance(weights, SavedWeights) and warm.holds != wanted:
        weights.load_into(warm.model, warm.base_digest)
    warm.holds = wanted
    task.begin(warm.model, experiment)
    with chosen_kernels(experiment, task):
        yield warm
    reshard(warm.model)
    warm.model.zero_grad()
    if base_key is not None:
        spares["model"] = warm


@contextmanager
def chosen_kernels(experiment: Experiment, task: Task) -> Iterator[None]:
    """cuDNN's attention builds a plan for each new length, which with text is nearly every step."""
    uses_cudnn = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(uses_cudnn and not isinstance(task, TextTask))
    try:
        with fp32_matmuls(precision_of(experiment), process.device()):
            yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(uses_cudnn)


def _identity(weights: SavedWeights | str, experiment: Experiment) -> Any:
    if isinstance(weights, SavedWeights):
        return weights.checkpoint.manifest(), weights.which
    return ("base", experiment.seed) if weights == "base" else None  # The first weights are about to train.


def _base_key(experiment: Experiment) -> Any:
    source = experiment.pretrained
    if source is None or experiment.weights is not None:
        return None
    files = [*weight_files(source), Path(source.name, "config.json")]
    if experiment.adapter:  # It may bring base weights of its own, such as a changed embedding.
        files += Path(experiment.adapter).expanduser().glob("adapter_*")
    stamps = [
        (file.resolve(), file.stat().st_mtime_ns, file.stat().st_size) for file in files if file.exists()
    ]
    layout = experiment.layout.resolved()
    slicing = (layout.shard, layout.tensor, layout.tensor_plan, layout.cpu_offload)
    return source, stamps, precision_of(experiment), slicing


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


@contextmanager
def inference(model: nn.Module, seed: int) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    try:
        with torch.no_grad(), own_random_state(seed), staying_gathered(model.eval()):
            yield
    finally:
        for module, training in modes.items():
            module.training = training


def evaluate(
    model: nn.Module,
    task: Task,
    experiment: Experiment,
    examples: Examples,
    *,
    give_up: Callable[[], bool] = lambda: False,
) -> dict[str, float]:
    """The metrics of all examples, the same on every rank, or none once the ranks agree to `give_up`."""
    layout = experiment.layout.resolved()
    sizes = task.sizes(examples, range(len(examples)))
    # Examples of like length waste little on padding.
    order = sorted(range(len(examples)), key=sizes.__getitem__)
    padded = pads(task, model)
    if isinstance(task, Preference):
        task = task.for_evaluation()
        fill_references(model, task, experiment, examples, order)
    sums: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))
    with inference(model, experiment.seed + layout.data_rank()):
        for start in range(0, len(order), experiment.batch_size):
            if give_up():
                return {}
            indices = order[start : start + experiment.batch_size]
            lengths = [sizes[i] for i in indices]
            for part in micro_batches(indices, lengths, layout, experiment.micro_batch_size, padded=padded):
                measured = task.measure(model, load_batch(task, examples, part.indices), len(part.indices))
                if part.weight:
                    for name, pair in measured.items():
                        sums[name] += pair
    totals: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))
    for theirs in process.all_gather(dict(sums))[:: layout.sizes()[2]]:  # One rank of each tensor group.
        for name, summed in theirs.items():
            totals[name] += summed
    means = {name: float(total / count) if count else math.nan for name, (total, count) in totals.items()}
    return task.summarise(means) | {"examples": len(examples)}


def generate(
    model: nn.Module, task: Task, prompts: Sequence[Any], seed: int, options: Mapping[str, Any]
) -> list[str]:
    with inference(model, seed):
        return task.generate(model, prompts, **options)


def predict(model: nn.Module, task: Task, texts: Sequence[Any]) -> list[Any]:
    with inference(model, seed=0):
        return task.predict(model, texts)


def save_state(state: TrainState, run: Path, step: int, *, into: Path | None = None) -> None:
    """Call it on every rank. Rank 0 writes into the run, or another folder, and a failure reaches all."""
    model = state.model
    reshard(model)
    form = adapter_format(model) if injection(model) else None
    current, parameters = tensors_by_name(model), trainable(model)
    buffers = {name: buffer for name, buffer in model.named_buffers() if name in current}
    live = _on_first_rank({name: current[name] for name in (form.keys if form else parameters | buffers)})
    averaged = _on_first_rank(state.ema.state_dict()["shadow"]) if state.ema else None
    optimizer = _optimizer_entries(state)
    groups = {
        "optimizer": _on_first_rank({key: v for key, v in optimizer.items() if isinstance(v, Tensor)}),
        "buffers": _on_first_rank(buffers),
        "random": {
            key: each for states in process.all_gather(_random_states()) for key, each in states.items()
        },
    }
    if state.averages:
        groups["averages"] = state.averages.snapshot()
    if computed := state.task.state_dict():
        groups["task"] = computed
    numbers = _numbers(state, step) | {
        "optimizer": {key: value for key, value in optimizer.items() if not isinstance(value, Tensor)},
        "snapshots": sorted(stored_snapshots(run)),
        "trainable": list(parameters),
        "adapter": asdict(form) if form else None,
    }

    def fill(draft: Path) -> None:
        if broken := [name for name in parameters if not live[name].isfinite().all()]:
            raise LorakitError(f"step {step} left NaN or infinite values in {some(broken)}. Try a lower lr.")
        write_weights(draft, form, live)
        if averaged:
            write_weights(draft / "ema", form, live | averaged)
        for group, tensors in groups.items():
            write_tensors(draft / f"{group}.safetensors", tensors)
        write_json(draft / "state.json", numbers)

    process.on_first_rank(lambda: write_checkpoint(into or run, step, fill))


def restore_state(state: TrainState, checkpoint: Checkpoint) -> None:
    numbers = checkpoint.state
    SavedWeights(checkpoint).load_into(state.model, state.base_digest)
    _restore_optimizer(state, checkpoint.tensors("optimizer") | numbers["optimizer"])
    state.schedule.held_rate = numbers["scheduler"].get("held_rate")
    state.task.load_state_dict(checkpoint.tensors("task") if checkpoint.has("task") else {})
    if numbers["scaler"]:
        state.scaler.load_state_dict(numbers["scaler"])
    if state.ema:
        averaged = checkpoint.weights("live" if numbers["ema_steps"] is None else "ema")
        shadow = {name: averaged[name] for name in numbers["trainable"]}
        state.ema.load_state_dict({"shadow": shadow, "steps": numbers["ema_steps"] or 0})
    if state.averages:
        state.averages.restore(checkpoint.tensors("averages"), numbers["average_steps"])
    if numbers["ranks"] == _ranks(state):
        stored = checkpoint.tensors("random")
        torch.set_rng_state(stored[str(process.rank())])
        if process.device().type == "cuda":
            torch.cuda.set_rng_state(stored[f"{process.rank()}/cuda"])
    else:
        state.seed_dropout(checkpoint.step)


def _numbers(state: TrainState, step: int) -> dict[str, Any]:
    experiment = state.experiment
    epoch, batch = divmod(step, math.ceil(len(state.examples) / experiment.batch_size))
    return {
        "step": step,
        "data_position": {"epoch": epoch, "batch": batch},
        "scheduler": {
            "schedule": experiment.schedule,
            "warmup": experiment.warmup,
            "steps": state.last_step,
            "peak_rates": state.schedule.peak_rates,
            "held_rate": state.schedule.held_rate,
        },
        "scaler": state.scaler.state_dict() if state.scaler.enabled else None,
        "ema_steps": state.ema.steps if state.ema else None,
        "average_steps": state.averages.steps if state.averages else None,
        "ranks": _ranks(state),
        "precision": precision_of(experiment),
        "base": state.base_digest,
        "metadata": experiment.metadata,
    }


def _parameter_names(state: TrainState) -> list[str]:
    name_of = {parameter: name for name, parameter in state.model.named_parameters()}
    return [name_of.get(parameter, "") for parameter in optimized_parameters(state.optimizer)]  # type: ignore[call-overload]


def _optimizer_entries(state: TrainState) -> dict[str, Any]:
    """Its state under `<parameter>/<entry>`, and that of its groups under `#<group>/<entry>`."""
    by_name = state_by_name(state.optimizer, _parameter_names(state))["state"]
    entries = {f"{name}/{key}": value for name, own in by_name.items() if name for key, value in own.items()}
    if callable(state.experiment.optimizer):  # Some, such as Prodigy, keep state in their parameter groups.
        entries |= {
            f"#{number}/{key}": value
            for number, group in enumerate(state.optimizer.param_groups)
            for key, value in group.items()
            if key != "lr" and isinstance(value, Tensor | int | float)
        }
    return entries


def _restore_optimizer(state: TrainState, entries: Mapping[str, Any]) -> None:
    optimizer = state.optimizer
    by_name: dict[str, dict[str, Any]] = {}
    for entry, value in entries.items():
        name, _, key = entry.rpartition("/")
        if name.startswith("#"):
            optimizer.param_groups[int(name[1:])][key] = value
        else:
            by_name.setdefault(name, {})[key] = value
    by_position = state_by_position(optimizer, _parameter_names(state), by_name)
    optimizer.load_state_dict({"state": by_position, "param_groups": optimizer.state_dict()["param_groups"]})


def _random_states() -> dict[str, Tensor]:
    on_gpu = {f"{process.rank()}/cuda": torch.cuda.get_rng_state()} if process.device().type == "cuda" else {}
    return {str(process.rank()): torch.get_rng_state()} | on_gpu


def _ranks(state: TrainState) -> list[Any]:
    return [process.device().type, *state.layout.sizes()]


def _on_first_rank(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: whole for name, whole in shards.full_tensors(tensors) if process.rank() == 0}
