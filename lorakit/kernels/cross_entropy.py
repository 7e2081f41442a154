"""Cross-entropy that holds one copy of the logits, where torch's holds three or four."""

from typing import Any

import torch
from torch import Tensor

from lorakit.kernels.padding import IGNORE

# The logits in one slice. It should fit a CPU's cache, while a GPU prefers a few large kernels.
_CPU_ELEMENTS, _GPU_ELEMENTS = 1 << 18, 1 << 25


def summed_cross_entropy(logits: Tensor, labels: Tensor) -> tuple[Tensor, float]:
    """The summed fp32 loss of `(tokens, vocabulary)` logits, and the number of labels.

    This keeps one copy of the logits where torch keeps three or four, because backward overwrites them.
    """
    return _CrossEntropy.apply(logits, labels), float((labels != IGNORE).sum())


def labelled_cross_entropy(logits: Tensor, labels: Tensor) -> tuple[Tensor, float]:
    """`summed_cross_entropy` for a padded batch. Only the labelled positions' logits are kept."""
    labelled = labels != IGNORE
    return summed_cross_entropy(logits[labelled], labels[labelled])


def balances_routers(model: Any) -> bool:
    """Whether the config of a mixture of experts asks for its routers' auxiliary loss."""
    return bool(getattr(model.config.get_text_config(), "output_router_logits", False))


def loss_with_routers(model: Any, batch: dict[str, Tensor], predicted: Tensor) -> tuple[Tensor, float]:
    """transformers' own loss as a sum and a count. Each family weights its routers' loss differently."""
    count = float((predicted != IGNORE).sum())
    return model(**batch, use_cache=False).loss.float() * count, count


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor) -> Tensor:
        ctx.save_for_backward(logits, labels)
        losses = [
            torch.nn.functional.cross_entropy(part.float(), targets, ignore_index=IGNORE, reduction="none")
            for part, targets in _slices(logits, labels)
        ]
        return torch.cat(losses).sum()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor, None]:
        logits, labels = ctx.saved_tensors
        gradient = logits.detach()
        for part, targets in _slices(gradient, labels):
            logit_grad = part.softmax(-1, dtype=torch.float32)
            logit_grad[torch.arange(len(part), device=part.device), targets.clamp(min=0)] -= 1
            # Scale before casting down, so that fp16's loss scale keeps small values from underflowing.
            torch.mul(logit_grad, (scale * (targets != IGNORE))[:, None], out=part)
        return gradient, None


def _slices(logits: Tensor, labels: Tensor) -> list[tuple[Tensor, Tensor]]:
    rows = max((_CPU_ELEMENTS if logits.is_cpu else _GPU_ELEMENTS) // logits.shape[-1], 1)
    return list(zip(logits.split(rows), labels.split(rows), strict=True))
