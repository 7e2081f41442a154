"""A `Trainer`'s side on each rank: the model, optimizer and loop that stay alive between its calls."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from lorakit.files import writing
from lorakit.lora.switch import without_adapters
from lorakit.parallel import process
from lorakit.parallel.randomness import random_state, set_random_state
from lorakit.parallel.spare_memory import keeps_resident, park_resident, spares
from lorakit.plan.fit import advising_on_memory
from lorakit.runs.folder import RunFolder
from lorakit.runs.resume import ResumePoint
from lorakit.runs.train import recorder_from
from lorakit.tasks.dealing import batch_size_for_all, on_data_ranks
from lorakit.tasks.responses import Responses, RowLoss
from lorakit.tasks.sampling import Rollout, sample
from lorakit.tasks.task import Prepared
from lorakit.tasks.text_task import INFERENCE_BATCH_SIZE
from lorakit.train.batches import grouped_micro_batches, load_batch
from lorakit.train.evaluation import inference
from lorakit.train.experiment import Experiment
from lorakit.train.loop import Loop, train_state
from lorakit.train.save_restore import save_state
from lorakit.train.step import GlobalBatch
from lorakit.train.warm_model import chosen_kernels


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
