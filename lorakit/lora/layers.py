"""Linear, embedding and convolution layers with a low-rank adapter.

What every kind of adapted layer has in common, and how one is made from a layer and turned back.
"""

import functools
import hashlib
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from lorakit.compat.modules import convolve_as
from lorakit.compat.tensors import reshape_new
from lorakit.parallel import shards
from lorakit.parallel.layer_weights import Factor, adapter_factors, base_weight

Kind = TypeVar("Kind", bound="Adapted")


def seed_for(seed: int, *names: object) -> int:
    """A seed that depends on nothing but its arguments, so it is the same in every layout."""
    return int.from_bytes(hashlib.sha256(repr((seed, *names)).encode()).digest()[:7])


def uniform_factor(shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    """The first value of an A, which is that of an nn.Linear's weight."""
    bound = 1 / math.sqrt(math.prod(shape[1:]))
    return torch.empty(shape, dtype=torch.float32, device="cpu").uniform_(-bound, bound, generator=generator)


@contextmanager
def shadowed(layer: nn.Module, values: Mapping[str, Any]) -> Iterator[None]:
    """For a while the layer's code finds these values under those names. Its parameters stay as they are."""
    attributes = vars(layer)
    before = {name: attributes[name] for name in values if name in attributes}
    try:
        attributes.update(values)
        yield
    finally:
        for name in values:
            attributes.pop(name, None)
        attributes.update(before)


class Adapted(nn.Module):
    """A layer with an adapter. A subclass is mixed into the layer's own class, so no name changes.

    The subclass lists its parameters in `lora_factors`, from which tensor parallelism, precision and PEFT's
    files learn all that they need, and applies them in `adapted_forward`. It reaches a base weight through
    `base_weight`, however that is stored.
    """

    kind: ClassVar[type["Adapted"]]
    base_class: ClassVar[type[nn.Module]]
    lora_factors: dict[str, Factor]
    #: False inside `without_adapters`.
    lora_on: bool
    #: The base weights that the adapter changes.
    lora_weights: tuple[str, ...] = ("weight",)
    #: Whether the model was seen to use such a weight without calling the layer.
    lora_read_elsewhere = False

    @property
    def is_dora(self) -> bool:
        return "lora_magnitude" in self.lora_factors

    @property
    def peft_base(self) -> str:
        """What PEFT's wrapper puts between the layer's name and its own tensors' names."""
        return "base_layer."

    def factors(self) -> dict[str, Tensor]:
        return {name: getattr(self, name) for name in self.lora_factors}

    def scales(self) -> dict[str, float]:
        """The scale of each product B A, by the name that patterns see after the layer's own."""
        return {}

    def first_value(self, factor: str) -> Tensor:
        """The whole first value of a factor. It leaves the layer's output as it was."""
        raise NotImplementedError

    def merged_weight(self, name: str = "weight") -> Tensor:
        """The whole fp32 weight that does the work of base and adapter. Call it on every rank."""
        raise NotImplementedError

    def adapted_forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def follow_new_weight(self) -> None:
        """The base weight was loaded after the adapter got its first values."""

    def split_inputs(self, columns: slice, width: int, all_reduce: Callable[[Tensor], Tensor]) -> None:
        """Tensor parallelism has left this rank only these `columns` of the input."""

    def split_outputs(self, columns: slice) -> None:
        """Tensor parallelism has left this rank only these `columns` of the output."""

    def base_forward(self, *args: Any, **kwargs: Any) -> Any:
        return super().forward(*args, **kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return (self.adapted_forward if self.lora_on else self.base_forward)(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        # The mixed class has no importable name.
        return _blank, (self.kind, self.base_class), self.__getstate__()


@functools.lru_cache(maxsize=64)
def _mixed_class(kind: type, base: type) -> type:
    return type(f"LoRA{base.__name__}", (kind, base), {"kind": kind, "base_class": base})


def _blank(kind: type, base: type) -> Any:
    return object.__new__(_mixed_class(kind, base))


def mix_in(module: nn.Module, kind: type[Kind]) -> Kind:
    """Make `module` a layer of this kind, in place. It has no factors until `add_factors`."""
    layer: Any = module
    layer.__class__ = _mixed_class(kind, type(layer))  # type: ignore[arg-type]
    layer.lora_on = True
    return layer


def add_factors(layer: Adapted, factors: Mapping[str, Factor]) -> None:
    """On meta they wait for `load_weights`."""
    layer.lora_factors = dict(factors)
    device = next(layer.parameters()).device
    for name, factor in factors.items():
        layer.register_parameter(
            name, nn.Parameter(torch.empty(factor.shape, dtype=torch.float32, device=device))
        )
        if device.type != "meta":
            shards.fill(getattr(layer, name), layer.first_value(name))


def remove_adapter(layer: Adapted) -> None:
    """Turn an adapted layer back into its base layer, in place."""
    for name in {*layer.lora_factors, *(name for name in dir(layer) if name.startswith("lora_"))}:
        if name in vars(layer) or not hasattr(type(layer), name):
            delattr(layer, name)
    layer.__class__ = layer.base_class  # type: ignore[assignment]


_CONVOLVE: dict[int, Callable[..., Tensor]] = {3: torch.conv1d, 4: torch.conv2d, 5: torch.conv3d}


class AdapterDropout(nn.Dropout):
    """Dropout that draws the whole input's mask even where a rank holds only some of its columns."""

    columns: tuple[slice, int] | None = None

    def forward(self, input: Tensor) -> Tensor:
        if self.columns is None or not self.training or self.p == 0:
            return super().forward(input)
        columns, width = self.columns
        return input * super().forward(input.new_ones(*input.shape[:-1], width))[..., columns]


class LowRank(Adapted):
    """The base layer's output, plus `scale B A x`.

    A subclass gives its factors' shapes in `describe_factors`, and says in `update` how it applies them.
    """

    lora_A: Tensor
    lora_B: Tensor
    lora_magnitude: Tensor | None
    lora_dropout: AdapterDropout
    lora_scale: float
    lora_seed: int
    #: Set where tensor parallelism splits the inputs: all-reduces a partial result.
    lora_all_reduce: Callable[[Tensor], Tensor] | None = None

    def describe_factors(self, rank: int) -> dict[str, Factor]:
        weight = base_weight(self)
        inputs, outputs = weight.shape[weight.dim("inputs")], weight.shape[weight.dim("outputs")]
        return {
            "lora_A": Factor((rank, inputs), "inputs", 1, "lora_A.weight"),
            "lora_B": Factor((outputs, rank), "outputs", 0, "lora_B.weight"),
            "lora_magnitude": Factor((outputs,), "outputs", 0, "lora_magnitude_vector"),
        }

    def scales(self) -> dict[str, float]:
        return {"": self.lora_scale}

    def first_value(self, factor: str) -> Tensor:
        shape = self.lora_factors[factor].shape
        if factor == "lora_magnitude":
            return self.matrix(base_weight(self).gathered()).float().norm(dim=1).view(shape)
        return self.first_factor(factor, shape, torch.Generator().manual_seed(self.lora_seed))

    def first_factor(self, factor: str, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
        if factor == "lora_A":
            return uniform_factor(shape, generator)
        return torch.zeros(shape, dtype=torch.float32, device="cpu")

    def follow_new_weight(self) -> None:
        """DoRA starts from its weight's norms, so an untrained layer follows a weight loaded later."""
        if self.lora_magnitude is not None:
            low_rank = dict(shards.full_tensors({"A": self.lora_A, "B": self.lora_B}))
            if not all(factor.any() for factor in low_rank.values()):
                shards.fill(self.lora_magnitude, self.first_value("lora_magnitude"))

    def merged_weight(self, name: str = "weight") -> Tensor:
        weight, factors = base_weight(self), dict(shards.full_tensors(self.factors()))
        matrix = self.updated(weight.gathered(), factors["lora_A"], factors["lora_B"])
        if self.is_dora:
            matrix *= factors["lora_magnitude"].view(-1, 1) / matrix.norm(dim=1, keepdim=True)
        return matrix.T if weight.transposed else matrix.view(weight.shape)

    def split_inputs(self, columns: slice, width: int, all_reduce: Callable[[Tensor], Tensor]) -> None:
        self.lora_dropout.columns, self.lora_all_reduce = (columns, width), all_reduce

    def matrix(self, weight: Tensor) -> Tensor:
        """A weight as (outputs, inputs)."""
        return weight.T if base_weight(self).transposed else weight.flatten(1)

    def updated(self, weight: Tensor, lora_A: Tensor, lora_B: Tensor) -> Tensor:
        """W + scale B A, as (outputs, inputs) in fp32."""
        return self.matrix(weight).float() + self.lora_scale * lora_B.flatten(1) @ lora_A.flatten(1)

    def project(self, x: Tensor) -> Tensor:
        """The base layer's output with no bias."""
        return functional.linear(x, self.matrix(base_weight(self).dense()))

    def update(self, x: Tensor) -> Tensor:
        """scale B A x"""
        hidden = functional.linear(x, self.lora_A.to(x.dtype))
        return functional.linear(hidden * self.lora_scale, self.lora_B.to(x.dtype))

    def adapted_forward(self, input: Tensor, *args: Any, **kwargs: Any) -> Any:
        result = self.base_forward(input, *args, **kwargs)
        # Some layers return (output, bias), and leave it to the caller to add them.
        output, *rest = result if isinstance(result, tuple) else (result,)
        dropped = self.lora_dropout(input) if self.lora_dropout.p else input
        update = self.update(dropped)
        if self.lora_magnitude is not None:
            bias = getattr(self, "bias", None)
            reusable = dropped is input and bias is None
            gain = self._gain(self.lora_magnitude).to(output.dtype)
            update = (gain - 1) * (output if reusable else self.project(dropped)) + gain * update
        output = output + update.to(output.dtype)
        return (output, *rest) if isinstance(result, tuple) else output

    def _gain(self, magnitude: Tensor) -> Tensor:
        # DoRA treats the norm as a constant in backward.
        device = "cpu" if magnitude.is_meta else magnitude.device.type  # Autocast refuses meta.
        with torch.no_grad(), torch.autocast(device, enabled=False):
            squares = self.updated(base_weight(self).dense(), self.lora_A, self.lora_B).square().sum(1)
            norms = (self.lora_all_reduce(squares) if self.lora_all_reduce else squares).sqrt()
        return magnitude / norms.view(magnitude.shape)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, rank={self.lora_A.shape[0]}, scale={self.lora_scale:g}".lstrip(", ")


class AdaptedLinear(LowRank):
    """nn.Linear, and subclasses with a forward of their own."""

    def adapted_forward(self, input: Tensor, *args: Any, **kwargs: Any) -> Any:
        if self.base_class is not nn.Linear or self.lora_magnitude is not None or input.is_nested:
            return super().adapted_forward(input, *args, **kwargs)
        rows = input.reshape(math.prod(input.shape[:-1]), input.shape[-1])
        output = base_weight(self).linear(rows, self.bias)  # type: ignore[arg-type]
        dropped = self.lora_dropout(rows) if self.lora_dropout.p else rows
        hidden = functional.linear(dropped, self.lora_A.to(output.dtype))
        # One matmul adds into the base's output, where a product and a sum would each write their own.
        output.addmm_(hidden, self.lora_B.to(output.dtype).T, alpha=self.lora_scale)
        return reshape_new(output, (*input.shape[:-1], output.shape[-1]))


class AdaptedConv1D(LowRank):
    """GPT-2's linear layer."""


class AdaptedEmbedding(LowRank):
    def describe_factors(self, rank: int) -> dict[str, Factor]:
        factors = super().describe_factors(rank)
        factors["lora_A"] = factors["lora_A"]._replace(peft_key="lora_embedding_A")
        factors["lora_B"] = factors["lora_B"]._replace(peft_key="lora_embedding_B")
        return factors

    def first_factor(self, factor: str, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
        value = torch.zeros(shape, dtype=torch.float32, device="cpu")
        return value.normal_(generator=generator) if factor == "lora_B" else value

    def update(self, x: Tensor) -> Tensor:
        layer: Any = self
        hidden = functional.embedding(x, self.lora_A.T, layer.padding_idx) * self.lora_scale
        return functional.linear(hidden, self.lora_B) * getattr(self, "embed_scale", 1)


class AdaptedConvolution(LowRank):
    def describe_factors(self, rank: int) -> dict[str, Factor]:
        outputs, *inputs = base_weight(self).shape
        point = (1,) * (len(inputs) - 1)
        return {
            "lora_A": Factor((rank, *inputs), "inputs", 1, "lora_A.weight"),
            "lora_B": Factor((outputs, rank, *point), "outputs", 0, "lora_B.weight"),
            "lora_magnitude": Factor((1, outputs, *point), "outputs", 1, "lora_magnitude_vector"),
        }

    def project(self, x: Tensor) -> Tensor:
        return convolve_as(self, x, base_weight(self).dense())

    def update(self, x: Tensor) -> Tensor:
        hidden = convolve_as(self, x, self.lora_A.to(x.dtype)) * self.lora_scale
        return _CONVOLVE[self.lora_B.ndim](hidden, self.lora_B.to(x.dtype))


def kind_of(module: nn.Module) -> type[LowRank] | None:
    """The mixin that can adapt `module`, if any."""
    base = type(module)
    if issubclass(base, nn.Linear):
        return AdaptedLinear
    if issubclass(base, nn.Embedding):
        return AdaptedEmbedding
    if issubclass(base, nn.Conv1d | nn.Conv2d | nn.Conv3d):
        return AdaptedConvolution
    return AdaptedConv1D if any(parent.__name__ == "Conv1D" for parent in base.__mro__) else None


def adapt(module: nn.Module, *, rank: int, scale: float, dropout: float, dora: bool, seed: int) -> None:
    """Turn `module` into an adapted layer, in place."""
    kind = kind_of(module)
    assert kind is not None
    layer = mix_in(module, kind)
    layer.lora_scale, layer.lora_seed = scale, seed
    layer.lora_dropout = AdapterDropout(0.0 if isinstance(module, nn.Embedding) else dropout)
    layer.lora_dropout.train(module.training)
    factors = layer.describe_factors(rank)
    if not dora:
        del factors["lora_magnitude"]
        layer.register_parameter("lora_magnitude", None)
    add_factors(layer, factors)


def adapted_layers(model: nn.Module) -> dict[str, Adapted]:
    return {name: module for name, module in model.named_modules() if isinstance(module, Adapted)}


def factor_names(model: nn.Module) -> set[str]:
    """The names of all adapters' parameters, also where a layer has several names."""
    layers = model.named_modules(remove_duplicate=False)
    return {f"{path}.{name}".lstrip(".") for path, layer in layers for name in adapter_factors(layer)}


def is_factor_name(name: str) -> bool:
    """For a model that lorakit only watches, whose adapters may be PEFT's or written by hand."""
    return "lora_" in name


def factor_pairs(names: Collection[str]) -> dict[str, tuple[str, str]]:
    """Among the parameters of such a model: the names of A and B, by their layer's name."""
    pairs = ((name, name.replace("lora_A", "lora_B")) for name in names if "lora_A" in name)
    return {a.partition("lora_A")[0].rstrip("."): (a, b) for a, b in pairs if b in names}
