"""Which examples a step sees, and which of them are this rank's."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from torch import Generator
from torch.utils.data import DataLoader

from lorakit.checks import require_count, require_seed
from lorakit.errors import ConfigError, DataError
from lorakit.parallel.layout import Layout


@functools.lru_cache(maxsize=2)
def epoch_order(examples: int, epoch: int, seed: int, shuffle: bool) -> np.ndarray:
    """The order of an epoch. It doesn't depend on the layout or on what ran before."""
    # NumPy promises that RandomState's stream never changes, so stored runs resume in the same order.
    return (
        np.random.RandomState([seed % 2**32, epoch]).permutation(examples) if shuffle else np.arange(examples)
    )


def split_evenly(batch: Sequence[int], parts: int, index: int) -> list[int]:
    """One of `parts` runs of a batch whose lengths differ by at most one."""
    size, extra = divmod(len(batch), parts)
    start = index * size + min(index, extra)
    return list(batch[start : start + size + (index < extra)])


def require_batch_fits(batch_size: int, data_ranks: int) -> None:
    if batch_size < data_ranks:
        raise ConfigError(
            f"batch_size={batch_size} is the global batch, and can't feed {data_ranks} data ranks. "
            f"Raise it to at least {data_ranks}, or use fewer ranks."
        )


class _BatchSampler:
    def __init__(
        self, examples: int, layout: Layout, batch_size: int, shuffle: bool, seed: int, drop_last: bool
    ) -> None:
        self.examples, self.batch_size, self.shuffle, self.seed = examples, batch_size, shuffle, seed
        self.parts, self.index = layout.data_size(), layout.data_rank()
        self.epoch = 0
        full, rest = divmod(examples, batch_size)
        batches = full + 1 if rest and not drop_last else full
        self.starts = [batch * batch_size for batch in range(batches)]
        if 0 < rest < self.parts and len(self.starts) > max(full, 1):
            self.starts.pop()  # Too few for every rank to get one, so they join the batch before.
        self.end = full * batch_size if drop_last else examples

    def __len__(self) -> int:
        return len(self.starts)

    def __iter__(self) -> Iterator[list[int]]:
        order = epoch_order(self.examples, self.epoch, self.seed, self.shuffle)
        self.epoch += 1
        for start, stop in zip(self.starts, [*self.starts[1:], self.end], strict=False):
            yield split_evenly(order[start:stop].tolist(), self.parts, self.index)


def loader(
    dataset: Any,
    layout: Layout,
    *,
    batch_size: int = 8,
    shuffle: bool = False,
    seed: int = 0,
    drop_last: bool = False,
    collate: Callable[[list[Any]], Any] | None = None,
    **options: Any,
) -> DataLoader[Any]:
    """A DataLoader over this rank's share of each global batch of `batch_size` examples.

    The ranks of a tensor group get the same share. No example is repeated, and all ranks get the same
    number of batches: a last batch with fewer examples than data ranks joins the one before it.
    Where shares differ in size, use `sync_gradients(count=)`. With `shuffle`, each pass is a new epoch.
    Other `options`, such as `num_workers`, go to the DataLoader.
    """
    require_count("batch_size", batch_size)
    if seed > 0:
        require_seed(seed)
    require_batch_fits(batch_size, layout.data_size())
    if not hasattr(dataset, "__len__") or len(dataset) < layout.data_size():
        raise DataError(
            f"lk.loader needs a dataset with a length of at least {layout.data_size()}, its data ranks."
        )
    sampler = _BatchSampler(len(dataset), layout, batch_size, shuffle, seed, drop_last)
    # With a generator of its own, the loader leaves the random numbers of dropout alone.
    options = {
        "collate_fn": collate,
        "generator": Generator().manual_seed(seed + layout.data_rank()),
    } | options
    return DataLoader(dataset, batch_sampler=sampler, **options)
