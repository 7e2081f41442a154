"""The columns that a user names: finding them, reading their cells, and templates over them.

A `DataError` from a cell's reader says what is wrong, and its caller adds the place.
"""

import ast
import json
import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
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


def listed_columns(names: Iterable[Any]) -> str:
    return some((repr(str(name)[:40]) for name in names), 12)


def find_column(wanted: str, present: Iterable[Any], place: str) -> Any:
    """The one name in `present` that means `wanted`; an exact match wins."""
    names = list(present)
    found = [name for name in names if name == wanted]
    found = found or [name for name in names if plain(name) == plain(wanted)]
    if not found:
        raise DataError(
            f"{place}: there is no column {wanted!r}, only {listed_columns(names)}. "
            "Name one of those, or add it."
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


MAX_CELL_CHARACTERS = 1_000_000
_MAX_SCORE = 1e18  # its square fits in fp32

_BRACKETS = re.compile(r"""\[(.*)\]|[({](['"].*|)[)}]""", re.DOTALL)
_LIST_ITEM = re.compile(
    r"""(?<![^\s,])(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|-?\d+\.?\d*|[Tt]rue|[Ff]alse)(?![^\s,])"""
)

Label = str | int


class Decimal(float):
    """A number from JSON that remembers its spelling, so that 1.50 stays 1.50 as text."""

    def __init__(self, spelling: str) -> None:
        self.spelling = spelling

    def __str__(self) -> str:
        return self.spelling


class ClassName(str):
    """A label from a `ClassLabel` column: its name, its number there, and all the column's names."""

    number: int
    names: Sequence[str]


def class_names(names: Sequence[str]) -> dict[int, ClassName]:
    labels = {number: ClassName(name) for number, name in enumerate(names)}
    for number, label in labels.items():
        label.number, label.names = number, names
    return labels


def as_text(value: Any) -> str:
    """Text as it is, a number as it was written, and a missing value as no text."""
    if not isinstance(value, str):
        value = as_python(value)
        if isinstance(value, Mapping | list | tuple | bytes):
            raise DataError(f"it holds a {type(value).__name__}, not text. Name a column of text.")
        if value is None:
            return ""
        return json.dumps(value) if isinstance(value, bool) else str(value)
    check_size(len(value))
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise DataError(f"it holds half a character, {value[error.start]!r}. Remove it.") from None
        # macOS stores an accent apart from its letter, which would make other tokens and another label.
        return unicodedata.normalize("NFC", value)
    return value


def as_labels(value: Any) -> Label | list[Label]:
    """One label, or a list of them."""
    value = as_python(value)
    if isinstance(value, set | frozenset):
        value = sorted(value, key=str)
    if isinstance(value, list | tuple):
        return [label for label in map(_as_label, value) if label != ""]
    return _as_label(value)


def written_labels(cell: Label | list[Label]) -> Label | list[Label]:
    """The list that a cell's text spells, as Python, JSON or NumPy writes one. Any other cell is kept."""
    if type(cell) is not str or not (match := _BRACKETS.fullmatch(cell)):
        return cell
    inside = match[1] or match[2] or ""
    if not _LIST_ITEM.sub("", inside).strip(", \n"):
        with suppress(ValueError, SyntaxError):
            items = _LIST_ITEM.findall(inside)
            return as_labels([(json.loads if each[0] in '"tf' else ast.literal_eval)(each) for each in items])
    if "," in inside or "..." in inside:
        raise DataError(
            f"{cell!r:.60} may be one label or a list of them. Write a list as JSON, with each name in "
            "quotes, or one label without brackets."
        )
    return cell


def _as_label(value: Any) -> Label:
    """A whole number or a truth value as it is, anything else as text."""
    value = as_python(value)
    if isinstance(value, float) and value.is_integer():  # pandas' integers, once one is missing
        return int(value)
    if isinstance(value, Mapping | list | tuple):
        raise DataError(f"a label is a {type(value).__name__}. Give one label, or a flat list of labels.")
    return value if isinstance(value, int | ClassName) else as_text(value).strip()


def as_score(value: Any) -> float | str:
    """A number, or no text if it is missing."""
    text = as_text(value).strip().replace("\u2212", "-")
    if not text:
        return ""
    if re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", text):
        raise DataError(
            f"the comma in {text!r} may mark decimals or thousands. Write it with a point or none."
        )
    try:
        score = float(text.replace(",", "."))
    except ValueError:
        raise DataError(f"{text!r:.40} isn't a number. Correct it, or use label= for classes.") from None
    if not abs(score) < _MAX_SCORE:
        raise DataError(f"{text!r:.40} can't be learnt as a score. Correct it, or leave the cell empty.")
    return score


def as_python(value: Any) -> Any:
    """NumPy's values as Python's, and NaN as None."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return None if isinstance(value, float) and math.isnan(value) else value


def check_size(characters: int) -> None:
    if characters > MAX_CELL_CHARACTERS:
        raise DataError(
            f"it holds {characters:,} characters, and the limit is {MAX_CELL_CHARACTERS:,}. "
            "Split it into several rows."
        )


Reader = Callable[[Any], Any]

#: Stands for a cell of a table that is stored by column, in a column that needn't be decoded.
UNREAD = "unread"
_KEPT_SELECTIONS = 1024


class _Selection(NamedTuple):
    """For rows with certain keys: each column wanted, with its key and reader, and the keys left over."""

    found: list[tuple[str, Any, Reader]]
    others: list[Any]


@dataclass
class RequiredColumns:
    """Columns by name, each with what reads its cells. With none, all are wanted as they are."""

    #: Every row has these.
    required: dict[str, Reader] = field(default_factory=dict)
    #: Some row has these.
    optional: dict[str, Reader] = field(default_factory=dict)
    #: Used where they are there, and can be read.
    unnamed: dict[str, Reader] = field(default_factory=dict)
    #: Whether a row gets a remark for each other column that it fills, or has those cells too, as they are.
    accounts_for_others: bool = False
    keeps_others: bool = False
    #: The columns that have been found so far.
    seen: set[str] = field(default_factory=set)
    _selections: dict[tuple[Any, ...], _Selection] = field(default_factory=dict)

    @property
    def present(self) -> list[Any]:
        """The columns of the rows so far, whether they are wanted or not."""
        return list(dict.fromkeys(key for keys in self._selections for key in keys))

    def keys_among(self, present: Iterable[Any], place: str) -> list[Any]:
        """Which of a table's columns have to be read."""
        keys = tuple(present)
        found = dict.fromkeys(key for _, key, _ in self._selection(keys, place).found)
        return list(keys if self.keeps_others or not found else found)

    def label_keys_among(self, present: Iterable[Any], place: str) -> list[Any]:
        return [key for _, key, read in self._selection(tuple(present), place).found if read is as_labels]

    def select(self, row: Row, place: Callable[[int], str]) -> Row:
        """The row with just the cells wanted, read, under the names that they were asked for by."""
        keys = tuple(row.cells)
        selection = self._selections.get(keys) or self._selection(keys, place(row.number))
        cells, remarks = {}, []
        for column, key, read in selection.found:
            try:
                cells[column] = read(row.cells[key])
            except DataError as error:
                if column not in self.unnamed:
                    raise DataError(f"{place(row.number)}, column {column!r}: {error}") from None
                remarks.append(f"the column {column!r} isn't used, since {str(error).rstrip('.')}")
        if self.keeps_others:
            return Row(row.number, {key: row.cells[key] for key in selection.others} | cells)
        if unused := [key for key in selection.others if not _is_blank(row.cells[key])]:
            remarks += [f"the column {str(key)[:40]!r} isn't used{_hint(key)}" for key in unused]
        return Row(row.number, cells, tuple(remarks))

    def _selection(self, keys: tuple[Any, ...], place: str) -> _Selection:
        present = set(map(plain, keys))
        columns = {
            name: read for name, read in (self.unnamed | self.optional).items() if plain(name) in present
        }
        found = [
            (name, find_column(name, keys, place), read) for name, read in (columns | self.required).items()
        ]
        found.sort(key=lambda entry: entry[0] not in self.required)
        used = {key for _, key, _ in found}
        wants_others = self.accounts_for_others or self.keeps_others
        selection = _Selection(found, [key for key in keys if key not in used and wants_others])
        self.seen.update(columns)
        if len(self._selections) < _KEPT_SELECTIONS:
            self._selections[keys] = selection
        return selection


def _is_blank(cell: Any) -> bool:
    cell = as_python(cell)
    return cell is None or (isinstance(cell, str | list | dict) and not cell)


def _hint(key: Any) -> str:
    role = next((role for role in ("system", "tools") if plain(key).startswith(role)), None)
    return f". To use it, pass {role}={key!r}" if role else ""
