"""A batch as one row with no padding, whose examples are attended to one by one."""

from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from lorakit.compat.transformers_models import attention_name, set_attention_name
from lorakit.compat.versions import require_fit
from lorakit.tasks.task import IGNORE

ATTENTION = "lorakit_packed"

#: Models whose tokens meet only in plain causal attention. The tests hold each to its padded answer.
PACKABLE = ("gemma", "gemma3_text", "gpt2", "granite", "llama", "mistral", "olmo2", "phi3", "qwen2", "qwen3")


def enable_packing(model: Any) -> None:
    """Let the model take packed batches, if that is safe. Its other calls go to SDPA as before."""
    from transformers import AttentionInterface, AttentionMaskInterface

    config = model.config
    is_stock = any(kind.__module__.startswith("transformers.models.") for kind in type(model).__mro__)
    is_causal = getattr(config, "is_causal", True) and not getattr(
        config, "use_bidirectional_attention", False
    )
    if is_stock and is_causal and config.model_type in PACKABLE and attention_name(config) == "sdpa":
        AttentionInterface.register(ATTENTION, _attention)
        AttentionMaskInterface.register(ATTENTION, AttentionMaskInterface()["sdpa"])
        set_attention_name(config, ATTENTION)


def takes_packed(model: Any) -> bool:
    return attention_name(model.config) == ATTENTION


def pack(batch: dict[str, Tensor]) -> tuple[dict[str, Any], Tensor]:
    """A right-padded batch as a model's packed arguments, and labels for the logits that it returns."""
    lengths, order = batch["attention_mask"].sum(1).sort(stable=True)
    real = batch["attention_mask"][order].bool()
    next_labels = torch.nn.functional.pad(batch["labels"][order, 1:], (0, 1), value=IGNORE)[real]
    labelled = (next_labels != IGNORE).nonzero()[:, 0]
    if not len(labelled):  # the head still runs, since other ranks wait for it
        labelled = labelled.new_zeros(1)
    arguments = {
        "input_ids": batch["input_ids"][order][real][None],
        "position_ids": (real.cumsum(1) - 1)[real][None],
        # transformers takes a 4-D mask as ready-made, and so builds none of (tokens, tokens).
        "attention_mask": real.new_ones(1, 1, 1, 1),
        "logits_to_keep": labelled,
        # An argument and not state, so that a recomputed block sees it again.
        "packed_lengths": tuple(lengths.tolist()),
    }
    return arguments, next_labels[labelled]


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    lengths = options.get("packed_lengths")
    if lengths is None:
        from transformers import AttentionInterface

        # If a model dropped the lengths on the way here, every token would see every other.
        is_packed = attention_mask is not None and attention_mask.shape[-1] == 1 < key.shape[2]
        require_fit(not is_packed, "packing", "transformers")
        return AttentionInterface()["sdpa"](module, query, key, value, attention_mask, **options)
    # Examples of one length go together, which spares short ones a call each.
    runs = [(length, len(list(run))) for length, run in groupby(lengths)]
    sizes = [length * count for length, count in runs]
    # A CPU's low-precision attention is slower than its fp32.
    dtype = torch.float32 if query.is_cpu else value.dtype
    splits = [states.squeeze(0).transpose(0, 1).to(dtype).split(sizes) for states in (query, key, value)]
    outputs = []
    with torch.autocast(query.device.type, enabled=False):
        for (length, count), *parts in zip(runs, *splits, strict=True):
            states = [part.unflatten(0, (count, length)).transpose(1, 2) for part in parts]
            outputs.append(_attend(*states, options=options).transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs)[None].to(value.dtype), None


def _attend(query: Tensor, key: Tensor, value: Tensor, *, options: dict[str, Any]) -> Tensor:
    length, window, mask = query.shape[2], options.get("sliding_window"), None
    if window is not None and window < length:
        mask = query.new_ones(length, length, dtype=torch.bool).tril().triu(1 - window)
    groups = query.shape[1] // key.shape[1]
    # On a GPU only flash attention shares heads itself; without it torch would hold (tokens, tokens) scores.
    if groups > 1 and not query.is_cpu and (mask is not None or query.dtype == torch.float32):
        key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
    return scaled_dot_product_attention(
        query,
        key,
        value,
        attn_mask=mask,
        dropout_p=options.get("dropout", 0.0),
        is_causal=mask is None,
        scale=options.get("scaling"),
        enable_gqa=query.shape[1] != key.shape[1],
    )
