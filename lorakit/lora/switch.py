"""The base model's outputs from a model that has adapters."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from lorakit.errors import ConfigError, some
from lorakit.lora.base_buffers import with_base_buffers
from lorakit.lora.inject import injection
from lorakit.lora.layers import adapted_layers


@contextmanager
def without_adapters(model: nn.Module) -> Iterator[None]:
    """Inside this block `model` gives its base's outputs, in any layout. No weight is copied or sent.

    Buffers that training has moved, such as a batch norm's statistics, are the base's too. The mode and
    autograd stay as they are. A model with `also_train` modules is refused: their base values are gone.
    """
    layers = list(adapted_layers(model).values())
    if not layers:
        raise ConfigError("this model has no adapters to leave out. Call lk.inject or lk.load_adapter first.")
    injections = filter(None, map(injection, model.modules()))
    if whole := [name for injected in injections for name in injected.whole]:
        raise ConfigError(
            f"the base's values of {some(whole)} are gone, because also_train, or a new head, trains them "
            "in place. Give them adapters with targets= instead, or build the base as a model of its own."
        )
    were_on = [layer.lora_on for layer in layers]
    try:
        for layer in layers:
            layer.lora_on = False
        with with_base_buffers(model):
            yield
    finally:
        for layer, was_on in zip(layers, were_on, strict=True):
            layer.lora_on = was_on
