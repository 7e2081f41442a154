"""Conversations as a decoder's tokens."""

import json
from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import Any, ClassVar

from torch import nn

from lorakit.engine.objective import IGNORE, Encoded
from lorakit.errors import ConfigError, DataError
from lorakit.models.tokenizer import ModelText
from lorakit.tasks.chat.messages import (
    Conversation,
    Messages,
    as_messages,
    as_text_or_messages,
    as_tools,
    conversation_of,
    is_answer,
    says,
)
from lorakit.tasks.chat.writer import ChatWriter, chat_writer
from lorakit.tasks.columns import Template, as_text, plain
from lorakit.tasks.text.causal import CausalTask
from lorakit.tasks.text.generating import Asked


def default_columns(roles: Mapping[str, str]) -> dict[str, tuple[str, ...]]:
    """By role, the columns that are used beside `messages=` unnamed. `functions` is OpenAI's older name."""
    columns = {"tools": ("tools", "functions"), "system": ("system",)}
    return {role: names for role, names in columns.items() if "messages" in roles and role not in roles}


class Chat(CausalTask):
    """Conversations in the model's chat template, with loss on the assistant's turns.

    A prompt and its response are one conversation, with loss on the response alone.
    """

    kind = "chat"
    takes = (("prompt", "response"), ("messages",))
    optional = ("tools", "system")
    readers: ClassVar = {
        "messages": as_messages,
        "tools": as_tools,
        **dict.fromkeys(("prompt", "response"), as_text_or_messages),
    }

    @classmethod
    def suits(cls, roles: Mapping[str, str], text: ModelText) -> bool:
        return any(map(roles.get, ("messages", *cls.optional))) or bool(text.tokenizer.chat_template)

    @property
    def writer(self) -> ChatWriter:
        return chat_writer(self.text, {k: v for k, v in self.template_options.items() if k != "tools"})

    def notes(self) -> list[str]:
        text = self.text
        note = f"{self.model.name} has no chat template, so each turn is written under its role's name."
        notes = self.writer.notes() if text.tokenizer.chat_template else [note]
        return notes if self.writer.stops.after_answer else notes + text.end_notes()

    def encode(self, rows: list[dict[str, Any]]) -> list[Encoded]:
        writer = self.writer
        written = [writer.example(self._with_default_tools(conversation_of(row))) for row in rows]
        tokens = self.text.encode_with_offsets([each.text for each in written])
        encoded = []
        for (_, spans, remarks), (ids, offsets) in zip(written, tokens, strict=True):
            labels = [IGNORE] * len(ids)
            for start, end in spans:
                first = bisect_right(offsets, start, key=itemgetter(1))
                last = bisect_left(offsets, end, key=itemgetter(0))
                labels[first:last] = ids[first:last]
            encoded.append(self.truncated(ids, labels)._replace(remarks=remarks))
        return encoded

    def encode_prompt(self, prompt: Any) -> list[int]:
        return self.text.encode([self.writer.prompt(self._asked(prompt))])[0]

    def generate(self, model: nn.Module, prompts: Sequence[Any], **options: Any) -> list[str]:
        """`tools=` and `system=` serve the prompts that have none of their own."""
        tools, system = as_tools(options.pop("tools", None)), as_text(options.pop("system", None))
        return super().generate(model, [self._asked(each, tools, system) for each in prompts], **options)

    def asked(self, row: Mapping[str, Any], cells: Mapping[str, Any]) -> Asked:
        conversation = conversation_of(row)
        last = max(at for at, message in enumerate(conversation.messages) if is_answer(message))
        before, answer = conversation.messages[:last], conversation.messages[last]
        calls = [json.dumps(call["function"], ensure_ascii=False) for call in answer.get("tool_calls", ())]
        expected = "\n".join(filter(None, [answer["content"], *calls]))
        prompt = self._with_default_tools(conversation._replace(messages=before))
        return Asked(prompt, before[-1]["content"] if before else "", expected)

    def stop_ids(self) -> list[int]:
        stops = self.writer.stops
        own = [stops.ids[token] for token in stops.tokens if token in stops.ids]
        return list(dict.fromkeys(self.text.end_ids + own))

    def _asked(self, prompt: Any, tools: Sequence[Any] = (), system: str = "") -> Conversation:
        """A caller's string, messages or row."""
        if isinstance(prompt, Conversation):
            return prompt
        row = {plain(name): value for name, value in prompt.items()} if hasattr(prompt, "keys") else {}
        defaults = default_columns(self.roles)
        if spec := self.roles.get("system"):
            if row and all(plain(name) in row for name in Template(spec).columns):
                system = self.fill("system", prompt) or system
        elif "system" in defaults:
            system = as_text(row.get("system")) or system
        for name in defaults.get("tools", [self.roles.get("tools", "")]):
            tools = as_tools(row.get(plain(name))) or tools
        return self._with_default_tools(Conversation(self._messages(prompt, row), list(tools), system))

    def _messages(self, prompt: Any, row: Mapping[str, Any]) -> Messages:
        if isinstance(prompt, list | tuple):
            return as_messages(prompt)
        if "prompt" in self.roles:
            cell = as_text_or_messages(row.get(plain(self.roles["prompt"])))
            return cell if isinstance(cell, list) else [says("user", self.fill("prompt", prompt))]
        if not row:
            return [says("user", as_text(prompt))]
        return as_messages(row.get(plain(self.roles["messages"]), [prompt]))

    def _with_default_tools(self, conversation: Conversation) -> Conversation:
        if conversation.tools or "tools" not in self.template_options:
            return conversation
        try:
            return conversation._replace(tools=as_tools(self.template_options["tools"]))
        except DataError as error:
            raise ConfigError(f"can't read the tools in template_options: {error}") from None
