"""From a run folder back to its experiment, its task, its held-out data and its weights."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from lorakit.checkpoint.run_checkpoint import checkpoint_at, checkpoints, last_good
from lorakit.checkpoint.saved_weights import SavedWeights, Weights
from lorakit.data.data import Data
from lorakit.data.fingerprint import examples_fingerprint
from lorakit.data.prepare import eval_examples, prepare
from lorakit.ema.posthoc import PostHoc
from lorakit.errors import CheckpointError, ConfigError, DataError, some
from lorakit.parallel import process
from lorakit.parallel.layout import Layout
from lorakit.ranks.pool import Ranks, already_on_ranks
from lorakit.runs.folder import RunFolder
from lorakit.runs.preflight import MOST_AUTO_CPU_RANKS
from lorakit.runs.provenance import changes_since, data_record, is_same_training_data, provenance
from lorakit.runs.run_info import takes_lora_from_adapter
from lorakit.tasks.table import restore_task
from lorakit.tasks.task import Examples, Task
from lorakit.tasks.tokenizer import model_text
from lorakit.train.best import Best
from lorakit.train.experiment import Experiment
from lorakit.train.settings import flattened, from_plain, is_placeholder
from lorakit.weights.architecture import is_multimodal
from lorakit.weights.pretrained import Pretrained

_RUNS_THE_MODEL = ("model", "loss", "metrics", "weights", "data.collate")


def stored_experiment(folder: RunFolder) -> Experiment:
    """The experiment in run.json, unless running its model would take code."""
    settings = _stored_settings(folder, _RUNS_THE_MODEL) | {"optimizer": "adamw"}
    if is_placeholder(settings.get("grade")):  # Evaluations then go without that metric.
        del settings["grade"]
    return from_plain(Experiment, settings)


def _stored_model(folder: RunFolder) -> Pretrained | None:
    """Only its model, which may be had where the rest would take code."""
    return from_plain(
        Experiment, {"model": _stored_settings(folder, ("model",))["model"], "data": ()}
    ).pretrained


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
    if takes_lora_from_adapter(info):  # PEFT's settings may name layers that this model lacks.
        del settings["lora"]
    if revision := info.get("model_revision"):  # The hub's branch may have moved on since.
        model = settings["model"]
        options = {"name": model} if isinstance(model, str) else model
        settings["model"] = options | {"revision": revision}
    return settings


def with_trained_class(info: Mapping[str, Any], experiment: Experiment) -> Experiment:
    """The experiment with the model class that the run trained, unless it names one itself."""
    pretrained = experiment.pretrained
    if pretrained is None or pretrained.model_class or "task" not in info:
        return experiment
    name = flattened(info["experiment"]).get("model.model_class")
    # The earliest runs built a multimodal checkpoint's language model with the auto class.
    is_earliest_causal = "made_from" not in info and info["task"]["kind"] in ("text", "instruction", "chat")
    if is_earliest_causal and is_multimodal(model_text(pretrained).config):
        name = "AutoModelForCausalLM"
    if name is None:
        return experiment
    return experiment.replace(model=pretrained.changed(model_class=name))


def layout_here(layout: Layout, trained_on: int, ranks: Ranks | None, device: str) -> Layout:
    """The run's layout if there are as many ranks as it `trained_on`, or else shards on those there are."""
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


def stored_task(folder: RunFolder, experiment: Experiment) -> Task:
    return restore_task(
        folder.info()["task"],
        model=experiment.pretrained,
        loss=experiment.loss,
        metrics=experiment.metrics,
        collate=getattr(experiment.data, "collate", None),
    )


def task_for_export(folder: RunFolder, experiment: Experiment | None) -> Task | None:
    """An adapter can be exported with no base at hand, and then goes without its tokenizer."""
    if folder.info()["task"]["kind"] == "own":
        return None
    try:
        return restore_task(
            folder.info()["task"], model=experiment.pretrained if experiment else _stored_model(folder)
        )
    except ConfigError as error:
        print(f"The adapter goes without a tokenizer and stop tokens, since {error}")
        return None


def saved_weights(folder: RunFolder, weights: Weights, step: int | None = None) -> SavedWeights | None:
    """These weights at a checkpoint, by default the last, or None for the base model's."""
    if not isinstance(weights, PostHoc) and weights not in ("live", "ema", "base"):
        raise ConfigError(f"weights must be 'live', 'ema', 'base' or lk.PostHoc(...), not {weights!r}.")
    if weights == "base":
        return None
    if step is not None:
        return SavedWeights(checkpoint_at(folder.path, step), weights)
    checkpoint, notes = last_good(folder.path)
    if checkpoint is None:
        raise CheckpointError(
            f"{folder.path} has no checkpoint (it is {folder.status()[0]}). "
            "lk.train saves one at the end, at a stop, and each save_every steps."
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


def check_unchanged(folder: RunFolder, experiment: Experiment, *, for_base: bool) -> None:
    """Refuse a model that is no longer the one that trained, and say what else may alter a result."""
    changes = changes_since(folder.info(), provenance(experiment))
    if refused := [change.text for change in changes if change.kind == "config"]:
        raise ConfigError(
            f"the base model has changed since {folder.path} trained: {some(refused)}. Restore its config."
        )
    # With trained weights, the ranks compare the base's values themselves.
    for change in changes:
        if change.kind in ("code", "tokenizer") or (for_base and change.kind == "start"):
            print(f"Since this run trained, {change.text}.")


def held_out(folder: RunFolder, experiment: Experiment, task: Task, data: Any) -> Examples:
    """The examples of `data`, or if that is None the run's own held-out ones."""
    if data is None:
        own = experiment.data
        if not isinstance(own, Data) or own.eval is None:
            raise ConfigError("this run has no held-out data. Pass some, as in run.evaluate('test.jsonl').")
        if is_placeholder(own.train if isinstance(own.eval, float) else own.eval):
            raise ConfigError("the held-out data was in memory. Pass it, or reopen with experiment=.")
        examples = eval_examples(task, own)
        _check_held_out(folder, experiment, examples)
        return examples
    notes: list[str] = []
    examples = eval_examples(task, data, notes=notes)
    for note in notes:
        print(note)
    return examples


def _check_held_out(folder: RunFolder, experiment: Experiment, examples: Examples) -> None:
    stored = folder.info()["data"]
    if stored.get("held_out") == examples_fingerprint(examples, experiment.seed).digest:
        return
    is_known = "held_out" in stored  # The earliest runs know only their training data.
    if isinstance(experiment.data.eval, float):
        prepared = prepare(
            experiment.data, model=experiment.pretrained, loss=experiment.loss, seed=experiment.seed
        )
        if not is_same_training_data(stored, data_record(prepared)):
            # Other tokens from as many rows may only mean that lorakit now reads those rows better.
            if is_known or _rows(stored["counts"]) != _rows(prepared.counts):
                raise DataError(
                    f"the data has changed since {folder.path} was trained, so its split may hold out rows "
                    "that were trained on. Restore it, or pass other data, as in run.evaluate('test.jsonl')."
                )
            print("The data's tokens aren't those that this run trained on. Were its rows edited?")
    if is_known:
        print("The held-out examples aren't those that this run was evaluated on while it trained.")


def _rows(counts: Mapping[str, Mapping[str, int]]) -> list[int]:
    return [side["rows"] for side in counts.values()]
