"""One cell's value as text, a label or a conversation. A `DataError` from here lacks only the place."""

import json
import math
import unicodedata
from collections.abc import Mapping
from typing import Any

from lorakit.errors import DataError
from lorakit.tasks.columns import plain

MAX_CELL_CHARACTERS = 1_000_000
MAX_MESSAGES = 500

Label = str | int
Messages = list[dict[str, Any]]

_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}
_KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool")
_KEYS = {"role": "role", "from": "role", "content": "content", "value": "content"}


class Decimal(float):
    """A number from JSON that remembers its spelling, so that 1.50 stays 1.50 as text."""

    def __init__(self, spelling: str) -> None:
        self.spelling = spelling

    def __str__(self) -> str:
        return self.spelling


def as_text(value: Any) -> str:
    """Text as it is, a number as it was written, and a missing value as no text."""
    if not isinstance(value, str):
        value = _python(value)
        if isinstance(value, Mapping | list | tuple | bytes):
            raise DataError(f"it holds a {type(value).__name__}, not text. Name a column of text.")
        return "" if value is None else json.dumps(value) if isinstance(value, bool) else str(value)
    _check_size(len(value))
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise DataError(f"it holds half a character, {value[error.start]!r}. Remove it.") from None
        # macOS stores an accent apart from its letter, which would make other tokens and another label.
        return unicodedata.normalize("NFC", value)
    return value


def as_label(value: Any) -> Label:
    """A whole number or a truth value as it is, anything else as text."""
    value = _python(value)
    if isinstance(value, float) and value.is_integer():  # pandas' integers, once one is missing
        return int(value)
    return value if isinstance(value, int) else as_text(value).strip()


def as_messages(value: Any) -> Messages:
    """A conversation in the `role`/`content` spelling. A CSV cell holds it as JSON."""
    value = _python(value)
    if isinstance(value, str):
        try:
            value = json.loads(as_text(value).strip() or "[]")
        except (json.JSONDecodeError, RecursionError):
            raise DataError("it holds text, not a JSON list of messages. For plain text use text=.") from None
    if value is None:
        return []
    if not isinstance(value, list | tuple):
        raise DataError(f"it holds a {type(value).__name__}. Give a list of messages.")
    if len(value) > MAX_MESSAGES:
        raise DataError(f"it holds {len(value):,} messages, and the limit is {MAX_MESSAGES}. Split it.")
    messages = [_as_message(message, number) for number, message in enumerate(value, 1)]
    _check_size(sum(len(message["content"]) for message in messages))
    return messages


def _as_message(given: Any, number: int) -> dict[str, Any]:
    fields = given.items() if isinstance(given, Mapping) else ()
    # Arrow gives every message the keys of all the others, filled with None.
    message = {_KEYS.get(plain(key), str(key)): _python(value) for key, value in fields if value is not None}
    has_content = "tool_calls" in message or any(_KEYS.get(plain(key)) == "content" for key, _ in fields)
    if "role" not in message or not has_content:
        raise DataError(f"message {number} needs the keys 'role' and 'content', or 'from' and 'value'.")
    role = _ROLES.get(plain(str(message["role"])), plain(str(message["role"])))
    if role not in _KNOWN_ROLES:
        raise DataError(f"message {number} has the role {role!r}. Use one of {', '.join(_KNOWN_ROLES)}.")
    content = message.get("content")
    if isinstance(content, list) and all(isinstance(part, Mapping) and "text" in part for part in content):
        content = "".join(as_text(part["text"]) for part in content)
    return {**message, "role": role, "content": as_text(content)}


def _python(value: Any) -> Any:
    """NumPy's values as Python's, and NaN as None."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return None if isinstance(value, float) and math.isnan(value) else value


def _check_size(characters: int) -> None:
    if characters > MAX_CELL_CHARACTERS:
        raise DataError(
            f"it holds {characters:,} characters, and the limit is {MAX_CELL_CHARACTERS:,}. "
            "Split it into several rows."
        )
