"""A source through a task's tokenizer and into the cache, once."""

import hashlib
import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import compress
from typing import Any

from lorakit.data import cache
from lorakit.data.sources import Source
from lorakit.data.store import Store, write_store
from lorakit.errors import ConfigError, DataError
from lorakit.tasks.chat import default_columns
from lorakit.tasks.columns import Row, Template
from lorakit.tasks.table import cell_readers
from lorakit.tasks.task import Encoded, RowStatus
from lorakit.tasks.text_task import TextTask

#: Raise it when the same rows would be read, encoded or stored differently.
FORMAT = 3
_CHUNK_ROWS, _CHUNK_CHARACTERS = 512, 500_000


def encoded(task: TextTask, source: Source, roles: dict[str, str], *, training: bool = False) -> Store:
    """The source's tokens. From a `training` source the task learns its labels, also on a cache hit."""
    recipe = json.dumps([FORMAT, task.describe(), roles, task.text.digest, source.digest()])
    path = cache.folder() / (hashlib.sha256(recipe.encode()).hexdigest()[:32] + cache.SUFFIX)
    try:
        store = Store(path)
    except (OSError, ValueError, KeyError):
        if training:
            task.study(source)
        write_store(path, _encode_rows(task, source, roles), task.describe(), source.file_notes)
        store = Store(path)
        cache.trim()
    with suppress(OSError):  # the file may be another user's
        os.utime(path)
    task.adopt(store.task)
    return store


def _encode_rows(task: TextTask, source: Source, roles: dict[str, str]) -> Iterator[tuple[int, Encoded]]:
    from tqdm.auto import tqdm

    vocabulary = task.text.vocabulary_size
    # Only a tokenizer that is larger than its model can give a token that the model lacks.
    may_overflow = vocabulary and max(task.text.tokenizer.get_vocab().values()) >= vocabulary
    with tqdm(desc=f"Tokenising {source.name}", unit=" rows", delay=5, leave=False) as progress:
        for chunk in _chunks(source, roles):
            is_filled = [bool(row.cells) and task.is_filled(row.cells) for row in chunk]
            results = iter(_encode_chunk(task, source, list(compress(chunk, is_filled))))
            for (number, values, remarks), filled in zip(chunk, is_filled, strict=True):
                row = (
                    next(results)
                    if filled
                    else Encoded(status=RowStatus.EMPTY if values else RowStatus.BLANK)
                )
                if may_overflow and max(row.inputs, default=0) >= vocabulary:  # type: ignore[operator]
                    raise ConfigError(
                        f"{source.place(number)} has token {max(row.inputs)}, and the model knows only "
                        f"{vocabulary}. Use the tokenizer that the model was trained with."
                    )
                yield number, row._replace(remarks=(*remarks, *row.remarks)) if remarks else row
            progress.update(len(chunk))


def by_role(roles: dict[str, str]) -> Callable[[Mapping[str, Any]], dict[str, Any]]:
    """A function from a row's cells by column to its values by role."""
    readers = cell_readers(roles)
    fillers = {
        role: _cell(spec) if role in readers or "{" not in spec else Template(spec).fill
        for role, spec in roles.items()
        if spec
    }
    fillers |= {role: _cell(*columns) for role, columns in default_columns(roles).items()}
    return lambda cells: {role: fill(cells) for role, fill in fillers.items()} if cells else {}


def _chunks(source: Source, roles: dict[str, str]) -> Iterator[list[Row]]:
    """Rows with their cells by role, in runs small enough to tokenise at once."""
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


def _encode_chunk(task: TextTask, source: Source, chunk: list[Row]) -> list[Encoded]:
    try:
        return task.encode([row.cells for row in chunk]) if chunk else []
    except DataError as error:
        if len(chunk) == 1:
            raise DataError(f"{source.place(chunk[0].number)}: {error}") from error.__cause__
    # One at a time, to name the row at fault.
    return [result for row in chunk for result in _encode_chunk(task, source, [row])]
