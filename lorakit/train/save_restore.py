"""A trainer's state into a checkpoint and back. It is stored whole, so any layout can resume from it."""

import math
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lorakit.checkpoint.run_checkpoint import Checkpoint, write_checkpoint, write_weights
from lorakit.errors import CheckpointError, ConfigError, LorakitError, some
from lorakit.files import write_json, write_tensors
from lorakit.lora.inject import injection
from lorakit.lora.peft_files import adapter_format
from lorakit.parallel import process, shards
from lorakit.parallel.state import reshard
from lorakit.train.build import precision_of, trainable
from lorakit.train.step import Trainer


def save_trainer(trainer: Trainer, run: Path, step: int, fingerprint: str) -> None:
    """Call it on every rank. Rank 0 writes, and a failure reaches all."""
    model, experiment = trainer.model, trainer.experiment
    reshard(model)
    form = adapter_format(model) if injection(model) else None
    current, parameters = model.state_dict(), trainable(model)
    buffers = {name: buffer for name, buffer in model.named_buffers() if name in current}
    live = _on_first_rank({name: current[name] for name in (form.keys if form else parameters | buffers)})
    averaged = trainer.ema and _on_first_rank(trainer.ema.state_dict()["shadow"])
    moments = {
        f"{name}/{key}": value
        for name, parameter in parameters.items()
        for key, value in trainer.optimizer.state.get(parameter, {}).items()
    }
    if callable(experiment.optimizer):  # Some, such as Prodigy, keep state in their parameter groups.
        moments |= {
            f"#{number}/{key}": value
            for number, group in enumerate(trainer.optimizer.param_groups)
            for key, value in group.items()
            if key != "lr" and isinstance(value, Tensor | int | float)
        }
    groups = {
        "optimizer": _on_first_rank({key: v for key, v in moments.items() if isinstance(v, Tensor)}),
        "buffers": _on_first_rank(buffers),
        "random": {
            key: state for states in process.gather(_random_states()) for key, state in states.items()
        },
    }
    if trainer.averages:
        groups["averages"] = trainer.averages.snapshot()
    epoch, batch = divmod(step, math.ceil(len(trainer.examples) / experiment.batch_size))
    state = {
        "step": step,
        "data_position": {"epoch": epoch, "batch": batch},
        "scheduler": {
            "schedule": experiment.schedule,
            "warmup": experiment.warmup,
            "steps": trainer.last_step,
            "peak_rates": trainer.peak_rates,
        },
        "optimizer": {key: value for key, value in moments.items() if not isinstance(value, Tensor)},
        "scaler": trainer.scaler.state_dict() if trainer.scaler.enabled else None,
        "ema_steps": trainer.ema.steps if trainer.ema else None,
        "average_steps": trainer.averages.steps if trainer.averages else None,
        "ranks": _ranks(trainer),
        "precision": precision_of(experiment),
        "base": fingerprint,
        "trainable": list(parameters),
        "adapter": asdict(form) if form else None,
        "metadata": experiment.metadata,
    }

    def fill(draft: Path) -> None:
        if broken := [name for name in parameters if not live[name].isfinite().all()]:
            raise LorakitError(f"step {step} left NaN or infinite values in {some(broken)}. Try a lower lr.")
        write_weights(draft, form, live)
        if averaged:
            write_weights(draft / "ema", form, live | averaged)
        for group, tensors in groups.items():
            write_tensors(draft / f"{group}.safetensors", tensors)
        write_json(draft / "state.json", state)

    process.on_first_rank(lambda: write_checkpoint(run, step, fill, experiment.keep))


def restore_trainer(trainer: Trainer, checkpoint: Checkpoint, fingerprint: str) -> None:
    state, model = checkpoint.state, trainer.model
    require_same_model(model, checkpoint, fingerprint)
    live = checkpoint.weights()
    set_weights(model, checkpoint.tensors("buffers") | live)
    _restore_optimizer(trainer, checkpoint.tensors("optimizer") | state["optimizer"])
    if state["scaler"]:
        trainer.scaler.load_state_dict(state["scaler"])
    if trainer.ema:
        averaged = live if state["ema_steps"] is None else checkpoint.weights("ema")
        shadow = {name: averaged[name] for name in state["trainable"]}
        trainer.ema.load_state_dict({"shadow": shadow, "steps": state["ema_steps"] or 0})
    if trainer.averages:
        trainer.averages.restore(checkpoint.tensors("averages"), state["average_steps"])
    if state["ranks"] == _ranks(trainer):
        stored = checkpoint.tensors("random")
        torch.set_rng_state(stored[str(process.rank())])
        if process.device().type == "cuda":
            torch.cuda.set_rng_state(stored[f"{process.rank()}/cuda"])
    else:
        trainer.seed_dropout(checkpoint.step)


def require_same_model(model: nn.Module, checkpoint: Checkpoint, fingerprint: str) -> None:
    stored, mine = checkpoint.weights(), trainable(model)
    if differing := sorted(mine.keys() ^ set(checkpoint.state["trainable"])):
        raise ConfigError(
            f"the adapters have changed since {checkpoint.path}: only one side has {some(differing)}."
        )
    for name, parameter in mine.items():
        if parameter.shape != stored[name].shape:
            raise ConfigError(
                f"the adapter's shape has changed: {name} is {tuple(stored[name].shape)} in "
                f"{checkpoint.path} and {tuple(parameter.shape)} now. Use the settings of that run."
            )
    if (form := checkpoint.adapter_format) is not None:
        config = adapter_format(model).config
        for option in ("lora_alpha", "alpha_pattern", "use_rslora"):
            if config[option] != form.config[option]:
                raise ConfigError(
                    f"the scale has changed: {option} is {form.config[option]} in {checkpoint.path} "
                    f"and {config[option]} now. Use the settings of that run."
                )
    if fingerprint != checkpoint.state["base"]:
        raise ConfigError(
            f"the base model has changed: its frozen weights aren't those that {checkpoint.path} was "
            "trained on. Use the model, revision and precision that run.json records, or start a new run."
        )


def set_weights(model: nn.Module, wholes: Mapping[str, Tensor]) -> None:
    reshard(model)
    current = model.state_dict()
    if unknown := [name for name in wholes if name not in current]:
        raise CheckpointError(f"the model has no place for the checkpoint's {some(unknown)}.")
    for name, whole in wholes.items():
        shards.fill(current[name], whole)


def _restore_optimizer(trainer: Trainer, stored: Mapping[str, Any]) -> None:
    parameters, optimizer = trainable(trainer.model), trainer.optimizer
    position = {p: i for i, p in enumerate(p for group in optimizer.param_groups for p in group["params"])}
    states: dict[int, dict[str, Any]] = {}
    for key, value in stored.items():
        name, _, entry = key.rpartition("/")
        if name.startswith("#"):
            optimizer.param_groups[int(name[1:])][entry] = value
            continue
        parameter = parameters[name]
        if isinstance(value, Tensor) and value.shape == parameter.shape and entry != "step":
            value = shards.like(parameter, value[shards.region(parameter)].to(parameter.device, copy=True))
        elif isinstance(value, Tensor):
            value = value.clone()
        states.setdefault(position[parameter], {})[entry] = value
    optimizer.load_state_dict({"state": states, "param_groups": optimizer.state_dict()["param_groups"]})


def _random_states() -> dict[str, Tensor]:
    on_gpu = {f"{process.rank()}/cuda": torch.cuda.get_rng_state()} if process.device().type == "cuda" else {}
    return {str(process.rank()): torch.get_rng_state()} | on_gpu


def _ranks(trainer: Trainer) -> list[Any]:
    return [process.device().type, *trainer.layout.sizes()]


def _on_first_rank(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: whole for name, whole in shards.wholes(tensors) if process.rank() == 0}
