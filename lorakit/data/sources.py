"""Rows from files, a list, a DataFrame or a `datasets.Dataset`, with the columns that the user named.

The files that a path, a folder, a glob or a list stands for, and the format of each.
"""

import glob
import hashlib
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from lorakit.data.arrow_rows import dataset_rows, frame_rows, parquet_rows
from lorakit.data.delimited import read_delimited, workbook_rows
from lorakit.data.json_rows import read_json_rows
from lorakit.data.text_file import TextFile
from lorakit.errors import DataError, nearest, some
from lorakit.files import FileList, known_sha256
from lorakit.tasks.columns import Row, Wanted, plain

JSON, TEXT = (".json", ".jsonl", ".ndjson"), (".txt", ".text", ".md")
BINARY = (".parquet", ".xlsx", ".xlsm")
SUFFIXES = (".csv", ".tsv", ".tab", *JSON, *BINARY, *TEXT)
_HELD_OUT = re.compile(r"(?<![a-z])(test|val|valid|validation|dev|eval)(?![a-z])", re.IGNORECASE)


class FileSet(NamedTuple):
    paths: list[Path]
    notes: list[str]


def format_of(path: str | Path) -> str:
    """Its suffix, or the one before `.gz`."""
    return os.path.splitext(os.fspath(path).lower().removesuffix(".gz"))[1]


def lists_files(source: Any) -> bool:
    """Whether this is a list of files, and not of rows that are plain strings."""
    return isinstance(source, list | tuple) and bool(source) and all(map(_names_file, source))


def find_files(names: Iterable[str], *, any_suffix: bool) -> FileSet:
    """In the order given, and by name within a folder or a glob."""
    found = [_files_of(name, any_suffix) for name in names]
    paths = [path for each in found for path in each.paths]
    for path in paths:
        if not os.access(path, os.R_OK):
            raise DataError(f"can't read {path}: permission denied.")
    notes = [note for each in found for note in each.notes]
    if len({path.resolve() for path in paths}) < len(paths):
        notes.append("A file is named more than once, so its rows are used as often.")
    return FileSet(paths, notes)


def _names_file(item: Any) -> bool:
    if isinstance(item, os.PathLike):
        return True
    if not isinstance(item, str) or format_of(item) not in SUFFIXES:
        return False
    return len(item.split()) == 1 or os.path.isfile(os.path.expanduser(item))  # or a sentence about a file


def _files_of(name: str, any_suffix: bool) -> FileSet:
    path = Path(os.path.expanduser(name))
    if os.path.isfile(path):
        if format_of(path) not in SUFFIXES and not any_suffix:
            raise DataError(
                f"can't tell the format of {path} from its name. Save it as one of {', '.join(SUFFIXES)}, "
                "or pass a DataFrame."
            )
        return FileSet([path], [])
    if name and os.path.isdir(path):
        if any(os.path.exists(path / saved) for saved in ("dataset_dict.json", "state.json")) and any(
            path.rglob("*.arrow")
        ):
            raise DataError(f"{path} is a saved dataset. Pass datasets.load_from_disk({name!r}).")
        return _chosen(name, glob.glob(f"{glob.escape(str(path))}/**", recursive=True), any_suffix=False)
    if matches := glob.glob(str(path), recursive=True) if name else []:
        return _chosen(name, matches, any_suffix=any_suffix)
    beside = os.listdir(path.parent) if os.access(path.parent, os.R_OK) and path.parent.is_dir() else []
    raise DataError(f"there is no file {path.absolute()}. Nearest: {nearest(path.name, beside)}.")


def _chosen(name: str, matches: list[str], *, any_suffix: bool) -> FileSet:
    """The data among the files of a folder or a glob."""
    # Excel keeps a lock file beside an open workbook.
    files = [Path(each) for each in sorted(matches, key=_natural) if os.path.isfile(each)]
    files = [file for file in files if not file.name.startswith("~$")]
    readable = [file for file in files if any_suffix or format_of(file) in SUFFIXES]
    # Beside tables, a text file is their README.
    paths = [file for file in readable if format_of(file) not in TEXT] or readable
    if not paths:
        raise DataError(f"{name} has no file of data: none ends in {', '.join(SUFFIXES)}.")
    notes = []
    if skipped := sorted(set(files) - set(paths)):
        notes.append(f"Of the files in {name}, these aren't read: {some(file.name for file in skipped)}.")
    root = os.path.commonpath(paths)
    inner = [os.path.relpath(path, root) for path in paths]
    if 0 < len(held_out := list(filter(_HELD_OUT.search, inner))) < len(paths):
        notes.append(f"{name} includes {some(held_out)}. If that is to be held out, name it in eval= alone.")
    return FileSet(paths, notes)


def _natural(name: str) -> tuple[list[Any], str]:
    """part2 before part10."""
    return [int(piece) if at % 2 else piece for at, piece in enumerate(re.split(r"([0-9]+)", name))], name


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
