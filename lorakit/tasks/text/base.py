"""What the tasks on a pretrained model and columns of text have in common."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from lorakit.compat.tensors import is_dtensor
from lorakit.engine.objective import IGNORE, Encoded, Examples, Task
from lorakit.errors import ConfigError, DataError
from lorakit.models.pretrained import Pretrained
from lorakit.models.tokenizer import ModelText, model_text
from lorakit.parallel.process import device
from lorakit.tasks.columns import Row, Template, as_text, find_column
from lorakit.tasks.custom import UserFunctions

Batch = dict[str, Tensor]

#: How many prompts or texts go through the model at once, unless the caller says.
INFERENCE_BATCH_SIZE = 32


class TextTask(Task):
    """A task that `lk.Data`'s columns pick. A new one is a subclass, listed in `table.py`.

    Before any rank starts, the task may `study` the training rows, and then `encode` turns each row into
    tokens, which are cached. On the ranks, batches are `input_ids`, `attention_mask` and `labels` as in
    transformers, padded on the right, and `model_loss` gives their loss.
    """

    #: Its name in run.json.
    kind: ClassVar[str]
    #: Each set of columns that picks it.
    takes: ClassVar[Sequence[tuple[str, ...]]]
    #: The roles that it takes beside those, and that a row may leave empty.
    optional: ClassVar[Sequence[str]] = ()
    #: What reads the cells of those roles that aren't text.
    readers: ClassVar[Mapping[str, Callable[[Any], Any]]] = {}

    def __init__(
        self,
        model: Pretrained,
        roles: dict[str, str],
        max_length: int,
        user: UserFunctions,
        template_options: Mapping[str, Any] | None = None,
    ) -> None:
        self.template_options = dict(template_options or {})
        self.model = model
        self.roles = roles
        self.max_length = max_length
        self.user = user
        self.pad_id = self.text.pad_id

    @classmethod
    def suits(cls, roles: Mapping[str, str], text: ModelText) -> bool:
        """Whether this task is the one for this model, where several take the same columns."""
        return True

    @classmethod
    def check_model(cls, text: ModelText) -> None:
        """Refuse a model that can't do the task."""

    @property
    def text(self) -> ModelText:
        # Looked up, not kept: the task travels to the ranks, and training needs no tokenizer there.
        return model_text(self.model)

    def describe(self) -> dict[str, Any]:
        options = {"template_options": self.template_options} if self.template_options else {}
        return {"kind": self.kind, "columns": self.roles, "max_length": self.max_length, **options}

    def study(self, rows: Iterable[Row]) -> None:
        """Learn from the training rows what encoding them needs."""

    def adopt(self, description: Mapping[str, Any]) -> None:
        """Take back what `study` learned."""

    def notes(self) -> list[str]:
        """What the user should know about how their rows were understood."""
        return []

    def is_filled(self, row: Mapping[str, Any]) -> bool:
        """Whether a row has all that `encode` needs."""
        return all(value not in ("", []) or role in self.optional for role, value in row.items())

    @abstractmethod
    def encode(self, rows: list[dict[str, Any]]) -> list[Encoded]:
        """Tokens for rows that hold a value for each role, and are filled."""

    @abstractmethod
    def model_loss(self, model: nn.Module, batch: Batch) -> tuple[Tensor, float]:
        """The task's own summed loss, and its count."""

    def sequences(self, example: dict[str, Any]) -> list[dict[str, Any]]:
        """The model's inputs that an example stands for, each with its labels."""
        return [example]

    def target(self, labels: list[int]) -> str | list[int] | None:
        """For a preview: the answer as text or as tokens, or None if the labels line up with the inputs."""
        return None

    def sizes(self, examples: Examples, indices: Sequence[int]) -> list[int]:
        return [len(examples[index]["input_ids"]) for index in indices]

    def collate(self, examples: list[Any]) -> Batch:
        labels = pad([example["labels"] for example in examples], IGNORE)
        return {**self.inputs([example["input_ids"] for example in examples]), "labels": labels}

    def inputs(self, sequences: Sequence[Any], *, left: bool = False) -> Batch:
        """Token sequences as a model's padded input."""
        mask = pad([np.ones(len(sequence)) for sequence in sequences], 0, left=left)
        return {"input_ids": pad(sequences, self.pad_id, left=left), "attention_mask": mask}

    def loss(self, model: nn.Module, batch: Batch, rows: int) -> tuple[Tensor, float]:
        return self.user.summed_loss(model, batch, rows) if self.user.loss else self.model_loss(model, batch)

    def measure(self, model: nn.Module, batch: Batch, rows: int) -> dict[str, tuple[float, float]]:
        return super().measure(model, batch, rows) | self.user.measure(model, batch, rows)

    def fill(self, role: str, given: Any) -> str:
        """A caller's text, or dict of columns, put through the template that training used."""
        template = Template(self.roles[role])
        if isinstance(given, str):
            return (
                template.fill({template.columns[0]: as_text(given)}) if len(template.columns) == 1 else given
            )
        if not hasattr(given, "keys"):
            raise ConfigError(
                f"a {role} must be a string or a dict of columns, not a {type(given).__name__}."
            )
        found = {name: find_column(name, given.keys(), f"the {role}") for name in template.columns}
        return template.fill({name: as_text(given[key]) for name, key in found.items()})


def pad(sequences: Sequence[Any], value: int, *, left: bool = False) -> Tensor:
    """Sequences of integers as the rows of one tensor."""
    width = max(map(len, sequences))
    padded = np.full((len(sequences), width), value, dtype=np.int64)
    for row, sequence in zip(padded, sequences, strict=True):
        start = width - len(sequence) if left else 0
        row[start : start + len(sequence)] = sequence
    return torch.from_numpy(padded)


def in_batches(sequences: list[list[int]], size: int) -> list[list[int]]:
    """The sequences' indices, batched with others of like length so that little is padding."""
    if [] in sequences:
        raise DataError(
            f"the text at index {sequences.index([])} is empty. Give the model something to read."
        )
    order = sorted(range(len(sequences)), key=lambda index: len(sequences[index]))
    return [order[start : start + size] for start in range(0, len(order), size)]


def to_model(batch: Batch, model: nn.Module) -> Batch:
    """The batch on the device where the model computes; offloaded parameters rest on another."""
    parameter = next(model.parameters())
    place = device() if is_dtensor(parameter) else parameter.device
    return {name: tensor.to(place) for name, tensor in batch.items()}
