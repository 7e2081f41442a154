"""The tokens with which a template ends an answer, so that every answer teaches the model to stop."""

import re
from functools import cached_property

from lorakit.tasks.chat_dialect import ANSWER, CALL, QUESTION, RESULT, Dialect, in_form
from lorakit.tasks.messages import Messages
from lorakit.tasks.tokenizer import ModelText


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
