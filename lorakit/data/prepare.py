"""From a user's data and model to a task and its examples, before any rank starts."""

import hashlib
import json
from dataclasses import replace
from typing import Any

import numpy as np
from torch.utils.data import Subset

from lorakit.data.encode import encoded
from lorakit.data.fingerprint import examples_fingerprint, sampled_fingerprint
from lorakit.data.row_report import RowReport
from lorakit.data.settings import DataSettings
from lorakit.data.sources import is_file, is_frame
from lorakit.data.store import StoredExamples
from lorakit.errors import ConfigError, DataError
from lorakit.tasks.generating import GeneratingTask
from lorakit.tasks.own import BatchFunction, Metrics, OwnTask, UserFunctions, auto_class_of
from lorakit.tasks.table import choose_task, optional_roles
from lorakit.tasks.task import Examples, Prepared, RowStatus, Task
from lorakit.tasks.text_task import TextTask
from lorakit.tasks.tokenizer import model_text
from lorakit.weights.pretrained import Pretrained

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
