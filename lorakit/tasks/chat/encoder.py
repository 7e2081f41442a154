"""Conversations, and prompts with their responses, as a decoder's tokens."""

import copy
import json
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext, suppress
from difflib import get_close_matches
from functools import cached_property
from itertools import chain, groupby
from operator import itemgetter
from typing import Any, ClassVar

import numpy as np

from lorakit.engine.evaluation import EvalPrompt
from lorakit.errors import ConfigError, DataError
from lorakit.kernels.padding import IGNORE
from lorakit.models.pretrained import Pretrained
from lorakit.models.processor import load_processor, processor_files_digest
from lorakit.models.tokenizer import ModelText, model_text
from lorakit.tasks.chat.messages import (
    CONTEXT_COLUMNS,
    PICTURE,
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
    picture_columns,
    split_prefill,
    with_history,
    with_loss_flags,
    with_prefill,
)
from lorakit.tasks.chat.pictures import (
    as_pictures,
    cannot_see,
    last_question_as_text,
    refuse_pictures,
    with_pictures,
    without_pictures,
)
from lorakit.tasks.chat.template import OWN_PART, PLAIN_TEMPLATE
from lorakit.tasks.chat.writer import ChatWriter, Fault, TrainingText, chat_writer
from lorakit.tasks.columns import Row, Template, as_text, plain
from lorakit.tasks.encoder import Encoded, Example, Picture, RowStatus, Token
from lorakit.tasks.media import files_in, thumbnail
from lorakit.tasks.text.base import TextEncoder
from lorakit.tasks.text.causal import DecoderEncoder
from lorakit.tasks.text.pictures import (
    NO_PICTURES,
    NO_PLACE,
    PicturePrompt,
    expand,
    has_pictures,
    picture_files,
    why_no_pictures,
)


class Chat(DecoderEncoder):
    """Conversations in the model's chat template, with loss on the assistant's turns.

    A prompt and its response are one conversation, with loss on the response alone.
    """

    kind = "chat"
    takes: ClassVar[Sequence[tuple[str, ...]]] = (("prompt", "response"), ("messages",))
    optional: ClassVar[Sequence[str]] = (*CONTEXT_COLUMNS, "image")
    readers: ClassVar = {
        "messages": as_messages,
        "tools": as_tools,
        "history": as_history,
        "image": as_pictures,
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
    #: Whether a training row has a picture. All rows are then written in the processor's chat template.
    pictures = False

    @classmethod
    def suits(cls, roles: Mapping[str, str], model: Pretrained | None) -> bool:
        if model is None or not super().suits(roles, model):
            return False
        return any(map(roles.get, ("messages", *cls.optional))) or bool(
            model_text(model).tokenizer.chat_template
        )

    @property
    def text(self) -> ModelText:
        own = model_text(self.model)
        template = load_processor(self.model).chat_template if self.pictures else None
        if isinstance(template, str) and template != own.tokenizer.chat_template:
            return model_text(self.model.changed(chat_template=template))
        return own

    @cached_property
    def reads_media(self) -> bool:  # type: ignore[override]
        return self.roles.get("image") != "" and not why_no_pictures(model_text(self.model))

    @property
    def writer(self) -> ChatWriter:
        return chat_writer(self.text, {k: v for k, v in self.template_options.items() if k != "tools"})

    def check_model(self) -> None:
        if self.roles.get("image") and not self.reads_media:
            raise ConfigError(str(cannot_see(self.text)))
        super().check_model()
        if not self.text.end_ids and not self.writer.stops.after_answer:
            raise ConfigError(self.text.end_notes()[0])
        for name in self.template_options if self.text.tokenizer.chat_template else ():
            known = self.writer.template.variables | {"tools"}
            if name not in known and (meant := get_close_matches(name, known, 1, 0.8)):
                raise ConfigError(f"the chat template never reads the option {name}. Nearest: {meant[0]}.")

    def fit(self, rows: Iterable[Row]) -> None:
        self.pictures = self.reads_media and any(files_in(row.cells) for row in rows)

    def cache_key(self) -> str:
        return super().cache_key() + (processor_files_digest(self.model) if self.reads_media else "")

    def describe(self) -> dict[str, Any]:
        learnt = {"version": self.version, "respelled": sorted(self.respelled)}
        return super().describe() | learnt | ({"pictures": True} if self.pictures else {})

    def restore(self, description: Mapping[str, Any]) -> None:
        super().restore(description)
        self.version = description.get("version", 1)
        self.respelled = frozenset(description.get("respelled", ()))
        self.pictures = description.get("pictures", False)

    def notes(self) -> list[str]:
        if not self.conversational:
            return super().notes()
        note = f"{self.model.name} has no chat template, so each turn is written under its role's name."
        return (self.writer.notes() if self.text.tokenizer.chat_template else [note]) + super().notes()

    def encode(self, rows: list[dict[str, Any]]) -> list[Encoded]:
        unseen = list(map(self._unseen, rows))
        encoded = self._encode_conversations(list(map(self._conversation_of, rows)))
        return [
            each._replace(remarks=each.remarks + more) for each, more in zip(encoded, unseen, strict=True)
        ]

    def example(self, input_ids: Sequence[int], *, cut: bool = False, **others: np.ndarray) -> Encoded:
        return super().example(input_ids, cut=cut, **(NO_PICTURES if self.reads_media else {}) | others)

    def show(self, example: Example) -> list[Token]:
        """A picture's many equal tokens are shown once, with their count."""
        if not has_pictures(example):
            return super().show(example)
        shown: list[Token] = [Picture.of(thumbnail(file)) for file in picture_files(example)]
        for token, run in groupby(super().show(example)):
            count = len(list(run))
            is_picture = count > 2 and token.text.strip() and not token.loss
            shown += (
                [Token(f"{token.text}\N{MULTIPLICATION SIGN}{count}", False)]
                if is_picture
                else [token] * count
            )
        return shown

    def encode_prompt(self, prompt: Any) -> list[int]:
        writer, conversation = self.writer, self._conversation(prompt)
        text = writer.templated_prompt(conversation) if self.version > 1 else None
        text = text or writer.prompt(conversation)
        ids = self.text.encode([text])[0]
        if not conversation.pictures:
            return ids
        expansion = expand(self.model, text, ids, conversation.pictures)
        return PicturePrompt(expansion.ids, expansion.arrays)

    def encode_prompts(self, prompts: Sequence[Any], options: dict[str, Any]) -> list[list[int]]:
        """The options `tools=`, `system=` and `image=` serve the prompts that have none of their own."""
        image = options.pop("image", None)
        if image is not None and not self.reads_media:
            raise ConfigError(f"this run of {self.model.name} reads only text. Leave image= out.")
        if image is not None and not self.conversational:
            raise ConfigError(NO_PLACE)
        if self.conversational:
            tools, system = as_tools(options.pop("tools", None)), as_text(options.pop("system", None))
            prompts = [self._conversation(prompt, tools, system, image) for prompt in prompts]
        return super().encode_prompts(prompts, options)

    def eval_prompt(self, row: Mapping[str, Any], cells: Mapping[str, Any]) -> EvalPrompt | None:
        if not self.conversational:
            return super().eval_prompt(row, cells)
        conversation = self._conversation_of(row)
        answers = [
            at for at, each in enumerate(conversation.messages) if is_answer(each) and each.get("weight") != 0
        ]
        answer = conversation.messages[answers[-1]]
        prefill = conversation.prefill if len(answers) == 1 else ""
        calls = [json.dumps(call["function"], ensure_ascii=False) for call in answer.get("tool_calls", ())]
        expected = "\n".join(filter(None, [answer["content"].removeprefix(prefill), *calls]))
        for token in self.writer.stops.tokens:  # An answer that is templated already ends with one.
            expected = expected.rstrip().removesuffix(token) if token in expected else expected
        prompt = conversation.before(answers[-1])._replace(prefill=prefill)
        return EvalPrompt(prompt, last_question_as_text(prompt), expected)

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

    def _encode_conversations(self, conversations: list[Conversation]) -> list[Encoded]:
        writer = self.writer
        written = [self._written(writer, each) for each in conversations]
        self.respelled = self.respelled.union(*(each.missing for each in written))
        tokens = self.text.encode_with_offsets([each.text for each in written])
        encoded, placeholder = [], getattr(self.text.config, "image_token_id", None)
        for chat, (text, spans, remarks, _), (ids, offsets) in zip(
            conversations, written, tokens, strict=True
        ):
            if self.pictures and not chat.pictures and placeholder in ids:
                raise DataError(
                    "it has no picture, but its text holds the token that the model uses for one. "
                    "Remove the token, or add the picture."
                )
            labels = [IGNORE] * len(ids)
            for start, end in spans:
                first = bisect_right(offsets, start, key=itemgetter(1))
                last = bisect_left(offsets, end, key=itemgetter(0))
                labels[first:last] = ids[first:last]
            row = (
                self._with_whole_pictures(chat, text, ids, labels)
                if chat.pictures
                else self.truncated(ids, labels)
            )
            encoded.append(row._replace(remarks=remarks))
        return encoded

    def _with_whole_pictures(
        self, chat: Conversation, text: str, ids: list[int], labels: list[int]
    ) -> Encoded:
        """If no answer is left after the last picture, the example ends before that picture's turn."""
        expansion = expand(self.model, text, ids, chat.pictures)
        labels = expansion.labels(labels)
        if max(labels[expansion.end_of_pictures : self.max_length], default=IGNORE) != IGNORE:
            row = self.truncated(expansion.ids, labels)
            return row._replace(examples=[row.examples[0] | expansion.arrays])
        earlier = chat.before(max(at for at, each in enumerate(chat.messages) if PICTURE in each["content"]))
        if not any(map(is_answer, earlier.messages)):
            return Encoded([], RowStatus.UNLABELLED)
        row = self._encode_conversations([earlier])[0]
        is_cut = row.status == RowStatus.WHOLE and len(labels) > self.max_length
        return row._replace(status=RowStatus.CUT) if is_cut else row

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
        conversation = with_loss_flags(conversation_of(row))._replace(prefill=prefill)
        return self._with_default_tools(self._with_pictures(conversation, row.get("image")))

    def _with_pictures(self, conversation: Conversation, column: Any) -> Conversation:
        if self.reads_media:
            conversation = with_pictures(conversation, column)
            if conversation.pictures and not self.writer.dialect.takes_pictures:
                raise DataError(NO_PLACE)
            return conversation
        if self.roles.get("image") != "" and any(
            PICTURE in each["content"] for each in conversation.messages
        ):
            raise cannot_see(self.text)
        return without_pictures(conversation)

    def _unseen(self, row: Mapping[str, Any]) -> tuple[str, ...]:
        is_settled = self.reads_media or self.version == 1 or self.roles.get("image") == ""
        return () if is_settled else refuse_pictures(row, self.text)

    def _written(self, writer: ChatWriter, conversation: Conversation) -> TrainingText:
        if self.version == 1:
            return writer.example(conversation)
        written = writer.templated_example(conversation) or writer.example(conversation)
        if faults := [remark for remark in written.remarks if isinstance(remark, Fault)]:
            raise DataError(f"{faults[0]}.")
        return written

    def _conversation(
        self, prompt: Any, tools: Sequence[Any] = (), system: str = "", image: Any = None
    ) -> Conversation:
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
        conversation = Conversation(messages, *context, prefill)
        columns = picture_columns(self.roles) if self.reads_media and self.version > 1 else ()
        cells = [*(row.get(plain(name)) for name in columns), image]
        pictures = next(filter(None, map(as_pictures, cells)), "")
        # For a run that trained on text alone, <image> is text unless a picture comes with it.
        if self.pictures or pictures or any("images" in each for each in messages):
            conversation = self._with_pictures(conversation, pictures)
        return self._with_default_tools(conversation)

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
    takes: ClassVar[Sequence[tuple[str, ...]]] = (("prompt", "response"),)
    #: True if the first row holds messages, or any has tools, a system prompt, a history or a picture.
    conversational = False

    @classmethod
    def suits(cls, roles: Mapping[str, str], model: Pretrained | None) -> bool:
        return TextEncoder.suits(roles, model)

    def fit(self, rows: Iterable[Row]) -> None:
        cells = (row.cells for row in rows if row.cells)
        first = next(cells, {})
        sides = {role: first.get(self.roles.get(role, ""), "") for role in ("prompt", "response")}
        columns = [name for names in default_columns(self.roles).values() for name in names if self.separator]
        self.conversational = holds_messages(sides) or "tools" in self.template_options
        for row in chain([first], cells):
            self.pictures = self.reads_media and bool(files_in(row))
            self.conversational |= self.pictures or any(str(row.get(name) or "").strip() for name in columns)
            if self.pictures or (self.conversational and not self.reads_media):
                break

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
        context += ["image"] if self.reads_media else []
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
        prompts = self._prompts([row["prompt"] for row in rows])
        return [
            self.truncated(prompt + answer, [IGNORE] * len(prompt) + answer)._replace(
                remarks=self._unseen(row)
            )
            for row, prompt, answer in zip(rows, prompts, answers, strict=True)
        ]

    def _prompts(self, prompts: list[str]) -> list[list[int]]:
        text = self.text
        return [text.with_start(ids) for ids in text.encode([prompt + self.separator for prompt in prompts])]
