"""DDP with no wrapper: torch's reducer stands beside the model and is shown each forward's output."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from lorakit.parallel import process, shards
from lorakit.parallel.force_backward import reaching, tie
from lorakit.torch_private import after_backward, tensors_in


class _Trainables(nn.Module):
    """All that DDP sees: the trainable parameters, and an anchor that every rank's backward reaches."""

    def __init__(self, parameters: Iterable[nn.Parameter]) -> None:
        super().__init__()
        self.anchor = nn.Parameter(torch.zeros(1, dtype=torch.float32, device=process.device()))
        # DDP warns when it is told to look for unused parameters and finds none.
        self.never_used = nn.Parameter(self.anchor.detach()[:0])
        self.trainables = nn.ParameterList(parameters)

    def forward(self, outputs: list[Any]) -> Any:
        return tie(outputs[0], reaching(self.anchor, self.trainables), always=True)


class Reducer:
    def __init__(self, model: nn.Module) -> None:
        self.syncing = True
        self._model = model
        self._ddp: DistributedDataParallel | None = None
        self._hooks = ExitStack()
        self._awaits_backward = self._is_averaged = False
        model.register_forward_hook(self)

    def __call__(self, model: nn.Module, args: Any, output: Any) -> Any:
        if not torch.is_grad_enabled() or "_model" not in vars(self) or not tensors_in(output):
            return None
        # A reducer that an earlier forward armed has to see a whole backward, even under no_sync.
        if not (self.syncing or self._awaits_backward):
            return None
        ddp = self._ddp if self._holds_what_trains() else self._attach()
        self._awaits_backward = True
        return ddp([output])  # type: ignore[misc]

    def set_syncing(self, syncing: bool) -> None:
        self.syncing = syncing

    def is_behind(self) -> bool:
        """Whether a gradient came after the last reduction: under `no_sync`, or by a second backward."""
        return not (self._is_averaged and self._holds_what_trains())

    def finish(self, *, behind: bool) -> None:
        if behind:  # Averaging what is averaged already changes nothing.
            average(self._trainables(), [dist.group.WORLD])
        self._is_averaged = False

    def _trainables(self) -> list[nn.Parameter]:
        return [parameter for parameter in self._model.parameters() if parameter.requires_grad]

    def _holds_what_trains(self) -> bool:
        held = self._ddp.module.trainables if self._ddp else [None]
        return list(map(id, held)) == list(map(id, self._trainables()))

    def _attach(self) -> DistributedDataParallel:
        self._hooks.close()
        self._ddp, held = None, _Trainables(self._trainables())
        for parameter in held.trainables:
            self._hooks.enter_context(parameter.register_post_accumulate_grad_hook(self._note_gradient))
        self._hooks.enter_context(held.anchor.register_post_accumulate_grad_hook(self._note_backward))
        self._ddp = DistributedDataParallel(held, find_unused_parameters=True, init_sync=False)
        return self._ddp

    def _note_gradient(self, parameter: Tensor) -> None:
        self._is_averaged = False

    def _note_backward(self, anchor: Tensor) -> None:
        if self._awaits_backward:
            self._awaits_backward = False
            after_backward(lambda: setattr(self, "_is_averaged", True))

    def __reduce__(self) -> Any:
        # The hook in a copy of the model does nothing.
        return object.__new__, (Reducer,)


def average(parameters: Sequence[Tensor], groups: Sequence[Any]) -> None:
    """Average gradients in one all-reduce per group. A missing one counts as zero, unless all lack it."""
    if not parameters:
        return
    parts = [shards.local(p) if p.grad is None else shards.local(p.grad) for p in parameters]
    used = torch.tensor([p.grad is not None for p in parameters], device=parts[0].device)
    pieces = [torch.zeros_like(t) if p.grad is None else t for p, t in zip(parameters, parts, strict=True)]
    flat = torch.cat([piece.flatten() for piece in pieces] + [used.float()])
    for group in groups:
        dist.all_reduce(flat, group=group)
        flat /= group.size()
    *means, shares = flat.split([part.numel() for part in parts] + [len(parts)])
    for parameter, part, mean, share in zip(parameters, parts, means, shares.tolist(), strict=True):
        if parameter.grad is not None:
            part.copy_(mean.view(part.shape))
        elif share:
            parameter.grad = shards.like(parameter, mean.view(part.shape).to(part.dtype, copy=True))


def follow_first_rank(tensors: Iterable[Tensor]) -> None:
    """Give every rank rank 0's values, with small tensors sent together."""
    small: list[Tensor] = []
    for tensor in tensors:
        if tensor.is_meta or hasattr(tensor, "to_local") or not tensor.numel():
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
    if process.rank():
        for tensor, piece in zip(tensors, flat.split([len(piece) for piece in raw]), strict=True):
            value = piece.view(tensor.dtype).view(tensor.shape).to(tensor.device)
            # An expanded constant, such as BERT's position ids, can't be written to.
            if not torch.equal(tensor, value):
                tensor.data.copy_(value)
