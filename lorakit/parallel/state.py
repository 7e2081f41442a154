"""What `parallelize` did to a model, kept on it for the other building blocks."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from lorakit.compat.tensors import is_dtensor
from lorakit.errors import ConfigError
from lorakit.parallel import process
from lorakit.parallel.layout import Layout
from lorakit.parallel.model_tensors import fsdp_modules


class Engine(Protocol):
    """What averages gradients over the data ranks during backward: DDP's reducer, or FSDP2.

    `no_sync` switches `syncing` off and on. After the last backward of a step, `sync_gradients` asks every
    rank whether it `has_unreduced` gradients, and whether it `has_unused` parameters, for which zeros stood
    in. It then calls `finish` on all of them with the combined answers.
    """

    syncing: bool

    def set_syncing(self, syncing: bool) -> None: ...

    def has_unreduced(self) -> bool: ...

    def has_unused(self) -> bool: ...

    def finish(self, *, any_unreduced: bool, all_have_unused: bool) -> None: ...


@dataclass
class ParallelState:
    layout: Layout
    #: None where there is one data rank.
    engine: Engine | None = None
    #: Parameters that FSDP2 leaves whole. Only `sync_gradients` averages their gradients.
    replicated: list[Tensor] = field(default_factory=list)
    #: All that the layout covers. Any other was added to the model afterwards.
    parameters: set[Tensor] = field(default_factory=set)
    #: Where the model computes.
    device: torch.device = field(default_factory=process.device)

    def __reduce__(self) -> Any:
        # Process groups can't be copied. A copy of a DDP model is an ordinary one-process model.
        return type(None), ()


def parallel_state(model: nn.Module) -> ParallelState | None:
    return vars(model).get("_lorakit_parallel_state")


def set_parallel_state(model: nn.Module, state: ParallelState) -> None:
    vars(model)["_lorakit_parallel_state"] = state


def loading_onto(model: nn.Module, device: str = "auto") -> AbstractContextManager[None]:
    """Around a load: tensors on meta go to `device`, or where `parallelize` has put the model."""
    state = parallel_state(model)
    if state is not None and device in ("cpu", "cuda") and device != state.device.type:
        raise ConfigError(
            f"lk.parallelize set this model up for {state.device.type}, so it can't be loaded on {device}. "
            "Pass device= there, or to what starts the ranks."
        )
    return process.using_device(state.device.type if state and device == "auto" else device)


def is_distributed(model: nn.Module) -> bool:
    """Whether `parallelize` or the user has wrapped or sharded any part of the model."""
    wrappers = ("DistributedDataParallel", "FullyShardedDataParallel")
    return (
        any(parallel_state(module) or type(module).__name__ in wrappers for module in model.modules())
        or any(map(is_dtensor, model.parameters()))
        or bool(fsdp_modules(model))
    )
