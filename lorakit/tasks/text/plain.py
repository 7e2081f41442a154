"""Rows as a decoder's tokens, with no chat template: plain text, or a prompt and its response."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import nn

from lorakit.engine.objective import IGNORE, Encoded
from lorakit.errors import ConfigError
from lorakit.tasks.chat.encoder import Chat
from lorakit.tasks.chat.messages import as_messages, holds_messages
from lorakit.tasks.columns import Row, as_text
from lorakit.tasks.text.causal import CausalTask
from lorakit.tasks.text.generating import Asked


class LanguageModelling(CausalTask):
    """Loss on every token of a text, and on the end token after it."""

    kind = "text"
    takes = (("text",),)

    def notes(self) -> list[str]:
        return self.text.end_notes()

    def encode(self, rows: list[dict[str, Any]]) -> list[Encoded]:
        text, texts = self.text, [row["text"] for row in rows]
        framed = (
            text.started(ids) + text.ending(each) for each, ids in zip(texts, text.encode(texts), strict=True)
        )
        return [self.truncated(ids, ids) for ids in framed]

    def encode_prompt(self, prompt: Any) -> list[int]:
        # A string is the start of a text, so it goes through no template.
        start = as_text(prompt) if isinstance(prompt, str) else self.fill("text", prompt)
        return self.text.started(self.text.encode([start])[0]) or self.text.end_ids[:1]


class Instruction(CausalTask):
    """For a model with no chat template: prompt, newline, response, end token. Loss from the response on.

    Lists of messages need their roles, so they are written as a chat is for such a model.
    """

    kind = "instruction"
    takes = (("prompt", "response"),)
    #: Whether the training rows are lists of messages, by the first of them.
    conversational = False

    @property
    def chat(self) -> Chat:
        return Chat(self.model, self.roles, self.max_length, self.user)

    def describe(self) -> dict[str, Any]:
        return super().describe() | ({"conversational": True} if self.conversational else {})

    def study(self, rows: Iterable[Row]) -> None:
        cells = next((row.cells for row in rows if row.cells), {})
        first = {role: cells.get(self.roles.get(role, ""), "") for role in ("prompt", "response")}
        self.conversational = holds_messages(first)

    def adopt(self, description: Mapping[str, Any]) -> None:
        super().adopt(description)
        self.conversational = description.get("conversational", False)

    def notes(self) -> list[str]:
        return self.chat.notes() if self.conversational else self.text.end_notes()

    def encode(self, rows: list[dict[str, Any]]) -> list[Encoded]:
        is_chat = [self.conversational or holds_messages(row) for row in rows]
        chats = [row for row, chosen in zip(rows, is_chat, strict=True) if chosen]
        pairs = [row for row, chosen in zip(rows, is_chat, strict=True) if not chosen]
        encoded_pairs = iter(self._encode_pairs(pairs))
        encoded_chats = iter(self.chat.encode(chats) if chats else ())
        return [next(encoded_chats if chosen else encoded_pairs) for chosen in is_chat]

    def encode_prompt(self, prompt: Any) -> list[int]:
        if self.conversational:
            return self.chat.encode_prompt(prompt)
        if isinstance(prompt, list):
            messages = as_messages(prompt)
            if [message["role"] for message in messages] != ["user"]:
                raise ConfigError("this run trained on single prompts with no chat template. Give a string.")
            prompt = messages[0]["content"]
        return self._prompts([self.fill("prompt", prompt)])[0]

    def asked(self, row: Mapping[str, Any], cells: Mapping[str, Any]) -> Asked:
        return self.chat.asked(row, cells) if self.conversational else super().asked(row, cells)

    def stop_ids(self) -> list[int]:
        return self.chat.stop_ids() if self.conversational else super().stop_ids()

    def generate(self, model: nn.Module, prompts: Sequence[Any], **options: Any) -> list[str]:
        if not self.conversational:
            return super().generate(model, prompts, **options)
        chat = self.chat
        chat.trained_tokens = self.trained_tokens
        return chat.generate(model, prompts, **options)

    def _encode_pairs(self, rows: list[dict[str, Any]]) -> list[Encoded]:
        # Encoded apart, so that a prompt has the same tokens here as when it is answered.
        text, responses = self.text, [row["response"] for row in rows]
        answers = (
            ids + text.ending(each) for each, ids in zip(responses, text.encode(responses), strict=True)
        )
        return [
            self.truncated(prompt + answer, [IGNORE] * len(prompt) + answer)
            for prompt, answer in zip(self._prompts([row["prompt"] for row in rows]), answers, strict=True)
        ]

    def _prompts(self, prompts: list[str]) -> list[list[int]]:
        text = self.text
        return [text.started(ids) for ids in text.encode([prompt + "\n" for prompt in prompts])]
