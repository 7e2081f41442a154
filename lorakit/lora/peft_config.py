"""A LoRA as PEFT's adapter_config.json, and back."""

from pathlib import Path
from typing import Any

from torch import nn

from lorakit.errors import ConfigError
from lorakit.files import read_json
from lorakit.lora.config import LoRA, matches
from lorakit.lora.inject import Injection
from lorakit.lora.layers import AdaptedConv1D, adapted_layers

CONFIG_FILE = "adapter_config.json"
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
# Other initialisations (PiSSA, OLoRA, CorDA, LoftQ...) change the base, so the adapter alone is wrong.
_ACCEPTED = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),
}
_PEFT_TASKS = {"ForSequenceClassification": "SEQ_CLS", "ForCausalLM": "CAUSAL_LM", "LMHeadModel": "CAUSAL_LM"}


def peft_config(model: nn.Module, injected: Injection) -> dict[str, Any]:
    lora, layers = injected.lora, adapted_layers(model)
    short = sorted({name.rpartition(".")[2] for name in layers})
    selects_the_same = {name for name, _ in model.named_modules() if matches(name, short)} == set(layers)
    config = {theirs: getattr(lora, ours) for theirs, ours in _OUR_WORD.items() if ours != "exclude"}
    return config | {
        "peft_type": "LORA",
        "task_type": _task_type(model, injected),
        "base_model_name_or_path": getattr(model, "name_or_path", None) or None,
        "lora_alpha": lora.rank if lora.alpha is None else lora.alpha,
        "target_modules": short if selects_the_same else list(layers),
        "modules_to_save": injected.whole or None,
        "fan_in_fan_out": any(isinstance(layer, AdaptedConv1D) for layer in layers.values()),
        "bias": "none",
        "inference_mode": True,
    }


def _task_type(model: nn.Module, injected: Injection) -> str | None:
    name = type(model).__name__
    if name.endswith("ForConditionalGeneration") and getattr(model.config, "is_encoder_decoder", False):
        return "SEQ_2_SEQ_LM"
    task = next((task for ending, task in _PEFT_TASKS.items() if name.endswith(ending)), None)
    # For a classifier PEFT expects the head in the file.
    return None if task == "SEQ_CLS" and not {"classifier", "score"} & set(injected.whole) else task


def read_lora(folder: Path) -> LoRA:
    """The LoRA that a PEFT folder describes. An option that lorakit lacks is refused by name."""
    config = read_json(folder / CONFIG_FILE)
    for option, value in config.items():
        unset = value is None or value is False or value in ({}, [])
        known = option in _OUR_WORD or option in _WITHOUT_EFFECT or option == "layers_to_transform"
        if not (value in _ACCEPTED[option] if option in _ACCEPTED else known or unset):
            raise ConfigError(
                f"{folder} uses PEFT's {option}={value!r}, which lorakit doesn't implement. "
                "Merge that adapter with PEFT, and start from the merged model."
            )
    given = {ours: config[theirs] for theirs, ours in _OUR_WORD.items() if config.get(theirs) is not None}
    given.setdefault("alpha", 8)  # PEFT's default, whatever the rank.
    return LoRA(**given)
