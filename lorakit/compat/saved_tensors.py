"""What a saved-tensor hook needs in order to stand inside another. Nothing is replaced.

Only the innermost pair of hooks runs, and torch doesn't say which pair that is. These stay until hooks nest.
"""

from collections.abc import Callable
from typing import Any

import torch


def current_saved_tensor_hooks() -> tuple[Callable[..., Any], Callable[..., Any]] | None:
    autograd: Any = torch._C._autograd
    return autograd._top_saved_tensors_default_hooks(False)


def can_nest_saved_tensor_hooks() -> bool:
    autograd: Any = torch._C._autograd
    return (
        hasattr(autograd, "_top_saved_tensors_default_hooks") and autograd._saved_tensors_hooks_is_enabled()
    )
