"""A source through a task's tokenizer and into the cache, once."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from lorakit.data import cache
from lorakit.data.sources import Source
from lorakit.data.store import Store, write_store
from lorakit.errors import ConfigError, DataError
from lorakit.tasks.columns import Row, Template
from lorakit.tasks.table import cell_readers
from lorakit.tasks.task import Encoded, RowStatus
from lorakit.tasks.text_task import TextTask

#: Raise it when the same rows would be read, encoded or stored differently.
FORMAT = 2
_CHUNK_ROWS, _CHUNK_CHARACTERS = 512, 500_000

_Chunk = list[tuple[int, dict[str, Any]]]


def encoded(task: TextTask, source: Source, roles: dict[str, str], *, training: bool = False) -> Store:
    """The source's tokens. From a `training` source the task learns its labels, also on a cache hit."""
    recipe = json.dumps([FORMAT, task.describe(), roles, task.text.digest, source.digest()])
    path = cache.folder() / (hashlib.sha256(recipe.encode()).hexdigest()[:32] + cache.SUFFIX)
    try:
        store = Store(path)
    except (OSError, ValueError):
        if training:
            task.study(source)
        write_store(path, _encode_rows(task, source, roles), task.describe())
        store = Store(path)
        cache.trim()
    with suppress(OSError):  # the file may be another user's
        os.utime(path)
    task.adopt(store.task)
    return store


def _encode_rows(task: TextTask, source: Source, roles: dict[str, str]) -> Iterator[tuple[int, Encoded]]:
    from tqdm.auto import tqdm

    vocabulary = task.text.vocabulary_size
    with tqdm(desc=f"Tokenising {source.name}", unit=" rows", delay=5, leave=False) as progress:
        for chunk in _chunks(source, roles):
            results = iter(_encode_chunk(task, source, [row for row in chunk if _is_filled(row[1])]))
            for number, values in chunk:
                if _is_filled(values):
                    row = next(results)
                else:
                    row = Encoded(status=RowStatus.EMPTY if values else RowStatus.BLANK)
                if vocabulary and max(row.inputs, default=0) >= vocabulary:
                    raise ConfigError(
                        f"{source.place(number)} has token {max(row.inputs)}, and the model knows only "
                        f"{vocabulary}. Use the tokenizer that the model was trained with."
                    )
                yield number, row
            progress.update(len(chunk))


def _chunks(source: Source, roles: dict[str, str]) -> Iterator[_Chunk]:
    """Numbered rows, with a value for each role, in runs small enough to tokenise at once."""
    templates = {role: Template(spec) for role, spec in roles.items() if role not in cell_readers(roles)}

    def by_role(row: Row) -> dict[str, Any]:
        return {
            role: templates[role].fill(row.cells) if role in templates else row.cells[column]
            for role, column in (roles.items() if row.cells else ())
        }

    chunk: _Chunk = []
    characters = 0
    for row in source:
        chunk.append((row.number, by_role(row)))
        characters += sum(len(str(value)) for value in chunk[-1][1].values())
        if len(chunk) == _CHUNK_ROWS or characters > _CHUNK_CHARACTERS:
            yield chunk
            chunk, characters = [], 0
    yield chunk


def _is_filled(values: dict[str, Any]) -> bool:
    return bool(values) and all(value not in ("", []) for value in values.values())


def _encode_chunk(task: TextTask, source: Source, chunk: _Chunk) -> list[Encoded]:
    try:
        return task.encode([values for _, values in chunk]) if chunk else []
    except DataError as error:
        if len(chunk) == 1:
            raise DataError(f"{source.place(chunk[0][0])}: {error}") from error.__cause__
    # One at a time, to name the row at fault.
    return [result for row in chunk for result in _encode_chunk(task, source, [row])]
