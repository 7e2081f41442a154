"""An adapter's files as PEFT or diffusers wrote them, read into PEFT's words."""

import json
import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from lorakit.errors import CheckpointError
from lorakit.files import read_json, read_tensors
from lorakit.parallel.model_tensors import bare_name

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
DIFFUSERS_FILE = "pytorch_lora_weights.safetensors"
#: In a safetensors file's metadata: diffusers' settings, and our list of weights that other code reads.
DIFFUSERS_SETTINGS, READ_ELSEWHERE = "lora_adapter_metadata", "lorakit_read_elsewhere"
PREFIX = "base_model.model."
_PIPELINE_PART = re.compile(r"(unet|transformer(_\d)?|text_encoder(_\d)?)\.")
_DIFFUSERS_SPELLINGS = {
    r"\.(lora|lora_linear_layer)\.down\.": ".lora_A.",
    r"\.(lora|lora_linear_layer)\.up\.": ".lora_B.",
    r"(?<=\.lora_magnitude_vector)\.weight$": "",
}
#: With grown embeddings PEFT also stores the insides of its wrappers, beside the module that trained.
_SPARE = re.compile(r"\.(modules_to_save|original_module)\.")


@dataclass
class StoredAdapter:
    path: Path
    config: dict[str, Any]
    #: By PEFT's keys.
    tensors: dict[str, Tensor]
    read_elsewhere: list[str] = field(default_factory=list)
    #: The other parts of a pipeline that the file has adapters for.
    other_parts: list[str] = field(default_factory=list)


def read_adapter(path: Path) -> StoredAdapter:
    """A folder of PEFT's or of diffusers', or diffusers' file by itself."""
    if (path / CONFIG_FILE).is_file():
        return _read_peft(path)
    for file in (path, path / DIFFUSERS_FILE, path / "pytorch_lora_weights.bin"):
        if file.is_file():
            return _read_peft(file.parent) if file.stem == "adapter_model" else _read_diffusers(file)
    raise CheckpointError(f"{path} is no adapter folder: it has no {CONFIG_FILE}, and no {DIFFUSERS_FILE}.")


def _read_peft(folder: Path) -> StoredAdapter:
    legacy = folder / "adapter_model.bin"
    is_legacy = legacy.exists() and not (folder / WEIGHTS_FILE).exists()
    tensors, metadata = _read_file(legacy if is_legacy else folder / WEIGHTS_FILE)
    tensors = {
        bare_name(key): value
        for key, value in tensors.items()
        if not (_SPARE.search(key) and _SPARE.sub(".", key) in tensors)
    }
    read_elsewhere = metadata.get(READ_ELSEWHERE, "").split()
    return StoredAdapter(folder, read_json(folder / CONFIG_FILE), tensors, read_elsewhere)


def _read_diffusers(file: Path) -> StoredAdapter:
    """A model's file has bare names. A pipeline's has each part's name first, and the denoiser's is taken."""
    tensors, metadata = _read_file(file)
    if any(key.startswith(("lora_unet_", "lora_te")) for key in tensors):
        raise CheckpointError(
            f"{file} is in Kohya's format, which lorakit doesn't read. Load it with diffusers' "
            "load_lora_weights, and save it again with save_lora_adapter."
        )
    starts = [_PIPELINE_PART.match(key) for key in tensors]
    parts = sorted({start[0] for start in starts if start}) if all(starts) else []
    part = next((part for part in parts if not part.startswith("text")), parts[0] if parts else "")
    own = {}
    for key in (key for key in tensors if key.startswith(part)):
        name = key.removeprefix(part).removeprefix(PREFIX)
        for theirs, pefts in _DIFFUSERS_SPELLINGS.items():
            name = re.sub(theirs, pefts, name)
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
        config or _config_from_shapes(own, alphas),
        {PREFIX + name: value for name, value in own.items()},
        other_parts=[other.rstrip(".") for other in parts if other != part],
    )


def _config_from_shapes(tensors: dict[str, Tensor], alphas: dict[str, float]) -> dict[str, Any]:
    """A file with no settings has a scale of 1, unless a layer has an `alpha` beside its factors."""
    ranks = {
        n.removesuffix(".lora_A.weight"): len(a) for n, a in tensors.items() if n.endswith(".lora_A.weight")
    }
    if not ranks:
        return {}
    alphas = {layer: alphas.get(layer, rank) for layer, rank in ranks.items()}
    usual_rank, usual_alpha = (Counter(values.values()).most_common(1)[0][0] for values in (ranks, alphas))
    return {
        "r": usual_rank,
        "lora_alpha": usual_alpha,
        "target_modules": list(ranks),
        # With ^ a pattern is a whole name, as diffusers writes it.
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
