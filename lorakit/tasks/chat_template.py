"""Conversations as a model's chat template writes them, and where the assistant speaks in that text.

Few templates mark the assistant's turns, so they are found by writing the conversation up to each.
"""

import os
from bisect import bisect_left, bisect_right
from typing import Any

from lorakit.errors import ConfigError, DataError
from lorakit.tasks.cells import Messages
from lorakit.tasks.task import IGNORE

#: For a model that has no template of its own.
PLAIN_TEMPLATE = (
    "{{ start }}{% for message in messages %}{{ '' if loop.first else '\n' }}{{ message.role }}:\n"
    "{{ message.content }}{{ eos_token if message.role == 'assistant' }}{% endfor %}"
    "{{ '\nassistant:\n' if add_generation_prompt }}"
)
_PLACEHOLDER = "\ue000answer\ue000"


class ChatTemplate:
    """A tokenizer's template, or the plain one."""

    def __init__(self, tokenizer: Any, start_ids: list[int]) -> None:
        if not tokenizer.is_fast:
            raise ConfigError("chat needs a fast tokenizer. Name one with lk.Pretrained(..., tokenizer=).")
        self.tokenizer = tokenizer
        plain = {"chat_template": PLAIN_TEMPLATE, "start": tokenizer.decode(start_ids)}
        self.options = {} if tokenizer.chat_template else plain

    def write(self, messages: Messages, *, prompt: bool = False) -> str:
        """The conversation's text; with `prompt`, up to where the assistant's next turn starts."""
        try:
            return self.tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=prompt, **self.options
            )
        except Exception as error:  # a template is a program, and raises what it likes
            raise DataError(f"the model's chat template refuses these messages: {error}") from error

    def encode(self, conversations: list[Messages]) -> list[tuple[list[int], list[int]]]:
        """Each conversation's tokens, and labels for those of the assistant's turns."""
        texts = [self.write(messages) for messages in conversations]
        tokens = self.tokenizer(texts, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        encoded = []
        for messages, text, ids, offsets in zip(
            conversations, texts, tokens["input_ids"], tokens["offset_mapping"], strict=True
        ):
            labels = [IGNORE] * len(ids)
            for turn, message in enumerate(messages):
                if message["role"] == "assistant" and (message["content"].strip() or "tool_calls" in message):
                    start, end = self._span(messages, turn, text)
                    first = bisect_right(offsets, start, key=lambda offset: offset[1])
                    last = bisect_left(offsets, end, key=lambda offset: offset[0])
                    labels[first:last] = ids[first:last]
            encoded.append((ids, labels))
        return encoded

    def end_of_turn(self) -> list[int]:
        """The special token that closes an assistant's turn, if there is one."""
        example = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": _PLACEHOLDER}]
        closing = self._closing(self.write(example).partition(_PLACEHOLDER)[2])
        ids = self.tokenizer.encode(closing, add_special_tokens=False)
        return [token for token in ids if token in self.tokenizer.added_tokens_decoder][-1:]

    def _span(self, messages: Messages, turn: int, text: str) -> tuple[int, int]:
        """Where in `text` an assistant's turn starts, and where what closes it ends."""
        before = self.write(messages[:turn], prompt=True) if turn else None
        through = text if turn == len(messages) - 1 else self.write(messages[: turn + 1])
        start = len(before) if before is not None and text.startswith(before) else None
        end = len(through) if text.startswith(through) else None
        if start is not None and end is not None:
            return start, end
        # The template writes the last turn in a way of its own, so look for this one in place.
        marked = [*messages[:turn], {"role": "assistant", "content": _PLACEHOLDER}, *messages[turn + 1 :]]
        head, found, tail = self.write(marked).partition(_PLACEHOLDER)
        if not found or not text.endswith(tail):
            raise DataError(
                f"can't find message {turn + 1} in what the chat template writes. Use another template."
            )
        if start is None:
            start = len(os.path.commonprefix([head, text]))  # noqa: RUF071 (text, not paths)
        return start, len(text) - len(tail) + len(self._closing(tail)) if end is None else end

    def _closing(self, tail: str) -> str:
        """What follows an answer, through the special token that comes next and the space after it."""
        rest = tail.lstrip()
        tokens = [
            token for token in self.tokenizer.get_added_vocab() if token.strip() and rest.startswith(token)
        ]
        rest = rest.removeprefix(max(tokens, key=len, default="")).lstrip()
        return tail[: len(tail) - len(rest)]
