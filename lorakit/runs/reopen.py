"""From a run folder back to its experiment, its task and its model."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lorakit.checkpoint.run_checkpoint import Checkpoint, last_good
from lorakit.checkpoint.saved_weights import Trained, Weights, trained_tensors
from lorakit.data.data import Data
from lorakit.data.prepare import eval_examples, restore_task
from lorakit.ema.posthoc import PostHoc
from lorakit.errors import CheckpointError, ConfigError
from lorakit.files import write_tensors, writing
from lorakit.lora.merge import merge
from lorakit.lora.peft_files import adapter_format
from lorakit.parallel import process
from lorakit.parallel.layout import Layout
from lorakit.parallel.randomness import own_random_state
from lorakit.ranks.pool import Ranks, already_on_ranks
from lorakit.ranks.warm import warm_ranks
from lorakit.runs.folder import RunFolder, flattened
from lorakit.runs.preflight import for_ranks, rank_count
from lorakit.tasks.task import Examples, Task
from lorakit.tasks.text_task import TextTask
from lorakit.train.build import base_fingerprint, build_model, trainable, weight_source
from lorakit.train.experiment import Experiment
from lorakit.train.settings import from_plain, is_placeholder
from lorakit.weights.pretrained import Pretrained
from lorakit.weights.sources import weight_files

_RUNS_THE_MODEL = ("model", "loss", "metrics", "weights", "data.collate")


class Reopened:
    def __init__(
        self, folder: RunFolder, experiment: Experiment | None, ranks: Ranks | None, device: str | None
    ) -> None:
        self._folder, self._given, self._ranks, self._device = folder, experiment, ranks, device

    def ranks(self) -> Ranks:
        if self._ranks is not None and not self._ranks.closed:
            return self._ranks
        return warm_ranks(rank_count(self._experiment().layout, self._device_type()), self._device_type())

    def trained(self, weights: Weights) -> Trained:
        experiment, checkpoint = self._experiment(), self._checkpoint(weights)
        if checkpoint is not None:  # "auto" may have meant another precision where it trained.
            experiment = experiment.replace(precision=checkpoint.state["precision"])
        task = restore_task(
            self._folder.info()["task"],
            model=experiment.pretrained,
            loss=experiment.loss,
            metrics=experiment.metrics,
            collate=getattr(experiment.data, "collate", None),
        )
        return Trained(for_ranks(experiment), task, self._folder.path, checkpoint, weights)

    def held_out(self, task: Task, data: Any) -> Examples:
        own = self._experiment().data
        if data is None:
            if not isinstance(own, Data) or own.eval is None:
                raise ConfigError(
                    "this run has no held-out data. Pass some, as in run.evaluate('test.jsonl')."
                )
            if is_placeholder(own.train if isinstance(own.eval, float) else own.eval):
                raise ConfigError("the held-out data was in memory. Pass it, or reopen with experiment=.")
            return eval_examples(task, own)
        notes: list[str] = []
        examples = eval_examples(task, data, notes=notes)
        for note in notes:
            print(note)
        return examples

    def parameters(self, weights: Weights) -> dict[str, Tensor]:
        checkpoint = self._checkpoint(weights)
        if checkpoint is None:
            return {name: p.detach().cpu() for name, p in trainable(self.model(weights)).items()}
        tensors = trained_tensors(self._folder.path, checkpoint, weights)
        return {name: tensors[name].clone() for name in checkpoint.state["trainable"]}

    def model(self, weights: Weights) -> nn.Module:
        trained = self.trained(weights)
        experiment = trained.experiment
        with own_random_state(experiment.seed):
            model = build_model(experiment, trained.task, parallel=False, untrained=weights == "base")
        trained.load_into(model, base_fingerprint(model))
        return model.eval()

    def export(self, folder: Path, weights: Weights, merged: bool) -> Path:
        checkpoint = self._checkpoint(weights)
        form = checkpoint.adapter_format if checkpoint else None
        if checkpoint and form and not merged:  # This needs no model.
            tensors = trained_tensors(self._folder.path, checkpoint, weights)
            process.on_first_rank(lambda: form.write(folder, tensors))
            return folder
        model, has_adapters = self.model(weights), self._experiment().lora is not None
        if has_adapters and not merged:
            process.on_first_rank(lambda: adapter_format(model).write(folder, model.state_dict()))
        else:
            whole = merge(model) if has_adapters else model
            process.on_first_rank(lambda: self._write_model(whole, folder, self.trained(weights).task))
        return folder

    def _write_model(self, model: Any, folder: Path, task: Task) -> None:
        source = weight_source(self._experiment())
        base_files = weight_files(source) if isinstance(source, str | Pretrained) else []
        if any(file.parent.resolve() == folder.resolve() for file in base_files):
            raise ConfigError(
                f"{folder} holds the base model, which the run needs. Export to another folder."
            )
        if (folder / "adapter_config.json").exists():
            raise ConfigError(
                f"{folder} holds an adapter, which would be loaded on top. Pick another folder."
            )
        if not hasattr(model, "save_pretrained"):
            tensors = {name: tensor.cpu().clone() for name, tensor in model.state_dict().items()}
            write_tensors(folder / "model.safetensors", tensors)
            return
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            model.save_pretrained(folder)
            if isinstance(task, TextTask):
                task.text.tokenizer.save_pretrained(folder)

    def _checkpoint(self, weights: Weights) -> Checkpoint | None:
        if not isinstance(weights, PostHoc) and weights not in ("live", "ema", "base"):
            raise ConfigError(f"weights must be 'live', 'ema', 'base' or lk.PostHoc(...), not {weights!r}.")
        if weights == "base":
            return None
        checkpoint, notes = last_good(self._folder.path)
        if checkpoint is None:
            raise CheckpointError(
                f"{self._folder.path} has no checkpoint (it is {self._folder.status()[0]}). "
                "lk.train saves one at the end, at a stop, and each save_every steps."
            )
        for note in notes:
            print(note)
        return checkpoint

    def _experiment(self) -> Experiment:
        if self._given is not None:
            return self._given
        info = self._folder.info()
        if "experiment" not in info:
            raise ConfigError("this run was recorded from a loop of your own, so it has views but no model.")
        settings, flat = info["experiment"], flattened(info["experiment"])
        needed = [n for n, value in flat.items() if n.startswith(_RUNS_THE_MODEL) and is_placeholder(value)]
        # Whether to trust a model's code is the reader's decision, not the folder's.
        if needed := needed + [name for name in flat if name.endswith("trust_remote_code") and flat[name]]:
            raise ConfigError(
                f"this run's {', '.join(needed)} can't come from its folder. "
                f"Reopen it with lk.Run({str(self._folder.path)!r}, experiment=exp)."
            )
        if revision := info.get("model_revision"):  # The hub's branch may have moved on since.
            model = settings["model"]
            options = {"name": model} if isinstance(model, str) else model
            settings["model"] = options | {"revision": revision}
        experiment = from_plain(settings | {"optimizer": "adamw"})
        return experiment.replace(layout=self._layout_here(experiment.layout, info["ranks"]))

    def _layout_here(self, layout: Layout, ranks: int) -> Layout:
        """The run's layout if this machine has the ranks for it, or else shards on those that it has."""
        if self._ranks is not None or already_on_ranks():
            room = exactly = self._ranks.size if self._ranks else process.world_size()
        else:
            room, exactly = torch.cuda.device_count() if self._device_type() == "cuda" else 4, 0
        if ranks == exactly or (ranks <= room and not exactly):
            return layout.resolved(ranks)
        return replace(layout, replicate=1, shard=exactly or "auto", tensor=1)

    def _device_type(self) -> str:
        return self._device or (self._folder.info()["device"] if torch.cuda.is_available() else "cpu")
