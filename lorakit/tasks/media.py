"""Pictures and clips: cells that hold them, folders of them, and decoding them."""

import hashlib
import io
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from lorakit.errors import DataError
from lorakit.files import replacing
from lorakit.storage.cache import cache_folder, mark_used
from lorakit.tasks.columns import as_python

MAX_PIXELS = 80_000_000
#: By role, the suffixes of the files that a folder's rows come from.
SUFFIXES = {
    "image": (".png", ".jpg", ".jpeg", ".webp", ".avif", ".bmp", ".gif", ".tif", ".tiff", ".heic"),
    "video": (".mp4", ".mov", ".m4v", ".mkv", ".webm", ".avi"),
}
_BY_CONTENT = ".media"  # the suffix of a file in the cache that is named after its content
_ORIENTATION, _SIDEWAYS = 0x0112, (5, 6, 7, 8)  # EXIF's tag, and its values that swap width and height


@dataclass(frozen=True)
class MediaFile(os.PathLike[str]):
    """A cell that holds a picture or a clip. One that was in memory is a file in the cache."""

    path: Path

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        """It changes with the file, so that the digest of a source does too."""
        status = self.path.stat() if self.path.is_file() and self.path.suffix != _BY_CONTENT else None
        return f"{self.path} ({status.st_size} bytes, {status.st_mtime_ns})" if status else str(self.path)

    def __repr__(self) -> str:
        return str(self.path)


def as_media(value: Any) -> MediaFile | str:
    """From a path, a PIL image, an array, or what `datasets` and Parquet store. An empty cell gives ""."""
    if isinstance(value, Mapping):
        value = value.get("bytes") or value.get("path")
    if hasattr(value, "shape"):
        value = _from_array(np.asarray(value))
    if isinstance(value, Image.Image):
        picture = _as_rgb(value)
        return _cached(
            repr(picture.size).encode() + picture.tobytes(), lambda file: picture.save(file, "PNG")
        )
    if isinstance(value, bytes):
        return _cached(value, lambda file: file.write_bytes(value))
    if not isinstance(value := as_python(value), str | os.PathLike | None):
        raise DataError(f"it holds a {type(value).__name__}. Give a path, a PIL image or an array.")
    name = os.fspath(value or "").strip()
    if re.match(r"[a-z][a-z0-9+]+://|data:", name, re.IGNORECASE):
        raise DataError(
            f"{name:.60} is a URL, and lorakit downloads no data. Save the file, and give its path."
        )
    return MediaFile(Path(name.replace("\\", "/")).expanduser()) if name else ""


def picture_size(path: Path) -> tuple[int, int]:
    """Its upright height and width, from its header."""
    with _reading(path), Image.open(path) as picture:
        width, height = _checked_size(path, *picture.size)
        # Without EXIF in the header, `getexif` would decode a PNG. A TIFF's size is upright already.
        is_sideways = "exif" in picture.info and picture.getexif().get(_ORIENTATION) in _SIDEWAYS
        return (width, height) if is_sideways else (height, width)


def read_picture(path: Path) -> Image.Image:
    """Upright and in RGB, however it was saved."""
    with _reading(path), Image.open(path) as picture:
        _checked_size(path, *picture.size)
        return _as_rgb(picture)


def clip_size(path: Path, most_frames: int) -> tuple[int, int, int]:
    """Its frames, counted up to `most_frames`, and its upright height and width."""
    frames = read_frames(path, most_frames)
    with _reading(path):
        width, height = next(frames).size
        return 1 + sum(1 for _ in frames), height, width


def read_frames(path: Path, count: int) -> Iterator[Image.Image]:
    """A clip's first frames, upright."""
    try:
        import av
    except ImportError as error:
        raise DataError(
            'reading video needs PyAV. Install the extra: pip install "lorakit[diffusion]"'
        ) from error
    with _reading(path), av.open(str(path)) as clip:
        for frame in islice(clip.decode(video=0), count):
            _checked_size(path, frame.width, frame.height)
            yield frame.to_image().rotate(frame.rotation, expand=True)


def cropped(picture: Image.Image, height: int, width: int) -> Image.Image:
    """Scaled to cover this size, and cut to it around its centre."""
    return ImageOps.fit(picture, (width, height), Image.Resampling.LANCZOS)


def jpeg(picture: Image.Image) -> bytes:
    picture.save(buffer := io.BytesIO(), "JPEG", quality=90)
    return buffer.getvalue()


def _as_rgb(picture: Image.Image) -> Image.Image:
    picture = ImageOps.exif_transpose(picture)
    if picture.mode.startswith("I"):  # Pillow would clip 16-bit values at 255.
        picture = Image.fromarray((np.asarray(picture) / 257).round().clip(0, 255).astype(np.uint8))
    if picture.has_transparency_data:  # The colour behind transparency is arbitrary, so white replaces it.
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert("RGB")


def _from_array(values: np.ndarray) -> Image.Image:
    if values.ndim == 3 and values.shape[0] in (1, 3, 4) and values.shape[2] not in (1, 3, 4):
        values = values.transpose(1, 2, 0)
    if values.dtype.kind == "f" and values.size and 0 <= values.min() <= values.max() <= 1:
        values = (values * 255).round().astype(np.uint8)
    values = values[..., 0] if values.shape[2:] == (1,) else values
    if values.dtype != np.uint8 or values.ndim < 2 or values.shape[2:] not in ((), (3,), (4,)):
        raise DataError(
            f"it holds an array of {values.dtype} and shape {values.shape}. Give a picture as (height, "
            "width, channels) of uint8, or of floats from 0 to 1, and a clip as a file."
        )
    return Image.fromarray(values)


def _cached(content: bytes, write: Any) -> MediaFile:
    path = cache_folder() / f"{hashlib.sha256(content).hexdigest()[:32]}{_BY_CONTENT}"
    if not mark_used(path):
        with replacing(path) as draft:
            write(draft)
    return MediaFile(path)


def _checked_size(path: Path, width: int, height: int) -> tuple[int, int]:
    if width * height > MAX_PIXELS:
        raise DataError(
            f"{path} has {width:,} x {height:,} pixels, and the limit is {MAX_PIXELS:,}. Scale it down."
        )
    return width, height


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except DataError:
        raise
    except Exception as error:  # Each decoder has error classes of its own.
        reason = getattr(error, "strerror", None) or str(error) or "it holds no picture"
        raise DataError(f"can't read {path}: {reason.rstrip('.')}. Replace the file, or remove it.") from None
