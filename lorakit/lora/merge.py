"""Fold adapters into the weights beneath them."""

from collections import Counter
from typing import TypeVar

from torch import Tensor, nn

from lorakit.errors import ConfigError
from lorakit.lora.inject import injection
from lorakit.lora.layers import FACTORS, Adapted, adapted_layers
from lorakit.parallel import shards
from lorakit.parallel.state import is_distributed, reshard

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
    uses: Counter[Tensor] = Counter(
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
            layer.weight = nn.Parameter(layer.weight.detach().clone(), requires_grad=False)
        shards.fill(layer.weight, _merged_weight(layer))
        if distributed:
            for factor, parameter in _factors(layer).items():
                shards.fill(parameter, layer.first_value(factor))
        else:
            _remove_adapter(layer)
    record = injection(model)
    if (tied or (record and record.untied)) and hasattr(
        getattr(model, "config", None), "tie_word_embeddings"
    ):
        model.config.tie_word_embeddings = False  # type: ignore[union-attr, assignment]
    if not distributed:
        vars(model).pop("_lorakit_injection", None)
    return model


def _factors(layer: Adapted) -> dict[str, Tensor]:
    return {name: parameter for name, parameter in layer.named_parameters() if name in FACTORS}


def _merged_weight(layer: Adapted) -> Tensor:
    whole = dict(shards.wholes({"weight": layer.weight, **_factors(layer)}))
    matrix = layer.updated(whole["weight"], whole["lora_A"], whole["lora_B"])
    if "lora_magnitude" in whole:
        matrix *= whole["lora_magnitude"].view(-1, 1) / matrix.norm(dim=1, keepdim=True)
    return matrix.T if layer.transposed else matrix.view(layer.weight.shape)


def _remove_adapter(layer: Adapted) -> None:
    for name in (*FACTORS, "lora_dropout", "lora_scale", "lora_seed"):
        delattr(layer, name)
    layer.__class__ = layer.base_class  # type: ignore[assignment]
