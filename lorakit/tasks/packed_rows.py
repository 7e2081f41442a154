"""A batch as one row with no padding, in which a prefix that several rows share is there once.

The rows are sorted, so each shares the most with the one before it, and adds only the tokens after that:

    rows      S S a a x      packed      S S a a x y y b
              S S a a y y    position    0 1 2 3 4 4 5 2
              S S b

That is the rows' prefix tree in depth-first order. A token attends to its ancestors in the tree.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from lorakit.tasks.transfer import to_device

# A shorter prefix than this part of its row saves less than gathering its keys costs.
_SMALLEST_SHARE = 1 / 16
# How many masked-out scores a call of attention is worth, and the most that a mask over several rows has.
_CALL_COST = {"cpu": 1 << 13, "cuda": 1 << 19}
_LARGEST_MASK = 1 << 22


@dataclass(frozen=True)
class Stretch:
    """The packed tokens from `start` to `stop`, and the earlier ones that they attend to."""

    start: int
    stop: int
    prefix: np.ndarray
    is_one_row: bool = True

    @property
    def queries(self) -> int:
        return self.stop - self.start

    @property
    def keys(self) -> int:
        return len(self.prefix) + self.queries

    def key_places(self) -> np.ndarray:
        return np.concatenate([self.prefix, np.arange(self.start, self.stop)])


class PackedRows:
    """Built on the CPU. What attention needs of it goes to the device once, for all layers."""

    def __init__(self, rows: list[np.ndarray], device: torch.device, *, share: bool) -> None:
        self.device = device
        #: For each row, where its tokens are in the packed row.
        self.places: list[np.ndarray] = [np.arange(0)] * len(rows)
        #: What each row adds, in packed order.
        self.rows: list[Stretch] = []
        before, places, size = np.arange(0), np.arange(0), 0
        for index in sorted(range(len(rows)), key=lambda index: rows[index].tobytes()):
            row = rows[index]
            shared = _common_length(row, before) if share else 0
            if shared < _SMALLEST_SHARE * len(row):
                shared = 0
            added = Stretch(size, size + len(row) - shared, places[:shared])
            before, places, size = row, added.key_places(), added.stop
            self.places[index] = places
            if added.queries:
                self.rows.append(added)
        self.tokens, self.positions = np.empty(size, np.int64), np.empty(size, np.int64)
        for row, places in zip(rows, self.places, strict=True):
            self.tokens[places], self.positions[places] = row, np.arange(len(row))
        self._masks: dict[tuple[int, int | None, torch.dtype], Tensor] = {}

    @cached_property
    def stretches(self) -> list[Stretch]:
        """The rows, with neighbours joined where one masked call of attention is cheaper than two calls."""
        joined = self.rows[:1]
        for row in self.rows[1:]:
            last = joined[-1]
            both = Stretch(last.start, row.stop, last.prefix, is_one_row=False)
            scores, *apart = (each.queries * each.keys for each in (both, last, row))
            if scores <= min(sum(apart) + _CALL_COST.get(self.device.type, 0), _LARGEST_MASK):
                joined[-1] = both
            else:
                joined.append(row)
        return joined

    @cached_property
    def stretch_keys(self) -> Tensor | None:
        """Where the keys of each stretch in turn are, or None if that is the packed row as it is."""
        return self._key_places(self.stretches)

    @cached_property
    def row_keys(self) -> Tensor | None:
        return self._key_places(self.rows)

    @cached_property
    def row_offsets(self) -> Tensor:
        """Where each row's queries begin, and where its keys do among `row_keys`."""
        sizes = [(0, 0), *((row.queries, row.keys) for row in self.rows)]
        return to_device(np.cumsum(sizes, 0).T.astype(np.int32, order="C"), self.device)

    def mask(self, stretch: Stretch, window: int | None, dtype: torch.dtype) -> Tensor:
        """What is added to a stretch's scores, so that a token sees only its ancestors in the window."""
        key = (stretch.start, window, dtype)
        if key not in self._masks:
            places = stretch.key_places()
            columns = np.stack([places, self._subtree_ends[places], self.positions[places]])
            keys, ends, positions = to_device(columns, self.device)
            queries = keys[-stretch.queries :, None]
            hidden = (keys > queries) | (queries >= ends)
            if window is not None:
                hidden |= positions[-stretch.queries :, None] - positions >= window
            mask = torch.zeros(hidden.shape, dtype=dtype, device=self.device)
            self._masks[key] = mask.masked_fill_(hidden, -torch.inf)
        return self._masks[key]

    @cached_property
    def _subtree_ends(self) -> np.ndarray:
        ends = np.empty_like(self.tokens)
        for row in self.rows:
            ends[row.key_places()] = row.stop
        return ends

    def _key_places(self, stretches: list[Stretch]) -> Tensor | None:
        if not any(len(stretch.prefix) for stretch in stretches):
            return None
        return to_device(np.concatenate([stretch.key_places() for stretch in stretches]), self.device)


def _common_length(one: np.ndarray, other: np.ndarray) -> int:
    length = min(len(one), len(other))
    differences = np.flatnonzero(one[:length] != other[:length])
    return int(differences[0]) if len(differences) else length
