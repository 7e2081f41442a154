"""The jobs that `train`, `Trainer` and `Run` send to the ranks. Each opens an engine or finds an open one."""

import copy
import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from lorakit.api.calls import counting_signals
from lorakit.data.prepare import Prepared
from lorakit.engine.build import precision_of
from lorakit.engine.checkpoint import in_saved_precision
from lorakit.engine.engine import Engine, WeightChoice
from lorakit.engine.experiment import Experiment
from lorakit.engine.loop import Loop
from lorakit.engine.objective import Objective
from lorakit.engine.overflow import despite_overflow
from lorakit.files import writing
from lorakit.models.hub import Snapshots
from lorakit.parallel import process
from lorakit.parallel.randomness import own_random_state
from lorakit.planning.fit import advising_on_memory, fitting_size, micro_batch_size
from lorakit.ranks.rank_state import RankState, takes_rank_state
from lorakit.recording.recorder import LoopRecorder
from lorakit.storage.checkpoints import Checkpoint
from lorakit.storage.folder import RunFolder


class Start(NamedTuple):
    """Where a run begins and ends."""

    checkpoint: Checkpoint | None
    last_step: int
    #: Whether a new `lr` replaces a rate that a `Trainer` was holding.
    drops_held_rate: bool = False

    @property
    def step(self) -> int:
        return self.checkpoint.step if self.checkpoint else 0


def for_ranks(experiment: Experiment) -> Experiment:
    """The experiment with the paths of the hub's files. The ranks get its data separately, as examples."""
    light = copy.copy(experiment)
    vars(light).update(data=(), snapshots=Snapshots())
    return light


@takes_rank_state
def train_to_end(
    state: RankState, experiment: Experiment, prepared: Prepared, folder: RunFolder, start: Start
) -> str:
    """The job of `lk.train`. Returns the run's outcome."""
    experiment = experiment.replace(micro_batch_size=fit_micro_batches(state, experiment, prepared, folder))
    # torchrun passes an interrupt on to its ranks. lorakit's own ranks never see one.
    stop_signals = [signal.SIGTERM, signal.SIGINT] if process.under_torchrun() else [signal.SIGTERM]
    with counting_signals(stop_signals, raise_at=2) as received:
        engine, log = _open(state, experiment, prepared, folder, start, received)
        with _advising(engine, prepared), engine.active(), log:
            loop = _loop(engine, log, prepared, folder)
            with loop.saving_on_failure():
                outcome = loop.run_until(engine.last_step)
    state.cache = engine.release()
    if outcome == "out of patience" and process.rank() == 0:
        print(loop.patience_note())
    return "stopped" if outcome == "stopped" else "finished"


@takes_rank_state
def call_stored(
    state: RankState,
    experiment: Experiment,
    objective: Objective,
    weights: WeightChoice,
    function: Callable[..., Any],
    *args: Any,
) -> Any:
    """The job of a `Run`. After an error the model is in an unknown state, so it isn't cached."""
    with own_random_state(experiment.seed):
        engine = Engine.to_use(experiment, objective, weights, state.take_cache)
        with engine.active():
            result = despite_overflow(
                partial(function, engine, *args, weights),
                partial(engine.switch_to_fp32, experiment.micro_batch_size),
            )
    state.cache = engine.release()
    return result


@takes_rank_state
def wait_for_turn(state: RankState) -> None:
    """A job that does nothing, and leaves the cached model where it is."""


@takes_rank_state
def fit_micro_batches(state: RankState, experiment: Experiment, prepared: Prepared, folder: RunFolder) -> Any:
    """Precompute what the task needs, and return the micro-batch size, with `"auto"` resolved."""
    prepared.precompute(experiment, state.take_cache)
    size = micro_batch_size(experiment, prepared)
    if experiment.micro_batch_size == "auto":
        process.on_first_rank(lambda: folder.update_info(micro_batch_size=size))
    return size


def _open(
    state: RankState,
    experiment: Experiment,
    prepared: Prepared,
    folder: RunFolder,
    start: Start,
    signals: Sequence[int] = (),
) -> tuple[Engine, LoopRecorder]:
    resumed = in_saved_precision(experiment, start.checkpoint)
    if precision_of(resumed) != precision_of(experiment):  # The micro-batches were fitted to the other one.
        resumed = resumed.replace(micro_batch_size=fitting_size(resumed, prepared))
    with advising_on_memory(prepared, lambda: (resumed, start.checkpoint is None)):
        engine = Engine.to_train(
            resumed, prepared.task.objective, prepared.train, state.take_cache, start.checkpoint
        )
    engine.last_step = start.last_step
    if start.drops_held_rate:
        engine.schedule.held_rate = None
    steps = {"first_step": start.step + 1, "steps": start.last_step}
    return engine, LoopRecorder(
        folder, engine.model, engine.optimizer, ema=engine.ema, signals=signals, **steps
    )


def _loop(engine: Engine, log: LoopRecorder, prepared: Prepared, folder: RunFolder) -> Loop:
    return Loop(engine, folder.path, log, prepared.held_out, partial(fitting_size, prepared=prepared))


def _advising(engine: Engine, prepared: Prepared) -> AbstractContextManager[None]:
    return advising_on_memory(prepared, lambda: (engine.experiment, not engine.has_overflowed))


def parking_place(folder: RunFolder) -> Path:
    return folder.path / ".parked"


class OpenLoop:
    """The loop that each rank keeps between a Trainer's calls.

    Before any other job runs, and after an error, the loop is suspended: it saves its state beside the run's
    checkpoints and gives up its model. The Trainer's next call finds no loop, and opens one from that state.
    """

    def __init__(
        self, key: str, engine: Engine, log: LoopRecorder, prepared: Prepared, folder: RunFolder
    ) -> None:
        self.key, self.engine, self.log, self.prepared, self.folder = key, engine, log, prepared, folder
        self.has_failed, self._group = False, dist.group.WORLD
        log.__enter__()
        log.pause()
        self.loop = _loop(engine, log, prepared, folder)

    def train(self, steps: int | None, lr: float | None) -> tuple[int, str]:
        """Returns the step that it started after, and a note for the user."""
        before = self.engine.done
        with self._stepping(lr):
            last = self.engine.last_step if steps is None else before + steps
            outcome = self.loop.run_until(last, past_patience=steps is not None)
        return before, self.loop.patience_note() if outcome == "out of patience" else ""

    def step(self, lr: float | None, make_batch: Callable[..., Any], *args: Any) -> dict[str, Any]:
        """One step on `make_batch(engine, *args)`."""
        with self._stepping(lr):
            row = self.loop.step(partial(make_batch, self.engine, *args))
            self.loop.evaluate_if_due()
        return row

    def use(self, function: Callable[..., Any], *args: Any) -> Any:
        return self.loop.despite_overflow(function, self.engine, *args)

    def save(self) -> int:
        self.loop.save()
        return self.engine.done

    def suspend(self) -> Any:
        engine, place = self.engine, parking_place(self.folder)
        # After a failure the ranks may have a new process group, or disagree on the last step.
        is_consistent = dist.group.WORLD is self._group and len(set(process.all_gather(engine.done))) == 1
        if not (is_consistent and process.on_first_rank(self.folder.holds_run)):
            return None
        if engine.done and not self.loop.is_saved and engine.is_intact:
            engine.save(self.folder.path, into=place)
        with writing(place):
            place.mkdir(exist_ok=True)
        return None if self.has_failed else engine.release()

    @contextmanager
    def _stepping(self, lr: float | None) -> Iterator[None]:
        """Record the steps inside. A new `lr` is held from here on, unless no step is taken."""
        schedule, done = self.engine.schedule, self.engine.done
        held = schedule.held_rate
        schedule.held_rate = held if lr is None else lr
        self.log.resume()
        try:
            yield
        finally:
            self.log.pause()
            if self.engine.done == done:
                schedule.held_rate = held


@takes_rank_state
def open_loop(
    state: RankState, key: str, experiment: Experiment, prepared: Prepared, folder: RunFolder, start: Start
) -> None:
    engine, log = _open(state, experiment, prepared, folder, start)
    with _advising(engine, prepared), engine.active():
        state.resident = OpenLoop(key, engine, log, prepared, folder)


@takes_rank_state
def call_loop(state: RankState, key: str, method: Callable[..., Any], *args: Any) -> tuple[Any] | None:
    """The result of a method of `OpenLoop`, in a tuple, or None if that loop isn't open on these ranks."""
    resident = state.resident
    if not isinstance(resident, OpenLoop) or resident.key != key:
        return None
    if any(process.all_reduce_numbers([resident.has_failed], "MAX", dtype=torch.int32)):
        resident.has_failed = True
        state.take_cache()
        return None
    try:
        with (
            resident.engine.active(),
            _advising(resident.engine, resident.prepared),
            resident.loop.saving_on_failure(into=parking_place(resident.folder)),
        ):
            result = method(resident, *args)
    except BaseException:
        resident.has_failed = True
        raise
    return (result if process.rank() == 0 else None,)


@takes_rank_state
def close_loop(state: RankState, key: str, save: bool) -> tuple[None] | None:
    """Like `call_loop`, it returns None if that loop isn't open."""

    def close(resident: OpenLoop) -> None:
        if save:
            resident.save()
        resident.log.__exit__(None)
        state.resident, state.cache = None, resident.engine.release()

    return call_loop(state, key, close)
