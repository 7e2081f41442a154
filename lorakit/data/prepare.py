"""From a user's data and model to a task and its examples, before any rank starts.

A source through a task's tokenizer and into the cache, once.

Which rows can be used, and a plain account of those that were cut or left out.

Held-out rows as questions, for an experiment's `samples` and `grade`.
"""

import hashlib
import json
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import compress, islice
from typing import Any

import numpy as np
from torch.utils.data import Subset

from lorakit.data.fingerprint import examples_fingerprint, sampled_fingerprint
from lorakit.data.settings import DataSettings
from lorakit.data.sources import Source, is_file, is_frame
from lorakit.data.store import SUFFIX, Store, StoredExamples, cache_folder, trim_cache, write_store
from lorakit.engine.experiment import Experiment
from lorakit.engine.loop import Question
from lorakit.engine.objective import IGNORE, Encoded, Examples, Prepared, RowStatus, Task
from lorakit.errors import ConfigError, DataError
from lorakit.models.pretrained import Pretrained
from lorakit.models.tokenizer import model_text
from lorakit.tasks.chat.encoder import default_columns
from lorakit.tasks.columns import Row, Template
from lorakit.tasks.custom import BatchFunction, Metrics, OwnTask, UserFunctions, auto_class_of
from lorakit.tasks.table import cell_readers, choose_task, optional_roles
from lorakit.tasks.text.base import TextTask
from lorakit.tasks.text.generating import GeneratingTask

#: Raise it when the same rows would be read, encoded or stored differently.
FORMAT = 3
_CHUNK_ROWS, _CHUNK_CHARACTERS = 512, 500_000


def encoded(task: TextTask, source: Source, roles: dict[str, str], *, training: bool = False) -> Store:
    """The source's tokens. From a `training` source the task learns its labels, also on a cache hit."""
    recipe = json.dumps([FORMAT, task.describe(), roles, task.text.digest, source.digest()])
    path = cache_folder() / (hashlib.sha256(recipe.encode()).hexdigest()[:32] + SUFFIX)
    try:
        store = Store(path)
    except (OSError, ValueError, KeyError):
        if training:
            task.study(source)
        write_store(path, _encode_rows(task, source, roles), task.describe(), source.file_notes)
        store = Store(path)
        trim_cache()
    with suppress(OSError):  # the file may be another user's
        os.utime(path)
    task.adopt(store.task)
    return store


def _encode_rows(task: TextTask, source: Source, roles: dict[str, str]) -> Iterator[tuple[int, Encoded]]:
    from tqdm.auto import tqdm

    vocabulary = task.text.vocabulary_size
    # Only a tokenizer that is larger than its model can give a token that the model lacks.
    may_overflow = vocabulary and max(task.text.tokenizer.get_vocab().values()) >= vocabulary
    with tqdm(desc=f"Tokenising {source.name}", unit=" rows", delay=5, leave=False) as progress:
        for chunk in _chunks(source, roles):
            is_filled = [bool(row.cells) and task.is_filled(row.cells) for row in chunk]
            results = iter(_encode_chunk(task, source, list(compress(chunk, is_filled))))
            for (number, values, remarks), filled in zip(chunk, is_filled, strict=True):
                row = (
                    next(results)
                    if filled
                    else Encoded(status=RowStatus.EMPTY if values else RowStatus.BLANK)
                )
                if may_overflow and max(row.inputs, default=0) >= vocabulary:  # type: ignore[operator]
                    raise ConfigError(
                        f"{source.place(number)} has token {max(row.inputs)}, and the model knows only "
                        f"{vocabulary}. Use the tokenizer that the model was trained with."
                    )
                yield number, row._replace(remarks=(*remarks, *row.remarks)) if remarks else row
            progress.update(len(chunk))


def by_role(roles: dict[str, str]) -> Callable[[Mapping[str, Any]], dict[str, Any]]:
    """A function from a row's cells by column to its values by role."""
    readers = cell_readers(roles)
    fillers = {
        role: _cell(spec) if role in readers or "{" not in spec else Template(spec).fill
        for role, spec in roles.items()
        if spec
    }
    fillers |= {role: _cell(*columns) for role, columns in default_columns(roles).items()}
    return lambda cells: {role: fill(cells) for role, fill in fillers.items()} if cells else {}


def _chunks(source: Source, roles: dict[str, str]) -> Iterator[list[Row]]:
    """Rows with their cells by role, in runs small enough to tokenise at once."""
    values_of = by_role(roles)
    chunk: list[Row] = []
    characters = 0
    for number, cells, remarks in source:
        values = values_of(cells)
        chunk.append(Row(number, values, remarks))
        characters += sum(map(len, map(str, values.values())))
        if len(chunk) == _CHUNK_ROWS or characters > _CHUNK_CHARACTERS:
            yield chunk
            chunk, characters = [], 0
    yield chunk


def _cell(*columns: str) -> Callable[[Mapping[str, Any]], Any]:
    """A function that gives the first of these cells that isn't blank."""

    def first(cells: Mapping[str, Any]) -> Any:
        for column in columns:
            value = cells.get(column, "")
            if not isinstance(value, str) or value.strip():
                return value
        return ""

    return first


def _encode_chunk(task: TextTask, source: Source, chunk: list[Row]) -> list[Encoded]:
    try:
        return task.encode([row.cells for row in chunk]) if chunk else []
    except DataError as error:
        if len(chunk) == 1:
            raise DataError(f"{source.place(chunk[0].number)}: {error}") from error.__cause__
    # One at a time, to name the row at fault.
    return [result for row in chunk for result in _encode_chunk(task, source, [row])]


_MOST_REMARKS = 20


@dataclass(frozen=True)
class RowReport:
    """Some of a store's rows: all of a source, or one side of a split."""

    source: Source
    store: Store
    rows: np.ndarray
    max_length: int
    side: str = ""

    def usable(self) -> StoredExamples:
        rows = self._with(RowStatus.WHOLE, RowStatus.CUT)
        if not len(rows):
            raise DataError(" ".join([f"{self.source.name} has no {self.side}rows to use.", *self.notes()]))
        return StoredExamples(self.store, rows)

    def counts(self) -> dict[str, int]:
        used = self._with(RowStatus.WHOLE, RowStatus.CUT)
        return {
            "rows": len(self.rows),
            "examples": len(used),
            "tokens": int(self.store.table["inputs"][used].sum()),
            "empty": len(self._with(RowStatus.EMPTY, RowStatus.BLANK)),
            "cut": len(self._with(RowStatus.CUT)),
            "unlabelled": len(self._with(RowStatus.UNLABELLED)),
        }

    def notes(self) -> list[str]:
        limit = f"max_length={self.max_length}"
        events = {
            "left out as empty": self._with(RowStatus.EMPTY, RowStatus.BLANK),
            f"cut at {limit} tokens": self._with(RowStatus.CUT),
            f"left out for having no labelled token within {limit}": self._with(RowStatus.UNLABELLED),
        }
        notes = [self._note(event, rows) for event, rows in events.items() if len(rows)]
        return self.source.notes(self.store.file_notes) + notes + self._remarks()

    def _remarks(self) -> list[str]:
        rows = self._with(RowStatus.WHOLE, RowStatus.CUT, RowStatus.UNLABELLED)
        kinds, having = self.store.table["remarks"][rows], defaultdict(list)
        for kind in np.unique(kinds).tolist():
            for remark in self.store.remarks[kind]:
                having[remark].append(kind)
        notes = []
        for remark in list(having)[:_MOST_REMARKS]:
            found = rows[np.isin(kinds, having[remark])]
            notes.append(f"In {self._share(found)} ({self._places(found)}), {remark}.")
        if len(having) > _MOST_REMARKS:
            notes.append(f"{len(having) - _MOST_REMARKS:,} more notes on {self.source.name} aren't shown.")
        return notes

    def _note(self, event: str, rows: np.ndarray) -> str:
        return f"{self._share(rows)} {'was' if len(rows) == 1 else 'were'} {event} ({self._places(rows)})."

    def _share(self, rows: np.ndarray) -> str:
        return f"{len(rows):,} of {len(self.rows):,} {self.side}rows in {self.source.name}"

    def _places(self, rows: np.ndarray) -> str:
        return self.source.places(self.store.table["number"][rows[:4]].tolist(), len(rows))

    def _with(self, *statuses: RowStatus) -> np.ndarray:
        return self.rows[np.isin(self.store.table["status"][self.rows], statuses)]


def questions(
    experiment: Experiment, task: Task, examples: Examples | None, data: Any = None
) -> list[Question]:
    """The rows of `data`, or the held-out ones, that `examples` came from: all to grade, or a few to show."""
    if not (experiment.samples or experiment.grade):
        return []
    if not (
        isinstance(task, GeneratingTask) and task.kind != "text" and isinstance(examples, StoredExamples)
    ):
        raise ConfigError(
            "samples and grade answer held-out prompts, so they need lk.Data(..., eval=) with prompt= or "
            "messages=. Leave them out, or use such data."
        )
    if data is None:
        data = experiment.data
    elif not isinstance(data, DataSettings):
        data = DataSettings(data)
    data = data if data.roles else replace(data, **task.roles)
    source = data.source(data.train if isinstance(data.eval, float | None) else data.eval)
    source.wanted.keeps_others = True
    positions = examples.rows[: None if experiment.grade else experiment.samples].tolist()
    example_at = {position: number for number, position in enumerate(positions)}
    values_of, found = by_role(data.roles), []
    for position, row in enumerate(islice(source, max(positions) + 1)):
        if position in example_at:
            tokens = int((examples[example_at[position]]["labels"] != IGNORE).sum())
            found.append(Question(*task.asked(values_of(row.cells), row.cells), tokens, row.cells))
    return found


_HELD_OUT = "the held-out data"


def prepare(
    data: Any,
    *,
    model: Pretrained | None,
    loss: BatchFunction | None = None,
    metrics: Metrics | None = None,
    seed: int = 0,
) -> Prepared:
    """Check, read and tokenise a `Data` or a map-style dataset. `model=None` stands for a user's function."""
    data = data if isinstance(data, DataSettings) else DataSettings(data)
    user = UserFunctions(loss, metrics)
    if model is not None and data.roles and data.collate is None:
        text = model_text(model)
        max_length = min(data.max_length or text.default_length, text.context or 10**9)
        task = choose_task(data.roles, text)(model, data.roles, max_length, user, data.template_options)
        return _prepare_text(data, task)
    if loss is None:
        raise ConfigError(_why_a_loss_is_needed(data, model))
    auto_class = Task.auto_class if model is None else auto_class_of(model_text(model).config)
    return _prepare_own(data, OwnTask(user, data.collate, auto_class), seed)


def eval_examples(task: Task, data: Any, *, notes: list[str] | None = None) -> Examples:
    """Other held-out rows, encoded as `task` encodes its own. `notes` gains what there is to say about them.

    `data` is a source with the training data's columns, or a `Data`: its `eval` if it has one, else its rows.
    """
    data = data if isinstance(data, DataSettings) else DataSettings(data)
    if not isinstance(task, TextTask):
        train, held_out = _own_datasets(data, [] if notes is None else notes)
        return _limited(data, train) if held_out is None else held_out
    data = data if data.roles else replace(data, **task.roles)  # type: ignore[arg-type]
    needed = [role for role in task.roles if role not in optional_roles()]
    if data.roles.keys() - {*task.optional, *task.roles} or not data.roles.keys() >= set(needed):
        raise ConfigError(f"this run needs data with {' and '.join(f'{role}=' for role in needed)}.")
    if data.template_options and data.template_options != task.template_options:
        raise ConfigError(f"this run's template_options are {task.template_options}. Leave them out here.")
    if isinstance(data.eval, float):
        report = _split(data, _row_report(task, data, data.train))[1]
    else:
        report = _row_report(task, data, data.train if data.eval is None else data.eval)
    if notes is not None:
        notes += report.notes()
    return _sampled(data, report)


def _prepare_text(data: DataSettings, task: TextTask) -> Prepared:
    sides = {"train": _row_report(task, data, data.train, training=True)}
    if isinstance(data.eval, float):
        sides["train"], sides["eval"] = _split(data, sides["train"])
    train = sides["train"].usable()
    if data.eval is not None and "eval" not in sides:
        sides["eval"] = _row_report(task, data, data.eval)
    held_out = _sampled(data, sides["eval"]) if "eval" in sides else None
    notes = list(dict.fromkeys(note for report in sides.values() for note in report.notes())) + task.notes()
    if task.template_options and not task.text.tokenizer.chat_template:
        notes.append(f"template_options go unused, since {task.model.name} has no chat template.")
    if not isinstance(data.eval, float | None):
        notes += sides["train"].source.overlap_notes(sides["eval"].source)
    # The digest covers the usable rows in order, so the split is told by their ranks among those.
    store = sides["train"].store
    chosen = np.isin(np.flatnonzero(store.table["status"] <= RowStatus.CUT), train.rows)
    identity = json.dumps([store.digest, list(map(str, store.task.get("labels", [])))]).encode()
    fingerprint = hashlib.sha256(identity + chosen.tobytes()).hexdigest()
    if isinstance(task, GeneratingTask):
        task.trained_tokens = sorted(task.text.special_ids.intersection(store.labelled))
    counts = {name: report.counts() for name, report in sides.items()}
    eval_fingerprint = None if held_out is None else examples_fingerprint(held_out, seed=0).digest
    return Prepared(task, train, held_out, fingerprint, notes, counts, eval_fingerprint, fingerprint)


def _row_report(task: TextTask, data: DataSettings, origin: Any, *, training: bool = False) -> RowReport:
    source = data.source(origin) if training else data.source(origin, _HELD_OUT)
    store = encoded(task, source, data.roles, training=training)
    return RowReport(source, store, np.arange(len(store.table)), task.max_length)


def _split(data: DataSettings, report: RowReport) -> tuple[RowReport, RowReport]:
    # Blank rows take no part, so that they don't move the split.
    filled = np.flatnonzero(report.store.table["status"] != RowStatus.BLANK)
    held_out = filled[data.split(len(filled))[1]]
    return (
        replace(report, rows=np.delete(report.rows, held_out), side="training "),
        replace(report, rows=held_out, side="held-out "),
    )


def _sampled(data: DataSettings, report: RowReport) -> StoredExamples:
    examples = report.usable()
    return StoredExamples(examples.store, data.limit(examples.rows))


def _prepare_own(data: DataSettings, task: OwnTask, seed: int) -> Prepared:
    notes: list[str] = []
    train, held_out = _own_datasets(data, notes)
    sides = {"train": train} if held_out is None else {"train": train, "eval": held_out}
    counts = {name: {"rows": len(side), "examples": len(side)} for name, side in sides.items()}
    found = {name: examples_fingerprint(side, seed) for name, side in sides.items()}
    gaps = "; or ".join(found["train"].gaps)
    notes += [f"A resume can miss a change to this dataset: it doesn't check {gaps}."] if gaps else []
    return Prepared(
        task,
        train,
        held_out,
        found["train"].digest,
        notes,
        counts,
        eval_fingerprint=found["eval"].digest if "eval" in found else None,
        sampled_fingerprint=sampled_fingerprint(train, seed),
    )


def _own_datasets(data: DataSettings, notes: list[str]) -> tuple[Examples, Examples | None]:
    def dataset(origin: Any, title: str) -> Any:
        source = data.source(origin, title)
        if data.roles or is_file(origin) or is_frame(origin):
            origin = [row.cells for row in source if row.cells]
            notes.extend(source.notes(source.file_notes))
        if not len(origin):
            raise DataError(f"{source.name} has no rows.")
        return origin

    train = dataset(data.train, "the training data")
    if isinstance(data.eval, float):
        kept, held_out = (Subset(train, indices.tolist()) for indices in data.split(len(train)))
        return kept, _limited(data, held_out)
    return train, None if data.eval is None else _limited(data, dataset(data.eval, _HELD_OUT))


def _limited(data: DataSettings, dataset: Any) -> Examples:
    return Subset(dataset, data.limit(np.arange(len(dataset))).tolist()) if data.eval_limit else dataset


def _why_a_loss_is_needed(data: DataSettings, model: Pretrained | None) -> str:
    if model is None:
        return "a model built by a function has no tokenizer or loss of its own. Pass loss=fn(model, batch)."
    if data.collate is not None:
        return (
            "collate= makes batches for a loss of your own. Pass loss=fn(model, batch), or leave collate out."
        )
    return (
        "nothing says what to learn from this data. Name its columns, as in lk.Data(source, text=...) or "
        "lk.Data(source, prompt=..., response=...), or pass loss=fn(model, batch)."
    )
