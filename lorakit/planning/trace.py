"""Trace a forward on meta tensors, to count what it saves for backward, computes and would exchange."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from lorakit.compat.observing import allowing_autocast_on_meta
from lorakit.compat.tensors import map_tensors, tensors_in
from lorakit.kernels import enable_fast_paths
from lorakit.kernels.head import GPU_TILE, DeferredLogits, call_with_deferred_logits, needs_no_tiles
from lorakit.kernels.lean_blocks import known_mlps
from lorakit.kernels.sliced_mlp import slice_count
from lorakit.parallel.blocks import is_worth_offloading
from lorakit.parallel.model_tensors import allow_meta_forward
from lorakit.parallel.precision import compute_dtypes
from lorakit.parallel.state import is_wrapped
from lorakit.parallel.tensor import TensorStyle

# Matrix products by name, and which argument is the left factor.
_PRODUCTS = dict.fromkeys(["linear", "matmul", "mm", "bmm"], 0) | dict.fromkeys(
    ["addmm", "addmm_", "baddbmm"], 1
)
_AUTOCAST = (functional.linear, torch.addmm, torch.conv1d, torch.conv2d, torch.conv3d)


@dataclass
class LayerCall:
    """A call of a layer that tensor parallelism splits, on one example."""

    layer: Any
    inputs: Tensor
    outputs: Tensor
    #: How many tensors its block had saved when the call began and when it ended.
    saved: tuple[int, int]


@dataclass
class Segment:
    """One call of a block, or everything that happens outside the blocks."""

    block: nn.Module | None
    has_backward: bool = True
    #: The bytes of the inputs that recomputation keeps, and of those that `offload_activations` copies.
    input_bytes: int = 0
    offloaded_bytes: int = 0
    saves: int = 0
    calls: list[LayerCall] = field(default_factory=list)
    #: The forward's FLOPs in products with weights, and in attention.
    flops: int = 0
    attention_flops: int = 0
    #: Saved bytes that are replicated in a tensor group, that are split over it, and that are cast weights.
    whole: int = 0
    split: int = 0
    casts: int = 0
    #: The part of `casts` that FSDP2 avoids, because it gathers those weights in the compute dtype.
    gathered_casts: int = 0
    #: The parts of `whole` and `split` that MLPs with a sliced form save, and the tokens that those take.
    mlp_whole: int = 0
    mlp_split: int = 0
    mlp_tokens: int = 1
    #: Whether it is a decoder's block that is too small to be made lean.
    is_stock_decoder: bool = False

    def kept(self, rows: int, tensor: int, fsdp: bool) -> int:
        casts = self.casts - self.gathered_casts if fsdp else self.casts
        return rows * (self.whole + self.split // tensor) + casts // tensor

    def recomputed(self, rows: int, tensor: int, fsdp: bool, *, slices_mlp: bool) -> int:
        """Return the bytes that the block needs while it is recomputed and runs backward."""
        mlp = rows * (self.mlp_whole + self.mlp_split // tensor)
        # Gradients double the activations. A recomputed MLP isn't lean, which doubles its share again.
        # A stock block's trace already includes what a lean one would rebuild.
        of_rest, of_mlp = (1.5, 2) if self.is_stock_decoder else (2, 4)
        rest = self.kept(rows, tensor, fsdp) - mlp
        slices = slice_count(rows * self.mlp_tokens) if slices_mlp else 1
        return int(of_rest * rest) + of_mlp * mlp // slices


@dataclass
class TiledHead:
    """The sizes of a decoder's head for one example. The head computes its logits a tile at a time."""

    tokens: int
    width: int
    vocabulary: int
    element: int

    def kept(self, rows: int, tensor: int) -> int:
        """Return the bytes of the fp32 logits that backward keeps if they are too few to be tiled."""
        tokens = rows * self.tokens
        return 4 * tokens * self.vocabulary if needs_no_tiles(tokens, self.vocabulary) and tensor == 1 else 0

    def peak(self, rows: int, tensor: int) -> int:
        """Return the bytes of two copies of the hidden states, their fp32 gradient, and two tiles."""
        tokens = rows * self.tokens
        tile = min(min(tokens, GPU_TILE[0]) * self.vocabulary // tensor, GPU_TILE[1])
        return tokens * self.width * (2 * self.element + 4) + 2 * tile * 4


@dataclass
class ForwardTrace:
    outside: Segment
    blocks: list[Segment]
    output_bytes: int = 0
    head: TiledHead | None = None


def trace(
    model: nn.Module,
    blocks: Sequence[nn.Module],
    styles: Mapping[nn.Module, TensorStyle],
    example: Any,
    *,
    precision: str,
    as_decoder: bool = False,
) -> ForwardTrace:
    """Run a meta model on a batch of one `example`, or pass it to an `example` that is a function.

    `as_decoder` turns on the fast paths for decoders.
    """
    if as_decoder:
        enable_fast_paths(model)
    allow_meta_forward(model)
    tracer = _Tracer(model, precision)
    example = map_tensors(lambda tensor: tensor.to("meta"), example)
    with ExitStack() as hooks:
        for block in blocks:
            hooks.enter_context(block.register_forward_pre_hook(tracer.enter_block, with_kwargs=True))
            hooks.enter_context(block.register_forward_hook(tracer.leave_block))
        for mlp in known_mlps(model):
            hooks.enter_context(mlp.register_forward_pre_hook(tracer.enter_mlp))
            hooks.enter_context(mlp.register_forward_hook(tracer.leave_mlp))
        for layer, style in styles.items():
            hooks.enter_context(layer.register_forward_pre_hook(partial(tracer.enter_layer, style)))
            hooks.enter_context(layer.register_forward_hook(partial(tracer.leave_layer, style)))
        saving = torch.autograd.graph.saved_tensors_hooks(tracer.save, lambda kept: kept)
        with torch.enable_grad(), allowing_autocast_on_meta(), saving, tracer:
            if as_decoder:
                output = call_with_deferred_logits(model, example, tracer.note_head)
            elif callable(example):
                output = example(model)
            elif isinstance(example, Mapping):
                output = model(**example)
            else:
                output = model(*example) if isinstance(example, tuple) else model(example)
    tracer.found.output_bytes = sum(tensor.nbytes for tensor in tensors_in(output)[:1])
    return tracer.found


class _FusedAttention(torch.autograd.Function):
    """On meta, attention would keep its matrix of scores. Real kernels keep only inputs and output."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        *batch, heads, length, _ = query.shape
        output = query.new_empty(*batch, length, heads, value.shape[-1]).transpose(-3, -2)
        ctx.save_for_backward(query, key, value, output)
        return output


class _Tracer(TorchFunctionMode):
    def __init__(self, model: nn.Module, precision: str) -> None:
        self.found = ForwardTrace(Segment(None), [])
        self._open = [self.found.outside]
        self._autocast = precision == "bf16-mixed"
        self._gathered_dtypes = compute_dtypes(model, precision)
        # Storages by id. Holding them prevents Python from reusing an id.
        self._counted = dict(map(_storage, [*model.parameters(), *model.buffers()]))
        self._casts: dict[int, tuple[Any, Tensor]] = {}  # Each cast's storage and its source parameter.
        self._whole: dict[int, Any] = {}
        self._block_inputs: dict[int, Tensor] = {}
        self._is_split = self._is_in_mlp = False
        self._saves_before: dict[nn.Module, int] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name == "scaled_dot_product_attention" and len(args) >= 3:
            flops = 4 * args[0].numel() * args[1].shape[-2]
            self._open[-1].attention_flops += flops // 2 if (kwargs or {}).get("is_causal") else flops
            return _FusedAttention.apply(*(map(self._to_bf16, args[:3]) if self._autocast else args[:3]))
        if func is Tensor.__bool__ and args[0].is_meta:
            return True  # transformers asks questions such as "is all of this one sequence?".
        if self._autocast and func in _AUTOCAST:  # Autocast ignores meta tensors.
            args = map_tensors(self._to_bf16, args)
        result = func(*args, **kwargs or {})
        if name in _PRODUCTS and len(args) > _PRODUCTS[name]:
            self._open[-1].flops += 2 * result.numel() * args[_PRODUCTS[name]].shape[-1]
        elif name in ("conv1d", "conv2d", "conv3d") and len(args) > 1:
            self._open[-1].flops += 2 * result.numel() * args[1].shape[1:].numel()
        if func is Tensor.to and isinstance(args[0], nn.Parameter):
            self._note_cast(result, args[0])
        return result

    def _to_bf16(self, tensor: Tensor) -> Tensor:
        cast = tensor.to(torch.bfloat16)
        if isinstance(tensor, nn.Parameter):
            self._note_cast(cast, tensor)
        return cast

    def _note_cast(self, cast: Tensor, parameter: Tensor) -> None:
        key, storage = _storage(cast)
        self._casts[key] = (storage, parameter)

    def save(self, tensor: Tensor) -> None:
        segment, (key, storage) = self._open[-1], _storage(tensor)
        segment.saves += 1
        if key in self._counted:
            return
        self._counted[key] = storage
        if key in self._casts:
            segment.casts += storage.nbytes()
            segment.gathered_casts += storage.nbytes() if self._casts[key][1] in self._gathered_dtypes else 0
        elif self._is_split and key not in self._whole:
            segment.split += storage.nbytes()
            segment.mlp_split += storage.nbytes() if self._is_in_mlp else 0
        else:
            segment.whole += storage.nbytes()
            segment.mlp_whole += storage.nbytes() if self._is_in_mlp else 0

    def note_head(self, output: Any) -> Tensor:
        logits = output.logits
        if not isinstance(logits, DeferredLogits):
            return logits
        hidden = logits.call.hidden
        self.found.head = TiledHead(
            hidden.shape[-2], hidden.shape[-1], logits.shape[-1], hidden.element_size()
        )
        self.found.outside.flops += 2 * hidden.numel() * logits.shape[-1]
        return hidden

    def enter_block(self, block: nn.Module, args: Any, kwargs: Any) -> None:
        inputs = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
        activations = [tensor for tensor in inputs if is_worth_offloading(tensor)]
        new = {id(t): t for t in (*inputs[:1], *activations) if id(t) not in self._block_inputs}
        self._block_inputs |= new
        kept, offloaded = (sum(tensor.nbytes for tensor in found) for found in (new.values(), activations))
        self._open.append(Segment(block, input_bytes=kept, offloaded_bytes=offloaded))

    def leave_block(self, block: nn.Module, args: Any, output: Any) -> None:
        segment = self._open.pop()
        segment.has_backward = any(t.requires_grad for t in (*tensors_in(output), *block.parameters()))
        self.found.blocks.append(segment)

    def enter_mlp(self, mlp: nn.Module, args: Any) -> None:
        self._is_in_mlp, segment = True, self._open[-1]
        segment.is_stock_decoder = not is_wrapped(segment.block or mlp, "fast paths")

    def leave_mlp(self, mlp: nn.Module, args: Any, output: Tensor) -> None:
        self._is_in_mlp, self._open[-1].mlp_tokens = False, output.shape[:-1].numel()

    def enter_layer(self, style: TensorStyle, layer: nn.Module, args: Any) -> None:
        self._saves_before[layer] = self._open[-1].saves
        if style.splits == "outputs":
            self._whole.update([_storage(args[0])])

    def leave_layer(self, style: TensorStyle, layer: nn.Module, args: Any, output: Any) -> None:
        segment = self._open[-1]
        saved = (self._saves_before[layer], segment.saves)
        segment.calls.append(LayerCall(layer, args[0], tensors_in(output)[0], saved))
        if style.splits is not None:
            # From a column layer to the next row layer, a rank computes only its own share.
            self._is_split = style.splits == "outputs" and not style.whole


def _storage(tensor: Tensor) -> tuple[int, torch.UntypedStorage]:
    storage = tensor.untyped_storage()
    return id(storage), storage
