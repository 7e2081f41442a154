"""Which dtype a model stores and computes in."""

from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import Tensor, nn

from lorakit.checks import require_choice
from lorakit.parallel import process
from lorakit.parallel.forward_parameters import forget_casts, forward_parameters, modules_reading

#: The dtype of the frozen weights. Trainable ones are always fp32.
FROZEN_DTYPE = {
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "bf16-mixed": torch.float32,
}
PRECISIONS = ("auto", *FROZEN_DTYPE)


def resolve_precision(precision: str, *, pretrained: bool) -> str:
    require_choice("precision", precision, PRECISIONS)
    if precision != "auto":
        return precision
    on_gpu = process.device().type == "cuda"
    return "bf16" if pretrained and on_gpu and torch.cuda.is_bf16_supported(False) else "fp32"


def set_precision(model: nn.Module, precision: str) -> None:
    dtype = FROZEN_DTYPE[precision]
    for parameter in model.parameters():
        if parameter.is_floating_point():
            parameter.data = parameter.data.to(torch.float32 if parameter.requires_grad else dtype)
    forget_casts(model)
    if precision == "bf16-mixed":
        # transformers reads the signature of `forward`.
        model.forward = update_wrapper(partial(_autocast, model.forward), model.forward)  # type: ignore[method-assign]
    elif dtype != torch.float32:
        for module in modules_reading(model, lambda parameter: parameter.requires_grad, factors=False):
            forward_parameters(module).dtype = dtype
        for module in model.modules():
            if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d):
                # Its weights must match its fp32 statistics.
                forward_parameters(module).dtype = torch.float32
        # A float input, or a sum with an fp32 buffer, would otherwise meet a narrower weight.
        for module in modules_reading(model, Tensor.is_floating_point):
            module.register_forward_pre_hook(partial(_cast_inputs, dtype), prepend=True)


def _autocast(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with torch.autocast(process.device().type, torch.bfloat16):
        return forward(*args, **kwargs)


def _cast_inputs(dtype: torch.dtype, module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(x.to(dtype) if isinstance(x, Tensor) and x.is_floating_point() else x for x in args)
