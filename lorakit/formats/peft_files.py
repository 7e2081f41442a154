"""`lk.save_adapter` and `lk.load_adapter`: move a model's adapter to and from PEFT's and diffusers' files."""

import copy
import math
import re
import warnings
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lorakit.errors import CheckpointError, ConfigError, MissingKeyError, some
from lorakit.files import StrPath, place_to_read, place_to_write
from lorakit.formats.earlier_layouts import in_current_layout
from lorakit.formats.kohya import in_diffusers_names
from lorakit.formats.peft_format import (
    PREFIX,
    StoredAdapter,
    adapter_format,
    lora_of,
    peft_keys,
    read_adapter,
    require_safe_adapter_folder,
    required_names,
    stored_token_rows,
    swaps_experts_sides,
)
from lorakit.lora.config import AdapterPlan, matches
from lorakit.lora.experts import AdaptedParameters, by_expert, weight_names
from lorakit.lora.inject import inject, injected_root, injection, remember_buffers
from lorakit.lora.layers import adapted_layers
from lorakit.lora.targets import unmatched_patterns
from lorakit.lora.token_rows import token_layers
from lorakit.parallel import process, shards
from lorakit.parallel.model_tensors import (
    bare_name,
    bare_path,
    finish_loading,
    load_shard,
    parameter_owners,
    paths_by_bare_name,
    reshard,
    tensors_by_name,
)
from lorakit.parallel.state import is_distributed

_FACTOR_KEY = re.compile(rf"{re.escape(PREFIX)}(.*?)(?:\.base_layer)*\.?lora_(?:embedding_)?A(?:\.weight)?")


def save_adapter(model: nn.Module, folder: StrPath) -> None:
    """Write the model's adapters, and anything else that training changed, to a folder that PEFT loads.

    Like a run's export, it has one rank and one scale, which every server reads alike. Call it on every
    rank: shards are gathered and rank 0 writes.
    """
    model, path = injected_root(model), place_to_write(folder)
    reshard(model)
    form, state = adapter_format(model), tensors_by_name(model)
    if empty := [name for name in form.keys if state[name].is_meta]:
        raise ConfigError(f"{some(empty)} have no values yet. Call lk.load_weights or lk.init_weights first.")
    tensors = dict(shards.full_tensors({name: state[name] for name in form.keys}))

    def write() -> None:
        require_safe_adapter_folder(path)
        form.write(path, tensors, uniform=True)
        for caveat in form.caveats():
            warnings.warn(caveat, stacklevel=2)

    process.on_first_rank(write)


def load_adapter(model: nn.Module, folder: StrPath) -> None:
    """Load a PEFT, diffusers, kohya or ComfyUI adapter into `model`, sharded or not. Every rank reads it.

    A model with no adapters gets the ones that the folder describes, and rows for any added tokens. If the
    adapter doesn't fit, the error says where, and no weight is changed.
    """
    stored = _read_for(injected_root(model), place_to_read(folder))
    if injection(injected_root(model)):
        model = injected_root(model)
    else:
        lora = _plan_of(model, stored)
        # Try it on a meta copy first, so that an adapter that doesn't fit changes nothing.
        if not is_distributed(model):
            trial = _meta_copy(model)
            if vocabulary := _grown_vocabulary(model, stored, lora):
                trial.resize_token_embeddings(vocabulary, mean_resizing=False)  # type: ignore[operator]
            inject(trial, lora)
            _checked_tensors(trial, stored)
            if vocabulary:
                model.resize_token_embeddings(vocabulary)  # type: ignore[operator]
        inject(model, lora)
    reshard(model)
    tensors, state = _checked_tensors(model, stored), tensors_by_name(model)
    remember_buffers(model)
    for name, value in tensors.items():
        load_shard(model, state[name], value)
    filled = {state[name] for name in tensors}
    injection(model).loaded |= {name for name in state if state[name] in filled}  # type: ignore[union-attr]
    note_outside_reads(model, stored.read_elsewhere)
    finish_loading(model)
    if process.rank() == 0:
        for note in _left_out(stored):
            warnings.warn(note, stacklevel=2)


def _left_out(stored: StoredAdapter) -> list[str]:
    return [f"{stored.path} also adapts {part}, which isn't loaded." for part in stored.other_parts]


def note_outside_reads(model: nn.Module, names: list[str]) -> None:
    """Mark the layers whose weights the model read directly, without calling them, during training."""
    for path, layer in adapted_layers(model).items():
        layer.lora_read_elsewhere |= bare_path(path) in names


def check_adapter(model: nn.Module, path: Path) -> list[str]:
    """Raise the error that loading this adapter would raise. Returns notes on what it would leave out."""
    _checked_tensors(model, stored := _read_for(model, path))
    return _left_out(stored)


def described_lora(model: nn.Module, folder: Path) -> AdapterPlan:
    """The plan that gives this model the adapters that are stored in `folder`."""
    return _plan_of(model, _read_for(model, folder))


def _read_for(model: nn.Module, path: Path) -> StoredAdapter:
    return in_diffusers_names(model, in_current_layout(model, read_adapter(path)))


def _plan_of(model: nn.Module, stored: StoredAdapter) -> AdapterPlan:
    """Take the layers from the stored keys, because PEFT's config may name layers that the model lacks."""
    lora, paths = lora_of(stored.config, stored.path), paths_by_bare_name(model)
    adapted = list(dict.fromkeys(found[1] for key in stored.tensors if (found := _FACTOR_KEY.fullmatch(key))))
    if not adapted:
        raise CheckpointError(
            f"{stored.path} holds no LoRA weights under PEFT's keys ({PREFIX}...lora_A.weight)."
        )
    wanted = stored.config.get("target_parameters") or ()
    parameters = [
        f"{paths[name]}.{weight}"
        for name in adapted
        if wanted and name in paths
        for weight in weight_names(model.get_submodule(paths[name]))
        if matches(f"{name}.{weight}", wanted)
    ]
    owners = {bare_path(name.rpartition(".")[0]) for name in parameters}
    layers = [name for name in adapted if name not in owners]
    names = [*layers, *map(bare_path, parameters)]
    unused = set(unmatched_patterns([*lora.rank_pattern, *lora.alpha_pattern], names))
    whole = [entry for entry in lora.also_train if any(matches(name, [entry]) for name in paths)]
    keep_tied = bool(stored.config.get("ensure_weight_tying") and whole)
    return replace(
        AdapterPlan.of(lora),
        targets=layers,
        whole_names=True,
        experts=bool(parameters),
        parameters=parameters,
        exclude=(),
        also_train=[*whole, *(_tied_to(model, whole) if keep_tied else ())],
        keep_tied=keep_tied,
        token_rows=stored_token_rows(model, stored.config),
        rank_pattern={p: rank for p, rank in lora.rank_pattern.items() if p not in unused},
        alpha_pattern={p: alpha for p, alpha in lora.alpha_pattern.items() if p not in unused},
    )


def _tied_to(model: nn.Module, entries: list[str]) -> list[str]:
    owners, modules = parameter_owners(model), dict(model.named_modules())
    named = [module for path, module in modules.items() if matches(bare_path(path), entries)]
    twins = {twin for module in named for p in module.parameters(recurse=False) for twin, _ in owners[p]}
    return [path for path, module in modules.items() if module in twins and module not in named]


def _checked_tensors(model: nn.Module, stored: StoredAdapter) -> dict[str, Tensor]:
    """Check that the stored tensors fit the model, and return them under the model's names."""
    path, state, key_of = stored.path, tensors_by_name(model), peft_keys(model)
    name_of = {PREFIX + bare_name(name): name for name in state} | {key: name for name, key in key_of.items()}
    tensors = {name_of[key]: value for key, value in stored.tensors.items() if key in name_of}
    present = {state[name] for name in tensors} | {layer.lora_tokens for layer in _with_new_rows(model)}
    if absent := sorted(key_of[name] for name in required_names(model) if state[name] not in present):
        raise MissingKeyError(f"{path} lacks {some(absent)}. Was it made for another model or other targets?")
    if unknown := [key for key in stored.tensors if key not in name_of]:
        fix = "Add the same tokens." if "token_adapter" in unknown[0] else "Check its targets."
        raise CheckpointError(f"the model has no place for {some(unknown)} from {path}. {fix}")
    _transpose_old_experts(model, stored, tensors)
    by_tensor = defaultdict(list)
    for name, value in tensors.items():
        if value.shape != state[name].shape:
            raise CheckpointError(
                f"{name} is {tuple(value.shape)} in {path} but {tuple(state[name].shape)} in the model. Use "
                "the base that it was trained on, with the same vocabulary, and no adapters or the same rank."
            )
        by_tensor[state[name]].append(name)
    for first, *others in by_tensor.values():
        if differing := [name for name in others if not torch.equal(tensors[name], tensors[first])]:
            raise CheckpointError(
                f"{first} and {differing[0]} are one tensor in the model, but differ in {path}. Untie them."
            )
    _require_same_settings(model, stored)
    return tensors


def _with_new_rows(model: nn.Module) -> dict[Any, tuple[int, ...]]:
    """The layers whose tokens' rows an adapter may lack, and those tokens."""
    injected = injection(model)
    return token_layers(model, injected.lora.token_rows) if injected and injected.lora.has_new_rows else {}


def _require_same_settings(model: nn.Module, stored: StoredAdapter) -> None:
    lora = lora_of(stored.config, stored.path)
    rows = _with_new_rows(model) | token_layers(model, stored_token_rows(model, stored.config))
    for path, layer in adapted_layers(model).items():
        for suffix, scale in layer.scales().items():
            name = bare_path(path) + suffix
            if not math.isclose(scale, lora.scale_for(name)):
                raise CheckpointError(
                    f"{stored.path} scales {name} by {lora.scale_for(name):g} but the model by {scale:g}. "
                    "Use the same alpha, or load it into a model with no adapters."
                )
        if (ids := vars(layer).get("lora_token_ids")) != rows.get(layer):
            raise CheckpointError(
                f"{stored.path} trains the tokens {rows.get(layer)} of {path}, but the model {ids}. "
                "Add the same tokens in the same order."
            )


def _transpose_old_experts(model: nn.Module, stored: StoredAdapter, tensors: dict[str, Tensor]) -> None:
    """Before 0.19, PEFT assumed that fused weights are (experts, inputs, outputs), and stored (B A)^T."""
    lora = lora_of(stored.config, stored.path)
    for path, layer in adapted_layers(model).items():
        if not isinstance(layer, AdaptedParameters) or getattr(layer, "is_transposed", False):
            continue
        names = [(f"{path}.{weight}", f"{weight}_lora_A") for weight in layer.lora_weights]
        # Before 0.18 the config has no version, but the shapes show it unless all weights are square.
        is_old = swaps_experts_sides(stored.config) or any(
            tensors[f"{name}_lora_A"].shape[-1] != layer.lora_factors[a].shape[1] for name, a in names
        )
        if not is_old:
            continue
        for name, _ in names:
            lora_A, lora_B = tensors[f"{name}_lora_A"], tensors[f"{name}_lora_B"]
            experts, rest = divmod(len(lora_A), lora.rank_for(bare_path(name)))
            if experts > 1 and not rest and lora_B.shape[-1] == len(lora_A):
                old_A, old_B = by_expert(lora_A, lora_B, experts)
                tensors[f"{name}_lora_A"] = old_B.mT.flatten(0, 1)
                tensors[f"{name}_lora_B"] = old_A.permute(2, 1, 0).flatten(1)


def _grown_vocabulary(model: Any, stored: StoredAdapter, lora: AdapterPlan) -> int | None:
    """The vocabulary size that the adapter's added tokens need, if the model can and must grow to it."""
    if not hasattr(model, "resize_token_embeddings") or any(p.is_meta for p in model.parameters()):
        return None
    try:
        embedding = model.get_input_embeddings()
    except NotImplementedError:
        return None
    if not isinstance(embedding, nn.Embedding):
        return None
    key = PREFIX + next(bare_path(path) for path, module in model.named_modules() if module is embedding)
    keys = [f"{key}.{inner}weight" for inner in ("", "base_layer.", "token_adapter.base_layer.")]
    sizes = [len(stored.tensors[key]) for key in keys if key in stored.tensors]
    needed = max([0, *sizes, *(max(ids) + 1 for ids in lora.token_rows.values())])
    return needed if needed > len(embedding.weight) else None


def _meta_copy(model: nn.Module) -> nn.Module:
    copies: dict[int, Any] = {
        id(p): nn.Parameter(p.detach().to("meta"), p.requires_grad) for p in model.parameters()
    }
    copies |= {id(buffer): buffer.to("meta") for buffer in model.buffers()}
    attributes = (value for module in model.modules() for value in vars(module).values())
    return copy.deepcopy(model, {id(x): x for x in attributes if isinstance(x, Tensor)} | copies)
