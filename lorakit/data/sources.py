"""Rows from files, a list, a DataFrame or a `datasets.Dataset`, with the columns that the user named."""

import hashlib
import json
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from lorakit.data.arrow_rows import dataset_rows, frame_rows, parquet_rows
from lorakit.data.delimited import read_delimited
from lorakit.data.file_sets import BINARY, JSON, TEXT, FileSet, find_files, format_of
from lorakit.data.json_rows import read_json_rows
from lorakit.data.text_file import TextFile
from lorakit.data.wanted import Wanted
from lorakit.data.workbook import workbook_rows
from lorakit.errors import DataError, some
from lorakit.files import FileList, known_sha256
from lorakit.tasks.columns import Row, plain

#: A row's number is its line, plus this much for each file before its own.
_PER_FILE = 1 << 40


def is_file(source: Any) -> bool:
    """Whether it names files: one, a folder, a glob or a list."""
    return isinstance(source, str | os.PathLike | FileList)


def is_frame(source: Any) -> bool:
    return "pandas" in sys.modules and isinstance(source, sys.modules["pandas"].DataFrame)


@dataclass(frozen=True, eq=False)
class Source:
    """Something that holds rows."""

    origin: Any
    wanted: Wanted
    title: str = "the data"
    encoding: str | None = None
    delimiter: str | None = None
    quoted: bool | None = None
    #: What reading has found to say so far: a file's index, and the rest of a sentence about it.
    file_notes: set[tuple[int, str]] = field(default_factory=set)

    @property
    def name(self) -> str:
        if isinstance(self.origin, FileList):
            return some(self.origin, 2)
        return os.fspath(self.origin) if is_file(self.origin) else self.title

    @cached_property
    def files(self) -> FileSet:
        if not is_file(self.origin):
            return FileSet([], [])
        names = self.origin if isinstance(self.origin, FileList) else [os.fspath(self.origin)]
        return find_files(names, any_suffix=bool(self.delimiter))

    def place(self, number: int) -> str:
        name, unit, line = self._locate(number)
        return f"{name}, {unit} {line}"

    def places(self, numbers: list[int], count: int) -> str:
        """Where the first few of `count` rows are."""
        found = [self._locate(number) for number in numbers]
        more = f" and {count - len(numbers)} more" if count > len(numbers) else ""
        if len(self.files.paths) > 1:
            return ", ".join(f"{os.path.basename(name)} {unit} {line}" for name, unit, line in found) + more
        return f"{found[0][1]}{'s' if count > 1 else ''} {', '.join(str(line) for *_, line in found)}{more}"

    def notes(self, file_notes: Iterable[tuple[int, str]]) -> list[str]:
        about_files = [f"{self.files.paths[index]} {note}" for index, note in sorted(file_notes)]
        more = [f"There are such notes on {len(about_files) - 4} more files."] if len(about_files) > 4 else []
        return self.files.notes + about_files[:4] + more

    def overlap_notes(self, held_out: "Source") -> list[str]:
        """Of a folder, a glob or a list that takes in a held-out file along with others."""
        theirs = {path.resolve() for path in held_out.files.paths}
        both = [str(path) for path in self.files.paths if path.resolve() in theirs]
        is_slip = both and len(self.files.paths) > 1
        return [f"The held-out {some(both)} is also trained on, as part of {self.name}."] if is_slip else []

    def __iter__(self) -> Iterator[Row]:
        wanted = self.wanted
        try:
            rows = self._rows_of_files() if is_file(self.origin) else self._memory_rows()
            for row in rows:
                yield wanted.select(row, self.place) if wanted.required and row.cells else row
        except OSError as error:
            raise DataError(f"can't read {self.name}: {error.strerror or error}.") from error
        if missing := sorted(wanted.optional.keys() - wanted.seen):
            raise DataError(
                f"no row of {self.name} has a column {missing[0]!r}. Check its name, or leave it out."
            )

    def digest(self) -> str:
        """Changes whenever the rows might."""
        if not is_file(self.origin):
            digest = hashlib.sha256(repr(getattr(self.origin, "features", None)).encode())
            for row in self:
                digest.update(json.dumps(row, default=str).encode())
            return digest.hexdigest()
        files = [(known_sha256(path), format_of(path)) for path in self.files.paths]
        return repr((files, self.encoding, self.delimiter, self.quoted))

    def _locate(self, number: int) -> tuple[str, str, int]:
        """A row's file or source, what its number counts there, and that number."""
        if not is_file(self.origin):
            return self.title, "row", number
        index, line = divmod(number, _PER_FILE)
        path = self.files.paths[index]
        return str(path), "row" if format_of(path) in BINARY else "line", line

    def _rows_of_files(self) -> Iterator[Row]:
        for index, path in enumerate(self.files.paths):
            rows = self._file_rows(index, path)
            yield from (Row(index * _PER_FILE + row.number, row.cells) for row in rows) if index else rows

    def _file_rows(self, index: int, path: Path) -> Iterator[Row]:
        def note(text: str) -> None:
            self.file_notes.add((index, text))

        suffix, wanted = format_of(path), list(self.wanted.required)
        if suffix in BINARY:
            if path.suffix.lower() == ".gz":
                raise DataError(f"{path} is packed twice over. Unpack it to a {suffix} file.")
            return (
                parquet_rows(path, self.wanted) if suffix == ".parquet" else workbook_rows(path, wanted, note)
            )
        file = TextFile(path, self.encoding)
        if guess := file.encoding_note():
            note(guess)
        if suffix in JSON:
            return read_json_rows(file, wanted)
        if suffix in TEXT and len(wanted) < 2 and not self.delimiter:
            column, top = wanted[0] if wanted else "text", next(file.lines(), "")
            # Excel's "Unicode text" is a table in a .txt file.
            if "\t" not in top or plain(column) not in map(plain, top.split("\t")):
                lines = enumerate(file.lines(), 1)
                return (Row(number, {column: line.rstrip("\n")}) for number, line in lines if line.strip())
        return read_delimited(file, wanted, self.delimiter, self.quoted)

    def _memory_rows(self) -> Iterator[Row]:
        rows, required = self.origin, self.wanted.required
        if is_frame(rows):
            yield from frame_rows(rows, self.wanted, self.name)
            return
        if hasattr(rows, "select_columns"):
            yield from dataset_rows(rows, self.wanted, self.name)
            return
        for index, row in enumerate(map(rows.__getitem__, range(len(rows)))):
            if len(required) == 1 and isinstance(row, str | list):  # a text, or a chat
                row = dict.fromkeys(required, row)
            if not isinstance(row, Mapping):
                raise DataError(f"{self.place(index)}: it is a {type(row).__name__}. Make each row a dict.")
            yield Row(index, dict(row))
