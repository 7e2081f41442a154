"""A score for each text."""

import math
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from lorakit.tasks.cells import as_score
from lorakit.tasks.predicting import PredictingTask
from lorakit.tasks.text_task import Batch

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
