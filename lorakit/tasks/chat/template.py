"""Render a conversation with a model's chat template, and find each part of it in the result.

Few templates mark the assistant's turns, and many silently drop what they don't support. So `ChatPositions`
renders the conversation again with a small tag in each part: a tag gives its part's position, and a missing
tag shows a dropped part. To find a turn's boundaries, it renders the conversation up to that turn, and
compares the two texts from the last tag that both have.
"""

import os
import re
from collections.abc import Mapping
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple

from lorakit.errors import ConfigError, DataError
from lorakit.models.tokenizer import ModelText
from lorakit.tasks.chat.messages import PICTURE, Message, Messages, Tools

#: For a model that has no template of its own.
PLAIN_TEMPLATE = (
    "{{ start }}{% for message in messages %}{{ '' if loop.first else '\n' }}{{ message.role }}:\n"
    "{{ message.content }}{{ eos_token if message.role == 'assistant' }}{% endfor %}"
    "{{ '\nassistant:\n' if add_generation_prompt }}"
)
#: In an exported template, this separates lorakit's preamble from the model's own.
OWN_PART = "{# The model's own template follows. #}\n"
#: The date that templates are given, so that tokens don't change from day to day. It is Llama 3's default.
TODAY = datetime(2024, 7, 26)
#: Disguised <think> tags, which a template doesn't recognise and so can't strip. `render` restores them.
KEPT_OPEN, KEPT_CLOSE = "<think\ue000>", "</think\ue000>"

_EMPTY_REASONING = re.compile(rf"(<think>\s*)?</think>\s*(?={KEPT_OPEN})|<think>\s*(?={KEPT_OPEN})")

_TAG = re.compile(r"qQ(\d+)Qq")
# A tag goes after the first word, because templates inspect both ends of a text and its markup.
_FIRST_WORD = re.compile(r"(?:<[^<>\s]*>|\W)*+\w+")
_END_OF_REASONING = re.compile("</think\ue000?>")
_OPEN_MARKUP = re.compile(r"[<\[][^<>\[\]\s]*$")
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")


class ChatTemplate:
    """A tokenizer's chat template, or `PLAIN_TEMPLATE`, with the user's `template_options`."""

    def __init__(self, text: ModelText, options: Mapping[str, Any]) -> None:
        self.tokenizer = tokenizer = text.tokenizer
        if not tokenizer.is_fast:
            raise ConfigError("chat needs a fast tokenizer. Name one with lk.Pretrained(..., tokenizer=).")
        self.options = dict(options)
        if tokenizer.chat_template:  # A tokenizer can have a separate template for chats with tools.
            sources = [tokenizer.get_chat_template(), tokenizer.get_chat_template(tools=[])]
        else:
            sources = [PLAIN_TEMPLATE] * 2
            self.options["start"] = tokenizer.decode(text.start_ids)
        sources = [source.rpartition(OWN_PART)[2] for source in sources]
        self.writes_date = any("strftime_now" in source for source in sources)
        self.sources = list(map(_with_fixed_date, sources))
        #: Some multimodal templates need even plain text as a list of parts.
        self.takes_parts = False

    def render(self, messages: Messages, tools: Tools | None = None, *, prompt: bool = False) -> str:
        """The conversation's text. With `prompt`, it ends with the start of the assistant's next turn."""
        messages = [
            {**each, "content": _parts(each["content"])}
            if self.takes_parts or PICTURE in (each["content"] or "")
            else each
            for each in messages
        ]
        try:
            text = self.tokenizer.apply_chat_template(
                messages,
                tools=tools or None,  # Llama's template announces tools even for an empty list.
                chat_template=self.sources[1 if tools else 0],
                tokenize=False,
                add_generation_prompt=prompt,
                **self.options,
            )
        except Exception as error:  # A template can raise any exception.
            raise DataError(
                f"the model's chat template refuses these messages: {str(error).rstrip('.')}. "
                "Change them, or name another with lk.Pretrained(..., chat_template=)."
            ) from error
        if KEPT_CLOSE in text:
            text = _EMPTY_REASONING.sub("", text).replace(KEPT_OPEN, "<think>")
            text = text.replace(KEPT_CLOSE, "</think>")
        return text

    def try_render(self, messages: Messages, tools: Tools | None = None, *, prompt: bool = False) -> str:
        """Like `render`, but returns "" if the template rejects the messages."""
        try:
            return self.render(messages, tools, prompt=prompt)
        except DataError:
            return ""

    @cached_property
    def variables(self) -> set[str]:
        """The variables that the template expects to be given."""
        import jinja2.meta

        # Plain Jinja can't parse transformers' `generation` tag, which uses no variables.
        sources = (re.sub(r"{%[-+]?\s*(end)?generation\s*[-+]?%}", "", source) for source in self.sources)
        environment = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"])
        try:
            trees = [environment.parse(source) for source in set(sources)]
            return set().union(*map(jinja2.meta.find_undeclared_variables, trees))
        except jinja2.TemplateError as error:
            raise ConfigError(
                f"the chat template is broken: {error} Name another with lk.Pretrained(..., chat_template=)."
            ) from error


class Part(NamedTuple):
    """One piece of a conversation that the template should write."""

    #: The index of its message, or -1 for a tool.
    turn: int
    #: "text", "reasoning", "call" or "tool".
    kind: str
    text: str
    #: The number of characters of `text` before its tag.
    tag_offset: int


class ChatPositions:
    """Where a conversation's `parts` are in its rendered `text`. `places` has each tag's position."""

    def __init__(self, template: ChatTemplate, messages: Messages, tools: Tools, text: str) -> None:
        self.template, self.text = template, text
        self.parts: list[Part] = []
        self.tools = [self._tagged_tool(tool) for tool in tools]
        self.messages = [self._tagged_message(message, turn) for turn, message in enumerate(messages)]
        untagged, self.places = _remove_tags(template.try_render(self.messages, self.tools))
        if untagged != text:  # The tags changed what the template does, so search for the text instead.
            self.messages, self.tools = messages, tools
            found = {number: text.find(part.text) for number, part in enumerate(self.parts)}
            self.written, self.places = {number for number, at in found.items() if at >= 0}, {}
        else:
            self.written = set(self.places)

    def dropped(self) -> list[Part]:
        return [part for number, part in enumerate(self.parts) if number not in self.written]

    def start(self, turn: int) -> tuple[int, bool]:
        """Where an answer starts, and whether the text before it is exactly the generation prompt."""
        position = 0
        if turn:
            position, is_prompt = self._match_prefix(turn - 1, prompt=True)
            if is_prompt:
                return position, True
        if not (spans := self.spans(turn)):
            raise _not_found(turn)
        start, _, kind = min(spans)
        return position if kind == "call" else start, False

    def end(self, turn: int) -> tuple[int, bool]:
        """Where an answer ends, and whether it ends as it would if nothing followed."""
        position, is_complete = self._match_prefix(turn, prompt=False)
        if not is_complete and not self.spans(turn):
            raise _not_found(turn)
        return position, is_complete

    def spans(self, turn: int) -> list[tuple[int, int, str]]:
        """The start, end and kind of each of a message's parts."""
        found = ((self.parts[number], at) for number, at in self.places.items())
        return [
            (at - part.tag_offset, at - part.tag_offset + len(part.text), part.kind)
            for part, at in found
            if part.turn == turn
        ]

    def _match_prefix(self, turn: int, *, prompt: bool) -> tuple[int, bool]:
        """Match the text against a rendering of the messages up to and including `turn`.

        Returns the position at which the match ends, and whether all of that rendering matched.
        """
        if turn == len(self.messages) - 1 and not prompt:
            return len(self.text), True
        prefix, places = _remove_tags(
            self.template.render(self.messages[: turn + 1], self.tools, prompt=prompt)
        )
        anchor = max(places.keys() & self.places.keys(), default=None)
        position, prefix_position = (0, 0) if anchor is None else (self.places[anchor], places[anchor])
        rest = prefix[prefix_position:]
        if self.text.startswith(rest, position):
            return position + len(rest), True
        shared = os.path.commonprefix([rest, self.text[position : position + len(rest)]])  # noqa: RUF071 (These aren't paths.)
        if _OPEN_MARKUP.search(shared) and re.match(r"[^<>\[\]\s]*[>\]]", rest[len(shared) :]):
            shared = _OPEN_MARKUP.sub("", shared)
        return position + len(shared), False

    def _tagged_message(self, message: Message, turn: int) -> Message:
        tagged, content = dict(message), message["content"]
        if "reasoning_content" in message:
            reasoning = self._tagged(message["reasoning_content"], turn, "reasoning")
            tagged |= {field: reasoning for field in REASONING_FIELDS if field in message}
        if content:
            inline = _END_OF_REASONING.search(content) if message["role"] == "assistant" else None
            cut = inline.start() if inline else 0
            after = inline.end() if inline else 0
            reasoning = self._tagged(content[:cut], turn, "reasoning")
            tagged["content"] = reasoning + content[cut:after] + self._tagged(content[after:], turn, "text")
        if "tool_calls" in message:
            tagged["tool_calls"] = [self._tagged_field(call, "name", turn) for call in message["tool_calls"]]
        return tagged

    def _tagged_tool(self, tool: dict[str, Any]) -> dict[str, Any]:
        return self._tagged_field(tool, "description" if tool["function"].get("description") else "name", -1)

    def _tagged_field(self, wrapped: dict[str, Any], field: str, turn: int) -> dict[str, Any]:
        tagged = self._tagged(str(wrapped["function"][field]), turn, "tool" if turn < 0 else "call")
        return {**wrapped, "function": {**wrapped["function"], field: tagged}}

    def _tagged(self, text: str, turn: int, kind: str) -> str:
        bare = text.strip()
        if not bare.strip(PICTURE) or (kind == "reasoning" and bare == "<think>"):
            return text
        word = _FIRST_WORD.match(bare)
        tag_offset = word.end() if word else len(bare)
        self.parts.append(Part(turn, kind, bare, tag_offset))
        at = text.index(bare) + tag_offset
        return f"{text[:at]}qQ{len(self.parts) - 1}Qq{text[at:]}"


def _parts(content: str | None) -> list[dict[str, Any]]:
    pieces = filter(None, re.split(f"({PICTURE})", content)) if content else [content]
    return [{"type": "image"} if each == PICTURE else {"type": "text", "text": each} for each in pieces]


def _with_fixed_date(source: str) -> str:
    """Define `strftime_now` inside the template, because transformers has no way to replace it."""
    if "strftime_now" not in source:
        return source
    codes = sorted(set(re.findall(r"%-?[aAbBcdDeFHIjmMpSTuwxXyYzZ]", source)))
    filters = "".join(f" | replace({code!r}, {TODAY.strftime(code)!r})" for code in codes)
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n" + source


def _remove_tags(text: str) -> tuple[str, dict[int, int]]:
    """The text without its tags, and the position in it of each tag's first occurrence."""
    pieces, position = _TAG.split(text), 0
    places: dict[int, int] = {}
    for before, number in zip(pieces[::2], pieces[1::2], strict=False):
        position += len(before)
        places.setdefault(int(number), position)
    return "".join(pieces[::2]), places


def _not_found(turn: int) -> DataError:
    return DataError(f"can't find message {turn + 1} in what the chat template writes. Use another template.")
