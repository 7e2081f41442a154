"""Digests of data, of files and of a base's weights, which tell whether a run has what it had before."""

import dataclasses
import functools
import hashlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from lorakit.compat.tensors import local_tensor
from lorakit.compat.transformers_internals import kept_in_fp32
from lorakit.files import StrPath, known_sha256
from lorakit.parallel import process, shards
from lorakit.parallel.model_tensors import frozen
from lorakit.parallel.randomness import own_random_state

#: How much is read of a dataset that makes each example on demand. A time limit would vary from run to run.
LAZY_EXAMPLES, LAZY_BYTES = 10_000, 1 << 24
_SAMPLED = 16
_CHUNK_BYTES, _CHUNK_ROWS = 1 << 24, 4096
_ELEMENTS_AT_ONCE = 2**18  # Each piece of a weight is widened to 64 bits.


def file_digests(folder: StrPath, patterns: Iterable[str]) -> dict[str, str]:
    files = (file for pattern in patterns for file in Path(folder).expanduser().glob(pattern))
    return {file.name: known_sha256(file) for file in files if file.is_file()}


def adapter_digests(adapter: StrPath) -> dict[str, str]:
    """The digests of an adapter that is one file, a PEFT folder or a diffusers folder."""
    if (path := Path(adapter).expanduser()).is_file():
        return {"file": known_sha256(path)}
    return file_digests(path, ["adapter_*"]) or file_digests(path, ["pytorch_lora_weights.*"])


class DataDigest(NamedTuple):
    """A digest, and a clause for each thing that it doesn't cover."""

    digest: str
    gaps: list[str]


def data_digest(examples: Any, seed: int) -> DataDigest:
    """A digest of all the examples, in order. `seed` serves those that draw random numbers."""
    digest = _ExampleDigest(seed)
    with process.using_device("cpu"):  # Seeding must not start CUDA in the caller.
        digest.add_rows(examples, np.arange(len(examples)))
    return DataDigest(digest.hash.hexdigest(), list(dict.fromkeys(digest.gaps)))


def example_key(example: Any) -> int:
    """A number that equal examples share, or 0 if the example holds something that can't be compared."""
    digest = _ExampleDigest(seed=0)
    digest.add(example)
    return 0 if digest.gaps else int.from_bytes(digest.hash.digest()[:8], signed=True)


class _ExampleDigest:
    def __init__(self, seed: int) -> None:
        self.seed = seed
        self.hash = hashlib.sha256()
        self.size = 0
        self.gaps: list[str] = []

    def add_rows(self, dataset: Any, rows: np.ndarray) -> None:
        """Add these rows of a dataset, in bulk if it stores them as arrays."""
        self.add(len(rows))
        if not len(rows):
            return
        # A subclass that makes its examples in its own way has to be read one example at a time.
        read = type(dataset).__getitem__
        if hasattr(dataset, "example_digests"):  # lorakit's cache has hashed each example already.
            self.add(dataset.example_digests[rows])
        elif read is Subset.__getitem__:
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
        elif read in (list.__getitem__, tuple.__getitem__, range.__getitem__):
            for row in rows.tolist():
                self.add(dataset[row])
        elif hasattr(dataset, "select_columns"):  # a datasets.Dataset
            table = dataset.with_format("arrow")
            for start in range(0, len(rows), _CHUNK_ROWS):
                for column in table[rows[start : start + _CHUNK_ROWS].tolist()].columns:
                    self._add_arrow(column.combine_chunks())
            self.add(stable_sample(dataset, rows, self.seed))  # its format or transform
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
        if stable_sample(dataset, rows, self.seed) is None:
            self.gaps.append("anything but its length, since its examples differ from read to read")
            return
        # Shuffled, so that what fits in the limits is spread over the dataset.
        order = np.random.RandomState(0).permutation(rows)[:LAZY_EXAMPLES].tolist()
        limit, count = self.size + LAZY_BYTES, 0
        with own_random_state(self.seed):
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


def stable_sample(dataset: Any, rows: np.ndarray, seed: int) -> list[Any] | None:
    """A summary of a few examples, or None if they differ from read to read."""
    indices = rows[np.unique(np.linspace(0, len(rows) - 1, _SAMPLED).astype(int))].tolist()

    def read() -> list[Any]:
        with own_random_state(seed):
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


def base_digest(model: nn.Module) -> str:
    """A digest of the frozen weights. It is the same in every layout, because sums of integers don't round.

    Its first half sums each weight's bits. Its second half also sees their order, since it multiplies each
    element by a number for each of its indices. Checkpoints store it, so it can't change.
    """
    weights = frozen(model)
    # Weights that stay in fp32 count as if they had the low precision of the rest.
    low = next((w.dtype for w in weights.values() if w.dtype in (torch.float16, torch.bfloat16)), None)
    kept = kept_in_fp32(model, low or torch.float32)
    by_device: dict[torch.device, dict[str, Tensor]] = {}
    local: dict[str, list[int]] = {}
    for name, weight in weights.items():
        counted_as = weight.to(low) if weight in kept and weight.is_floating_point() else weight
        if local_tensor(weight).is_cpu:  # Keeping many small tensors would stop the heap from shrinking.
            local[name] = _sums(counted_as).tolist()
        else:
            by_device.setdefault(local_tensor(weight).device, {})[name] = _sums(counted_as)
    for sums in by_device.values():  # One copy to the host for all weights.
        local |= zip(sums, torch.stack(list(sums.values())).tolist(), strict=True)
    by_rank = process.all_gather(local)
    plain, ordered = [], []
    for name, weight in weights.items():
        # If a weight isn't split, every rank has counted all of it.
        counted = by_rank if shards.copies(weight) < process.world_size() else by_rank[:1]
        plain.append((name, tuple(weight.shape), sum(sums[name][0] for sums in counted)))
        ordered.append((name, sum(sums[name][1] for sums in counted) % 2**64))
    return f"{_hash(plain)}-{_hash(ordered)}"


def _sums(weight: Tensor) -> Tensor:
    """This rank's terms of the plain and of the ordered sum. Products overflow, which wraps exactly."""
    shard, part = shards.local_shard(weight), local_tensor(weight)
    sums = torch.zeros(2, dtype=torch.int64, device=part.device)
    if not shard.is_first_copy or not part.numel():
        return sums
    *outer, columns = (
        _multipliers(dim, span, part.device) for dim, span in enumerate(shard.region or [slice(0, 1)])
    )
    rows = functools.reduce(torch.kron, outer, columns.new_ones(1))
    integers = {1: torch.int8, 2: torch.int16}.get(part.element_size(), torch.int32)
    bits = part.reshape(len(rows), len(columns), 1).contiguous().view(integers)
    count = max(1, _ELEMENTS_AT_ONCE * (1 if part.is_cpu else 64) // len(columns))
    for piece, multipliers in zip(bits.split(count), rows.split(count), strict=True):
        wide = piece.sum(-1, dtype=torch.int64) if piece.shape[-1] > 1 else piece[..., 0].long()
        sums[0] += wide.sum()
        sums[1] += (wide.mul_(columns).sum(1) * multipliers).sum()
    return sums


def _multipliers(dim: int, span: slice, device: torch.device) -> Tensor:
    """An odd number that looks random, for each index of a dimension."""
    numbers = (torch.arange(span.start, span.stop, device=device) * 8 + dim + 1) * 0x2545F4914F6CDD1D
    return (numbers ^ (numbers >> 29)) * 0x1B03738712FAD5C9 | 1


def _hash(entries: object) -> str:
    return hashlib.sha256(repr(entries).encode()).hexdigest()
