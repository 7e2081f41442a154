"""The thread that takes jobs in turn, and replaces the ranks when they can't go on."""

import threading
from collections import deque
from typing import Any

from lorakit.errors import ConfigError, RankError
from lorakit.ranks.failures import Cancelled, describe_exit
from lorakit.ranks.job import Job
from lorakit.ranks.monitor import Watch
from lorakit.ranks.process_state import Surroundings
from lorakit.ranks.serialization import Parcel
from lorakit.ranks.worker import Order
from lorakit.ranks.workers import Crew

_TIME_TO_CANCEL = 3.5


class Dispatcher:
    """Owns the processes: only its thread starts, feeds and reaps them, so no interrupt cuts that short."""

    def __init__(self, size: int, device: str, keep_state: bool) -> None:
        self.size, self.device, self.keep_state = size, device, keep_state
        self.watch: Watch | None = None
        self.closed = False
        self._crew: Crew | None = None
        self._failed_start: Exception | None = None
        self._queue: deque[tuple[Job, Parcel, Surroundings, float]] = deque()
        self._current: Job | None = None
        self._restart = False
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._serve, name="lorakit-ranks", daemon=True)
        self._thread.start()

    def submit(self, call: Parcel, stall_after: float) -> Job:
        job, surroundings = Job(on_cancel=self._cancel), Surroundings()
        with self._changed:
            self._require_open()
            if ahead := len(self._queue) + (self._current is not None):
                job.output.note(f"the ranks are busy; waiting for {ahead} earlier job{'s' * (ahead > 1)}.")
            self._queue.append((job, call, surroundings, stall_after))
            self._changed.notify_all()
        return job

    def crew(self) -> Crew:
        """The current processes, once they are up."""
        with self._changed:
            while self._restart or not (self._crew or self._failed_start):
                self._require_open()
                self._changed.wait(0.2)
            self._require_open()
            if self._crew is None:
                raise RankError(f"The ranks couldn't be started: {self._failed_start}")
            return self._crew

    def restart(self) -> None:
        with self._changed:
            self._require_open()
            self._restart, current = True, self._current
            self._changed.notify_all()
        if current:
            current.cancel()
        self.crew()

    def close_when_idle(self) -> None:
        with self._changed:
            self.closed = True
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self.close_when_idle()
            while self._queue:
                self._queue.popleft()[0].end(error=Cancelled("The ranks were closed before the job began."))
            current, starting = self._current, self._crew is None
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
                if self._current is job and self.watch:
                    self.watch.crew.kill()

    def _serve(self) -> None:
        self._replace_crew()
        while self._take_turn():
            pass
        if self._crew:
            self._crew.stop()

    def _take_turn(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._queue or self._restart or self.closed)
            if self.closed and not self._queue:
                return False
            entry = None if self._restart else self._queue.popleft()
            self._current = entry[0] if entry else None
        if entry is None:
            self._replace_crew()
            return True
        values, error = None, None
        try:
            values = self._run(*entry)
        except BaseException as failure:
            error = failure.with_traceback(None)
        if self.watch and not self.watch.reusable and not self.closed:
            self._replace_crew()
            if isinstance(error, RankError) and not isinstance(error, Cancelled):
                error.args = (f"{error}\n\n{self._restarted().capitalize()}",)
            else:
                reason = "the job didn't stop cleanly" if error else "the job left a collective unanswered"
                entry[0].output.note(f"{reason}, so {self._restarted()}")
        with self._changed:
            self.watch = self._current = None
            entry[0].end(values, error)
        return True

    def _run(self, job: Job, call: Parcel, surroundings: Surroundings, stall_after: float) -> list[Any]:
        if self._crew is None:
            self._replace_crew()
        elif reason := self._unfit(self._crew, surroundings):
            self._replace_crew()
            job.output.note(f"{reason}, so {self._restarted()}")
        if (crew := self._crew) is None:
            raise RankError(f"The ranks couldn't be started: {self._failed_start}")
        crew.jobs += 1
        crew.read_once = surroundings.read_once()
        self.watch = watch = Watch(crew, job, stall_after)
        for member in crew.members:
            for stream in member.streams:
                member.read(stream)  # Printed between jobs, so it belongs to no cell.
            member.orders.send(Order(crew.jobs, call, surroundings, crew.needs_group))
        try:
            return watch.follow()
        finally:
            crew.needs_group = any(outcome.spoiled_group for outcome in watch.outcomes.values())

    def _unfit(self, crew: Crew, surroundings: Surroundings) -> str | None:
        if member := crew.casualty():
            return f"while idle, rank {member.rank} {describe_exit(member.exit_code).partition('.')[0]}"
        if crew.jobs and (changed := crew.read_once.items() ^ surroundings.read_once().items()):
            return f"{min(changed)[0]} changed"
        return None

    def _restarted(self) -> str:
        return f"the ranks were restarted{', and their variables are gone' * self.keep_state}."

    def _replace_crew(self) -> None:
        with self._changed:
            old, self._crew, self._failed_start, self._restart = self._crew, None, None, False
        if old:
            old.stop()
        crew, failure = None, None
        try:
            crew = Crew(self.size, self.device, self.keep_state)
        except Exception as error:
            failure = error
        with self._changed:
            self._crew, self._failed_start = crew, failure
            self._changed.notify_all()
