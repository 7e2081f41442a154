"""Watch a training loop that knows nothing of being watched, through optimizer hooks and patches.

What was meant to reduce each gradient, and what was seen to keep it from that.

Every `lk.EMA` and torch `AveragedModel` of an observed loop: its values, and when it is updated.

The models that an observed loop turns out to train: their names for tensors, and how they are split.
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
from lorakit.parallel import events, process
from lorakit.parallel.blocks import find_blocks
from lorakit.parallel.model_tensors import model_tensors, named_tensors
from lorakit.parallel.randomness import random_state
from lorakit.parallel.shards import LocalShard
from lorakit.parallel.state import parallel_state
from lorakit.parity.draws import Draws, digest
from lorakit.parity.trace import (
    AverageCounts,
    Divisors,
    Guide,
    Mask,
    ObservedStep,
    Sketches,
    Trace,
    hand_split,
    note_inputs,
    shard_within,
    sketch,
    squares,
)
from lorakit.tasks.text.preference import FirstWeights


class Wrappers:
    """Follows each `DistributedDataParallel`. The reasons that it gives are keys of `causes.UNSYNCED`."""

    def __init__(self) -> None:
        self._trained_at_first: dict[DistributedDataParallel, set[Tensor]] = {}
        #: For each wrapped module, what was wrong with its last forward.
        self._last_forward: dict[nn.Module, str] = {}
        self._running: list[nn.Module] = []

    def make_ddp(self, make: Callable[..., None], ddp: Any, *args: Any, **kwargs: Any) -> None:
        make(ddp, *args, **kwargs)
        self._trained_at_first[ddp] = set(trainable_parameters(ddp.module))
        self._last_forward[ddp.module] = "bypassed"

    def run_ddp(self, forward: Callable[..., Any], ddp: Any, /, *args: Any, **kwargs: Any) -> Any:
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
        """By name: why a parameter's gradient would be left unreduced, where something points to that."""
        found: dict[Tensor, str] = {}
        for module in (module for root in roots for module in fsdp_modules(root)):
            found |= {p: "" if is_dtensor(p) else "not_sharded" for p in module.parameters()}
        for ddp, known in self._trained_at_first.items():
            found |= {p: self._last_forward[ddp.module] if p in known else "late" for p in ddp.parameters()}
        for module in (module for root in roots for module in root.modules()):
            if state := parallel_state(module):
                found |= {
                    p: "sync_gradients" if p in state.parameters else "late" for p in module.parameters()
                }
        return {name: found.get(parameter, "outside" if found else "") for parameter, name in names.items()}


NUDGE = 0.01


class Models:
    """The outermost modules that ran. The one-process run `leads`: it writes the ranks' guide."""

    def __init__(self, guide: Guide | None) -> None:
        self.leads, self.guide = guide is None, guide or Guide()
        self.roots: list[nn.Module] = []
        self._seen: set[nn.Module] = set()
        self._loose: dict[Tensor, str] = {}
        self._nudged: set[Tensor] = set()

    def notice(self, module: nn.Module) -> bool:
        """Take note of a module that is about to run. Returns whether it is an outermost one with weights."""
        if module not in self._seen:
            inside = set(module.modules())
            self._seen |= inside
            if next(module.parameters(), None) is not None:
                self.roots = [root for root in self.roots if root not in inside] + [module]
                self._nudge(module)
        return module in self.roots

    def sketches(self, parameters: Sequence[Tensor], pick: Callable[[Tensor], Any]) -> Sketches:
        """What `pick` takes from each parameter, by the parameter's name."""
        found = self._shards(parameters)
        return {name: sketch(pick(parameter), shard) for parameter, (name, shard) in found.items()}

    def named(self, parameters: Sequence[Tensor]) -> dict[Tensor, str]:
        return {parameter: name for parameter, (name, _) in self._shards(parameters).items()}

    def find(self, names: Collection[str]) -> list[Tensor]:
        return [tensor for tensor, name in self._names().items() if name in names]

    def frozen(self) -> Sketches:
        parameters = [p for p in self._names() if isinstance(p, nn.Parameter) and not p.requires_grad]
        found = self._shards([p for p in parameters if p.is_floating_point() and not p.is_meta])
        return {name: squares(parameter, shard) for parameter, (name, shard) in found.items()}

    def tensor_ranks(self) -> int:
        """How many ranks work on the same examples."""
        sizes = [1]
        for root in self.roots:
            sizes += [
                state.layout.sizes()[2] for module in root.modules() if (state := parallel_state(module))
            ]
        fsdp = {p for root in self.roots for module in fsdp_modules(root) for p in module.parameters()}
        for tensor, name in (self._loose | self._names()).items():
            if is_dtensor(tensor):
                cuts = [
                    tensor.device_mesh.size(i) for i, p in enumerate(tensor.placements) if hasattr(p, "dim")
                ]
                sizes.append(math.prod(cuts[1:] if tensor in fsdp else cuts))  # FSDP2's own cut comes first.
            elif split := hand_split(tuple(tensor.shape), self.guide.shapes.get(name, ())):
                is_fsdp1 = any(id(tensor) in fsdp1_pieces(root) for root in self.roots)
                sizes.append(1 if is_fsdp1 else split[1])
        return max(sizes)

    def depth(self) -> int:
        return max((len(find_blocks(root)) for root in self.roots), default=0)

    def _names(self) -> dict[Tensor, str]:
        names: dict[Tensor, str] = {}
        for number, root in enumerate(self.roots, start=1):
            taken = set(names.values())
            for name, tensor in named_tensors(root).items():
                names.setdefault(tensor, f"{name} (model {number})" if name in taken else name)
        if self.leads:
            self.guide.shapes |= {name: tuple(tensor.shape) for tensor, name in names.items()}
        return names

    def _shards(self, parameters: Sequence[Tensor]) -> dict[Tensor, tuple[str, LocalShard]]:
        names, found = self._names(), {}
        known = {each.tensor: each.shard for root in self.roots for each in model_tensors(root)}
        for parameter in parameters:
            name = names.get(parameter) or self._loose.setdefault(
                parameter, f"parameter {len(self._loose) + 1}"
            )
            if self.leads:
                self.guide.shapes[name] = tuple(parameter.shape)
            found[parameter] = (
                name,
                shard_within(parameter, known.get(parameter), self.guide.shapes.get(name)),
            )
        return found

    def _nudge(self, model: nn.Module) -> None:
        """While lora_B is zero lora_A has no gradient, and whatever is wrong with that stays hidden."""
        trainable = [t for t in named_tensors(model).values() if t.requires_grad and not t.is_meta]
        for parameter, (name, shard) in self._shards(trainable).items():
            part = local_tensor(parameter)
            if self.leads or name not in self.guide.shapes:
                wanted = len(shard.shape) > 1 and not part.any() and (self.leads or bool(self.guide.nudged))
            else:
                wanted = name in self.guide.nudged
            if wanted and parameter not in self._nudged:
                noise = torch.Generator().manual_seed(0)
                values = torch.randn(shard.shape, generator=noise, dtype=torch.float32, device="cpu") * NUDGE
                part += shard.cut(values).to(part)
                self._nudged.add(parameter)
                self.guide.nudged.add(name)


@dataclass
class _Followed:
    label: str
    model: nn.Module
    counts: AverageCounts
    #: Whether it has been updated since its parameters last moved.
    is_current: bool = False


class Averages:
    def __init__(self, trace: Trace, models: Models) -> None:
        self._trace, self._models = trace, models
        self._followed: dict[Any, _Followed] = {}

    def make(
        self, make: Callable[..., None], average: Any, model: nn.Module, *args: Any, **more: Any
    ) -> None:
        make(average, model, *args, **more)
        if not isinstance(average, FirstWeights):
            self._follow(average, model)

    def update_torch_average(self, update: Callable[..., None], average: Any, model: nn.Module) -> None:
        update(average, model)
        self.updated(average, model)

    def updated(self, average: Any, model: nn.Module) -> None:
        followed = self._follow(average, model)
        followed.model = model
        followed.counts.updates += 1
        if followed.is_current and followed.counts.repeated_at is None:
            followed.counts.repeated_at = max(self._trace.taken, 1)
        followed.is_current = True

    def stepped(self, parameters: Sequence[Tensor]) -> None:
        moved = set(parameters)
        for followed in self._followed.values():
            if not moved.isdisjoint(named_tensors(followed.model).values()):
                followed.counts.steps += 1
                followed.is_current = False

    def sketches(self) -> dict[str, Sketches]:
        found = {}
        for average, followed in self._followed.items():
            if isinstance(average, EMA):
                tensors = named_tensors(followed.model)
                parts = {tensors[name]: part for name, part in average.shadow.items() if name in tensors}
            elif followed.counts.updates:  # Until then it holds a copy that its first update overwrites.
                parts = dict(zip(followed.model.parameters(), average.module.parameters(), strict=False))
            else:
                continue
            found[followed.label] = self._models.sketches([p for p in parts if p.requires_grad], parts.get)
        return found

    def _follow(self, average: Any, model: nn.Module) -> _Followed:
        if average not in self._followed:
            label = f"EMA {len(self._followed) + 1}" if self._followed else "EMA"
            self._trace.averages[label] = AverageCounts(may_wait=not isinstance(average, EMA))
            self._followed[average] = _Followed(label, model, self._trace.averages[label])
        return self._followed[average]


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
