"""Rows from a folder of pictures, videos or sounds, with their captions and a metadata table's columns."""

import glob
import os
import unicodedata
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from lorakit.data.text_file import TextFile
from lorakit.errors import DataError
from lorakit.storage.folder import RunFolder
from lorakit.tasks.columns import Row, as_text, find_column, plain
from lorakit.tasks.media import SUFFIXES

TABLES = ("metadata.jsonl", "metadata.csv")


def listed_paths(name: str) -> list[Path]:
    """All that a path, a folder or a glob stands for, unless it is hidden."""
    pattern = os.path.expanduser(name)
    if os.path.exists(pattern):
        pattern = glob.escape(pattern) + ("/**" if os.path.isdir(pattern) else "")
    return list(map(Path, sorted(glob.glob(pattern, recursive=True))))


def media_files(paths: Iterable[Path], kind: str) -> list[Path]:
    return [
        path
        for path in paths
        if path.suffix.lower() in SUFFIXES[kind] and path.is_file() and not _is_sample(path)
    ]


class MediaRows:
    """A row for each file: the file itself, its `caption`, its folder as its `label`, and its metadata."""

    def __init__(
        self, files: list[Path], kind: str, encoding: str | None, read: Callable[[Path], Iterable[Row]]
    ) -> None:
        self._kind, self._encoding = kind, encoding
        root = Path(os.path.commonpath([file.absolute().parent for file in files]))
        folders = {
            folder for file in files for folder in file.absolute().parents if folder.is_relative_to(root)
        }
        # A stray file beside the subfolders belongs to none of their classes.
        self._unlabelled = root if len(folders) > 1 else None
        self._metadata: dict[str, dict[str, Any]] = {}
        self._texts: dict[str, Path] = {}
        for folder in sorted({root.parent, *folders}):
            for table in filter(Path.is_file, (folder / name for name in TABLES)):
                # A table beside the folder may describe it, or something else altogether.
                if folder in folders or _lists_files(read(table)):
                    self._add_table(table, read(table), is_inside=folder in folders)
        for folder in folders:
            self._texts |= {
                _key(file.with_suffix("")): file for file in folder.iterdir() if file.suffix.lower() == ".txt"
            }
        self._columns = {name: None for cells in self._metadata.values() for name in cells}

    def cells(self, file: Path) -> dict[str, Any]:
        file = file.absolute()
        text = self._texts.get(_key(file.with_suffix(""))) or self._texts.get(_key(file))
        lines = TextFile(text, self._encoding).lines() if text else ()
        label = "" if file.parent == self._unlabelled else file.parent.name
        own = {"caption": " ".join(line.strip() for line in lines).strip(), "label": label}
        listed = {name: cell for name, cell in self._metadata.get(_key(file), {}).items() if cell != ""}
        return self._columns | own | listed | {self._kind: file}

    def _add_table(self, table: Path, rows: Iterable[Row], *, is_inside: bool) -> None:
        for number, cells, _ in (row for row in rows if row.cells):
            name = as_text(cells[find_column("file_name", cells, f"{table}, line {number}")])
            file = table.parent / name.strip().replace("\\", "/")
            if _key(file) in self._metadata or (is_inside and not file.is_file()):
                fault = "has a row already" if file.is_file() else "doesn't exist"
                raise DataError(f"{table}, line {number}: {file} {fault}. Correct that row, or remove it.")
            # A column such as "Caption" replaces the folder's own "caption".
            own = {"caption", "label", self._kind}
            self._metadata[_key(file)] = {
                plain(key) if plain(key) in own else key: cell for key, cell in cells.items()
            }


def _lists_files(rows: Iterable[Row]) -> bool:
    """Whether a table's first row can be read, which takes a `file_name`."""
    try:
        return any(row.cells for row in rows)
    except DataError:
        return False


def _is_sample(file: Path) -> bool:
    """Whether this file is one of a run's samples. A run folder may lie among the pictures."""
    return file.parent.name == "samples" and any(
        RunFolder(each).holds_run() for each in file.absolute().parents[1:4]
    )


def _key(path: Path) -> str:
    # macOS stores an accent in a file's name apart from its letter.
    return unicodedata.normalize("NFC", os.path.normpath(path))
