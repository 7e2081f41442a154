"""DDP with no wrapper: torch's reducer stands beside the model and is shown each forward's output."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from lorakit.compat.autograd import after_backward
from lorakit.compat.modules import parameter_slots, trainable_parameters
from lorakit.compat.tensors import is_dtensor, local_tensor, tensors_in
from lorakit.parallel import process, shards
from lorakit.parallel.blocks import force_backward, visiting


class _Trainables(nn.Module):
    """All that DDP sees: the trainable parameters, and a dummy that every rank's backward reaches."""

    def __init__(self, parameters: Iterable[nn.Parameter]) -> None:
        super().__init__()
        self.dummy = nn.Parameter(torch.zeros(1, dtype=torch.float32, device=process.device()))
        # DDP warns when it is told to look for unused parameters and finds none.
        self.never_used = nn.Parameter(self.dummy.detach()[:0])
        self.trainables = nn.ParameterList(parameters)

    def forward(self, outputs: list[Any]) -> Any:
        # The reducer waits for every parameter, so backward must reach even those that this rank didn't use.
        return force_backward(outputs[0], visiting(self.dummy, self.trainables), always=True)


class _BackwardState:
    """What the parameters' hooks write to.

    It is separate because torch's reducer holds the parameters from C++, where the garbage collector
    can't see a cycle: a hook that led back to the reducer would keep the model alive for ever.
    """

    def __init__(self) -> None:
        #: A forward has told DDP's reducer to all-reduce in the next backward, which hasn't come yet.
        self.is_expected = False
        #: No gradient has changed since the reducer last averaged them.
        self.is_averaged = False
        #: Gradients came, but not through the model's output, so DDP's reducer can never finish.
        self.is_stuck = False

    def note_gradient(self, parameter: Tensor) -> None:
        self.is_averaged, self.is_stuck = False, self.is_expected

    def note_backward(self, dummy: Tensor) -> None:
        if self.is_expected:
            self.is_expected = self.is_stuck = False
            after_backward(lambda: setattr(self, "is_averaged", True))


class DDPReducer:
    """A forward hook that passes the model's output through a `DistributedDataParallel` of its parameters.

    That call tells DDP's reducer to all-reduce buckets of gradients during the next backward. Under `no_sync`
    the call is left out. Gradients that come later than the reduction, or with none, are unreduced: not yet
    averaged over the ranks. So a loop calls `sync_gradients` under DDP too, whose `finish` averages those in
    one all-reduce. The wrapper is made anew when what trains has changed, and after a backward that went
    around the output, as one from a gradient penalty alone does.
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
        # A reducer that expects a backward has to see a whole one, even under no_sync.
        if not (self.syncing or self._backward.is_expected):
            return None
        ddp = self._ddp if self._holds_what_trains() else self._wrap()
        self._backward.is_expected = True
        return ddp([output])  # type: ignore[misc]

    def set_syncing(self, syncing: bool) -> None:
        self.syncing = syncing

    def has_unreduced(self) -> bool:
        return not (self._backward.is_averaged and self._holds_what_trains())

    def has_unused(self) -> bool:
        return False  # The reducer and `average` find those out themselves.

    def finish(self, *, any_unreduced: bool, all_have_unused: bool) -> None:
        if any_unreduced:  # Averaging what is averaged already changes nothing.
            average(trainable_parameters(self._model), [dist.group.WORLD])
        self._backward.is_averaged = False
        self._drop_if_stuck()

    def _drop_if_stuck(self) -> None:
        if self._backward.is_stuck:
            self._hooks.close()
            self._ddp, self._backward = None, _BackwardState()

    def _holds_what_trains(self) -> bool:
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
        # The hook in a copy of the model does nothing.
        return object.__new__, (DDPReducer,)


def average(parameters: Sequence[Tensor], groups: Sequence[Any]) -> None:
    """Average gradients in one all-reduce per group. A missing one counts as zero, unless all lack it."""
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
    """Give every rank rank 0's values, with small tensors sent together."""
    small: list[Tensor] = []
    for tensor in tensors:
        if tensor.is_meta or is_dtensor(tensor) or not tensor.numel():
            continue
        if tensor.numel() > 2**16:
            _broadcast([tensor])
        else:
            small.append(tensor)
    if small:
        _broadcast(sorted(small, key=lambda tensor: -tensor.element_size()))  # Keeps each one aligned.


def _broadcast(tensors: list[Tensor]) -> None:
    raw = [tensor.detach().reshape(-1).contiguous().view(torch.uint8) for tensor in tensors]
    flat = torch.cat([piece.to(process.device()) for piece in raw])
    dist.broadcast(flat, src=0)
    if process.rank() != 0:
        for tensor, piece in zip(tensors, flat.split([len(piece) for piece in raw]), strict=True):
            value = piece.view(tensor.dtype).view(tensor.shape).to(tensor.device)
            # Writing would copy a mapped file's pages, while on a GPU it is comparing that costs a wait.
            if not (tensor.is_cpu and torch.equal(tensor, value)):
                # An expanded constant, such as BERT's position ids, takes each value only once.
                once = tuple(slice(None if stride else 1) for stride in tensor.stride())
                tensor.data[once].copy_(value[once])
