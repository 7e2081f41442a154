"""Adapted layers. Each is its base layer with a class mixed in, so `weight` keeps its name."""

import functools
import hashlib
import math
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from lorakit.parallel import shards
from lorakit.torch_private import convolve_as, reshape_new

FACTORS = ("lora_A", "lora_B", "lora_magnitude")
_CONVOLVE: dict[int, Callable[..., Tensor]] = {3: torch.conv1d, 4: torch.conv2d, 5: torch.conv3d}


def seed_for(seed: int, *names: object) -> int:
    """A seed that depends on nothing but its arguments, so it is the same in every layout."""
    return int.from_bytes(hashlib.sha256(repr((seed, *names)).encode()).digest()[:7])


class AdapterDropout(nn.Dropout):
    """Dropout that draws the whole input's mask even where a rank holds only some of its columns."""

    columns: tuple[slice, int] | None = None

    def forward(self, input: Tensor) -> Tensor:
        if self.columns is None or not self.training or self.p == 0:
            return super().forward(input)
        mine, width = self.columns
        return input * super().forward(input.new_ones(*input.shape[:-1], width))[..., mine]


class Adapted(nn.Module):
    """What all adapted layers share. A subclass says how its kind of layer applies a weight."""

    base_class: type[nn.Module]
    weight: Tensor
    lora_A: Tensor
    lora_B: Tensor
    lora_magnitude: Tensor | None
    lora_dropout: AdapterDropout
    lora_scale: float
    lora_seed: int
    #: Whether `weight` is stored (in, out).
    transposed = False
    #: Set where tensor parallelism splits the inputs: sums a partial result over the ranks.
    sum_parts: Callable[[Tensor], Tensor] | None = None

    def factor_shapes(self, rank: int) -> dict[str, tuple[int, ...]]:
        outputs, inputs = self.matrix(self.weight).shape
        return {"lora_A": (rank, inputs), "lora_B": (outputs, rank), "lora_magnitude": (outputs,)}

    def first_value(self, factor: str) -> Tensor:
        """The whole first value of a factor. It leaves the layer's output as it was."""
        shape = getattr(self, factor).shape
        if factor == "lora_magnitude":
            whole = dict(shards.wholes({"weight": self.weight}))["weight"]
            return self.matrix(whole).float().norm(dim=1).view(shape)
        return self.first_factor(factor, shape, torch.Generator().manual_seed(self.lora_seed))

    def first_factor(self, factor: str, shape: torch.Size, generator: torch.Generator) -> Tensor:
        value = torch.zeros(shape, dtype=torch.float32, device="cpu")
        bound = 1 / math.sqrt(math.prod(shape[1:]))
        return value.uniform_(-bound, bound, generator=generator) if factor == "lora_A" else value

    def matrix(self, weight: Tensor) -> Tensor:
        """A weight as (outputs, inputs)."""
        return weight.T if self.transposed else weight.flatten(1)

    def updated(self, weight: Tensor, lora_A: Tensor, lora_B: Tensor) -> Tensor:
        """W + scale B A, as (outputs, inputs) in fp32."""
        return self.matrix(weight).float() + self.lora_scale * lora_B.flatten(1) @ lora_A.flatten(1)

    def project(self, x: Tensor) -> Tensor:
        """The base layer's output with no bias."""
        return functional.linear(x, self.matrix(self.weight))

    def update(self, x: Tensor) -> Tensor:
        """scale B A x"""
        hidden = functional.linear(x, self.lora_A.to(x.dtype))
        return functional.linear(hidden * self.lora_scale, self.lora_B.to(x.dtype))

    def forward(self, input: Tensor, *args: Any, **kwargs: Any) -> Any:
        result = super().forward(input, *args, **kwargs)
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
            squares = self.updated(self.weight, self.lora_A, self.lora_B).square().sum(1)
            norms = (self.sum_parts(squares) if self.sum_parts else squares).sqrt()
        return magnitude / norms.view(magnitude.shape)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, rank={self.lora_A.shape[0]}, scale={self.lora_scale:g}".lstrip(", ")

    def __reduce_ex__(self, protocol: Any) -> Any:
        # The mixed class has no importable name.
        return _blank, (self.base_class,), self.__getstate__()


class AdaptedLinear(Adapted):
    """nn.Linear, and subclasses with a forward of their own."""

    def forward(self, input: Tensor, *args: Any, **kwargs: Any) -> Any:
        if self.base_class is not nn.Linear or self.lora_magnitude is not None or input.is_nested:
            return super().forward(input, *args, **kwargs)
        rows = input.reshape(math.prod(input.shape[:-1]), input.shape[-1])
        output = functional.linear(rows, self.weight, self.bias)  # type: ignore[arg-type]
        dropped = self.lora_dropout(rows) if self.lora_dropout.p else rows
        hidden = functional.linear(dropped, self.lora_A.to(output.dtype))
        # One matmul adds into the base's output, where a product and a sum would each write their own.
        output.addmm_(hidden, self.lora_B.to(output.dtype).T, alpha=self.lora_scale)
        return reshape_new(output, (*input.shape[:-1], output.shape[-1]))


class AdaptedConv1D(Adapted):
    """GPT-2's linear layer."""

    transposed = True


class AdaptedEmbedding(Adapted):
    transposed = True

    def first_factor(self, factor: str, shape: torch.Size, generator: torch.Generator) -> Tensor:
        value = torch.zeros(shape, dtype=torch.float32, device="cpu")
        return value.normal_(generator=generator) if factor == "lora_B" else value

    def update(self, x: Tensor) -> Tensor:
        layer: Any = self
        hidden = functional.embedding(x, self.lora_A.T, layer.padding_idx) * self.lora_scale
        return functional.linear(hidden, self.lora_B) * getattr(self, "embed_scale", 1)


class AdaptedConvolution(Adapted):
    def factor_shapes(self, rank: int) -> dict[str, tuple[int, ...]]:
        outputs, *inputs = self.weight.shape
        point = (1,) * (len(inputs) - 1)
        return {
            "lora_A": (rank, *inputs),
            "lora_B": (outputs, rank, *point),
            "lora_magnitude": (1, outputs, *point),
        }

    def project(self, x: Tensor) -> Tensor:
        return convolve_as(self, x, self.weight)

    def update(self, x: Tensor) -> Tensor:
        hidden = convolve_as(self, x, self.lora_A.to(x.dtype)) * self.lora_scale
        return _CONVOLVE[self.weight.ndim](hidden, self.lora_B.to(x.dtype))


def kind_of(module: nn.Module) -> type[Adapted] | None:
    """The mixin that can adapt `module`, if any."""
    return _kind_of_class(type(module))


def _kind_of_class(base: type) -> type[Adapted] | None:
    if issubclass(base, nn.Linear):
        return AdaptedLinear
    if issubclass(base, nn.Embedding):
        return AdaptedEmbedding
    if issubclass(base, nn.Conv1d | nn.Conv2d | nn.Conv3d):
        return AdaptedConvolution
    return AdaptedConv1D if any(parent.__name__ == "Conv1D" for parent in base.__mro__) else None


@functools.lru_cache(maxsize=64)
def _mixed_class(base: type) -> type[Adapted]:
    return type(f"LoRA{base.__name__}", (_kind_of_class(base), base), {"base_class": base})  # type: ignore[arg-type]


def _blank(base: type) -> Adapted:
    return object.__new__(_mixed_class(base))


def adapt(module: nn.Module, *, rank: int, scale: float, dropout: float, dora: bool, seed: int) -> None:
    """Turn `module` into an adapted layer, in place. On meta its factors wait for `load_weights`."""
    module.__class__ = _mixed_class(cast(type, type(module)))
    assert isinstance(module, Adapted)
    module.lora_scale, module.lora_seed = scale, seed
    module.lora_dropout = AdapterDropout(0.0 if isinstance(module, nn.Embedding) else dropout)
    module.lora_dropout.train(module.training)
    for name, shape in module.factor_shapes(rank).items():
        if name == "lora_magnitude" and not dora:
            module.register_parameter(name, None)
            continue
        factor = torch.empty(shape, dtype=torch.float32, device=module.weight.device)
        module.register_parameter(name, nn.Parameter(factor))
        if not module.weight.is_meta:
            shards.fill(getattr(module, name), module.first_value(name))


def adapted_layers(model: nn.Module) -> dict[str, Adapted]:
    return {name: module for name, module in model.named_modules() if isinstance(module, Adapted)}
