"""Whether a run may go on with these settings, and from where."""

from collections.abc import Mapping
from typing import Any

from lorakit.checkpoint.run_checkpoint import Checkpoint, last_good
from lorakit.errors import ConfigError
from lorakit.runs.folder import RunFolder
from lorakit.train.settings import differences, is_placeholder

# What the stored state depends on. The ranks compare the base weights themselves.
_FIXED = ("lora", "model.config", "batch_size", "seed", "shuffle", "optimizer")
_FREE = ("lora.dropout", "lora.seed")
_WORTH_A_NOTE = ("lr", "weight_decay", "warmup", "schedule", "max_grad_norm", "ema", "lora.dropout")


def resume_point(folder: RunFolder, info: Mapping[str, Any]) -> tuple[Checkpoint | None, list[str]]:
    """The checkpoint from which to go on with the run that `info` describes, and what to tell the user."""
    stored = folder.info()
    if "experiment" not in stored and folder.rows("metrics"):
        raise ConfigError(f"{folder.path} was recorded from a loop of your own, so train can't resume it.")
    checkpoint, notes = last_good(folder.path)
    if checkpoint is None:
        return None, ["The run has no checkpoint yet, so it starts again from step 1."]
    changes = {
        name: f"{name} was {before!r} and is now {now!r}"
        for name, (before, now) in sorted(differences(stored["experiment"], info["experiment"]).items())
        if _without_digest(before) != _without_digest(now)
    }
    now = info["experiment"]
    refused = [text for name, text in changes.items() if name.startswith(_FIXED) and name not in _FREE]
    if stored["data"]["fingerprint"] != info["data"]["fingerprint"]:
        reasons = [text for name, text in changes.items() if name.startswith(("data", "model"))]
        refused.append(f"the training data has changed ({'; '.join(reasons) or 'its rows differ'})")
    if now["ema_snapshots"] and checkpoint.state["average_steps"] is None:
        refused.append("ema_snapshots has to be on from the first step")
    if info["steps"] < checkpoint.step:
        refused.append(f"it has done {checkpoint.step} steps, more than the {info['steps']} asked for")
    if refused:
        raise ConfigError(f"can't resume {folder.path}: {'; '.join(refused)}. Undo that, or start a new run.")
    notes.append(f"Resuming after step {checkpoint.step} of {info['steps']}.")
    notes += [f"{changes[name]}." for name in _WORTH_A_NOTE if name in changes]
    if now["schedule"] != "constant" and info["steps"] != checkpoint.state["scheduler"]["steps"]:
        notes.append(f"The {now['schedule']} schedule is recomputed for {info['steps']} steps.")
    return checkpoint, notes


def _without_digest(setting: Any) -> Any:
    # A function's digest changes with Python's version, which is no reason to refuse a resume.
    return setting.partition(" #")[0].rstrip(">") if is_placeholder(setting) else setting
