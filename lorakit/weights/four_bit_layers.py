"""Layers with 4-bit weights. Each is its own class with a mixin, beneath any adapter, so no name changes."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lorakit.compat.casts import FollowsCasts
from lorakit.compat.modules import parameter_slots
from lorakit.lora.adapted import Adapted, mix_in
from lorakit.weights.four_bit_weight import FourBitFormat, FourBitWeight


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
