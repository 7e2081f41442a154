"""How a layer describes its base weight and its adapter's factors, so that no other code has to know them."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from torch import Tensor, nn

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
    """A layer's `weight`, stored as one float tensor.

    A layer that stores it otherwise names a subclass as its `weight_storage`. Then `names` lists the
    parameters that hold it, while `shape` stays that of the float weight which they stand for.
    """

    names: tuple[str, ...] = ("weight",)

    def __init__(self, layer: Any) -> None:
        self.layer = layer

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.layer.weight.shape)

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

    def dense(self) -> Tensor:
        """Inside a forward: the float weight that this rank computes with."""
        return self.layer.weight

    def gathered(self) -> Tensor:
        """Between steps: the whole float weight, on the CPU. Call it on every rank."""
        return shards.full_tensor(self.layer.weight)

    def load(self, model: nn.Module, whole: Any) -> None:
        """Keep this rank's slice of a whole float weight, which may still be in its file."""
        load_shard(model, self.layer.weight, whole)


def base_weight(layer: nn.Module) -> BaseWeight:
    return getattr(type(layer), "weight_storage", BaseWeight)(layer)


def adapter_factors(layer: nn.Module) -> Mapping[str, Factor]:
    """The layer's factors by their parameters' names. A layer with no adapter has none."""
    return vars(layer).get("lora_factors", {})
