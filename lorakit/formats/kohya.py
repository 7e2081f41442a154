"""A denoiser's adapter as one file for kohya's trainers or ComfyUI, and such a file under diffusers' names.

diffusers' converters aren't used for reading: they assume the published models' sizes, and skip some layers.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from lorakit.errors import CheckpointError, ConfigError, some
from lorakit.formats.original_names import DENOISERS, UNET, denoiser_class, original_layers
from lorakit.formats.peft_format import PREFIX, AdapterFormat, StoredAdapter, config_from_shapes, lora_of
from lorakit.lora.layers import kind_of
from lorakit.parallel.layer_weights import base_weight
from lorakit.parallel.model_tensors import paths_by_bare_name

_FACTORS = (".lora_A.weight", ".lora_B.weight")
_TOOLS_PREFIX = re.compile(r"^(lora_unet_|lora_transformer_|(model\.)?diffusion_model\.)")


def single_file(
    model: Any, form: AdapterFormat, tensors: Mapping[str, Tensor], format: str
) -> dict[str, Tensor]:
    """The contents of a "kohya" or "comfyui" file. `model` gives only names and shapes."""
    kind = denoiser_class(model)
    if kind is None:
        raise ConfigError(
            f"format={format!r} is for diffusers' {', '.join(DENOISERS)}, and this model is a "
            f"{type(model).__name__}. Leave format= out."
        )
    keyed = form.with_scale_one(tensors)
    if others := [key for key in keyed if not key.endswith(_FACTORS)]:
        raise ConfigError(
            f"a {format} file holds only plain LoRA factors, and this adapter also has {some(others)}, from "
            "DoRA or also_train. Export a whole model with merge=True."
        )
    layers, is_kohya = _layers(model), format == "kohya" or kind == UNET  # ComfyUI's usual form for a UNet.
    prefix, keeps_names = _naming(model, is_kohya)
    groups = {name: [name] for name in layers} if keeps_names else original_layers(model, list(layers))
    written: dict[str, Tensor] = {}
    for name, parts in groups.items():
        if not (adapted := [part for part in parts if part + _FACTORS[0] in keyed]):
            continue
        down, up = _fused(keyed, {part: layers[part] for part in parts})
        up = _swapped(model, name, parts[0], up)
        if not is_kohya:
            written |= {prefix + name + _FACTORS[0]: down, prefix + name + _FACTORS[1]: up}
            continue
        # diffusers misreads a UNet's alphas if they differ, so all layers share one and B makes up for it.
        key, alpha = prefix + name.replace(".", "_"), form.config["r"] * len(adapted)
        written[f"{key}.lora_down.weight"] = down
        written[f"{key}.lora_up.weight"] = up * (len(down) / alpha)
        written[f"{key}.alpha"] = torch.tensor(float(alpha), device="cpu")
    return written


def in_diffusers_names(model: nn.Module, stored: StoredAdapter) -> StoredAdapter:
    """The same adapter for this denoiser's layers. The caller reports keys that still have no place."""
    if denoiser_class(model) is None:
        return stored
    layers = _layers(model)
    names = [key[len(PREFIX) : -len(_FACTORS[0])] for key in stored.tensors if key.endswith(_FACTORS[0])]
    if layers.keys() >= set(names):
        return stored
    groups = {name: [name] for name in layers} | original_layers(model, list(layers))
    by_flat_name = {name.replace(".", "_"): name for name in groups}
    lora, alphas = lora_of(stored.config, stored.path), {}
    left = {key.removeprefix(PREFIX): tensor for key, tensor in stored.tensors.items()}
    found: dict[str, Tensor] = {}
    for theirs in names:
        name = by_flat_name.get(_TOOLS_PREFIX.sub("", theirs).replace(".", "_"))
        if name is None:
            raise CheckpointError(
                f"{stored.path} adapts {theirs}, which this {denoiser_class(model)} lacks. Was it made for "
                "another model?"
            )
        sizes = [base_weight(layers[part]).shape[0] for part in groups[name]]
        down, up = (left.pop(theirs + factor, None) for factor in _FACTORS)
        if down is None or up is None or up.shape[:2] != (sum(sizes), len(down)):
            raise CheckpointError(
                f"{theirs} in {stored.path} lacks a factor, or has other sizes than this model's layer. Use "
                "the base that it was trained on."
            )
        up = _swapped(model, name, groups[name][0], up)
        for part, rows in zip(groups[name], up.split(sizes), strict=True):
            # Where each part of a fused layer has ranks of its own, it gets only those back.
            used = rows.any(0) if len(sizes) > 1 and up.any() else down.new_ones(len(down), dtype=torch.bool)
            if part in alphas:
                raise CheckpointError(f"{stored.path} adapts {part} under two names. Remove one of them.")
            if used.any():
                found |= {part + _FACTORS[0]: down[used], part + _FACTORS[1]: rows[:, used]}
                alphas[part] = lora.scale_for(theirs) * int(used.sum())
    tensors = {PREFIX + key: tensor for key, tensor in (left | found).items()}
    return replace(stored, config=config_from_shapes(found, alphas), tensors=tensors)


def _layers(model: nn.Module) -> dict[str, nn.Module]:
    modules = {name: model.get_submodule(path) for name, path in paths_by_bare_name(model).items()}
    return {name: module for name, module in modules.items() if kind_of(module)}


def _naming(model: Any, is_kohya: bool) -> tuple[str, bool]:
    """The start of each key, and whether the layers keep diffusers' names."""
    kind = denoiser_class(model)
    if kind == UNET:  # kohya uses the original names for SDXL only.
        return "lora_unet_", model.config.addition_embed_type != "text_time"
    if not is_kohya and kind in ("FluxTransformer2DModel", "SD3Transformer2DModel"):
        return "transformer.", True  # ComfyUI knows these, and then no projections need fusing.
    return "lora_unet_" if is_kohya else "diffusion_model.", kind == "ZImageTransformer2DModel"


def _fused(keyed: Mapping[str, Tensor], parts: Mapping[str, nn.Module]) -> tuple[Tensor, Tensor]:
    """The factors of one layer that has the outputs of all `parts`. Each adapted part keeps its own ranks."""
    down = torch.cat([keyed[part + _FACTORS[0]] for part in parts if part + _FACTORS[0] in keyed])
    ups = [
        keyed.get(part + _FACTORS[1], down.new_zeros(base_weight(layer).shape[0], 0))
        for part, layer in parts.items()
    ]
    return down, torch.block_diag(*ups) if len(ups) > 1 else ups[0]


def _swapped(model: nn.Module, name: str, layer: str, up: Tensor) -> Tensor:
    """The original models' last modulation gives shift and then scale, and diffusers' gives the reverse."""
    parent = model.get_submodule(layer.rpartition(".")[0]) if name != layer else None
    return up.roll(len(up) // 2, 0) if type(parent).__name__.endswith("AdaLayerNormContinuous") else up
