"""FSDP2 on a model's blocks, made safe for ranks that use different adapters."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard

from lorakit import torch_private
from lorakit.parallel import process
from lorakit.parallel.blocks import has_forward
from lorakit.parallel.force_backward import tie
from lorakit.parallel.layout import Layout
from lorakit.parallel.shared_gather import gather_through_shared_memory


class Sharding:
    def __init__(
        self,
        model: nn.Module,
        blocks: Sequence[nn.Module],
        layout: Layout,
        mesh: DeviceMesh,
        ignored: set[Any],
    ) -> None:
        self.syncing = True
        self._stays_gathered, self._reshards = False, layout.reshard
        self._units: list[Any] = [*reversed(blocks), *[model] * has_forward(model)]
        #: Parameters whose gradient on this rank is only the zero that stood in for a missing one.
        self._unused: set[Tensor] = set()
        self._unreduced: set[nn.Module] = set()
        self._anchor = torch.zeros(1, device=process.device(), requires_grad=True)
        on_gpu = process.device().type == "cuda"
        for unit in self._units:
            if unit is model or any(parameter.requires_grad for parameter in unit.parameters()):
                unit.register_forward_hook(self._keep_in_backward)
            fully_shard(
                unit,
                mesh=mesh,
                # The root's parameters are the first that backward needs.
                reshard_after_forward=layout.reshard and (unit is not model or not blocks),
                offload_policy=CPUOffloadPolicy(pin_memory=on_gpu) if layout.cpu_offload else OffloadPolicy(),
                ignored_params=ignored,
            )
            unit.register_forward_hook(self._reshard_if_no_backward_follows)
            torch_private.before_gradient_reduction(unit, self._before_reduction)
        self._trainable = [p for p in model.parameters() if p.requires_grad and p not in ignored]
        gather_through_shared_memory(self._units, mesh.get_group("shard"))
        if layout.prefetch:
            _prefetch(list(blocks), layout.prefetch)

    def _keep_in_backward(self, unit: nn.Module, args: Any, output: Any) -> Any:
        # FSDP2 gathers for backward only where an output needs a gradient, and all ranks must agree on that.
        tensors = torch_private.tensors_in(output) if torch.is_grad_enabled() else []
        in_graph = [tensor for tensor in tensors if tensor.requires_grad]
        if tensors and (not in_graph or any(map(torch_private.is_view, in_graph))):
            return tie(output, self._anchor, always=False)
        return None

    def _reshard_if_no_backward_follows(self, unit: Any, args: Any, output: Any) -> None:
        # Otherwise model.parameters() would go on giving the root's gathered copies, which don't train.
        if not (torch.is_grad_enabled() or self._stays_gathered):
            unit.reshard()

    def stay_gathered(self, stay: bool) -> None:
        self._stays_gathered = stay
        for unit in self._units[:-1] if self._reshards else ():
            unit.set_reshard_after_forward(not stay, recurse=False)

    def _before_reduction(self, unit: nn.Module, pairs: list[tuple[Tensor, Tensor]]) -> None:
        if not self.syncing:
            self._unreduced.add(unit)
            return
        self._unreduced.discard(unit)
        # FSDP2 packs only the gradients that exist, so ranks that skip different adapters would mix them up.
        for sharded, gathered in pairs:
            if gathered.grad is not None:
                self._unused.discard(sharded)
            else:
                gathered.grad = torch.zeros_like(gathered)
                if sharded.grad is None:
                    self._unused.add(sharded)

    def set_syncing(self, syncing: bool) -> None:
        self.syncing = syncing
        for unit in self._units:
            unit.set_requires_gradient_sync(syncing, recurse=False)

    def is_behind(self) -> bool:
        return bool(self._unreduced)

    def finish(self, *, behind: bool) -> None:
        """Reduce what `no_sync` held back, and drop the gradients that no rank had."""
        for unit in self._units:
            if behind and unit in self._unreduced:
                torch_private.reduce_gradients_now(unit)
            unit.reshard()
        if not self._trainable:
            return
        flags = [parameter in self._unused for parameter in self._trainable]
        unused = torch.tensor(flags, dtype=torch.uint8, device=process.device())
        dist.all_reduce(unused, dist.ReduceOp.MIN)
        for parameter, everywhere in zip(self._trainable, unused.tolist(), strict=True):
            if everywhere:
                parameter.grad = None
        self._unused.clear()


def _prefetch(blocks: list[Any], ahead: int) -> None:
    for index, block in enumerate(blocks):
        block.set_modules_to_forward_prefetch(blocks[index + 1 : index + 1 + ahead])
        block.set_modules_to_backward_prefetch(blocks[max(0, index - ahead) : index][::-1])
