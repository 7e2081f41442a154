"""Find out what a chat template supports, by rendering small probe conversations with it.

`Dialect` rewrites a conversation so that the template drops nothing. If it has to, it moves tools into the
system prompt, a tool call into the answer's text, or a tool's result into a user turn, and adds a remark that
says so.

`Stops` finds the tokens that end an answer in the template, so that each answer teaches the model to stop.
"""

import json
import re
from functools import cached_property
from itertools import groupby, product
from typing import Any, NamedTuple

from lorakit.models.tokenizer import ModelText
from lorakit.tasks.chat.messages import Conversation, Message, Messages, Tools, make_message
from lorakit.tasks.chat.template import KEPT_CLOSE, KEPT_OPEN, REASONING_FIELDS, ChatTemplate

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


class CallFormat(NamedTuple):
    """The form in which a template expects a message's tool calls."""

    numbered_ids: bool
    arguments_as_text: bool
    content_as_none: bool


class Dialect:
    """What a template supports. Each feature is probed once, when a conversation first needs it."""

    def __init__(self, template: ChatTemplate) -> None:
        self.template = template
        if not self._renders([_QUESTION, _ANSWER], "probe0", "probe1"):
            template.takes_parts = True
            template.takes_parts = self._renders([_QUESTION, _ANSWER], "probe0", "probe1")
        self._supported_roles: dict[tuple[str, bool], bool | None] = {}

    def adapt(self, conversation: Conversation, remarks: list[str]) -> tuple[Messages, Tools]:
        """The messages and tools to give the template. Adds a remark for anything that had to move."""
        messages, tools, system = conversation
        if system and messages[0]["content"].strip() != system.strip():
            messages = self._add_to_system_prompt(messages, system, remarks, first=True)
        if tools and not self._supports_tools:
            remarks.append(_NO_PLACE.format("tools", "they are listed as JSON in the system prompt"))
            listed = "\n".join(_json(tool["function"]) for tool in tools)
            text = f"You can call these tools:\n<tools>\n{listed}\n</tools>"
            messages, tools = self._add_to_system_prompt(messages, text, remarks, first=False), []
        messages = self._adapt_system_turns(messages, remarks)
        if any("tool_calls" in each or each["role"] == "tool" for each in messages):
            messages = self._adapt_results(self._adapt_calls(messages, remarks), remarks)
        last_question = max((at for at, each in enumerate(messages) if each["role"] == "user"), default=-1)
        return [
            self._adapt_reasoning(each, at > last_question, remarks) if each["role"] == "assistant" else each
            for at, each in enumerate(messages)
        ], tools

    def _add_to_system_prompt(
        self, messages: Messages, text: str, remarks: list[str], *, first: bool
    ) -> Messages:
        """Put `text` at the start (if `first`) or the end of the system prompt."""
        if messages[0]["role"] in ("system", "developer"):
            texts = (text, messages[0]["content"]) if first else (messages[0]["content"], text)
            return [{**messages[0], "content": "\n\n".join(texts).strip()}, *messages[1:]]
        messages = [make_message("system", text), *messages]
        if self._supports_role("system", first=True):
            return messages
        return _merge_into_user_turn(messages, 0, remarks)

    def _adapt_system_turns(self, messages: Messages, remarks: list[str]) -> Messages:
        for at in reversed(range(len(messages))):
            role = messages[at]["role"]
            if role == "developer" and not self._supports_role(role, first=at == 0):
                role = "system"  # This is the older name of the same role.
                messages = [*messages[:at], {**messages[at], "role": role}, *messages[at + 1 :]]
            # None means that the template raises an error for this turn, which the user should see.
            if role == "system" and self._supports_role(role, first=at == 0) is False:
                messages = _merge_into_user_turn(messages, at, remarks)
        return messages

    def _adapt_calls(self, messages: Messages, remarks: list[str]) -> Messages:
        form = self.call_format
        if form is not None:
            has_parallel_calls = any(len(each.get("tool_calls", ())) > 1 for each in messages)
            if has_parallel_calls and not self._supports_parallel_calls:
                messages = _one_call_at_a_time(messages, remarks)
            return _format_calls(messages, form)
        adapted = []
        for message in messages:
            if "tool_calls" in message:
                remarks.append(_NO_PLACE.format("tool calls", "they are written as JSON in <tool_call> tags"))
                calls = [
                    f"<tool_call>\n{_json(call['function'])}\n</tool_call>" for call in message["tool_calls"]
                ]
                content = "\n".join(filter(None, [message["content"], *calls]))
                message = {**_without(message, "tool_calls"), "content": content}
            adapted.append(message)
        return adapted

    def _adapt_results(self, messages: Messages, remarks: list[str]) -> Messages:
        if self._supports_results:
            return messages
        adapted = []
        # Many templates insist that the user and the assistant take turns.
        for is_answer, run in groupby(messages, lambda each: each["role"] not in ("tool", "user")):
            turns = list(run)
            if not is_answer and any(each["role"] == "tool" for each in turns):
                remarks.append(_NO_PLACE.format("tool results", "they are written in the user's turn"))
                forms = {"tool": "<tool_response>\n{}\n</tool_response>", "user": "{}"}
                texts = [forms[each["role"]].format(each["content"]) for each in turns]
                turns = [make_message("user", "\n".join(texts))]
            adapted += turns
        return adapted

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

    def _supports_role(self, role: str, *, first: bool) -> bool | None:
        """Whether the template writes this role as the first turn or a later one. None if it raises."""
        if (role, first) not in self._supported_roles:
            before = [] if first else [_QUESTION, _ANSWER]
            if not first and self._supports_role("system", first=True):
                before.insert(0, make_message("system", "probe6"))
            text = self.template.try_render([*before, make_message(role, "probe2"), _QUESTION, _ANSWER])
            wanted = ["probe2", *(each["content"] for each in before)]
            self._supported_roles[role, first] = all(word in text for word in wanted) if text else None
        return self._supported_roles[role, first]

    @cached_property
    def _supports_tools(self) -> bool:
        return self._renders([_QUESTION, _ANSWER], "probe5", tools=[_TOOL])

    @cached_property
    def call_format(self) -> CallFormat | None:
        """The first format in which the template writes a call's arguments as plain JSON."""
        for form in map(CallFormat._make, product((False, True), repeat=3)):
            call = {**_CALL, "tool_calls": [_without(_CALL["tool_calls"][0], "id")]}
            text = self.template.try_render(_format_calls([_QUESTION, call], form))
            is_mangled = repr(_ARGUMENTS) in text or '\\"key' in text  # A Python dict, or JSON quoted twice.
            if "probe3" in text and "probe4" in text and not is_mangled:
                return form
        return None

    @cached_property
    def _supports_parallel_calls(self) -> bool:
        assert self.call_format is not None
        other = {"type": "function", "id": "call00001", "function": {"name": "probe5", "arguments": {}}}
        calls = {**_CALL, "tool_calls": [*_CALL["tool_calls"], other]}
        return self._renders(_format_calls([_QUESTION, calls], self.call_format), "probe3", "probe5")

    @cached_property
    def _supports_results(self) -> bool:
        return self._renders(self._adapt_calls([_QUESTION, _CALL, _RESULT, _ANSWER], []), "probe2")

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
        form = self.dialect.call_format
        if form is None or self.is_appended:
            return self.after_answer
        *asked, result = _format_calls([_QUESTION, _CALL, _RESULT], form)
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


def _format_calls(messages: Messages, form: CallFormat) -> Messages:
    """Copies of the messages, with their tool calls in this format."""
    adapted, unanswered = [], []
    ids: dict[Any, str] = {}
    for message in map(dict, messages):
        calls = [{**call, "function": dict(call["function"])} for call in message.get("tool_calls", ())]
        for call in calls:
            if form.arguments_as_text and not isinstance(call["function"]["arguments"], str):
                call["function"]["arguments"] = _json(call["function"]["arguments"])
            if form.numbered_ids:  # Mistral's ids must have exactly nine letters and digits.
                number = f"call{len(ids):05}"
                ids[number] = ids[call.get("id", number)] = call["id"] = number
        if calls:
            unanswered = list(calls)
            message["tool_calls"] = calls
            message["content"] = message["content"] or (None if form.content_as_none else "")
        elif message["role"] == "tool" and form.numbered_ids and unanswered:
            message["tool_call_id"] = ids.get(message.get("tool_call_id"), unanswered.pop(0)["id"])
        adapted.append(message)
    return adapted


def _one_call_at_a_time(messages: Messages, remarks: list[str]) -> Messages:
    """Split parallel calls into one turn each, followed by its result, if every call has a result."""
    adapted, at = [], 0
    while at < len(messages):
        message, calls = messages[at], messages[at].get("tool_calls", ())
        results = messages[at + 1 : at + 1 + len(calls)]
        if len(calls) < 2 or [each["role"] for each in results] != ["tool"] * len(calls):
            adapted.append(message)
            at += 1
            continue
        remarks.append("the chat template takes one tool call a turn, so parallel calls are split into turns")
        by_id = {each.get("tool_call_id"): each for each in results}
        if len(by_id) == len(calls) and by_id.keys() == {call.get("id") for call in calls}:
            results = [by_id[call.get("id")] for call in calls]
        for call, result in zip(calls, results, strict=True):
            adapted += [{**message, "tool_calls": [call]}, result]
            message = {**_without(message, "reasoning_content"), "content": ""}
        at += 1 + len(calls)
    return adapted


def _merge_into_user_turn(messages: Messages, at: int, remarks: list[str]) -> Messages:
    """Move the system turn at index `at` to the start of the next turn, if that is the user's."""
    if at + 1 == len(messages) or messages[at + 1]["role"] != "user":
        return messages
    remarks.append(_NO_PLACE.format("a system prompt there", "it starts the user's turn"))
    content = f"{messages[at]['content']}\n\n{messages[at + 1]['content']}"
    return [*messages[:at], {**messages[at + 1], "content": content}, *messages[at + 2 :]]


def _reasoning_fields(reasoning: str) -> dict[str, str]:
    return dict.fromkeys(REASONING_FIELDS, reasoning)


def _without(fields: dict[str, Any], name: str) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if key != name}


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
