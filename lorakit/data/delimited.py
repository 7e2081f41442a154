"""CSV and TSV as spreadsheets and people write them. Every cell is text.

Rows from an Excel workbook: those of the first sheet that has the columns wanted.
"""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

from lorakit.data.text_file import MAX_LINE_CHARACTERS, TextFile
from lorakit.errors import DataError
from lorakit.tasks.columns import Row, find_column, plain

MAX_HEADER_LINE = 50
_NO_DELIMITER = "\x1f"


class _Header(NamedTuple):
    line: int
    names: list[str]
    delimiter: str

    @property
    def width(self) -> int:
        """The number of columns, without empty ones at the end."""
        return max((index for index, name in enumerate(self.names, 1) if name.strip()), default=0)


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
