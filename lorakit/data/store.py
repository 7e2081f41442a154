"""A source's rows as tokens, in one file that every rank maps into memory.

The file holds each row's inputs and labels as int32, a table with an entry per row, a JSON footer, and the
footer's length.

Where tokenised data live between runs: a folder of bounded size that many processes share.
"""

import atexit
import hashlib
import json
import os
import shutil
import tempfile
import time
from array import array
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from lorakit.engine.objective import IGNORE, Encoded, RowStatus
from lorakit.errors import ConfigError, DataError
from lorakit.files import replacing

_ENTRY = np.dtype([(name, np.int64) for name in ("start", "inputs", "labels", "status", "number", "remarks")])


def write_store(
    path: Path,
    rows: Iterable[tuple[int, Encoded]],
    task: dict[str, Any],
    file_notes: Collection[tuple[int, str]] = (),
) -> None:
    """Stream numbered rows to `path`, which appears whole or not at all. `file_notes` may grow meanwhile."""
    table, digest, start = array("q"), hashlib.sha256(), 0
    labelled: set[int] = set()
    kinds: dict[tuple[str, ...], int] = {(): 0}
    with replacing(path) as draft, draft.open("wb") as stream:
        for number, (inputs, labels, status, remarks) in rows:
            tokens = array("i", [*inputs, *labels])
            kind = kinds.setdefault(remarks, len(kinds))
            table.extend((start, len(inputs), len(labels), status, number, kind))
            stream.write(tokens)
            if status <= RowStatus.CUT:
                digest.update(tokens.tobytes() + b"%d,%d;" % (len(inputs), len(labels)))
                if len(labels) > 1:  # one alone is a class or a score
                    labelled.update(labels)
            start += len(tokens)
        summary = {"tokens": start, "digest": digest.hexdigest(), "labelled": sorted(labelled - {IGNORE})}
        footer = json.dumps(
            {**summary, "task": task, "remarks": list(kinds), "file_notes": list(file_notes)}
        ).encode()
        stream.write(table)
        stream.write(footer + len(footer).to_bytes(8, "little"))


class Store:
    """An open file of tokens. Raises `OSError` or `ValueError` if it is missing or damaged.

    Only its path travels to a rank, which opens it on arrival. An open file outlives its name, so the cache
    can be deleted under a run.
    """

    def __init__(self, path: Path) -> None:
        content = np.asarray(np.memmap(path, np.uint8, mode="r"))
        end = len(content) - 8 - int.from_bytes(content[-8:].tobytes(), "little")
        footer = json.loads(content[max(end, 0) : -8].tobytes())
        self.path, self.content = path, content
        self.digest: str = footer["digest"]
        self.task: dict[str, Any] = footer["task"]
        #: Each set of remarks that a row has. The table holds its index.
        self.remarks: list[list[str]] = footer["remarks"]
        self.file_notes: list[tuple[int, str]] = footer["file_notes"]
        #: Every token that is a label somewhere.
        self.labelled: list[int] = footer["labelled"]
        self.tokens = content[: 4 * footer["tokens"]].view(np.int32)
        self.table = content[4 * footer["tokens"] : end].view(_ENTRY)

    def __reduce__(self) -> tuple[Any, ...]:
        if not self.path.exists():
            with replacing(self.path) as draft:
                self.content.tofile(draft)
        return _reopen, (self.path,)


def _reopen(path: Path) -> Store:
    try:
        return Store(path)
    except (OSError, ValueError) as error:
        raise DataError(f"the tokenised data in {path} is gone. Run again to rebuild it.") from error


@dataclass(eq=False)
class StoredExamples:
    """Some rows of a store."""

    store: Store
    rows: np.ndarray

    def __getstate__(self) -> dict[str, Any]:
        return {"store": self.store, "rows": self.rows.astype(np.uint32)}

    def longest(self) -> int:
        return int(self.store.table["inputs"][self.rows].max())

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        start, inputs, labels, *_ = self.store.table[self.rows[index]].item()
        tokens = self.store.tokens[start : start + inputs + labels].astype(np.int64)
        return {"input_ids": tokens[:inputs], "labels": tokens[inputs:]}


SUFFIX = ".tokens"
# A file that was prepared this recently may be on its way to ranks that haven't opened it yet.
_IN_USE_SECONDS = 3600


def cache_folder() -> Path:
    """`LORAKIT_CACHE`, the user's cache folder, or a temporary one if that can't be written."""
    chosen = os.environ.get("LORAKIT_CACHE")
    home = Path(chosen or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "lorakit"))
    path = home.expanduser().absolute() / "data"
    with suppress(OSError):
        path.mkdir(parents=True, exist_ok=True)
    if os.access(path, os.W_OK):
        return path
    if chosen:
        raise ConfigError(f"can't write to {path}. Set LORAKIT_CACHE to a folder that you can write to.")
    return _temporary_folder()


def trim_cache() -> None:
    """Delete the files used longest ago, until the rest fit in `LORAKIT_CACHE_GB`."""
    setting = os.environ.get("LORAKIT_CACHE_GB", "10")
    try:
        room = float(setting) * 1e9
    except ValueError:
        raise ConfigError(f"LORAKIT_CACHE_GB must be a number, not {setting!r}.") from None
    files = []
    for file in cache_folder().glob(f"*{SUFFIX}*"):  # with the drafts of writers that were killed
        with suppress(OSError):  # another process is trimming too
            files.append((file.stat(), file))
    for status, file in sorted(files, key=lambda entry: -entry[0].st_mtime):
        room -= status.st_size
        if room < 0 and status.st_mtime < time.time() - _IN_USE_SECONDS:
            with suppress(OSError):
                file.unlink()


@cache
def _temporary_folder() -> Path:
    path = tempfile.mkdtemp(prefix="lorakit-data-")
    atexit.register(shutil.rmtree, path, ignore_errors=True)
    return Path(path)
