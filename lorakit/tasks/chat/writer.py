"""A conversation as the text that trains: where its answers are, and what became of each of its parts."""

import json
import re
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from functools import lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

from lorakit.errors import DataError
from lorakit.models.tokenizer import ModelText
from lorakit.tasks.chat.dialect import Dialect, Stops
from lorakit.tasks.chat.messages import Conversation, Message, Messages, Tools, is_answer, says
from lorakit.tasks.chat.template import REASONING_FIELDS, TODAY, ChatTemplate, ChatTrace

# Ids and a result's name only tie a result to its call, as their order does.
_ACCOUNTED = {"role", "content", "tool_calls", "weight", "tool_call_id", *REASONING_FIELDS}
_STAND_IN = re.compile(r"wW(\d{4})Ww")
_STAND_IN_WIDTH = 8
_OTHER_TEMPLATE = "Name another with lk.Pretrained(..., chat_template=)"


class Traced(NamedTuple):
    text: str
    #: The start and end of each stretch that carries loss.
    spans: list[tuple[int, int]]
    #: Stop tokens that the text lacks, by where they go. Each is at the end of a span.
    additions: dict[int, str]
    remarks: list[str]


class Written(NamedTuple):
    text: str
    spans: list[tuple[int, int]]
    remarks: tuple[str, ...]


class ChatWriter:
    def __init__(self, text: ModelText, options: Mapping[str, Any]) -> None:
        self.options = options
        self.template = ChatTemplate(text, options)
        self.dialect = Dialect(self.template)
        self.stops = Stops(text, self.dialect)
        self._outline = lru_cache(maxsize=1024)(self._trace_outline)

    def notes(self) -> list[str]:
        """What holds for every row."""
        notes, stops = [], self.stops
        if unread := sorted(self.options.keys() - self.template.variables):
            notes.append(f"The chat template never reads {', '.join(unread)} of template_options.")
        if self.template.writes_date and not self.options.keys() & {"date_string", "current_date"}:
            notes.append(
                f"The chat template writes today's date. It is always given {TODAY:%Y-%m-%d}, so that the "
                "same rows give the same tokens."
            )
        if not stops.closes and stops.after_answer:
            notes.append(
                f"The chat template closes no turn with a token, so answers are trained to stop with "
                f"{stops.after_answer}."
            )
        return notes

    def example(self, conversation: Conversation) -> Written:
        remarks: list[str] = []
        messages, tools = self._respelled(conversation, remarks)
        text = self.template.write(messages, tools)
        traced = self._by_outline(messages, tools, text) or self._traced(messages, tools, text)
        for message in conversation.messages:
            remarks += self._oddities(message)
        spans, added = [], 0
        for start, end in traced.spans:
            stop = traced.additions.get(end, "")
            text = text[: end + added] + stop + text[end + added :] if stop else text
            spans.append((start + added, end + added + len(stop)))
            added += len(stop)
        return Written(text, spans, tuple(dict.fromkeys(remarks + traced.remarks)))

    def prompt(self, conversation: Conversation) -> str:
        """The text up to the assistant's next turn."""
        if not conversation.messages:
            raise DataError("a prompt has no messages. Give the model something to answer.")
        return self.template.write(*self._respelled(conversation, []), prompt=True)

    def _respelled(self, conversation: Conversation, remarks: list[str]) -> tuple[Messages, Tools]:
        messages, tools = self.dialect.respell(conversation, remarks)
        return [self._stopped(each) if each["role"] == "assistant" else each for each in messages], tools

    def _stopped(self, answer: Message) -> Message:
        """The answer with one stop token to come after it, be that the template's or not."""
        content = answer["content"]
        if not content or not content.strip() or "tool_calls" in answer:
            return answer
        for token in self.stops.tokens:
            if content.rstrip().endswith(token) and content.strip() != token:
                content = content.rstrip().removesuffix(token)
        content += self.stops.after_answer if self.stops.foreign else ""
        return answer if content == answer["content"] else {**answer, "content": content}

    def _oddities(self, message: Message) -> Iterator[str]:
        content = message["content"]
        if message["role"] == "assistant":
            if not is_answer(message):
                yield "an answer is empty, and carries no loss"
            content = self._stopped(message)["content"].removesuffix(self.stops.after_answer)
        if mark := self.stops.markup.search(content):
            yield (
                f"a message holds the chat template's own {mark[0]}, and is put through the template all the "
                "same. If the rows are templated already, train them with text="
            )
        if message.get("weight", 0) not in (0, 1):
            yield "a message's weight is neither 0 nor 1, and counts as 1"
        if any(not isinstance(call["function"]["arguments"], dict) for call in message.get("tool_calls", ())):
            yield "a tool call's arguments aren't a JSON object, and are trained as they are"

    def _by_outline(self, messages: Messages, tools: Tools, text: str) -> Traced | None:
        """Tracing writes a chat several times over. For plain turns it is done once per order of roles.

        That outline holds for a row if filling it with the row's words gives the row's text.
        """
        if tools or not all(map(_is_plain, messages)):
            return None
        outline, pieces, ends = self._outline(tuple((each["role"], _trains(each)) for each in messages))
        for contents in (
            [each["content"] for each in messages],
            [each["content"].strip() for each in messages],
        ):
            filled = pieces.copy()
            filled[1::2] = [contents[int(turn)] for turn in pieces[1::2]]
            if "".join(filled) == text:
                shifts = [0, *accumulate(len(content) - _STAND_IN_WIDTH for content in filled[1::2])]
                moved = {at: at + shifts[bisect_right(ends, at)] for span in outline.spans for at in span}
                additions = {moved[at]: stop for at, stop in outline.additions.items()}
                return Traced(
                    text, [(moved[a], moved[b]) for a, b in outline.spans], additions, outline.remarks
                )
        return None

    def _trace_outline(self, turns: tuple[tuple[str, bool], ...]) -> tuple[Traced, list[str], list[int]]:
        messages = [says(role, f"wW{at:04}Ww", weight=int(trains)) for at, (role, trains) in enumerate(turns)]
        outline = self._traced(messages, [], self.template.write(messages), closed=self.stops.foreign)
        return (
            outline,
            _STAND_IN.split(outline.text),
            [each.end() for each in _STAND_IN.finditer(outline.text)],
        )

    def _traced(self, messages: Messages, tools: Tools, text: str, *, closed: bool = False) -> Traced:
        trace = ChatTrace(self.template, messages, tools, text)
        spans, additions = [], {}
        remarks = [*self._losses(trace, messages), *self._unwritten_fields(messages, tools, text)]
        for turn, message in enumerate(messages):
            if not _trains(message):
                continue
            (start, follows_prompt), (end, is_whole) = trace.start(turn), trace.end(turn)
            end, stop = self._close(text, start, end, is_whole, "tool_calls" in message)
            if stop and not closed:
                additions[end] = stop
                if self.stops.closes:
                    remarks.append(f"the chat template doesn't close an answer, so {stop} is put after it")
            own = trace.spans(turn)
            # A template may write an answer's text after the results of its calls.
            spans += [(start, end), *((a, b) for a, b, kind in own if a >= end and kind == "text")]
            if not follows_prompt and turn == len(messages) - 1 and any(k == "reasoning" for *_, k in own):
                remarks.append(
                    "the last answer has reasoning, which the chat template's prompt for generating doesn't "
                    f"lead to{self._switches()}"
                )
        return Traced(text, sorted(spans), additions, remarks)

    def _close(self, text: str, start: int, end: int, is_whole: bool, has_calls: bool) -> tuple[int, str]:
        """An answer's end, through what stops it, and the stop token to add there if none does."""
        stops, answer = self.stops, text[start:end]
        if stops.opening:
            last = max(
                (answer.find(token) + len(token) for token in stops.tokens if token in answer), default=0
            )
            answer = answer[:last] if last else answer
            end = start + len(answer)
        if any(token in answer for token in stops.tokens):
            return end, ""
        token = stops.token_starting(text[end:])
        if token and not (is_whole and stops.closes):
            rest = text[end + len(token) :]
            spaces = len(rest) - len(rest.lstrip()) if stops.closes else 0
            return end + len(token) + spaces, ""
        if stops.closes and not is_whole and stops.token_ending(answer):
            return end, ""
        return start + len(answer.rstrip()), stops.after_call if has_calls else stops.after_answer

    def _losses(self, trace: ChatTrace, messages: Messages) -> Iterator[str]:
        dropped = trace.dropped()
        for part in dropped:
            if part.kind == "reasoning":
                which = "the last answer" if part.turn == len(messages) - 1 else "an earlier answer"
                yield (
                    f"the chat template leaves out the reasoning of {which}. To train on it, end a row with "
                    f"that answer{self._switches()}"
                )
            elif part.kind == "text":
                message = messages[part.turn]
                what = (
                    "the text beside a tool call"
                    if "tool_calls" in message
                    else f"a {message['role']} message"
                )
                yield f"the chat template leaves out {what}. {_OTHER_TEMPLATE}"
            else:
                what = "tool call" if part.kind == "call" else "tool"
                yield f"the chat template leaves out a {what}. {_OTHER_TEMPLATE}"
        for part in trace.parts:
            if (
                part.kind in ("text", "reasoning")
                and part not in dropped
                and not _is_within(part.text, trace.text)
            ):
                yield f"the chat template changes the text of a {messages[part.turn]['role']} message"

    def _unwritten_fields(self, messages: Messages, tools: Tools, text: str) -> Iterator[str]:
        def others(message: Message) -> set[str]:
            return message.keys() - _ACCOUNTED - ({"name"} if message["role"] == "tool" else set())

        for field in sorted(set().union(*map(others, messages))):
            without = [
                {key: value for key, value in each.items() if key != field or key not in others(each)}
                for each in messages
            ]
            if self.template.attempt(without, tools) == text:
                yield f"the chat template has no use for a message's field {field[:40]!r}"

    def _switches(self) -> str:
        names = sorted(
            name for name in self.template.variables if re.search("thinking|reasoning_effort", name)
        )
        return f". template_options= can set its {', '.join(names)}" if names else ""


def chat_writer(text: ModelText, options: Mapping[str, Any]) -> ChatWriter:
    """The same writer for the same model and options, since it learns the template as it goes."""
    return _writer(text, json.dumps(dict(options)))


@lru_cache(maxsize=8)
def _writer(text: ModelText, options: str) -> ChatWriter:
    return ChatWriter(text, json.loads(options))


def _trains(message: Message) -> bool:
    return message.get("weight") != 0 and is_answer({**message, "content": message["content"] or ""})


def _is_plain(message: Message) -> bool:
    content = message["content"]
    has_other_fields = bool(message.keys() - {"role", "content", "weight"})
    return not has_other_fields and bool(content.strip()) and "</think" not in content


def _is_within(part: str, text: str) -> bool:
    """Whether the text has this part, as it is or inside a JSON string."""
    part = part.removeprefix("<think\ue000>").removeprefix("<think>").strip()
    spellings = (json.dumps(part, ensure_ascii=escaped)[1:-1] for escaped in (False, True))
    return part in text or any(spelling in text for spelling in spellings)
