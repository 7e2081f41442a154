"""The arithmetic of a plan: the workload of one step, and the bytes that a rank holds and sends for it."""

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lorakit.compat.modules import trainable_parameters
from lorakit.errors import ConfigError, first_line
from lorakit.lora.layers import Adapted
from lorakit.parallel import shards
from lorakit.parallel.blocks import find_blocks, has_forward, skippable_modules
from lorakit.parallel.layer_weights import packed_weights
from lorakit.parallel.layout import Layout, uses_fsdp
from lorakit.parallel.precision import compute_dtypes, set_precision
from lorakit.parallel.tensor import TensorStyle, plan_layers, split_dim
from lorakit.planning.trace import ForwardTrace, LayerCall, Segment, trace

#: How many values an optimizer keeps for each trainable one.
MOMENTS = {"adamw": 2, "sgd": 0}
#: The share of a GPU left for tensors, beside CUDA's context, NCCL's buffers and fragmentation.
USABLE = 0.9
_FP32, _BF16 = 4, 2
_DEFAULT_LENGTH = 2048


class Weight(NamedTuple):
    """The properties that decide a parameter's cost. Equal parameters are counted together."""

    shape: tuple[int, ...]
    element: int  # Its size in bytes.
    trainable: bool
    #: The dimension that tensor parallelism splits.
    dim: int | None
    #: The bytes of an element when FSDP2 gathers it.
    gathered: int


class Exchange(NamedTuple):
    purpose: str
    kind: str
    #: The mesh axis whose ranks take part, or "all".
    axis: str
    #: The whole tensor: an all-gather's output, a reduce-scatter's input.
    bytes: int


@dataclass
class Workload:
    """A meta model and the settings of a step. It doesn't depend on the layout."""

    model: nn.Module
    blocks: list[nn.Module]
    styles: Mapping[nn.Module, TensorStyle]
    trace: ForwardTrace | None
    adapted: bool
    precision: str
    optimizer: str
    ema: bool
    batch_size: int
    micro_batch_size: int | None
    compile: bool = False

    @property
    def is_decoder(self) -> bool:
        writes_text = hasattr(self.model, "generate") and hasattr(self.model, "get_output_embeddings")
        return writes_text and not getattr(getattr(self.model, "config", None), "is_encoder_decoder", False)

    @property
    def slices_mlps(self) -> bool:
        """Only a decoder gets the fast paths, and a compiled block leaves them out."""
        return self.is_decoder and not self.compile

    @cached_property
    def units(self) -> dict[nn.Module, Counter[Weight]]:
        """The parameters that FSDP2 gathers together: one unit per block, and the rest under the model."""
        dims = {
            parameter: split_dim(layer, style, name)
            for layer, style in self.styles.items()
            for name, parameter in layer.named_parameters(recurse=False)
        }
        units: dict[nn.Module, Counter[Weight]] = {}
        taken: set[Tensor] = set()
        dtypes = compute_dtypes(self.model, self.precision)

        def weight(p: Any) -> Weight:
            gathered = dtypes.get(p, p.dtype).itemsize
            return Weight(tuple(p.shape), p.element_size(), p.requires_grad, dims.get(p), gathered)

        for unit in [*reversed(self.blocks), self.model]:
            own = [p for p in unit.parameters() if p not in taken]
            taken.update(own)
            units[unit] = Counter(map(weight, own))
        return units

    @cached_property
    def weights(self) -> Counter[Weight]:
        return sum(self.units.values(), Counter())

    @cached_property
    def parameters(self) -> int:
        """The parameter count, with adapters. A 4-bit weight counts as its dequantised values."""
        packed = {(weight.layer, weight.name): weight for weight in packed_weights(self.model).values()}
        parts = {getattr(weight.layer, name) for weight in packed.values() for name in weight.names}
        dense = sum(parameter.numel() for parameter in self.model.parameters() if parameter not in parts)
        return dense + sum(math.prod(weight.shape) for weight in packed.values())

    @cached_property
    def trainable(self) -> int:
        return sum(parameter.numel() for parameter in trainable_parameters(self.model))

    @cached_property
    def parents(self) -> dict[nn.Module, nn.Module]:
        return {child: parent for parent in self.model.modules() for child in parent.children()}

    @cached_property
    def decoded_bytes(self) -> int:
        """The bytes needed to decode the largest 4-bit weight: about two copies in fp32."""
        return 2 * _FP32 * max((math.prod(w.shape) for w in packed_weights(self.model).values()), default=0)

    @cached_property
    def buffer_bytes(self) -> int:
        return sum(buffer.nbytes for buffer in self.model.buffers())


def workload(
    model: nn.Module,
    layout: Layout,
    *,
    precision: str,
    example: Any = None,
    length: int | None = None,
    own_loss: bool = False,
    **settings: Any,
) -> tuple[Workload, str]:
    """Return the workload and a note about its activations. `settings` are the workload's other fields."""
    config: Any = getattr(model, "config", None)
    if hasattr(config, "use_cache"):
        config.use_cache = False
    # Autocast ignores meta tensors, so the trace imitates it.
    set_precision(model.train(), "fp32" if precision == "bf16-mixed" else precision)
    blocks, tensor = find_blocks(model, layout.blocks), layout.sizes(layout.ranks)[2]
    styles = plan_layers(model, layout.tensor_plan, tensor) if tensor > 1 else tensor_styles(model, layout, 1)
    skippable = skippable_modules(model)
    blocks = [block for block in blocks if block not in skippable]
    work = Workload(model, blocks, styles, None, precision=precision, **settings)

    left_out = "Warning: activations are left out, in memory and in traffic"
    given, what = example is not None, "the largest example" if callable(example) else "the example given"
    if not given:
        if getattr(model, "main_input_name", None) != "input_ids":
            return work, f"{left_out}. Pass example=, the model's input for a batch of one."
        limit = getattr(config, "max_position_embeddings", None) or _DEFAULT_LENGTH
        length = length or min(_DEFAULT_LENGTH, limit)
        tokens, what = torch.zeros(1, length, dtype=torch.long), f"examples of {length:,} tokens"
        example = {"input_ids": tokens} | ({"decoder_input_ids": tokens} if config.is_encoder_decoder else {})
    is_decoder = work.is_decoder and not (given or own_loss)
    try:
        work.trace = trace(model, blocks, styles, example, precision=precision, as_decoder=is_decoder)
    except Exception as error:
        reason = first_line(error)
        if given and not callable(example):
            raise ConfigError(
                f"the model can't run example= on meta tensors: {reason}. Check its shape, or leave it out."
            ) from error
        return work, f"{left_out}, because this model can't run without values ({reason:.100})."
    attention = "an attention kernel that doesn't store its scores"
    return work, f"Activations and scratch are estimates, for {what} and {attention}."


def tensor_styles(model: nn.Module, layout: Layout, tensor: int) -> dict[nn.Module, TensorStyle]:
    """Return the style of each split layer, or {} if the model can't be split over `tensor` ranks."""
    try:
        return plan_layers(model, layout.tensor_plan, tensor)
    except ConfigError:
        return {}


class Costs:
    """The costs of a workload under one layout. They default to rank 0, whose shards are the largest."""

    def __init__(self, work: Workload, layout: Layout) -> None:
        self.work, self.layout = work, layout
        self.replicate, self.shard, self.tensor = layout.sizes(layout.ranks)
        self.ranks = self.replicate * self.shard * self.tensor
        self.uses_fsdp = uses_fsdp(layout)
        self.rows = math.ceil(work.batch_size / (self.replicate * self.shard))
        self.micro_batches = math.ceil(self.rows / (work.micro_batch_size or self.rows))
        self.rows_at_once = math.ceil(self.rows / self.micro_batches)
        self._defers_sync = self.micro_batches > 1 and (work.adapted or self.shard == 1)

    def memory(self, rank: int = 0) -> Counter[tuple[str, str]]:
        """Return bytes by kind and by place, which is "gpu" or "host"."""
        work, held = self.work, Counter[tuple[str, str]]()
        for weight, count in work.weights.items():
            size = count * math.prod(self._part(weight, rank)) * weight.element
            place = "host" if self.layout.cpu_offload and self._is_managed(weight) else "gpu"
            held["adapters" if weight.trainable and work.adapted else "base", place] += size
            if weight.trainable:
                held["gradients", place] += size
                held["optimizer", place] += size * MOMENTS[work.optimizer]
                held["ema", place] += size if work.ema else 0
        held["activations", "gpu"], held["activations", "host"], held["scratch", "gpu"] = self._estimates
        return held

    def peak(self) -> int:
        """Return the bytes on the fullest rank's GPU."""
        return sum(size for (_, place), size in self.memory().items() if place == "gpu")

    def traffic(self) -> list[Exchange]:
        """Return a step's collectives, summed by purpose, kind and axis. Flags and counts are left out."""
        totals = Counter[tuple[str, str, str]]()
        buffers = Exchange("bookkeeping", "broadcast", "all", self.work.buffer_bytes)
        for found in (*self._gathers(), *self._reductions(), *self._tensor_sums(), buffers):
            if found.bytes and self.group_size(found.axis) > 1:
                totals[found.purpose, found.kind, found.axis] += found.bytes
        return [Exchange(*key, size) for key, size in totals.items()]

    def group_size(self, axis: str) -> int:
        return self.ranks if axis == "all" else getattr(self, axis)

    def sent(self, exchange: Exchange) -> int:
        """Return the bytes that one rank sends in a ring. An all-reduce goes round it twice."""
        size = self.group_size(exchange.axis)
        if exchange.kind == "broadcast":
            return exchange.bytes
        return exchange.bytes * (size - 1) // size * (2 if exchange.kind == "all-reduce" else 1)

    def leaves_machine(self, axis: str, per_machine: int) -> bool:
        """Return whether a group of this axis spans machines. A tensor group has consecutive ranks."""
        span = {"tensor": self.tensor, "shard": self.shard * self.tensor}.get(axis, self.ranks)
        return self.ranks > per_machine and per_machine % span != 0

    def _is_managed(self, weight: Weight) -> bool:
        return self.uses_fsdp and not (weight.trainable and self.layout.adapters == "replicated")

    def _part(self, weight: Weight, rank: int) -> list[int]:
        spans = [slice(0, size) for size in weight.shape or (1,)]
        if weight.dim is not None:
            spans[weight.dim] = shards.chunk(spans[weight.dim], self.tensor, rank % self.tensor)
        if self._is_managed(weight):
            spans[0] = shards.chunk(spans[0], self.shard, rank // self.tensor % self.shard)
        return [span.stop - span.start for span in spans]

    def _padded(self, weights: Counter[Weight], *, gradients: bool = False) -> int:
        """Return the size of FSDP2's buffer for weights or their gradients, with equally padded shards."""
        return self.shard * sum(
            count * math.prod(self._part(weight, 0)) * (weight.element if gradients else weight.gathered)
            for weight, count in weights.items()
            if self._is_managed(weight) and (weight.trainable or not gradients)
        )

    def _unmanaged_gradients(self) -> int:
        """Return the bytes of the gradients that FSDP2 doesn't manage."""
        return sum(
            count * math.prod(self._part(weight, 0)) * weight.element
            for weight, count in self.work.weights.items()
            if weight.trainable and not self._is_managed(weight)
        )

    @cached_property
    def _unit_bytes(self) -> dict[nn.Module, int]:
        return {unit: self._padded(weights) for unit, weights in self.work.units.items()}

    @cached_property
    def _estimates(self) -> tuple[int, int, int]:
        """The bytes of activations on the GPU and on the host, and of scratch: other temporary memory."""
        work, layout, rows = self.work, self.layout, self.rows_at_once
        kept, offloaded, scratch = 0, 0, work.buffer_bytes
        if work.trace:
            outside = work.trace.outside.kept(rows, self.tensor, self.uses_fsdp)
            inside = [segment.kept(rows, self.tensor, self.uses_fsdp) for segment in work.trace.blocks]
            kept = outside + sum(inside)
            if layout.recompute and inside:
                kept = outside
                for segment in (segment for segment in work.trace.blocks if segment.has_backward):
                    moved = segment.offloaded_bytes if layout.offload_activations else 0
                    kept += rows * max(0, segment.input_bytes - moved)
                    offloaded += rows * moved
                inside = [
                    block.recomputed(rows, self.tensor, self.uses_fsdp, slices_mlp=work.slices_mlps)
                    for block in work.trace.blocks
                ]
            # Without recomputation, a block's backward needs about as much as its activations.
            in_block = max(inside, default=0) + work.decoded_bytes
            if work.trace.head is None:
                scratch += in_block + rows * work.trace.output_bytes  # The loss keeps the logits.
            else:  # The head's tiles or logits are gone by the time that backward reaches a block.
                logits = work.trace.head.kept(rows, self.tensor)
                kept += logits
                scratch += max(in_block, work.trace.head.peak(rows, self.tensor), logits) - logits
        if self.ranks > self.tensor:
            scratch += self._unmanaged_gradients()  # DDP's buckets, or the one flat all-reduce.
        if self.shard > 1 or layout.cpu_offload:
            blocks = sorted((self._unit_bytes[block] for block in work.blocks), reverse=True)
            # One block computes while the next ones arrive, each in a buffer that is then reduced out.
            gathered = blocks[: 1 + max(layout.prefetch, 1)] if layout.reshard else blocks
            scratch += self._unit_bytes[work.model] + sum(gathered) + sum(blocks[:1])
        gradients = [self._padded(weights, gradients=True) for weights in work.units.values()]
        scratch += max(gradients) + (sum(gradients) if self._defers_sync else max(gradients))
        return kept, offloaded, scratch

    def _gathers(self) -> Iterator[Exchange]:
        work, layout = self.work, self.layout
        segments = work.trace.blocks if work.trace else [Segment(block) for block in work.blocks]
        forward = [segment.block or work.model for segment in segments]
        # Backward prefetches, even blocks that turn out to need no gradient.
        ahead = 1 + max(layout.prefetch, 1)
        backward = [
            block for at, block in enumerate(forward) if any(s.has_backward for s in segments[at:][:ahead])
        ]
        root = [work.model] if has_forward(work.model) else []
        if layout.reshard:
            units = root + forward + (backward if work.blocks else root)
        else:
            units = root + list(dict.fromkeys(forward))
        size = sum(self._unit_bytes[unit] for unit in units)
        yield Exchange("weights", "all-gather", "shard", self.micro_batches * size)

    def _reductions(self) -> Iterator[Exchange]:
        times = 1 if self._defers_sync else self.micro_batches
        managed = times * self._padded(self.work.weights, gradients=True)
        yield Exchange("gradients", "reduce-scatter", "shard", managed)
        yield Exchange("gradients", "all-reduce", "replicate", managed // self.shard)
        for axis in ("replicate", "shard"):
            yield Exchange("gradients", "all-reduce", axis, self._unmanaged_gradients())

    def _tensor_sums(self) -> Iterator[Exchange]:
        trace = self.work.trace
        if self.tensor == 1 or trace is None:
            return
        for segment in (trace.outside, *trace.blocks):
            recomputed = self.layout.recompute and (segment.block is not None or not self.work.blocks)
            reduced: set[tuple[int, nn.Module | None]] = set()
            for call in segment.calls:
                for saves, found in self._forward_of(call):
                    # Recomputation stops as soon as it has the last tensor that backward needs.
                    yield from [found] * (2 if recomputed and saves < segment.saves else 1)
                yield from self._backward_of(call, reduced)

    def _forward_of(self, call: LayerCall) -> Iterable[tuple[int, Exchange]]:
        """Yield each forward exchange, with the number of tensors that its block has saved by then."""
        layer, style, (before, after) = call.layer, self.work.styles[call.layer], call.saved
        outputs, width = self.rows * call.outputs.numel(), call.outputs.shape[-1]
        if style.splits == "inputs":
            size = outputs * call.outputs.element_size()
            yield after, Exchange("activations", "all-reduce", "tensor", size)
            if isinstance(layer, Adapted) and layer.is_dora:  # Its norms are summed too.
                yield before, Exchange("weights", "all-reduce", "tensor", self.micro_batches * width * _FP32)
        elif style.whole:
            padded = outputs // width * math.ceil(width / self.tensor) * self.tensor
            yield after, Exchange("activations", "all-gather", "tensor", padded * call.outputs.element_size())

    def _backward_of(self, call: LayerCall, reduced: set[tuple[int, nn.Module | None]]) -> Iterator[Exchange]:
        """Yield each backward exchange. Sibling layers with the same input share one all-reduce."""
        layer, style = call.layer, self.work.styles[call.layer]
        source = (id(call.inputs), self.work.parents.get(layer))
        if call.inputs.requires_grad and (style.splits == "outputs" or style.whole) and source not in reduced:
            reduced.add(source)
            element = _BF16 if self.work.precision == "bf16-mixed" else call.inputs.element_size()
            yield Exchange("activations", "all-reduce", "tensor", self.rows * call.inputs.numel() * element)
        for name, parameter in layer.named_parameters(recurse=False):
            if parameter.requires_grad and split_dim(layer, style, name) is None:
                yield Exchange("gradients", "all-reduce", "tensor", self.micro_batches * parameter.nbytes)


def largest_micro_batch(work: Workload, layout: Layout, room: float) -> int | None:
    """Return the largest micro-batch size that fits in `room` bytes, or None if one example doesn't fit."""
    sizes = range(1, Costs(work, layout).rows + 1)

    def peak(size: int) -> int:
        return Costs(replace(work, micro_batch_size=size), layout).peak()

    # Try the whole batch separately, since accumulating over micro-batches takes extra memory.
    return sizes[-1] if peak(sizes[-1]) <= room else bisect_right(sizes[:-1], room, key=peak) or None
