"""Adapted layers: their common base class, and LoRA for linear, embedding and convolution layers.

A layer is adapted in place by mixing a class into its own, so its name and its parameters' names don't
change.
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
_CONVOLVE: dict[int, Callable[..., Tensor]] = {3: torch.conv1d, 4: torch.conv2d, 5: torch.conv3d}


class Adapted(nn.Module):
    """A layer with an adapter. A subclass is mixed into the layer's own class.

    The subclass applies its parameters in `adapted_forward`, and describes them in `lora_factors` for tensor
    parallelism, precision and PEFT's files. It reads the base weight through `base_weight`, which hides how
    that is stored.
    """

    kind: ClassVar[type["Adapted"]]
    base_class: ClassVar[type[nn.Module]]
    lora_factors: dict[str, Factor]
    #: False inside `without_adapters`.
    lora_on: bool
    #: The base weights that the adapter changes.
    lora_weights: tuple[str, ...] = ("weight",)
    #: Whether the model has used one of those weights without calling the layer.
    lora_read_elsewhere = False

    @property
    def is_dora(self) -> bool:
        return "lora_magnitude" in self.lora_factors

    @property
    def peft_base(self) -> str:
        """In PEFT's files, the text between the layer's name and the names of its base tensors."""
        return "base_layer."

    def factors(self) -> dict[str, Tensor]:
        return {name: getattr(self, name) for name in self.lora_factors}

    def scales(self) -> dict[str, float]:
        """The scale of each product B A, by the suffix that patterns see after the layer's name."""
        return {}

    def initial_value(self, factor: str) -> Tensor:
        """A factor's whole initial value. With the initial values, the adapter doesn't change the output."""
        raise NotImplementedError

    def merged_weight(self, name: str = "weight") -> Tensor:
        """The whole base weight with the adapter added, in fp32. Call it on every rank."""
        raise NotImplementedError

    def adapted_forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def on_weight_loaded(self) -> None:
        """Called when the base weight is loaded after the adapter was initialised."""

    def split_inputs(self, columns: slice, width: int, all_reduce: Callable[[Tensor], Tensor]) -> None:
        """Called when tensor parallelism leaves this rank only these `columns` of the input."""

    def split_outputs(self, columns: slice) -> None:
        """Called when tensor parallelism leaves this rank only these `columns` of the output."""

    def base_forward(self, *args: Any, **kwargs: Any) -> Any:
        return super().forward(*args, **kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return (self.adapted_forward if self.lora_on else self.base_forward)(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        # The mixed class can't be imported by name, so unpickling creates it again.
        return _blank, (self.kind, self.base_class), self.__getstate__()


class LowRank(Adapted):
    """Adds `scale B A x` to the base layer's output.

    A subclass gives the factors' shapes in `describe_factors`, and applies them in `update`.
    """

    lora_A: Tensor
    lora_B: Tensor
    lora_magnitude: Tensor | None
    lora_dropout: "AdapterDropout"
    lora_scale: float
    lora_seed: int
    #: All-reduces a partial result. It is set if tensor parallelism splits the inputs.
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

    def initial_value(self, factor: str) -> Tensor:
        shape = self.lora_factors[factor].shape
        if factor == "lora_magnitude":
            return self.matrix(base_weight(self).gathered()).float().norm(dim=1).view(shape)
        return self.initial_factor(factor, shape, torch.Generator().manual_seed(self.lora_seed))

    def initial_factor(self, factor: str, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
        if factor == "lora_A":
            return uniform_factor(shape, generator)
        return torch.zeros(shape, dtype=torch.float32, device="cpu")

    def on_weight_loaded(self) -> None:
        """DoRA's magnitudes start as the weight's norms, so an untrained adapter computes them again."""
        if self.lora_magnitude is not None:
            low_rank = dict(shards.full_tensors({"A": self.lora_A, "B": self.lora_B}))
            if not all(factor.any() for factor in low_rank.values()):
                shards.fill(self.lora_magnitude, self.initial_value("lora_magnitude"))

    def merged_weight(self, name: str = "weight") -> Tensor:
        weight, factors = base_weight(self), dict(shards.full_tensors(self.factors()))
        matrix = self.updated(weight.gathered(), factors["lora_A"], factors["lora_B"])
        if self.is_dora:
            matrix *= factors["lora_magnitude"].view(-1, 1) / matrix.norm(dim=1, keepdim=True)
        return matrix.T if weight.transposed else matrix.view(weight.shape)

    def split_inputs(self, columns: slice, width: int, all_reduce: Callable[[Tensor], Tensor]) -> None:
        self.lora_dropout.columns, self.lora_all_reduce = (columns, width), all_reduce

    def matrix(self, weight: Tensor) -> Tensor:
        """`weight` as a matrix of shape (outputs, inputs)."""
        return weight.T if base_weight(self).transposed else weight.flatten(1)

    def updated(self, weight: Tensor, lora_A: Tensor, lora_B: Tensor) -> Tensor:
        """W + scale B A, as (outputs, inputs) in fp32."""
        return self.matrix(weight).float() + self.lora_scale * lora_B.flatten(1) @ lora_A.flatten(1)

    def project(self, x: Tensor) -> Tensor:
        """The base layer's output without its bias."""
        return functional.linear(x, self.matrix(base_weight(self).dense()).to(x.dtype))

    def update(self, x: Tensor) -> Tensor:
        """The adapter's term, `scale B A x`."""
        hidden = functional.linear(x, self.lora_A.to(x.dtype))
        return functional.linear(hidden * self.lora_scale, self.lora_B.to(x.dtype))

    def adapted_forward(self, input: Tensor, *args: Any, **kwargs: Any) -> Any:
        result = self.base_forward(input, *args, **kwargs)
        # Some layers return (output, bias), which their caller adds.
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

    #: A fast path, set while the layer's parent runs. It returns the output, or None if it doesn't apply.
    lora_shortcut: Callable[["AdaptedLinear", Tensor], Tensor | None] | None = None

    def adapted_forward(self, input: Tensor, *args: Any, **kwargs: Any) -> Any:
        if self.lora_shortcut is not None and (output := self.lora_shortcut(self, input)) is not None:
            return output
        if self.base_class is not nn.Linear or self.lora_magnitude is not None or input.is_nested:
            return super().adapted_forward(input, *args, **kwargs)
        rows = input.reshape(math.prod(input.shape[:-1]), input.shape[-1])
        output = base_weight(self).linear(rows, self.bias)  # type: ignore[arg-type]
        dropped = self.lora_dropout(rows) if self.lora_dropout.p else rows
        hidden = functional.linear(dropped, self.lora_A.to(output.dtype))
        # Adding in place saves the two tensors that a separate product and sum would allocate.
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

    def initial_factor(self, factor: str, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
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


class AdapterDropout(nn.Dropout):
    """Dropout that draws the mask for the whole input, even if this rank holds only some of its columns."""

    columns: tuple[slice, int] | None = None

    def forward(self, input: Tensor) -> Tensor:
        if self.columns is None or not self.training or self.p == 0:
            return super().forward(input)
        columns, width = self.columns
        return input * super().forward(input.new_ones(*input.shape[:-1], width))[..., columns]


def kind_of(module: nn.Module) -> type[LowRank] | None:
    """The class that adapts `module`, or None if it can't be adapted."""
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


def mix_in(module: nn.Module, kind: type[Kind]) -> Kind:
    """Mix `kind` into the module's class, in place. Call `add_factors` next."""
    layer: Any = module
    layer.__class__ = _mixed_class(kind, type(layer))  # type: ignore[arg-type]
    layer.lora_on = True
    return layer


def add_factors(layer: Adapted, factors: Mapping[str, Factor]) -> None:
    """Register and initialise the factors. On meta, they are initialised when the weights are loaded."""
    layer.lora_factors = dict(factors)
    device = next(layer.parameters()).device
    for name, factor in factors.items():
        layer.register_parameter(
            name, nn.Parameter(torch.empty(factor.shape, dtype=torch.float32, device=device))
        )
        if device.type != "meta":
            shards.fill(getattr(layer, name), layer.initial_value(name))


def remove_adapter(layer: Adapted) -> None:
    """Turn an adapted layer back into its base layer, in place."""
    for name in {*layer.lora_factors, *(name for name in dir(layer) if name.startswith("lora_"))}:
        if name in vars(layer) or not hasattr(type(layer), name):
            delattr(layer, name)
    layer.__class__ = layer.base_class  # type: ignore[assignment]


def adapted_layers(model: nn.Module) -> dict[str, Adapted]:
    return {name: module for name, module in model.named_modules() if isinstance(module, Adapted)}


def factor_names(model: nn.Module) -> set[str]:
    """The names of all adapter parameters. A shared layer's appear under each of its names."""
    layers = model.named_modules(remove_duplicate=False)
    return {f"{path}.{name}".lstrip(".") for path, layer in layers for name in adapter_factors(layer)}


def is_factor_name(name: str) -> bool:
    """Guess from its name whether a parameter is an adapter's. This also works for PEFT's and your own."""
    return "lora_" in name


def factor_pairs(names: Collection[str]) -> dict[str, tuple[str, str]]:
    """The names of each layer's A and B, by the layer's name. This also works for PEFT's adapters."""
    pairs = ((name, name.replace("lora_A", "lora_B")) for name in names if "lora_A" in name)
    return {a.partition("lora_A")[0].rstrip("."): (a, b) for a, b in pairs if b in names}


def seed_for(seed: int, *names: object) -> int:
    """A seed that depends only on the arguments, so it is the same in every layout."""
    return int.from_bytes(hashlib.sha256(repr((seed, *names)).encode()).digest()[:7])


def uniform_factor(shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    """The initial value of an A factor, drawn as `nn.Linear` draws its weight."""
    bound = 1 / math.sqrt(math.prod(shape[1:]))
    return torch.empty(shape, dtype=torch.float32, device="cpu").uniform_(-bound, bound, generator=generator)


@contextmanager
def shadowed(layer: nn.Module, values: Mapping[str, Any]) -> Iterator[None]:
    """Inside the block these values override the layer's attributes. Its parameters aren't changed."""
    attributes = vars(layer)
    before = {name: attributes[name] for name in values if name in attributes}
    try:
        attributes.update(values)
        yield
    finally:
        for name in values:
            attributes.pop(name, None)
        attributes.update(before)


@functools.lru_cache(maxsize=64)
def _mixed_class(kind: type, base: type) -> type:
    return type(f"LoRA{base.__name__}", (kind, base), {"kind": kind, "base_class": base})


def _blank(kind: type, base: type) -> Any:
    return object.__new__(_mixed_class(kind, base))
