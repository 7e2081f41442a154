"""CSV and TSV as spreadsheets and people write them. Every cell is text."""

import csv
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

from lorakit.data.text_file import MAX_LINE_CHARACTERS, TextFile
from lorakit.errors import DataError
from lorakit.tasks.columns import Row, find_column, plain

HEADER_WITHIN_LINES = 50
_NO_DELIMITER = "\x1f"


class _Header(NamedTuple):
    line: int
    names: list[str]
    delimiter: str

    @property
    def width(self) -> int:
        """Its cells, less the empty ones at the end."""
        return max((index for index, name in enumerate(self.names, 1) if name.strip()), default=0)


def read_delimited(
    file: TextFile, wanted: Sequence[str], delimiter: str | None, quoted: bool | None
) -> Iterator[Row]:
    """The rows under the first line that names the columns wanted."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    header = _find_header(file, wanted, delimiter)
    names, width, place = header.names, header.width, f"{file.path}, line {header.line}"
    positions = column_positions(wanted, names, place)
    if quoted is None:
        quoted = header.delimiter != "\t" or _tabs_are_quoted(file, header)
    for line, cells in _records(file, header, quoted):
        if not any(cell.strip() for cell in cells) or (width > 1 and cells == names):
            yield Row(line, {})  # joined files repeat their header
        elif len(cells) < width or any(cell.strip() for cell in cells[width:]):
            raise file.error(
                line,
                f"the header has {width} columns and this row has {len(cells)}. Give each row a cell per "
                f"column, and put a cell that holds {header.delimiter!r} or a line break in double quotes.",
            )
        else:
            yield Row(line, {column: cells[position] for column, position in positions.items()})


def column_positions(wanted: Sequence[str], names: list[str], place: str) -> dict[str, int]:
    """Where each column is in a header: those `wanted` by the names given, the others by their own."""
    found = {column: names.index(find_column(column, names, place)) for column in wanted}
    others = {name.strip(): at for at, name in enumerate(names) if name.strip() and at not in found.values()}
    if not wanted:
        return {name: names.index(find_column(name, names, place)) for name in others}
    return found | {name: at for name, at in others.items() if name not in found}


def _find_header(file: TextFile, wanted: Sequence[str], delimiter: str | None) -> _Header:
    candidates = []
    for number, line in enumerate(islice(file.lines(), HEADER_WITHIN_LINES), 1):
        if hint := re.fullmatch(r'"?sep=(.)"?[,;\t ]*\n?', line, re.IGNORECASE):
            delimiter = delimiter or hint[1]
        elif line.strip(",;| \t\n"):
            for mark in delimiter or ",;\t|":
                names = next(csv.reader([line], delimiter=mark, skipinitialspace=mark != " "))
                # With a single column, a comma in a row is part of its text.
                candidates.append(_Header(number, names, mark if len(names) > 1 else _NO_DELIMITER))
    if not candidates:
        raise DataError(
            f"{file.path} has no header in its first {HEADER_WITHIN_LINES} lines, and so no rows."
        )

    def named(header: _Header) -> int:
        return len({plain(name) for name in wanted} & {plain(name) for name in header.names})

    most = max(map(named, candidates))
    best = sorted((h for h in candidates if named(h) == most), key=lambda h: (h.line, -h.width))
    # A line of one cell is a title if a wider table lies under it.
    wide = next((header for header in best if header.width > 1), best[0])
    return wide if wide is best[0] or _count_rows(file, wide, quoted=True) else best[0]


def _records(file: TextFile, header: _Header, quoted: bool) -> Iterator[tuple[int, list[str]]]:
    lines = islice(file.lines(), header.line - 1, None)
    spaced = next(lines).count(header.delimiter + " ") >= max(len(header.names) - 1, 1)
    dialect: dict[str, Any] = {"quoting": csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE}
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=spaced, strict=True, **dialect)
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
    """How many rows there are, or None if they don't all have the header's cells."""
    try:
        widths = [len(cells) for _, cells in _records(file, header, quoted) if "".join(cells).strip()]
    except DataError:
        return None
    return len(widths) if set(widths) <= {len(header.names)} else None


def _tabs_are_quoted(file: TextFile, header: _Header) -> bool:
    """Spreadsheets quote the cells of a TSV file, and most programs don't."""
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
