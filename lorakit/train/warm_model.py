"""The one model that warm ranks keep between jobs, so that the next needn't read its base again."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import nn

from lorakit.checkpoint.run_checkpoint import Checkpoint
from lorakit.checkpoint.saved_weights import SavedWeights
from lorakit.compat.cpu_matmul import fp32_matmuls
from lorakit.compat.tensors import local_tensor
from lorakit.parallel import process
from lorakit.parallel.model_tensors import frozen, reshard
from lorakit.parallel.spare_memory import drop_spares, spares
from lorakit.tasks.task import Task
from lorakit.tasks.text_task import TextTask
from lorakit.train.base_digest import base_digest
from lorakit.train.build import build_model, precision_of
from lorakit.train.experiment import Experiment
from lorakit.weights.sources import weight_files


@dataclass
class WarmModel:
    """A built model, and what it was built from.

    A job takes the kept one. If `model_key` is the same, it only loads other weights, unless the model
    `holds` them already. Otherwise it builds anew, with the old frozen tensors if `base_key` is the same.
    Between jobs it is a spare, which is dropped when other work needs the GPU.
    """

    model: nn.Module
    base_digest: str
    #: What decides the frozen weights and their slices, and what decides the rest of the model.
    base_key: Any
    model_key: Any
    #: Which weights it holds, where that is known.
    holds: Any = None


@contextmanager
def warm_model(
    experiment: Experiment,
    task: Task,
    weights: SavedWeights | Literal["first", "base"] = "first",
    resuming: Checkpoint | None = None,
) -> Iterator[WarmModel]:
    """The experiment's model with saved weights, with its `"first"` ones, or as the `"base"` alone."""
    wanted = _identity(weights, experiment)
    base_key = _base_key(experiment)
    model_key = (experiment.lora, experiment.layout, task.describe(), dist.group.WORLD)
    # A job that fails leaves its model in an unknown state, so it is kept only on success.
    if "model" in spares and (base_key is None or spares["model"].base_key != base_key):
        drop_spares()  # Two bases may not fit.
    warm: WarmModel | None = spares.pop("model", None)
    usable = False
    if warm is not None and warm.model_key == model_key:
        usable = isinstance(weights, SavedWeights) or (weights == "base" and warm.holds == wanted)
    if not all(process.all_gather(usable)) or warm is None:
        base = {}
        if warm is not None:
            base, warm = {name: local_tensor(tensor) for name, tensor in frozen(warm.model).items()}, None
            gc.collect()  # Hooks tie a model into cycles.
        checkpoint = weights.checkpoint if isinstance(weights, SavedWeights) else resuming
        made_for = checkpoint.adapter_format if checkpoint else None
        model = build_model(experiment, task, untrained=weights == "base", base=base, made_for=made_for)
        task.attach(model)
        warm = WarmModel(model, base_digest(model), base_key, model_key)
    if isinstance(weights, SavedWeights) and warm.holds != wanted:
        weights.load_into(warm.model, warm.base_digest)
    warm.holds = wanted
    task.begin(warm.model, experiment)
    with chosen_kernels(experiment, task):
        yield warm
    reshard(warm.model)
    warm.model.zero_grad()
    if base_key is not None:
        spares["model"] = warm


@contextmanager
def chosen_kernels(experiment: Experiment, task: Task) -> Iterator[None]:
    """cuDNN's attention builds a plan for each new length, which with text is nearly every step."""
    uses_cudnn = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(uses_cudnn and not isinstance(task, TextTask))
    try:
        with fp32_matmuls(precision_of(experiment), process.device()):
            yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(uses_cudnn)


def _identity(weights: SavedWeights | str, experiment: Experiment) -> Any:
    if isinstance(weights, SavedWeights):
        return weights.checkpoint.manifest(), weights.which
    return ("base", experiment.seed) if weights == "base" else None  # The first weights are about to train.


def _base_key(experiment: Experiment) -> Any:
    source = experiment.pretrained
    if source is None or experiment.weights is not None:
        return None
    files = [*weight_files(source), Path(source.name, "config.json")]
    if experiment.adapter:  # It may bring base weights of its own, such as a changed embedding.
        files += Path(experiment.adapter).expanduser().glob("adapter_*")
    stamps = [
        (file.resolve(), file.stat().st_mtime_ns, file.stat().st_size) for file in files if file.exists()
    ]
    layout = experiment.layout.resolved()
    slicing = (layout.shard, layout.tensor, layout.tensor_plan, layout.cpu_offload)
    return source, stamps, precision_of(experiment), slicing
