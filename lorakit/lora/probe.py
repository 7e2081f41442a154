"""Whether a subclass of a linear, embedding or convolution layer uses its weight as the plain layer does.

Only then is adding `B A x` to its output the same as adding `B A` to its weight.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from lorakit.compat.modules import buffer_slots, convolve_as, parameter_slots
from lorakit.lora.adapted import shadowed
from lorakit.parallel.layer_weights import base_weight

_PLAIN = ("torch.nn.modules.", "transformers.pytorch_utils", "lorakit.")


def uses_weight_plainly(layer: Any) -> bool:
    """A layer with a forward of its own is tried on made-up weights and input, on the CPU."""
    if getattr(layer, "max_norm", None) is not None:
        return False
    kinds = [kind for kind in type(layer).__mro__ if "forward" in vars(kind)]
    own = [kind for kind in kinds if not kind.__module__.startswith(_PLAIN)]
    if not own:
        return True
    with torch.random.fork_rng(devices=[]), torch.no_grad(), torch.device("cpu"):
        torch.default_generator.manual_seed(0)
        try:
            found, expected = _change_of_output(layer, own[0].forward)  # type: ignore[attr-defined]
        except Exception:  # It takes other input than the plain layer does.
            return False
    return found.shape == expected.shape and bool((found - expected).norm() <= 1e-2 * expected.norm())


def _change_of_output(layer: Any, forward: Any) -> tuple[Tensor, Tensor]:
    """What a weight adds to the output of this layer, and what it adds to that of a plain one."""
    rows, *columns = shape = base_weight(layer).shape
    weight = torch.outer(torch.randn(rows), torch.randn(math.prod(columns))).view(shape)
    if isinstance(layer, nn.Embedding):
        x = torch.arange(rows)[None, -4:]
        expected = weight[x] * _on_cpu(torch.as_tensor(getattr(layer, "embed_scale", 1)))
    elif len(shape) > 2:
        x = torch.randn(2, columns[0], *(d * k + 8 for d, k in zip(layer.dilation, columns[1:], strict=True)))
        with shadowed(layer, {"bias": None}):
            expected = convolve_as(layer, x, weight)
    else:
        matrix = weight if base_weight(layer).transposed else weight.T
        x = torch.randn(4, len(matrix))
        expected = x @ matrix
    parameters = {name: torch.rand(p.shape) for name, p in parameter_slots(layer).items() if p is not None}
    buffers = {name: _on_cpu(buffer) for name, buffer in buffer_slots(layer).items() if buffer is not None}

    def output(weight: Tensor) -> Tensor:
        with shadowed(layer, parameters | buffers | {"weight": weight, "training": False}):
            result = forward(layer, x)
        return result[0] if isinstance(result, tuple) and len(result) == 2 else result

    return output(weight) - output(torch.zeros(shape)), expected


def _on_cpu(tensor: Tensor) -> Tensor:
    if tensor.is_meta:
        return torch.ones(tensor.shape, dtype=torch.float32 if tensor.is_floating_point() else tensor.dtype)
    return tensor.to("cpu", torch.float32 if tensor.is_floating_point() else tensor.dtype, copy=True)
