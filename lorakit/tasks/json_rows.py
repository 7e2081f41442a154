"""JSON and JSON Lines, told apart by their content and not by the file's name."""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from lorakit.tasks.cells import Decimal
from lorakit.tasks.columns import Row, plain
from lorakit.tasks.text_file import TextFile

MAX_NESTING = 32

_DECODER = json.JSONDecoder(parse_float=Decimal, strict=False)
_GAP = re.compile(r"[\s,]*")


def read_json(file: TextFile, wanted: Sequence[str]) -> Iterator[Row]:
    """Objects one to a line, one after another, in a list, or in a list under a key."""
    for line, value in _values_by_line(file) if _is_json_lines(file) else _document(file, wanted):
        if not isinstance(value, dict | None):
            kind = type(value).__name__
            raise file.error(line, f'a row is a {kind}. Make each row an object, such as {{"text": "..."}}.')
        yield Row(line, value or {})


def _is_json_lines(file: TextFile) -> bool:
    first = list(islice(filter(None, map(str.strip, file.pieces())), 2))
    return len(first) == 2 and first[0].endswith("}") and all(line.startswith("{") for line in first)


def _values_by_line(file: TextFile) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(file.lines(), 1):
        yield from _values(file, line.rstrip(), 0, number)


def _document(file: TextFile, wanted: Sequence[str]) -> Iterator[tuple[int, Any]]:
    text = "".join(file.pieces()).rstrip()
    if opening := re.match(r"\s*\[", text):
        if text.endswith("]"):
            yield from _values(file, text[:-1], opening.end(), 1)
            return
        raise file.error(text.count("\n") + 1, "the list of rows has no closing ']'. Is the file cut short?")
    for line, value in _values(file, text, 0, 1):
        yield from ((line, row) for row in _unwrap(value, wanted))


def _unwrap(value: Any, wanted: Sequence[str]) -> list[Any]:
    """The rows in `{"data": [...]}`, in pandas' `{"column": {"0": ...}}`, or else the value as one row."""
    if not isinstance(value, dict) or not value:
        return [value]
    cells = list(value.values())
    if all(isinstance(cell, dict) and cell.keys() == cells[0].keys() for cell in cells):
        return [{name: column[index] for name, column in value.items()} for index in cells[0]]
    lists = [cell for cell in cells if isinstance(cell, list) and cell and isinstance(cell[0], dict)]
    is_row = {plain(name) for name in wanted} & {plain(name) for name in value}
    return lists[0] if len(lists) == 1 and not is_row else [value]


def _values(file: TextFile, text: str, position: int, line: int) -> Iterator[tuple[int, Any]]:
    """The JSON values from `position` on, each with its line. `text` starts on `line`."""
    first_line, counted = line, 0
    while (start := _GAP.match(text, position).end()) < len(text):  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, position = _DECODER.raw_decode(text, start)
            brackets = text.count("[", start, position) + text.count("{", start, position)
            too_deep = brackets > MAX_NESTING and _is_too_deep(value)
        except json.JSONDecodeError as error:
            cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
            raise file.error(
                first_line + error.lineno - 1, f"it isn't JSON ({cause}). Mend or remove it."
            ) from None
        except ValueError:
            raise file.error(line, "a number has too many digits. Put it in quotes.") from None
        except RecursionError:
            too_deep = True
        if too_deep:
            raise file.error(line, f"it is nested over the limit of {MAX_NESTING} levels. Flatten it.")
        yield line, value


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING):
        inside = (child for node in level for child in (node.values() if isinstance(node, dict) else node))
        level = [child for child in inside if isinstance(child, dict | list)]
    return bool(level)
