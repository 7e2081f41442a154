"""Temporary copies of a model's linear weights, which make many forwards without gradients faster.

A copy is decoded from 4 bits and has its adapter added, so a layer needs one matmul, and the model's own
weights keep their bits. The plain twin is the layer's own forward.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from lorakit.compat import onednn
from lorakit.kernels.inference import device_of
from lorakit.lora.layers import Adapted, LowRank, shadowed
from lorakit.lora.merge import lost_in_rounding
from lorakit.parallel.fsdp import free_bytes_of_all, staying_gathered
from lorakit.parallel.layer_weights import base_weight, dense_class
from lorakit.parallel.state import parallel_state

Product = Callable[[Tensor], Tensor]
#: The share of its update that a layer's copy may lose in rounding, and the rows that this is measured on.
_MAX_LOST, _MEASURED_ROWS = 0.01, 64
#: A CPU's copy is laid out for this many tokens in a forward, and serves any other number too.
_USUAL_ROWS = 32


@contextmanager
def weight_copies(model: nn.Module) -> Iterator[None]:
    """Inside the block the layers use copies, unless memory is short. Call it on every rank."""
    is_wide = not any(each.is_floating_point() and each.itemsize == 2 for each in model.parameters())
    # For a few tokens, a CPU spends half of a plain matmul on rearranging the weight.
    can_pack = is_wide and device_of(model).type == "cpu" and onednn.has_onednn()
    copyable = list(filter(_can_copy, model.modules()))
    packed = {each for each in copyable if can_pack and _elements(each) >= onednn.SMALLEST_WEIGHT}
    layers = [each for each in copyable if each in packed or _has_extra_work(each)]
    size = (4 if is_wide else 2) * sum(map(_elements, layers))
    with ExitStack() as stack:
        if stack.enter_context(staying_gathered(model)) and _fits(model, size):
            for layer in layers:
                replaced = {"forward": partial(_forward_with_new_copy, layer, layer in packed)}
                if isinstance(layer, Adapted):
                    replaced["base_forward"] = partial(Adapted.base_forward, layer)
                stack.enter_context(shadowed(layer, replaced))
        yield


def _can_copy(layer: nn.Module) -> bool:
    kind = dense_class(layer.base_class if isinstance(layer, Adapted) else type(layer))
    if not (kind is nn.Linear or kind.__name__ == "Conv1D") or "forward" in vars(layer):
        return False
    # If a tensor group splits DoRA's inputs, its ranks would have to agree on whether they merge.
    is_mergeable = isinstance(layer, LowRank) and not (layer.is_dora and layer.lora_all_reduce)
    return is_mergeable or not _is_adapted(layer)


def _elements(layer: nn.Module) -> int:
    return math.prod(base_weight(layer).shape)


def _is_adapted(layer: nn.Module) -> bool:
    return isinstance(layer, Adapted) and layer.lora_on


def _has_extra_work(layer: nn.Module) -> bool:
    return _is_adapted(layer) or base_weight(layer).names != ("weight",)


def _fits(model: nn.Module, size: int) -> bool:
    """Most of the free memory is left for keys and values. All ranks get the same answer."""
    tensor_ranks = state.layout.sizes()[2] if (state := parallel_state(model)) else 1
    return 3 * size / tensor_ranks < free_bytes_of_all(model)


def _forward_with_new_copy(layer: Any, is_packed: bool, x: Tensor) -> Tensor:
    """Only inside a forward are a layer's parameters this rank's plain tensors, so the copy is made here."""
    device, weight = x.device.type, base_weight(layer)
    dense = weight.dense()
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else dense.dtype
    merged = matrix = dense.T if weight.transposed else dense
    if _is_adapted(layer):
        with torch.autocast(device, enabled=False):
            merged = layer.updated(dense, layer.lora_A, layer.lora_B)
        if layer.lora_magnitude is not None:
            merged *= layer.lora_magnitude.view(-1, 1) / merged.norm(dim=1, keepdim=True)
    sample = (matrix[:_MEASURED_ROWS], merged[:_MEASURED_ROWS], dtype)
    if dtype.itemsize < 4 and merged is not matrix and lost_in_rounding([sample]) > _MAX_LOST:
        # The adapter stays apart, and 4 bits are still decoded only once.
        vars(layer).update(forward=layer.adapted_forward, base_forward=_product(layer, matrix))
    elif is_packed and dtype == torch.float32:
        vars(layer)["forward"] = _packed_product(layer, merged)
    else:
        vars(layer)["forward"] = _product(layer, merged.to(dtype))
    return layer.forward(x)


def _product(layer: Any, matrix: Tensor) -> Product:
    return lambda x: functional.linear(x, matrix, layer.bias)


def _packed_product(layer: Any, matrix: Tensor) -> Product:
    linear = onednn.linear_with_packed_weight(matrix, _USUAL_ROWS)
    return lambda x: linear(x, layer.bias)
