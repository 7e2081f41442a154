"""JSON and JSON Lines, told apart by their content and not by the file's name."""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import accumulate, islice, pairwise, repeat
from typing import Any

from lorakit.data.text_file import TextFile
from lorakit.errors import DataError
from lorakit.tasks.chat.messages import MAX_NESTING
from lorakit.tasks.columns import Decimal, Row, plain

#: A list of rows, unlike JSON Lines, is held whole.
MAX_DOCUMENT_CHARACTERS = 1_000_000_000
_LINES_TO_TELL, _END_CHARACTERS = 8, 1000
_DECODER = json.JSONDecoder(parse_float=Decimal, strict=False)
_GAP = re.compile(r"[\s,]*")


def read_json_rows(file: TextFile, wanted: Sequence[str]) -> Iterator[Row]:
    """Objects one to a line, one after another, in a list, or in a list under a key."""
    values = _values_by_line(file) if _is_json_lines(file) else _document(file, wanted)
    for line, value in values:
        if not isinstance(value, dict | None):
            kind = type(value).__name__
            raise file.error(line, f'a row is a {kind}. Make each row an object, such as {{"text": "..."}}.')
        yield Row(line, value or {})


def _is_json_lines(file: TextFile) -> bool:
    """Whether an object stands alone on one of its first lines, and isn't the last of a list.

    So a bad first line doesn't make a file of many lines be read whole.
    """
    lines = (line for line in _ends_of_lines(file) if line.strip())
    first = [(line[0], line.strip()[0], line.strip()[-1]) for line in islice(lines, _LINES_TO_TELL)]
    if len(first) > 1 and first[0][1] + first[0][2] in ("{}", "[]") and first[1][1] in "{[":
        return True
    is_whole = [start + end == "{}" for start, _, end in first]
    return any(one and other for one, other in pairwise(is_whole))


def _ends_of_lines(file: TextFile) -> Iterator[str]:
    """Each line, without the middle of a very long one."""
    line = ""
    for piece in file.pieces():
        line = line[:_END_CHARACTERS] + piece[:_END_CHARACTERS] + piece[-_END_CHARACTERS:]
        if piece.endswith("\n"):
            yield line
            line = ""
    yield line


def _values_by_line(file: TextFile) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(file.lines(), 1):
        yield from _values(file, line.rstrip(), 0, number)


def _document(file: TextFile, wanted: Sequence[str]) -> Iterator[tuple[int, Any]]:
    text = _whole_text(file)
    if opening := re.match(r"\s*\[", text):
        if text.endswith("]"):
            yield from _values(file, text[:-1], opening.end(), 1)
            return
        raise file.error(text.count("\n") + 1, "the list of rows has no closing ']'. Is the file cut short?")
    for line, value in _values(file, text, 0, 1):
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
        raise DataError(
            f"{file.path} is one JSON text over the limit of {MAX_DOCUMENT_CHARACTERS:,} characters. {fix}"
        )
    try:
        return "".join(file.pieces()).rstrip()
    except MemoryError:
        raise DataError(f"{file.path} is one JSON text, which doesn't fit in memory. {fix}") from None


def _key_of_rows(value: dict[str, Any], wanted: Sequence[str]) -> str | None:
    """The key in `{"data": [...]}`, unless the object is a row itself."""
    keys = [
        key for key, cell in value.items() if isinstance(cell, list) and cell and isinstance(cell[0], dict)
    ]
    is_row = {plain(name) for name in wanted} & {plain(name) for name in value}
    return keys[0] if len(keys) == 1 and not is_row else None


def _lines_under(file: TextFile, text: str, key: str) -> Iterator[int] | None:
    openings = list(re.finditer(rf'"{re.escape(key)}"\s*:\s*\[', text))
    return (line for line, _ in _values(file, text, openings[0].end(), 1)) if len(openings) == 1 else None


def _rows_of_columns(value: dict[str, Any]) -> list[dict[str, Any]]:
    """The rows in `{"column": {"0": ...}}`, as pandas writes a table."""
    first = next(iter(value.values()))
    if all(isinstance(column, dict) and column.keys() == first.keys() for column in value.values()):
        return [{name: column[index] for name, column in value.items()} for index in first]
    return []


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
