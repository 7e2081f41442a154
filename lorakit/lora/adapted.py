"""What every kind of adapted layer has in common, and how one is made from a layer and turned back."""

import functools
import hashlib
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn

from lorakit.parallel import shards
from lorakit.parallel.layer_weights import Factor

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
