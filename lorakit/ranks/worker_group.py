"""The caller's side of the rank processes.

A `WorkerGroup` holds the processes that were started together, and a `JobMonitor` follows one job on them
until it returns, fails or is cancelled.
"""

import contextlib
import math
import os
import secrets
import shutil
import signal
import socket
import tempfile
import threading
import time
from multiprocessing.connection import wait
from typing import Any

from lorakit.errors import ConfigError, RankError
from lorakit.ranks import forkserver, stalls
from lorakit.ranks.channel import Channel
from lorakit.ranks.job import Cancelled, Job, RemoteError, first_cause, name_ranks
from lorakit.ranks.stalls import Position
from lorakit.ranks.worker import JobOutcome, WorkerConfig

_SOCKET_PATH_BYTES = 103  # On macOS; Linux allows 107.
_POLL_SECONDS = 0.05
_STALL_CHECK_SECONDS = 1.0
_SAME_ERROR_SECONDS = 1.5  # After one rank fails, the others get this long to reach the same error.
_UNWIND_SECONDS = 1.5  # An interrupted rank gets this long to run its `finally` blocks.
_DELIVERY_SECONDS = 5.0  # A message may still arrive this long after its sender has returned.


class WorkerProcess:
    """A rank's process, and three channels to it.

    `requests` carries jobs and their outcomes. `probes` carries questions that the rank answers during a job.
    `lifeline` leads to the fork server, which writes the exit code to it, and kills the rank if we hang up.
    """

    def __init__(self, folder: str, config: WorkerConfig, environment: dict[str, str]) -> None:
        self.rank = config.rank
        self.exit_code: int | None = None
        self.ended = False
        ours, theirs = zip(*(socket.socketpair() for _ in range(3)), strict=True)
        self.lifeline, self.requests, self.probes = map(Channel, ours)
        # Pipes, because /dev/stdout can't be opened when it is a socket.
        readers, writers = zip(os.pipe(), os.pipe(), strict=True)
        self.streams = dict(zip(readers, ("stdout", "stderr"), strict=True))
        for reader in readers:
            os.set_blocking(reader, False)
        try:
            self.pid = forkserver.fork_rank(
                environment, folder, [*(end.fileno() for end in theirs), *writers]
            )
        except OSError:
            self.close()
            raise
        finally:
            for descriptor in (*writers, *(end.detach() for end in theirs)):
                os.close(descriptor)
        self.requests.send(config)

    def read(self, stream: int) -> bytes:
        """Everything that the rank has printed to this stream since the last read."""
        with contextlib.suppress(BlockingIOError):
            return os.read(stream, 2**20)
        return b""

    def await_exit(self) -> None:
        if not self.ended:
            self.ended = True
            try:
                self.exit_code = self.lifeline.receive()
            except EOFError:  # The fork server is gone, so the caller has to kill the rank.
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(self.pid, signal.SIGKILL)

    def close(self) -> None:
        for channel in (self.lifeline, self.requests, self.probes):
            channel.close()
        for stream in self.streams:
            os.close(stream)


def _temporary_folder() -> str:
    """A new path under TMPDIR, or under /tmp where that leaves no room for a DataLoader worker's socket."""
    name = f"lorakit-{secrets.token_hex(8)}"
    folder = os.path.join(tempfile.gettempdir(), name)
    fits = len(os.fsencode(f"{folder}/listener-12345678")) <= _SOCKET_PATH_BYTES
    return folder if fits or not os.access("/tmp", os.W_OK) else os.path.join("/tmp", name)


class WorkerGroup:
    """Ranks that were started together, and end together."""

    def __init__(self, size: int, device: str, keep_state: bool, environment: dict[str, str]) -> None:
        self.device, self.environment = device, environment
        self._folder = _temporary_folder()
        self.processes: list[WorkerProcess] = []
        self.jobs = 0
        self.needs_group = True
        self._probing = threading.Lock()
        self._probes = 0
        self._stopped = False
        try:
            for rank in range(size):
                self.processes.append(
                    WorkerProcess(self._folder, WorkerConfig(rank, size, device, keep_state), environment)
                )
        except OSError:
            self.stop()
            raise

    def first_dead(self) -> WorkerProcess | None:
        """A rank that has died since the last job."""
        for process in self.processes:
            if wait([process.lifeline], timeout=0):  # type: ignore[list-item]
                process.await_exit()
                return process
        return None

    def interrupt(self) -> None:
        """Raise KeyboardInterrupt in the current job, on the ranks that are still in it."""
        with self._probing:
            for process in self.processes:
                process.probes.send(("interrupt", self.jobs))

    def positions(self, timeout: float) -> dict[int, Position]:
        """Ask every rank where it is."""
        found = {process.rank: Position("doesn't answer") for process in self.processes}
        deadline = time.monotonic() + timeout
        with self._probing:
            self._probes += 1
            asked: dict[Any, int] = {} if self._stopped else {p.probes: p.rank for p in self.processes}
            for channel in asked:
                channel.send(("where", self._probes))
            while asked and (ready := wait(list(asked), timeout=deadline - time.monotonic())):
                for channel in [channel for channel in asked if channel in ready]:
                    try:
                        number, position = channel.receive()
                    except EOFError:
                        number, position = self._probes, Position("has died")
                    if number == self._probes:  # Otherwise it is a late answer to an earlier question.
                        found[asked.pop(channel)] = position
        return found

    def kill(self) -> None:
        """Tell the fork server to kill the processes. Any thread may call this."""
        for process in self.processes:
            process.lifeline.hang_up()

    def stop(self) -> None:
        """Kill the processes, and wait until they are gone."""
        self.kill()
        with self._probing:
            self._stopped = True
        for process in self.processes:
            process.await_exit()
            process.close()
        shutil.rmtree(self._folder, ignore_errors=True)


class JobMonitor:
    """Relays a job's prints and collects its outcomes.

    While ranks are busy it asks them each second where they are, to find a stall or a deadlock. When one
    raises or dies, the others get a moment to reach the same error, and are then interrupted.
    """

    def __init__(self, workers: WorkerGroup, job: Job, stall_after: float) -> None:
        self.workers, self.job, self.stall_after = workers, job, stall_after
        self.outcomes: dict[int, JobOutcome] = {}
        self.died: dict[int, int | None] = {}
        self._cleaning: set[int] = set()  # The GPU ranks that have replied, and are still freeing memory.
        self._faults: dict[int, RemoteError] = {}  # What their GPUs reported meanwhile.
        self._closed_sources: set[Any] = set()
        self._positions: dict[int, tuple[Position, float]] = {}  # Each rank's position, and since when.
        self._stall_reported = False

    def leaves_ranks_reusable(self) -> bool:
        """After the job: whether every rank is idle and healthy, with no collective in flight."""
        if self._is_broken() or self._cleaning:
            return False
        # torch names a new group by how many came before it, so the ranks have to agree on that number.
        if len({outcome.groups_made for outcome in self.outcomes.values()}) > 1:
            return False
        # Every rank has begun the unfinished collectives, so they end soon, unless the calls don't match.
        deadline = time.monotonic() + _DELIVERY_SECONDS
        while self._unfinished() and any(position.wait for position in self.workers.positions(1).values()):
            if time.monotonic() > deadline:
                return False
            time.sleep(_POLL_SECONDS / 10)
        return True

    def follow(self) -> list[Any]:
        """Wait for the job. Return every rank's value, or raise the error that ended it."""
        try:
            next_check = time.monotonic() + _STALL_CHECK_SECONDS
            while self._busy() and not (self.job.cancelled or self.died or self._raised()):
                self._listen(_POLL_SECONDS)
                if time.monotonic() > next_check:
                    self._check_for_stall()
                    next_check = time.monotonic() + _STALL_CHECK_SECONDS
            if not (self.job.cancelled or self._raised()):
                self._await_clean_up()
            if self.job.cancelled:
                if self.job.interrupted:
                    self.job.output.note(f"interrupted.\n{stalls.describe(self.where(0.5))}")
                self._interrupt()
                raise Cancelled("The job was cancelled.")
            if self.died or self._raised():
                self._await_others(_SAME_ERROR_SECONDS)
                error = first_cause(self._raised(), self.died, len(self.workers.processes))
                self._interrupt()
                raise error
        finally:
            for process in self.workers.processes:
                self._relay(process)
            self.job.output.finish()
        return [self._load_result(rank) for rank in sorted(self.outcomes)]

    def where(self, timeout: float) -> dict[int, Position]:
        ended = {
            rank: Position("has raised an error" if rank in self._raised() else "has returned")
            for rank in list(self.outcomes)
        }
        return self.workers.positions(timeout) | ended

    def _busy(self) -> list[WorkerProcess]:
        ended = self.outcomes.keys() | self.died.keys()
        return [process for process in self.workers.processes if process.rank not in ended]

    def _raised(self) -> dict[int, RemoteError]:
        results = {rank: outcome.result for rank, outcome in list(self.outcomes.items())}
        return self._faults | {rank: each for rank, each in results.items() if isinstance(each, RemoteError)}

    def _unfinished(self) -> list[stalls.Wait]:
        return [wait for outcome in self.outcomes.values() for wait in outcome.unfinished]

    def _is_broken(self) -> bool:
        """Whether a rank is dead, busy or faulty, or has begun a collective that its peers never will."""
        return (
            bool(self.died or self._busy() or self._faults)
            or any(error.breaks_rank for error in self._raised().values())
            or any(stalls.is_abandoned(wait, self._counts(), overdue=False) for wait in self._unfinished())
        )

    def _await_clean_up(self) -> None:
        """Wait until the ranks have freed their GPUs, which another pool may need at once."""
        # Kernels that are still queued end in time, but collectives that don't match never do.
        patience = max(self.stall_after, _DELIVERY_SECONDS) if self._unfinished() else math.inf
        deadline = time.monotonic() + patience
        while self._cleaning and not self._is_broken() and time.monotonic() < deadline:
            self._listen(_POLL_SECONDS)

    def _counts(self) -> dict[int, dict[str, int]]:
        return {rank: outcome.counts for rank, outcome in self.outcomes.items()}

    def _load_result(self, rank: int) -> Any:
        try:
            return self.outcomes[rank].result.load()[0]  # type: ignore[union-attr]
        except Exception as error:
            message = f"The result of rank {rank} can't be unpickled here ({error!r}). Return plain data."
            raise RankError(message, rank, ConfigError(message)) from error

    def _listen(self, timeout: float) -> None:
        """Take in whatever arrives from the ranks: prints, outcomes and exit codes."""
        processes = [process for process in self.workers.processes if not process.ended]
        sources: dict[Any, WorkerProcess] = {
            source: process
            for process in processes
            for source in (*process.streams, process.requests, process.lifeline)
        }
        source: Any
        for source in wait([source for source in sources if source not in self._closed_sources], timeout):
            process = sources[source]
            if source is process.lifeline:
                process.await_exit()
                self.died[process.rank] = process.exit_code
            elif source is process.requests:
                try:
                    self._take(process.rank, source.receive())
                except EOFError:  # Its exit code follows on the lifeline.
                    self._closed_sources.add(source)
            elif data := process.read(source):
                self.job.output.relay(process.rank, process.streams[source], data)
            else:
                self._closed_sources.add(source)

    def _take(self, rank: int, message: JobOutcome | RemoteError | None) -> None:
        if isinstance(message, JobOutcome):
            self.outcomes[rank] = message
            forkserver.preload(message.imported)
            if self.workers.device == "cuda":
                self._cleaning.add(rank)
        else:
            self._cleaning.remove(rank)
            if message is not None:
                self._faults[rank] = message

    def _relay(self, process: WorkerProcess) -> None:
        for stream, name in process.streams.items():
            self.job.output.relay(process.rank, name, process.read(stream))

    def _await_others(self, seconds: float) -> None:
        """Wait for the busy ranks, unless one has died or they wait for a rank that has left the job."""
        deadline = time.monotonic() + seconds
        while self._busy() and not self.died and time.monotonic() < deadline:
            self._listen(_POLL_SECONDS)
            if self._busy() and not self.died and self._abandoned(self.where(_POLL_SECONDS)):
                self._listen(
                    _POLL_SECONDS
                )  # The rank that it waits for may have raised because a third one died.
                return

    def _interrupt(self) -> None:
        if self._busy() and not self.died:
            self.workers.interrupt()
            self._await_others(_UNWIND_SECONDS)
        self._await_clean_up()

    def _abandoned(self, positions: dict[int, Position]) -> list[int]:
        """The ranks that wait for one that has left the job."""
        ended = self._counts()
        return [
            rank
            for rank, position in positions.items()
            if position.wait
            and stalls.is_abandoned(
                position.wait, ended, overdue=self._seconds_unmoved(rank) > _DELIVERY_SECONDS
            )
        ]

    def _seconds_unmoved(self, rank: int) -> float:
        return time.monotonic() - self._positions[rank][1] if rank in self._positions else 0

    def _check_for_stall(self) -> None:
        positions = self.where(0.5)
        for rank, position in positions.items():
            if self._positions.get(rank, [None])[0] != position:
                self._positions[rank] = position, time.monotonic()
                if position.wait:
                    self._stall_reported = False
        if self.died or self._raised():
            return
        if waiting := self._abandoned(positions):
            absent = min(positions[waiting[0]].wait.peers & self.outcomes.keys())  # type: ignore[union-attr]
            raise RankError(
                f"Rank {absent} returned and left {name_ranks(waiting)} waiting for it. Every rank must make "
                f"the same collective calls in the same order.\n\n{stalls.describe(positions)}",
                absent,
            )
        busy = [process.rank for process in self._busy()]
        stalled = [
            rank for rank in busy if positions[rank].wait and self._seconds_unmoved(rank) >= self.stall_after
        ]
        if stalled and stalled == busy and stalls.is_deadlock({rank: positions[rank].wait for rank in busy}):
            raise RankError(
                f"The ranks have waited for each other for {self.stall_after:g} s. Every rank must make the "
                "same collective calls in the same order, on tensors of the same size.\n\n"
                f"{stalls.describe(positions)}",
                stalled[0],
            )
        if stalled and not self._stall_reported:
            self._stall_reported = True
            self.job.output.note(
                f"{name_ranks(stalled)} waited for {self.stall_after:g} s (stall_after). The job goes on; "
                f"if it is stuck, interrupt or cancel it.\n{stalls.describe(positions)}"
            )
