"""Conversations, and prompts with their responses, as a decoder's tokens."""

import copy
import json
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext, suppress
from difflib import get_close_matches
from itertools import chain
from operator import itemgetter
from typing import Any, ClassVar

from lorakit.engine.evaluation import EvalPrompt
from lorakit.errors import ConfigError, DataError
from lorakit.kernels.padding import IGNORE
from lorakit.models.pretrained import Pretrained
from lorakit.models.tokenizer import model_text
from lorakit.tasks.chat.messages import (
    CONTEXT_COLUMNS,
    Conversation,
    Messages,
    as_history,
    as_messages,
    as_text_or_messages,
    as_tools,
    conversation_of,
    default_columns,
    holds_messages,
    is_answer,
    make_message,
    split_prefill,
    with_history,
    with_loss_flags,
    with_prefill,
)
from lorakit.tasks.chat.template import OWN_PART, PLAIN_TEMPLATE
from lorakit.tasks.chat.writer import ChatWriter, Fault, TrainingText, chat_writer
from lorakit.tasks.columns import Row, Template, as_text, plain
from lorakit.tasks.encoder import Encoded
from lorakit.tasks.text.base import TextEncoder
from lorakit.tasks.text.causal import DecoderEncoder


class Chat(DecoderEncoder):
    """Conversations in the model's chat template, with loss on the assistant's turns.

    A prompt and its response are one conversation, with loss on the response alone.
    """

    kind = "chat"
    takes: ClassVar[Sequence[tuple[str, ...]]] = (("prompt", "response"), ("messages",))
    optional: ClassVar[Sequence[str]] = tuple(CONTEXT_COLUMNS)
    readers: ClassVar = {
        "messages": as_messages,
        "tools": as_tools,
        "history": as_history,
        **dict.fromkeys(("prompt", "response"), as_text_or_messages),
    }
    #: Whether prompts are written as conversations.
    conversational = True
    #: What follows a prompt that isn't. It is empty where a prompt and its response are parts of one text.
    separator = "\n"
    #: What the conversations needed and the chat template lacks.
    respelled: frozenset[str] = frozenset()
    #: A stored run keeps its way of reading rows. Version 1 knew no prefills, loss flags or templated
    #: prompts, used no unnamed column beside a prompt, and refused no `Fault`.
    version = 2

    @classmethod
    def suits(cls, roles: Mapping[str, str], model: Pretrained | None) -> bool:
        if model is None or not super().suits(roles, model):
            return False
        return any(map(roles.get, ("messages", *cls.optional))) or bool(
            model_text(model).tokenizer.chat_template
        )

    @property
    def writer(self) -> ChatWriter:
        return chat_writer(self.text, {k: v for k, v in self.template_options.items() if k != "tools"})

    def check_model(self) -> None:
        super().check_model()
        if not self.text.end_ids and not self.writer.stops.after_answer:
            raise ConfigError(self.text.end_notes()[0])
        for name in self.template_options if self.text.tokenizer.chat_template else ():
            known = self.writer.template.variables | {"tools"}
            if name not in known and (meant := get_close_matches(name, known, 1, 0.8)):
                raise ConfigError(f"the chat template never reads the option {name}. Nearest: {meant[0]}.")

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"version": self.version, "respelled": sorted(self.respelled)}

    def restore(self, description: Mapping[str, Any]) -> None:
        super().restore(description)
        self.version = description.get("version", 1)
        self.respelled = frozenset(description.get("respelled", ()))

    def notes(self) -> list[str]:
        if not self.conversational:
            return super().notes()
        note = f"{self.model.name} has no chat template, so each turn is written under its role's name."
        return (self.writer.notes() if self.text.tokenizer.chat_template else [note]) + super().notes()

    def encode(self, rows: list[dict[str, Any]]) -> list[Encoded]:
        writer = self.writer
        written = [self._written(writer, self._conversation_of(row)) for row in rows]
        self.respelled = self.respelled.union(*(each.missing for each in written))
        tokens = self.text.encode_with_offsets([each.text for each in written])
        encoded = []
        for (_, spans, remarks, _), (ids, offsets) in zip(written, tokens, strict=True):
            labels = [IGNORE] * len(ids)
            for start, end in spans:
                first = bisect_right(offsets, start, key=itemgetter(1))
                last = bisect_left(offsets, end, key=itemgetter(0))
                labels[first:last] = ids[first:last]
            encoded.append(self.truncated(ids, labels)._replace(remarks=remarks))
        return encoded

    def encode_prompt(self, prompt: Any) -> list[int]:
        writer, conversation = self.writer, self._conversation(prompt)
        text = writer.templated_prompt(conversation) if self.version > 1 else None
        return self.text.encode([text or writer.prompt(conversation)])[0]

    def encode_prompts(self, prompts: Sequence[Any], options: dict[str, Any]) -> list[list[int]]:
        """The options `tools=` and `system=` serve the prompts that have none of their own."""
        if self.conversational:
            tools, system = as_tools(options.pop("tools", None)), as_text(options.pop("system", None))
            prompts = [self._conversation(prompt, tools, system) for prompt in prompts]
        return super().encode_prompts(prompts, options)

    def eval_prompt(self, row: Mapping[str, Any], cells: Mapping[str, Any]) -> EvalPrompt | None:
        if not self.conversational:
            return super().eval_prompt(row, cells)
        conversation = self._conversation_of(row)
        answers = [
            at for at, each in enumerate(conversation.messages) if is_answer(each) and each.get("weight") != 0
        ]
        before, answer = conversation.messages[: answers[-1]], conversation.messages[answers[-1]]
        prefill = conversation.prefill if len(answers) == 1 else ""
        calls = [json.dumps(call["function"], ensure_ascii=False) for call in answer.get("tool_calls", ())]
        expected = "\n".join(filter(None, [answer["content"].removeprefix(prefill), *calls]))
        for token in self.writer.stops.tokens:  # An answer that is templated already ends with one.
            expected = expected.rstrip().removesuffix(token) if token in expected else expected
        prompt = conversation._replace(messages=before, prefill=prefill)
        return EvalPrompt(prompt, before[-1]["content"] if before else "", expected)

    def stop_ids(self) -> list[int]:
        if not self.conversational:
            return super().stop_ids()
        stops = self.writer.stops
        own = [stops.ids[token] for token in stops.tokens if token in stops.ids]
        return list(dict.fromkeys(super().stop_ids() + own))

    def exported_tokenizer(self) -> Any:
        """Its template gains what training did for it, or is lorakit's plain one if the model has none."""
        text, own = self.text, self.text.tokenizer.chat_template
        if not self.conversational or (own and not self.respelled and not self.writer.stops.is_appended):
            return text.tokenizer
        stops, tokenizer = self.writer.stops, copy.deepcopy(text.tokenizer)
        preamble = self.writer.dialect.preamble(
            self.respelled, stops.after_answer if stops.is_appended else ""
        )
        own = own or f"{{% set start = {json.dumps(tokenizer.decode(text.start_ids))} %}}{PLAIN_TEMPLATE}"

        def extended(source: str) -> str:
            return preamble + source.rpartition(OWN_PART)[2]

        named = {name: extended(source) for name, source in own.items()} if isinstance(own, dict) else None
        tokenizer.chat_template = named or extended(own)
        return tokenizer

    def _context_roles(self) -> list[str]:
        """The roles beside the prompt that this run reads, whether or not their columns are named."""
        unnamed = default_columns(self.roles) if self.version > 1 or "messages" in self.roles else {}
        return [role for role in CONTEXT_COLUMNS if self.roles.get(role) or role in unnamed]

    def _conversation_of(self, row: Mapping[str, Any]) -> Conversation:
        """A row of the data, from its values by role."""
        if self.version == 1:
            unread = CONTEXT_COLUMNS.keys() - self._context_roles()
            return self._with_default_tools(conversation_of({**row, **dict.fromkeys(unread)}))
        row, prefill = with_prefill(row)
        return self._with_default_tools(with_loss_flags(conversation_of(row))._replace(prefill=prefill))

    def _written(self, writer: ChatWriter, conversation: Conversation) -> TrainingText:
        if self.version == 1:
            return writer.example(conversation)
        written = writer.templated_example(conversation) or writer.example(conversation)
        if faults := [remark for remark in written.remarks if isinstance(remark, Fault)]:
            raise DataError(f"{faults[0]}.")
        return written

    def _conversation(self, prompt: Any, tools: Sequence[Any] = (), system: str = "") -> Conversation:
        """A caller's prompt, which is a string, a list of messages or a row, as a conversation."""
        if isinstance(prompt, Conversation):
            return prompt
        row = {plain(name): value for name, value in prompt.items()} if hasattr(prompt, "keys") else {}
        found: dict[str, Any] = {}
        for role in self._context_roles() if row else ():
            spec, read = self.roles.get(role), self.readers.get(role, as_text)
            if spec and role == "system":
                found[role] = all(plain(name) in row for name in Template(spec).columns) and self.fill(
                    role, prompt
                )
                continue
            for name in [spec] if spec else default_columns(self.roles)[role]:
                # As in training, an unnamed column is used only if it can be read.
                with nullcontext() if spec else suppress(DataError):
                    found[role] = found.get(role) or read(row.get(plain(name)))
        messages = with_history(self._messages(prompt, row), found.get("history"))
        messages, prefill = split_prefill(messages) if self.version > 1 else (messages, "")
        context = (list(found.get("tools") or tools), found.get("system") or system)
        return self._with_default_tools(Conversation(messages, *context, prefill))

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

    Lists of messages, tools and system prompts need roles, so such rows are written as a chat is.
    """

    kind = "instruction"
    takes = (("prompt", "response"),)
    #: True if the first training row holds messages, or if any has tools, a system prompt or a history.
    conversational = False

    @classmethod
    def suits(cls, roles: Mapping[str, str], model: Pretrained | None) -> bool:
        return TextEncoder.suits(roles, model)

    def fit(self, rows: Iterable[Row]) -> None:
        cells = (row.cells for row in rows if row.cells)
        first = next(cells, {})
        sides = {role: first.get(self.roles.get(role, ""), "") for role in ("prompt", "response")}
        columns = [name for names in default_columns(self.roles).values() for name in names if self.separator]
        has_context = (str(row.get(name) or "").strip() for row in chain([first], cells) for name in columns)
        self.conversational = holds_messages(sides) or "tools" in self.template_options or any(has_context)

    def describe(self) -> dict[str, Any]:
        return super().describe() | ({"conversational": True} if self.conversational else {})

    def restore(self, description: Mapping[str, Any]) -> None:
        super().restore(description)
        self.conversational = description.get("conversational", False)

    def encode(self, rows: list[dict[str, Any]]) -> list[Encoded]:
        context = self._context_roles()
        if not (self.separator or self.conversational) and any(
            row.get(role) for row in rows for role in context
        ):
            raise DataError(
                "without a prompt column, plain text has no place for tools, a system prompt or a history. "
                'Name one with prompt=, or leave those out, as in system="".'
            )
        is_chat = [self.conversational or holds_messages(row) or any(map(row.get, context)) for row in rows]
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
        return [text.with_start(ids) for ids in text.encode([prompt + self.separator for prompt in prompts])]
