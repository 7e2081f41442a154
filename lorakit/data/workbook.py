"""Rows from an Excel workbook: those of the first sheet that has the columns wanted."""

import datetime
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

from lorakit.data.delimited import HEADER_WITHIN_LINES, column_positions
from lorakit.data.packed import check_unpacked
from lorakit.errors import DataError, some
from lorakit.tasks.columns import Row, plain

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
