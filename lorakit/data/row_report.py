"""Which rows can be used, and a plain account of those that were cut or left out."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from lorakit.data.sources import Source
from lorakit.data.store import Store, StoredExamples
from lorakit.errors import DataError
from lorakit.tasks.task import RowStatus

_MOST_REMARKS = 20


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
        notes = [self._note(event, rows) for event, rows in events.items() if len(rows)]
        return self.source.notes(self.store.file_notes) + notes + self._remarks()

    def _remarks(self) -> list[str]:
        rows = self._with(RowStatus.WHOLE, RowStatus.CUT, RowStatus.UNLABELLED)
        kinds, having = self.store.table["remarks"][rows], defaultdict(list)
        for kind in np.unique(kinds).tolist():
            for remark in self.store.remarks[kind]:
                having[remark].append(kind)
        notes = []
        for remark in list(having)[:_MOST_REMARKS]:
            found = rows[np.isin(kinds, having[remark])]
            notes.append(f"In {self._share(found)} ({self._places(found)}), {remark}.")
        if len(having) > _MOST_REMARKS:
            notes.append(f"{len(having) - _MOST_REMARKS:,} more notes on {self.source.name} aren't shown.")
        return notes

    def _note(self, event: str, rows: np.ndarray) -> str:
        return f"{self._share(rows)} {'was' if len(rows) == 1 else 'were'} {event} ({self._places(rows)})."

    def _share(self, rows: np.ndarray) -> str:
        return f"{len(rows):,} of {len(self.rows):,} {self.side}rows in {self.source.name}"

    def _places(self, rows: np.ndarray) -> str:
        return self.source.places(self.store.table["number"][rows[:4]].tolist(), len(rows))

    def _with(self, *statuses: RowStatus) -> np.ndarray:
        return self.rows[np.isin(self.store.table["status"][self.rows], statuses)]
