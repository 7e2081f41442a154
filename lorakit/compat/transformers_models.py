"""What transformers keeps to itself about a model. Nothing is replaced.

A model's tensor plan, its initialiser, its attention function and the weights that it wants in fp32 are
documented for those who write models, but have private names, and no public reader. These stay for as long as
that is so.
"""

import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn


def own_tensor_plan(model: nn.Module) -> Mapping[str, str] | None:
    return getattr(model, "_tp_plan", None)


def kept_in_fp32(model: nn.Module, dtype: torch.dtype, *, strict: bool = True) -> set[Tensor]:
    """The parameters that `from_pretrained` leaves in fp32 when it is asked for `dtype`.

    transformers has one list for fp16, and a `strict` one for bf16 too. diffusers has one list for both.
    """
    kept: set[Tensor] = set()
    if dtype.itemsize >= 4:
        return kept
    for module in model.modules():
        words = list(getattr(module, "_keep_in_fp32_modules", None) or ())
        if not hasattr(module, "base_model_prefix"):
            patterns = [rf"(^|\.){re.escape(word)}(\.|$)" for word in words]
        else:
            words = words if dtype == torch.float16 else []
            if strict:
                words += getattr(module, "_keep_in_fp32_modules_strict", None) or ()
            patterns = [word.replace("*", ".*") for word in words]
        if patterns:
            named = module.named_parameters(remove_duplicate=False)
            kept.update(tensor for name, tensor in named if re.search("|".join(patterns), name))
    return kept


def auto_class_builds(auto_class: str, config: Any) -> bool:
    """Whether transformers, or the model's own code, has a class for this config under that auto class."""
    import transformers

    own_classes = getattr(config, "auto_map", None) or ()
    table = getattr(getattr(transformers, auto_class), "_model_mapping", None)
    return table is None or type(config) in table or auto_class in own_classes


def from_config_in_fp32(kind: Any, config: Any) -> nn.Module:
    """What an auto class's `from_config` does once it has picked `kind`."""
    return kind._from_config(config, dtype=torch.float32)


def attention_name(config: Any) -> str | None:
    return config._attn_implementation


def set_attention_name(config: Any, name: str) -> None:
    config._attn_implementation = name


def is_cache(value: object) -> bool:
    """Whether it is a key-value cache. Asking by module spares other models the import of transformers."""
    return type(value).__module__ == "transformers.cache_utils"


def cache_keyword(model: nn.Module) -> str:
    """What this release calls the key-value cache, in arguments and in outputs."""
    return "cache" if "cache" in inspect.signature(type(model).forward).parameters else "past_key_values"


def own_initialisers(module: nn.Module) -> list[Callable[[], object]]:
    """The methods that give a module its first values. torch's attention and a few others hide theirs."""
    reset = getattr(module, "reset_parameters", getattr(module, "_reset_parameters", None))
    return [method for method in (reset, _init_weights(module, arguments=0)) if method is not None]


def member_initialiser(module: nn.Module) -> Callable[[nn.Module], object] | None:
    """The method with which a transformers model gives one of its modules first values."""
    return _init_weights(module, arguments=1)


def _init_weights(module: nn.Module, arguments: int) -> Any:
    method = getattr(module, "_init_weights", None)
    return method if callable(method) and len(inspect.signature(method).parameters) == arguments else None
