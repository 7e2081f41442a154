"""A frozen weight that is held in 4 bits, as two ordinary parameters that every layout can shard."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from lorakit.compat.tensors import is_dtensor, local_tensor, reshape_new
from lorakit.errors import CheckpointError
from lorakit.parallel import process, shards
from lorakit.parallel.layer_weights import BaseWeight, Side
from lorakit.parallel.materialize import assign, load_shard
from lorakit.weights.bitsandbytes_files import StoredFourBit, TransposedFourBit
from lorakit.weights.four_bit import decode, encode

_VALUES_AT_ONCE = 2**22  # Encoding needs several fp32 copies of what it works on.


@dataclass
class FourBitFormat:
    """How one weight's codes and scales are laid out.

    Both are shaped by rows, so they are cut where a dense weight would be: `codes` is (..., width / 2), and
    `scales` is (..., width / group). A group is a block if the width is a multiple of that. Otherwise blocks
    run across the ends of rows, as in bitsandbytes, and each of a block's groups repeats its scale.

    The fp32 scales are held as their bits in int32, where no cast of the model can round them.
    """

    kind: str
    block: int
    #: A matrix's is (outputs, inputs), whichever way its layer would hold it.
    shape: tuple[int, ...]
    #: What the dense weight's would be.
    dtype: torch.dtype
    #: The inputs that tensor parallelism has left this rank.
    columns: slice | None = None

    @property
    def group(self) -> int:
        return math.gcd(self.shape[-1], self.block)

    def empty(self, device: torch.device) -> tuple[Tensor, Tensor]:
        *rows, width = self.shape
        codes = torch.empty(*rows, width // 2, dtype=torch.uint8, device=device)
        return codes, torch.empty(*rows, width // self.group, dtype=torch.int32, device=device)

    def by_rows(self, codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
        """Flat codes and the scales of their blocks, in this format. They start where a row does."""
        groups = scales.repeat_interleave(self.block // self.group)[: 2 * len(codes) // self.group]
        _, *inner, width = self.shape
        return codes.view(-1, *inner, width // 2), groups.view(torch.int32).view(
            -1, *inner, width // self.group
        )

    def values(self, codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
        """This rank's part of the weight. What couldn't be cut at its `columns` is whole, and is cut here."""
        scales, columns = scales.view(torch.float32), self.columns or slice(0, self.shape[-1])
        if 2 * codes.shape[-1] != columns.stop - columns.start:
            return decode(codes, scales, self.kind, dtype)[..., columns]
        if scales.shape[-1] * self.group != 2 * codes.shape[-1]:
            step = math.gcd(self.group, columns.start, columns.stop)
            scales = scales.repeat_interleave(self.group // step, -1)
            scales = scales[..., columns.start // step : columns.stop // step]
        return decode(codes, scales, self.kind, dtype)


class FourBitProduct(torch.autograd.Function):
    """x W^T + bias, for rows x. It keeps the codes for backward and decodes them again there."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Any, codes: Tensor, scales: Tensor, form: FourBitFormat) -> Tensor:
        ctx.save_for_backward(codes, scales)
        ctx.form = form
        return functional.linear(x, form.values(codes, scales, x.dtype), bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        needs_x, needs_bias, *_ = ctx.needs_input_grad
        for_x = gradient @ ctx.form.values(*ctx.saved_tensors, gradient.dtype) if needs_x else None
        return for_x, gradient.sum(0) if needs_bias else None, None, None, None


class FourBitWeight(BaseWeight):
    """`weight` as the parameters `weight_codes` and `weight_scales`."""

    def __init__(self, layer: Any, name: str) -> None:
        super().__init__(layer, name)
        self.format: FourBitFormat = layer.four_bit_formats[name]

    @property
    def names(self) -> tuple[str, ...]:
        return f"{self.name}_codes", f"{self.name}_scales"

    @property
    def parts(self) -> tuple[Tensor, Tensor]:
        codes, scales = (getattr(self.layer, name) for name in self.names)
        return codes, scales

    @property
    def shape(self) -> tuple[int, ...]:
        return self.format.shape[::-1] if self._is_flipped else self.format.shape

    def split_dim(self, parameter: str, side: Side, ranks: int) -> int | None:
        if side == "outputs":
            return 0
        inputs_to_an_element = 2 if parameter == self.names[0] else self.format.group
        return None if math.ceil(self.format.shape[-1] / ranks) % inputs_to_an_element else 1

    def keep_inputs(self, columns: slice) -> None:
        self.format.columns = columns

    def compute_in(self, dtype: torch.dtype) -> None:
        self.format.dtype = dtype

    def dense(self) -> Tensor:
        codes, scales = self.parts
        if is_dtensor(codes):
            return self._as_layer_holds(self._distributed(codes, scales))
        return self._as_layer_holds(self.format.values(codes, scales, self.format.dtype))

    def linear(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if not x.is_meta and torch.is_autocast_enabled(x.device.type):
            dtype = torch.get_autocast_dtype(x.device.type)
            x, bias = x.to(dtype), None if bias is None else bias.to(dtype)
        if x.ndim == 2:
            return FourBitProduct.apply(x, bias, *self.parts, self.format)
        rows = self.linear(x.reshape(math.prod(x.shape[:-1]), x.shape[-1]), bias)
        return reshape_new(rows, (*x.shape[:-1], rows.shape[-1]))

    def gathered(self) -> Tensor:
        codes, scales = dict(shards.full_tensors(dict(zip(self.names, self.parts, strict=True)))).values()
        return self._as_layer_holds(
            decode(codes, scales.view(torch.float32), self.format.kind, self.format.dtype)
        )

    def load(self, model: nn.Module, whole: Any) -> None:
        """Quantise this rank's rows, or copy them if they are stored in 4 bits."""
        stored = whole.stored if isinstance(whole, TransposedFourBit) else whole
        if isinstance(stored, StoredFourBit):
            self._copy(model, stored)
            return
        rows = shards.local_shard(self.parts[0]).region[0]
        first_row, pieces = self._encode(whole, rows)
        for target, encoded in zip(self.parts, pieces, strict=True):
            _, *others = shards.local_shard(target).region
            assign(model, target, encoded[rows.start - first_row : rows.stop - first_row, *others])

    def make_dense(self) -> None:
        self.layer.unpack_weight(self.name)

    @property
    def _is_flipped(self) -> bool:
        return len(self.format.shape) == 2 and self.transposed

    def _as_layer_holds(self, values: Tensor) -> Tensor:
        return values.T if self._is_flipped else values

    def _distributed(self, codes: Any, scales: Tensor) -> Tensor:
        """For a reader outside the layer's forward: the DTensor that a dense weight would be."""
        from torch.distributed.tensor import DTensor

        form = self.format
        if 2 * local_tensor(codes).shape[-1] == form.shape[-1]:
            part = decode(
                local_tensor(codes), local_tensor(scales).view(torch.float32), form.kind, form.dtype
            )
        else:
            part = form.values(local_tensor(codes), local_tensor(scales), form.dtype)
        like = torch.empty(form.shape, device="meta")
        return DTensor.from_local(
            part, codes.device_mesh, codes.placements, shape=like.shape, stride=like.stride()
        )

    def _copy(self, model: nn.Module, stored: StoredFourBit) -> None:
        form = self.format
        if stored.kind != form.kind or stored.block % form.block:
            raise CheckpointError(
                f"the weights are stored as {stored.kind} in blocks of {stored.block}, but the model holds "
                f"{form.kind} in blocks of {form.block}, which would round them again. Load them by name in "
                "an lk.Experiment, or into a model that isn't quantised."
            )
        scales = stored.scales().repeat_interleave(stored.block // form.block)
        for target, value in zip(self.parts, form.by_rows(stored.codes(), scales), strict=True):
            load_shard(model, target, value)

    def _encode(self, whole: Any, rows: slice) -> tuple[int, Iterator[Tensor]]:
        """The first row, the codes and the scales of `rows`, widened to rows that start a block."""
        form = self.format
        row_size = math.prod(form.shape[1:])
        step = form.block // math.gcd(row_size, form.block)
        span = slice(rows.start // step * step, min(math.ceil(rows.stop / step) * step, form.shape[0]))
        region = (span, *(slice(0, size) for size in form.shape[1:]))
        values = whole[region[::-1]].T if self._is_flipped else whole[region]
        pieces = [
            form.by_rows(*encode(piece.to(process.device()), form.kind, form.block))
            for piece in values.detach().split(step * math.ceil(_VALUES_AT_ONCE / (step * row_size)))
        ]
        return span.start, map(torch.cat, zip(*pieces, strict=True))
