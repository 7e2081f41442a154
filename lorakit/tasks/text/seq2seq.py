"""A prompt's response from an encoder-decoder model, such as T5."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lorakit.engine.objective import Examples, ModelSpec, Summed
from lorakit.errors import DataError
from lorakit.kernels.head import balances_routers, labelled_cross_entropy, loss_with_routers
from lorakit.kernels.padding import Batch
from lorakit.models.pretrained import Pretrained
from lorakit.models.tokenizer import model_text
from lorakit.tasks.chat.messages import CONTEXT_COLUMNS, Messages
from lorakit.tasks.chat.pictures import refuse_pictures
from lorakit.tasks.encoder import Encoded, Example, Token
from lorakit.tasks.text.generating import GeneratingEncoder, GeneratingObjective


class Seq2Seq(GeneratingEncoder):
    """The model reads the prompt and writes the response. Each is cut at `max_length` tokens."""

    kind = "seq2seq"
    takes = (("prompt", "response"),)
    #: So that `image=""` can leave a column out.
    optional = ("image",)
    reads_media = False

    @classmethod
    def suits(cls, roles: Mapping[str, str], model: Pretrained | None) -> bool:
        return (
            model is not None
            and super().suits(roles, model)
            and bool(model_text(model).config.is_encoder_decoder)
        )

    def encode(self, rows: list[dict[str, Any]]) -> list[Encoded]:
        prompts = self.text.encode_within([_text_of(row["prompt"]) for row in rows], self.max_length)
        responses = self.text.encode_within([_text_of(row["response"]) for row in rows], self.max_length)
        encoded = []
        for row, (prompt, prompt_cut), (response, response_cut) in zip(rows, prompts, responses, strict=True):
            example = self.example(
                prompt, cut=prompt_cut or response_cut, labels=np.array(response, np.int32)
            )
            remarks = tuple(f"the column {role!r} isn't used" for role in CONTEXT_COLUMNS if row.get(role))
            encoded.append(example._replace(remarks=remarks + refuse_pictures(row, self.text)))
        return encoded

    def encode_prompt(self, prompt: Any) -> list[int]:
        return self.text.encode_within([self.fill("prompt", prompt)], self.max_length)[0][0]

    def show(self, example: Example) -> list[Token]:
        return [
            *self.pieces(example["input_ids"]),
            Token(" → ", False),
            *self.pieces(example["labels"], loss=True),
        ]

    def objective(self) -> "Seq2SeqObjective":
        return Seq2SeqObjective(self)


class Seq2SeqObjective(GeneratingObjective):
    spec = ModelSpec("AutoModelForSeq2SeqLM", decoder_only=True)

    def sizes(self, examples: Examples, indices: Sequence[int]) -> list[int]:
        return [len(each["input_ids"]) + len(each["labels"]) for each in map(examples.__getitem__, indices)]

    def loss(self, model: Any, batch: Batch) -> Summed:
        if balances_routers(model):
            return loss_with_routers(model, batch, batch["labels"])
        output = model(
            input_ids=batch["input_ids"],
            attention_mask=batch["attention_mask"],
            decoder_input_ids=self._decoder_inputs(model, batch["labels"]),
            use_cache=False,
        )
        return labelled_cross_entropy(output.logits, batch["labels"])

    def _decoder_inputs(self, model: Any, labels: Tensor) -> Tensor:
        shift = getattr(model, "prepare_decoder_input_ids_from_labels", None)
        if shift is not None:
            return shift(labels=labels)
        start = torch.full_like(labels[:, :1], model.config.decoder_start_token_id)
        return torch.cat([start, labels[:, :-1].where(labels[:, :-1] >= 0, self.pad_id)], 1)


def _text_of(cell: str | Messages) -> str:
    if isinstance(cell, str):
        return cell
    if len(cell) > 1 or len(cell[0]) > 2:
        raise DataError(
            "an encoder-decoder model takes text, not a chat. Join the messages, or use a decoder."
        )
    return cell[0]["content"]
