"""DDP with no wrapper: torch's reducer stands beside the model and is shown each forward's output."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from lorakit.parallel import process, slices
from lorakit.parallel.anchor import tie
from lorakit.torch_private import tensors_in


class _Trainables(nn.Module):
    """All that DDP sees: the trainable parameters, and an anchor that every rank's backward reaches."""

    def __init__(self, parameters: Iterable[nn.Parameter]) -> None:
        super().__init__()
        self.anchor = nn.Parameter(torch.zeros(1, dtype=torch.float32, device=process.device()))
        # DDP warns when it is told to look for unused parameters and finds none.
        self.never_used = nn.Parameter(self.anchor.detach()[:0])
        self.trainables = nn.ParameterList(parameters)

    def forward(self, outputs: list[Any]) -> Any:
        return tie(outputs[0], self.anchor, always=True)


class Reducer:
    def __init__(self, model: nn.Module) -> None:
        self.syncing = True
        self._model = model
        self._ddp: DistributedDataParallel | None = None
        self._reduced = False
        model.register_forward_hook(self)

    def __call__(self, model: nn.Module, args: Any, output: Any) -> Any:
        if not torch.is_grad_enabled() or "_model" not in vars(self):
            return None
        self._reduced = False
        if not self.syncing or not tensors_in(output):
            return None
        if self._ddp is None:
            held = _Trainables(p for p in model.parameters() if p.requires_grad)
            held.anchor.register_post_accumulate_grad_hook(self._note_reduction)
            self._ddp = DistributedDataParallel(held, find_unused_parameters=True, init_sync=False)
        return self._ddp([output])

    def _note_reduction(self, anchor: Tensor) -> None:
        self._reduced = True

    def set_syncing(self, syncing: bool) -> None:
        self.syncing = syncing

    def finish(self) -> None:
        """Average what backward left: it ran under `no_sync`, or never went through the model's forward."""
        if not self._reduced:
            average([p for p in self._model.parameters() if p.requires_grad], [dist.group.WORLD])
        self._reduced = False

    def __reduce__(self) -> Any:
        # The hook in a copy of the model does nothing.
        return object.__new__, (Reducer,)


def average(parameters: Sequence[Tensor], groups: Sequence[Any]) -> None:
    """Average gradients in one all-reduce per group. A missing one counts as zero, unless all lack it."""
    if not parameters:
        return
    parts = [slices.local(p) if p.grad is None else slices.local(p.grad) for p in parameters]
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
            parameter.grad = slices.like(parameter, mean.view(part.shape).to(part.dtype, copy=True))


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
