"""Where the replay's bars are, and in which frames. The player and the still picture both draw this scene.

A frame is an event that is drawn. Positions across are in hundredths of a rank's column, and positions down
are in pixels.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from lorakit.views import drawing, style
from lorakit.views.drawing import Key
from lorakit.views.replay.events import Event, MeasuredEvents

#: What the bars show. Each is painted over those before it.
PAINTS = {
    "gathered": Key("gathered weights", "#b9b1f2"),
    "weights": Key("own weights", style.INDIGO),
    "activations": Key("activations", "#eba434"),
    "unaveraged": Key("own gradients", "#e9a8c5"),
    "gradients": Key("averaged gradients", style.ROSE),
    "optimizer": Key("optimizer state", style.GREY),
    "ema": Key("EMA", "#2aa198"),
}
TRACK = style.tint(style.GREY, 0.14)
#: A rank's column, and the part of it that isn't the gap to the next.
COLUMN, INSIDE = 100, 90
CURVE_HEIGHT = 72
_LAYERS = ("weights", "optimizer", "ema", "gradients", "gathered", "activations")  # From the bottom up.
_MAX_FRAMES = 1200  # More would be too large for a saved notebook.
_LANE_GAP, _LABEL_HEIGHT, _LABEL_LENGTH = 2, 14, 22


class _LaneKind(NamedTuple):
    heading: str
    width: int
    #: The kinds of event that change it, apart from collectives, whose purpose is their lane.
    changed_by: tuple[str, ...]


LANES = {
    "weights": _LaneKind("weights", 32, ("all-gather", "free")),
    "activations": _LaneKind("activations", 24, ("forward", "recompute")),
    "gradients": _LaneKind("gradients", 16, ("backward", "zero_grad", "skip")),
    "optimizer": _LaneKind("opt.", 8, ("optimizer",)),
    "ema": _LaneKind("EMA", 8, ("ema",)),
}


class Extent(NamedTuple):
    """A bar from `left` to `right`, which grows out of `origin`."""

    left: float
    origin: float
    right: float


class Bars(NamedTuple):
    """One row's bars of one of the `PAINTS`, on all ranks, from the frame `first` to the frame `last`."""

    first: int
    last: int
    row: int
    paint: str
    extents: tuple[Extent, ...]


class Focus(NamedTuple):
    """Outlines around what an event concerns, and arrows between the ranks that communicate in it."""

    colour: str
    #: The left, top, width and height of each.
    outlines: tuple[tuple[float, int, float, int], ...] = ()
    arrows: tuple[tuple[float, float], ...] = ()


class _BlockState(NamedTuple):
    """What the ranks hold of a block, from this frame until its next state."""

    frame: int
    #: By `holds`, and then by rank.
    sizes: dict[str, np.ndarray]
    awaits_averaging: bool


class Scene:
    """A step's last micro-batch, its first if there is room, and that of the event `including`."""

    def __init__(self, step: MeasuredEvents, including: int = 0) -> None:
        self.step, self.ranks = step, min(step.ranks, drawing.MAX_RANKS)
        numbers = [event.micro_batch for event in step.events]
        has_room = numbers.count(0) + numbers.count(numbers[-1]) <= _MAX_FRAMES
        self.micro_batches = sorted({numbers[-1], numbers[including or -1], 0 if has_room else numbers[-1]})
        #: The index of each frame's event.
        self.frames = [at for at, number in enumerate(numbers) if at == 0 or number in self.micro_batches]
        self._row_of = {block: row for row, block in enumerate(step.blocks_in_order())}
        self.rows = len(self._row_of)
        #: The distance from one row to the next, and the height of a bar. A deep model's rows are thin.
        self.pitch = max(4, min(28, 340 // self.rows))
        self.is_thin = self.pitch < 8
        self.thickness = self.pitch if self.is_thin else round(0.7 * self.pitch)
        totals = dict(zip(step.holds, np.moveaxis(step.totals[self.frames, : self.ranks], 2, 0), strict=True))
        totals["weights"] = totals["base"] + totals["adapters"]
        #: The layers of the curves from the bottom up, and their sum: bytes by frame and rank.
        self.layers = {holds: totals[holds] for holds in _LAYERS if totals[holds].any()}
        self.total: np.ndarray = np.sum(list(self.layers.values()), 0)
        #: The left edge and the width of each lane in a rank's column.
        self.lanes = _lanes([lane for lane in LANES if lane in self.layers])
        self.bars = sorted(self._bars(), key=lambda bars: list(PAINTS).index(bars.paint))

    def key(self) -> list[Key]:
        used = {bars.paint for bars in self.bars}
        entries = {paint: PAINTS[paint] for paint in dict.fromkeys(["weights", *PAINTS]) if paint in used}
        if "gradients" in used and "unaveraged" not in used:
            entries["gradients"] = entries["gradients"]._replace(label="gradients")
        return list(entries.values())

    def labels(self) -> dict[float, str]:
        """Return by their middles the names of as many evenly spaced rows as have room, and of the last."""
        room, blocks = math.ceil(_LABEL_HEIGHT / self.pitch), list(self._row_of)
        rows = [*range(0, self.rows - room, room if room <= 2 else 5), self.rows - 1]
        return {self.middle(row): style.shorten(self.step.labels[blocks[row]], _LABEL_LENGTH) for row in rows}

    def middle(self, row: int) -> float:
        return (row + 0.5) * self.pitch

    def tracks(self) -> list[Extent]:
        """Return the empty bars, which are the same in every row."""
        lanes = [(rank * COLUMN + x, width) for rank in range(self.ranks) for x, width in self.lanes.values()]
        return [Extent(left, left, left + width) for left, width in lanes]

    def phases(self) -> list[tuple[str, int]]:
        """Return the names of the stretches of the curves, each with its number of frames."""
        phases = groupby(self.step.phases[at] for at in self.frames)
        return [(name, len(list(frames))) for name, frames in phases]

    def focus(self, frame: int) -> Focus:
        event, phase = self.step.events[self.frames[frame]], self.step.phases[self.frames[frame]]
        colour = style.COLLECTIVES.get(event.kind, style.OLIVE) if event.purpose else style.PHASES[phase]
        lane = event.purpose or next((name for name in LANES if event.kind in LANES[name].changed_by), "")
        if event.block in self._row_of:
            left, width = 0.0, float(INSIDE)
            top, height = self._row_of[event.block] * self.pitch, self.pitch
        elif lane in self.lanes:
            (left, width), top, height = self.lanes[lane], 0, self.rows * self.pitch
        else:
            return Focus(colour)
        ranks, group = [rank for rank in event.sent if rank < self.ranks], self._neighbours_joined(event)
        if self.is_thin and event.block in self._row_of:
            return Focus(colour, ((-1, top - 1, (self.ranks - 1) * COLUMN + INSIDE + 2, height + 2),))
        outlines = tuple((rank * COLUMN + left - 1, top, width + 2, height) for rank in ranks)
        gaps = [rank * COLUMN - (COLUMN - INSIDE) / 2 for rank in ranks if rank % group]
        return Focus(colour, outlines, tuple((x, top + height / 2) for x in gaps))

    def _neighbours_joined(self, event: Event) -> int:
        """Return how many ranks in a row the groups of an event's collective span."""
        mesh = self.step.mesh
        if not event.purpose:
            return 1
        if event.purpose == "activations" and mesh["tensor"] > 1:
            return mesh["tensor"]
        return self.step.ranks if event.kind == "all-reduce" else mesh["shard"] * mesh["tensor"]

    def _bars(self) -> Iterator[Bars]:
        histories = self._histories()
        most = max(state.sizes["activations"].max() for states in histories.values() for state in states)
        for block, states in histories.items():
            starts = [*(state.frame for state in states), len(self.frames)]
            looks = [self._extents(block, state, most) for state in states]
            for paint in PAINTS:
                at = 0
                for extents, alike in groupby([look.get(paint) for look in looks]):
                    first, at = starts[at], at + len(list(alike))
                    if extents:
                        yield Bars(first, starts[at] - 1, self._row_of[block], paint, extents)

    def _histories(self) -> dict[int, list[_BlockState]]:
        step, frame_of = self.step, {at: frame for frame, at in enumerate(self.frames)}
        histories, changed, averaging = defaultdict(list), set(self._row_of), _Averaging(step)
        for at, (event, held) in enumerate(zip(step.events, step.states(), strict=True)):
            changed |= {block for _, block, *_ in event.changes} | averaging.follow(at, held)
            if at in frame_of:
                for block in changed & self._row_of.keys():
                    sizes = dict(zip(step.holds, held[: self.ranks, block].T.copy(), strict=True))
                    histories[block].append(_BlockState(frame_of[at], sizes, block in averaging.waiting))
                changed = set()
        return histories

    def _extents(
        self, block: int, state: _BlockState, most_activations: int
    ) -> dict[str, tuple[Extent, ...]]:
        sizes, trainable = state.sizes, self.step.trainable[block] or 1
        own = (sizes["base"] + sizes["adapters"]) / (self.step.weights[block] or 1)
        # Without adapters, the weights that train are spread as all the weights are.
        trained = sizes["adapters"] / trainable if sizes["adapters"].any() else own
        # A copy may be in another precision, so it is drawn as the shards that it joins.
        gathered = own.mean() * self.step.mesh["shard"] * (sizes["gathered"] > 0)
        activations = np.maximum(sizes["activations"] / (most_activations or 1), 0.02)
        gradients = "unaveraged" if state.awaits_averaging else "gradients"
        return {
            "weights": self._placed("weights", own, own),
            "gathered": self._placed("weights", gathered, own),
            "activations": self._placed("activations", activations * (sizes["activations"] > 0)),
            gradients: self._placed("gradients", sizes["gradients"] / trainable, trained),
            "optimizer": self._placed("optimizer", trained * (sizes["optimizer"] > 0), trained),
            "ema": self._placed("ema", trained * (sizes["ema"] > 0), trained),
        }

    def _placed(self, lane: str, shares: np.ndarray, own: np.ndarray | None = None) -> tuple[Extent, ...]:
        """Return the bar of each rank's share of a lane: around its `own` share, or else from the left."""
        extents = []
        for rank in np.flatnonzero(shares).tolist():
            share, left, origin = min(1.0, shares[rank].item()), 0.0, 0.0
            if own is not None:
                core = min(share, own[rank].item())
                left, core_left = (self._left(rank, each, own.mean().item()) for each in (share, core))
                origin = min(max(left, core_left + core / 2), left + share)
            start, width = self.lanes[lane]
            extents.append(Extent(*(rank * COLUMN + start + width * x for x in (left, origin, left + share))))
        return tuple(extents)

    def _left(self, rank: int, share: float, usual_shard: float) -> float:
        """Return where a share begins: in the rank's tensor-parallel slice, and there at its shard."""
        shard, tensor = self.step.mesh["shard"], self.step.mesh["tensor"]
        whole_slice = min(1, max(usual_shard * shard, share))
        slice_place, shard_place = (
            rank % tensor / max(tensor - 1, 1),
            rank // tensor % shard / max(shard - 1, 1),
        )
        return slice_place * (1 - whole_slice) + shard_place * (whole_slice - share)


class _Averaging:
    """Follows which blocks have gradients that no collective has averaged yet."""

    def __init__(self, step: MeasuredEvents) -> None:
        #: Their bytes by block, with the oldest first.
        self.waiting: dict[int, int] = {}
        self._step, self._gradients = step, step.holds.index("gradients")
        self._bucket_bytes = 0

    def follow(self, at: int, held: np.ndarray) -> set[int]:
        """Take the next event and what is `held` after it. Return the blocks that began or ceased to wait."""
        before, step = set(self.waiting), self._step
        event, following = step.events[at], step.events[at + 1 : at + 2]
        if event.kind == "backward" and step.ranks > step.mesh["tensor"]:
            grown = [block for _, block, holds, _ in event.changes if holds == self._gradients]
            for block in grown if event.block is None else [event.block, *grown]:
                self.waiting[block] = int(held[:, block, self._gradients].max())
        elif event.purpose == "gradients" and event.block is not None:
            # Under HSDP, only the second collective finishes the job.
            if not any((each.purpose, each.block) == ("gradients", event.block) for each in following):
                self.waiting.pop(event.block, None)
        elif event.purpose == "gradients":
            # DDP fills its buckets in the order in which the gradients arrive.
            self._bucket_bytes += max(size for _, size in event.sent.values())
            for block, size in list(self.waiting.items()):
                if size > self._bucket_bytes:
                    break
                self._bucket_bytes -= self.waiting.pop(block)
        return before ^ set(self.waiting)


def _lanes(names: Sequence[str]) -> dict[str, tuple[float, float]]:
    scale = (INSIDE - _LANE_GAP * (len(names) - 1)) / sum(LANES[name].width for name in names)
    lanes, left = {}, 0.0
    for name in names:
        lanes[name] = left, LANES[name].width * scale
        left += lanes[name][1] + _LANE_GAP
    return lanes
