"""Answers to held-out prompts during a run: a few to read, or all to be graded."""

from collections.abc import Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from lorakit.errors import ConfigError
from lorakit.parallel import process
from lorakit.tasks.generating import DEFAULT_NEW_TOKENS
from lorakit.tasks.task import Examples, Task
from lorakit.train.evaluation import evaluate, generate
from lorakit.train.experiment import Experiment


class Question(NamedTuple):
    """A held-out row, with its answer taken off."""

    #: What `generate` takes, and the same for a reader.
    prompt: Any
    prompt_text: str
    expected: str
    expected_tokens: int
    #: All of its columns, for the user's `grade`.
    row: dict[str, Any]


def answer(model: nn.Module, task: Task, questions: Sequence[Question]) -> list[str]:
    """Greedy answers, with room for half as much again as the longest expected one."""
    if not questions:
        return []
    room = max(DEFAULT_NEW_TOKENS, *(question.expected_tokens * 3 // 2 for question in questions))
    return generate(model, task, [question.prompt for question in questions], 0, {"max_new_tokens": room})


def evaluate_and_grade(
    model: nn.Module, task: Task, experiment: Experiment, examples: Examples, questions: Sequence[Question]
) -> dict[str, float]:
    asked = questions if experiment.grade else ()
    return evaluate(model, task, experiment, examples) | graded(experiment, asked, answer(model, task, asked))


def graded(experiment: Experiment, questions: Sequence[Question], answers: Sequence[str]) -> dict[str, float]:
    """The metric `grade`, if the experiment has one. Call it on every rank."""
    if experiment.grade is None:
        return {}

    def mean() -> float:
        pairs = zip(questions, answers, strict=True)
        return sum(grade_of(experiment.grade, *pair) for pair in pairs) / len(answers)

    return {"grade": process.on_first_rank(mean)}


def sample_rows(questions: Sequence[Question], answers: Sequence[str]) -> list[dict[str, str]]:
    return [
        {"prompt": question.prompt_text, "answer": text, "expected": question.expected}
        for question, text in zip(questions, answers, strict=True)
    ]


def grade_of(grade: Any, question: Question, text: str) -> float:
    if grade == "exact":
        return float(text.strip() == question.expected.strip())
    try:
        score = grade(text, dict(question.row))
    except Exception as error:
        raise ConfigError(
            f"grade raised {error!r} for the answer {text!r:.200} and a row with the columns "
            f"{', '.join(map(str, question.row))}. Make it return a number for any answer."
        ) from error
    if not isinstance(score, Real | np.bool_ | Tensor):
        raise ConfigError(f"grade returned {score!r:.80} for the answer {text!r:.200}. Return a number.")
    return float(score)
