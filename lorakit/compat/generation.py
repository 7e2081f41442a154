"""A logits processor that runs after all of transformers' own.

`generate` puts a caller's processors before its temperature, `top_k` and the like, and has no argument for a
later one. This can go once it takes a random generator for each row.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor


@contextmanager
def last_logits_processor(model: Any, processor: Callable[[Tensor, Tensor], Tensor]) -> Iterator[None]:
    own = model._get_logits_processor

    def with_processor(*args: Any, **kwargs: Any) -> Any:
        processors = own(*args, **kwargs)
        processors.append(processor)
        return processors

    vars(model)["_get_logits_processor"] = with_processor
    try:
        yield
    finally:
        del vars(model)["_get_logits_processor"]
