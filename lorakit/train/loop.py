"""The one loop: steps, with recording, evaluation, checkpoints and a clean stop around them."""

import math
import signal
from contextlib import nullcontext
from functools import partial
from pathlib import Path

from lorakit.checkpoint.run_checkpoint import Checkpoint, set_aside_after
from lorakit.checkpoint.snapshots import drop_snapshots_after, is_snapshot_step, save_snapshot
from lorakit.data.prepare import Prepared
from lorakit.errors import LorakitError
from lorakit.parallel import process
from lorakit.record.recorder import Recorder
from lorakit.runs.folder import RunFolder
from lorakit.runs.signals import counting_signals
from lorakit.train.evaluation import evaluate
from lorakit.train.experiment import Experiment
from lorakit.train.save_restore import restore_trainer, save_trainer
from lorakit.train.step import Trainer
from lorakit.train.warm_model import warm_model


def fit(experiment: Experiment, prepared: Prepared, path: Path, start: Checkpoint | None) -> str:
    """Train in a claimed folder, on every rank. Returns "finished" or "stopped"."""
    folder, done = RunFolder(path), start.step if start else 0
    # torchrun passes an interrupt on to its ranks; lorakit's own never see one.
    stop_signals = [signal.SIGTERM, *[signal.SIGINT] * process.under_torchrun()]
    with (
        counting_signals(stop_signals, raise_at=2) as received,
        warm_model(experiment, prepared.task, fresh=True) as warm,
    ):
        trainer = Trainer(experiment, prepared, warm.model)
        if start is not None:
            restore_trainer(trainer, start, warm.fingerprint)
        last = trainer.last_step
        # Only now is it certain that the run goes on, and that what lies beyond its start is in the way.
        process.on_first_rank(lambda: set_aside_after(path, done))
        if trainer.averages:
            process.on_first_rank(partial(drop_snapshots_after, path, trainer.averages.steps))

        def wants_stop() -> bool:
            return bool(received) or (process.rank() == 0 and folder.stop_requested())

        def evaluate_at(step: int, known: list[str]) -> None:
            if prepared.eval is None or not _is_due(step, experiment.eval_every, last):
                return
            for weights in ["live", "ema"] if trainer.ema else ["live"]:
                if weights not in known:
                    with trainer.ema.apply() if trainer.ema and weights == "ema" else nullcontext():
                        found = evaluate(
                            warm.model, prepared.task, prepared.eval, experiment, give_up=wants_stop
                        )
                    if found:
                        log.evaluation(step, weights, found)

        with Recorder(
            folder, warm.model, trainer.optimizer, ema=trainer.ema, first_step=done + 1, steps=last
        ) as log:
            if done:  # A kill may have come between that checkpoint and its evaluation.
                evals = process.on_first_rank(lambda: folder.rows("evals"))
                evaluate_at(done, [row["weights"] for row in evals if row["step"] == done])
            for step in range(done + 1, last + 1):
                result = trainer.step(step)
                log.wants_stop = bool(received)
                row = log(loss=result.loss, count=result.count, tokens=result.tokens)
                _require_finite(row, result.updated)
                if trainer.averages and is_snapshot_step(step, last, experiment.ema_snapshots or 0):
                    save_snapshot(path, trainer.averages)
                # The views always have the last step, so a stop may take one more quick step to measure.
                stopping = log.stop_requested and log.was_captured
                if stopping or _is_due(step, experiment.save_every, last):
                    save_trainer(trainer, path, step, warm.fingerprint)
                if stopping and step < last:
                    return "stopped"
                evaluate_at(step, [])
    return "finished"


def _is_due(step: int, every: int | None, last: int) -> bool:
    return step == last or (every is not None and step % every == 0)


def _require_finite(row: dict[str, float], updated: bool) -> None:
    # Under fp16 an overflow in the gradients only skips the step.
    for name, word in [("loss", "loss"), ("grad_norm", "gradient")][: 1 + updated]:
        if not math.isfinite(row[name]):
            raise LorakitError(
                f"the {word} turned {'NaN' if math.isnan(row[name]) else 'infinite'} at step {row['step']}, "
                "so the run stopped. Earlier checkpoints are untouched. Try a lower lr or a wider precision."
            )
