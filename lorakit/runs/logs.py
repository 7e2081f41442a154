"""A run's append-only logs, and their one reader."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from lorakit.files import replacing, writing

Row = dict[str, Any]
NAMES = ("metrics", "evals", "samples", "shards", "gradients", "values", "drift", "memory", "timeline")
_STEP = re.compile(rb'\{"step": (\d+)[,}]')


class Log:
    """A file with a JSON row on each line, each with a `step`.

    One writer appends while any number read. A reader remembers how far it has come, so it reads each line
    once, and starts over if a resume has rewritten the file. It leaves out lines that are torn or unfinished.
    """

    def __init__(self, file: Path) -> None:
        self.file = file
        self._lines: list[bytes] = []
        self._rows: list[Row] = []
        self._offset = self._parsed = 0

    def append(self, rows: Iterable[Mapping[str, Any]]) -> None:
        with writing(self.file.parent):
            self.file.parent.mkdir(exist_ok=True)
            with open(self.file, "a", encoding="utf-8") as stream:
                stream.write("".join(json.dumps(row) + "\n" for row in rows))

    def drop_after(self, step: int) -> None:
        kept = [row for row in self.rows() if row["step"] <= step]
        if len(kept) < len(self._rows):
            with replacing(self.file) as draft:
                draft.write_text("".join(json.dumps(row) + "\n" for row in kept), encoding="utf-8")

    def rows(self) -> list[Row]:
        """All rows so far. The list is this reader's own, and grows with later calls."""
        self._read_new_lines()
        lines, self._parsed = self._lines[self._parsed :], len(self._lines)
        try:
            self._rows += json.loads(b"[" + b",".join(lines) + b"]")  # Far quicker than line by line.
        except ValueError:
            self._rows += _readable(lines)
        return self._rows

    def steps(self) -> list[int]:
        """The steps that have a row, found without parsing the rows: a sample's can be large."""
        return sorted(self._lines_by_step())

    def at(self, step: int) -> Row:
        """The row of a step, or an empty one if it is absent or damaged."""
        return next(_readable([self._lines_by_step().get(step, b"")]), {})

    def last(self) -> Row:
        self._read_new_lines()
        return next(_readable(reversed(self._lines)), {})

    def _lines_by_step(self) -> dict[int, bytes]:
        self._read_new_lines()
        return {
            int(found[1]): line
            for line in self._lines
            if line.endswith(b"}") and (found := _STEP.match(line))
        }

    def _read_new_lines(self) -> None:
        with suppress(OSError), open(self.file, "rb") as stream:
            last_line = self._lines[-1] + b"\n" if self._lines else b""
            stream.seek(self._offset - len(last_line))
            if stream.read(len(last_line)) != last_line:
                self._lines, self._rows, self._offset, self._parsed = [], [], 0, 0  # It was rewritten.
                stream.seek(0)
            *complete, _unfinished = stream.read().split(b"\n")
            self._lines += complete
            self._offset += sum(len(line) + 1 for line in complete)


def _readable(lines: Iterable[bytes]) -> Iterator[Row]:
    for line in lines:
        with suppress(ValueError):
            yield json.loads(line)
