"""A long row's MLP, computed a slice of the tokens at a time.

A recomputed block holds all its activations during its backward, and most of them are the MLP's. Here each
slice is recomputed by itself, when backward reaches it. That takes no extra arithmetic if the MLP ends its
block, because the block's own recomputation then stops at the MLP's input.
"""

import math
import operator
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lorakit.kernels.lean_blocks import Loader, known_mlps, saved_once
from lorakit.lora.layers import adapted_layers, shadowed
from lorakit.parallel.blocks import find_blocks
from lorakit.parallel.state import add_fast_path, is_wrapped, state_of, wrap_forward

#: The most tokens in a slice. That many still keep a GPU's matmuls at full speed.
SLICE_TOKENS = 4096


def slice_mlps(model: nn.Module) -> None:
    """Slice the MLPs that have a known form, under recomputation and without gradients."""
    if "sliced MLPs" in state_of(model).fast_paths:
        return
    add_fast_path(model, "sliced MLPs")
    mlps = set(known_mlps(model))
    for block in find_blocks(model):
        for mlp in mlps.intersection(block.modules()):
            wrap_forward(mlp, "fast paths", partial(_forward_in_slices, block, mlp))


def slice_count(tokens: int) -> int:
    return math.ceil(tokens / SLICE_TOKENS)


def _forward_in_slices(
    block: nn.Module, mlp: nn.Module, forward: Callable[..., Tensor], /, x: Tensor
) -> Tensor:
    count = slice_count(math.prod(x.shape[:-1]))
    if count <= 1 or (torch.is_grad_enabled() and not is_wrapped(block, "recompute")):
        return forward(x)
    rows = x.reshape(1, -1, x.shape[-1])
    slices = rows.chunk(count, 1)
    outputs = (
        _recomputed(mlp, forward, rows, slices) if torch.is_grad_enabled() else list(map(forward, slices))
    )
    return torch.cat(outputs, 1).view(*x.shape[:-1], -1)


def _recomputed(
    mlp: nn.Module, forward: Callable[..., Tensor], rows: Tensor, slices: tuple[Tensor, ...]
) -> list[Tensor]:
    # The block saves the whole input before any slice runs, and nothing for the slices themselves.
    load_rows = saved_once(rows)
    switches = {layer: {"lora_on": layer.lora_on} for layer in adapted_layers(mlp).values()}

    def save_input(part: Tensor) -> Loader:
        if not part.numel():  # `checkpoint` saves an empty tensor of its own beside its input.
            return part.detach
        view = (part.shape, part.stride(), part.storage_offset())
        return lambda: load_rows().as_strided(*view)

    def run(part: Tensor) -> Any:
        with ExitStack() as as_in_first_pass:
            for layer, switch in switches.items():
                as_in_first_pass.enter_context(shadowed(layer, switch))
            return forward(part)

    with torch.autograd.graph.saved_tensors_hooks(save_input, operator.call):
        return [checkpoint(run, part, use_reentrant=False) for part in slices]
