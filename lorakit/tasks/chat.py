"""Conversations as a decoder's tokens."""

from collections.abc import Mapping
from typing import Any, ClassVar

from lorakit.tasks.causal import CausalTask
from lorakit.tasks.cells import Messages, as_messages, as_text
from lorakit.tasks.chat_template import ChatTemplate
from lorakit.tasks.task import Encoded
from lorakit.tasks.tokenizer import ModelText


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
        return [self.truncated(inputs, labels) for inputs, labels in self.template.encode(conversations)]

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
