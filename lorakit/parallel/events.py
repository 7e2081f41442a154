"""Events that `lk.record` and `lk.verify` listen to, for things that torch's own hooks don't report."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal

# "rescaled":    the gradients of `subject` (a model or an optimizer) were multiplied by `value`.
# "clipping":    the gradients of the model `subject` are about to be clipped; `value` is their norm.
# "skipped":     the optimizer `subject` skips this step, because the gradients overflowed.
# "ema_updated": the EMA `subject` was updated with the decay `value`.
# "gathering":   the group `subject` all-gathers `value` bytes through shared memory, until "exchanged".
# "scattering":  the same for a reduce-scatter.
Event = Literal["rescaled", "clipping", "skipped", "ema_updated", "gathering", "scattering", "exchanged"]
Listener = Callable[[Event, Any, float], None]

_listeners: list[Listener] = []


@contextmanager
def listen(listener: Listener) -> Iterator[None]:
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


def emit(event: Event, subject: Any, value: float = 0.0) -> None:
    for listener in list(_listeners):
        listener(event, subject, value)
