"""Find out what a chat template supports, by rendering small probe conversations with it.

`Dialect` rewrites a conversation so that the template drops nothing. If it has to, it moves tools into the
system prompt, a tool call into the answer's text, or a tool's result into a user turn, and adds a remark that
says so. The moving is done by `respell.jinja`, so that an exported template can start with the same code.

`Stops` finds the tokens that end an answer in the template, so that each answer teaches the model to stop.
"""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, cached_property, partial
from itertools import compress, product
from pathlib import Path
from typing import Any

from lorakit.models.tokenizer import ModelText
from lorakit.tasks.chat.messages import PICTURE, Conversation, Message, Messages, Tools, make_message
from lorakit.tasks.chat.template import KEPT_CLOSE, KEPT_OPEN, OWN_PART, REASONING_FIELDS, ChatTemplate

_QUESTION, _ANSWER = make_message("user", "probe0"), make_message("assistant", "probe1")
_RESULT = make_message("tool", "probe2", name="probe3", tool_call_id="call00000")
_ARGUMENTS = {"key": "probe4"}
_FUNCTION = {"name": "probe3", "arguments": _ARGUMENTS}
_CALL = make_message(
    "assistant", "", tool_calls=[{"type": "function", "id": "call00000", "function": _FUNCTION}]
)
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "Any."}}}
_TOOL = {"type": "function", "function": {"name": "f", "description": "probe5", "parameters": _PARAMETERS}}
_INLINE_REASONING = re.compile(r"\s*(?:<think>)?(.*?)</think>\s*(.*)", re.DOTALL)
_NO_PLACE = "the chat template has no place for {}, so {}"
_MOVES = {
    "tools": _NO_PLACE.format("tools", "they are listed as JSON in the system prompt"),
    **dict.fromkeys(
        ("system first", "system later"),
        _NO_PLACE.format("a system prompt there", "it starts the user's turn"),
    ),
    "calls": _NO_PLACE.format("tool calls", "they are written as JSON in <tool_call> tags"),
    "parallel calls": "the chat template takes one tool call a turn, so parallel calls are split into turns",
    "results": _NO_PLACE.format("tool results", "they are written in the user's turn"),
}
#: What a template that writes calls may still refuse or garble in them.
_CALL_FORMS = ("any ids", "arguments as objects", "empty content")
_RESPELL = Path(__file__).with_name("respell.jinja")


class Dialect:
    """What a template supports. It is probed once, when a conversation first needs more than plain turns."""

    def __init__(self, template: ChatTemplate) -> None:
        self.template = template
        if not self._renders([_QUESTION, _ANSWER], "probe0", "probe1"):
            template.takes_parts = True
            template.takes_parts = self._renders([_QUESTION, _ANSWER], "probe0", "probe1")

    def adapt(self, conversation: Conversation, remarks: list[str]) -> tuple[Messages, Tools, set[str]]:
        """The messages and tools to give the template, and what they need that it lacks."""
        (messages, tools, system, *_), missing = conversation, set()
        if system and messages[0]["content"].strip() != system.strip():
            if messages[0]["role"] in ("system", "developer"):
                content = f"{system}\n\n{messages[0]['content']}".strip()
                messages = [{**messages[0], "content": content}, *messages[1:]]
            else:
                messages = [make_message("system", system), *messages]
                if tools and {"tools", "system first"} <= set(
                    self.lacks
                ):  # Each goes before the question in turn.
                    missing.add("tools after system")
        missing |= {need for need in self._needs(messages, tools) if need in self.lacks}
        if missing:
            remarks += [remark for need, remark in _MOVES.items() if need in missing]
            messages = _respell(messages, [*self.lacks, *missing], tools)
            tools = [] if "tools" in missing else tools
        last_question = max((at for at, each in enumerate(messages) if each["role"] == "user"), default=-1)
        messages = [
            self._adapt_reasoning(each, at > last_question, remarks) if each["role"] == "assistant" else each
            for at, each in enumerate(messages)
        ]
        return messages, tools, missing

    def preamble(self, missing: Iterable[str], missing_stop: str) -> str:
        """Jinja to put before the template, with which it writes conversations as training does."""
        lacks = sorted({*self.lacks, *missing, *(["plain text"] if self.template.takes_parts else [])})
        settings = f"{{% set lacks, missing_stop = {lacks!r}, {missing_stop!r} %}}\n"
        return settings + _RESPELL.read_text() + OWN_PART

    @cached_property
    def lacks(self) -> list[str]:
        """What the template has no place for, by the names that `respell.jinja` knows."""
        lacks = [] if self._renders([_QUESTION, _ANSWER], "probe5", tools=[_TOOL]) else ["tools"]
        system = [make_message("system", "probe6")]
        system = system if self._renders([*system, _QUESTION, _ANSWER], "probe6") else []
        for role in ("system", "developer"):
            for place, before in (("first", []), ("later", [*system, _QUESTION, _ANSWER])):
                turns = [*before, make_message(role, "probe2")]
                if not self._renders([*turns, _QUESTION, _ANSWER], *(each["content"] for each in turns)):
                    lacks.append(f"{role} {place}")
        form = self._call_form()
        other = {"type": "function", "id": "call00001", "function": {"name": "probe5", "arguments": {}}}
        parallel = _respell([_QUESTION, {**_CALL, "tool_calls": [*_CALL["tool_calls"], other]}], form)
        if not self._renders(parallel, "probe3", "probe5") and "calls" not in form:
            lacks.append("parallel calls")
        if not self._renders(_respell([_QUESTION, _CALL, _RESULT, _ANSWER], form), "probe2"):
            lacks.append("results")
        return lacks + form

    @cached_property
    def takes_pictures(self) -> bool:
        """A template that knows no parts fails on them, or writes them as a Python list."""
        text = self.template.try_render([make_message("user", f"{PICTURE}probe0"), _ANSWER])
        return "probe0" in text and "'type'" not in text

    def _call_form(self) -> list[str]:
        """The first changes to a call with which the template writes its arguments as plain JSON."""
        call = {**_CALL, "tool_calls": [_without(_CALL["tool_calls"][0], "id")]}
        for choice in product((False, True), repeat=len(_CALL_FORMS)):
            form = list(compress(_CALL_FORMS, choice))
            text = self.template.try_render(_respell([_QUESTION, call], form))
            is_mangled = repr(_ARGUMENTS) in text or '\\"key' in text  # A Python dict, or JSON quoted twice.
            if "probe3" in text and "probe4" in text and not is_mangled:
                return form
        return ["calls"]

    def _needs(self, messages: Messages, tools: Tools) -> Iterator[str]:
        if tools and "tools" in self.lacks:
            yield from ("tools", "system first")
        for at, message in enumerate(messages):
            role, calls = message["role"], message.get("tool_calls", ())
            if role in ("system", "developer"):
                place = "later" if at else "first"
                if f"{role} {place}" in self.lacks:
                    yield from (f"{role} {place}", f"system {place}")
            elif role == "tool":
                yield "results"
            elif calls:
                yield from ("calls", *_CALL_FORMS, *(["parallel calls"] if len(calls) > 1 else []))

    def _adapt_reasoning(self, message: Message, is_current: bool, remarks: list[str]) -> Message:
        reasoning, content = message.get("reasoning_content"), message["content"] or ""
        if reasoning is None:
            inline = _INLINE_REASONING.fullmatch(content) if "</think>" in content else None
            if inline is None or not inline[1].strip() or self._reads_inline_reasoning:
                return message
            reasoning, content = inline[1].strip(), inline[2]
            if self._supports_reasoning:
                remarks.append("reasoning in <think> tags is moved to the chat template's own place for it")
        elif not self._supports_reasoning:
            remarks.append(_NO_PLACE.format("reasoning", "it starts the answer, in <think> tags"))
        if self._supports_reasoning:
            blank = None if message["content"] is None else ""
            return {**message, **_reasoning_fields(reasoning), "content": content or blank}
        opening, closing = "<think>", "</think>"
        if is_current and not self._reads_inline_reasoning:
            remarks.append("the chat template would lose the last answer's reasoning, so it is put back")
            opening, closing = KEPT_OPEN, KEPT_CLOSE
        content = f"{opening}\n{reasoning}\n{closing}\n\n{content}"
        return {**_without(message, "reasoning_content"), "content": content}

    def _renders(self, messages: Messages, *words: str, tools: Tools | None = None) -> bool:
        text = self.template.try_render(messages, tools)
        return all(word in text for word in words)

    @cached_property
    def _reasoning_probe(self) -> str:
        return self.template.try_render([_QUESTION, {**_ANSWER, **_reasoning_fields("probe2")}])

    @property
    def _supports_reasoning(self) -> bool:
        return "probe2" in self._reasoning_probe

    @cached_property
    def _reads_inline_reasoning(self) -> bool:
        """Whether the template renders reasoning in <think> tags correctly without help."""
        text = self.template.try_render(
            [_QUESTION, make_message("assistant", "<think>\nprobe2\n</think>\n\nprobe1")]
        )
        if self._supports_reasoning:
            return "".join(text.split()) == "".join(self._reasoning_probe.split())
        return "probe2" in text and not re.search(r"</?think>\s*<think>\s*probe2", text)


class Stops:
    """The tokens that end an answer.

    Most templates close each turn with a token (`closes`). Some, such as GLM's, only open the next turn with
    one. `after_answer` is that token. If the template has neither, it is the tokenizer's end token, which
    lorakit appends to each answer (`is_appended`).
    """

    def __init__(self, text: ModelText, dialect: Dialect) -> None:
        self.template, self.dialect = dialect.template, dialect
        self.ids = {token: id_ for token, id_ in text.tokenizer.get_added_vocab().items() if token.strip()}
        self.ends = [text.tokenizer.decode([id_]) for id_ in text.end_ids]
        known = sorted({*self.ids, *filter(None, self.ends)}, key=len, reverse=True)
        self._token = re.compile("|".join(map(re.escape, known)) or "(?!)")
        self.trailing_prompt = self._unconditional_prompt()
        closing = self._token.search(self._render([_QUESTION, _ANSWER]).partition("probe1")[2])
        self.closes = closing is not None
        opener = self._opening_token([_QUESTION, _ANSWER], _QUESTION)
        self.is_appended = not (closing or opener)
        self.after_answer = closing[0] if closing else opener or "".join(self.ends[:1])

    @cached_property
    def after_call(self) -> str:
        if "calls" in self.dialect.lacks or self.is_appended:
            return self.after_answer
        form = [each for each in _CALL_FORMS if each in self.dialect.lacks]
        *asked, result = _respell([_QUESTION, _CALL, _RESULT], form)
        last = self.last_token(self._render(asked)) if self.closes else self._opening_token(asked, result)
        # A token that only closes the call's markup would stop the model before a second call.
        return last if last and not last.startswith("</tool") else self.after_answer

    @cached_property
    def tokens(self) -> list[str]:
        """Every token that can end an answer."""
        return list(filter(None, dict.fromkeys([*self.ends, self.after_answer, self.after_call])))

    @cached_property
    def markup(self) -> re.Pattern[str]:
        """Matches the markers that the template puts around turns, which a message shouldn't contain."""
        frame = self.template.try_render([_QUESTION, _ANSWER, _QUESTION, _ANSWER])
        found = {*self._token.findall(frame), *re.findall(r"\[/?[A-Z_]{4,}\]|<\|\w+\|>|<\w+_of_\w+>", frame)}
        marks = sorted(mark for mark in found if "think" not in mark.lower() and not mark.isalnum())
        return re.compile("|".join(map(re.escape, marks)) or "(?!)")

    @cached_property
    def closing(self) -> str:
        """All that follows the last answer's text."""
        rest = self._render([_QUESTION, _ANSWER]).partition("probe1")[2]
        return rest if self.closes else self.after_answer

    def first_token(self, text: str) -> str:
        """The special token at the start of `text`, with any space before it, or ""."""
        found = self._token.match(text, len(text) - len(text.lstrip()))
        return text[: found.end()] if found else ""

    def last_token(self, text: str) -> str:
        """The special token at the end of `text`, or ""."""
        last = "".join(self._token.findall(text)[-1:])
        return last if text.rstrip().endswith(last) else ""

    def _render(self, messages: Messages) -> str:
        return self.template.try_render(messages).removesuffix(self.trailing_prompt)

    def _unconditional_prompt(self) -> str:
        """The generation prompt, if the template appends it even when it isn't asked to."""
        prompt = self.template.try_render([_QUESTION]).partition("probe0")[2]
        if self.template.try_render([_QUESTION], prompt=True).partition("probe0")[2] != prompt:
            return ""
        opening = prompt.removeprefix(self.first_token(prompt))
        is_always_there = self.template.try_render([_QUESTION, _ANSWER]).endswith(opening)
        return opening if opening.strip() and is_always_there else ""

    def _opening_token(self, messages: Messages, following: dict) -> str:
        """The token with which the template opens the turn `following`, or ""."""
        before, text = self._render(messages).rstrip(), self.template.try_render([*messages, following])
        return self.first_token(text.removeprefix(before)).strip() if text.startswith(before) else ""


def _respell(messages: Messages, lacks: Sequence[str], tools: Tools | None = None) -> Messages:
    return _respelling().make_module({"messages": messages, "tools": tools, "lacks": lacks}).messages


@cache
def _respelling() -> Any:
    """It runs here by itself, so that the messages that it makes can be read. `tojson` is transformers'."""
    import jinja2

    environment = jinja2.Environment(trim_blocks=True, lstrip_blocks=True)
    environment.filters["tojson"] = partial(json.dumps, ensure_ascii=False)
    return environment.from_string(_RESPELL.read_text())


def _reasoning_fields(reasoning: str) -> dict[str, str]:
    return dict.fromkeys(REASONING_FIELDS, reasoning)


def _without(fields: dict[str, Any], name: str) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if key != name}
