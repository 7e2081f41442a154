"""The run folder as its readers see it: its settings, its status and its logs."""

import fcntl
import os
import socket
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from lorakit.errors import CheckpointError
from lorakit.files import read_json, require_format, write_json, writing
from lorakit.runs.logs import Log, Row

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
