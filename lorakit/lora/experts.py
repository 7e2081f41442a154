"""Adapters on parameters that don't belong to a standard layer, such as fused experts.

These are PEFT's `target_parameters`. For a weight with E experts, A has the shape (E * rank, inputs) and B
(outputs, rank * E). A plain matrix, such as a router's, counts as one expert.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lorakit.compat.modules import parameter_slots
from lorakit.lora.layers import Adapted, add_factors, kind_of, mix_in, seed_for, shadowed, uniform_factor
from lorakit.parallel import shards
from lorakit.parallel.layer_weights import Factor, base_weight


class AdaptedParameters(Adapted):
    """Runs the layer's own forward on weights to which `scale B A` has been added.

    A layer of experts is recomputed in backward. Otherwise autograd would save the summed weights, which are
    a full copy of the experts on every rank.
    """

    lora_scales: dict[str, float]
    lora_seed: int

    @property
    def peft_base(self) -> str:
        return "base_layer." * len(self.lora_weights)

    def scales(self) -> dict[str, float]:
        return {f".{name}": scale for name, scale in self.lora_scales.items()}

    def initial_value(self, factor: str) -> Tensor:
        shape = self.lora_factors[factor].shape
        if factor.endswith("lora_A"):
            return uniform_factor(shape, torch.Generator().manual_seed(seed_for(self.lora_seed, factor)))
        return torch.zeros(shape, dtype=torch.float32, device="cpu")

    def merged_weight(self, name: str = "weight") -> Tensor:
        factors = dict(shards.full_tensors(self.factors()))
        return self._updated(name, base_weight(self, name).gathered().float(), factors)

    def adapted_forward(self, *args: Any, **kwargs: Any) -> Any:
        # Capture the parameters now. By the time of the recomputation, hooks have swapped the stored ones
        # back.
        parameters = {name: tensor for name, tensor in parameter_slots(self).items() if tensor is not None}

        def updated_weights() -> dict[str, Tensor]:
            return {
                name: self._updated(name, base_weight(self, name).dense(), parameters)
                for name in self.lora_weights
            }

        def run(*args: Any) -> Any:
            with shadowed(self, parameters), shadowed(self, updated_weights()):
                return self.base_forward(*args, **kwargs)

        if torch.compiler.is_compiling():  # A graph can recompute the weights alone.
            with shadowed(self, checkpoint(updated_weights, use_reentrant=False)):
                return self.base_forward(*args, **kwargs)
        has_experts = any(len(base_weight(self, name).shape) == 3 for name in self.lora_weights)
        if has_experts and torch.is_grad_enabled():
            return checkpoint(run, *args, use_reentrant=False)
        return run(*args)

    def _updated(self, name: str, weight: Tensor, factors: Mapping[str, Tensor]) -> Tensor:
        stacked = weight if weight.ndim == 3 else weight[None]
        lora_A, lora_B = (factors[f"{name}_lora_{which}"].to(weight.dtype) for which in "AB")
        right, left = by_expert(lora_A, lora_B, len(stacked))
        if _is_transposed(self, weight.shape):
            left, right = right.mT, left.mT
        with torch.autocast("cpu" if weight.is_meta else weight.device.type, enabled=False):
            return torch.baddbmm(stacked, left, right, alpha=self.lora_scales[name]).view(weight.shape)


def adapt_parameters(module: nn.Module, settings: Mapping[str, tuple[int, float]], seed: int) -> None:
    """Add adapters to the module in place. `settings` has a rank and a scale for each weight to adapt."""
    names = tuple(name for name in weight_names(module) if name in settings)
    layer = mix_in(module, AdaptedParameters)
    layer.lora_weights, layer.lora_seed = names, seed
    layer.lora_scales = {name: settings[name][1] for name in names}
    factors = {}
    for position, name in enumerate(names, start=1):
        shape = base_weight(layer, name).shape
        outputs, inputs = shape[:0:-1] if _is_transposed(layer, shape) else shape[-2:]
        width = settings[name][0] * (shape[0] if len(shape) == 3 else 1)
        nesting = "base_layer." * (len(names) - position)  # PEFT wraps the layer once for each weight.
        factors[f"{name}_lora_A"] = Factor((width, inputs), "inputs", 1, f"{nesting}lora_A.weight")
        factors[f"{name}_lora_B"] = Factor((outputs, width), "outputs", 0, f"{nesting}lora_B.weight")
    add_factors(layer, factors)


def fused_experts(model: nn.Module) -> list[str]:
    """The names of the weights that hold a matrix for each expert."""
    return [
        f"{path}.{name}".lstrip(".")
        for path, module in model.named_modules()
        if "expert" in f"{path} {type(module).__name__}".lower() and kind_of(module) is None
        for name in weight_names(module)
        if len(base_weight(module, name).shape) == 3
    ]


def weight_names(module: nn.Module) -> list[str]:
    """The names of the module's own weights in order, including quantised ones."""
    packed = [base_weight(module, name) for name in vars(module).get("weight_storage", ())]
    parts = {part for weight in packed for part in weight.names}
    plain = [name for name, _ in module.named_parameters(recurse=False) if name not in parts]
    return [weight.name for weight in packed] + plain


def by_expert(lora_A: Tensor, lora_B: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """A as (experts, rank, inputs), and B as (experts, outputs, rank)."""
    return lora_A.unflatten(0, (experts, -1)), lora_B.unflatten(1, (-1, experts)).permute(2, 0, 1)


def _is_transposed(layer: nn.Module, shape: tuple[int, ...]) -> bool:
    """Whether the weight is (experts, inputs, outputs). transformers sets this flag, and PEFT reads it."""
    return len(shape) == 3 and bool(getattr(layer, "is_transposed", False))
