"""Watch a training loop that knows nothing of being watched, through optimizer hooks and patches."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Self
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.optim.swa_utils import AveragedModel

from lorakit.compat.autograd import running_node_number
from lorakit.compat.modules import trainable_parameters
from lorakit.compat.observing import (
    before_torch_clips,
    intercept_draws,
    intercepting,
    loss_divisors,
    without_dropout,
)
from lorakit.compat.tensors import local_tensor
from lorakit.ema.ema import EMA
from lorakit.parallel import events, process
from lorakit.parallel.randomness import random_state
from lorakit.verify.draws import Draws, digest
from lorakit.verify.inputs import note_inputs
from lorakit.verify.observed_averages import Averages
from lorakit.verify.observed_models import Models
from lorakit.verify.observed_wrappers import Wrappers
from lorakit.verify.sketch import Sketches
from lorakit.verify.trace import Divisors, Guide, Mask, ObservedStep, Trace

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
_SETTINGS = ("lr", "weight_decay", "momentum", "betas", "eps")


class Observer:
    """Records each parameter's first `limit` optimizer steps. With no `guide` it is the one-process run."""

    def __init__(self, limit: int, guide: Guide | None) -> None:
        self.limit = limit
        self.models = Models(guide)
        self.trace = Trace(self.models.guide)
        self.draws = Draws(self.trace.draws)
        self._averages, self._wrappers = Averages(self.trace, self.models), Wrappers()
        self._coming = ObservedStep()
        self._fed: list[nn.Module] = []
        self._steps_of: Counter[Tensor] = Counter()
        #: Each optimizer, with the size of its gradient when that was last measured.
        self._optimizers: WeakKeyDictionary[Optimizer, float] = WeakKeyDictionary()
        self._stepping: list[Optimizer] = []
        self._own_eps: list[tuple[dict[str, Any], float]] = []
        #: Since the last backward: the gradients' norms as it left them, and the gradients before clipping.
        self._norms: dict[Tensor, Tensor] = {}
        self._unclipped: Sketches = {}

    @contextmanager
    def watching(self) -> Iterator[Self]:
        with ExitStack() as stack:
            stack.enter_context(register_optimizer_step_pre_hook(self._before_step))
            stack.enter_context(register_optimizer_step_post_hook(self._after_step))
            stack.enter_context(events.listen(self._hear))
            stack.enter_context(without_dropout(self._on_mask))
            stack.enter_context(intercept_draws(self.draws.handle))
            stack.enter_context(before_torch_clips(self._before_clipping))
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            if process.device().type == "cuda":  # By default a GPU's "fp32" convolutions keep 10 bits.
                cudnn = torch.backends.cudnn
                stack.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
                cudnn.allow_tf32 = False
            patches: list[tuple[type, str, Callable[..., Any]]] = [
                (nn.Module, "__call__", self._call),
                (Optimizer, "__init__", self._make_optimizer),
                (EMA, "__init__", self._averages.make),
                (AveragedModel, "__init__", self._averages.make),
                (AveragedModel, "update_parameters", self._averages.update_torch_average),
                (DistributedDataParallel, "__init__", self._wrappers.make_ddp),
                (DistributedDataParallel, "forward", self._wrappers.run_ddp),
                (DistributedDataParallel, "register_comm_hook", self._register_comm_hook),
            ]
            for owner, name, replacement in [*patches, (torch.autograd, "backward", self._backward)]:
                stack.enter_context(intercepting(owner, name, replacement))
            yield self
        self._close_step()
        self.trace.tensor_ranks, self.trace.depth = self.models.tensor_ranks(), self.models.depth()

    def _call(self, call: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        # Unlike a global forward hook, this sees keyword arguments.
        if torch.is_grad_enabled() and running_node_number() is None:
            self.trace.dtypes.update(arg.dtype for arg in args if isinstance(arg, Tensor))
            if torch.is_autocast_enabled(kind := process.device().type):
                self.trace.dtypes.add(torch.get_autocast_dtype(kind))
            self._coming.has_batch_norm |= isinstance(module, _BATCH_NORMS) and module.training
            self._wrappers.notice(module)
            if self.models.notice(module):
                if module not in self._fed:
                    self._fed.append(module)
                with suppress(RuntimeError):  # Under vmap a tensor can't be read.
                    note_inputs(self._coming.inputs, self._fed.index(module), (args, kwargs))
        return call(module, *args, **kwargs)

    def _on_mask(self, x: Tensor) -> None:
        norm = 0.0
        with suppress(RuntimeError):
            norm = torch.linalg.vector_norm(local_tensor(x).float()).item()
        self._coming.masks.append(Mask(digest(random_state()), norm))

    def _backward(self, backward: Callable[..., None], tensors: Any, *args: Any, **kwargs: Any) -> None:
        if running_node_number() is not None:  # Reentrant checkpointing runs one inside another.
            return backward(tensors, *args, **kwargs)
        if type(tensors) is Tensor and tensors.numel() == 1:
            self._coming.loss = (self._coming.loss or 0.0) + tensors.item()
            with suppress(AttributeError, RuntimeError):  # It only helps to name a cause.
                self._coming.divisors.append(Divisors(*loss_divisors(tensors)))
        backward(tensors, *args, **kwargs)
        self._unclipped = {}
        if self.models.leads:
            watched = (p for optimizer in self._optimizers for p in self._watched(optimizer))
            self._norms = {p: local_tensor(p.grad).to_dense().norm() for p in watched if p.grad is not None}

    def _before_clipping(self, parameters: Sequence[Tensor]) -> None:
        # Clipping gives a gradient that is N times too large the same length as the right one.
        if any(self._steps_of[parameter] < self.limit for parameter in parameters):
            # A gradient that is clipped twice counts as it was at first.
            self._unclipped = self.models.sketches(parameters, lambda p: p.grad) | self._unclipped

    def _make_optimizer(
        self, make: Callable[..., None], optimizer: Optimizer, *args: Any, **more: Any
    ) -> None:
        make(optimizer, *args, **more)
        self._optimizers[optimizer] = 0.0

    def _register_comm_hook(self, register: Callable[..., None], ddp: Any, state: Any, hook: Any) -> None:
        register(ddp, state, hook)
        compressions = {"bf16": torch.bfloat16, "fp16": torch.float16}
        if dtype := compressions.get(getattr(hook, "__name__", "")[:4]):
            self.trace.dtypes.add(dtype)

    def _hear(self, event: events.Event, subject: Any, value: float) -> None:
        if event == "clipping":
            self._before_clipping(trainable_parameters(subject))
        elif event == "rescaled":  # lorakit's own divisions are the same on any number of ranks.
            self._norms = {parameter: norm * value for parameter, norm in self._norms.items()}
        elif event == "skipped":
            self._coming, self._fed = ObservedStep(), []
        elif event == "ema_updated":
            self._averages.updated(subject, subject.model)

    def _watched(self, optimizer: Optimizer) -> list[Tensor]:
        """The parameters that it trains, unless all of them have been compared often enough."""
        parameters = _trained_by(optimizer)
        return parameters if any(self._steps_of[p] < self.limit for p in parameters) else []

    def _before_step(self, optimizer: Optimizer, *_: Any) -> None:
        self._stepping.append(optimizer)
        if len(self._stepping) > 1:  # One optimizer may wrap another.
            return
        self._close_step()
        if parameters := self._watched(optimizer):
            if not self.trace.steps:
                self.trace.frozen = self.models.frozen()
            self.trace.dtypes.update(parameter.dtype for parameter in parameters)
            new = [parameter for parameter in parameters if not self._steps_of[parameter]]
            self._coming.tensors["initial"] = self.models.sketches(new, lambda p: p)
            self._note_gradients(optimizer, parameters)
        self._calm(optimizer)

    def _note_gradients(self, optimizer: Optimizer, parameters: list[Tensor]) -> None:
        seen, names, guide = self._coming, self.models.named(parameters), self.models.guide
        used = self.models.sketches(parameters, lambda p: p.grad)
        if not self._unclipped.keys().isdisjoint(used):
            seen.tensors["clipped"] = used
        seen.tensors["gradient"] = {name: self._unclipped.pop(name, sketch) for name, sketch in used.items()}
        seen.unsynced = self._wrappers.reasons(self.models.roots, names)
        seen.norms_from_backward = {
            name: self._norms[p].item() for p, name in names.items() if p in self._norms
        }
        for group in optimizer.param_groups:
            settings = {key: _plain(group[key]) for key in _SETTINGS if key in group}
            seen.settings |= {names[p]: settings for p in group["params"] if p in names}
        if self.models.leads:
            elements = max(sum(math.prod(gradient.shape) for gradient in used.values()), 1)
            size = math.sqrt(sum(gradient.values @ gradient.values for gradient in used.values()) / elements)
            guide.gradient_sizes[self.trace.taken + 1], guide.trained[self.trace.taken + 1] = size, set(used)

    def _calm(self, optimizer: Optimizer) -> None:
        """Adam turns a gradient that is only rounding noise into a full step, unless eps is well above it."""
        size = self.models.guide.gradient_sizes.get(
            self.trace.taken + 1, self._optimizers.get(optimizer, 0.0)
        )
        self._optimizers[optimizer] = size
        for group in optimizer.param_groups:
            if isinstance(group.get("eps"), float):
                self._own_eps.append((group, group["eps"]))
                group["eps"] = max(group["eps"], size)
                self.trace.calmed = True

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self._stepping.pop()
        if self._stepping:
            return
        for group, eps in self._own_eps:
            group["eps"] = eps
        if parameters := self._watched(optimizer):
            if any(map(callable, [*args[1:], *kwargs.values()])):  # A closure ran backward inside the step.
                self._coming.tensors["gradient"] = self.models.sketches(parameters, lambda p: p.grad)
            self._coming.tensors["weight"] = self.models.sketches(parameters, lambda p: p)
            self.trace.steps[self.trace.taken + 1] = self._coming
        self._coming, self._own_eps, self._fed = ObservedStep(), [], []
        self._steps_of.update(_trained_by(optimizer))
        self._averages.stepped(_trained_by(optimizer))
        self.draws.next_step()
        self.trace.taken += 1

    def _close_step(self) -> None:
        """Read what changes some time after a step, just before the next one."""
        if seen := self.trace.steps.get(self.trace.taken):
            seen.averages = self._averages.sketches()
            # Where the ranks divide the optimizer between them, each gets the other weights by a broadcast.
            trained = self.models.guide.trained.get(self.trace.taken, set())
            if others := trained - seen.tensors["weight"].keys():
                seen.tensors["weight"] |= self.models.sketches(self.models.find(others), lambda p: p)


def _trained_by(optimizer: Optimizer) -> list[Tensor]:
    return [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]


def _plain(setting: Any) -> Any:
    if isinstance(setting, tuple | list):
        return tuple(map(_plain, setting))
    return None if setting is None else float(setting)
