"""Holding a run's folder while it trains, so that a start that fails leaves things as they were."""

import platform
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import lorakit
from lorakit.checkpoint.run_checkpoint import Checkpoint
from lorakit.data.prepare import Prepared
from lorakit.errors import CheckpointError
from lorakit.files import writing
from lorakit.runs.folder import RunFolder
from lorakit.runs.resume import resume_point
from lorakit.train.experiment import Experiment
from lorakit.train.settings import describe
from lorakit.weights.sources import weight_files


def new_folder() -> Path:
    """A new folder under runs/, named so that runs sort by when they began."""
    stamp, attempt = time.strftime("%Y-%m-%d-%H%M%S"), 1
    while True:
        path = Path("runs", stamp if attempt == 1 else f"{stamp}-{attempt}").absolute()
        with writing(path), suppress(FileExistsError):
            path.mkdir(parents=True)
            return path
        if not path.exists():
            raise CheckpointError(f"can't make {path}: {path.parent} is a file. Pass out=.")
        attempt += 1


def run_info(experiment: Experiment, prepared: Prepared, ranks: int, device: str) -> dict[str, Any]:
    """What run.json says of a run: all that is needed to repeat it."""
    libraries = {name: metadata.version(name) for name in ("torch", "transformers", "safetensors", "numpy")}
    return {
        "experiment": describe(experiment),
        "steps": experiment.last_step(len(prepared.train)),
        "ranks": ranks,
        "device": device,
        "model_revision": _revision(experiment),
        "data": {"fingerprint": prepared.fingerprint, "counts": prepared.counts},
        "task": prepared.task.describe(),
        "notes": prepared.notes,
        "versions": {"lorakit": lorakit.__version__, "python": platform.python_version(), **libraries},
    }


def _revision(experiment: Experiment) -> str | None:
    """The commit of a hub model, which names the folder that its files were downloaded to."""
    if experiment.pretrained is None or experiment.weights is not None:
        return None
    folder = weight_files(experiment.pretrained)[0].parent
    return folder.name if folder.parent.name == "snapshots" else None


@contextmanager
def writing_run(
    folder: RunFolder, info: dict[str, Any], *, resume: bool, overwrite: bool
) -> Iterator[tuple[Checkpoint | None, list[str]]]:
    """Claim the folder, and yield the checkpoint to start from and what to tell the user."""
    folder.check_writable(resume=resume, overwrite=overwrite)
    existed = folder.holds_run()
    info_before, status_before = (folder.info(), folder.status()) if existed else ({}, ("", ""))
    claimed, done = False, 0
    try:
        with folder.claim(resume=resume or overwrite):
            claimed = True
            start = None
            notes: list[str] = []
            if existed and overwrite:
                folder.set_aside()
            elif existed:
                done = -1  # Nothing of this attempt is in the logs yet.
                start, notes = resume_point(folder, info)
                folder.keep_logs_aside()
                folder.rewind(done := start.step if start else 0)
            folder.update_info(**info)
            yield start, [*info["notes"], *notes]
    except BaseException:
        if claimed and (done < 0 or not any(row["step"] > done for row in folder.rows("metrics"))):
            with suppress(CheckpointError):
                if not existed:
                    folder.remove()
                else:
                    folder.bring_back()
                    folder.update_info(**info_before)
                    folder.set_status(*status_before)
        raise
    finally:
        if claimed:
            folder.drop_aside()
