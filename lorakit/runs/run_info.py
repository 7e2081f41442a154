"""What run.json says of a run."""

import platform
from importlib import metadata
from typing import Any

import lorakit
from lorakit.tasks.task import Prepared
from lorakit.train.experiment import Experiment
from lorakit.train.settings import describe
from lorakit.weights.sources import weight_files


def run_info(experiment: Experiment, prepared: Prepared, ranks: int, device: str) -> dict[str, Any]:
    """All that is needed to repeat the run."""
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
