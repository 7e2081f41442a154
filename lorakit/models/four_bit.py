"""Floats to 4-bit codes and back, with the values of bitsandbytes.

Each block of a flattened tensor is divided by its largest magnitude, its scale. A value's code is then the
index of the nearest of 16 levels. Two codes share a byte, the first in its high half.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

BLOCK = 64
# fmt: off
LEVELS = {
    # Quantiles of a normal distribution: Dettmers et al., QLoRA, arXiv 2305.14314.
    "nf4": (
        -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635,
        -0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725,
        0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941,
        0.7229568362236023, 1.0,
    ),
    "fp4": tuple(sign * size / 12 for sign in (1, -1) for size in (0, 0.0625, 8, 12, 4, 6, 2, 3)),
}
# fmt: on
_KERNEL_BLOCKS = (64, 128, 256)
_WORTH_THE_KERNEL = 2**14  # Bytes of codes. A toy model is spared the import.


def encode(values: Tensor, kind: str, block: int) -> tuple[Tensor, Tensor]:
    """The bytes of codes for an even number of values, and an fp32 scale for each block. Both are flat."""
    values = values.flatten().float()
    in_full_blocks = len(values) // block * block
    blocks, rest = values[:in_full_blocks].view(-1, block), values[in_full_blocks:]
    scales = blocks.abs().amax(1)
    # bitsandbytes multiplies in full blocks and divides in a last short one, and the two round differently.
    scaled = (blocks * scales.clamp(min=1e-38).reciprocal()[:, None]).flatten()
    if len(rest):
        scales = torch.cat([scales, rest.abs().max().clamp(min=1e-38)[None]])
        scaled = torch.cat([scaled, rest / scales[-1]])
    levels, code_of = _levels(kind, values.device).sort(stable=True)
    nearest = torch.bucketize(scaled, (levels[:-1] + levels[1:]) / 2, out_int32=True)
    first, second = code_of.to(torch.uint8).index_select(0, nearest).view(-1, 2).unbind(1)
    return first * 16 + second, scales


def decode(codes: Tensor, scales: Tensor, kind: str, dtype: torch.dtype) -> Tensor:
    """The values of `codes`, whose last dimension is divided evenly among that of `scales`."""
    shape = (*codes.shape[:-1], 2 * codes.shape[-1])
    if codes.is_meta or not codes.numel():
        return codes.new_empty(shape, dtype=dtype)
    block = 2 * codes.numel() // scales.numel()
    is_worth_it = block in _KERNEL_BLOCKS and codes.numel() >= _WORTH_THE_KERNEL
    convert = (is_worth_it and bitsandbytes_kernel(kind, dtype, codes.device)) or _by_table
    return convert(
        codes.reshape(-1, block // 2).contiguous(), scales.reshape(-1).contiguous(), kind, dtype
    ).view(shape)


@functools.cache
def bitsandbytes_kernel(kind: str, dtype: torch.dtype, device: torch.device) -> Callable[..., Tensor] | None:
    """Its faster decoding, if it is installed, runs on this device, and gives the same values."""
    codes = torch.arange(256, device=device).to(torch.uint8).view(-1, BLOCK // 2)
    sample: Any = (
        codes,
        torch.linspace(0.01, 3, len(codes), dtype=torch.float32, device=device),
        kind,
        dtype,
    )
    try:
        import bitsandbytes  # noqa: F401

        is_right = torch.equal(_by_bitsandbytes(*sample), _by_table(*sample))
    except Exception:  # A build for another device or torch fails in many ways.
        return None
    return _by_bitsandbytes if is_right else None


def _by_bitsandbytes(blocks: Tensor, scales: Tensor, kind: str, dtype: torch.dtype) -> Tensor:
    shape = (len(blocks), 2 * blocks.shape[1])
    return torch.ops.bitsandbytes.dequantize_4bit(blocks.view(-1, 1), scales, shape[1], kind, shape, dtype)


def _by_table(blocks: Tensor, scales: Tensor, kind: str, dtype: torch.dtype) -> Tensor:
    values = _pairs(kind, blocks.device).index_select(0, blocks.flatten().int()).view(torch.float32)
    return values.view(len(blocks), -1).mul_(scales[:, None]).to(dtype)


def _levels(kind: str, device: torch.device) -> Tensor:
    return torch.tensor(LEVELS[kind], dtype=torch.float32, device=device)


@functools.cache
def _pairs(kind: str, device: torch.device) -> Tensor:
    """For each byte, its two levels as one 64-bit word, so that a single look-up fetches both."""
    levels = _levels(kind, device)
    return torch.stack([levels.repeat_interleave(16), levels.repeat(16)], 1).view(torch.int64).flatten()
