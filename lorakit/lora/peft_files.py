"""Adapters in PEFT's folder format, both ways."""

import copy
import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lorakit.errors import CheckpointError, ConfigError, MissingKeyError, some
from lorakit.files import StrPath, read_tensors, write_json, write_tensors
from lorakit.lora.base_buffers import remember_buffers
from lorakit.lora.config import LoRA, ends_like, matches
from lorakit.lora.inject import inject, injection
from lorakit.lora.layers import adapted_layers, factor_names
from lorakit.lora.peft_config import CONFIG_FILE, peft_config, read_lora
from lorakit.parallel import process, shards
from lorakit.parallel.materialize import finish_loading, load_shard
from lorakit.parallel.model_tensors import reshard
from lorakit.parallel.state import is_distributed

WEIGHTS_FILE = "adapter_model.safetensors"
_PREFIX = "base_model.model."


@dataclass
class AdapterFormat:
    """All that is needed, beside the tensors, to write a model's adapter with no model at hand."""

    config: dict[str, Any]
    #: PEFT's key for each of our tensor names.
    keys: dict[str, str]
    #: The pipeline's name for a diffusers model, which reads a file of its own.
    diffusers_part: str | None = None

    def write(self, folder: Path, tensors: Mapping[str, Tensor]) -> None:
        keyed = {key: tensors[name] for name, key in self.keys.items()}
        write_tensors(folder / WEIGHTS_FILE, keyed)
        write_json(folder / CONFIG_FILE, self.config)
        if part := self.diffusers_part:
            settings = json.dumps({f"{part}.{option}": value for option, value in self.config.items()})
            write_tensors(
                folder / "pytorch_lora_weights.safetensors",
                {f"{part}.{key.removeprefix(_PREFIX)}": tensor for key, tensor in keyed.items()},
                {"lora_adapter_metadata": settings},
            )

    def read(self, folder: Path) -> dict[str, Tensor]:
        keyed = read_tensors(folder / WEIGHTS_FILE)
        return {name: keyed[key] for name, key in self.keys.items()}


def adapter_format(model: nn.Module) -> AdapterFormat:
    injected = injection(model)
    if injected is None:
        raise ConfigError("this model has no adapters. Pass the module that lk.inject was called on.")
    inside_whole = tuple(f"{name}." for name in injected.whole)
    factors = factor_names(model)
    keys = {
        name: key
        for name, key in _peft_keys(model).items()
        if name in factors or name.startswith(inside_whole) or name in injected.loaded
    }
    diffusers_part = None
    if any(kind.__module__.startswith("diffusers.") for kind in type(model).__mro__):
        diffusers_part = "unet" if "UNet" in type(model).__name__ else "transformer"
    return AdapterFormat(peft_config(model, injected), keys, diffusers_part)


def save_adapter(model: nn.Module, folder: StrPath) -> None:
    """Write the model's adapters, and its `also_train` modules, to a folder that PEFT loads.

    Call it on every rank: shards are gathered and rank 0 writes.
    """
    reshard(model)
    form, state = adapter_format(model), model.state_dict()
    if empty := [name for name in form.keys if state[name].is_meta]:
        raise ConfigError(f"{some(empty)} have no values yet. Call lk.load_weights or lk.init_weights first.")
    tensors = dict(shards.full_tensors({name: state[name] for name in form.keys}))
    process.on_first_rank(lambda: form.write(Path(folder).expanduser(), tensors))


def load_adapter(model: nn.Module, folder: StrPath) -> None:
    """Load a PEFT adapter folder into `model`, sharded or not. Every rank reads the folder.

    A model with no adapters gets those that the folder describes. If the adapter doesn't fit,
    the error says where, and no weight has changed.
    """
    path = Path(folder).expanduser()
    if injection(model) is None:
        lora = described_lora(model, path)
        if not is_distributed(model):  # A rehearsal, so that an adapter that doesn't fit changes nothing.
            rehearsed = _meta_copy(model)
            inject(rehearsed, lora)
            check_adapter(rehearsed, path)
        inject(model, lora)
    reshard(model)
    tensors, state = check_adapter(model, path), model.state_dict(keep_vars=True)
    remember_buffers(model)
    for name, value in tensors.items():
        load_shard(model, state[name], value)
    injection(model).loaded |= tensors.keys()  # type: ignore[union-attr]
    finish_loading(model)


def check_adapter(model: nn.Module, path: Path) -> dict[str, Tensor]:
    """The folder's tensors under the model's names, once it is certain that they fit."""
    stored, lora = _read_weights(path), read_lora(path)
    name_of = {key: name for name, key in _peft_keys(model).items()}
    if absent := [key for key in adapter_format(model).keys.values() if key not in stored]:
        raise MissingKeyError(f"{path} lacks {some(absent)}. Was it made for another model or other targets?")
    if unknown := [key for key in stored if key not in name_of]:
        raise CheckpointError(f"the model has no place for {some(unknown)} of {path}. Check its targets.")
    state = model.state_dict(keep_vars=True)
    for key, value in stored.items():
        if value.shape != state[name_of[key]].shape:
            raise CheckpointError(
                f"{name_of[key]} is {tuple(value.shape)} in {path} but {tuple(state[name_of[key]].shape)} "
                "in the model. Load it into the base it was made for, with no adapters or the same rank."
            )
    for name, layer in adapted_layers(model).items():
        if not math.isclose(layer.lora_scale, lora.scale_for(name)):
            raise CheckpointError(
                f"{path} scales {name} by {lora.scale_for(name):g} but the model by {layer.lora_scale:g}. "
                "Use the same alpha, or load it into a model with no adapters."
            )
    return {name_of[key]: value for key, value in stored.items()}


def described_lora(model: nn.Module, folder: Path) -> LoRA:
    """The folder's LoRA for this model. PEFT's lists may name layers that the model lacks; its keys don't."""
    stored, lora = _read_weights(folder), read_lora(folder)
    factor = re.compile(rf"{re.escape(_PREFIX)}(.*)\.lora_(?:embedding_)?A(?:\.weight)?")
    targets = [found[1] for key in stored if (found := factor.fullmatch(key))]
    if not targets:
        raise CheckpointError(
            f"{folder} holds no LoRA weights under PEFT's keys ({_PREFIX}...lora_A.weight)."
        )
    names = [name for name, _ in model.named_modules()]
    return replace(
        lora,
        targets=targets,
        exclude=(),
        also_train=[entry for entry in lora.also_train if any(matches(name, [entry]) for name in names)],
        rank_pattern={p: v for p, v in lora.rank_pattern.items() if any(ends_like(t, p) for t in targets)},
        alpha_pattern={p: v for p, v in lora.alpha_pattern.items() if any(ends_like(t, p) for t in targets)},
    )


def _meta_copy(model: nn.Module) -> nn.Module:
    copies: dict[int, Any] = {
        id(p): nn.Parameter(p.detach().to("meta"), p.requires_grad) for p in model.parameters()
    }
    plain = (
        value for module in model.modules() for value in vars(module).values() if isinstance(value, Tensor)
    )
    return copy.deepcopy(model, copies | {id(tensor): tensor for tensor in (*model.buffers(), *plain)})


def _read_weights(folder: Path) -> dict[str, Tensor]:
    if not (folder / CONFIG_FILE).is_file():
        raise CheckpointError(f"{folder} is no adapter folder: it has no {CONFIG_FILE}.")
    legacy = folder / "adapter_model.bin"
    if legacy.exists() and not (folder / WEIGHTS_FILE).exists():
        try:
            return torch.load(legacy, map_location="cpu", weights_only=True)
        except Exception as error:
            raise CheckpointError(f"{legacy} is damaged, or holds more than tensors.") from error
    return read_tensors(folder / WEIGHTS_FILE)


def _peft_keys(model: nn.Module) -> dict[str, str]:
    layers = adapted_layers(model)
    keys = {}
    for name in model.state_dict():
        path, _, leaf = name.rpartition(".")
        if path in layers:
            factor = layers[path].lora_factors.get(leaf)
            leaf = factor.peft_key if factor else f"base_layer.{leaf}"
        keys[name] = _PREFIX + f"{path}.{leaf}".lstrip(".")
    return keys
