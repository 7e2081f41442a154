"""What the engine needs from a task. The engine never asks which task it has."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from torch import Tensor, nn

from lorakit.errors import ConfigError

if TYPE_CHECKING:
    from lorakit.engine.engine import Engine

#: A sum over a batch, and the count of what was summed. Ranks add up both, and only then divide.
Summed = tuple[Any, float]
#: A user's `fn(model, batch)`. It returns `(sum, count)`, or a mean in which every example counts alike.
BatchFunction = Callable[[nn.Module, Any], Any]
_EVAL_COLUMNS = ("step", "weights", "loss", "examples")


class Examples(Protocol):
    """A map-style dataset that is cheap to send to the ranks."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


@dataclass(frozen=True)
class ModelSpec:
    """How to build a model for an objective. The defaults suit a model that comes from a function."""

    #: The transformers class that builds a pretrained model.
    auto_class: str = "AutoModel"
    #: Attributes to set on its config, and on the config of its language model, before it is built.
    config: Mapping[str, Any] = field(default_factory=dict)
    text_config: Mapping[str, Any] = field(default_factory=dict)
    #: Children of the model with these names are a new head, which trains whole.
    head: tuple[str, ...] = ()
    #: Whether that head starts from new values even if the checkpoint has one of its size.
    replaces_head: bool = False
    #: Whether a multimodal model gets adapters on its decoder alone.
    decoder_only: bool = False
    #: Whether the model on the ranks has its checkpoint's generation settings, for a call of its `generate`.
    keeps_generation_config: bool = False
    #: Turns on faster ways to compute the same result.
    fast_paths: Callable[[nn.Module], None] | None = None
    #: Rows of the embedding and the head that train as those of added tokens do.
    untrained_tokens: tuple[int, ...] = ()


@dataclass(frozen=True)
class UserFunctions:
    """An experiment's `loss=`, which replaces the objective's, and its `metrics=`, which add to them."""

    loss: BatchFunction | None = None
    metrics: Mapping[str, BatchFunction] | BatchFunction | None = None

    def __post_init__(self) -> None:
        functions = self.metrics.values() if isinstance(self.metrics, Mapping) else [self.metrics]
        if self.metrics is not None and not all(map(callable, functions)):
            raise ConfigError(
                "metrics must be a dict of functions of (model, batch), or one that returns a dict."
            )
        if isinstance(self.metrics, Mapping):
            _check_names(self.metrics)

    def measure(self, model: nn.Module, batch: Any, rows: int) -> dict[str, Summed]:
        if callable(self.metrics):
            results = self.metrics(model, batch)
            if not isinstance(results, Mapping):
                raise ConfigError(f"metrics returned a {type(results).__name__}. Return a dict by name.")
            _check_names(results)
        else:
            results = {name: metric(model, batch) for name, metric in (self.metrics or {}).items()}
        return {name: _as_summed(f"the metric {name!r}", result, rows) for name, result in results.items()}


class Objective(ABC):
    """Turns examples into batches, and a model's output into a loss, metrics and answers, on the ranks.

    A subclass has to define `collate` and `loss`. All else has a default.
    """

    spec = ModelSpec()
    user = UserFunctions()
    #: Whether the base model's own dropout is on during a step.
    base_dropout = True
    #: Whether `prepare` uses the model with `weights="start"`. The engine then keeps those at hand.
    needs_start_weights = False
    #: Whether the length of the sequences changes from batch to batch.
    varies_in_length = False
    #: Whether `samples` are also drawn with the EMA's weights.
    shows_ema_samples = False
    #: Whether it defines `meta_forward`. A model that reads tokens needs none.
    has_meta_forward = False

    @abstractmethod
    def collate(self, examples: list[Any]) -> Any:
        """A batch on the CPU. The engine moves it to the rank's device."""

    @abstractmethod
    def loss(self, model: nn.Module, batch: Any) -> Summed:
        """The batch's summed loss as a tensor, and the number of tokens or examples in that sum."""

    def metrics(self, model: nn.Module, batch: Any) -> dict[str, Summed]:
        """What an evaluation measures beside the loss. Including `"loss"` saves a second forward."""
        return {}

    def summarise(self, means: dict[str, float]) -> dict[str, float]:
        """An evaluation's results, from the mean of each of the `metrics` over all examples."""
        return means

    def answer_metrics(self, model: nn.Module, examples: Examples) -> dict[str, float]:
        """More results, which compare the model's answers with all the examples. Every rank gets the same."""
        return {}

    def answer(self, model: nn.Module, inputs: Sequence[Any], **options: Any) -> list[Any]:
        """The result of `generate` or `predict` for each input.

        Every rank gets all the inputs as the user gave them: they aren't read, encoded or on the device.
        """
        raise NotImplementedError

    def sizes(self, examples: Examples, indices: Sequence[int]) -> list[int]:
        """The work in each of these examples, such as its tokens. The ranks get about equal shares."""
        return [1] * len(indices)

    def shapes(self, examples: Examples, indices: Sequence[int]) -> list[Hashable] | None:
        """If only examples of one shape can be collated together, the shape of each of these."""
        return None

    def precompute(  # noqa: B027
        self,
        sides: Sequence[Examples],
        prompts: Sequence[Any],
        options: Mapping[str, Any],
        make_room: Callable[[], object],
    ) -> None:
        """Called on every rank before the model is built, with a run's examples and its sample prompts.

        This is the place for work that needs other large models. Call `make_room` before loading one.
        """

    def meta_forward(self, model: nn.Module) -> Any:
        """Call a model on meta with one example of the largest size, so that a plan can count its memory."""
        raise NotImplementedError

    def sample_entry(self, answer: Any, run: Path, name: str) -> dict[str, str]:
        """An answer's columns in `run.samples`. One that isn't text is written into the run under `name`."""
        return {"answer": answer}

    def pads(self, model: nn.Module) -> bool:
        """Whether every example of a batch costs as much as its largest one."""
        return True

    def prepare(  # noqa: B027
        self, engine: "Engine", examples: Examples, indices: Sequence[int], *, training: bool
    ) -> None:
        """Called on every rank with all the examples of a step or an evaluation, before any is collated."""

    def after_backward(self) -> None:  # noqa: B027
        """Called on every rank once a step's gradients are synced. An error here prevents the update."""

    def step_metrics(self) -> dict[str, float]:
        """More columns for the metrics of the step that has just been taken."""
        return {}

    def state_dict(self) -> dict[str, Tensor]:
        """What a checkpoint has to keep of this objective. It is the same on every rank."""
        return {}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:  # noqa: B027
        """Restore a `state_dict`."""


def batch_loss(objective: Objective, model: nn.Module, batch: Any, rows: int) -> Summed:
    """The user's loss if there is one, and otherwise the objective's."""
    if objective.user.loss is None:
        return objective.loss(model, batch)
    total, count = _as_summed("loss", objective.user.loss(model, batch), rows)
    if not isinstance(total, Tensor):
        raise ConfigError("loss returned a plain number, which has no gradient. Return the tensor.")
    return total, count


def batch_metrics(objective: Objective, model: nn.Module, batch: Any, rows: int) -> dict[str, Summed]:
    """The loss, the objective's metrics and the user's, as plain numbers."""
    found = objective.metrics(model, batch)
    if objective.user.loss is not None or "loss" not in found:
        found["loss"] = batch_loss(objective, model, batch, rows)
    found = {"loss": found["loss"]} | found | objective.user.measure(model, batch, rows)
    return {name: (float(total), float(count)) for name, (total, count) in found.items()}


def _as_summed(name: str, result: Any, rows: int) -> Summed:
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
