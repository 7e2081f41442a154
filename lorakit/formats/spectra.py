"""The singular values of adapters' updates: measure them, and truncate a saved adapter to a lower rank."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from lorakit.formats.peft_format import AdapterFormat, lora_of
from lorakit.lora.experts import by_expert
from lorakit.lora.layers import adapted_layers
from lorakit.parallel import shards
from lorakit.parallel.layer_weights import base_weight
from lorakit.parallel.model_tensors import bare_name, bare_path, reshard


class Update(NamedTuple):
    """The update `scale B A` of each expert. A plain layer counts as one, and kernels are flattened."""

    #: (experts, rank, inputs) and (experts, outputs, rank)
    A: Tensor
    B: Tensor
    scale: float

    def svd(self) -> tuple[Tensor, Tensor, Tensor]:
        """U, S and V^T in fp64. Two QR decompositions avoid forming the full product B A."""
        (left, left_core), (right, right_core) = (torch.linalg.qr(m.double()) for m in (self.B, self.A.mT))
        u, s, vt = torch.linalg.svd(self.scale * left_core @ right_core.mT, full_matrices=False)
        return left @ u, s, vt @ right.mT


class Spectrum(NamedTuple):
    """An update's singular values, largest first, and the Frobenius norm of its base weight."""

    values: list[float]
    base_norm: float


@torch.no_grad()
def spectra(model: nn.Module) -> dict[str, Spectrum]:
    """Each adapted layer's spectrum. Experts are combined by root sum of squares. Call it on every rank."""
    reshard(model)
    found = {}
    for path, layer in adapted_layers(model).items():
        factors = dict(shards.full_tensors(layer.factors()))
        for suffix, scale in layer.scales().items():
            name = suffix.removeprefix(".")
            weight, prefix = base_weight(layer, name or "weight"), f"{name}_" if name else ""
            experts = weight.shape[0] if name and len(weight.shape) == 3 else 1
            lora_A, lora_B = (factors[f"{prefix}lora_{which}"].flatten(1) for which in "AB")
            is_finite = lora_A.isfinite().all() and lora_B.isfinite().all()
            update = Update(*by_expert(lora_A, lora_B, experts), scale)
            values = update.svd()[1].norm(dim=0).tolist() if is_finite else [math.nan]
            base_norm = torch.linalg.vector_norm(weight.gathered().flatten(1).float().norm(dim=1).double())
            found[bare_name(path) + suffix] = Spectrum(values, base_norm.item())
    return found


def with_rank(
    form: AdapterFormat, tensors: Mapping[str, Tensor], rank: int, *, keep_shapes: bool = False
) -> tuple[AdapterFormat, dict[str, Tensor]]:
    """The closest adapter of a lower rank: each update keeps its `rank` largest singular values.

    With `keep_shapes`, the factors are padded with zeros so that they still fit the original model.
    """
    config = form.config | {
        "r": min(rank, form.config["r"]),
        "rank_pattern": {pattern: min(rank, own) for pattern, own in form.config["rank_pattern"].items()},
    }
    new_form = form if keep_shapes else replace(form, config=config)
    lora, result = lora_of(new_form.config), dict(tensors)
    for stem, update in _updates_by_stem(form, tensors).items():
        name, old_A, old_B = bare_path(stem[:-1]), tensors[f"{stem}lora_A"], tensors[f"{stem}lora_B"]
        if update.A.shape[1] <= rank:
            continue
        u, s, vt = update.svd()
        # The scale depends on the rank. Divide by the new one, and split the rest between the two factors.
        roots = (s[:, :rank] / (lora.scale_for(name) or 1)).sqrt()
        padding = lora.rank_for(name) - roots.shape[1]
        lora_A = functional.pad(roots[..., None] * vt[:, :rank], (0, 0, 0, padding))
        lora_B = functional.pad(u[..., :rank] * roots[:, None], (0, padding))
        result[f"{stem}lora_A"] = lora_A.reshape(-1, *old_A.shape[1:]).to(old_A.dtype)
        lora_B = lora_B.permute(1, 2, 0).reshape(len(old_B), -1, *old_B.shape[2:])
        result[f"{stem}lora_B"] = lora_B.to(old_B.dtype)
    return new_form, result


def _updates_by_stem(form: AdapterFormat, tensors: Mapping[str, Tensor]) -> dict[str, Update]:
    """A stem is what comes before `lora_A`: a layer's name and a dot, or a parameter's and an underscore."""
    lora, updates = lora_of(form.config), {}
    for stem in (name.removesuffix("lora_A") for name in form.keys if name.endswith("lora_A")):
        name, lora_A, lora_B = bare_path(stem[:-1]), tensors[f"{stem}lora_A"], tensors[f"{stem}lora_B"]
        experts = len(lora_A) // lora.rank_for(name)
        factors = by_expert(lora_A.flatten(1), lora_B.flatten(1), experts)
        updates[stem] = Update(*factors, lora.scale_for(name))
    return updates
