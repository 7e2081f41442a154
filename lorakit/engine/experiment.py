"""An experiment: everything that decides a run's result."""

import dataclasses
import json
import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from torch import nn

from lorakit.checks import (
    Settings,
    plain_numbers,
    require_choice,
    require_count,
    require_number,
    require_seed,
    suggesting_names,
)
from lorakit.errors import ConfigError
from lorakit.files import StrPath
from lorakit.lora.config import LoRA
from lorakit.models.pretrained import Pretrained
from lorakit.parallel.layout import Layout, require_batch_fits
from lorakit.parallel.precision import PRECISIONS
from lorakit.storage.settings import load_toml, save_toml

_GOAL = re.compile(r"(min|max) \S.*")
_OPTIONAL_COUNTS = ("steps", "eval_every", "save_every", "keep", "ema_snapshots", "patience")


def _default_lora() -> LoRA:
    """`LoRA()`, marked as the default, which a starting adapter's config overrides."""
    lora = LoRA()
    vars(lora)["is_default"] = True
    return lora


@suggesting_names
@dataclass(frozen=True)
class Experiment(Settings):
    """A model, its data and the settings of a run, checked when it is made. Steps count from 1.

    - `model`: a hub name, a folder, an `lk.Pretrained`, or a function that returns an `nn.Module`.
      With `weights=`, the function's model is built on meta and streamed into.
    - `data`: an `lk.Data`, or with `loss=fn(model, batch)` any map-style dataset.
    - `lora`: the adapters, or None to train everything. `adapter` is a PEFT folder to start from.
    - `steps` or `epochs`: one epoch by default.
    - `batch_size` is global, the same under every layout. `micro_batch_size` is per rank, or `"auto"` for
      the largest that the plan says fits.
    - `optimizer`: `"adamw"`, `"sgd"`, or a function of the parameters, which then sets its own rate.
    - `schedule`: `"constant"`, `"linear"` or `"cosine"`, after `warmup` steps, or that share of the run.
      `lr_scales` multiplies the rate of parameters whose names hold a pattern: `{"lora_B": 16}` is LoRA+.
    - `precision`: `"auto"`, `"fp32"`, `"bf16"`, `"fp16"` or `"bf16-mixed"`.
    - `compile`: whether training runs each block through `torch.compile`.
    - `eval_every`, `save_every`: steps between evaluations and checkpoints. Both also happen at the end.
      `keep` is how many checkpoints stay. After `save_minutes` without one, a checkpoint is written that the
      next one replaces.
    - `best`: such as `"min loss"` or `"max accuracy"`. The best evaluated step is saved and stays.
      `patience` ends the run after that many evaluations in a row with no new best.
    - `samples`: how many held-out prompts are answered at each evaluation, into `run.samples`, or a list
      of prompts. `sample_options` go to `generate`.
      `grade`: `"exact"` or `fn(answer, row)`, which scores an answer to every held-out row.
    - `beta`: how closely preference tuning holds the model to where it started.
    - `timesteps`: how diffusion draws noise levels: its family's way, `"uniform"` or `"logit-normal"`.
    - `ema`: the decay of an average of the weights. `ema_snapshots` allows any width after training.
    - `metrics`: `{name: fn(model, batch)}`, measured on held-out data. `metadata`: your own JSON.
    """

    model: StrPath | Pretrained | Callable[[], nn.Module]
    data: Any
    _: KW_ONLY
    lora: LoRA | None = field(default_factory=_default_lora)
    layout: Layout = field(default_factory=Layout)
    steps: int | None = None
    epochs: float | None = None
    batch_size: int = 8
    micro_batch_size: Any = None
    lr: float = 2e-4
    optimizer: str | Callable[..., Any] = "adamw"
    weight_decay: float = 0.0
    warmup: float = 0
    schedule: str = "constant"
    max_grad_norm: float | None = 1.0
    precision: str = "auto"
    seed: int = 0
    shuffle: bool = True
    eval_every: int | None = None
    save_every: int | None = None
    save_minutes: float | None = 10
    keep: int | None = None
    ema: float | None = None
    ema_snapshots: int | None = None
    loss: Callable[..., Any] | None = None
    metrics: Any = None
    weights: Any = None
    adapter: StrPath | None = None
    metadata: Mapping[str, Any] = field(default_factory=dict)
    lr_scales: Mapping[str, float] | None = None
    best: str | None = None
    patience: int | None = None
    samples: int | Sequence[Any] = 0
    sample_options: Mapping[str, Any] | None = None
    grade: str | Callable[[str, dict[str, Any]], float] | None = None
    beta: float = 0.1
    timesteps: str = "auto"
    compile: bool = False

    def __post_init__(self) -> None:
        plain_numbers(self)
        for name in ("model", "weights", "adapter"):
            if isinstance(getattr(self, name), os.PathLike):
                vars(self)[name] = os.fspath(getattr(self, name))
        vars(self)["metadata"] = self.metadata or {}
        self._check_parts()
        self._check_numbers()
        self._check_combinations()

    @property
    def pretrained(self) -> Pretrained | None:
        """The model as a `Pretrained`, or None if it is a function."""
        if isinstance(self.model, str):
            return Pretrained(self.model)
        return self.model if isinstance(self.model, Pretrained) else None

    @property
    def weight_source(self) -> Any:
        """Where the base weights come from, or None if the model function makes them."""
        return self.pretrained if self.weights is None else self.weights

    @property
    def takes_lora_from_adapter(self) -> bool:
        """Whether there is a starting adapter, and no `lora=` was given beside it."""
        return bool(self.adapter) and getattr(self.lora, "is_default", False)

    @property
    def held_out_samples(self) -> int:
        return self.samples if isinstance(self.samples, int) else 0

    @property
    def listed_samples(self) -> Sequence[Any]:
        return () if isinstance(self.samples, int) else self.samples

    @property
    def goal(self) -> str | None:
        """What makes an evaluation the best, if that matters."""
        return self.best or ("min loss" if self.patience else None)

    def warmup_steps(self, last_step: int) -> int:
        return math.ceil(round(self.warmup * last_step, 6)) if self.warmup < 1 else int(self.warmup)

    def last_step(self, examples: int) -> int:
        """How many steps the run takes on this many examples."""
        batches = (self.epochs or 1) * math.ceil(examples / self.batch_size)
        return self.steps or max(1, math.ceil(round(batches, 6)))  # In floats, 1.1 * 100 is above 110.

    def replace(self, **changes: Any) -> "Experiment":
        """A copy with these fields changed. Setting `steps` clears `epochs`, and the other way round."""
        if changes.get("steps") or changes.get("epochs"):
            changes = {"steps": None, "epochs": None} | changes
        return dataclasses.replace(self, **changes)

    def save(self, file: StrPath) -> None:
        """Write a TOML file for `Experiment.load` and `lorakit train`."""
        save_toml(self, file)

    @staticmethod
    def load(file: StrPath) -> "Experiment":
        """Read a TOML file. Functions named as "module:name" are imported, so trust it as a script."""
        return load_toml(file)

    def _check_parts(self) -> None:
        if isinstance(self.model, nn.Module):
            raise ConfigError(
                "each rank builds the model itself. Pass a function that returns it, or its name."
            )
        wanted = {
            "model": (
                isinstance(self.model, str | Pretrained) or callable(self.model),
                "a name or a function",
            ),
            "data": (not isinstance(self.data, str | os.PathLike | None), "lk.Data(file, ...) or a dataset"),
            "lora": (isinstance(self.lora, LoRA | None), "an lk.LoRA or None"),
            "layout": (isinstance(self.layout, Layout), "an lk.Layout"),
            "loss": (self.loss is None or callable(self.loss), "a function of (model, batch)"),
            "adapter": (isinstance(self.adapter, str | None), "a folder"),
            "lr_scales": (_is_json_object(self.lr_scales or {}), 'a dict such as {"lora_B": 16}'),
            "sample_options": (_is_json_object(self.sample_options or {}), "a dict of generate's options"),
            "best": (
                self.best is None or _GOAL.fullmatch(str(self.best)),
                '"min loss", "max accuracy" or the like',
            ),
            "grade": (
                self.grade in (None, "exact") or callable(self.grade),
                '"exact" or a function of (answer, row)',
            ),
            "metadata": (_is_json_object(self.metadata), "a dict of strings, numbers, lists and dicts"),
        }
        for name, (fits, kind) in wanted.items():
            if not fits:
                raise ConfigError(f"{name} must be {kind}, not {getattr(self, name)!r:.80}.")
        if not callable(self.optimizer):
            require_choice("optimizer, unless it is a function,", self.optimizer, ("adamw", "sgd"))
        require_choice("schedule", self.schedule, ("constant", "linear", "cosine"))
        require_choice("precision", self.precision, PRECISIONS)
        require_choice("timesteps", self.timesteps, ("auto", "uniform", "logit-normal"))
        for flag in ("shuffle", "compile"):
            require_choice(flag, getattr(self, flag), (True, False))

    def _check_numbers(self) -> None:
        for name in _OPTIONAL_COUNTS:
            if getattr(self, name) is not None:
                require_count(name, getattr(self, name))
        if self.micro_batch_size is not None and self.micro_batch_size != "auto":
            require_count('micro_batch_size, unless it is "auto",', self.micro_batch_size)
        require_count("batch_size", self.batch_size)
        if not isinstance(self.samples, list | tuple):
            require_count("samples, unless it is a list of prompts,", self.samples, 0)
        if not (isinstance(self.warmup, float) and 0 <= self.warmup < 1):
            require_count("warmup, unless it is a share below 1,", self.warmup, 0)
        for pattern, scale in (self.lr_scales or {}).items():
            require_number(f"lr_scales[{pattern!r}]", scale, 0)
        require_number("beta", self.beta, 1e-12)
        require_seed(self.seed)
        for name in ("lr", "weight_decay"):
            require_number(name, getattr(self, name), 0)
        for name in ("epochs", "max_grad_norm", "save_minutes"):
            if getattr(self, name) is not None:
                require_number(f"{name}, unless it is None,", getattr(self, name), 1e-12)
        if self.ema is not None:
            require_number("ema, the decay,", self.ema, 0, below=1)

    def _check_combinations(self) -> None:
        if self.steps and self.epochs:
            raise ConfigError("steps and epochs both set the run's length. Give one of them.")
        if self.lr_scales and callable(self.optimizer):
            raise ConfigError(
                "an optimizer function sets its own rates. Leave lr_scales out, or use 'adamw'."
            )
        if self.lora is None and (self.adapter or self.layout.adapters == "replicated"):
            raise ConfigError(
                "lora=None has no adapters, so it can't take adapter= or adapters='replicated'."
            )
        if self.layout.ranks is not None:
            replicate, shard, _ = self.layout.sizes(self.layout.ranks)
            require_batch_fits(self.batch_size, replicate * shard)


def _is_json_object(value: object) -> bool:
    try:
        return json.dumps(value).startswith("{")
    except (TypeError, ValueError):
        return False
