"""From a model on meta to the workload of a step, and from that to what fits."""

from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from lorakit.errors import ConfigError
from lorakit.parallel.blocks import find_blocks
from lorakit.parallel.layout import Layout
from lorakit.parallel.precision import set_precision
from lorakit.parallel.tensor import TensorStyle, plan_layers
from lorakit.planning.costs import Costs, Workload
from lorakit.planning.trace import ForwardTrace, trace

_LENGTH = 2048


def workload(
    model: nn.Module,
    layout: Layout,
    *,
    precision: str,
    example: Any = None,
    length: int | None = None,
    own_loss: bool = False,
    **settings: Any,
) -> tuple[Workload, str]:
    """Return the workload and a note about its activations. `settings` are the workload's other fields."""
    if hasattr(getattr(model, "config", None), "use_cache"):
        model.config.use_cache = False  # type: ignore[union-attr, assignment]
    # Autocast ignores meta tensors, so the trace imitates it.
    set_precision(model.train(), "fp32" if precision == "bf16-mixed" else precision)
    blocks, tensor = find_blocks(model, layout.blocks), layout.sizes(layout.ranks)[2]
    styles = plan_layers(model, layout.tensor_plan, tensor) if tensor > 1 else tensor_styles(model, layout, 1)
    traced, remark = _trace(model, blocks, styles, example, length, precision, own_loss)
    return Workload(model, blocks, styles, traced, precision=precision, **settings), remark


def largest_micro_batch(work: Workload, layout: Layout, room: float) -> int | None:
    """Return the largest micro-batch size that fits in `room` bytes, or None if one example doesn't fit."""
    sizes = range(1, Costs(work, layout).rows + 1)

    def peak(size: int) -> int:
        return Costs(replace(work, micro_batch_size=size), layout).peak()

    # Try the whole batch separately, since accumulating over micro-batches takes extra memory.
    return sizes[-1] if peak(sizes[-1]) <= room else bisect_right(sizes[:-1], room, key=peak) or None


def tensor_styles(model: nn.Module, layout: Layout, tensor: int) -> dict[nn.Module, TensorStyle]:
    """Return the style of each split layer, or {} if the model can't be split over `tensor` ranks."""
    try:
        return plan_layers(model, layout.tensor_plan, tensor)
    except ConfigError:
        return {}


def _trace(
    model: nn.Module,
    blocks: list[nn.Module],
    styles: Mapping[nn.Module, TensorStyle],
    example: Any,
    length: int | None,
    precision: str,
    own_loss: bool,
) -> tuple[ForwardTrace | None, str]:
    """Return the trace, or None if the model can't be traced, and a note for the user."""
    left_out = "Warning: activations are left out, in memory and in traffic"
    given, what = example is not None, "the example given"
    if not given:
        if getattr(model, "main_input_name", None) != "input_ids":
            return None, f"{left_out}. Pass example=, the model's input for a batch of one."
        config: Any = model.config
        length = length or min(_LENGTH, getattr(config, "max_position_embeddings", None) or _LENGTH)
        tokens, what = torch.zeros(1, length, dtype=torch.long), f"examples of {length:,} tokens"
        example = {"input_ids": tokens} | ({"decoder_input_ids": tokens} if config.is_encoder_decoder else {})
    writes_text = hasattr(model, "generate") and hasattr(model, "get_output_embeddings")
    is_decoder = writes_text and not (given or own_loss or config.is_encoder_decoder)
    try:
        traced = trace(model, blocks, styles, example, precision=precision, as_decoder=is_decoder)
    except Exception as error:
        reason = (str(error).strip().splitlines() or [type(error).__name__])[0].rstrip(".")
        if given:
            raise ConfigError(
                f"the model can't run example= on meta tensors: {reason}. Check its shape, or leave it out."
            ) from error
        return None, f"{left_out}, because this model can't run without values ({reason:.100})."
    return traced, f"Activations and scratch are estimates, for {what} and fused attention."
