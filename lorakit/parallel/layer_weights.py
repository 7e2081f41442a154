"""How a layer describes its base weight and its adapter's factors, so that no other code has to know them."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from lorakit.compat.versions import release
from lorakit.errors import ConfigError
from lorakit.parallel import shards
from lorakit.parallel.materialize import load_shard

#: The two sides of a weight matrix, of which tensor parallelism splits one.
Side = Literal["inputs", "outputs"]


class Factor(NamedTuple):
    """A parameter that an adapter adds to a layer. It stays fp32, and the layer casts it when it computes."""

    shape: tuple[int, ...]
    #: The side of the base weight that it is split with, and its own dimension for that side.
    side: Side
    dim: int
    #: What follows the layer's name in PEFT's files.
    peft_key: str


class BaseWeight:
    """A layer's `weight`, or another of its weights by `name`, stored as one float tensor.

    A layer that stores it otherwise names a subclass in its `weight_storage`. Then `names` lists the
    parameters that hold it, while `shape` stays that of the float weight which they stand for.
    """

    def __init__(self, layer: Any, name: str = "weight") -> None:
        self.layer, self.name = layer, name

    @property
    def names(self) -> tuple[str, ...]:
        return (self.name,)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(getattr(self.layer, self.name).shape)

    @property
    def nbytes(self) -> int:
        """Of the whole weight, as it is stored."""
        stored = (getattr(self.layer, name) for name in self.names)
        return sum(tensor.numel() * tensor.element_size() for tensor in stored)

    @property
    def transposed(self) -> bool:
        """Whether it is (inputs, outputs), as in an embedding and in GPT-2's Conv1D."""
        return not isinstance(self.layer, nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d)

    def dim(self, side: Side) -> int:
        return 0 if side == ("inputs" if self.transposed else "outputs") else 1

    def split_dim(self, parameter: str, side: Side, ranks: int) -> int | None:
        """The dimension along which a tensor group splits one of `names`. None: each rank holds it all."""
        return self.dim(side)

    def keep_inputs(self, columns: slice) -> None:
        """Tensor parallelism has left this rank only these `columns` of the input."""

    def compute_in(self, dtype: torch.dtype) -> None:
        """The model's frozen float tensors have been cast to `dtype`."""

    def dense(self) -> Tensor:
        """Inside a forward: the float weight that this rank computes with."""
        return getattr(self.layer, self.name)

    def linear(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """Inside a forward: the product with a matrix, which keeps only the stored weight for backward."""
        return functional.linear(x, self.dense().T if self.transposed else self.dense(), bias)

    def gathered(self) -> Tensor:
        """Between steps: the whole float weight, on the CPU. Call it on every rank."""
        return shards.full_tensor(getattr(self.layer, self.name))

    def load(self, model: nn.Module, whole: Any) -> None:
        """Keep this rank's slice of a whole float weight, which may still be in its file."""
        load_shard(model, getattr(self.layer, self.name), whole)

    def make_dense(self) -> None:
        """Store it as one float tensor from now on, with the same values."""


def base_weight(layer: nn.Module, name: str = "weight") -> BaseWeight:
    return vars(layer).get("weight_storage", {}).get(name, BaseWeight)(layer, name)


def packed_weights(model: nn.Module) -> dict[str, BaseWeight]:
    """The weights that aren't stored as one float tensor, by the name that such a tensor would have."""
    return {
        f"{path}.{name}".lstrip("."): base_weight(layer, name)
        for path, layer in model.named_modules(remove_duplicate=False)
        for name in vars(layer).get("weight_storage", ())
    }


def require_shardable(model: nn.Module) -> None:
    """Before FSDP2, which has only lately come to take parameters that aren't floats."""
    if packed_weights(model) and release("torch") < (2, 12):
        raise ConfigError(
            f"sharding or offloading 4-bit weights needs torch 2.12 or newer, and this is torch "
            f"{torch.__version__}. Upgrade it, or use replicate= or tensor=."
        )


def dense_class(kind: type) -> type:
    """The class that a layer of this kind had before its weights were packed."""
    return getattr(kind, "dense_class", kind)


def adapter_factors(layer: nn.Module) -> Mapping[str, Factor]:
    """The layer's factors by their parameters' names. A layer with no adapter has none."""
    return vars(layer).get("lora_factors", {})
