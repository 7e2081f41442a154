"""Losses on the log-probabilities of responses: a policy gradient, or the user's own."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lorakit.errors import ConfigError
from lorakit.parallel import process
from lorakit.tasks.causal import CausalTask
from lorakit.tasks.task import IGNORE, Examples, Task
from lorakit.tasks.text_task import Batch, TextTask
from lorakit.tasks.transfer import on_host, to_device

RowLoss = Callable[[Tensor, Mapping[str, Any]], Tensor]
#: PPO's: a token gets no gradient once it is this much likelier, or less likely, than when it was sampled.
CLIP = 0.2


def policy_gradient(logprobs: Tensor, row: Mapping[str, Any]) -> Tensor:
    """A row with no `logprobs` counts as just sampled."""
    sampled = logprobs.detach()
    if row.get("logprobs") is not None:
        sampled = to_device(np.array(row["logprobs"], np.float32), logprobs.device)
    ratio, advantage = (logprobs - sampled).exp(), float(row["advantage"])
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage).sum()


class Responses(Task):
    """Stands in for the experiment's task in one step. An example has the `number` of its row in `rows`.

    An error in `row_loss` is held until the gradients are synced, and then raised on every rank. Otherwise
    the ranks without that row would wait for it in backward.
    """

    base_dropout = False

    def __init__(
        self, task: CausalTask, rows: Sequence[Mapping[str, Any]], row_loss: RowLoss = policy_gradient
    ) -> None:
        self._task, self._rows, self._row_loss = task, rows, row_loss
        self._failure: str | None = None

    def sizes(self, examples: Examples, indices: Sequence[int]) -> list[int]:
        return self._task.sizes(examples, indices)

    def collate(self, examples: list[Any]) -> Any:
        return TextTask.collate(self._task, examples) | {
            "numbers": [example["number"] for example in examples]
        }

    def logprobs(self, model: nn.Module, batch: Batch) -> Sequence[Tensor]:
        """For each row, those of its response's tokens."""
        is_response = on_host(batch["labels"]) != IGNORE
        is_response[:, 0] = False
        everywhere = self._task.token_logprobs(model, batch).flatten()
        places = to_device(np.flatnonzero(is_response), everywhere.device)
        return everywhere.index_select(0, places).split(is_response.sum(1).tolist())

    def loss(self, model: nn.Module, batch: Any, rows: int) -> tuple[Tensor, float]:
        by_row = self.logprobs(model, batch)
        # The zeros keep every row in the graph, whatever its loss is.
        total = sum(
            each.sum() * 0 + self._loss_of(each, n) for each, n in zip(by_row, batch["numbers"], strict=True)
        )
        return total, sum(map(len, by_row))  # type: ignore[return-value]

    def after_backward(self) -> None:
        if failures := list(filter(None, process.all_gather(self._failure))):
            raise ConfigError(f"{failures[0]} The step wasn't taken.")

    def _loss_of(self, logprobs: Tensor, number: int) -> Tensor | float:
        try:
            loss = torch.as_tensor(self._row_loss(logprobs, self._rows[number]))
            if loss.numel() == 1:
                return loss.reshape(())
            self._failure = (
                f"loss gave a tensor of shape {tuple(loss.shape)} for row {number}. Return its sum."
            )
        except Exception as error:
            self._failure = f"loss raised {error!r} for row {number}. Make it work for every row."
        return 0.0
