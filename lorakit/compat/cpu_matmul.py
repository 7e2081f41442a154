"""Runs bf16 and fp16 matmuls in fp32 on CPUs without instructions for them, which is many times faster.

This temporarily replaces torch's CPU kernels for `mm`, `addmm` and `bmm`, the only way to reach the matmuls
of backward too. It can go once torch's own fallback is as fast.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lorakit.compat.versions import require_compatible

_INSTRUCTIONS = {
    torch.bfloat16: {"avx512_bf16", "amx_bf16", "bf16"},
    torch.float16: {"avx512_fp16", "amx_fp16", "fp16_arith"},
}
_COMPUTED_IN = {"bf16": torch.bfloat16, "bf16-mixed": torch.bfloat16, "fp16": torch.float16}


@contextmanager
def fp32_matmuls(precision: str, device: torch.device) -> Iterator[None]:
    """Use the replacement kernels inside the block. Results are rounded to the low-precision dtype."""
    dtype = _COMPUTED_IN.get(precision)
    if dtype is None or device.type != "cpu" or _INSTRUCTIONS[dtype] & cpu_features():
        yield
        return
    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings(action="ignore"):  # torch warns that a kernel is replaced.
            for name in ("mm", "addmm", "bmm"):
                library.impl(name, partial(_in_fp32, getattr(torch, name)), "CPU")
            library.impl("addmm_", _add_in_place, "CPU")
        ones = torch.ones(1, 1, dtype=dtype, device="cpu")
        require_compatible(
            torch.addmm(ones, ones, ones, beta=2, alpha=3).item() == 5, f"{precision} on this CPU"
        )
        yield


def cpu_features() -> set[str]:
    if hasattr(torch.cpu, "get_capabilities"):
        return {name for name, present in torch.cpu.get_capabilities().items() if present is True}
    return {"avx512_bf16"} if torch.cpu._is_avx512_bf16_supported() else set()


def _in_fp32(operation: Callable[..., Tensor], *operands: Tensor, **scalars: Any) -> Tensor:
    dtype = operands[0].dtype
    if dtype in _INSTRUCTIONS and all(operand.dtype == dtype for operand in operands):
        operands = tuple(operand.float() for operand in operands)
    # The `out=` overload is a different kernel, so this doesn't recurse.
    return operation(*operands, **scalars, out=operands[0].new_empty(0)).to(dtype)


def _add_in_place(total: Tensor, *operands: Tensor, **scalars: Any) -> Tensor:
    return total.copy_(_in_fp32(torch.addmm, total, *operands, **scalars))
