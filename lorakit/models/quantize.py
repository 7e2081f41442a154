"""Which of a model's weights are held in 4 bits.

A frozen weight that is held in 4 bits, as two ordinary parameters that every layout can shard.

Layers with 4-bit weights. Each is its own class with a mixin, beneath any adapter, so no name changes.
"""

import functools
import math
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from lorakit.checks import require_choice
from lorakit.compat.modules import FollowsCasts, parameter_slots
from lorakit.compat.tensors import is_dtensor, local_tensor, reshape_new
from lorakit.compat.transformers_internals import kept_in_fp32
from lorakit.errors import CheckpointError, ConfigError, nearest, some
from lorakit.lora.config import matches
from lorakit.lora.inject import injection
from lorakit.lora.layers import Adapted, mix_in
from lorakit.models.account import ConvertedTensor, LoadAccount, LoadTerms, arrivals
from lorakit.models.four_bit import BLOCK, LEVELS, decode, encode
from lorakit.models.stored import StoredFourBit, TransposedFourBit
from lorakit.parallel import process, shards
from lorakit.parallel.layer_weights import BaseWeight, Side, adapter_factors
from lorakit.parallel.materialize import assign, load_shard
from lorakit.parallel.state import is_distributed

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


class FourBitLayer(FollowsCasts):
    """Code that reads `layer.weight` still gets it, decoded for that one use."""

    dense_class: ClassVar[type[nn.Module]]
    four_bit_formats: dict[str, FourBitFormat]
    weight_storage: dict[str, type[FourBitWeight]]

    def __getattr__(self, name: str) -> Any:
        if name in vars(self).get("four_bit_formats", ()):
            return FourBitWeight(self, name).dense()
        return super().__getattr__(name)

    def follow_cast(self, convert: Callable[[Tensor], Tensor]) -> None:
        for form in self.four_bit_formats.values():
            form.dtype = convert(torch.empty(0, dtype=form.dtype, device="cpu")).dtype

    def unpack_weight(self, name: str) -> None:
        """Hold this weight as one float parameter again."""
        weight = FourBitWeight(self, name)
        blank = torch.empty(weight.shape, dtype=weight.format.dtype, device="meta")
        values = blank if weight.parts[0].is_meta else weight.dense().contiguous()
        for part in weight.names:
            delattr(self, part)
        del self.four_bit_formats[name], self.weight_storage[name]
        self.register_parameter(name, nn.Parameter(values, requires_grad=False))
        if not self.four_bit_formats:
            del self.four_bit_formats, self.weight_storage
            _set_class_beneath_adapter(self, self.dense_class)

    def extra_repr(self) -> str:
        kinds = sorted({form.kind for form in self.four_bit_formats.values()})
        return ", ".join(filter(None, [super().extra_repr(), *kinds]))

    def __reduce_ex__(self, protocol: Any) -> Any:
        # The mixed class has no importable name.
        return _blank, (self.dense_class,), self.__getstate__()


class FourBitLinear(FourBitLayer, nn.Linear):
    dense_class = nn.Linear

    def forward(self, input: Tensor) -> Tensor:
        return FourBitWeight(self, "weight").linear(input, self.bias)


class FourBitTransposed(FourBitLayer):
    """GPT-2's Conv1D."""

    def forward(self, x: Tensor) -> Tensor:
        return FourBitWeight(self, "weight").linear(x, self.bias)


class FourBitExperts(FourBitLayer):
    """Fused experts run their own code on decoded weights. Backward runs it again, so that none are kept."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not self.four_bit_formats.keys().isdisjoint(vars(self)):
            return super().forward(*args, **kwargs)  # An adapter has put its sums there, and does the same.
        # Taken now: by backward, hooks have put the stored parameters back.
        run = functools.partial(self._decoded_forward, dict(parameter_slots(self)))
        if not torch.is_grad_enabled():
            return run(*args, **kwargs)
        return checkpoint(run, *args, use_reentrant=False, **kwargs)

    def _decoded_forward(self, parameters: Mapping[str, Any], /, *args: Any, **kwargs: Any) -> Any:
        vars(self).update(parameters)
        try:
            vars(self).update({name: FourBitWeight(self, name).dense() for name in self.four_bit_formats})
            return super().forward(*args, **kwargs)
        finally:
            for name in (*parameters, *self.four_bit_formats):
                vars(self).pop(name, None)


def pack_weight(layer: Any, name: str, kind: str, block: int) -> None:
    """Hold a layer's weight in 4 bits from now on. On meta, the codes wait for `load_weights`."""
    dense = parameter_slots(layer).pop(name)
    if not isinstance(layer, FourBitLayer):
        _set_class_beneath_adapter(layer, _mixed_class(own_class(layer)))
        layer.four_bit_formats, layer.weight_storage = {}, {}
    shape = dense.shape[::-1] if isinstance(layer, FourBitTransposed) else dense.shape
    form = layer.four_bit_formats[name] = FourBitFormat(kind, block, tuple(shape), dense.dtype)
    layer.weight_storage[name] = FourBitWeight
    weight = FourBitWeight(layer, name)
    for part, empty in zip(weight.names, form.empty(dense.device), strict=True):
        layer.register_parameter(part, nn.Parameter(empty, requires_grad=False))
    if not dense.is_meta:
        weight.load(layer, dense)


def own_class(layer: nn.Module) -> type:
    """The layer's class, without its adapter's."""
    return layer.base_class if isinstance(layer, Adapted) else type(layer)


@functools.lru_cache(maxsize=64)
def _mixed_class(base: type) -> type:
    if base is nn.Linear:
        return FourBitLinear
    mixin = FourBitTransposed if base.__name__ == "Conv1D" else FourBitExperts
    return type(f"FourBit{base.__name__}", (mixin, base), {"dense_class": base})


def _blank(base: type) -> Any:
    return object.__new__(_mixed_class(base))


def _set_class_beneath_adapter(layer: Any, new: type) -> None:
    adapter = (layer.kind, layer.lora_on) if isinstance(layer, Adapted) else None
    layer.__class__ = new
    if adapter:
        mix_in(layer, adapter[0]).lora_on = adapter[1]


#: With fewer values to a scale, 4 bits take more room than 16.
_SMALLEST_GROUP = 4


class Candidate(NamedTuple):
    """A dense weight of a linear layer or of fused experts."""

    path: str
    layer: Any
    name: str

    @property
    def full_name(self) -> str:
        return f"{self.path}.{self.name}".lstrip(".")

    def obstacle(self, block: int = BLOCK) -> str | None:
        """Why it can't be held in 4 bits."""
        weight, kind = getattr(self.layer, self.name), own_class(self.layer)
        if weight.ndim == 2 and kind is not nn.Linear and kind.__name__ != "Conv1D":
            return f"a {kind.__name__} may use its weight in a way of its own"
        width = weight.shape[0 if kind.__name__ == "Conv1D" else -1]
        if math.gcd(width, block) < _SMALLEST_GROUP or not weight.numel():
            return f"the width isn't a multiple of {_SMALLEST_GROUP}"
        return None


def quantize(model: nn.Module, kind: str = "nf4", exclude: str | Sequence[str] = ()) -> int:
    """Hold the frozen linear layers and fused experts in 4 bits, in place. Returns how many layers that is.

    The values are those of bitsandbytes' `"nf4"` or `"fp4"`, in blocks of 64. The model may be on meta, and
    its weights are then quantised as they stream in. Call this before `parallelize`, and before or after
    `inject`. It leaves out a transformers model's output head, tied weights, what trains whole, and the
    modules that `exclude` names: a list of names or dotted suffixes, or a regex for whole names.
    """
    require_choice("kind", kind, LEVELS)
    if is_distributed(model):
        raise ConfigError("this model is already parallelized. Call lk.quantize before lk.parallelize.")
    _require_each_matches(model, exclude)
    if not any(candidates(model, exclude)):
        if any(isinstance(layer, FourBitLayer) for layer in model.modules()):
            raise ConfigError("this model is in 4 bits already. Build it anew for other settings.")
        raise ConfigError(f"{type(model).__name__} has no frozen linear layer to quantise. Check `exclude`.")
    for note in dense_notes(model, exclude):
        warnings.warn(note, stacklevel=2)
    return quantize_what_fits(model, kind, exclude)


def quantize_what_fits(model: nn.Module, kind: str, exclude: str | Sequence[str] = ()) -> int:
    fitting = [each for each in candidates(model, exclude) if not each.obstacle()]
    for each in fitting:
        _pack(each, kind, BLOCK)
    return len({each.layer for each in fitting})


def dense_notes(model: nn.Module, exclude: str | Sequence[str] = ()) -> list[str]:
    """What the user should know of the layers that can't be held in 4 bits."""
    by_reason: dict[str, list[str]] = {}
    for each in candidates(model, exclude):
        if reason := each.obstacle():
            by_reason.setdefault(reason, []).append(each.full_name)
    return [f"These stay dense, because {reason}: {some(names)}." for reason, names in by_reason.items()]


def quantize_as_stored(model: nn.Module, tensors: Mapping[str, Any]) -> None:
    """Hold in 4 bits what the checkpoint does. A layer that can't be gets the same values as floats."""
    by_name = {each.full_name: each for each in candidates(model)}
    for name, value, keys in list(arrivals(model, LoadAccount(model, LoadTerms()).targets, tensors, None)):
        stored = [tensors[key] for key in keys]
        if name not in by_name or not all(isinstance(each, StoredFourBit) for each in stored):
            continue
        (kind, block), *others = {(each.kind, each.block) for each in stored}
        # Stacked experts are quantised again, which changes nothing if each keeps its blocks.
        is_stacked = isinstance(value, ConvertedTensor) and value.stacks_experts
        keeps_blocks = value is stored[0] or (is_stacked and not any(s.shape.numel() % block for s in stored))
        if keeps_blocks and not others and not by_name[name].obstacle(block):
            _pack(by_name[name], kind, block)


def candidates(model: nn.Module, exclude: str | Sequence[str] = ()) -> Iterator[Candidate]:
    """The dense weights that bitsandbytes would be given by transformers, and those of fused experts."""
    uses = Counter(parameter for module in model.modules() for parameter in module.parameters(recurse=False))
    excluded = [module for path, module in model.named_modules() if exclude and matches(path, exclude)]
    left_out = {inner for module in (*excluded, *_heads(model)) for inner in module.modules()}
    kept, is_adapted = kept_in_fp32(model, torch.float16, strict=False), injection(model) is not None
    for path, layer in model.named_modules():
        if layer in left_out:
            continue
        for name, weight in list(layer.named_parameters(recurse=False)):
            is_frozen = not (is_adapted and weight.requires_grad)  # Before `inject`, nothing is frozen yet.
            if _is_matrix(layer, name, weight) and is_frozen and uses[weight] == 1 and weight not in kept:
                yield Candidate(path, layer, name)


def _is_matrix(layer: nn.Module, name: str, weight: nn.Parameter) -> bool:
    if not weight.is_floating_point() or name in adapter_factors(layer):
        return False
    if isinstance(layer, nn.Linear) or own_class(layer).__name__ == "Conv1D":
        return name == "weight"
    return weight.ndim == 3 and "expert" in own_class(layer).__name__.lower()


def _heads(model: Any) -> list[nn.Module]:
    """Those of the transformers models within: what predicts tokens, and what classifies."""
    heads = []
    for inner in (module for module in model.modules() if hasattr(module, "base_model_prefix")):
        heads += [
            inner.get_output_embeddings(),
            getattr(inner, "score", None),
            getattr(inner, "classifier", None),
        ]
    return [head for head in heads if isinstance(head, nn.Module)]


def _pack(candidate: Candidate, kind: str, block: int) -> None:
    layer = candidate.layer
    has_values = not getattr(layer, candidate.name).is_meta
    pack_weight(layer, candidate.name, kind, block)
    if has_values and isinstance(layer, Adapted):
        layer.follow_new_weight()


def _require_each_matches(model: nn.Module, exclude: Any) -> None:
    if not isinstance(exclude, str | list | tuple) or not all(isinstance(entry, str) for entry in exclude):
        raise ConfigError(f"exclude must be a list of modules' names, or a regex, not {exclude!r}.")
    names = [name for name, _ in model.named_modules()]
    entries = [exclude] if isinstance(exclude, str) and exclude else exclude
    for wanted in entries:
        if not any(matches(name, wanted if isinstance(exclude, str) else [wanted]) for name in names):
            hint = nearest(wanted, (name.rpartition(".")[2] for name in names if name))
            regex = " A string is a regex for the whole name." if isinstance(exclude, str) else ""
            raise ConfigError(f"no module matches exclude's {wanted!r}. Nearest: {hint}.{regex}")
