"""Which rank this process is, whoever launched it."""

import atexit
import os
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from lorakit.checks import require_choice
from lorakit.errors import ConfigError

T = TypeVar("T")
_MOST_RANKS_ON_FEW_CORES = 128


def under_torchrun() -> bool:
    # RANK and MASTER_* alone may be stale leftovers; only a torchrun agent sets this.
    return "TORCHELASTIC_RUN_ID" in os.environ


def rank() -> int:
    """This process's rank, from 0. A plain process is rank 0."""
    if dist.is_initialized():
        return dist.get_rank()
    return int(os.environ["RANK"]) if under_torchrun() else 0


def world_size() -> int:
    """How many ranks there are. A plain process is a world of 1."""
    if dist.is_initialized():
        return dist.get_world_size()
    return int(os.environ["WORLD_SIZE"]) if under_torchrun() else 1


def device() -> torch.device:
    """The device that this rank computes on: the CPU under gloo, otherwise its GPU if it has one."""
    if not torch.cuda.is_available() or (dist.is_initialized() and dist.get_backend() == "gloo"):
        return torch.device("cpu")
    if under_torchrun() and not dist.is_initialized():
        return torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    return torch.device("cuda", torch.cuda.current_device())


def choose_device(requested: str, ranks: int) -> str:
    """`"cpu"` or `"cuda"` for this many ranks on this machine."""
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


def backend_for(device_type: str) -> str:
    # GPU ranks keep gloo beside NCCL for offloaded tensors.
    return "cpu:gloo,cuda:nccl" if device_type == "cuda" else "gloo"


def join_torchrun(requested: str = "auto") -> None:
    """Under torchrun, start the process group unless the script has."""
    if dist.is_initialized() or not under_torchrun():
        return
    device_type = choose_device(requested, int(os.environ["LOCAL_WORLD_SIZE"]))
    if device_type == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group(backend_for(device_type))
    atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)


def all_gather(value: T) -> list[T]:
    """Every rank's `value`, on every rank."""
    if world_size() == 1:
        return [value]
    join_torchrun()
    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, value)
    return values


def on_all_ranks(action: Callable[[], T]) -> list[T]:
    """Run `action` on every rank. If it fails on one, all raise that error and none is left waiting."""
    failure = None
    try:
        value = action()
    except Exception as error:
        value, failure = None, error
    outcomes = all_gather((value, failure))
    for _, reported in outcomes:
        if reported is not None:
            raise failure or reported
    return [result for result, _ in outcomes]  # type: ignore[misc]


def on_first_rank(action: Callable[[], T]) -> T:
    """Run `action` on rank 0; every rank gets its result or its error."""
    return on_all_ranks(lambda: action() if rank() == 0 else None)[0]  # type: ignore[return-value]
