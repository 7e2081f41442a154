"""A LoRA as PEFT's adapter_config.json, and back."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from lorakit.errors import CheckpointError, ConfigError
from lorakit.files import read_json
from lorakit.lora.config import LoRA, matches
from lorakit.lora.experts import AdaptedParameters, fused_experts
from lorakit.lora.inject import Injection
from lorakit.lora.layers import AdaptedConv1D, LowRank, adapted_layers
from lorakit.lora.names import bare_path, paths_by_bare_name
from lorakit.lora.stored import CONFIG_FILE, read_adapter
from lorakit.parallel.model_tensors import unwrap

_OUR_WORD = {
    "r": "rank",
    "lora_alpha": "alpha",
    "lora_dropout": "dropout",
    "target_modules": "targets",
    "exclude_modules": "exclude",
    "rank_pattern": "rank_pattern",
    "alpha_pattern": "alpha_pattern",
    "use_rslora": "rslora",
    "use_dora": "dora",
    "modules_to_save": "also_train",
}
# Descriptions, and settings that act only together with an option that is refused.
_WITHOUT_EFFECT = {
    "auto_mapping", "base_model_name_or_path", "fan_in_fan_out", "inference_mode", "layers_pattern",
    "megatron_core", "peft_version", "qalora_group_size", "revision", "runtime_config", "task_type",
}  # fmt: skip
# These choose layers, and take a model to be understood.
_FOR_A_MODEL = {"ensure_weight_tying", "layers_to_transform", "target_parameters", "trainable_token_indices"}
# Other initialisations (PiSSA, OLoRA, CorDA, LoftQ...) change the base, so the adapter alone is wrong.
_ACCEPTED = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),
}
_PEFT_TASKS = {"ForSequenceClassification": "SEQ_CLS", "ForCausalLM": "CAUSAL_LM", "LMHeadModel": "CAUSAL_LM"}
#: The first PEFT that lays out experts' adapters as we do.
_EXPERTS_VERSION = (0, 19)


def peft_config(model: nn.Module, injected: Injection) -> dict[str, Any]:
    lora, layers = injected.lora, {bare_path(path): layer for path, layer in adapted_layers(model).items()}
    names = list(paths_by_bare_name(model))
    targets = [name for name, layer in layers.items() if isinstance(layer, LowRank)]
    kind = next(
        kind for kind in type(unwrap(model)).__mro__ if not kind.__name__.startswith(("FSDP", "LoRA"))
    )
    config = {theirs: getattr(lora, ours) for theirs, ours in _OUR_WORD.items() if ours != "exclude"}
    config |= {
        "peft_type": "LORA",
        "task_type": _task_type(model, kind.__name__, injected),
        "base_model_name_or_path": getattr(model, "name_or_path", None) or None,
        "lora_alpha": lora.rank if lora.alpha is None else lora.alpha,
        # Beside fused experts, PEFT takes a short name such as down_proj for theirs.
        "target_modules": targets if fused_experts(model) else _shortest(targets, names),
        "modules_to_save": [bare_path(path) for path in injected.whole] or None,
        "fan_in_fan_out": any(isinstance(layer, AdaptedConv1D) for layer in layers.values()),
        "bias": "none",
        "inference_mode": True,
    }
    if config["task_type"] is None and kind.__module__.startswith("transformers."):
        config["auto_mapping"] = {"base_model_class": kind.__name__, "parent_library": kind.__module__}
    parameters = [
        name + suffix
        for name, layer in layers.items()
        if isinstance(layer, AdaptedParameters)
        for suffix in layer.scales()
    ]
    if parameters:
        config |= {"target_parameters": parameters, "peft_version": "{}.{}.0".format(*_EXPERTS_VERSION)}
    if lora.token_rows:
        config["trainable_token_indices"] = {bare_path(p): list(ids) for p, ids in lora.token_rows.items()}
    if lora.keep_tied:
        config["ensure_weight_tying"] = True
    return config


def _shortest(targets: list[str], names: list[str]) -> list[str] | str:
    """The last parts of the targets' names, or their whole names, or a regex: what selects no other layer."""
    for selector in (sorted({name.rpartition(".")[2] for name in targets}), targets):
        wanted = set(selector)
        if {name for name in names if matches(name, wanted)} == set(targets):
            return selector
    return "|".join(map(re.escape, targets))


def _task_type(model: Any, class_name: str, injected: Injection) -> str | None:
    """PEFT's wrapper for a task passes `input_ids`, so a model that reads sound or images gets none."""
    if getattr(model, "main_input_name", "input_ids") != "input_ids":
        return None
    if class_name.endswith("ForConditionalGeneration") and getattr(model.config, "is_encoder_decoder", False):
        return "SEQ_2_SEQ_LM"
    task = next((task for ending, task in _PEFT_TASKS.items() if class_name.endswith(ending)), None)
    # For a classifier PEFT expects the head in the file.
    return None if task == "SEQ_CLS" and not {"classifier", "score"} & set(injected.whole) else task


def read_lora(folder: Path) -> LoRA:
    """The LoRA that an adapter's folder describes."""
    is_peft = (folder / CONFIG_FILE).exists()
    return lora_of(read_json(folder / CONFIG_FILE) if is_peft else read_adapter(folder).config, folder)


def lora_of(config: Mapping[str, Any], source: object = "the adapter") -> LoRA:
    """An option that lorakit lacks is refused by name."""
    for option, value in config.items():
        unset = value is None or value is False or value in ({}, [])
        known = option in _OUR_WORD or option in _WITHOUT_EFFECT or option in _FOR_A_MODEL
        if not (value in _ACCEPTED[option] if option in _ACCEPTED else known or unset):
            raise ConfigError(
                f"{source} uses PEFT's {option}={value!r}, which lorakit doesn't implement. "
                "Merge that adapter with PEFT, and start from the merged model."
            )
    given = {ours: config[theirs] for theirs, ours in _OUR_WORD.items() if config.get(theirs) is not None}
    given.setdefault("alpha", 8)  # PEFT's default, whatever the rank.
    if config.get("target_parameters"):
        given = {"targets": (), "experts": True} | given
    return LoRA(**given)


def stored_token_rows(model: Any, config: Mapping[str, Any]) -> dict[str, list[int]]:
    """`trainable_token_indices` by the layers' paths. A bare list is for the input embedding."""
    indices = config.get("trainable_token_indices")
    if not indices:
        return {}
    paths = paths_by_bare_name(model)
    if isinstance(indices, list):
        embedding = model.get_input_embeddings() if hasattr(model, "get_input_embeddings") else None
        named = (name for name, path in paths.items() if model.get_submodule(path) is embedding)
        indices = {next(named, "embed_tokens"): indices}
    rows: dict[str, list[int]] = {}
    for wanted, ids in indices.items():
        found = [path for name, path in paths.items() if matches(name, [wanted])]
        if not found or not ids or len(set(ids)) < len(ids) or not all(type(token) is int for token in ids):
            raise CheckpointError(
                f"the adapter's trainable_token_indices for {wanted!r} must be different whole numbers, "
                "for a layer that this model has. Was it made for another model?"
            )
        rows |= dict.fromkeys(found, ids)
    return rows


def swaps_experts_sides(config: Mapping[str, Any]) -> bool:
    version = tuple(map(int, re.findall(r"\d+", str(config.get("peft_version") or ""))[:2]))
    return bool(version) and version < _EXPERTS_VERSION
