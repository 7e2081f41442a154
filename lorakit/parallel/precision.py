"""The dtypes that a model stores its parameters in, and computes in.

Trainable parameters are stored in fp32 and may be DTensors. `ForwardParameters` gives each layer's forward
the plain tensors of the right dtype.
"""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lorakit.checks import require_choice
from lorakit.compat.modules import parameter_slots
from lorakit.compat.tensors import is_dtensor, local_tensor
from lorakit.compat.transformers_internals import kept_in_fp32
from lorakit.parallel import process, shards
from lorakit.parallel.layer_weights import adapter_factors
from lorakit.parallel.state import state_of, update_state, wrap_forward

#: The dtype of the frozen weights under each precision. Trainable weights are always fp32.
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
#: The operations that refuse operands of different dtypes.
_NEEDS_ONE_DTYPE = re.compile(
    r"(__r?)?matmul(__)?|(add|b|badd)?mm|(add)?mv|dot|inner|einsum|tensordot|(bi)?linear|conv(_transpose)?\dd"
    r"|(layer|group|rms)_norm|prelu|lerp|scaled_dot_product_attention"
)


def resolve_precision(precision: str, *, pretrained: bool, scales_loss: bool = False) -> str:
    """`"auto"` means 16 bits for a pretrained model on a GPU, and otherwise fp32.

    A GPU without bf16 gets fp16 only in a loop that `scales_loss`, since small gradients would vanish.
    """
    require_choice("precision", precision, PRECISIONS)
    if precision != "auto":
        return precision
    if not pretrained or process.device().type != "cuda":
        return "fp32"
    if torch.cuda.is_bf16_supported(including_emulation=False):
        return "bf16"
    return "fp16" if scales_loss else "fp32"


def set_precision(model: nn.Module, precision: str) -> None:
    """Cast the model's parameters for `precision`, and add the casts that its forward then needs."""
    dtype = FROZEN_DTYPE[precision]
    kept = kept_in_fp32(model, dtype)
    for parameter in model.parameters():
        if parameter.is_floating_point():
            stays_fp32 = parameter.requires_grad or parameter in kept
            parameter.data = parameter.data.to(torch.float32 if stays_fp32 else dtype)
    for module in model.modules():
        if parameters := state_of(module).forward_parameters:
            parameters.dtype = None
    if precision == "bf16-mixed":
        wrap_forward(model, "autocast", partial(_autocast, process.device().type))
    elif dtype != torch.float32:
        for module in modules_reading(model, lambda p: p.requires_grad and p not in kept, factors=False):
            forward_parameters(module).dtype = dtype
        for module in model.modules():
            if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d):
                # Batch norm's weights must have the dtype of its fp32 statistics.
                forward_parameters(module).dtype = torch.float32
        # Cast the inputs of low-precision layers, since a model's input or a sum with a buffer may be fp32.
        # If some layers stay in fp32, don't cast a norm's input, which may overflow the smaller dtype.
        low_precision = {
            p for p in model.parameters() if p.is_floating_point() and (p.ndim > 1 or not kept)
        } - kept
        for module in modules_reading(model, low_precision.__contains__, factors=not kept):
            _cast_inputs_of(module, dtype)


def compute_dtypes(model: nn.Module, precision: str | None) -> dict[Tensor, torch.dtype]:
    """The fp32 weight matrices that are always cast before use, with their dtype. Needs `set_precision`."""
    uses: dict[Tensor, set[torch.dtype | None]] = {}
    for module in model.modules():
        parameters = state_of(module).forward_parameters
        dtype = parameters.dtype if parameters else None
        if precision == "bf16-mixed" and (isinstance(module, _AUTOCAST_LAYERS) or hasattr(module, "nf")):
            dtype = torch.bfloat16  # The attribute `nf` identifies GPT-2's Conv1D.
        for name, weight in module.named_parameters(recurse=False):
            if weight.ndim > 1 and weight.dtype == torch.float32 and name not in adapter_factors(module):
                uses.setdefault(weight, set()).add(None if dtype == torch.float32 else dtype)
    kept = kept_in_fp32(model, torch.bfloat16)
    return {w: dtype for w, (dtype, *others) in uses.items() if dtype and not others and w not in kept}


class ForwardParameters:
    """Swaps a module's parameters for the duration of each forward.

    A stored parameter may be a DTensor, or be fp32 in a bf16 model. A pre-hook replaces it with a plain
    tensor of the right dtype, and a forward hook puts it back. Autograd carries the gradient to the stored
    parameter.
    """

    def __init__(self) -> None:
        #: The dtype to compute in, if it isn't the stored one.
        self.dtype: torch.dtype | None = None
        #: Cast back to fp32 where the model turns autocast off, since FSDP2 gathered the weight in bf16.
        self.fp32_outside_autocast = False
        #: Functions to apply before the cast, by parameter name.
        self.transforms: dict[str, Callable[[Tensor], Tensor]] = {}
        self._swapped: list[list[tuple[dict[str, Any], str, Tensor]]] = []  # One per running forward.

    def swap_in(self, module: nn.Module, args: Any) -> None:
        self._swapped.append([])
        for owner in _read_by(module):
            slots = parameter_slots(owner)
            for name, stored in slots.items():
                if stored is not None and (used := self._for_forward(owner, name, stored)) is not stored:
                    self._swapped[-1].append((slots, name, stored))
                    slots[name] = used

    def swap_out(self, module: nn.Module, args: Any, output: Any) -> None:
        if self._swapped:  # It is empty if an earlier pre-hook raised.
            for slots, name, stored in self._swapped.pop():
                slots[name] = stored

    def _for_forward(self, owner: nn.Module, name: str, tensor: Tensor) -> Tensor:
        if is_dtensor(tensor):
            tensor = _ToLocal.apply(tensor)
        if name in self.transforms:
            tensor = self.transforms[name](tensor)
        if self.dtype and tensor.is_floating_point() and name not in adapter_factors(owner):
            tensor = tensor.to(self.dtype)
        if self.fp32_outside_autocast and not torch.is_autocast_enabled(tensor.device.type):
            tensor = tensor.float() if tensor.is_floating_point() else tensor
        return tensor


def forward_parameters(module: nn.Module) -> ForwardParameters:
    """The module's `ForwardParameters`. The first call creates it and registers its hooks."""
    parameters = state_of(module).forward_parameters
    if parameters is None:
        parameters = ForwardParameters()
        update_state(module, forward_parameters=parameters)
        module.register_forward_pre_hook(parameters.swap_in)
        module.register_forward_hook(parameters.swap_out, always_call=True)
    return parameters


def modules_reading(
    model: nn.Module, wanted: Callable[[Tensor], bool], *, factors: bool = True
) -> list[nn.Module]:
    """The modules whose own forward reads a `wanted` parameter. `factors=False` ignores adapters' factors."""

    def has_wanted(owner: nn.Module) -> bool:
        own = owner.named_parameters(recurse=False)
        return any(
            wanted(parameter) for name, parameter in own if factors or name not in adapter_factors(owner)
        )

    return [module for module in model.modules() if any(map(has_wanted, _read_by(module)))]


class _ToLocal(torch.autograd.Function):
    """Replaces `DTensor.to_local`.

    The gradient of that has the wrong strides if the shards are uneven, and isn't sharded on torch 2.11.
    """

    @staticmethod
    def forward(ctx: Any, stored: Tensor) -> Tensor:
        ctx.stored = stored
        return local_tensor(stored)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return shards.like(ctx.stored, gradient.contiguous())


def _read_by(module: nn.Module) -> list[nn.Module]:
    """The module, and the children whose parameters it reads without calling them."""
    if isinstance(module, nn.MultiheadAttention):
        return [module, module.out_proj]
    return [module, *(c for c in module.children() if isinstance(c, nn.ParameterList | nn.ParameterDict))]


def _autocast(device: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with torch.autocast(device, torch.bfloat16):
        return forward(*args, **kwargs)


def _cast_inputs_of(module: nn.Module, dtype: torch.dtype) -> None:
    kinds = (kind for kind in type(module).__mro__ if kind is not nn.Module)
    if any(re.fullmatch(r"torch\.nn\.modules\.(?!container).*", kind.__module__) for kind in kinds):
        module.register_forward_pre_hook(partial(_cast_inputs, dtype), prepend=True)
    else:
        casts = _CastWhereNeeded(dtype)
        module.register_forward_pre_hook(casts.before_forward, prepend=True)
        module.register_forward_hook(casts.after_forward, always_call=True)


def _cast_inputs(dtype: torch.dtype, module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(_cast(x, dtype) for x in args)


class _CastWhereNeeded(TorchFunctionMode):
    """Casts for a module whose forward isn't torch's, and whose inputs may be timesteps or positions.

    The first input is cast if it has several numbers for each example, as activations do. Any other float
    keeps its precision until it meets a low-precision tensor in an operation that needs one dtype.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype
        self._entered: list[bool] = []  # One per running forward.

    def before_forward(self, module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        if args and _is_float(args[0]) and args[0].ndim > 1 and args[0].numel() > args[0].size(0):
            args = (args[0].to(self._dtype), *args[1:])
        self._entered.append(any(_is_float(x) and x.dtype != self._dtype for x in args))
        if self._entered[-1]:
            self.__enter__()
        return args

    def after_forward(self, module: nn.Module, args: Any, output: Any) -> None:
        if self._entered and self._entered.pop():  # It is empty if an earlier pre-hook raised.
            self.__exit__(None, None, None)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, dtype = kwargs or {}, self._dtype
        needs_one_dtype = _NEEDS_ONE_DTYPE.fullmatch(getattr(func, "__name__", ""))
        if needs_one_dtype and any(_is_float(x) and x.dtype == dtype for x in (*args, *kwargs.values())):
            args, kwargs = [_cast(x, dtype) for x in args], {k: _cast(x, dtype) for k, x in kwargs.items()}
        return func(*args, **kwargs)


def _cast(value: Any, dtype: torch.dtype) -> Any:
    return value.to(dtype) if _is_float(value) else value


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()
