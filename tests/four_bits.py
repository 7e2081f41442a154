"""bitsandbytes as the oracle for 4-bit weights."""

import torch


def rounded(weight, kind="nf4", *, transposed=False):
    """The values that bitsandbytes holds for a weight, in fp32."""
    from bitsandbytes import functional  # Not at the top: it can't be imported beside the pretend GPU.

    if transposed:
        return rounded(weight.T.contiguous(), kind).T.contiguous()
    codes, state = functional.quantize_4bit(weight.detach().float(), blocksize=64, quant_type=kind)
    return decoded(codes, state)


def decoded(codes, state):
    """As one row for each block: its CPU kernel is wrong for blocks that run across the ends of rows."""
    from bitsandbytes import functional

    scales = state.absmax
    if state.nested:
        scales = functional.dequantize_blockwise(scales, state.state2) + state.offset
    count, half = state.shape.numel(), state.blocksize // 2
    codes = codes.flatten().view(torch.uint8)
    filled = torch.cat([codes, codes.new_zeros(-len(codes) % half)])[:, None]
    values = torch.ops.bitsandbytes.dequantize_4bit(
        filled, scales, state.blocksize, state.quant_type, (len(scales), state.blocksize), torch.float32
    )
    return values.flatten()[:count].view(state.shape)
