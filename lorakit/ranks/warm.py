"""Ranks that stay warm between calls, until `shutdown()`."""

import os
import threading
from collections.abc import Callable
from typing import Any

from lorakit.checks import require_count
from lorakit.parallel.process import choose_device, world_size
from lorakit.ranks import forkserver
from lorakit.ranks.pool import Ranks, already_on_ranks, any_open

_warm: dict[tuple[int, int, str, bool], Ranks] = {}
_lock = threading.Lock()


def launch(fn: Callable[..., Any], *args: Any, ranks: int = 2, device: str = "auto") -> list[Any]:
    """Call `fn(*args)` on `ranks` processes and return their values in rank order.

    `fn` may be defined in a cell; inside it `torch.distributed` is initialised. The processes stay warm for
    the next call. Under torchrun, `fn` runs in place on the ranks that torchrun started, however many.
    """
    return warm_ranks(world_size() if already_on_ranks() else ranks, device).run(fn, *args)


def warm_ranks(count: int, device: str = "auto", *, keep_state: bool = False) -> Ranks:
    """The shared ranks of this number and device. Those with `keep_state` belong to `%%ranks`."""
    if already_on_ranks():
        return Ranks(count, device=device)
    require_count("The number of ranks", count)
    key = (os.getpid(), count, choose_device(device, count), keep_state)  # A fork can't use its parent's.
    with _lock:
        if key not in _warm or _warm[key].closed:
            _warm[key] = Ranks(count, device=device, keep_state=keep_state)
        return _warm[key]


def shutdown() -> None:
    """End the warm ranks of `launch`, `train` and `%%ranks`, and their jobs. A later call starts more."""
    with _lock:
        for key in [key for key in _warm if key[0] == os.getpid()]:
            _warm.pop(key).close()
        if not any_open():
            forkserver.stop()
