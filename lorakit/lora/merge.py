"""Fold adapters into the weights beneath them."""

from collections import Counter
from typing import TypeVar

from torch import nn

from lorakit.errors import ConfigError
from lorakit.lora.adapted import remove_adapter
from lorakit.lora.inject import injection
from lorakit.lora.layers import adapted_layers
from lorakit.parallel import shards
from lorakit.parallel.layer_weights import base_weight
from lorakit.parallel.model_tensors import reshard
from lorakit.parallel.state import is_distributed

Model = TypeVar("Model", bound=nn.Module)


def merge(model: Model) -> Model:
    """Add each adapter into its layer's weight, in place, and return the model. Its outputs stay the same.

    An ordinary model loses its adapters. A parallelized one keeps them, reset to add nothing, because
    its layout is fixed. A tied weight gets its own copy first, so its other user doesn't change.
    """
    layers = adapted_layers(model)
    if not layers:
        raise ConfigError("this model has no adapters to merge. Call lk.inject or lk.load_adapter first.")
    reshard(model)
    uses: Counter[object] = Counter(
        parameter for _, parameter in model.named_parameters(remove_duplicate=False)
    )
    tied = [name for name, layer in layers.items() if uses[layer.weight] > 1]
    distributed = is_distributed(model)
    if tied and distributed:
        raise ConfigError(
            f"{tied[0]} shares its weight, and a parallelized model can't be untied. "
            "Save the adapter, load it into an unsharded model and merge there."
        )
    for name, layer in layers.items():
        if name in tied:
            layer.weight = nn.Parameter(base_weight(layer).dense().detach().clone(), requires_grad=False)
        base_weight(layer).load(model, layer.merged_weight())
        if distributed:
            for factor, parameter in layer.factors().items():
                shards.fill(parameter, layer.first_value(factor))
        else:
            remove_adapter(layer)
    injected = injection(model)
    config = getattr(model, "config", None)
    if (tied or (injected and injected.untied)) and hasattr(config, "tie_word_embeddings"):
        config.tie_word_embeddings = False  # type: ignore[union-attr]
    if not distributed:
        vars(model).pop("_lorakit_injection", None)
    return model
