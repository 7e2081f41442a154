"""Read a text file's lines, in any common encoding and with any line endings, gzipped or not."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from lorakit.compat.encodings import guess_encoding
from lorakit.errors import DataError

#: Ordinary text compresses by a factor of 3 to 20. A file is refused only if it exceeds both limits.
MAX_RATIO, ALWAYS_ALLOWED_BYTES = 200, 64_000_000

MAX_LINE_CHARACTERS = 16_000_000

_UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
_WINDOWS = ["gb18030", "big5hkscs", *(f"cp{number}" for number in (874, 932, 949, *range(1250, 1259)))]
_ARCHIVES = (b"PK\x03\x04", b"\x1f\x8b", b"\xd0\xcf\x11\xe0")
_BLOCK_BYTES = 1 << 18
_ENCODING_ADVICE = "Save the file as UTF-8, or name its encoding with Data(encoding=)."


@dataclass(frozen=True)
class TextFile:
    """A text file in the given encoding, or else in Unicode or a code page of Windows."""

    path: Path
    given_encoding: str | None = None

    def error(self, line: int, message: str) -> DataError:
        return DataError(f"{self.path}, line {line}: {message}")

    def lines(self) -> Iterator[str]:
        """Yield each line, with its ending normalised to a newline."""
        for number, line in enumerate(self.pieces(), 1):
            if len(line) > MAX_LINE_CHARACTERS:
                raise self.error(
                    number, f"it is over the limit of {MAX_LINE_CHARACTERS:,} characters. Split it."
                )
            yield line

    def pieces(self) -> Iterator[str]:
        """Like `lines`, but a line that is over the limit comes in several pieces."""
        with self._open() as raw, io.TextIOWrapper(raw, self.encoding) as stream:
            try:
                for number, line in enumerate(iter(partial(stream.readline, MAX_LINE_CHARACTERS + 1), ""), 1):
                    if "\0" in line:
                        raise self.error(
                            number, f"it holds a zero byte, so it isn't text. {_ENCODING_ADVICE}"
                        )
                    # Concatenated files have byte order marks in the middle, and DOS files end with Ctrl-Z.
                    yield line.lstrip("\ufeff").removesuffix("\x1a")
            except UnicodeError:
                name = self.encoding.upper().replace("_", "-")
                raise self.error(
                    self._undecodable_line(), f"it isn't valid {name}. {_ENCODING_ADVICE}"
                ) from None

    @cached_property
    def encoding(self) -> str:
        sample = self._sample()
        if self.given_encoding:
            return self.given_encoding
        return guess_encoding(sample, _UNICODE + _code_pages(sample)) or "utf-8"

    def encoding_note(self) -> str | None:
        """A note for the user if the encoding is only a guess, which is so for a code page."""
        if self.given_encoding or self.encoding.startswith("utf"):
            return None
        number, line = next(((at, line) for at, line in enumerate(self.lines(), 1) if not line.isascii()))
        accent = next(at for at, character in enumerate(line) if not character.isascii())
        shown = line[max(accent - 30, 0) : accent + 50].strip()
        return (
            f"isn't Unicode, and is read as {self.encoding}, so line {number} has {shown!r}. "
            "If that looks wrong, name its encoding with Data(encoding=)."
        )

    @contextmanager
    def _open(self) -> Iterator[Any]:
        if self.path.suffix.lower() != ".gz":
            with self.path.open("rb") as stream:
                yield stream
            return
        try:
            with _LimitedGzipFile(self.path) as stream:
                yield stream
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise DataError(f"can't unpack {self.path}: {error}. Fetch or pack it again.") from error

    def _sample(self) -> bytes:
        """The first lines that aren't ASCII, since plain English around them would drown their language."""
        with self._open() as stream:
            block = head = stream.read(_BLOCK_BYTES)
            if head.startswith(_ARCHIVES):
                raise DataError(f"{self.path} is an archive or a workbook. Unpack it, or correct its suffix.")
            if (
                b"\0" in head
            ):  # UTF-16 and UTF-32 show in the zero bytes of a header, and end lines otherwise.
                return head[:24]
            while block and block.isascii():
                block = stream.read(_BLOCK_BYTES)
        return b"".join(line for line in block.splitlines(keepends=True) if not line.isascii())

    def _undecodable_line(self) -> int:
        decoder, line = codecs.getincrementaldecoder(self.encoding)(), 1
        try:
            with self._open() as stream:
                for block in iter(partial(stream.read, _BLOCK_BYTES), b""):
                    line += decoder.decode(block).count("\n")
        except UnicodeDecodeError as error:
            return line + error.object[: error.start].count(b"\n")
        except UnicodeError:  # UTF-16 was named, and the file has no byte order mark.
            pass
        return line


def _code_pages(sample: bytes) -> list[str]:
    """The code pages that a file may be in. Nearly any bytes are valid in most of them."""
    as_utf8 = sample.decode(errors="replace")
    if len(re.findall(r"[^\0-\x7f\ufffd]", as_utf8)) >= as_utf8.count("\ufffd"):
        return []  # It is UTF-8, and `pieces` reports any damage.
    # A few accents or symbols don't show a language.
    return _WINDOWS if sum(byte > 127 for byte in set(sample)) > 3 else ["cp1252"]


def check_unpacked(path: Path, unpacked: int, packed: int) -> None:
    """Refuse a small file that unpacks to more than memory or the cache could hold."""
    if unpacked > max(ALWAYS_ALLOWED_BYTES, MAX_RATIO * packed):
        raise DataError(
            f"{path} unpacks to over {ALWAYS_ALLOWED_BYTES // 10**6} MB and {MAX_RATIO} times its size, "
            "which is the limit. If that is intended, save it unpacked, as CSV or JSON Lines."
        )


class _LimitedGzipFile(gzip.GzipFile):
    """A gzip file that raises as soon as it has unpacked too much."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._check = partial(check_unpacked, path, packed=path.stat().st_size)

    def read(self, size: int | None = -1) -> bytes:
        self._check(self.tell())
        return super().read(size)

    def read1(self, size: int = -1) -> bytes:
        self._check(self.tell())
        return super().read1(size)
