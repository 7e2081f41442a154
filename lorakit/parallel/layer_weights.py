"""A common description of a layer's base weight and of its adapter's factors.

Tensor parallelism, precision and file formats use it, so they needn't know the kinds of layer or adapter.
"""

from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

from torch import Tensor, nn
from torch.nn import functional

from lorakit.parallel import shards
from lorakit.parallel.model_tensors import load_shard

#: Tensor parallelism splits a weight matrix along one of these two sides.
Side = Literal["inputs", "outputs"]


class Factor(NamedTuple):
    """A parameter that an adapter adds to a layer. It is stored in fp32, and cast in the forward."""

    shape: tuple[int, ...]
    #: The factor is split when this side of the base weight is, along its own dimension `dim`.
    side: Side
    dim: int
    #: Its key in PEFT's files, after the layer's name.
    peft_key: str


class BaseWeight:
    """One of a layer's weights, by default `weight`, stored as a single float tensor.

    A layer with another storage format, such as 4 bits, maps the weight's name to a subclass in its
    `weight_storage`. `names` then lists the parameters that store the weight, and `shape` is still the shape
    of the float weight.
    """

    def __init__(self, layer: Any, name: str = "weight") -> None:
        self.layer, self.name = layer, name

    @property
    def names(self) -> tuple[str, ...]:
        return (self.name,)

    @property
    def parts(self) -> tuple[Tensor, ...]:
        return tuple(getattr(self.layer, name) for name in self.names)

    @property
    def decoder(self) -> Callable[..., Tensor]:
        """A function of the `parts` and a dtype, which gives the float weight of a linear layer."""
        return Tensor.to

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(getattr(self.layer, self.name).shape)

    @property
    def nbytes(self) -> int:
        """The stored size of the whole weight."""
        return sum(tensor.numel() * tensor.element_size() for tensor in self.parts)

    @property
    def transposed(self) -> bool:
        """Whether its shape is (inputs, outputs), as in an embedding and in GPT-2's Conv1D."""
        return not isinstance(self.layer, nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d)

    def dim(self, side: Side) -> int:
        return 0 if side == ("inputs" if self.transposed else "outputs") else 1

    def split_dim(self, parameter: str, side: Side, ranks: int) -> int | None:
        """The dimension along which a tensor group splits `parameter`, or None if it is replicated."""
        return self.dim(side)

    def keep_inputs(self, columns: slice) -> None:
        """Called when tensor parallelism leaves this rank only these `columns` of the input."""

    def dense(self) -> Tensor:
        """The float weight that this rank computes with. Call it inside a forward."""
        return getattr(self.layer, self.name)

    def linear(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """Multiply `x` by the weight, saving only the stored form for backward. Call it inside a forward."""
        return functional.linear(x, self.dense().T if self.transposed else self.dense(), bias)

    def gathered(self) -> Tensor:
        """The whole float weight, on the CPU. Call it on every rank, between steps."""
        return shards.full_tensor(getattr(self.layer, self.name))

    def load(self, model: nn.Module, whole: Any) -> None:
        """Store this rank's slice of a whole float weight, which may still be in a file."""
        load_shard(model, getattr(self.layer, self.name), whole)

    def make_dense(self) -> None:
        """Convert the storage to a single float tensor with the same values."""


def base_weight(layer: nn.Module, name: str = "weight") -> BaseWeight:
    return vars(layer).get("weight_storage", {}).get(name, BaseWeight)(layer, name)


def packed_weights(model: nn.Module) -> dict[str, BaseWeight]:
    """The weights that aren't stored as a single float tensor, by the name that such a tensor would have."""
    return {
        f"{path}.{name}".lstrip("."): base_weight(layer, name)
        for path, layer in model.named_modules(remove_duplicate=False)
        for name in vars(layer).get("weight_storage", ())
    }


def dense_class(kind: type) -> type:
    """The class that a layer of class `kind` had before its weights were quantised."""
    return getattr(kind, "dense_class", kind)


def adapter_factors(layer: nn.Module) -> Mapping[str, Factor]:
    """The layer's factors by parameter name. It is empty if the layer has no adapter."""
    return vars(layer).get("lora_factors", {})
