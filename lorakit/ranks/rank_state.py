"""What a rank keeps between jobs, and how that makes way for other work."""

import os
import weakref
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from lorakit.parallel.process import return_freed_memory

Function = TypeVar("Function", bound=Callable[..., Any])
_SECONDS_TO_FREE = 30.0


class Resident(Protocol):
    """Work that spans several jobs, such as an open Trainer."""

    def suspend(self) -> Any:
        """Save to disk what exists only in memory, and return what is worth caching."""


class RankState:
    """A job that is marked with `takes_rank_state` gets this object as its first argument."""

    def __init__(self) -> None:
        #: Kept only to save time, so it may be dropped between any two jobs.
        self.cache: Any = None
        self.resident: Resident | None = None

    @property
    def is_empty(self) -> bool:
        return self.cache is None and self.resident is None

    def take_cache(self) -> Any:
        """Suspend the resident, and hand the cache over to the caller. Call it on every rank."""
        if self.resident is not None:
            self.cache, self.resident = self.resident.suspend(), None
        cache, self.cache = self.cache, None
        return cache

    def call(self, function: Callable[..., Any], args: list[Any], device: str) -> Any:
        """Run a job. One that doesn't ask for this state gets the ranks, and their GPUs, to itself."""
        if hasattr(function, "takes_rank_state"):
            return function(self, *args)
        self.cache = self.take_cache()
        if device == "cuda" and self.cache is not None:
            self.cache = None
            return_freed_memory()
        return function(*args)


def takes_rank_state(function: Function) -> Function:
    vars(function)["takes_rank_state"] = True
    return function


#: The pools of ranks that this process has started on the GPUs.
gpu_pools: weakref.WeakSet[Any] = weakref.WeakSet()


def make_room(*, beside: Any = None) -> None:
    """Have this process's idle GPU ranks free what they keep, such as the last run's model."""
    jobs = [pool.free_if_idle() for pool in list(gpu_pools) if pool is not beside]
    for job in filter(None, jobs):
        job.wait(_SECONDS_TO_FREE)  # If the job fails, those ranks are replaced, which frees as much.


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=gpu_pools.clear)
