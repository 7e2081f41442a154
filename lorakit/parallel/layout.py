"""How a model and its batches are spread over the ranks: `Layout`, and a data loader that follows it."""

import functools
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch.distributed as dist
from torch import Generator
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.utils.data import DataLoader

from lorakit.checks import Settings, plain_numbers, require_choice, require_count, require_seed
from lorakit.compat.distributed import copy_world_timeout, mesh_without_group
from lorakit.errors import ConfigError, DataError
from lorakit.parallel import process

AXES = ("replicate", "shard", "tensor")
Size = int | Literal["auto"]
# Creating a mesh creates process groups, so meshes are cached for as long as the default group exists.
_meshes: dict[tuple[Any, tuple[int, ...]], DeviceMesh] = {}


@dataclass(frozen=True, kw_only=True)
class Layout(Settings):
    """A grid of `replicate` x `shard` x `tensor` ranks.

    `replicate` alone is DDP, `shard` is FSDP2, both are HSDP, and `tensor` combines with each.
    A size may be `"auto"`: `tensor` then takes one machine's ranks, and the other sizes take the rest.

    - `adapters="replicated"` shards only the base, and keeps trainable parameters whole on every rank.
    - `reshard=False` keeps gathered blocks from forward to backward: less traffic, more memory.
    - `prefetch=n` gathers n blocks ahead. At 0, FSDP2 overlaps as it does by default.
    - `cpu_offload=True` keeps shards, their gradients and the optimizer's state on the CPU.
    - `recompute=True` drops each block's activations and computes them again in backward.
    - `offload_activations=True`, with `recompute`, keeps each block's input in CPU memory until backward.
    - `blocks` lists what FSDP2 wraps, as classes, class names or patterns such as `"layers.*"`.
    - `tensor_plan` maps patterns to styles, such as `{"layers.*.up": "colwise"}`.
    """

    replicate: Size = 1
    shard: Size = 1
    tensor: Size = 1
    adapters: Literal["sharded", "replicated"] = "sharded"
    reshard: bool = True
    prefetch: int = 0
    cpu_offload: bool = False
    recompute: bool = False
    offload_activations: bool = False
    blocks: Sequence[str | type] | None = None
    tensor_plan: Mapping[str, str] | None = None

    def __post_init__(self) -> None:
        plain_numbers(self)
        for axis in AXES:
            if getattr(self, axis) != "auto":
                require_count(f"Layout's {axis}, unless it is 'auto',", getattr(self, axis))
        if self.replicate == self.shard == "auto":
            raise ConfigError("replicate and shard can't both be 'auto'. Give one of them a number.")
        require_choice("Layout's adapters", self.adapters, ("sharded", "replicated"))
        for flag in ("reshard", "cpu_offload", "recompute", "offload_activations"):
            require_choice(f"Layout's {flag}", getattr(self, flag), (True, False))
        if self.offload_activations and not self.recompute:
            raise ConfigError(
                "offload_activations=True moves the inputs that recomputation keeps. Add recompute=True."
            )
        vars(self)["prefetch"] = int(self.prefetch) if isinstance(self.prefetch, bool) else self.prefetch
        require_count("Layout's prefetch", self.prefetch, 0)
        if self.blocks is not None:
            vars(self)["blocks"] = (
                (self.blocks,) if isinstance(self.blocks, str | type) else tuple(self.blocks)
            )

    @property
    def ranks(self) -> int | None:
        """How many ranks the layout needs, or None if a size is `"auto"`."""
        sizes = [getattr(self, axis) for axis in AXES]
        return None if "auto" in sizes else math.prod(sizes)

    def sizes(self, ranks: int | None = None) -> tuple[int, int, int]:
        """The sizes (replicate, shard, tensor) for this many ranks, by default the current world size."""
        here = ranks is None
        ranks = process.world_size() if ranks is None else ranks
        sizes = {axis: getattr(self, axis) for axis in AXES}
        left = max(1, ranks // math.prod(size for size in sizes.values() if size != "auto"))
        if self.tensor == "auto":
            per_machine = int(os.environ["LOCAL_WORLD_SIZE"]) if here and process.under_torchrun() else ranks
            sizes["tensor"] = math.gcd(per_machine, left)
            left //= sizes["tensor"]
        replicate, shard, tensor = (left if size == "auto" else size for size in sizes.values())
        if replicate * shard * tensor != ranks:
            raise ConfigError(_size_mismatch_message(replicate, shard, tensor, ranks))
        return replicate, shard, tensor

    def resolved(self, ranks: int | None = None) -> "Layout":
        """The same layout with a number for each `"auto"`."""
        replicate, shard, tensor = self.sizes(ranks)
        return replace(self, replicate=replicate, shard=shard, tensor=tensor)

    def mesh(self) -> DeviceMesh:
        """The ranks as a DeviceMesh with the dimensions ("replicate", "shard", "tensor")."""
        sizes = self.sizes()
        process.join_torchrun()
        if not dist.is_initialized():
            return mesh_without_group(process.device().type, AXES)
        for stale in [key for key in _meshes if key[0] is not dist.group.WORLD]:
            del _meshes[stale]
        key = (dist.group.WORLD, sizes)
        if key not in _meshes:
            _meshes[key] = init_device_mesh(process.device().type, sizes, mesh_dim_names=AXES)
            copy_world_timeout(_meshes[key])
        return _meshes[key]

    def data_size(self) -> int:
        """The number of data ranks, which each get a slice of a batch. A tensor group is one data rank."""
        replicate, shard, _ = self.sizes()
        return replicate * shard

    def data_rank(self) -> int:
        """The index of this rank's slice of a batch."""
        return process.rank() // self.sizes()[2]

    def __repr__(self) -> str:
        changed = (f"{k}={v!r}" for k, v in vars(self).items() if v != getattr(Layout, k))
        return f"Layout({', '.join(changed)})"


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
            f"lk.loader needs a dataset with a length of at least {layout.data_size()}, one per data rank."
        )
    sampler = _BatchSampler(len(dataset), layout, batch_size, shuffle, seed, drop_last)
    # With its own generator, the loader doesn't disturb the random numbers that dropout draws.
    options = {
        "collate_fn": collate,
        "generator": Generator().manual_seed(seed + layout.data_rank()),
    } | options
    return DataLoader(dataset, batch_sampler=sampler, **options)


def uses_fsdp(layout: Layout) -> bool:
    """Whether a resolved layout runs on FSDP2.

    DDP can't handle DTensors or CPU offload, so FSDP2 with a single shard replaces it in those cases.
    """
    return layout.shard != 1 or layout.cpu_offload or 1 not in (layout.replicate, layout.tensor)


def meshes_of(world: Any) -> list[DeviceMesh]:
    """The cached meshes that were created under the default group `world`."""
    return [mesh for (group, _), mesh in _meshes.items() if group is world]


@functools.lru_cache(maxsize=2)
def epoch_order(examples: int, epoch: int, seed: int, shuffle: bool) -> np.ndarray:
    """The order of the examples in an epoch. It doesn't depend on the layout or on earlier epochs."""
    # NumPy promises that RandomState's stream never changes, so stored runs resume in the same order.
    return (
        np.random.RandomState([seed % 2**32, epoch]).permutation(examples) if shuffle else np.arange(examples)
    )


def split_evenly(batch: Sequence[int], parts: int, index: int) -> list[int]:
    """Slice number `index` of a batch cut into `parts` slices, whose lengths differ by at most one."""
    size, extra = divmod(len(batch), parts)
    start = index * size + min(index, extra)
    return list(batch[start : start + size + (index < extra)])


def require_batch_fits(batch_size: int, data_ranks: int) -> None:
    if batch_size < data_ranks:
        raise ConfigError(
            f"batch_size={batch_size} is the global batch, and can't feed {data_ranks} data ranks. "
            f"Raise it to at least {data_ranks}, or use fewer ranks."
        )


def _size_mismatch_message(replicate: int, shard: int, tensor: int, ranks: int) -> str:
    needed = replicate * shard * tensor
    found = f"replicate={replicate} x shard={shard} x tensor={tensor} takes {needed} ranks"
    if ranks == 1:
        return (
            f"{found}, but this is one process. Run it with lk.launch(fn, ranks={needed}), or use Layout()."
        )
    fitting = [f"Layout(shard={ranks})", f"Layout(replicate={ranks})"]
    other = "tensor" if tensor > 1 else "replicate"
    fitting += [f"Layout(shard={ranks // n}, {other}={n})" for n in range(2, min(ranks, 9)) if ranks % n == 0]
    return f"{found}, but there are {ranks}. The sizes must multiply to {ranks}, as in {', '.join(fitting)}."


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
            self.starts.pop()  # The rest can't give every rank an example, so it joins the previous batch.
        self.end = full * batch_size if drop_last else examples

    def __len__(self) -> int:
        return len(self.starts)

    def __iter__(self) -> Iterator[list[int]]:
        order = epoch_order(self.examples, self.epoch, self.seed, self.shuffle)
        self.epoch += 1
        for start, stop in zip(self.starts, [*self.starts[1:], self.end], strict=False):
            yield split_evenly(order[start:stop].tolist(), self.parts, self.index)
