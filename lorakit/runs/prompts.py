"""What callers pass to `generate` and `predict`: one item, or many."""

from collections.abc import Iterable, Mapping
from typing import Any

from lorakit.errors import ConfigError


def listed_texts(given: Any) -> tuple[list[Any], bool]:
    """The items, and whether there was just one, not in a list. A DataFrame's items are its rows."""
    if isinstance(given, str | Mapping):
        return [given], True
    if hasattr(given, "iterrows"):
        return given.to_dict("records"), False
    if not isinstance(given, Iterable):
        raise ConfigError(f"give a string, a dict of columns or a list of those, not {given!r:.80}.")
    return list(given), False


def listed_prompts(given: Any) -> tuple[list[Any], bool]:
    """Likewise, where a list of messages is one prompt."""
    items, is_one = listed_texts(given)
    if not items:
        raise ConfigError("there is no prompt to answer: the list is empty.")
    if not is_one and all(isinstance(item, Mapping) and ("role" in item or "from" in item) for item in items):
        return [items], True
    return items, is_one
