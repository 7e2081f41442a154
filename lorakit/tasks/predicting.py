"""What the tasks with a head on a whole text have in common."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from torch import Tensor, nn

from lorakit.errors import ConfigError
from lorakit.tasks.dealing import balanced_batches, on_data_ranks
from lorakit.tasks.task import Encoded, RowStatus
from lorakit.tasks.text_task import Batch, TextTask, to_model
from lorakit.tasks.tokenizer import ModelText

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
