"""The adapters that an experiment asks for on its model, and what the user should know about them."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lorakit.errors import ConfigError, some
from lorakit.lora.config import AdapterPlan, matches
from lorakit.lora.experts import fused_experts
from lorakit.lora.names import bare_path
from lorakit.lora.peft_files import described_lora
from lorakit.lora.peft_format import AdapterFormat
from lorakit.tasks.task import Task
from lorakit.tasks.text_task import TextTask
from lorakit.tasks.tokenizer import model_text
from lorakit.train.base_weights import load_terms, new_modules, weight_source
from lorakit.train.experiment import Experiment
from lorakit.weights.account import LoadAccount
from lorakit.weights.architecture import is_multimodal
from lorakit.weights.pretrained import Pretrained
from lorakit.weights.sources import open_source

#: Rows that pretraining never aimed at have all had the same updates, so they point the same way.
_SAME_DIRECTION = 0.999


def adapter_plan(
    experiment: Experiment, task: Task, model: Any, made_for: AdapterFormat | None
) -> AdapterPlan:
    """Its `lora` or its starting adapter's, with the task's new head and the added tokens' rows."""
    assert experiment.lora is not None
    plan = AdapterPlan.of(experiment.lora)
    if experiment.adapter:
        stored = described_lora(model, Path(experiment.adapter).expanduser())
        plan = stored if experiment.takes_lora_from_adapter else replace(plan, token_rows=stored.token_rows)
    if made_for is not None and experiment.pretrained and plan.targets == "all-linear":
        # Which layers that means can differ between releases, and a run keeps those that it trained.
        layers = [name.removesuffix(".lora_A") for name in made_for.keys if name.endswith(".lora_A")]
        if set(layers) <= {path for path, _ in model.named_modules()}:
            plan = replace(plan, targets=layers, whole_names=True)
    plan = replace(plan, also_train=(*plan.also_train, *new_modules(experiment, task, model)))
    if isinstance(task, TextTask) and is_multimodal(model.config):  # Text never reaches its towers.
        decoder = _path_of(model, model.get_decoder())
        plan = replace(plan, within=decoder and f"{decoder}.")
    if (pretrained := experiment.pretrained) and pretrained.add_tokens:
        ids = pretrained.added_token_ids(model_text(pretrained).tokenizer)
        plan = replace(plan, token_rows={**plan.token_rows, **_rows_for(model, plan, ids)})
    return plan


def _rows_for(model: Any, plan: AdapterPlan, ids: list[int]) -> dict[str, list[int]]:
    """A layer that trains whole has those rows already. A tied head follows its embedding."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    is_apart = head is not None and head.weight is not embedding.weight
    layers = [embedding] if head is None else [embedding, head]
    modules = model.named_modules()
    whole = {
        inner for path, m in modules if matches(bare_path(path), plan.also_train) for inner in m.modules()
    }
    if whole.issuperset(layers):
        return {}
    if is_apart and getattr(model.config, "tie_word_embeddings", False):
        raise ConfigError(
            "this model's config ties its head to its embedding while its weights keep them apart, so PEFT "
            "would tie the added tokens' rows. Name both layers in LoRA(also_train=), or drop add_tokens."
        )
    chosen = [layer for layer in layers if layer not in whole] if is_apart else [embedding]
    return {_path_of(model, layer): ids for layer in chosen}


def adapter_notes(experiment: Experiment, task: Task, model: nn.Module) -> list[str]:
    """What can't be learnt with these adapters."""
    if experiment.lora is None:
        return []
    notes = []
    owners = [name.rpartition(".")[0] for name in fused_experts(model)]
    trains = (any(p.requires_grad for p in model.get_submodule(path).parameters()) for path in owners)
    if owners and not any(trains):
        notes.append(
            "This model's experts aren't adapted: they are fused tensors, not linear layers. "
            "LoRA(experts=True) adapts them too."
        )
    if tokens := _untrained_tokens(experiment, task, model):
        notes.append(
            f"The data teaches {some(tokens)}, but the base's head has an untrained row there, the same as "
            "other tokens', and it is frozen. So no adapter can learn to write it. Train that row with "
            f"lk.Pretrained(..., add_tokens={tokens!r})."
        )
    return notes


def _untrained_tokens(experiment: Experiment, task: Any, model: Any) -> list[str]:
    """The special tokens that carry loss, and whose frozen rows the head can't tell from another's."""
    source = weight_source(experiment)
    if not getattr(task, "trained_tokens", None) or not isinstance(source, str | Pretrained | Mapping):
        return []
    head = model.get_output_embeddings()
    if head is None or head.weight.requires_grad or hasattr(head, "lora_A"):
        return []
    tokens = sorted(set(task.trained_tokens) - set(vars(head).get("lora_token_ids", ())))
    account = LoadAccount(model, load_terms(experiment, task, model))
    matched = account.match(open_source(source))  # type: ignore[arg-type]
    stored = next((value for name, value in matched if account.targets[name] is head.weight), None)
    if stored is None or not tokens or len(stored.shape) != 2:
        return []
    weight = stored[...]
    rows = _directions(weight[tokens])
    alike: Any = sum((_directions(piece) @ rows.T > _SAME_DIRECTION).sum(0) for piece in weight.split(4096))
    untrained = [token for token, count in zip(tokens, alike, strict=True) if count > 1]
    return task.text.tokenizer.convert_ids_to_tokens(untrained)


def _directions(rows: Tensor) -> Tensor:
    """Unit vectors. Rows of zeros all get the same one."""
    return torch.nn.functional.normalize(rows.float() + 1e-10, dim=1, eps=1e-30)


def _path_of(model: nn.Module, layer: nn.Module) -> str:
    return next(path for path, module in model.named_modules() if module is layer)
