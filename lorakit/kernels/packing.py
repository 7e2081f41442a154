"""Which models can take packed rows, and how those rows reach attention through transformers."""

import ast
import re
import sys
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from lorakit.compat.transformers_internals import (
    attention_name,
    families_that_cannot_pack,
    set_attention_name,
)
from lorakit.compat.versions import require_compatible
from lorakit.kernels.attention import PackedRows, Stretch, by_stretches, packed_attention
from lorakit.kernels.attention_operator import attend, attention_handle
from lorakit.lora.layers import shadowed
from lorakit.parallel.compile import graph_argument
from lorakit.parallel.process import to_device
from lorakit.parallel.state import add_fast_path, state_of

#: The name of lorakit's attention for each of transformers' own, which still handles unpacked calls.
_ATTENTION = {"sdpa": "lorakit_packed", "eager": "lorakit_packed_eager"}
#: Families in which tokens interact only through causal attention. Tests compare each with padded batches.
PACKABLE = frozenset(
    """
    afmoe apertus apertus1p5_text arcee aria_text axk1 beam biogpt bitnet codegen cohere cohere2 cohere2_moe
    ctrl cwm deepseek_v2 deepseek_v3 diffllama dory emu3_text_model ergo ernie4_5 ernie4_5_moe exaone
    exaone4 exaone_moe flex_olmo flint fuyu gemma gemma2 gemma3 gemma3_text gemma3n_text gemma4 gemma4_text
    gemma4_unified gemma4_unified_text glm glm4 glm4_moe glm4_moe_lite got_ocr2 gpt2 gpt_bigcode gpt_neox
    gpt_oss gptj granite granite_swa granitemoe granitemoe_swa granitemoeshared helium hunyuan_v1_dense
    hunyuan_v1_moe hy_v3 hyperclovax internlm3 iquestcoder jais2 jetmoe kolibri1 laguna llama mellum
    mimo_v2_flash minicpm3 minicpm5_moe minimax_m2 ministral ministral3 mistral mixtral mllama_text_model
    modernbert-decoder moss_transcribe_diarize nanochat olmo olmo2 olmo3 olmoe opt param2moe persimmon phi
    phi3 phi4_multimodal qwen2 qwen3 qwen3_moe sarvam_mla sarvam_moe seed_oss smollm3 solar_open starcoder2
    vaultgemma youtu
    """.split()  # noqa: SIM905
)
PACKABLE -= families_that_cannot_pack()
#: Multimodal families whose picture tokens are like any others: causal, and with one position each.
PACKABLE_WITH_PICTURES = frozenset(
    """
    aya_vision granite_docling idefics2 idefics3 internvl llava llava_next llava_onevision mistral3 smolvlm
    """.split()  # noqa: SIM905
)
_NOISE = re.compile(r"(?!summary_|classifier_).*(drop|jitter|noise).*")
#: The options that attention reads. A compiled graph passes them to its operator as text.
_OPTIONS = ("scaling", "dropout", "sliding_window", "softcap")
_parsed = cache(ast.literal_eval)


def enable_packing(model: Any) -> None:
    """Let the model take packed rows, if that gives exact results. Other calls work as before."""
    from transformers import AttentionInterface, AttentionMaskInterface

    config = model.config.get_text_config()
    is_stock = any(kind.__module__.startswith("transformers.models.") for kind in type(model).__mro__)
    text_sees_ahead = getattr(config, "use_bidirectional_attention", None) not in (None, False, "vision")
    is_causal = getattr(config, "is_causal", True) and not text_sees_ahead
    is_known = is_stock and {config.model_type, model.config.model_type} <= PACKABLE | PACKABLE_WITH_PICTURES
    only_attends = set(getattr(config, "layer_types", None) or ()) <= {"full_attention", "sliding_attention"}
    plain = attention_name(config) or ""
    if is_known and is_causal and only_attends and plain in _ATTENTION:
        AttentionInterface.register(_ATTENTION[plain], partial(_attention, plain))
        AttentionMaskInterface.register(_ATTENTION[plain], AttentionMaskInterface()[plain])
        set_attention_name(config, _ATTENTION[plain])
        add_fast_path(model, "packing", filter(_is_noisy, model.modules()))


def takes_packed(model: Any) -> bool:
    is_on = "packing" in state_of(model).fast_paths
    return is_on and attention_name(model.config.get_text_config()) in _ATTENTION.values()


def packs_pictures(model: Any) -> bool:
    return model.config.model_type in PACKABLE_WITH_PICTURES


def draws_noise(model: Any) -> bool:
    """Whether dropout or other noise is on, so that rows can't share the activations of a common prefix."""
    return any(module.training for module in state_of(model).fast_paths["packing"])


def packed_arguments(packed: PackedRows) -> dict[str, Any]:
    return {
        "input_ids": to_device(packed.tokens[None], packed.device),
        "position_ids": to_device(packed.positions[None], packed.device),
        # transformers uses a 4-D mask as it is, so it doesn't build one of size (tokens, tokens).
        "attention_mask": torch.ones(1, 1, 1, 1, dtype=torch.bool, device=packed.device),
        # Passed as an argument, so that a recomputed block receives it again.
        "packed_rows": packed,
    }


def _is_noisy(module: nn.Module) -> bool:
    if isinstance(module, nn.Dropout):
        return module.p > 0
    settings = vars(module)
    # A layer may read its rate from the config.
    if "config" in settings and not hasattr(module, "base_model_prefix"):
        settings = settings | vars(settings["config"])
    return any(isinstance(rate, float) and rate > 0 and _NOISE.match(name) for name, rate in settings.items())


def _attention(
    plain: str,
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    packed = options.pop("packed_rows", None)
    if packed is None:
        # If the model lost `packed_rows` on the way here, every token would attend to every other.
        is_packed = attention_mask is not None and attention_mask.shape[-1] == 1 < key.shape[2]
        require_compatible(not is_packed, "packing", "transformers")
        return _plain_attention(plain, module, query, key, value, attention_mask, **options)
    query, key, value = (each.squeeze(0).transpose(0, 1) for each in (query, key, value))
    if isinstance(packed, Tensor):  # The block is compiled.
        own = dict(module.named_parameters(recurse=False))
        read = {name: options.get(name) for name in _OPTIONS if name in options}
        settings = repr((plain, type(module).__name__, list(own), read))
        states = [query.to(value.dtype), key.to(value.dtype), value, *own.values()]
        return attend(packed, states, settings, bool(options.get("dropout")))[None], None
    return _attend_packed(plain, module, packed, (query, key, value), options)[None], None


@graph_argument.register
def _as_handle(packed: PackedRows, block: nn.Module) -> Tensor:
    def function(settings: str, *states: Tensor) -> Tensor:
        plain, kind, names, options = _parsed(settings)
        module = next(module for module in block.modules() if type(module).__name__ == kind)
        with shadowed(module, dict(zip(names, states[3:], strict=True))):
            return _attend_packed(plain, module, packed, states[:3], options)

    return attention_handle(function, packed.device)


def _attend_packed(
    plain: str, module: Any, packed: PackedRows, states: Sequence[Tensor], options: dict[str, Any]
) -> Tensor:
    (query, key, value), window = states, options.get("sliding_window")
    if plain == "sdpa":
        scale, dropout = options.get("scaling"), options.get("dropout", 0.0)
        return packed_attention(packed, query, key, value, scale=scale, window=window, dropout=dropout)

    def attend_stretch(stretch: Stretch, *parts: Tensor) -> Tensor:
        # Only the family's own function applies its softcapping or attention sinks.
        mask = packed.mask(stretch, window, query.dtype)[None, None]
        return _plain_attention(plain, module, *parts, mask, **options)[0].transpose(1, 2)

    return by_stretches(packed, query, key, value, attend_stretch)


def _plain_attention(
    plain: str, module: Any, *arguments: Any, **options: Any
) -> tuple[Tensor, Tensor | None]:
    from transformers import AttentionInterface

    if plain == "eager":
        return sys.modules[type(module).forward.__module__].eager_attention_forward(
            module, *arguments, **options
        )
    query, key, value, mask = arguments
    groups = query.shape[1] // key.shape[1]
    is_grouped = groups > 1 and mask is None and query.shape[2] > 1 and key.shape[3] == value.shape[3] <= 256
    if is_grouped and query.is_cuda and not _has_flash_attention(value):
        # transformers would leave these heads grouped, and torch's fallback would store all scores.
        key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
    return AttentionInterface()["sdpa"](module, query, key, value, mask, **options)


def _has_flash_attention(value: Tensor) -> bool:
    return value.dtype != torch.float32 and torch.cuda.get_device_capability(value.device) >= (8, 0)
