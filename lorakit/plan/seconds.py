"""How long a step takes at a stated compute rate and bandwidth."""

import math
from dataclasses import dataclass
from typing import Any

from lorakit.checks import require_number
from lorakit.errors import ConfigError
from lorakit.plan.costs import Costs


@dataclass(frozen=True)
class Rates:
    """Of one rank: FLOPs a second, and bytes sent a second inside a machine and between machines."""

    flops: float
    inside: float
    between: float

    def seconds(self, costs: Costs, per_machine: int) -> dict[str, float]:
        """A ring is as slow as its slowest link, so a group that spans machines goes at that rate."""
        traffic = sum(
            costs.sent(each) / (self.between if costs.leaves_machine(each.axis, per_machine) else self.inside)
            for each in costs.traffic()
        )
        return {"compute_seconds": step_flops(costs) / self.flops, "traffic_seconds": traffic}


def stated_rates(tflops: Any, bandwidth: Any) -> Rates | None:
    if tflops is None and bandwidth is None:
        return None
    links = list(bandwidth) if isinstance(bandwidth, tuple | list) else [bandwidth] * 2
    if tflops is None or bandwidth is None or len(links) != 2:
        raise ConfigError(
            "seconds take both tflops= and bandwidth=, in GB/s: one number, or (inside a machine, between)."
        )
    for name, rate in (("tflops", tflops), ("bandwidth", links[0]), ("bandwidth", links[1])):
        require_number(name, rate, 1e-9, below=1e7)
    return Rates(tflops * 1e12, links[0] * 1e9, links[1] * 1e9)


def step_flops(costs: Costs) -> float:
    """Of one rank, in matrix products. Backward repeats each for its input, and for a trained weight."""
    work = costs.work
    if work.trace is None:
        return math.nan
    trainable = work.trainable / work.parameters
    total = 0.0
    for segment in (work.trace.outside, *work.trace.blocks):
        forward = segment.flops + segment.attention_flops
        total += forward
        if segment.has_backward:
            total += segment.flops * (1 + trainable) + 2 * segment.attention_flops
            total += forward if costs.layout.recompute and segment.block is not None else 0
    return costs.rows * total / costs.tensor
