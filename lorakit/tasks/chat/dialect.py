"""What a chat template has a place for, found by trying it, and conversations respelled to fit.

Whatever a template would drop goes where it does write: tools into the system prompt, a call into the
answer's text, a result into a user's turn. Each such move is told in a remark.

The tokens with which a template ends an answer, so that every answer teaches the model to stop.
"""

import json
import re
from functools import cached_property
from itertools import groupby, product
from typing import Any, NamedTuple

from lorakit.models.tokenizer import ModelText
from lorakit.tasks.chat.messages import Conversation, Message, Messages, Tools, says
from lorakit.tasks.chat.template import KEPT_CLOSE, KEPT_OPEN, ChatTemplate

QUESTION, ANSWER = says("user", "probe0"), says("assistant", "probe1")
RESULT = says("tool", "probe2", name="probe3", tool_call_id="call00000")
_ARGUMENTS = {"key": "probe4"}
CALL = says(
    "assistant",
    "",
    tool_calls=[
        {"type": "function", "id": "call00000", "function": {"name": "probe3", "arguments": _ARGUMENTS}}
    ],
)
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "Any."}}}
_TOOL = {"type": "function", "function": {"name": "f", "description": "probe5", "parameters": _PARAMETERS}}
_INLINE_REASONING = re.compile(r"\s*(?:<think>)?(.*?)</think>\s*(.*)", re.DOTALL)
_NO_PLACE = "the chat template has no place for {}, so {}"


class CallForm(NamedTuple):
    """How a template wants a message with tool calls."""

    numbered_ids: bool
    arguments_as_text: bool
    content_as_none: bool


class Dialect:
    def __init__(self, template: ChatTemplate) -> None:
        self.template = template
        if not self._writes([QUESTION, ANSWER], "probe0", "probe1"):
            template.takes_parts = True
            template.takes_parts = self._writes([QUESTION, ANSWER], "probe0", "probe1")
        self._places: dict[tuple[str, bool], bool | None] = {}

    def respell(self, conversation: Conversation, remarks: list[str]) -> tuple[Messages, Tools]:
        """The messages and tools to give to the template. `remarks` gains what had to move."""
        messages, tools, system = conversation
        if system and messages[0]["content"].strip() != system.strip():
            messages = self._instructed(messages, system, remarks, first=True)
        if tools and not self._takes_tools:
            remarks.append(_NO_PLACE.format("tools", "they are listed as JSON in the system prompt"))
            listed = "\n".join(_json(tool["function"]) for tool in tools)
            text = f"You can call these tools:\n<tools>\n{listed}\n</tools>"
            messages, tools = self._instructed(messages, text, remarks, first=False), []
        messages = self._with_system_turns(messages, remarks)
        if any("tool_calls" in each or each["role"] == "tool" for each in messages):
            messages = self._with_results(self._with_calls(messages, remarks), remarks)
        last_question = max((at for at, each in enumerate(messages) if each["role"] == "user"), default=-1)
        return [
            self._with_reasoning(each, at > last_question, remarks) if each["role"] == "assistant" else each
            for at, each in enumerate(messages)
        ], tools

    def _instructed(self, messages: Messages, text: str, remarks: list[str], *, first: bool) -> Messages:
        """With `text` in the system prompt, before or after what that holds."""
        if messages[0]["role"] in ("system", "developer"):
            texts = (text, messages[0]["content"]) if first else (messages[0]["content"], text)
            return [{**messages[0], "content": "\n\n".join(texts).strip()}, *messages[1:]]
        messages = [says("system", text), *messages]
        return messages if self._has_place("system", first=True) else _folded(messages, 0, remarks)

    def _with_system_turns(self, messages: Messages, remarks: list[str]) -> Messages:
        for at in reversed(range(len(messages))):
            role = messages[at]["role"]
            if role == "developer" and not self._has_place(role, first=at == 0):
                role = "system"  # its older name
                messages = [*messages[:at], {**messages[at], "role": role}, *messages[at + 1 :]]
            # A template that refuses the turn has the last word.
            if role == "system" and self._has_place(role, first=at == 0) is False:
                messages = _folded(messages, at, remarks)
        return messages

    def _with_calls(self, messages: Messages, remarks: list[str]) -> Messages:
        form = self.call_form
        if form is not None:
            if any(len(each.get("tool_calls", ())) > 1 for each in messages) and not self._takes_many_calls:
                messages = _one_call_at_a_time(messages, remarks)
            return in_form(messages, form)
        respelled = []
        for message in messages:
            if "tool_calls" in message:
                remarks.append(_NO_PLACE.format("tool calls", "they are written as JSON in <tool_call> tags"))
                calls = [
                    f"<tool_call>\n{_json(call['function'])}\n</tool_call>" for call in message["tool_calls"]
                ]
                content = "\n".join(filter(None, [message["content"], *calls]))
                message = {**_without(message, "tool_calls"), "content": content}
            respelled.append(message)
        return respelled

    def _with_results(self, messages: Messages, remarks: list[str]) -> Messages:
        if self._takes_results:
            return messages
        respelled = []
        # Many templates insist that the user and the assistant take turns.
        for is_answer, run in groupby(messages, lambda each: each["role"] not in ("tool", "user")):
            turns = list(run)
            if not is_answer and any(each["role"] == "tool" for each in turns):
                remarks.append(_NO_PLACE.format("tool results", "they are written in the user's turn"))
                forms = {"tool": "<tool_response>\n{}\n</tool_response>", "user": "{}"}
                turns = [
                    says("user", "\n".join(forms[each["role"]].format(each["content"]) for each in turns))
                ]
            respelled += turns
        return respelled

    def _with_reasoning(self, message: Message, is_current: bool, remarks: list[str]) -> Message:
        reasoning, content = message.get("reasoning_content"), message["content"] or ""
        if reasoning is None:
            inline = _INLINE_REASONING.fullmatch(content) if "</think>" in content else None
            if inline is None or not inline[1].strip() or self._reads_inline_reasoning:
                return message
            reasoning, content = inline[1].strip(), inline[2]
            if self._takes_reasoning:
                remarks.append("reasoning in <think> tags is moved to the chat template's own place for it")
        elif not self._takes_reasoning:
            remarks.append(_NO_PLACE.format("reasoning", "it starts the answer, in <think> tags"))
        if self._takes_reasoning:
            return {**message, **_reasoning_fields(reasoning), "content": content or _blank(message)}
        opening, closing = "<think>", "</think>"
        if is_current and not self._reads_inline_reasoning:
            remarks.append("the chat template would lose the last answer's reasoning, so it is put back")
            opening, closing = KEPT_OPEN, KEPT_CLOSE
        content = f"{opening}\n{reasoning}\n{closing}\n\n{content}"
        return {**_without(message, "reasoning_content"), "content": content}

    def _writes(self, messages: Messages, *words: str, tools: Tools | None = None) -> bool:
        text = self.template.attempt(messages, tools)
        return all(word in text for word in words)

    def _has_place(self, role: str, *, first: bool) -> bool | None:
        """Whether a turn of this role is written, at the start or later on. None if it is refused."""
        if (role, first) not in self._places:
            before = [] if first else [QUESTION, ANSWER]
            if not first and self._has_place("system", first=True):
                before.insert(0, says("system", "probe6"))
            text = self.template.attempt([*before, says(role, "probe2"), QUESTION, ANSWER])
            wanted = ["probe2", *(each["content"] for each in before)]
            self._places[role, first] = all(word in text for word in wanted) if text else None
        return self._places[role, first]

    @cached_property
    def _takes_tools(self) -> bool:
        return self._writes([QUESTION, ANSWER], "probe5", tools=[_TOOL])

    @cached_property
    def call_form(self) -> CallForm | None:
        """The first form in which the template writes a call's arguments, neither quoted nor as Python."""
        for form in map(CallForm._make, product((False, True), repeat=3)):
            call = {**CALL, "tool_calls": [_without(CALL["tool_calls"][0], "id")]}
            text = self.template.attempt(in_form([QUESTION, call], form))
            if (
                "probe3" in text
                and "probe4" in text
                and repr(_ARGUMENTS) not in text
                and '\\"key' not in text
            ):
                return form
        return None

    @cached_property
    def _takes_many_calls(self) -> bool:
        assert self.call_form is not None
        other = {"type": "function", "id": "call00001", "function": {"name": "probe5", "arguments": {}}}
        calls = {**CALL, "tool_calls": [*CALL["tool_calls"], other]}
        return self._writes(in_form([QUESTION, calls], self.call_form), "probe3", "probe5")

    @cached_property
    def _takes_results(self) -> bool:
        return self._writes(self._with_calls([QUESTION, CALL, RESULT, ANSWER], []), "probe2")

    @cached_property
    def _with_reasoning_field(self) -> str:
        return self.template.attempt([QUESTION, {**ANSWER, **_reasoning_fields("probe2")}])

    @property
    def _takes_reasoning(self) -> bool:
        return "probe2" in self._with_reasoning_field

    @cached_property
    def _reads_inline_reasoning(self) -> bool:
        """Whether reasoning in <think> tags comes out as well as it can."""
        text = self.template.attempt([QUESTION, says("assistant", "<think>\nprobe2\n</think>\n\nprobe1")])
        if self._takes_reasoning:
            return "".join(text.split()) == "".join(self._with_reasoning_field.split())
        return "probe2" in text and not re.search(r"</?think>\s*<think>\s*probe2", text)


def in_form(messages: Messages, form: CallForm) -> Messages:
    """The messages, with their calls as a template wants them."""
    respelled, unanswered = [], []
    ids: dict[Any, str] = {}
    for message in map(dict, messages):
        calls = [{**call, "function": dict(call["function"])} for call in message.get("tool_calls", ())]
        for call in calls:
            if form.arguments_as_text and not isinstance(call["function"]["arguments"], str):
                call["function"]["arguments"] = _json(call["function"]["arguments"])
            if form.numbered_ids:  # Mistral's must have nine letters and digits
                number = f"call{len(ids):05}"
                ids[number] = ids[call.get("id", number)] = call["id"] = number
        if calls:
            unanswered = list(calls)
            message["tool_calls"] = calls
            message["content"] = message["content"] or (None if form.content_as_none else "")
        elif message["role"] == "tool" and form.numbered_ids and unanswered:
            message["tool_call_id"] = ids.get(message.get("tool_call_id"), unanswered.pop(0)["id"])
        respelled.append(message)
    return respelled


def _one_call_at_a_time(messages: Messages, remarks: list[str]) -> Messages:
    """Each call followed by its result, where all have one."""
    respelled, at = [], 0
    while at < len(messages):
        message, calls = messages[at], messages[at].get("tool_calls", ())
        results = messages[at + 1 : at + 1 + len(calls)]
        if len(calls) < 2 or [each["role"] for each in results] != ["tool"] * len(calls):
            respelled.append(message)
            at += 1
            continue
        remarks.append(
            "the chat template takes one tool call a turn, so each gets a turn, and then its result"
        )
        by_id = {each.get("tool_call_id"): each for each in results}
        if len(by_id) == len(calls) and by_id.keys() == {call.get("id") for call in calls}:
            results = [by_id[call.get("id")] for call in calls]
        for call, result in zip(calls, results, strict=True):
            respelled += [{**message, "tool_calls": [call]}, result]
            message = {**_without(message, "reasoning_content"), "content": ""}
        at += 1 + len(calls)
    return respelled


def _folded(messages: Messages, at: int, remarks: list[str]) -> Messages:
    """With the system turn `at` as the start of the turn after it, unless that is the assistant's."""
    if at + 1 == len(messages) or messages[at + 1]["role"] != "user":
        return messages
    remarks.append(_NO_PLACE.format("a system prompt there", "it starts the user's turn"))
    content = f"{messages[at]['content']}\n\n{messages[at + 1]['content']}"
    return [*messages[:at], {**messages[at + 1], "content": content}, *messages[at + 2 :]]


def _reasoning_fields(reasoning: str) -> dict[str, str]:
    return dict.fromkeys(("reasoning_content", "thinking", "reasoning"), reasoning)


def _blank(message: Message) -> str | None:
    return None if message["content"] is None else ""


def _without(fields: dict[str, Any], name: str) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if key != name}


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


class Stops:
    """A template closes a turn with a token, or only opens the next with one (GLM), or has neither.

    `after_answer` is that token, or else the tokenizer's end token, which is then `foreign` to the template.
    """

    def __init__(self, text: ModelText, dialect: Dialect) -> None:
        self.template, self.dialect = dialect.template, dialect
        self.ids = {token: id_ for token, id_ in text.tokenizer.get_added_vocab().items() if token.strip()}
        self.ends = [text.tokenizer.decode([id_]) for id_ in text.end_ids]
        known = sorted({*self.ids, *filter(None, self.ends)}, key=len, reverse=True)
        self._token = re.compile("|".join(map(re.escape, known)) or "(?!)")
        self.opening = self._always_opening()
        closing = self._token.search(self._written([QUESTION, ANSWER]).partition("probe1")[2])
        self.closes = closing is not None
        opener = self._opener([QUESTION, ANSWER], QUESTION)
        self.foreign = not (closing or opener)
        self.after_answer = closing[0] if closing else opener or "".join(self.ends[:1])

    @cached_property
    def after_call(self) -> str:
        form = self.dialect.call_form
        if form is None or self.foreign:
            return self.after_answer
        *asked, result = in_form([QUESTION, CALL, RESULT], form)
        last = self.token_ending(self._written(asked)) if self.closes else self._opener(asked, result)
        # What merely closes the call's own markup would stop the model before a second call.
        return last if last and not last.startswith("</tool") else self.after_answer

    @cached_property
    def tokens(self) -> list[str]:
        """All that end an answer."""
        return list(filter(None, dict.fromkeys([*self.ends, self.after_answer, self.after_call])))

    @cached_property
    def markup(self) -> re.Pattern[str]:
        """What the template puts around turns, which a message's own text shouldn't hold."""
        frame = self.template.attempt([QUESTION, ANSWER, QUESTION, ANSWER])
        found = {*self._token.findall(frame), *re.findall(r"\[/?[A-Z_]{4,}\]|<\|\w+\|>|<\w+_of_\w+>", frame)}
        marks = sorted(mark for mark in found if "think" not in mark.lower() and not mark.isalnum())
        return re.compile("|".join(map(re.escape, marks)) or "(?!)")

    def token_starting(self, text: str) -> str:
        """The token that comes first in `text`, with the space before it, if nothing else does."""
        found = self._token.match(text, len(text) - len(text.lstrip()))
        return text[: found.end()] if found else ""

    def token_ending(self, text: str) -> str:
        last = "".join(self._token.findall(text)[-1:])
        return last if text.rstrip().endswith(last) else ""

    def _written(self, messages: Messages) -> str:
        return self.template.attempt(messages).removesuffix(self.opening)

    def _always_opening(self) -> str:
        """The start of the assistant's turn, if the template ends with it whether asked to or not."""
        prompt = self.template.attempt([QUESTION]).partition("probe0")[2]
        if self.template.attempt([QUESTION], prompt=True).partition("probe0")[2] != prompt:
            return ""
        opening = prompt.removeprefix(self.token_starting(prompt))
        return (
            opening if opening.strip() and self.template.attempt([QUESTION, ANSWER]).endswith(opening) else ""
        )

    def _opener(self, messages: Messages, following: dict) -> str:
        before, text = self._written(messages).rstrip(), self.template.attempt([*messages, following])
        return self.token_starting(text.removeprefix(before)).strip() if text.startswith(before) else ""
