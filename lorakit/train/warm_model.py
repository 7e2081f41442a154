"""The one model that warm ranks keep between jobs, so that the next needn't read its base again."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import nn

from lorakit.compat.cpu_matmul import widened_matmuls
from lorakit.parallel import process, shards
from lorakit.parallel.state import reshard
from lorakit.tasks.task import Task
from lorakit.train.build import base_fingerprint, build_model, frozen, precision_of
from lorakit.train.experiment import Experiment
from lorakit.weights.sources import weight_files


@dataclass
class WarmModel:
    model: nn.Module
    fingerprint: str
    #: What decides the frozen weights and their slices, and what decides the rest of the model.
    base_key: Any
    shape_key: Any
    #: Which trained weights it holds, where that is known.
    holds: Any = None


_kept: WarmModel | None = None


@contextmanager
def warm_model(
    experiment: Experiment, task: Task, *, fresh: bool, untrained: bool = False, holding: Any = None
) -> Iterator[WarmModel]:
    """The experiment's model. A `fresh` one has its first weights, unless it is `holding` the wanted ones."""
    global _kept
    # A job that fails leaves its model in an unknown state, so it is kept only on success.
    warm, _kept = _kept, None
    base_key = _base_key(experiment)
    shape_key = (experiment.lora, experiment.layout, task.describe(), dist.group.WORLD)
    same_base = warm is not None and base_key is not None and warm.base_key == base_key
    same_model = same_base and warm is not None and warm.shape_key == shape_key
    usable = (
        same_model and warm is not None and (not fresh or (holding is not None and warm.holds == holding))
    )
    if not all(process.gather(usable)) or warm is None:
        base = {name: shards.local(p) for name, p in frozen(warm.model).items()} if warm and same_base else {}
        if warm is not None:
            warm = None
            gc.collect()  # Hooks tie a model into cycles, and two bases may not fit.
        model = build_model(experiment, task, untrained=untrained, base=base)
        task.attach(model)
        warm = WarmModel(model, base_fingerprint(model), base_key, shape_key)
    with widened_matmuls(precision_of(experiment)):
        yield warm
    reshard(warm.model)
    warm.model.zero_grad()
    _kept = warm if base_key is not None else None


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
