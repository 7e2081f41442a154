"""The columns that are wanted of a source, and an account of the others."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lorakit.errors import DataError
from lorakit.tasks.cells import as_labels, as_python
from lorakit.tasks.columns import Row, find_column, plain

Reader = Callable[[Any], Any]

#: Stands for a cell of a table that is stored by column, in a column that needn't be decoded.
UNREAD = "unread"
_KEPT_SELECTIONS = 1024


class _Selection(NamedTuple):
    """For rows with certain keys: each column wanted, with its key and reader, and the keys left over."""

    found: list[tuple[str, Any, Reader]]
    others: list[Any]


@dataclass
class Wanted:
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
        selection = _Selection(found, [key for key in keys if key not in used and self.accounts_for_others])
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
