"""What was meant to reduce each gradient, and what was seen to keep it from that."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from lorakit.compat.modules import trainable_parameters
from lorakit.compat.tensors import is_dtensor
from lorakit.parallel.model_tensors import fsdp_modules
from lorakit.parallel.state import parallel_state


class Wrappers:
    """Follows each `DistributedDataParallel`. The reasons that it gives are keys of `causes.UNSYNCED`."""

    def __init__(self) -> None:
        self._trained_at_first: dict[DistributedDataParallel, set[Tensor]] = {}
        #: For each wrapped module, what was wrong with its last forward.
        self._last_forward: dict[nn.Module, str] = {}
        self._running: list[nn.Module] = []

    def make_ddp(self, make: Callable[..., None], ddp: Any, *args: Any, **kwargs: Any) -> None:
        make(ddp, *args, **kwargs)
        self._trained_at_first[ddp] = set(trainable_parameters(ddp.module))
        self._last_forward[ddp.module] = "bypassed"

    def run_ddp(self, forward: Callable[..., Any], ddp: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled():
            self._last_forward[ddp.module] = "" if ddp.require_backward_grad_sync else "no_sync"
        self._running.append(ddp.module)
        try:
            return forward(ddp, *args, **kwargs)
        finally:
            self._running.pop()

    def notice(self, module: nn.Module) -> None:
        if module in self._last_forward and module not in self._running:
            self._last_forward[module] = "bypassed"

    def reasons(self, roots: Sequence[nn.Module], names: dict[Tensor, str]) -> dict[str, str]:
        """By name: why a parameter's gradient would be left unreduced, where something points to that."""
        found: dict[Tensor, str] = {}
        for module in (module for root in roots for module in fsdp_modules(root)):
            found |= {p: "" if is_dtensor(p) else "not_sharded" for p in module.parameters()}
        for ddp, known in self._trained_at_first.items():
            found |= {p: self._last_forward[ddp.module] if p in known else "late" for p in ddp.parameters()}
        for module in (module for root in roots for module in root.modules()):
            if state := parallel_state(module):
                found |= {
                    p: "sync_gradients" if p in state.parameters else "late" for p in module.parameters()
                }
        return {name: found.get(parameter, "outside" if found else "") for parameter, name in names.items()}
