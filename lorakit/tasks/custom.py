"""A user's own loss and metrics, on a dataset of their own or on any task's batches."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.utils.data import default_collate

from lorakit.engine.objective import Task
from lorakit.errors import ConfigError, DataError

#: `fn(model, batch)` returns `(sum, count)`, or a mean in which every example of the batch counts alike.
BatchFunction = Callable[[nn.Module, Any], Any]
Metrics = Mapping[str, BatchFunction] | BatchFunction

_EVAL_COLUMNS = ("step", "weights", "loss", "examples")


@dataclass(frozen=True)
class UserFunctions:
    """The `loss=` and `metrics=` of an experiment, with their results as sums and counts."""

    loss: BatchFunction | None = None
    metrics: Metrics | None = None

    def __post_init__(self) -> None:
        if self.loss is not None and not callable(self.loss):
            raise ConfigError(f"loss must be a function of (model, batch), not {self.loss!r}.")
        functions = self.metrics.values() if isinstance(self.metrics, Mapping) else [self.metrics]
        if self.metrics is not None and not all(map(callable, functions)):
            raise ConfigError(
                "metrics must be a dict of functions of (model, batch), or one that returns a dict."
            )
        if isinstance(self.metrics, Mapping):
            _check_names(self.metrics)

    def summed_loss(self, model: nn.Module, batch: Any, rows: int) -> tuple[Tensor, float]:
        assert self.loss is not None
        total, count = _sum_and_count("loss", self.loss(model, batch), rows)
        if not isinstance(total, Tensor):
            raise ConfigError("loss returned a plain number, which has no gradient. Return the tensor.")
        return total, count

    def measure(self, model: nn.Module, batch: Any, rows: int) -> dict[str, tuple[float, float]]:
        if callable(self.metrics):
            results = self.metrics(model, batch)
            if not isinstance(results, Mapping):
                raise ConfigError(f"metrics returned a {type(results).__name__}. Return a dict by name.")
            _check_names(results)
        else:
            results = {name: metric(model, batch) for name, metric in (self.metrics or {}).items()}
        sums = {
            name: _sum_and_count(f"the metric {name!r}", result, rows) for name, result in results.items()
        }
        return {name: (float(total), count) for name, (total, count) in sums.items()}


class OwnTask(Task):
    """Any map-style dataset, with the user's loss."""

    def __init__(
        self, user: UserFunctions, collate: Callable[[list[Any]], Any] | None, auto_class: str
    ) -> None:
        self.user = user
        self.user_collate = collate
        self.auto_class = auto_class

    def collate(self, examples: list[Any]) -> Any:
        if self.user_collate is not None:
            return self.user_collate(examples)
        try:
            return default_collate(examples)
        except (TypeError, RuntimeError, KeyError) as error:
            raise DataError(
                f"can't stack these examples: {error}. Pass lk.Data(dataset, collate=fn)."
            ) from error

    def loss(self, model: nn.Module, batch: Any, rows: int) -> tuple[Tensor, float]:
        if self.user.loss is None:
            raise ConfigError("this run has its own loss. Open it with lk.Run(path, experiment=).")
        return self.user.summed_loss(model, batch, rows)

    def measure(self, model: nn.Module, batch: Any, rows: int) -> dict[str, tuple[float, float]]:
        return super().measure(model, batch, rows) | self.user.measure(model, batch, rows)


def auto_class_of(config: Any) -> str:
    """The transformers class that builds a model with the head that its checkpoint was saved with."""
    import transformers

    saved_as = (config.architectures or [""])[0].replace("LMHeadModel", "ForCausalLM")
    if config.is_encoder_decoder:
        saved_as = saved_as.replace("ConditionalGeneration", "Seq2SeqLM")
    name = re.sub(r"^.*(?=For[A-Z])", "AutoModel", saved_as)
    return name if name.startswith("AutoModel") and hasattr(transformers, name) else "AutoModel"


def _sum_and_count(name: str, result: Any, rows: int) -> tuple[Any, float]:
    is_pair = isinstance(result, tuple | list) and len(result) == 2
    value, count = result if is_pair else (result, rows)
    for part in (value, count):
        if not (part.numel() == 1 if isinstance(part, Tensor) else isinstance(part, int | float | np.number)):
            found = (
                f"tensor of shape {tuple(part.shape)}" if isinstance(part, Tensor) else type(part).__name__
            )
            raise ConfigError(f"{name} returned a {found}. Return the mean over the batch, or (sum, count).")
    value = value.float().reshape(()) if isinstance(value, Tensor) else value
    return value if is_pair else value * rows, float(count)


def _check_names(metrics: Mapping[str, Any]) -> None:
    for name in metrics:
        if not isinstance(name, str) or name in _EVAL_COLUMNS:
            raise ConfigError(f"a metric can't be named {name!r}, like a column of run.evals. Rename it.")
