"""All that can be checked, fetched and tokenised before any rank is asked to work."""

import copy
import math
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from lorakit.data.prepare import prepare, questions
from lorakit.engine.build import (
    adapted_model,
    adapter_notes,
    four_bit_notes,
    load_notes,
    load_terms,
    weight_source,
)
from lorakit.engine.experiment import Experiment
from lorakit.engine.objective import Prepared, Task
from lorakit.errors import ConfigError
from lorakit.formats.peft_files import check_adapter
from lorakit.models.pretrained import Pretrained, require_gradients_reach
from lorakit.models.sources import open_source, weight_files
from lorakit.models.streaming import rehearse
from lorakit.parallel import process
from lorakit.parallel.blocks import find_blocks
from lorakit.parallel.layer_weights import require_shardable
from lorakit.parallel.layout import AXES, Layout, require_batch_fits
from lorakit.parallel.tensor import plan_layers, split_share
from lorakit.ranks.pool import already_on_ranks

MOST_AUTO_CPU_RANKS = 4


def rank_count(layout: Layout, device: str) -> int:
    """How many ranks to start. With an `"auto"` size: as many as the GPUs, or the first few cores, allow."""
    if already_on_ranks():
        return process.world_size()
    fixed = math.prod(size for axis in AXES if (size := getattr(layout, axis)) != "auto")
    on_gpus = process.choose_device(device, fixed) == "cuda"
    available = torch.cuda.device_count() if on_gpus else min(os.cpu_count() or 1, MOST_AUTO_CPU_RANKS)
    return layout.ranks or max(1, available // fixed) * fixed


def preflight(experiment: Experiment, ranks: int | None = None) -> Prepared:
    """The experiment's task and examples, or the error that its ranks would have run into."""
    layout = experiment.layout
    replicate, shard, tensor = layout.sizes(
        None if already_on_ranks() else ranks or rank_count(layout, "cpu")
    )
    require_batch_fits(experiment.batch_size, replicate * shard)
    pretrained = experiment.pretrained
    prepared = prepare(
        experiment.data,
        model=pretrained,
        loss=experiment.loss,
        metrics=experiment.metrics,
        seed=experiment.seed,
    )
    for name in ("eval_every", "best", "patience"):
        if getattr(experiment, name) and prepared.eval is None:
            raise ConfigError(f"{name} needs held-out data. Pass lk.Data(..., eval=), or leave {name} out.")
    if experiment.goal and not experiment.eval_every:
        prepared.notes.append("With no eval_every only the last step is evaluated, so that is the best one.")
    prepared = replace(prepared, questions=questions(experiment, prepared.task, prepared.eval))
    if pretrained is not None:  # A user's function may do anything, so it runs only on the ranks.
        model = adapted_model(experiment, prepared.task)
        require_gradients_reach(model)
        find_blocks(model, layout.blocks)
        if shard > 1 or layout.cpu_offload:
            require_shardable(model)
        notes = _tensor_notes(model, layout, tensor) if tensor > 1 else []
        if experiment.adapter:
            check_adapter(model, Path(experiment.adapter).expanduser())
        notes += [*_model_notes(experiment, prepared.task, model), *four_bit_notes(experiment, model)]
        notes += adapter_notes(experiment, prepared.task, model)
        prepared = replace(prepared, notes=[*prepared.notes, *notes])
    source = weight_source(experiment)
    if isinstance(source, str | Pretrained):
        weight_files(source)
    return prepared


def _tensor_notes(model: nn.Module, layout: Layout, tensor: int) -> list[str]:
    """A plan that can't work is refused here."""
    share = split_share(model, plan_layers(model, layout.tensor_plan, tensor))
    if share >= 0.5 or layout.tensor_plan:
        return []
    return [
        f"The tensor plan of {type(model).__name__} splits only {share:.0%} of its weights, and each rank of "
        "a tensor group holds all the rest. shard= splits everything."
    ]


def _model_notes(experiment: Experiment, task: Task, model: nn.Module) -> list[str]:
    """What the user should know about the model. A load that can't work is refused here."""
    source = weight_source(experiment)
    if not isinstance(source, str | Pretrained | Mapping):  # An iterator can be read only once.
        return []
    report = rehearse(model, open_source(source), load_terms(experiment, task, model))  # type: ignore[arg-type]
    return load_notes(experiment, task, model, report)


def for_ranks(experiment: Experiment) -> Experiment:
    """The experiment without its data, which the ranks get prepared."""
    light = copy.copy(experiment)
    vars(light)["data"] = ()
    return light
