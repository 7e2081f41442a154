"""What the one training loop needs from a task."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn

from lorakit.errors import ConfigError

#: The label of a token that carries no loss, as in transformers.
IGNORE = -100


class RowStatus(IntEnum):
    """What became of a row. Only the first two are trained on."""

    WHOLE = 0
    CUT = 1
    UNLABELLED = 2
    EMPTY = 3
    BLANK = 4


class Encoded(NamedTuple):
    """A row as tokens. Each of the `remarks` is a clause on what else became of it, for a note."""

    inputs: Sequence[int] = ()
    labels: Sequence[int] = ()
    status: RowStatus = RowStatus.EMPTY
    remarks: tuple[str, ...] = ()


class Examples(Protocol):
    """A map-style dataset that is cheap to send to the ranks."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


class Task(ABC):
    """Turns examples into batches, and a model's answers into a loss and metrics.

    The model is built with `auto_class`, `configure` and `new_head`. A step then calls `sizes` to balance the
    ranks, and `collate` and `loss` for each micro-batch. An evaluation calls `measure` in place of `loss`.
    """

    #: The transformers class that builds a pretrained model for this task.
    auto_class: str = "AutoModel"
    #: Whether the base's own dropout is on in a step.
    base_dropout = True

    def describe(self) -> dict[str, Any]:
        """What `restore_task` needs to make this task again with no data at hand, as JSON."""
        return {"kind": "own", "auto_class": self.auto_class}

    def configure(self, config: Any) -> None:  # noqa: B027
        """Change a pretrained model's config before the model is built: labels, the pad token."""

    def new_head(self, model: nn.Module) -> list[str]:
        """The modules that this task adds to a base model. They train whole and travel with the adapter."""
        return []

    def attach(self, model: nn.Module) -> None:  # noqa: B027
        """Called on each rank once the model has its weights and before the first batch."""

    def begin(self, model: nn.Module, experiment: Any) -> None:  # noqa: B027
        """Called on each rank before a run's steps, or an evaluation, with the `Experiment`."""

    def state_dict(self) -> dict[str, Tensor]:
        """What it has computed in the steps so far, which a checkpoint keeps. The same on every rank."""
        return {}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:  # noqa: B027
        """Take back a `state_dict`."""

    def sizes(self, examples: Examples, indices: Sequence[int]) -> list[int]:
        """The unpadded tokens in each of these examples, or 1 each where that has no meaning."""
        return [1] * len(indices)

    @abstractmethod
    def collate(self, examples: list[Any]) -> Any:
        """A batch on the CPU."""

    @abstractmethod
    def loss(self, model: nn.Module, batch: Any, rows: int) -> tuple[Tensor, float]:
        """The summed loss of a batch of `rows` examples, and the count of what was summed."""

    def after_backward(self) -> None:  # noqa: B027
        """Called on each rank once a step's gradients are synced. An error here prevents the update."""

    def measure(self, model: nn.Module, batch: Any, rows: int) -> dict[str, tuple[float, float]]:
        """Evaluation's metrics for a batch, each as (sum, count). Always has `loss`."""
        total, count = self.loss(model, batch, rows)
        return {"loss": (float(total), float(count))}

    def summarise(self, means: dict[str, float]) -> dict[str, float]:
        """Evaluation's results, from the mean over all examples of each thing that `measure` gave."""
        return means

    def generate(self, model: nn.Module, prompts: Sequence[Any], **options: Any) -> list[str]:
        """Answers to prompts, formatted as in training. Every rank calls it with the same prompts."""
        raise ConfigError("generate needs a run that trained on text, prompts or messages.")

    def predict(self, model: nn.Module, texts: Sequence[str]) -> list[Any]:
        """Labels or scores for texts. Every rank calls it with the same texts."""
        raise ConfigError("predict needs a run that trained on Data(text=, label=) or score=.")


@dataclass(frozen=True)
class Prepared:
    """A task and its examples, cheap to send to the ranks.

    `fingerprint` changes with the training examples, and not with where they came from; `eval_fingerprint`
    with the held-out ones. `sampled_fingerprint` is what the first release stored in place of the former.
    `notes` tell the user of rows that were cut or left out, and `counts` has their numbers under "train"
    and "eval".
    """

    task: Task
    train: Examples
    eval: Examples | None
    fingerprint: str
    notes: list[str] = field(default_factory=list)
    counts: dict[str, dict[str, int]] = field(default_factory=dict)
    eval_fingerprint: str | None = None
    sampled_fingerprint: str | None = None
    #: Held-out rows to answer, as `train/grading.py` has them.
    questions: Sequence[Any] = ()
