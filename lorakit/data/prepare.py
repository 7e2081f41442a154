"""From a user's data and model to a task and its examples, before any rank starts."""

import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from torch.utils.data import Subset

from lorakit.data.data import Data
from lorakit.data.encode import encoded
from lorakit.data.row_report import Census
from lorakit.data.sources import is_file, is_frame
from lorakit.data.store import Fate, StoredExamples
from lorakit.errors import CheckpointError, ConfigError, DataError
from lorakit.tasks.causal import Chat, Instruction, LanguageModelling
from lorakit.tasks.classification import Classification
from lorakit.tasks.own import (
    BatchFunction,
    Metrics,
    OwnTask,
    UserFunctions,
    auto_class_of,
    dataset_fingerprint,
)
from lorakit.tasks.seq2seq import Seq2Seq
from lorakit.tasks.task import Examples, Task
from lorakit.tasks.text_task import TextTask
from lorakit.tasks.tokenizer import ModelText, model_text
from lorakit.weights.pretrained import Pretrained

_KINDS: dict[str, type[TextTask]] = {
    LanguageModelling.kind: LanguageModelling,
    Instruction.kind: Instruction,
    Chat.kind: Chat,
    Seq2Seq.kind: Seq2Seq,
    Classification.kind: Classification,
}
_HELD_OUT = "the held-out data"


@dataclass(frozen=True)
class Prepared:
    """A task and its examples, cheap to send to the ranks.

    `fingerprint` changes with the training examples, and not with where they came from. `notes` tell
    the user of rows that were cut or left out, and `counts` has their numbers under "train" and "eval".
    """

    task: Task
    train: Examples
    eval: Examples | None
    fingerprint: str
    notes: list[str] = field(default_factory=list)
    counts: dict[str, dict[str, int]] = field(default_factory=dict)


def prepare(
    data: Any,
    *,
    model: Pretrained | None,
    loss: BatchFunction | None = None,
    metrics: Metrics | None = None,
    seed: int = 0,
) -> Prepared:
    """Check, read and tokenise a `Data` or a map-style dataset. `model=None` stands for a user's function."""
    data = data if isinstance(data, Data) else Data(data)
    user = UserFunctions(loss, metrics)
    if model is not None and data.roles and data.collate is None:
        text = model_text(model)
        max_length = min(data.max_length or text.default_length, text.context or 10**9)
        return _prepare_text(data, _choose_task(data.roles, text)(model, data.roles, max_length, user))
    if loss is None:
        raise ConfigError(_why_a_loss_is_needed(data, model))
    auto_class = Task.auto_class if model is None else auto_class_of(model_text(model).config)
    return _prepare_own(data, OwnTask(user, data.collate, auto_class), seed)


def restore_task(
    description: Mapping[str, Any],
    *,
    model: Pretrained | None,
    loss: BatchFunction | None = None,
    metrics: Metrics | None = None,
    collate: Callable[[list[Any]], Any] | None = None,
) -> Task:
    """The task that gave this `describe()`, with no need for its training data."""
    kind, user = description.get("kind"), UserFunctions(loss, metrics)
    if kind == "own":
        return OwnTask(user, collate, description["auto_class"])
    if kind not in _KINDS or model is None:
        raise CheckpointError(f"can't restore a task of kind {kind!r} with the model {model!r}.")
    task = _KINDS[kind](model, dict(description["columns"]), description["max_length"], user)
    task.adopt(description)
    return task


def eval_examples(task: Task, data: Any, *, notes: list[str] | None = None) -> Examples:
    """Other held-out rows, encoded as `task` encodes its own. `notes` gains what there is to say about them.

    `data` is a source with the training data's columns, or a `Data`: its `eval` if it has one, else its rows.
    """
    data = data if isinstance(data, Data) else Data(data)
    if not isinstance(task, TextTask):
        train, held_out = _own_datasets(data)
        return _limited(data, train) if held_out is None else held_out
    data = data if data.roles else replace(data, **task.roles)  # type: ignore[arg-type]
    if data.roles.keys() != task.roles.keys():
        raise ConfigError(f"this run needs data with {' and '.join(f'{role}=' for role in task.roles)}.")
    if isinstance(data.eval, float):
        census = _split(data, _census(task, data, data.train))[1]
    else:
        census = _census(task, data, data.train if data.eval is None else data.eval)
    if notes is not None:
        notes += census.notes()
    return _sampled(data, census)


def _choose_task(roles: dict[str, str], text: ModelText) -> type[TextTask]:
    from transformers.models.auto import modeling_auto as auto

    config, name = text.config, text.model.name

    def offers(classes: Mapping[str, Any], auto_class: str) -> bool:
        return config.model_type in classes or auto_class in getattr(config, "auto_map", {})

    if "label" in roles:
        if not offers(auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES, Classification.auto_class):
            raise ConfigError(f"transformers has no classifier for {name}. Pick another model.")
        return Classification
    if config.is_encoder_decoder:
        if "prompt" not in roles:
            raise ConfigError(f"{name} is an encoder-decoder model. Give it Data(prompt=, response=).")
        return Seq2Seq
    # transformers builds BERT as a language model too, in which each token sees the one that it predicts.
    is_encoder = config.model_type in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    if is_encoder and not getattr(config, "is_decoder", False):
        raise ConfigError(
            f"{name} is an encoder, and can't write text. Use Data(text=, label=), or a decoder."
        )
    if not offers(auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, Chat.auto_class):
        raise ConfigError(
            f"{name} isn't a language model. Pick one, or give a loss= and a dataset of your own."
        )
    if "text" in roles:
        return LanguageModelling
    return Chat if "messages" in roles or text.tokenizer.chat_template else Instruction


def _prepare_text(data: Data, task: TextTask) -> Prepared:
    sides = {"train": _census(task, data, data.train, training=True)}
    if isinstance(data.eval, float):
        sides["train"], sides["eval"] = _split(data, sides["train"])
    train = sides["train"].usable()
    if data.eval is not None and "eval" not in sides:
        sides["eval"] = _census(task, data, data.eval)
    held_out = _sampled(data, sides["eval"]) if "eval" in sides else None
    notes = [note for census in sides.values() for note in census.notes()] + task.notes()
    # The digest covers the usable rows in order, so the split is told by their ranks among those.
    store = sides["train"].store
    chosen = np.isin(np.flatnonzero(store.table["fate"] <= Fate.CUT), train.rows)
    identity = json.dumps([store.digest, list(map(str, store.task.get("labels", [])))]).encode()
    fingerprint = hashlib.sha256(identity + chosen.tobytes()).hexdigest()
    return Prepared(
        task, train, held_out, fingerprint, notes, {name: c.counts() for name, c in sides.items()}
    )


def _census(task: TextTask, data: Data, origin: Any, *, training: bool = False) -> Census:
    source = data.source(origin) if training else data.source(origin, _HELD_OUT)
    store = encoded(task, source, data.roles, training=training)
    return Census(source, store, np.arange(len(store.table)), task.max_length)


def _split(data: Data, census: Census) -> tuple[Census, Census]:
    # Blank rows take no part, so that they don't move the split.
    filled = np.flatnonzero(census.store.table["fate"] != Fate.BLANK)
    held_out = filled[data.split(len(filled))[1]]
    return (
        replace(census, rows=np.delete(census.rows, held_out), side="training "),
        replace(census, rows=held_out, side="held-out "),
    )


def _sampled(data: Data, census: Census) -> StoredExamples:
    examples = census.usable()
    return replace(examples, rows=data.limit(examples.rows))


def _prepare_own(data: Data, task: OwnTask, seed: int) -> Prepared:
    train, held_out = _own_datasets(data)
    sides = {"train": train} if held_out is None else {"train": train, "eval": held_out}
    counts = {name: {"rows": len(side), "examples": len(side)} for name, side in sides.items()}
    return Prepared(task, train, held_out, dataset_fingerprint(train, seed), counts=counts)


def _own_datasets(data: Data) -> tuple[Examples, Examples | None]:
    def dataset(origin: Any, title: str) -> Any:
        source = data.source(origin, title)
        if data.roles or is_file(origin) or is_frame(origin):
            origin = [row.cells for row in source if row.cells]
        if not len(origin):
            raise DataError(f"{source.name} has no rows.")
        return origin

    train = dataset(data.train, "the training data")
    if isinstance(data.eval, float):
        kept, held_out = (Subset(train, indices.tolist()) for indices in data.split(len(train)))
        return kept, _limited(data, held_out)
    return train, None if data.eval is None else _limited(data, dataset(data.eval, _HELD_OUT))


def _limited(data: Data, dataset: Any) -> Examples:
    return Subset(dataset, data.limit(np.arange(len(dataset))).tolist()) if data.eval_limit else dataset


def _why_a_loss_is_needed(data: Data, model: Pretrained | None) -> str:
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
