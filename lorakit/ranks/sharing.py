"""Pools of ranks share the GPUs, so what one keeps between jobs has to make way for another's job."""

import os
import weakref
from collections.abc import Callable
from typing import Protocol

from lorakit.ranks.job import Job

_TIME_TO_DROP = 30.0


class GpuPool(Protocol):
    def drop_spares_if_idle(self) -> Job | None:
        """The job that drops them, or None if the pool is busy or keeps nothing."""


gpu_pools: weakref.WeakSet[GpuPool] = weakref.WeakSet()


def make_room(*, beside: GpuPool | None = None) -> None:
    """Have this process's idle GPU ranks drop their spares, such as the last run's model."""
    jobs = [pool.drop_spares_if_idle() for pool in list(gpu_pools) if pool is not beside]
    for job in filter(None, jobs):
        job.wait(_TIME_TO_DROP)  # If it fails, those ranks are replaced, which frees as much.


def may_use_spares(function: Callable[..., object]) -> bool:
    """lorakit's own jobs reuse the spares or drop them. A user's function needs the room."""
    return (getattr(function, "__module__", None) or "").partition(".")[0] in ("lorakit", "builtins")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=gpu_pools.clear)
