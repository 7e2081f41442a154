"""The training loop: steps, with evaluations, checkpoints and a clean stop around them."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any, Literal, Protocol

from lorakit.engine.batches import GlobalBatch
from lorakit.engine.engine import Engine, StepResult
from lorakit.engine.evaluation import Best, HeldOut, answers_to, mean_grade, sample_prompts
from lorakit.engine.experiment import Experiment
from lorakit.engine.overflow import Result, despite_overflow
from lorakit.engine.rescue import Rescue
from lorakit.errors import ConfigError, LorakitError
from lorakit.parallel import process
from lorakit.parallel.gradients import sum_over_ranks
from lorakit.storage.checkpoints import (
    checkpoints,
    delete_old,
    drop_snapshots_after,
    is_snapshot_step,
    replace_temporary,
    save_snapshot,
    set_aside_after,
)

Outcome = Literal["finished", "stopped", "out of patience"]


class StepLog(Protocol):
    """Where the loop writes its numbers, and learns that it should stop.

    The recorder implements it. Every rank makes the same calls, and gets the same answers.
    """

    @property
    def should_stop(self) -> bool:
        """Whether the step that was just logged is to be the last."""

    def __call__(self, *, loss: float, count: float, tokens: int, **numbers: float) -> dict[str, Any]:
        """Log a step from this rank's sums, and return its metrics."""

    @property
    def clock(self) -> float:
        """The seconds that had passed when the last step was logged."""

    def evaluation(self, step: int, weights: str, metrics: Mapping[str, float]) -> None: ...

    def samples(self, step: int, rows: Sequence[Mapping[str, str]]) -> None: ...

    def rows(self, log: str) -> list[dict[str, Any]]:
        """What the log of "evals" or of "samples" has so far."""

    def start_step(self) -> None:
        """Start the clock for the coming step."""

    def discard_step(self) -> None:
        """Forget what was measured since `start_step`, because the step is taken again."""

    def following(self, engine: Engine) -> AbstractContextManager[None]:
        """Let go of the engine's model and optimizer, and after the block take up its new ones."""

    def measure_next(self) -> None:
        """Sample the coming step for the views."""

    def poll_stop(self) -> bool:
        """Between steps: whether any rank has been asked to stop."""


class Loop:
    """Takes steps, and after each does what is due: a snapshot, a checkpoint, an evaluation.

    `lk.train` calls `run_until` once, and a `Trainer` again and again. Every rank makes the same calls.
    `fitting_size` gives the micro-batch size to go on with, if an overflow moves the run to fp32.
    """

    def __init__(
        self,
        engine: Engine,
        run: Path,
        log: StepLog,
        held_out: HeldOut | None,
        fitting_size: Callable[[Experiment], int | None],
    ) -> None:
        self.engine, self.experiment = engine, engine.experiment
        self.run, self.log, self.held_out = run, log, held_out
        self._rescue, self._fitting_size = Rescue(engine, run), fitting_size
        self.is_saved = True  # No step has been taken since the engine was loaded.
        self._check_goal()
        saved = process.on_first_rank(self._set_later_steps_aside)
        self.is_saved, self._saved_at = engine.done in saved, log.clock
        evaluations, goal = log.rows("samples" if held_out is None else "evals"), self.experiment.goal
        self._evaluated = {row.get("weights", "live") for row in evaluations if row["step"] == engine.done}
        self.best = Best.of(goal, evaluations, among=saved) if goal else None

    def run_until(self, last: int, *, past_patience: bool = False) -> Outcome:
        """Take the experiment's steps up to `last`; with `past_patience`, even if patience had run out."""
        engine, first = self.engine, self.engine.done
        self.evaluate_if_due()  # A kill or a stop may have come between a step and its evaluation.
        if self._exhausts_patience(self.best) and not past_patience and engine.done < last:
            return "out of patience"
        while engine.done < last:
            if engine.done + 1 == last > first + 1:  # The views show where a Trainer's call ended.
                self.log.measure_next()
            self.step()
            if self.log.should_stop and engine.done < last:
                return "stopped"
            if self.evaluate_if_due() and self._exhausts_patience(self.best) and engine.done < last:
                return "out of patience"
        return "finished"

    def step(self, make_batch: Callable[[], GlobalBatch] | None = None) -> dict[str, Any]:
        """Take one step, by default on the experiment's batch, log it and save it if that is due."""
        engine, experiment, step = self.engine, self.experiment, self.engine.done + 1
        if self.best and self._is_evaluation_due(step) and self._exhausts_patience(self.best.after(step, {})):
            self.log.measure_next()  # It may be the last step, which the views always show.
        result = self.despite_overflow(self._update, make_batch)
        was_saved, self.is_saved, self._evaluated = self.is_saved, False, set()
        if make_batch and not result.updated:  # The caller may try other rows, so nothing is logged.
            self._require_finite("loss", sum_over_ranks(result.loss), was_saved)
            self._require_finite("gradient", math.nan, was_saved)
        row = self.log(loss=result.loss, count=result.count, tokens=result.tokens, **result.metrics)
        self._require_finite("loss", row["loss"], was_saved)
        self._require_finite("gradient", row["grad_norm"], was_saved)
        if engine.averages and is_snapshot_step(step, engine.last_step, experiment.ema_snapshots or 0):
            save_snapshot(self.run, engine.averages)
        if self.log.should_stop or _is_due(step, experiment.save_every, engine.last_step):
            self.save()
        elif experiment.save_minutes and self.log.clock - self._saved_at >= 60 * experiment.save_minutes:
            self.save(temporary=True)
        return row

    def despite_overflow(self, function: Callable[..., Result], *args: Any) -> Result:
        """`function(*args)`, which uses the engine. If it overflows in fp16, the run goes on in fp32."""
        return despite_overflow(partial(function, *args), self._switch_to_fp32)

    def save(self, *, temporary: bool = False) -> None:
        """Write a checkpoint, unless this step has one. The next one replaces a `temporary` one."""
        step = self.engine.done
        if not step:
            return
        if not self.is_saved:
            self.engine.save(self.run)
        self.is_saved, self._saved_at = True, self.log.clock
        process.on_first_rank(partial(replace_temporary, self.run, step, is_temporary=temporary))
        if not temporary:
            self._delete_old()

    def saving_on_failure(self, into: Path | None = None) -> AbstractContextManager[None]:
        """Inside the block, an error on any rank saves the last good step, in the run or `into` a folder."""
        return self._rescue.guarding(lambda: self.is_saved, into)

    def evaluate_if_due(self) -> bool:
        """Returns whether the last step is one to evaluate."""
        if not self._is_evaluation_due(self.engine.done):
            return False
        for weights in ("live", "ema") if self.engine.ema else ("live",):
            if weights not in self._evaluated:
                self._evaluate(weights)
        return True

    def patience_note(self) -> str:
        assert self.best is not None
        return (
            f"No new best {self.best.metric} in {self.best.evaluations_since} evaluations, so the run ends "
            f"at step {self.engine.done}. The best is step {self.best.step}."
        )

    def _update(self, make_batch: Callable[[], GlobalBatch] | None) -> StepResult:
        """A step whose fp16 gradients overflow is repeated with a lower loss scale, so no batch is lost."""
        engine, batch = self.engine, make_batch() if make_batch else None
        self.log.start_step()
        while not (result := engine.step(batch)).updated and engine.scaler.enabled:
            engine.undo_skipped_step()
            self.log.discard_step()
        return result

    def _switch_to_fp32(self) -> None:
        engine = self.engine
        if not self.is_saved:  # The model may not fit in fp32.
            self.save(temporary=True)
        if process.rank() == 0:
            where = f"after step {engine.done}" if engine.done else "from the start"
            print(f"The model overflows in fp16, so the run goes on in fp32 {where}. No step is lost.")
        with self.log.following(engine):
            engine.switch_to_fp32(self._fitting_size(engine.experiment.replace(precision="fp32")))
        self._rescue.find_parameters()
        if engine.done:  # A resume and an export take their precision from the checkpoint.
            engine.save(self.run)

    def _evaluate(self, weights: str) -> None:
        engine, held_out, step = self.engine, self.held_out, self.engine.done
        if held_out is None:
            self._sample(weights, [])
            self._evaluated.add(weights)
            return
        metrics = self.despite_overflow(engine.evaluate, held_out.examples, weights, self.log.poll_stop)
        if not metrics:
            return
        answers = []
        if self.experiment.grade:
            answers = self.despite_overflow(answers_to, engine, held_out, weights)
            metrics["grade"] = mean_grade(engine, held_out, answers)
        best = self.best.after(step, metrics) if self.best and weights == "live" else None
        # Save before logging, so that the log never names a best step that has no checkpoint.
        if best and (best.step == step or self._exhausts_patience(best)):
            self.save()
        self.log.evaluation(step, weights, metrics)
        self._sample(weights, answers)
        self._evaluated.add(weights)
        if best:
            self.best = best
            self._delete_old()

    def _sample(self, weights: str, graded: list[Any]) -> None:
        """Log the answers that `samples` asks for. Those that were just `graded` needn't be made again."""
        engine, objective, experiment = self.engine, self.engine.objective, self.experiment
        prompts, options = sample_prompts(experiment, self.held_out)
        if not prompts or (weights != "live" and not objective.shows_ema_samples):
            return
        answers = graded
        if not graded or experiment.listed_samples or experiment.sample_options:
            seed = options.pop("seed", 0)
            inputs = [each.prompt for each in prompts]
            answers = self.despite_overflow(engine.answer, inputs, options, seed, weights)

        def rows() -> list[dict[str, str]]:
            return [
                {"prompt": each.prompt_text}
                | objective.sample_entry(answer, self.run, f"{engine.done:08d}-{weights}-{number}")
                | ({"weights": weights} if objective.shows_ema_samples else {"expected": each.expected})
                for number, (each, answer) in enumerate(zip(prompts, answers, strict=False))
            ]

        self.log.samples(engine.done, process.on_first_rank(rows))

    def _require_finite(self, what: str, value: float, was_saved: bool) -> None:
        if not math.isfinite(value):
            step = self.engine.done
            self.engine.undo_skipped_step()
            self.is_saved = was_saved
            raise LorakitError(
                f"the {what} turned {'NaN' if math.isnan(value) else 'infinite'} at step {step}, so that "
                "step wasn't taken. Check its rows, or try a lower lr or a wider precision."
            )

    def _is_evaluation_due(self, step: int) -> bool:
        has_data = self.held_out is not None or bool(self.experiment.listed_samples)
        return has_data and step > 0 and _is_due(step, self.experiment.eval_every, self.engine.last_step)

    def _exhausts_patience(self, best: Best | None) -> bool:
        patience = self.experiment.patience
        return best is not None and patience is not None and best.evaluations_since >= patience

    def _delete_old(self) -> None:
        spared = self.best.step if self.best else None
        process.on_first_rank(partial(delete_old, self.run, self.experiment.keep, spared=spared))

    def _set_later_steps_aside(self) -> list[int]:
        """The resume succeeded, so later checkpoints move aside. Returns the steps that are still saved."""
        set_aside_after(self.run, self.engine.done)
        if self.engine.averages:
            drop_snapshots_after(self.run, self.engine.averages.steps)
        return [checkpoint.step for checkpoint in checkpoints(self.run)]

    def _check_goal(self) -> None:
        """Evaluate two examples, to find a misspelt `best=` before any step is taken."""
        metric = Best(self.experiment.goal or "min loss").metric
        if metric == "loss" or self.held_out is None:
            return
        examples = self.held_out.examples
        first = [examples[index] for index in range(min(2, len(examples)))]
        names = list(self.despite_overflow(self.engine.evaluate, first))
        if self.experiment.grade:
            names.append("grade")
        if metric not in names:
            raise ConfigError(
                f"best={self.experiment.best!r} names no metric of this run. It has: {', '.join(names)}."
            )


def _is_due(step: int, every: int | None, last: int) -> bool:
    return step == last or (every is not None and step % every == 0)
