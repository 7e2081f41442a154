"""What run.json says of a run."""

import platform
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

import lorakit
from lorakit.lora.peft_config import read_lora
from lorakit.runs.provenance import data_record, provenance
from lorakit.tasks.task import Prepared
from lorakit.train.experiment import Experiment
from lorakit.train.settings import describe, differences, leaves_lora_to_adapter
from lorakit.weights.sources import weight_files


def run_info(experiment: Experiment, prepared: Prepared, ranks: int, device: str) -> dict[str, Any]:
    """All that is needed to repeat the run."""
    libraries = {name: metadata.version(name) for name in ("torch", "transformers", "safetensors", "numpy")}
    return {
        "experiment": settings_record(experiment),
        "lora_from_adapter": experiment.takes_lora_from_adapter,
        "made_from": provenance(experiment),
        "steps": experiment.last_step(len(prepared.train)),
        "ranks": ranks,
        "device": device,
        "model_revision": _revision(experiment),
        "data": data_record(prepared),
        "task": prepared.task.describe(),
        "notes": prepared.notes,
        "versions": {"lorakit": lorakit.__version__, "python": platform.python_version(), **libraries},
    }


def settings_record(experiment: Experiment) -> dict[str, Any]:
    """The settings that train: with `adapter=` and no `lora=`, those of that adapter."""
    if experiment.adapter and experiment.takes_lora_from_adapter:
        experiment = experiment.replace(lora=read_lora(Path(experiment.adapter).expanduser()))
    return describe(experiment)


def takes_lora_from_adapter(info: Mapping[str, Any]) -> bool:
    """The earliest runs don't say. They took the adapter's settings whenever their own were the default."""
    return info.get("lora_from_adapter", leaves_lora_to_adapter(info["experiment"]))


def changed_settings(before: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, list[Any]]:
    """The `differences` between the settings in a run's info and a `settings_record`."""
    changed = differences(before["experiment"], settings)
    if "lora_from_adapter" not in before and takes_lora_from_adapter(before):  # It doesn't say what trained.
        return {name: values for name, values in changed.items() if not name.startswith("lora.")}
    return changed


def _revision(experiment: Experiment) -> str | None:
    """The commit of a hub model, which names the folder that its files were downloaded to."""
    if experiment.pretrained is None or experiment.weights is not None:
        return None
    folder = weight_files(experiment.pretrained)[0].parent
    return folder.name if folder.parent.name == "snapshots" else None
