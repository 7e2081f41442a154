"""The files of `lk.save`: a tree of values, stored as a Distributed Checkpoint folder or as a single file.

A checkpoint may be damaged or untrusted, so reading verifies its checksums and never runs code from it.
"""

import io
import pickle
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, StorageMeta
from torch.distributed.checkpoint.planner import LoadItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.optim import Optimizer

from lorakit.compat.distributed import DCP_METADATA_CLASSES
from lorakit.compat.tensors import is_dtensor
from lorakit.errors import CheckpointError, some
from lorakit.files import (
    Draft,
    Seal,
    find_damage,
    read_json,
    read_tensors,
    replaced_folder,
    replacing,
    require_format,
    sync_to_disk,
    writing,
)
from lorakit.parallel import process, shards

FORMAT = 1
HEADER = "lorakit_checkpoint"
MANIFEST = "lorakit.json"

Key = tuple[str | int, ...]


def read(path: Path, *, share: slice = slice(None)) -> dict[str, Any]:
    """The tree at `path`, with its tensors still on disk. `share` selects the files to verify."""
    if not path.exists() and replaced_folder(path).is_dir():
        path = replaced_folder(path)
    if not path.exists():
        raise CheckpointError(f"there is no checkpoint at {path}.")
    with _reading(path):
        tree = _read_folder(path, share) if path.is_dir() else _read_file(path, share)
        if not isinstance(tree, dict):
            raise CheckpointError(f"{path} isn't a checkpoint: it holds a {type(tree).__name__}, not a dict.")
        require_format(path, "checkpoint", tree.get(HEADER, {}).get("format", FORMAT), FORMAT)
    return tree


def write_file(file: Path, tree: Mapping[str, Any]) -> None:
    with replacing(file) as draft, _writing(file), open(draft, "wb") as stream:
        torch.save(tree, stream)
    with writing(file):
        sync_to_disk(file.parent)


def write_folder(folder: Path, leaves: Mapping[Key, Any]) -> None:
    """Each rank writes its shards into a draft, which replaces the folder once everything is on disk."""
    draft = Draft(folder.with_name(f".{folder.name}.draft"), folder)
    # torch's own flattening would drop empty dicts, and turn integer keys into strings.
    planner = dcp.DefaultSavePlanner(
        flatten_state_dict=False, flatten_sharded_tensors=False, dedup_save_to_lowest_rank=True
    )
    planner.set_up_planner({dotted(key): leaf for key, leaf in leaves.items()})
    writer = _Writer(draft.path, sync_files=False)

    def write_parts() -> tuple[list[Any], dict[str, Any]]:
        with _writing(folder):
            written = writer.write_data(plans[process.rank()], planner).wait()
            return written, draft.seal(draft.path.glob(f"__{process.rank()}_*.distcp"))

    def finish() -> None:
        metadata.planner_data = {dotted(key): key for key in leaves}
        with _writing(folder):
            writer.finish(metadata, [written for written, _ in parts])
            files = {name: seal for _, seals in parts for name, seal in seals.items()}
            if unseen := [name for name in files if not (draft.path / name).exists()]:
                raise CheckpointError(
                    f"rank 0 can't see {some(unseen)}. Save to a disk that all ranks share."
                )
            files |= draft.seal([draft.path / ".metadata"])
            draft.publish(MANIFEST, {"format": FORMAT, "files": files})

    # These are the stages of `dcp.save`, which would wrap a rank's error in its own exception.
    plans, metadata = planner.create_global_plan(process.on_all_ranks(planner.create_local_plan))
    plans = writer.prepare_global_plan(plans)
    process.on_first_rank(lambda: _begin(draft))
    try:
        parts = process.on_all_ranks(write_parts)
        process.on_first_rank(finish)
    finally:
        if process.rank() == 0:
            draft.discard()


@dataclass
class CheckpointTensor:
    """A tensor in a checkpoint folder. Indexing it with a slice per dimension reads only that region."""

    reader: dcp.FileSystemReader
    name: str
    entry: dcp.TensorStorageMetadata

    @property
    def shape(self) -> torch.Size:
        return self.entry.size

    def __getitem__(self, region: tuple[slice, ...]) -> Tensor:
        starts, sizes = [span.start for span in region], [span.stop - span.start for span in region]
        part = torch.empty(sizes, dtype=self.entry.properties.dtype, device="cpu")
        if part.numel():
            wanted = ChunkStorageMetadata(torch.Size(starts), part.shape)
            with _reading(Path(self.reader.path)):
                items = create_read_items_for_chunk_list(self.name, self.entry, [wanted])
                items = [item for item in items if item.lengths.numel()]
                if sum(item.lengths.numel() for item in items) != part.numel():
                    raise ValueError(f"parts of {self.name} are missing")
                self.reader.read_data(dcp.LoadPlan(items), _Receiver(part)).wait()
        return part


def read_part(saved: Any, like: Tensor | None) -> Any:
    """Read a saved value into memory. If `like` is a DTensor, read only this rank's shard."""
    if isinstance(saved, list):
        return [read_part(entry, None) for entry in saved]
    if isinstance(saved, dict):
        return {key: read_part(entry, None) for key, entry in saved.items()}
    if not isinstance(saved, Tensor | CheckpointTensor):
        return saved
    if is_dtensor(saved):
        saved = shards.full_tensor(saved)
    region = shards.local_shard(like).region if is_dtensor(like) else tuple(slice(0, n) for n in saved.shape)
    part = saved[region]
    if isinstance(saved, Tensor):  # It may be a view of a file, which a later save replaces.
        part = part.detach().clone()
    return shards.like(like, part) if is_dtensor(like) else part


def flatten(tree: Any, key: Key = ()) -> dict[Key, Any]:
    """The tree's leaves by key. A container stays a leaf unless `unflatten` could rebuild it exactly."""
    if isinstance(tree, dict) and tree and all(isinstance(name, str) for name in tree):
        children = list(tree.items())
    elif isinstance(tree, list) and any(isinstance(x, dict) or hasattr(x, "shape") for x in tree):
        children = list(enumerate(tree))
    else:
        return {key: tree}
    return {at: leaf for name, child in children for at, leaf in flatten(child, (*key, name)).items()}


def unflatten(leaves: Mapping[Key, Any]) -> Any:
    if () in leaves:
        return leaves[()]
    branches: dict[Any, dict[Key, Any]] = {}
    for key, leaf in leaves.items():
        branches.setdefault(key[0], {})[key[1:]] = leaf
    if branches and all(isinstance(name, int) for name in branches):
        return [unflatten(branches[index]) for index in sorted(branches)]
    return {name: unflatten(branch) for name, branch in branches.items()}


def dotted(key: Key) -> str:
    return ".".join(map(str, key))


def optimized_parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def state_by_name(optimizer: Optimizer, names: Sequence[str]) -> dict[str, Any]:
    """The optimizer's `state_dict`, keyed by parameter names, which are the same in every layout."""
    own = optimizer.state_dict()
    return {
        "state": {names[index]: own["state"][index] for index in sorted(own["state"])},
        "param_groups": [
            group | {"params": [names[index] for index in group["params"]]} for group in own["param_groups"]
        ],
    }


def state_by_position(
    optimizer: Optimizer, names: Sequence[str], saved: Mapping[str, Mapping[str, Any]]
) -> dict[int, dict[str, Any]]:
    """The "state" entry for `load_state_dict`, with this rank's shards of the `saved` state."""
    state: dict[int, dict[str, Any]] = {}
    for index, (name, parameter) in enumerate(zip(names, optimized_parameters(optimizer), strict=True)):
        if name in saved:
            state[index] = {}
            for key, entry in saved[name].items():
                is_per_element = key != "step" and getattr(entry, "shape", None) == parameter.shape
                state[index][key] = read_part(entry, parameter if is_per_element else None)
    return state


class _Writer(dcp.FileSystemWriter):
    def storage_meta(self) -> StorageMeta:
        return StorageMeta()  # The default records the draft's path on this machine.


def _begin(draft: Draft) -> None:
    folder = draft.final
    with writing(folder):
        if folder.is_file():
            raise CheckpointError(f"{folder} is a file. Pass full=True to replace it, or pick a folder.")
        names = (file.name for file in folder.glob("*") if file.suffix != ".distcp")
        if others := sorted(set(names) - {MANIFEST, ".metadata"}):
            raise CheckpointError(
                f"{folder} holds {some(others)}, which a save would delete. Pick another folder."
            )
        draft.begin()


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    with writing(path):
        try:
            yield
        except RuntimeError as error:
            # torch.save reports a failed write as an error about its archive, which hides the cause.
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise


class _Receiver(dcp.DefaultLoadPlanner):
    """Receives one entry from a reader. The default planner would unpickle arbitrary objects."""

    def __init__(self, value: Any = None) -> None:
        self.value = value

    def resolve_tensor(self, read_item: dcp.ReadItem) -> Tensor:
        return self.transform_tensor(read_item, self.value)

    def load_bytes(self, read_item: dcp.ReadItem, value: io.BytesIO) -> None:
        self.value = torch.load(value, map_location="cpu", weights_only=True)


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        if module in ("pathlib", "pathlib._local") and name == "PosixPath":
            return PurePosixPath
        if name not in DCP_METADATA_CLASSES.get(module, ()):
            raise pickle.UnpicklingError(f"GLOBAL {module}.{name}")
        return super().find_class(module, name)


def _read_folder(folder: Path, share: slice) -> Any:
    if has_manifest := (folder / MANIFEST).exists():
        manifest = read_json(folder / MANIFEST)
        require_format(folder, "checkpoint", manifest.get("format", FORMAT), FORMAT)
        for name in sorted(manifest["files"].keys() - {".metadata"})[share]:
            _check_seal(folder, name, manifest["files"][name])
        _check_seal(folder, ".metadata", manifest["files"][".metadata"])
    elif (folder / "COMPLETE").exists() or (folder / "run.json").exists():
        raise CheckpointError(
            f"{folder} was written by lk.train or lk.record, and lk.load reads what lk.save wrote. "
            "Use lk.load_adapter on a checkpoint's folder, lk.Run on a run's, or lk.train(resume=True)."
        )
    elif not (folder / ".metadata").exists():
        raise CheckpointError(f"{folder} is incomplete or isn't a checkpoint: it has no .metadata.")
    with open(folder / ".metadata", "rb") as stream:
        metadata = _MetadataUnpickler(stream).load()
    for name in {place.relative_path for place in metadata.storage_data.values()}:
        if Path(name).name != name or (has_manifest and name not in manifest["files"]):
            raise ValueError(f"its .metadata names a file that isn't part of it, {name}")
    reader = dcp.FileSystemReader(folder)
    reader.set_up_storage_reader(metadata, is_coordinator=False)
    keys = metadata.planner_data or {name: (name,) for name in metadata.state_dict_metadata}
    tree = unflatten({key: _entry(reader, name, metadata) for name, key in keys.items()})
    if HEADER in tree and not has_manifest:
        raise CheckpointError(f"{folder} is incomplete: {MANIFEST} is missing. Load an earlier checkpoint.")
    return tree


def _entry(reader: dcp.FileSystemReader, name: str, metadata: dcp.Metadata) -> Any:
    entry = metadata.state_dict_metadata[name]
    if isinstance(entry, dcp.TensorStorageMetadata):
        return CheckpointTensor(reader, name, entry)
    index, zero, receiver = MetadataIndex(name), torch.Size([0]), _Receiver()
    item = dcp.ReadItem(LoadItemType.BYTE_IO, index, zero, index, zero, zero)
    reader.read_data(dcp.LoadPlan([item]), receiver).wait()
    return receiver.value


def _read_file(file: Path, share: slice) -> Any:
    is_zip = zipfile.is_zipfile(file)
    if file.suffix == ".safetensors" and not is_zip:
        return read_tensors(file)
    if is_zip:
        # torch.load never verifies the checksums that torch.save stores, but reading each record does.
        with zipfile.ZipFile(file) as archive:
            for record in archive.infolist()[share]:
                with archive.open(record) as stream:
                    while record.CRC and stream.read(2**24):
                        pass
    return torch.load(file, map_location="cpu", weights_only=True, mmap=is_zip)


def _check_seal(folder: Path, name: str, seal: Seal) -> None:
    if problem := find_damage(folder / Path(name).name, seal):
        raise CheckpointError(f"{folder} is {problem}. Load an earlier checkpoint.")


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except CheckpointError:
        raise
    except Exception as error:  # Damaged bytes can make a parser raise anything.
        text = str(error)
        if isinstance(error, pickle.UnpicklingError) and "GLOBAL " in text:
            wanted = text.split("GLOBAL ")[1].split()[0]
            problem = f"it asks for {wanted}, and lorakit runs no code from a checkpoint"
        else:
            problem = f"it is truncated, altered or not a checkpoint ({text.partition('. ')[0].strip()})"
        raise CheckpointError(f"can't read {path}: {problem}.") from error
