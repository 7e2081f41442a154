"""What `parallelize` did to a model, kept on it for the other building blocks."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from lorakit.parallel import process
from lorakit.parallel.layout import Layout

if TYPE_CHECKING:
    from lorakit.parallel.ddp import Reducer
    from lorakit.parallel.fsdp import Sharding


@dataclass
class Applied:
    layout: Layout
    #: What averages gradients in backward: DDP's reducer, FSDP2, or nothing.
    engine: "Reducer | Sharding | None" = None
    #: Parameters that FSDP2 leaves whole. Only `sync_gradients` averages their gradients.
    replicated: list[Tensor] = field(default_factory=list)

    def __reduce__(self) -> Any:
        # Process groups can't be copied. A copy of a DDP model is an ordinary one-process model.
        return type(None), ()


def applied(model: nn.Module) -> Applied | None:
    return vars(model).get("_lorakit_applied")


def fsdp_modules(model: nn.Module) -> list[Any]:
    # Checking by name spares a one-process user FSDP2's slow import.
    return [m for m in model.modules() if any(c.__name__ == "FSDPModule" for c in type(m).__mro__)]


def is_distributed(model: nn.Module) -> bool:
    """Whether `parallelize` or the user has wrapped or sharded any part of the model."""
    wrappers = ("DistributedDataParallel", "FullyShardedDataParallel")
    return (
        any(applied(module) or type(module).__name__ in wrappers for module in model.modules())
        or any(type(parameter).__name__ == "DTensor" for parameter in model.parameters())
        or bool(fsdp_modules(model))
    )


def reshard(model: nn.Module) -> None:
    """Put the shards back in place. FSDP2's root keeps its gathered parameters after a lone forward."""
    for module in fsdp_modules(model):
        module.reshard()


@contextmanager
def staying_gathered(model: nn.Module) -> Iterator[None]:
    """For many forwards with no backward: gather each block once, if the whole model fits with ease."""
    state = applied(model)
    stay = getattr(state.engine, "stay_gathered", None) if state else None
    size = sum(parameter.numel() * parameter.element_size() for parameter in model.parameters())
    if stay is None or not all(process.gather(4 * size < _free_bytes())):
        yield
        return
    stay(True)
    try:
        yield
    finally:
        stay(False)
        reshard(model)


def _free_bytes() -> int:
    if process.device().type == "cuda":
        return torch.cuda.mem_get_info()[0]
    # macOS doesn't say how much is free. All ranks may be on this machine.
    pages = "SC_AVPHYS_PAGES" if "SC_AVPHYS_PAGES" in os.sysconf_names else "SC_PHYS_PAGES"
    return os.sysconf(pages) * os.sysconf("SC_PAGE_SIZE") // process.world_size()
