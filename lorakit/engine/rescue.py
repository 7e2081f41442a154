"""Saving the last good step after an error on any rank, without a collective.

When one rank raises, the others wait in a collective that will never finish, so they can't gather a
checkpoint. But their weights are still those of the last step. The rank that raised therefore makes a folder
in the run. A thread on every rank sees that folder and writes the rank's shards into it, and one of the ranks
that raised puts them together.
"""

import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import torch

from lorakit.compat.tensors import local_tensor
from lorakit.engine.checkpoint import Groups, local_state, saved_parameters, write_state
from lorakit.engine.engine import Engine
from lorakit.files import read_json, read_tensors, write_json, write_tensors
from lorakit.parallel import process, shards
from lorakit.parallel.model_tensors import reshard

_POLL_SECONDS = 0.1
#: A rank that is dead, or that shares no disk with this one, never begins to write.
_SECONDS_TO_BEGIN = 5
_SECONDS_TO_WRITE = 600


class Rescue:
    def __init__(self, engine: Engine, run: Path) -> None:
        self._engine, self._run, self._folder = engine, run, run / ".rescue"
        self._rank, self._ranks, self._device = process.rank(), process.world_size(), process.device()
        self.find_parameters()
        process.on_first_rank(lambda: shutil.rmtree(self._folder, ignore_errors=True))

    def find_parameters(self) -> None:
        """Call it whenever the engine has a new model. After an error, FSDP2 may have swapped them out."""
        self._parameters = saved_parameters(self._engine)

    @contextmanager
    def guarding(self, is_saved: Callable[[], bool], into: Path | None = None) -> Iterator[None]:
        """After an error inside the block, save into the run or `into` another folder, and raise it."""
        ended = threading.Event()
        threading.Thread(target=self._watch, args=(ended,), daemon=True, name="lorakit-rescue").start()
        try:
            yield
        except Exception as error:
            if self._engine.rest.done and not is_saved():
                with suppress(Exception):  # A second error, such as a full disk, must not hide the first.
                    self._save(into)
                    if into is None:
                        error.add_note(f"Step {self._engine.rest.done} is saved. resume=True goes on.")
            raise
        finally:
            ended.set()

    def _watch(self, ended: threading.Event) -> None:
        while not ended.wait(_POLL_SECONDS):
            if self._folder.exists():
                with suppress(Exception):  # The rank that waits for this part gives up by itself.
                    self._write_part()

    def _save(self, into: Path | None) -> None:
        engine, folder = self._engine, self._folder
        checkpoint = (into or self._run) / "checkpoints" / f"step-{engine.rest.done:08d}"
        if checkpoint.exists():  # Another rank that raised has saved it already.
            return
        folder.mkdir(exist_ok=True)
        self._write_part()
        try:
            (folder / "assembling").touch(exist_ok=False)
        except (FileExistsError, FileNotFoundError):
            # Returning early would get the rank that assembles interrupted.
            _wait_until(lambda: not folder.exists(), _SECONDS_TO_WRITE)
            if not checkpoint.exists():
                raise
            return
        try:
            for suffix, seconds in (("begun", _SECONDS_TO_BEGIN), ("json", _SECONDS_TO_WRITE)):
                _wait_until(lambda: len(list(folder.glob(f"*.{suffix}"))) == self._ranks, seconds)  # noqa: B023
            groups = self._assemble()
            reshard(engine.model)
            engine.rest.restore(engine)
            write_state(engine, groups, self._run, into)
        finally:
            # The folder is moved first, or a watcher would write its part again while that is deleted.
            with suppress(OSError), tempfile.TemporaryDirectory(prefix=".rescued-", dir=self._run) as trash:
                folder.rename(Path(trash, folder.name))

    def _write_part(self) -> None:
        """Write this rank's shards, and where each lies in its tensor. A rank that can't says so."""
        engine, file = self._engine, self._folder / str(self._rank)
        with suppress(FileExistsError, FileNotFoundError):
            file.with_suffix(".begun").touch(exist_ok=False)
            index: dict[str, Any] = {"step": None}
            try:
                rest = engine.rest
                groups = local_state(engine, self._parameters) | {"random": rest.random_states}
                was_intact, tensors, places = engine.is_intact, {}, {}
                # On a GPU, the main stream may be stuck behind the collective.
                with (
                    torch.cuda.stream(torch.cuda.Stream(self._device))
                    if self._device.type == "cuda"
                    else nullcontext()
                ):
                    for group, members in groups.items():
                        for name, tensor in members.items():
                            shard, key = shards.local_shard(tensor), f"{group}:{name}"
                            if shard.is_first_copy and (
                                self._rank == 0 or shard.is_split or group == "random"
                            ):
                                tensors[key] = local_tensor(tensor).detach().to("cpu", copy=True)
                                places[key] = shard.shape, [(span.start, span.stop) for span in shard.region]
                write_tensors(file.with_suffix(".safetensors"), tensors)
                if was_intact and engine.is_intact and engine.rest is rest:
                    index = {"step": rest.done, "places": places}
            finally:
                write_json(file.with_suffix(".json"), index)

    def _assemble(self) -> Groups:
        groups: Groups = {"buffers": {}, "optimizer": {}}
        for rank in range(self._ranks):
            index = read_json(self._folder / f"{rank}.json")
            if index["step"] != self._engine.rest.done:
                raise RuntimeError(f"rank {rank} no longer has that step")
            for key, part in read_tensors(self._folder / f"{rank}.safetensors").items():
                (group, _, name), (shape, spans) = key.partition(":"), index["places"][key]
                members = groups.setdefault(group, {})
                if name not in members:
                    members[name] = part.new_empty(shape)
                members[name][tuple(slice(*span) for span in spans)] = part
        return groups


def _wait_until(condition: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError
        time.sleep(_POLL_SECONDS / 5)
