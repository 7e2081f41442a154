"""What a run saves: checkpoints, each whole or absent, and snapshots for post-hoc EMA."""

import shutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, count
from numbers import Integral
from pathlib import Path
from typing import Any, Literal

from torch import Tensor, nn

from lorakit.ema.posthoc import PostHoc, PowerAverages, rebuild
from lorakit.errors import CheckpointError, ConfigError, some
from lorakit.files import (
    Draft,
    find_damage,
    read_json,
    read_tensors,
    require_format,
    sync_to_disk,
    write_json,
    write_tensors,
    writing,
)
from lorakit.formats.peft_files import note_outside_reads
from lorakit.formats.peft_format import AdapterFormat, adapter_format
from lorakit.formats.spectra import with_rank
from lorakit.lora.inject import remember_buffers
from lorakit.parallel import process, shards
from lorakit.parallel.model_tensors import reshard, tensors_by_name, trainable
from lorakit.storage import migrations

FORMAT = 1
_MODEL_FILE = "model.safetensors"
#: Names the step of a checkpoint that the next one replaces.
_TEMPORARY = ".temporary.json"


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
            if find_damage(self.path / name, {"sha256": digest}):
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
    patterns = (".draft", _TEMPORARY, ".damaged-step-*", ".rewound-step-*")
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
    """Leave the last `keep` checkpoints, that of the step `spared`, and a temporary one."""
    if keep:
        temporary = _temporary_step(run)
        for old in [each for each in checkpoints(run) if each.step != temporary][:-keep]:
            if old.step != spared:
                _delete(old)


def replace_temporary(run: Path, step: int, *, is_temporary: bool) -> None:
    """Now that `step` is saved, delete an earlier temporary checkpoint, and record whether this is one."""
    earlier, marker = _temporary_step(run), run / "checkpoints" / _TEMPORARY
    with writing(marker):
        if is_temporary:
            write_json(marker, {"step": step})
        else:
            marker.unlink(missing_ok=True)
    for checkpoint in checkpoints(run):
        if checkpoint.step == earlier and checkpoint.step < step:
            _delete(checkpoint)


def set_aside_after(run: Path, step: int, *, reason: Literal["damaged", "rewound"] = "damaged") -> list[Path]:
    """Move the checkpoints beyond `step` out of the way of a run that goes on from there."""
    moved = []
    for checkpoint in reversed(checkpoints(run)):
        if checkpoint.step > step:
            name = f".{reason}-{checkpoint.path.name}"
            names = chain([name], (f"{name}-{number}" for number in count(2)))
            aside = next(path for path in map(checkpoint.path.with_name, names) if not path.exists())
            with writing(aside):
                moved.append(checkpoint.path.rename(aside))
    return moved


def _temporary_step(run: Path) -> int | None:
    marker = run / "checkpoints" / _TEMPORARY
    return read_json(marker)["step"] if marker.exists() else None


def _delete(checkpoint: Checkpoint) -> None:
    """A checkpoint that holds files of the user's stays."""
    if not checkpoint.foreign_files():
        with writing(checkpoint.path):
            # Renamed first, so that a kill never leaves half a checkpoint under a checkpoint's name.
            shutil.rmtree(draft := checkpoint.path.with_name(".draft"), ignore_errors=True)
            shutil.rmtree(checkpoint.path.rename(draft))


def _refuse_newer_format(checkpoint: Checkpoint) -> None:
    try:
        version = checkpoint.manifest().get("lorakit_checkpoint_format", FORMAT)
    except CheckpointError:
        return
    require_format(checkpoint.path, "checkpoint", version, FORMAT)


def is_snapshot_step(step: int, last_step: int, snapshots: int) -> bool:
    return step * snapshots // last_step > (step - 1) * snapshots // last_step


def save_snapshot(run: Path, averages: PowerAverages) -> None:
    tensors, file = averages.snapshot(), run / "snapshots" / f"{averages.steps:08d}.safetensors"
    process.on_first_rank(lambda: write_tensors(file, tensors))


def stored_snapshots(run: Path) -> dict[int, Path]:
    return {int(file.stem): file for file in run.glob("snapshots/[0-9]*.safetensors")}


def drop_snapshots_after(run: Path, updates: int) -> None:
    for taken, file in stored_snapshots(run).items():
        if taken > updates:
            file.unlink()


def rebuilt_average(checkpoint: Checkpoint, sigma_rel: float) -> dict[str, Tensor]:
    """The average of this width at the checkpoint's step."""
    updates = checkpoint.state["average_steps"]
    if updates is None:
        raise ConfigError(
            "this run kept no snapshots to rebuild an average from. Train with ema_snapshots=16."
        )
    earlier = {n: file for n, file in stored_snapshots(checkpoint.run).items() if n < updates}
    if missing := [n for n in checkpoint.state.get("snapshots", ()) if n < updates and n not in earlier]:
        raise CheckpointError(
            f"the snapshots of the updates {some(map(str, missing))} are missing from {checkpoint.run}, and "
            "a post-hoc average would be wrong without them. Restore them, or use other weights."
        )
    readers = {n: partial(read_tensors, file) for n, file in earlier.items()}
    return rebuild({**readers, updates: partial(checkpoint.tensors, "averages")}, sigma_rel)


#: "live", "ema", "start", "base", or a post-hoc average.
Weights = str | PostHoc


@dataclass(frozen=True)
class SavedWeights:
    """One set of a checkpoint's weights: the live ones, or an average."""

    checkpoint: Checkpoint
    which: Weights = "live"
    #: To keep only so many of each update's singular values.
    rank: int | None = None

    def tensors(self) -> dict[str, Tensor]:
        """Whole, by name."""
        form, tensors = self.checkpoint.adapter_format, self._stored()
        return with_rank(form, tensors, self.rank, keep_shapes=True)[1] if form and self.rank else tensors

    def as_adapter(self) -> tuple[AdapterFormat, dict[str, Tensor]]:
        """What an adapter's files hold. This needs no model: the checkpoint knows PEFT's keys."""
        form, tensors = self.checkpoint.adapter_format, self._stored()
        assert form is not None
        form, tensors = migrations.with_norm_statistics(self.checkpoint, form, tensors)
        return with_rank(form, tensors, self.rank) if self.rank else (form, tensors)

    def _stored(self) -> dict[str, Tensor]:
        checkpoint = self.checkpoint
        if isinstance(self.which, PostHoc):
            return checkpoint.weights() | rebuilt_average(checkpoint, self.which.sigma_rel)
        if self.which == "ema" and checkpoint.state["ema_steps"] is None:
            raise ConfigError("this run kept no EMA. Train with ema=0.99, or use weights='live'.")
        return checkpoint.weights(self.which)

    def load_into(self, model: nn.Module, base_digest: str) -> None:
        _require_same_model(model, self.checkpoint, base_digest)
        remember_buffers(model)
        _set_weights(model, self.checkpoint.tensors("buffers") | self.tensors())
        if form := self.checkpoint.adapter_format:
            note_outside_reads(model, form.read_elsewhere)


def _require_same_model(model: nn.Module, checkpoint: Checkpoint, base_digest: str) -> None:
    stored, current = checkpoint.weights(), trainable(model)
    if differing := sorted(current.keys() ^ set(checkpoint.state["trainable"])):
        raise ConfigError(
            f"the adapters have changed since {checkpoint.path}: only one side has {some(differing)}."
        )
    for name, parameter in current.items():
        if parameter.shape != stored[name].shape:
            raise ConfigError(
                f"the adapter's shape has changed: {name} is {tuple(stored[name].shape)} in "
                f"{checkpoint.path} and {tuple(parameter.shape)} now. Use the settings of that run."
            )
    if (form := checkpoint.adapter_format) is not None:
        config = adapter_format(model).config
        for option in ("lora_alpha", "alpha_pattern", "use_rslora"):
            if config[option] != form.config[option]:
                raise ConfigError(
                    f"the scale has changed: {option} is {form.config[option]} in {checkpoint.path} "
                    f"and {config[option]} now. Use the settings of that run."
                )
    if not migrations.is_same_base(checkpoint.state["base"], base_digest):
        raise ConfigError(
            f"the base model has changed: its frozen weights aren't those that {checkpoint.path} was "
            "trained on. Use the model, revision and precision that run.json records, or start a new run."
        )


def _set_weights(model: nn.Module, wholes: Mapping[str, Tensor]) -> None:
    reshard(model)
    current = tensors_by_name(model)
    if unknown := [name for name in wholes if name not in current]:
        raise CheckpointError(f"the model has no place for the checkpoint's {some(unknown)}.")
    for name, whole in wholes.items():
        shards.fill(current[name], whole)
