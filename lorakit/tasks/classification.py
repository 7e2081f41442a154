"""A head that predicts a label, a list of labels or a score, and the tasks that put one on a text."""

import math
import re
import unicodedata
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

from lorakit.engine.engine import Engine
from lorakit.engine.objective import Examples, ModelSpec, Objective, Summed
from lorakit.errors import ConfigError, DataError, nearest, some
from lorakit.kernels.inference import balanced_batches, on_data_ranks, to_model
from lorakit.kernels.padding import Batch, padded_inputs
from lorakit.models.pretrained import Pretrained
from lorakit.models.tokenizer import model_text
from lorakit.tasks.columns import ClassName, Label, Row, as_labels, as_score, written_labels
from lorakit.tasks.encoder import Encoded, Encoder, Example, RowStatus, Token
from lorakit.tasks.text.base import TextEncoder, TextObjective

MAX_LABELS = 50_000
#: Up to this many different decimals may be classes, such as half stars.
_MOST_DECIMAL_LABELS = 20
_FLAGS = {"0": False, "1": True, "False": False, "True": True}
_AUTO_CLASS = "AutoModelForSequenceClassification"
# A pooler beside the base model, as in DeBERTa, is new too.
_HEADS = ("pooler", "pre_classifier", "classifier", "score", "classification_head")
_NUMBER = re.compile(r"[-+]?[0-9]*[.,]?[0-9]+(e[-+]?[0-9]+)?")
_FORMS = ("multi_label", "named", "flags")
_MOMENTS = ("x", "y", "xx", "yy", "xy")


class HeadEncoder(Encoder):
    """Its examples are a model's inputs, and the `labels` to predict for them."""

    answers = "predict"
    model: Pretrained

    @abstractmethod
    def encode_inputs(self, rows: list[dict[str, Any]]) -> list[Encoded]: ...

    @abstractmethod
    def show_inputs(self, example: Example) -> list[Token]: ...

    @abstractmethod
    def encode_labels(self, row: Mapping[str, Any]) -> np.ndarray: ...

    @abstractmethod
    def show_labels(self, labels: np.ndarray) -> str: ...

    @abstractmethod
    def head(self) -> "Head": ...

    def encode(self, rows: list[dict[str, Any]]) -> list[Encoded]:
        labels = [self.encode_labels(row) for row in rows]
        return [
            inputs._replace(examples=[example | {"labels": each} for example in inputs.examples])
            for each, inputs in zip(labels, self.encode_inputs(rows), strict=True)
        ]

    def show(self, example: Example) -> list[Token]:
        answer = Token(self.show_labels(example["labels"]), True)
        return [*self.show_inputs(example), Token(" → ", False), answer]


class TextHeadEncoder(HeadEncoder, TextEncoder):
    def check_model(self) -> None:
        if not self.text.supports(_AUTO_CLASS):
            raise ConfigError(f"transformers has no classifier for {self.model.name}. Pick another model.")

    def encode_inputs(self, rows: list[dict[str, Any]]) -> list[Encoded]:
        texts = self.text.encode_within([row["text"] for row in rows], self.max_length)
        return [self.example(ids, cut=cut) if ids else Encoded([], RowStatus.EMPTY) for ids, cut in texts]

    def show_inputs(self, example: Example) -> list[Token]:
        return self.pieces(example["input_ids"])

    def objective(self) -> "TextHeadObjective":
        return TextHeadObjective(self)


class ClassEncoder(HeadEncoder):
    """Labels are numbered as the model or a `ClassLabel` column numbers them, and otherwise in sorted order.

    If any training row has a list of labels, the model predicts yes or no for each label separately. So it
    does if the rows have flags, such as `[1, 0, 1]`, and then the labels are the flags' positions.
    """

    readers: ClassVar[Mapping[str, Any]] = {"label": as_labels}
    labels: Sequence[Label] = ()
    multi_label = False
    #: Whether the labels are a `ClassLabel` column's names, for which a row may also give the number.
    named = False
    #: Whether a row has a 0 or a 1 for each label.
    flags = False

    def describe(self) -> dict[str, Any]:
        forms = {name: True for name in _FORMS if getattr(self, name)}
        return {**super().describe(), "labels": list(self.labels), **forms}

    def fit(self, rows: Iterable[Row]) -> None:
        column = self.roles["label"]
        found: dict[str, Label] = {}  # By name, so that 3 in a JSON file and "3" in a CSV file are one label.
        counts, lengths, repeats = Counter[str](), set(), False
        for cell in (written_labels(row.cells[column]) for row in rows if row.cells):
            self.multi_label |= isinstance(cell, list)
            labels = {str(label): label for label in _listed(cell)}
            found |= labels
            counts.update(labels.keys())
            lengths.add(len(_listed(cell)))
            repeats |= len(labels) < len(_listed(cell))
            if len(found) > MAX_LABELS:
                break
        lengths.discard(0)
        if found.keys() <= _FLAGS.keys() and (repeats or lengths == {2}):
            if len(lengths) > 1:
                raise DataError(
                    f"the column {column!r} holds lists of {min(lengths)} to {max(lengths)} flags. "
                    "Give each row a flag for every label, or a list of its labels' names."
                )
            self.flags, self.labels = True, range(max(lengths))
            self._number_labels()
            return
        is_many = self.multi_label or len(found) > min(_MOST_DECIMAL_LABELS, counts.total() / 2)
        if is_many and _look_like_scores(found):
            raise DataError(
                f"the column {column!r} holds numbers such as {some(found)}. To predict a number, pass "
                f"score={column!r} in place of label=. If they are classes, start each name with a letter."
            )
        known = next((label.names for label in found.values() if isinstance(label, ClassName)), ())
        self.named = len(set(known)) == len(known) > 0 and found.keys() <= set(known)
        # Of several spellings of a label, the most common one names it.
        usual = {_spelling(name): name for name, _ in reversed(counts.most_common())}
        found = (
            {name: name for name in known} if self.named else {name: found[name] for name in usual.values()}
        )
        if not 2 <= len(found) <= MAX_LABELS:
            raise DataError(
                f"the column {column!r} holds {len(found):,} different labels, and classification takes "
                f"2 to {MAX_LABELS:,}. Check that label= names the right column, or use score= for numbers."
            )
        names = self.model_labels()
        if sorted(names) != sorted(found):
            are_numbers = all(re.fullmatch(r"-?[0-9]{1,18}", name) for name in found)
            names = sorted(sorted(found), key=int) if are_numbers else sorted(found)
            names = list(known) if self.named else names
        self.labels = [str(found[name]) if isinstance(found[name], str) else found[name] for name in names]
        self._number_labels()

    def restore(self, description: Mapping[str, Any]) -> None:
        self.labels = description["labels"]
        self.multi_label, self.named, self.flags = (description.get(name, False) for name in _FORMS)
        self._number_labels()

    def model_labels(self) -> list[str]:
        """The labels that the checkpoint's config names, in their order."""
        return [str(name) for _, name in sorted((model_text(self.model).config.id2label or {}).items())]

    def notes(self) -> list[str]:
        if not _look_like_scores(names := list(map(str, self.labels))):
            return []
        return [
            f"The labels {some(names)} are trained as {len(names):,} classes. "
            f"To predict a number, pass score={self.roles['label']!r} in place of label=."
        ]

    def is_filled(self, row: Mapping[str, Any]) -> bool:
        return "" not in row.values()  # An empty list says that no label applies.

    def encode(self, rows: list[dict[str, Any]]) -> list[Encoded]:
        if self.multi_label:
            rows = [row | {"label": written_labels(row["label"])} for row in rows]
        encoded = zip(rows, super().encode(rows), strict=True)
        return [each._replace(remarks=self._respellings(row["label"])) for row, each in encoded]

    def encode_labels(self, row: Mapping[str, Any]) -> np.ndarray:
        labels = _listed(row["label"])
        if self.flags:
            flags = [_FLAGS.get(str(label)) for label in labels]
            if None in flags or len(flags) not in (0, len(self.labels)):
                raise DataError(f"each training row has {len(self.labels)} flags of 0 or 1. Give it as many.")
            return np.flatnonzero(np.array(flags)).astype(np.int32)
        numbers = sorted(set(map(self._number, labels)))
        if len(numbers) != 1 and not self.multi_label:
            raise DataError(f"it has {len(numbers)} labels, and each training row has one. Give it one.")
        return np.array(numbers, np.int32)

    def show_labels(self, labels: np.ndarray) -> str:
        return ", ".join(str(self.labels[number]) for number in labels) or "no label"

    def head(self) -> "Head":
        return (MultiLabelHead if self.multi_label else SingleLabelHead)(self.labels)

    def _number_labels(self) -> None:
        self._numbers = {str(label): number for number, label in enumerate(self.labels)}
        self._by_spelling = {_spelling(name): number for name, number in self._numbers.items()}

    def _respellings(self, cell: Any) -> tuple[str, ...]:
        return tuple(
            f"the label {name!r} counts as {str(self.labels[self._by_spelling[_spelling(name)]])!r}"
            for name in map(str, _listed(cell))
            if not self.flags and name not in self._numbers and _spelling(name) in self._by_spelling
        )

    def _number(self, label: Label) -> int:
        # A run may know a ClassLabel column's labels by their names or by their numbers.
        for spelling in (str(label), str(getattr(label, "number", label))):
            if spelling in self._numbers:
                return self._numbers[spelling]
        if (number := self._by_spelling.get(_spelling(str(label)))) is not None:
            return number
        if self.named and type(label) is int and 0 <= label < len(self.labels):
            return label
        raise DataError(
            f"the label {str(label)!r} isn't in the training data. "
            f"Nearest: {nearest(str(label), self._numbers)}. "
            "Correct it, remove the row, or train on examples of it."
        )


class Classification(ClassEncoder, TextHeadEncoder):
    kind = "classification"
    takes = (("text", "label"),)


class Regression(TextHeadEncoder):
    kind = "regression"
    takes = (("text", "score"),)
    readers: ClassVar = {"score": as_score}

    def encode_labels(self, row: Mapping[str, Any]) -> np.ndarray:
        return np.array([row["score"]], np.float32)

    def show_labels(self, labels: np.ndarray) -> str:
        return str(labels[0])

    def head(self) -> "Head":
        return RegressionHead(["score"])


class HeadObjective(Objective):
    """A subclass collates the model's inputs, and its `head` says what the logits mean."""

    head: "Head"

    def prepare(self, engine: Engine, examples: Examples, indices: Sequence[int], *, training: bool) -> None:
        # A batch norm keeps its statistics, since those of a micro-batch depend on the layout.
        for module in engine.model.modules():
            if getattr(module, "track_running_stats", False):
                module.eval()

    def loss(self, model: nn.Module, batch: Batch) -> Summed:
        return self.head.summed_loss(_logits(model, batch), batch["labels"]), len(batch["labels"])

    def metrics(self, model: nn.Module, batch: Batch) -> dict[str, Summed]:
        logits, labels = _logits(model, batch), batch["labels"]
        sums = {"loss": self.head.summed_loss(logits, labels)} | self.head.sums(logits, labels)
        return {name: (total, len(labels)) for name, total in sums.items()}

    def summarise(self, means: dict[str, float]) -> dict[str, float]:
        return self.head.summarise(means)

    def predict(self, model: nn.Module, inputs: Batch) -> list[Any]:
        return self.head.predictions(_logits(model, to_model(inputs, model)))


class TextHeadObjective(HeadObjective, TextObjective):
    def __init__(self, encoder: TextHeadEncoder) -> None:
        super().__init__(encoder)
        self.head = encoder.head()
        # A decoder classifies at its last token that isn't padding.
        padding = {"pad_token_id": self.pad_id}
        self.spec = ModelSpec(_AUTO_CLASS, self.head.config(), padding, _HEADS, decoder_only=True)

    def collate_labels(self, examples: list[Example]) -> Tensor:
        return self.head.collate([example["labels"] for example in examples])

    def answer(self, model: nn.Module, inputs: Sequence[Any], **options: Any) -> list[Any]:
        encoder = self.encoder
        texts = [encoder.fill("text", text) for text in inputs]
        encoded = [ids for ids, _ in encoder.text.encode_within(texts, encoder.max_length)]

        def predict_batch(indices: list[int]) -> list[Any]:
            return self.predict(model, padded_inputs([encoded[index] for index in indices], self.pad_id))

        return on_data_ranks(model, balanced_batches(model, encoded), predict_batch)


class Head(ABC):
    """The model gives one logit for each of `names`. A subclass says what the logits mean."""

    #: transformers' name for the kind of head.
    problem_type: ClassVar[str]

    def __init__(self, names: Sequence[Label]) -> None:
        self.names = names

    def config(self) -> dict[str, Any]:
        """The settings with which transformers builds this head."""
        return {
            "id2label": dict(enumerate(map(str, self.names))),
            "label2id": {str(name): number for number, name in enumerate(self.names)},
            "problem_type": self.problem_type,
        }

    @abstractmethod
    def collate(self, labels: list[np.ndarray]) -> Tensor: ...

    @abstractmethod
    def summed_loss(self, logits: Tensor, labels: Tensor) -> Tensor: ...

    @abstractmethod
    def sums(self, logits: Tensor, labels: Tensor) -> dict[str, Tensor]:
        """What an evaluation measures beside the loss, summed over the batch."""

    def summarise(self, means: dict[str, float]) -> dict[str, float]:
        return means

    @abstractmethod
    def predictions(self, logits: Tensor) -> list[Any]: ...


class SingleLabelHead(Head):
    problem_type = "single_label_classification"

    def collate(self, labels: list[np.ndarray]) -> Tensor:
        return torch.from_numpy(np.concatenate(labels)).long()

    def summed_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        return cross_entropy(logits, labels, reduction="sum")

    def sums(self, logits: Tensor, labels: Tensor) -> dict[str, Tensor]:
        return {"accuracy": (logits.argmax(-1) == labels).sum()}

    def predictions(self, logits: Tensor) -> list[Any]:
        return [self.names[number] for number in logits.argmax(-1).tolist()]


class MultiLabelHead(Head):
    problem_type = "multi_label_classification"

    def collate(self, labels: list[np.ndarray]) -> Tensor:
        flags = torch.zeros(len(labels), len(self.names))
        for row, numbers in zip(flags, labels, strict=True):
            row[numbers.tolist()] = 1
        return flags

    def summed_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        # A row's loss is the mean over its labels, as in transformers.
        return binary_cross_entropy_with_logits(logits, labels, reduction="none").mean(1).sum()

    def sums(self, logits: Tensor, labels: Tensor) -> dict[str, Tensor]:
        chosen, true = logits > 0, labels > 0
        return {
            "accuracy": (chosen == true).all(1).sum(),
            "f1.hits": 2 * (chosen & true).sum(),
            "f1.all": chosen.sum() + true.sum(),
        }

    def summarise(self, means: dict[str, float]) -> dict[str, float]:
        hits, everything = means.pop("f1.hits"), means.pop("f1.all")
        return {"f1": hits / everything if everything else 1.0} | means

    def predictions(self, logits: Tensor) -> list[Any]:
        return [
            [name for name, on in zip(self.names, row, strict=True) if on] for row in (logits > 0).tolist()
        ]


class RegressionHead(Head):
    problem_type = "regression"

    def collate(self, labels: list[np.ndarray]) -> Tensor:
        return torch.from_numpy(np.concatenate(labels))

    def summed_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        return (logits[:, 0] - labels).square().sum()

    def sums(self, logits: Tensor, labels: Tensor) -> dict[str, Tensor]:
        x, y = logits[:, 0].cpu().double(), labels.cpu().double()
        terms = (x, y, x * x, y * y, x * y)
        return {f"pearson.{name}": term.sum() for name, term in zip(_MOMENTS, terms, strict=True)}

    def summarise(self, means: dict[str, float]) -> dict[str, float]:
        x, y, xx, yy, xy = (means.pop(f"pearson.{name}") for name in _MOMENTS)
        varies = xx - x * x > 1e-12 * xx and yy - y * y > 1e-12 * yy
        return means | {
            "pearson": (xy - x * y) / math.sqrt((xx - x * x) * (yy - y * y)) if varies else math.nan
        }

    def predictions(self, logits: Tensor) -> list[Any]:
        return logits[:, 0].tolist()


def _logits(model: nn.Module, batch: Batch) -> Tensor:
    # A cache would be filled twice by a block that is recomputed.
    options = {"use_cache": False} if getattr(model.config, "use_cache", False) else {}
    inputs = {name: tensor for name, tensor in batch.items() if name != "labels"}
    return model(**inputs, **options).logits.float()


def _look_like_scores(names: Collection[str]) -> bool:
    return all(map(_NUMBER.fullmatch, names)) and any(re.search(r"[.,][0-9]*[1-9]", name) for name in names)


def _spelling(name: str) -> str:
    """What the ways to write one label share. "A-" isn't "A", and the case of a single letter counts."""
    name = unicodedata.normalize("NFKC", name)
    if len(name) == 1 or not name[0].isalpha():
        return re.sub(r"^(-?[0-9]+)\.0+$", r"\1", name)
    return re.sub(r"(?<=[^\W_])[\s_-]+(?=[^\W\d_])", "", name).rstrip(".").casefold()


def _listed(cell: Any) -> list[Label]:
    if isinstance(cell, list):
        return cell
    return [] if cell == "" else [cell]
