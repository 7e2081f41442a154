"""The thread that takes jobs in turn, and replaces the ranks when they can't go on."""

import contextlib
import math
import os
import threading
from collections import deque
from typing import Any

from lorakit.errors import ConfigError, RankError
from lorakit.ranks import forkserver, rank_state
from lorakit.ranks.failures import Cancelled, describe_exit
from lorakit.ranks.job import Job
from lorakit.ranks.process_state import CallerState
from lorakit.ranks.serialization import Serialized, serialize
from lorakit.ranks.worker import JobRequest
from lorakit.ranks.workers import JobMonitor, WorkerGroup

_TIME_TO_CANCEL = 3.5


class Dispatcher:
    """Owns the processes: only its thread starts, feeds and reaps them, so no interrupt cuts that short."""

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
        self._drop_call = serialize({"The function": int})  # Any plain job frees what the ranks keep.
        self._changed = threading.Condition()
        if device == "cuda":
            rank_state.gpu_pools.add(self)
        self._thread = threading.Thread(target=self._serve, name="lorakit-ranks", daemon=True)
        self._thread.start()

    def submit(self, call: Serialized, stall_after: float) -> Job:
        job, caller_state = Job(on_cancel=self._cancel), CallerState()
        with self._changed:
            self._require_open()
            if ahead := self.jobs_ahead():
                jobs = "jobs" if ahead > 1 else "job"
                job.output.note(f"the ranks are busy; waiting for {ahead} earlier {jobs}.")
            self._queue.append((job, call, caller_state, stall_after))
            self._changed.notify_all()
        return job

    def free_if_idle(self) -> Job | None:
        with self._changed:
            if self._kept_after is None or self.closed or self.jobs_ahead():
                return None
            job = Job(on_cancel=self._cancel)
            # The state that the ranks have already: a newer one might restart them, and lose variables.
            self._queue.append((job, self._drop_call, self._kept_after, math.inf))
            self._changed.notify_all()
            return job

    def jobs_ahead(self) -> int:
        with self._changed:
            return len(self._queue) if self._current is None else len(self._queue) + 1

    def workers(self) -> WorkerGroup:
        """The current processes, once they are up."""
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
        with self._changed:
            self.close_when_idle()
            while self._queue:
                self._queue.popleft()[0].end(error=Cancelled("The ranks were closed before the job began."))
            current, starting = self._current, self._workers is None
        if current:
            current.cancel()
        self._thread.join(0.5 if starting else None)  # Ranks that are still starting are stopped on arrival.

    def _require_open(self) -> None:
        if self.closed:
            raise ConfigError("These ranks are closed. Make new ones with lk.Ranks, or use lk.launch.")

    def _cancel(self, job: Job) -> None:
        with self._changed:
            for entry in [entry for entry in self._queue if entry[0] is job]:
                self._queue.remove(entry)
                job.end(error=Cancelled("The job was cancelled before it began."))
        if not job.wait(_TIME_TO_CANCEL):  # The thread is blocked on a rank that is frozen mid-message.
            with self._changed:
                if self._current is job and self.monitor:
                    self.monitor.workers.kill()

    def _serve(self) -> None:
        # The ranks are forked only when they are needed, since by then the server knows what to import.
        with contextlib.suppress(OSError):  # Forking them reports the error.
            forkserver.start(os.environ)
        while self._take_turn():
            pass
        if self._workers:
            self._workers.stop()

    def _take_turn(self) -> bool:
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
                error.args = (f"{error}\n\n{self._restarted().capitalize()}",)
            else:
                reason = "the job didn't stop cleanly" if error else "the job left a collective unanswered"
                entry[0].output.note(f"{reason}, so {self._restarted()}")
        with self._changed:
            self.monitor = self._current = None
            entry[0].end(values, error)
        return True

    def _run(self, job: Job, call: Serialized, caller_state: CallerState, stall_after: float) -> list[Any]:
        if self._workers is None:
            self._replace_workers(caller_state.environment)
        elif reason := self._unfit(self._workers, caller_state):
            self._replace_workers(caller_state.environment)
            job.output.note(f"{reason}, so {self._restarted()}")
        if (workers := self._workers) is None:
            raise RankError(f"The ranks couldn't be started: {self._failed_start}")
        if self.device == "cuda" and call is not self._drop_call:
            rank_state.make_room(beside=self)
        workers.jobs += 1
        self.monitor = monitor = JobMonitor(workers, job, stall_after)
        for process in workers.processes:
            for stream in process.streams:
                process.read(stream)  # Printed between jobs, so it belongs to no cell.
            process.requests.send(JobRequest(workers.jobs, call, caller_state, workers.needs_group))
        try:
            return monitor.follow()
        finally:
            workers.needs_group = any(outcome.spoiled_group for outcome in monitor.outcomes.values())
            keeps_state = any(outcome.keeps_state for outcome in monitor.outcomes.values())
            self._kept_after = caller_state if keeps_state else None

    def _unfit(self, workers: WorkerGroup, caller_state: CallerState) -> str | None:
        if process := workers.first_dead():
            return f"while idle, rank {process.rank} {describe_exit(process.exit_code).partition('.')[0]}"
        if variable := caller_state.needs_restart_for(workers.environment):
            return f"{variable} changed"
        return None

    def _restarted(self) -> str:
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
        workers, failure = None, None
        try:
            workers = WorkerGroup(self.size, self.device, self.keep_state, environment or os.environ.copy())
        except Exception as error:
            failure = error
        with self._changed:
            self._workers, self._failed_start, self._start = workers, failure, False
            self._changed.notify_all()
