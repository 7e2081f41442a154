"""Calls on the ranks, from the caller's side: their arguments, their errors, and interrupts."""

import signal
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from lorakit.data.data import Data
from lorakit.data.prepare import prepare_held_out
from lorakit.engine.engine import Engine
from lorakit.engine.evaluation import HeldOut, evaluate_and_grade
from lorakit.engine.experiment import Experiment
from lorakit.errors import ConfigError, DataError, LorakitError, RankError
from lorakit.ranks.job import Job
from lorakit.storage.checkpoints import Weights
from lorakit.storage.folder import RunFolder
from lorakit.tasks.chat.messages import is_one_chat
from lorakit.tasks.table import Task

POLL_SECONDS = 0.1
_TRAINED_ON = {"generate": "text, prompts, messages or audio", "predict": "label= or score="}


class ModelOnRanks(NamedTuple):
    experiment: Experiment
    task: Task
    #: `call(function, *args)` returns `function(engine, *args, weights)` from the ranks.
    call: Callable[..., Any]


class ModelCalls(ABC):
    """The methods that a `Run` and a `Trainer` share. They differ only in how they reach an engine."""

    def evaluate(self, data: Any = None, weights: Weights = "live") -> dict[str, float]:
        """`loss`, `examples` and the other metrics, on the held-out data or on other rows like it."""
        experiment, task, call = self._model_on_ranks(weights)
        if data is None:
            held_out = self._held_out(experiment, task)
        else:
            held_out, notes = prepare_held_out(experiment, task, Data.of(data, task.roles))
            for note in notes:
                print(note)
        return call(evaluate_and_grade, held_out)

    def generate(self, prompt: Any, *, weights: Weights = "live", seed: int = 0, **options: Any) -> Any:
        """The answer to a prompt, formatted as in training, or a list of answers to a list of prompts.

        A prompt is a string, a dict of a template's columns, or a list of chat messages. `options` such
        as `max_new_tokens` and `do_sample` go to transformers. Decoding is greedy by default.
        A diffusers pipeline gives a PIL image or a list of frames, and `options` are the pipeline's.
        A speech model takes clips in place of prompts, and gives their transcripts.
        """
        return self._answer("generate", prompt, weights, seed, options)

    def predict(self, texts: Any, *, weights: Weights = "live") -> Any:
        """The label, labels or score of each text or picture, as the data has them. For one, just its own."""
        return self._answer("predict", texts, weights, 0, {})

    def _answer(self, verb: str, given: Any, weights: Weights, seed: int, options: dict[str, Any]) -> Any:
        _, task, call = self._model_on_ranks(weights)
        if task.encoder is None or task.encoder.answers != verb:
            raise ConfigError(f"{verb} needs a run that trained on {_TRAINED_ON[verb]}.")
        if task.encoder.is_one_input(given):
            inputs, is_one = [given], True
        else:
            inputs, is_one = listed_prompts(given, task.roles) if verb == "generate" else listed_texts(given)
        answers = call(Engine.answer, inputs, options, seed)
        return answers[0] if is_one else answers

    @abstractmethod
    def _model_on_ranks(self, weights: Weights) -> ModelOnRanks: ...

    @abstractmethod
    def _held_out(self, experiment: Experiment, task: Task) -> HeldOut:
        """The run's own held-out data."""


def no_held_out_data() -> ConfigError:
    return ConfigError("this run has no held-out data. Pass some, as in evaluate('test.jsonl').")


def listed_texts(given: Any) -> tuple[list[Any], bool]:
    """The items, and whether a single item was given in place of a list. A DataFrame's items are its rows."""
    if isinstance(given, str | Mapping):
        return [given], True
    if hasattr(given, "iterrows"):
        return given.to_dict("records"), False
    if not isinstance(given, Iterable):
        raise ConfigError(f"give a string, a dict of columns or a list of those, not {given!r:.80}.")
    return list(given), False


def listed_prompts(given: Any, roles: Mapping[str, str]) -> tuple[list[Any], bool]:
    """Like `listed_texts`, but a list of messages is a single prompt."""
    items, is_one = listed_texts(given)
    if not items:
        raise ConfigError("there is no prompt to answer: the list is empty.")
    if not is_one and is_one_chat(items, roles):
        return [items], True
    return items, is_one


def listed_rows(rows: Any) -> list[Any]:
    if isinstance(rows, str | Mapping) or not hasattr(rows, "__len__"):
        raise ConfigError(f"rows must be a DataFrame or a list of dicts, not {rows!r:.80}.")
    listed = rows.to_dict("records") if hasattr(rows, "iterrows") else [rows[at] for at in range(len(rows))]
    if not listed:
        raise DataError("there are no rows. Give at least one.")
    return listed


@contextmanager
def lorakit_errors_as_themselves() -> Iterator[None]:
    try:
        yield
    except RankError as error:
        if isinstance(error.cause, LorakitError):
            raise error.cause from None
        raise


def follow(
    job: Job, folder: RunFolder, signals: Sequence[int], refresh: Callable[[], None] = lambda: None
) -> bool:
    """Wait for a job that trains, and return whether one of these signals arrived.

    The first signal asks the ranks to finish their step and save. A second interrupt ends the job at once.
    """
    with counting_signals(signals) as received:
        has_asked = False
        while not job.wait(POLL_SECONDS):
            if received.count(signal.SIGINT) > 1:
                job.interrupt()
                raise KeyboardInterrupt
            if received and not has_asked:
                folder.request_stop()
                print("Stopping after this step, and saving. Interrupt again to stop at once.", flush=True)
                has_asked = True
            refresh()
    return bool(received)


@contextmanager
def counting_signals(numbers: Sequence[int], *, raise_at: int | None = None) -> Iterator[list[int]]:
    """Collect these signals in a list as they arrive. Interrupt number `raise_at` raises as usual."""
    received: list[int] = []

    def note(number: int, frame: Any) -> None:
        received.append(number)
        if received.count(signal.SIGINT) == raise_at:
            raise KeyboardInterrupt

    # Only the main thread may handle signals.
    wanted = numbers if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, note) for number in wanted}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler if handler is not None else signal.SIG_DFL)
