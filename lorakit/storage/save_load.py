"""`lk.save`, `lk.load` and `lk.consolidate`: save a loop's state on one layout, and load it on any other."""

import io
from collections.abc import Callable, Mapping, MutableMapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from lorakit.compat.fsdp import fsdp1_pieces
from lorakit.compat.tensors import is_dtensor
from lorakit.ema.ema import EMA
from lorakit.errors import CheckpointError, ConfigError, MissingKeyError, nearest, some
from lorakit.files import StrPath, place_to_read, place_to_write
from lorakit.parallel import process, shards
from lorakit.parallel.model_tensors import bare_name, named_tensors, reshard
from lorakit.storage.save_format import (
    FORMAT,
    HEADER,
    CheckpointTensor,
    Key,
    dotted,
    flatten,
    optimized_parameters,
    read,
    read_part,
    state_by_name,
    state_by_position,
    unflatten,
    write_file,
    write_folder,
)

# These options depend on the machine, so a load keeps the optimizer's own.
_LOCAL_OPTIONS = ("foreach", "fused", "capturable", "param_names")
_UNNAMED_PREFIX = "#"
#: The kinds of object whose state `_Loader.read` checks completely.
_CHECKED = (nn.Module, Optimizer, EMA)

Filter = Callable[[str, Any], bool]


def save(
    path: StrPath,
    state: Mapping[str, Any],
    *,
    full: bool = False,
    trainable_only: bool = False,
    filter: Mapping[str, Filter] | None = None,
) -> None:
    """Write `state` to `path` atomically. Call it on every rank.

    `state` maps names to modules, optimizers, anything else with a `state_dict`, and plain values.
    Values that aren't sharded are taken from rank 0.

    By default `path` becomes a Distributed Checkpoint folder with a file per rank. With `full=True` it is one
    file of whole tensors that `torch.load` opens. `trainable_only=True` leaves out frozen parameters.
    `filter={"model": lambda name, value: ...}` keeps only the chosen entries of `state["model"]`.
    """
    _check_state(state)
    target, filters = place_to_write(path).resolve(), filter or {}
    if unknown := [name for name in filters if name not in state]:
        raise ConfigError(
            f"filter names {unknown[0]!r}, which isn't in state. Nearest: {nearest(unknown[0], state)}."
        )
    tree = {name: _entries_of(value, state) for name, value in state.items()}
    for name, value in state.items():
        if trainable_only and isinstance(value, nn.Module):
            frozen = _frozen_names(value)
            tree[name] = {key: entry for key, entry in tree[name].items() if key not in frozen}
        if name in filters:
            if not isinstance(tree[name], Mapping):
                raise ConfigError(f"state[{name!r}] has no entries to filter. Leave it out of state instead.")
            tree[name] = {key: entry for key, entry in tree[name].items() if filters[name](key, entry)}
    objects = [name for name, value in state.items() if _is_stateful(value)]
    header = {"format": FORMAT, "objects": objects, "trainable_only": bool(trainable_only)}
    leaves = flatten({**tree, HEADER: header})
    first, *others = process.on_all_ranks(lambda: _checked_keys(leaves))
    if uneven := {dotted(key) for keys in others for key in keys ^ first}:
        raise ConfigError(f"only some ranks have {some(sorted(uneven))}. Save the same state on every rank.")
    if full:
        _save_full(target, leaves)
    else:
        write_folder(target, leaves)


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
    current = {name: _entries_of(value, state) for name, value in state.items()}
    extra: dict[str, Any] = {}
    loader = _Loader(source, state, strict=strict)

    def stage() -> None:
        share = slice(process.rank(), None, process.world_size())
        saved = dict(path) if isinstance(path, Mapping) else read(place_to_read(path).resolve(), share=share)
        header = saved.pop(HEADER, None)
        if header is None:
            saved, header = _with_header(saved, state)
        loader.read(saved, current, trainable_only=header["trainable_only"])
        for name in saved.keys() - state.keys() - set(header["objects"]):
            extra[name] = loader.local_value(saved[name], None)

    process.on_all_ranks(stage)
    loader.commit()
    return extra


def consolidate(path: StrPath, file: StrPath) -> None:
    """Turn the sharded checkpoint at `path` into the one `file` that `full=True` writes. Needs no ranks."""
    leaves = flatten(read(place_to_read(path).resolve()))
    for key, leaf in leaves.items():
        if isinstance(leaf, CheckpointTensor):
            leaves[key] = leaf[tuple(slice(0, size) for size in leaf.shape)]
    write_file(place_to_write(file).resolve(), unflatten(leaves))


class _Loader:
    """Loads in two phases, so that a checkpoint that doesn't fit changes nothing.

    Every rank first calls `read`, which checks its part and holds it in memory. Only when that has succeeded
    on all ranks does `commit` change the objects in `state`.
    """

    def __init__(self, source: str, state: MutableMapping[str, Any], *, strict: bool) -> None:
        self.source, self.state, self.strict = source, state, strict
        self._changes: dict[str, Callable[[], object]] = {}

    def read(self, saved: Mapping[str, Any], current: Mapping[str, Any], *, trainable_only: bool) -> None:
        self._require("", [name for name in self.state if name not in saved])
        for name in (name for name in self.state if name in saved):
            value, entries = self.state[name], saved[name]
            if isinstance(value, _CHECKED) and not isinstance(entries, Mapping):
                raise CheckpointError(f"{name} in {self.source} isn't the state of a {type(value).__name__}.")
            if isinstance(value, nn.Module):
                optional = _frozen_names(value) if trainable_only else set()
                staged = self._for_module(name, entries, current[name], optional)
                self._changes[name] = partial(_load_module, value, staged)
            elif isinstance(value, Optimizer):
                staged = self._for_optimizer(name, entries, current[name])
                self._changes[name] = partial(value.load_state_dict, staged)
            elif _is_stateful(value):
                staged = self._for_object(name, entries, current[name])
                self._changes[name] = partial(value.load_state_dict, staged)
            else:
                self._changes[name] = partial(
                    _set_value, self.state, name, self.local_value(entries, value, name)
                )

    def commit(self) -> None:
        # An object whose state couldn't be checked may still reject it, so load those first.
        stateful = [name for name in self._changes if _is_stateful(self.state[name])]
        unchecked = [name for name in stateful if not isinstance(self.state[name], _CHECKED)]
        process.on_all_ranks(lambda: self._apply(unchecked))
        self._apply(list(self._changes))

    def _apply(self, names: list[str]) -> None:
        for name in names:
            self._changes.pop(name)()

    def local_value(self, saved: Any, like: Any, where: str = "") -> Any:
        """Read `saved` into memory: this rank's shard wherever `like` has a DTensor, and else all of it."""
        if isinstance(saved, dict) and all(isinstance(key, str) for key in saved):
            known = like if isinstance(like, Mapping) else {}
            return {
                key: self.local_value(entry, known.get(key), f"{where}.{key}") for key, entry in saved.items()
            }
        if isinstance(saved, list):
            likes = like if isinstance(like, list) and len(like) == len(saved) else [None] * len(saved)
            return [self.local_value(entry, other, where) for entry, other in zip(saved, likes, strict=True)]
        if is_dtensor(like) and isinstance(saved, Tensor | CheckpointTensor):
            self._require_shape(where, saved, like)
        return read_part(saved, like)

    def _for_module(
        self, name: str, saved: Mapping[str, Any], current: Mapping[str, Any], optional: set[str]
    ) -> dict[str, Any]:
        tensors = named_tensors(self.state[name])
        # A tied tensor needs only one of its names.
        found = {id(tensors[key]) for key in saved if key in tensors}
        optional = optional | {key for key, tensor in tensors.items() if id(tensor) in found}
        self._require(f"{name}.", [key for key in current if key not in saved and key not in optional])
        if self.strict and (extra := [key for key in saved if key not in current]):
            raise CheckpointError(
                f"{self.source} has {some(extra)}, which {name} lacks. "
                "Build the model and its adapters as they were saved, or pass strict=False."
            )
        return self._same_shapes(name, saved, current)

    def _for_object(self, name: str, saved: Any, current: Any) -> Any:
        if not isinstance(saved, Mapping) or not isinstance(current, Mapping):
            return self.local_value(saved, current, name)
        self._require(f"{name}.", [key for key in current if key not in saved])
        if isinstance(self.state[name], EMA):
            shadow, own = saved.get("shadow", {}), current["shadow"]
            self._require(f"{name}.shadow.", [key for key in own if key not in shadow])
            shadow = own | self._same_shapes(f"{name}.shadow", shadow, own)
            return {"shadow": shadow, "steps": int(saved.get("steps", current["steps"]))}
        return {**current, **self.local_value(saved, current, name)}

    def _for_optimizer(
        self, name: str, saved: Mapping[str, Any], current: Mapping[str, Any]
    ) -> dict[str, Any]:
        self._require(f"{name}.", [key for key in current if key not in saved])
        saved, optimizer = {**current, **saved}, self.state[name]
        own = optimizer.state_dict()
        if len(saved["param_groups"]) != len(own["param_groups"]):
            raise CheckpointError(
                f"{name} has {len(own['param_groups'])} parameter groups, but was saved with "
                f"{len(saved['param_groups'])}. Build it as it was saved."
            )
        names, saved_names = (
            [key for group in entries["param_groups"] for key in group["params"]]
            for entries in (current, saved)
        )
        unnamed = any(isinstance(key, int) or key.startswith(_UNNAMED_PREFIX) for key in names + saved_names)
        if unnamed and len(names) == len(saved_names):
            names = saved_names
        self._require(f"{name}.state.", sorted(set(names) - set(saved_names)))
        for key, parameter in zip(names, optimized_parameters(optimizer), strict=True):
            self._check_moments(f"{name}.state.{key}", saved["state"].get(key, {}), parameter)
        # With strict=False, a parameter that the checkpoint doesn't know keeps its state.
        known = set(saved_names)
        moments = {index: kept for index, kept in own["state"].items() if names[index] not in known}
        moments |= state_by_position(optimizer, names, saved["state"])
        groups = []
        for group, stored in zip(own["param_groups"], saved["param_groups"], strict=True):
            # A newer torch only adds options, whereas a different optimizer class also lacks some.
            if stored.keys() - group.keys() - {"initial_lr", *_LOCAL_OPTIONS}:
                self._require(f"{name}.param_groups.", sorted(optimizer.defaults.keys() - stored.keys()))
            local = {key: group[key] for key in ("params", *_LOCAL_OPTIONS) if key in group}
            groups.append(group | self.local_value(stored, None) | local)
        return {"state": moments, "param_groups": groups}

    def _check_moments(self, where: str, saved: Mapping[str, Any], parameter: Tensor) -> None:
        for key, entry in saved.items():
            shape = getattr(entry, "shape", None)
            # Adafactor's row and column statistics keep one dimension of the parameter's.
            if shape and shape != parameter.shape and 1 not in shape:
                self._require_shape(f"{where}.{key}", entry, parameter)

    def _same_shapes(self, name: str, saved: Mapping[str, Any], current: Mapping[str, Any]) -> dict[str, Any]:
        shared = [key for key in current if key in saved]
        for key in (key for key in shared if isinstance(current[key], Tensor)):
            if current[key].is_meta:
                raise ConfigError(f"{name}.{key} is still on meta. Call load_weights or init_weights first.")
            self._require_shape(f"{name}.{key}", saved[key], current[key])
        return {key: self.local_value(saved[key], current[key]) for key in shared}

    def _require(self, prefix: str, missing: list[str]) -> None:
        if missing and self.strict:
            raise MissingKeyError(
                f"{self.source} lacks {some(f'{prefix}{key}' for key in missing)}. "
                "Pass strict=False to keep the current values."
            )

    def _require_shape(self, where: str, saved: Any, like: Tensor) -> None:
        shape = tuple(saved.shape) if isinstance(saved, Tensor | CheckpointTensor) else None
        if shape != tuple(like.shape):
            raise CheckpointError(
                f"{where} has shape {shape} in {self.source}, but {tuple(like.shape)} here. "
                "Build the model and its adapters as they were saved."
            )


def _is_stateful(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict") and not isinstance(value, type)


def _frozen_names(model: nn.Module) -> set[str]:
    tensors = named_tensors(model)
    return {name for name, t in tensors.items() if isinstance(t, nn.Parameter) and not t.requires_grad}


def _entries_of(value: Any, state: Mapping[str, Any]) -> Any:
    """What a checkpoint stores for `value`, under names that are the same in every layout."""
    if isinstance(value, nn.Module):
        reshard(value)
        return {bare_name(key): entry for key, entry in _without_ddp(value).state_dict().items()}
    if not isinstance(value, Optimizer):
        return value.state_dict() if _is_stateful(value) else value
    return state_by_name(value, _parameter_names(value, state))


def _without_ddp(model: nn.Module) -> nn.Module:
    return model.module if isinstance(model, DistributedDataParallel) else model


def _parameter_names(optimizer: Optimizer, state: Mapping[str, Any]) -> list[str]:
    """Name parameters as the modules in `state` do. If they span modules, prefix each module's key."""
    parameters = optimized_parameters(optimizer)
    wanted = set(map(id, parameters))
    owners: dict[int, tuple[str, str]] = {}
    for owner, model in state.items():
        if isinstance(model, nn.Module):
            if wanted & fsdp1_pieces(model).keys():
                raise ConfigError(
                    "an FSDP1 model's optimizer can't move between layouts. Use lk.parallelize."
                )
            for name, tensor in named_tensors(model).items():
                if id(tensor) in wanted:
                    owners.setdefault(id(tensor), (owner, name))
    several = len({owner for owner, _ in owners.values()}) > 1
    names = {key: f"{owner}.{name}" if several else name for key, (owner, name) in owners.items()}
    return [
        names.get(id(parameter), f"{_UNNAMED_PREFIX}{index}") for index, parameter in enumerate(parameters)
    ]


def _load_module(model: nn.Module, staged: Mapping[str, Any]) -> None:
    module = _without_ddp(model)
    own = module.state_dict()
    entries = type(own)((key, staged[bare_name(key)]) for key in own if bare_name(key) in staged)
    vars(entries).update(vars(own))  # Modules read their version from here.
    module.load_state_dict(entries, strict=False)


def _set_value(state: MutableMapping[str, Any], name: str, value: Any) -> None:
    if isinstance(state[name], Tensor) and isinstance(value, Tensor) and state[name].shape == value.shape:
        with torch.no_grad():
            state[name].copy_(value)
    else:
        state[name] = value


def _check_state(state: object) -> None:
    if not isinstance(state, Mapping) or not all(isinstance(name, str) and name != HEADER for name in state):
        raise ConfigError(
            f'state must be a dict with string keys, such as {{"model": model}}. {HEADER!r} is reserved.'
        )


def _checked_keys(leaves: Mapping[Key, Any]) -> set[Key]:
    """Refuse any leaf that couldn't be loaded again, and return the keys."""
    by_name: dict[str, Key] = {}
    for key, leaf in leaves.items():
        if by_name.setdefault(dotted(key), key) != key:
            raise ConfigError(f"two entries of state are both named {dotted(key)}. Rename one.")
        if isinstance(leaf, Tensor):
            if leaf.is_meta:
                raise ConfigError(f"{dotted(key)} is still on meta. Call load_weights or init_weights first.")
        elif not _loads_safely(leaf):
            raise CheckpointError(
                f"can't save {dotted(key)}, a {type(leaf).__name__}: loading it would have to run code. "
                "Save tensors, numbers, strings, and lists or dicts of them."
            )
    return set(leaves)


def _loads_safely(value: object) -> bool:
    if type(value) in (int, float, bool, str, type(None)):
        return True
    stream = io.BytesIO()
    try:
        torch.save(value, stream)
        torch.load(io.BytesIO(stream.getvalue()), weights_only=True)
    except Exception:
        return False
    # A DTensor inside another object, such as a tuple, would be saved as rank 0's shard alone.
    return b"torch.distributed.tensor" not in stream.getvalue()


def _save_full(file: Path, leaves: dict[Key, Any]) -> None:
    keys = {dotted(key): key for key, leaf in leaves.items() if isinstance(leaf, Tensor)}
    for name, whole in shards.full_tensors({name: leaves[keys[name]] for name in sorted(keys)}):
        leaves[keys[name]] = whole if process.rank() == 0 else None
    process.on_first_rank(lambda: write_file(file, unflatten(leaves)))


def _with_header(saved: dict[str, Any], state: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The tree and the header for a checkpoint that `save` didn't write, such as a raw state dict."""
    models = [name for name, value in state.items() if isinstance(value, nn.Module)]
    tensors = (Tensor, CheckpointTensor)
    is_raw = len(models) == 1 and (models[0] not in saved or isinstance(saved[models[0]], tensors))
    if is_raw and any(isinstance(entry, tensors) for entry in saved.values()):
        saved = {models[0]: saved}
    objects = [
        name
        for name, entry in saved.items()
        if any(key and isinstance(leaf, tensors) for key, leaf in flatten(entry).items())
    ]
    return saved, {"objects": objects, "trainable_only": False}
