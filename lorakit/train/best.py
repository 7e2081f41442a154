"""Which evaluation of a run is its best, and how many have come since."""

import math
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True)
class Best:
    """It follows from the log of evaluations alone, so a resume and a rewind need no other state."""

    #: Such as "min loss".
    goal: str
    step: int | None = None
    #: The metric, negated where more is better.
    lowest: float = math.inf
    evaluations_since: int = 0

    @classmethod
    def of(
        cls, goal: str, evaluations: Iterable[Mapping[str, Any]], *, among: Container[int] | None = None
    ) -> "Best":
        """The best of a log's rows, or of those at the steps `among`."""
        best = cls(goal)
        for row in evaluations:
            if row["weights"] == "live":
                best = best.after(row["step"], row if among is None or row["step"] in among else {})
        return best

    @property
    def metric(self) -> str:
        return self.goal.partition(" ")[2]

    def after(self, step: int, metrics: Mapping[str, float]) -> "Best":
        """With one more evaluation. A tie or a NaN is no new best."""
        value = metrics.get(self.metric, math.nan) * (1 if self.goal.startswith("min") else -1)
        if value < self.lowest:
            return Best(self.goal, step, value)
        return replace(self, evaluations_since=self.evaluations_since + 1)
