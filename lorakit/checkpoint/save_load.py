"""Save models, optimizers and the rest of a loop's state on one layout, and load them on any."""

import io
from collections.abc import Callable, Mapping, MutableMapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lorakit.checkpoint import writing as files
from lorakit.checkpoint.entries import Staging, entries_of, frozen_names, is_stateful
from lorakit.checkpoint.reading import CheckpointTensor, read
from lorakit.checkpoint.writing import HEADER, Key, dotted
from lorakit.errors import CheckpointError, ConfigError, nearest, some
from lorakit.files import StrPath
from lorakit.parallel import process, shards

Filter = Callable[[str, Any], bool]


def save(
    path: StrPath,
    state: Mapping[str, Any],
    *,
    full: bool = False,
    trainable_only: bool = False,
    filter: Mapping[str, Filter] | None = None,
) -> None:
    """Write `state` to `path`, whole or not at all. Call it on every rank.

    `state` maps names to modules, optimizers, anything else with a `state_dict`, and plain values.
    What isn't sharded is saved as rank 0 has it.

    By default `path` becomes a Distributed Checkpoint folder with a file per rank. With `full=True` it is one
    file of whole tensors that `torch.load` opens. `trainable_only=True` leaves out frozen parameters.
    `filter={"model": lambda name, value: ...}` keeps only the chosen entries of `state["model"]`.
    """
    _check_state(state)
    target, filters = _resolve(path), filter or {}
    if unknown := [name for name in filters if name not in state]:
        raise ConfigError(
            f"filter names {unknown[0]!r}, which isn't in state. Nearest: {nearest(unknown[0], state)}."
        )
    tree = {name: entries_of(value, state) for name, value in state.items()}
    for name, value in state.items():
        if trainable_only and isinstance(value, nn.Module):
            frozen = frozen_names(value)
            tree[name] = {key: entry for key, entry in tree[name].items() if key not in frozen}
        if name in filters:
            if not isinstance(tree[name], Mapping):
                raise ConfigError(f"state[{name!r}] has no entries to filter. Leave it out of state instead.")
            tree[name] = {key: entry for key, entry in tree[name].items() if filters[name](key, entry)}
    objects = [name for name, value in state.items() if is_stateful(value)]
    header = {"format": files.FORMAT, "objects": objects, "trainable_only": bool(trainable_only)}
    leaves = files.flatten({**tree, HEADER: header})
    first, *others = process.on_all_ranks(lambda: _checked_keys(leaves))
    if uneven := {dotted(key) for keys in others for key in keys ^ first}:
        raise ConfigError(f"only some ranks have {some(sorted(uneven))}. Save the same state on every rank.")
    if full:
        _save_full(target, leaves)
    else:
        files.write_folder(target, leaves)


def load(
    path: StrPath | Mapping[str, Any], state: MutableMapping[str, Any], *, strict: bool = True
) -> dict[str, Any]:
    """Fill `state` in place from a checkpoint of any layout. Call it on every rank.

    `path` is what `save` or `consolidate` wrote, or a model's raw `state_dict` as a file or a dict.
    Returns the checkpoint's plain values that `state` didn't ask for.

    Whatever `state` has and the checkpoint lacks raises `MissingKeyError`; with `strict=False` it keeps its
    value. Nothing changes until every rank has read and checked its part, and no code in the checkpoint runs.
    """
    _check_state(state)
    source = "the dict" if isinstance(path, Mapping) else str(path)
    current = {name: entries_of(value, state) for name, value in state.items()}
    unasked: dict[str, Any] = {}
    staging = Staging(source, state, strict=strict)

    def stage() -> None:
        share = slice(process.rank(), None, process.world_size())
        saved = dict(path) if isinstance(path, Mapping) else read(_resolve(path), share=share)
        header = saved.pop(HEADER, None)
        if header is None:
            saved, header = _describe_foreign(saved, state)
        staging.read(saved, current, trainable_only=header["trainable_only"])
        for name in saved.keys() - state.keys() - set(header["objects"]):
            unasked[name] = staging.fit(saved[name], None)

    process.on_all_ranks(stage)
    staging.commit()
    return unasked


def consolidate(path: StrPath, file: StrPath) -> None:
    """Turn the sharded checkpoint at `path` into the one `file` that `full=True` writes. Needs no ranks."""
    leaves = files.flatten(read(_resolve(path)))
    for key, leaf in leaves.items():
        if isinstance(leaf, CheckpointTensor):
            leaves[key] = leaf[tuple(slice(0, size) for size in leaf.shape)]
    files.write_file(_resolve(file), files.unflatten(leaves))


def _resolve(path: StrPath) -> Path:
    return Path(path).expanduser().resolve()


def _check_state(state: object) -> None:
    if not isinstance(state, Mapping) or not all(isinstance(name, str) and name != HEADER for name in state):
        raise ConfigError(
            f'state must be a dict by name, such as {{"model": model}}, and {HEADER!r} is taken by lorakit.'
        )


def _checked_keys(leaves: Mapping[Key, Any]) -> set[Key]:
    """Refuse now what could never be loaded."""
    spelled: dict[str, Key] = {}
    for key, leaf in leaves.items():
        if spelled.setdefault(dotted(key), key) != key:
            raise ConfigError(f"two entries of state are both spelled {dotted(key)}. Rename one.")
        if isinstance(leaf, Tensor):
            if leaf.is_meta:
                raise ConfigError(f"{dotted(key)} is still on meta. Call load_weights or init_weights first.")
        elif not _is_plain(leaf):
            raise CheckpointError(
                f"can't save {dotted(key)}, a {type(leaf).__name__}: loading it would have to run code. "
                "Save tensors, numbers, strings, and lists or dicts of them."
            )
    return set(leaves)


def _is_plain(value: object) -> bool:
    if type(value) in (int, float, bool, str, type(None)):
        return True
    stream = io.BytesIO()
    try:
        torch.save(value, stream)
        torch.load(io.BytesIO(stream.getvalue()), weights_only=True)
    except Exception:
        return False
    # Inside a tuple, say, only rank 0's part of a sharded tensor would be saved.
    return b"torch.distributed.tensor" not in stream.getvalue()


def _save_full(file: Path, leaves: dict[Key, Any]) -> None:
    keys = {dotted(key): key for key, leaf in leaves.items() if isinstance(leaf, Tensor)}
    for name, whole in shards.full_tensors({name: leaves[keys[name]] for name in sorted(keys)}):
        leaves[keys[name]] = whole if process.rank() == 0 else None
    process.on_first_rank(lambda: files.write_file(file, files.unflatten(leaves)))


def _describe_foreign(
    saved: dict[str, Any], state: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The tree and the header that `save` would have written for a checkpoint that it didn't write."""
    models = [name for name, value in state.items() if isinstance(value, nn.Module)]
    tensors = (Tensor, CheckpointTensor)
    is_raw = len(models) == 1 and (models[0] not in saved or isinstance(saved[models[0]], tensors))
    if is_raw and any(isinstance(entry, tensors) for entry in saved.values()):
        saved = {models[0]: saved}
    objects = [
        name
        for name, entry in saved.items()
        if any(key and isinstance(leaf, tensors) for key, leaf in files.flatten(entry).items())
    ]
    return saved, {"objects": objects, "trainable_only": False}
