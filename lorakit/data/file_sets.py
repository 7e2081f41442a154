"""The files that a path, a folder, a glob or a list stands for, and the format of each."""

import glob
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from lorakit.errors import DataError, nearest, some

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
