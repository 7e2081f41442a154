"""The columns that a user names, found whatever their case or spacing, and templates over them."""

import re
import unicodedata
from collections.abc import Iterable, Mapping
from functools import lru_cache
from string import Formatter
from typing import Any, NamedTuple

from lorakit.errors import ConfigError, DataError, some


class Row(NamedTuple):
    """A row's cells by column, and its line in a file or its index in memory. A blank row has no cells."""

    number: int
    cells: dict[str, Any]
    #: A clause for each thing in it that wasn't read.
    remarks: tuple[str, ...] = ()


@lru_cache(maxsize=4096)
def plain(name: object) -> str:
    """A column's name with no case, spaces, hyphens or underscores."""
    return re.sub(r"[\s_\-\ufeff\u200b]+", "", unicodedata.normalize("NFKC", str(name))).casefold()


def find_column(wanted: str, present: Iterable[Any], place: str) -> Any:
    """The one name in `present` that means `wanted`; an exact match wins."""
    names = list(present)
    found = [name for name in names if name == wanted]
    found = found or [name for name in names if plain(name) == plain(wanted)]
    if not found:
        listed = some((repr(str(name)[:40]) for name in names), 12)
        raise DataError(
            f"{place}: there is no column {wanted!r}, only {listed}. Name one of those, or add it."
        )
    if len(found) > 1:
        raise DataError(f"{place}: {some(map(repr, found))} could each be the column {wanted!r}. Rename one.")
    return found[0]


class Template:
    """A column's name, or text with several in braces: `"{title}: {body}"`."""

    def __init__(self, spec: str) -> None:
        try:
            parts = list(Formatter().parse(spec)) if "{" in spec else [("", spec, "", None)]
        except ValueError:
            parts = []
        self.parts = [(literal, column) for literal, column, _, _ in parts]
        self.columns = list(dict.fromkeys(column for _, column in self.parts if column is not None))
        if not self.columns or "" in self.columns or any(part[2] or part[3] for part in parts):
            raise ConfigError(
                f"can't read the template {spec!r}. Put each column's name in braces, as in "
                "'{title}: {body}', and double any other brace."
            )

    def fill(self, cells: Mapping[str, str]) -> str:
        """The text for a row, or nothing if all its columns are blank."""
        if not any(cells.get(column, "").strip() for column in self.columns):
            return ""
        return "".join(literal + cells.get(column or "", "") for literal, column in self.parts)
