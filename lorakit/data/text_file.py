"""A text file's lines, whatever its encoding and line ends."""

import codecs
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

from lorakit.errors import DataError

MAX_LINE_CHARACTERS = 16_000_000

_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_ARCHIVES = (b"PK\x03\x04", b"\x1f\x8b", b"\xd0\xcf\x11\xe0")
# Western text has its accents between plain letters. Long runs mean another alphabet.
_NOT_WESTERN = re.compile(rb"[\xc0-\xff]{4}|(?:[\x80-\x84\x86-\x90\x98-\x9f][\x80-\xff]){2}")
_UTF8_CHARACTER = re.compile(rb"[\xc2\xc3][\x80-\xbf]|[\xe2-\xef][\x80-\xbf]{2}|\xf0[\x80-\xbf]{3}")


@dataclass(frozen=True)
class TextFile:
    """A file in the encoding given, or else in UTF-8, UTF-16, UTF-32 or Windows-1252."""

    path: Path
    given_encoding: str | None = None

    def error(self, line: int, message: str) -> DataError:
        return DataError(f"{self.path}, line {line}: {message}")

    def lines(self) -> Iterator[str]:
        """Each line, with its end as a newline."""
        for number, line in enumerate(self.pieces(), 1):
            if len(line) > MAX_LINE_CHARACTERS:
                raise self.error(
                    number, f"it is over the limit of {MAX_LINE_CHARACTERS:,} characters. Split it."
                )
            yield line

    def pieces(self) -> Iterator[str]:
        """Each line, or a line over the limit in several pieces."""
        with self.path.open(encoding=self.encoding) as stream:
            for number, line in enumerate(iter(partial(stream.readline, MAX_LINE_CHARACTERS + 1), ""), 1):
                if "\0" in line:
                    raise self.error(
                        number, "it holds a zero byte, so it isn't text. Save the file as UTF-8."
                    )
                # Files that were joined have marks in the middle; DOS ended a file with Ctrl-Z.
                yield line.lstrip("\ufeff").removesuffix("\x1a")

    @cached_property
    def encoding(self) -> str:
        with self.path.open("rb") as stream:
            head = stream.read(4096)
        if head.startswith(_ARCHIVES):
            raise DataError(f"{self.path} is an archive or a workbook. Unpack it, or save it as CSV.")
        known = self.given_encoding or _evident_encoding(head)
        line = self._first_undecodable_line(known or "utf-8")
        if line is None:
            return known or "utf-8"
        if known is None and self._looks_western() and self._first_undecodable_line("cp1252") is None:
            return "cp1252"
        raise self.error(
            line,
            f"it isn't valid {known or 'UTF-8, and the file does not look like Windows-1252'}. "
            "Save the file as UTF-8, or name its encoding with Data(encoding=).",
        )

    def _blocks(self) -> Iterator[bytes]:
        with self.path.open("rb") as stream:
            yield from iter(partial(stream.read, 1 << 20), b"")

    def _looks_western(self) -> bool:
        return not any(
            _NOT_WESTERN.search(block) or _UTF8_CHARACTER.search(block) for block in self._blocks()
        )

    def _first_undecodable_line(self, encoding: str) -> int | None:
        decoder, line = codecs.getincrementaldecoder(encoding)(), 1
        try:
            for block in self._blocks():
                line += decoder.decode(block).count("\n")
            decoder.decode(b"", final=True)
        except UnicodeDecodeError as error:
            return line + error.object[: error.start].count(b"\n")
        except UnicodeError:  # UTF-16 was named, and the file has no byte order mark
            return line
        return None


def _evident_encoding(head: bytes) -> str | None:
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if head.startswith(mark):
            return encoding
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > max(len(head) // 16, 4 * min(even, odd)):
        return "utf-16-be" if even > odd else "utf-16-le"
    return None
