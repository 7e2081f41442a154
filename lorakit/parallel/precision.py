"""Which dtype a model stores and computes in."""

from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import Tensor, nn

from lorakit.checks import require_choice
from lorakit.compat.transformers_models import kept_in_fp32
from lorakit.parallel import process
from lorakit.parallel.forward_parameters import cast_dtype, forget_casts, forward_parameters, modules_reading
from lorakit.parallel.layer_weights import adapter_factors

#: The dtype of the frozen weights. Trainable ones are always fp32.
FROZEN_DTYPE = {
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "bf16-mixed": torch.float32,
}
PRECISIONS = ("auto", *FROZEN_DTYPE)
_AUTOCAST_LAYERS = (
    *(nn.Linear, nn.MultiheadAttention, nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)


def resolve_precision(precision: str, *, pretrained: bool) -> str:
    require_choice("precision", precision, PRECISIONS)
    if precision != "auto":
        return precision
    on_gpu = process.device().type == "cuda"
    return "bf16" if pretrained and on_gpu and torch.cuda.is_bf16_supported(False) else "fp32"


def set_precision(model: nn.Module, precision: str) -> None:
    dtype = FROZEN_DTYPE[precision]
    kept = kept_in_fp32(model, dtype)
    for parameter in model.parameters():
        if parameter.is_floating_point():
            is_wide = parameter.requires_grad or parameter in kept
            parameter.data = parameter.data.to(torch.float32 if is_wide else dtype)
    forget_casts(model)
    if precision == "bf16-mixed":
        # transformers reads the signature of `forward`.
        autocast = partial(_autocast, process.device().type, model.forward)
        model.forward = update_wrapper(autocast, model.forward)  # type: ignore[method-assign]
    elif dtype != torch.float32:
        for module in modules_reading(model, lambda p: p.requires_grad and p not in kept, factors=False):
            forward_parameters(module).dtype = dtype
        for module in model.modules():
            if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d):
                # Its weights must match its fp32 statistics.
                forward_parameters(module).dtype = torch.float32
        # A float input, or a sum with an fp32 buffer, would otherwise meet a narrower weight.
        # Where some layers stay fp32, their sums may not fit the narrow dtype until a norm has scaled them.
        narrow = {p for p in model.parameters() if p.is_floating_point() and (p.ndim > 1 or not kept)} - kept
        for module in modules_reading(model, narrow.__contains__, factors=not kept):
            module.register_forward_pre_hook(partial(_cast_inputs, dtype), prepend=True)


def compute_dtypes(model: nn.Module, precision: str | None) -> dict[Tensor, torch.dtype]:
    """After `set_precision`: the fp32 weight matrices that are only ever used in a narrower dtype."""
    uses: dict[Tensor, set[torch.dtype | None]] = {}
    for module in model.modules():
        dtype = cast_dtype(module)
        if precision == "bf16-mixed" and (isinstance(module, _AUTOCAST_LAYERS) or hasattr(module, "nf")):
            dtype = torch.bfloat16  # GPT-2's Conv1D is known by its `nf`.
        for name, weight in module.named_parameters(recurse=False):
            if weight.ndim > 1 and weight.dtype == torch.float32 and name not in adapter_factors(module):
                uses.setdefault(weight, set()).add(None if dtype == torch.float32 else dtype)
    kept = kept_in_fp32(model, torch.bfloat16)
    return {w: dtype for w, (dtype, *others) in uses.items() if dtype and not others and w not in kept}


def _autocast(device: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with torch.autocast(device, torch.bfloat16):
        return forward(*args, **kwargs)


def _cast_inputs(dtype: torch.dtype, module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(x.to(dtype) if isinstance(x, Tensor) and x.is_floating_point() else x for x in args)
