"""Convert floats to 4-bit codes and back, with the same values as bitsandbytes.

A flattened tensor is split into blocks, and each block is divided by its scale, which is its largest
magnitude. A value's code is the index of the nearest of 16 levels. Two codes share a byte, with the first in
the high half.
"""

import functools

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
_MIN_KERNEL_BYTES = 2**14  # Below this, importing bitsandbytes costs more than it saves.


def encode(values: Tensor, kind: str, block: int) -> tuple[Tensor, Tensor]:
    """Encode an even number of values. Returns the packed codes and each block's fp32 scale, both flat."""
    values = values.flatten().float()
    in_full_blocks = len(values) // block * block
    blocks, rest = values[:in_full_blocks].view(-1, block), values[in_full_blocks:]
    scales = blocks.abs().amax(1)
    # To round as bitsandbytes does, multiply by the reciprocal in full blocks and divide in a short last one.
    scaled = (blocks * scales.clamp(min=1e-38).reciprocal()[:, None]).flatten()
    if len(rest):
        scales = torch.cat([scales, rest.abs().max().clamp(min=1e-38)[None]])
        scaled = torch.cat([scaled, rest / scales[-1]])
    levels, code_of = _levels(kind, values.device).sort(stable=True)
    nearest = torch.bucketize(scaled, (levels[:-1] + levels[1:]) / 2, out_int32=True)
    first, second = code_of.to(torch.uint8).index_select(0, nearest).view(-1, 2).unbind(1)
    return first * 16 + second, scales


def decode(codes: Tensor, scales: Tensor, kind: str, dtype: torch.dtype) -> Tensor:
    """Decode `codes`. Along the last dimension, each scale covers an equal number of codes."""
    shape = (*codes.shape[:-1], 2 * codes.shape[-1])
    if codes.is_meta or not codes.numel():
        return codes.new_empty(shape, dtype=dtype)
    if torch.compiler.is_compiling():
        return _decode_in_graph(codes, scales, kind).to(dtype).view(shape)
    block = 2 * codes.numel() // scales.numel()
    suits_kernel = block in _KERNEL_BLOCKS and codes.numel() >= _MIN_KERNEL_BYTES
    uses_kernel = suits_kernel and not bitsandbytes_obstacle(kind, dtype, codes.device)
    decoder = _decode_by_bitsandbytes if uses_kernel else _decode_by_table
    blocks = codes.reshape(-1, block // 2).contiguous()
    return decoder(blocks, scales.reshape(-1).contiguous(), kind, dtype).view(shape)


@functools.cache
def bitsandbytes_obstacle(kind: str, dtype: torch.dtype, device: torch.device) -> str | None:
    """Why bitsandbytes' faster decoder can't be used, or None if it runs here and gives our values."""
    codes = torch.arange(256, device=device).to(torch.uint8).view(-1, BLOCK // 2)
    scales = torch.linspace(0.01, 3, len(codes), dtype=torch.float32, device=device)
    try:
        import bitsandbytes  # noqa: F401

        values = _decode_by_bitsandbytes(codes, scales, kind, dtype)
        is_right = torch.equal(values, _decode_by_table(codes, scales, kind, dtype))
    except Exception as error:  # A build for another device or torch version can raise anything.
        return f"{type(error).__name__}: {error}"
    return None if is_right else "its values differ from the table's"


def _decode_by_bitsandbytes(blocks: Tensor, scales: Tensor, kind: str, dtype: torch.dtype) -> Tensor:
    shape = (len(blocks), 2 * blocks.shape[1])
    return torch.ops.bitsandbytes.dequantize_4bit(blocks.view(-1, 1), scales, shape[1], kind, shape, dtype)


def _decode_by_table(blocks: Tensor, scales: Tensor, kind: str, dtype: torch.dtype) -> Tensor:
    values = _pairs(kind, blocks.device).index_select(0, blocks.flatten().int()).view(torch.float32)
    return values.view(len(blocks), -1).mul_(scales[:, None]).to(dtype)


def _decode_in_graph(codes: Tensor, scales: Tensor, kind: str) -> Tensor:
    """The compiler makes one kernel of this, and repeats it in backward instead of saving its result."""
    shifts = 4 - 4 * torch.arange(2, dtype=torch.int32, device=codes.device)
    indices = (codes.int()[..., None] >> shifts) & 15
    return _levels(kind, codes.device)[indices].view(*scales.shape, -1) * scales[..., None]


def _levels(kind: str, device: torch.device) -> Tensor:
    return torch.tensor(LEVELS[kind], dtype=torch.float32, device=device)


@functools.cache
def _pairs(kind: str, device: torch.device) -> Tensor:
    """For each byte, its two levels as one 64-bit word, so that a single look-up fetches both."""
    levels = _levels(kind, device)
    return torch.stack([levels.repeat_interleave(16), levels.repeat(16)], 1).view(torch.int64).flatten()
