"""JSON and JSON Lines, told apart by their content and not by the file's name."""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import accumulate, islice, pairwise, repeat
from typing import Any

from lorakit.data.delimited import count_wanted
from lorakit.data.text_file import TextFile
from lorakit.errors import DataError
from lorakit.tasks.chat.messages import MAX_NESTING
from lorakit.tasks.columns import Decimal, Row

#: Unlike JSON Lines, a JSON document has to be held in memory whole.
MAX_DOCUMENT_CHARACTERS = 1_000_000_000
_LINES_TO_SNIFF, _END_CHARACTERS = 8, 1000
_DECODER = json.JSONDecoder(parse_float=Decimal, strict=False)
_GAP = re.compile(r"[\s,]*")


def json_rows(file: TextFile, wanted: Sequence[str]) -> Iterator[Row]:
    """Read JSON or JSON Lines, which are told apart by their content and not by the file's name.

    The objects may be one to a line, one after another, in a list, or in a list under a key.
    """
    values = _values_by_line(file) if _is_json_lines(file) else _document_values(file, wanted)
    for line, value in values:
        if not isinstance(value, dict | None):
            kind = type(value).__name__
            raise file.error(line, f'a row is a {kind}. Make each row an object, such as {{"text": "..."}}.')
        yield Row(line, value or {})


def _is_json_lines(file: TextFile) -> bool:
    """Whether the first lines are complete values, as opposed to parts of one document.

    Several lines are looked at, so that one bad line doesn't cause a huge file to be read into memory.
    """
    lines = (line for line in _ends_of_lines(file) if line.strip())
    first = [(line[0], line.strip()[0], line.strip()[-1]) for line in islice(lines, _LINES_TO_SNIFF)]
    if len(first) > 1 and first[0][1] + first[0][2] in ("{}", "[]") and first[1][1] in "{[":
        return True
    is_whole = [start + end == "{}" for start, _, end in first]
    return any(one and other for one, other in pairwise(is_whole))


def _ends_of_lines(file: TextFile) -> Iterator[str]:
    """Each line, with the middle of a very long one left out."""
    line = ""
    for piece in file.pieces():
        line = line[:_END_CHARACTERS] + piece[:_END_CHARACTERS] + piece[-_END_CHARACTERS:]
        if piece.endswith("\n"):
            yield line
            line = ""
    yield line


def _values_by_line(file: TextFile) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(file.lines(), 1):
        yield from _json_values(file, line.rstrip(), 0, number)


def _document_values(file: TextFile, wanted: Sequence[str]) -> Iterator[tuple[int, Any]]:
    text = _whole_text(file)
    if opening := re.match(r"\s*\[", text):
        if text.endswith("]"):
            yield from _json_values(file, text[:-1], opening.end(), 1)
            return
        raise file.error(text.count("\n") + 1, "the list of rows has no closing ']'. Is the file cut short?")
    for line, value in _json_values(file, text, 0, 1):
        if not isinstance(value, dict) or not value:
            yield line, value
        elif key := _key_of_rows(value, wanted):
            lines = _lines_under(file, text, key) or repeat(line)
            yield from ((line, row) for row, line in zip(value[key], lines, strict=False))
        else:
            yield from ((line, row) for row in _rows_of_columns(value) or [value])


def _whole_text(file: TextFile) -> str:
    fix = "Save it as JSON Lines, with an object on each line."
    sizes = accumulate(map(len, file.pieces()))
    if any(size > MAX_DOCUMENT_CHARACTERS for size in sizes):
        limit = f"the limit of {MAX_DOCUMENT_CHARACTERS:,} characters"
        raise DataError(f"{file.path} is one JSON document over {limit}. {fix}")
    try:
        return "".join(file.pieces()).rstrip()
    except MemoryError:
        raise DataError(f"{file.path} is one JSON document, which doesn't fit in memory. {fix}") from None


def _key_of_rows(value: dict[str, Any], wanted: Sequence[str]) -> str | None:
    """The key in `{"data": [...]}`, unless the object is a row itself."""
    lists = {key: cell for key, cell in value.items() if isinstance(cell, list) and cell}
    keys = [key for key, cell in lists.items() if isinstance(cell[0], dict)]
    return keys[0] if len(keys) == 1 and not count_wanted(wanted, value) else None


def _lines_under(file: TextFile, text: str, key: str) -> Iterator[int] | None:
    """The line of each row in the list under `key`, or None if the key appears more than once."""
    openings = list(re.finditer(rf'"{re.escape(key)}"\s*:\s*\[', text))
    if len(openings) != 1:
        return None
    return (line for line, _ in _json_values(file, text, openings[0].end(), 1))


def _rows_of_columns(value: dict[str, Any]) -> list[dict[str, Any]]:
    """The rows of `{"column": {"0": ...}}`, which is how pandas writes a table."""
    first = next(iter(value.values()))
    if all(isinstance(column, dict) and column.keys() == first.keys() for column in value.values()):
        return [{name: column[index] for name, column in value.items()} for index in first]
    return []


def _json_values(file: TextFile, text: str, position: int, line: int) -> Iterator[tuple[int, Any]]:
    """Yield each JSON value from `position` on, with its line number. `text` starts on line `line`."""
    first_line, counted = line, 0
    while (start := _GAP.match(text, position).end()) < len(text):  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, position = _DECODER.raw_decode(text, start)
            brackets = text.count("[", start, position) + text.count("{", start, position)
            too_deep = brackets > MAX_NESTING and _is_too_deep(value)
        except json.JSONDecodeError as error:
            cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
            bad_line = first_line + error.lineno - 1
            raise file.error(bad_line, f"it isn't JSON ({cause}). Fix or remove it.") from None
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
