"""Cutting a saved adapter to a lower rank, with no model at hand."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from lorakit.lora.experts import by_expert
from lorakit.lora.names import bare_path
from lorakit.lora.peft_config import lora_of
from lorakit.lora.peft_format import AdapterFormat


class Update(NamedTuple):
    """`scale B A` for each expert. A plain layer is one expert; a convolution's kernel is flattened."""

    #: (experts, rank, inputs) and (experts, outputs, rank)
    A: Tensor
    B: Tensor
    scale: float

    def svd(self) -> tuple[Tensor, Tensor, Tensor]:
        """U, S and V^T in fp64. Only rank-by-rank matrices are decomposed, and no product is made whole."""
        (left, left_core), (right, right_core) = (torch.linalg.qr(m.double()) for m in (self.B, self.A.mT))
        u, s, vt = torch.linalg.svd(self.scale * left_core @ right_core.mT, full_matrices=False)
        return left @ u, s, vt @ right.mT


def with_rank(
    form: AdapterFormat, tensors: Mapping[str, Tensor], rank: int, *, keep_shapes: bool = False
) -> tuple[AdapterFormat, dict[str, Tensor]]:
    """The adapter with each update cut to its `rank` largest singular values, which is the nearest there is.

    With `keep_shapes` the factors are padded with zeros, so they fit the model that they came from.
    """
    config = form.config | {
        "r": min(rank, form.config["r"]),
        "rank_pattern": {pattern: min(rank, own) for pattern, own in form.config["rank_pattern"].items()},
    }
    cut = form if keep_shapes else replace(form, config=config)
    lora, result = lora_of(cut.config), dict(tensors)
    for stem, update in _updates_by_stem(form, tensors).items():
        name, old_A, old_B = bare_path(stem[:-1]), tensors[f"{stem}lora_A"], tensors[f"{stem}lora_B"]
        if update.A.shape[1] <= rank:
            continue
        u, s, vt = update.svd()
        # The new scale differs with the new rank, and each factor takes half of what is left.
        roots = (s[:, :rank] / (lora.scale_for(name) or 1)).sqrt()
        spare = lora.rank_for(name) - roots.shape[1]
        lora_A = functional.pad(roots[..., None] * vt[:, :rank], (0, 0, 0, spare))
        lora_B = functional.pad(u[..., :rank] * roots[:, None], (0, spare))
        result[f"{stem}lora_A"] = lora_A.reshape(-1, *old_A.shape[1:]).to(old_A.dtype)
        result[f"{stem}lora_B"] = (
            lora_B.permute(1, 2, 0).reshape(len(old_B), -1, *old_B.shape[2:]).to(old_B.dtype)
        )
    return cut, result


def _updates_by_stem(form: AdapterFormat, tensors: Mapping[str, Tensor]) -> dict[str, Update]:
    """A stem is what comes before `lora_A`: a layer's name and a dot, or a parameter's and an underscore."""
    lora, updates = lora_of(form.config), {}
    for stem in (name.removesuffix("lora_A") for name in form.keys if name.endswith("lora_A")):
        name, lora_A, lora_B = bare_path(stem[:-1]), tensors[f"{stem}lora_A"], tensors[f"{stem}lora_B"]
        experts = len(lora_A) // lora.rank_for(name)
        updates[stem] = Update(
            *by_expert(lora_A.flatten(1), lora_B.flatten(1), experts), lora.scale_for(name)
        )
    return updates
