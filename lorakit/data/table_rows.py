"""Rows from the tables that a library decodes: Parquet, Excel, a `datasets.Dataset` and a DataFrame."""

import datetime
import json
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from lorakit.data.text_file import MAX_LINE_CHARACTERS, check_unpacked
from lorakit.data.text_rows import MAX_HEADER_LINE, column_positions, count_wanted
from lorakit.errors import DataError, some
from lorakit.tasks.columns import UNREAD, ClassName, RequiredColumns, Row, class_names

#: A workbook stores all its cells' text in one table, which is read into memory whole.
MAX_TEXT_BYTES = 256_000_000

_MAX_SHEET_ROWS = 1 << 20  # This is Excel's own limit.

_WORKBOOK_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, LookupError, SyntaxError, TypeError, ValueError)


def parquet_rows(path: Path, columns: RequiredColumns) -> Iterator[Row]:
    try:
        import pyarrow.parquet
    except ImportError:
        raise DataError(f"reading {path} needs pyarrow. Install it with `pip install pyarrow`.") from None
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            schema = file.schema_arrow
            keys = columns.keys_among(schema.names, str(path))
            _check_parquet_size(path, file.metadata, keys)
            batches = file.iter_batches(batch_size=64, columns=keys)
            rows = (row for batch in batches for row in batch.to_pylist())
            yield from _arrow_rows(rows, schema, keys, columns.label_keys_among(schema.names, str(path)))
    except pyarrow.ArrowException as error:
        raise DataError(f"can't read {path} as Parquet: {error} Export it again.") from error


def workbook_rows(path: Path, wanted: Sequence[str], note: Callable[[str], None]) -> Iterator[Row]:
    """Read the first sheet of an Excel workbook that has the wanted columns."""
    try:
        import openpyxl
    except ImportError:
        raise DataError(f"reading {path} needs openpyxl. Install it with `pip install openpyxl`.") from None
    try:
        _check_workbook_size(path)
        with path.open("rb") as stream:
            with warnings.catch_warnings():  # openpyxl warns about styles and other parts that hold no cells.
                warnings.simplefilter("ignore")
                book = openpyxl.load_workbook(stream, read_only=True, data_only=True, keep_links=False)
            with closing(book):
                yield from _sheet_rows(path, book.worksheets, wanted, note)
    except DataError:
        raise
    except _WORKBOOK_ERRORS as error:
        raise DataError(
            f"can't read {path} as a workbook: {error}. Save it again as .xlsx, with no password."
        ) from error


def dataset_rows(dataset: Any, columns: RequiredColumns, name: str) -> Iterator[Row]:
    keys = columns.keys_among(dataset.column_names, name)
    # A dataset decodes every column that it has, so drop the others first.
    rows = dataset.select_columns(keys).with_format(None)
    for key in keys:
        if type(feature := rows.features[key]).__name__ == "Audio":  # Decoding it would need torchcodec.
            rows = rows.cast_column(key, type(feature)(decode=False))
    labels = columns.label_keys_among(dataset.column_names, name)
    return _arrow_rows(rows, dataset.features.arrow_schema, keys, labels)


def frame_rows(frame: Any, columns: RequiredColumns, name: str) -> Iterator[Row]:
    keys = columns.keys_among(frame.columns, name)
    keys += [key for key in frame.columns if key not in keys and columns.accounts_for_others]
    frame = frame.loc[:, ~frame.columns.duplicated()][list(dict.fromkeys(keys))]
    cells = frame.astype(object).where(frame.notna(), None)
    for index, row in enumerate(cells.itertuples(index=False, name=None)):
        yield Row(index, dict(zip(frame.columns, map(_frame_cell, row), strict=True)))


def _frame_cell(cell: Any) -> Any:
    is_arrow_list = isinstance(cell, np.ndarray) and cell.dtype == object
    return _with_integers(_without_null_fields(cell)) if is_arrow_list else cell


def _arrow_rows(rows: Iterable[Any], schema: Any, keys: list[str], labels: list[str]) -> Iterator[Row]:
    unread = {name: UNREAD for name in schema.names if name not in keys}
    classes = {key: names for key in labels if (names := _class_names(schema, key))}
    for index, row in enumerate(rows):
        cells = {key: _without_null_fields(cell) for key, cell in row.items()}
        cells |= {key: _with_class_names(cells[key], names) for key, names in classes.items()}
        yield Row(index, cells | unread)


def _without_null_fields(value: Any, depth: int = 0) -> Any:
    """Drop the null fields that Arrow adds to each dict for the keys of all the other dicts.

    A cell's outermost dicts keep theirs, because a message's content can really be null.
    """
    if isinstance(value, dict):
        kept = {key: inner for key, inner in value.items() if inner is not None or not depth}
        return {key: _without_null_fields(inner, depth + 1) for key, inner in kept.items()}
    if isinstance(value, list | np.ndarray):
        return [_without_null_fields(inner, depth) for inner in value]
    return value


def _with_integers(value: Any) -> Any:
    """Restore integers, which pandas turns into floats if another dict lacks the same field."""
    if isinstance(value, dict):
        return {key: _with_integers(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(_with_integers, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _class_names(schema: Any, key: str) -> dict[int, ClassName]:
    """The class names of a `ClassLabel` column, or a list of them, from `datasets`' schema metadata."""
    try:
        feature = json.loads(schema.metadata[b"huggingface"])["info"]["features"][key]
        feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        return class_names([str(name) for name in feature["names"]])
    except (TypeError, KeyError, ValueError, AttributeError):
        return {}


def _with_class_names(cell: Any, names: Mapping[int, ClassName]) -> Any:
    if isinstance(cell, list):
        return [_with_class_names(each, names) for each in cell]
    return None if cell == -1 else names.get(cell, cell)  # Test sets use -1 for an unknown label.


def _check_parquet_size(path: Path, metadata: Any, keys: list[str]) -> None:
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        for column in map(group.column, range(group.num_columns)):
            if not any(f"{column.path_in_schema}.".startswith(f"{key}.") for key in keys):
                continue
            check_unpacked(path, column.total_uncompressed_size, column.total_compressed_size)
            if column.total_uncompressed_size > 4 * MAX_LINE_CHARACTERS * max(group.num_rows, 1):
                raise DataError(
                    f"{path} has a row over the limit of {MAX_LINE_CHARACTERS:,} characters. Split it."
                )


def _check_workbook_size(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:  # zipfile never unpacks more than a part's stated size.
        parts = archive.infolist()
    check_unpacked(path, sum(part.file_size for part in parts), path.stat().st_size)
    if sum(part.file_size for part in parts if "/worksheets/" not in part.filename) > MAX_TEXT_BYTES:
        raise DataError(f"{path} has over the limit of {MAX_TEXT_BYTES // 10**6} MB of text. Save it as CSV.")


def _sheet_rows(
    path: Path, sheets: list[Any], wanted: Sequence[str], note: Callable[[str], None]
) -> Iterator[Row]:
    candidates = [
        (sheet, number, [str(cell) for cell in cells])
        for sheet in sorted(sheets, key=lambda sheet: sheet.sheet_state != "visible")
        for number, cells in islice(_sheet_cells(sheet), MAX_HEADER_LINE)
        if any(cell != "" for cell in cells)
    ]
    if not candidates:
        raise DataError(f"{path} has no header in its first {MAX_HEADER_LINE} rows, and so no rows.")

    def header_score(names: list[str]) -> tuple[int, bool]:
        # A row with one cell is a title if there is a wider row below it.
        found = count_wanted(wanted, names)
        return found, found < max(len(wanted), 1) and sum(map(bool, names)) > 1

    sheet, header, names = max(candidates, key=lambda candidate: header_score(candidate[2]))
    positions = column_positions(wanted, names, f"{path}, sheet {sheet.title!r}, row {header}")
    if others := dict.fromkeys(repr(other.title) for other, _, _ in candidates if other is not sheet):
        note(f"is read from its sheet {sheet.title!r}, and not from {some(others)}.")
    blank: list[int] = []
    for number, cells in islice(_sheet_cells(sheet), header, _MAX_SHEET_ROWS):
        if not any(str(cell).strip() for cell in cells) or cells == names:
            blank.append(number)  # Formatting alone creates rows, so blank ones at the end don't count.
            continue
        yield from (Row(each, {}) for each in blank)
        blank.clear()
        yield Row(number, {name: cells[at] if at < len(cells) else "" for name, at in positions.items()})


def _sheet_cells(sheet: Any) -> Iterator[tuple[int, list[Any]]]:
    sheet.reset_dimensions()  # Some programs write the wrong size.
    for number, row in enumerate(sheet.iter_rows(values_only=True), 1):
        yield number, list(map(_cell_value, row))


def _cell_value(cell: Any) -> Any:
    if isinstance(cell, str):
        return cell.replace("_x000D_", "\r").replace("\r\n", "\n")
    if isinstance(cell, datetime.datetime) and cell.time() == datetime.time():
        return cell.date().isoformat()
    return "" if cell is None else cell
