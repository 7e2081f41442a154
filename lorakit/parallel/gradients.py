"""Syncing, clipping and scaling gradients, with the same result in every layout."""

import math
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from lorakit.checks import require_count, require_number
from lorakit.compat.modules import trainable_parameters
from lorakit.compat.tensors import foreach, is_dtensor, local_tensor
from lorakit.errors import ConfigError, some
from lorakit.parallel import events, process, shards
from lorakit.parallel.ddp import DDPReducer, average_gradients, broadcast_from_first_rank
from lorakit.parallel.model_tensors import trainable
from lorakit.parallel.state import ParallelState, is_distributed, parallel_state


def sync_gradients(model: nn.Module, *, count: float | Tensor | None = None) -> None:
    """Average every gradient over the data ranks. Call it on every rank, after backward.

    Pass `count` if backward ran on a loss summed over that many tokens or examples on this rank. The
    gradients are then divided by the total count of all ranks, so pass it only once per step. A parameter
    that this rank didn't use counts as zero, and one that no rank used has no gradient. Buffers take rank 0's
    values.
    """
    state = parallel_state(model)
    if state is None and process.world_size() > 1 and not is_distributed(model):
        raise ConfigError("this model isn't parallelized, so it can't be synced. Call lk.parallelize first.")
    if state is not None and state.reducer is not None and not state.reducer.syncing:
        raise ConfigError("sync_gradients was called inside no_sync. Call it after that block.")
    if state is not None and process.world_size() > 1:
        total = _sync(model, state, count)
    else:
        total = None if count is None else sum_over_ranks(count)
    if total is not None:
        # The ranks of a tensor group have the same count, so this is also the mean over the data ranks.
        mean_count = total / process.world_size()
        rescale(model, model.parameters(), 1 / mean_count if mean_count else 0.0)


@contextmanager
def no_sync(model: nn.Module) -> Iterator[None]:
    """Accumulate gradients without sending them to other ranks. Put forward and backward inside the block."""
    state = parallel_state(model)
    if state is None or state.reducer is None:
        yield
        return
    was_syncing = state.reducer.syncing
    state.reducer.set_syncing(False)
    try:
        yield
    finally:
        state.reducer.set_syncing(was_syncing)


def clip_gradients(
    model: nn.Module, *, max_norm: float | None = None, max_value: float | None = None
) -> float:
    """Clip the whole model's gradient, by its L2 norm and then by value. Returns the norm before clipping.

    Call it on every rank, after `sync_gradients`. Without a limit, it only measures the norm.
    """
    for name, limit in (("max_norm", max_norm), ("max_value", max_value)):
        if limit not in (None, float("inf")):
            require_number(name, limit, 0)
    parameters = trainable_parameters(model)
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    parts = [local_tensor(gradient) for gradient in gradients]
    if any(map(is_dtensor, parameters)):
        # A replicated tensor must count once, so each part is divided by its number of copies.
        squares = sum_over_ranks(squared_norm(parts, [shards.copies(gradient) for gradient in gradients]))
    else:
        squares = float(squared_norm(parts))
    norm = squares**0.5
    events.emit("clipping", model, norm)
    if max_norm is not None and norm + 1e-6 > max_norm:
        _multiply(parts, max_norm / (norm + 1e-6))
    if max_value is not None:
        for part in parts:
            part.clamp_(-max_value, max_value)
    return norm


class GradScaler:
    """Like `torch.amp.GradScaler`, but an overflow in one rank's shard skips the step on all ranks.

    The order is `scale(loss).backward()`, `lk.sync_gradients`, `unscale_(optimizer)`, `lk.clip_gradients`,
    `step(optimizer)`, `update()`. Update an EMA only if `step` returns True.
    """

    def __init__(
        self,
        *,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
    ) -> None:
        require_number("init_scale", init_scale, 1e-30)
        require_number("growth_factor", growth_factor, 1)
        require_number("backoff_factor", backoff_factor, 1e-30, below=1)
        require_count("growth_interval", growth_interval)
        self.enabled = enabled
        self._scale = float(init_scale) if enabled else 1.0
        self._growth, self._backoff, self._interval = growth_factor, backoff_factor, growth_interval
        self._clean_steps = 0
        self._overflowed: dict[Optimizer, bool] = {}

    def get_scale(self) -> float:
        return self._scale

    def scale(self, loss: Tensor) -> Tensor:
        return loss.float() * self._scale if self.enabled else loss

    def unscale_(self, optimizer: Optimizer) -> None:
        """Divide the gradients by the scale, once per step, and check whether any rank overflowed."""
        if not self.enabled or optimizer in self._overflowed:
            return
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        rescale(optimizer, parameters, 1 / self._scale)
        parts = [local_tensor(parameter.grad) for parameter in parameters if parameter.grad is not None]
        # The fp64 norm is finite if and only if every value is.
        self._overflowed[optimizer] = not math.isfinite(sum_over_ranks(squared_norm(parts)))

    def step(self, optimizer: Optimizer) -> bool:
        """Step the optimizer unless the gradients overflowed. Returns whether it stepped."""
        self.unscale_(optimizer)
        if self._overflowed.get(optimizer):
            events.emit("skipped", optimizer)
            return False
        optimizer.step()
        return True

    def update(self) -> None:
        """Lower the scale after an overflow, and raise it after `growth_interval` steps without one."""
        if any(self._overflowed.values()):
            self._scale, self._clean_steps = self._scale * self._backoff, 0
        elif self.enabled:
            self._clean_steps += 1
            if self._clean_steps >= self._interval:
                self._scale, self._clean_steps = self._scale * self._growth, 0
        self._overflowed.clear()

    def state_dict(self) -> dict[str, Any]:
        return {"scale": self._scale, "clean_steps": self._clean_steps}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self.enabled:
            self._scale, self._clean_steps = float(state["scale"]), int(state["clean_steps"])


def squared_norm(parts: Sequence[Tensor], divisors: Sequence[int] | None = None) -> Tensor:
    """The sum over `parts` of squared norm / divisor, as an fp64 tensor. This doesn't wait for the GPU."""
    groups: dict[tuple[torch.device, int], list[Tensor]] = {}
    for part, divisor in zip(parts, divisors or [1] * len(parts), strict=True):
        groups.setdefault((part.device, divisor), []).append(part)
    total = torch.zeros((), dtype=torch.float64, device="cpu")  # A CPU scalar can be added on any device.
    for (_, divisor), group in groups.items():
        norms = torch.stack(foreach("norm", group, 2, dtype=torch.float64))
        total = total + norms.square().sum() / divisor
    return total


def rescale(subject: object, parameters: Iterable[Tensor], factor: float) -> None:
    """Multiply the gradients by `factor`, and tell the listeners. `subject` is their model or optimizer."""
    _multiply([local_tensor(each.grad) for each in parameters if each.grad is not None], factor)
    events.emit("rescaled", subject, factor)


def sum_over_ranks(value: float | Tensor) -> float:
    if process.world_size() == 1:
        return float(value)
    if not (isinstance(value, Tensor) and value.device == process.device()):
        return process.all_reduce_numbers([float(value)], dtype=torch.float64)[0]
    total = value.detach().to(torch.float64, copy=True).view(1)  # This stays on the device.
    dist.all_reduce(total)
    return total.item()


class _RankReport(NamedTuple):
    """What each rank tells the others after backward. It is one message, since every exchange blocks."""

    has_unreduced: float
    has_unused: float
    has_count: float
    own_count: float
    buffers_checksum: float


def _sync(model: nn.Module, state: ParallelState, count: float | Tensor | None) -> float | None:
    """Finish averaging the gradients, and sync the buffers. Returns the sum of all ranks' counts."""
    reducer, buffers = state.reducer, dict(model.named_buffers())
    shapes = {name: (buffer.shape, buffer.dtype) for name, buffer in buffers.items()}
    mine = _RankReport(
        has_unreduced=reducer is not None and reducer.has_unreduced(),
        has_unused=reducer is not None and reducer.has_unused(),
        has_count=count is not None,
        own_count=count.item() if isinstance(count, Tensor) else count or 0,
        buffers_checksum=zlib.crc32(repr(shapes).encode()),
    )
    reports = [_RankReport(*numbers) for numbers in process.numbers_by_rank(mine)]
    if len({report.has_count for report in reports}) > 1:
        raise ConfigError("only some ranks gave sync_gradients a count. A rank with no data passes count=0.")
    if reducer is not None:
        reducer.finish(
            any_unreduced=any(report.has_unreduced for report in reports),
            all_have_unused=all(report.has_unused for report in reports),
        )
    _check_added_parameters(model, state)
    if replicated := [parameter for parameter in state.replicated if parameter.requires_grad]:
        groups = [state.layout.mesh().get_group(axis) for axis in ("replicate", "shard")]
        average_gradients(replicated, [group for group in groups if group.size() > 1])
    # A buffer that is a cache may have grown on one rank only. Such buffers are skipped.
    if len({report.buffers_checksum for report in reports}) > 1:
        by_rank = process.all_gather(shapes)
        buffers = {
            name: b for name, b in buffers.items() if all(s.get(name) == shapes[name] for s in by_rank)
        }
    broadcast_from_first_rank(buffers.values())
    return None if count is None else sum(report.own_count for report in reports)


def _check_added_parameters(model: nn.Module, state: ParallelState) -> None:
    """Refuse parameters added after `parallelize`. Only DDP accepts them, if they are equal on all ranks."""
    if state.parameters.issuperset(trainable_parameters(model)):
        return
    added = {name: p for name, p in trainable(model).items() if p not in state.parameters}
    if isinstance(state.reducer, DDPReducer):
        sums = [parameter.detach().double().abs().sum().item() for parameter in added.values()]
        if all(theirs == sums for theirs in process.all_gather(sums)):
            state.parameters.update(added.values())
            return
    raise ConfigError(
        f"{some(added)} joined the model after lk.parallelize, so the ranks' copies would diverge. "
        "Add adapters and new layers before lk.parallelize."
    )


def _multiply(parts: Sequence[Tensor], factor: float) -> None:
    # With CPU offload, shards are on the CPU while replicated parameters are on the GPU.
    for device in {part.device for part in parts}:
        foreach("mul_", [part for part in parts if part.device == device], factor)
