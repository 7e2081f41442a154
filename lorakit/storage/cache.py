"""Where encoded data is kept between runs: a folder of bounded size that many processes share."""

import atexit
import fcntl
import os
import shutil
import tempfile
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

from lorakit.errors import ConfigError

# A file that was written this recently may be on its way to ranks that haven't opened it yet.
_IN_USE_SECONDS = 3600
#: The suffix of a picture or a sound that was given in memory. A run reads it again for each batch.
MEDIA_SUFFIX = ".media"


def cache_folder() -> Path:
    """`LORAKIT_CACHE`, the user's cache folder, or a temporary one if that can't be written."""
    chosen = os.environ.get("LORAKIT_CACHE")
    home = Path(chosen or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "lorakit"))
    path = home.expanduser().absolute() / "data"
    with suppress(OSError):
        path.mkdir(parents=True, exist_ok=True)
    if os.access(path, os.W_OK):
        return path
    if chosen:
        raise ConfigError(f"can't write to {path}. Set LORAKIT_CACHE to a folder that you can write to.")
    return _temporary_folder()


def mark_used(file: Path) -> bool:
    """Make a file the last that `trim_cache` deletes. Returns whether it exists."""
    with suppress(OSError):  # The file may belong to another user.
        os.utime(file)
    return file.exists()


def trim_cache() -> None:
    """Delete the files used longest ago, until the rest fit in `LORAKIT_CACHE_GB`."""
    setting = os.environ.get("LORAKIT_CACHE_GB", "10")
    try:
        room = float(setting) * 1e9
    except ValueError:
        raise ConfigError(f"LORAKIT_CACHE_GB must be a number, not {setting!r}.") from None
    files, spared = [], MEDIA_SUFFIX if _is_held(cache_folder()) else None
    for file in cache_folder().iterdir():
        with suppress(OSError):  # another process is trimming too
            files.append((file.stat(), file))
    for status, file in sorted(files, key=lambda entry: -entry[0].st_mtime):
        room -= status.st_size
        if room < 0 and file.suffix != spared and status.st_mtime < time.time() - _IN_USE_SECONDS:
            with suppress(OSError):
                file.unlink()


@cache
def hold_media(folder: Path) -> None:
    """Keep `trim_cache`, in any process, from deleting media for as long as this process lives."""
    trim_cache()
    with suppress(OSError):  # Some file systems have no locks.
        fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_SH)


def _is_held(folder: Path) -> bool:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return True
    finally:
        os.close(descriptor)
    return False


@cache
def _temporary_folder() -> Path:
    path = tempfile.mkdtemp(prefix="lorakit-data-")
    atexit.register(shutil.rmtree, path, ignore_errors=True)
    return Path(path)
