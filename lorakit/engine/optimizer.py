"""An experiment's optimizer, and its learning rate at each step."""

import math
from collections.abc import Mapping
from fnmatch import fnmatchcase

import torch
from torch import Tensor
from torch.optim import Optimizer

from lorakit.compat.optimizers import step_on_local_shards
from lorakit.engine.experiment import Experiment
from lorakit.errors import ConfigError, nearest


def make_optimizer(experiment: Experiment, parameters: Mapping[str, Tensor]) -> Optimizer:
    if not parameters:
        raise ConfigError("the model has no trainable parameter. Give it lora=, or unfreeze some.")
    optimizer = _chosen_optimizer(experiment, parameters)
    step_on_local_shards(optimizer)
    return optimizer


def _chosen_optimizer(experiment: Experiment, parameters: Mapping[str, Tensor]) -> Optimizer:
    if callable(experiment.optimizer):
        made = experiment.optimizer(list(parameters.values()))
        if not isinstance(made, Optimizer):
            raise ConfigError(
                f"the optimizer function must return a torch optimizer, but returned {made!r:.80}."
            )
        return made
    lr, decay = experiment.lr, experiment.weight_decay
    groups = [
        {"params": members, "lr": lr * scale, "lr_scale": scale}
        for scale, members in _by_scale(parameters, experiment.lr_scales or {}).items()
    ]
    if experiment.optimizer == "adamw":
        return torch.optim.AdamW(groups, lr=lr, weight_decay=decay, fused=True)
    return torch.optim.SGD(groups, lr=lr, weight_decay=decay, foreach=True)


def _by_scale(parameters: Mapping[str, Tensor], scales: Mapping[str, float]) -> dict[float, list[Tensor]]:
    """A name's first matching pattern decides. The unscaled group comes first, since its rate is logged."""
    groups: dict[float, list[Tensor]] = {1.0: []}
    used = set()
    for name, parameter in parameters.items():
        pattern = next((pattern for pattern in scales if fnmatchcase(name, f"*{pattern}*")), None)
        groups.setdefault(1.0 if pattern is None else scales[pattern], []).append(parameter)
        used.add(pattern)
    if unused := [pattern for pattern in scales if pattern not in used]:
        words = {word for name in parameters for word in name.split(".")}
        raise ConfigError(
            f"lr_scales has {unused[0]!r}, which matches no trainable parameter that an earlier pattern "
            f"hasn't taken. Nearest: {nearest(unused[0], sorted(words))}."
        )
    return {scale: members for scale, members in groups.items() if members}


class Schedule:
    """Sets the optimizer's rates from a step's number. A `held_rate` from a Trainer replaces the schedule."""

    def __init__(self, experiment: Experiment, optimizer: Optimizer) -> None:
        self.held_rate: float | None = None
        self._experiment, self._optimizer = experiment, optimizer
        rates = [group["lr"] for group in optimizer.param_groups]
        self.peak_rates = [None if lr is None else float(lr) for lr in rates]

    def set_rates(self, step: int, last_step: int) -> None:
        for group, peak in zip(self._optimizer.param_groups, self.peak_rates, strict=True):
            if peak is None:  # Adafactor may set its own.
                continue
            if self.held_rate is None:
                group["lr"] = peak * rate(self._experiment, step, last_step)
            else:  # The groups of a user's optimizer keep their proportions.
                first = self.peak_rates[0]
                group["lr"] = self.held_rate * group.get("lr_scale", peak / first if first else 1)


def rate(experiment: Experiment, step: int, last_step: int) -> float:
    """The share of the peak learning rate. It is never zero, and stays constant after the last step."""
    warmup = experiment.warmup_steps(last_step)
    if step <= warmup:
        return step / warmup
    progress = max(min(step, last_step) - 1 - warmup, 0) / max(last_step - warmup, 1)
    shares = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return shares[experiment.schedule]
