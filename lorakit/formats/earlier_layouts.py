"""Adapters that were trained before transformers renamed a model's layers or fused its experts.

The rules by which transformers converts the base's checkpoint also say where the adapter's layers went.
"""

import math
import re
from collections import defaultdict
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lorakit.compat.transformers_internals import ConversionRules, natural_order
from lorakit.errors import CheckpointError
from lorakit.formats.peft_format import PREFIX, StoredAdapter, lora_of
from lorakit.lora.config import LoRA
from lorakit.lora.experts import weight_names
from lorakit.lora.layers import kind_of
from lorakit.parallel.layer_weights import base_weight
from lorakit.parallel.model_tensors import paths_by_bare_name

#: A key's layer, and what follows it.
_KEY = re.compile(rf"{re.escape(PREFIX)}(.*?)(\.(?:(?:base_layer\.|lora_|token_adapter\.).*|[^.]+))")


class _Piece(NamedTuple):
    """One expert's linear layer, and its place in a fused weight whose outputs have several `parts`."""

    layer: str
    expert: int
    part: int
    parts: int


def in_current_layout(model: nn.Module, stored: StoredAdapter) -> StoredAdapter:
    """The same adapter under this model's names. The caller reports keys that still have no place."""
    if not hasattr(model, "base_model_prefix"):
        return stored
    modules = {name: model.get_submodule(path) for name, path in paths_by_bare_name(model).items()}
    weights: Any = {f"{name}.{weight}": True for name, m in modules.items() for weight in weight_names(m)}
    rules, lora = ConversionRules(model, weights), lora_of(stored.config, stored.path)
    result = replace(stored, config=dict(stored.config), tensors=dict(stored.tensors))
    fused: dict[str, dict[str, list[_Piece]]] = defaultdict(lambda: defaultdict(list))
    for found in filter(None, map(_KEY.fullmatch, sorted(stored.tensors, key=natural_order))):
        key, layer, rest = found[0], found[1], found[2]
        route = rules.route(f"{layer}.weight")
        owner, _, weight = (f"{layer}.weight" if layer in modules else route.name).rpartition(".")
        if f"{owner}.{weight}" not in weights:
            continue
        if layer in modules or route.pattern is None:
            result.tensors[PREFIX + owner + rest] = result.tensors.pop(key)
            name = owner
            if kind_of(modules[owner]) is None and rest == ".lora_A.weight":  # A router was a linear layer.
                name = owner if stored.config.get("target_parameters") else f"{owner}.{weight}"
            if rest in (".lora_A.weight", ".lora_embedding_A") and name != layer:
                _describe(result, name, lora.rank_for(layer), lora.scale_for(layer), name != owner)
        elif rest == ".lora_A.weight" and rules.stacks_experts(route):
            parts, expert = rules.inputs(route), int(re.findall(r"\.(\d+)\.", key)[-1])
            fused[owner][weight].append(_Piece(layer, expert, parts.index(route.pattern), len(parts)))
    for owner, pieces in fused.items():
        names = [weight for weight in weight_names(modules[owner]) if weight in pieces]
        for position, weight in enumerate(names, start=1):
            scale = lora.scale_for(pieces[weight][0].layer) or 1.0
            shape = base_weight(modules[owner], weight).shape
            lora_A, lora_B = _fused_factors(result, lora, pieces[weight], shape, scale)
            stem = f"{PREFIX}{owner}.{'base_layer.' * (len(names) - position)}"
            result.tensors |= {f"{stem}lora_A.weight": lora_A, f"{stem}lora_B.weight": lora_B}
            _describe(result, f"{owner}.{weight}", len(lora_A) // shape[0], scale, True)
        result.config["peft_version"] = None  # Whichever PEFT wrote the pieces, these aren't transposed.
    return result


def _fused_factors(
    stored: StoredAdapter, lora: LoRA, pieces: list[_Piece], shape: tuple[int, ...], scale: float
) -> tuple[Tensor, Tensor]:
    """Take the pieces' factors out of `stored`, and join them. Each part gets ranks of its own."""
    (experts, outputs, inputs), parts = shape, pieces[0].parts
    rank = max(lora.rank_for(piece.layer) for piece in pieces)
    lora_A = torch.zeros(experts, parts, rank, inputs, dtype=torch.float32, device="cpu")
    lora_B = lora_A.new_zeros(parts, outputs // parts, parts, rank, experts)
    for layer, expert, part, _ in pieces:
        own = lora.rank_for(layer)
        down, up = (stored.tensors.pop(f"{PREFIX}{layer}.lora_{which}.weight", None) for which in "AB")
        if down is None or up is None or expert >= experts:
            raise CheckpointError(f"{layer} in {stored.path} lacks a factor, or is no expert of this model.")
        if (*down.shape, *up.shape) != (own, inputs, outputs // parts, own):
            raise CheckpointError(f"{layer} in {stored.path} has other sizes than this model's experts.")
        lora_A[expert, part, :own] = down
        lora_B[part, :, part, :own, expert] = up.float() * (lora.scale_for(layer) / scale)
    return lora_A.view(-1, inputs), lora_B.view(outputs, -1)


def _describe(stored: StoredAdapter, name: str, rank: int, scale: float, is_parameter: bool) -> None:
    """Make the config give this rank and scale to a layer or parameter under its new name."""
    config = stored.config
    lora = lora_of(config)
    if is_parameter:
        config["target_parameters"] = [*(config.get("target_parameters") or ()), name]
    if (lora.rank_for(name), lora.scale_for(name)) != (rank, scale):
        alpha = scale * (math.sqrt(rank) if lora.rslora else rank)
        config["rank_pattern"] = {f"^{name}": rank, **lora.rank_pattern}
        config["alpha_pattern"] = {f"^{name}": alpha, **lora.alpha_pattern}
