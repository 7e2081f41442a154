"""Turn a conversation into training text, with the spans that carry loss and remarks on anything unusual."""

import json
import re
from bisect import bisect_right
from collections.abc import Collection, Iterator, Mapping
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

from lorakit.errors import DataError
from lorakit.models.tokenizer import ModelText
from lorakit.tasks.chat.dialect import Dialect, Stops
from lorakit.tasks.chat.messages import (
    PICTURE,
    Conversation,
    Message,
    Messages,
    Tools,
    is_answer,
    make_message,
)
from lorakit.tasks.chat.template import KEPT_OPEN, REASONING_FIELDS, TODAY, ChatPositions, ChatTemplate

# These are never reported as unused. A call's id only links it to its result, as their order does too.
_KNOWN_FIELDS = {"role", "content", "tool_calls", "weight", "tool_call_id", *REASONING_FIELDS}
_PLACEHOLDER = re.compile(r"wW(\d{4})Ww")
_PLACEHOLDER_WIDTH = 8
#: Stands for the text that a prompt leads up to.
_REST = "wWrestWw"
_OTHER_TEMPLATE = "Name another with lk.Pretrained(..., chat_template=)"


class Fault(str):
    """A remark that a row wouldn't teach what it says. The encoder refuses such a row."""


class TrainingText(NamedTuple):
    """A conversation's training text, and the character spans in it that carry loss."""

    text: str
    spans: list[tuple[int, int]]
    remarks: tuple[str, ...] = ()
    #: What the conversation needs and the template lacks.
    missing: Collection[str] = ()


class _Spans(NamedTuple):
    text: str
    #: The start and end of each part of the text that carries loss.
    spans: list[tuple[int, int]]
    #: The stop tokens to insert, by position. Each goes at the end of a span.
    missing_stops: dict[int, str]
    remarks: list[str]


class ChatWriter:
    def __init__(self, text: ModelText, options: Mapping[str, Any]) -> None:
        self.options = options
        self.template = ChatTemplate(text, options)
        self.dialect = Dialect(self.template)
        self.stops = Stops(text, self.dialect)
        self._outline = lru_cache(maxsize=1024)(self._make_outline)

    def notes(self) -> list[str]:
        """Notes about the template itself, which apply to every row."""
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

    def example(self, conversation: Conversation) -> TrainingText:
        remarks: list[str] = []
        messages, tools, missing = self._adapted(conversation, remarks)
        text = self.template.render(messages, tools)
        found = self._spans_from_outline(messages, tools, text) or self._find_spans(messages, tools, text)
        for message in conversation.messages:
            remarks += self._message_remarks(message)
        spans, added = [], 0
        for start, end in found.spans:
            stop = found.missing_stops.get(end, "")
            text = text[: end + added] + stop + text[end + added :] if stop else text
            spans.append((start + added, end + added + len(stop)))
            added += len(stop)
        if spans and (prefill := conversation.prefill.strip()) and prefill in text[slice(*spans[0])]:
            spans[0] = (text.index(prefill, spans[0][0]) + len(prefill), spans[0][1])
        return TrainingText(text, spans, tuple(dict.fromkeys(remarks + found.remarks)), missing)

    def prompt(self, conversation: Conversation) -> str:
        """The text up to the assistant's next turn, or up to the end of its prefill."""
        if not conversation.messages:
            raise DataError("a prompt has no messages. Give the model something to answer.")
        if not conversation.prefill:
            return self.template.render(*self._adapted(conversation, [])[:2], prompt=True)
        messages = [*conversation.messages, make_message("assistant", conversation.prefill + _REST)]
        adapted = self._adapted(conversation._replace(messages=messages), [])
        return self.template.render(*adapted[:2]).rpartition(_REST)[0]

    def templated_prompt(self, conversation: Conversation) -> str | None:
        """If the only message is a prompt that is templated already: its text, up to the answer."""
        if [message["role"] for message in conversation.messages] != ["user"]:
            return None
        text, markup = conversation.messages[0]["content"].replace(PICTURE, "<image>"), self.stops.markup
        start, opening, closing, rest = self._prompt_frame
        _, is_closed, tail = text.rpartition(closing or "\0")
        is_opened = markup.match(text.lstrip()) if markup.match(opening) else opening and opening in text
        # After the user's turn comes nothing, or the start of the assistant's.
        leads_to_answer = all(a == b for a, b in zip(tail.strip()[:4], rest.strip(), strict=False))
        if not (is_opened and is_closed and leads_to_answer):
            return None
        names = [tool["function"]["name"] for tool in conversation.tools]
        if not all(each in text for each in (conversation.system.strip(), *names)):
            raise DataError(
                "the prompt is templated already, so a system prompt or tools can't be added to it. "
                'Write them into it, or pass system="" and tools="".'
            )
        ending = rest.removeprefix(tail) if rest.startswith(tail) else ""
        return start + text.removeprefix(start) + ending + conversation.prefill

    def templated_example(self, conversation: Conversation) -> TrainingText | None:
        """The same for a prompt with its answer, which is closed as the template closes one."""
        *asked, answer = conversation.messages
        prompt = self.templated_prompt(conversation._replace(messages=asked, prefill=""))
        if prompt is None or not _is_trained(answer) or answer.keys() - {"role", "content", "weight"}:
            return None
        content = self._with_one_stop(answer)["content"].removesuffix(self.stops.after_answer)
        text = prompt + content + self.stops.closing
        return TrainingText(text, [(len(prompt + conversation.prefill), len(text))])

    @cached_property
    def _prompt_frame(self) -> tuple[str, str, str, str]:
        """Around a lone question: the start token, the turn's opening, what closes it, and the rest."""
        text = self.template.try_render([make_message("user", _REST)], prompt=True)
        before, _, after = text.partition(_REST)
        start = self.template.tokenizer.bos_token or ""
        start = start if before.startswith(start) else ""
        closing = mark[0] if (mark := self.stops.markup.search(after)) else after.strip()
        rest = after[after.index(closing) + len(closing) :]
        return start, before.removeprefix(start).strip(), closing, rest

    def _adapted(self, conversation: Conversation, remarks: list[str]) -> tuple[Messages, Tools, set[str]]:
        messages, tools, missing = self.dialect.adapt(conversation, remarks)
        closed = [self._with_one_stop(each) if each["role"] == "assistant" else each for each in messages]
        return closed, tools, missing

    def _with_one_stop(self, answer: Message) -> Message:
        """Make exactly one stop token follow the answer, either the template's or an appended one."""
        content = answer["content"]
        if not content or not content.strip() or "tool_calls" in answer:
            return answer
        for token in self.stops.tokens:
            if content.rstrip().endswith(token) and content.strip() != token:
                content = content.rstrip().removesuffix(token)
        content += self.stops.after_answer if self.stops.is_appended else ""
        return answer if content == answer["content"] else {**answer, "content": content}

    def _message_remarks(self, message: Message) -> Iterator[str]:
        content = message["content"]
        if message["role"] == "assistant":
            if not is_answer(message):
                yield "an answer is empty, and carries no loss"
            content = self._with_one_stop(message)["content"].removesuffix(self.stops.after_answer)
        if mark := self.stops.markup.search(content):
            yield (
                f"a message holds the chat template's own {mark[0]}, and the template is still applied. "
                "If the rows are already templated, train them with text="
            )
        if message.get("weight", 0) not in (0, 1):
            yield Fault("a message's weight is neither 0 nor 1. Give 0 for no loss, or 1")
        if any(not isinstance(call["function"]["arguments"], dict) for call in message.get("tool_calls", ())):
            yield "a tool call's arguments aren't a JSON object, and are trained as they are"

    def _spans_from_outline(self, messages: Messages, tools: Tools, text: str) -> _Spans | None:
        """A fast path for plain turns, since `_find_spans` renders a chat several times.

        The spans are found once for each sequence of roles, in an outline with placeholders for the contents.
        The outline is used for a row only if filling in the row's contents gives exactly the row's text.
        """
        if tools or not all(map(_is_plain, messages)):
            return None
        outline, pieces, ends = self._outline(tuple((each["role"], _is_trained(each)) for each in messages))
        as_given = [each["content"] for each in messages]
        for contents in (as_given, [content.strip() for content in as_given]):
            filled = pieces.copy()
            filled[1::2] = [contents[int(turn)] for turn in pieces[1::2]]
            if "".join(filled) == text:
                shifts = [0, *accumulate(len(content) - _PLACEHOLDER_WIDTH for content in filled[1::2])]
                moved = {at: at + shifts[bisect_right(ends, at)] for span in outline.spans for at in span}
                spans = [(moved[start], moved[end]) for start, end in outline.spans]
                missing_stops = {moved[at]: stop for at, stop in outline.missing_stops.items()}
                return _Spans(text, spans, missing_stops, outline.remarks)
        return None

    def _make_outline(self, turns: tuple[tuple[str, bool], ...]) -> tuple[_Spans, list[str], list[int]]:
        """The outline's spans, its text split at the placeholders, and where each placeholder ends."""
        messages = [
            make_message(role, f"wW{at:04}Ww", weight=int(trains)) for at, (role, trains) in enumerate(turns)
        ]
        text = self.template.render(messages)
        outline = self._find_spans(messages, [], text, closed=self.stops.is_appended)
        return outline, _PLACEHOLDER.split(text), [each.end() for each in _PLACEHOLDER.finditer(text)]

    def _find_spans(self, messages: Messages, tools: Tools, text: str, *, closed: bool = False) -> _Spans:
        positions = ChatPositions(self.template, messages, tools, text)
        spans, missing_stops = [], {}
        remarks = [
            *self._dropped_part_remarks(positions, messages),
            *self._unused_field_remarks(messages, tools, text),
        ]
        for turn, message in enumerate(messages):
            if not _is_trained(message):
                continue
            (start, follows_prompt), (end, is_complete) = positions.start(turn), positions.end(turn)
            end, stop = self._end_with_stop(text, start, end, is_complete, "tool_calls" in message)
            if stop and not closed:
                missing_stops[end] = stop
                if self.stops.closes:
                    remarks.append(f"the chat template doesn't close an answer, so {stop} is put after it")
            own = positions.spans(turn)
            # A template may write an answer's text after the results of its calls.
            spans += [(start, end), *((a, b) for a, b, kind in own if a >= end and kind == "text")]
            if not follows_prompt and turn == len(messages) - 1 and any(k == "reasoning" for *_, k in own):
                remarks.append(
                    "the last answer has reasoning, but the chat template's generation prompt doesn't "
                    f"lead to reasoning{self._reasoning_options_hint()}"
                )
        return _Spans(text, sorted(spans), missing_stops, remarks)

    def _end_with_stop(
        self, text: str, start: int, end: int, is_complete: bool, has_calls: bool
    ) -> tuple[int, str]:
        """Extend an answer's end over its stop token. If it has none, also return the token to insert."""
        stops, answer = self.stops, text[start:end]
        if stops.trailing_prompt:
            ends = [answer.find(token) + len(token) for token in stops.tokens if token in answer]
            last = max(ends, default=0)
            answer = answer[:last] if last else answer
            end = start + len(answer)
        if any(token in answer for token in stops.tokens):
            return end, ""
        token = stops.first_token(text[end:])
        if token and not (is_complete and stops.closes):
            rest = text[end + len(token) :]
            spaces = len(rest) - len(rest.lstrip()) if stops.closes else 0
            return end + len(token) + spaces, ""
        if stops.closes and not is_complete and stops.last_token(answer):
            return end, ""
        return start + len(answer.rstrip()), stops.after_call if has_calls else stops.after_answer

    def _dropped_part_remarks(self, positions: ChatPositions, messages: Messages) -> Iterator[str]:
        dropped = positions.dropped()
        for part in dropped:
            if part.kind == "reasoning":
                which = "the last answer" if part.turn == len(messages) - 1 else "an earlier answer"
                yield (
                    f"the chat template leaves out the reasoning of {which}. To train on it, end a row with "
                    f"that answer{self._reasoning_options_hint()}"
                )
            elif part.kind == "text" and "tool_calls" in messages[part.turn]:
                yield f"the chat template leaves out the text beside a tool call. {_OTHER_TEMPLATE}"
            else:
                what = {"call": "tool call", "tool": "tool"}.get(
                    part.kind
                ) or f"{messages[part.turn]['role']} message"
                remark = f"the chat template leaves out a {what}. {_OTHER_TEMPLATE}"
                # Without tags, a part that the template only reformats looks the same as one that it drops.
                yield Fault(remark) if positions.places else remark
        for part in positions.parts:
            is_kept_text = part.kind in ("text", "reasoning") and part not in dropped
            if is_kept_text and not _appears_in(part.text, positions.text):
                yield f"the chat template changes the text of a {messages[part.turn]['role']} message"

    def _unused_field_remarks(self, messages: Messages, tools: Tools, text: str) -> Iterator[str]:
        def others(message: Message) -> set[str]:
            return message.keys() - _KNOWN_FIELDS - ({"name"} if message["role"] == "tool" else set())

        for field in sorted(set().union(*map(others, messages))):
            without = [
                {key: value for key, value in each.items() if key != field or key not in others(each)}
                for each in messages
            ]
            if self.template.try_render(without, tools) == text:
                yield f"the chat template has no use for a message's field {field[:40]!r}"

    def _reasoning_options_hint(self) -> str:
        names = sorted(filter(re.compile("thinking|reasoning_effort").search, self.template.variables))
        return f". template_options= can set its {', '.join(names)}" if names else ""


def chat_writer(text: ModelText, options: Mapping[str, Any]) -> ChatWriter:
    """The cached writer for a model and options, so that the template is probed only once."""
    return _cached_writer(text, json.dumps(dict(options)))


@lru_cache(maxsize=8)
def _cached_writer(text: ModelText, options: str) -> ChatWriter:
    return ChatWriter(text, json.loads(options))


def _is_trained(message: Message) -> bool:
    return message.get("weight") != 0 and is_answer({**message, "content": message["content"] or ""})


def _is_plain(message: Message) -> bool:
    content = message["content"]
    has_other_fields = bool(message.keys() - {"role", "content", "weight"})
    return not has_other_fields and bool(content.strip()) and "</think" not in content


def _appears_in(part: str, text: str) -> bool:
    """Whether the text contains this part, either as it is or escaped as a JSON string."""
    if PICTURE in part:
        return all(_appears_in(piece, text) for piece in part.split(PICTURE))
    part = part.removeprefix(KEPT_OPEN).removeprefix("<think>").strip()
    spellings = (json.dumps(part, ensure_ascii=escaped)[1:-1] for escaped in (False, True))
    return part in text or any(spelling in text for spelling in spellings)
