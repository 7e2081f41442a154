"""An adapter with one rank and one scale for all its layers, which every server reads alike.

SGLang and vLLM take the scale from the config alone, llama.cpp divides alpha by each tensor's own rank, and
Ollama needs a whole number for alpha. So factors are padded with zeros to the largest rank, and each B is
multiplied by the rest of its layer's scale. The file's metadata lets lorakit undo that, so that training goes
on with the settings that the adapter had.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lorakit.errors import CheckpointError

_TRAINED_AS = "lorakit_trained_as"
_PLAIN: dict[str, Any] = {"use_rslora": False, "rank_pattern": {}, "alpha_pattern": {}}

Config = dict[str, Any]


class FactorPair(NamedTuple):
    """PEFT's keys for a layer's A and B, with the rank and the scale that they trained with."""

    key_A: str
    key_B: str
    rank: int
    scale: float


def make_uniform(
    config: Config, tensors: Mapping[str, Tensor], pairs: Sequence[FactorPair]
) -> tuple[Config, dict[str, Tensor], dict[str, str]]:
    """The config, the tensors and the metadata of an adapter that has the same updates."""
    rank = max(pair.rank for pair in pairs)
    alpha = max(1, round(max(pair.scale for pair in pairs) * rank))
    uniform, result = config | _PLAIN | {"r": rank, "lora_alpha": alpha}, dict(tensors)
    if uniform == config:
        return uniform, result, {}
    for key_A, key_B, own_rank, scale in pairs:
        dtype = torch.promote_types(tensors[key_B].dtype, torch.float32)  # 16 bits would round the product.
        lora_A, lora_B = tensors[key_A].to(dtype), tensors[key_B].to(dtype) * (scale / (alpha / rank))
        result[key_A], result[key_B] = _resized(lora_A, lora_B, own_rank, rank)
    settings = {name: config[name] for name in ("r", "lora_alpha", *_PLAIN)}
    return uniform, result, {_TRAINED_AS: json.dumps({"config": settings, "pairs": pairs})}


def undo_uniform(
    config: Config, tensors: dict[str, Tensor], metadata: Mapping[str, str]
) -> tuple[Config, dict[str, Tensor]]:
    """The adapter as it trained, with the updates that its files now have, even if alpha was edited."""
    if _TRAINED_AS not in metadata or any(map(config.get, _PLAIN)):
        return config, tensors
    result = dict(tensors)
    try:
        trained_as, rank = json.loads(metadata[_TRAINED_AS]), config["r"]
        for key_A, key_B, own_rank, scale in trained_as["pairs"]:
            lora_A, lora_B = _resized(tensors[key_A], tensors[key_B], rank, own_rank)
            if lora_B.count_nonzero() != tensors[key_B].count_nonzero():  # Another tool has used the padding.
                return config, tensors
            result[key_A], result[key_B] = lora_A, lora_B * (config["lora_alpha"] / rank / (scale or 1))
        return config | trained_as["config"], result
    except (KeyError, TypeError, ValueError, RuntimeError, ZeroDivisionError) as error:
        raise CheckpointError(
            f"the adapter's tensors don't fit its config and metadata ({error!r}). Export it again."
        ) from error


def _resized(lora_A: Tensor, lora_B: Tensor, rank: int, new_rank: int) -> tuple[Tensor, Tensor]:
    """Pad or cut the factors. With fused experts, A is ordered by expert and B by rank."""

    def resized(factor: Tensor, dim: int) -> Tensor:
        zeros = torch.zeros_like(factor.narrow(dim, 0, 1)).repeat_interleave(max(new_rank - rank, 0), dim)
        return torch.cat([factor, zeros], dim).narrow(dim, 0, new_rank).contiguous()

    return (
        resized(lora_A.unflatten(0, (-1, rank)), 1).flatten(0, 1),
        resized(lora_B.unflatten(1, (rank, -1)), 1).flatten(1, 2),
    )
