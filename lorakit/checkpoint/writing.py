"""Writing a checkpoint: a tree of dicts and lists, as a Distributed Checkpoint folder or as one file."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import StorageMeta

from lorakit.errors import CheckpointError, some
from lorakit.files import replacing, sha256, sync_to_disk, write_json, writing
from lorakit.parallel import process

FORMAT = 1
HEADER = "lorakit_checkpoint"
MANIFEST = "lorakit.json"

Key = tuple[str | int, ...]


def flatten(tree: Any, key: Key = ()) -> dict[Key, Any]:
    """The leaves by their keys. Only what `unflatten` can put back together exactly is taken apart."""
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


def write_file(file: Path, tree: Mapping[str, Any]) -> None:
    with replacing(file) as draft, _writing(file), open(draft, "wb") as stream:
        torch.save(tree, stream)
    with writing(file):
        sync_to_disk(file.parent)


def write_folder(folder: Path, leaves: Mapping[Key, Any]) -> None:
    """Each rank writes its parts into a draft, which takes the folder's place once all of it is on disk."""
    draft = folder.with_name(f".{folder.name}.draft")
    # torch's own flattening would drop empty dicts, and turn integer keys into strings.
    planner = dcp.DefaultSavePlanner(
        flatten_state_dict=False, flatten_sharded_tensors=False, dedup_save_to_lowest_rank=True
    )
    planner.set_up_planner({dotted(key): leaf for key, leaf in leaves.items()})
    writer = _Writer(draft, sync_files=False)

    def write_parts() -> tuple[list[Any], dict[str, Any]]:
        with _writing(folder):
            written = writer.write_data(plans[process.rank()], planner).wait()
            return written, _seal(*draft.glob(f"__{process.rank()}_*.distcp"))

    def finish() -> None:
        metadata.planner_data = {dotted(key): key for key in leaves}
        with _writing(folder):
            writer.finish(metadata, [written for written, _ in parts])
            files = {name: seal for _, seals in parts for name, seal in seals.items()}
            if unseen := [name for name in files if not (draft / name).exists()]:
                raise CheckpointError(
                    f"rank 0 can't see {some(unseen)}. Save to a disk that all ranks share."
                )
            write_json(draft / MANIFEST, {"format": FORMAT, "files": files | _seal(draft / ".metadata")})
            _swap_in(draft, folder)

    # These are the stages of `dcp.save`, which would bury a rank's error in an exception of its own.
    plans, metadata = planner.create_global_plan(process.together(planner.create_local_plan))
    plans = writer.prepare_global_plan(plans)
    process.on_first_rank(lambda: _start_draft(draft, folder))
    try:
        parts = process.together(write_parts)
        process.on_first_rank(finish)
    finally:
        if process.rank() == 0:
            shutil.rmtree(draft, ignore_errors=True)


class _Writer(dcp.FileSystemWriter):
    def storage_meta(self) -> StorageMeta:
        return StorageMeta()  # The default records the draft's path on this machine.


def fingerprint(file: Path) -> dict[str, Any]:
    return {"bytes": file.stat().st_size, "sha256": sha256(file)}


def _seal(*files: Path) -> dict[str, Any]:
    for file in files:
        sync_to_disk(file)
    return {file.name: fingerprint(file) for file in files}


def previous(folder: Path) -> Path:
    return folder.parent / f".{folder.name}.previous"


def _start_draft(draft: Path, folder: Path) -> None:
    with writing(folder):
        if folder.is_file():
            raise CheckpointError(f"{folder} is a file. Pass full=True to replace it, or pick a folder.")
        names = (file.name for file in folder.glob("*") if file.suffix != ".distcp")
        if foreign := sorted(set(names) - {MANIFEST, ".metadata"}):
            raise CheckpointError(
                f"{folder} holds {some(foreign)}, which a save would delete. Pick another folder."
            )
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)


def _swap_in(draft: Path, folder: Path) -> None:
    """A rename can't replace a full folder, so the old one steps aside to where `read` still finds it."""
    sync_to_disk(draft)
    if folder.exists():
        shutil.rmtree(previous(folder), ignore_errors=True)
        folder.rename(previous(folder))
    draft.rename(folder)
    sync_to_disk(folder.parent)
    shutil.rmtree(previous(folder), ignore_errors=True)


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    with writing(path):
        try:
            yield
        except RuntimeError as error:
            # torch.save answers a failed write with a complaint about its own archive.
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise
