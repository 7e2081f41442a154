"""Hearing of `model.to(dtype)`, `.half()` and the like, which all go through the private `Module._apply`.

It stays until torch has a hook for them.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn


class FollowsCasts(nn.Module):
    """A module with a dtype that none of its tensors has."""

    def follow_cast(self, convert: Callable[[Tensor], Tensor]) -> None:
        """`convert` is about to be applied to each of the module's tensors."""

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        self.follow_cast(fn)
        return super()._apply(fn, *args, **kwargs)
