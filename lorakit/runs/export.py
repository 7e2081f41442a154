"""A run's weights as one whole model, and as files that other programs load."""

from pathlib import Path
from typing import Any

from torch import nn

from lorakit.checkpoint.saved_weights import SavedWeights
from lorakit.errors import ConfigError
from lorakit.files import write_tensors, writing
from lorakit.lora.merge import merge
from lorakit.lora.peft_files import adapter_format
from lorakit.parallel import process
from lorakit.parallel.randomness import own_random_state
from lorakit.tasks.task import Task
from lorakit.tasks.text_task import TextTask
from lorakit.train.base_digest import base_digest
from lorakit.train.build import build_model, weight_source
from lorakit.train.experiment import Experiment
from lorakit.weights.pretrained import Pretrained
from lorakit.weights.sources import weight_files


def whole_model(experiment: Experiment, task: Task, saved: SavedWeights | None) -> nn.Module:
    """The model in this process, with the `saved` weights or as the base."""
    with own_random_state(experiment.seed):
        model = build_model(experiment, task, parallel=False, untrained=saved is None)
    if saved is not None:
        saved.load_into(model, base_digest(model))
    return model.eval()


def export_adapter(saved: SavedWeights, folder: Path) -> None:
    """This needs no model: the checkpoint knows PEFT's keys."""
    form, tensors = saved.checkpoint.adapter_format, saved.tensors()
    assert form is not None
    process.on_first_rank(lambda: form.write(folder, tensors))


def export_model(
    experiment: Experiment, task: Task, saved: SavedWeights | None, folder: Path, merged: bool
) -> None:
    model = whole_model(experiment, task, saved)
    if experiment.lora is not None and not merged:
        process.on_first_rank(lambda: adapter_format(model).write(folder, model.state_dict()))
        return
    if experiment.lora is not None:
        merge(model)
    process.on_first_rank(lambda: _write_model(model, experiment, task, folder))


def _write_model(model: Any, experiment: Experiment, task: Task, folder: Path) -> None:
    source = weight_source(experiment)
    base_files = weight_files(source) if isinstance(source, str | Pretrained) else []
    if any(file.parent.resolve() == folder.resolve() for file in base_files):
        raise ConfigError(f"{folder} holds the base model, which the run needs. Export to another folder.")
    if (folder / "adapter_config.json").exists():
        raise ConfigError(f"{folder} holds an adapter, which would be loaded on top. Pick another folder.")
    if not hasattr(model, "save_pretrained"):
        tensors = {name: tensor.cpu().clone() for name, tensor in model.state_dict().items()}
        write_tensors(folder / "model.safetensors", tensors)
        return
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        model.save_pretrained(folder)
        if isinstance(task, TextTask):
            task.text.tokenizer.save_pretrained(folder)
