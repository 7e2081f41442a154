"""Sends messages over a socket pair, which has no address that another program could connect to."""

import contextlib
import pickle
import socket
import struct
from typing import Any

_LENGTH = struct.Struct("!Q")


class Channel:
    """One end of a socket pair. Users' objects travel as `Serialized`, so every message unpickles."""

    def __init__(self, end: socket.socket) -> None:
        self._end = end

    def fileno(self) -> int:
        return self._end.fileno()

    def send(self, message: Any) -> None:
        """Send the message. If the other end is gone, the next `receive` reports that."""
        data = pickle.dumps(message, protocol=5)
        with contextlib.suppress(OSError):
            self._end.sendall(_LENGTH.pack(len(data)))
            self._end.sendall(data)

    def receive(self) -> Any:
        """The next message. Raises EOFError once the other end is gone."""
        (length,) = _LENGTH.unpack(self._read(_LENGTH.size))
        return pickle.loads(self._read(length))

    def hang_up(self) -> None:
        """Tell the other end to stop. Unlike `close`, this works when a fork holds a copy of ours."""
        with contextlib.suppress(OSError):
            self._end.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        self._end.close()

    def _read(self, count: int) -> bytearray:
        data = bytearray(count)
        rest = memoryview(data)
        while rest:
            try:
                received = self._end.recv_into(rest)
            except OSError as error:
                raise EOFError from error
            if not received:
                raise EOFError
            rest = rest[received:]
        return data
