"""CSV and TSV as spreadsheets and people write them. Every cell is text.

Rows from an Excel workbook: those of the first sheet that has the columns wanted.
"""

import csv
import datetime
import re
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from lorakit.data.text_file import MAX_LINE_CHARACTERS, TextFile, check_unpacked
from lorakit.errors import DataError, some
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


#: A workbook keeps its cells' texts in one table, which is read whole.
MAX_TEXT_BYTES = 256_000_000
_MAX_ROWS = 1 << 20  # Excel's own limit
_BROKEN = (zipfile.BadZipFile, zlib.error, EOFError, KeyError, IndexError, SyntaxError, TypeError, ValueError)


def workbook_rows(path: Path, wanted: Sequence[str], note: Callable[[str], None]) -> Iterator[Row]:
    try:
        import openpyxl
    except ImportError:
        raise DataError(f"reading {path} needs openpyxl. Install it with `pip install openpyxl`.") from None
    try:
        _check_size(path)
        with path.open("rb") as stream:
            with warnings.catch_warnings():  # about styles and other parts that hold no cells
                warnings.simplefilter("ignore")
                book = openpyxl.load_workbook(stream, read_only=True, data_only=True, keep_links=False)
            with closing(book):
                yield from _rows(path, book.worksheets, wanted, note)
    except DataError:
        raise
    except _BROKEN as error:
        raise DataError(
            f"can't read {path} as a workbook: {error}. Save it again as .xlsx, with no password."
        ) from error


def _check_size(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:  # which never unpacks more of a part than its stated size
        parts = archive.infolist()
    check_unpacked(path, sum(part.file_size for part in parts), path.stat().st_size)
    if sum(part.file_size for part in parts if "/worksheets/" not in part.filename) > MAX_TEXT_BYTES:
        raise DataError(
            f"{path} holds over the limit of {MAX_TEXT_BYTES // 10**6} MB of text. Save it as CSV."
        )


def _rows(path: Path, sheets: list[Any], wanted: Sequence[str], note: Callable[[str], None]) -> Iterator[Row]:
    tops = [
        (sheet, number, [str(cell) for cell in cells])
        for sheet in sorted(sheets, key=lambda sheet: sheet.sheet_state != "visible")
        for number, cells in islice(_cells(sheet), HEADER_WITHIN_LINES)
        if any(cell != "" for cell in cells)
    ]
    if not tops:
        raise DataError(f"{path} has no header in its first {HEADER_WITHIN_LINES} rows, and so no rows.")

    def fit(top: tuple[Any, int, list[str]]) -> tuple[int, bool]:
        # A row of one cell is a title if a wider one lies under it.
        named = {plain(name) for name in wanted} & {plain(name) for name in top[2]}
        return len(named), len(named) < max(len(wanted), 1) and sum(map(bool, top[2])) > 1

    sheet, header, names = max(tops, key=fit)
    positions = column_positions(wanted, names, f"{path}, sheet {sheet.title!r}, row {header}")
    if others := list(dict.fromkeys(repr(top[0].title) for top in tops if top[0] is not sheet)):
        note(f"is read from its sheet {sheet.title!r}, and not from {some(others)}.")
    blank: list[int] = []
    for number, cells in islice(_cells(sheet), header, _MAX_ROWS):
        if not any(str(cell).strip() for cell in cells) or cells == names:
            blank.append(number)  # formatting alone makes rows, so those at the end don't count
            continue
        yield from (Row(each, {}) for each in blank)
        blank.clear()
        yield Row(number, {name: cells[at] if at < len(cells) else "" for name, at in positions.items()})


def _cells(sheet: Any) -> Iterator[tuple[int, list[Any]]]:
    sheet.reset_dimensions()  # some programs state a wrong size
    for number, row in enumerate(sheet.iter_rows(values_only=True), 1):
        yield number, list(map(_value, row))


def _value(cell: Any) -> Any:
    if isinstance(cell, str):
        return cell.replace("_x000D_", "\r").replace("\r\n", "\n")
    if isinstance(cell, datetime.datetime) and cell.time() == datetime.time():
        return cell.date().isoformat()
    return "" if cell is None else cell
