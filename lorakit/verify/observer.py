"""Watch a training loop that knows nothing of being watched, through optimizer hooks and patches."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.optim.swa_utils import AveragedModel

from lorakit.compat.observing import before_torch_clips, intercepting, without_dropout
from lorakit.ema.ema import EMA
from lorakit.parallel import events, process
from lorakit.parallel.randomness import random_state
from lorakit.verify.observed_models import Guide, Models, digest, row_digests
from lorakit.verify.sketch import Sketch

Sketches = dict[str, Sketch]


@dataclass
class ObservedStep:
    #: A digest of each example that went into the model.
    rows: list[bytes] = field(default_factory=list)
    #: The sum of what backward was called on. With a `count`, it is known to be a sum over that many.
    loss: float | None = None
    count: float | None = None
    #: By kind: "initial", "gradient" (before any clipping), "clipped", "weight" and "ema".
    tensors: dict[str, Sketches] = field(default_factory=dict)
    #: How often each average was updated between this step and the next.
    ema_updates: Counter[str] = field(default_factory=Counter)


@dataclass
class Trace:
    """What one process saw."""

    guide: Guide
    steps: list[ObservedStep] = field(default_factory=list)
    #: All optimizer steps, also those past the limit.
    taken: int = 0
    #: For each average: its updates, and the optimizer steps since it was made.
    averages: dict[str, tuple[int, int]] = field(default_factory=dict)
    #: A digest of the generator that the first dropout mask would have been drawn from.
    dropout: bytes | None = None
    #: Whether a model drew other random numbers.
    draws: bool = False
    dtypes: set[torch.dtype] = field(default_factory=set)
    tensor_ranks: int = 1
    #: How many repeated blocks the deepest model has.
    depth: int = 0
    #: Whether an optimizer's eps was raised.
    calmed: bool = False


class Observer:
    """Records the first `limit` optimizer steps. The one-process run writes the `guide` for the ranks."""

    def __init__(self, limit: int, guide: Guide | None) -> None:
        self.limit = limit
        self.models = Models(guide)
        self.trace = Trace(self.models.guide)
        self._coming = ObservedStep()
        self._steps_of: Counter[Optimizer] = Counter()
        self._stepping: list[Optimizer] = []
        self._own_eps: list[tuple[dict[str, Any], float]] = []
        self._started: set[str] = set()
        self._fed: nn.Module | None = None
        self._averages: dict[Any, tuple[str, Counter[Optimizer]]] = {}
        self._updates: Counter[str] = Counter()

    @contextmanager
    def watching(self) -> Iterator[Self]:
        with ExitStack() as stack:
            stack.enter_context(register_optimizer_step_pre_hook(self._before_step))
            stack.enter_context(register_optimizer_step_post_hook(self._after_step))
            stack.enter_context(events.listen(self._hear))
            stack.enter_context(without_dropout(self._on_mask))
            stack.enter_context(before_torch_clips(self._before_clipping))
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            if process.device().type == "cuda":  # By default a GPU's "fp32" convolutions keep 10 bits.
                cudnn = torch.backends.cudnn
                stack.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
                cudnn.allow_tf32 = False
            for owner, name, replacement in [
                (nn.Module, "__call__", self._call),
                (torch.autograd, "backward", self._backward),
                (EMA, "__init__", self._make_ema),
                (AveragedModel, "update_parameters", self._update_averaged_model),
            ]:
                stack.enter_context(intercepting(owner, name, replacement))
            yield self
        self._close_step()
        for average, (label, before) in self._averages.items():
            updates, steps = self._updates[label], max((self._steps_of - before).values(), default=0)
            # torch's AveragedModel also serves averages that are updated once an epoch.
            self.trace.averages[label] = (updates, steps if isinstance(average, EMA) else min(steps, updates))
        self.trace.tensor_ranks, self.trace.depth = self.models.tensor_ranks(), self.models.depth()

    @property
    def _recording(self) -> bool:
        return self.trace.taken < self.limit

    def _call(self, call: Callable[..., Any], module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        # Unlike a global forward hook, this sees keyword arguments.
        if not (self._recording and torch.is_grad_enabled()):
            return call(module, *args, **kwargs)
        self.trace.dtypes.update(arg.dtype for arg in args if isinstance(arg, Tensor))
        if torch.is_autocast_enabled(kind := process.device().type):
            self.trace.dtypes.add(torch.get_autocast_dtype(kind))
        if not self.models.notice(module):
            return call(module, *args, **kwargs)
        # The first model of a step gets the examples. Any later one may get its output.
        self._fed = module if self._fed is None else self._fed
        if module is self._fed:
            self._coming.rows += row_digests(args, kwargs)
        before, output = random_state(), call(module, *args, **kwargs)
        self.trace.draws |= not torch.equal(before, random_state())
        return output

    def _on_mask(self) -> None:
        self.trace.dropout = self.trace.dropout or digest(random_state())

    def _backward(self, backward: Callable[..., None], tensors: Any, *args: Any, **kwargs: Any) -> None:
        if type(tensors) is Tensor and tensors.numel() == 1:
            self._coming.loss = (self._coming.loss or 0.0) + tensors.item()
        backward(tensors, *args, **kwargs)

    def _before_clipping(self, parameters: list[Tensor]) -> None:
        # Clipping gives a gradient that is N times too large the same length as the right one.
        if self._recording:
            tensors = self._coming.tensors  # A gradient that is clipped twice counts as it was at first.
            found = self.models.sketches(parameters, lambda p: p.grad)
            tensors["gradient"] = found | tensors.get("gradient", {})

    def _make_ema(self, make: Callable[..., None], ema: EMA, *args: Any, **kwargs: Any) -> None:
        make(ema, *args, **kwargs)
        self._label(ema)

    def _update_averaged_model(self, update: Callable[..., None], average: Any, model: nn.Module) -> None:
        update(average, model)
        self._hear("ema_updated", average, 0.0)

    def _label(self, average: Any) -> str:
        label = f"EMA {len(self._averages) + 1}" if self._averages else "EMA"
        return self._averages.setdefault(average, (label, self._steps_of.copy()))[0]

    def _hear(self, event: events.Event, subject: Any, value: float) -> None:
        if event == "clipping":
            self._before_clipping(
                [parameter for parameter in subject.parameters() if parameter.requires_grad]
            )
        elif event == "skipped":
            self._coming = ObservedStep()
        elif event == "ema_updated":
            self._updates[self._label(subject)] += 1
            if self.trace.taken <= self.limit:
                (self.trace.steps or [self._coming])[-1].ema_updates[self._label(subject)] += 1

    def _before_step(self, optimizer: Optimizer, *_: Any) -> None:
        self._stepping.append(optimizer)
        if len(self._stepping) > 1:  # One optimizer may wrap another.
            return
        self._close_step()
        if not self._recording:
            return
        parameters, tensors = _trained_by(optimizer), self._coming.tensors
        self.trace.dtypes.update(parameter.dtype for parameter in parameters)
        weights = self.models.sketches(parameters, lambda p: p)
        tensors["initial"] = {name: weight for name, weight in weights.items() if name not in self._started}
        self._started.update(weights)
        gradients = self.models.sketches(parameters, lambda p: p.grad)
        if unclipped := tensors.get("gradient"):
            tensors["clipped"] = gradients
        tensors["gradient"] = {name: (unclipped or {}).get(name, used) for name, used in gradients.items()}
        self._calm(optimizer, gradients)

    def _calm(self, optimizer: Optimizer, gradients: Sketches) -> None:
        """Adam turns a gradient that is only rounding noise into a full step, unless eps is well above it."""
        sizes = self.models.guide.gradient_sizes
        if self.models.leads:
            elements = sum(math.prod(gradient.shape) for gradient in gradients.values())
            sizes.append(math.sqrt(sum(g.values @ g.values for g in gradients.values()) / max(elements, 1)))
        for group in optimizer.param_groups:
            if isinstance(group.get("eps"), float) and self.trace.taken < len(sizes):
                self._own_eps.append((group, group["eps"]))
                group["eps"] = max(group["eps"], sizes[self.trace.taken])
                self.trace.calmed = True

    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        self._stepping.pop()
        if self._stepping:
            return
        for group, eps in self._own_eps:
            group["eps"] = eps
        if self._recording:
            self._coming.tensors["weight"] = self.models.sketches(_trained_by(optimizer), lambda p: p)
            self.trace.steps.append(self._coming)
        self._coming, self._own_eps, self._fed = ObservedStep(), [], None
        self._steps_of[optimizer] += 1
        self.trace.taken += 1

    def _close_step(self) -> None:
        """An average is updated some time after the step, so it is read just before the next one."""
        if 0 < self.trace.taken <= self.limit:
            emas = [average for average in self._averages if isinstance(average, EMA)]
            self.trace.steps[-1].tensors["ema"] = self.models.averages(emas[0]) if emas else {}


def _trained_by(optimizer: Optimizer) -> list[Tensor]:
    return [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]
