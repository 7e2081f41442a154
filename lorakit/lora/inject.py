"""Find the layers that a LoRA names, and adapt them."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import nn

from lorakit.errors import ConfigError, nearest, some
from lorakit.lora.base_buffers import watch_buffers
from lorakit.lora.config import LoRA, ends_like, matches
from lorakit.lora.layers import AdaptedConv1D, AdaptedLinear, adapt, adapted_layers, kind_of, seed_for
from lorakit.parallel import guards
from lorakit.parallel.forward_parameters import forward_parameters
from lorakit.parallel.state import is_distributed


@dataclass
class Injection:
    """What `inject` did to a model, kept on it for saving and loading."""

    lora: LoRA
    #: The modules that train whole.
    whole: list[str]
    #: Groups of names that were one tensor until `also_train` gave some of them their own.
    untied: list[list[str]]
    #: The names that an adapter file has filled, which base weights must not overwrite.
    loaded: set[str] = field(default_factory=set)


def injection(model: nn.Module) -> Injection | None:
    return vars(model).get("_lorakit_injection")


def inject(model: nn.Module, lora: LoRA) -> int:
    """Add adapters to `model` in place and freeze its base. Returns how many layers were adapted.

    An adapted layer keeps its `weight` and gains `lora_A` (rank, in) and `lora_B` (out, rank), in fp32.
    The model may be on meta. Call this before `parallelize` and before making the optimizer.
    """
    if is_distributed(model):
        raise ConfigError(
            "this model is already parallelized, so new adapters would never be synchronised. "
            "Call lk.inject before lk.parallelize."
        )
    if adapted_layers(model):
        raise ConfigError("this model already has adapters. Build it anew, or lk.merge them first.")
    modules = dict(model.named_modules())
    whole = [name for name in modules if matches(name, lora.also_train)]
    _require_each_matches("also_train entry", lora.also_train, modules)
    targets = _targets(model, lora, whole)

    model.requires_grad_(False)
    guards.mark(model.parameters(), "frozen")
    untied = _train_whole(model, whole)
    for name in targets:
        adapt(
            modules[name],
            rank=lora.rank_for(name),
            scale=lora.scale_for(name),
            dropout=lora.dropout,
            dora=lora.dora,
            seed=seed_for(lora.seed, name),
        )
    for module in modules.values():
        if isinstance(module, nn.TransformerEncoderLayer):
            # Its fused inference path reads the weights directly, unless it sees a hook.
            forward_parameters(module)
    watch_buffers(model)
    guards.refuse_meta_forward(model)
    vars(model)["_lorakit_injection"] = Injection(lora, whole, untied)
    return len(targets)


def _targets(model: nn.Module, lora: LoRA, whole: list[str]) -> list[str]:
    modules = dict(model.named_modules())
    adaptable = [name for name, module in modules.items() if kind_of(module)]
    if isinstance(lora.targets, str) and lora.targets.lower() == "all-linear":
        head = _head(model)
        linears = (AdaptedLinear, AdaptedConv1D)
        names = [n for n in adaptable if kind_of(modules[n]) in linears and modules[n] is not head]
    else:
        _require_each_matches("target", lora.targets, modules, hints=adaptable)
        names = [name for name in modules if matches(name, lora.targets)]
    inside_whole = tuple(f"{name}." for name in whole)
    names = [
        name
        for name in names
        if not (lora.exclude and matches(name, lora.exclude)) and not f"{name}.".startswith(inside_whole)
    ]
    if not names:
        raise ConfigError(
            f"no layer is left to adapt for targets={lora.targets!r}. Check `exclude` and `also_train`; "
            f"the layers that can take an adapter are: {some(adaptable) or 'none'}."
        )
    for name in names:
        _require_adaptable(name, modules[name], modules[name.rpartition(".")[0]])
    for pattern in (*lora.rank_pattern, *lora.alpha_pattern):
        if not any(ends_like(name, pattern) for name in names):
            raise ConfigError(f"no target matches the pattern {pattern!r}. Nearest: {_hint(pattern, names)}.")
    return names


def _head(model: nn.Module) -> nn.Module | None:
    if not hasattr(model, "base_model_prefix"):
        return None
    output = model.get_output_embeddings()  # type: ignore[operator]
    return output if output is not None else getattr(model, "score", getattr(model, "classifier", None))


def _require_each_matches(
    what: str, selector: str | Iterable[str], names: Iterable[str], hints: Iterable[str] | None = None
) -> None:
    for wanted in [selector] if isinstance(selector, str) else selector:
        if not any(matches(name, wanted if isinstance(selector, str) else [wanted]) for name in names):
            message = f"no layer matches {what} {wanted!r}. Nearest: {_hint(wanted, hints or names)}."
            if isinstance(selector, str):
                message += " A string is a regex for the whole name; plain names go in a list."
            raise ConfigError(message)


def _hint(wanted: str, names: Iterable[str]) -> str:
    parts = wanted.count(".") + 1
    return nearest(wanted, (".".join(name.split(".")[-parts:]) for name in names if name))


def _require_adaptable(name: str, module: nn.Module, parent: nn.Module) -> None:
    if kind_of(module) is None:
        reason = f"it is a {type(module).__name__}, not a linear, embedding or convolution layer"
    elif isinstance(parent, nn.MultiheadAttention):
        reason = "nn.MultiheadAttention reads its weight without calling it, so an adapter would do nothing"
    elif getattr(module, "groups", 1) != 1:
        reason = "it is a grouped convolution"
    else:
        return
    raise ConfigError(f"can't adapt {name!r}: {reason}. Narrow `targets`, or add it to `exclude`.")


def _train_whole(model: nn.Module, whole: list[str]) -> list[list[str]]:
    """Make these modules trainable in fp32. As in PEFT, a tied weight gets its own copy."""
    names_of = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names_of[parameter].append(name)
    untied = []
    for module in {inner for name in whole for inner in model.get_submodule(name).modules()}:
        for name, parameter in list(module.named_parameters(recurse=False)):
            if not parameter.is_floating_point():
                continue
            if parameter.dtype != torch.float32:
                forward_parameters(module).dtype = parameter.dtype
            if len(names_of[parameter]) > 1:
                untied.append(names_of[parameter])
                setattr(module, name, nn.Parameter(parameter.detach().to(torch.float32, copy=True)))
            else:
                parameter.data = parameter.data.float()
                parameter.requires_grad_(True)
    return sorted(untied)
