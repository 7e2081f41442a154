"""Pictures, video and sound: cells that hold them, references to their files, and decoding them."""

import hashlib
import io
import os
import re
import wave
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps
from torch import Tensor

from lorakit.compat.versions import release
from lorakit.errors import DataError
from lorakit.files import known_sha256, replacing
from lorakit.storage.cache import MEDIA_SUFFIX, cache_folder, hold_media, mark_used
from lorakit.tasks.columns import as_python, find_column, plain

MAX_PIXELS = 80_000_000
#: By role, the suffixes of the files that a folder's rows come from.
SUFFIXES = {
    "image": (".png", ".jpg", ".jpeg", ".webp", ".avif", ".bmp", ".gif", ".tif", ".tiff", ".heic"),
    "video": (".mp4", ".mov", ".m4v", ".mkv", ".webm", ".avi"),
    "audio": (".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".m4a", ".aac", ".aif", ".aiff", ".wma"),
}
#: The sample rate of an array that comes without one. transformers' pipelines assume the same for Whisper.
_USUAL_RATE = 16_000
_MOST_CHANNELS = 8
_ORIENTATION, _SIDEWAYS = 0x0112, (5, 6, 7, 8)  # EXIF's tag, and its values that swap width and height


@dataclass(frozen=True)
class MediaFile(os.PathLike[str]):
    """A cell that holds a picture, a video or a sound. One that was in memory is a file in the cache."""

    path: Path

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        """It changes with the file, so that the digest of a source does too."""
        status = self.path.stat() if os.path.isfile(self) and self.path.suffix != MEDIA_SUFFIX else None
        return f"{self.path} ({status.st_size} bytes, {status.st_mtime_ns})" if status else str(self.path)

    def __repr__(self) -> str:
        return str(self.path)

    @property
    def name(self) -> str:
        return "in memory" if self.path.suffix == MEDIA_SUFFIX else self.path.name

    def reference(self) -> dict[str, np.ndarray]:
        """The arrays by which an example refers to this file. The file may move, but not change."""
        texts = {"_path": os.fsencode(self.path), "sha256": known_sha256(self.path).encode()}
        return {name: np.frombuffer(text, np.uint8) for name, text in texts.items()}

    @classmethod
    def of(cls, example: Mapping[str, np.ndarray]) -> "MediaFile":
        """The file that an example refers to."""
        return cls(Path(os.fsdecode(example["_path"].tobytes())))


def as_media(value: Any) -> MediaFile | str:
    """From a path, a PIL image, an array, or what `datasets` and Parquet store. An empty cell gives ""."""
    if isinstance(value, Mapping):
        if not value.keys() & {"bytes", "path"} and any(each is not None for each in value.values()):
            raise DataError("it holds a dict with neither 'bytes' nor 'path'. Give the file's path.")
        value = value.get("bytes") or value.get("path")
    if getattr(value, "ndim", 0):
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


def as_media_if_any(value: Any) -> Any:
    """What isn't a cell of media stays as it is, since that is an error only for a model that can see."""
    try:
        return as_media(value)
    except DataError:
        return value


def map_files(change: Callable[[MediaFile], Any], cell: Any) -> Any:
    """Change each file of a cell, which may hold a list of them, or messages with `images`."""
    if isinstance(cell, list):
        return [map_files(change, each) for each in cell]
    if isinstance(cell, dict) and "images" in cell:
        return cell | {"images": map_files(change, cell["images"])}
    return change(cell) if isinstance(cell, MediaFile) else cell


def files_in(row: Mapping[str, Any]) -> list[MediaFile]:
    found: list[MediaFile] = []
    map_files(found.append, list(row.values()))
    return found


def as_sound(value: Any) -> MediaFile | str:
    """Like `as_media`. Samples are an array, or a dict with their `array` and `sampling_rate`."""
    if hasattr(value, "get_all_samples"):  # `datasets` gives a decoder of torchcodec.
        value = {name: value[name] for name in ("array", "sampling_rate")}
    if isinstance(value, Mapping) and value.get("array") is not None:
        return _cached_sound(np.asarray(value["array"]), as_python(value.get("sampling_rate")))
    if getattr(value, "ndim", 0) or isinstance(value, list):
        return _cached_sound(np.asarray(value), _USUAL_RATE)
    return as_media(value)


def is_one_cell(given: Any, dimensions: tuple[int, ...]) -> bool:
    """Whether this is one cell and not a list of them. An array is one if it has this many dimensions."""
    if isinstance(given, np.ndarray | Tensor):
        return given.ndim in dimensions and np.asarray(given).dtype.kind in "fiu"
    return isinstance(given, Image.Image | os.PathLike | bytes) or hasattr(given, "get_all_samples")


def cell_of(given: Any, column: str) -> Any:
    """An input of `predict` or `generate` is a cell, or a row that has one in this column."""
    if not isinstance(given, Mapping) or {"bytes", "array"} & given.keys():
        return given
    has_column = plain(column) in map(plain, given)
    return given if "path" in given and not has_column else given[find_column(column, given, "the row")]


def picture_of(cell: Any) -> Image.Image:
    """The picture in a cell. One that is in memory doesn't go through the cache."""
    if getattr(cell, "ndim", 0):
        cell = _from_array(np.asarray(cell))
    if isinstance(cell, Image.Image):
        return _as_rgb(cell)
    if not (file := as_media(cell)):
        raise DataError("a picture is missing. Give a path, a PIL image or an array.")
    return read_picture(Path(file))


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
    av = extra_package("av", "reading video needs PyAV", "diffusion")
    with _reading(path), av.open(str(path)) as clip:
        for frame in islice(clip.decode(video=0), count):
            _checked_size(path, frame.width, frame.height)
            yield frame.to_image().rotate(frame.rotation, expand=True)


def read_sound(path: Path, rate: int, most: int) -> np.ndarray:
    """The mean of a sound's channels, at this sample rate. Decoding stops once it is past `most` samples."""
    av = extra_package("av", "reading sound needs PyAV", "audio")
    resampler, parts, count = av.AudioResampler("flt", rate=rate), [], 0
    # Before PyAV 19, which has no such option, a tag that isn't UTF-8 is an error by default.
    lenient = {"metadata_errors": "ignore"} if release("av") < (19, 0) else {}
    with _reading(path), av.open(str(path.absolute()), **lenient) as file:
        frames = chain(file.decode(audio=0), [None]) if file.streams.audio else ()  # None flushes.
        for frame in chain.from_iterable(map(resampler.resample, frames)):
            parts.append(frame.to_ndarray().reshape(frame.samples, -1).mean(1))
            if (count := count + frame.samples) > most:
                break
        if not count:
            raise ValueError("it holds no sound")
        return np.concatenate(parts)


def extra_package(name: str, need: str, extra: str) -> Any:
    try:
        return import_module(name)
    except ImportError as error:
        raise DataError(f'{need}. Install the extra: pip install "lorakit[{extra}]"') from error


def cropped(picture: Image.Image, height: int, width: int) -> Image.Image:
    """Scaled to cover this size, and cut to it around its centre."""
    return ImageOps.fit(picture, (width, height), Image.Resampling.LANCZOS)


def thumbnail(path: Path) -> bytes:
    picture = read_picture(path)
    picture.thumbnail((192, 192))
    return jpeg(picture)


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


def _cached_sound(samples: np.ndarray, rate: Any) -> MediaFile | str:
    if not samples.size:
        return ""
    if not isinstance(rate, int | float) or not 1000 <= rate <= 1_000_000:
        raise DataError(f"its sampling_rate is {rate!r}. Give the samples in a second, such as 16000.")
    found = f"an array of {samples.dtype} and shape {samples.shape}"
    if samples.dtype in (np.int16, np.int32):
        samples = samples / (np.iinfo(samples.dtype).max + 1)
    if samples.ndim == 2 and min(samples.shape) <= _MOST_CHANNELS and samples.dtype.kind == "f":
        samples = samples.mean(int(np.argmin(samples.shape)))
    # Resampling and lossy formats can overshoot 1 a little.
    if samples.ndim != 1 or samples.dtype.kind != "f" or not np.abs(samples).max() <= 2:
        raise DataError(
            f"it holds {found}. Give one clip's samples as floats from -1 to 1, or as int16, in at most "
            f"{_MOST_CHANNELS} channels."
        )
    content = (samples.astype(np.float64) * 2**31).clip(-(2**31), 2**31 - 1).astype(np.int32).tobytes()

    def write(file: Path) -> None:
        with wave.open(str(file), "wb") as sound:
            sound.setparams((1, 4, round(rate), 0, "NONE", ""))
            sound.writeframes(content)

    return _cached(repr(rate).encode() + content, write)


def _cached(content: bytes, write: Any) -> MediaFile:
    hold_media(folder := cache_folder())
    path = folder / f"{hashlib.sha256(content).hexdigest()[:32]}{MEDIA_SUFFIX}"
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
        raise DataError(
            f"can't read {path!s:.300}: {reason.rstrip('.')}. Replace the file, or remove it."
        ) from None
