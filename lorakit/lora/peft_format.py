"""Which of a model's tensors make up its adapter, and what PEFT calls them."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from lorakit.compat.modules import WRAPPED_MODULE_NAMES, child_slots, own_tensors
from lorakit.errors import ConfigError, some
from lorakit.files import read_tensors, write_json, write_tensors
from lorakit.lora.adapted import Adapted
from lorakit.lora.base_buffers import moved_buffers
from lorakit.lora.inject import injection
from lorakit.lora.layers import adapted_layers, factor_names
from lorakit.lora.names import bare_path, tensors_by_name
from lorakit.lora.peft_config import peft_config
from lorakit.lora.stored import (
    CONFIG_FILE,
    DIFFUSERS_FILE,
    DIFFUSERS_SETTINGS,
    PREFIX,
    READ_ELSEWHERE,
    WEIGHTS_FILE,
)
from lorakit.parallel.layer_weights import adapter_factors

_MODEL_FILES = ("model*.safetensors", "pytorch_model*.bin", "diffusion_pytorch_model*", "model_index.json")


@dataclass
class AdapterFormat:
    """All that is needed, beside the tensors, to write a model's adapter with no model at hand."""

    config: dict[str, Any]
    #: PEFT's key for each of our tensor names.
    keys: dict[str, str]
    #: The pipeline's name for a diffusers model, which reads a file of its own.
    diffusers_part: str | None = None
    #: Further keys under which PEFT wants a tied tensor, with its name in `keys`.
    twins: dict[str, str] = field(default_factory=dict)
    #: The layers whose weights the model also reads without calling them.
    read_elsewhere: list[str] = field(default_factory=list)
    #: The layers that train and are registered in several places.
    shared: list[str] = field(default_factory=list)
    #: In version 1 no moved buffer is among the keys, and "all-linear" left out only the head.
    version: int = 1

    def write(self, folder: Path, tensors: Mapping[str, Tensor]) -> None:
        keyed = {key: tensors[name] for name, key in self.keys.items()}
        keyed |= {key: tensors[name].clone() for key, name in self.twins.items()}
        metadata = {READ_ELSEWHERE: " ".join(self.read_elsewhere)} if self.read_elsewhere else {}
        write_tensors(folder / WEIGHTS_FILE, keyed, metadata)
        write_json(folder / CONFIG_FILE, self.config)
        if part := self.diffusers_part:
            settings = json.dumps({f"{part}.{option}": value for option, value in self.config.items()})
            write_tensors(
                folder / DIFFUSERS_FILE,
                {f"{part}.{key.removeprefix(PREFIX)}": tensor for key, tensor in keyed.items()},
                {DIFFUSERS_SETTINGS: settings},
            )

    def read(self, folder: Path) -> dict[str, Tensor]:
        keyed = read_tensors(folder / WEIGHTS_FILE)
        return {name: keyed[key] for name, key in self.keys.items()}

    def caveats(self) -> list[str]:
        """Where PEFT would give other outputs."""
        if not self.shared:
            return []
        return [
            f"The model uses {some(self.shared)} in several places, and PEFT adapts only the first. "
            "Load this adapter with lk.load_adapter, or merge it."
        ]


def adapter_format(model: nn.Module) -> AdapterFormat:
    """An adapter is all that differs from the base: what trains, what it came with, and moved buffers."""
    injected = injection(model)
    if injected is None:
        raise ConfigError("this model has no adapters. Pass the module that lk.inject was called on.")
    tensors, factors, key_of = tensors_by_name(model), factor_names(model), peft_keys(model)
    required = required_names(model)
    names = [name for name, tensor in tensors.items() if name in required or tensor.requires_grad]
    form = AdapterFormat(peft_config(model, injected), {}, version=2)
    first: dict[Tensor, str] = {}
    for name in dict.fromkeys(names + moved_buffers(model)):
        if first.setdefault(tensors[name], name) == name:
            form.keys[name] = key_of[name]
        elif name not in factors:
            form.twins[key_of[name]] = first[tensors[name]]
    for path in injected.lora.token_rows:  # PEFT wants tied rows under the layer that its config names.
        name = f"{path}.lora_tokens"
        if path == next(p for p in injected.lora.token_rows if tensors[f"{p}.lora_tokens"] is tensors[name]):
            form.keys[first[tensors[name]]] = key_of[name]
    layers = adapted_layers(model)
    form.read_elsewhere = [bare_path(path) for path, layer in layers.items() if layer.lora_read_elsewhere]
    places = Counter(child for module in model.modules() for child in child_slots(module).values())
    form.shared = [bare_path(p) for p in (*layers, *injected.whole) if places[model.get_submodule(p)] > 1]
    if any(kind.__module__.startswith("diffusers.") for kind in type(model).__mro__):
        form.diffusers_part = "unet" if "UNet" in type(model).__name__ else "transformer"
    return form


def required_names(model: nn.Module) -> set[str]:
    """The tensors that an adapter for this model must have."""
    injected, factors = injection(model), factor_names(model)
    assert injected is not None
    inside_whole = tuple(f"{path}." for path in injected.whole)
    return {
        name
        for name in tensors_by_name(model)
        if name in factors or name.startswith(inside_whole) or name in injected.loaded
    }


def peft_keys(model: nn.Module) -> dict[str, str]:
    """PEFT's key for each of the model's tensors."""
    return dict(_keys_below(model, "", PREFIX))


def _keys_below(module: nn.Module, path: str, key: str) -> Iterator[tuple[str, str]]:
    factors = adapter_factors(module)
    inner = key + module.peft_base if isinstance(module, Adapted) else key
    for _, leaf, _ in own_tensors(module):
        yield path + leaf, key + factors[leaf].peft_key if leaf in factors else inner + leaf
    for name, child in child_slots(module).items():
        if child is not None:
            part = "" if name in WRAPPED_MODULE_NAMES else f"{name}."
            yield from _keys_below(child, f"{path}{name}.", inner + part)


def require_room_for_adapter(folder: Path) -> None:
    """transformers loads an adapter that it finds beside a model's files on top of that model."""
    has_config = any((folder / name).exists() for name in ("config.json", "model_index.json"))
    if has_config and any(any(folder.glob(pattern)) for pattern in _MODEL_FILES):
        raise ConfigError(
            f"{folder} holds a model, which would be loaded with this adapter on top from then on. "
            "Pick another folder."
        )
    require_no_checkpoint(folder)


def require_no_checkpoint(folder: Path) -> None:
    sealed = folder.parent if folder.name == "ema" else folder
    if (sealed / "COMPLETE").exists() and (sealed / "state.json").exists():
        raise ConfigError(f"{sealed} is a run's checkpoint, which this would damage. Pick another folder.")
