"""Checks that a model uses an adapted layer's weight in the usual way, which merging relies on.

An adapter adds `B A x` to the layer's output, while a merge adds `B A` to its weight. The two differ if:

- the layer does more with its weight than multiply by it. `uses_weight_plainly` tests that on random values.
- other code uses the weight without calling the layer. `watch_reads` detects that.
"""

import functools
import inspect
import math
from collections.abc import Iterator
from itertools import islice
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from lorakit.compat.modules import COMPILED_MODULE_NAME, buffer_slots, convolve_as, parameter_slots
from lorakit.compat.tensors import is_dtensor, map_tensors, tensors_in
from lorakit.lora.layers import Adapted, adapted_layers, shadowed
from lorakit.parallel.compile import is_compiled
from lorakit.parallel.layer_weights import base_weight
from lorakit.parallel.state import state_of, update_state

_STANDARD_MODULES = ("torch.nn.modules.", "transformers.pytorch_utils", "lorakit.")


def uses_weight_plainly(layer: Any) -> bool:
    """Whether the layer only multiplies by its weight. A custom forward is tested on random CPU tensors."""
    if getattr(layer, "max_norm", None) is not None:
        return False
    kinds = [kind for kind in type(layer).__mro__ if "forward" in vars(kind)]
    own = [kind for kind in kinds if not kind.__module__.startswith(_STANDARD_MODULES)]
    if not own:
        return True
    with torch.random.fork_rng(devices=[]), torch.no_grad(), torch.device("cpu"):
        torch.default_generator.manual_seed(0)
        try:
            found, expected = _change_of_output(layer, own[0].forward)  # type: ignore[attr-defined]
        except Exception:  # It expects different input than the standard layer does.
            return False
    return found.shape == expected.shape and bool((found - expected).norm() <= 1e-2 * expected.norm())


def watch_reads(model: nn.Module) -> None:
    """Set `lora_read_elsewhere` on each adapted layer whose weight the model uses without calling it."""
    watch = state_of(model).read_watch
    if watch is None:
        watch = ReadWatch()
        update_state(model, read_watch=watch)
        model.register_forward_pre_hook(watch.start)
        model.register_forward_hook(watch.finish, always_call=True)
    watch.watched_modes.clear()


class ReadWatch:
    """Hooks on the root that watch its first forward in training mode, and its first in evaluation mode.

    During that forward, each adapted layer has a subclass that gives outside code a `WeightStandIn` instead
    of its weight.
    """

    def __init__(self) -> None:
        self.watched_modes: set[bool] = set()
        #: During a watched forward: the stack frame that runs it, and each layer's original class.
        self.frame: FrameType | None = None
        self.classes: dict[Adapted, type] = {}

    def start(self, model: nn.Module, args: Any) -> None:
        if torch.compiler.is_compiling() or model.training in self.watched_modes or self.is_running():
            return
        self.stop()
        if torch.is_grad_enabled() and is_compiled(model):  # Only its forwards without gradients are eager.
            return
        # Changing the classes would make torch compile the whole model twice.
        if any(COMPILED_MODULE_NAME in name for name, _ in model.named_modules()):
            self.watched_modes.add(model.training)
            return
        self.frame = next(frame for frame in _callers() if frame.f_globals is not globals())
        self.classes = {layer: type(layer) for layer in adapted_layers(model).values()}
        for layer, kind in self.classes.items():
            layer.__class__ = _watching(kind)
            vars(layer)["lora_watch"] = self

    def finish(self, model: nn.Module, args: Any, output: Any) -> None:
        if not torch.compiler.is_compiling() and self.frame is not None:
            self.watched_modes.add(model.training)
            self.stop()

    def is_running(self) -> bool:
        """Whether the watched forward is still on the stack. An interrupt can end it without `finish`."""
        return self.frame is not None and self.frame in _callers()

    def stop(self) -> None:
        for layer, kind in self.classes.items():
            layer.__class__ = kind
            del vars(layer)["lora_watch"]
        self.frame, self.classes = None, {}

    def __getstate__(self) -> dict[str, Any]:
        self.stop()
        return vars(self)


class WeightStandIn(Tensor):
    """A weight that sets `lora_read_elsewhere` on its layer when it is used in a computation.

    Reading its shape, dtype or device doesn't count, and neither does creating a tensor like it.
    """

    layer: Adapted
    weight: Tensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        used = args[:1] if name in ("to", "type_as") else (args, kwargs)
        stand_ins = [tensor for tensor in tensors_in(used) if isinstance(tensor, cls)]
        args, kwargs = map_tensors(lambda t: t.weight if isinstance(t, cls) else t, (args, kwargs or {}))
        result = func(*args, **kwargs)
        if tensors_in(result) and not (name.startswith("new_") or name.endswith("_like")):
            for stand_in in stand_ins:
                stand_in.layer.lora_read_elsewhere = True
        return result


@functools.lru_cache(maxsize=64)
def _watching(kind: type) -> type:
    def __getattr__(layer: Any, name: str) -> Any:
        value = kind.__getattr__(layer, name)  # type: ignore[attr-defined]
        if torch.compiler.is_compiling() or name not in layer.lora_weights or is_dtensor(value):
            return value
        # Skip this frame. A reference to itself would keep its callers' tensors alive.
        watch, (reader, *outer) = layer.lora_watch, islice(_callers(), 1, None)
        if watch.frame not in (reader, *outer):
            watch.stop()
            return value
        is_own = any(f.f_code is Adapted.forward.__code__ and f.f_locals["self"] is layer for f in outer)
        if is_own or reader.f_globals.get("__name__", "").startswith(("torch.", "lorakit.")):
            return value
        stand_in = value.detach().as_subclass(WeightStandIn)
        stand_in.layer, stand_in.weight = layer, value
        return stand_in

    return type(kind.__name__, (kind,), {"__getattr__": __getattr__, "__module__": kind.__module__})


def _callers() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame and (frame := frame.f_back):
        yield frame


def _change_of_output(layer: Any, forward: Any) -> tuple[Tensor, Tensor]:
    """How much a random weight changes this layer's output, and how much it would change a standard one's."""
    rows, *columns = shape = base_weight(layer).shape
    weight = torch.outer(torch.randn(rows), torch.randn(math.prod(columns))).view(shape)
    if isinstance(layer, nn.Embedding):
        x = torch.arange(rows)[None, -4:]
        expected = weight[x] * _on_cpu(torch.as_tensor(getattr(layer, "embed_scale", 1)))
    elif len(shape) > 2:
        x = torch.randn(2, columns[0], *(d * k + 8 for d, k in zip(layer.dilation, columns[1:], strict=True)))
        with shadowed(layer, {"bias": None}):
            expected = convolve_as(layer, x, weight)
    else:
        matrix = weight if base_weight(layer).transposed else weight.T
        x = torch.randn(4, len(matrix))
        expected = x @ matrix
    parameters = {name: torch.rand(p.shape) for name, p in parameter_slots(layer).items() if p is not None}
    buffers = {name: _on_cpu(buffer) for name, buffer in buffer_slots(layer).items() if buffer is not None}

    def output(weight: Tensor) -> Tensor:
        with shadowed(layer, parameters | buffers | {"weight": weight, "training": False}):
            result = forward(layer, x)
        return result[0] if isinstance(result, tuple) and len(result) == 2 else result

    return output(weight) - output(torch.zeros(shape)), expected


def _on_cpu(tensor: Tensor) -> Tensor:
    if tensor.is_meta:
        return torch.ones(tensor.shape, dtype=torch.float32 if tensor.is_floating_point() else tensor.dtype)
    return tensor.to("cpu", torch.float32 if tensor.is_floating_point() else tensor.dtype, copy=True)
