"""A `TrainState` into a checkpoint and back. It is stored whole, so any layout can resume from it."""

import math
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lorakit.checkpoint.optimizer import optimized_parameters, state_by_name, state_by_position
from lorakit.checkpoint.run_checkpoint import Checkpoint, write_checkpoint, write_weights
from lorakit.checkpoint.saved_weights import SavedWeights
from lorakit.checkpoint.snapshots import stored_snapshots
from lorakit.errors import LorakitError, some
from lorakit.files import write_json, write_tensors
from lorakit.lora.inject import injection
from lorakit.lora.names import tensors_by_name
from lorakit.lora.peft_files import adapter_format
from lorakit.parallel import process, shards
from lorakit.parallel.model_tensors import reshard, trainable
from lorakit.train.build import precision_of
from lorakit.train.step import TrainState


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
