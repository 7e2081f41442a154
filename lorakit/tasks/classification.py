"""One label for each text, or a list of labels."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

from lorakit.errors import DataError, nearest, some
from lorakit.tasks.cells import ClassName, Label, as_labels
from lorakit.tasks.columns import Row, plain
from lorakit.tasks.predicting import PredictingTask
from lorakit.tasks.text_task import Batch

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
