"""Preference tuning by DPO: Rafailov et al., arXiv 2305.18290."""

import copy
import hashlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from lorakit.ema.ema import EMA
from lorakit.engine.objective import IGNORE, Encoded, RowStatus
from lorakit.errors import ConfigError
from lorakit.formats.peft_files import load_adapter
from lorakit.lora.inject import injection
from lorakit.tasks.chat.encoder import Chat
from lorakit.tasks.chat.messages import as_text_or_messages
from lorakit.tasks.columns import Row
from lorakit.tasks.text.base import Batch
from lorakit.tasks.text.causal import CausalTask
from lorakit.tasks.text.generating import Asked
from lorakit.tasks.text.plain import Instruction

_SIDES = ("chosen", "rejected")
#: An example is the prompt with its chosen answer, this, and the prompt with its rejected one.
_BETWEEN = -1
_FIRST_WEIGHTS = "_lorakit_first_weights"


class FirstWeights(EMA):
    """An average that is never updated, and so holds the trainable weights as they began."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model, decay=0, offload=injection(model) is None)


class Preference(CausalTask):
    """Each answer is encoded as a prompt's response is, and both go through the model in one batch.

    The reference is this same model with the trainable weights that it started with. Before a batch is
    collated, `train/references.py` puts its pairs' log-probabilities under those into `references`.
    """

    kind = "preference"
    takes = (("prompt", *_SIDES),)
    optional = Chat.optional
    readers: ClassVar = dict.fromkeys(_SIDES, as_text_or_messages)
    base_dropout = False
    beta = 0.1

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.user.loss is not None:
            raise ConfigError("chosen= and rejected= are trained with DPO's loss. Leave loss= out.")
        roles = {role: column for role, column in self.roles.items() if role not in _SIDES}
        roles["response"] = self.roles["chosen"]
        kind = Chat if Chat.suits(roles, self.text) else Instruction
        #: The task that reads a prompt and writes its answer.
        self.answering = kind(self.model, roles, self.max_length, self.user, self.template_options)
        self.references: dict[int, list[float]] = {}
        self._held_out_references: dict[int, list[float]] = {}

    def for_evaluation(self) -> "Preference":
        """With references of its own, so that evaluating changes no bit of the training."""
        twin = copy.copy(self)
        twin.references = self._held_out_references
        return twin

    def describe(self) -> dict[str, Any]:
        return self.answering.describe() | super().describe()

    def study(self, rows: Iterable[Row]) -> None:
        self.answering.study(rows)

    def adopt(self, description: Mapping[str, Any]) -> None:
        super().adopt(description)
        self.answering.adopt(description)

    def notes(self) -> list[str]:
        return self.answering.notes()

    def encode(self, rows: list[dict[str, Any]]) -> list[Encoded]:
        sides = (self.answering.encode([row | {"response": row[side]} for row in rows]) for side in _SIDES)
        return [_pair(chosen, rejected) for chosen, rejected in zip(*sides, strict=True)]

    def sequences(self, example: dict[str, Any]) -> list[dict[str, Any]]:
        cut = int(np.flatnonzero(example["input_ids"] == _BETWEEN)[0])
        return [
            {name: example[name][span] for name in ("input_ids", "labels")} for span in np.s_[:cut, cut + 1 :]
        ]

    def both_answers(self, examples: Sequence[Any]) -> Batch:
        """Each pair's chosen answer, followed by its rejected one."""
        return super().collate([side for example in examples for side in self.sequences(example)])

    def collate(self, examples: list[Any]) -> Batch:
        references = [self.references[pair_key(example)] for example in examples]
        return self.both_answers(examples) | {"reference_logprobs": torch.tensor(references)}

    def attach(self, model: nn.Module) -> None:
        super().attach(model)
        vars(model)[_FIRST_WEIGHTS] = FirstWeights(model)

    def begin(self, model: nn.Module, experiment: Any) -> None:
        self.beta, injected = experiment.beta, injection(model)
        if experiment.adapter and injected and not injected.loaded:  # It was built as the base alone.
            with first_weights(model).apply():
                load_adapter(model, experiment.adapter)
                vars(model)[_FIRST_WEIGHTS] = FirstWeights(model)

    def state_dict(self) -> dict[str, Tensor]:
        keys, values = list(self.references), list(self.references.values())
        return {"pairs": torch.tensor(keys, dtype=torch.int64), "logprobs": torch.tensor(values).view(-1, 2)}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.references = dict(zip(state["pairs"].tolist(), state["logprobs"].tolist(), strict=True))

    def answer_logprobs(self, model: nn.Module, batch: Batch) -> Tensor:
        """(pairs, 2): the log-probability of the whole chosen answer, and of the rejected one."""
        return self.token_logprobs(model, batch).sum(1).view(-1, 2)

    def model_loss(self, model: nn.Module, batch: Batch) -> tuple[Tensor, float]:
        margins = self._margins(model, batch)
        return -functional.logsigmoid(margins).sum(), len(margins)

    def measure(self, model: nn.Module, batch: Batch, rows: int) -> dict[str, tuple[float, float]]:
        margins = self._margins(model, batch)
        # A tie, as before any training, is no preference for the chosen answer. Nor is rounding.
        sums = {
            "loss": -functional.logsigmoid(margins),
            "accuracy": margins > 1e-4 * self.beta,
            "margin": margins,
        }
        results = {name: (float(values.sum()), float(rows)) for name, values in sums.items()}
        return results | self.user.measure(model, batch, rows)

    def encode_prompt(self, prompt: Any) -> list[int]:
        return self.answering.encode_prompt(prompt)

    def stop_ids(self) -> list[int]:
        return self.answering.stop_ids()

    def asked(self, row: Mapping[str, Any], cells: Mapping[str, Any]) -> Asked:
        return self.answering.asked({**row, "response": row["chosen"]}, cells)

    def generate(self, model: nn.Module, prompts: Sequence[Any], **options: Any) -> list[str]:
        self.answering.trained_tokens = self.trained_tokens
        return self.answering.generate(model, prompts, **options)

    def _margins(self, model: nn.Module, batch: Batch) -> Tensor:
        rewards = self.beta * (self.answer_logprobs(model, batch) - batch["reference_logprobs"])
        return rewards[:, 0] - rewards[:, 1]


def first_weights(model: nn.Module) -> FirstWeights:
    return vars(model)[_FIRST_WEIGHTS]


def pair_key(example: Mapping[str, np.ndarray]) -> int:
    digest = hashlib.sha256(example["input_ids"].tobytes() + example["labels"].tobytes()).digest()
    return int.from_bytes(digest[:8], signed=True)


def _pair(chosen: Encoded, rejected: Encoded) -> Encoded:
    status = max(chosen.status, rejected.status)
    remarks = tuple(dict.fromkeys(chosen.remarks + rejected.remarks))
    if status > RowStatus.CUT:
        return Encoded(status=status, remarks=remarks)
    if chosen.inputs == rejected.inputs:
        remarks += ("the chosen and the rejected answer have the same tokens, and teach nothing",)
    inputs, labels = [*chosen.inputs, _BETWEEN, *rejected.inputs], [*chosen.labels, IGNORE, *rejected.labels]
    return Encoded(inputs, labels, status, remarks)
