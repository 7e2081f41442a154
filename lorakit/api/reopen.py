"""From a run folder back to its experiment, its task, its held-out data and its weights."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from lorakit.api.calls import no_held_out_data
from lorakit.api.preflight import MOST_AUTO_CPU_RANKS
from lorakit.data.data import Data
from lorakit.data.prepare import Prepared, prepare, prepare_held_out
from lorakit.ema.posthoc import PostHoc
from lorakit.engine.evaluation import Best, HeldOut
from lorakit.engine.experiment import Experiment
from lorakit.errors import CheckpointError, ConfigError, DataError, some
from lorakit.models.pretrained import Pretrained
from lorakit.models.tokenizer import model_text
from lorakit.parallel import process
from lorakit.parallel.layout import Layout
from lorakit.ranks.pool import Ranks, already_on_ranks
from lorakit.storage import migrations
from lorakit.storage.checkpoints import SavedWeights, Weights, checkpoint_at, checkpoints, last_good
from lorakit.storage.folder import RunFolder
from lorakit.storage.identity import RunIdentity, Use, texts
from lorakit.storage.settings import flattened, from_plain, is_placeholder
from lorakit.tasks.table import Task

_RUNS_THE_MODEL = ("model", "loss", "metrics", "weights", "data.collate")


def stored_experiment(folder: RunFolder) -> Experiment:
    """The experiment in run.json, unless running its model needs code from the user."""
    settings = _stored_settings(folder, _RUNS_THE_MODEL) | {"optimizer": "adamw"}
    if is_placeholder(settings.get("grade")):  # Evaluations then go without that metric.
        del settings["grade"]
    return from_plain(settings)


def _stored_settings(folder: RunFolder, wanted: tuple[str, ...]) -> dict[str, Any]:
    info = folder.info()
    if "experiment" not in info:
        raise ConfigError("this run was recorded from a loop of your own, so it has views but no model.")
    settings, flat = info["experiment"], flattened(info["experiment"])
    needed = [name for name in flat if name.startswith(wanted) and is_placeholder(flat[name])]
    # Whether to trust a model's code is the reader's decision, not the folder's.
    needed += [name for name in flat if name.endswith("trust_remote_code") and flat[name]]
    if needed:
        raise ConfigError(
            f"this run's {', '.join(needed)} can't come from its folder. "
            f"Reopen it with lk.Run({str(folder.path)!r}, experiment=exp)."
        )
    if migrations.takes_lora_from_adapter(info):  # PEFT's settings may name layers that this model lacks.
        del settings["lora"]
    if revision := info.get("model_revision"):  # The hub's branch may have moved on since.
        model = settings["model"]
        options = {"name": model} if isinstance(model, str) else model
        settings["model"] = options | {"revision": revision}
    return settings


def as_trained(info: Mapping[str, Any], experiment: Experiment) -> Experiment:
    """The experiment with the run's model class, experts and adapter's tokenizer, unless it names others."""
    lora = experiment.lora
    if lora and lora.experts is None and not experiment.adapter and migrations.left_out_experts(info):
        experiment = experiment.replace(lora=replace(lora, experts=False))
    pretrained = experiment.pretrained
    if pretrained is None or "task" not in info:
        return experiment
    brought = ("tokenizer", "add_tokens", "chat_template", "processor_options") if experiment.adapter else ()
    stored = info["experiment"]["model"]
    trained = {name: stored.get(name) for name in brought if isinstance(stored, Mapping)}
    trained["model_class"] = migrations.trained_class(info, pretrained)
    changes = {name: value for name, value in trained.items() if value and not getattr(pretrained, name)}
    return experiment.replace(model=pretrained.changed(**changes)) if changes else experiment


def layout_here(layout: Layout, trained_on: int, ranks: Ranks | None, device: str) -> Layout:
    """The run's layout if there are as many ranks as it `trained_on`, and otherwise FSDP2 on all ranks."""
    if ranks is not None or already_on_ranks():
        size = ranks.size if ranks else process.world_size()
        return (
            layout.resolved(size)
            if size == trained_on
            else replace(layout, replicate=1, shard=size, tensor=1)
        )
    if trained_on <= (torch.cuda.device_count() if device == "cuda" else MOST_AUTO_CPU_RANKS):
        return layout.resolved(trained_on)
    return replace(layout, replicate=1, shard="auto", tensor=1)


def base_and_task(folder: RunFolder, experiment: Experiment | None) -> tuple[Pretrained | None, Task | None]:
    """An adapter can be exported without its base, and then goes without a tokenizer."""
    info = folder.info()
    if is_placeholder(info["experiment"]["model"]) and info["task"]["kind"] == "own":
        return None, None
    try:
        experiment = experiment or from_plain(
            {"model": _stored_settings(folder, ("model",))["model"], "data": ()}
        )
        experiment = as_trained(info, experiment)
        if base := experiment.pretrained:
            model_text(base)  # This raises if the base is gone.
        return base, Task.restore(info["task"], experiment)
    except ConfigError as error:
        print(f"The adapter goes without a tokenizer and stop tokens, since {error}")
        return None, None


def saved_weights(folder: RunFolder, weights: Weights, step: int | None = None) -> SavedWeights | None:
    """These weights at a checkpoint, by default the last, or None for those that training didn't make."""
    if not isinstance(weights, PostHoc) and weights not in ("live", "ema", "start", "base"):
        raise ConfigError(
            f"weights must be 'live', 'ema', 'start', 'base' or lk.PostHoc(...), not {weights!r}."
        )
    if weights in ("start", "base"):
        return None
    if step is not None:
        return SavedWeights(checkpoint_at(folder.path, step), weights)
    checkpoint, notes = last_good(folder.path)
    if checkpoint is None:
        raise CheckpointError(
            f"{folder.path} has no checkpoint (it is {folder.status()[0]}). "
            "lk.train saves one at the end, at a stop or a failure, and by save_every and save_minutes."
        )
    status, last_step = folder.status()[0], folder.log("metrics").last().get("step", 0)
    if status == "running":
        notes.append(f"The run is still going, so this uses its checkpoint of step {checkpoint.step}.")
    elif status == "finished" and checkpoint.step < last_step and not notes:
        notes.append(
            f"The checkpoint of step {last_step} is gone, so this uses that of step {checkpoint.step}."
        )
    for note in notes:
        print(note)
    return SavedWeights(checkpoint, weights)


def best_step(folder: RunFolder) -> int:
    """By the run's `best=`, or else by the least held-out loss, among the steps that are saved."""
    goal, rows = folder.info().get("experiment", {}).get("best") or "min loss", folder.rows("evals")
    best, overall = (
        Best.of(goal, rows, among=steps) for steps in ([c.step for c in checkpoints(folder.path)], None)
    )
    if best.step is None:
        raise ConfigError(
            f"{folder.path} has no checkpoint with an evaluation's {best.metric}. "
            'Train with held-out data, eval_every= and best="min loss".'
        )
    if overall.step != best.step:
        print(f"Step {overall.step} had the best {best.metric}, but isn't saved. This is step {best.step}.")
    return best.step


def identity_with_data(experiment: Experiment, prepared: Prepared) -> RunIdentity:
    held_out = prepared.held_out and prepared.held_out.examples
    return RunIdentity.of(experiment).with_data(prepared.task, prepared.train, held_out)


def check_unchanged(folder: RunFolder, experiment: Experiment, use: Use) -> None:
    """Refuse a base that is no longer the one that trained, and warn of other changes that matter."""
    found = RunIdentity.of(experiment).differences_from(folder.info())
    if refused := texts(found, use, "refuse"):
        raise ConfigError(
            f"the base model has changed since {folder.path} trained: {some(refused)}. Restore its config."
        )
    for text in texts(found, use, "warn"):
        print(f"Since this run trained, {text}.")


def held_out(folder: RunFolder, experiment: Experiment, task: Task) -> HeldOut:
    """The run's own held-out data, read again and checked against what it was."""
    data, info = experiment.data, folder.info()
    if not isinstance(data, Data) or data.eval is None:
        raise no_held_out_data()
    is_split = isinstance(data.eval, float)
    if is_placeholder(data.train if is_split else data.eval):
        raise ConfigError("the held-out data was in memory. Pass it, or reopen with experiment=.")
    earlier = migrations.earlier_task(info)
    found, _ = prepare_held_out(experiment, task, data, earlier)
    identity = RunIdentity.of(experiment).with_data(task, None, found.examples)
    changes = list(identity.data_differences_from(info))
    if is_split and (changes or not migrations.knows_held_out_data(info)):
        prepared = prepare(experiment, data, task, earlier)
        changes += identity.with_data(task, prepared.train, found.examples).data_differences_from(info)
        has_other_rows = any(change.subject == "training data" for change in changes)
        if has_other_rows and not migrations.may_have_same_rows(info, prepared.counts):
            raise DataError(
                f"the data has changed since {folder.path} was trained, so its split may hold out rows "
                "that were trained on. Restore it, or pass other data, as in run.evaluate('test.jsonl')."
            )
    for text in dict.fromkeys(texts(changes, "reopen", "warn")):
        print(f"Since this run trained, {text}.")
    return found
