"""One generation of rank processes, seen from their caller."""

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

from lorakit.ranks import forkserver
from lorakit.ranks.channel import Channel
from lorakit.ranks.stalls import Position
from lorakit.ranks.worker import WorkerConfig

_SOCKET_PATH_BYTES = 103  # On macOS; Linux allows 107.


class WorkerProcess:
    """A rank's process, and three channels to it.

    `requests` carries jobs and their outcomes. `probes` carries questions that the rank answers during a job.
    `lifeline` leads to the fork server, which writes the exit code to it, and kills the rank if we hang up.
    """

    def __init__(self, folder: str, config: WorkerConfig) -> None:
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
                folder, theirs[0], theirs[1].fileno(), theirs[2].fileno(), *writers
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

    def __init__(self, size: int, device: str, keep_state: bool) -> None:
        self._folder = _temporary_folder()
        self.processes: list[WorkerProcess] = []
        self.jobs = 0
        self.needs_group = True
        self.read_once: dict[str, str] = {}
        self._probing = threading.Lock()
        self._probes = 0
        self._stopped = False
        try:
            for rank in range(size):
                self.processes.append(
                    WorkerProcess(self._folder, WorkerConfig(rank, size, device, keep_state))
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
