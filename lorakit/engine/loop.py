"""The one loop: steps, with evaluations, checkpoints and a clean stop around them.

Which evaluation of a run is its best, and how many have come since.

Answers to held-out prompts during a run: a few to read, or all to be graded.
"""

import math
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from torch import Tensor, nn

from lorakit.engine.engine import (
    GlobalBatch,
    TrainState,
    evaluate,
    generate,
    restore_state,
    save_state,
    warm_model,
)
from lorakit.engine.experiment import Experiment
from lorakit.engine.objective import Examples, Prepared, Task
from lorakit.errors import ConfigError, LorakitError
from lorakit.parallel import process
from lorakit.storage.checkpoints import (
    Checkpoint,
    checkpoints,
    delete_old,
    drop_snapshots_after,
    is_snapshot_step,
    save_snapshot,
    set_aside_after,
)
from lorakit.tasks.text.generating import DEFAULT_NEW_TOKENS


@dataclass(frozen=True)
class Best:
    """It follows from the log of evaluations alone, so a resume and a rewind need no other state."""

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
        """With one more evaluation. A tie or a NaN is no new best."""
        value = metrics.get(self.metric, math.nan) * (1 if self.goal.startswith("min") else -1)
        if value < self.lowest:
            return Best(self.goal, step, value)
        return replace(self, evaluations_since=self.evaluations_since + 1)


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


Outcome = Literal["finished", "stopped", "out of patience"]


class StepLog(Protocol):
    """The loop's hook to the tools: where its numbers go, and who decides that it stops.

    `record/loop_recorder.py` has the one in use. Every rank makes the same calls, and gets the same answers.
    """

    @property
    def should_stop(self) -> bool:
        """Whether the step that was just logged is to be the last."""

    def __call__(self, *, loss: float, count: float, tokens: int) -> dict[str, Any]:
        """Log a step from this rank's sums, and return its metrics."""

    def evaluation(self, step: int, weights: str, metrics: Mapping[str, float]) -> None: ...

    def samples(self, step: int, rows: Sequence[Mapping[str, str]]) -> None: ...

    def evaluations(self) -> list[dict[str, Any]]:
        """The evaluations that the log has so far."""

    def start_step(self) -> None:
        """The coming step is timed from here."""

    def measure_next(self) -> None:
        """Sample the coming step for the views."""

    def poll_stop(self) -> bool:
        """Between steps: whether any rank has been asked to stop."""


@contextmanager
def train_state(
    experiment: Experiment, prepared: Prepared, start: Checkpoint | None = None
) -> Iterator[TrainState]:
    """The state before the first step, or as a checkpoint left it. `train` and `verify` both begin here."""
    with warm_model(experiment, prepared.task, resuming=start) as warm:
        state = TrainState(experiment, prepared, warm.model, warm.base_digest)
        if start is not None:
            restore_state(state, start)
        yield state


class Loop:
    """Takes steps, and after each does what is due: a snapshot, a checkpoint, an evaluation.

    `lk.train` calls `run_until` once. A `Trainer` keeps one loop, and calls it again and again. Every rank
    makes the same calls.
    """

    def __init__(
        self, state: TrainState, run: Path, done: int, log: StepLog, questions: Sequence[Question] = ()
    ) -> None:
        self.state, self.run, self.log, self.questions = state, run, log, questions
        #: The last step that was taken.
        self.done = done
        self._check_goal()
        # Only now is it certain that the run goes on, and that what lies beyond its start is in the way.
        saved = process.on_first_rank(self._clear_the_way)
        self.is_saved = done in saved
        evaluations, goal = log.evaluations(), state.experiment.goal
        self._evaluated = {row["weights"] for row in evaluations if row["step"] == done}
        self.best = Best.of(goal, evaluations, among=saved) if goal else None

    def run_until(self, last: int, *, past_patience: bool = False) -> Outcome:
        """Take the experiment's steps up to `last`; with `past_patience`, even if that ran out before."""
        self.evaluate_if_due()  # A kill or a stop may have come between a step and its evaluation.
        if self._exhausts_patience(self.best) and not past_patience and self.done < last:
            return "out of patience"
        while self.done < last:
            self.step()
            if self.log.should_stop and self.done < last:
                return "stopped"
            if self.evaluate_if_due() and self._exhausts_patience(self.best) and self.done < last:
                return "out of patience"
        return "finished"

    def step(self, batch: GlobalBatch | None = None) -> dict[str, Any]:
        """One step, and its metrics. Its evaluation is a call of its own."""
        state, step = self.state, self.done + 1
        if self.best and self._is_evaluation_due(step) and self._exhausts_patience(self.best.after(step, {})):
            self.log.measure_next()  # It may be the last step, which the views show.
        self.log.start_step()
        result = state.step(step, batch)
        self.done, self.is_saved, self._evaluated = step, False, set()
        row = self.log(loss=result.loss, count=result.count, tokens=result.tokens)
        _require_finite("loss", row["loss"], step)
        if result.updated or not state.scaler.enabled:  # Under fp16 an overflow only skips the step.
            _require_finite("gradient", row["grad_norm"], step)
        if state.averages and is_snapshot_step(step, state.last_step, state.experiment.ema_snapshots or 0):
            save_snapshot(self.run, state.averages)
        if self.log.should_stop or _is_due(step, state.experiment.save_every, state.last_step):
            self.save()
        return row

    def patience_note(self) -> str:
        assert self.best is not None
        return (
            f"No new best {self.best.metric} in {self.best.evaluations_since} evaluations, so the run ends "
            f"at step {self.done}. The best is step {self.best.step}."
        )

    def save(self) -> None:
        if not self.is_saved:
            save_state(self.state, self.run, self.done)
            self.is_saved = True
            self._delete_old()

    def evaluate_if_due(self) -> bool:
        """Returns whether the step that was just taken is one to evaluate."""
        if not self._is_evaluation_due(self.done):
            return False
        if "live" not in self._evaluated:
            self._evaluate("live")
        if self.state.ema and "ema" not in self._evaluated:
            with self.state.ema.apply():
                self._evaluate("ema")
        return True

    def _evaluate(self, weights: str) -> None:
        state, experiment = self.state, self.state.experiment
        assert state.held_out is not None
        metrics = evaluate(state.model, state.task, experiment, state.held_out, give_up=self.log.poll_stop)
        if not metrics:
            return
        shown = experiment.samples if weights == "live" else 0
        asked = self.questions if experiment.grade else self.questions[:shown]
        answers = answer(state.model, state.task, asked)
        try:
            metrics |= graded(experiment, asked, answers)
        except ConfigError:
            if weights == "live":  # A slip in the user's function must not cost the steps so far.
                self.save()
            raise
        best = self.best.after(self.done, metrics) if self.best and weights == "live" else None
        # Saved before it is logged, so that the log never names a best step that has no checkpoint.
        if best and (best.step == self.done or self._exhausts_patience(best)):
            self.save()
        self.log.evaluation(self.done, weights, metrics)
        self.log.samples(self.done, sample_rows(asked[:shown], answers[:shown]))
        self._evaluated.add(weights)
        if best:
            self.best = best
            self._delete_old()

    def _is_evaluation_due(self, step: int) -> bool:
        state = self.state
        has_data = state.held_out is not None
        return has_data and step > 0 and _is_due(step, state.experiment.eval_every, state.last_step)

    def _exhausts_patience(self, best: Best | None) -> bool:
        patience = self.state.experiment.patience
        return best is not None and patience is not None and best.evaluations_since >= patience

    def _delete_old(self) -> None:
        spared = self.best.step if self.best else None
        process.on_first_rank(partial(delete_old, self.run, self.state.experiment.keep, spared=spared))

    def _clear_the_way(self) -> list[int]:
        """Returns the steps that have a checkpoint."""
        set_aside_after(self.run, self.done)
        if self.state.averages:
            drop_snapshots_after(self.run, self.state.averages.steps)
        return [checkpoint.step for checkpoint in checkpoints(self.run)]

    def _check_goal(self) -> None:
        """Two held-out examples show which metrics there are, before any step is spent."""
        state, experiment = self.state, self.state.experiment
        metric = Best(experiment.goal or "min loss").metric
        if metric == "loss" or state.held_out is None:
            return
        few = [state.held_out[index] for index in range(min(2, len(state.held_out)))]
        names = list(evaluate(state.model, state.task, experiment, few))
        if experiment.grade:
            names.append("grade")
        if metric not in names:
            raise ConfigError(
                f"best={experiment.best!r} names no metric of this run. It has: {', '.join(names)}."
            )


def _is_due(step: int, every: int | None, last: int) -> bool:
    return step == last or (every is not None and step % every == 0)


def _require_finite(what: str, value: float, step: int) -> None:
    if not math.isfinite(value):
        raise LorakitError(
            f"the {what} turned {'NaN' if math.isnan(value) else 'infinite'} at step {step}, so the run "
            "stopped before saving that step. Try a lower lr or a wider precision."
        )
