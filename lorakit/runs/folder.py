"""The run folder: its version, its status, its one writer and its append-only logs."""

import fcntl
import json
import os
import shutil
import socket
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from lorakit.errors import CheckpointError, ConfigError
from lorakit.files import read_json, require_format, write_json, writing

FORMAT = 1
_HEARTBEAT_SECONDS = 5
_SILENT_SECONDS = 45
_CONTENTS = ("checkpoints", "snapshots", "records")
# All that a run puts in its folder. Anything else there is the user's.
_OWNED = (*_CONTENTS, ".replaced", "status.json", "STOP", "run.json", ".lock")


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()
        self.records = self.path / "records"

    def holds_run(self) -> bool:
        with suppress(CheckpointError):
            return "lorakit_run_format" in read_json(self.path / "run.json")
        return False

    def info(self) -> dict[str, Any]:
        """The contents of run.json."""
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
                return "failed", "its processes died"
        return state["status"], state.get("reason", "")

    def set_status(self, status: str, reason: str = "") -> None:
        state = {"status": status, "reason": reason, "host": socket.gethostname()}
        write_json(self.path / "status.json", state)

    def request_stop(self) -> None:
        with writing(self.path):
            (self.path / "STOP").touch()

    def stop_requested(self) -> bool:
        return (self.path / "STOP").exists()

    @contextmanager
    def claim(self, *, resume: bool = False, overwrite: bool = False) -> Iterator[None]:
        """Be the folder's only writer. The run reads as running in the block, and as its outcome after."""
        self.check_writable(resume=resume, overwrite=overwrite)
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            lock = open(self.path / ".lock", "a")  # noqa: SIM115
        with lock:
            if not _lock(lock.fileno(), fcntl.LOCK_EX, patience=0.5):
                raise self._busy()
            if overwrite:
                self._delete(name for name in _OWNED if name != ".lock")
            self._delete(["STOP"])
            self.set_status("running")
            self.update_info()
            done = threading.Event()
            threading.Thread(target=self._beat, args=(done,), daemon=True).start()
            try:
                yield
                if self.status()[0] == "running":
                    self.set_status("finished")
            except BaseException as error:
                with suppress(CheckpointError):  # A full disk must not hide the first error.
                    stopped = isinstance(error, KeyboardInterrupt)
                    self.set_status("stopped" if stopped else "failed", str(error))
                raise
            finally:
                done.set()
                self._delete(["STOP"])

    def check_writable(self, *, resume: bool, overwrite: bool) -> None:
        if resume and overwrite:
            raise ConfigError("resume=True keeps the run and overwrite=True deletes it. Pass one of them.")
        if self.path.exists() and not self.path.is_dir():
            raise ConfigError(f"{self.path} is a file. A run needs a folder.")
        if not self.holds_run():
            # A claim writes its status just before run.json, so that file alone may be left by a kill.
            locked = (self.path / ".lock").exists()
            for name in _OWNED[:-1]:
                if (self.path / name).exists() and not (locked and name == "status.json"):
                    raise ConfigError(
                        f"{self.path} holds no readable run, but has a {name}. Pick another folder."
                    )
        elif self.status()[0] == "running":
            raise self._busy()
        elif not (resume or overwrite):
            raise ConfigError(
                f"{self.path} already holds a run. Pass resume=True to go on with it, "
                "overwrite=True to replace it, or pick another folder."
            )

    def remove(self) -> None:
        """Delete the run, and the folder too if nothing else is in it."""
        self._delete(_OWNED)
        with suppress(OSError):
            self.path.rmdir()

    def set_aside(self) -> None:
        """Empty the run for another, keeping its contents until `bring_back` or `drop_aside`."""
        self.drop_aside()
        with writing(self.path):
            (self.path / ".replaced").mkdir()
            for name in _CONTENTS:
                if (self.path / name).exists():
                    (self.path / name).rename(self.path / ".replaced" / name)
        write_json(self.path / "run.json", {"lorakit_run_format": FORMAT})

    def keep_logs_aside(self) -> None:
        """Copy the logs before a rewind, for `bring_back`."""
        self.drop_aside()
        if self.records.exists():
            with writing(self.path):
                shutil.copytree(self.records, self.path / ".replaced" / "records")

    def bring_back(self) -> None:
        for kept in (self.path / ".replaced").glob("*"):
            self._delete([kept.name])
            kept.rename(self.path / kept.name)

    def drop_aside(self) -> None:
        self._delete([".replaced"])

    def append(self, log: str, rows: Iterable[Mapping[str, Any]]) -> None:
        """Add rows, each with a `step`, to records/<log>.jsonl."""
        with writing(self.records):
            self.records.mkdir(exist_ok=True)
            with open(self.records / f"{log}.jsonl", "a", encoding="utf-8") as file:
                file.write("".join(json.dumps(row) + "\n" for row in rows))

    def rows(self, log: str) -> list[dict[str, Any]]:
        """A log's rows, without a last line that is still being written or was torn."""
        file = self.records / f"{log}.jsonl"
        lines = file.read_bytes().split(b"\n")[:-1] if file.exists() else []
        try:
            return json.loads(b"[" + b",".join(lines) + b"]")
        except ValueError:
            return list(_readable(lines))

    def rewind(self, step: int) -> None:
        """Forget what was logged after `step`, so that a resumed run logs each step once."""
        for file in self.records.glob("*.jsonl"):
            kept = [json.dumps(row) + "\n" for row in self.rows(file.stem) if row["step"] <= step]
            with writing(file):
                file.with_suffix(".new").write_text("".join(kept), encoding="utf-8")
                file.with_suffix(".new").replace(file)

    def _busy(self) -> ConfigError:
        return ConfigError(
            f"another process is writing to {self.path}. Stop that run, or pick another folder."
        )

    def _writer_alive(self, state: Mapping[str, Any]) -> bool:
        try:
            if state.get("host", socket.gethostname()) != socket.gethostname():
                # Locks may not cross machines, so a remote writer shows life by touching the file.
                return time.time() - (self.path / "status.json").stat().st_mtime < _SILENT_SECONDS
            with open(self.path / ".lock") as lock:
                return not _lock(lock.fileno(), fcntl.LOCK_SH, patience=0)
        except OSError:
            return False

    def _beat(self, done: threading.Event) -> None:
        while not done.wait(_HEARTBEAT_SECONDS):
            with suppress(OSError):
                os.utime(self.path / "status.json")

    def _delete(self, names: Iterable[str]) -> None:
        for path in (self.path / name for name in names):
            with writing(path):
                if path.is_dir() and not path.is_symlink():
                    shutil.rmtree(path)
                elif os.path.lexists(path):
                    path.unlink()


def flattened(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings under dotted names, such as `lora.rank`."""
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        flat |= flattened(value, f"{prefix}{name}.") if isinstance(value, Mapping) else {prefix + name: value}
    return flat


def _lock(descriptor: int, mode: int, patience: float) -> bool:
    # A reader holds the lock for an instant to test it, so a writer tries more than once.
    deadline = time.monotonic() + patience
    while True:
        try:
            fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
            return True
        except BlockingIOError:
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.01)


def _readable(lines: Iterable[bytes]) -> Iterator[dict[str, Any]]:
    for line in lines:
        with suppress(ValueError):
            yield json.loads(line)
