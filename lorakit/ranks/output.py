"""Ranks' prints, labelled, in the cell that submitted their job."""

import codecs
import contextlib
import contextvars
import re
import sys
from collections import defaultdict

_LINE = re.compile(r"[^\r\n]*(?:\r?\n|\r)")


class Output:
    """Where the caller's prints went when it made this. Any thread can write there later."""

    def __init__(self) -> None:
        self._streams = {"stdout": sys.stdout, "stderr": sys.stderr}
        # ipykernel keeps the current cell in a context variable, which a thread of the user's doesn't have.
        self._context = contextvars.copy_context()
        for stream in self._streams.values():
            if hasattr(stream, "set_thread_parent"):
                self._context.run(stream.set_thread_parent, stream.parent_header)  # type: ignore[union-attr]
        self._decoders: dict[tuple[int, str], codecs.IncrementalDecoder] = defaultdict(
            lambda: codecs.getincrementaldecoder("utf-8")("replace")
        )
        self._unfinished: dict[tuple[int, str], str] = {}

    def relay(self, rank: int, stream: str, data: bytes) -> None:
        """Pass on whole lines only, so that ranks never interleave within one."""
        text = self._unfinished.pop((rank, stream), "") + self._decoders[rank, stream].decode(data)
        end = max(text.rfind("\n"), text.rfind("\r", 0, -1)) + 1  # A last \r may be half of \r\n.
        if text[end:]:
            self._unfinished[rank, stream] = text[end:]
        lines = [f"[rank {rank}] {line}" for line in _LINE.findall(text, 0, end) if line != "\r"]
        self._write(stream, "".join(lines))

    def note(self, text: str) -> None:
        self._write("stderr", f"lorakit: {text}\n")

    def finish(self) -> None:
        for rank, stream in list(self._unfinished):
            self.relay(rank, stream, b"\n")

    def _write(self, name: str, text: str) -> None:
        stream = self._streams[name]
        if text and stream is not None:
            with contextlib.suppress(OSError, ValueError):  # The stream may have been closed since.
                self._context.copy().run(stream.write, text)
                if not hasattr(stream, "parent_header"):  # A kernel's streams flush in batches by themselves.
                    stream.flush()
