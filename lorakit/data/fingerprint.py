"""Digests of examples, which tell whether a run is given the data that it had before."""

import dataclasses
import hashlib
import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from lorakit.data.store import StoredExamples
from lorakit.engine.objective import Examples

#: How much is read of a dataset that makes each example when asked. Time would differ from run to run.
LAZY_EXAMPLES, LAZY_BYTES = 10_000, 1 << 24
_SAMPLED = 16
_CHUNK_BYTES, _CHUNK_ROWS = 1 << 24, 4096


class Fingerprint(NamedTuple):
    """A digest, and a clause for each thing that it doesn't cover."""

    digest: str
    gaps: list[str]


def examples_fingerprint(examples: Examples, seed: int) -> Fingerprint:
    """A digest of all the examples, in order. `seed` is the experiment's, for those that draw noise."""
    digest = _ExampleDigest(seed)
    digest.add_rows(examples, np.arange(len(examples)))
    return Fingerprint(digest.hash.hexdigest(), list(dict.fromkeys(digest.gaps)))


def sampled_fingerprint(dataset: Examples, seed: int) -> str:
    """What the first release stored: the length and a few examples, if those are the same at each read."""
    examples = _stable_sample(dataset, np.arange(len(dataset)), seed)
    return hashlib.sha256(repr((len(dataset), examples)).encode()).hexdigest()


class _ExampleDigest:
    def __init__(self, seed: int) -> None:
        self.seed = seed
        self.hash = hashlib.sha256()
        self.size = 0
        self.gaps: list[str] = []

    def add_rows(self, dataset: Any, rows: np.ndarray) -> None:
        """Those rows of a dataset, in bulk where it holds them so."""
        self.add(len(rows))
        if not len(rows):
            return
        # A subclass that makes its examples in a way of its own has to be read.
        read = type(dataset).__getitem__
        if read is Subset.__getitem__:
            self.add_rows(dataset.dataset, np.asarray(dataset.indices)[rows])
        elif read is TensorDataset.__getitem__:
            for tensor in dataset.tensors:
                self.add_rows(tensor, rows)
        elif read is ConcatDataset.__getitem__:
            parts = np.searchsorted(dataset.cumulative_sizes, rows, side="right")
            self.add(parts)
            for number, start in enumerate([0, *dataset.cumulative_sizes[:-1]]):
                self.add_rows(dataset.datasets[number], rows[parts == number] - start)
        elif isinstance(dataset, np.ndarray) or (isinstance(dataset, Tensor) and not dataset.is_sparse):
            step = max(_CHUNK_BYTES // max(dataset[:1].nbytes, 1), 1)
            for start in range(0, len(rows), step):
                self.add(dataset[rows[start : start + step]])
        elif read in (list.__getitem__, tuple.__getitem__, range.__getitem__, StoredExamples.__getitem__):
            for row in rows.tolist():
                self.add(dataset[row])
        elif hasattr(dataset, "select_columns"):  # a datasets.Dataset
            table = dataset.with_format("arrow")
            for start in range(0, len(rows), _CHUNK_ROWS):
                for column in table[rows[start : start + _CHUNK_ROWS].tolist()].columns:
                    self._add_arrow(column.combine_chunks())
            self.add(_stable_sample(dataset, rows, self.seed))  # its format or transform
        else:
            self._add_lazy(dataset, rows)

    def add(self, value: Any) -> None:
        if value is None or isinstance(value, str | bytes | int | float):
            self._update(repr(value).encode())
        elif isinstance(value, Tensor):
            dense = value.detach().cpu().to_dense().resolve_conj()
            self.add(dense.float().numpy() if dense.dtype == torch.bfloat16 else dense.numpy())
        elif isinstance(value, Mapping):
            self.add(list(value.items()))
        elif isinstance(value, list | tuple):
            if all(type(item) in (str, int, float) for item in value):
                self._update(repr(list(value)).encode())
            else:
                self.add(len(value))
                for item in value:
                    self.add(item)
        elif hasattr(value, "__array_interface__"):  # NumPy's values, and images
            array = np.asarray(value)
            self.add((array.dtype.str, *array.shape))
            if array.dtype == object:
                self.add(array.tolist())
            else:
                self._update(array.tobytes())
        elif dataclasses.is_dataclass(value):
            self.add([getattr(value, field.name) for field in dataclasses.fields(value)])
        else:  # its repr may hold its address
            self.add(type(value).__name__)
            self.gaps.append(f"what a value of type {type(value).__name__} holds")

    def _add_lazy(self, dataset: Any, rows: np.ndarray) -> None:
        if _stable_sample(dataset, rows, self.seed) is None:
            self.gaps.append("anything but its length, since its examples differ from read to read")
            return
        # Shuffled, so that what fits in the limits is spread over the dataset.
        order = np.random.RandomState(0).permutation(rows)[:LAZY_EXAMPLES].tolist()
        limit, count = self.size + LAZY_BYTES, 0
        with _seeded(self.seed):
            while count < len(order) and (self.size < limit or count < _SAMPLED):
                self.add(dataset[order[count]])
                count += 1
        if count < len(rows):
            self.gaps.append(f"more than {count:,} of {len(rows):,} examples, which are made one at a time")

    def _add_arrow(self, column: Any) -> None:
        # The values and not the buffers, whose layout depends on how the table was made.
        self.add(column.is_null().to_numpy(zero_copy_only=False))
        column = getattr(column, "storage", column).drop_null()
        if hasattr(column, "value_lengths"):  # lists
            self.add(column.value_lengths().to_numpy())
            self._add_arrow(column.flatten())
        elif column.type.num_fields:  # structs
            for field in column.flatten():
                self._add_arrow(field)
        else:
            self.add(column.to_numpy(zero_copy_only=False))

    def _update(self, content: bytes) -> None:
        self.hash.update(b"%d:" % len(content))
        self.hash.update(content)
        self.size += len(content)


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    states = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            random.seed(seed)
            np.random.seed(seed % 2**32)
            torch.default_generator.manual_seed(seed)
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


def _stable_sample(dataset: Examples, rows: np.ndarray, seed: int) -> list[Any] | None:
    indices = rows[np.unique(np.linspace(0, len(rows) - 1, _SAMPLED).astype(int))].tolist()

    def read() -> list[Any]:
        with _seeded(seed):
            return [_summary(dataset[index]) for index in indices]

    examples = read()
    return examples if all(read() == examples for _ in range(2)) else None


def _summary(value: Any) -> Any:
    # Stored runs hold digests of this, so it can't change.
    if isinstance(value, Tensor):
        value = value.detach().cpu()
        value = (value.double() if value.is_floating_point() else value).to_dense().numpy()
    if isinstance(value, np.ndarray):
        content = value.tolist() if value.dtype == object else hashlib.sha256(value.tobytes()).hexdigest()
        return value.shape, _summary(content)
    if isinstance(value, Mapping):
        return [(str(key), _summary(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return [_summary(item) for item in value]
    return repr(value) if isinstance(value, str | bytes | int | float | np.generic) else type(value).__name__
