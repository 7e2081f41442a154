"""Post-hoc EMA (Karras et al., arXiv 2312.02696): choose the width of the average after training.

An average with exponent g gives step t a weight proportional to t**g, which is called its profile. Training
stores snapshots of two such averages. Almost any other profile is close to a linear combination of the stored
ones, and least squares finds that combination.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from lorakit.ema.ema import Average
from lorakit.errors import CheckpointError, ConfigError

TRACKED_WIDTHS = (0.05, 0.10)
WIDEST = 12**-0.5  # The plain mean of all steps.

Snapshot = dict[str, Tensor]


@dataclass(frozen=True)
class PostHoc:
    """The average of width `sigma_rel`, rebuilt from the snapshots of a run with `ema_snapshots`.

    The width is the standard deviation of the average's weighting of the steps, as a fraction of the
    run's length: 0.01 is close to the last weights, and 0.288 is the plain mean of all steps.
    """

    sigma_rel: float

    def __post_init__(self) -> None:
        width = self.sigma_rel
        if not isinstance(width, int | float | np.floating) or not 0 < width <= WIDEST:
            raise ConfigError(f"sigma_rel must be a number above 0 and at most 0.288, not {width!r}.")


def exponent(sigma_rel: float) -> float:
    """The g for which sigma_rel**2 = (g + 1) / ((g + 2)**2 (g + 3))."""
    inverse = float(sigma_rel) ** -2
    return float(np.roots([1, 7, 16 - inverse, 12 - inverse]).real.max())


class PowerAverages:
    """The two averages that `rebuild` combines. Each rank keeps them for its trainable shards."""

    def __init__(self, model: nn.Module) -> None:
        self.steps = 0
        self.by_width = {width: Average(model) for width in TRACKED_WIDTHS}
        self._exponents = {width: exponent(width) for width in TRACKED_WIDTHS}

    def update(self) -> None:
        """Call once per optimizer step."""
        self.steps += 1
        for width, average in self.by_width.items():
            average.blend((1 - 1 / self.steps) ** (self._exponents[width] + 1))

    def snapshot(self) -> Snapshot:
        """Both averages as whole tensors, under keys such as `0.05/<parameter>`. Call it on every rank."""
        return {
            f"{width}/{name}": whole
            for width, average in self.by_width.items()
            for name, whole in average.weights().items()
        }

    def restore(self, snapshot: Snapshot, steps: int) -> None:
        """Continue from a snapshot taken after `steps` updates. It may come from any layout."""
        for width, average in self.by_width.items():
            average.fill(_of_width(snapshot, width))
        self.steps = steps


def rebuild(snapshots: Mapping[int, Callable[[], Snapshot]], sigma_rel: float) -> dict[str, Tensor]:
    """The average with this width, as of the last snapshot.

    `snapshots` maps a number of updates to a function that reads that snapshot. Only one is in memory at a
    time.
    """
    counts = sorted(count for count in snapshots if count > 0)
    if not counts:
        raise ConfigError("there are no snapshots to rebuild an average from. Train with ema_snapshots=.")
    total: dict[str, Tensor] = {}
    for count, coefficients in zip(counts, _coefficients(counts, PostHoc(sigma_rel).sigma_rel), strict=True):
        snapshot = snapshots[count]()
        for width, coefficient in zip(TRACKED_WIDTHS, coefficients, strict=True):
            average = _of_width(snapshot, width)
            # Large coefficients of opposite sign cancel, which needs fp64.
            total = total or {name: torch.zeros(t.shape, dtype=torch.float64) for name, t in average.items()}
            if not average or _shapes(average) != _shapes(total):
                raise CheckpointError(f"the snapshot of update {count} is damaged, or from another run.")
            for name, tensor in average.items():
                total[name].add_(tensor, alpha=float(coefficient))
        del snapshot, average
    return {name: tensor.float() for name, tensor in total.items()}


def _coefficients(counts: list[int], sigma_rel: float) -> np.ndarray:
    """The coefficient of each stored average, with a row per snapshot and a column per tracked width."""
    ends = np.repeat(np.array(counts) / counts[-1], len(TRACKED_WIDTHS))
    exponents = np.tile([exponent(width) for width in TRACKED_WIDTHS], len(counts))
    among_stored = _overlap(ends[:, None], exponents[:, None], ends, exponents)
    with_target = _overlap(ends, exponents, np.ones(1), np.array([exponent(sigma_rel)]))
    coefficients = np.linalg.lstsq(among_stored, with_target, rcond=1e-10)[0]
    # The coefficients must sum to 1, so that a weight that never changed is reproduced exactly.
    return (coefficients / coefficients.sum()).reshape(len(counts), -1)


def _overlap(end_a: np.ndarray, g_a: np.ndarray, end_b: np.ndarray, g_b: np.ndarray) -> np.ndarray:
    """The inner product of two profiles."""
    ratio = (end_a / end_b) ** np.where(end_a < end_b, g_b, -g_a)
    return (g_a + 1) * (g_b + 1) * ratio / ((g_a + g_b + 1) * np.maximum(end_a, end_b))


def _of_width(snapshot: Snapshot, width: float) -> dict[str, Tensor]:
    prefix = f"{width}/"
    return {key.removeprefix(prefix): tensor for key, tensor in snapshot.items() if key.startswith(prefix)}


def _shapes(tensors: Mapping[str, Tensor]) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in tensors.items()}
