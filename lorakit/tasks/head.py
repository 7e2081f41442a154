"""Log-probabilities from a language model, without its logits ever being whole.

The model's own forward runs, but its head returns `DeferredLogits`, which only note what the family does to
them next. The head and those steps are then run on a part of the logits at a time. That happens before the
forward returns, so the hooks of DDP and FSDP2 see the log-probabilities as the model's output.
"""

import functools
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from lorakit.compat.tensors import map_tensors, tensors_in
from lorakit.errors import DataError
from lorakit.parallel import shards
from lorakit.parallel.layer_weights import base_weight
from lorakit.parallel.model_tensors import fsdp_modules
from lorakit.parallel.state import parallel_state
from lorakit.parallel.tensor import CopyToTensorGroup
from lorakit.tasks.tiled_head import even_slices, tiled_logprobs
from lorakit.tasks.transfer import to_device

_HEAD = "_lorakit_head"
_ELEMENTWISE = {"mul", "__mul__", "__rmul__", "div", "__truediv__", "tanh", "float", "to", "contiguous"}
# How many logits a head that isn't a plain linear layer makes at once, and for how few tokens at least.
_CPU_CHUNK, _GPU_CHUNK, _FEWEST_TOKENS = 1 << 21, 1 << 25, 16


def enable_chunking(model: Any) -> None:
    head = model.get_output_embeddings()
    # A head in a unit of its own would be gathered for each chunk, and ranks have different numbers of those.
    if head is not None and not any(
        head in unit.modules() for unit in fsdp_modules(model) if unit is not model
    ):
        vars(model)[_HEAD] = head


def call_with_deferred_logits(
    model: Any, arguments: dict[str, Any], result: Callable[[Any], Tensor]
) -> Tensor:
    """`result(model(**arguments))`, inside the model's hooks. Its logits are for `label_logprobs`."""
    own_forward = vars(model).get("forward")
    forward, head = model.forward, vars(model).get(_HEAD)

    def forward_to_result(**given: Any) -> Tensor:
        with nullcontext() if head is None else _Deferral(model, head):
            output = forward(**given)
        return result(output)

    vars(model)["forward"] = forward_to_result
    try:
        return model(**arguments)
    finally:
        del vars(model)["forward"]
        if own_forward is not None:
            vars(model)["forward"] = own_forward


def label_logprobs(logits: Tensor, places: np.ndarray, labels: np.ndarray) -> Tensor:
    """Each label's fp32 log-probability under the logits at its place, which counts through all rows."""
    if len(labels) and not 0 <= labels.min() <= labels.max() < logits.shape[-1]:
        raise DataError(
            f"the data has the token {labels.max() if labels.min() >= 0 else labels.min()}, and the model "
            f"has {logits.shape[-1]} tokens. Use the model's own tokenizer, or Pretrained(add_tokens=)."
        )
    if not isinstance(logits, DeferredLogits):
        at, targets = to_device(np.stack([places, labels]), logits.device)
        return _logprobs(logits.flatten(0, -2).index_select(0, at), targets)
    call = logits.call
    at, targets = to_device(np.stack([places, labels]), call.hidden.device)
    hidden = call.hidden.flatten(0, -2).index_select(0, at)
    if call.weight is not None and logits.is_elementwise:
        return _in_tiles(logits, hidden.to(call.empty.dtype), targets)
    most = max((_CPU_CHUNK if hidden.is_cpu else _GPU_CHUNK) // logits.shape[-1], _FEWEST_TOKENS)
    sizes = [chunk.stop - chunk.start for chunk in even_slices(len(hidden), most)] or [0]

    def of_chunk(part: Tensor, part_targets: Tensor) -> Tensor:
        return _logprobs(logits.finish(call.again(part[None]))[0], part_targets)

    run = (
        functools.partial(checkpoint, of_chunk, use_reentrant=False) if torch.is_grad_enabled() else of_chunk
    )
    return torch.cat([run(*parts) for parts in zip(hidden.split(sizes), targets.split(sizes), strict=True)])


def _logprobs(logits: Tensor, labels: Tensor) -> Tensor:
    return -functional.cross_entropy(logits.float(), labels, reduction="none")


def _in_tiles(logits: "DeferredLogits", hidden: Tensor, labels: Tensor) -> Tensor:
    call, group = logits.call, None
    assert call.weight is not None
    if len(call.weight) != logits.shape[-1]:
        group = call.tensor_group()
        hidden = CopyToTensorGroup.apply(hidden, group)
        labels = labels - shards.chunk(slice(0, logits.shape[-1]), group.size(), group.rank()).start
    return tiled_logprobs(
        hidden, call.weight, call.bias, labels, logits.finish if logits.steps else None, group
    )


@dataclass
class _HeadCall:
    """A call of the head, which was given none of its tokens."""

    model: nn.Module
    head: nn.Module
    hidden: Tensor
    autocast: tuple[str, torch.dtype, bool]
    hooks: ExitStack
    #: The logits of no token.
    empty: Any = None
    #: What this rank computes with, if the head is a plain linear layer over whole hidden states.
    weight: Tensor | None = None
    bias: Tensor | None = None

    def again(self, hidden: Tensor) -> Tensor:
        self.hooks.close()
        with torch.autocast(*self.autocast):
            return self.head(hidden)

    def tensor_group(self) -> Any:
        state = parallel_state(self.model)
        assert state is not None
        return state.layout.mesh()["tensor"].get_group()


class DeferredLogits(Tensor):
    """Logits with a shape and no values. An operation that can't be noted for later gets the real ones."""

    call: _HeadCall
    steps: tuple[Callable[[Tensor], Tensor], ...]
    is_elementwise: bool
    _real: Tensor | None

    @classmethod
    def of(cls, call: _HeadCall, steps: tuple[Any, ...] = (), is_elementwise: bool = True) -> Tensor:
        like = _apply(steps, call.empty.detach())
        made: Any = like.new_empty(()).expand(*call.hidden.shape[:-1], like.shape[-1]).as_subclass(cls)
        made.call, made.steps, made.is_elementwise, made._real = call, steps, is_elementwise, None
        return made

    def finish(self, raw: Tensor) -> Tensor:
        return _apply(self.steps, raw)

    def whole(self) -> Tensor:
        if self._real is None:
            self._real = self.finish(self.call.again(self.call.hidden))
        return self._real

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        logits, *rest = args or (None,)
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name == "__get__" and func.__self__.__name__ in ("shape", "dtype", "device"):
            return super().__torch_function__(func, types, args, kwargs)
        cuts_vocabulary = name == "__getitem__" and isinstance(rest[0], tuple) and rest[0][0] is Ellipsis
        can_wait = name in _ELEMENTWISE or (cuts_vocabulary and list(map(type, rest[0][1:])) == [slice])
        if can_wait and isinstance(logits, cls) and logits._real is None and not tensors_in([rest, kwargs]):
            steps = (*logits.steps, lambda raw: func(raw, *rest, **kwargs))
            return cls.of(logits.call, steps, logits.is_elementwise and name in _ELEMENTWISE)
        args, kwargs = map_tensors(lambda x: x.whole() if isinstance(x, cls) else x, (args, kwargs))
        return func(*args, **kwargs)


def _apply(steps: tuple[Callable[[Tensor], Tensor], ...], logits: Tensor) -> Tensor:
    for step in steps:
        logits = step(logits)
    return logits


class _Deferral:
    """Hooks with which the head runs on no token, which shows the weights and dtype it computes with."""

    def __init__(self, model: nn.Module, head: nn.Module) -> None:
        self.model, self.head = model, head
        self._hooks = ExitStack()

    def __enter__(self) -> None:
        self._hooks.enter_context(self.head.register_forward_pre_hook(self._take_hidden, prepend=True))
        self._hooks.enter_context(self.head.register_forward_pre_hook(self._take_weights))
        self._hooks.enter_context(self.head.register_forward_hook(self._defer))

    def __exit__(self, *_: object) -> None:
        self._hooks.close()

    def _take_hidden(self, head: nn.Module, args: tuple[Tensor]) -> Tensor:
        kind = "cuda" if args[0].is_cuda else "cpu"
        autocast = (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
        self._call = _HeadCall(self.model, head, args[0], autocast, self._hooks)
        return args[0][..., :0, :]

    def _take_weights(self, head: Any, args: tuple[Tensor]) -> None:
        if _is_plain(head) and args[0].shape[-1] == head.in_features:
            self._call.weight, self._call.bias = base_weight(head).dense(), head.bias

    def _defer(self, head: nn.Module, args: Any, empty: Tensor) -> Tensor:
        self._call.empty = empty
        return DeferredLogits.of(self._call)


def _is_plain(head: nn.Module) -> bool:
    names = {name for name, _ in head.named_parameters()}
    return (
        type(head).forward is nn.Linear.forward
        and "forward" not in vars(head)
        and names <= {"weight", "bias"}
    )
