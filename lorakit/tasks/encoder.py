"""What a task does before training: it turns rows into examples, which are cached."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import IntEnum
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
from torch import nn

from lorakit.engine.evaluation import EvalPrompt
from lorakit.engine.objective import Objective
from lorakit.models.pretrained import Pretrained
from lorakit.tasks.columns import Row

#: Named arrays. All examples of a task have the same names, dtypes and numbers of dimensions. An array whose
#: name starts with an underscore, such as a file's path, may change without the data counting as changed.
Example = dict[str, np.ndarray]


class RowStatus(IntEnum):
    """What became of a row. Only the first two give examples."""

    WHOLE = 0
    CUT = 1
    UNLABELLED = 2
    EMPTY = 3
    BLANK = 4
    #: The model can't take all of it, and a part would teach something false.
    TOO_LONG = 5


class Encoded(NamedTuple):
    """A row's examples. Each of the `remarks` is a clause about the row, which the user gets in a note."""

    examples: Sequence[Example]
    status: RowStatus = RowStatus.WHOLE
    remarks: tuple[str, ...] = ()
    #: Rows with equal keys stay on one side of a split. The caller fills them in.
    keys: tuple[int, int] = (0, 0)


class Token(NamedTuple):
    """A piece of a previewed example, and whether the model is trained to produce it."""

    text: str
    loss: bool


class Picture(Token):
    """A picture in a previewed example. It has no text."""

    jpeg: bytes

    @classmethod
    def of(cls, jpeg: bytes) -> "Picture":
        picture = cls("", False)
        picture.jpeg = jpeg
        return picture


class Encoder(ABC):
    """Reads the rows of an `lk.Data` for one task, and names the `Objective` that trains on the result.

    A subclass has to define `kind`, `takes`, `encode` and `objective`. All else has a default. An encoder
    runs in the caller, and is sent to the ranks with its objective, so it should hold nothing large.
    """

    #: The task's name in run.json.
    kind: ClassVar[str]
    #: Each set of roles, which are keywords of `lk.Data`, that selects this task.
    takes: ClassVar[Sequence[tuple[str, ...]]]
    #: Roles that may be given beside those, and that a row may leave empty.
    optional: ClassVar[Sequence[str]] = ()
    #: By role, a function that reads a cell or raises a `DataError`. Other roles are read as text.
    readers: ClassVar[Mapping[str, Callable[[Any], Any]]] = {}
    #: The options of `lk.Data` that only this task takes. `options` has those that the user set.
    takes_options: ClassVar[Sequence[str]] = ()
    #: Which of a run's methods calls the objective's `answer`: "generate", "predict" or neither.
    answers: ClassVar[str | None] = None
    #: Whether an experiment's `loss=` may replace the objective's.
    takes_user_loss: ClassVar[bool] = True
    #: Whether the examples depend on the files that cells name. A chat's do only if its model can see.
    reads_media = True

    def __init__(
        self,
        model: Pretrained | None,
        roles: dict[str, str],
        max_length: int | None = None,
        template_options: Mapping[str, Any] | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        """`model` is None if a function builds it. `roles` has the user's column for each role."""
        self.model, self.roles, self.max_length = model, roles, max_length
        self.template_options, self.options = dict(template_options or {}), dict(options or {})

    @abstractmethod
    def encode(self, rows: list[dict[str, Any]]) -> list[Encoded]:
        """Each row's examples, from its values by role. The caller adds the row's place to a `DataError`."""

    @abstractmethod
    def objective(self) -> Objective:
        """What trains on these examples."""

    @classmethod
    def suits(cls, roles: Mapping[str, str], model: Pretrained | None) -> bool:
        """Whether this is the task for this model, where several take the same roles."""
        return True

    def check_model(self) -> None:  # noqa: B027
        """Refuse a model that can't do the task."""

    def is_filled(self, row: Mapping[str, Any]) -> bool:
        """Whether a row has all that `encode` needs. Any other is left out, with a note."""
        needed = (value for role, value in row.items() if role not in self.optional)
        return not any(isinstance(value, str | list) and not value for value in needed)

    def fit(self, rows: Iterable[Row]) -> None:  # noqa: B027
        """Before encoding, learn from the training rows what that needs, such as the set of labels."""

    def observe(self, example: Example) -> None:  # noqa: B027
        """Called with each example of the training source, once it is encoded."""

    def describe(self) -> dict[str, Any]:
        """The settings, and what `fit` and `observe` have learnt, as JSON. The cache and run.json keep it."""
        options = {name: vars(self)[name] for name in ("template_options", "options") if vars(self)[name]}
        return {"kind": self.kind, "columns": self.roles, "max_length": self.max_length, **options}

    def restore(self, description: Mapping[str, Any]) -> None:  # noqa: B027
        """Take back what was learnt, from the result of `describe`."""

    def cache_key(self) -> Any:
        """JSON that changes with anything else that changes the examples: a tokenizer, or `encode` itself."""
        return None

    def notes(self) -> list[str]:
        """What the user should know about how their rows were understood."""
        return []

    def show(self, example: Example) -> list[Token]:
        """An example as `Data.preview` shows it."""
        return [Token(f"{name}: {values}\n", False) for name, values in example.items()]

    def is_one_input(self, given: Any) -> bool:
        """Whether `generate` or `predict` got a single input, other than a string or a dict."""
        return False

    def eval_prompt(self, row: Mapping[str, Any], cells: Mapping[str, Any]) -> EvalPrompt | None:
        """A held-out row as a prompt for `samples` and `grade`, from its values by role and by column."""
        return None

    def eval_options(self, examples: list[Example]) -> dict[str, Any]:
        """The options with which the prompts of these held-out examples are answered."""
        return {}

    def finish_model(self, model: nn.Module) -> None:  # noqa: B027
        """Adjust the whole model that `Run.model` returns or that is exported."""

    def export(self, folder: Path, *, whole_model: bool) -> None:  # noqa: B027
        """Write the files that an export needs beside its weights, such as a tokenizer."""


def token_count(example: Example) -> int:
    """How many tokens go into the model for this example. By convention they are in `*input_ids`."""
    return sum(len(values) for name, values in example.items() if name.endswith("input_ids"))
