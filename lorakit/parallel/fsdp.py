"""FSDP2 on a model's blocks, made safe for ranks that use different adapters."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from lorakit.compat.fsdp import (
    check_fsdp2,
    gather_as,
    reduce_gradients_now,
    reduce_unused_as_zeros,
    sharding_integers,
)
from lorakit.compat.modules import parameter_slots
from lorakit.compat.tensors import is_view, tensors_in
from lorakit.errors import ConfigError
from lorakit.parallel import process
from lorakit.parallel.blocks import force_backward, has_forward, skippable_modules
from lorakit.parallel.layout import Layout
from lorakit.parallel.model_tensors import reshard
from lorakit.parallel.shared_memory import use_shared_memory
from lorakit.parallel.state import parallel_state


class FSDPReducer:
    """Calls `fully_shard` on each block and then on the root. Each of these is a unit.

    FSDP2 all-gathers a unit's parameters before its forward and its backward, and reduce-scatters their
    gradients after its backward. Ranks that use different adapters must still run the same collectives, so:

    1. A unit's output is added to the autograd graph even if it needs no gradient.
    2. In the reduce-scatter, a missing gradient counts as zero.
    3. Each rank tracks which of its gradients were missing. If every rank has some, `finish` all-reduces
       those flags and removes the gradients that no rank had. The optimizer then skips those parameters, as
       it would in one process.
    4. Blocks that only some batches call, such as a vision tower's, aren't units. The root gathers them.

    The weights in `gather_dtypes` are cast before they are gathered. If they were cast afterwards, autograd
    would keep the cast copies, which FSDP2 can't free. Gradients are still accumulated and reduced in fp32.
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
        skippable = skippable_modules(model)
        blocks = [block for block in blocks if block not in skippable]
        self._units: list[Any] = list(reversed(blocks))  # Nested blocks must be sharded before their parents.
        if has_forward(model):
            self._units.append(model)
        self.stays_gathered = self.root_stays_gathered = False
        self._keeps_after_backward = self._awaits_backward = False
        #: The gathered parameter of each trainable shard, known once its unit has run.
        self._gathered: dict[Tensor, Tensor] = {}
        #: The ids of the shards for which this rank has computed no gradient.
        self._unused: set[int] = set()
        self._dummy = torch.zeros(1, device=process.device(), requires_grad=True)

        check_fsdp2()
        taken = set(ignored)
        for unit in self._units:
            names = [name for name, parameter in unit.named_parameters() if parameter not in taken]
            # Backward needs the root's parameters first, so they stay gathered after forward.
            stays_for_backward = not layout.reshard or (unit is model and bool(blocks))
            casts = {name: gather_dtypes.get(unit.get_parameter(name)) for name in names}
            self._shard(unit, names, mesh, ignored, is_root=unit is model, reshards=not stays_for_backward)
            gather_as(unit, {unit.get_parameter(name): dtype for name, dtype in casts.items() if dtype})
            reduce_unused_as_zeros(unit, gathers_cast=any(casts.values()))
            taken.update(unit.parameters())
        if any(each.requires_grad for module in skippable for each in module.parameters(recurse=False)):
            for block in blocks:
                block.register_forward_pre_hook(self._force_input, prepend=True, with_kwargs=True)
        self._shards = [parameter for parameter in model.parameters() if parameter not in ignored]
        use_shared_memory(model, self._units, mesh.get_group("shard"), layout.prefetch)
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
        """Reduce the gradients that backward didn't, and drop those that no rank computed."""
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

    def stay_gathered(self, stay: bool, *, only_root: bool) -> None:
        if only_root:
            self.root_stays_gathered = stay
            if stay:
                self._units[-1].unshard()
            return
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
        # Imported here because it is slow to import.
        from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard

        # FSDP2 puts its own hooks outside these two, so both see the gathered parameters.
        unwatched: dict[str, Tensor] = {}
        unit.register_forward_pre_hook(partial(self._watch_gathered, unwatched), prepend=True)
        if is_root or any(parameter.requires_grad for parameter in unit.parameters()):
            unit.register_forward_hook(self._join_backward)
        offload = OffloadPolicy()
        if self._layout.cpu_offload:
            offload = CPUOffloadPolicy(pin_memory=process.device().type == "cuda")
        with sharding_integers():
            fully_shard(
                unit,
                mesh=mesh,
                reshard_after_forward=reshards,
                offload_policy=offload,
                ignored_params=ignored,
            )
        unit.register_forward_hook(self._reshard_if_no_backward_follows)
        unwatched |= {name: unit.get_parameter(name) for name in names}
        if reshards:
            for path, key in dict(name.rsplit(".", 1) for name in names if "." in name).items():
                unit.get_submodule(path).register_forward_hook(partial(self._watch_side_branch, unit, key))

    def _watch_gathered(self, unwatched: dict[str, Tensor], unit: nn.Module, args: Any) -> None:
        """Hook the gathered parameters, which FSDP2 creates in a unit's first forward and then reuses."""
        for name in [name for name, shard in unwatched.items() if shard.requires_grad]:
            shard = unwatched.pop(name)
            gathered = self._gathered[shard] = unit.get_parameter(name).requires_grad_()
            gathered.grad_dtype = shard.dtype  # type: ignore[attr-defined]
            # The hook must not refer to `self`, since the garbage collector can't find a cycle through it.
            gathered.register_post_accumulate_grad_hook(partial(_note_gradient, self._unused, id(shard)))

    def _force_input(self, block: nn.Module, args: Any, kwargs: Any) -> Any:
        """A tower that trains makes a block's input need a gradient, so the ranks that skip it follow suit.

        Otherwise their backward would end earlier, and reduce the units in another order.
        """
        if not torch.is_grad_enabled():
            return None
        if args:
            return (force_backward(args[0], self._dummy, always=False), *args[1:]), kwargs
        first = next(iter(kwargs))
        return args, kwargs | {first: force_backward(kwargs[first], self._dummy, always=False)}

    def _join_backward(self, unit: nn.Module, args: Any, output: Any) -> Any:
        if not torch.is_grad_enabled():
            return None
        # FSDP2 gathers for backward only if an output needs a gradient, and all ranks must do the same.
        in_graph = [tensor for tensor in tensors_in(output) if tensor.requires_grad]
        if tensors_in(output) and (not in_graph or any(map(is_view, in_graph))):
            output = force_backward(output, self._dummy, always=False)
        self._awaits_backward = True
        _before_backward_of(output, self._note_backward)
        return output

    def _watch_side_branch(self, unit: Any, key: str, layer: nn.Module, args: Any, output: Any) -> None:
        """Gather the unit if backward reaches this layer directly, as it does from an auxiliary loss."""
        parameters = parameter_slots(layer)
        gathered = parameters[key]

        def gather() -> None:
            self._note_backward()
            if parameters[key] is not gathered:  # Calling `unshard` for every layer would slow a small step.
                unit.unshard()

        _before_backward_of(output, gather)

    def _note_backward(self) -> None:
        if self._awaits_backward:
            self._awaits_backward = False
            self._note_missing_gradients()
        # A backward that builds a graph, as for a gradient penalty, saves weights for a second backward.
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
        # Otherwise `model.parameters()` would return the root's gathered copies, which don't train.
        stays = self.stays_gathered or (self.root_stays_gathered and unit is self._units[-1])
        if not (torch.is_grad_enabled() or stays):
            unit.reshard()


def free_bytes_of_all(model: nn.Module) -> int:
    """The free memory of the rank that has the least. Call it on every rank: all get the same number."""
    return min(process.all_gather(process.free_bytes())) if parallel_state(model) else process.free_bytes()


@contextmanager
def staying_gathered(model: nn.Module) -> Iterator[bool]:
    """Keep all blocks gathered for many forwards without backward, if the model easily fits in memory.

    Yields whether a data rank can now run forwards independently of the others. The root stays gathered
    either way, since `generate` calls a vision tower from outside the root's forward.
    """
    state = parallel_state(model)
    reducer = state.reducer if state else None
    if not isinstance(reducer, FSDPReducer) or reducer.stays_gathered:
        yield True
        return
    if reducer.root_stays_gathered:
        yield False
        return
    fits = 4 * _bytes(model) < free_bytes_of_all(model)
    reducer.stay_gathered(True, only_root=not fits)
    try:
        yield fits
    finally:
        reducer.stay_gathered(False, only_root=not fits)
        reshard(model)


@contextmanager
def explaining_freed_weights() -> Iterator[None]:
    """Replace torch's obscure error about storage when backward needs a weight that FSDP2 has freed."""
    try:
        yield
    except RuntimeError as error:
        if "storage of size 0" not in str(error) and "data is not allocated yet" not in str(error):
            raise
        raise ConfigError(
            "backward needs a block's weights after FSDP2 has freed them. This happens when a block stores a "
            "loss instead of returning it. Return it from the block's forward, or use Layout(reshard=False)."
        ) from error


def _before_backward_of(output: Any, action: Callable[[], object]) -> None:
    def hook(gradient: Tensor) -> None:
        action()

    for tensor in tensors_in(output):
        if tensor.grad_fn is not None:
            tensor.register_hook(hook)


def _note_gradient(unused: set[int], shard_id: int, gathered: Tensor) -> None:
    if gathered.grad is not None:
        unused.discard(shard_id)


def _prefetch(blocks: list[Any], ahead: int) -> None:
    for index, block in enumerate(blocks):
        block.set_modules_to_forward_prefetch(blocks[index + 1 : index + 1 + ahead])
        block.set_modules_to_backward_prefetch(blocks[max(0, index - ahead) : index][::-1])


def _bytes(unit: nn.Module) -> int:
    return sum(parameter.numel() * parameter.element_size() for parameter in unit.parameters())
