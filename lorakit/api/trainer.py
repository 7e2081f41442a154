"""`Trainer`: a run that cells drive, a few steps at a time.

A `Trainer`'s side on each rank: the model, optimizer and loop that stay alive between its calls.
"""

import atexit
import math
import signal
import threading
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, Self

import pandas as pd
import torch
import torch.distributed as dist

from lorakit.api.calls import counting_signals, listed_prompts, listed_texts
from lorakit.api.preflight import for_ranks
from lorakit.api.run import Run, lorakit_errors_as_themselves
from lorakit.api.train import Supervisor, check_arguments, fitted, ready_to_train, recorder_from
from lorakit.checks import require_choice, require_count, require_number, require_seed
from lorakit.data.prepare import eval_examples, questions
from lorakit.engine import engine
from lorakit.engine.batches import grouped_micro_batches, load_batch
from lorakit.engine.engine import GlobalBatch, chosen_kernels, inference, save_state
from lorakit.engine.experiment import Experiment
from lorakit.engine.loop import Loop, evaluate_and_grade, train_state
from lorakit.engine.objective import Prepared
from lorakit.errors import ConfigError, brief_interrupt
from lorakit.files import StrPath, writing
from lorakit.kernels.sampler import batch_size_for_all, on_data_ranks
from lorakit.lora.inject import without_adapters
from lorakit.lora.layers import seed_for
from lorakit.parallel import process
from lorakit.parallel.randomness import random_state, set_random_state
from lorakit.parallel.spare_memory import keeps_resident, park_resident, spares
from lorakit.planning.fit import advising_on_memory
from lorakit.ranks.pool import Ranks, already_on_ranks, warm_ranks
from lorakit.storage.checkpoints import checkpoint_at, last_good, set_aside_after
from lorakit.storage.folder import LOG_NAMES, RunFolder
from lorakit.storage.identity import ResumePoint, run_info
from lorakit.storage.writer import EarlierRun, delete
from lorakit.tasks.text import responses
from lorakit.tasks.text.base import INFERENCE_BATCH_SIZE
from lorakit.tasks.text.responses import Responses, Rollout, RowLoss, policy_gradient, sample
from lorakit.views.progress import attending
from lorakit.views.tables import metrics_table


def parking_place(folder: RunFolder) -> Path:
    return folder.path / ".parked"


class Session:
    """The ranks' resident. Each of a trainer's calls is one job, which `call_session` hands to a method.

    Any other job first has the session `park`: it saves itself apart from the run's checkpoints, and gives up
    its model. So does a session after an error, which may have left the model in the middle of a pass. The
    trainer's next call finds no session, and opens one from what was parked.
    """

    def __init__(
        self, key: str, experiment: Experiment, prepared: Prepared, folder: RunFolder, start: ResumePoint
    ) -> None:
        self.key, self.has_failed = key, False
        self._folder, self._prepared, self._group = folder, prepared, dist.group.WORLD
        with (
            advising_on_memory(experiment, prepared),
            train_state(experiment, prepared, start.checkpoint) as state,
        ):
            self._log = recorder_from(start, state, folder)
            self._log.__enter__()
            self._log.pause()
            self.loop = Loop(state, folder.path, start.step, self._log, prepared.questions)
        self._state, self._warm = state, spares.pop("model", None)
        self._random = self._random_states()

    @contextmanager
    def active(self) -> Iterator[None]:
        """Each job starts with new random numbers, while dropout's have to go on where they were."""
        done, experiment = self.loop.done, self._state.experiment
        self._restore_random()
        try:
            with (
                chosen_kernels(experiment, self._state.task),
                advising_on_memory(experiment, self._prepared),
            ):
                yield
        except BaseException:
            self.has_failed = True
            raise
        finally:
            if self.loop.done != done:
                self._random = self._random_states()

    def train(self, steps: int | None, lr: float | None) -> tuple[int, str]:
        """Returns the step that it went on from, and what to tell the user."""
        before, state = self.loop.done, self._state
        with self._stepping(lr):
            last = state.last_step if steps is None else before + steps
            outcome = self.loop.run_until(last, past_patience=steps is not None)
        return before, self.loop.patience_note() if outcome == "out of patience" else ""

    def step(
        self, examples: list[Any], rows: Sequence[Any], loss: RowLoss | None, lr: float | None
    ) -> dict[str, Any]:
        state, indices = self._state, list(range(len(examples)))
        usual_rows = math.ceil(state.experiment.batch_size / state.layout.data_size())
        if loss is None:
            batch = state.batch_of(examples, indices, state.experiment.micro_batch_size or usual_rows)
        else:
            max_rows = state.experiment.micro_batch_size or max(usual_rows, INFERENCE_BATCH_SIZE)
            task = Responses(state.task, rows, loss)  # type: ignore[arg-type]
            parts = grouped_micro_batches(examples, state.layout, max_rows)
            batch = GlobalBatch(task, examples, indices, parts, sum(task.sizes(examples, indices)))
        with self._stepping(lr):
            row = self.loop.step(batch)
            self.loop.evaluate_if_due()
        return row

    def use(self, weights: str, function: Callable[..., Any], *args: Any) -> Any:
        """`function(model, task, *args)` with these weights."""
        state = self._state
        applied: Any = {"live": nullcontext, "base": lambda: without_adapters(state.model)}.get(weights)
        with (applied or state.ema.apply)():  # type: ignore[union-attr]
            return function(state.model, state.task, *args)

    def save(self) -> int:
        if self.loop.done:
            self.loop.save()
        return self.loop.done

    def close(self, save: bool) -> None:
        if save:
            self.save()
        self._log.__exit__(None)
        del spares["resident"]
        self._give_back_model()

    def park(self) -> None:
        place = parking_place(self._folder)
        is_whole = dist.group.WORLD is self._group and len(set(process.all_gather(self.loop.done))) == 1
        if is_whole and process.on_first_rank(self._folder.holds_run):
            if self.loop.done and not self.loop.is_saved:
                self._restore_random()
                save_state(self._state, self._folder.path, self.loop.done, into=place)
            with writing(place):
                place.mkdir(exist_ok=True)
            self._give_back_model()

    @contextmanager
    def _stepping(self, lr: float | None) -> Iterator[None]:
        schedule, done = self._state.schedule, self.loop.done
        held = schedule.held_rate
        schedule.held_rate = held if lr is None else lr
        self._log.resume()
        try:
            yield
        finally:
            self._log.pause()
            if self.loop.done == done:
                schedule.held_rate = held

    def _give_back_model(self) -> None:
        if self._warm is not None and not self.has_failed:
            spares["model"] = self._warm

    def _random_states(self) -> tuple[torch.Tensor, torch.Tensor]:
        return torch.get_rng_state(), random_state()

    def _restore_random(self) -> None:
        torch.set_rng_state(self._random[0])
        set_random_state(self._random[1])


def open_session(key: str, *args: Any) -> None:
    spares["resident"] = Session(key, *args)


@keeps_resident
def call_session(key: str, method: str, *args: Any) -> tuple[Any] | None:
    """The method's result, or None if that session isn't on these ranks."""
    session = spares.get("resident")
    if session is None or session.key != key:
        return None
    if any(process.all_reduce_numbers([session.has_failed], "MAX", dtype=torch.int32)):
        session.has_failed = True
        park_resident()
        return None
    with session.active():
        result = getattr(session, method)(*args)
    return (result if process.rank() == 0 else None,)


def sample_with(
    model: Any, task: Any, prompts: list[Any], n: int, seed: int, options: dict[str, Any]
) -> list[Rollout]:
    with inference(model, seed):
        return sample(model, task, prompts, n, options)


def logprobs_with(model: Any, task: Any, examples: list[Any], max_rows: int | None) -> list[list[float]]:
    responses = Responses(task, ())

    def of_batch(indices: range) -> list[list[float]]:
        return [each.tolist() for each in responses.logprobs(model, load_batch(responses, examples, indices))]

    size = batch_size_for_all(model, len(examples), max_rows or INFERENCE_BATCH_SIZE)
    batches = [range(len(examples))[start : start + size] for start in range(0, len(examples), size)]
    with inference(model, seed=0):
        return [row for batch in on_data_ranks(model, batches, of_batch) for row in batch]


_POLL_SECONDS = 0.1
_open: dict[Path, "Trainer"] = {}


class Trainer:
    """Keeps an experiment's model, optimizer and EMA alive on the ranks, while cells drive them.

        with lk.Trainer(exp, "runs/live") as trainer:
            trainer.train(20)
            trainer.generate("...")

    The arguments are those of `train`, and so are the step and the run folder, which `.run` opens. `weights`
    is `"live"`, `"ema"` or `"base"`. An interrupt or a bad argument keeps the trainer's state. If the ranks
    die, the next call says so and goes on from the last save.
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
            self._folder, start = supervisor.open(
                run_info(exp, self._prepared, count, device), may_pass_end=True
            )
            supervisor.writer.needs_a_step = True
            supervisor.resources.enter_context(attending(self._folder, "idles"))
            self._last_step, self._metrics = start.last_step, self._folder.log("metrics")
            size = self._run(_micro_batch_size, for_ranks(exp), self._prepared, self._folder)
            self._experiment = exp.replace(micro_batch_size=size)
            self._open_session(start)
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
        before, note = self._call("train", steps, _checked_rate(lr))
        if note:
            print(note)
        rows = self._metrics.rows()
        return metrics_table(rows[len(rows) - (self._done() - before) :])

    def step(
        self, rows: Any, loss: Callable[..., Any] | None = None, lr: float | None = None
    ) -> dict[str, Any]:
        """One optimizer step on these rows, however many, and its metrics.

        Rows with the data's columns get the task's loss. Those from `sample` with an `advantage` get the
        clipped policy-gradient loss. `loss=fn(logprobs, row)` gives a row's summed loss instead. Either sum
        is divided by all rows' response tokens.
        """
        rows, task = responses.listed_rows(rows), self._prepared.task
        if not (loss is None or callable(loss)):
            raise ConfigError(f"loss must be a function of (logprobs, row), not {loss!r:.80}.")
        has_advantages = isinstance(rows[0], Mapping) and "advantage" in rows[0]
        if loss is None and not (has_advantages or responses.are_sampled(rows)):
            return self._call("step", responses.data_examples(task, rows), (), None, _checked_rate(lr))
        examples = responses.response_examples(task, rows, "a loss on responses")
        if loss is None:
            responses.require_advantages(rows, examples)
        return self._call("step", examples, rows, loss or policy_gradient, _checked_rate(lr))

    def sample(self, prompts: Any, n: int = 1, seed: int | None = None, **options: Any) -> pd.DataFrame:
        """`n` answers to each prompt: `prompt, group, response, token_ids, logprobs, finished`.

        It samples from the whole distribution unless `options` say otherwise. `logprobs` are the model's, at
        temperature 1. With no `seed`, each call draws anew, and a rewind repeats the draws.
        """
        responses.require_decoder(self._prepared.task, "sample")
        require_count("n", n)
        prompts, weights = listed_prompts(prompts)[0], options.pop("weights", "live")
        if seed is None:
            seed = seed_for(self._experiment.seed, "sample", self._done(), self._samples_drawn)
            self._samples_drawn += 1
        require_seed(seed)
        found = self._use(weights, sample_with, prompts, n, seed, options)
        groups = [group for group in range(len(prompts)) for _ in range(n)]
        rows = [(prompts[group], group, *rollout) for group, rollout in zip(groups, found, strict=True)]
        return pd.DataFrame(rows, columns=["prompt", "group", *Rollout._fields])

    def logprobs(self, rows: Any, weights: str = "live") -> list[list[float]]:
        """The log-probabilities of each response's tokens, for rows from `sample` or like the data's."""
        examples = responses.response_examples(self._prepared.task, responses.listed_rows(rows), "logprobs")
        return self._use(weights, logprobs_with, examples, self._experiment.micro_batch_size)

    def evaluate(self, data: Any = None, weights: str = "live") -> dict[str, float]:
        """As `Run.evaluate`, with the weights as they are now."""
        experiment, prepared, notes = self._experiment, self._prepared, list[str]()
        examples = prepared.eval if data is None else eval_examples(prepared.task, data, notes=notes)
        if examples is None:
            raise ConfigError("this run has no held-out data. Pass some, as in evaluate('test.jsonl').")
        for note in notes:
            print(note)
        asked = questions(experiment, prepared.task, examples, data) if experiment.grade else []
        return self._use(weights, evaluate_and_grade, for_ranks(experiment), examples, asked)

    def generate(self, prompt: Any, *, weights: str = "live", seed: int = 0, **options: Any) -> Any:
        """As `Run.generate`, with the weights as they are now."""
        prompts, is_one = listed_prompts(prompt)
        answers = self._use(weights, engine.generate, prompts, seed, options)
        return answers[0] if is_one else answers

    def predict(self, texts: Any, *, weights: str = "live") -> Any:
        """As `Run.predict`, with the weights as they are now."""
        texts, is_one = listed_texts(texts)
        labels = self._use(weights, engine.predict, texts)
        return labels[0] if is_one else labels

    def save(self) -> int:
        """Write a checkpoint, and return its step. Step 0 needs none."""
        return self._call("save")

    def rewind(self, step: int) -> None:
        """Go back to a saved step, or to 0, bit for bit. Later logs go; later checkpoints move aside."""
        self._require_open()
        checkpoint = None if step == 0 and step is not False else checkpoint_at(self._folder.path, step)
        self._run(call_session, self._key, "close", False)
        if moved := self._go_back(ResumePoint(checkpoint, self._last_step, []), "rewound"):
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
            self._call("close", True)  # If saving fails, the trainer stays open and keeps its state.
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

    def _use(self, weights: str, function: Callable[..., Any], *args: Any) -> Any:
        require_choice("weights", weights, ("live", "ema", "base"))
        if weights == "ema" and self._experiment.ema is None:
            raise ConfigError("this run keeps no EMA. Train with ema=0.99, or use weights='live'.")
        return self._call("use", weights, function, *args)

    def _call(self, method: str, *args: Any) -> Any:
        self._require_open()
        done = self._done()
        try:
            while (reply := self._run(call_session, self._key, method, *args)) is None:
                self._reopen_session()
            return reply[0]
        finally:
            if self._done() != done:
                self._samples_drawn = 0

    def _reopen_session(self) -> None:
        """From where it was parked for another job, or else from the last save."""
        path, place = self._folder.path, parking_place(self._folder)
        checkpoint, notes = last_good(place) if place.exists() else (None, [])
        if checkpoint is None:
            checkpoint, notes = last_good(path)
        step = checkpoint.step if checkpoint else 0
        if not place.exists() or step != self._done():
            where = f"its save at step {step}" if step else "the start, since it was never saved"
            lost = f" Steps {step + 1} to {self._done()} are lost." if self._done() > step else ""
            notes.append(f"The trainer's ranks were restarted, so it goes on from {where}.{lost}")
        for note in notes:
            print(note)
        self._go_back(ResumePoint(checkpoint, self._last_step, []), "damaged")

    def _go_back(self, start: ResumePoint, reason: Any) -> list[Path]:
        step = start.step
        moved = set_aside_after(self._folder.path, step, reason=reason)
        if step != self._done():
            EarlierRun(self._folder).drop()
            self._samples_drawn = 0
            for name in LOG_NAMES:
                self._folder.log(name).drop_after(step)
        self._open_session(start)
        return moved

    def _open_session(self, start: ResumePoint) -> None:
        self._key = uuid.uuid4().hex
        self._run(open_session, self._key, for_ranks(self._experiment), self._prepared, self._folder, start)
        delete([parking_place(self._folder)])

    def _run(self, function: Callable[..., Any], *args: Any) -> Any:
        """Rank 0's result. An interrupt lets the job end well, and is raised then."""
        stop = self._folder.path / "STOP"
        delete([stop])
        with (
            counting_signals([signal.SIGINT]) as received,
            lorakit_errors_as_themselves(),
            attending(self._folder, "trains"),
            brief_interrupt(),
        ):
            job = self._ranks().submit(function, *args)
            try:
                while not job.wait(_POLL_SECONDS):
                    if len(received) > 1:
                        job.interrupt()
                    elif received and not stop.exists():
                        self._folder.request_stop()
                        print(
                            "Stopping cleanly. Interrupt again to stop at once, and risk the unsaved steps.",
                            flush=True,
                        )
            finally:
                delete([stop])
            if received:
                raise KeyboardInterrupt
            return job.result()[0]

    def _watch(self) -> None:
        while not self._closed.wait(_POLL_SECONDS):
            self._supervisor.progress.refresh()


def _micro_batch_size(*args: Any) -> int | None:
    return fitted(*args).micro_batch_size


def _checked_rate(lr: float | None) -> float | None:
    if lr is not None:
        require_number("lr", lr, 0)
    return lr if lr is None else float(lr)
