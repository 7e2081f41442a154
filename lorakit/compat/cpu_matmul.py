"""Narrow matmuls on a CPU that has no instructions for them: fp32 with casts is many times faster."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lorakit.parallel import process
from lorakit.torch_private import cpu_features, replacing_cpu_kernels

_INSTRUCTIONS = {
    torch.bfloat16: {"avx512_bf16", "amx_bf16", "bf16"},
    torch.float16: {"avx512_fp16", "amx_fp16", "fp16_arith"},
}
_COMPUTED_IN = {"bf16": torch.bfloat16, "bf16-mixed": torch.bfloat16, "fp16": torch.float16}


@contextmanager
def widened_matmuls(precision: str) -> Iterator[None]:
    """Inside the block, forward and backward alike. Results are rounded as the narrow kernels round them."""
    dtype = _COMPUTED_IN.get(precision)
    lacking = dtype and process.device().type == "cpu" and not _INSTRUCTIONS[dtype] & cpu_features()
    kernels = {name: partial(_widened, getattr(torch, name)) for name in ("mm", "addmm", "bmm")}
    with replacing_cpu_kernels(kernels | {"addmm_": _add_in_place}) if lacking else nullcontext():
        yield


def _widened(operation: Callable[..., Tensor], *operands: Tensor, **scalars: Any) -> Tensor:
    dtype = operands[0].dtype
    if dtype in _INSTRUCTIONS and all(operand.dtype == dtype for operand in operands):
        operands = tuple(operand.float() for operand in operands)
    # The form with out= is another kernel, so this doesn't call itself.
    return operation(*operands, **scalars, out=operands[0].new_empty(0)).to(dtype)


def _add_in_place(total: Tensor, *operands: Tensor, **scalars: Any) -> Tensor:
    return total.copy_(_widened(torch.addmm, total, *operands, **scalars))
