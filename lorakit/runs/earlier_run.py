"""The run that was in a folder, kept in `.replaced/` until the one that follows it has taken a good step."""

import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from lorakit.checkpoint.run_checkpoint import checkpoint_folders
from lorakit.checkpoint.snapshots import stored_snapshots
from lorakit.files import read_json, write_json, writing
from lorakit.runs import logs
from lorakit.runs.folder import RunFolder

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
            files += [*checkpoint_folders(path), *stored_snapshots(path).values()]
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
            for name in logs.NAMES:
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
        return [file for name in logs.NAMES if (file := self._folder.log(name).file).exists()]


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
