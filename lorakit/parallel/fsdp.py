"""FSDP2 on a model's blocks, made safe for ranks that use different adapters."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from lorakit.compat.fsdp2 import check_fsdp2, reduce_gradients_now, reduce_unused_as_zeros
from lorakit.compat.tensors import is_view, tensors_in
from lorakit.parallel import process
from lorakit.parallel.blocks import has_forward
from lorakit.parallel.force_backward import force_backward
from lorakit.parallel.layout import Layout
from lorakit.parallel.model_tensors import reshard
from lorakit.parallel.shared_gather import gather_through_shared_memory
from lorakit.parallel.state import parallel_state


class FSDPEngine:
    """Calls `fully_shard` on each block and then on the root. Each of these is a unit.

    FSDP2 all-gathers a unit's parameters before its forward and its backward, and reduce-scatters their
    gradients after its backward. Ranks that use different adapters must still make the same collectives, so:

    1. After a unit's forward, an output that needs no gradient is forced into the backward.
    2. In the reduce-scatter, a missing gradient counts as zero.
    3. Each rank notes which gradients were only such zeros. `finish` all-reduces those flags, and removes
       the gradients that no rank had, so the optimizer skips them as it would in one process.
    """

    def __init__(
        self,
        model: nn.Module,
        blocks: Sequence[nn.Module],
        layout: Layout,
        mesh: DeviceMesh,
        ignored: set[Any],
    ) -> None:
        self.syncing = True
        self._layout = layout
        self._units: list[Any] = list(reversed(blocks))  # Inner blocks come before those around them.
        if has_forward(model):
            self._units.append(model)
        self._stays_gathered = self._has_unreduced = self._awaits_backward = False
        #: The gathered twin of each trainable shard, once its unit has run.
        self._gathered: dict[Tensor, Tensor] = {}
        self._unused: set[Tensor] = set()
        self._dummy = torch.zeros(1, device=process.device(), requires_grad=True)

        check_fsdp2()
        taken = set(ignored)
        for unit in self._units:
            names = [name for name, parameter in unit.named_parameters() if parameter not in taken]
            # The root's parameters are the first that backward needs.
            stays_for_backward = not layout.reshard or (unit is model and bool(blocks))
            self._shard(unit, names, mesh, ignored, is_root=unit is model, reshards=not stays_for_backward)
            taken.update(unit.parameters())
        self._trainable = [p for p in model.parameters() if p.requires_grad and p not in ignored]
        gather_through_shared_memory(self._units, mesh.get_group("shard"))
        if layout.prefetch:
            _prefetch(list(blocks), layout.prefetch)

    def set_syncing(self, syncing: bool) -> None:
        self.syncing = syncing
        for unit in self._units:
            unit.set_requires_gradient_sync(syncing, recurse=False)

    def has_unreduced(self) -> bool:
        return self._has_unreduced

    def finish(self, *, any_unreduced: bool) -> None:
        """Reduce what `no_sync` held back, and drop the gradients that no rank had."""
        for unit in self._units:
            if any_unreduced:
                reduce_gradients_now(unit)
            unit.reshard()
        self._has_unreduced = False
        if not self._trainable:
            return
        flags = [parameter in self._unused for parameter in self._trainable]
        unused = torch.tensor(flags, dtype=torch.uint8, device=process.device())
        dist.all_reduce(unused, dist.ReduceOp.MIN)
        for parameter, everywhere in zip(self._trainable, unused.tolist(), strict=True):
            if everywhere:
                parameter.grad = None
        self._unused.clear()

    def stay_gathered(self, stay: bool) -> None:
        self._stays_gathered = stay
        if self._layout.reshard:
            for unit in self._units[:-1]:
                unit.set_reshard_after_forward(not stay, recurse=False)

    def _shard(
        self,
        unit: Any,
        names: list[str],
        mesh: DeviceMesh,
        ignored: set[Any],
        *,
        is_root: bool,
        reshards: bool,
    ) -> None:
        from torch.distributed.fsdp import (
            CPUOffloadPolicy,
            OffloadPolicy,
            fully_shard,
        )  # It is slow to import.

        # Registered before FSDP2's own hooks, so that both of these see the gathered parameters.
        unwatched: dict[str, Tensor] = {}
        unit.register_forward_pre_hook(partial(self._watch_gathered, unwatched), prepend=True)
        if is_root or any(parameter.requires_grad for parameter in unit.parameters()):
            unit.register_forward_hook(self._join_backward)
        offload = OffloadPolicy()
        if self._layout.cpu_offload:
            offload = CPUOffloadPolicy(pin_memory=process.device().type == "cuda")
        fully_shard(
            unit, mesh=mesh, reshard_after_forward=reshards, offload_policy=offload, ignored_params=ignored
        )
        reduce_unused_as_zeros(unit)
        unit.register_forward_hook(self._reshard_if_no_backward_follows)
        unwatched |= {name: shard for name in names if (shard := unit.get_parameter(name)).requires_grad}

    def _watch_gathered(self, unwatched: dict[str, Tensor], unit: nn.Module, args: Any) -> None:
        """FSDP2 makes the gathered parameters in a unit's first forward, and keeps those objects."""
        while unwatched:
            name, shard = unwatched.popitem()
            gathered = self._gathered[shard] = unit.get_parameter(name)
            if gathered.requires_grad:
                gathered.register_post_accumulate_grad_hook(partial(self._note_gradient, shard))

    def _join_backward(self, unit: nn.Module, args: Any, output: Any) -> Any:
        if not torch.is_grad_enabled():
            return None
        # FSDP2 gathers for backward only where an output needs a gradient, and all ranks must agree on that.
        in_graph = [tensor for tensor in tensors_in(output) if tensor.requires_grad]
        if tensors_in(output) and (not in_graph or any(map(is_view, in_graph))):
            output = force_backward(output, self._dummy, always=False)
        self._awaits_backward = True
        for tensor in tensors_in(output):
            if tensor.grad_fn is not None:
                tensor.register_hook(self._note_backward)
        return output

    def _note_backward(self, gradient: Tensor) -> None:
        if self._awaits_backward and not self._has_unreduced:
            pairs = self._gathered.items()
            self._unused |= {
                shard for shard, gathered in pairs if shard.grad is None and gathered.grad is None
            }
        self._awaits_backward, self._has_unreduced = False, not self.syncing

    def _note_gradient(self, shard: Tensor, gathered: Tensor) -> None:
        if gathered.grad is not None:
            self._unused.discard(shard)

    def _reshard_if_no_backward_follows(self, unit: Any, args: Any, output: Any) -> None:
        # Otherwise model.parameters() would go on giving the root's gathered copies, which don't train.
        if not (torch.is_grad_enabled() or self._stays_gathered):
            unit.reshard()


@contextmanager
def staying_gathered(model: nn.Module) -> Iterator[None]:
    """For many forwards with no backward: gather each block once, if the whole model fits with ease."""
    state = parallel_state(model)
    engine = state.engine if state else None
    size = sum(parameter.numel() * parameter.element_size() for parameter in model.parameters())
    if not isinstance(engine, FSDPEngine) or not all(process.all_gather(4 * size < _free_bytes())):
        yield
        return
    engine.stay_gathered(True)
    try:
        yield
    finally:
        engine.stay_gathered(False)
        reshard(model)


def _free_bytes() -> int:
    if process.device().type == "cuda":
        return torch.cuda.mem_get_info()[0]
    # macOS doesn't say how much is free. All ranks may be on this machine.
    pages = "SC_AVPHYS_PAGES" if "SC_AVPHYS_PAGES" in os.sysconf_names else "SC_PHYS_PAGES"
    return os.sysconf(pages) * os.sysconf("SC_PAGE_SIZE") // process.world_size()


def _prefetch(blocks: list[Any], ahead: int) -> None:
    for index, block in enumerate(blocks):
        block.set_modules_to_forward_prefetch(blocks[index + 1 : index + 1 + ahead])
        block.set_modules_to_backward_prefetch(blocks[max(0, index - ahead) : index][::-1])
