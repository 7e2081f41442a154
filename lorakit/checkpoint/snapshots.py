"""A run's snapshots for post-hoc EMA, each named for the number of updates behind it."""

import warnings
from functools import partial
from pathlib import Path

from torch import Tensor

from lorakit.checkpoint.run_checkpoint import Checkpoint
from lorakit.ema.posthoc import PowerAverages, rebuild
from lorakit.errors import ConfigError, some
from lorakit.files import read_tensors, write_tensors
from lorakit.parallel import process


def is_snapshot_step(step: int, last_step: int, snapshots: int) -> bool:
    return step * snapshots // last_step > (step - 1) * snapshots // last_step


def save_snapshot(run: Path, averages: PowerAverages) -> None:
    tensors, file = averages.snapshot(), run / "snapshots" / f"{averages.steps:08d}.safetensors"
    process.on_first_rank(lambda: write_tensors(file, tensors))


def stored_snapshots(run: Path) -> dict[int, Path]:
    return {int(file.stem): file for file in run.glob("snapshots/[0-9]*.safetensors")}


def drop_snapshots_after(run: Path, updates: int) -> None:
    for count, file in stored_snapshots(run).items():
        if count > updates:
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
        warnings.warn(
            f"The snapshots of the updates {some(map(str, missing))} are missing from {checkpoint.run}, "
            "so this average is rebuilt less exactly.",
            stacklevel=2,
        )
    readers = {n: partial(read_tensors, file) for n, file in earlier.items()}
    return rebuild({**readers, updates: partial(checkpoint.tensors, "averages")}, sigma_rel)
