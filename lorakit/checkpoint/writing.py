"""Writing `lk.save`'s format: a tree of values, as a Distributed Checkpoint folder or as one file."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import StorageMeta

from lorakit.checkpoint.sealed import Draft
from lorakit.errors import CheckpointError, some
from lorakit.files import replacing, sync_to_disk, writing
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

    # These are the stages of `dcp.save`, which would bury a rank's error in an exception of its own.
    plans, metadata = planner.create_global_plan(process.on_all_ranks(planner.create_local_plan))
    plans = writer.prepare_global_plan(plans)
    process.on_first_rank(lambda: _begin(draft))
    try:
        parts = process.on_all_ranks(write_parts)
        process.on_first_rank(finish)
    finally:
        if process.rank() == 0:
            draft.discard()


class _Writer(dcp.FileSystemWriter):
    def storage_meta(self) -> StorageMeta:
        return StorageMeta()  # The default records the draft's path on this machine.


def _begin(draft: Draft) -> None:
    folder = draft.final
    with writing(folder):
        if folder.is_file():
            raise CheckpointError(f"{folder} is a file. Pass full=True to replace it, or pick a folder.")
        names = (file.name for file in folder.glob("*") if file.suffix != ".distcp")
        if foreign := sorted(set(names) - {MANIFEST, ".metadata"}):
            raise CheckpointError(
                f"{folder} holds {some(foreign)}, which a save would delete. Pick another folder."
            )
        draft.begin()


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
