"""Record a `Trace` of an unmodified training loop, through optimizer hooks and temporary patches.

`Observer` records each step. It relies on `Models` for the names and shards of tensors, on `Wrappers` to
explain a gradient that wasn't reduced, and on `Averages` to follow each `lk.EMA` and torch `AveragedModel`.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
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

from lorakit.compat.fsdp import fsdp1_pieces, fsdp_modules
from lorakit.compat.modules import trainable_parameters
from lorakit.compat.observing import (
    before_torch_clips,
    intercept_draws,
    intercepting,
    loss_divisors,
    without_dropout,
)
from lorakit.compat.tensors import is_dtensor, local_tensor, running_node_number
from lorakit.ema.ema import EMA
from lorakit.engine.model_cache import StartWeights
from lorakit.parallel import events, process
from lorakit.parallel.blocks import find_blocks
from lorakit.parallel.model_tensors import model_tensors, named_tensors
from lorakit.parallel.randomness import random_state
from lorakit.parallel.shards import LocalShard
from lorakit.parallel.state import parallel_state
from lorakit.parity.draws import Draws, digest
from lorakit.parity.trace import (
    Divisors,
    DropoutCall,
    Guide,
    ObservedStep,
    Sketches,
    Trace,
    UpdateCounts,
    manual_split,
    record_inputs,
    shard_of,
    sketch,
    sum_of_squares,
)

#: A patched function's original, which its replacement gets as the first argument.
_Original = Callable[..., Any]
#: The standard deviation of the values that zero matrices are given.
_NUDGE_SIZE = 0.01
_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
_SETTINGS = ("lr", "weight_decay", "momentum", "betas", "eps")


class Observer:
    """Records each parameter's first `limit` optimizer steps. The one-process run has no `guide`."""

    def __init__(self, limit: int, guide: Guide | None) -> None:
        self.limit = limit
        self.models = Models(guide)
        self.trace = Trace(self.models.guide)
        self.draws = Draws(self.trace.draws)
        self._averages, self._wrappers = Averages(self.trace, self.models), Wrappers()
        self._current = ObservedStep()
        self._called: list[nn.Module] = []
        self._steps_taken: Counter[Tensor] = Counter()
        #: Each optimizer, with the root mean square of its most recently measured gradient.
        self._optimizers: WeakKeyDictionary[Optimizer, float] = WeakKeyDictionary()
        self._inside_step: list[Optimizer] = []
        self._original_eps: list[tuple[dict[str, Any], float]] = []
        #: The gradients' norms after the last backward, and their sketches before clipping.
        self._norms: dict[Tensor, Tensor] = {}
        self._unclipped: Sketches = {}

    @contextmanager
    def watching(self, *, compiles: bool = False) -> Iterator[Self]:
        """`compiles` leaves `torch.compile` on. Use it only if the work has no dropout or random draws.

        Otherwise torch would cache graphs from which the patches have removed those, and reuse them later.
        """
        self.trace.compiled = compiles
        with ExitStack() as stack:
            stack.enter_context(register_optimizer_step_pre_hook(self._before_step))
            stack.enter_context(register_optimizer_step_post_hook(self._after_step))
            stack.enter_context(events.listen(self._on_event))
            stack.enter_context(without_dropout(self._on_dropout))
            stack.enter_context(intercept_draws(self.draws.handle))
            stack.enter_context(before_torch_clips(self._before_clipping))
            stack.enter_context(torch.compiler.set_stance("default" if compiles else "force_eager"))
            if process.device().type == "cuda":  # cuDNN's default, TF32, keeps only 10 bits of mantissa.
                cudnn = torch.backends.cudnn
                stack.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
                cudnn.allow_tf32 = False
            patches: list[tuple[Any, str, Callable[..., Any]]] = [
                (torch.autograd, "backward", self._backward),
                (nn.Module, "__call__", self._call),
                (Optimizer, "__init__", self._make_optimizer),
                (EMA, "__init__", self._averages.make),
                (AveragedModel, "__init__", self._averages.make),
                (AveragedModel, "update_parameters", self._averages.update_torch_average),
                (DistributedDataParallel, "__init__", self._wrappers.make_ddp),
                (DistributedDataParallel, "forward", self._wrappers.run_ddp),
                (DistributedDataParallel, "register_comm_hook", self._register_comm_hook),
            ]
            for owner, name, replacement in patches:
                stack.enter_context(intercepting(owner, name, replacement))
            yield self
        self._finish_previous_step()
        self.trace.tensor_ranks, self.trace.depth = self.models.tensor_ranks(), self.models.depth()

    def _call(self, call: _Original, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        # Unlike a global forward hook, this sees keyword arguments.
        if not torch.compiler.is_compiling() and torch.is_grad_enabled() and running_node_number() is None:
            self.trace.dtypes.update(arg.dtype for arg in args if isinstance(arg, Tensor))
            if torch.is_autocast_enabled(kind := process.device().type):
                self.trace.dtypes.add(torch.get_autocast_dtype(kind))
            self._current.has_batch_norm |= isinstance(module, _BATCH_NORMS) and module.training
            self._wrappers.notice(module)
            if self.models.notice(module):
                if module not in self._called:
                    self._called.append(module)
                with suppress(RuntimeError):  # Under vmap a tensor can't be read.
                    record_inputs(self._current.inputs, self._called.index(module), (args, kwargs))
        return call(module, *args, **kwargs)

    def _on_dropout(self, x: Tensor) -> None:
        norm = 0.0
        with suppress(RuntimeError):
            norm = torch.linalg.vector_norm(local_tensor(x).float()).item()
        self._current.masks.append(DropoutCall(digest(random_state()), norm))

    def _backward(self, backward: _Original, tensors: Any, *args: Any, **kwargs: Any) -> None:
        if running_node_number() is not None:  # Reentrant checkpointing calls backward inside backward.
            return backward(tensors, *args, **kwargs)
        if type(tensors) is Tensor and tensors.numel() == 1:
            self._current.loss = (self._current.loss or 0.0) + tensors.item()
            with suppress(AttributeError, RuntimeError):  # The divisors only help to explain a mismatch.
                self._current.divisors.append(Divisors(*loss_divisors(tensors)))
        backward(tensors, *args, **kwargs)
        self._unclipped = {}
        if self.models.is_reference:
            watched = (p for optimizer in self._optimizers for p in self._parameters_to_record(optimizer))
            self._norms = {p: local_tensor(p.grad).to_dense().norm() for p in watched if p.grad is not None}

    def _before_clipping(self, parameters: Sequence[Tensor]) -> None:
        # Record gradients now, because clipping hides one that is N times too large.
        if any(self._steps_taken[parameter] < self.limit for parameter in parameters):
            # If a gradient is clipped twice, keep the earlier sketch.
            self._unclipped = self.models.sketches(parameters, lambda p: p.grad) | self._unclipped

    def _make_optimizer(self, make: _Original, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        make(optimizer, *args, **kwargs)
        self._optimizers[optimizer] = 0.0

    def _register_comm_hook(self, register: _Original, ddp: Any, state: Any, hook: Any) -> None:
        register(ddp, state, hook)
        compressions = {"bf16": torch.bfloat16, "fp16": torch.float16}
        if dtype := compressions.get(getattr(hook, "__name__", "")[:4]):
            self.trace.dtypes.add(dtype)

    def _on_event(self, event: events.Event, subject: Any, value: float) -> None:
        if event == "clipping":
            self._before_clipping(trainable_parameters(subject))
        elif event == "rescaled":  # lorakit rescales gradients alike on any number of ranks.
            self._norms = {parameter: norm * value for parameter, norm in self._norms.items()}
        elif event == "skipped":
            self._current, self._called = ObservedStep(), []
        elif event == "ema_updated":
            self._averages.updated(subject, subject.model)

    def _parameters_to_record(self, optimizer: Optimizer) -> list[Tensor]:
        """The optimizer's parameters, or none if all of them have been recorded for `limit` steps."""
        parameters = _trained_by(optimizer)
        return parameters if any(self._steps_taken[p] < self.limit for p in parameters) else []

    def _before_step(self, optimizer: Optimizer, *_: Any) -> None:
        self._inside_step.append(optimizer)
        if len(self._inside_step) > 1:  # One optimizer may wrap another.
            return
        self._finish_previous_step()
        if parameters := self._parameters_to_record(optimizer):
            if not self.trace.steps:
                self.trace.frozen = self.models.frozen()
            self.trace.dtypes.update(parameter.dtype for parameter in parameters)
            new = [parameter for parameter in parameters if not self._steps_taken[parameter]]
            self._current.tensors["initial"] = self.models.sketches(new, lambda p: p)
            self._record_gradients(optimizer, parameters)
        self._raise_adam_eps(optimizer)

    def _record_gradients(self, optimizer: Optimizer, parameters: list[Tensor]) -> None:
        seen, names, guide = self._current, self.models.named(parameters), self.models.guide
        used = self.models.sketches(parameters, lambda p: p.grad)
        if not self._unclipped.keys().isdisjoint(used):
            seen.tensors["clipped"] = used
        seen.tensors["gradient"] = {name: self._unclipped.pop(name, sketch) for name, sketch in used.items()}
        seen.unsynced = self._wrappers.reasons(self.models.roots, names)
        seen.norms_from_backward = {
            name: self._norms[p].item() for p, name in names.items() if p in self._norms
        }
        for group in optimizer.param_groups:
            settings = {key: _as_floats(group[key]) for key in _SETTINGS if key in group}
            seen.settings |= {names[p]: settings for p in group["params"] if p in names}
        if self.models.is_reference:
            elements = max(sum(math.prod(gradient.shape) for gradient in used.values()), 1)
            size = math.sqrt(sum(gradient.values @ gradient.values for gradient in used.values()) / elements)
            guide.gradient_sizes[self.trace.taken + 1], guide.trained[self.trace.taken + 1] = size, set(used)

    def _raise_adam_eps(self, optimizer: Optimizer) -> None:
        """Adam turns a gradient of pure rounding noise into a full step, unless eps is far larger."""
        sizes = self.models.guide.gradient_sizes
        size = sizes.get(self.trace.taken + 1, self._optimizers.get(optimizer, 0.0))
        self._optimizers[optimizer] = size
        for group in optimizer.param_groups:
            if isinstance(group.get("eps"), float):
                self._original_eps.append((group, group["eps"]))
                group["eps"] = max(group["eps"], size)
                self.trace.raised_eps = True

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self._inside_step.pop()
        if self._inside_step:
            return
        for group, eps in self._original_eps:
            group["eps"] = eps
        if parameters := self._parameters_to_record(optimizer):
            if any(map(callable, [*args[1:], *kwargs.values()])):  # A closure ran backward inside the step.
                self._current.tensors["gradient"] = self.models.sketches(parameters, lambda p: p.grad)
            self._current.tensors["weight"] = self.models.sketches(parameters, lambda p: p)
            self.trace.steps[self.trace.taken + 1] = self._current
        self._current, self._original_eps, self._called = ObservedStep(), [], []
        self._steps_taken.update(_trained_by(optimizer))
        self._averages.stepped(_trained_by(optimizer))
        self.draws.next_step()
        self.trace.taken += 1

    def _finish_previous_step(self) -> None:
        """Record the averages and broadcast weights, which change after the optimizer's step returns."""
        if seen := self.trace.steps.get(self.trace.taken):
            seen.averages = self._averages.sketches()
            # If the optimizer is sharded, each rank receives the other ranks' weights by a broadcast.
            trained = self.models.guide.trained.get(self.trace.taken, set())
            if others := trained - seen.tensors["weight"].keys():
                seen.tensors["weight"] |= self.models.sketches(self.models.find(others), lambda p: p)


class Models:
    """The outermost modules that the loop has called, with their tensors' names and shards.

    With no `guide`, this is the one-process run, which `is_reference` and fills in the guide for the ranks.
    """

    def __init__(self, guide: Guide | None) -> None:
        self.is_reference, self.guide = guide is None, guide or Guide()
        self.roots: list[nn.Module] = []
        self._seen: set[nn.Module] = set()
        self._unnamed: dict[Tensor, str] = {}
        self._nudged: set[Tensor] = set()

    def notice(self, module: nn.Module) -> bool:
        """Register a module that is about to run. Returns whether it is an outermost module with weights."""
        if module not in self._seen:
            inside = set(module.modules())
            self._seen |= inside
            if next(module.parameters(), None) is not None:
                self.roots = [root for root in self.roots if root not in inside] + [module]
                self._nudge_zero_matrices(module)
        return module in self.roots

    def sketches(self, parameters: Sequence[Tensor], pick: Callable[[Tensor], Any]) -> Sketches:
        """A sketch of `pick(parameter)` for each parameter, by name."""
        found = self._shards(parameters)
        return {name: sketch(pick(parameter), shard) for parameter, (name, shard) in found.items()}

    def named(self, parameters: Sequence[Tensor]) -> dict[Tensor, str]:
        return {parameter: name for parameter, (name, _) in self._shards(parameters).items()}

    def find(self, names: Collection[str]) -> list[Tensor]:
        return [tensor for tensor, name in self._names().items() if name in names]

    def frozen(self) -> Sketches:
        parameters = [p for p in self._names() if isinstance(p, nn.Parameter) and not p.requires_grad]
        found = self._shards([p for p in parameters if p.is_floating_point() and not p.is_meta])
        return {name: sum_of_squares(parameter, shard) for parameter, (name, shard) in found.items()}

    def tensor_ranks(self) -> int:
        """How many ranks work on the same examples."""
        modules = (module for root in self.roots for module in root.modules())
        sizes = [state.layout.sizes()[2] for state in map(parallel_state, modules) if state]
        fsdp = {p for root in self.roots for module in fsdp_modules(root) for p in module.parameters()}
        for tensor, name in (self._unnamed | self._names()).items():
            if is_dtensor(tensor):
                shard_counts = [
                    tensor.device_mesh.size(i) for i, p in enumerate(tensor.placements) if hasattr(p, "dim")
                ]
                # FSDP2's mesh dimension comes first, and doesn't count.
                sizes.append(math.prod(shard_counts[1:] if tensor in fsdp else shard_counts))
            elif split := manual_split(tuple(tensor.shape), self.guide.shapes.get(name, ())):
                is_fsdp1 = any(id(tensor) in fsdp1_pieces(root) for root in self.roots)
                sizes.append(1 if is_fsdp1 else split[1])
        return max(sizes, default=1)

    def depth(self) -> int:
        return max((len(find_blocks(root)) for root in self.roots), default=0)

    def _names(self) -> dict[Tensor, str]:
        names: dict[Tensor, str] = {}
        for number, root in enumerate(self.roots, start=1):
            taken = set(names.values())
            for name, tensor in named_tensors(root).items():
                names.setdefault(tensor, f"{name} (model {number})" if name in taken else name)
        if self.is_reference:
            self.guide.shapes |= {name: tuple(tensor.shape) for tensor, name in names.items()}
        return names

    def _shards(self, parameters: Sequence[Tensor]) -> dict[Tensor, tuple[str, LocalShard]]:
        names, found = self._names(), {}
        known = {each.tensor: each.shard for root in self.roots for each in model_tensors(root)}
        for parameter in parameters:
            name = names.get(parameter)
            if name is None:
                name = self._unnamed.setdefault(parameter, f"parameter {len(self._unnamed) + 1}")
            if self.is_reference:
                self.guide.shapes[name] = tuple(parameter.shape)
            found[parameter] = name, shard_of(parameter, known.get(parameter), self.guide.shapes.get(name))
        return found

    def _nudge_zero_matrices(self, model: nn.Module) -> None:
        """Give zero matrices small values. While lora_B is zero, lora_A has no gradient to check."""
        trainable = [t for t in named_tensors(model).values() if t.requires_grad and not t.is_meta]
        for parameter, (name, shard) in self._shards(trainable).items():
            part = local_tensor(parameter)
            if self.is_reference or name not in self.guide.shapes:
                is_zero_matrix = len(shard.shape) > 1 and not part.any()
                needs_nudge = is_zero_matrix and (self.is_reference or bool(self.guide.nudged))
            else:
                needs_nudge = name in self.guide.nudged
            if needs_nudge and parameter not in self._nudged:
                generator = torch.Generator().manual_seed(0)
                noise = torch.randn(shard.shape, generator=generator, dtype=torch.float32, device="cpu")
                part += shard.cut(noise * _NUDGE_SIZE).to(part)
                self._nudged.add(parameter)
                self.guide.nudged.add(name)


class Wrappers:
    """Tracks each `DistributedDataParallel`, to explain why a gradient wasn't reduced."""

    def __init__(self) -> None:
        self._wrapped_parameters: dict[DistributedDataParallel, set[Tensor]] = {}
        #: For each wrapped module, why its last forward won't reduce gradients, or "" if it will.
        self._last_forward: dict[nn.Module, str] = {}
        self._running: list[nn.Module] = []

    def make_ddp(self, make: _Original, ddp: Any, *args: Any, **kwargs: Any) -> None:
        make(ddp, *args, **kwargs)
        self._wrapped_parameters[ddp] = set(trainable_parameters(ddp.module))
        self._last_forward[ddp.module] = "bypassed"

    def run_ddp(self, forward: _Original, ddp: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled():
            self._last_forward[ddp.module] = "" if ddp.require_backward_grad_sync else "no_sync"
        self._running.append(ddp.module)
        try:
            return forward(ddp, *args, **kwargs)
        finally:
            self._running.pop()

    def notice(self, module: nn.Module) -> None:
        if module in self._last_forward and module not in self._running:
            self._last_forward[module] = "bypassed"

    def reasons(self, roots: Sequence[nn.Module], names: dict[Tensor, str]) -> dict[str, str]:
        """For each parameter's name, why its gradient may be unreduced: a key of `causes.UNSYNCED`, or ""."""
        found: dict[Tensor, str] = {}
        for module in (module for root in roots for module in fsdp_modules(root)):
            found |= {p: "" if is_dtensor(p) else "not_sharded" for p in module.parameters()}
        for ddp, known in self._wrapped_parameters.items():
            found |= {p: self._last_forward[ddp.module] if p in known else "late" for p in ddp.parameters()}
        for module in (module for root in roots for module in root.modules()):
            if state := parallel_state(module):
                found |= {
                    p: "sync_gradients" if p in state.parameters else "late" for p in module.parameters()
                }
        return {name: found.get(parameter, "outside" if found else "") for parameter, name in names.items()}


@dataclass
class _TrackedAverage:
    label: str
    model: nn.Module
    counts: UpdateCounts
    #: Whether it has been updated since the last optimizer step.
    is_current: bool = False


class Averages:
    """Tracks the values of each weight average, and counts its updates."""

    def __init__(self, trace: Trace, models: Models) -> None:
        self._trace, self._models = trace, models
        self._tracked: dict[Any, _TrackedAverage] = {}

    def make(self, make: _Original, average: Any, model: nn.Module, *args: Any, **kwargs: Any) -> None:
        make(average, model, *args, **kwargs)
        if not isinstance(average, StartWeights):
            self._track(average, model)

    def update_torch_average(self, update: _Original, average: Any, model: nn.Module) -> None:
        update(average, model)
        self.updated(average, model)

    def updated(self, average: Any, model: nn.Module) -> None:
        tracked = self._track(average, model)
        tracked.model = model
        tracked.counts.updates += 1
        if tracked.is_current and tracked.counts.repeated_at is None:
            tracked.counts.repeated_at = max(self._trace.taken, 1)
        tracked.is_current = True

    def stepped(self, parameters: Sequence[Tensor]) -> None:
        moved = set(parameters)
        for tracked in self._tracked.values():
            if not moved.isdisjoint(named_tensors(tracked.model).values()):
                tracked.counts.steps += 1
                tracked.is_current = False

    def sketches(self) -> dict[str, Sketches]:
        found = {}
        for average, tracked in self._tracked.items():
            if isinstance(average, EMA):
                tensors = named_tensors(tracked.model)
                parts = {tensors[name]: part for name, part in average.shadow.items() if name in tensors}
            # Before its first update, an AveragedModel holds only a placeholder copy.
            elif tracked.counts.updates:
                parts = dict(zip(tracked.model.parameters(), average.module.parameters(), strict=False))
            else:
                continue
            found[tracked.label] = self._models.sketches([p for p in parts if p.requires_grad], parts.get)
        return found

    def _track(self, average: Any, model: nn.Module) -> _TrackedAverage:
        if average not in self._tracked:
            label = f"EMA {len(self._tracked) + 1}" if self._tracked else "EMA"
            self._trace.averages[label] = UpdateCounts(may_start_late=not isinstance(average, EMA))
            self._tracked[average] = _TrackedAverage(label, model, self._trace.averages[label])
        return self._tracked[average]


def _trained_by(optimizer: Optimizer) -> list[Tensor]:
    return [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]


def _as_floats(setting: Any) -> Any:
    if isinstance(setting, tuple | list):
        return tuple(map(_as_floats, setting))
    return None if setting is None else float(setting)
