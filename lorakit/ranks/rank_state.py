"""What lasts on a rank from one job to the next, and what doesn't.

`RankState` holds what lorakit's jobs keep, such as the last model. `CallerState` is what each job takes from
its caller. Memory, random seeds and torch's global settings are reset after each job.
"""

import contextlib
import ctypes
import os
import platform
import random
import signal
import sys
import tempfile
import warnings
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol, TypeVar

import numpy as np
import torch

from lorakit.compat.modules import forget_backward_hook_kind, global_hook_tables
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


# Libraries read these once, so a change needs new processes.
_READ_ONCE = (
    *("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "CUDA_LAUNCH_BLOCKING", "NCCL_"),
    *("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"),
    *("HF_HOME", "HF_HUB_CACHE", "HF_HUB_OFFLINE", "HF_ENDPOINT"),
)
_OTHER_LAUNCHERS = ("MASTER_", "TORCHELASTIC_", "GROUP_RANK", "GROUP_WORLD_SIZE", "ROLE_")
_GLIBC = ctypes.CDLL(None) if sys.platform == "linux" and platform.libc_ver()[0] == "glibc" else None
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


@dataclass(frozen=True)
class CallerState:
    """A snapshot of the caller's environment, working directory and import path."""

    environment: dict[str, str]
    directory: str = field(default_factory=os.getcwd)
    path: list[str] = field(default_factory=lambda: list(sys.path))
    arguments: list[str] = field(default_factory=lambda: list(sys.argv))

    def needs_restart_for(self, started_with: dict[str, str]) -> str | None:
        """A variable that has changed since ranks were started, and that libraries read only once."""
        changed = self.environment.items() ^ started_with.items()
        return min((name for name, _ in changed if name.startswith(_READ_ONCE)), default=None)

    def adopt(self, rank: int, size: int, previous: "CallerState | None") -> None:
        """Apply it to this rank. With `previous`, apply only what differs, and keep the rank's changes."""
        before = previous.environment if previous else os.environ.copy()
        wanted = {k: v for k, v in self.environment.items() if not k.startswith(_OTHER_LAUNCHERS)}
        for name in before.keys() - wanted.keys():
            os.environ.pop(name, None)
        os.environ.update(wanted.items() - before.items())
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
        os.environ.update(
            LOCAL_WORLD_SIZE=str(size), GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback
        )
        os.environ.setdefault("TORCH_FR_BUFFER_SIZE", "64")  # The flight recorder is read after every job.
        # A notebook's matplotlib backend works only in a kernel.
        if os.environ.get("MPLBACKEND", "module:").startswith("module:"):
            os.environ["MPLBACKEND"] = "agg"
        if previous is None or previous.directory != self.directory:
            os.chdir(self.directory)
        if previous is None or previous.path != self.path:
            sys.path[:] = self.path
        sys.argv[:] = self.arguments
        tempfile.tempdir = None  # tempfile caches TMPDIR there.
        if previous is None:
            torch.set_num_threads(threads := _threads(size))
            for library in ("OMP", "RAYON"):
                os.environ.setdefault(f"{library}_NUM_THREADS", str(threads))


def environment_for(device: str) -> dict[str, str]:
    """The caller's environment. CPU ranks see no GPU, or torch's optimizers would start CUDA on the first."""
    hides_gpus = device == "cpu" and torch.cuda.device_count() > 0
    return dict(os.environ) | ({"CUDA_VISIBLE_DEVICES": ""} if hides_gpus else {})


def load_gpu_tensors_onto_cpu() -> None:
    """On a CPU rank: receive the caller's CUDA tensors as CPU tensors."""
    torch.serialization.register_package(
        0, lambda storage: None, lambda storage, location: storage if location.startswith("cuda") else None
    )


def _threads(size: int) -> int:
    if (asked := os.environ.get("OMP_NUM_THREADS", "")).isdigit():
        return max(1, int(asked))
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, cores // size)


def keep_freed_memory() -> None:
    """Stop glibc from returning large buffers after each use: faulting them in again is a third of a step."""
    if _GLIBC:
        _GLIBC.mallopt(_M_MMAP_MAX, 0)
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def release_memory() -> None:
    """Wait for a finished job's GPU kernels, and return its memory to the system."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return_freed_memory()
    trim_heap()


def trim_heap() -> None:
    """Have glibc return the pages of freed buffers to the system."""
    if _GLIBC:
        _GLIBC.malloc_trim(0)


def reseed() -> None:
    """Seed the generators at random, as in a new process. Otherwise all forks would draw the same numbers."""
    random.seed()
    np.random.seed()
    torch.default_generator.seed()
    if torch.cuda.is_initialized():
        torch.cuda.seed()


@contextlib.contextmanager
def restoring_process_state() -> Iterator[None]:
    """Restore the process-wide settings that the block changes."""
    attributes = [
        *((sys, "stdout"), (sys, "stderr"), (torch.backends.mkldnn, "enabled")),
        *((torch.backends.cudnn, name) for name in ("enabled", "benchmark", "deterministic")),
    ]
    settings: list[tuple] = [
        (torch.get_default_dtype(), torch.set_default_dtype),
        (torch.is_grad_enabled(), torch.set_grad_enabled),
        (torch.is_anomaly_enabled(), torch.set_anomaly_enabled),
        (torch.get_float32_matmul_precision(), torch.set_float32_matmul_precision),
        (torch.get_deterministic_debug_mode(), torch.set_deterministic_debug_mode),
        (None, torch.set_default_device),
        *((False, partial(torch.set_autocast_enabled, kind)) for kind in ("cpu", "cuda")),
        *((getattr(owner, name), partial(setattr, owner, name)) for owner, name in attributes),
        (signal.SIG_DFL, partial(signal.signal, signal.SIGTERM)),
        (0, signal.alarm),
    ]
    hooks = [(table, dict(table)) for table in global_hook_tables()]
    try:
        with warnings.catch_warnings():
            yield
    finally:
        for value, restore in settings:
            restore(value)
        for table, entries in hooks:
            table.clear()
            table.update(entries)
        forget_backward_hook_kind()
