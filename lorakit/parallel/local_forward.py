"""Plain tensors for a block that reads its layers' parameters without calling those layers.

Under tensor parallelism every parameter is a DTensor, and a layer swaps in the local one when it is called.
That comes too late for code such as `conv1d(x, self.conv.weight)`.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial, update_wrapper
from typing import Any

from torch import nn

from lorakit.parallel.blocks import has_forward
from lorakit.parallel.forward_parameters import ForwardParameters
from lorakit.parallel.tensor_plan import TensorStyle


def forward_on_local_tensors(
    model: nn.Module, blocks: Sequence[nn.Module], styles: Mapping[nn.Module, TensorStyle]
) -> None:
    """For the length of each unit's forward, its layers that aren't split hold plain tensors."""
    taken = set(styles)
    for unit in [*reversed(blocks), model]:
        whole = [m for m in unit.modules() if m not in taken and list(m.parameters(recurse=False))]
        taken.update(unit.modules())
        if whole and has_forward(unit):
            # Inside `forward` and not in hooks, which recomputation doesn't run again.
            unit.forward = update_wrapper(partial(_on_local_tensors, whole, unit.forward), unit.forward)  # type: ignore[method-assign]


def _on_local_tensors(
    layers: list[nn.Module], forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    parameters = ForwardParameters()
    with ExitStack() as swapped:
        for layer in layers:
            parameters.swap_in(layer, ())
            swapped.callback(parameters.swap_out, layer, (), None)
        return forward(*args, **kwargs)
