"""From a run folder back to its experiment, its task, its held-out data and its weights."""

from dataclasses import replace
from typing import Any

import torch

from lorakit.checkpoint.run_checkpoint import last_good
from lorakit.checkpoint.saved_weights import SavedWeights, Weights
from lorakit.data.data import Data
from lorakit.data.prepare import eval_examples
from lorakit.ema.posthoc import PostHoc
from lorakit.errors import CheckpointError, ConfigError
from lorakit.parallel import process
from lorakit.parallel.layout import Layout
from lorakit.ranks.pool import Ranks, already_on_ranks
from lorakit.runs.folder import RunFolder
from lorakit.runs.preflight import MOST_AUTO_CPU_RANKS
from lorakit.tasks.table import restore_task
from lorakit.tasks.task import Examples, Task
from lorakit.train.experiment import Experiment
from lorakit.train.settings import flattened, from_plain, is_placeholder

_RUNS_THE_MODEL = ("model", "loss", "metrics", "weights", "data.collate")


def stored_experiment(folder: RunFolder) -> Experiment:
    """The experiment in run.json, unless running its model would take code."""
    info = folder.info()
    if "experiment" not in info:
        raise ConfigError("this run was recorded from a loop of your own, so it has views but no model.")
    settings, flat = info["experiment"], flattened(info["experiment"])
    needed = [name for name in flat if name.startswith(_RUNS_THE_MODEL) and is_placeholder(flat[name])]
    # Whether to trust a model's code is the reader's decision, not the folder's.
    needed += [name for name in flat if name.endswith("trust_remote_code") and flat[name]]
    if needed:
        raise ConfigError(
            f"this run's {', '.join(needed)} can't come from its folder. "
            f"Reopen it with lk.Run({str(folder.path)!r}, experiment=exp)."
        )
    if revision := info.get("model_revision"):  # The hub's branch may have moved on since.
        model = settings["model"]
        options = {"name": model} if isinstance(model, str) else model
        settings["model"] = options | {"revision": revision}
    return from_plain(Experiment, settings | {"optimizer": "adamw"})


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


def saved_weights(folder: RunFolder, weights: Weights) -> SavedWeights | None:
    """These weights at the last checkpoint, or None for the base model's."""
    if not isinstance(weights, PostHoc) and weights not in ("live", "ema", "base"):
        raise ConfigError(f"weights must be 'live', 'ema', 'base' or lk.PostHoc(...), not {weights!r}.")
    if weights == "base":
        return None
    checkpoint, notes = last_good(folder.path)
    if checkpoint is None:
        raise CheckpointError(
            f"{folder.path} has no checkpoint (it is {folder.status()[0]}). "
            "lk.train saves one at the end, at a stop, and each save_every steps."
        )
    for note in notes:
        print(note)
    return SavedWeights(checkpoint, weights)


def held_out(experiment: Experiment, task: Task, data: Any) -> Examples:
    """The examples of `data`, or if that is None the run's own held-out ones."""
    if data is None:
        own = experiment.data
        if not isinstance(own, Data) or own.eval is None:
            raise ConfigError("this run has no held-out data. Pass some, as in run.evaluate('test.jsonl').")
        if is_placeholder(own.train if isinstance(own.eval, float) else own.eval):
            raise ConfigError("the held-out data was in memory. Pass it, or reopen with experiment=.")
        return eval_examples(task, own)
    notes: list[str] = []
    examples = eval_examples(task, data, notes=notes)
    for note in notes:
        print(note)
    return examples
