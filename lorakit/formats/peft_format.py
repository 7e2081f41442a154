"""The file format of PEFT and diffusers adapters: reading the files, their config, and their keys."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn

from lorakit.compat.modules import WRAPPED_MODULE_NAMES, child_slots, own_tensors
from lorakit.errors import CheckpointError, ConfigError, some
from lorakit.files import read_json, read_tensors, write_json, write_tensors
from lorakit.formats.uniform_lora import FactorPair, make_uniform, undo_uniform
from lorakit.lora.config import LoRA, matches
from lorakit.lora.experts import AdaptedParameters, fused_experts
from lorakit.lora.inject import Injection, changed_buffers, injection
from lorakit.lora.layers import Adapted, AdaptedConv1D, LowRank, adapted_layers, factor_names
from lorakit.parallel.layer_weights import adapter_factors
from lorakit.parallel.model_tensors import bare_name, bare_path, paths_by_bare_name, tensors_by_name, unwrap

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
DIFFUSERS_FILE = "pytorch_lora_weights.safetensors"
#: Keys of a safetensors file's metadata: diffusers' settings, and the layers in `read_elsewhere`.
DIFFUSERS_SETTINGS, READ_ELSEWHERE = "lora_adapter_metadata", "lorakit_read_elsewhere"
PREFIX = "base_model.model."
#: The start of a text encoder's keys, as diffusers, ComfyUI and kohya write it.
_TEXT_PART = re.compile(r"text_encoder(s|_\d)?\.|lora_te\d?_")
_PIPELINE_PART = re.compile(rf"(unet|transformer(_\d)?)\.|{_TEXT_PART.pattern}")
_DIFFUSERS_TO_PEFT = {
    r"\.(lora\.down|lora_linear_layer\.down|lora_down|lora_A\.default)\.": ".lora_A.",
    r"\.(lora\.up|lora_linear_layer\.up|lora_up|lora_B\.default)\.": ".lora_B.",
    r"(?<=\.lora_magnitude_vector)\.weight$": "",
}
#: When embeddings have grown, PEFT also stores its wrappers' inner copies of a trained module.
_WRAPPER_COPY = re.compile(r"\.(modules_to_save|original_module)\.")

#: The `LoRA` setting for each of PEFT's options.
_LORA_SETTINGS = {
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
# PEFT's options that lorakit lacks. As in PEFT, a key that is no option of PEFT's is ignored.
_NOT_IMPLEMENTED = {
    "alora_invocation_tokens", "arrow_config", "kasa_config", "layer_replication", "lora_bias",
    "megatron_config", "monteclora_config", "use_bdlora", "use_qalora", "velora_config",
}  # fmt: skip
#: The files by which other tools' adapters are known.
_OTHER_TOOLS = {
    "adapters.safetensors": "MLX",
    "adapters.npz": "MLX",
    "*_adapters.safetensors": "MLX",
    "pytorch_adapter.bin": "AdapterHub",
    "*.gguf": "llama.cpp",
    "*.nemo": "NeMo",
}
# Other initialisations (PiSSA, OLoRA, CorDA, LoftQ...) change the base, so the adapter alone is wrong.
_ACCEPTED = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),
}
_PEFT_TASKS = {"ForSequenceClassification": "SEQ_CLS", "ForCausalLM": "CAUSAL_LM", "LMHeadModel": "CAUSAL_LM"}
#: The first PEFT version that lays out expert adapters as lorakit does.
_EXPERTS_VERSION = (0, 19)
_MOST_RANK_IN_VLLM = 512

_MODEL_FILES = ("model*.safetensors", "pytorch_model*.bin", "diffusion_pytorch_model*", "model_index.json")


@dataclass
class StoredAdapter:
    """An adapter's files, with the config and the tensors' keys in PEFT's form."""

    path: Path
    config: dict[str, Any]
    tensors: dict[str, Tensor]
    read_elsewhere: list[str] = field(default_factory=list)
    #: The other parts of a pipeline that the file has adapters for.
    other_parts: list[str] = field(default_factory=list)


@dataclass
class AdapterFormat:
    """Everything except the tensors that is needed to write a model's adapter without the model."""

    config: dict[str, Any]
    #: PEFT's key for each of our tensor names.
    keys: dict[str, str]
    #: For a diffusers model, its name in the pipeline. A second file is then written for diffusers.
    diffusers_part: str | None = None
    #: PEFT's extra keys for tied tensors, each with the tensor's name in `keys`.
    twins: dict[str, str] = field(default_factory=dict)
    #: The layers whose weights the model also reads without calling them.
    read_elsewhere: list[str] = field(default_factory=list)
    #: The trained layers that appear at several places in the model.
    shared: list[str] = field(default_factory=list)
    #: Version 1 stored no buffers that changed in training, and its "all-linear" left out only the head.
    version: int = 1

    def write(self, folder: Path, tensors: Mapping[str, Tensor], *, uniform: bool = False) -> None:
        """With `uniform`, all layers get one rank and one scale, and keep their updates."""
        keyed = {key: tensors[name] for name, key in self.keys.items()}
        keyed |= {key: tensors[name].clone() for key, name in self.twins.items()}
        config, metadata = self.config, dict[str, str]()
        if uniform:
            config, keyed, metadata = make_uniform(config, keyed, self._pairs())
        if self.read_elsewhere:
            metadata[READ_ELSEWHERE] = " ".join(self.read_elsewhere)
        write_tensors(folder / WEIGHTS_FILE, keyed, metadata)
        write_json(folder / CONFIG_FILE, config)
        if part := self.diffusers_part:
            alphas = {"lora_alpha": self.config["r"], "alpha_pattern": self.config["rank_pattern"]}
            config = self.config | alphas | {"use_rslora": False}
            write_tensors(
                folder / DIFFUSERS_FILE,
                {f"{part}.{key}": tensor for key, tensor in self.with_scale_one(tensors).items()},
                {DIFFUSERS_SETTINGS: json.dumps({f"{part}.{name}": value for name, value in config.items()})},
            )

    def with_scale_one(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The tensors by PEFT's keys without their prefix. Each B is multiplied by its layer's scale.

        Most loaders ignore a file's metadata, and assume that alpha equals the rank.
        """
        lora, keyed = lora_of(self.config), {key: tensors[name].clone() for key, name in self.twins.items()}
        for name, key in self.keys.items():
            keyed[key] = tensors[name]
            if name.endswith("lora_B"):
                keyed[key] = tensors[name] * lora.scale_for(bare_path(name[: -len(".lora_B")]))
        return {key.removeprefix(PREFIX): tensor for key, tensor in keyed.items()}

    def read(self, folder: Path) -> dict[str, Tensor]:
        keyed = read_tensors(folder / WEIGHTS_FILE)
        return {name: keyed[key] for name, key in self.keys.items()}

    def caveats(self) -> list[str]:
        """Warnings for the cases in which PEFT would compute different outputs from this adapter."""
        if not self.shared:
            return []
        return [
            f"The model uses {some(self.shared)} in several places, and PEFT adapts only the first. "
            "Load this adapter with lk.load_adapter, or merge it."
        ]

    def obstacles_to_serving(self, *, is_tied: bool) -> list[str]:
        """What a decoder's adapter has that vLLM or llama.cpp's converter refuses."""
        config, keys = self.config, [key.removeprefix(PREFIX) for key in self.keys.values()]
        whole = [key for key in keys if ".lora_" not in key and "token_adapter" not in key]
        rank = max(pair.rank for pair in self._pairs())
        found = {
            "rows for new tokens": config.get("trainable_token_indices"),
            "DoRA's magnitudes": config["use_dora"],
            f"whole tensors ({some(whole, 2)})": whole,
            "adapters on fused experts": config.get("target_parameters"),
            "an adapter on a tied head": is_tied and any("lm_head.lora_" in key for key in keys),
            f"a rank above {_MOST_RANK_IN_VLLM}": rank > _MOST_RANK_IN_VLLM,
        }
        return [obstacle for obstacle, is_there in found.items() if is_there]

    def _pairs(self) -> list[FactorPair]:
        lora, stems = lora_of(self.config), [name[:-1] for name in self.keys if name.endswith("lora_A")]
        layers = [bare_path(stem[: -len(".lora_")]) for stem in stems]
        return [
            FactorPair(
                self.keys[f"{stem}A"], self.keys[f"{stem}B"], lora.rank_for(name), lora.scale_for(name)
            )
            for stem, name in zip(stems, layers, strict=True)
        ]


def read_adapter(path: Path) -> StoredAdapter:
    """Read a PEFT folder, a diffusers folder, or a single file from diffusers, kohya or ComfyUI."""
    _refuse_other_tools(path)
    if (path / CONFIG_FILE).is_file():
        return _read_peft(path)
    for file in (path, path / DIFFUSERS_FILE, path / "pytorch_lora_weights.bin"):
        if file.is_file():
            return _read_peft(file.parent) if file.stem == "adapter_model" else _read_diffusers(file)
    raise CheckpointError(f"{path} isn't an adapter: it has no {CONFIG_FILE} and no {DIFFUSERS_FILE}.")


def read_lora(folder: Path) -> LoRA:
    """The LoRA that an adapter's folder describes."""
    return lora_of(read_adapter(folder).config, folder)


def lora_of(config: Mapping[str, Any], source: object = "the adapter") -> LoRA:
    """The `LoRA` for a PEFT config. Raises an error that names any option that lorakit doesn't implement."""
    for option, value in config.items():
        unset = value is None or value is False or value in ({}, [])
        if (
            value not in _ACCEPTED[option]
            if option in _ACCEPTED
            else option in _NOT_IMPLEMENTED and not unset
        ):
            raise ConfigError(
                f"{source} uses PEFT's {option}={value!r}, which lorakit doesn't implement. "
                "Merge that adapter with PEFT, and start from the merged model."
            )
    given = {
        ours: config[peft_name]
        for peft_name, ours in _LORA_SETTINGS.items()
        if config.get(peft_name) is not None
    }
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
                f"the adapter's trainable_token_indices for {wanted!r} must be distinct integers, "
                "for a layer that this model has. Was it made for another model?"
            )
        rows |= dict.fromkeys(found, ids)
    return rows


def swaps_experts_sides(config: Mapping[str, Any]) -> bool:
    """Whether the config says that it comes from a PEFT version that transposed expert adapters."""
    version = tuple(map(int, re.findall(r"\d+", str(config.get("peft_version") or ""))[:2]))
    return bool(version) and version < _EXPERTS_VERSION


def adapter_format(model: nn.Module) -> AdapterFormat:
    """An adapter holds all that differs from the base: trained or loaded tensors, and changed buffers."""
    injected = injection(model)
    if injected is None:
        raise ConfigError("this model has no adapters. Pass the module that lk.inject was called on.")
    tensors, factors, key_of = tensors_by_name(model), factor_names(model), peft_keys(model)
    required = required_names(model)
    names = [name for name, tensor in tensors.items() if name in required or tensor.requires_grad]
    form = AdapterFormat(_peft_config(model, injected), {}, version=2)
    first: dict[Tensor, str] = {}
    for name in dict.fromkeys(names + changed_buffers(model)):
        if first.setdefault(tensors[name], name) == name:
            form.keys[name] = key_of[name]
        elif name not in factors:
            form.twins[key_of[name]] = first[tensors[name]]
    # PEFT expects tied token rows under the layer that its config names.
    for path in injected.lora.token_rows:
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
    return dict(_peft_keys_under(model, "", PREFIX))


def require_safe_adapter_folder(folder: Path) -> None:
    """Refuse a model's folder, because transformers would always load the adapter with that model."""
    has_config = any((folder / name).exists() for name in ("config.json", "model_index.json"))
    if has_config and any(any(folder.glob(pattern)) for pattern in _MODEL_FILES):
        raise ConfigError(
            f"{folder} holds a model, which would be loaded with this adapter on top from then on. "
            "Pick another folder."
        )
    require_no_checkpoint(folder)


def require_no_checkpoint(folder: Path) -> None:
    checkpoint = folder.parent if folder.name == "ema" else folder
    if (checkpoint / "COMPLETE").exists() and (checkpoint / "state.json").exists():
        raise ConfigError(
            f"{checkpoint} is a run's checkpoint, which this would damage. Pick another folder."
        )


def _peft_config(model: nn.Module, injected: Injection) -> dict[str, Any]:
    """The contents of adapter_config.json for a model's adapters."""
    lora, layers = injected.lora, {bare_path(path): layer for path, layer in adapted_layers(model).items()}
    names = list(paths_by_bare_name(model))
    targets = [name for name, layer in layers.items() if isinstance(layer, LowRank)]
    classes = type(unwrap(model)).__mro__
    kind = next(kind for kind in classes if not kind.__name__.startswith(("FSDP", "LoRA")))
    config = {
        peft_name: getattr(lora, ours) for peft_name, ours in _LORA_SETTINGS.items() if ours != "exclude"
    }
    config |= {
        "peft_type": "LORA",
        "task_type": _task_type(model, kind.__name__, injected),
        "base_model_name_or_path": getattr(model, "name_or_path", None) or None,
        "lora_alpha": lora.rank if lora.alpha is None else lora.alpha,
        # If there are fused experts, PEFT would apply a short name such as down_proj to them too.
        "target_modules": targets if fused_experts(model) else _target_selector(targets, names),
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
        config["lora_dropout"] = 0.0  # PEFT refuses dropout beside adapters on parameters.
        config |= {"target_parameters": parameters, "peft_version": "{}.{}.0".format(*_EXPERTS_VERSION)}
    if lora.token_rows:
        config["trainable_token_indices"] = {bare_path(p): list(ids) for p, ids in lora.token_rows.items()}
    if lora.keep_tied:
        config["ensure_weight_tying"] = True
    return config


def _refuse_other_tools(path: Path) -> None:
    if any(path.glob("adapter_model.*")) or any(path.glob("pytorch_lora_weights.*")):
        return
    for pattern, tool in _OTHER_TOOLS.items():
        if any(path.glob(pattern)) or (path.is_file() and path.match(pattern)):
            raise CheckpointError(
                f"{path} is in {tool}'s format, which lorakit doesn't read. Convert it to PEFT's format, or "
                f"merge it with {tool} and start from the merged model."
            )


def _read_peft(folder: Path) -> StoredAdapter:
    files = (folder / WEIGHTS_FILE, folder / "adapter_model.bin")
    tensors, metadata = _read_file(next(filter(Path.exists, files), files[0]))
    tensors = {
        bare_name(key): value
        for key, value in tensors.items()
        if not (_WRAPPER_COPY.search(key) and _WRAPPER_COPY.sub(".", key) in tensors)
    }
    config, tensors = undo_uniform(read_json(folder / CONFIG_FILE), tensors, metadata)
    return StoredAdapter(folder, config, tensors, metadata.get(READ_ELSEWHERE, "").split())


def _read_diffusers(file: Path) -> StoredAdapter:
    """In a pipeline's file, each key starts with the name of a part. Only the denoiser's are read."""
    tensors, metadata = _read_file(file)
    prefixes = {key: start[0] if (start := _PIPELINE_PART.match(key)) else "" for key in tensors}
    parts = sorted(set(prefixes.values()))
    if "" in parts:  # A model's own keys may start like a part's name.
        prefixes = {key: start if _TEXT_PART.match(start) else "" for key, start in prefixes.items()}
        parts = sorted(set(prefixes.values()))
    part = next((part for part in parts if not _TEXT_PART.match(part)), parts[0] if parts else "")
    own = {}
    for key in (key for key in tensors if prefixes[key] == part):
        name = key.removeprefix(part).removeprefix(PREFIX)
        for pattern, replacement in _DIFFUSERS_TO_PEFT.items():
            name = re.sub(pattern, replacement, name)
        own[name] = tensors[key]
    alphas = {
        name.removesuffix(".alpha"): float(own.pop(name)) for name in list(own) if name.endswith(".alpha")
    }
    try:
        settings = dict(json.loads(metadata.get(DIFFUSERS_SETTINGS, "{}")))
    except (ValueError, TypeError) as error:
        raise CheckpointError(f"can't read the settings in {file}: {error}. It is damaged.") from error
    config = {
        option.removeprefix(part): value for option, value in settings.items() if option.startswith(part)
    }
    return StoredAdapter(
        file,
        config or config_from_shapes(own, alphas),
        {PREFIX + name: value for name, value in own.items()},
        other_parts=[other.rstrip("._") for other in parts if other != part],
    )


def config_from_shapes(tensors: dict[str, Tensor], alphas: dict[str, float]) -> dict[str, Any]:
    """Infer the config of a file with no settings. A layer's scale is 1 unless it has an `alpha`."""
    suffix = ".lora_A.weight"
    ranks = {name.removesuffix(suffix): len(a) for name, a in tensors.items() if name.endswith(suffix)}
    if not ranks:
        return {}
    alphas = {layer: alphas.get(layer, rank) for layer, rank in ranks.items()}
    usual_rank, usual_alpha = (Counter(values.values()).most_common(1)[0][0] for values in (ranks, alphas))
    return {
        "r": usual_rank,
        "lora_alpha": usual_alpha,
        "target_modules": list(ranks),
        # A pattern that starts with ^ matches a whole name, which is how diffusers writes them.
        "rank_pattern": {f"^{layer}": rank for layer, rank in ranks.items() if rank != usual_rank},
        "alpha_pattern": {f"^{layer}": alpha for layer, alpha in alphas.items() if alpha != usual_alpha},
        "use_dora": any(name.endswith("lora_magnitude_vector") for name in tensors),
    }


def _read_file(file: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    if file.suffix == ".safetensors":
        tensors = read_tensors(file)
        with safe_open(file, "pt") as opened:
            return tensors, opened.metadata() or {}
    try:
        tensors = dict(torch.load(file, map_location="cpu", weights_only=True))
        return {key: value.detach() for key, value in tensors.items()}, {}
    except Exception as error:
        raise CheckpointError(f"{file} is damaged, or holds more than tensors.") from error


def _target_selector(targets: list[str], names: list[str]) -> list[str] | str:
    """The shortest `target_modules` that selects only `targets`: suffixes, whole names or a regex."""
    for selector in (sorted({name.rpartition(".")[2] for name in targets}), targets):
        wanted = set(selector)
        if {name for name in names if matches(name, wanted)} == set(targets):
            return selector
    return "|".join(map(re.escape, targets))


def _task_type(model: Any, class_name: str, injected: Injection) -> str | None:
    """PEFT's `task_type`. Its task wrappers pass `input_ids`, so audio and image models get None."""
    if getattr(model, "main_input_name", "input_ids") != "input_ids":
        return None
    if class_name.endswith("ForConditionalGeneration") and getattr(model.config, "is_encoder_decoder", False):
        return "SEQ_2_SEQ_LM"
    task = next((task for ending, task in _PEFT_TASKS.items() if class_name.endswith(ending)), None)
    # For a classifier PEFT expects the head in the file.
    return None if task == "SEQ_CLS" and not {"classifier", "score"} & set(injected.whole) else task


def _peft_keys_under(module: nn.Module, path: str, key: str) -> Iterator[tuple[str, str]]:
    factors = adapter_factors(module)
    inner = key + module.peft_base if isinstance(module, Adapted) else key
    for _, leaf, _ in own_tensors(module):
        yield path + leaf, key + factors[leaf].peft_key if leaf in factors else inner + leaf
    for name, child in child_slots(module).items():
        if child is not None:
            part = "" if name in WRAPPED_MODULE_NAMES else f"{name}."
            yield from _peft_keys_under(child, f"{path}{name}.", inner + part)
