"""Adding adapters to a model, and switching them off for a while.

Training also changes some buffers, such as a batch norm's statistics. To get the base model back, each module
copies its persistent buffers to the CPU at its first forward, or before an adapter file overwrites them.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from lorakit.compat.modules import buffer_slots, own_tensors
from lorakit.errors import ConfigError, some
from lorakit.lora.config import AdapterPlan, LoRA
from lorakit.lora.experts import adapt_parameters
from lorakit.lora.layers import adapt, adapted_layers, seed_for
from lorakit.lora.targets import Targets
from lorakit.lora.token_rows import adapt_rows, token_layers
from lorakit.lora.weight_use import watch_reads
from lorakit.parallel.model_tensors import bare_path, parameter_owners, refuse_meta_forward, unwrap
from lorakit.parallel.precision import forward_parameters
from lorakit.parallel.state import is_distributed, mark_stale, state_of, update_state


def inject(model: nn.Module, lora: LoRA) -> int:
    """Add adapters to `model` in place and freeze its base. Returns how many layers were adapted.

    An adapted layer keeps its `weight` and gains `lora_A` (rank, in) and `lora_B` (out, rank), in fp32.
    The model may be on meta. Call this before `parallelize` and before making the optimizer.
    """
    base_parameters = list(model.parameters())
    count = add_adapters(model, lora)
    # These two catch mistakes in the user's own loop: an optimizer made too early, and missing weights.
    mark_stale(base_parameters, "frozen")
    refuse_meta_forward(model)
    return count


def add_adapters(model: nn.Module, lora: LoRA) -> int:
    """The "adapt" stage of the build: `inject` without its checks on the user's own loop."""
    if is_distributed(model):
        raise ConfigError(
            "this model is already parallelized, so new adapters would never be synchronised. "
            "Call lk.inject before lk.parallelize."
        )
    if adapted_layers(model):
        raise ConfigError("this model already has adapters. Build it again, or lk.merge them first.")
    plan = AdapterPlan.of(lora)
    targets = Targets(model, plan)
    parameters: dict[str, dict[str, tuple[int, float]]] = defaultdict(dict)
    for name in targets.parameters:
        path, _, leaf = name.rpartition(".")
        parameters[path][leaf] = plan.rank_for(bare_path(name)), plan.scale_for(bare_path(name))
    rows = token_layers(model, plan.token_rows)
    _refuse_overlap_with_token_rows(model, [*targets.layers, *parameters, *targets.whole], rows)

    model.requires_grad_(False)
    untied = _train_in_full(model, targets.whole, plan.keep_tied)
    for path in targets.layers:
        adapt(
            model.get_submodule(path),
            rank=plan.rank_for(bare_path(path)),
            scale=plan.scale_for(bare_path(path)),
            dropout=plan.dropout,
            dora=plan.dora,
            seed=seed_for(plan.seed, path),
        )
    for path, settings in parameters.items():
        adapt_parameters(model.get_submodule(path), settings, seed_for(plan.seed, path))
    adapt_rows(rows)
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoderLayer):
            # Its fused inference path reads the weights directly, and is turned off if the layer has any
            # hook.
            forward_parameters(module)
    _watch_buffers(model)
    watch_reads(model)
    update_state(model, injection=Injection(plan, targets.whole, untied))
    return len(targets.layers) + len(parameters)


@contextmanager
def without_adapters(model: nn.Module) -> Iterator[None]:
    """Inside this block `model` gives its base model's outputs, in any layout. No weight is copied or sent.

    Buffers that training has changed, such as a batch norm's statistics, also have their base values. The
    training mode and autograd are unaffected. A model with `also_train` modules is refused, because their
    base values have been overwritten.
    """
    layers = list(adapted_layers(model).values())
    if not layers:
        raise ConfigError("this model has no adapters to leave out. Call lk.inject or lk.load_adapter first.")
    injections = filter(None, map(injection, model.modules()))
    if whole := [name for injected in injections for name in injected.whole]:
        raise ConfigError(
            f"the base's values of {some(whole)} are gone, because modules in also_train and new heads are "
            "trained in place. Adapt them with targets= instead, or build the base as a separate model."
        )
    were_on = [layer.lora_on for layer in layers]
    try:
        for layer in layers:
            layer.lora_on = False
        with _with_base_buffers(model):
            yield
    finally:
        for layer, was_on in zip(layers, were_on, strict=True):
            layer.lora_on = was_on


@dataclass
class Injection:
    """What `inject` did to a model. Saving and loading adapters needs it."""

    lora: AdapterPlan
    #: The names of the modules that are trained in full.
    whole: list[str]
    #: Groups of names that were one tied tensor until `also_train` gave some of them their own copy.
    untied: list[list[str]]
    #: The names of the tensors loaded from an adapter file, which base weights must not overwrite.
    loaded: set[str] = field(default_factory=set)


def injection(model: nn.Module) -> Injection | None:
    return state_of(model).injection


def injected_root(model: nn.Module) -> nn.Module:
    """The module that `inject` was called on. `model` may be a wrapper around it, such as DDP's."""
    inner = unwrap(model)
    return next(module for module in model.modules() if injection(module) or module is inner)


def remember_buffers(model: nn.Module) -> None:
    """Remember the current value of each buffer that has no base value yet."""
    for module in model.modules():
        _remember_buffers_of(module)


def remember_base_value(model: nn.Module, name: str, value: Any) -> None:
    """Remember `value` as the base value of the tensor `name`, if that is a buffer."""
    path, _, key = name.rpartition(".")
    with suppress(AttributeError):  # A name in a wrapper's state_dict may not be a module's path.
        module = model.get_submodule(path)
        if (kept := state_of(module).base_buffers) is not None and key in buffer_slots(module):
            kept[key] = value[...].to("cpu", copy=True)


def changed_buffers(model: nn.Module) -> list[str]:
    """The names of the buffers that training has changed."""
    return [
        f"{path}.{key}".lstrip(".")
        for path, module in model.named_modules()
        for _, key, buffer, base in _with_base_values(module)
        if not torch.equal(buffer.cpu(), base.to(buffer.dtype))
    ]


def _refuse_overlap_with_token_rows(model: nn.Module, paths: list[str], rows: Collection[nn.Module]) -> None:
    for path in paths:
        if any(module in rows for module in model.get_submodule(path).modules()):
            raise ConfigError(
                f"the added tokens' rows train in {path}, so it can't also be a target, or be in also_train "
                "without the layer that it is tied to. Leave it out, or name both the embedding and the "
                "head in also_train."
            )


def _train_in_full(model: nn.Module, whole: list[str], keep_tied: bool) -> list[list[str]]:
    """Make these modules trainable in fp32. As in PEFT, a tied weight gets its own copy by default.

    Returns the groups of names that were untied.
    """
    names_of: dict[Tensor, list[str]] = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names_of[parameter].append(name)
    owners, untied = parameter_owners(model), []
    modules = {inner for name in whole for inner in model.get_submodule(name).modules()}
    for module in modules:
        for name, parameter in list(module.named_parameters(recurse=False)):
            if not parameter.is_floating_point():
                continue
            stays_tied = keep_tied and all(owner in modules for owner, _ in owners[parameter])
            is_copied = len(owners[parameter]) > 1 and not stays_tied
            if parameter.dtype != torch.float32:
                readers = [module] if is_copied else [owner for owner, _ in owners[parameter]]
                for owner in readers:
                    forward_parameters(owner).dtype = parameter.dtype
            if is_copied:
                untied.append(names_of[parameter])
                setattr(module, name, nn.Parameter(parameter.detach().to(torch.float32, copy=True)))
            else:
                parameter.data = parameter.data.float()
                parameter.requires_grad_(True)
    return sorted(untied)


def _watch_buffers(model: nn.Module) -> None:
    """Make each module remember its buffers' values at its first forward."""
    for module in model.modules():
        if _persistent_buffers(module):
            update_state(module, base_buffers={})
            module.register_forward_pre_hook(_remember_buffers_of)


@contextmanager
def _with_base_buffers(model: nn.Module) -> Iterator[None]:
    """Inside the block the model uses copies of the base's buffers, and its own stay unchanged."""
    remember_buffers(model)
    swapped = [entry for module in model.modules() for entry in _with_base_values(module)]
    try:
        for slots, key, buffer, base in swapped:
            slots[key] = base.to(buffer, copy=True)
        yield
    finally:
        for slots, key, buffer, _ in swapped:
            slots[key] = buffer


def _remember_buffers_of(module: nn.Module, args: Any = ()) -> None:
    kept = state_of(module).base_buffers
    if kept is not None:
        for key, buffer in _persistent_buffers(module).items():
            if key not in kept and not buffer.is_meta:
                kept[key] = buffer.detach().to("cpu", copy=True)


def _persistent_buffers(module: nn.Module) -> dict[str, Tensor]:
    return {key: tensor for table, key, tensor in own_tensors(module) if table is buffer_slots(module)}


def _with_base_values(module: nn.Module) -> list[tuple[dict[str, Any], str, Tensor, Tensor]]:
    """For each buffer with a remembered base value: its table, its key, the buffer and that value."""
    kept = state_of(module).base_buffers or {}
    return [
        (buffer_slots(module), key, b, kept[key])
        for key, b in _persistent_buffers(module).items()
        if key in kept
    ]
