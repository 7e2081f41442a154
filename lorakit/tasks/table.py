"""The table of tasks: the columns that `lk.Data` takes, and which task they pick."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any

from lorakit.engine.objective import Task
from lorakit.errors import CheckpointError, ConfigError
from lorakit.models.pretrained import Pretrained
from lorakit.models.tokenizer import ModelText
from lorakit.tasks.chat.encoder import Chat
from lorakit.tasks.chat.messages import as_text_or_messages
from lorakit.tasks.classification import Classification, Regression
from lorakit.tasks.custom import BatchFunction, Metrics, OwnTask, UserFunctions
from lorakit.tasks.text.base import TextTask
from lorakit.tasks.text.plain import Instruction, LanguageModelling
from lorakit.tasks.text.preference import Preference
from lorakit.tasks.text.seq2seq import Seq2Seq

#: The first that takes the columns and suits the model is chosen.
TASKS: list[type[TextTask]] = [
    LanguageModelling,
    Classification,
    Regression,
    Seq2Seq,
    Chat,
    Instruction,
    Preference,
]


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
    chosen: str | None = None
    rejected: str | None = None

    @property
    def roles(self) -> dict[str, str]:
        """The columns named, by what they are for."""
        named = {role.name: getattr(self, role.name) for role in fields(Columns)}
        return {role: column for role, column in named.items() if column is not None}


def tasks_taking(roles: Mapping[str, str]) -> list[type[TextTask]]:
    found = [task for task in TASKS if set(roles) - set(task.optional) in map(set, task.takes)]
    if not found:
        *others, last = dict.fromkeys(_spelled(taken) for task in TASKS for taken in task.takes)
        raise ConfigError(f"no task takes {_spelled(roles)}. Name {', '.join(others)}, or {last}.")
    return found


def cell_readers(roles: Mapping[str, str]) -> dict[str, Callable[[Any], Any]]:
    """What reads the cells of each role that isn't text. The other roles are templates over text columns."""
    readers = {role: task.readers[role] for task in TASKS for role in roles if role in task.readers}
    return {
        role: read
        for role, read in readers.items()
        if read is not as_text_or_messages or "{" not in roles[role]
    }


def optional_roles() -> set[str]:
    return {role for task in TASKS for role in task.optional}


def choose_task(roles: Mapping[str, str], text: ModelText) -> type[TextTask]:
    task = next(task for task in tasks_taking(roles) if task.suits(roles, text))
    task.check_model(text)
    return task


def restore_task(
    description: Mapping[str, Any],
    *,
    model: Pretrained | None,
    loss: BatchFunction | None = None,
    metrics: Metrics | None = None,
    collate: Callable[[list[Any]], Any] | None = None,
) -> Task:
    """The task that gave this `describe()`, with no need for its training data."""
    kind, user = description.get("kind"), UserFunctions(loss, metrics)
    if kind == "own":
        return OwnTask(user, collate, description["auto_class"])
    kinds = {task.kind: task for task in TASKS}
    if kind not in kinds or model is None:
        raise CheckpointError(f"can't restore a task of kind {kind!r} with the model {model!r}.")
    options = description.get("template_options")
    task = kinds[kind](model, dict(description["columns"]), description["max_length"], user, options)
    task.adopt(description)
    return task


def _spelled(roles: Iterable[str]) -> str:
    return " with ".join(f"{role}=" for role in roles)
