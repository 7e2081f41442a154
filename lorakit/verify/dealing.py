"""The same draws for each example in a user's loop, where nothing says which example a row of noise is for.

A first pair of runs shows which draws the data ranks divide between them. The one process's rows are then
dealt out to the ranks in each of the usual ways to split a batch. A wrong guess can only cause a mismatch.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from lorakit.parallel import process
from lorakit.verify.draws import Draw, DrawLog, Site, row_seeds

#: For each step and site: each data rank's draws, by their numbers of rows.
Shares = dict[tuple[int, Site], list[list[int]]]


def differing(alone: DrawLog, ranks: Sequence[DrawLog]) -> list[tuple[int, Site]]:
    """The steps and sites at which every rank draws, and not the numbers that one process draws."""
    return [
        at
        for at in ranks[0]
        if all(at in log for log in ranks)
        and {draw for log in ranks for draw in log[at]} != set(alone.get(at, ()))
    ]


def divided(alone: DrawLog, data_ranks: Sequence[DrawLog]) -> Shares:
    """Those of them at which the data ranks' rows add up to the one process's."""
    shares = {
        at: [[draw.rows for draw in log[at]] for log in data_ranks]
        for at in differing(alone, data_ranks)
        if len(data_ranks) > 1 and at in alone and all(draw.is_replaceable for draw in alone[at])
    }
    return {at: rows for at, rows in shares.items() if sum(map(sum, rows)) == sum(d.rows for d in alone[at])}


def orders(shares: Shares) -> list[str]:
    """The ways to deal that differ: a run of rows to each rank, or in turns a draw or a row to each."""
    draws = [rows for by_rank in shares.values() for rows in by_rank]
    useful = {
        "rank": True,
        "draw": any(len(rows) > 1 for rows in draws),
        "row": any(max(rows) > 1 for rows in draws),
    }
    return [order for order, differs in useful.items() if differs]


@dataclass
class Dealer:
    """A seeder that numbers a step's rows as one process would. With no `order` it is that process."""

    shares: Shares
    order: str | None = None
    tensor_ranks: int = 1
    _dealt: Counter[tuple[int, Site]] = field(default_factory=Counter)

    def __call__(self, step: int, site: Site, draw: Draw) -> tuple[np.ndarray | None, Draw]:
        if (step, site) not in self.shares:
            return None, draw
        start = self._dealt[step, site]
        self._dealt[step, site] += draw.rows
        rows = self._my_rows(self.shares[step, site])[start : start + draw.rows]
        return row_seeds(rows, step, site) if len(rows) == draw.rows else None, draw

    def _my_rows(self, by_rank: list[list[int]]) -> np.ndarray:
        rank = np.concatenate([np.full(sum(rows), number) for number, rows in enumerate(by_rank)])
        if self.order is None:
            return np.arange(len(rank))
        draw = np.concatenate([np.repeat(np.arange(len(rows)), rows) for rows in by_rank])
        row = np.concatenate([np.arange(sum(rows)) for rows in by_rank])
        last_key_first = {"rank": (row, rank), "draw": (row, rank, draw), "row": (rank, row)}[self.order]
        return np.argsort(np.lexsort(last_key_first))[rank == process.rank() // self.tensor_ranks]
