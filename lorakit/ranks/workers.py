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
from lorakit.ranks.worker import Seat

_SOCKET_PATH_BYTES = 103  # On macOS; Linux allows 107.


class Member:
    """A rank's process and the lines to it."""

    def __init__(self, folder: str, seat: Seat) -> None:
        self.rank = seat.rank
        self.exit_code: int | None = None
        self.ended = False
        ours, theirs = zip(*(socket.socketpair() for _ in range(3)), strict=True)
        self.lifeline, self.orders, self.probes = map(Channel, ours)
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
        self.orders.send(seat)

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
        for channel in (self.lifeline, self.orders, self.probes):
            channel.close()
        for stream in self.streams:
            os.close(stream)


def _temporary_folder() -> str:
    """A new path under TMPDIR, or under /tmp where that leaves no room for a DataLoader worker's socket."""
    name = f"lorakit-{secrets.token_hex(8)}"
    folder = os.path.join(tempfile.gettempdir(), name)
    fits = len(os.fsencode(f"{folder}/listener-12345678")) <= _SOCKET_PATH_BYTES
    return folder if fits or not os.access("/tmp", os.W_OK) else os.path.join("/tmp", name)


class Crew:
    """Ranks that were started together, and end together."""

    def __init__(self, size: int, device: str, keep_state: bool) -> None:
        self._folder = _temporary_folder()
        self.members: list[Member] = []
        self.jobs = 0
        self.needs_group = True
        self.read_once: dict[str, str] = {}
        self._probing = threading.Lock()
        self._probes = 0
        self._stopped = False
        try:
            for rank in range(size):
                self.members.append(Member(self._folder, Seat(rank, size, device, keep_state)))
        except OSError:
            self.stop()
            raise

    def casualty(self) -> Member | None:
        """A rank that has died since the last job."""
        for member in self.members:
            if wait([member.lifeline], timeout=0):  # type: ignore[list-item]
                member.await_exit()
                return member
        return None

    def interrupt(self) -> None:
        """Raise KeyboardInterrupt in the current job, on the ranks that are still in it."""
        with self._probing:
            for member in self.members:
                member.probes.send(("interrupt", self.jobs))

    def positions(self, timeout: float) -> dict[int, Position]:
        found = {member.rank: Position("doesn't answer") for member in self.members}
        deadline = time.monotonic() + timeout
        with self._probing:
            self._probes += 1
            asked: dict[Any, int] = {} if self._stopped else {m.probes: m.rank for m in self.members}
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
        for member in self.members:
            member.lifeline.hang_up()

    def stop(self) -> None:
        """Kill the processes, and wait until they are gone."""
        self.kill()
        with self._probing:
            self._stopped = True
        for member in self.members:
            member.await_exit()
            member.close()
        shutil.rmtree(self._folder, ignore_errors=True)
