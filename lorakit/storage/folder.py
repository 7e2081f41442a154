"""The run folder as its readers see it: its settings, its status and its append-only logs."""

import fcntl
import json
import os
import re
import socket
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from lorakit.errors import CheckpointError
from lorakit.files import read_json, replacing, require_format, write_json, writing

Row = dict[str, Any]
LOG_NAMES = (
    "metrics",
    "evals",
    "samples",
    "shards",
    "gradients",
    "values",
    "drift",
    "memory",
    "timeline",
    "replay",
)
_STEP = re.compile(rb'\{"step": (\d+)[,}]')


class Log:
    """A file with a JSON row on each line, each with a `step`.

    One writer appends while any number read. A reader remembers how far it has come, so it reads each line
    once, and starts over if a resume has rewritten the file. It leaves out lines that are torn or unfinished.
    """

    def __init__(self, file: Path) -> None:
        self.file = file
        self._lines: list[bytes] = []
        self._rows: list[Row] = []
        self._offset = self._parsed = 0

    def append(self, rows: Iterable[Mapping[str, Any]]) -> None:
        with writing(self.file.parent):
            self.file.parent.mkdir(exist_ok=True)
            with open(self.file, "a", encoding="utf-8") as stream:
                stream.write("".join(json.dumps(row) + "\n" for row in rows))

    def drop_after(self, step: int) -> None:
        kept = [row for row in self.rows() if row["step"] <= step]
        if len(kept) < len(self._rows):
            with replacing(self.file) as draft:
                draft.write_text("".join(json.dumps(row) + "\n" for row in kept), encoding="utf-8")

    def stat(self) -> os.stat_result | None:
        with suppress(OSError):
            return self.file.stat()
        return None

    def rows(self) -> list[Row]:
        """All rows so far. The list is this reader's own, and grows with later calls."""
        self._read_new_lines()
        lines, self._parsed = self._lines[self._parsed :], len(self._lines)
        try:
            self._rows += json.loads(b"[" + b",".join(lines) + b"]")  # Far quicker than line by line.
        except ValueError:
            self._rows += _readable(lines)
        return self._rows

    def steps(self) -> list[int]:
        """The steps that have a row, found without parsing the rows: a sample's can be large."""
        return sorted(self._lines_by_step())

    def at(self, step: int) -> Row:
        """The row of a step, or an empty one if it is absent or damaged."""
        return next(_readable([self._lines_by_step().get(step, b"")]), {})

    def last(self) -> Row:
        self._read_new_lines()
        return next(_readable(reversed(self._lines)), {})

    def _lines_by_step(self) -> dict[int, bytes]:
        self._read_new_lines()
        return {
            int(found[1]): line
            for line in self._lines
            if line.endswith(b"}") and (found := _STEP.match(line))
        }

    def _read_new_lines(self) -> None:
        with suppress(OSError), open(self.file, "rb") as stream:
            last_line = self._lines[-1] + b"\n" if self._lines else b""
            stream.seek(self._offset - len(last_line))
            if stream.read(len(last_line)) != last_line:
                self._lines, self._rows, self._offset, self._parsed = [], [], 0, 0  # It was rewritten.
                stream.seek(0)
            *complete, _unfinished = stream.read().split(b"\n")
            self._lines += complete
            self._offset += sum(len(line) + 1 for line in complete)


def _readable(lines: Iterable[bytes]) -> Iterator[Row]:
    for line in lines:
        with suppress(ValueError):
            yield json.loads(line)


FORMAT = 1
_SILENT_SECONDS = 45


class RunFolder:
    """Any process may read a run and ask it to stop. Only its `RunWriter` sets its status."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()
        self.records = self.path / "records"

    def holds_run(self) -> bool:
        with suppress(CheckpointError):
            return "lorakit_run_format" in read_json(self.path / "run.json")
        return False

    def info(self) -> dict[str, Any]:
        """The contents of run.json."""
        if not self.path.exists():
            raise CheckpointError(f"{self.path} holds no lorakit run: that folder is gone, or never was.")
        if not self.holds_run():
            raise CheckpointError(f"{self.path} holds no lorakit run: it has no readable run.json.")
        info = read_json(self.path / "run.json")
        require_format(self.path, "run", info["lorakit_run_format"], FORMAT)
        return info

    def update_info(self, **entries: Any) -> None:
        known = self.info() if self.holds_run() else {"lorakit_run_format": FORMAT}
        write_json(self.path / "run.json", known | entries)

    def status(self) -> tuple[str, str]:
        """The status, and for a failed run the reason."""
        file = self.path / "status.json"
        state = read_json(file) if file.exists() else {"status": "running"}
        if state["status"] == "running" and not self._writer_alive(state):
            # The writer may have finished between the two looks.
            state = read_json(file) if file.exists() else state
            if state["status"] == "running":
                return "failed", "its processes died" if file.exists() else "its status.json is missing"
        return state["status"], state.get("reason", "")

    def request_stop(self) -> None:
        with writing(self.path):
            (self.path / "STOP").touch()

    def stop_requested(self) -> bool:
        return (self.path / "STOP").exists()

    def log(self, name: str) -> Log:
        return Log(self.records / f"{name}.jsonl")

    def rows(self, name: str) -> list[Row]:
        return self.log(name).rows()

    def _writer_alive(self, state: Mapping[str, Any]) -> bool:
        try:
            if state.get("host", socket.gethostname()) == socket.gethostname():
                with open(self.path / ".lock") as lock, suppress(OSError):
                    return not try_lock(lock.fileno(), fcntl.LOCK_SH, patience=0)
            # Locks may not cross machines, and some file systems have none. So a writer also touches this.
            return time.time() - (self.path / "status.json").stat().st_mtime < _SILENT_SECONDS
        except OSError:
            return False


def try_lock(descriptor: int, mode: int, patience: float) -> bool:
    """Whether the lock was free within `patience` seconds. Raises OSError on a file system with no locks."""
    deadline = time.monotonic() + patience
    while True:
        try:
            fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
            return True
        except BlockingIOError:
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.01)
