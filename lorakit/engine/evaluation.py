"""Evaluating on held-out data: metrics, answers to read or to grade, and which evaluation is the best."""

import json
import math
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from lorakit.engine.engine import Engine, WeightChoice
from lorakit.engine.experiment import Experiment
from lorakit.engine.objective import Examples
from lorakit.errors import ConfigError
from lorakit.parallel import process


class EvalPrompt(NamedTuple):
    """A held-out row, with its answer taken off."""

    #: The prompt as `generate` takes it, and as text for a reader.
    prompt: Any
    prompt_text: str
    expected: str
    #: All of the row's columns, for the user's `grade`.
    row: Mapping[str, Any] = {}


@dataclass(frozen=True)
class HeldOut:
    """Examples to measure, and prompts to answer with these `options`."""

    examples: Examples
    prompts: Sequence[EvalPrompt] = ()
    options: Mapping[str, Any] = field(default_factory=dict)


def sample_prompts(
    experiment: Experiment, held_out: HeldOut | None
) -> tuple[Sequence[EvalPrompt], dict[str, Any]]:
    """The prompts that `samples` asks for, and the options to answer them with."""
    options = dict(experiment.sample_options or {})
    if experiment.listed_samples or held_out is None:
        return [EvalPrompt(prompt, _as_text(prompt), "") for prompt in experiment.listed_samples], options
    return held_out.prompts[: experiment.held_out_samples], {**held_out.options, **options}


def _as_text(prompt: Any) -> str:
    return (
        str(prompt) if isinstance(prompt, str | Path) else json.dumps(prompt, ensure_ascii=False, default=str)
    )


def evaluate_and_grade(engine: Engine, held_out: HeldOut, weights: WeightChoice) -> dict[str, float]:
    metrics = engine.evaluate(held_out.examples, weights)
    if engine.experiment.grade:
        metrics["grade"] = mean_grade(engine, held_out, answers_to(engine, held_out, weights))
    return metrics


def answers_to(engine: Engine, held_out: HeldOut, weights: WeightChoice) -> list[str]:
    prompts = [each.prompt for each in held_out.prompts]
    return engine.answer(prompts, held_out.options, weights=weights) if prompts else []


def mean_grade(engine: Engine, held_out: HeldOut, answers: Sequence[str]) -> float:
    """Call it on every rank. The user's function runs on the first, and its error reaches all."""

    def mean() -> float:
        pairs = zip(held_out.prompts, answers, strict=True)
        return sum(_grade_of(engine.experiment.grade, *pair) for pair in pairs) / len(answers)

    return process.on_first_rank(mean)


def _grade_of(grade: Any, prompt: EvalPrompt, answer: str) -> float:
    if grade == "exact":
        return float(answer.strip() == prompt.expected.strip())
    try:
        score = grade(answer, dict(prompt.row))
    except Exception as error:
        raise ConfigError(
            f"grade raised {error!r} for the answer {answer!r:.200} and a row with the columns "
            f"{', '.join(map(str, prompt.row))}. Make it return a number for any answer."
        ) from error
    if not isinstance(score, Real | np.bool_ | Tensor):
        raise ConfigError(f"grade returned {score!r:.80} for the answer {answer!r:.200}. Return a number.")
    return float(score)


@dataclass(frozen=True)
class Best:
    """The best evaluation so far. It follows from the log alone, so a resume needs no other state."""

    #: Such as "min loss".
    goal: str
    step: int | None = None
    #: The metric, negated where more is better.
    lowest: float = math.inf
    evaluations_since: int = 0

    @classmethod
    def of(
        cls, goal: str, evaluations: Iterable[Mapping[str, Any]], *, among: Container[int] | None = None
    ) -> "Best":
        """The best of a log's rows, or of those at the steps `among`."""
        best = cls(goal)
        for row in evaluations:
            if row["weights"] == "live":
                best = best.after(row["step"], row if among is None or row["step"] in among else {})
        return best

    @property
    def metric(self) -> str:
        return self.goal.partition(" ")[2]

    def after(self, step: int, metrics: Mapping[str, float]) -> "Best":
        """The best after one more evaluation. A tie or a NaN is not a new best."""
        value = metrics.get(self.metric, math.nan) * (1 if self.goal.startswith("min") else -1)
        if value < self.lowest:
            return Best(self.goal, step, value)
        return replace(self, evaluations_since=self.evaluations_since + 1)
