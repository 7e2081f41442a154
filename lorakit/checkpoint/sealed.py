"""Sealing: writing a folder so that it is whole or absent, with a manifest of its files' checksums.

Every checkpoint is sealed here, the trainer's and `lk.save`'s.
"""

import shutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lorakit.files import known_sha256, sha256, sync_to_disk, write_json

#: A file's "sha256", and its size as "bytes" where the format stores that.
Seal = dict[str, Any]


@dataclass(frozen=True)
class Draft:
    """Where a checkpoint folder is written before it gets its name. Both checkpoint formats go through one.

    One process calls `begin`. Any number then write files into `path` and `seal` them. One process writes
    the seals into a manifest with `publish`, which renames the draft to `final`, and ends with `discard`.
    """

    path: Path
    final: Path

    def begin(self) -> None:
        self.discard()
        self.path.mkdir(parents=True)

    def seal(self, files: Iterable[Path]) -> dict[str, Seal]:
        """Flush these files to disk, and return their seals by name."""
        seals = {}
        for file in files:
            sync_to_disk(file)
            seals[file.relative_to(self.path).as_posix()] = {
                "bytes": file.stat().st_size,
                "sha256": sha256(file),
            }
        return seals

    def publish(self, manifest_name: str, manifest: Mapping[str, Any]) -> None:
        write_json(self.path / manifest_name, manifest)
        for folder in (*filter(Path.is_dir, self.path.rglob("*")), self.path):
            sync_to_disk(folder)
        # A rename can't replace a full folder, so the old one steps aside to where a reader still finds it.
        if self.final.exists():
            shutil.rmtree(replaced_folder(self.final), ignore_errors=True)
            self.final.rename(replaced_folder(self.final))
        self.path.rename(self.final)
        sync_to_disk(self.final.parent)
        shutil.rmtree(replaced_folder(self.final), ignore_errors=True)

    def discard(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)


def replaced_folder(folder: Path) -> Path:
    """Where a checkpoint waits while a new one takes its name."""
    return folder.parent / f".{folder.name}.previous"


def damage(file: Path, seal: Seal) -> str | None:
    """What has happened to a file since it was sealed, as in "altered: x doesn't match its checksum"."""
    if not file.is_file():
        return f"incomplete: {file.name} is missing"
    if file.stat().st_size < seal.get("bytes", 0):
        return f"truncated: {file.name} has {file.stat().st_size} of its {seal['bytes']} bytes"
    if known_sha256(file) != seal["sha256"]:
        return f"altered: {file.name} doesn't match its checksum"
    return None
