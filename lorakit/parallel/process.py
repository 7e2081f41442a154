"""This process's rank and device, however it was launched, and simple exchanges between the ranks."""

import atexit
import gc
import os
import secrets
import signal
import socket
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from ipaddress import ip_address
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from lorakit.checks import require_choice
from lorakit.compat.tensors import empty_pinned_cache, version_of
from lorakit.errors import ConfigError
from lorakit.parallel.host_memory import host_memory

T = TypeVar("T")
#: The timeout for a wait that may rightly take very long.
LONG_WAIT = timedelta(days=7)
_MOST_RANKS_ON_FEW_CORES = 128
_SECONDS_TO_EXIT = 10
_stays_on_cpu = ContextVar("stays_on_cpu", default=False)
_has_failed = False
_ORIGINAL = "_lorakit_on_host"


def rank() -> int:
    """This process's rank, counted from 0. A single process is rank 0."""
    if dist.is_initialized():
        return dist.get_rank()
    return int(os.environ["RANK"]) if under_torchrun() else 0


def world_size() -> int:
    """The number of ranks. It is 1 in a single process."""
    if dist.is_initialized():
        return dist.get_world_size()
    return int(os.environ["WORLD_SIZE"]) if under_torchrun() else 1


def device() -> torch.device:
    """The device that this rank computes on: the CPU under gloo, otherwise its GPU if it has one."""
    if _stays_on_cpu.get() or not _has_gpu():
        return torch.device("cpu")
    if under_torchrun() and not dist.is_initialized():
        return torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    return torch.device("cuda", torch.cuda.current_device())


@contextmanager
def using_device(requested: str) -> Iterator[None]:
    """Inside the block, `device()` is the CPU or this rank's GPU. `"auto"` leaves it as it is."""
    require_choice("device", requested, ("auto", "cpu", "cuda"))
    if requested == "cuda" and not _has_gpu():
        raise ConfigError('device="cuda" needs a GPU, but this process has none. Pass device="cpu".')
    before = _stays_on_cpu.set(_stays_on_cpu.get() if requested == "auto" else requested == "cpu")
    try:
        yield
    finally:
        _stays_on_cpu.reset(before)


def choose_device(requested: str, ranks: int) -> str:
    """Choose `"cpu"` or `"cuda"` for this many ranks on this machine."""
    require_choice("device", requested, ("auto", "cpu", "cuda"))
    gpus = 0 if requested == "cpu" else torch.cuda.device_count()
    if gpus == 0 and requested != "cuda":
        cores = os.cpu_count() or 1
        if ranks > (most := max(_MOST_RANKS_ON_FEW_CORES, 4 * cores)):
            raise ConfigError(
                f"{ranks:,} ranks are too many for this machine's {cores} cores, where the limit is {most}. "
                "Use fewer, or ask lk.plan what such a run would need."
            )
        return "cpu"
    if gpus < ranks:
        raise ConfigError(
            f"{ranks} ranks need a GPU each, but this machine has {gpus}. "
            'Use fewer ranks, or pass device="cpu".'
        )
    return "cuda"


def to_device(values: Tensor | np.ndarray, device: torch.device) -> Tensor:
    """Copy values to `device` without waiting for it. The copy keeps its original, for `on_host`."""
    original = torch.from_numpy(values) if isinstance(values, np.ndarray) else values
    moved = original.to(device, non_blocking=True)
    if moved is not original:
        vars(moved)[_ORIGINAL] = original
    return moved


def on_host(tensor: Tensor) -> np.ndarray:
    """A tensor's values, for reading only. If it is unchanged since `to_device`, nothing is copied back."""
    original = tensor if version_of(tensor) > 0 else vars(tensor).get(_ORIGINAL, tensor)
    return original.cpu().numpy()


def all_gather(value: T, group: Any = None) -> list[T]:
    """Every rank's `value`, on every rank of `group`, which is by default the world."""
    if world_size() == 1:
        return [value]
    join_torchrun()
    values: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group=group)
    return values


def all_reduce_numbers(numbers: Sequence[float], op: str = "SUM", *, dtype: torch.dtype) -> list:
    """The "SUM", "MIN" or "MAX" of each number over the ranks. This waits for the GPU only once."""
    packed = torch.tensor(numbers, dtype=dtype, device="cpu").to(device(), non_blocking=True)
    dist.all_reduce(packed, getattr(dist.ReduceOp, op))
    return packed.tolist()


def numbers_by_rank(numbers: Sequence[float]) -> list[list[float]]:
    """Every rank's numbers. Each rank fills its own row of a table, and one all-reduce adds them up."""
    width = len(numbers)
    table = [0.0] * (width * world_size())
    table[rank() * width : (rank() + 1) * width] = map(float, numbers)
    totals = all_reduce_numbers(table, dtype=torch.float64)
    return [totals[start : start + width] for start in range(0, len(totals), width)]


def on_all_ranks(action: Callable[[], T]) -> list[T]:
    """Run `action` on every rank, and return all results. If it fails on one rank, all raise its error."""
    value, failure = None, None
    try:
        with waiting_for_all_ranks():
            value = action()
    except Exception as error:
        failure = error
    outcomes = all_gather((value, failure))
    for _, reported in outcomes:
        if reported is not None:
            raise failure or reported
    return [result for result, _ in outcomes]  # type: ignore[misc]


def on_first_rank(action: Callable[[], T]) -> T:
    """Run `action` on rank 0; every rank gets its result or its error."""
    return on_all_ranks(lambda: action() if rank() == 0 else None)[0]  # type: ignore[return-value]


@contextmanager
def waiting_for_all_ranks() -> Iterator[None]:
    """After the block, wait for all ranks without a timeout.

    Under torchrun a collective times out, and a download may take longer than that. So the ranks wait on the
    store instead.
    """
    if not under_torchrun() or world_size() == 1:
        yield
        return
    key = f"lorakit/{all_gather(secrets.token_hex(8))[0]}"
    store = dist.group.WORLD.get_group_store()  # type: ignore[union-attr]
    try:
        yield
    except Exception:
        store.set(key, "failed")
        raise
    if store.add(f"{key}/done", 1) == world_size():
        store.set(key, "done")
    store.wait([key], LONG_WAIT)


def under_torchrun() -> bool:
    # RANK and MASTER_* may be left over from something else. Only torchrun sets this variable.
    return "TORCHELASTIC_RUN_ID" in os.environ


def join_torchrun(requested: str = "auto") -> None:
    """Under torchrun, start the process group unless the script already has."""
    if dist.is_initialized() or not under_torchrun():
        return
    device_type = choose_device(requested, int(os.environ["LOCAL_WORLD_SIZE"]))
    if device_type == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    elif requested == "cpu" and not torch.cuda.is_initialized():
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Otherwise torch's optimizers would start CUDA.
    store, *_ = next(dist.rendezvous("env://"))
    # gloo would listen where the host name leads, which is often the loopback interface.
    os.environ.setdefault("GLOO_SOCKET_IFNAME", _interface_to_other_ranks(store))
    dist.init_process_group(backend_for(device_type), store=store, rank=rank(), world_size=world_size())
    atexit.register(_leave_torchrun)


def backend_for(device_type: str) -> str:
    # GPU ranks also need gloo, for tensors that are offloaded to the CPU.
    return "cpu:gloo,cuda:nccl" if device_type == "cuda" else "gloo"


def note_failure() -> None:
    """Record that this process is about to exit because of an error that it caught."""
    global _has_failed
    _has_failed = True


def free_bytes() -> int:
    """The memory that this rank could still use, with what torch or the system holds only as a cache."""
    if device().type == "cuda":
        return torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    return host_memory().available // world_size()  # All ranks may share this machine.


def return_freed_memory() -> None:
    """Hand the GPU memory and pinned memory of dropped models back to the system."""
    gc.collect()  # Hooks tie a model into reference cycles.
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
        empty_pinned_cache()


def _has_gpu() -> bool:
    return torch.cuda.is_available() and not (dist.is_initialized() and dist.get_backend() == "gloo")


def _interface_to_other_ranks(store: dist.Store) -> str:
    """The network interface that leads to the other machines, or loopback if there are none."""
    import psutil

    is_one_machine = world_size() == int(os.environ["LOCAL_WORLD_SIZE"])
    address = _own_address_towards("127.0.0.1" if is_one_machine else os.environ["MASTER_ADDR"])
    store.set(f"lorakit/address/{rank()}", address)
    if ip_address(address).is_loopback:  # This is the master's machine, so it looks towards another.
        others = (store.get(f"lorakit/address/{other}").decode() for other in range(world_size()))
        address = _own_address_towards(next((o for o in others if not ip_address(o).is_loopback), address))
    interfaces = psutil.net_if_addrs().items()
    return next(name for name, own in interfaces if address in (each.address.split("%")[0] for each in own))


def _own_address_towards(host: str) -> str:
    family, kind, _, _, address = min(socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM))  # IPv4 is first.
    with socket.socket(family, kind) as probe:
        probe.connect(address)  # This chooses a route, and sends nothing.
        return probe.getsockname()[0]


def _leave_torchrun() -> None:
    # Destroying a group waits for its collectives, which the other ranks may never join after an error here.
    # torchrun stops them only once this rank exits, so an alarm kills it if the group's destructor hangs.
    if _has_failed or hasattr(sys, "last_value"):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(_SECONDS_TO_EXIT)
    elif dist.is_initialized():
        dist.destroy_process_group()
