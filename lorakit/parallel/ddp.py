"""DDP without a wrapper around the model: a forward hook passes each output to torch's reducer."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from lorakit.compat.modules import parameter_slots, trainable_parameters
from lorakit.compat.tensors import after_backward, is_dtensor, local_tensor, tensors_in
from lorakit.parallel import process, shards
from lorakit.parallel.blocks import dummy_reaching, force_backward


class DDPReducer:
    """A forward hook that passes the model's output through a `DistributedDataParallel` of its parameters.

    That call tells torch's reducer to all-reduce buckets of gradients during the next backward. Under
    `no_sync` the hook skips it. Gradients that arrive after the all-reduce, or in a backward without one, are
    still unreduced. `sync_gradients` therefore calls `finish`, which averages them in one all-reduce.

    The `DistributedDataParallel` is rebuilt when the set of trainable parameters changes, and after a
    backward that bypassed the model's output, as the backward of a gradient penalty can.
    """

    def __init__(self, model: nn.Module) -> None:
        self.syncing = True
        self._model = model
        self._ddp: DistributedDataParallel | None = None
        self._hooks = ExitStack()
        self._backward = _BackwardState()
        model.register_forward_hook(self)

    def __call__(self, model: nn.Module, args: Any, output: Any) -> Any:
        if not torch.is_grad_enabled() or "_model" not in vars(self) or not tensors_in(output):
            return None
        self._drop_if_stuck()
        # Once torch's reducer expects a backward, it must see all of it, even under no_sync.
        if not (self.syncing or self._backward.is_expected):
            return None
        ddp = self._ddp if self._wraps_current_parameters() else self._wrap()
        self._backward.is_expected = True
        return ddp([output])  # type: ignore[misc]

    def set_syncing(self, syncing: bool) -> None:
        self.syncing = syncing

    def has_unreduced(self) -> bool:
        return not (self._backward.is_averaged and self._wraps_current_parameters())

    def has_unused(self) -> bool:
        return False  # torch's reducer and `average_gradients` detect unused parameters themselves.

    def finish(self, *, any_unreduced: bool, all_have_unused: bool) -> None:
        if any_unreduced:  # Averaging a gradient a second time doesn't change it.
            average_gradients(trainable_parameters(self._model), [dist.group.WORLD])
        self._backward.is_averaged = False
        self._drop_if_stuck()

    def _drop_if_stuck(self) -> None:
        if self._backward.is_stuck:
            self._hooks.close()
            self._ddp, self._backward = None, _BackwardState()

    def _wraps_current_parameters(self) -> bool:
        if self._ddp is None:
            return False
        held = parameter_slots(self._ddp.module.trainables).values()
        return list(map(id, held)) == list(map(id, trainable_parameters(self._model)))

    def _wrap(self) -> DistributedDataParallel:
        self._hooks.close()
        self._ddp, wrapped, backward = None, _Trainables(trainable_parameters(self._model)), self._backward
        for parameter in wrapped.trainables:
            self._hooks.enter_context(parameter.register_post_accumulate_grad_hook(backward.note_gradient))
        self._hooks.enter_context(wrapped.dummy.register_post_accumulate_grad_hook(backward.note_backward))
        self._ddp = DistributedDataParallel(wrapped, find_unused_parameters=True, init_sync=False)
        return self._ddp

    def __reduce__(self) -> Any:
        # In a copy of the model this hook has no attributes, and does nothing.
        return object.__new__, (DDPReducer,)


def average_gradients(parameters: Sequence[Tensor], groups: Sequence[Any]) -> None:
    """Average the gradients with one all-reduce per group. A missing gradient counts as zero.

    A parameter that has no gradient on any rank is left without one.
    """
    if not parameters:
        return
    parts = [local_tensor(p) if p.grad is None else local_tensor(p.grad) for p in parameters]
    used = torch.tensor([p.grad is not None for p in parameters], device="cpu")
    pieces = [torch.zeros_like(t) if p.grad is None else t for p, t in zip(parameters, parts, strict=True)]
    flat = torch.cat(
        [piece.flatten() for piece in pieces] + [used.float().to(parts[0].device, non_blocking=True)]
    )
    for group in groups:
        dist.all_reduce(flat, group=group)
        flat /= group.size()
    *means, usage = flat.split([part.numel() for part in parts] + [len(parts)])
    for parameter, part, mean, is_used in zip(parameters, parts, means, usage.tolist(), strict=True):
        if parameter.grad is not None:
            part.copy_(mean.view(part.shape))
        elif is_used:
            parameter.grad = shards.like(parameter, mean.view(part.shape).to(part.dtype, copy=True))


def broadcast_from_first_rank(tensors: Iterable[Tensor]) -> None:
    """Give every rank rank 0's values. Small tensors are sent together."""
    small: list[Tensor] = []
    for tensor in tensors:
        if tensor.is_meta or is_dtensor(tensor) or not tensor.numel():
            continue
        if tensor.numel() > 2**16:
            _broadcast([tensor])
        else:
            small.append(tensor)
    if small:
        # Sorting by element size keeps each tensor aligned in the shared buffer.
        _broadcast(sorted(small, key=lambda tensor: -tensor.element_size()))


class _Trainables(nn.Module):
    """The module that DDP wraps: the trainable parameters, and a dummy that every rank's backward reaches."""

    def __init__(self, parameters: Iterable[nn.Parameter]) -> None:
        super().__init__()
        self.dummy = nn.Parameter(torch.zeros(1, dtype=torch.float32, device=process.device()))
        # DDP warns when it is told to look for unused parameters and finds none.
        self.never_used = nn.Parameter(self.dummy.detach()[:0])
        self.trainables = nn.ParameterList(parameters)

    def forward(self, outputs: list[Any]) -> Any:
        # The reducer waits for every parameter, so backward must also reach those that this rank didn't use.
        return force_backward(outputs[0], dummy_reaching(self.dummy, self.trainables), always=True)


class _BackwardState:
    """The flags that the parameters' gradient hooks set.

    They aren't on `DDPReducer`, because torch's reducer holds the parameters from C++, where the garbage
    collector can't find a cycle. A hook that referred to `DDPReducer` would keep the model alive forever.
    """

    def __init__(self) -> None:
        #: A forward has told torch's reducer to all-reduce, and the backward hasn't run yet.
        self.is_expected = False
        #: No gradient has changed since the reducer last averaged them.
        self.is_averaged = False
        #: Gradients arrived without passing through the model's output, so torch's reducer can never finish.
        self.is_stuck = False

    def note_gradient(self, parameter: Tensor) -> None:
        self.is_averaged, self.is_stuck = False, self.is_expected

    def note_backward(self, dummy: Tensor) -> None:
        if self.is_expected:
            self.is_expected = self.is_stuck = False
            after_backward(lambda: setattr(self, "is_averaged", True))


def _broadcast(tensors: list[Tensor]) -> None:
    raw = [tensor.detach().reshape(-1).contiguous().view(torch.uint8) for tensor in tensors]
    flat = torch.cat([piece.to(process.device()) for piece in raw])
    dist.broadcast(flat, src=0)
    if process.rank() != 0:
        for tensor, piece in zip(tensors, flat.split([len(piece) for piece in raw]), strict=True):
            value = piece.view(tensor.dtype).view(tensor.shape).to(tensor.device)
            # On a CPU, compare first, since a write would copy a memory-mapped file's pages. On a GPU,
            # comparing would make the host wait.
            if not (tensor.is_cpu and torch.equal(tensor, value)):
                # An expanded tensor, such as BERT's position ids, stores each value once and must be written
                # once.
                once = tuple(slice(None if stride else 1) for stride in tensor.stride())
                tensor.data[once].copy_(value[once])
