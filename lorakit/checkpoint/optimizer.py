"""An optimizer's state by its parameters' names, which mean the same in every layout."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lorakit.checkpoint.reading import read_part


def optimized_parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def state_by_name(optimizer: Optimizer, names: Sequence[str]) -> dict[str, Any]:
    """Its `state_dict`, with `names` in place of the positions of `optimized_parameters`."""
    own = optimizer.state_dict()
    return {
        "state": {names[index]: own["state"][index] for index in sorted(own["state"])},
        "param_groups": [
            group | {"params": [names[index] for index in group["params"]]} for group in own["param_groups"]
        ],
    }


def state_by_position(
    optimizer: Optimizer, names: Sequence[str], saved: Mapping[str, Mapping[str, Any]]
) -> dict[int, dict[str, Any]]:
    """The "state" for `load_state_dict`: this rank's part of what is `saved` under each name."""
    state: dict[int, dict[str, Any]] = {}
    for index, (name, parameter) in enumerate(zip(names, optimized_parameters(optimizer), strict=True)):
        if name in saved:
            state[index] = {}
            for key, entry in saved[name].items():
                is_per_element = key != "step" and getattr(entry, "shape", None) == parameter.shape
                state[index][key] = read_part(entry, parameter if is_per_element else None)
    return state
