"""All that can be checked, fetched and tokenised before any rank is asked to work."""

import math
import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lorakit.data.data import Data
from lorakit.data.prepare import EarlierTask, Prepared, prepare
from lorakit.engine.build import (
    adapted_model,
    load_notes,
    load_options,
    stored_four_bit_kinds,
    stored_weights,
)
from lorakit.engine.experiment import Experiment
from lorakit.errors import ConfigError, some
from lorakit.formats.peft_files import check_adapter
from lorakit.models.loading import TensorMatcher, dry_run
from lorakit.models.pretrained import Pretrained, require_gradients_reach
from lorakit.models.quantize import dense_notes
from lorakit.models.sources import weight_files
from lorakit.parallel import process
from lorakit.parallel.blocks import find_blocks
from lorakit.parallel.layer_weights import packed_weights, require_shardable
from lorakit.parallel.layout import AXES, Layout, require_batch_fits
from lorakit.parallel.tensor import plan_layers, split_share
from lorakit.ranks.pool import already_on_ranks
from lorakit.tasks.table import Task

#: The output rows of tokens that were never a training target got the same updates, so they are parallel.
_SAME_DIRECTION = 0.999
MOST_AUTO_CPU_RANKS = 4


def rank_count(layout: Layout, device: str) -> int:
    """How many ranks to start. With an `"auto"` size: as many as the GPUs, or the first few cores, allow."""
    if already_on_ranks():
        return process.world_size()
    fixed = math.prod(size for axis in AXES if (size := getattr(layout, axis)) != "auto")
    on_gpus = process.choose_device(device, fixed) == "cuda"
    available = torch.cuda.device_count() if on_gpus else min(os.cpu_count() or 1, MOST_AUTO_CPU_RANKS)
    return layout.ranks or max(1, available // fixed) * fixed


def preflight(experiment: Experiment, ranks: int | None = None, earlier: EarlierTask = None) -> Prepared:
    """The experiment's task and examples, or the error that its ranks would have run into."""
    layout = experiment.layout
    replicate, shard, tensor = layout.sizes(
        None if already_on_ranks() else ranks or rank_count(layout, "cpu")
    )
    require_batch_fits(experiment.batch_size, replicate * shard)
    pretrained, prepared = (
        experiment.pretrained,
        prepare(experiment, Data.of(experiment.data), earlier=earlier),
    )
    for name in ("eval_every", "best", "patience"):
        if getattr(experiment, name) and prepared.held_out is None:
            raise ConfigError(f"{name} needs held-out data. Pass lk.Data(..., eval=), or leave {name} out.")
    if experiment.goal and not experiment.eval_every:
        prepared.notes.append("With no eval_every only the last step is evaluated, so that is the best one.")
    if (experiment.samples or experiment.grade) and not (prepared.held_out and prepared.held_out.prompts):
        raise ConfigError(
            "samples and grade answer held-out prompts, so they need lk.Data(..., eval=) with prompt= or "
            "messages=. Leave them out, or use such data."
        )
    if pretrained is not None:  # A user's function may do anything, so it runs only on the ranks.
        prepared.notes.extend(_check_model(experiment, prepared.task, shard, tensor))
    if isinstance(experiment.weight_source, str | Pretrained):
        weight_files(experiment.weight_source)
    return prepared


def _check_model(experiment: Experiment, task: Task, shard: int, tensor: int) -> list[str]:
    """Build the model on meta, and refuse it if it can't be split or loaded. Returns notes for the user."""
    layout, spec = experiment.layout, task.objective.spec
    model = adapted_model(experiment, spec)
    require_gradients_reach(model)
    find_blocks(model, layout.blocks)
    if shard > 1 or layout.cpu_offload:
        require_shardable(model)
    notes = _tensor_notes(model, layout, tensor) if tensor > 1 else []
    if experiment.adapter:
        check_adapter(model, Path(experiment.adapter).expanduser())
    if weights := stored_weights(experiment):
        notes += load_notes(
            experiment, spec, model, dry_run(model, weights, load_options(experiment, spec, model))
        )
    return notes + _four_bit_notes(experiment, model) + _adapter_notes(experiment, task, model)


def _tensor_notes(model: nn.Module, layout: Layout, tensor: int) -> list[str]:
    """A plan that can't work is refused here."""
    share = split_share(model, plan_layers(model, layout.tensor_plan, tensor))
    if share >= 0.5 or layout.tensor_plan:
        return []
    return [
        f"The tensor plan of {type(model).__name__} splits only {share:.0%} of its weights, and each rank of "
        "a tensor group holds all the rest. shard= splits everything."
    ]


def _adapter_notes(experiment: Experiment, task: Task, model: nn.Module) -> list[str]:
    """What can't be learnt with these adapters."""
    if experiment.lora is None:
        return []
    notes = []
    if tokens := _untrained_tokens(experiment, task, model):
        notes.append(
            f"The data teaches {some(tokens)}, but the base's head has an untrained row there, the same as "
            "other tokens', and it is frozen. So no adapter can learn to write it. Train that row with "
            f"lk.Pretrained(..., add_tokens={tokens!r})."
        )
    return notes


def _untrained_tokens(experiment: Experiment, task: Any, model: Any) -> list[str]:
    """The special tokens that carry loss, and whose frozen output rows equal those of another token."""
    trained, weights = task.describe().get("trained_tokens"), stored_weights(experiment)
    if not (trained and weights):
        return []
    head = model.get_output_embeddings()
    if head is None or head.weight.requires_grad or hasattr(head, "lora_A"):
        return []
    tokens = sorted(set(trained) - set(vars(head).get("lora_token_ids", ())))
    matcher = TensorMatcher(model, load_options(experiment, task.objective.spec, model))
    matched = matcher.match(weights)
    stored = next((value for name, value in matched if matcher.targets[name] is head.weight), None)
    if stored is None or not tokens or len(stored.shape) != 2:
        return []
    weight = stored[...]
    rows = _directions(weight[tokens])
    alike: Any = sum((_directions(piece) @ rows.T > _SAME_DIRECTION).sum(0) for piece in weight.split(4096))
    untrained = [token for token, count in zip(tokens, alike, strict=True) if count > 1]
    return task.encoder.text.tokenizer.convert_ids_to_tokens(untrained)


def _directions(rows: Tensor) -> Tensor:
    """Unit vectors. Rows of zeros all get the same one."""
    return torch.nn.functional.normalize(rows.float() + 1e-10, dim=1, eps=1e-30)


def _four_bit_notes(experiment: Experiment, model: nn.Module) -> list[str]:
    """What stays dense although the user asked for 4 bits, or the checkpoint has them."""
    is_stored = bool(stored_four_bit_kinds(experiment))
    if is_stored and experiment.lora is None:
        return [
            "The checkpoint is stored in 4 bits. With lora=None its values are held, and train, as floats."
        ]
    is_asked = experiment.pretrained is not None and experiment.pretrained.quantize is not None
    if (is_stored or is_asked) and not packed_weights(model):
        return [f"No layer of {type(model).__name__} is held in 4 bits.", *dense_notes(model)]
    return dense_notes(model) if is_stored or is_asked else []
