"""Whether a run may go on with these settings, and from where."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from lorakit.checkpoint.run_checkpoint import Checkpoint, last_good
from lorakit.errors import CheckpointError, ConfigError
from lorakit.runs.folder import RunFolder
from lorakit.runs.provenance import changes_since, is_same_held_out_data, is_same_training_data
from lorakit.runs.run_info import changed_settings
from lorakit.train.settings import is_placeholder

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
