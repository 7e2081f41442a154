"""Next-token prediction with a decoder: on plain text, on a prompt's response, or on a chat."""

from collections.abc import Mapping
from typing import Any, ClassVar

from torch import Tensor, nn

from lorakit.errors import ConfigError
from lorakit.tasks.cells import Messages, as_messages, as_text
from lorakit.tasks.chat_template import ChatTemplate
from lorakit.tasks.cross_entropy import (
    balances_routers,
    labelled_cross_entropy,
    loss_with_routers,
    summed_cross_entropy,
)
from lorakit.tasks.generating import GeneratingTask
from lorakit.tasks.packing import enable_packing, pack, takes_packed
from lorakit.tasks.task import IGNORE, Encoded, RowStatus
from lorakit.tasks.text_task import Batch, to_model
from lorakit.tasks.tokenizer import ModelText
from lorakit.weights.architecture import is_multimodal


class CausalTask(GeneratingTask):
    """Labels line up with the inputs, and each is predicted from the tokens before it."""

    auto_class = "AutoModelForCausalLM"

    @classmethod
    def check_model(cls, text: ModelText) -> None:
        name = text.model.name
        if text.config.is_encoder_decoder:
            raise ConfigError(f"{name} is an encoder-decoder model. Give it Data(prompt=, response=).")
        if text.model.model_class or is_multimodal(text.config):
            return
        # transformers builds BERT as a language model too, in which each token sees the one that it predicts.
        if text.offers("AutoModelForMaskedLM") and not getattr(text.config, "is_decoder", False):
            raise ConfigError(
                f"{name} is an encoder, and can't write text. Use Data(text=, label=), or a decoder."
            )
        if not text.offers(cls.auto_class):
            raise ConfigError(
                f"{name} isn't a language model. Pick one, or give a loss= and a dataset of your own."
            )

    def attach(self, model: nn.Module) -> None:
        enable_packing(model)

    def model_loss(self, model: nn.Module, batch: Batch) -> tuple[Tensor, float]:
        if balances_routers(model):
            return loss_with_routers(model, batch, batch["labels"][:, 1:])
        if takes_packed(model):
            arguments, labels = pack(batch)
            return summed_cross_entropy(model(**arguments, use_cache=False).logits.squeeze(0), labels)
        output = model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"], use_cache=False)
        return labelled_cross_entropy(output.logits[:, :-1], batch["labels"][:, 1:])

    def continuations(self, model: Any, prompts: list[list[int]], options: dict[str, Any]) -> Tensor:
        width, context = max(map(len, prompts)), self.text.context
        if context is not None:
            if width >= context:
                raise ConfigError(f"a prompt has {width} tokens, and the model takes {context}. Shorten it.")
            options = {**options, "max_new_tokens": min(options["max_new_tokens"], context - width)}
        if balances_routers(model):  # their loss can't be computed for one new token at a time
            options = {**options, "output_router_logits": False}
        return model.generate(**to_model(self.inputs(prompts, left=True), model), **options)[:, width:]

    def _cut(self, inputs: list[int], labels: list[int]) -> Encoded:
        labels = labels[: self.max_length]
        if max(labels[1:], default=IGNORE) == IGNORE:
            return Encoded(status=RowStatus.UNLABELLED)
        return Encoded(
            inputs[: self.max_length], labels, RowStatus.CUT if len(inputs) > len(labels) else RowStatus.WHOLE
        )


class LanguageModelling(CausalTask):
    """Loss on every token of a text, and on the end token after it."""

    kind = "text"
    takes = (("text",),)

    def encode(self, rows: list[dict[str, Any]]) -> list[Encoded]:
        text = self.text
        texts = [
            text.start_ids + ids + text.end_ids[:1] for ids in text.encode([row["text"] for row in rows])
        ]
        return [self._cut(ids, ids) for ids in texts]

    def encode_prompt(self, prompt: Any) -> list[int]:
        # A string is the start of a text, so it goes through no template.
        start = as_text(prompt) if isinstance(prompt, str) else self.fill("text", prompt)
        return self.text.start_ids + self.text.encode([start])[0] or self.text.end_ids[:1]


class Instruction(CausalTask):
    """For a model with no chat template: prompt, newline, response, end token. Loss from the response on."""

    kind = "instruction"
    takes = (("prompt", "response"),)

    def encode(self, rows: list[dict[str, Any]]) -> list[Encoded]:
        # Encoded apart, so that a prompt has the same tokens here as when it is answered.
        prompts, end = self._prompts([row["prompt"] for row in rows]), self.text.end_ids[:1]
        responses = self.text.encode([row["response"] for row in rows])
        return [
            self._cut(prompt + response + end, [IGNORE] * len(prompt) + response + end)
            for prompt, response in zip(prompts, responses, strict=True)
        ]

    def encode_prompt(self, prompt: Any) -> list[int]:
        if isinstance(prompt, list):
            messages = as_messages(prompt)
            if [message["role"] for message in messages] != ["user"]:
                raise ConfigError("this run trained on single prompts with no chat template. Give a string.")
            prompt = messages[0]["content"]
        return self._prompts([self.fill("prompt", prompt)])[0]

    def _prompts(self, prompts: list[str]) -> list[list[int]]:
        text = self.text
        return [text.start_ids + ids for ids in text.encode([prompt + "\n" for prompt in prompts])]


class Chat(CausalTask):
    """Conversations in the model's chat template, with loss on the assistant's turns.

    A prompt and its response are a conversation of two turns.
    """

    kind = "chat"
    takes = (("prompt", "response"), ("messages",))
    readers: ClassVar = {"messages": as_messages}

    @classmethod
    def suits(cls, roles: Mapping[str, str], text: ModelText) -> bool:
        return "messages" in roles or bool(text.tokenizer.chat_template)

    @property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self.text.tokenizer, self.text.start_ids)

    def notes(self) -> list[str]:
        note = f"{self.model.name} has no chat template, so each turn is written under its role's name."
        return [] if self.text.tokenizer.chat_template else [note]

    def encode(self, rows: list[dict[str, Any]]) -> list[Encoded]:
        conversations = [
            row.get("messages") or _turn("user", row["prompt"]) + _turn("assistant", row["response"])
            for row in rows
        ]
        return [self._cut(inputs, labels) for inputs, labels in self.template.encode(conversations)]

    def encode_prompt(self, prompt: Any) -> list[int]:
        if isinstance(prompt, list | tuple):
            messages = as_messages(prompt)
        elif "prompt" in self.roles:
            messages = _turn("user", self.fill("prompt", prompt))
        elif isinstance(prompt, Mapping):
            messages = as_messages(prompt.get(self.roles["messages"], [prompt]))
        else:
            messages = _turn("user", as_text(prompt))
        return self.text.encode([self.template.write(messages, prompt=True)])[0]

    def stop_ids(self) -> list[int]:
        return list(dict.fromkeys(self.text.end_ids + self.template.end_of_turn()))


def _turn(role: str, content: str) -> Messages:
    return [{"role": role, "content": content}]
