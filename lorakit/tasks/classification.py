"""One label for each text, or a list of labels.

What the tasks with a head on a whole text have in common.

A score for each text.
"""

import math
import re
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

from lorakit.engine.objective import Encoded, RowStatus
from lorakit.errors import ConfigError, DataError, nearest, some
from lorakit.kernels.sampler import balanced_batches, on_data_ranks
from lorakit.models.tokenizer import ModelText
from lorakit.tasks.columns import ClassName, Label, Row, as_labels, as_score, plain
from lorakit.tasks.text.base import Batch, TextTask, to_model

# A pooler beside the base model, as in DeBERTa, is new too.
_HEADS = ("pooler", "pre_classifier", "classifier", "score", "classification_head")


class PredictingTask(TextTask):
    """A task whose model gives a few numbers for each text. A subclass says what they mean."""

    auto_class = "AutoModelForSequenceClassification"
    #: The role of the column that is predicted.
    target_role: ClassVar[str]

    @abstractmethod
    def encode_target(self, value: Any) -> list[int]: ...

    @abstractmethod
    def summed_loss(self, logits: Tensor, labels: Tensor) -> Tensor: ...

    @abstractmethod
    def sums(self, logits: Tensor, labels: Tensor) -> dict[str, Tensor]:
        """What evaluation measures beside the loss, summed over the batch."""

    @abstractmethod
    def predictions(self, logits: Tensor) -> list[Any]: ...

    @classmethod
    def check_model(cls, text: ModelText) -> None:
        if not text.offers(cls.auto_class):
            raise ConfigError(f"transformers has no classifier for {text.model.name}. Pick another model.")

    def configure_head(self, config: Any, names: Sequence[Any], problem_type: str) -> None:
        config.id2label = {number: str(name) for number, name in enumerate(names)}
        config.label2id = {label: number for number, label in config.id2label.items()}
        config.problem_type = problem_type
        # A decoder classifies at its last token that isn't padding.
        config.get_text_config().pad_token_id = self.pad_id

    def new_head(self, model: nn.Module) -> list[str]:
        return [name for name, _ in model.named_children() if name in _HEADS]

    def encode(self, rows: list[dict[str, Any]]) -> list[Encoded]:
        targets = [self.encode_target(row[self.target_role]) for row in rows]
        texts = self.text.encode_within([row["text"] for row in rows], self.max_length)
        return [
            Encoded(ids, target, RowStatus.CUT if cut else RowStatus.WHOLE) if ids else Encoded()
            for target, (ids, cut) in zip(targets, texts, strict=True)
        ]

    def model_loss(self, model: nn.Module, batch: Batch) -> tuple[Tensor, float]:
        return self.summed_loss(_logits(model, batch), batch["labels"]), len(batch["labels"])

    def measure(self, model: nn.Module, batch: Batch, rows: int) -> dict[str, tuple[float, float]]:
        logits, labels = _logits(model, batch), batch["labels"]
        total, count = (
            self.loss(model, batch, rows) if self.user.loss else (self.summed_loss(logits, labels), rows)
        )
        results = {name: (float(value), float(rows)) for name, value in self.sums(logits, labels).items()}
        return {"loss": (float(total), float(count))} | results | self.user.measure(model, batch, rows)

    def predict(self, model: nn.Module, texts: Sequence[Any]) -> list[Any]:
        filled = [self.fill("text", text) for text in texts]
        encoded = [ids for ids, _ in self.text.encode_within(filled, self.max_length)]

        def predict_batch(indices: list[int]) -> dict[int, Any]:
            batch = to_model(self.inputs([encoded[index] for index in indices]), model)
            return dict(zip(indices, self.predictions(_logits(model, batch)), strict=True))

        by_batch = on_data_ranks(model, balanced_batches(model, encoded), predict_batch)
        predicted = {index: value for found in by_batch for index, value in found.items()}
        return [predicted[index] for index in range(len(encoded))]


def _logits(model: nn.Module, batch: Batch) -> Tensor:
    # A cache would be filled twice by a block that is recomputed.
    options = {"use_cache": False} if getattr(model.config, "use_cache", False) else {}
    return model(
        input_ids=batch["input_ids"], attention_mask=batch["attention_mask"], **options
    ).logits.float()


MAX_LABELS = 50_000
_NUMBER = re.compile(r"[-+]?[0-9]*[.,]?[0-9]+(e[-+]?[0-9]+)?")


class Classification(PredictingTask):
    """Labels are numbered as the model or a `ClassLabel` column numbers them, and otherwise in sorted order.

    If any training row has a list of labels, each label is a question of its own, answered yes or no.
    """

    kind = "classification"
    takes = (("text", "label"),)
    readers: ClassVar = {"label": as_labels}
    target_role = "label"
    labels: Sequence[Label] = ()
    multi_label = False
    #: Whether the labels are a `ClassLabel` column's names, for which a row may also give the number.
    named = False

    def describe(self) -> dict[str, Any]:
        flags = {name: True for name in ("multi_label", "named") if getattr(self, name)}
        return {**super().describe(), "labels": list(self.labels), **flags}

    def study(self, rows: Iterable[Row]) -> None:
        column = self.roles["label"]
        found: dict[str, Label] = {}  # By name, so that 3 in a JSON file and "3" in a CSV file are one label.
        for cell in (row.cells[column] for row in rows if row.cells):
            self.multi_label |= isinstance(cell, list)
            found |= {str(label): label for label in _listed(cell)}
            if len(found) > MAX_LABELS:
                break
        known = next((label.names for label in found.values() if isinstance(label, ClassName)), ())
        self.named = len(set(known)) == len(known) > 0 and found.keys() <= set(known)
        found = {name: name for name in known} if self.named else found
        if not 2 <= len(found) <= MAX_LABELS:
            raise DataError(
                f"the column {column!r} holds {len(found):,} different labels, and classification takes "
                f"2 to {MAX_LABELS:,}. Check that label= names the right column, or use score= for numbers."
            )
        names = [str(name) for _, name in sorted((self.text.config.id2label or {}).items())]
        if sorted(names) != sorted(found):
            are_numbers = all(re.fullmatch(r"-?[0-9]{1,18}", name) for name in found)
            names = sorted(sorted(found), key=int) if are_numbers else sorted(found)
            names = list(known) if self.named else names
        self.labels = [str(found[name]) if isinstance(found[name], str) else found[name] for name in names]
        self._number_labels()

    def adopt(self, description: Mapping[str, Any]) -> None:
        self.labels = description["labels"]
        self.multi_label, self.named = (description.get(name, False) for name in ("multi_label", "named"))
        self._number_labels()

    def notes(self) -> list[str]:
        notes, names = [], list(map(str, self.labels))
        spellings = defaultdict(list)
        for label in self.labels:
            spellings[plain(label).rstrip(".") if str(label)[0].isalpha() else label].append(repr(label))
        if alike := [" and ".join(labels) for labels in spellings.values() if len(labels) > 1]:
            notes.append(f"These labels look alike, but are trained as different ones: {some(alike)}.")
        if all(map(_NUMBER.fullmatch, names)) and any(re.search(r"[.,][0-9]*[1-9]", name) for name in names):
            notes.append(
                f"The labels look like scores ({some(names)}), and are trained as {len(names):,} unrelated "
                f"classes. To predict a number, pass score={self.roles['label']!r} in place of label=."
            )
        if lists := [repr(name) for name in names if re.fullmatch(r"\[.*\]", name) and "," in name]:
            notes.append(
                f"Labels such as {lists[0]:.60} are text, and each is one class. For several labels to a "
                "row, give lists, as JSON or a DataFrame can hold them."
            )
        if self.multi_label and set(names) == {"0", "1"}:
            notes.append("The only labels are 0 and 1. A list names a row's labels: it isn't a row of flags.")
        return notes

    def is_filled(self, row: Mapping[str, Any]) -> bool:
        return row["text"] != "" and row["label"] != ""  # An empty list says that no label applies.

    def configure(self, config: Any) -> None:
        kind = "multi_label_classification" if self.multi_label else "single_label_classification"
        self.configure_head(config, self.labels, kind)

    def encode_target(self, value: Any) -> list[int]:
        numbers = sorted({self._number(label) for label in _listed(value)})
        if len(numbers) != 1 and not self.multi_label:
            raise DataError(f"it has {len(numbers)} labels, and each training row has one. Give it one.")
        return numbers

    def target(self, labels: list[int]) -> str:
        return ", ".join(str(self.labels[number]) for number in labels) or "no label"

    def collate(self, examples: list[Any]) -> Batch:
        batch = super().collate(examples)
        if not self.multi_label:
            return {**batch, "labels": batch["labels"][:, 0]}
        flags = torch.zeros(len(examples), len(self.labels))
        for row, example in zip(flags, examples, strict=True):
            row[example["labels"]] = 1
        return {**batch, "labels": flags}

    def summed_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        if self.multi_label:  # A row's loss is the mean over its labels, as in transformers.
            return binary_cross_entropy_with_logits(logits, labels, reduction="none").mean(1).sum()
        return cross_entropy(logits, labels, reduction="sum")

    def sums(self, logits: Tensor, labels: Tensor) -> dict[str, Tensor]:
        if not self.multi_label:
            return {"accuracy": (logits.argmax(-1) == labels).sum()}
        chosen, true = logits > 0, labels > 0
        return {
            "accuracy": (chosen == true).all(1).sum(),
            "f1.hits": 2 * (chosen & true).sum(),
            "f1.all": chosen.sum() + true.sum(),
        }

    def summarise(self, means: dict[str, float]) -> dict[str, float]:
        if not self.multi_label:
            return means
        hits, everything = means.pop("f1.hits"), means.pop("f1.all")
        return {"f1": hits / everything if everything else 1.0} | means

    def predictions(self, logits: Tensor) -> list[Any]:
        if not self.multi_label:
            return [self.labels[number] for number in logits.argmax(-1).tolist()]
        return [
            [label for label, on in zip(self.labels, row, strict=True) if on] for row in (logits > 0).tolist()
        ]

    def _number_labels(self) -> None:
        self._numbers = {str(label): number for number, label in enumerate(self.labels)}

    def _number(self, label: Label) -> int:
        # The first release trained on a ClassLabel column's numbers.
        for spelling in (str(label), str(getattr(label, "number", label))):
            if spelling in self._numbers:
                return self._numbers[spelling]
        if self.named and type(label) is int and 0 <= label < len(self.labels):
            return label
        raise DataError(
            f"the label {str(label)!r} isn't in the training data. "
            f"Nearest: {nearest(str(label), self._numbers)}. "
            "Correct it, remove the row, or train on examples of it."
        )


def _listed(cell: Any) -> list[Label]:
    if isinstance(cell, list):
        return cell
    return [] if cell == "" else [cell]


_MOMENTS = ("x", "y", "xx", "yy", "xy")


class Regression(PredictingTask):
    """Squared error on one output. Examples are stored as integers, so a score is kept as its fp32 bits."""

    kind = "regression"
    takes = (("text", "score"),)
    readers: ClassVar = {"score": as_score}
    target_role = "score"

    def configure(self, config: Any) -> None:
        self.configure_head(config, ["score"], "regression")

    def encode_target(self, value: float) -> list[int]:
        return [int(np.float32(value).view(np.int32))]

    def target(self, labels: list[int]) -> str:
        return str(np.int32(labels[0]).view(np.float32))

    def collate(self, examples: list[Any]) -> Batch:
        batch = super().collate(examples)
        return {**batch, "labels": batch["labels"][:, 0].int().view(torch.float32)}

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
