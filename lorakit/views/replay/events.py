"""One row of the replay log as a single list of events for all ranks, each with a sentence."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from lorakit.views import style

ROOT = "(model)"
_COMPUTING = ("forward", "recompute", "backward")
_LEADS = {"ema": "EMA", "zero_grad": "zero_grad"}


class _Label(NamedTuple):
    """What makes an event the same one on different ranks."""

    micro_batch: int
    kind: str
    block: int | None
    purpose: str


@dataclass
class Event:
    micro_batch: int
    kind: str
    #: None if the event concerns the whole model.
    block: int | None
    #: What a collective carries: "weights", "activations" or "gradients". Other events have none.
    purpose: str
    #: For each rank that had this event, the number of collectives in it and their bytes.
    sent: dict[int, tuple[int, int]] = field(default_factory=dict)
    #: The new bytes, as (rank, block, holds, bytes).
    changes: list[tuple[int, int, int, int]] = field(default_factory=list)


class MeasuredEvents:
    """The `events` of a step, and `totals`, the bytes after each of them by event, rank and `holds`."""

    def __init__(self, row: Mapping[str, Any]) -> None:
        self.step, self.mesh, self.holds = row["step"], row["mesh"], list(row["holds"])
        self.modules, self.weights, self.trainable = row["modules"], row["weights"], row["trainable"]
        self.ranks = len(row["ranks"])
        self.events = _merged(row["ranks"])
        self.totals = np.array([held.sum(1) for held in self.states()])
        self.counts_activations = bool(self.totals[..., self.holds.index("activations")].any())
        self.labels = _block_labels(self.modules)

    def states(self) -> Iterator[np.ndarray]:
        """Yield the bytes after each event, by rank, block and `holds`. It is one array, changed in place."""
        held = np.zeros((self.ranks, len(self.modules), len(self.holds)), np.int64)
        for event in self.events:
            for rank, block, holds, size in event.changes:
                held[rank, block, holds] = size
            yield held

    def fullest(self) -> int:
        """Return the first event after which some rank holds the most."""
        return int(self.totals.sum(2).max(1).argmax())

    def blocks_in_order(self) -> list[int]:
        """Return the blocks that have weights, in the order in which they first ran, and then the root."""
        ran = [event.block for event in self.events if event.kind == "forward" and event.block]
        order = dict.fromkeys([*ran, *range(1, len(self.modules)), 0])
        has_activations = any(block == 0 for event in self.events for _, block, *_ in event.changes)
        return [block for block in order if self.weights[block] or (block == 0 and has_activations)]

    def name_of(self, block: int | None) -> str:
        if block is None or len(self.modules) == 1:
            return "the model"
        return "the rest of the model" if self.modules[block] == ROOT else self.labels[block]

    @cached_property
    def phases(self) -> list[str]:
        """For each event, whether it belongs to "forward", "backward" or the "optimizer" and what follows."""
        phases, phase = [], "forward"
        for at, event in enumerate(self.events):
            if event.kind == "micro-batch":
                phase = "forward"
            elif event.kind in ("optimizer", "skip"):
                phase = "optimizer"
            elif event.kind in (*_COMPUTING, "all-gather") and event.purpose != "activations":
                phase = "forward" if self.next_work(at).kind == "forward" else "backward"
            phases.append(phase)
        return phases

    def next_work(self, at: int) -> Event:
        """Return the first event from this one on in which a block computes, or else this one."""
        later = (self.events[index] for index in range(at, len(self.events)))
        return next((event for event in later if event.kind in _COMPUTING), self.events[at])

    @cached_property
    def sentences(self) -> list[tuple[str, str]]:
        """The name of each event, and a sentence that goes on from it."""
        said = []
        previous = np.zeros((self.ranks, len(self.modules), len(self.holds)), np.int64)
        for at, (event, held) in enumerate(zip(self.events, self.states(), strict=True)):
            before, after = (
                each.sum(1) if event.block is None else each[:, event.block] for each in (previous, held)
            )
            lead = _LEADS.get(event.kind, event.kind.capitalize())
            if event.kind == "micro-batch":
                lead += f" {event.micro_batch + 1}"
            said.append((lead, f"{_Sentence(self, at, before, after).text()}."))
            previous[:] = held
        return said


class _Sentence:
    """Says what an event did to the bytes of its block, which `before` and `after` give by rank."""

    def __init__(self, step: MeasuredEvents, at: int, before: np.ndarray, after: np.ndarray) -> None:
        self._step, self._at, self._event = step, at, step.events[at]
        ranks = list(self._event.sent)
        self._before, self._after = before[ranks], after[ranks]
        self._block = step.name_of(self._event.block)
        if len(ranks) == step.ranks:
            self._who = "each rank" if step.ranks > 1 else "the rank"
        else:
            self._who = f"only rank {' and '.join(map(str, ranks))}" if len(ranks) == 1 else "some ranks each"

    def text(self) -> str:
        event = self._event
        if event.purpose == "activations":
            return self._partial_results()
        if event.purpose == "gradients":
            return self._reduction()
        sentences = {
            "start": self._start,
            "micro-batch": self._micro_batch,
            "forward": self._forward,
            "free": self._free,
            "recompute": self._recompute,
            "backward": self._backward,
            "optimizer": self._optimizer,
            "skip": self._skip,
            "zero_grad": self._zero_grad,
            "ema": self._ema,
        }
        return sentences.get(event.kind, self._all_gather)()

    def _start(self) -> str:
        parts = {"weights": ("base", "adapters"), "gathered weights": ("gathered",)}
        parts |= {"gradients": ("gradients",), "optimizer state": ("optimizer",), "EMA": ("ema",)}
        held = [f"{self._holds(*holds)} of {name}" for name, holds in parts.items() if self._has(*holds)]
        return f"{self._who} holds {style.listed(held or ['nothing'])}"

    def _micro_batch(self) -> str:
        return f"{self._who} begins another forward, and keeps its {self._holds('gradients')} of gradients"

    def _all_gather(self) -> str:
        turn = self._step.next_work(self._at)
        is_early = bool(self._event.block) and turn.block != self._event.block
        when = (
            " ahead of its turn" if is_early else " again" if turn.kind in ("recompute", "backward") else ""
        )
        copy = f"a copy of {self._holds('gathered')}"
        return f"{self._who} fetches the other shards of {self._block}{when}, to make {copy}"

    def _forward(self) -> str:
        if not self._step.counts_activations:
            return f"{self._who} computes {self._block}"
        kept = f"{self._changed('activations')} of activations" if self._rose("activations") else "nothing"
        return f"{self._who} computes {self._block}, and keeps {kept} for backward"

    def _free(self) -> str:
        copy, own = self._changed("gathered"), self._holds("base", "adapters")
        return f"{self._who} drops its {copy} copy of {self._block}, and keeps its own {own}"

    def _recompute(self) -> str:
        again = self._changed("activations")
        return f"{self._who} computes {self._block} again, which brings back {again} of activations"

    def _backward(self) -> str:
        done = [f"goes back through {self._block}"]
        if self._fell("activations"):
            done.append(f"releases {self._changed('activations')} of activations")
        if self._rose("gradients"):
            done.append(f"makes {self._changed('gradients')} of gradients")
        elif self._has("gradients"):
            done.append(f"adds to its {self._holds('gradients')} of gradients")
        return f"{self._who} {style.listed(done)}"

    def _reduction(self) -> str:
        event, mesh = self._event, self._step.mesh
        whose = "" if event.block is None else f" for {self._block}"
        gradients = f"{self._sent()} of gradients{whose}"
        if event.kind == "reduce-scatter":
            who = "the ranks" if mesh["shard"] == self._step.ranks else "the ranks of each shard group"
            return f"{who} average {gradients}, and each keeps only its share of {self._holds('gradients')}"
        if event.kind != "all-reduce":
            return f"the ranks exchange {self._sent()} before the weights are used again"
        if event.block is None:
            return f"the ranks average {gradients}, so that all of them have the same"
        return f"the ranks that hold the same shard average their {gradients}"

    def _partial_results(self) -> str:
        does = {"all-reduce": "add up their partial results", "all-gather": "join their partial results"}
        calls = max(calls for calls, _ in self._event.sent.values())
        traffic = f"{self._sent()} in {style.counted(calls, 'call')}"
        if self._step.mesh["tensor"] == 1:
            return f"the ranks exchange {traffic} inside {self._block}"
        return (
            f"the ranks that split {self._block} {does.get(self._event.kind, 'exchange results')}, {traffic}"
        )

    def _optimizer(self) -> str:
        verb = "creates" if self._rose("optimizer") else "moves"
        state = f", and {verb} its {self._holds('optimizer')} of state" if self._has("optimizer") else ""
        return f"{self._who} updates its own weights from {self._holds('gradients')} of gradients{state}"

    def _skip(self) -> str:
        return (
            f"the gradients overflowed, so {self._who} leaves its {self._holds('gradients')} of them unused"
        )

    def _zero_grad(self) -> str:
        return f"{self._who} drops its {self._changed('gradients')} of gradients"

    def _ema(self) -> str:
        return f"{self._who} moves its {self._holds('ema')} of averages towards the new weights"

    def _bytes(self, state: np.ndarray, holds: Sequence[str]) -> np.ndarray:
        return sum(state[:, self._step.holds.index(each)] for each in holds)  # type: ignore[return-value]

    def _growth(self, holds: str) -> np.ndarray:
        return self._bytes(self._after, [holds]) - self._bytes(self._before, [holds])

    def _has(self, *holds: str) -> bool:
        return bool(self._bytes(self._after, holds).any())

    def _rose(self, holds: str) -> bool:
        return bool(self._growth(holds).max() > 0)

    def _fell(self, holds: str) -> bool:
        return bool(self._growth(holds).min() < 0)

    def _holds(self, *holds: str) -> str:
        return sizes(self._bytes(self._after, holds).tolist())

    def _changed(self, holds: str) -> str:
        return sizes(abs(self._growth(holds)).tolist())

    def _sent(self) -> str:
        return sizes(size for _, size in self._event.sent.values())


def sizes(by_rank: Iterable[int]) -> str:
    """Write the ranks' bytes as one size, or as a range such as "1.2 to 1.5 MB"."""
    values = list(by_rank)
    low, high = style.size(min(values)), style.size(max(values))
    return high if low == high else f"{low.removesuffix(high[high.index(' ') :])} to {high}"


def _merged(by_rank: Sequence[Sequence[Sequence[Any]]]) -> list[Event]:
    """Line up the ranks' events. They differ if a rank skips a block, as a batch without pictures may."""
    labels = [_labels(events) for events in by_rank]
    order = labels[0]
    for own in dict.fromkeys(labels):
        if own != order:
            parts = SequenceMatcher(None, order, own, autojunk=False).get_opcodes()
            order = tuple(
                label
                for tag, start, stop, own_start, own_stop in parts
                for label in order[start:stop] + (() if tag == "equal" else own[own_start:own_stop])
            )
    merged = [Event(*label) for label in order]
    for rank, events in enumerate(by_rank):
        at = -1
        for label, (_, _, changes, *collective) in zip(labels[rank], events, strict=True):
            at = order.index(label, at + 1)
            merged[at].sent[rank] = tuple(collective[1:]) or (0, 0)
            merged[at].changes += [(rank, block, holds, size) for block, holds, size in changes]
    return [event for event in merged if event.sent]


def _labels(events: Iterable[Sequence[Any]]) -> tuple[_Label, ...]:
    labels, micro_batch = [], 0
    for kind, block, _, *collective in events:
        micro_batch += kind == "micro-batch"
        labels.append(_Label(micro_batch, kind, block, collective[0] if collective else ""))
    return tuple(labels)


def _block_labels(modules: Sequence[str]) -> list[str]:
    """Return short names: "block 3" for the entries of one list, or else what follows the common path."""
    paths = [module.split(".") for module in modules[1:]]
    shared = len(os.path.commonprefix([path[:-1] for path in paths]))  # noqa: RUF071
    names = [".".join(path[shared:]) for path in paths]
    return ["the rest" if names else "the model", *(re.sub(r"^(?=\d+$)", "block ", name) for name in names)]
