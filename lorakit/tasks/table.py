"""The table of tasks: the columns that `lk.Data` takes, and which task they select."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

from lorakit.engine.experiment import Experiment
from lorakit.engine.objective import Objective, UserFunctions
from lorakit.errors import CheckpointError, ConfigError
from lorakit.models.pretrained import Pretrained
from lorakit.tasks.chat.encoder import Chat, Instruction
from lorakit.tasks.chat.messages import as_text_or_messages
from lorakit.tasks.classification import Classification, Regression
from lorakit.tasks.custom import CustomObjective
from lorakit.tasks.diffusion.encoder import Diffusion
from lorakit.tasks.encoder import Encoder
from lorakit.tasks.picture_classes import PictureClassification
from lorakit.tasks.speech import Speech
from lorakit.tasks.text.base import TextEncoder
from lorakit.tasks.text.causal import LanguageModelling
from lorakit.tasks.text.preference import Preference
from lorakit.tasks.text.prompts import Prompts
from lorakit.tasks.text.seq2seq import Seq2Seq

#: The first that takes the columns and suits the model is chosen.
TASKS: list[type[Encoder]] = [
    LanguageModelling,
    Classification,
    Regression,
    Seq2Seq,
    Chat,
    Instruction,
    Preference,
    Prompts,
    Diffusion,
    PictureClassification,
    Speech,
]
#: If a row has no column of the name given for one of these roles, that name itself is the row's value.
CONSTANT_ROLES = ("language",)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Columns:
    """A keyword of `lk.Data` for each role that a column can have."""

    text: str | None = None
    label: str | None = None
    prompt: str | None = None
    response: str | None = None
    messages: str | None = None
    score: str | None = None
    tools: str | None = None
    system: str | None = None
    history: str | None = None
    chosen: str | None = None
    rejected: str | None = None
    image: str | None = None
    video: str | None = None
    caption: str | None = None
    audio: str | None = None
    language: str | None = None

    @property
    def roles(self) -> dict[str, str]:
        """The columns named, by what they are for."""
        named = {role.name: getattr(self, role.name) for role in fields(Columns)}
        return {role: column for role, column in named.items() if column is not None}


def tasks_taking(roles: Mapping[str, str]) -> list[type[Encoder]]:
    if not (found := _taking(roles)):
        *others, last = dict.fromkeys(_spelled(taken) for task in TASKS for taken in task.takes)
        raise ConfigError(f"no task takes {_spelled(roles)}. Name {', '.join(others)}, or {last}.")
    return found


def cell_readers(roles: Mapping[str, str]) -> dict[str, Callable[[Any], Any]]:
    """The reader of each role that isn't plain text. The other roles are templates over text columns."""
    tasks = [*TASKS, *_taking(roles)]  # Where tasks read a role differently, those that take these roles win.
    readers = {role: task.readers[role] for task in tasks for role in roles if role in task.readers}
    return {
        role: read
        for role, read in readers.items()
        if read is not as_text_or_messages or "{" not in roles[role]
    }


def optional_roles(roles: Mapping[str, str]) -> set[str]:
    return {role for task in _taking(roles) or TASKS for role in task.optional}


def choose_encoder(roles: Mapping[str, str], model: Pretrained | None) -> type[Encoder] | None:
    return next((task for task in tasks_taking(roles) if task.suits(roles, model)), None)


class Task(NamedTuple):
    """An encoder and its objective. A dataset for the user's own loss has no encoder."""

    encoder: Encoder | None
    objective: Objective

    @classmethod
    def of(cls, encoder: Encoder, experiment: Experiment) -> "Task":
        if experiment.loss is not None and not encoder.takes_user_loss:
            raise ConfigError(f"{_spelled(encoder.roles)} has a loss of its own. Leave loss= out.")
        return cls(encoder, _with_user_functions(encoder.objective(), experiment))

    @classmethod
    def custom(cls, auto_class: str, experiment: Experiment) -> "Task":
        objective = CustomObjective(getattr(experiment.data, "collate", None), auto_class)
        return cls(None, _with_user_functions(objective, experiment))

    @classmethod
    def restore(cls, description: Mapping[str, Any], experiment: Experiment) -> "Task":
        """The task that gave this description, with no need for its training data."""
        kind, kinds = description.get("kind"), {task.kind: task for task in TASKS}
        if kind == "own":
            return cls.custom(description["auto_class"], experiment)
        if kind not in kinds or (experiment.pretrained is None and issubclass(kinds[kind], TextEncoder)):
            raise CheckpointError(
                f"can't restore a task of kind {kind!r} with the model {experiment.model!r}."
            )
        options = (description["max_length"], description.get("template_options"), description.get("options"))
        encoder = kinds[kind](experiment.pretrained, dict(description["columns"]), *options)
        encoder.restore(description)
        return cls.of(encoder, experiment)

    @property
    def roles(self) -> dict[str, str]:
        return self.encoder.roles if self.encoder else {}

    def describe(self) -> dict[str, Any]:
        """The "task" entry of run.json."""
        if self.encoder is None:
            return {"kind": "own", "auto_class": self.objective.spec.auto_class}
        return self.encoder.describe()


def _taking(roles: Mapping[str, str]) -> list[type[Encoder]]:
    return [task for task in TASKS if set(roles) - set(task.optional) in map(set, task.takes)]


def _with_user_functions(objective: Objective, experiment: Experiment) -> Objective:
    objective.user = UserFunctions(experiment.loss, experiment.metrics)
    return objective


def _spelled(roles: Iterable[str]) -> str:
    return " with ".join(f"{role}=" for role in roles)
