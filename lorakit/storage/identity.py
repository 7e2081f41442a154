"""What a run was made from beside its settings, and what has changed in that since.

What run.json says of a run.

Whether a run may go on with these settings, and from where.
"""

import json
import platform
from collections.abc import Iterable, Iterator, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any, Literal, NamedTuple

import lorakit
from lorakit.engine.build import weight_source
from lorakit.engine.experiment import Experiment
from lorakit.engine.objective import Prepared
from lorakit.errors import CheckpointError, ConfigError
from lorakit.files import StrPath, known_sha256
from lorakit.formats.peft_format import read_lora
from lorakit.models.pretrained import Pretrained
from lorakit.models.sources import weight_files
from lorakit.models.tokenizer import model_text
from lorakit.storage.checkpoints import Checkpoint, last_good
from lorakit.storage.digests import code_digests
from lorakit.storage.folder import RunFolder
from lorakit.storage.settings import (
    describe,
    differences,
    function_name,
    is_placeholder,
    leaves_lora_to_adapter,
)

_TOKENIZER_FILES = ("*token*", "chat_template*", "vocab*", "merges*", "*.model")
_WITHOUT_EFFECT = ("transformers_version", "_name_or_path", "dtype", "torch_dtype", "use_cache")


class Change(NamedTuple):
    #: "config" is the base's. "start" is where its weights and a starting adapter came from.
    kind: Literal["config", "start", "tokenizer", "code", "optimizer"]
    text: str


def provenance(experiment: Experiment) -> dict[str, Any]:
    """The "made_from" entry of run.json. The ranks add a digest of the frozen weights to each checkpoint."""
    functions = {
        name: getattr(experiment, name) for name in ("model", "loss", "metrics", "optimizer", "grade")
    }
    functions["collate"] = getattr(experiment.data, "collate", None)
    pretrained = experiment.pretrained
    return {
        "code": {
            name: {"name": _name(value), "digests": code_digests(value)}
            for name, value in functions.items()
            if callable(value) or isinstance(value, Mapping)
        },
        "config": _config(pretrained) if pretrained else {},
        "tokenizer": _hashes(pretrained.tokenizer or pretrained.name, _TOKENIZER_FILES) if pretrained else {},
        "weights": _weights(weight_source(experiment)),
        "adapter": _hashes(experiment.adapter, ["adapter_*"]) if experiment.adapter else {},
    }


def changes_since(info: Mapping[str, Any], now: Mapping[str, Any]) -> list[Change]:
    """How a `provenance` differs from that in a run's `info`. The earliest runs have none to compare with."""
    before = info.get("made_from")
    if before is None:
        return []
    changes = list(_code_changes(before["code"], now["code"]))
    # Another release of transformers may spell the same config otherwise, so then it is only worth a word.
    is_comparable = info["versions"]["transformers"] == metadata.version("transformers")
    for name, (was, value) in differences(before["config"], now["config"]).items():
        if not name.endswith(_WITHOUT_EFFECT) and (is_comparable or None not in (was, value)):
            text = f"the base's {name} was {was!r:.60} and is now {value!r:.60}"
            changes.append(Change("config" if is_comparable else "code", text))
    if before["tokenizer"] and now["tokenizer"] and before["tokenizer"] != now["tokenizer"]:
        changes.append(Change("tokenizer", "the tokenizer's files have changed"))
    if before["weights"] != now["weights"]:
        changes.append(Change("start", "the base's weights were written anew, or come from elsewhere"))
    if before["adapter"] != now["adapter"]:
        changes.append(Change("start", "the starting adapter has changed"))
    return changes


def data_record(prepared: Prepared) -> dict[str, Any]:
    """The "data" entry of run.json. The earliest runs have only "fingerprint", of a sample of rows."""
    return {
        "fingerprint": prepared.sampled_fingerprint,
        "all_rows": prepared.fingerprint,
        "held_out": prepared.eval_fingerprint,
        "counts": prepared.counts,
    }


def is_same_training_data(before: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
    key = "all_rows" if "all_rows" in before else "fingerprint"
    return before[key] == now[key]


def is_same_held_out_data(before: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
    return before.get("held_out", now["held_out"]) == now["held_out"]


def _code_changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> Iterator[Change]:
    for setting in dict.fromkeys([*before, *now]):
        was, value = (side.get(setting, {"name": "lorakit's own", "digests": {}}) for side in (before, now))
        edited = [name for name, digest in value["digests"].items() if was["digests"].get(name) != digest]
        if was["name"] != value["name"]:
            text = f"{setting} was {was['name']} and is now {value['name']}"
        elif "" in edited:
            text = f"{setting} was edited"
        elif edited:
            text = f"{setting} reads {', '.join(edited)}, which changed"
        else:
            continue
        yield Change("optimizer" if setting == "optimizer" else "code", text)


def _name(value: Any) -> str:
    return ", ".join(value) if isinstance(value, Mapping) else function_name(value).partition(" #")[0]


def _config(pretrained: Pretrained) -> dict[str, Any]:
    config = model_text(pretrained).config
    return json.loads(config.to_json_string()) if hasattr(config, "to_json_string") else {}


def _weights(source: Any) -> Any:
    """Hashing a base's files would take long, so they count by their sizes and times, or their hub commit."""
    if not isinstance(source, str | Pretrained):
        return code_digests(source)[""] if isinstance(source, Mapping) else None
    files = weight_files(source)
    if files[0].parent.parent.name == "snapshots":
        return files[0].parent.name
    return {file.name: [file.stat().st_size, file.stat().st_mtime_ns] for file in files}


def _hashes(folder: StrPath, patterns: Iterable[str]) -> dict[str, str]:
    files = (file for pattern in patterns for file in Path(folder).expanduser().glob(pattern))
    return {file.name: known_sha256(file) for file in files if file.is_file()}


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


# What the stored state depends on. The ranks compare the base weights themselves.
_FIXED = (
    "lora",
    "model.config",
    "model.add_tokens",
    "model.quantize",
    "batch_size",
    "seed",
    "shuffle",
    "optimizer",
)
_FREE = ("lora.dropout", "lora.seed")
_WORTH_A_NOTE = (
    "lr",
    "weight_decay",
    "warmup",
    "schedule",
    "max_grad_norm",
    "ema",
    "lora.dropout",
    "precision",
    "beta",
    "best",
    "patience",
)
_READ_OTHERWISE = (
    "can't resume {run}: the training data has changed. Either its rows were edited, or they give other "
    "tokens than under the lorakit that made the run, which dropped tools, system columns, reasoning and "
    "weights of 0, wrote the day's date, doubled special tokens, left some answers with no stop token, and "
    "took a ClassLabel's numbers for its names. To go on from what it has learnt, call "
    "lk.Run({run!r}).export('adapter'), and train exp.replace(adapter='adapter') into a new folder."
)


class ResumePoint(NamedTuple):
    checkpoint: Checkpoint | None
    #: The step that the run is to end at.
    last_step: int
    #: What to tell the user.
    notes: list[str]
    #: Whether a new `lr` takes the place of a rate that a `Trainer` was holding.
    drops_held_rate: bool = False

    @property
    def step(self) -> int:
        return self.checkpoint.step if self.checkpoint else 0


def resume_point(folder: RunFolder, info: Mapping[str, Any], *, may_pass_end: bool = False) -> ResumePoint:
    """From where to go on with the run in `folder`, as the one that `info` describes."""
    stored = folder.info()
    if "experiment" not in stored and folder.rows("metrics"):
        raise ConfigError(f"{folder.path} was recorded from a loop of your own, so train can't resume it.")
    checkpoint, notes = last_good(folder.path)
    if checkpoint is None:
        if folder.status()[0] == "finished":
            raise CheckpointError(
                f"{folder.path} finished, but its checkpoints are gone. Restore them, or pass overwrite=True."
            )
        return ResumePoint(
            None, info["steps"], ["The run has no checkpoint yet, so it starts again from step 1."]
        )
    changes = {
        name: f"{name} was {before!r} and is now {now!r}"
        for name, (before, now) in sorted(changed_settings(stored, info["experiment"]).items())
        if _without_digest(before) != _without_digest(now)
    }
    last_step = info["steps"] if changes.keys() & {"steps", "epochs"} else stored["steps"]
    others = changes_since(stored, info["made_from"])
    refused = [text for name, text in changes.items() if name.startswith(_FIXED) and name not in _FREE]
    refused = refused or [change.text for change in others if change.kind == "config"]
    if not is_same_training_data(stored["data"], info["data"]):
        reasons = [text for name, text in changes.items() if name.startswith(("data", "model"))]
        if not reasons and _may_be_read_otherwise(stored, info):
            raise ConfigError(_READ_OTHERWISE.format(run=str(folder.path)))
        refused.append(f"the training data has changed ({'; '.join(reasons) or 'its rows differ'})")
    if info["experiment"]["ema_snapshots"] and checkpoint.state["average_steps"] is None:
        refused.append("ema_snapshots has to be on from the first step")
    if info["task"]["kind"] == "preference" and any("starting adapter" in change.text for change in others):
        refused.append("the starting adapter has changed, and it is the reference")
    has_goal = info["experiment"].get("best") or info["experiment"].get("patience")
    if has_goal and not is_same_held_out_data(stored["data"], info["data"]):
        refused.append("the held-out data has changed, so best and patience can't compare evaluations")
    if last_step < checkpoint.step and not may_pass_end:
        refused.append(f"it has done {checkpoint.step} steps, more than the {last_step} asked for")
    if refused:
        raise ConfigError(f"can't resume {folder.path}: {'; '.join(refused)}. Undo that, or start a new run.")

    notes.append(f"Resuming after step {checkpoint.step} of {last_step}.")
    notes += [f"{text}." for name, text in changes.items() if name in _WORTH_A_NOTE or "lr_scales" in name]
    notes += [f"Since the run began, {change.text}." for change in others if change.kind != "start"]
    if not is_same_held_out_data(stored["data"], info["data"]):
        notes.append("The held-out data has changed, so later evaluations don't compare with earlier ones.")
    if (logged := sum(step <= checkpoint.step for step in folder.log("metrics").steps())) < checkpoint.step:
        notes.append(
            f"The metrics of {checkpoint.step - logged} earlier steps are missing from {folder.records}."
        )
    schedule = info["experiment"]["schedule"]
    if schedule != "constant" and last_step != checkpoint.state["scheduler"]["steps"]:
        notes.append(f"The {schedule} schedule is recomputed for {last_step} steps.")
    if (held := checkpoint.state["scheduler"].get("held_rate")) is not None and "lr" not in changes:
        notes.append(f"The learning rate stays at the {held:g} that a Trainer set. Another lr= replaces it.")
    return ResumePoint(checkpoint, last_step, notes, drops_held_rate="lr" in changes)


def _may_be_read_otherwise(stored: Mapping[str, Any], info: Mapping[str, Any]) -> bool:
    """Whether the first release made this run, from as many rows of text as there are now."""
    rows = [side["data"]["counts"]["train"]["rows"] for side in (stored, info)]
    return "made_from" not in stored and stored["task"]["kind"] != "own" and rows[0] == rows[1]


def _without_digest(setting: Any) -> Any:
    # A function's digest changes with Python's version, which is no reason to refuse a resume.
    return setting.partition(" #")[0].rstrip(">") if is_placeholder(setting) else setting
