"""FSDP2's all-gather through shared memory, for CPU ranks on one Linux machine.

gloo sends even a neighbour's shard through a socket. Here each rank copies its shard into a small shared
window, the ranks meet at a barrier, and each copies the others' out. Every rank still keeps only its shard.
"""

import mmap
import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lorakit.parallel import events, process

_SLOT_BYTES = 4 * 2**20
_WORTH_IT_BYTES = 2 * 2**20


def gather_through_shared_memory(units: Sequence[Any], group: Any) -> None:
    """Switch the large FSDP2 units over, if all the ranks of `group` can open one window."""
    large = [unit for unit in units if _bytes(unit) >= _WORTH_IT_BYTES]
    if large and group.size() > 1 and process.device().type == "cpu" and (window := _open_window(group)):
        gather = _SharedGather(window, group.size())
        for unit in large:
            unit.set_custom_all_gather(gather)


class _SharedGather:
    def __init__(self, window: mmap.mmap, ranks: int) -> None:
        # Two sets of slots take turns, so a set is written again only after a later barrier.
        self._slots = torch.frombuffer(window, dtype=torch.uint8).view(2, ranks, _SLOT_BYTES)
        self._turn = 0

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: Any, async_op: bool = False
    ) -> None:
        # FSDP2 has put this rank's shard into its place in the output already.
        shards, me = output_tensor.view(torch.uint8).view(group.size(), -1), group.rank()
        events.emit("gathering", group, output_tensor.nbytes)
        for pieces in shards.split(_SLOT_BYTES, dim=1):
            self._turn ^= 1
            slots = self._slots[self._turn, :, : pieces.shape[1]]
            slots[me].copy_(pieces[me])
            dist.barrier(group)
            pieces[:me].copy_(slots[:me])
            pieces[me + 1 :].copy_(slots[me + 1 :])
        events.emit("gathered", group)


def _bytes(unit: nn.Module) -> int:
    return sum(parameter.numel() * parameter.element_size() for parameter in unit.parameters())


def _open_window(group: Any) -> mmap.mmap | None:
    """Memory with no name, so none is left behind. The others reach it through its maker's /proc entry."""

    def from_all(value: Any) -> list[Any]:
        values: list[Any] = [None] * group.size()
        dist.all_gather_object(values, value, group=group)
        return values

    wanted = hasattr(os, "memfd_create") and os.environ.get("LORAKIT_SHARED_MEMORY") != "0"
    if not all(from_all(wanted)):
        return None
    name, size, window = f"lorakit-{os.urandom(8).hex()}", 2 * group.size() * _SLOT_BYTES, None
    with open(os.memfd_create(name), "r+b") as mine:
        mine.truncate(size)
        path, name = from_all((f"/proc/{os.getpid()}/fd/{mine.fileno()}", name))[0]
        # On another machine that path is absent, or is something else.
        with suppress(OSError):
            if name in os.readlink(path):
                with open(path, "r+b") as first:
                    window = mmap.mmap(first.fileno(), size)
        return window if all(from_all(window is not None)) else None
