"""The one writer of a run folder. It holds the lock, sets the status, and can undo an overwrite."""

import fcntl
import os
import shutil
import socket
import threading
import time
import uuid
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self

from lorakit.errors import CheckpointError, ConfigError, some
from lorakit.files import read_json, write_json, writing
from lorakit.storage.checkpoints import checkpoint_folders, checkpoints, stored_snapshots
from lorakit.storage.folder import FORMAT, LOG_NAMES, RunFolder, try_lock

_DESCRIPTION = ("run.json", "status.json")


class EarlierRun:
    """Makes an overwrite or a resume undoable, also by another process after a kill.

    `set_aside` copies run.json and status.json, lists the files that are to make way in `pending.json`, and
    then moves them. While that list exists, `bring_back` restores the run by renames alone, which need no
    free space and can be repeated. `drop` deletes the list first, and so makes the new run final.
    """

    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._aside = folder, folder.path / ".replaced"
        self._list = self._aside / "pending.json"

    @property
    def is_pending(self) -> bool:
        return self._list.exists()

    def set_aside(self, *, keep_until: int | None) -> None:
        """Move all of the run away, or for a resume only what it logged after the step `keep_until`."""
        path = self._folder.path
        files = self._logs()
        if keep_until is None:
            files += [
                *checkpoint_folders(path),
                *stored_snapshots(path).values(),
                *path.glob("samples/[0-9]*-*-[0-9]*.*"),
            ]
        names = [file.relative_to(path).as_posix() for file in files]
        self.drop()
        with writing(path):
            try:
                self._aside.mkdir()
                for name in _DESCRIPTION:
                    if (path / name).exists():
                        shutil.copyfile(path / name, self._aside / name)
                write_json(self._list, {"files": names})
            finally:
                if not self.is_pending:
                    self.drop()
            for name in names:
                _move(path / name, self._aside / name)
        if keep_until is not None:
            for name in LOG_NAMES:
                earlier = RunFolder(self._aside).rows(name)
                if kept := [row for row in earlier if row["step"] <= keep_until]:
                    self._folder.log(name).append(kept)

    def bring_back(self) -> None:
        path, names = self._folder.path, read_json(self._list)["files"]
        delete(file for file in self._logs() if file.relative_to(path).as_posix() not in names)
        with writing(path):
            for name in (*names, *_DESCRIPTION):
                if (self._aside / name).exists():
                    _move(self._aside / name, path / name)
        self.drop()

    def drop(self) -> None:
        delete([self._list, self._aside])

    def _logs(self) -> list[Path]:
        return [file for name in LOG_NAMES if (file := self._folder.log(name).file).exists()]


def delete(paths: Iterable[Path]) -> None:
    for path in paths:
        with writing(path):
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            elif os.path.lexists(path):
                path.unlink()


def _move(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.move(source, target)  # A rename, unless the user has linked a folder to another disk.


_HEARTBEAT_SECONDS = 5
_FOLDERS = ("checkpoints", "snapshots", "records", ".replaced")
_FILES = ("status.json", "STOP", "run.json")


class RunWriter:
    """Holds a run folder for a `with` block. `train`, `record` and `sweep` all write through it.

    Entering takes the lock. `begin` sets an earlier run aside, and the run then reads as running. Leaving
    writes the `outcome`, or "failed" after an error. If the run had taken no good step by then, the earlier
    one is brought back instead, and with `keep_empty=False` a new folder with no step in it is removed.
    """

    def __init__(
        self, folder: RunFolder, *, resume: bool = False, overwrite: bool = False, keep_empty: bool = True
    ) -> None:
        self.folder, self.resume, self.overwrite, self.keep_empty = folder, resume, overwrite, keep_empty
        #: "finished" or "stopped".
        self.outcome = "finished"
        #: Whether the run failed before a good step, and the folder is as it was.
        self.was_undone = False
        #: Whether an earlier run also comes back if this one ends well, but with no step.
        self.needs_a_step = False
        self._earlier = EarlierRun(folder)
        self._held = ExitStack()
        self._has_begun = self._is_new = False

    def __enter__(self) -> Self:
        check_writable(self.folder, resume=self.resume, overwrite=self.overwrite)
        with ExitStack() as held:
            _lock(self.folder, held)
            if self._earlier.is_pending:  # The last writer was killed before its first step.
                self._earlier.bring_back()
            self._is_new = not self.folder.holds_run()
            self._held = held.pop_all()
        return self

    def begin(self, info: Mapping[str, Any], *, after_step: int = 0) -> None:
        """Start the run that `info` describes. A resume keeps the logs up to `after_step`."""
        known = {} if self._is_new or self.overwrite else self.folder.info()
        if not self._is_new:
            self._earlier.set_aside(keep_until=None if self.overwrite else after_step)
        delete([self.folder.path / "STOP"])
        self._has_begun = True
        self._set_status("running")
        # A resume keeps the id, so a dashboard can tell its run from a later one.
        named = {"id": uuid.uuid4().hex}
        write_json(self.folder.path / "run.json", {"lorakit_run_format": FORMAT, **named, **known, **info})
        ended = threading.Event()
        threading.Thread(target=self._beat, args=(ended,), daemon=True).start()
        self._held.callback(ended.set)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with self._held:
            if self._has_begun and not (self.folder.path / ".lock").exists():
                raise CheckpointError(f"{self.folder.path} is gone: it was deleted or moved during the run.")
            if error is None and self.needs_a_step and self._earlier.is_pending:
                self._earlier.bring_back()
            elif error is None:
                self._earlier.drop()
                self._set_status(self.outcome)
            else:
                with suppress(CheckpointError):  # A full disk must not hide the first error.
                    self._end_after(error)
            delete([self.folder.path / "STOP"])

    def record_failure(self, info: Mapping[str, Any], error: Exception) -> None:
        """Write a run that failed before it could begin."""
        self.__enter__()
        self.begin(info)
        self.__exit__(type(error), error, None)

    def _end_after(self, error: BaseException) -> None:
        if self._earlier.is_pending:
            self.was_undone = True
            self._earlier.bring_back()
            error.add_note(f"The run that was in {self.folder.path} is as it was.")
        elif self._is_new and not self.keep_empty and not self.folder.log("metrics").last():
            self.was_undone = True
            self._remove()
        elif self._has_begun:
            self._set_status("stopped" if isinstance(error, KeyboardInterrupt) else "failed", str(error))

    def _remove(self) -> None:
        """Delete a run that has no step, and its folder too if nothing else is in it."""
        path = self.folder.path
        delete(
            [
                *(self.folder.log(name).file for name in LOG_NAMES),
                *(path / name for name in (*_FILES, ".lock")),
            ]
        )
        for folder in (self.folder.records, path):
            with suppress(OSError):
                folder.rmdir()

    def _set_status(self, status: str, reason: str = "") -> None:
        state = {"status": status, "reason": reason, "host": socket.gethostname()}
        write_json(self.folder.path / "status.json", state)

    def _beat(self, ended: threading.Event) -> None:
        while not ended.wait(_HEARTBEAT_SECONDS):
            with suppress(OSError):
                os.utime(self.folder.path / "status.json")


def check_writable(folder: RunFolder, *, resume: bool, overwrite: bool) -> None:
    path = folder.path
    if resume and overwrite:
        raise ConfigError("resume=True keeps the run and overwrite=True deletes it. Pass one of them.")
    if path.exists() and not path.is_dir():
        raise ConfigError(f"{path} is a file. A run needs a folder.")
    if not folder.holds_run():
        found = [name for name in (*_FOLDERS, *_FILES) if (path / name).exists()]
        # A writer sets its status just before run.json, so a kill may have left that file alone.
        if found and not (found == ["status.json"] and (path / ".lock").exists()):
            raise ConfigError(f"{path} holds no readable run, but has a {found[0]}. Pick another folder.")
    elif folder.status()[0] == "running":
        raise _busy(folder)
    elif not (resume or overwrite):
        raise ConfigError(
            f"{path} already holds a run. Pass resume=True to go on with it, "
            "overwrite=True to replace it, or pick another folder."
        )
    elif overwrite:
        foreign = [str(each.path / name) for each in checkpoints(path) for name in each.foreign_files()]
        if foreign:
            raise ConfigError(
                f"overwrite=True would delete {some(foreign)}, which lorakit didn't write. Move that."
            )


def recover(folder: RunFolder) -> None:
    """Bring back a run whose successor was killed before its first step."""
    earlier = EarlierRun(folder)
    if earlier.is_pending and folder.status()[0] != "running":
        with suppress(ConfigError, CheckpointError), ExitStack() as held:  # It may be in use, or read-only.
            _lock(folder, held)
            if earlier.is_pending:
                earlier.bring_back()


def new_folder() -> Path:
    """A new folder under runs/, named so that runs sort by when they began."""
    stamp, attempt = time.strftime("%Y-%m-%d-%H%M%S"), 1
    while True:
        path = Path("runs", stamp if attempt == 1 else f"{stamp}-{attempt}").absolute()
        with writing(path), suppress(FileExistsError):
            path.mkdir(parents=True)
            return path
        if not path.exists():
            raise CheckpointError(f"can't make {path}: {path.parent} is a file. Pass out=.")
        attempt += 1


def _lock(folder: RunFolder, held: ExitStack) -> None:
    with writing(folder.path):
        folder.path.mkdir(parents=True, exist_ok=True)
        lock = held.enter_context(open(folder.path / ".lock", "a"))  # noqa: SIM115
    # With no locks on this file system, the heartbeat alone keeps a second writer out.
    with suppress(OSError):
        # A reader holds the lock for an instant to test it, so a writer tries more than once.
        if not try_lock(lock.fileno(), fcntl.LOCK_EX, patience=0.5):
            raise _busy(folder)


def _busy(folder: RunFolder) -> ConfigError:
    return ConfigError(f"another process is writing to {folder.path}. Stop that run, or pick another folder.")
