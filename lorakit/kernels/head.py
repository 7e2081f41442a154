"""Log-probabilities from a language model, without ever holding all of its logits.

The model's own forward runs, but its head returns `DeferredLogits`, which only record the operations that the
model applies to them, such as softcapping. `label_logprobs` then runs the head and those operations on a part
of the logits at a time.

A plain linear head is computed in tiles of tokens by vocabulary. As in flash attention, a single pass keeps a
running maximum and sum for each token. The same pass accumulates the derivative of each log-probability with
respect to its hidden state, so backward only has to scale it. A frozen head therefore needs no more matmuls
than it would with whole logits. A trainable head computes its tiles again in backward.

Encoder-decoder models do make whole logits. For them, `labelled_cross_entropy` avoids further copies.
"""

import copy
import functools
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from lorakit.compat.fsdp import is_fsdp_module
from lorakit.compat.tensors import map_tensors, tensors_in
from lorakit.errors import DataError
from lorakit.kernels.padding import IGNORE
from lorakit.parallel import shards
from lorakit.parallel.layer_weights import base_weight
from lorakit.parallel.process import to_device
from lorakit.parallel.state import add_fast_path, parallel_state, state_of, wrap_forward
from lorakit.parallel.tensor import CopyToTensorGroup

#: What a model does to each logit after its head, such as scaling or softcapping.
Finish = Callable[[Tensor], Tensor] | None
# The most (tokens, logits) in a tile. A tile should fit a CPU's cache, while a GPU prefers large kernels.
CPU_TILE, GPU_TILE = (1024, 1 << 20), (2048, 1 << 24)
_ALIGNMENT = 128  # Tensor cores need widths that are multiples of 8, and work in tiles of up to this size.
_LOWEST = -1e30  # Used instead of minus infinity, which gives NaN when subtracted from itself.
_ELEMENTWISE = {"mul", "__mul__", "__rmul__", "div", "__truediv__", "tanh", "float", "to", "contiguous"}
FEW_LOGITS = 1 << 20  # Up to this many logits are computed whole, which takes fewer kernels.
#: The most entries of the vocabulary that one fp32 matmul sums over. A matmul with few rows may add its terms
#: one by one, so a longer sum rounds small probabilities away, and the gradient's error can fail `verify`.
_LONGEST_SUM = 4096
# Any other kind of head runs on chunks of this many logits, with at least this many tokens.
_CPU_CHUNK, _GPU_CHUNK, _FEWEST_TOKENS = 1 << 21, 1 << 25, 16
# The logits in one slice. It should fit a CPU's cache, while a GPU prefers a few large kernels.
_CPU_ELEMENTS, _GPU_ELEMENTS = 1 << 18, 1 << 25


def enable_tiled_head(model: Any) -> None:
    """Let `call_with_deferred_logits` run the model's head on a part of the logits at a time."""
    head = model.get_output_embeddings()
    if head is not None and "tiled head" not in state_of(model).fast_paths:
        add_fast_path(
            model, "tiled head", (m for m in model.modules() if m is not model and head in m.modules())
        )
        wrap_forward(model, "fast paths", functools.partial(_forward_deferring, model, head))


def call_with_deferred_logits(
    model: Any, arguments: dict[str, Any], result: Callable[[Any], Tensor]
) -> Tensor:
    """Return `result(model(**arguments))`. `result` should pass the output's logits to `label_logprobs`."""
    if "tiled head" not in state_of(model).fast_paths:
        return result(model(**arguments))
    return model(**arguments, lorakit_result=result)


def label_logprobs(logits: Tensor, places: np.ndarray, labels: np.ndarray) -> Tensor:
    """Each label's fp32 log-probability. `places` indexes the logits, with all rows flattened into one."""
    if len(labels) and not 0 <= labels.min() <= labels.max() < logits.shape[-1]:
        raise DataError(
            f"the data has the token {labels.max() if labels.min() >= 0 else labels.min()}, and the model "
            f"has {logits.shape[-1]} tokens. Use the model's own tokenizer, or Pretrained(add_tokens=)."
        )
    if isinstance(logits, DeferredLogits) and logits._real is not None:
        logits = logits.whole()  # The model may have changed them in place, as Chameleon does.
    if not isinstance(logits, DeferredLogits):
        at, targets = to_device(np.stack([places, labels]), logits.device)
        return _logprobs(logits.flatten(0, -2).index_select(0, at), targets)
    call = logits.call
    at, targets = to_device(np.stack([places, labels]), call.hidden.device)
    hidden = call.hidden.flatten(0, -2).index_select(0, at)
    if call.weight is not None and logits.is_elementwise:
        return _in_tiles(logits, hidden.to(call.empty.dtype), targets)
    most = max((_CPU_CHUNK if hidden.is_cpu else _GPU_CHUNK) // logits.shape[-1], _FEWEST_TOKENS)
    sizes = [chunk.stop - chunk.start for chunk in _even_slices(len(hidden), most)] or [0]

    def chunk_logprobs(part: Tensor, part_targets: Tensor) -> Tensor:
        return _logprobs(logits.finish(call.run_head(part[None]))[0], part_targets)

    run = (
        functools.partial(checkpoint, chunk_logprobs, use_reentrant=False)
        if torch.is_grad_enabled()
        else chunk_logprobs
    )
    return torch.cat([run(*parts) for parts in zip(hidden.split(sizes), targets.split(sizes), strict=True)])


def needs_no_tiles(tokens: int, vocabulary: int) -> bool:
    return tokens * vocabulary <= FEW_LOGITS and vocabulary <= _LONGEST_SUM


def tiled_logprobs(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    finish: Finish = None,
    group: Any = None,
) -> Tensor:
    """The fp32 log-probability of each label, computed in the dtype of `hidden`.

    With a tensor `group`, `weight` is this rank's part of the vocabulary and `labels` count from its start.
    The gradient of `hidden` must then be summed over the group.
    """
    differentiates = torch.is_grad_enabled() and hidden.requires_grad
    return _TiledLogprobs.apply(hidden, weight, bias, labels, finish, group, differentiates)


class DeferredLogits(Tensor):
    """Logits with a shape but no values. An operation that can't be deferred computes the real logits."""

    call: "_HeadCall"
    steps: tuple[Callable[[Tensor], Tensor], ...]
    is_elementwise: bool
    _real: Tensor | None

    @classmethod
    def of(cls, call: "_HeadCall", steps: tuple[Any, ...] = (), is_elementwise: bool = True) -> Tensor:
        like = _apply(steps, call.empty.detach())
        made: Any = like.new_empty(()).expand(*call.hidden.shape[:-1], like.shape[-1]).as_subclass(cls)
        made.call, made.steps, made.is_elementwise, made._real = call, steps, is_elementwise, None
        return made

    def finish(self, raw: Tensor) -> Tensor:
        return _apply(self.steps, raw)

    def whole(self) -> Tensor:
        if self._real is None:
            self._real = self.finish(self.call.run_head(self.call.hidden))
        return self._real

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        logits, *rest = args or (None,)
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name == "__get__" and func.__self__.__name__ in ("shape", "dtype", "device"):
            return super().__torch_function__(func, types, args, kwargs)
        cuts_vocabulary = name == "__getitem__" and isinstance(rest[0], tuple) and rest[0][0] is Ellipsis
        can_defer = name in _ELEMENTWISE or (cuts_vocabulary and list(map(type, rest[0][1:])) == [slice])
        if can_defer and isinstance(logits, cls) and logits._real is None and not tensors_in([rest, kwargs]):
            steps = (*logits.steps, lambda raw: func(raw, *rest, **kwargs))
            return cls.of(logits.call, steps, logits.is_elementwise and name in _ELEMENTWISE)
        args, kwargs = map_tensors(lambda x: x.whole() if isinstance(x, cls) else x, (args, kwargs))
        return func(*args, **kwargs)


def labelled_cross_entropy(logits: Tensor, labels: Tensor) -> tuple[Tensor, float]:
    """`summed_cross_entropy` for a padded batch. Only the labelled positions' logits are kept."""
    labelled = labels != IGNORE
    return summed_cross_entropy(logits[labelled], labels[labelled])


def summed_cross_entropy(logits: Tensor, labels: Tensor) -> tuple[Tensor, float]:
    """The summed fp32 loss of `(tokens, vocabulary)` logits, and the number of labels.

    This keeps one copy of the logits where torch keeps three or four, because backward overwrites them.
    """
    return _CrossEntropy.apply(logits, labels), float((labels != IGNORE).sum())


def balances_routers(model: Any) -> bool:
    """Whether the config of a mixture of experts asks for its routers' auxiliary loss."""
    return bool(getattr(model.config.get_text_config(), "output_router_logits", False))


def loss_with_routers(model: Any, batch: dict[str, Tensor], predicted: Tensor) -> tuple[Tensor, float]:
    """transformers' own loss as a sum and a count. Each family weights its routers' loss differently."""
    count = float((predicted != IGNORE).sum())
    return model(**batch, use_cache=False).loss.float() * count, count


def _forward_deferring(
    model: nn.Module, head: nn.Module, forward: Any, /, *args: Any, lorakit_result: Any = None, **kwargs: Any
) -> Any:
    """Compute the result inside the forward, where FSDP2 still holds the head's gathered weight."""
    if lorakit_result is None:
        return forward(*args, **kwargs)
    # A head in its own FSDP2 unit would be gathered for each chunk, and the ranks' numbers of chunks differ.
    has_own_unit = any(map(is_fsdp_module, state_of(model).fast_paths["tiled head"]))
    with nullcontext() if has_own_unit else _HeadCall(model, head).hooks:
        output = forward(*args, **kwargs)
    return lorakit_result(output)


class _HeadCall:
    """Intercepts a call of the head, and makes it return `DeferredLogits`.

    The head runs on zero tokens, which reveals the weights and the dtype that it computes with.
    """

    hidden: Tensor
    #: The head's output for zero tokens.
    empty: Tensor
    #: This rank's weight and bias, if the head is a plain linear layer that takes whole hidden states.
    weight: Tensor | None = None
    bias: Tensor | None = None

    def __init__(self, model: nn.Module, head: nn.Module) -> None:
        self.model, self.head, self.hooks = model, head, ExitStack()
        self.hooks.enter_context(head.register_forward_pre_hook(self._take_hidden, prepend=True))
        self.hooks.enter_context(head.register_forward_pre_hook(self._take_weights))
        self.hooks.enter_context(head.register_forward_hook(self._defer))

    def run_head(self, hidden: Tensor) -> Tensor:
        """Compute real logits, under the autocast settings of the intercepted call."""
        self.hooks.close()
        with torch.autocast(*self._autocast):
            return self.head(hidden)

    def tensor_group(self) -> Any:
        state = parallel_state(self.model)
        assert state is not None
        return state.layout.mesh()["tensor"].get_group()

    def _take_hidden(self, head: nn.Module, args: tuple[Tensor]) -> Tensor:
        kind = "cuda" if args[0].is_cuda else "cpu"
        self._autocast = (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
        self.hidden = args[0]
        return args[0][..., :0, :]

    def _take_weights(self, head: Any, args: tuple[Tensor]) -> None:
        if _is_plain(head) and args[0].shape[-1] == head.in_features:
            self.weight, self.bias = base_weight(head).dense(), head.bias

    def _defer(self, head: nn.Module, args: Any, empty: Tensor) -> Tensor:
        self.empty = empty
        # A model that calls its head twice gets separate logits for each call.
        return DeferredLogits.of(copy.copy(self))


def _is_plain(head: nn.Module) -> bool:
    names = {name for name, _ in head.named_parameters()}
    return (
        type(head).forward is nn.Linear.forward
        and "forward" not in vars(head)
        and names <= {"weight", "bias"}
    )


def _apply(steps: tuple[Callable[[Tensor], Tensor], ...], logits: Tensor) -> Tensor:
    for step in steps:
        logits = step(logits)
    return logits


def _logprobs(logits: Tensor, labels: Tensor) -> Tensor:
    return -functional.cross_entropy(logits.float(), labels, reduction="none")


def _in_tiles(logits: "DeferredLogits", hidden: Tensor, labels: Tensor) -> Tensor:
    call, group = logits.call, None
    assert call.weight is not None
    is_small = needs_no_tiles(len(hidden), logits.shape[-1])
    if is_small and len(call.weight) == logits.shape[-1] and hidden.dtype == call.weight.dtype:
        return _logprobs(logits.finish(functional.linear(hidden, call.weight, call.bias)), labels)
    if len(call.weight) != logits.shape[-1]:
        group = call.tensor_group()
        hidden = CopyToTensorGroup.apply(hidden, group)
        labels = labels - shards.chunk(slice(0, logits.shape[-1]), group.size(), group.rank()).start
    return tiled_logprobs(
        hidden, call.weight, call.bias, labels, logits.finish if logits.steps else None, group
    )


class _TiledLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        finish: Finish,
        group: Any,
        differentiates: bool,
    ) -> Tensor:
        # Keep the label's logit separate, or a probability near 1 would round the other terms away.
        label_logit, label_slope, total = hidden.new_zeros(3, len(hidden), dtype=torch.float32)
        peak = torch.full_like(total, _LOWEST)
        mean_row = torch.zeros_like(hidden, dtype=torch.float32) if differentiates else None
        chunks, blocks = _tiles(hidden, weight)
        for block in blocks:
            rows, biases = _part(weight, block, hidden), _part(bias, block, hidden)
            for chunk in chunks:
                logits, slopes = _logits(hidden[chunk], rows, biases, finish, with_slopes=differentiates)
                column, is_here = _columns(labels[chunk], block)
                picked = logits.gather(1, column)
                label_logit[chunk] += picked.where(is_here, 0)[:, 0]
                label_slope[chunk] += (is_here if slopes is None else is_here * slopes.gather(1, column))[
                    :, 0
                ]
                logits.scatter_(1, column, picked.masked_fill(is_here, -torch.inf))
                new_peak = torch.maximum(peak[chunk], logits.amax(1))
                decay = (peak[chunk] - new_peak).exp_()
                exps = logits.sub_(new_peak[:, None]).exp_()
                peak[chunk] = new_peak
                total[chunk].mul_(decay).add_(exps.sum(1))
                if mean_row is not None:
                    exps = exps if slopes is None else exps.mul_(slopes)
                    mean_row[chunk].mul_(decay[:, None]).add_(exps.to(rows.dtype) @ rows)
        others = peak + total.log()  # The log-sum-exp of all logits but the label's.
        if group is not None:
            label_logit, others = _over_group(label_logit, others, group)
        normaliser = torch.logaddexp(label_logit, others)
        other_mass, derivative = (others - normaliser).exp(), None
        if mean_row is not None:
            label_rows = weight[labels.clamp(0, len(weight) - 1)].to(hidden.dtype)
            derivative = mean_row.mul_(-(peak - normaliser).exp()[:, None])
            derivative.addcmul_(label_rows, (other_mass * label_slope)[:, None])
        ctx.finish, ctx.dtype = finish, hidden.dtype
        trains = any(ctx.needs_input_grad[1:3])
        ctx.save_for_backward(
            derivative, *((hidden, weight, bias, labels, normaliser, other_mass) if trains else ())
        )
        return functional.logsigmoid(label_logit - others)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        derivative, *saved_for_head = ctx.saved_tensors
        hidden_grad = None if derivative is None else (derivative * scale[:, None]).to(ctx.dtype)
        head_grads = _head_gradients(ctx, scale, *saved_for_head) if saved_for_head else (None, None)
        return hidden_grad, *head_grads, None, None, None, None


def _head_gradients(
    ctx: Any,
    scale: Tensor,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    normaliser: Tensor,
    other_mass: Tensor,
) -> tuple[Tensor | None, Tensor | None]:
    weight_grad = torch.zeros_like(weight) if ctx.needs_input_grad[1] else None
    bias_grad = torch.zeros_like(bias) if bias is not None and ctx.needs_input_grad[2] else None
    chunks, blocks = _tiles(hidden, weight)
    for block in blocks:
        rows, biases = _part(weight, block, hidden), _part(bias, block, hidden)
        for chunk in chunks:
            logits, slopes = _logits(hidden[chunk], rows, biases, ctx.finish, with_slopes=True)
            column, is_here = _columns(labels[chunk], block)
            logit_grad = logits.sub_(normaliser[chunk, None]).exp_()
            logit_grad.scatter_(
                1, column, torch.where(is_here, -other_mass[chunk, None], logit_grad.gather(1, column))
            )
            # Scale before casting down, so that fp16's loss scale keeps small values from underflowing.
            logit_grad *= -scale[chunk, None] if slopes is None else slopes * -scale[chunk, None]
            if weight_grad is not None:
                weight_grad[block] += logit_grad.to(hidden.dtype).T @ hidden[chunk]
            if bias_grad is not None:
                bias_grad[block] += logit_grad.sum(0)
    return weight_grad, bias_grad


def _tiles(hidden: Tensor, weight: Tensor) -> tuple[list[slice], list[slice]]:
    tokens, logits = CPU_TILE if hidden.is_cpu else GPU_TILE
    chunks = _even_slices(len(hidden), tokens)
    width = logits // (chunks[0].stop if chunks else 1)
    return chunks, _even_slices(len(weight), min(width, _LONGEST_SUM) if hidden.itemsize == 4 else width)


def _even_slices(length: int, most: int) -> list[slice]:
    """Slices of about one size, at most `most`. They start at multiples of `_ALIGNMENT` if they can."""
    step = _ALIGNMENT if most >= _ALIGNMENT else 1
    steps = -(-length // step)
    count = -(-steps // (most // step))
    edges = [min(step * -(-steps * index // count), length) for index in range(1, count + 1)]
    return [slice(start, stop) for start, stop in zip([0, *edges], edges, strict=False)]


def _part(parameter: Tensor | None, block: slice, like: Tensor) -> Any:
    return None if parameter is None else parameter[block].detach().to(like.dtype)


def _columns(labels: Tensor, block: slice) -> tuple[Tensor, Tensor]:
    """Each label's column in a block of the vocabulary, and whether it is in that block at all."""
    wanted = labels[:, None] - block.start
    column = wanted.clamp(0, block.stop - block.start - 1)
    return column, column == wanted


def _logits(
    hidden: Tensor, rows: Tensor, bias: Tensor | None, finish: Finish, *, with_slopes: bool
) -> tuple[Tensor, Tensor | None]:
    """A tile's fp32 logits, and the derivative of `finish` at each of them."""
    raw = functional.linear(hidden, rows, bias)
    if finish is None or not with_slopes:
        return (raw if finish is None else finish(raw)).float(), None
    with torch.enable_grad():
        logits = finish(raw.requires_grad_())
        (slopes,) = torch.autograd.grad(logits, raw, torch.ones_like(logits))
    return logits.detach().float(), slopes


def _over_group(label_logit: Tensor, others: Tensor, group: Any) -> tuple[Tensor, Tensor]:
    """Combine the parts of a split vocabulary. The ranks exchange only two numbers per token."""
    mine = torch.stack([label_logit, others])
    by_rank = [torch.empty_like(mine) for _ in range(group.size())]
    dist.all_gather(by_rank, mine, group=group)
    all_label_logits, all_others = torch.stack(by_rank, 1)
    return all_label_logits.sum(0), all_others.logsumexp(0)


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor) -> Tensor:
        ctx.save_for_backward(logits, labels)
        losses = [
            functional.cross_entropy(part.float(), targets, ignore_index=IGNORE, reduction="none")
            for part, targets in _slices(logits, labels)
        ]
        return torch.cat(losses).sum()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor, None]:
        logits, labels = ctx.saved_tensors
        gradient = logits.detach()
        for part, targets in _slices(gradient, labels):
            logit_grad = part.softmax(-1, dtype=torch.float32)
            logit_grad[torch.arange(len(part), device=part.device), targets.clamp(min=0)] -= 1
            # Scale before casting down, so that fp16's loss scale keeps small values from underflowing.
            torch.mul(logit_grad, (scale * (targets != IGNORE))[:, None], out=part)
        return gradient, None


def _slices(logits: Tensor, labels: Tensor) -> list[tuple[Tensor, Tensor]]:
    rows = max((_CPU_ELEMENTS if logits.is_cpu else _GPU_ELEMENTS) // logits.shape[-1], 1)
    return list(zip(logits.split(rows), labels.split(rows), strict=True))
