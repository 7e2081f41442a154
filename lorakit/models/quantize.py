"""`lk.quantize`: store a model's frozen weights in 4 bits.

A quantised weight becomes two ordinary parameters, codes and scales, which every layout can shard. Its layer
gets a mixin class that decodes them on use. The mixin goes beneath any adapter, so module names don't change.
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
from lorakit.models.four_bit import BLOCK, LEVELS, decode, encode
from lorakit.models.loading import ConvertedTensor, convert_names, load_targets
from lorakit.models.sources import StoredFourBit, TransposedFourBit
from lorakit.parallel import process, shards
from lorakit.parallel.layer_weights import BaseWeight, Side, adapter_factors
from lorakit.parallel.model_tensors import assign, load_shard
from lorakit.parallel.state import is_distributed

_ENCODE_CHUNK = 2**22  # Encoding makes several fp32 copies, so it takes this many values at a time.

#: If fewer values share a scale, 4-bit storage is larger than 16-bit.
_SMALLEST_GROUP = 4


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
    _check_exclude(model, exclude)
    if not any(_candidates(model, exclude)):
        if any(isinstance(layer, FourBitLayer) for layer in model.modules()):
            raise ConfigError("this model is in 4 bits already. Rebuild it to change the settings.")
        raise ConfigError(f"{type(model).__name__} has no frozen linear layer to quantise. Check `exclude`.")
    for note in dense_notes(model, exclude):
        warnings.warn(note, stacklevel=2)
    return quantize_supported(model, kind, exclude)


def quantize_supported(model: nn.Module, kind: str, exclude: str | Sequence[str] = ()) -> int:
    """Like `quantize`, but with no checks or warnings."""
    fitting = [each for each in _candidates(model, exclude) if not each.obstacle()]
    for each in fitting:
        _pack(each, kind, BLOCK)
    return len({each.layer for each in fitting})


def quantize_as_stored(model: nn.Module, tensors: Mapping[str, Any]) -> None:
    """Quantise the layers that the checkpoint stores in 4 bits. One that can't be stays dense."""
    by_name = {each.full_name: each for each in _candidates(model)}
    for name, value, keys in list(convert_names(model, load_targets(model), tensors, None)):
        stored = [tensors[key] for key in keys]
        if name not in by_name or not all(isinstance(each, StoredFourBit) for each in stored):
            continue
        (kind, block), *others = {(each.kind, each.block) for each in stored}
        # Stacked experts are decoded and quantised again, which is exact if their blocks stay aligned.
        is_stacked = isinstance(value, ConvertedTensor) and value.stacks_experts
        keeps_blocks = value is stored[0] or (is_stacked and not any(s.shape.numel() % block for s in stored))
        if keeps_blocks and not others and not by_name[name].obstacle(block):
            _pack(by_name[name], kind, block)


def dense_notes(model: nn.Module, exclude: str | Sequence[str] = ()) -> list[str]:
    """A note for each reason that keeps some layers from being quantised."""
    by_reason: dict[str, list[str]] = {}
    for each in _candidates(model, exclude):
        if reason := each.obstacle():
            by_reason.setdefault(reason, []).append(each.full_name)
    return [f"These stay dense, because {reason}: {some(names)}." for reason, names in by_reason.items()]


class _Candidate(NamedTuple):
    """A dense weight of a linear layer or of fused experts."""

    path: str
    layer: Any
    name: str

    @property
    def full_name(self) -> str:
        return f"{self.path}.{self.name}".lstrip(".")

    def obstacle(self, block: int = BLOCK) -> str | None:
        """Why this weight can't be stored in 4 bits, or None if it can."""
        weight, kind = getattr(self.layer, self.name), _base_class(self.layer)
        if weight.ndim == 2 and kind is not nn.Linear and kind.__name__ != "Conv1D":
            return f"a {kind.__name__} may have a custom forward"
        width = weight.shape[0 if kind.__name__ == "Conv1D" else -1]
        if math.gcd(width, block) < _SMALLEST_GROUP or not weight.numel():
            return f"the width isn't a multiple of {_SMALLEST_GROUP}"
        return None


def _candidates(model: nn.Module, exclude: str | Sequence[str] = ()) -> Iterator[_Candidate]:
    """The dense weights that transformers would quantise with bitsandbytes, and those of fused experts."""
    uses = Counter(parameter for module in model.modules() for parameter in module.parameters(recurse=False))
    excluded = [module for path, module in model.named_modules() if exclude and matches(path, exclude)]
    skipped = {inner for module in (*excluded, *_heads(model)) for inner in module.modules()}
    kept, is_adapted = kept_in_fp32(model, torch.float16, strict=False), injection(model) is not None
    for path, layer in model.named_modules():
        if layer in skipped:
            continue
        for name, weight in list(layer.named_parameters(recurse=False)):
            is_frozen = not (is_adapted and weight.requires_grad)  # Before `inject`, nothing is frozen yet.
            if _is_matrix(layer, name, weight) and is_frozen and uses[weight] == 1 and weight not in kept:
                yield _Candidate(path, layer, name)


def _is_matrix(layer: nn.Module, name: str, weight: nn.Parameter) -> bool:
    if not weight.is_floating_point() or name in adapter_factors(layer):
        return False
    if isinstance(layer, nn.Linear) or _base_class(layer).__name__ == "Conv1D":
        return name == "weight"
    return weight.ndim == 3 and "expert" in _base_class(layer).__name__.lower()


def _heads(model: Any) -> list[nn.Module]:
    """The language-model and classification heads of any transformers models in `model`."""
    heads = []
    for inner in (module for module in model.modules() if hasattr(module, "base_model_prefix")):
        heads.append(inner.get_output_embeddings())
        heads += [getattr(inner, name, None) for name in ("score", "classifier")]
    return [head for head in heads if isinstance(head, nn.Module)]


def _check_exclude(model: nn.Module, exclude: Any) -> None:
    if not isinstance(exclude, str | list | tuple) or not all(isinstance(entry, str) for entry in exclude):
        raise ConfigError(f"exclude must be a list of module names, or a regex, not {exclude!r}.")
    names = [name for name, _ in model.named_modules()]
    entries = [exclude] if isinstance(exclude, str) and exclude else exclude
    for wanted in entries:
        if not any(matches(name, wanted if isinstance(exclude, str) else [wanted]) for name in names):
            hint = nearest(wanted, (name.rpartition(".")[2] for name in names if name))
            regex = " A string is a regex for the whole name." if isinstance(exclude, str) else ""
            raise ConfigError(f"no module matches exclude's {wanted!r}. Nearest: {hint}.{regex}")


def _pack(candidate: _Candidate, kind: str, block: int) -> None:
    """Replace a dense weight with codes and scales. On meta they stay empty until `load_weights`."""
    _, layer, name = candidate
    dense = parameter_slots(layer).pop(name)
    if not isinstance(layer, FourBitLayer):
        _set_class_beneath_adapter(layer, _mixed_class(_base_class(layer)))
        layer.four_bit_formats, layer.weight_storage = {}, {}
    shape = dense.shape[::-1] if isinstance(layer, FourBitTransposed) else dense.shape
    form = layer.four_bit_formats[name] = FourBitFormat(kind, block, tuple(shape), dense.dtype)
    layer.weight_storage[name] = FourBitWeight
    weight = FourBitWeight(layer, name)
    for part, empty in zip(weight.names, form.empty(dense.device), strict=True):
        layer.register_parameter(part, nn.Parameter(empty, requires_grad=False))
    if not dense.is_meta:
        weight.load(layer, dense)
        if isinstance(layer, Adapted):
            layer.on_weight_loaded()


@dataclass
class FourBitFormat:
    """How one weight's codes and scales are laid out.

    Both keep the weight's rows, so they shard like a dense weight: `codes` is (..., width / 2) and `scales`
    is (..., width / group). If the width is a multiple of the block size, a group is a block. Otherwise
    blocks cross the ends of rows, as in bitsandbytes, and a block's scale is repeated for each of its groups.

    The fp32 scales are stored as int32 bits, so that casting the model can't round them.
    """

    kind: str
    block: int
    #: For a matrix this is (outputs, inputs), even if the layer stores it transposed.
    shape: tuple[int, ...]
    #: The dtype of the decoded weight.
    dtype: torch.dtype
    #: The input columns that this rank holds under tensor parallelism.
    columns: slice | None = None

    @property
    def group(self) -> int:
        return math.gcd(self.shape[-1], self.block)

    def empty(self, device: torch.device) -> tuple[Tensor, Tensor]:
        *rows, width = self.shape
        codes = torch.empty(*rows, width // 2, dtype=torch.uint8, device=device)
        return codes, torch.empty(*rows, width // self.group, dtype=torch.int32, device=device)

    def reshape(self, codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
        """Arrange flat codes and their blocks' scales by rows. The codes must start at the start of a row."""
        groups = scales.repeat_interleave(self.block // self.group)[: 2 * len(codes) // self.group]
        _, *inner, width = self.shape
        groups = groups.view(torch.int32).view(-1, *inner, width // self.group)
        return codes.view(-1, *inner, width // 2), groups

    def values(self, codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
        """Decode this rank's part. Codes or scales that couldn't be sharded by column are sliced here."""
        scales, columns = scales.view(torch.float32), self.columns or slice(0, self.shape[-1])
        if 2 * codes.shape[-1] != columns.stop - columns.start:
            return decode(codes, scales, self.kind, dtype)[..., columns]
        if scales.shape[-1] * self.group != 2 * codes.shape[-1]:
            step = math.gcd(self.group, columns.start, columns.stop)
            scales = scales.repeat_interleave(self.group // step, -1)
            scales = scales[..., columns.start // step : columns.stop // step]
        return decode(codes, scales, self.kind, dtype)


class FourBitProduct(torch.autograd.Function):
    """x W^T + bias for a matrix x. It saves the codes for backward, and decodes them again there."""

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
    """A layer's `weight`, stored as the parameters `weight_codes` and `weight_scales`."""

    def __init__(self, layer: Any, name: str) -> None:
        super().__init__(layer, name)
        self.format: FourBitFormat = layer.four_bit_formats[name]

    @property
    def names(self) -> tuple[str, ...]:
        return f"{self.name}_codes", f"{self.name}_scales"

    @property
    def decoder(self) -> Callable[..., Tensor]:
        return self.format.values

    @property
    def shape(self) -> tuple[int, ...]:
        return self.format.shape[::-1] if self._is_transposed else self.format.shape

    def split_dim(self, parameter: str, side: Side, ranks: int) -> int | None:
        if side == "outputs":
            return 0
        inputs_per_element = 2 if parameter == self.names[0] else self.format.group
        return None if math.ceil(self.format.shape[-1] / ranks) % inputs_per_element else 1

    def keep_inputs(self, columns: slice) -> None:
        self.format.columns = columns

    def dense(self) -> Tensor:
        codes, scales = self.parts
        if is_dtensor(codes):
            return self._in_layer_order(self._as_dtensor(codes, scales))
        return self._in_layer_order(self.format.values(codes, scales, self.format.dtype))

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
        return self._in_layer_order(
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
    def _is_transposed(self) -> bool:
        return len(self.format.shape) == 2 and self.transposed

    def _in_layer_order(self, values: Tensor) -> Tensor:
        return values.T if self._is_transposed else values

    def _as_dtensor(self, codes: Any, scales: Tensor) -> Tensor:
        """Decode to the DTensor that a dense weight would be, for code outside the layer's forward."""
        from torch.distributed.tensor import DTensor

        form, own_codes, own_scales = self.format, local_tensor(codes), local_tensor(scales)
        if 2 * own_codes.shape[-1] == form.shape[-1]:
            part = decode(own_codes, own_scales.view(torch.float32), form.kind, form.dtype)
        else:
            part = form.values(own_codes, own_scales, form.dtype)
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
        for target, value in zip(self.parts, form.reshape(stored.codes(), scales), strict=True):
            load_shard(model, target, value)

    def _encode(self, whole: Any, rows: slice) -> tuple[int, Iterator[Tensor]]:
        """Encode `rows`, extended to block boundaries. Returns the first row, and the codes and scales."""
        form = self.format
        row_size = math.prod(form.shape[1:])
        step = form.block // math.gcd(row_size, form.block)
        span = slice(rows.start // step * step, min(math.ceil(rows.stop / step) * step, form.shape[0]))
        region = (span, *(slice(0, size) for size in form.shape[1:]))
        values = whole[region[::-1]].T if self._is_transposed else whole[region]
        pieces = [
            form.reshape(*encode(piece.to(process.device()), form.kind, form.block))
            for piece in values.detach().split(step * math.ceil(_ENCODE_CHUNK / (step * row_size)))
        ]
        return span.start, map(torch.cat, zip(*pieces, strict=True))


class FourBitLayer(FollowsCasts):
    """A layer with 4-bit weights. Reading `layer.weight` still works, and decodes it each time."""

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
        """Turn a 4-bit weight back into one float parameter."""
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
        return _new_layer, (self.dense_class,), self.__getstate__()


class FourBitLinear(FourBitLayer, nn.Linear):
    dense_class = nn.Linear

    def forward(self, input: Tensor) -> Tensor:
        return FourBitWeight(self, "weight").linear(input, self.bias)


class FourBitTransposed(FourBitLayer):
    """GPT-2's Conv1D."""

    def forward(self, x: Tensor) -> Tensor:
        return FourBitWeight(self, "weight").linear(x, self.bias)


class FourBitExperts(FourBitLayer):
    """Fused experts run their own forward on decoded weights. It is recomputed, so they aren't saved."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not self.four_bit_formats.keys().isdisjoint(vars(self)):
            # The compiler does its own recomputation, as does an adapter that has decoded the weights.
            return super().forward(*args, **kwargs)
        # Capture the parameters now, because hooks restore the sharded ones before backward.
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


def _base_class(layer: nn.Module) -> type:
    """The layer's class, without the adapter's mixin."""
    return layer.base_class if isinstance(layer, Adapted) else type(layer)


@functools.lru_cache(maxsize=64)
def _mixed_class(base: type) -> type:
    if base is nn.Linear:
        return FourBitLinear
    mixin = FourBitTransposed if base.__name__ == "Conv1D" else FourBitExperts
    return type(f"FourBit{base.__name__}", (mixin, base), {"dense_class": base})


def _new_layer(base: type) -> Any:
    return object.__new__(_mixed_class(base))


def _set_class_beneath_adapter(layer: Any, new: type) -> None:
    adapter = (layer.kind, layer.lora_on) if isinstance(layer, Adapted) else None
    layer.__class__ = new
    if adapter:
        mix_in(layer, adapter[0]).lora_on = adapter[1]
