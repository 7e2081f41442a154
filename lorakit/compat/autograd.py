"""Where a backward pass is. Nothing is replaced.

Autograd has no public callback for the end of a backward, and doesn't say which node is running or whether
saved tensors are hooked. These stay until it does.

What a saved-tensor hook needs in order to stand inside another. Nothing is replaced.

Only the innermost pair of hooks runs, and torch doesn't say which pair that is. These stay until hooks nest.
"""

from collections.abc import Callable
from typing import Any

import torch

from lorakit.compat.versions import require_fit


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def running_node_number() -> int | None:
    """The number of the autograd node that is running, or None outside a backward."""
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def next_node_number() -> int:
    return torch.autograd._get_sequence_nr()


def saved_tensors_are_hooked() -> bool:
    autograd: Any = torch._C._autograd
    return not autograd._saved_tensors_hooks_is_enabled() or bool(
        autograd._top_saved_tensors_default_hooks(False)
    )


def check_node_numbers() -> None:
    """Raise unless a backward reports the number that its node got in forward."""
    seen: list[object] = []
    with torch.enable_grad():
        leaf = torch.ones((), device="cpu", requires_grad=True)
        expected, output = next_node_number(), leaf * 2
        output.register_hook(lambda _: seen.append(running_node_number()))
        output.register_hook(lambda _: after_backward(lambda: seen.append("ended")))
        torch.autograd.grad(output, leaf)
    require_fit(seen == [expected, "ended"], "timing a backward")


def current_saved_tensor_hooks() -> tuple[Callable[..., Any], Callable[..., Any]] | None:
    autograd: Any = torch._C._autograd
    return autograd._top_saved_tensors_default_hooks(False)


def can_nest_saved_tensor_hooks() -> bool:
    autograd: Any = torch._C._autograd
    return (
        hasattr(autograd, "_top_saved_tensors_default_hooks") and autograd._saved_tensors_hooks_is_enabled()
    )
