"""Write files and checkpoint folders atomically, read them with clear errors, and find the bundled ones."""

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
# The bundled files are beside the package in a checkout, and inside it in a wheel.
ROOT = _PACKAGE / "_files" if (_PACKAGE / "_files").is_dir() else _PACKAGE.parent

#: A file's "sha256", and its size as "bytes" where the format stores that.
Seal = dict[str, Any]
_diversions: list[Path] = []


def bundled(name: str) -> Path:
    """The path of a model or data file that ships with lorakit, such as `"tiny-decoder"`."""
    data = ROOT / "data"
    if not (data / name).exists():
        known = sorted(path.name for path in data.iterdir() if path.suffix != ".md")
        raise ConfigError(f"lorakit ships nothing named {name!r}. It has: {', '.join(known)}.")
    return data / name


class FileList(tuple[str, ...]):
    """Several paths that form one data source. It has its own type because a plain list may hold rows."""


def names_files(path: StrPath) -> bool:
    """Whether the path exists, or is a glob that matches something."""
    return os.path.exists(path) or any(glob.iglob(os.fspath(path), recursive=True))


@contextmanager
def diverting_writes(folder: Path) -> Iterator[None]:
    """Inside the block, `place_to_write` answers with paths in this folder."""
    _diversions.append(folder)
    try:
        yield
    finally:
        _diversions.pop()


def place_to_write(path: StrPath) -> Path:
    """Where a user's own loop saves to `path`. While `verify` runs that loop, it is a temporary place."""
    path = Path(path).expanduser()
    if not _diversions:
        return path
    return _diversions[-1] / hashlib.sha256(bytes(path.resolve())).hexdigest()[:16] / path.resolve().name


def place_to_read(path: StrPath) -> Path:
    """Where that loop finds what was saved to `path` last."""
    written = place_to_write(path)
    return written if written.exists() else Path(path).expanduser()


def read_json(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise CheckpointError(f"can't read {file}: {getattr(error, 'strerror', None) or error}.") from error
    if not isinstance(content, dict):
        raise CheckpointError(f"can't read {file}: it holds no JSON object.")
    return content


def write_json(file: Path, content: Mapping[str, Any]) -> None:
    with replacing(file) as draft:
        draft.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def read_tensors(file: Path) -> dict[str, "Tensor"]:
    from safetensors.torch import load_file

    try:
        return load_file(file)
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"can't read {file}: {error}. It is missing or damaged.") from error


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


def require_format(path: Path, kind: str, found: object, known: int) -> None:
    if found != known:
        raise CheckpointError(
            f"{path} is in {kind} format {found}, and this lorakit reads format {known}. "
            "Upgrade lorakit to open it."
        )


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failed write into a `CheckpointError` with advice."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        reason = str(getattr(error, "strerror", None) or error)
        is_full = any(os.strerror(code) in reason for code in (errno.ENOSPC, errno.EDQUOT))
        fix = "Free some space, or pick another disk." if is_full else "Pick a place that you can write to."
        raise CheckpointError(f"can't write {path}: {reason}. {fix}") from error


@contextmanager
def replacing(file: Path) -> Iterator[Path]:
    """Yield a temporary path to write to. It replaces `file` once it is complete and on disk."""
    draft = file.with_name(f".{file.name}.{uuid.uuid4().hex[:8]}")
    with writing(file):
        file.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield draft
            sync_to_disk(draft)
            draft.replace(file)
        finally:
            draft.unlink(missing_ok=True)


def sync_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):  # Some file systems can't sync.
            raise
    finally:
        os.close(descriptor)


@dataclass(frozen=True)
class Draft:
    """A checkpoint folder that is written under a temporary name, so that it is either complete or absent.

    One process calls `begin`. Any number of processes then write files into `path` and `seal` them. Finally
    one process calls `publish`, which writes the manifest and renames the folder to `final`, and then
    `discard`.
    """

    path: Path
    final: Path

    def begin(self) -> None:
        self.discard()
        self.path.mkdir(parents=True)

    def seal(self, files: Iterable[Path]) -> dict[str, Seal]:
        """Flush these files to disk, and return each one's size and checksum by name."""
        seals = {}
        for file in files:
            sync_to_disk(file)
            name = file.relative_to(self.path).as_posix()
            seals[name] = {"bytes": file.stat().st_size, "sha256": sha256(file)}
        return seals

    def publish(self, manifest_name: str, manifest: Mapping[str, Any]) -> None:
        write_json(self.path / manifest_name, manifest)
        for folder in (*filter(Path.is_dir, self.path.rglob("*")), self.path):
            sync_to_disk(folder)
        # A rename can't replace a folder that has files, so move the old one to where readers also look.
        if self.final.exists():
            shutil.rmtree(replaced_folder(self.final), ignore_errors=True)
            self.final.rename(replaced_folder(self.final))
        self.path.rename(self.final)
        sync_to_disk(self.final.parent)
        shutil.rmtree(replaced_folder(self.final), ignore_errors=True)

    def discard(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)


def replaced_folder(folder: Path) -> Path:
    """Where the old checkpoint is kept while a new one is renamed into its place."""
    return folder.parent / f".{folder.name}.previous"


def find_damage(file: Path, seal: Seal) -> str | None:
    """How a file differs from its seal, such as "altered: x doesn't match its checksum", or None."""
    if not file.is_file():
        return f"incomplete: {file.name} is missing"
    if file.stat().st_size < seal.get("bytes", 0):
        return f"truncated: {file.name} has {file.stat().st_size} of its {seal['bytes']} bytes"
    if known_sha256(file) != seal["sha256"]:
        return f"altered: {file.name} doesn't match its checksum"
    return None


def sha256(file: Path) -> str:
    with open(file, "rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def known_sha256(file: Path) -> str:
    """Like `sha256`, but a file that hasn't changed since it was last hashed isn't read again."""
    status = file.stat()
    # It could still change without getting a new timestamp.
    if time.time() - status.st_ctime < _CLOCK_TICK_SECONDS:
        return sha256(file)
    stamp = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return _sha256_at(file.absolute(), stamp)


@functools.lru_cache(maxsize=1024)
def _sha256_at(file: Path, stamp: tuple[int, ...]) -> str:
    return sha256(file)
