"""An engine's state into a checkpoint and back. Tensors are stored whole, so any layout can resume."""

import math
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from lorakit.compat.tensors import local_tensor
from lorakit.engine.build import precision_of
from lorakit.engine.experiment import Experiment
from lorakit.errors import LorakitError, some
from lorakit.files import write_json, write_tensors
from lorakit.formats.peft_format import adapter_format
from lorakit.lora.inject import injection, remember_buffers
from lorakit.parallel import process, shards
from lorakit.parallel.model_tensors import reshard, tensors_by_name, trainable
from lorakit.storage.checkpoints import (
    Checkpoint,
    SavedWeights,
    stored_snapshots,
    write_checkpoint,
    write_weights,
)
from lorakit.storage.save_format import optimized_parameters, state_by_name, state_by_position

if TYPE_CHECKING:
    from lorakit.engine.engine import Engine


#: Tensors by name, in groups such as "live", "ema" and "optimizer".
Groups = dict[str, dict[str, Tensor]]


def save_checkpoint(engine: "Engine", run: Path, into: Path | None) -> None:
    """Call it on every rank. Rank 0 writes into the run or `into` another folder. A failure reaches all."""
    reshard(engine.model)
    groups = {
        name: _gathered(tensors) for name, tensors in local_state(engine, saved_parameters(engine)).items()
    }
    for theirs in process.all_gather(engine.rest.random_states):
        groups.setdefault("random", {}).update(theirs)
    process.on_first_rank(lambda: write_state(engine, groups, run, into))


def saved_parameters(engine: "Engine") -> dict[str, Tensor]:
    """Those that train, and any frozen ones that the adapter's files hold."""
    model = engine.model
    names = adapter_format(model).keys if injection(model) else trainable(model)
    return {
        name: each
        for name, each in tensors_by_name(model).items()
        if name in names and name not in engine.rest.buffers
    }


def local_state(engine: "Engine", parameters: dict[str, Tensor]) -> Groups:
    """This rank's part of the state after the last step. It uses no collective, nor the model."""
    optimizer = _optimizer_entries(engine)
    groups = {
        "live": parameters,
        "buffers": engine.rest.buffers,
        "optimizer": {key: value for key, value in optimizer.items() if isinstance(value, Tensor)},
    }
    if engine.ema:
        groups["ema"] = {
            name: shards.like(engine.trained[name], part) for name, part in engine.ema.shadow.items()
        }
    if engine.averages:
        groups["averages"] = {
            f"{width}/{name}": shards.like(engine.trained[name], part)
            for width, average in engine.averages.by_width.items()
            for name, part in average.shadow.items()
        }
    return groups


def write_state(engine: "Engine", groups: Groups, run: Path, into: Path | None) -> None:
    """Write a checkpoint from the whole tensors of `local_state`, and all ranks' "random" states."""
    form = adapter_format(engine.model) if injection(engine.model) else None
    live, averaged = groups.pop("live") | groups["buffers"], groups.pop("ema", None)
    if broken := [name for name in engine.trained if not live[name].isfinite().all()]:
        raise LorakitError(
            f"step {engine.done} left NaN or infinite values in {some(broken)}. Try a lower lr."
        )
    if computed := engine.objective.state_dict():
        groups["task"] = computed
    numbers = _numbers(engine) | {
        "optimizer": {
            key: value for key, value in _optimizer_entries(engine).items() if not isinstance(value, Tensor)
        },
        "snapshots": sorted(stored_snapshots(run)),
        "trainable": list(engine.trained),
        "adapter": asdict(form) if form else None,
    }

    def fill(draft: Path) -> None:
        write_weights(draft, form, live)
        if averaged:
            write_weights(draft / "ema", form, live | averaged)
        for group, tensors in groups.items():
            write_tensors(draft / f"{group}.safetensors", tensors)
        write_json(draft / "state.json", numbers)

    write_checkpoint(into or run, engine.done, fill)


def in_saved_precision(experiment: Experiment, checkpoint: Checkpoint | None) -> Experiment:
    """A run keeps the precision that `"auto"` meant where it began, and stays in fp32 after an overflow."""
    state = checkpoint.state if checkpoint else {}
    follows = experiment.precision == "auto" or (experiment.precision == "fp16" and state.get("overflowed"))
    return experiment.replace(precision=state["precision"]) if state and follows else experiment


def load_checkpoint(engine: "Engine", checkpoint: Checkpoint) -> None:
    numbers = checkpoint.state
    engine.built.load(SavedWeights(checkpoint))
    engine.done = checkpoint.step
    engine.has_overflowed = numbers.get("overflowed", False) and precision_of(engine.experiment) == "fp32"
    _restore_optimizer(engine, checkpoint.tensors("optimizer") | numbers["optimizer"])
    engine.schedule.held_rate = numbers["scheduler"].get("held_rate")
    if checkpoint.has("task"):
        engine.objective.load_state_dict(checkpoint.tensors("task"))
    if numbers["scaler"]:
        engine.scaler.load_state_dict(numbers["scaler"])
    if engine.ema:
        averaged = checkpoint.weights("live" if numbers["ema_steps"] is None else "ema")
        shadow = {name: averaged[name] for name in numbers["trainable"]}
        engine.ema.load_state_dict({"shadow": shadow, "steps": numbers["ema_steps"] or 0})
    if engine.averages:
        engine.averages.restore(checkpoint.tensors("averages"), numbers["average_steps"])
    if numbers["ranks"] == _ranks(engine):
        set_random_states(checkpoint.tensors("random"))
    else:
        engine.seed_dropout()


class AtRest:
    """A copy of what a step changes before its update, so that a step that fails can be undone."""

    def __init__(self, engine: "Engine") -> None:
        self.done, self.scaler = engine.done, engine.scaler.state_dict()
        self.random_states = {str(process.rank()): torch.get_rng_state()}
        if process.device().type == "cuda":
            self.random_states[f"{process.rank()}/cuda"] = torch.cuda.get_rng_state()
        self.buffers = {name: engine.model.get_buffer(name).clone() for name in engine.buffer_names}

    @torch.no_grad()
    def restore(self, engine: "Engine") -> None:
        engine.done = self.done
        engine.scaler.load_state_dict(self.scaler)
        set_random_states(self.random_states)
        for name, value in self.buffers.items():
            engine.model.get_buffer(name).data = value.clone()


class LiveState:
    """An engine's state without its model, to move into another engine with the same layout.

    It holds this rank's shards, and copies and sends nothing.
    """

    def __init__(self, engine: "Engine") -> None:
        reshard(engine.model)
        weights = {name: local_tensor(each).detach() for name, each in saved_parameters(engine).items()}
        self._tensors, self._optimizer = local_state(engine, weights), engine.optimizer.state_dict()
        self._rest, self._last_step = engine.rest, engine.last_step
        self._held_rate = engine.schedule.held_rate
        self._updates = [average.steps if average else 0 for average in (engine.ema, engine.averages)]
        self._holds, start = engine.built.holds, engine.built.start_weights
        self._start = start.shadow if start else None

    @torch.no_grad()
    def restore(self, engine: "Engine") -> None:
        tensors, built = tensors_by_name(engine.model), engine.built
        remember_buffers(engine.model)
        for name, part in self._tensors["live"].items():
            local_tensor(tensors[name]).copy_(part)
        engine.optimizer.load_state_dict(self._optimizer)
        if engine.ema:
            engine.ema.load_state_dict({"shadow": self._tensors["ema"], "steps": self._updates[0]})
        if engine.averages:
            engine.averages.restore(self._tensors["averages"], self._updates[1])
        if built.start_weights and self._start:
            built.start_weights.shadow = self._start
        built.holds, engine.last_step = self._holds, self._last_step
        engine.schedule.held_rate = self._held_rate
        self._rest.restore(engine)
        engine.rest = AtRest(engine)


def set_random_states(states: Mapping[str, Tensor]) -> None:
    torch.set_rng_state(states[str(process.rank())])
    if process.device().type == "cuda":
        torch.cuda.set_rng_state(states[f"{process.rank()}/cuda"])


def _numbers(engine: "Engine") -> dict[str, Any]:
    experiment, step = engine.experiment, engine.done
    epoch, batch = divmod(step, math.ceil(len(engine.examples) / experiment.batch_size))
    return {
        "step": step,
        "data_position": {"epoch": epoch, "batch": batch},
        "scheduler": {
            "schedule": experiment.schedule,
            "warmup": experiment.warmup,
            "steps": engine.last_step,
            "peak_rates": engine.schedule.peak_rates,
            "held_rate": engine.schedule.held_rate,
        },
        "scaler": engine.scaler.state_dict() if engine.scaler.enabled else None,
        "ema_steps": engine.ema.steps if engine.ema else None,
        "average_steps": engine.averages.steps if engine.averages else None,
        "ranks": _ranks(engine),
        "precision": precision_of(experiment),
        "overflowed": engine.has_overflowed,
        "base": engine.built.base_digest,
        "metadata": experiment.metadata,
    }


def _parameter_names(engine: "Engine") -> list[str]:
    name_of = {parameter: name for name, parameter in engine.trained.items()}
    return [name_of.get(parameter, "") for parameter in optimized_parameters(engine.optimizer)]  # type: ignore[call-overload]


def _optimizer_entries(engine: "Engine") -> dict[str, Any]:
    """The optimizer's state under `<parameter>/<entry>`, and that of its groups under `#<group>/<entry>`."""
    by_name = state_by_name(engine.optimizer, _parameter_names(engine))["state"]
    entries = {f"{name}/{key}": value for name, own in by_name.items() if name for key, value in own.items()}
    if callable(engine.experiment.optimizer):  # Some, such as Prodigy, keep state in their parameter groups.
        entries |= {
            f"#{number}/{key}": value
            for number, group in enumerate(engine.optimizer.param_groups)
            for key, value in group.items()
            if key != "lr" and isinstance(value, Tensor | int | float)
        }
    return entries


def _restore_optimizer(engine: "Engine", entries: Mapping[str, Any]) -> None:
    optimizer = engine.optimizer
    by_name: dict[str, dict[str, Any]] = {}
    for entry, value in entries.items():
        name, _, key = entry.rpartition("/")
        if name.startswith("#"):
            optimizer.param_groups[int(name[1:])][key] = value
        else:
            by_name.setdefault(name, {})[key] = value
    by_position = state_by_position(optimizer, _parameter_names(engine), by_name)
    optimizer.load_state_dict({"state": by_position, "param_groups": optimizer.state_dict()["param_groups"]})


def _ranks(engine: "Engine") -> list[Any]:
    return [process.device().type, *engine.layout.sizes()]


def _gathered(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: whole for name, whole in shards.full_tensors(tensors) if process.rank() == 0}
