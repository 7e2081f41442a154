"""`Trainer`: a run that cells drive, a few steps at a time."""

import atexit
import math
import signal
import threading
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self

import pandas as pd

from lorakit.api import jobs
from lorakit.api.calls import (
    POLL_SECONDS,
    ModelCalls,
    ModelOnRanks,
    follow,
    listed_prompts,
    listed_rows,
    lorakit_errors_as_themselves,
    no_held_out_data,
)
from lorakit.api.jobs import OpenLoop, Start, for_ranks
from lorakit.api.run import Run
from lorakit.api.supervisor import Supervisor
from lorakit.api.train import check_arguments, ready_to_train
from lorakit.checks import require_choice, require_count, require_number, require_seed
from lorakit.data.data import Data
from lorakit.data.encode import encode_every_row
from lorakit.engine.batches import GlobalBatch
from lorakit.engine.engine import Engine
from lorakit.engine.evaluation import HeldOut
from lorakit.engine.experiment import Experiment
from lorakit.errors import ConfigError, brief_interrupt
from lorakit.files import StrPath
from lorakit.lora.layers import seed_for
from lorakit.ranks.pool import Ranks, already_on_ranks, warm_ranks
from lorakit.storage.checkpoints import Weights, checkpoint_at, last_good, set_aside_after
from lorakit.storage.folder import LOG_NAMES, RunFolder
from lorakit.storage.writer import EarlierRun, delete
from lorakit.tasks.table import Task
from lorakit.tasks.text import responses
from lorakit.tasks.text.prompts import require_answers
from lorakit.views.progress import attending
from lorakit.views.tables import metrics_table

_open: dict[Path, "Trainer"] = {}


class Trainer(ModelCalls):
    """Keeps an experiment's model, optimizer and EMA alive on the ranks, while cells drive them.

        with lk.Trainer(exp, "runs/live") as trainer:
            trainer.train(20)
            trainer.generate("...")

    The arguments are those of `train`, and so are the step and the run folder, which `.run` opens. `weights`
    is `"live"`, `"ema"`, `"start"` or `"base"`. An interrupt or a bad argument keeps the trainer's state. If
    the ranks die, the next call says so and goes on from the last save.
    """

    def __init__(
        self,
        exp: Experiment,
        out: StrPath | None = None,
        *,
        device: str = "auto",
        ranks: Ranks | None = None,
        resume: bool = False,
        overwrite: bool = False,
        quiet: bool = False,
    ) -> None:
        check_arguments(exp, out, ranks, resume, ())
        if already_on_ranks():
            raise ConfigError("a Trainer drives ranks of its own. Under torchrun or %%ranks, use lk.train.")
        if out is not None and (resume or overwrite) and (earlier := _open.get(RunFolder(out).path)):
            earlier.close()  # The cell that made it is being run again.
        exp, self._prepared, count, device = ready_to_train(exp, out, ranks, device, resume, overwrite)
        self._experiment, self._key, self._samples_drawn = exp, uuid.uuid4().hex, 0
        self._ranks: Callable[[], Ranks] = lambda: (
            ranks if ranks and not ranks.closed else warm_ranks(count, device)
        )
        self._supervisor = supervisor = Supervisor(out, resume, overwrite, (), quiet)
        self._closed = threading.Event()
        with supervisor.resources:
            self._folder, start = supervisor.open(exp, self._prepared, count, device, may_pass_end=True)
            supervisor.writer.needs_a_step = True
            supervisor.resources.enter_context(attending(self._folder, "idles"))
            self._last_step, self._metrics = start.last_step, self._folder.log("metrics")
            size = self._run(jobs.fit_micro_batches, for_ranks(exp), self._prepared, self._folder)
            self._experiment = exp.replace(micro_batch_size=size)
            self._open_loop(start)
            supervisor.resources = supervisor.resources.pop_all()
        #: The run so far. Its views are up to date, and its results come from the last save.
        self.run = Run(self._folder.path, experiment=exp, ranks=ranks, device=device)
        self._watcher = threading.Thread(target=self._watch, name="lorakit-trainer", daemon=True)
        self._watcher.start()
        _open[self._folder.path] = self
        atexit.register(self.close)

    def train(self, steps: int | None = None, lr: float | None = None) -> pd.DataFrame:
        """Take the experiment's next `steps`, by default up to its end, and return their metrics.

        `lr` replaces the schedule from here on. However a run is cut into calls, it equals `lk.train`.
        """
        if steps is not None:
            require_count("steps", steps, 0)
        require_answers(self._prepared.task.objective)
        with attending(self._folder, "trains", until=self._done() + steps if steps else self._last_step):
            before, note = self._call(jobs.call_loop, OpenLoop.train, steps, _checked_rate(lr))
        if note:
            print(note)
        rows = self._metrics.rows()
        return metrics_table(rows[len(rows) - (self._done() - before) :])

    def step(
        self, rows: Any, loss: Callable[..., Any] | None = None, lr: float | None = None, *, kl: float = 0.0
    ) -> dict[str, Any]:
        """One optimizer step on these rows, however many, and its metrics.

        Rows with the data's columns get the task's loss. Those from `sample` with an `advantage` get the
        clipped policy-gradient loss. `loss=fn(logprobs, row)` gives a row's summed loss instead. Either sum
        is divided by all rows' response tokens. To either, `kl` adds that multiple of an estimate of the KL
        divergence from the model as the run began, and the metrics then report the estimate as `kl`.
        """
        rows, lr = listed_rows(rows), _checked_rate(lr)
        require_number("kl", kl, 0)
        if not (loss is None or callable(loss)):
            raise ConfigError(f"loss must be a function of (logprobs, row), not {loss!r:.80}.")
        has_advantages = isinstance(rows[0], Mapping) and "advantage" in rows[0]
        if loss is None and not (has_advantages or _are_sampled(rows)):
            if kl:
                raise ConfigError(
                    "kl is for rows with an advantage, or for loss=. Give either, or leave kl out."
                )
            return self._call(jobs.call_loop, OpenLoop.step, lr, _batch_of, self._examples(rows))
        examples = self._responses(rows, "a loss on responses")
        if loss is None:
            responses.require_advantages(rows, examples)
        batch = (responses.response_batch, examples, rows, loss or responses.policy_gradient, float(kl))
        return self._call(jobs.call_loop, OpenLoop.step, lr, *batch)

    def sample(self, prompts: Any, n: int = 1, seed: int | None = None, **options: Any) -> pd.DataFrame:
        """`n` answers to each prompt: `prompt, group, response, token_ids, logprobs, finished`.

        It samples from the whole distribution unless `options` say otherwise. `logprobs` are the model's, at
        temperature 1. With no `seed`, each call draws anew, and a rewind repeats the draws. With `system=`,
        `tools=` or `image=`, a column `prompt_options` tells `step` and `logprobs` how to write the prompt.
        """
        responses.require_decoder(self._prepared.task.objective, "sample")
        require_count("n", n)
        prompts, weights = (
            listed_prompts(prompts, self._prepared.task.roles)[0],
            options.pop("weights", "live"),
        )
        if seed is None:
            seed = seed_for(self._experiment.seed, "sample", self._done(), self._samples_drawn)
            self._samples_drawn += 1
        require_seed(seed)
        found = self._model_on_ranks(weights).call(responses.sample, prompts, n, seed, options)
        groups = [group for group in range(len(prompts)) for _ in range(n)]
        rows = [(prompts[group], group, *rollout) for group, rollout in zip(groups, found, strict=True)]
        frame = pd.DataFrame(rows, columns=["prompt", "group", *responses.Rollout._fields])
        shared = {name: options[name] for name in responses.PROMPT_OPTIONS if options.get(name) is not None}
        return frame.assign(prompt_options=[shared] * len(frame)) if shared else frame

    def logprobs(self, rows: Any, weights: str = "live") -> list[list[float]]:
        """The log-probabilities of each response's tokens, for rows from `sample` or like the data's."""
        examples = self._responses(listed_rows(rows), "logprobs")
        return self._model_on_ranks(weights).call(responses.logprobs, examples)

    def save(self) -> int:
        """Write a checkpoint, and return its step. Step 0 needs none."""
        return self._call(jobs.call_loop, OpenLoop.save)

    def rewind(self, step: int) -> None:
        """Go back to a saved step, or to 0, bit for bit. It drops later logs and moves later saves."""
        self._require_open()
        checkpoint = None if step == 0 and step is not False else checkpoint_at(self._folder.path, step)
        self._run(jobs.close_loop, self._key, False)
        if moved := self._go_back(Start(checkpoint, self._last_step), "rewound"):
            print(f"The checkpoints after step {step} are set aside, as in {moved[0]}.")

    def close(self) -> None:
        """Save, and end the run. Closing it again does nothing."""
        self._close("finished")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._close("finished" if kind is None else "stopped")

    def __repr__(self) -> str:
        state = "closed" if self._closed.is_set() else "open"
        return f"<Trainer {str(self._folder.path)!r}: {state}, at step {self._done()}>"

    def _close(self, outcome: str) -> None:
        if self._closed.is_set():
            return
        is_there = self._folder.holds_run()
        if is_there:
            self._call(jobs.close_loop, True)  # If saving fails, the trainer stays open and keeps its state.
        self._closed.set()
        self._watcher.join()
        atexit.unregister(self.close)
        del _open[self._folder.path]
        self._supervisor.writer.outcome = outcome
        self._supervisor.resources.close()

    def _done(self) -> int:
        return self._metrics.last().get("step", 0)

    def _require_open(self) -> None:
        if self._closed.is_set():
            raise ConfigError(
                f"this trainer is closed. Go on with lk.Trainer(exp, {str(self.run.path)!r}, resume=True)."
            )

    def _model_on_ranks(self, weights: Weights) -> ModelOnRanks:
        require_choice("weights", weights, ("live", "ema", "start", "base"))
        if weights == "ema" and self._experiment.ema is None:
            raise ConfigError("this run keeps no EMA. Train with ema=0.99, or use weights='live'.")

        def call(function: Callable[..., Any], *args: Any) -> Any:
            return self._call(jobs.call_loop, OpenLoop.use, function, *args, weights)

        return ModelOnRanks(self._experiment, self._prepared.task, call)

    def _held_out(self, experiment: Experiment, task: Task) -> HeldOut:
        if self._prepared.held_out is None:
            raise no_held_out_data()
        return self._prepared.held_out

    def _examples(self, rows: list[Any]) -> list[Any]:
        """Rows with the data's columns are encoded here, so that a bad one never reaches the ranks."""
        encoder, objective = self._prepared.task
        require_answers(objective)
        return (
            encode_every_row(encoder, Data.of(rows, encoder.roles).source(rows, "rows")) if encoder else rows
        )

    def _responses(self, rows: list[Any], what: str) -> list[Any]:
        """An example for each row, which holds a prompt and one response."""
        decoder = responses.require_decoder(self._prepared.task.objective, what)
        if _are_sampled(rows):
            return responses.sampled_examples(decoder.encoder, rows)
        examples = self._examples(rows)
        if len(examples) != len(rows) or "labels" not in examples[0]:
            raise ConfigError(
                f"{what} takes one response to a row, and these have more, or a text over max_length. "
                "Give shorter rows, or rows from sample()."
            )
        return examples

    def _call(self, job: Callable[..., Any], *args: Any) -> Any:
        """Run a job on the open loop, which is opened again if the ranks no longer have it."""
        self._require_open()
        done = self._done()
        try:
            while (reply := self._run(job, self._key, *args)) is None:
                self._reopen_loop()
            return reply[0]
        finally:
            if self._done() != done:
                self._samples_drawn = 0

    def _reopen_loop(self) -> None:
        """Go on from where the loop was suspended for another job, or else from the last save."""
        path, place = self._folder.path, jobs.parking_place(self._folder)
        checkpoint, notes = last_good(place) if place.exists() else (None, [])
        if checkpoint is None:
            checkpoint, notes = last_good(path)
        step = checkpoint.step if checkpoint else 0
        if not place.exists() or step < self._done() - 1:  # The log also has a step that was NaN.
            where = f"its save at step {step}" if step else "the start, since it was never saved"
            lost = f" Steps {step + 1} to {self._done()} are lost." if self._done() > step else ""
            notes.append(f"The trainer's ranks were restarted, so it goes on from {where}.{lost}")
        for note in notes:
            print(note)
        self._go_back(Start(checkpoint, self._last_step), "damaged")

    def _go_back(self, start: Start, reason: Any) -> list[Path]:
        step = start.step
        moved = set_aside_after(self._folder.path, step, reason=reason)
        if step != self._done():
            EarlierRun(self._folder).drop()
            self._samples_drawn = 0
            for name in LOG_NAMES:
                self._folder.log(name).drop_after(step)
        self._open_loop(start)
        return moved

    def _open_loop(self, start: Start) -> None:
        self._key = uuid.uuid4().hex
        self._run(jobs.open_loop, self._key, for_ranks(self._experiment), self._prepared, self._folder, start)
        delete([jobs.parking_place(self._folder)])

    def _run(self, function: Callable[..., Any], *args: Any) -> Any:
        """Rank 0's result. After an interrupt the job ends cleanly, and only then is the interrupt raised."""
        stop = self._folder.path / "STOP"
        delete([stop])
        with lorakit_errors_as_themselves(), attending(self._folder, "trains"), brief_interrupt():
            job = self._ranks().submit(function, *args)
            try:
                if follow(job, self._folder, [signal.SIGINT]):
                    raise KeyboardInterrupt
            finally:
                delete([stop])
            return job.result()[0]

    def _watch(self) -> None:
        while not self._closed.wait(POLL_SECONDS):
            self._supervisor.progress.refresh()


def _batch_of(engine: Engine, examples: list[Any]) -> GlobalBatch:
    usual_rows = math.ceil(engine.experiment.batch_size / engine.layout.data_size())
    return engine.batch_of(
        examples, list(range(len(examples))), engine.experiment.micro_batch_size or usual_rows
    )


def _are_sampled(rows: list[Any]) -> bool:
    return all(isinstance(row, Mapping) and "token_ids" in row and "prompt" in row for row in rows)


def _checked_rate(lr: float | None) -> float | None:
    if lr is not None:
        require_number("lr", lr, 0)
    return lr if lr is None else float(lr)
