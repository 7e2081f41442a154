"""The cache of examples: a file for each source, which every rank maps into memory.

A file holds the bytes of each example's arrays, a table of rows, a table of examples, a JSON footer, and the
footer's length.
"""

import hashlib
import json
import math
from array import array
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lorakit.errors import DataError
from lorakit.files import replacing
from lorakit.tasks.encoder import Encoded, Example, token_count

SUFFIX = ".tokens"
_ROW = np.dtype([(name, np.int64) for name in ("status", "number", "remarks")] + [("keys", np.int64, 2)])


def write_store(
    path: Path, rows: Iterable[tuple[int, Encoded]], extras: Callable[[], dict[str, Any]]
) -> None:
    """Stream numbered rows to `path`, which appears whole or not at all. `extras()` goes into the footer."""
    row_table, example_table, size = array("q"), array("q"), 0
    remark_sets: dict[tuple[str, ...], int] = {(): 0}
    schema = None
    with replacing(path) as draft, draft.open("wb") as stream:
        for position, (number, (examples, status, remarks, keys)) in enumerate(rows):
            row_table.extend((status, number, remark_sets.setdefault(remarks, len(remark_sets)), *keys))
            for example in examples:
                layout = [(name, values.dtype.str, values.ndim) for name, values in example.items()]
                if layout != (schema := schema or layout):
                    raise DataError(f"all examples must have the same arrays, but got {schema} and {layout}.")
                shapes = [length for values in example.values() for length in values.shape]
                arrays = {name: values.tobytes() for name, values in example.items()}
                content = b"".join(arrays.values())
                identity = b"".join([each for name, each in arrays.items() if name[0] != "_"])
                digest = int.from_bytes(
                    hashlib.sha256(
                        identity
                        + repr(
                            [each.shape for name, each in example.items() if name[0] != "_" and each.size]
                        ).encode()
                    ).digest()[:8],
                    signed=True,
                )
                example_table.extend((position, size, token_count(example), digest, *shapes))
                size += stream.write(content)
        summary = {
            "bytes": size,
            "rows": len(row_table) * row_table.itemsize // _ROW.itemsize,
            "schema": schema or [],
            "remarks": list(remark_sets),
        }
        footer = json.dumps(summary | extras()).encode()
        stream.write(row_table)
        stream.write(example_table)
        stream.write(footer + len(footer).to_bytes(8, "little"))


class Store:
    """An open file of examples. Raises `OSError`, `ValueError` or `KeyError` if it is missing or damaged.

    Only its path is sent to a rank, which opens it on arrival. An open file outlives its name, so the cache
    can be deleted during a run.
    """

    def __init__(self, path: Path) -> None:
        self.path, self._content = path, np.asarray(np.memmap(path, np.uint8, mode="r"))
        end = len(self._content) - 8 - int.from_bytes(self._content[-8:].tobytes(), "little")
        self.footer: dict[str, Any] = json.loads(self._content[max(end, 0) : -8].tobytes())
        self._schema = [(name, np.dtype(dtype), ndim) for name, dtype, ndim in self.footer["schema"]]
        tables = self._content[self.footer["bytes"] : end]
        rows_end = self.footer["rows"] * _ROW.itemsize
        #: Each row's status, its number in the source, the index of its remarks in the footer, and its keys.
        self.rows = tables[:rows_end].view(_ROW)
        self._table = tables[rows_end:].view(np.int64).reshape(-1, 4 + sum(each[2] for each in self._schema))
        #: For each example: the position of its row, its tokens, and a digest of its arrays.
        self.row_of, self.tokens, self.digests = self._table[:, 0], self._table[:, 2], self._table[:, 3]

    def __len__(self) -> int:
        return len(self._table)

    def __getitem__(self, index: int) -> Example:
        _, start, _, _, *lengths = self._table[index].tolist()
        example = {}
        for name, dtype, ndim in self._schema:
            shape, lengths = lengths[:ndim], lengths[ndim:]
            example[name] = np.frombuffer(self._content, dtype, math.prod(shape), start).reshape(shape).copy()
            start += example[name].nbytes
        return example

    def __reduce__(self) -> tuple[Any, ...]:
        if not self.path.exists():
            with replacing(self.path) as draft:
                self._content.tofile(draft)
        return _reopen, (self.path,)


def _reopen(path: Path) -> Store:
    try:
        return Store(path)
    except (OSError, ValueError) as error:
        raise DataError(f"the tokenised data in {path} is gone. Run again to rebuild it.") from error


@dataclass(eq=False)
class StoredExamples:
    """Some of a store's examples."""

    store: Store
    indices: np.ndarray

    @classmethod
    def of_rows(cls, store: Store, rows: np.ndarray) -> "StoredExamples":
        return cls(store, np.flatnonzero(np.isin(store.row_of, rows)).astype(np.uint32))

    @property
    def rows(self) -> np.ndarray:
        return self.store.row_of[self.indices]

    @property
    def tokens(self) -> np.ndarray:
        return self.store.tokens[self.indices]

    @property
    def example_digests(self) -> np.ndarray:
        return self.store.digests[self.indices]

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> Example:
        return self.store[self.indices[index]]
