"""What one process saw of a training loop, as it travels back to `verify`."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from lorakit.verify.draws import DrawLog, Site
from lorakit.verify.inputs import Inputs
from lorakit.verify.sketch import Sketches


@dataclass
class Guide:
    """What the ranks need to know of the one-process run in order to be compared with it."""

    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    #: The matrices that started at zero, and were given small values.
    nudged: set[str] = field(default_factory=set)
    #: For each step that is compared: the root mean square of its gradient, and the parameters that it moves.
    gradient_sizes: dict[int, float] = field(default_factory=dict)
    trained: dict[int, set[str]] = field(default_factory=dict)
    #: Where an experiment draws random numbers with a row for each example.
    per_example: set[Site] = field(default_factory=set)


class Mask(NamedTuple):
    """A dropout mask that would have been drawn: the generator's digest, and the norm of what it masks."""

    generator: bytes
    norm: float


class Divisors(NamedTuple):
    """What a loss's terms were divided by: the numbers that the code wrote, and the count of its mean."""

    written: float
    terms: float


@dataclass
class ObservedStep:
    """One call of an optimizer's `step`, and all that led to it since the last."""

    inputs: Inputs = field(default_factory=dict)
    #: The sum of what backward was called on, and each call's divisors.
    loss: float | None = None
    divisors: list[Divisors] = field(default_factory=list)
    #: In an experiment: the examples, and how many things `loss` sums.
    indices: list[int] | None = None
    count: float | None = None
    masks: list[Mask] = field(default_factory=list)
    #: Whether a batch norm took statistics from this rank's examples alone.
    has_batch_norm: bool = False
    #: By kind: "initial", "gradient" (before any clipping), "clipped" and "weight".
    tensors: dict[str, Sketches] = field(default_factory=dict)
    #: Each average by its label, as it was before the next step.
    averages: dict[str, Sketches] = field(default_factory=dict)
    #: By parameter: the optimizer's settings, why its gradient may not be reduced, and in the one-process
    #: run the gradient's norm as backward left it.
    settings: dict[str, dict[str, object]] = field(default_factory=dict)
    unsynced: dict[str, str] = field(default_factory=dict)
    norms_from_backward: dict[str, float] = field(default_factory=dict)


@dataclass
class AverageCounts:
    """How often an average was updated, and how often its parameters were stepped since it was made."""

    updates: int = 0
    steps: int = 0
    #: The first step around which it was updated twice on the same weights.
    repeated_at: int | None = None
    #: torch's AveragedModel also serves averages that begin late in a run.
    may_wait: bool = False


@dataclass
class Trace:
    guide: Guide
    #: The steps that are compared, by their number among all `taken`.
    steps: dict[int, ObservedStep] = field(default_factory=dict)
    taken: int = 0
    averages: dict[str, AverageCounts] = field(default_factory=dict)
    draws: DrawLog = field(default_factory=dict)
    frozen: Sketches = field(default_factory=dict)
    dtypes: set[torch.dtype] = field(default_factory=set)
    tensor_ranks: int = 1
    #: How many repeated blocks the deepest model has.
    depth: int = 0
    #: Whether an optimizer's eps was raised.
    calmed: bool = False
