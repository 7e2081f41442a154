"""Every `lk.EMA` and torch `AveragedModel` of an observed loop: its values, and when it is updated."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from lorakit.ema.ema import EMA
from lorakit.parallel.model_tensors import named_tensors
from lorakit.tasks.preference import FirstWeights
from lorakit.verify.observed_models import Models
from lorakit.verify.sketch import Sketches
from lorakit.verify.trace import AverageCounts, Trace


@dataclass
class _Followed:
    label: str
    model: nn.Module
    counts: AverageCounts
    #: Whether it has been updated since its parameters last moved.
    is_current: bool = False


class Averages:
    def __init__(self, trace: Trace, models: Models) -> None:
        self._trace, self._models = trace, models
        self._followed: dict[Any, _Followed] = {}

    def make(
        self, make: Callable[..., None], average: Any, model: nn.Module, *args: Any, **more: Any
    ) -> None:
        make(average, model, *args, **more)
        if not isinstance(average, FirstWeights):
            self._follow(average, model)

    def update_torch_average(self, update: Callable[..., None], average: Any, model: nn.Module) -> None:
        update(average, model)
        self.updated(average, model)

    def updated(self, average: Any, model: nn.Module) -> None:
        followed = self._follow(average, model)
        followed.model = model
        followed.counts.updates += 1
        if followed.is_current and followed.counts.repeated_at is None:
            followed.counts.repeated_at = max(self._trace.taken, 1)
        followed.is_current = True

    def stepped(self, parameters: Sequence[Tensor]) -> None:
        moved = set(parameters)
        for followed in self._followed.values():
            if not moved.isdisjoint(named_tensors(followed.model).values()):
                followed.counts.steps += 1
                followed.is_current = False

    def sketches(self) -> dict[str, Sketches]:
        found = {}
        for average, followed in self._followed.items():
            if isinstance(average, EMA):
                tensors = named_tensors(followed.model)
                parts = {tensors[name]: part for name, part in average.shadow.items() if name in tensors}
            elif followed.counts.updates:  # Until then it holds a copy that its first update overwrites.
                parts = dict(zip(followed.model.parameters(), average.module.parameters(), strict=False))
            else:
                continue
            found[followed.label] = self._models.sketches([p for p in parts if p.requires_grad], parts.get)
        return found

    def _follow(self, average: Any, model: nn.Module) -> _Followed:
        if average not in self._followed:
            label = f"EMA {len(self._followed) + 1}" if self._followed else "EMA"
            self._trace.averages[label] = AverageCounts(may_wait=not isinstance(average, EMA))
            self._followed[average] = _Followed(label, model, self._trace.averages[label])
        return self._followed[average]
