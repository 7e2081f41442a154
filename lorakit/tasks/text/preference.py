"""Preference tuning by DPO: Rafailov et al., arXiv 2305.18290."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from lorakit.engine.batches import micro_batches, on_device
from lorakit.engine.engine import Engine
from lorakit.engine.evaluation import EvalPrompt
from lorakit.engine.objective import Examples, Summed
from lorakit.kernels.padding import IGNORE, Batch
from lorakit.parallel import process
from lorakit.parallel.randomness import own_random_state
from lorakit.tasks.chat.encoder import Chat, Instruction
from lorakit.tasks.chat.messages import as_text_or_messages, split_pair
from lorakit.tasks.columns import Row
from lorakit.tasks.encoder import Encoded, Example, RowStatus, Token
from lorakit.tasks.text.base import TextEncoder
from lorakit.tasks.text.causal import DecoderObjective, token_logprobs
from lorakit.tasks.text.pictures import NO_PICTURES, has_pictures

_SIDES = ("chosen", "rejected")
_REFERENCES = "reference_logprobs"


class Preference(TextEncoder):
    """Each answer is encoded like a prompt's response, into `chosen_input_ids`, `chosen_labels` and so on."""

    kind = "preference"
    takes = (("prompt", *_SIDES), _SIDES)
    optional = Chat.optional
    readers: ClassVar = dict.fromkeys(_SIDES, as_text_or_messages)
    answers = "generate"
    takes_user_loss = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        roles = {role: column for role, column in self.roles.items() if role not in _SIDES}
        roles["response"] = self.roles["chosen"]
        kind = Chat if "prompt" in roles and Chat.suits(roles, self.model) else Instruction
        #: Encodes a prompt with one of its answers.
        self.one_side = kind(self.model, {"prompt": "prompt"} | roles, self.max_length, self.template_options)
        if "prompt" not in roles:  # Two whole chats or texts, whose common start is the prompt.
            self.one_side.separator = ""
        self.reads_media = self.one_side.reads_media

    def encode(self, rows: list[dict[str, Any]]) -> list[Encoded]:
        rows = list(map(self._with_prompt_apart, rows))
        sides = (self.one_side.encode([row | {"response": row[side]} for row in rows]) for side in _SIDES)
        return [_pair(chosen, rejected) for chosen, rejected in zip(*sides, strict=True)]

    def objective(self) -> "PreferenceObjective":
        return PreferenceObjective(self.one_side)

    def check_model(self) -> None:
        self.one_side.check_model()

    def fit(self, rows: Iterable[Row]) -> None:
        if "prompt" not in self.roles:  # The prompt is text or messages, as the answers are.
            chosen = self.roles["chosen"]
            rows = (Row(at, {"prompt": cells.get(chosen, "")} | cells) for at, cells, _ in rows if cells)
        self.one_side.fit(rows)

    def cache_key(self) -> str:
        return self.one_side.cache_key()

    def observe(self, example: Example) -> None:
        for side in _sides(example):
            self.one_side.observe(side)

    def describe(self) -> dict[str, Any]:
        return self.one_side.describe() | super().describe()

    def restore(self, description: Mapping[str, Any]) -> None:
        self.one_side.restore(description)

    def notes(self) -> list[str]:
        return self.one_side.notes()

    def show(self, example: Example) -> list[Token]:
        chosen, rejected = map(self.one_side.show, _sides(example))
        return [*chosen, Token("\n… is preferred to …\n", False), *rejected]

    def eval_prompt(self, row: Mapping[str, Any], cells: Mapping[str, Any]) -> EvalPrompt | None:
        row = self._with_prompt_apart(row)
        cells = cells if "prompt" in self.roles else {"prompt": row["prompt"]}
        return self.one_side.eval_prompt(row | {"response": row["chosen"]}, cells)

    def eval_options(self, examples: list[Example]) -> dict[str, Any]:
        return self.one_side.eval_options([side for example in examples for side in _sides(example)])

    def finish_model(self, model: nn.Module) -> None:
        self.one_side.finish_model(model)

    def export(self, folder: Path, *, whole_model: bool) -> None:
        self.one_side.export(folder, whole_model=whole_model)

    def _with_prompt_apart(self, row: Mapping[str, Any]) -> dict[str, Any]:
        return split_pair(row) if self.one_side.version > 1 else dict(row)


class PreferenceObjective(DecoderObjective):
    """Both answers of a pair go through the model in one batch.

    The reference is this same model with the weights that it started with. A pair's log-probabilities under
    those are computed once, however many epochs there are.
    """

    base_dropout = False
    needs_start_weights = True

    def __init__(self, encoder: Chat) -> None:
        super().__init__(encoder)
        self._beta = 0.0
        # Evaluation keeps references of its own, so that it changes no bit of the training.
        self._for_training: dict[int, list[float]] = {}
        self._for_evaluation: dict[int, list[float]] = {}
        self._references = self._for_training

    def prepare(self, engine: Engine, examples: Examples, indices: Sequence[int], *, training: bool) -> None:
        self._beta = engine.experiment.beta
        self._references = self._for_training if training else self._for_evaluation
        pairs = {_key_of(pair): pair for pair in map(examples.__getitem__, indices)}
        if missing := [pair for key, pair in pairs.items() if key not in self._references]:
            for found in process.all_gather(self._compute_references(engine, missing)):
                self._references.update(found)

    def collate(self, examples: list[Example]) -> Batch:
        references = [self._references[_key_of(example)] for example in examples]
        return self._both_answers(examples) | {_REFERENCES: torch.tensor(references)}

    def loss(self, model: nn.Module, batch: Batch) -> Summed:
        margins = self._margins(model, batch)
        return -functional.logsigmoid(margins).sum(), len(margins)

    def metrics(self, model: nn.Module, batch: Batch) -> dict[str, Summed]:
        margins = self._margins(model, batch)
        # A tie, as before any training, doesn't count as correct. Nor does a margin within rounding.
        is_correct = margins > 1e-4 * self._beta
        values = {"loss": -functional.logsigmoid(margins), "accuracy": is_correct, "margin": margins}
        return {name: (each.sum(), len(margins)) for name, each in values.items()}

    def state_dict(self) -> dict[str, Tensor]:
        keys, values = list(self._for_training), list(self._for_training.values())
        return {"pairs": torch.tensor(keys, dtype=torch.int64), "logprobs": torch.tensor(values).view(-1, 2)}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self._for_training = dict(zip(state["pairs"].tolist(), state["logprobs"].tolist(), strict=True))

    def _compute_references(self, engine: Engine, pairs: list[Example]) -> dict[int, list[float]]:
        """Those of this rank's share of the pairs."""
        experiment, found = engine.experiment, dict[int, list[float]]()
        with torch.no_grad(), own_random_state(0), engine.using("start") as model:
            for start in range(0, len(pairs), experiment.batch_size):
                indices = range(len(pairs))[start : start + experiment.batch_size]
                sizes = self.sizes(pairs, indices)
                for part in micro_batches(indices, sizes, engine.layout, experiment.micro_batch_size):
                    mine = [pairs[index] for index in part.indices]
                    values = _answer_logprobs(model, on_device(self._both_answers(mine))).tolist()
                    if part.weight:
                        found |= zip(map(_key_of, mine), values, strict=True)
        return found

    def _both_answers(self, examples: list[Example]) -> Batch:
        """Each pair's chosen answer, followed by its rejected one."""
        return super().collate([side for example in examples for side in _sides(example)])

    def _margins(self, model: nn.Module, batch: Batch) -> Tensor:
        rewards = self._beta * (_answer_logprobs(model, batch) - batch[_REFERENCES])
        return rewards[:, 0] - rewards[:, 1]


def _answer_logprobs(model: nn.Module, batch: Batch) -> Tensor:
    """(pairs, 2): the log-probability of the whole chosen answer, and of the rejected one."""
    answers = {name: values for name, values in batch.items() if name != _REFERENCES}
    return token_logprobs(model, answers).sum(1).view(-1, 2)


def _sides(pair: Example) -> list[Example]:
    names = ("input_ids", "labels", *NO_PICTURES)
    return [{name: pair[key] for name in names if (key := _on_side(side, name)) in pair} for side in _SIDES]


def _on_side(side: str, name: str) -> str:
    return f"_{side}{name}" if name.startswith("_") else f"{side}_{name}"


def _key_of(pair: Example) -> int:
    """Checkpoints store references under this digest, so it can't change."""
    chosen, rejected = _sides(pair)
    parts = (chosen["input_ids"], [-1], rejected["input_ids"], chosen["labels"], [IGNORE], rejected["labels"])
    content = np.concatenate(
        [*parts, *(each["pictures"] for each in (chosen, rejected) if has_pictures(each))], dtype=np.int64
    )
    return int.from_bytes(hashlib.sha256(content.data).digest()[:8], signed=True)


def _pair(chosen: Encoded, rejected: Encoded) -> Encoded:
    status = max(chosen.status, rejected.status)
    remarks = tuple(dict.fromkeys(chosen.remarks + rejected.remarks))
    if status > RowStatus.CUT:
        return Encoded([], status, remarks)
    sides = dict(zip(_SIDES, (*chosen.examples, *rejected.examples), strict=True))
    if np.array_equal(sides["chosen"]["input_ids"], sides["rejected"]["input_ids"]):
        remarks += ("the chosen and the rejected answer have the same tokens, and teach nothing",)
    pair = {
        _on_side(side, name): values for side, example in sides.items() for name, values in example.items()
    }
    return Encoded([pair], status, remarks)
