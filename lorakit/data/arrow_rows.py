"""Rows from what is stored by column: Parquet, a `datasets.Dataset` or a DataFrame."""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from lorakit.data.text_file import MAX_LINE_CHARACTERS, check_unpacked
from lorakit.errors import DataError
from lorakit.tasks.columns import UNREAD, ClassName, Row, Wanted, class_names


def parquet_rows(path: Path, wanted: Wanted) -> Iterator[Row]:
    try:
        import pyarrow.parquet
    except ImportError:
        raise DataError(f"reading {path} needs pyarrow. Install it with `pip install pyarrow`.") from None
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            schema = file.schema_arrow
            keys = wanted.keys_among(schema.names, str(path))
            _check_sizes(path, file.metadata, keys)
            batches = file.iter_batches(batch_size=64, columns=keys)
            rows = (row for batch in batches for row in batch.to_pylist())
            yield from _rows(rows, schema, keys, wanted.label_keys_among(schema.names, str(path)))
    except pyarrow.ArrowException as error:
        raise DataError(f"can't read {path} as Parquet: {error} Export it again.") from error


def dataset_rows(dataset: Any, wanted: Wanted, name: str) -> Iterator[Row]:
    keys = wanted.keys_among(dataset.column_names, name)
    rows = dataset.select_columns(keys).with_format(None)  # it decodes every column that it keeps
    return _rows(
        rows, dataset.features.arrow_schema, keys, wanted.label_keys_among(dataset.column_names, name)
    )


def frame_rows(frame: Any, wanted: Wanted, name: str) -> Iterator[Row]:
    keys = wanted.keys_among(frame.columns, name)
    keys += [key for key in frame.columns if key not in keys and wanted.accounts_for_others]
    frame = frame.loc[:, ~frame.columns.duplicated()][list(dict.fromkeys(keys))]
    cells = frame.astype(object).where(frame.notna(), None)
    for index, row in enumerate(cells.itertuples(index=False, name=None)):
        # Lists that came from Arrow are arrays of objects.
        read = (
            _with_integers(_unpadded(cell)) if isinstance(cell, np.ndarray) and cell.dtype == object else cell
            for cell in row
        )
        yield Row(index, dict(zip(frame.columns, read, strict=True)))


def _rows(rows: Iterable[dict[str, Any]], schema: Any, keys: list[str], labels: list[str]) -> Iterator[Row]:
    unread = {name: UNREAD for name in schema.names if name not in keys}
    named = {key: names for key in labels if (names := _class_names(schema, key))}
    for index, row in enumerate(rows):
        cells = {key: _unpadded(cell) for key, cell in row.items()}
        yield Row(index, cells | {key: _named(cells[key], names) for key, names in named.items()} | unread)


def _unpadded(value: Any, depth: int = 0) -> Any:
    """Without the null fields that Arrow gives each dict for the keys of all the others.

    A cell's own dicts keep theirs, since a message's null content is a content.
    """
    if isinstance(value, dict):
        return {
            key: _unpadded(inner, depth + 1) for key, inner in value.items() if inner is not None or not depth
        }
    return [_unpadded(inner, depth) for inner in value] if isinstance(value, list | np.ndarray) else value


def _with_integers(value: Any) -> Any:
    """pandas turns a field's integers into floats if another dict lacks that field."""
    if isinstance(value, dict):
        return {key: _with_integers(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(_with_integers, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _class_names(schema: Any, key: str) -> dict[int, ClassName]:
    """The names of a `ClassLabel` column, or of a list of them, as `datasets` keeps them in a schema."""
    try:
        feature = json.loads(schema.metadata[b"huggingface"])["info"]["features"][key]
        feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        return class_names([str(name) for name in feature["names"]])
    except (TypeError, KeyError, ValueError, AttributeError):
        return {}


def _named(cell: Any, names: Mapping[int, ClassName]) -> Any:
    if isinstance(cell, list):
        return [_named(each, names) for each in cell]
    return None if cell == -1 else names.get(cell, cell)  # -1 is a test set's unknown label


def _check_sizes(path: Path, metadata: Any, keys: list[str]) -> None:
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        for column in map(group.column, range(group.num_columns)):
            if not any(f"{column.path_in_schema}.".startswith(f"{key}.") for key in keys):
                continue
            check_unpacked(path, column.total_uncompressed_size, column.total_compressed_size)
            if column.total_uncompressed_size > 4 * MAX_LINE_CHARACTERS * max(group.num_rows, 1):
                raise DataError(
                    f"{path} has a row over the limit of {MAX_LINE_CHARACTERS:,} characters. Split it."
                )
