"""Prompts without answers, for a `Trainer` that samples its own and steps on their rewards."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from torch import nn

from lorakit.engine.engine import Engine
from lorakit.engine.evaluation import EvalPrompt
from lorakit.engine.objective import Examples, Objective, Summed
from lorakit.errors import ConfigError
from lorakit.kernels.padding import IGNORE, Batch
from lorakit.tasks.chat.encoder import Chat, Instruction
from lorakit.tasks.chat.messages import Conversation, make_message, split_prefill, with_history
from lorakit.tasks.chat.pictures import last_question_as_text
from lorakit.tasks.columns import Row
from lorakit.tasks.encoder import Encoded
from lorakit.tasks.text.causal import DecoderObjective
from lorakit.tasks.text.pictures import arrays_of


class Prompts(Instruction):
    """A prompt is written as it would be before a response. None of its tokens carries loss."""

    kind = "prompts"
    takes = (("prompt",),)

    def objective(self) -> "PromptsObjective":
        return PromptsObjective(self)

    def fit(self, rows: Iterable[Row]) -> None:
        super().fit(rows)
        self.conversational |= Chat.suits(self.roles, self.model)

    def check_model(self) -> None:
        if self.text.config.is_encoder_decoder:
            raise ConfigError(f"prompt= alone needs a decoder. For {self.model.name}, name response= too.")
        super().check_model()

    def encode(self, rows: list[dict[str, Any]]) -> list[Encoded]:
        encoded = []
        for row in rows:
            remarks, ids = self._unseen(row), self._tokens_of(row)
            labels = np.full(len(ids), IGNORE, np.int32)
            example = self.example(ids, cut=False, labels=labels, **arrays_of(ids))
            encoded.append(example._replace(remarks=remarks))
        return encoded

    def eval_prompt(self, row: Mapping[str, Any], cells: Mapping[str, Any]) -> EvalPrompt:
        conversation = self._as_conversation(row)
        prompt = conversation if self.conversational else dict(cells)
        return EvalPrompt(prompt, last_question_as_text(conversation), "")

    def _tokens_of(self, row: Mapping[str, Any]) -> list[int]:
        if self.conversational:
            return self.encode_prompt(self._as_conversation(row))
        prompt = row["prompt"]  # A string has been through the column's template already.
        return self._prompts([prompt])[0] if isinstance(prompt, str) else self.encode_prompt(prompt)

    def _as_conversation(self, row: Mapping[str, Any]) -> Conversation:
        asked = [make_message("user", row["prompt"])] if isinstance(row["prompt"], str) else row["prompt"]
        messages, prefill = split_prefill(with_history(asked, row.get("history")))
        conversation = Conversation(messages, row.get("tools") or [], row.get("system") or "", prefill)
        return self._with_default_tools(self._with_pictures(conversation, row.get("image")))


class PromptsObjective(DecoderObjective):
    """It has no loss, so an evaluation reports only `grade` and the user's own metrics."""

    def prepare(self, engine: Engine, examples: Examples, indices: Sequence[int], *, training: bool) -> None:
        if training:
            require_answers(self)

    def metrics(self, model: nn.Module, batch: Batch) -> dict[str, Summed]:
        return {"loss": (0.0, 0)}

    def summarise(self, means: dict[str, float]) -> dict[str, float]:
        return {name: mean for name, mean in means.items() if name != "loss" or self.user.loss}


def lacks_answers(objective: Objective) -> bool:
    return isinstance(objective, PromptsObjective) and objective.user.loss is None


def require_answers(objective: Objective) -> None:
    if lacks_answers(objective):
        raise ConfigError(
            "prompt= alone has no answers to learn from. Name response= too, or open an lk.Trainer and "
            "give step() the rows of sample(), with an advantage for each."
        )
