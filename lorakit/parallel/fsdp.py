"""FSDP2 on a model's blocks, made safe for ranks that use different adapters.

FSDP2's all-gather through shared memory, for CPU ranks on one Linux machine.

gloo sends even a neighbour's shard through a socket. Here each rank copies its shard into a small shared
window, the ranks meet at a barrier, and each copies the others' out. Every rank still keeps only its shard.
"""

import mmap
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from lorakit.compat.fsdp import check_fsdp2, gather_as, reduce_gradients_now, reduce_unused_as_zeros
from lorakit.compat.modules import parameter_slots
from lorakit.compat.tensors import is_view, tensors_in
from lorakit.errors import ConfigError
from lorakit.parallel import events, process
from lorakit.parallel.blocks import force_backward, has_forward
from lorakit.parallel.layout import Layout
from lorakit.parallel.model_tensors import reshard
from lorakit.parallel.state import parallel_state

_SLOT_BYTES = 4 * 2**20
_WORTH_IT_BYTES = 2 * 2**20


def gather_through_shared_memory(units: Sequence[Any], group: Any) -> None:
    """Switch the large FSDP2 units over, if all the ranks of `group` can open one window."""
    large = [unit for unit in units if _bytes(unit) >= _WORTH_IT_BYTES]
    if large and group.size() > 1 and process.device().type == "cpu" and (window := _open_window(group)):
        gather = _SharedGather(window, group.size())
        for unit in large:
            unit.set_custom_all_gather(gather)


class _SharedGather:
    def __init__(self, window: mmap.mmap, ranks: int) -> None:
        # Two sets of slots take turns, so a set is written again only after a later barrier.
        self._slots = torch.frombuffer(window, dtype=torch.uint8).view(2, ranks, _SLOT_BYTES)
        self._turn = 0

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: Any, async_op: bool = False
    ) -> None:
        # FSDP2 has put this rank's shard into its place in the output already.
        shards, me = output_tensor.view(torch.uint8).view(group.size(), -1), group.rank()
        events.emit("gathering", group, output_tensor.nbytes)
        for pieces in shards.split(_SLOT_BYTES, dim=1):
            self._turn ^= 1
            slots = self._slots[self._turn, :, : pieces.shape[1]]
            slots[me].copy_(pieces[me])
            dist.barrier(group)
            pieces[:me].copy_(slots[:me])
            pieces[me + 1 :].copy_(slots[me + 1 :])
        events.emit("gathered", group)


def _bytes(unit: nn.Module) -> int:
    return sum(parameter.numel() * parameter.element_size() for parameter in unit.parameters())


def _open_window(group: Any) -> mmap.mmap | None:
    """Memory with no name, so none is left behind. The others reach it through its maker's /proc entry."""

    def from_all(value: Any) -> list[Any]:
        values: list[Any] = [None] * group.size()
        dist.all_gather_object(values, value, group=group)
        return values

    wanted = hasattr(os, "memfd_create") and os.environ.get("LORAKIT_SHARED_MEMORY") != "0"
    if not all(from_all(wanted)):
        return None
    name, size, window = f"lorakit-{os.urandom(8).hex()}", 2 * group.size() * _SLOT_BYTES, None
    with open(os.memfd_create(name), "r+b") as mine:
        mine.truncate(size)
        path, name = from_all((f"/proc/{os.getpid()}/fd/{mine.fileno()}", name))[0]
        # On another machine that path is absent, or is something else.
        with suppress(OSError):
            if name in os.readlink(path):
                with open(path, "r+b") as first:
                    window = mmap.mmap(first.fileno(), size)
        return window if all(from_all(window is not None)) else None


class FSDPReducer:
    """Calls `fully_shard` on each block and then on the root. Each of these is a unit.

    FSDP2 all-gathers a unit's parameters before its forward and its backward, and reduce-scatters their
    gradients after its backward. Ranks that use different adapters must still make the same collectives, so:

    1. After a unit's forward, an output that needs no gradient is forced into the backward.
    2. In the reduce-scatter, a missing gradient counts as zero.
    3. Each rank notes which gradients were only such zeros. If every rank has some, `finish` all-reduces
       those flags and removes the gradients that no rank had, so the optimizer skips them as it would in one
       process.

    The weights in `gather_dtypes` are cast before they are gathered. Cast afterwards, autograd would keep
    the copies, and FSDP2 couldn't free those. Gradients are still added up and reduced in fp32.
    """

    def __init__(
        self,
        model: nn.Module,
        blocks: Sequence[nn.Module],
        layout: Layout,
        mesh: DeviceMesh,
        ignored: set[Any],
        gather_dtypes: Mapping[Tensor, torch.dtype],
    ) -> None:
        self.syncing = True
        self._layout = layout
        self._units: list[Any] = list(reversed(blocks))  # Inner blocks come before those around them.
        if has_forward(model):
            self._units.append(model)
        self.stays_gathered = self._keeps_after_backward = self._awaits_backward = False
        #: The gathered twin of each trainable shard, once its unit has run.
        self._gathered: dict[Tensor, Tensor] = {}
        #: The ids of the shards that this rank has no gradient of its own for.
        self._unused: set[int] = set()
        self._dummy = torch.zeros(1, device=process.device(), requires_grad=True)

        check_fsdp2()
        taken = set(ignored)
        for unit in self._units:
            names = [name for name, parameter in unit.named_parameters() if parameter not in taken]
            # The root's parameters are the first that backward needs.
            stays_for_backward = not layout.reshard or (unit is model and bool(blocks))
            casts = {name: gather_dtypes.get(unit.get_parameter(name)) for name in names}
            self._shard(unit, names, mesh, ignored, is_root=unit is model, reshards=not stays_for_backward)
            gather_as(unit, {unit.get_parameter(name): dtype for name, dtype in casts.items() if dtype})
            reduce_unused_as_zeros(unit, gathers_cast=any(casts.values()))
            taken.update(unit.parameters())
        self._shards = [parameter for parameter in model.parameters() if parameter not in ignored]
        gather_through_shared_memory(self._units, mesh.get_group("shard"))
        if layout.prefetch:
            _prefetch(list(blocks), layout.prefetch)

    def set_syncing(self, syncing: bool) -> None:
        self.syncing = syncing
        for unit in self._units:
            unit.set_requires_gradient_sync(syncing, recurse=False)

    def has_unreduced(self) -> bool:
        return any(gathered.grad is not None for gathered in self._gathered.values())

    def has_unused(self) -> bool:
        self._note_missing_gradients()
        return bool(self._unused)

    def finish(self, *, any_unreduced: bool, all_have_unused: bool) -> None:
        """Reduce what backward didn't, and drop the gradients that no rank had."""
        self._keep_after_backward(False)
        for unit in self._units:
            if any_unreduced:
                reduce_gradients_now(unit)
            unit.reshard()
        trainable = [shard for shard in self._shards if shard.requires_grad]
        if trainable and all_have_unused:
            flags = [id(shard) in self._unused for shard in trainable]
            unused = process.all_reduce_numbers(flags, "MIN", dtype=torch.uint8)
            for shard, everywhere in zip(trainable, unused, strict=True):
                if everywhere:
                    shard.grad = None
        self._unused.clear()

    def stay_gathered(self, stay: bool) -> None:
        self.stays_gathered = stay
        if self._layout.reshard:
            for unit in self._units[:-1]:
                unit.set_reshard_after_forward(not stay, recurse=False)
        if stay:
            for unit in reversed(self._units):
                unit.unshard()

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
        # It is slow to import.
        from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard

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
        unit.register_forward_hook(self._reshard_if_no_backward_follows)
        unwatched |= {name: unit.get_parameter(name) for name in names}
        if reshards:
            for path, key in dict(name.rsplit(".", 1) for name in names if "." in name).items():
                unit.get_submodule(path).register_forward_hook(partial(self._watch_side_branch, unit, key))

    def _watch_gathered(self, unwatched: dict[str, Tensor], unit: nn.Module, args: Any) -> None:
        """FSDP2 makes the gathered parameters in a unit's first forward, and keeps those objects."""
        for name in [name for name, shard in unwatched.items() if shard.requires_grad]:
            shard = unwatched.pop(name)
            gathered = self._gathered[shard] = unit.get_parameter(name).requires_grad_()
            gathered.grad_dtype = shard.dtype  # type: ignore[attr-defined]
            # The hook must not lead back here: the garbage collector can't see a cycle through it.
            gathered.register_post_accumulate_grad_hook(partial(_note_gradient, self._unused, id(shard)))

    def _join_backward(self, unit: nn.Module, args: Any, output: Any) -> Any:
        if not torch.is_grad_enabled():
            return None
        # FSDP2 gathers for backward only where an output needs a gradient, and all ranks must agree on that.
        in_graph = [tensor for tensor in tensors_in(output) if tensor.requires_grad]
        if tensors_in(output) and (not in_graph or any(map(is_view, in_graph))):
            output = force_backward(output, self._dummy, always=False)
        self._awaits_backward = True
        _before_backward_of(output, self._note_backward)
        return output

    def _watch_side_branch(self, unit: Any, key: str, layer: nn.Module, args: Any, output: Any) -> None:
        """An auxiliary loss reaches a layer past the unit's output, where FSDP2 would gather."""
        parameters = parameter_slots(layer)
        gathered = parameters[key]

        def gather() -> None:
            self._note_backward()
            if parameters[key] is not gathered:  # Asking FSDP2 for every layer would slow a small step.
                unit.unshard()

        _before_backward_of(output, gather)

    def _note_backward(self) -> None:
        if self._awaits_backward:
            self._awaits_backward = False
            self._note_missing_gradients()
        # A backward that builds a graph, as for a gradient penalty, leaves weights in it for the next one.
        self._keep_after_backward(torch.is_grad_enabled())

    def _note_missing_gradients(self) -> None:
        pairs = self._gathered.items()
        self._unused.update(
            id(shard) for shard, gathered in pairs if shard.grad is None and gathered.grad is None
        )

    def _keep_after_backward(self, keep: bool) -> None:
        if keep != self._keeps_after_backward:
            self._keeps_after_backward = keep
            for unit in self._units:
                unit.set_reshard_after_backward(not keep, recurse=False)

    def _reshard_if_no_backward_follows(self, unit: Any, args: Any, output: Any) -> None:
        # Otherwise model.parameters() would go on giving the root's gathered copies, which don't train.
        if not (torch.is_grad_enabled() or self.stays_gathered):
            unit.reshard()


def _before_backward_of(output: Any, action: Callable[[], object]) -> None:
    def hook(gradient: Tensor) -> None:
        action()

    for tensor in tensors_in(output):
        if tensor.grad_fn is not None:
            tensor.register_hook(hook)


def _note_gradient(unused: set[int], shard_id: int, gathered: Tensor) -> None:
    if gathered.grad is not None:
        unused.discard(shard_id)


@contextmanager
def explaining_freed_weights() -> Iterator[None]:
    """Around a backward: torch's word for a weight that FSDP2 has freed is about storage."""
    try:
        yield
    except RuntimeError as error:
        if "storage of size 0" not in str(error) and "data is not allocated yet" not in str(error):
            raise
        raise ConfigError(
            "backward needs a block's weights after FSDP2 has freed them, as for a loss that the block "
            "keeps for itself. Return that loss from the block's forward, or use Layout(reshard=False)."
        ) from error


@contextmanager
def staying_gathered(model: nn.Module) -> Iterator[bool]:
    """For many forwards with no backward: gather each block once, if the whole model fits with ease.

    Yields whether a data rank can now run forwards without the others.
    """
    state = parallel_state(model)
    reducer = state.reducer if state else None
    if not isinstance(reducer, FSDPReducer) or reducer.stays_gathered:
        yield True
        return
    size = sum(parameter.numel() * parameter.element_size() for parameter in model.parameters())
    if not all(process.all_gather(4 * size < _free_bytes())):
        yield False
        return
    reducer.stay_gathered(True)
    try:
        yield True
    finally:
        reducer.stay_gathered(False)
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
