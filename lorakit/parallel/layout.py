"""How a model and its batches are spread over the ranks.

Which examples a step sees, and which of them are this rank's.
"""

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

# Making a mesh makes process groups, so warm ranks keep theirs for as long as the default group lives.
_meshes: dict[tuple[Any, tuple[int, ...]], DeviceMesh] = {}


@dataclass(frozen=True, kw_only=True)
class Layout(Settings):
    """A grid of `replicate` x `shard` x `tensor` ranks.

    `replicate` alone is DDP, `shard` is FSDP2, both are HSDP, and `tensor` combines with each.
    A size may be `"auto"`: `tensor` then takes one machine's ranks, and another size what is left.

    - `adapters="replicated"` keeps whole trainable parameters on every rank beside a sharded base.
    - `reshard=False` keeps gathered blocks from forward to backward: less traffic, more memory.
    - `prefetch=n` gathers n blocks ahead. At 0, FSDP2 overlaps as it does by default.
    - `cpu_offload=True` keeps shards, their gradients and the optimizer's state on the CPU.
    - `recompute=True` drops each block's activations and computes them again in backward.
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
        for flag in ("reshard", "cpu_offload", "recompute"):
            require_choice(f"Layout's {flag}", getattr(self, flag), (True, False))
        vars(self)["prefetch"] = int(self.prefetch) if isinstance(self.prefetch, bool) else self.prefetch
        require_count("Layout's prefetch", self.prefetch, 0)
        if self.blocks is not None:
            vars(self)["blocks"] = (
                (self.blocks,) if isinstance(self.blocks, str | type) else tuple(self.blocks)
            )

    @property
    def ranks(self) -> int | None:
        """How many ranks the layout takes, or None while a size is `"auto"`."""
        sizes = [getattr(self, axis) for axis in AXES]
        return None if "auto" in sizes else math.prod(sizes)

    def sizes(self, ranks: int | None = None) -> tuple[int, int, int]:
        """(replicate, shard, tensor) on this many ranks: by default, the ones that this runs on."""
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
            raise ConfigError(_misfit(replicate, shard, tensor, ranks))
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
        """Into how many slices a batch is cut. The ranks of a tensor group share one."""
        replicate, shard, _ = self.sizes()
        return replicate * shard

    def data_rank(self) -> int:
        """Which slice of a batch is this rank's."""
        return process.rank() // self.sizes()[2]

    def __repr__(self) -> str:
        changed = (f"{k}={v!r}" for k, v in vars(self).items() if v != getattr(Layout, k))
        return f"Layout({', '.join(changed)})"


def meshes_of(world: Any) -> list[DeviceMesh]:
    """Those that layouts have made of this default group."""
    return [mesh for (group, _), mesh in _meshes.items() if group is world]


def uses_fsdp(layout: Layout) -> bool:
    """For a resolved layout. DDP's reducer can't hold DTensors or offload, so FSDP2 does, with one shard."""
    return layout.shard != 1 or layout.cpu_offload or 1 not in (layout.replicate, layout.tensor)


def _misfit(replicate: int, shard: int, tensor: int, ranks: int) -> str:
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
