"""One label for each text."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from lorakit.errors import ConfigError, DataError, nearest, some
from lorakit.tasks.cells import Label, as_label
from lorakit.tasks.columns import Row, plain
from lorakit.tasks.task import Encoded, RowStatus
from lorakit.tasks.text_task import INFERENCE_BATCH_SIZE, Batch, TextTask, in_batches, to_model
from lorakit.tasks.tokenizer import ModelText

MAX_LABELS = 50_000
# A pooler beside the base model, as in DeBERTa, is new too.
_HEADS = ("pooler", "pre_classifier", "classifier", "score", "classification_head")


class Classification(TextTask):
    """Labels are numbered in sorted order, or as the model numbers them if it has the same ones."""

    kind = "classification"
    auto_class = "AutoModelForSequenceClassification"
    takes = (("text", "label"),)
    readers: ClassVar = {"label": as_label}
    labels: Sequence[Label] = ()

    @classmethod
    def check_model(cls, text: ModelText) -> None:
        if not text.offers(cls.auto_class):
            raise ConfigError(f"transformers has no classifier for {text.model.name}. Pick another model.")

    def describe(self) -> dict[str, Any]:
        return {**super().describe(), "labels": list(self.labels)}

    def study(self, rows: Iterable[Row]) -> None:
        column = self.roles["label"]
        # By name, so that 3 in a JSON file and "3" in a CSV file are one label.
        found = {str(row.cells[column]): row.cells[column] for row in rows if row.cells}
        found.pop("", None)
        if not 2 <= len(found) <= MAX_LABELS:
            raise DataError(
                f"the column {column!r} holds {len(found):,} different labels, and classification takes "
                f"2 to {MAX_LABELS:,}. Check that label= names the right column."
            )
        names = [str(name) for _, name in sorted((self.text.config.id2label or {}).items())]
        if sorted(names) != sorted(found):
            are_numbers = all(re.fullmatch(r"-?[0-9]{1,18}", name) for name in found)
            names = sorted(sorted(found), key=int) if are_numbers else sorted(found)
        self.labels = [found[name] for name in names]

    def adopt(self, description: Mapping[str, Any]) -> None:
        self.labels = description["labels"]

    def notes(self) -> list[str]:
        spellings = defaultdict(list)
        for label in self.labels:
            spellings[plain(label).rstrip(".") if str(label)[0].isalpha() else label].append(repr(label))
        alike = [" and ".join(labels) for labels in spellings.values() if len(labels) > 1]
        if not alike:
            return []
        return [f"These labels look alike, but are trained as different ones: {some(alike)}."]

    def configure(self, config: Any) -> None:
        config.id2label = {number: str(label) for number, label in enumerate(self.labels)}
        config.label2id = {label: number for number, label in config.id2label.items()}
        config.problem_type = "single_label_classification"
        # A decoder classifies at its last token that isn't padding.
        config.get_text_config().pad_token_id = self.pad_id

    def new_head(self, model: nn.Module) -> list[str]:
        return [name for name, _ in model.named_children() if name in _HEADS]

    def encode(self, rows: list[dict[str, Any]]) -> list[Encoded]:
        numbers = {str(label): number for number, label in enumerate(self.labels)}
        names = [str(row["label"]) for row in rows]
        for name in names:
            if name not in numbers:
                raise DataError(
                    f"the label {name!r} isn't in the training data. Nearest: {nearest(name, numbers)}. "
                    "Correct it, remove the row, or train on examples of it."
                )
        texts = self.text.encode_within([row["text"] for row in rows], self.max_length)
        return [
            Encoded(ids, [numbers[name]], RowStatus.CUT if cut else RowStatus.WHOLE) if ids else Encoded()
            for name, (ids, cut) in zip(names, texts, strict=True)
        ]

    def target(self, labels: list[int]) -> str:
        return str(self.labels[labels[0]])

    def collate(self, examples: list[Any]) -> Batch:
        batch = super().collate(examples)
        return {**batch, "labels": batch["labels"][:, 0]}

    def model_loss(self, model: nn.Module, batch: Batch) -> tuple[Tensor, float]:
        return cross_entropy(_logits(model, batch), batch["labels"], reduction="sum"), len(batch["labels"])

    def measure(self, model: nn.Module, batch: Batch, rows: int) -> dict[str, tuple[float, float]]:
        logits, labels = _logits(model, batch), batch["labels"]
        own_loss = cross_entropy(logits, labels, reduction="sum"), rows
        total, count = self.loss(model, batch, rows) if self.user.loss else own_loss
        correct = float((logits.argmax(-1) == labels).sum())
        results = {"loss": (float(total), float(count)), "accuracy": (correct, float(rows))}
        return results | self.user.measure(model, batch, rows)

    def predict(self, model: nn.Module, texts: Sequence[Any]) -> list[Any]:
        filled = [self.fill("text", text) for text in texts]
        encoded = [ids for ids, _ in self.text.encode_within(filled, self.max_length)]
        predicted: dict[int, int] = {}
        for indices in in_batches(encoded, INFERENCE_BATCH_SIZE):
            batch = to_model(self.inputs([encoded[index] for index in indices]), model)
            with torch.no_grad():
                predicted.update(zip(indices, _logits(model, batch).argmax(-1).tolist(), strict=True))
        return [self.labels[predicted[index]] for index in range(len(encoded))]


def _logits(model: nn.Module, batch: Batch) -> Tensor:
    # A cache would be filled twice by a block that is recomputed.
    options = {"use_cache": False} if getattr(model.config, "use_cache", False) else {}
    return model(
        input_ids=batch["input_ids"], attention_mask=batch["attention_mask"], **options
    ).logits.float()
