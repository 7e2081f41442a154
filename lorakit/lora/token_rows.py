"""Training only some tokens' rows of an embedding or a head, while the other rows stay frozen.

This is PEFT's `trainable_token_indices`. A small parameter, `lora_tokens`, replaces those rows.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lorakit.errors import ConfigError
from lorakit.lora.layers import Adapted, add_factors, mix_in, shadowed
from lorakit.parallel import shards
from lorakit.parallel.layer_weights import Factor, base_weight
from lorakit.parallel.model_tensors import parameter_owners


def token_layers(model: nn.Module, rows: Mapping[str, Sequence[int]]) -> dict[nn.Module, tuple[int, ...]]:
    """The token ids to train in each layer that `rows` names, and in the layers tied to those."""
    owners = parameter_owners(model) if rows else {}
    layers = {model.get_submodule(path): tuple(ids) for path, ids in rows.items()}
    for path, ids in rows.items():
        layer = model.get_submodule(path)
        if not isinstance(layer, nn.Embedding | nn.Linear) or base_weight(layer).names != ("weight",):
            raise ConfigError(f"tokens' rows can't train in {path}: it isn't a plain embedding or head.")
        if not all(0 <= token < len(layer.weight) for token in ids):
            raise ConfigError(
                f"the adapter has a row for token {max(ids)}, but {path} has {len(layer.weight)} rows. "
                "Grow it first, with the same lk.Pretrained(..., add_tokens=) or resize_token_embeddings."
            )
        for twin, _ in owners[layer.weight]:
            layers.setdefault(twin, tuple(ids))
    return layers


def adapt_rows(layers: Mapping[nn.Module, tuple[int, ...]]) -> None:
    """Add `lora_tokens` to each layer. Layers with the same weight and tokens share that parameter."""
    made: dict[Any, Tensor] = {}
    for module, ids in layers.items():
        is_embedding = isinstance(module, nn.Embedding)
        layer = mix_in(module, EmbeddingRows if is_embedding else HeadRows)
        vocabulary, width = base_weight(layer).shape
        layer.lora_token_ids, layer.lora_span = ids, range(vocabulary)
        key = "token_adapter.trainable_tokens_delta"
        factor = Factor((len(ids), width), "outputs" if is_embedding else "inputs", 1, key)
        add_factors(layer, {"lora_tokens": factor})
        layer.lora_tokens = made.setdefault((id(layer.weight), ids), layer.lora_tokens)


class RowLookup(NamedTuple):
    """Maps between the tokens that this rank holds and the rows of `lora_tokens`."""

    #: Each token's row, or -1 if it has none.
    row_of: Tensor
    #: The tokens that have a row, and those rows.
    tokens: Tensor
    rows: Tensor


class AdaptedRows(Adapted):
    """Runs the layer on its own weight and again on `lora_tokens`, which avoids copying the weight."""

    lora_tokens: Tensor
    lora_token_ids: tuple[int, ...]
    #: The token ids that this rank holds: all of them, unless tensor parallelism splits the vocabulary.
    lora_span: range

    @property
    def peft_base(self) -> str:
        return "token_adapter.base_layer."

    def initial_value(self, factor: str) -> Tensor:
        return base_weight(self).gathered()[list(self.lora_token_ids)].float()

    def merged_weight(self, name: str = "weight") -> Tensor:
        weight = base_weight(self).gathered().float()
        weight[list(self.lora_token_ids)] = shards.full_tensor(self.lora_tokens)
        return weight

    def lookup(self, device: torch.device) -> RowLookup:
        return _lookup(self.lora_token_ids, self.lora_span, device)


class EmbeddingRows(AdaptedRows):
    def split_inputs(self, columns: slice, width: int, all_reduce: Callable[[Tensor], Tensor]) -> None:
        self.lora_span = range(columns.start, columns.stop)

    def adapted_forward(self, input: Tensor) -> Tensor:
        output, rows = self.base_forward(input), self.lookup(input.device).row_of[input]
        table = self.lora_tokens.to(base_weight(self).dense().dtype)
        with shadowed(self, {"weight": table, "padding_idx": None}):
            return torch.where(rows[..., None] >= 0, self.base_forward(rows.clamp(min=0)), output)


class HeadRows(AdaptedRows):
    def split_outputs(self, columns: slice) -> None:
        self.lora_span = range(columns.start, columns.stop)

    def adapted_forward(self, input: Tensor) -> Tensor:
        _, tokens, rows = self.lookup(input.device)
        output, bias = self.base_forward(input), getattr(self, "bias", None)
        weight = self.lora_tokens[rows].to(base_weight(self).dense().dtype)
        with shadowed(self, {"weight": weight, "bias": None if bias is None else bias[tokens]}):
            return output.index_copy_(-1, tokens, self.base_forward(input))


@functools.lru_cache(maxsize=16)
def _lookup(ids: tuple[int, ...], span: range, device: torch.device) -> RowLookup:
    with torch.inference_mode(False), torch.device("cpu"):  # Training may reuse what an evaluation cached.
        rows = torch.tensor([row for row, token in enumerate(ids) if token in span], dtype=torch.long)
        tokens = torch.tensor(ids)[rows] - span.start
        table = torch.full((len(span),), -1).index_copy(0, tokens, rows)
        return RowLookup(table.to(device), tokens.to(device), rows.to(device))
