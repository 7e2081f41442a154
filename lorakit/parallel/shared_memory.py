"""FSDP2's collectives through shared memory, which CPU ranks on one Linux machine use instead of sockets.

Each rank writes its part into a buffer that all ranks have mapped, waits at a barrier, and reads the rest.
The barrier is gloo's, so timeouts, dead ranks and stall reports work as for any other collective.
"""

import math
import mmap
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lorakit.errors import ConfigError
from lorakit.parallel import events, process

_SMALLEST_UNIT_BYTES = 2 * 2**20
_SMALLEST_BUFFER_BYTES = 8 * 2**20
#: The buffers stay in memory, so a unit that is a larger share of the model goes through them in pieces.
_LARGEST_BUFFER_SHARE = 1 / 8


def use_shared_memory(model: nn.Module, units: Sequence[Any], group: Any, prefetch: int) -> None:
    """Send the large units' collectives through shared memory, if all ranks of `group` can map it."""
    sizes = {unit: _padded_bytes(unit, group.size()) for unit in units}
    large = [unit for unit in units if sizes[unit] >= _SMALLEST_UNIT_BYTES]
    if not large or group.size() == 1 or process.device().type != "cpu":
        return
    limit = _LARGEST_BUFFER_SHARE * _padded_bytes(model, group.size())
    size = max([_SMALLEST_BUFFER_BYTES, *(size for size in sizes.values() if size <= limit)])
    size += -size % mmap.PAGESIZE
    count = max(prefetch, 1) + 2  # The gathers that run ahead, the running one, and one for any other use.
    if memory := _open_shared_memory(group, count * size):
        buffers = _Buffers(torch.frombuffer(memory, dtype=torch.uint8).split(size), group)
        for unit in large:
            unit.set_custom_all_gather(_AllGather(buffers))
            unit.set_custom_reduce_scatter(_ReduceScatter(buffers))


class _Buffers:
    """Hands out the shared buffers. All ranks make the same calls, so they all get the same buffer.

    A buffer that this rank has released is free after the next barrier, when every rank has released it.
    """

    def __init__(self, buffers: Sequence[Tensor], group: Any) -> None:
        self.size = len(buffers[0])
        self._group = group
        self._free, self._released = list(reversed(buffers)), list[Tensor]()

    @property
    def available(self) -> int:
        return len(self._free) + len(self._released)

    def take(self) -> Tensor:
        if not self._free:
            self.barrier()
        return self._free.pop()  # The latest one, since a buffer that is never used takes no memory.

    def release(self, buffer: Tensor) -> None:
        self._released.append(buffer)

    def barrier(self) -> None:
        dist.barrier(self._group)
        self._free += self._released
        self._released.clear()

    @contextmanager
    def exchanged(self, mine: Tensor) -> Iterator[Tensor]:
        """Yield every rank's `mine`, stacked. It is valid only inside the block."""
        buffer, ranks = self.take(), self._group.size()
        stacked = buffer[: ranks * mine.nbytes].view(mine.dtype).view(ranks, *mine.shape)
        stacked[self._group.rank()].copy_(mine)
        self.barrier()
        yield stacked
        self.release(buffer)


class _AllGather:
    """FSDP2 copies this rank's shards into the tensor from `allocate`, and later the whole weights out of it.

    If that tensor is a shared buffer, the all-gather itself is therefore only a barrier.
    """

    def __init__(self, buffers: _Buffers) -> None:
        self._buffers = buffers
        self._taken: Tensor | None = None

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        needed = math.prod(size) * dtype.itemsize
        # FSDP2 may hold a prefetched unit's buffer for long, so the last buffer is never given to it.
        if needed > self._buffers.size or self._buffers.available == 1:
            return torch.empty(*size, dtype=dtype, device=device)
        self._taken = self._buffers.take()
        return self._taken[:needed].view(dtype)

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: Any, async_op: bool = False
    ) -> dist.Work | None:
        buffers, taken, self._taken = self._buffers, self._taken, None
        with _reported("gathering", group, output_tensor):
            if taken is not None:
                buffers.barrier()
                return _BeforeReading(partial(buffers.release, taken))
            shards, me = output_tensor.view(torch.uint8).view(group.size(), -1), group.rank()
            for pieces in shards.split(buffers.size // group.size(), dim=1):
                with buffers.exchanged(pieces[me]) as theirs:
                    pieces[:me].copy_(theirs[:me])
                    pieces[me + 1 :].copy_(theirs[me + 1 :])
            return None


class _BeforeReading(dist.Work):
    """Calls `action` when FSDP2 is about to copy the weights out. It does so before its next collective."""

    def __init__(self, action: Callable[[], None]) -> None:
        super().__init__()
        self._actions = [action]

    def wait(self, timeout: Any = None) -> bool:
        while self._actions:
            self._actions.pop()()
        return True


class _ReduceScatter:
    """Each rank adds up the part of all ranks' gradients that belongs to its own shards."""

    def __init__(self, buffers: _Buffers) -> None:
        self._buffers = buffers

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: Any, op: Any, async_op: bool = False
    ) -> None:
        if op not in (dist.ReduceOp.SUM, dist.ReduceOp.AVG):
            raise ConfigError("CPU ranks only sum or average gradients. Leave FSDP2's divide factor unset.")
        ranks = group.size()
        step = self._buffers.size // (ranks * ranks * input_tensor.element_size())
        by_owner = input_tensor.view(ranks, -1)
        with _reported("scattering", group, input_tensor):
            for total, pieces in zip(output_tensor.split(step), by_owner.split(step, dim=1), strict=True):
                with self._buffers.exchanged(pieces) as theirs:
                    first, second, *others = theirs[:, group.rank()]
                    torch.add(first, second, out=total)
                    for other in others:
                        total += other
            if op == dist.ReduceOp.AVG:
                output_tensor /= ranks


@contextmanager
def _reported(event: events.Event, group: Any, whole: Tensor) -> Iterator[None]:
    events.emit(event, group, whole.nbytes)
    yield
    events.emit("exchanged", group)


def _padded_bytes(unit: nn.Module, ranks: int) -> int:
    """An upper bound on the unit's all-gather, for which FSDP2 pads each weight's rows to equal shards."""
    return sum(
        (len(weight) + ranks - 1) * weight.shape[1:].numel() * weight.element_size()
        for weight in unit.parameters()
        if weight.ndim
    )


def _open_shared_memory(group: Any, size: int) -> mmap.mmap | None:
    """Map an anonymous file of the group's first rank through /proc. A crash leaves nothing behind."""
    is_wanted = hasattr(os, "memfd_create") and os.environ.get("LORAKIT_SHARED_MEMORY") != "0"
    if not all(process.all_gather(is_wanted, group)):
        return None
    name, memory = f"lorakit-{os.urandom(8).hex()}", None
    with open(os.memfd_create(name), "r+b") as mine:
        mine.truncate(size)
        path, name = process.all_gather((f"/proc/{os.getpid()}/fd/{mine.fileno()}", name), group)[0]
        # On another machine that path doesn't exist, or is a different file.
        with suppress(OSError):
            if name in os.readlink(path):
                with open(path, "r+b") as first:
                    memory = mmap.mmap(first.fileno(), size)
        return memory if all(process.all_gather(memory is not None, group)) else None
