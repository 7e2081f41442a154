"""Files: writing them whole or not at all, reading them with clear errors, and those that lorakit ships.

Sealing: writing a folder so that it is whole or absent, with a manifest of its files' checksums.

Every checkpoint is sealed here, the trainer's and `lk.save`'s.
"""

import errno
import functools
import glob
import hashlib
import json
import os
import shutil
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError

from lorakit.errors import CheckpointError, ConfigError

if TYPE_CHECKING:
    from torch import Tensor

StrPath = str | os.PathLike[str]
_CLOCK_TICK_SECONDS = 2
_PACKAGE = Path(__file__).parent
# A checkout keeps them beside the package, a wheel inside it.
ROOT = _PACKAGE / "_files" if (_PACKAGE / "_files").is_dir() else _PACKAGE.parent


class FileList(tuple[str, ...]):
    """Paths that are one source of rows. A plain list may be the rows themselves."""


def names_files(path: StrPath) -> bool:
    """Whether it exists, or is a glob that matches something."""
    return os.path.exists(path) or any(glob.iglob(os.fspath(path), recursive=True))


def bundled(name: str) -> Path:
    """The path of a model or data file that ships with lorakit, such as `"tiny-decoder"`."""
    data = ROOT / "data"
    if not (data / name).exists():
        known = sorted(path.name for path in data.iterdir() if path.suffix != ".md")
        raise ConfigError(f"lorakit ships nothing named {name!r}. It has: {', '.join(known)}.")
    return data / name


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        reason = str(getattr(error, "strerror", None) or error)
        is_full = any(os.strerror(code) in reason for code in (errno.ENOSPC, errno.EDQUOT))
        fix = "Free some space, or pick another disk." if is_full else "Pick a place that you can write to."
        raise CheckpointError(f"can't write {path}: {reason}. {fix}") from error


def sync_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):  # Some file systems can't sync.
            raise
    finally:
        os.close(descriptor)


@contextmanager
def replacing(file: Path) -> Iterator[Path]:
    """A draft to write to, which takes the place of `file` once it is whole and on disk."""
    draft = file.with_name(f".{file.name}.{uuid.uuid4().hex[:8]}")
    with writing(file):
        file.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield draft
            sync_to_disk(draft)
            draft.replace(file)
        finally:
            draft.unlink(missing_ok=True)


def sha256(file: Path) -> str:
    with open(file, "rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def known_sha256(file: Path) -> str:
    """Like `sha256`, but a file that hasn't changed since it was last hashed isn't read again."""
    status = file.stat()
    if time.time() - status.st_ctime < _CLOCK_TICK_SECONDS:  # It could change again and keep its times.
        return sha256(file)
    return _sha256_at(
        file.absolute(), (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    )


@functools.lru_cache(maxsize=1024)
def _sha256_at(file: Path, stamp: tuple[int, ...]) -> str:
    return sha256(file)


def require_format(path: Path, kind: str, found: object, known: int) -> None:
    if found != known:
        raise CheckpointError(
            f"{path} is in {kind} format {found}, and this lorakit reads format {known}. "
            "Upgrade lorakit to open it."
        )


def write_json(file: Path, content: Mapping[str, Any]) -> None:
    with replacing(file) as draft:
        draft.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def read_json(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise CheckpointError(f"can't read {file}: {getattr(error, 'strerror', None) or error}.") from error
    if not isinstance(content, dict):
        raise CheckpointError(f"can't read {file}: it holds no JSON object.")
    return content


def write_tensors(
    file: Path, tensors: Mapping[str, "Tensor"], metadata: Mapping[str, str] | None = None
) -> None:
    from safetensors.torch import save_file

    with replacing(file) as draft:
        # safetensors makes its file private; keep the mode that the user's umask asks for.
        draft.touch()
        mode = draft.stat().st_mode
        packed = {name: tensor.contiguous() for name, tensor in tensors.items()}
        save_file(packed, draft, {"format": "pt", **(metadata or {})})
        with suppress(OSError):  # Some file systems have no modes.
            draft.chmod(mode)


def read_tensors(file: Path) -> dict[str, "Tensor"]:
    from safetensors.torch import load_file

    try:
        return load_file(file)
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"can't read {file}: {error}. It is missing or damaged.") from error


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
