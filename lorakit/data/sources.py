"""Rows from a file, a list, a DataFrame or a `datasets.Dataset`, with the columns that the user named."""

import hashlib
import json
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from lorakit.data.delimited import read_delimited
from lorakit.data.json_rows import read_json_rows
from lorakit.data.text_file import TextFile
from lorakit.errors import DataError, nearest
from lorakit.files import sha256
from lorakit.tasks.columns import Row, find_column, plain

_SUFFIXES = (".csv", ".tsv", ".tab", ".json", ".jsonl", ".ndjson", ".parquet", ".txt", ".text", ".md")


def is_file(source: Any) -> bool:
    return isinstance(source, str | os.PathLike)


def is_frame(source: Any) -> bool:
    return "pandas" in sys.modules and isinstance(source, sys.modules["pandas"].DataFrame)


@dataclass(frozen=True, eq=False)
class Source:
    """Something that holds rows. `columns` maps each one wanted to what reads its cells; none means all."""

    origin: Any
    columns: Mapping[str, Callable[[Any], Any]]
    title: str = "the data"
    encoding: str | None = None
    delimiter: str | None = None
    quoted: bool | None = None

    @property
    def name(self) -> str:
        return os.fspath(self.origin) if is_file(self.origin) else self.title

    @property
    def unit(self) -> str:
        """What a row's number counts."""
        return "line" if is_file(self.origin) and not self.name.lower().endswith(".parquet") else "row"

    def place(self, number: int) -> str:
        return f"{self.name}, {self.unit} {number}"

    def __iter__(self) -> Iterator[Row]:
        try:
            for row in self._file_rows() if is_file(self.origin) else self._memory_rows():
                yield self._select(row) if self.columns and row.cells else row
        except OSError as error:
            raise DataError(f"can't read {self.name}: {error.strerror or error}.") from error

    def digest(self) -> str:
        """Changes whenever the rows might."""
        if not is_file(self.origin):
            digest = hashlib.sha256()
            for row in self:
                digest.update(json.dumps(row, default=str).encode())
            return digest.hexdigest()
        path = self._path()
        status = path.stat()
        # A small file can be written twice within one tick of the clock, and is cheap to read again.
        hash_file = _hash_file if status.st_size > 1 << 24 else _hash_file.__wrapped__
        content = hash_file(path, (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
        return repr((content, path.suffix.lower(), self.encoding, self.delimiter, self.quoted))

    def _select(self, row: Row) -> Row:
        cells = {}
        for column, read in self.columns.items():
            key = column if column in row.cells else find_column(column, row.cells, self.place(row.number))
            try:
                cells[column] = read(row.cells[key])
            except DataError as error:
                raise DataError(f"{self.place(row.number)}, column {column!r}: {error}") from None
        return Row(row.number, cells)

    def _path(self) -> Path:
        path = Path(os.path.expanduser(self.origin))
        if os.path.isdir(path):
            raise DataError(f"{path} is a folder. Name one file in it.")
        if not os.path.isfile(path):
            beside = (
                os.listdir(path.parent) if os.access(path.parent, os.R_OK) and path.parent.is_dir() else []
            )
            raise DataError(f"there is no file {path.absolute()}. Nearest: {nearest(path.name, beside)}.")
        if not os.access(path, os.R_OK):
            raise DataError(f"can't read {path}: permission denied.")
        if path.suffix.lower() not in _SUFFIXES and not self.delimiter:
            raise DataError(
                f"can't tell the format of {path} from its name. Save it as one of {', '.join(_SUFFIXES)}, "
                "or pass a DataFrame."
            )
        return path

    def _file_rows(self) -> Iterator[Row]:
        path, wanted = self._path(), list(self.columns)
        file, suffix = TextFile(path, self.encoding), path.suffix.lower()
        if suffix == ".parquet":
            return _parquet_rows(path, wanted)
        if suffix in (".json", ".jsonl", ".ndjson"):
            return read_json_rows(file, wanted)
        if suffix in (".txt", ".text", ".md") and len(wanted) < 2 and not self.delimiter:
            column, top = wanted[0] if wanted else "text", next(file.lines(), "")
            # Excel's "Unicode text" is a table in a .txt file.
            if "\t" not in top or plain(column) not in map(plain, top.split("\t")):
                lines = enumerate(file.lines(), 1)
                return (Row(number, {column: line.rstrip("\n")}) for number, line in lines if line.strip())
        return read_delimited(file, wanted, self.delimiter, self.quoted)

    def _memory_rows(self) -> Iterator[Row]:
        rows = self.origin
        if is_frame(rows):
            names = [find_column(name, rows.columns, self.name) for name in self.columns] or list(
                rows.columns
            )
            cells = rows[names].astype(object).where(rows[names].notna(), None)
            rows = (dict(zip(names, row, strict=True)) for row in cells.itertuples(index=False, name=None))
        elif hasattr(rows, "select_columns"):  # a datasets.Dataset decodes every column that it keeps
            names = [find_column(name, rows.column_names, self.name) for name in self.columns]
            rows = rows.select_columns(names or rows.column_names).with_format(None)
        else:
            rows = map(rows.__getitem__, range(len(rows)))
        for index, row in enumerate(rows):
            if isinstance(row, str) and len(self.columns) == 1:
                row = dict.fromkeys(self.columns, row)
            if not isinstance(row, Mapping):
                raise DataError(f"{self.place(index)}: it is a {type(row).__name__}. Make each row a dict.")
            yield Row(index, dict(row))


@lru_cache(maxsize=64)
def _hash_file(path: Path, stamp: tuple[int, ...]) -> str:
    return sha256(path)


def _parquet_rows(path: Path, wanted: list[str]) -> Iterator[Row]:
    try:
        import pyarrow.parquet
    except ImportError:
        raise DataError(f"reading {path} needs pyarrow. Install it with `pip install pyarrow`.") from None
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            names = [find_column(name, file.schema_arrow.names, str(path)) for name in wanted]
            batches = file.iter_batches(batch_size=1024, columns=names or None)
            yield from map(Row._make, enumerate(row for batch in batches for row in batch.to_pylist()))
    except pyarrow.ArrowException as error:
        raise DataError(f"can't read {path} as Parquet: {error} Export it again.") from error
