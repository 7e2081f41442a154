"""Held-out rows as questions, for an experiment's `samples` and `grade`."""

from dataclasses import replace
from itertools import islice
from typing import Any

from lorakit.data.encode import by_role
from lorakit.data.settings import DataSettings
from lorakit.data.store import StoredExamples
from lorakit.errors import ConfigError
from lorakit.tasks.generating import GeneratingTask
from lorakit.tasks.task import IGNORE, Examples, Task
from lorakit.train.experiment import Experiment
from lorakit.train.grading import Question


def questions(
    experiment: Experiment, task: Task, examples: Examples | None, data: Any = None
) -> list[Question]:
    """The rows of `data`, or the held-out ones, that `examples` came from: all to grade, or a few to show."""
    if not (experiment.samples or experiment.grade):
        return []
    if not (
        isinstance(task, GeneratingTask) and task.kind != "text" and isinstance(examples, StoredExamples)
    ):
        raise ConfigError(
            "samples and grade answer held-out prompts, so they need lk.Data(..., eval=) with prompt= or "
            "messages=. Leave them out, or use such data."
        )
    if data is None:
        data = experiment.data
    elif not isinstance(data, DataSettings):
        data = DataSettings(data)
    data = data if data.roles else replace(data, **task.roles)
    source = data.source(data.train if isinstance(data.eval, float | None) else data.eval)
    source.wanted.keeps_others = True
    positions = examples.rows[: None if experiment.grade else experiment.samples].tolist()
    example_at = {position: number for number, position in enumerate(positions)}
    values_of, found = by_role(data.roles), []
    for position, row in enumerate(islice(source, max(positions) + 1)):
        if position in example_at:
            tokens = int((examples[example_at[position]]["labels"] != IGNORE).sum())
            found.append(Question(*task.asked(values_of(row.cells), row.cells), tokens, row.cells))
    return found
