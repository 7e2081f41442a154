"""How much CPU memory there is. In a container, psutil reports the host's, and not the container's limit."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_CGROUP = Path("/sys/fs/cgroup")


class HostMemory(NamedTuple):
    total: int
    #: The bytes that are free, or hold only cached files.
    available: int


def host_memory() -> HostMemory:
    import psutil

    machine = psutil.virtual_memory()
    with suppress(OSError, ValueError):  # There is no cgroup v2, or its limit is "max".
        limit = int((_CGROUP / "memory.max").read_text())
        held = dict(map(str.split, (_CGROUP / "memory.stat").read_text().splitlines()))
        used = int(held["anon"]) + int(held["shmem"])
        return HostMemory(min(machine.total, limit), min(machine.available, limit - used))
    return HostMemory(machine.total, machine.available)
