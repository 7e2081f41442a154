"""All that can be checked, fetched and tokenised before any rank is asked to work."""

import math
import os
from dataclasses import replace
from itertools import zip_longest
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
from lorakit.formats.peft_format import read_adapter
from lorakit.models.loading import TensorMatcher, dry_run
from lorakit.models.pipelines import PipelineParts
from lorakit.models.pretrained import ModelFiles, Pretrained, require_gradients_reach
from lorakit.models.processor import options_saved_in
from lorakit.models.quantize import dense_notes
from lorakit.models.sources import weight_files
from lorakit.models.tokenizer import model_text
from lorakit.parallel import process
from lorakit.parallel.blocks import find_blocks
from lorakit.parallel.layer_weights import packed_weights
from lorakit.parallel.layout import AXES, Layout, require_batch_fits
from lorakit.parallel.tensor import plan_layers, split_share
from lorakit.ranks.pool import already_on_ranks
from lorakit.tasks.table import Task
from lorakit.tasks.text.prompts import lacks_answers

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


def with_adapters_tokenizer(experiment: Experiment) -> Experiment:
    """The experiment with the template, tokens and processor that its starting adapter was saved with.

    What the user names wins. Where possible they become plain settings, so the run doesn't need those files.
    """
    base, folder = experiment.pretrained, Path(experiment.adapter or "").expanduser()
    if not (base and experiment.adapter):
        return experiment
    if not base.processor_options and (options := options_saved_in(folder, base)):
        base = base.changed(processor_options=options)
        experiment = experiment.replace(model=base)
    has_tokenizer = any((folder / name).is_file() for name in ("tokenizer.json", "tokenizer.model"))
    if not has_tokenizer or base.tokenizer:
        return experiment
    saved, text = base.changed(tokenizer=folder, add_tokens=None, chat_template=None), model_text(base)
    theirs, model = model_text(saved).tokenizer, base
    if not base.add_tokens:
        has_rows = read_adapter(folder).config.get("trainable_token_indices")
        known = text.tokenizer.get_vocab()
        added = sorted((id_, token) for token, id_ in theirs.get_added_vocab().items() if token not in known)
        size = text.vocabulary_size or math.inf
        model = base.changed(add_tokens=[token for id_, token in added if has_rows or id_ >= size])
        ours = model_text(model).tokenizer
        if (ours.get_vocab(), ours.eos_token) != (theirs.get_vocab(), theirs.eos_token):
            model = model.changed(tokenizer=folder)
    template = theirs.chat_template
    if base.chat_template is None and template and template != model_text(model).tokenizer.chat_template:
        is_one = isinstance(template, str)
        model = model.changed(chat_template=template) if is_one else model.changed(tokenizer=folder)
    return experiment if model == base else experiment.replace(model=model)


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
        has_use = prepared.held_out is not None or (name == "eval_every" and experiment.listed_samples)
        if getattr(experiment, name) and not has_use:
            raise ConfigError(f"{name} needs held-out data. Pass lk.Data(..., eval=), or leave {name} out.")
    if experiment.patience and not experiment.eval_every:
        raise ConfigError(
            "patience counts evaluations, and only the last step has one. Pass eval_every= too."
        )
    if experiment.goal and not experiment.eval_every:
        prepared.notes.append("With no eval_every only the last step is evaluated, so that is the best one.")
    if (experiment.held_out_samples or experiment.grade) and not (
        prepared.held_out and prepared.held_out.prompts
    ):
        raise ConfigError(
            "samples and grade answer held-out prompts, so they need lk.Data(..., eval=) with prompt= or "
            "messages=. Leave them out, or use such data."
        )
    if lacks_answers(prepared.task.objective) and (
        experiment.grade == "exact" or (experiment.goal or "").endswith(" loss")
    ):
        raise ConfigError(
            "prompt= alone has no answers to compare with, and no held-out loss. "
            'Pass grade=fn(answer, row), and best="max grade" to pick a step by it.'
        )
    if experiment.listed_samples and getattr(prepared.task.encoder, "answers", None) != "generate":
        raise ConfigError("samples are answers to prompts, which this task doesn't give. Leave them out.")
    if pretrained is not None:  # A user's function may do anything, so it runs only on the ranks.
        model = adapted_model(experiment, prepared.task.objective.spec)
        prepared.notes.extend(_check_model(experiment, prepared.task, model, tensor))
        prepared = _with_untrained_tokens(experiment, prepared, model)
    download_for_ranks(experiment, prepared.task)
    return prepared


def download_for_ranks(experiment: Experiment, task: Task) -> None:
    """Download all that the ranks will read, since they may lack the token, and would each ask the hub."""
    if isinstance(experiment.weight_source, str | Pretrained):
        weight_files(experiment.weight_source)
    if base := experiment.pretrained:
        for source in (base, base.tokenizer_source):
            ModelFiles(source).folder()
        if "pipeline" in task.describe():
            parts = PipelineParts(base)
            parts.download(["scheduler", *parts.vae, *parts.text])


def _check_model(experiment: Experiment, task: Task, model: nn.Module, tensor: int) -> list[str]:
    """Refuse the model, which is on meta, if it can't be split or loaded. Returns notes for the user."""
    layout, spec = experiment.layout, task.objective.spec
    require_gradients_reach(model)
    find_blocks(model, layout.blocks)
    notes = _tensor_notes(model, layout, tensor) if tensor > 1 else []
    if experiment.adapter:
        notes += check_adapter(model, Path(experiment.adapter).expanduser())
    if weights := stored_weights(experiment):
        notes += load_notes(
            experiment, spec, model, dry_run(model, weights, load_options(experiment, spec, model))
        )
    return notes + _four_bit_notes(experiment, model)


def _tensor_notes(model: nn.Module, layout: Layout, tensor: int) -> list[str]:
    """A plan that can't work is refused here."""
    share = split_share(model, plan_layers(model, layout.tensor_plan, tensor))
    if share >= 0.5 or layout.tensor_plan:
        return []
    return [
        f"The tensor plan of {type(model).__name__} splits only {share:.0%} of its weights, and each rank of "
        "a tensor group holds all the rest. shard= splits everything."
    ]


def _with_untrained_tokens(experiment: Experiment, prepared: Prepared, model: nn.Module) -> Prepared:
    """No adapter can learn to write a token whose frozen row is the same as another's, so that row trains."""
    description = prepared.task.describe()
    if description.get("untrained_tokens", ()) is not None:  # A stored run keeps the rows that it has.
        return prepared
    ids = _untrained_tokens(experiment, prepared.task, model)
    task: Any = Task.restore(description | {"untrained_tokens": ids}, experiment)
    if ids:
        tokens = some(task.encoder.text.tokenizer.convert_ids_to_tokens(ids))
        if experiment.adapter and read_adapter(Path(experiment.adapter).expanduser()).config.get(
            "trainable_token_indices"
        ):
            raise ConfigError(
                f"the data teaches {tokens}, which the base never trained, and the starting adapter has rows "
                "for other tokens only. Merge that adapter, and start from the merged model."
            )
        adapted_model(experiment, task.objective.spec)  # It refuses rows in a layer that is also adapted.
        prepared.notes.append(
            f"The base never trained {tokens}, so its rows train and are saved with the adapter."
        )
    return replace(prepared, task=task)


def _untrained_tokens(experiment: Experiment, task: Task, model: Any) -> list[int]:
    """The special tokens that carry loss, and whose frozen output rows equal those of another token."""
    trained, weights = task.describe().get("trained_tokens"), stored_weights(experiment)
    if not (trained and weights):
        return []
    head = model.get_output_embeddings()
    if head is None or head.weight.requires_grad or hasattr(head, "lora_A"):
        return []
    brought = read_adapter(Path(experiment.adapter).expanduser()).tensors if experiment.adapter else {}
    if any(tensor.shape == head.weight.shape for tensor in brought.values()):  # It replaces the base's head.
        return []
    tokens = sorted(set(trained) - set(vars(head).get("lora_token_ids", ())))
    matcher = TensorMatcher(model, load_options(experiment, task.objective.spec, model))
    matched = matcher.match(weights)
    stored = next((value for name, value in matched if matcher.targets[name] is head.weight), None)
    if stored is None or not tokens or len(stored.shape) != 2:
        return []
    weight = stored[...]
    rows = _directions(weight[[token for token in tokens if token < len(weight)]])
    alike: Any = sum((_directions(piece) @ rows.T > _SAME_DIRECTION).sum(0) for piece in weight.split(4096))
    # The tokens beyond the checkpoint's last row are left over, and have no trained row at all.
    return [token for token, count in zip_longest(tokens, alike.tolist()) if count != 1]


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
