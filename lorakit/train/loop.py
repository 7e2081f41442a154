"""The one loop: steps, with evaluations, checkpoints and a clean stop around them."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from lorakit.checkpoint.run_checkpoint import Checkpoint, set_aside_after
from lorakit.checkpoint.snapshots import drop_snapshots_after, is_snapshot_step, save_snapshot
from lorakit.errors import LorakitError
from lorakit.parallel import process
from lorakit.tasks.task import Prepared
from lorakit.train.evaluation import evaluate
from lorakit.train.experiment import Experiment
from lorakit.train.save_restore import restore_state, save_state
from lorakit.train.step import TrainState
from lorakit.train.warm_model import warm_model


class StepLog(Protocol):
    """The loop's hook to the tools: where its numbers go, and who decides that it stops.

    `lk.record`'s recorder is one. Every rank makes the same calls, and gets the same answers.
    """

    @property
    def should_stop(self) -> bool:
        """Whether the step that was just logged is to be the last."""

    def __call__(self, *, loss: float, count: float, tokens: int) -> dict[str, Any]:
        """Log a step from this rank's sums, and return its metrics."""

    def evaluation(self, step: int, weights: str, metrics: Mapping[str, float]) -> None: ...

    def evaluated(self, step: int) -> list[str]:
        """The weights for which the log has this step's evaluation."""

    def poll_stop(self) -> bool:
        """Between steps: whether any rank has been asked to stop."""


@contextmanager
def train_state(
    experiment: Experiment, prepared: Prepared, start: Checkpoint | None = None
) -> Iterator[TrainState]:
    """The state before the first step, or as a checkpoint left it. `train` and `verify` both begin here."""
    with warm_model(experiment, prepared.task) as warm:
        state = TrainState(experiment, prepared, warm.model, warm.base_digest)
        if start is not None:
            restore_state(state, start)
        yield state


def fit(state: TrainState, run: Path, done: int, log: StepLog) -> bool:
    """Take the steps after step `done`, on every rank. Returns whether the run reached its end."""
    experiment, last = state.experiment, state.last_step
    # Only now is it certain that the run goes on, and that what lies beyond its start is in the way.
    process.on_first_rank(partial(set_aside_after, run, done))
    if state.averages:
        process.on_first_rank(partial(drop_snapshots_after, run, state.averages.steps))
    if done:  # A kill may have come between that checkpoint and its evaluation.
        _evaluate_if_due(state, done, log, known=log.evaluated(done))
    for step in range(done + 1, last + 1):
        result = state.step(step)
        row = log(loss=result.loss, count=result.count, tokens=result.tokens)
        _require_finite("loss", row["loss"], step)
        if result.updated:  # Under fp16 an overflow in the gradients only skips the step.
            _require_finite("gradient", row["grad_norm"], step)
        if state.averages and is_snapshot_step(step, last, experiment.ema_snapshots or 0):
            save_snapshot(run, state.averages)
        if log.should_stop or _is_due(step, experiment.save_every, last):
            save_state(state, run, step)
        if log.should_stop and step < last:
            return False
        _evaluate_if_due(state, step, log, known=[])
    return True


def _evaluate_if_due(state: TrainState, step: int, log: StepLog, known: list[str]) -> None:
    if state.held_out is None or not _is_due(step, state.experiment.eval_every, state.last_step):
        return
    choices: dict[str, Any] = (
        {"live": nullcontext, "ema": state.ema.apply} if state.ema else {"live": nullcontext}
    )
    for weights, applied in choices.items():
        if weights not in known:
            with applied():
                metrics = evaluate(
                    state.model, state.task, state.experiment, state.held_out, give_up=log.poll_stop
                )
            if metrics:
                log.evaluation(step, weights, metrics)


def _is_due(step: int, every: int | None, last: int) -> bool:
    return step == last or (every is not None and step % every == 0)


def _require_finite(what: str, value: float, step: int) -> None:
    if not math.isfinite(value):
        raise LorakitError(
            f"the {what} turned {'NaN' if math.isnan(value) else 'infinite'} at step {step}, so the run "
            "stopped before saving that step. Try a lower lr or a wider precision."
        )
