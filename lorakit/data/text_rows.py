"""Parse the rows of a text file: CSV, TSV, JSON, JSON Lines, or one row for each line.

The parsers accept these formats as spreadsheets and people write them, and each error names its line.
"""

import csv
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, islice, pairwise, repeat
from typing import Any, NamedTuple

from lorakit.data.text_file import MAX_LINE_CHARACTERS, TextFile
from lorakit.errors import DataError
from lorakit.tasks.chat.messages import MAX_NESTING
from lorakit.tasks.columns import Decimal, Row, find_column, plain

MAX_HEADER_LINE = 50
_NO_DELIMITER = "\x1f"

#: Unlike JSON Lines, a JSON document has to be held in memory whole.
MAX_DOCUMENT_CHARACTERS = 1_000_000_000
_LINES_TO_SNIFF, _END_CHARACTERS = 8, 1000
_DECODER = json.JSONDecoder(parse_float=Decimal, strict=False)
_GAP = re.compile(r"[\s,]*")


def line_rows(file: TextFile, column: str) -> Iterator[Row]:
    """Read each line that isn't blank as a row with one column."""
    lines = enumerate(file.lines(), 1)
    return (Row(number, {column: line.rstrip("\n")}) for number, line in lines if line.strip())


def delimited_rows(
    file: TextFile, wanted: Sequence[str], delimiter: str | None, quoted: bool | None
) -> Iterator[Row]:
    """Read CSV or TSV as text, from below the first line that names the wanted columns."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    header = _find_header(file, wanted, delimiter)
    names, width, place = header.names, header.width, f"{file.path}, line {header.line}"
    positions = column_positions(wanted, names, place)
    if quoted is None:
        quoted = header.delimiter != "\t" or _tabs_are_quoted(file, header)
    for line, cells in _records(file, header, quoted):
        if not any(cell.strip() for cell in cells) or (width > 1 and cells == names):
            yield Row(line, {})  # Concatenated files repeat their header.
        elif len(cells) < width or any(cell.strip() for cell in cells[width:]):
            raise file.error(
                line,
                f"the header has {width} columns and this row has {len(cells)}. Give each row a cell per "
                f"column, and put a cell that holds {header.delimiter!r} or a line break in double quotes.",
            )
        else:
            yield Row(line, {column: cells[position] for column, position in positions.items()})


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


def column_positions(wanted: Sequence[str], names: list[str], place: str) -> dict[str, int]:
    """Each column's position in a header. A wanted column goes by the name that the user gave it."""
    found = {column: names.index(find_column(column, names, place)) for column in wanted}
    others = {name.strip(): at for at, name in enumerate(names) if name.strip() and at not in found.values()}
    if not wanted:
        return {name: names.index(find_column(name, names, place)) for name in others}
    return found | {name: at for name, at in others.items() if name not in found}


def count_wanted(wanted: Sequence[str], names: Iterable[Any]) -> int:
    """How many of the wanted columns are among `names`."""
    return len(set(map(plain, wanted)) & set(map(plain, names)))


class _Header(NamedTuple):
    line: int
    names: list[str]
    delimiter: str

    @property
    def width(self) -> int:
        """The number of columns, without empty ones at the end."""
        return max((index for index, name in enumerate(self.names, 1) if name.strip()), default=0)


def _find_header(file: TextFile, wanted: Sequence[str], delimiter: str | None) -> _Header:
    candidates = []
    for number, line in enumerate(islice(file.lines(), MAX_HEADER_LINE), 1):
        if hint := re.fullmatch(r'"?sep=(.)"?[,;\t ]*\n?', line, re.IGNORECASE):
            delimiter = delimiter or hint[1]
        elif line.strip(",;| \t\n"):
            for mark in delimiter or ",;\t|":
                names = next(csv.reader([line], delimiter=mark, skipinitialspace=mark != " "))
                # With a single column, a comma in a row is part of its text.
                candidates.append(_Header(number, names, mark if len(names) > 1 else _NO_DELIMITER))
    if not candidates:
        raise DataError(f"{file.path} has no header in its first {MAX_HEADER_LINE} lines, and so no rows.")

    most = max(count_wanted(wanted, header.names) for header in candidates)
    best = [header for header in candidates if count_wanted(wanted, header.names) == most]
    best.sort(key=lambda header: (header.line, -header.width))
    # A line with one cell is a title if there is a wider table below it.
    wide = next((header for header in best if header.width > 1), best[0])
    return wide if wide is best[0] or _count_rows(file, wide, quoted=True) else best[0]


def _records(file: TextFile, header: _Header, quoted: bool) -> Iterator[tuple[int, list[str]]]:
    lines = islice(file.lines(), header.line - 1, None)
    spaced = next(lines).count(header.delimiter + " ") >= max(len(header.names) - 1, 1)
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader = csv.reader(
        lines, delimiter=header.delimiter, skipinitialspace=spaced, strict=True, quoting=quoting
    )
    line = header.line + 1
    try:
        for cells in reader:
            if cells:
                yield line, cells
            line = header.line + reader.line_num + 1
    except csv.Error as error:
        raise file.error(
            line,
            f"a quote that opens a cell isn't closed at the cell's end ({error}). Double the quotes inside a "
            "quoted cell, or pass Data(quoted=False) if this file never quotes its cells.",
        ) from None


def _count_rows(file: TextFile, header: _Header, *, quoted: bool) -> int | None:
    """The number of rows, or None if any has a different number of cells than the header."""
    try:
        widths = [len(cells) for _, cells in _records(file, header, quoted) if "".join(cells).strip()]
    except DataError:
        return None
    return len(widths) if set(widths) <= {len(header.names)} else None


def _tabs_are_quoted(file: TextFile, header: _Header) -> bool:
    """Whether a TSV file quotes its cells. Spreadsheets do, but most programs don't."""
    if not any('"' in line for line in file.lines()):
        return True
    with_quotes, without = (_count_rows(file, header, quoted=quoted) for quoted in (True, False))
    if with_quotes is not None and without is not None and with_quotes != without:
        spanning = (line for line, cells in _records(file, header, True) if "\n" in "".join(cells))
        raise file.error(
            next(spanning, header.line),
            "a quote here may open a cell of several lines, or be part of the text. "
            "Say which with Data(quoted=True) or Data(quoted=False).",
        )
    return with_quotes is not None or without is None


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
