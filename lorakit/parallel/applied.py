"""What `parallelize` did to a model, kept on it for the other building blocks."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from lorakit.parallel.layout import Layout

if TYPE_CHECKING:
    from lorakit.parallel.replicate import Reducer
    from lorakit.parallel.shard import Sharding


@dataclass
class Applied:
    layout: Layout
    #: What averages gradients in backward: DDP's reducer, FSDP2, or nothing.
    engine: "Reducer | Sharding | None" = None
    #: Parameters whose gradients only `sync_gradients` averages.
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
