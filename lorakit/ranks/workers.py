"""One generation of rank processes, seen from their caller.

Following one job on its ranks until it has ended, one way or another.
"""

import contextlib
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
from lorakit.ranks.failures import Cancelled, RemoteError, first_cause, name_ranks
from lorakit.ranks.job import Job
from lorakit.ranks.stalls import Position
from lorakit.ranks.worker import JobOutcome, WorkerConfig

_SOCKET_PATH_BYTES = 103  # On macOS; Linux allows 107.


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
        """What it has printed and nobody has read yet, up to more than a pipe holds."""
        with contextlib.suppress(BlockingIOError):
            return os.read(stream, 2**20)
        return b""

    def await_exit(self) -> None:
        if not self.ended:
            self.ended = True
            try:
                self.exit_code = self.lifeline.receive()
            except EOFError:  # The fork server is gone, and can't kill it.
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
        self.environment = environment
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
        """Have the processes killed. Any thread may call this."""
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


_TICK = 0.05
_LOOK_EVERY = 1.0
_TIME_TO_FOLLOW = 1.5  # For the other ranks to reach the same error.
_TIME_TO_UNWIND = 1.5  # For an interrupted rank's `finally` blocks.
_TIME_TO_DELIVER = 5.0  # For a message whose sender has returned.


class JobMonitor:
    """Relays a job's prints and collects its outcomes. Afterwards it knows if the ranks can go on.

    While ranks are busy it asks them each second where they are, to find a stall or a deadlock. When one
    raises or dies, the others get a moment to reach the same error, and are then interrupted.
    """

    def __init__(self, workers: WorkerGroup, job: Job, stall_after: float) -> None:
        self.workers, self.job, self.stall_after = workers, job, stall_after
        self.outcomes: dict[int, JobOutcome] = {}
        self.died: dict[int, int | None] = {}
        self._silent: set[Any] = set()
        self._positions: dict[int, tuple[stalls.Position, float]] = {}
        self._reported = False

    def leaves_ranks_reusable(self) -> bool:
        """Once the job has ended: all ranks are back and sound, and no collective is in flight."""
        if self.died or self._busy() or any(error.breaks_rank for error in self._raised().values()):
            return False
        if len({outcome.groups_made for outcome in self.outcomes.values()}) > 1:  # Groups are named by it.
            return False
        waits = [wait for outcome in self.outcomes.values() for wait in outcome.unfinished]
        if any(stalls.is_abandoned(wait, self._counts(), lasting=False) for wait in waits):
            return False
        # Every rank has begun these, so they end soon, unless the calls don't match.
        deadline = time.monotonic() + _TIME_TO_DELIVER
        while waits and any(position.wait for position in self.workers.positions(1).values()):
            if time.monotonic() > deadline:
                return False
            time.sleep(_TICK / 10)
        return True

    def follow(self) -> list[Any]:
        """Every rank's value, or the error that ended the job."""
        try:
            next_look = time.monotonic() + _LOOK_EVERY
            while self._busy() and not (self.job.cancelled or self.died or self._raised()):
                self._listen(_TICK)
                if time.monotonic() > next_look:
                    self._look_for_stall()
                    next_look = time.monotonic() + _LOOK_EVERY
            if self.job.cancelled:
                if self.job.interrupted:
                    self.job.output.note(f"interrupted.\n{stalls.describe(self.where(0.5))}")
                self._interrupt()
                raise Cancelled("The job was cancelled.")
            if self.died or self._raised():
                self._await_others(_TIME_TO_FOLLOW)
                error = first_cause(self._raised(), self.died, len(self.workers.processes))
                self._interrupt()
                raise error
        finally:
            for process in self.workers.processes:
                self._relay(process)
            self.job.output.finish()
        return [self._open(rank) for rank in sorted(self.outcomes)]

    def where(self, timeout: float) -> dict[int, stalls.Position]:
        ended = {
            rank: stalls.Position("has raised an error" if rank in self._raised() else "has returned")
            for rank in list(self.outcomes)
        }
        return self.workers.positions(timeout) | ended

    def _busy(self) -> list[WorkerProcess]:
        ended = self.outcomes.keys() | self.died.keys()
        return [process for process in self.workers.processes if process.rank not in ended]

    def _raised(self) -> dict[int, RemoteError]:
        return {
            rank: o.result for rank, o in list(self.outcomes.items()) if isinstance(o.result, RemoteError)
        }

    def _counts(self) -> dict[int, dict[str, int]]:
        return {rank: outcome.counts for rank, outcome in self.outcomes.items()}

    def _open(self, rank: int) -> Any:
        try:
            return self.outcomes[rank].result.load()[0]  # type: ignore[union-attr]
        except Exception as error:
            message = f"The result of rank {rank} can't be unpickled here ({error!r}). Return plain data."
            raise RankError(message, rank, ConfigError(message)) from error

    def _listen(self, timeout: float) -> None:
        processes = [process for process in self.workers.processes if not process.ended]
        sources: dict[Any, WorkerProcess] = {
            source: process
            for process in processes
            for source in (*process.streams, process.requests, process.lifeline)
        }
        source: Any
        for source in wait([source for source in sources if source not in self._silent], timeout):
            process = sources[source]
            if source is process.lifeline:
                process.await_exit()
                self.died[process.rank] = process.exit_code
            elif source is process.requests:
                try:
                    self.outcomes[process.rank] = outcome = source.receive()
                    forkserver.preload(outcome.imported)
                except EOFError:  # Its exit code follows on the lifeline.
                    self._silent.add(source)
            elif data := process.read(source):
                self.job.output.relay(process.rank, process.streams[source], data)
            else:
                self._silent.add(source)

    def _relay(self, process: WorkerProcess) -> None:
        for stream, name in process.streams.items():
            self.job.output.relay(process.rank, name, process.read(stream))

    def _await_others(self, seconds: float) -> None:
        """Let the busy ranks finish, unless they can't or the job is lost anyway."""
        deadline = time.monotonic() + seconds
        while self._busy() and not self.died and time.monotonic() < deadline:
            self._listen(_TICK)
            if self._busy() and not self.died and self._abandoned(self.where(_TICK)):
                self._listen(_TICK)  # The rank that it waits for may have raised because a third one died.
                return

    def _interrupt(self) -> None:
        if self._busy() and not self.died:
            self.workers.interrupt()
            self._await_others(_TIME_TO_UNWIND)

    def _abandoned(self, positions: dict[int, stalls.Position]) -> list[int]:
        ended = self._counts()
        return [
            rank
            for rank, position in positions.items()
            if position.wait
            and stalls.is_abandoned(position.wait, ended, lasting=self._still_for(rank) > _TIME_TO_DELIVER)
        ]

    def _still_for(self, rank: int) -> float:
        return time.monotonic() - self._positions[rank][1] if rank in self._positions else 0

    def _look_for_stall(self) -> None:
        positions = self.where(0.5)
        if any(self._positions.get(rank, [None])[0] != now for rank, now in positions.items() if now.wait):
            self._reported = False
        for rank, position in positions.items():
            if self._positions.get(rank, [None])[0] != position:
                self._positions[rank] = position, time.monotonic()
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
            rank for rank in busy if positions[rank].wait and self._still_for(rank) >= self.stall_after
        ]
        if stalled and stalled == busy and stalls.is_deadlock({rank: positions[rank].wait for rank in busy}):
            raise RankError(
                f"The ranks have waited for each other in different calls for {self.stall_after:g} s. Every "
                "rank must make the same collective calls in the same order.\n\n"
                f"{stalls.describe(positions)}",
                stalled[0],
            )
        if stalled and not self._reported:
            self._reported = True
            self.job.output.note(
                f"{name_ranks(stalled)} waited for {self.stall_after:g} s (stall_after). The job goes on; "
                f"if it is stuck, interrupt or cancel it.\n{stalls.describe(positions)}"
            )
