"""From a user's data and model to a task and its examples, before any rank starts."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor
from torch.utils.data import Subset, TensorDataset

from lorakit.data.encode import RowReport, by_role, encode_source
from lorakit.data.sources import Source, is_file, is_frame
from lorakit.data.split import row_keys
from lorakit.data.store import StoredExamples
from lorakit.engine.evaluation import HeldOut, sample_prompts
from lorakit.engine.experiment import Experiment
from lorakit.engine.objective import Examples, ModelSpec
from lorakit.errors import ConfigError, DataError
from lorakit.models.pretrained import saved_class
from lorakit.models.processor import load_processor
from lorakit.models.tokenizer import checking_files_once, model_text
from lorakit.storage.digests import example_key
from lorakit.tasks.encoder import Encoder, RowStatus
from lorakit.tasks.table import Task, choose_encoder, optional_roles

if TYPE_CHECKING:
    from lorakit.data.data import Data

_HELD_OUT = "the held-out data"

#: The result of `migrations.earlier_task`. With one, the data is read and split as that run did it.
EarlierTask = Mapping[str, Any] | None


@dataclass(frozen=True)
class Prepared:
    """A task and its examples, which are cheap to send to the ranks.

    `notes` tell the user of rows that were cut or left out. `counts` has their numbers, under "train" and
    "eval".
    """

    task: Task
    train: Examples
    held_out: HeldOut | None
    notes: list[str] = field(default_factory=list)
    counts: dict[str, dict[str, int]] = field(default_factory=dict)
    earlier: EarlierTask = None

    def precompute(self, experiment: Experiment, make_room: Callable[[], object]) -> None:
        """Call it on every rank, before the model is built."""
        prompts, options = sample_prompts(experiment, self.held_out)
        options.pop("seed", None)
        sides = [self.train, *([self.held_out.examples] if self.held_out else [])]
        self.task.objective.precompute(sides, [each.prompt for each in prompts], options, make_room)

    @property
    def longest(self) -> int:
        """The most tokens in a training example, or 0 if the examples aren't tokens."""
        return int(self.train.tokens.max()) if isinstance(self.train, StoredExamples) else 0


@checking_files_once()
def prepare(
    experiment: Experiment, data: "Data", task: Task | None = None, earlier: EarlierTask = None
) -> Prepared:
    """Read and encode the experiment's `data`, for a stored run's `task` or the one that its columns pick."""
    encoder = _new_encoder(experiment, data) if task is None else task.encoder
    if encoder is None:
        return _prepare_dataset(task or _custom_task(experiment, data), data, earlier)
    is_new = task is None
    if earlier and earlier["kind"] == encoder.kind:
        encoder.restore(earlier)
        is_new = False
    train = encode_source(encoder, _training_source(data, earlier), data.roles, training=is_new)
    reports = {"train": train}
    if isinstance(data.eval, float):
        reports["train"], reports["eval"] = _split(data, train, earlier)
    examples = StoredExamples.of_rows(train.store, reports["train"].usable())
    if not isinstance(data.eval, float | None):
        reports["eval"] = encode_source(
            encoder, data.source(data.eval, _HELD_OUT), data.roles, training=False
        )
    held_out = _held_out(experiment, encoder, data, reports["eval"]) if "eval" in reports else None
    notes = (
        list(dict.fromkeys(note for report in reports.values() for note in report.notes())) + encoder.notes()
    )
    counts = {name: report.counts() for name, report in reports.items()}
    return Prepared(task or Task.of(encoder, experiment), examples, held_out, notes, counts, earlier)


@checking_files_once()
def prepare_held_out(
    experiment: Experiment, task: Task, data: "Data", earlier: EarlierTask = None
) -> tuple[HeldOut, list[str]]:
    """The `eval` of `data`, or else all its rows, encoded as the task's own are, and notes for the user."""
    encoder, notes = task.encoder, list[str]()
    if encoder is None:
        train, held_out = _datasets(data, notes, earlier)
        return HeldOut(_limited(data, train) if held_out is None else held_out), notes
    needed = [role for role in encoder.roles if role not in optional_roles(encoder.roles)]
    if data.roles.keys() - {*encoder.optional, *encoder.roles} or not data.roles.keys() >= set(needed):
        raise ConfigError(f"this run needs data with {' and '.join(f'{role}=' for role in needed)}.")
    if data.template_options and data.template_options != encoder.template_options:
        raise ConfigError(f"this run's template_options are {encoder.template_options}. Leave them out here.")
    if isinstance(data.eval, float):
        source = replace(_training_source(data, earlier), title=_HELD_OUT)
        report = _split(data, encode_source(encoder, source, data.roles, training=False), earlier)[1]
    else:
        source = data.source(data.train if data.eval is None else data.eval, _HELD_OUT)
        report = encode_source(encoder, source, data.roles, training=False)
    return _held_out(experiment, encoder, data, report), report.notes()


def split_dataset(data: "Data", rows: Any, earlier: EarlierTask = None) -> tuple[np.ndarray, np.ndarray]:
    """The indices to train on and to hold out, among the rows of `data.train` when they aren't encoded."""
    keys = np.zeros((len(rows), 2), np.int64)
    # Any other dataset makes its examples on demand, which may take long, or differ each time.
    is_cheap = isinstance(data.train, list | tuple | np.ndarray | Tensor) or type(data.train) is TensorDataset
    if data.roles and not earlier:
        keys[:] = list(map(row_keys, map(by_role(data.roles), rows)))
    elif (is_cheap or _is_table(data.train)) and not earlier:
        keys[:, 0] = list(map(example_key, rows))
    return data.split(keys)


def _training_source(data: "Data", earlier: EarlierTask) -> Source:
    return data.source(data.train) if earlier else data.training_source()


def _is_table(origin: Any) -> bool:
    return is_file(origin) or is_frame(origin)


def _new_encoder(experiment: Experiment, data: "Data") -> Encoder | None:
    kind = choose_encoder(data.roles, experiment.pretrained) if data.roles and data.collate is None else None
    if kind is None:
        return None
    encoder = kind(
        experiment.pretrained, data.roles, data.max_length, data.template_options, data.task_options
    )
    encoder.check_model()
    return encoder


def _split(data: "Data", report: RowReport, earlier: EarlierTask) -> tuple[RowReport, RowReport]:
    # Blank rows take no part, so that they don't move the split.
    filled = np.flatnonzero(report.store.rows["status"] != RowStatus.BLANK)
    keys = report.store.rows["keys"][filled]
    held_out = filled[data.split(np.zeros_like(keys) if earlier else keys)[1]]
    return (
        replace(report, rows=np.delete(report.rows, held_out), side="training "),
        replace(report, rows=held_out, side="held-out "),
    )


def _held_out(experiment: Experiment, encoder: Encoder, data: "Data", report: RowReport) -> HeldOut:
    """The examples, with their rows as prompts: all of them to grade, or the first few to show."""
    rows = data.limit(report.usable())
    examples = StoredExamples.of_rows(report.store, rows)
    wanted = rows if experiment.grade else rows[: experiment.held_out_samples]
    if not len(wanted):
        return HeldOut(examples)
    source = replace(data.source(report.source.origin, _HELD_OUT), held_out=report.source.held_out)
    source.columns.keeps_others = True
    positions, values_of = set(wanted.tolist()), by_role(data.roles)
    found = (row for position, row in enumerate(islice(source, max(positions) + 1)) if position in positions)
    prompts = [
        prompt._replace(row=row.cells)
        for row in found
        if (prompt := encoder.eval_prompt(values_of(row.cells), row.cells))
    ]
    return HeldOut(examples, prompts, encoder.eval_options([examples[at] for at in range(len(examples))]))


def _custom_task(experiment: Experiment, data: "Data") -> Task:
    model = experiment.pretrained
    if experiment.loss is not None:
        if model and model.processor_options:  # Only the export uses them, which is too late for an error.
            load_processor(model)
        return Task.custom(
            saved_class(model_text(model).config) if model else ModelSpec.auto_class, experiment
        )
    if model is None:
        raise ConfigError(
            "a model built by a function has no tokenizer or loss of its own. Pass loss=fn(model, batch)."
        )
    if data.roles and data.collate is None:
        raise ConfigError(
            f"{model.name} can't train on {' with '.join(f'{role}=' for role in data.roles)}. "
            "Pictures need a diffusers pipeline, or label= for a classifier. Text needs a language model, "
            "and audio needs Whisper. Pick another model, or pass loss=fn(model, batch)."
        )
    if data.collate is not None:
        raise ConfigError(
            "collate= makes batches for a loss of your own. Pass loss=fn(model, batch), or leave collate out."
        )
    raise ConfigError(
        "nothing says what to learn from this data. Name its columns, as in lk.Data(source, text=...) or "
        "lk.Data(source, prompt=..., response=...), or pass loss=fn(model, batch)."
    )


def _prepare_dataset(task: Task, data: "Data", earlier: EarlierTask) -> Prepared:
    notes: list[str] = []
    train, held_out = _datasets(data, notes, earlier)
    sides = {"train": train} if held_out is None else {"train": train, "eval": held_out}
    counts = {name: {"rows": len(side), "examples": len(side)} for name, side in sides.items()}
    return Prepared(task, train, None if held_out is None else HeldOut(held_out), notes, counts, earlier)


def _datasets(data: "Data", notes: list[str], earlier: EarlierTask) -> tuple[Examples, Examples | None]:
    def dataset(source: Source) -> Any:
        origin = source.origin
        if data.roles or _is_table(origin):
            origin = [row.cells for row in source if row.cells]
            notes.extend(source.notes(source.file_notes))
        if not len(origin):
            raise DataError(f"{source.name} has no rows.")
        return origin

    train = dataset(_training_source(data, earlier))
    if isinstance(data.eval, float):
        kept, held_out = (Subset(train, indices.tolist()) for indices in split_dataset(data, train, earlier))
        return kept, _limited(data, held_out)
    return train, None if data.eval is None else _limited(data, dataset(data.source(data.eval, _HELD_OUT)))


def _limited(data: "Data", dataset: Any) -> Examples:
    return Subset(dataset, data.limit(np.arange(len(dataset))).tolist()) if data.eval_limit else dataset
