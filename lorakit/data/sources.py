"""Find the files of a data source, and read rows from them, a list, a DataFrame or a `datasets.Dataset`."""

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

from lorakit.data.media_folder import TABLES, MediaRows, listed_paths, media_files
from lorakit.data.table_rows import dataset_rows, frame_rows, parquet_rows, workbook_rows
from lorakit.data.text_file import TextFile
from lorakit.data.text_rows import delimited_rows, json_rows, line_rows
from lorakit.errors import DataError, nearest, some
from lorakit.files import FileList, known_sha256
from lorakit.tasks.columns import RequiredColumns, Row, as_text, listed_columns, plain
from lorakit.tasks.media import SUFFIXES as MEDIA_SUFFIXES
from lorakit.tasks.media import MediaFile, map_files

JSON, TEXT = (".json", ".jsonl", ".ndjson"), (".txt", ".text", ".md")
BINARY = (".parquet", ".xlsx", ".xlsm")
SUFFIXES = (".csv", ".tsv", ".tab", *JSON, *BINARY, *TEXT)
_HELD_OUT = re.compile(r"(?<![a-z])(test|val|valid|validation|dev|eval)(?![a-z])", re.IGNORECASE)
_TRAINING = re.compile(r"(?<![a-z])train", re.IGNORECASE)

#: A row's number is its line number plus this much for each earlier file.
_PER_FILE = 1 << 40


class FileSet(NamedTuple):
    paths: list[Path]
    notes: list[str]


@dataclass(frozen=True, eq=False)
class Source:
    """Iterating over it reads the rows of `origin`, with only these `columns`."""

    origin: Any
    columns: RequiredColumns
    title: str = "the data"
    encoding: str | None = None
    delimiter: str | None = None
    quoted: bool | None = None
    #: For a training source, the resolved paths of the held-out files.
    held_out: set[Path] | None = None
    #: "image", "video" or "audio", if a column holds such files. A folder of those then has a row for each.
    media: str | None = None
    #: A folder of chats has a row for each picture only if it has a metadata table, or no data file.
    is_chat: bool = False
    #: Notes from reading so far. Each is a file's index and a sentence that follows the file's name.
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
        media = self._media_files(names)
        found = FileSet(media, []) if media else _find_files(names, any_suffix=bool(self.delimiter))
        if self.held_out is None:
            return found
        # To name the very same file for both sides is the user's choice.
        is_same_file = self.held_out == {Path(os.path.expanduser(self.name)).resolve()}
        return found if is_same_file else self._for_training(found, self.held_out)

    def place(self, number: int) -> str:
        """A row's location for a message, such as "train.csv, line 7"."""
        name, unit, line = self._locate(number)
        return name if self._is_media(name) else f"{name}, {unit} {line}"

    def places(self, numbers: list[int], count: int) -> str:
        """The locations of the rows `numbers`, which are the first few of `count` rows."""
        found = [self._locate(number) for number in numbers]
        more = f" and {count - len(numbers)} more" if count > len(numbers) else ""
        if self._is_media(found[0][0]):
            return ", ".join(os.path.basename(name) for name, _, _ in found) + more
        if len(self.files.paths) > 1:
            return ", ".join(f"{os.path.basename(name)} {unit} {line}" for name, unit, line in found) + more
        return f"{found[0][1]}{'s' if count > 1 else ''} {', '.join(str(line) for *_, line in found)}{more}"

    def notes(self, file_notes: Iterable[tuple[int, str]]) -> list[str]:
        about_files = [f"{self.files.paths[index]} {note}" for index, note in sorted(file_notes)]
        more = [f"{len(about_files) - 4} more files have similar notes."] if len(about_files) > 4 else []
        return self.files.notes + about_files[:4] + more

    def __iter__(self) -> Iterator[Row]:
        columns = self.columns
        try:
            rows = self._rows_of_files() if is_file(self.origin) else self._memory_rows()
            for row in rows:
                row = columns.select(row, self.place) if columns.required and row.cells else row
                yield self._with_whole_paths(row) if self.media else row
        except OSError as error:
            raise DataError(f"can't read {self.name}: {error.strerror or error}.") from error
        if columns.present and (missing := sorted(columns.optional.keys() - columns.seen)):
            raise DataError(
                f"no row of {self.name} has a column {missing[0]!r}, only {listed_columns(columns.present)}. "
                "Name one of those, or leave it out."
            )

    def digest(self, *, with_media: bool = True) -> str:
        """A string that changes when the rows change. `with_media` also covers the files that they name."""
        if (self.media and with_media) or not is_file(self.origin):
            digest = hashlib.sha256(repr(getattr(self.origin, "features", None)).encode())
            for row in self:
                digest.update(json.dumps(row, default=str).encode())
            return digest.hexdigest()
        files = [(known_sha256(path), _format_of(path)) for path in self.files.paths]
        return repr((files, self.encoding, self.delimiter, self.quoted))

    def _media_files(self, names: Iterable[str]) -> list[Path]:
        """The pictures, videos or sounds that each make a row, if the rows don't come from data files."""
        if not self.media:
            return []
        listings = [listed_paths(name) for name in names]
        if self.is_chat and any(map(_has_own_rows, listings)):
            return []
        return [file for paths in listings for file in media_files(paths, self.media)]

    def _for_training(self, found: FileSet, held_out: set[Path]) -> FileSet:
        """Leave out the held-out files, and those of a folder or a glob that are named as another split."""
        root, notes = os.path.commonpath([path.absolute() for path in found.paths]), list(found.notes)
        # A picture's own name says what it shows, so only its folder can name a split.
        names = {
            path: os.path.relpath(path.parent if self._is_media(path) else path, root) for path in found.paths
        }
        is_split = [_TRAINING.search(name) or _HELD_OUT.search(name) for name in names.values()]
        if self._is_media(found.paths[0]) and "label" in self.columns.required and not all(is_split):
            # The innermost folders are classes, which may well be called "train" and "test tube".
            names = {path: os.path.dirname(name) for path, name in names.items()}
        left_out = {path for path in names if path.resolve() in held_out}
        others = [path for path in names if path not in left_out and not _TRAINING.search(names[path])]
        tests = [path for path in others if _HELD_OUT.search(names[path])]
        if not isinstance(self.origin, FileList) and 0 < len(tests) < len(names):
            if any(map(_TRAINING.search, names.values())):
                left_out.update(tests)
            else:
                listed = some(dict.fromkeys(names[path] for path in tests))
                notes.append(f"{self.name} includes {listed}. To hold that out, name it in eval=.")
        if len(left_out) == len(names):
            raise DataError(f"every file of {self.name} is held out. Name other files in eval=.")
        if left_out:
            listed = some(
                dict.fromkeys(name or path.name for path, name in names.items() if path in left_out)
            )
            notes.append(f"These held-out files of {self.name} aren't trained on: {listed}.")
        return FileSet([path for path in found.paths if path not in left_out], notes)

    def _locate(self, number: int) -> tuple[str, str, int]:
        """A row's file or source, the unit ("row" or "line"), and its number in that unit."""
        if not is_file(self.origin):
            return self.title, "row", number
        index, line = divmod(number, _PER_FILE)
        path = self.files.paths[index]
        return str(path), "row" if _format_of(path) in BINARY else "line", line

    def _is_media(self, path: str | Path) -> bool:
        return bool(self.media) and Path(path).suffix.lower() in MEDIA_SUFFIXES[self.media or ""]

    def _with_whole_paths(self, row: Row) -> Row:
        """A path in a data file starts at that file's folder."""

        def whole(file: MediaFile) -> MediaFile:
            folder = Path(self._locate(row.number)[0]).parent if is_file(self.origin) else Path()
            return MediaFile((folder / file).absolute())

        return Row(
            row.number, {name: map_files(whole, cell) for name, cell in row.cells.items()}, row.remarks
        )

    def _rows_of_files(self) -> Iterator[Row]:
        if self.media and self._is_media(self.files.paths[0]):
            rows = MediaRows(self.files.paths, self.media, self.encoding, self._metadata_rows)
            yield from (
                Row(index * _PER_FILE, rows.cells(path)) for index, path in enumerate(self.files.paths)
            )
            return
        for index, path in enumerate(self.files.paths):
            found = self._file_rows(index, path)
            yield from (Row(index * _PER_FILE + row.number, row.cells) for row in found) if index else found

    def _metadata_rows(self, path: Path) -> Iterator[Row]:
        columns = RequiredColumns({"file_name": as_text}, accounts_for_others=True, keeps_others=True)
        return iter(
            Source(path, columns, encoding=self.encoding, delimiter=self.delimiter, quoted=self.quoted)
        )

    def _file_rows(self, index: int, path: Path) -> Iterator[Row]:
        def note(text: str) -> None:
            self.file_notes.add((index, text))

        suffix, wanted = _format_of(path), list(self.columns.required)
        if suffix in BINARY:
            if path.suffix.lower() == ".gz":
                raise DataError(f"{path} is compressed twice. Unpack it to a {suffix} file.")
            if suffix == ".parquet":
                return parquet_rows(path, self.columns)
            return workbook_rows(path, wanted, note)
        file = TextFile(path, self.encoding)
        if guess := file.encoding_note():
            note(guess)
        if suffix in JSON:
            return json_rows(file, wanted)
        if suffix in TEXT and len(wanted) < 2 and not self.delimiter:
            column, first_line = wanted[0] if wanted else "text", next(file.lines(), "")
            # Excel's "Unicode text" is a tab-separated table in a .txt file.
            if "\t" not in first_line or plain(column) not in map(plain, first_line.split("\t")):
                return line_rows(file, column)
        return delimited_rows(file, wanted, self.delimiter, self.quoted)

    def _memory_rows(self) -> Iterator[Row]:
        rows, required = self.origin, self.columns.required
        if is_frame(rows):
            yield from frame_rows(rows, self.columns, self.name)
            return
        if hasattr(rows, "select_columns"):
            yield from dataset_rows(rows, self.columns, self.name)
            return
        for index, row in enumerate(map(rows.__getitem__, range(len(rows)))):
            if len(required) == 1 and isinstance(row, str | list):  # The row is a text or a chat.
                row = dict.fromkeys(required, row)
            if not isinstance(row, Mapping):
                raise DataError(f"{self.place(index)}: it is a {type(row).__name__}. Make each row a dict.")
            yield Row(index, dict(row))


def is_file(source: Any) -> bool:
    """Whether a source is a file, a folder, a glob or a list of files."""
    return isinstance(source, str | os.PathLike | FileList)


def is_frame(source: Any) -> bool:
    return "pandas" in sys.modules and isinstance(source, sys.modules["pandas"].DataFrame)


def lists_files(source: Any) -> bool:
    """Whether this is a list of file names, as opposed to a list of rows that are strings."""
    return isinstance(source, list | tuple) and bool(source) and all(map(_names_file, source))


def _format_of(path: str | Path) -> str:
    """The file's suffix, or the one before `.gz`."""
    return os.path.splitext(os.fspath(path).lower().removesuffix(".gz"))[1]


def _find_files(names: Iterable[str], *, any_suffix: bool) -> FileSet:
    """Expand files, folders and globs. They keep their order, and each one's files are sorted by name."""
    found = [_expand(name, any_suffix) for name in names]
    paths = [path for each in found for path in each.paths]
    for path in paths:
        if not os.access(path, os.R_OK):
            raise DataError(f"can't read {path}: permission denied.")
    notes = [note for each in found for note in each.notes]
    if len({path.resolve() for path in paths}) < len(paths):
        notes.append("A file is named more than once, so its rows are repeated.")
    return FileSet(paths, notes)


def _has_own_rows(paths: list[Path]) -> bool:
    """Whether there are data files, and no metadata table. Text files beside pictures are their captions."""
    has_table = any(path.name in TABLES for path in paths)
    return not has_table and any(_format_of(path) in {*SUFFIXES} - {*TEXT} for path in paths)


def _names_file(item: Any) -> bool:
    if isinstance(item, os.PathLike):
        return True
    if not isinstance(item, str) or _format_of(item) not in SUFFIXES:
        return False
    # A string with spaces may be a sentence that happens to end in a file name.
    return len(item.split()) == 1 or os.path.isfile(os.path.expanduser(item))


def _expand(name: str, any_suffix: bool) -> FileSet:
    path = Path(os.path.expanduser(name))
    if os.path.isfile(path):
        if _format_of(path) not in SUFFIXES and not any_suffix:
            raise DataError(
                f"can't tell the format of {path} from its name. Save it as one of {', '.join(SUFFIXES)}, "
                "or pass a DataFrame."
            )
        return FileSet([path], [])
    if name and os.path.isdir(path):
        has_state = any(os.path.exists(path / saved) for saved in ("dataset_dict.json", "state.json"))
        if has_state and any(path.rglob("*.arrow")):
            raise DataError(f"{path} is a saved dataset. Pass datasets.load_from_disk({name!r}).")
        return _data_files(name, glob.glob(f"{glob.escape(str(path))}/**", recursive=True), any_suffix=False)
    if matches := glob.glob(str(path), recursive=True) if name else []:
        return _data_files(name, matches, any_suffix=any_suffix)
    siblings = os.listdir(path.parent) if os.access(path.parent, os.R_OK) and path.parent.is_dir() else []
    raise DataError(f"there is no file {path.absolute()}. Nearest: {nearest(path.name, siblings)}.")


def _data_files(name: str, matches: list[str], *, any_suffix: bool) -> FileSet:
    """Pick the data files among the matches of a folder or a glob."""
    # Names that start with ~$ are Excel's lock files.
    files = [Path(each) for each in sorted(matches, key=_natural_order) if os.path.isfile(each)]
    files = [file for file in files if not file.name.startswith("~$")]
    readable = [file for file in files if any_suffix or _format_of(file) in SUFFIXES]
    # A text file next to other data files is taken to be their README.
    paths = [file for file in readable if _format_of(file) not in TEXT] or readable
    if not paths:
        raise DataError(f"{name} has no data file: none ends in {', '.join(SUFFIXES)}.")
    notes = []
    if skipped := sorted(set(files) - set(paths)):
        notes.append(f"Of the files in {name}, these aren't read: {some(file.name for file in skipped)}.")
    return FileSet(paths, notes)


def _natural_order(name: str) -> tuple[list[Any], str]:
    """A sort key that puts part2 before part10."""
    return [int(piece) if at % 2 else piece for at, piece in enumerate(re.split(r"([0-9]+)", name))], name
