"""Conversations, and prompts with their responses, as a decoder's tokens."""

import copy
import json
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Mapping, Sequence
from operator import itemgetter
from typing import Any, ClassVar

from lorakit.engine.evaluation import EvalPrompt
from lorakit.errors import ConfigError, DataError
from lorakit.kernels.padding import IGNORE
from lorakit.models.pretrained import Pretrained
from lorakit.models.tokenizer import model_text
from lorakit.tasks.chat.messages import (
    Conversation,
    Messages,
    as_messages,
    as_text_or_messages,
    as_tools,
    conversation_of,
    holds_messages,
    is_answer,
    make_message,
)
from lorakit.tasks.chat.template import PLAIN_TEMPLATE
from lorakit.tasks.chat.writer import ChatWriter, chat_writer
from lorakit.tasks.columns import Row, Template, as_text, plain
from lorakit.tasks.encoder import Encoded
from lorakit.tasks.text.causal import DecoderEncoder


def default_columns(roles: Mapping[str, str]) -> dict[str, tuple[str, ...]]:
    """By role, the columns used by default beside `messages=`. `functions` is OpenAI's older name."""
    columns = {"tools": ("tools", "functions"), "system": ("system",)}
    return {role: names for role, names in columns.items() if "messages" in roles and role not in roles}


class Chat(DecoderEncoder):
    """Conversations in the model's chat template, with loss on the assistant's turns.

    A prompt and its response are one conversation, with loss on the response alone.
    """

    kind = "chat"
    takes: ClassVar[Sequence[tuple[str, ...]]] = (("prompt", "response"), ("messages",))
    optional: ClassVar[Sequence[str]] = ("tools", "system")
    readers: ClassVar = {
        "messages": as_messages,
        "tools": as_tools,
        **dict.fromkeys(("prompt", "response"), as_text_or_messages),
    }
    #: Whether prompts are written as conversations.
    conversational = True

    @classmethod
    def suits(cls, roles: Mapping[str, str], model: Pretrained | None) -> bool:
        if model is None:
            return False
        return any(map(roles.get, ("messages", *cls.optional))) or bool(
            model_text(model).tokenizer.chat_template
        )

    @property
    def writer(self) -> ChatWriter:
        return chat_writer(self.text, {k: v for k, v in self.template_options.items() if k != "tools"})

    def notes(self) -> list[str]:
        text = self.text
        if not self.conversational:
            return text.end_notes() + super().notes()
        note = f"{self.model.name} has no chat template, so each turn is written under its role's name."
        notes = self.writer.notes() if text.tokenizer.chat_template else [note]
        return notes + ([] if self.writer.stops.after_answer else text.end_notes()) + super().notes()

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
        return self.text.encode([self.writer.prompt(self._conversation(prompt))])[0]

    def encode_prompts(self, prompts: Sequence[Any], options: dict[str, Any]) -> list[list[int]]:
        """The options `tools=` and `system=` serve the prompts that have none of their own."""
        if self.conversational:
            tools, system = as_tools(options.pop("tools", None)), as_text(options.pop("system", None))
            prompts = [self._conversation(prompt, tools, system) for prompt in prompts]
        return super().encode_prompts(prompts, options)

    def eval_prompt(self, row: Mapping[str, Any], cells: Mapping[str, Any]) -> EvalPrompt | None:
        if not self.conversational:
            return super().eval_prompt(row, cells)
        conversation = conversation_of(row)
        last = max(at for at, message in enumerate(conversation.messages) if is_answer(message))
        before, answer = conversation.messages[:last], conversation.messages[last]
        calls = [json.dumps(call["function"], ensure_ascii=False) for call in answer.get("tool_calls", ())]
        expected = "\n".join(filter(None, [answer["content"], *calls]))
        prompt = self._with_default_tools(conversation._replace(messages=before))
        return EvalPrompt(prompt, before[-1]["content"] if before else "", expected)

    def stop_ids(self) -> list[int]:
        if not self.conversational:
            return super().stop_ids()
        stops = self.writer.stops
        own = [stops.ids[token] for token in stops.tokens if token in stops.ids]
        return list(dict.fromkeys(self.text.end_ids + own))

    def exported_tokenizer(self) -> Any:
        """It gains lorakit's plain template, if chats were trained in that."""
        text = self.text
        if text.tokenizer.chat_template or not self.conversational:
            return text.tokenizer
        tokenizer, start = copy.deepcopy(text.tokenizer), json.dumps(text.tokenizer.decode(text.start_ids))
        tokenizer.chat_template = f"{{% set start = {start} %}}{PLAIN_TEMPLATE}"
        return tokenizer

    def _conversation(self, prompt: Any, tools: Sequence[Any] = (), system: str = "") -> Conversation:
        """A caller's prompt, which is a string, a list of messages or a row, as a conversation."""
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
            return cell if isinstance(cell, list) else [make_message("user", self.fill("prompt", prompt))]
        if not row:
            return [make_message("user", as_text(prompt))]
        return as_messages(row.get(plain(self.roles["messages"]), [prompt]))

    def _with_default_tools(self, conversation: Conversation) -> Conversation:
        if conversation.tools or "tools" not in self.template_options:
            return conversation
        try:
            return conversation._replace(tools=as_tools(self.template_options["tools"]))
        except DataError as error:
            raise ConfigError(f"can't read the tools in template_options: {error}") from None


class Instruction(Chat):
    """For a model with no chat template: the prompt, a newline, the response and the end token.

    Rows that hold lists of messages need their roles, so they are written as a chat is for such a model.
    """

    kind = "instruction"
    takes = (("prompt", "response"),)
    optional = ()
    #: Whether the training rows are lists of messages. The first row decides.
    conversational = False

    @classmethod
    def suits(cls, roles: Mapping[str, str], model: Pretrained | None) -> bool:
        return model is not None

    def fit(self, rows: Iterable[Row]) -> None:
        cells = next((row.cells for row in rows if row.cells), {})
        first = {role: cells.get(self.roles.get(role, ""), "") for role in ("prompt", "response")}
        self.conversational = holds_messages(first)

    def describe(self) -> dict[str, Any]:
        return super().describe() | ({"conversational": True} if self.conversational else {})

    def restore(self, description: Mapping[str, Any]) -> None:
        super().restore(description)
        self.conversational = description.get("conversational", False)

    def encode(self, rows: list[dict[str, Any]]) -> list[Encoded]:
        is_chat = [self.conversational or holds_messages(row) for row in rows]
        chats = [row for row, chosen in zip(rows, is_chat, strict=True) if chosen]
        pairs = [row for row, chosen in zip(rows, is_chat, strict=True) if not chosen]
        encoded_pairs = iter(self._encode_pairs(pairs))
        encoded_chats = iter(super().encode(chats) if chats else ())
        return [next(encoded_chats if chosen else encoded_pairs) for chosen in is_chat]

    def encode_prompt(self, prompt: Any) -> list[int]:
        if self.conversational:
            return super().encode_prompt(prompt)
        if isinstance(prompt, list):
            messages = as_messages(prompt)
            if [message["role"] for message in messages] != ["user"]:
                raise ConfigError("this run trained on single prompts with no chat template. Give a string.")
            prompt = messages[0]["content"]
        return self._prompts([self.fill("prompt", prompt)])[0]

    def _encode_pairs(self, rows: list[dict[str, Any]]) -> list[Encoded]:
        # The two are encoded separately, so that a prompt has the same tokens here as when it is answered.
        text, responses = self.text, [row["response"] for row in rows]
        answers = (
            ids + text.missing_end(each) for each, ids in zip(responses, text.encode(responses), strict=True)
        )
        return [
            self.truncated(prompt + answer, [IGNORE] * len(prompt) + answer)
            for prompt, answer in zip(self._prompts([row["prompt"] for row in rows]), answers, strict=True)
        ]

    def _prompts(self, prompts: list[str]) -> list[list[int]]:
        text = self.text
        return [text.with_start(ids) for ids in text.encode([prompt + "\n" for prompt in prompts])]
