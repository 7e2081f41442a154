"""Rows through a task's encoder and into the cache, with a report on what became of them."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np

from lorakit.data.sources import Source
from lorakit.data.split import row_keys
from lorakit.data.store import SUFFIX, Store, StoredExamples, write_store
from lorakit.errors import ConfigError, DataError
from lorakit.models.processor import processor_digest
from lorakit.storage.cache import cache_folder, mark_used, trim_cache
from lorakit.tasks.chat.messages import default_columns, picture_columns
from lorakit.tasks.columns import Row, Template
from lorakit.tasks.encoder import Encoded, Encoder, Example, RowStatus
from lorakit.tasks.table import CONSTANT_ROLES, cell_readers

#: Raise it when the same rows would be read, encoded or stored differently.
FORMAT = 8
_CHUNK_ROWS, _CHUNK_CHARACTERS = 512, 500_000
_MOST_REMARKS = 20


def encode_source(encoder: Encoder, source: Source, roles: dict[str, str], *, training: bool) -> "RowReport":
    """The source's examples, from the cache if it has them. The encoder learns from a `training` source."""
    made_by = [encoder.describe(), encoder.cache_key()]
    if encoder.model and encoder.model.processor_options:
        made_by.append(processor_digest(encoder.model))
    key = json.dumps([FORMAT, *made_by, roles, training, source.digest(with_media=encoder.reads_media)])
    path = cache_folder() / (hashlib.sha256(key.encode()).hexdigest()[:32] + SUFFIX)
    try:
        store = Store(path)
    except (OSError, ValueError, KeyError):
        if training:
            encoder.fit(source)

        def extras() -> dict[str, Any]:
            return {"task": encoder.describe(), "file_notes": list(source.file_notes)}

        write_store(path, _encode_rows(encoder, source, roles, training), extras)
        store = Store(path)
        trim_cache()
    mark_used(path)
    encoder.restore(store.footer["task"])
    return RowReport(source, store, np.arange(len(store.rows)), encoder.max_length)


def encode_every_row(encoder: Encoder, source: Source) -> list[Example]:
    """The examples of rows that a `Trainer` is given. A row that training would leave out is refused."""
    rows = [row for _, row in _encode_rows(encoder, source, encoder.roles, training=False)]
    for number, row in enumerate(rows):
        if row.status == RowStatus.UNLABELLED:
            raise DataError(
                f"row {number} has nothing to learn within {encoder.max_length} tokens. Leave it out."
            )
        if row.status == RowStatus.TOO_LONG:
            raise DataError(f"row {number} is too long for the model: {row.remarks[-1]}. Leave it out.")
        if row.status > RowStatus.CUT:
            raise DataError(f"row {number} is empty. Leave it out.")
    if cut := sum(row.status == RowStatus.CUT for row in rows):
        print(f"{cut:,} of {len(rows):,} rows were cut at max_length={encoder.max_length} tokens.")
    return [example for row in rows for example in row.examples]


def _encode_rows(
    encoder: Encoder, source: Source, roles: dict[str, str], training: bool
) -> Iterator[tuple[int, Encoded]]:
    from tqdm.auto import tqdm

    with tqdm(desc=f"Encoding {source.name}", unit=" rows", delay=5, leave=False) as progress:
        for chunk in _chunks(source, roles):
            is_filled = [bool(row.cells) and encoder.is_filled(row.cells) for row in chunk]
            results = iter(_encode_chunk(encoder, source, list(compress(chunk, is_filled))))
            for (number, values, remarks), filled in zip(chunk, is_filled, strict=True):
                row = next(results) if filled else Encoded([], RowStatus.EMPTY if values else RowStatus.BLANK)
                for example in row.examples if training else ():
                    encoder.observe(example)
                yield number, row._replace(remarks=(*remarks, *row.remarks), keys=row_keys(values))
            progress.update(len(chunk))


def by_role(roles: dict[str, str]) -> Callable[[Mapping[str, Any]], dict[str, Any]]:
    """A function from a row's cells by column to its values by role."""
    readers = cell_readers(roles)
    fillers = {
        role: _cell(spec) if role in readers or "{" not in spec else Template(spec).fill
        for role, spec in roles.items()
        if spec
    }
    constants = {role: roles[role] for role in CONSTANT_ROLES if roles.get(role)}
    unnamed = {role: _cell(*columns) for role, columns in default_columns(roles).items()}
    if "image" not in roles:
        unnamed["image"] = _cell(*picture_columns(roles))

    def values_of(cells: Mapping[str, Any]) -> dict[str, Any]:
        found = {role: value for role, fill in unnamed.items() if (value := fill(cells))}
        found |= {role: spec for role, spec in constants.items() if spec not in cells}
        return {role: fill(cells) for role, fill in fillers.items()} | found if cells else {}

    return values_of


def _chunks(source: Source, roles: dict[str, str]) -> Iterator[list[Row]]:
    """Rows with their cells by role, in chunks that are small enough to encode at once."""
    values_of = by_role(roles)
    chunk: list[Row] = []
    characters = 0
    for number, cells, remarks in source:
        values = values_of(cells)
        chunk.append(Row(number, values, remarks))
        characters += sum(map(len, map(str, values.values())))
        if len(chunk) == _CHUNK_ROWS or characters > _CHUNK_CHARACTERS:
            yield chunk
            chunk, characters = [], 0
    yield chunk


def _cell(*columns: str) -> Callable[[Mapping[str, Any]], Any]:
    """A function that gives the first of these cells that isn't blank."""

    def first(cells: Mapping[str, Any]) -> Any:
        for column in columns:
            value = cells.get(column, "")
            if not isinstance(value, str) or value.strip():
                return value
        return ""

    return first


def _encode_chunk(encoder: Encoder, source: Source, chunk: list[Row]) -> list[Encoded]:
    try:
        return encoder.encode([row.cells for row in chunk]) if chunk else []
    except (DataError, ConfigError) as error:
        if len(chunk) == 1:
            raise type(error)(f"{source.place(chunk[0].number)}: {error}") from error.__cause__
    # Encode the rows one at a time, to name the one at fault.
    return [result for row in chunk for result in _encode_chunk(encoder, source, [row])]


@dataclass(frozen=True)
class RowReport:
    """All rows of a source, or one side of a split, with an account of those that were cut or left out."""

    source: Source
    store: Store
    rows: np.ndarray
    max_length: int | None
    side: str = ""

    def usable(self) -> np.ndarray:
        rows = self._with(RowStatus.WHOLE, RowStatus.CUT)
        if not len(rows):
            raise DataError(" ".join([f"{self.source.name} has no {self.side}rows to use.", *self.notes()]))
        return rows

    def counts(self) -> dict[str, int]:
        used = StoredExamples.of_rows(self.store, self.rows)
        return {
            "rows": len(self.rows),
            "examples": len(used),
            "tokens": int(used.tokens.sum()),
            "empty": len(self._with(RowStatus.EMPTY, RowStatus.BLANK)),
            "cut": len(self._with(RowStatus.CUT)),
            "unlabelled": len(self._with(RowStatus.UNLABELLED, RowStatus.TOO_LONG)),
        }

    def notes(self) -> list[str]:
        limit = f"max_length={self.max_length}"
        events = {
            "left out as empty": self._with(RowStatus.EMPTY, RowStatus.BLANK),
            f"cut at {limit} tokens": self._with(RowStatus.CUT),
            f"left out for having no labelled token within {limit}": self._with(RowStatus.UNLABELLED),
            "left out as too long for the model": self._with(RowStatus.TOO_LONG),
        }
        notes = [self._note(event, rows) for event, rows in events.items() if len(rows)]
        return self.source.notes(self.store.footer["file_notes"]) + notes + self._remarks()

    def _remarks(self) -> list[str]:
        rows = self._with(RowStatus.WHOLE, RowStatus.CUT, RowStatus.UNLABELLED, RowStatus.TOO_LONG)
        kinds, having = self.store.rows["remarks"][rows], defaultdict(list)
        for kind in np.unique(kinds).tolist():
            for remark in self.store.footer["remarks"][kind]:
                having[remark].append(kind)
        notes = []
        for remark in list(having)[:_MOST_REMARKS]:
            found = rows[np.isin(kinds, having[remark])]
            notes.append(f"In {self._share(found)} ({self._places(found)}), {remark}.")
        if len(having) > _MOST_REMARKS:
            notes.append(f"{len(having) - _MOST_REMARKS:,} more notes on {self.source.name} aren't shown.")
        return notes

    def _note(self, event: str, rows: np.ndarray) -> str:
        return f"{self._share(rows)} {'was' if len(rows) == 1 else 'were'} {event} ({self._places(rows)})."

    def _share(self, rows: np.ndarray) -> str:
        return f"{len(rows):,} of {len(self.rows):,} {self.side}rows in {self.source.name}"

    def _places(self, rows: np.ndarray) -> str:
        return self.source.places(self.store.rows["number"][rows[:4]].tolist(), len(rows))

    def _with(self, *statuses: RowStatus) -> np.ndarray:
        return self.rows[np.isin(self.store.rows["status"][self.rows], statuses)]
