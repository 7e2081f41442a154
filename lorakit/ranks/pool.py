"""`Ranks`: processes that stay alive and run one function after another.

Ranks that stay warm between calls, until `shutdown()`.
"""

import os
import sys
import threading
import warnings
import weakref
from collections.abc import Callable
from typing import Any, Self

from lorakit.checks import require_count, require_number
from lorakit.errors import ConfigError, RankError, brief_interrupt
from lorakit.parallel import process
from lorakit.parallel.process import choose_device, world_size
from lorakit.ranks import forkserver, stalls, worker
from lorakit.ranks.dispatcher import Dispatcher
from lorakit.ranks.job import Job
from lorakit.ranks.serialization import serialize, warn_if_huge

_open: weakref.WeakSet["Ranks"] = weakref.WeakSet()


def already_on_ranks() -> bool:
    """Whether this process is itself a rank: of lorakit's, of torchrun's, or of any group of several."""
    return worker.is_rank or process.under_torchrun() or process.world_size() > 1


class Ranks:
    """`count` worker processes with `torch.distributed` initialised, alive until `close()`.

        with lk.Ranks(2) as ranks:
            ranks.run(lk.rank)  # [0, 1]

    `device` is "cpu" (gloo), "cuda" (NCCL, a GPU each) or "auto". After `stall_after` seconds in one
    collective (default: `LORAKIT_STALL_AFTER`, or 60) you are shown where every rank is. With `keep_state`,
    torch's settings, random state and process groups carry over from job to job.

    Under torchrun, or inside a job, no process is started: functions run in place on the ranks there are.
    """

    def __init__(
        self, count: int, *, device: str = "auto", stall_after: float | None = None, keep_state: bool = False
    ) -> None:
        require_count("The number of ranks", count)
        self.stall_after = stall_after
        self._stall_seconds()
        if sys.platform == "win32":
            raise ConfigError("lorakit's ranks need Linux or macOS. On Windows, run it inside WSL.")
        self._dispatcher: Dispatcher | None = None
        if already_on_ranks():
            process.join_torchrun(device)
            self.size, self.device = process.world_size(), process.device().type
            if count != self.size:
                warnings.warn(f"Using the {self.size} ranks that are running, not {count}.", stacklevel=2)
        else:
            self.size, self.device = count, process.choose_device(device, count)
            self._dispatcher = Dispatcher(count, self.device, keep_state)
            weakref.finalize(self, self._dispatcher.close_when_idle).atexit = False
            _open.add(self)

    def run(self, fn: Callable[..., Any], *args: Any) -> list[Any]:
        """Call `fn(*args)` on every rank and return their values in rank order. An interrupt stops it."""
        job = self.submit(fn, *args)
        try:
            with brief_interrupt():
                job.wait()
        except BaseException:
            job.interrupt()
            raise
        return job.result()

    def submit(self, fn: Callable[..., Any], *args: Any) -> Job:
        """Like `run`, but return a `Job` at once. Jobs run one at a time, in the order they came."""
        if not callable(fn):
            raise ConfigError(f"Ranks run a function, not {type(fn).__name__}: pass `fn`, not `fn(...)`.")
        if self._dispatcher is None:
            return _run_in_place(fn, args)
        named = {"The function": fn} | {f"Argument {number}": arg for number, arg in enumerate(args, 1)}
        call = serialize(named)
        warn_if_huge(named, call)
        if (getattr(fn, "__module__", None) or "").startswith("lorakit."):
            forkserver.preload(list(sys.modules))  # lorakit's own jobs need what their caller has imported.
        return self._dispatcher.submit(call, self._stall_seconds())

    @property
    def pids(self) -> list[int]:
        """The ranks' process ids. They change when the ranks are restarted."""
        if self._dispatcher is None:
            return process.all_gather(os.getpid())
        return [each.pid for each in self._dispatcher.workers().processes]

    @property
    def closed(self) -> bool:
        """Whether `close()` or `lk.shutdown()` has ended them."""
        return self._dispatcher is not None and self._dispatcher.closed

    @property
    def is_busy(self) -> bool:
        """Whether a job is running or waiting."""
        return self._dispatcher is not None and self._dispatcher.jobs_ahead() > 0

    def where(self) -> str:
        """What every rank is doing now: the line of your code, and the collective that it waits in."""
        if self._dispatcher is None:
            return stalls.describe({process.rank(): stalls.locate(sys._getframe())})
        workers, monitor = self._dispatcher.workers(), self._dispatcher.monitor
        return stalls.describe(monitor.where(2) if monitor else workers.positions(2))

    def restart(self) -> None:
        """Replace the processes with new ones. A running job is cancelled; queued ones run afterwards."""
        if self._dispatcher is None:
            raise ConfigError("Ranks can't restart themselves. Leave that to whatever launched them.")
        self._dispatcher.restart()

    def close(self) -> None:
        """Cancel all jobs and end the processes."""
        if self._dispatcher is not None:
            self._dispatcher.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Ranks: {self.size} on {self.device}{', closed' if self.closed else ''}>"

    def _stall_seconds(self) -> float:
        seconds: Any = self.stall_after
        if seconds is None:
            text = os.environ.get("LORAKIT_STALL_AFTER", "60")
            seconds = float(text) if text.replace(".", "", 1).isdigit() else text
        require_number("stall_after (or LORAKIT_STALL_AFTER)", seconds, 0)
        return seconds


def any_open() -> bool:
    return any(not ranks.closed for ranks in list(_open))


def _run_in_place(fn: Callable[..., Any], args: tuple) -> Job:
    job, rank = Job(), process.rank()
    state = [worker.state] if hasattr(fn, "takes_rank_state") else []
    try:
        serialized = serialize({"The result": fn(*state, *args)}, back=True)
    except Exception as error:
        # Telling the others would be one more collective, while they may be waiting in a different one.
        failure = RankError(f"Rank {rank} raised {type(error).__name__}: {error}", rank, error)
        failure.__cause__ = error
        job.end(error=failure)
    else:
        job.end([each.load()[0] for each in process.all_gather(serialized)])
    return job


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
