"""A run's checkpoints on disk: each is whole or absent, and says so. Reading one needs no model."""

import shutil
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from numbers import Integral
from pathlib import Path
from typing import Any, Literal

from torch import Tensor

from lorakit.checkpoint.sealed import Draft, damage
from lorakit.errors import CheckpointError, ConfigError, some
from lorakit.files import (
    read_json,
    read_tensors,
    require_format,
    sync_to_disk,
    write_tensors,
    writing,
)
from lorakit.lora.peft_files import AdapterFormat

FORMAT = 1
_MODEL_FILE = "model.safetensors"


class Checkpoint:
    """One `checkpoints/step-N` folder of a run. Its files are read when they are asked for."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @cached_property
    def state(self) -> dict[str, Any]:
        return read_json(self.path / "state.json")

    @property
    def step(self) -> int:
        return int(self.path.name.removeprefix("step-"))

    @property
    def run(self) -> Path:
        return self.path.parents[1]

    @property
    def adapter_format(self) -> AdapterFormat | None:
        return AdapterFormat(**self.state["adapter"]) if self.state["adapter"] else None

    def manifest(self) -> dict[str, Any]:
        if not (self.path / "COMPLETE").exists():
            raise CheckpointError(f"{self.path} is incomplete: it has no COMPLETE marker.")
        return read_json(self.path / "COMPLETE")

    def check(self) -> None:
        """Raise a CheckpointError that names any file which isn't as it was written."""
        digests = self.manifest().get("sha256")
        if not isinstance(digests, dict) or "state.json" not in digests:
            raise CheckpointError(f"{self.path} is damaged: its COMPLETE marker lists no files.")
        for name, digest in digests.items():
            if damage(self.path / name, {"sha256": digest}):
                raise CheckpointError(f"{self.path} is damaged: {name} is missing, truncated or altered.")

    def foreign_files(self) -> list[str]:
        """What was put into it after it was sealed."""
        with suppress(CheckpointError):
            sealed = {"COMPLETE", *self.manifest().get("sha256", ())}
            names = (
                file.relative_to(self.path).as_posix() for file in self.path.rglob("[!.]*") if file.is_file()
            )
            return sorted(set(names) - sealed)
        return []

    def weights(self, which: str = "live") -> dict[str, Tensor]:
        """What trains, live or averaged, as whole tensors by name."""
        folder, form = self.path / ("ema" if which == "ema" else ""), self.adapter_format
        return form.read(folder) if form else read_tensors(folder / _MODEL_FILE)

    def has(self, group: str) -> bool:
        return (self.path / f"{group}.safetensors").exists()

    def tensors(self, group: str) -> dict[str, Tensor]:
        """One group of the training state: "optimizer", "random", "buffers", "averages" or "task"."""
        return read_tensors(self.path / f"{group}.safetensors")


def write_weights(folder: Path, form: AdapterFormat | None, tensors: dict[str, Tensor]) -> None:
    if form:
        form.write(folder, tensors)
    else:
        write_tensors(folder / _MODEL_FILE, tensors)


def checkpoints(run: Path) -> list[Checkpoint]:
    """Oldest first."""
    folders = (path for path in run.glob("checkpoints/step-*") if path.name.removeprefix("step-").isdigit())
    return sorted(map(Checkpoint, folders), key=lambda checkpoint: checkpoint.step)


def checkpoint_folders(run: Path) -> list[Path]:
    """All that lorakit made under `checkpoints/`. Anything else there is the user's."""
    patterns = (".draft", ".damaged-step-*", ".rewound-step-*")
    hidden = [path for pattern in patterns for path in (run / "checkpoints").glob(pattern)]
    return [checkpoint.path for checkpoint in checkpoints(run)] + hidden


def checkpoint_at(run: Path, step: object) -> Checkpoint:
    """The checkpoint of a step, checked to be whole."""
    saved = {checkpoint.step: checkpoint for checkpoint in checkpoints(run)}
    if isinstance(step, bool) or not isinstance(step, Integral) or int(step) not in saved:
        raise ConfigError(
            f"{run} has no checkpoint of step {step!r}, only of {some(map(str, saved), 12) or 'none'}. "
            "save_every and keep decide which there are."
        )
    checkpoint = saved[int(step)]
    _refuse_newer_format(checkpoint)
    checkpoint.check()
    return checkpoint


def last_good(run: Path) -> tuple[Checkpoint | None, list[str]]:
    """The newest checkpoint that is whole, and what is wrong with each newer one."""
    faults = []
    for checkpoint in reversed(checkpoints(run)):
        _refuse_newer_format(checkpoint)
        try:
            checkpoint.check()
        except CheckpointError as fault:
            faults.append(str(fault))
        else:
            return checkpoint, [f"{fault} Falling back to step {checkpoint.step}." for fault in faults]
    if faults:
        raise CheckpointError(
            f"{' '.join(faults)} No checkpoint is whole: restore a copy, or overwrite the run."
        )
    return None, []


def write_checkpoint(run: Path, step: int, fill: Callable[[Path], None]) -> None:
    """Have `fill` write a draft, seal it, and give it its name."""
    draft = Draft(run / "checkpoints" / ".draft", run / "checkpoints" / f"step-{step:08d}")
    with writing(draft.final):
        draft.begin()
        try:
            fill(draft.path)
            seals = draft.seal(sorted(path for path in draft.path.rglob("*") if path.is_file()))
            digests = {name: seal["sha256"] for name, seal in seals.items()}
            draft.publish("COMPLETE", {"lorakit_checkpoint_format": FORMAT, "sha256": digests})
        finally:
            draft.discard()
        sync_to_disk(run)


def delete_old(run: Path, keep: int | None, *, spared: int | None = None) -> None:
    """Leave the last `keep` checkpoints, that of the step `spared`, and any that hold a user's files."""
    if not keep:
        return
    for old in checkpoints(run)[:-keep]:
        if old.step != spared and not old.foreign_files():
            with writing(old.path):
                # Renamed first, so that a kill never leaves half a checkpoint under a checkpoint's name.
                shutil.rmtree(draft := old.path.with_name(".draft"), ignore_errors=True)
                shutil.rmtree(old.path.rename(draft))


def set_aside_after(run: Path, step: int, *, reason: Literal["damaged", "rewound"] = "damaged") -> list[Path]:
    """Move the checkpoints beyond `step` out of the way of a run that goes on from there."""
    moved = []
    for checkpoint in reversed(checkpoints(run)):
        if checkpoint.step > step:
            aside = checkpoint.path.with_name(f".{reason}-{checkpoint.path.name}")
            with writing(aside):
                shutil.rmtree(aside, ignore_errors=True)
                moved.append(checkpoint.path.rename(aside))
    return moved


def _refuse_newer_format(checkpoint: Checkpoint) -> None:
    try:
        version = checkpoint.manifest().get("lorakit_checkpoint_format", FORMAT)
    except CheckpointError:
        return
    require_format(checkpoint.path, "checkpoint", version, FORMAT)
