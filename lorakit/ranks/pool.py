"""Pools of ranks that stay alive and run one function after another.

`Ranks` is the public pool, `launch` uses shared ones that stay warm until `shutdown()`, and `_Dispatcher` is
the thread behind each pool.
"""

import contextlib
import math
import os
import sys
import threading
import warnings
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, Self

from lorakit.checks import require_count, require_number
from lorakit.errors import ConfigError, RankError, brief_interrupt
from lorakit.parallel import process
from lorakit.parallel.process import choose_device, world_size
from lorakit.ranks import forkserver, rank_state, stalls, worker
from lorakit.ranks.job import Cancelled, Job, describe_exit
from lorakit.ranks.rank_state import CallerState, environment_for
from lorakit.ranks.serialization import Serialized, serialize, warn_if_huge
from lorakit.ranks.worker import JobRequest
from lorakit.ranks.worker_group import JobMonitor, WorkerGroup

_CANCEL_SECONDS = 3.5
_open: weakref.WeakSet["Ranks"] = weakref.WeakSet()
_warm: dict[tuple[int, int, str, bool], "Ranks"] = {}
_lock = threading.Lock()


def already_on_ranks() -> bool:
    """Whether this process is itself a rank, started by lorakit, by torchrun or by another launcher."""
    return worker.is_rank or process.under_torchrun() or world_size() > 1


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
        self._stall_seconds()  # This refuses a bad value now, and not at the first job.
        if sys.platform == "win32":
            raise ConfigError("lorakit's ranks need Linux or macOS. On Windows, run it inside WSL.")
        self._dispatcher: _Dispatcher | None = None
        if already_on_ranks():
            process.join_torchrun(device)
            self.size, self.device = world_size(), process.device().type
            if count != self.size:
                warnings.warn(f"Using the {self.size} ranks that are running, not {count}.", stacklevel=2)
        else:
            self.size, self.device = count, choose_device(device, count)
            self._dispatcher = _Dispatcher(count, self.device, keep_state)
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
    key = (os.getpid(), count, choose_device(device, count), keep_state)  # A fork needs its own ranks.
    with _lock:
        if key not in _warm or _warm[key].closed:
            _warm[key] = Ranks(count, device=device, keep_state=keep_state)
        return _warm[key]


def shutdown() -> None:
    """End the warm ranks of `launch`, `train` and `%%ranks`, and their jobs. A later call starts more."""
    with _lock:
        for key in [key for key in _warm if key[0] == os.getpid()]:
            _warm.pop(key).close()
        if all(ranks.closed for ranks in list(_open)):
            forkserver.stop()


def _run_in_place(fn: Callable[..., Any], args: tuple) -> Job:
    """Run a job in this process, which is already a rank."""
    job, rank = Job(), process.rank()
    state = [worker.state] if hasattr(fn, "takes_rank_state") else []
    try:
        serialized = serialize({"The result": fn(*state, *args)}, back=True)
    except Exception as error:
        # Telling the other ranks would take a collective, and they may be waiting in a different one.
        failure = RankError(f"Rank {rank} raised {type(error).__name__}: {error}", rank, error)
        failure.__cause__ = error
        job.end(error=failure)
    else:
        job.end([each.load()[0] for each in process.all_gather(serialized)])
    return job


class _Dispatcher:
    """Queues jobs, and replaces the ranks when they can't go on.

    Only its own thread starts, talks to and stops the processes, so a KeyboardInterrupt in the caller never
    leaves them half done.
    """

    def __init__(self, size: int, device: str, keep_state: bool) -> None:
        self.size, self.device, self.keep_state = size, device, keep_state
        self.monitor: JobMonitor | None = None
        self.closed = False
        self._workers: WorkerGroup | None = None
        self._failed_start: Exception | None = None
        self._queue: deque[tuple[Job, Serialized, CallerState, float]] = deque()
        self._current: Job | None = None
        self._restart = self._start = False  # What other threads have asked for.
        #: The caller's state in the last job, if that job left anything on the ranks.
        self._kept_after: CallerState | None = None
        self._free_call = serialize({"The function": int})  # Any plain job frees what the ranks keep.
        self._has_resident = False
        self._changed = threading.Condition()
        if device == "cuda":
            rank_state.gpu_pools.add(self)
        self._thread = threading.Thread(target=self._serve, name="lorakit-ranks", daemon=True)
        self._thread.start()

    def submit(self, call: Serialized, stall_after: float) -> Job:
        job, caller_state = Job(on_cancel=self._cancel), CallerState(environment_for(self.device))
        with self._changed:
            self._require_open()
            if ahead := self.jobs_ahead():
                jobs = "jobs" if ahead > 1 else "job"
                job.output.note(f"the ranks are busy; waiting for {ahead} earlier {jobs}.")
            self._queue.append((job, call, caller_state, stall_after))
            self._changed.notify_all()
        return job

    def free_if_idle(self) -> Job | None:
        """Queue a job that frees what the ranks keep, unless they are busy or keep nothing."""
        with self._changed:
            if self._kept_after is None or self.closed or self.jobs_ahead():
                return None
            job = Job(on_cancel=self._cancel)
            # This is the last job's caller state, since a newer one might restart the ranks.
            self._queue.append((job, self._free_call, self._kept_after, math.inf))
            self._changed.notify_all()
            return job

    def jobs_ahead(self) -> int:
        with self._changed:
            return len(self._queue) if self._current is None else len(self._queue) + 1

    def workers(self) -> WorkerGroup:
        """The current processes, which are started if there are none."""
        with self._changed:
            while self._restart or not (self._workers or self._failed_start):
                self._require_open()
                if not self._start:
                    self._start = True
                    self._changed.notify_all()
                self._changed.wait(0.2)
            self._require_open()
            if self._workers is None:
                raise RankError(f"The ranks couldn't be started: {self._failed_start}")
            return self._workers

    def restart(self) -> None:
        self._suspend_resident()
        with self._changed:
            self._require_open()
            self._restart, current = True, self._current
            self._changed.notify_all()
        if current:
            current.cancel()
        self.workers()

    def close_when_idle(self) -> None:
        with self._changed:
            self.closed = True
            self._changed.notify_all()

    def close(self) -> None:
        self._suspend_resident()
        with self._changed:
            self.close_when_idle()
            while self._queue:
                self._queue.popleft()[0].end(error=Cancelled("The ranks were closed before the job began."))
            current, starting = self._current, self._workers is None
        if current:
            current.cancel()
        self._thread.join(0.5 if starting else None)  # If it is starting ranks, it stops them afterwards.

    def _suspend_resident(self) -> None:
        """Before idle ranks are ended, let an open Trainer save the steps that exist only there."""
        if self._has_resident and (job := self.free_if_idle()):
            job.wait()

    def _require_open(self) -> None:
        if self.closed:
            raise ConfigError("These ranks are closed. Make new ones with lk.Ranks, or use lk.launch.")

    def _cancel(self, job: Job) -> None:
        with self._changed:
            for entry in [entry for entry in self._queue if entry[0] is job]:
                self._queue.remove(entry)
                job.end(error=Cancelled("The job was cancelled before it began."))
        if not job.wait(_CANCEL_SECONDS):  # The thread is blocked, sending to a rank that is frozen.
            with self._changed:
                if self._current is job and self.monitor:
                    self.monitor.workers.kill()

    def _serve(self) -> None:
        # The ranks are forked only when they are needed, since by then the server knows what to import.
        with contextlib.suppress(OSError):  # Forking them reports the error.
            forkserver.start(environment_for(self.device))
        while self._serve_next():
            pass
        if self._workers:
            self._workers.stop()

    def _serve_next(self) -> bool:
        """Start the ranks or run one job. Returns False once the pool is closed."""
        with self._changed:
            self._changed.wait_for(lambda: self._queue or self._restart or self._start or self.closed)
            if self.closed and not self._queue:
                return False
            entry = None if self._restart or self._start else self._queue.popleft()
            self._current = entry[0] if entry else None
        if entry is None:
            self._replace_workers()
            return True
        values, error = None, None
        try:
            values = self._run(*entry)
        except BaseException as failure:
            error = failure.with_traceback(None)
        if self.monitor and not self.closed and not self.monitor.leaves_ranks_reusable():
            self._stop_workers()
            if isinstance(error, RankError) and not isinstance(error, Cancelled):
                error.args = (f"{error}\n\n{self._restart_notice().capitalize()}",)
            else:
                reason = "the job didn't stop cleanly" if error else "the job left a collective unanswered"
                entry[0].output.note(f"{reason}, so {self._restart_notice()}")
        with self._changed:
            self.monitor = self._current = None
            entry[0].end(values, error)
        return True

    def _run(self, job: Job, call: Serialized, caller_state: CallerState, stall_after: float) -> list[Any]:
        if self._workers is None:
            self._replace_workers(caller_state.environment)
        elif reason := self._reason_to_restart(self._workers, caller_state):
            if self._has_resident and self._kept_after and not self._workers.first_dead():
                with contextlib.suppress(RankError):
                    self._run(Job(), self._free_call, self._kept_after, stall_after)
            self._replace_workers(caller_state.environment)
            job.output.note(f"{reason}, so {self._restart_notice()}")
        if (workers := self._workers) is None:
            raise RankError(f"The ranks couldn't be started: {self._failed_start}")
        if self.device == "cuda" and call is not self._free_call:
            rank_state.make_room(beside=self)
        workers.jobs += 1
        self.monitor = monitor = JobMonitor(workers, job, stall_after)
        for each in workers.processes:
            for stream in each.streams:
                each.read(stream)  # What was printed between jobs belongs to no cell.
            each.requests.send(JobRequest(workers.jobs, call, caller_state, workers.needs_group))
        try:
            return monitor.follow()
        finally:
            workers.needs_group = any(outcome.needs_new_group for outcome in monitor.outcomes.values())
            keeps_state = any(outcome.keeps_state for outcome in monitor.outcomes.values())
            self._kept_after = caller_state if keeps_state else None
            self._has_resident = any(outcome.has_resident for outcome in monitor.outcomes.values())

    def _reason_to_restart(self, workers: WorkerGroup, caller_state: CallerState) -> str | None:
        if dead := workers.first_dead():
            return f"while idle, rank {dead.rank} {describe_exit(dead.exit_code).partition('.')[0]}"
        if variable := caller_state.needs_restart_for(workers.environment):
            return f"{variable} changed"
        return None

    def _restart_notice(self) -> str:
        if self.keep_state:
            return "the ranks were restarted, and their variables are gone."
        return "the ranks were restarted."

    def _stop_workers(self) -> None:
        with self._changed:
            old, self._workers, self._failed_start, self._restart = self._workers, None, None, False
            self._kept_after = None
        if old:
            old.stop()

    def _replace_workers(self, environment: dict[str, str] | None = None) -> None:
        self._stop_workers()
        workers, failure, environment = None, None, environment or environment_for(self.device)
        try:
            workers = WorkerGroup(self.size, self.device, self.keep_state, environment)
        except Exception as error:
            failure = error
        with self._changed:
            self._workers, self._failed_start, self._start = workers, failure, False
            self._changed.notify_all()
