"""Noticing that a model overflows in fp16, so that the same work can be done again in fp32.

A loss scale keeps gradients in range, but does nothing for activations, which in some models exceed fp16's
largest value of 65,504. That can begin at any step, or with one prompt.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from lorakit.compat.tensors import tensors_in
from lorakit.errors import LorakitError
from lorakit.parallel.gradients import sum_over_ranks

Result = TypeVar("Result")


class Fp16Overflow(LorakitError):
    """All ranks raise it together, and leave the engine as it was after its last good step."""


def despite_overflow(work: Callable[[], Result], switch_to_fp32: Callable[[], object]) -> Result:
    """The result of `work`, which is called a second time if it overflows."""
    # The traceback holds the fp16 model, so it has to be gone before the switch.
    with suppress(Fp16Overflow):
        return work()
    switch_to_fp32()
    return work()


def raise_if_any_overflowed(has_overflowed: bool) -> None:
    """Call it on every rank."""
    if sum_over_ranks(float(has_overflowed)):
        raise Fp16Overflow('the model overflows in fp16. Use precision="fp32".')


@contextmanager
def watching_outputs(model: nn.Module) -> Iterator[None]:
    """Raise after the block if the model returned a NaN or an infinity on any rank. It needs no gradients.

    Until then such values are replaced, because sampling from them fails an assertion that disables a GPU.
    Minus infinity is allowed, since some models give it to the tokens that they never write.
    """
    is_in_range: Tensor | bool = True

    def check(module: nn.Module, args: Any, output: Any) -> None:
        nonlocal is_in_range
        for tensor in tensors_in(output):
            # A single number may be a mean over no labels, which is NaN in any precision.
            if tensor.is_floating_point() and tensor.ndim and tensor.numel():
                is_in_range = (tensor.amax() < math.inf) & is_in_range  # This doesn't wait for the GPU.
                if tensor.is_contiguous() and not torch.is_grad_enabled():
                    tensor.nan_to_num_(posinf=0.0, neginf=-math.inf)

    with model.register_forward_hook(check):
        yield
    raise_if_any_overflowed(not is_in_range)
