"""Private parts of `torch.compile`: its errors, its memory budget and the mark for a size that varies.

Nothing is patched. Dynamo is slow to import, so each function imports it when it is called.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

import torch
from torch import Tensor


def compile_errors() -> tuple[type[Exception], ...]:
    """What a compiled function raises, before any of it has run, if it can't be compiled."""
    from torch._dynamo.exc import FailOnRecompileLimitHit, TorchDynamoException

    return TorchDynamoException, FailOnRecompileLimitHit


def let_sizes_vary(tensor: Tensor) -> None:
    """Have the first graph take any sizes of this input, apart from those that the computation fixes."""
    from torch._dynamo import maybe_mark_dynamic

    maybe_mark_dynamic(tensor, list(range(tensor.ndim)))


def saving_little() -> AbstractContextManager[None]:
    """Graphs compiled inside the block compute cheap activations again in backward, as lean blocks do.

    Any memory budget below 1 has that effect.
    """
    from torch._functorch import config

    return config.patch(activation_memory_budget=0.99)  # type: ignore[attr-defined]


@contextmanager
def autograd_inside_operator() -> Iterator[None]:
    """Turn autograd back on inside a custom operator, which torch calls from below it."""
    keys = torch._C.DispatchKey
    with ExitStack() as guards:
        for key in (keys.AutogradFunctionality, keys.ADInplaceOrView):
            guards.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
        guards.enter_context(torch.enable_grad())
        yield
