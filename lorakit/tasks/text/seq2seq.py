"""A prompt's response from an encoder-decoder model, such as T5."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lorakit.engine.objective import Encoded, Examples, RowStatus
from lorakit.errors import DataError
from lorakit.kernels.cross_entropy import balances_routers, labelled_cross_entropy, loss_with_routers
from lorakit.models.tokenizer import ModelText
from lorakit.tasks.chat.messages import Messages
from lorakit.tasks.text.base import Batch, to_model
from lorakit.tasks.text.generating import GeneratingTask


class Seq2Seq(GeneratingTask):
    """The encoder reads the prompt and the decoder writes the response. Each has `max_length` tokens."""

    kind = "seq2seq"
    auto_class = "AutoModelForSeq2SeqLM"
    takes = (("prompt", "response"),)

    @classmethod
    def suits(cls, roles: Mapping[str, str], text: ModelText) -> bool:
        return bool(text.config.is_encoder_decoder)

    def encode(self, rows: list[dict[str, Any]]) -> list[Encoded]:
        prompts = self.text.encode_within([_text_of(row["prompt"]) for row in rows], self.max_length)
        responses = self.text.encode_within([_text_of(row["response"]) for row in rows], self.max_length)
        return [
            Encoded(prompt, response, RowStatus.CUT if prompt_cut or response_cut else RowStatus.WHOLE)
            for (prompt, prompt_cut), (response, response_cut) in zip(prompts, responses, strict=True)
        ]

    def target(self, labels: list[int]) -> list[int]:
        return labels

    def sizes(self, examples: Examples, indices: Sequence[int]) -> list[int]:
        return [len(each["input_ids"]) + len(each["labels"]) for each in map(examples.__getitem__, indices)]

    def model_loss(self, model: Any, batch: Batch) -> tuple[Tensor, float]:
        if balances_routers(model):
            return loss_with_routers(model, batch, batch["labels"])
        output = model(
            input_ids=batch["input_ids"],
            attention_mask=batch["attention_mask"],
            decoder_input_ids=self._decoder_inputs(model, batch["labels"]),
            use_cache=False,
        )
        return labelled_cross_entropy(output.logits, batch["labels"])

    def encode_prompt(self, prompt: Any) -> list[int]:
        return self.text.encode_within([self.fill("prompt", prompt)], self.max_length)[0][0]

    def continuations(self, model: Any, prompts: list[list[int]], options: dict[str, Any]) -> Tensor:
        from transformers.modeling_outputs import BaseModelOutput

        inputs = to_model(self.inputs(prompts), model)
        # generate would call the encoder by itself, while a sharded model gathers its weights at the root.
        start = torch.full_like(inputs["input_ids"][:, :1], self.pad_id)
        encoded = model(**inputs, decoder_input_ids=start, use_cache=False).encoder_last_hidden_state
        outputs = BaseModelOutput(last_hidden_state=encoded)
        tokens = model.generate(encoder_outputs=outputs, attention_mask=inputs["attention_mask"], **options)
        return tokens[:, 1:]

    def _decoder_inputs(self, model: nn.Module, labels: Tensor) -> Tensor:
        shift: Any = getattr(model, "prepare_decoder_input_ids_from_labels", None)
        if shift is not None:
            return shift(labels=labels)
        start = torch.full_like(labels[:, :1], self.text.config.decoder_start_token_id)
        return torch.cat([start, labels[:, :-1].where(labels[:, :-1] >= 0, self.pad_id)], 1)


def _text_of(cell: str | Messages) -> str:
    if isinstance(cell, str):
        return cell
    if len(cell) > 1 or len(cell[0]) > 2:
        raise DataError(
            "an encoder-decoder model takes text, not a chat. Join the messages, or use a decoder."
        )
    return cell[0]["content"]
