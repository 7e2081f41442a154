"""A source's rows as tokens, in one file that every rank maps into memory.

The file holds each row's inputs and labels as int32, a table with an entry per row, a JSON footer, and the
footer's length.
"""

import hashlib
import json
from array import array
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from lorakit.errors import DataError
from lorakit.files import replacing
from lorakit.tasks.task import Encoded, RowStatus

_ENTRY = np.dtype([(name, np.int64) for name in ("start", "inputs", "labels", "status", "number")])


def write_store(path: Path, rows: Iterable[tuple[int, Encoded]], task: dict[str, Any]) -> None:
    """Stream numbered rows to `path`, which appears whole or not at all."""
    table, digest, start = array("q"), hashlib.sha256(), 0
    with replacing(path) as draft, draft.open("wb") as stream:
        for number, (inputs, labels, status) in rows:
            tokens = array("i", [*inputs, *labels])
            table.extend((start, len(inputs), len(labels), status, number))
            stream.write(tokens)
            if status <= RowStatus.CUT:
                digest.update(tokens.tobytes() + b"%d,%d;" % (len(inputs), len(labels)))
            start += len(tokens)
        footer = json.dumps({"tokens": start, "digest": digest.hexdigest(), "task": task}).encode()
        stream.write(table)
        stream.write(footer + len(footer).to_bytes(8, "little"))


class Store:
    """An open file of tokens. Raises `OSError` or `ValueError` if it is missing or damaged."""

    def __init__(self, path: Path) -> None:
        content = np.asarray(np.memmap(path, np.uint8, mode="r"))
        end = len(content) - 8 - int.from_bytes(content[-8:].tobytes(), "little")
        footer = json.loads(content[max(end, 0) : -8].tobytes())
        self.path = path
        self.digest: str = footer["digest"]
        self.task: dict[str, Any] = footer["task"]
        self.tokens = content[: 4 * footer["tokens"]].view(np.int32)
        self.table = content[4 * footer["tokens"] : end].view(_ENTRY)


@dataclass(eq=False)
class StoredExamples:
    """Some rows of a store. Only its path and their indices travel to the ranks."""

    path: Path
    rows: np.ndarray

    @cached_property
    def store(self) -> Store:
        try:
            return Store(self.path)
        except (OSError, ValueError) as error:
            raise DataError(f"the tokenised data in {self.path} is gone. Run again to rebuild it.") from error

    def __getstate__(self) -> dict[str, Any]:
        return {"path": self.path, "rows": self.rows.astype(np.uint32)}

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        start, inputs, labels, _, _ = self.store.table[self.rows[index]].item()
        tokens = self.store.tokens[start : start + inputs + labels].astype(np.int64)
        return {"input_ids": tokens[:inputs], "labels": tokens[inputs:]}
