"""Which rows can be used, and a plain account of those that were cut or left out."""

from dataclasses import dataclass

import numpy as np

from lorakit.data.sources import Source
from lorakit.data.store import Store, StoredExamples
from lorakit.errors import DataError, some
from lorakit.tasks.task import RowStatus


@dataclass(frozen=True)
class RowReport:
    """Some of a store's rows: all of a source, or one side of a split."""

    source: Source
    store: Store
    rows: np.ndarray
    max_length: int
    side: str = ""

    def usable(self) -> StoredExamples:
        rows = self._with(RowStatus.WHOLE, RowStatus.CUT)
        if not len(rows):
            raise DataError(" ".join([f"{self.source.name} has no {self.side}rows to use.", *self.notes()]))
        return StoredExamples(self.store, rows)

    def counts(self) -> dict[str, int]:
        used = self._with(RowStatus.WHOLE, RowStatus.CUT)
        return {
            "rows": len(self.rows),
            "examples": len(used),
            "tokens": int(self.store.table["inputs"][used].sum()),
            "empty": len(self._with(RowStatus.EMPTY, RowStatus.BLANK)),
            "cut": len(self._with(RowStatus.CUT)),
            "unlabelled": len(self._with(RowStatus.UNLABELLED)),
        }

    def notes(self) -> list[str]:
        limit = f"max_length={self.max_length}"
        events = {
            "left out as empty": self._with(RowStatus.EMPTY, RowStatus.BLANK),
            f"cut at {limit} tokens": self._with(RowStatus.CUT),
            f"left out for having no labelled token within {limit}": self._with(RowStatus.UNLABELLED),
        }
        return [self._note(event, rows) for event, rows in events.items() if len(rows)]

    def _note(self, event: str, rows: np.ndarray) -> str:
        verb, plural = ("was", "") if len(rows) == 1 else ("were", "s")
        places = f"{self.source.unit}{plural} {some(map(str, self.store.table['number'][rows].tolist()))}"
        share = f"{len(rows):,} of {len(self.rows):,} {self.side}rows"
        return f"{share} in {self.source.name} {verb} {event} ({places})."

    def _with(self, *statuses: RowStatus) -> np.ndarray:
        return self.rows[np.isin(self.store.table["status"][self.rows], statuses)]
