"""The record of what lorakit has done to a model, and the only code that replaces a module's `forward`."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial, update_wrapper
from typing import TYPE_CHECKING, Any, Literal, Protocol, get_args

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from lorakit.compat.fsdp import fsdp_modules
from lorakit.compat.tensors import is_dtensor
from lorakit.errors import ConfigError
from lorakit.parallel import process
from lorakit.parallel.layout import Layout

if TYPE_CHECKING:
    from lorakit.lora.inject import Injection
    from lorakit.lora.weight_use import ReadWatch
    from lorakit.parallel.precision import ForwardParameters

#: The stages of the build that wrap a `forward`, from the innermost to the outermost.
Stage = Literal["compile", "no cache", "autocast", "fast paths", "tensor parallel", "recompute"]
#: Called as `wrapper(inner_forward, *args, **kwargs)`.
Wrapper = Callable[..., Any]


class GradientReducer(Protocol):
    """Averages gradients over the data ranks during backward. There is one for DDP and one for FSDP2.

    `no_sync` turns `syncing` off and on. After the last backward of a step, `sync_gradients` asks each rank
    whether it `has_unreduced` gradients, and whether it `has_unused` parameters, whose gradients counted as
    zeros. It then calls `finish` on every rank with the combined answers.
    """

    syncing: bool

    def set_syncing(self, syncing: bool) -> None: ...

    def has_unreduced(self) -> bool: ...

    def has_unused(self) -> bool: ...

    def finish(self, *, any_unreduced: bool, all_have_unused: bool) -> None: ...


@dataclass
class ParallelState:
    """How a model is spread over the ranks."""

    layout: Layout
    #: None if there is only one data rank.
    reducer: GradientReducer | None
    #: The parameters that FSDP2 doesn't shard. `sync_gradients` averages their gradients.
    replicated: list[Tensor]
    #: The parameters that the model had when it was parallelized.
    parameters: set[Tensor]
    device: torch.device

    def __reduce__(self) -> Any:
        # Process groups can't be copied, so a copy of a DDP model is an ordinary one-process model.
        return type(None), ()


@dataclass(frozen=True)
class ModelState:
    """Everything that lorakit keeps on a module. The first four fields are set on the model's root."""

    injection: "Injection | None" = None
    #: Detects code that uses an adapted layer's weight without calling the layer.
    read_watch: "ReadWatch | None" = None
    #: The names of the fast paths that are on, each with the modules that it has to check when it runs.
    fast_paths: Mapping[str, list[nn.Module]] = field(default_factory=dict)
    parallel: ParallelState | None = None
    #: CPU copies of this module's persistent buffers, with the values that they had before training.
    base_buffers: dict[str, Tensor] | None = None
    #: Swaps this module's parameters for local or cast ones during its forward.
    forward_parameters: "ForwardParameters | None" = None


_UNTOUCHED = ModelState()


def state_of(module: nn.Module) -> ModelState:
    return vars(module).get("_lorakit_state", _UNTOUCHED)


def update_state(module: nn.Module, **changes: Any) -> None:
    vars(module)["_lorakit_state"] = replace(state_of(module), **changes)


def add_fast_path(model: nn.Module, name: str, modules: Iterable[nn.Module] = ()) -> None:
    update_state(model, fast_paths={**state_of(model).fast_paths, name: list(modules)})


def parallel_state(model: nn.Module) -> ParallelState | None:
    return state_of(model).parallel


def is_distributed(model: nn.Module) -> bool:
    """Whether `parallelize` or the user has wrapped or sharded any part of the model."""
    wrappers = ("DistributedDataParallel", "FullyShardedDataParallel")
    return (
        any(parallel_state(module) or type(module).__name__ in wrappers for module in model.modules())
        or any(map(is_dtensor, model.parameters()))
        or bool(fsdp_modules(model))
    )


def loading_onto(model: nn.Module, device: str = "auto") -> AbstractContextManager[None]:
    """Inside the block, meta tensors are loaded onto `device`, by default the one `parallelize` chose."""
    state = parallel_state(model)
    if state is not None and device in ("cpu", "cuda") and device != state.device.type:
        raise ConfigError(
            f"lk.parallelize set this model up for {state.device.type}, so it can't be loaded on {device}. "
            "Pass device= to lk.parallelize, or to the call that starts the ranks."
        )
    return process.using_device(state.device.type if state and device == "auto" else device)


def wrap_forward(module: nn.Module, stage: Stage, wrapper: Wrapper) -> None:
    """Run the module's forward through `wrapper`. Wrappers nest in the order of `Stage`."""
    own, wrappers = _unwrapped(module)
    wrappers = sorted([*wrappers, (stage, wrapper)], key=lambda entry: get_args(Stage).index(entry[0]))
    # transformers inspects the signature of `forward`, which `update_wrapper` preserves.
    vars(module)["forward"] = update_wrapper(partial(_call_wrapped, own, wrappers), own, ["__name__"], [])


def is_wrapped(module: nn.Module, stage: Stage) -> bool:
    return stage in dict(_unwrapped(module)[1])


@contextmanager
def own_forward(module: nn.Module) -> Iterator[None]:
    """Inside the block, a module whose `forward` was replaced runs without lorakit's wrappers."""
    own, wrapped = _unwrapped(module)[0], vars(module).pop("forward")
    try:
        if module.forward != own:  # Someone else had replaced it before.
            vars(module)["forward"] = own
        yield
    finally:
        vars(module)["forward"] = wrapped


def _unwrapped(module: nn.Module) -> tuple[Any, ...]:
    """The module's own forward, and lorakit's wrappers around it."""
    forward = module.forward
    return forward.args if isinstance(forward, partial) and forward.func is _call_wrapped else (forward, [])


def _call_wrapped(forward: Any, wrappers: list[tuple[Stage, Wrapper]], /, *args: Any, **kwargs: Any) -> Any:
    for _, wrapper in wrappers:
        forward = partial(wrapper, forward)
    return forward(*args, **kwargs)


_optimizer_hook: RemovableHandle | None = None


def mark_stale(parameters: Iterable[Tensor], reason: Literal["replaced", "frozen"] | None) -> None:
    """Mark parameters that no longer train, so that an optimizer made too early fails at its first step.

    A `reason` of None removes the mark.
    """
    global _optimizer_hook
    for parameter in parameters:
        vars(parameter)["_lorakit_stale"] = reason
    if reason is None:
        return
    # Ranks clear the global hooks between jobs, so an earlier hook may be gone.
    if _optimizer_hook is not None:
        _optimizer_hook.remove()
    _optimizer_hook = register_optimizer_step_pre_hook(_check_not_stale)


def _check_not_stale(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    reasons = {vars(parameter).get("_lorakit_stale") for parameter in parameters}
    if "replaced" in reasons:
        cause = "lk.parallelize has replaced"
    elif reasons == {"frozen"} and not all(parameter.requires_grad for parameter in parameters):
        cause = "lk.inject has frozen, and none of the adapters"
    else:
        return
    raise ConfigError(
        f"this optimizer holds stale parameters that {cause}, so its steps would train nothing. "
        "Make the optimizer after lk.inject and lk.parallelize."
    )
