"""fp32 matmuls on a CPU through oneDNN, which torch ships but reaches only by private operators.

torch gives them to MKL, which runs at half of oneDNN's speed on AMD's CPUs with AVX-512. On those, this
temporarily replaces torch's CPU kernels for `mm` and `addmm`, the only way to reach the matmuls of backward
too. It can go once torch chooses oneDNN there itself. `torch.backends.mkldnn.enabled = False` turns it off.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lorakit.compat.cpu_matmul import cpu_features
from lorakit.compat.versions import require_compatible

#: oneDNN compiles a kernel for each new shape, which takes milliseconds. That pays only for a weight of this
#: many elements, a product of this many multiplications, and sums of this many terms.
SMALLEST_WEIGHT, _SMALLEST_PRODUCT, _SHORTEST_SUM = 1 << 16, 1 << 22, 64
_OPERATORS = ("mm", "mm.out", "addmm", "addmm.out", "addmm_")
_is_replaced = False


def has_onednn() -> bool:
    is_x86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return is_x86 and torch.backends.mkldnn.is_available() and bool(torch.backends.mkldnn.enabled)


def linear_with_packed_weight(weight: Tensor, rows: int) -> Callable[[Tensor, Tensor | None], Tensor]:
    """A linear layer's function of input and bias, without gradients, for inputs of about this many rows.

    It holds a copy of the weight in the order that the kernel reads it. A plain matmul makes one each time.
    """
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), rows)
    return lambda x, bias: _linear(x, packed, bias)


@contextmanager
def onednn_matmuls(model: nn.Module) -> Iterator[None]:
    """Use oneDNN inside the block, if it is faster on this CPU and the model has large weights."""
    global _is_replaced
    is_large = (each.numel() >= SMALLEST_WEIGHT for each in model.parameters())
    if _is_replaced or not (_beats_mkl() and any(is_large)):
        yield
        return
    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings(action="ignore"):  # torch warns that a kernel is replaced.
            for name in _OPERATORS:
                stock = torch.library.get_kernel(f"aten::{name}", "CPU")
                library.impl(name, partial(_matmul, stock, name.endswith("_")), "CPU", with_keyset=True)
        ones = torch.ones(2, 2, dtype=torch.float32, device="cpu")
        require_compatible(_product(ones, ones).sum().item() == 8, "fp32 on this CPU")
        _is_replaced = True
        try:
            yield
        finally:
            _is_replaced = False


def _beats_mkl() -> bool:
    return has_onednn() and {"sse4a", "avx512_f"} <= cpu_features()  # Only AMD has SSE4a.


def _matmul(stock: Any, in_place: bool, keys: Any, *operands: Tensor, **options: Any) -> Tensor:
    *total, left, right = operands
    out = operands[0] if in_place else options.get("out")
    if not _suits(left, right, total, out):
        return stock.call_boxed(keys, *operands, **options)
    result, alpha, beta = _product(left, right), options.get("alpha", 1), options.get("beta", 1)
    if alpha != 1:
        result *= alpha
    if total and beta:  # With a beta of 0 the total may hold anything, NaN too.
        result.add_(total[0], alpha=beta)
    return result.contiguous() if out is None else out.copy_(result)


def _suits(left: Tensor, right: Tensor, total: list[Tensor], out: Tensor | None) -> bool:
    """Whatever is small or unusual goes to torch's kernel, which also reports any error."""
    if left.ndim != 2 or right.ndim != 2 or left.numel() * right.shape[1] < _SMALLEST_PRODUCT:
        return False
    shape = (left.shape[0], right.shape[1])
    return (
        left.shape[1] == right.shape[0] >= _SHORTEST_SUM
        and all(each.dtype == torch.float32 for each in (left, right, *total))
        and all(each.is_contiguous() or each.T.is_contiguous() for each in (left, right))
        and all(each.shape in (shape, shape[1:]) for each in total)
        and (out is None or (out.shape, out.dtype) == (shape, torch.float32))
    )


def _product(left: Tensor, right: Tensor) -> Tensor:
    # oneDNN reads its second operand in either order, and copies the first one if that is transposed.
    if not left.is_contiguous() and left.numel() > right.numel():
        return _linear(right.T, left, None).T
    return _linear(left, right.T, None)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")
