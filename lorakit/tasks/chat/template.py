"""A model's chat template as a function from messages to text, the same on every day.

Where each part of a conversation comes out in a template's text, if it does.

The conversation is written once more, with a small tag in each part. A missing tag is a part that the
template dropped. Few templates mark the assistant's turns, so those are found by writing the conversation up
to each, and following the two texts from a tag that both have.
"""

import os
import re
from collections.abc import Mapping
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple

from lorakit.errors import ConfigError, DataError
from lorakit.models.tokenizer import ModelText
from lorakit.tasks.chat.messages import Message, Messages, Tools

#: For a model that has no template of its own.
PLAIN_TEMPLATE = (
    "{{ start }}{% for message in messages %}{{ '' if loop.first else '\n' }}{{ message.role }}:\n"
    "{{ message.content }}{{ eos_token if message.role == 'assistant' }}{% endfor %}"
    "{{ '\nassistant:\n' if add_generation_prompt }}"
)
#: The day that a template is told it is. Llama 3's own falls back on this one.
TODAY = datetime(2024, 7, 26)
#: Tags around reasoning that a template doesn't recognise, and so doesn't cut out. `write` restores them.
KEPT_OPEN, KEPT_CLOSE = "<think\ue000>", "</think\ue000>"

_EMPTY_REASONING = re.compile(rf"(<think>\s*)?</think>\s*(?={KEPT_OPEN})|<think>\s*(?={KEPT_OPEN})")


class ChatTemplate:
    """A tokenizer's template, or the plain one, with the user's `template_options`."""

    def __init__(self, text: ModelText, options: Mapping[str, Any]) -> None:
        self.tokenizer = tokenizer = text.tokenizer
        if not tokenizer.is_fast:
            raise ConfigError("chat needs a fast tokenizer. Name one with lk.Pretrained(..., tokenizer=).")
        self.options = dict(options)
        if tokenizer.chat_template:  # a tokenizer may have one template for chats with tools
            sources = [tokenizer.get_chat_template(), tokenizer.get_chat_template(tools=[])]
        else:
            sources = [PLAIN_TEMPLATE] * 2
            self.options["start"] = tokenizer.decode(text.start_ids)
        self.writes_date = any("strftime_now" in source for source in sources)
        self.sources = list(map(_with_fixed_date, sources))
        #: Some templates for images take even text only as a list of parts.
        self.takes_parts = False

    def write(self, messages: Messages, tools: Tools | None = None, *, prompt: bool = False) -> str:
        """The conversation's text; with `prompt`, up to where the assistant's next turn starts."""
        if self.takes_parts:
            messages = [{**each, "content": [{"type": "text", "text": each["content"]}]} for each in messages]
        try:
            text = self.tokenizer.apply_chat_template(
                messages,
                tools=tools or None,  # for an empty list, Llama's template still announces tools
                chat_template=self.sources[1 if tools else 0],
                tokenize=False,
                add_generation_prompt=prompt,
                **self.options,
            )
        except Exception as error:  # a template is a program, and raises what it likes
            raise DataError(
                f"the model's chat template refuses these messages: {str(error).rstrip('.')}. "
                "Change them, or name another with lk.Pretrained(..., chat_template=)."
            ) from error
        if KEPT_CLOSE in text:
            text = _EMPTY_REASONING.sub("", text).replace(KEPT_OPEN, "<think>")
            text = text.replace(KEPT_CLOSE, "</think>")
        return text

    def attempt(self, messages: Messages, tools: Tools | None = None, *, prompt: bool = False) -> str:
        """What `write` gives, or nothing if the template refuses."""
        try:
            return self.write(messages, tools, prompt=prompt)
        except DataError:
            return ""

    @cached_property
    def variables(self) -> set[str]:
        """The names that the template reads from outside."""
        import jinja2.meta

        # Without transformers' own tag, which reads nothing.
        sources = (re.sub(r"{%[-+]?\s*(end)?generation\s*[-+]?%}", "", source) for source in self.sources)
        environment = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"])
        try:
            trees = [environment.parse(source) for source in set(sources)]
            return set().union(*map(jinja2.meta.find_undeclared_variables, trees))
        except jinja2.TemplateError as error:
            raise ConfigError(
                f"the chat template is broken: {error} Name another with lk.Pretrained(..., chat_template=)."
            ) from error


def _with_fixed_date(source: str) -> str:
    """The template, with a `strftime_now` of its own. transformers lets no function be passed in."""
    if "strftime_now" not in source:
        return source
    codes = sorted(set(re.findall(r"%-?[aAbBcdDeFHIjmMpSTuwxXyYzZ]", source)))
    filters = "".join(f" | replace({code!r}, {TODAY.strftime(code)!r})" for code in codes)
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n" + source


_TAG = re.compile(r"qQ(\d+)Qq")
# A tag follows a text's first word, since templates look at both ends of a text, and at its markup.
_FIRST_WORD = re.compile(r"(?:<[^<>\s]*>|\W)*+\w+")
_END_OF_REASONING = re.compile("</think\ue000?>")
_OPEN_MARKUP = re.compile(r"[<\[][^<>\[\]\s]*$")
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")


class Part(NamedTuple):
    #: The index of its message, or -1 for a tool.
    turn: int
    #: "text", "reasoning", "call" or "tool".
    kind: str
    text: str
    #: How many of its characters come before its tag.
    lead: int


class ChatTrace:
    """A conversation's `text`, its `parts`, and the `places` of those that are in the text."""

    def __init__(self, template: ChatTemplate, messages: Messages, tools: Tools, text: str) -> None:
        self.template, self.text = template, text
        self.parts: list[Part] = []
        self.tools = [self._tagged_tool(tool) for tool in tools]
        self.messages = [self._tagged_message(message, turn) for turn, message in enumerate(messages)]
        untagged, self.places = _untagged(template.attempt(self.messages, self.tools))
        if untagged != text:  # a template that reads the words themselves can only be searched
            self.messages, self.tools = messages, tools
            found = {number: text.find(part.text) for number, part in enumerate(self.parts)}
            self.written, self.places = {number for number, at in found.items() if at >= 0}, {}
        else:
            self.written = set(self.places)

    def dropped(self) -> list[Part]:
        return [part for number, part in enumerate(self.parts) if number not in self.written]

    def start(self, turn: int) -> tuple[int, bool]:
        """Where an answer starts, and whether the text up to there is the prompt that asks for it."""
        position = 0
        if turn:
            position, is_prompt = self._follow(turn - 1, prompt=True)
            if is_prompt:
                return position, True
        own = self.spans(turn)
        if own and min(own)[2] != "call":
            return min(own)[0], False
        if not own:
            raise _lost(turn)
        return position, False

    def end(self, turn: int) -> tuple[int, bool]:
        """Where an answer ends, and whether it ends as it would if nothing followed."""
        position, is_whole = self._follow(turn, prompt=False)
        if not is_whole and not self.spans(turn):
            raise _lost(turn)
        return position, is_whole

    def spans(self, turn: int) -> list[tuple[int, int, str]]:
        """The start, end and kind of each of a message's parts."""
        found = ((self.parts[number], at) for number, at in self.places.items())
        return [
            (at - part.lead, at - part.lead + len(part.text), part.kind)
            for part, at in found
            if part.turn == turn
        ]

    def _follow(self, turn: int, *, prompt: bool) -> tuple[int, bool]:
        """How far the text agrees with that of the messages through `turn`, and whether to its end."""
        if turn == len(self.messages) - 1 and not prompt:
            return len(self.text), True
        partial, places = _untagged(self.template.write(self.messages[: turn + 1], self.tools, prompt=prompt))
        anchor = max(places.keys() & self.places.keys(), default=None)
        here, there = (0, 0) if anchor is None else (self.places[anchor], places[anchor])
        rest = partial[there:]
        if self.text.startswith(rest, here):
            return here + len(rest), True
        shared = os.path.commonprefix([rest, self.text[here : here + len(rest)]])  # noqa: RUF071 (not paths)
        if _OPEN_MARKUP.search(shared) and re.match(r"[^<>\[\]\s]*[>\]]", rest[len(shared) :]):
            shared = _OPEN_MARKUP.sub("", shared)
        return here + len(shared), False

    def _tagged_message(self, message: Message, turn: int) -> Message:
        tagged, content = dict(message), message["content"]
        if "reasoning_content" in message:
            reasoning = self._tagged(message["reasoning_content"], turn, "reasoning")
            tagged |= {field: reasoning for field in REASONING_FIELDS if field in message}
        if content:
            inline = _END_OF_REASONING.search(content) if message["role"] == "assistant" else None
            cut = inline.start() if inline else 0
            after = inline.end() if inline else 0
            thought = self._tagged(content[:cut], turn, "reasoning")
            tagged["content"] = thought + content[cut:after] + self._tagged(content[after:], turn, "text")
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
        if not bare or (kind == "reasoning" and bare == "<think>"):
            return text
        word = _FIRST_WORD.match(bare)
        lead = word.end() if word else len(bare)
        self.parts.append(Part(turn, kind, bare, lead))
        at = text.index(bare) + lead
        return f"{text[:at]}qQ{len(self.parts) - 1}Qq{text[at:]}"


def _untagged(text: str) -> tuple[str, dict[int, int]]:
    """The text without its tags, and where each first stood in that."""
    pieces, position = _TAG.split(text), 0
    places: dict[int, int] = {}
    for before, number in zip(pieces[::2], pieces[1::2], strict=False):
        position += len(before)
        places.setdefault(int(number), position)
    return "".join(pieces[::2]), places


def _lost(turn: int) -> DataError:
    return DataError(f"can't find message {turn + 1} in what the chat template writes. Use another template.")
