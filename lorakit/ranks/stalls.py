"""Finds out where each rank is, and whether the ranks that wait in a collective can ever go on.

A rank reads its own `Position` from its stack and from torch's flight recorder. The caller compares them.
"""

import linecache
import os
import re
import site
import sysconfig
import traceback
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import FrameType

import torch
import torch.distributed as dist

from lorakit.compat.distributed import operation_counts, recent_collectives
from lorakit.ranks.job import name_cells, name_ranks

_LIBRARIES = (
    *(str(Path(file).parent) for file in (torch.__file__, Path(__file__).parent)),
    *(sysconfig.get_path("stdlib"), *site.getsitepackages(), "<frozen"),
)
# Reading the process groups can raise these while the rank's main thread is changing them.
_GROUPS_CHANGING = (RuntimeError, ValueError, KeyError)
_PLURALS = {"is": "are", "has": "have", "waits": "wait", "doesn't": "don't"}
_BLOCKING_CALL = re.compile("all_|barrier|broadcast|gather|monitored|new_|recv|reduce|scatter|send")


@dataclass(frozen=True)
class Wait:
    """A communication that hasn't finished. `number` is its place among `group`'s collectives, or 0."""

    name: str
    peers: frozenset[int]
    group: str = ""
    number: int = 0


@dataclass(frozen=True)
class Position:
    """What one rank is doing. Equal positions mean that it has made no visible progress."""

    doing: str
    line: str = ""
    wait: Wait | None = None
    counts: dict[str, int] = field(default_factory=dict)


def locate(frame: FrameType | None) -> Position:
    """On a rank: its position, given the innermost frame of its job, or None if it is idle."""
    if frame is None:
        # The flight recorder marks NCCL's collectives as finished too late to be of use between jobs.
        with suppress(*_GROUPS_CHANGING):
            in_flight = (wait for wait in collective_status()[1] if not wait.group.startswith("nccl"))
            return Position("is idle", wait=next(in_flight, None))
        return Position("is idle")
    stack = [frame for frame, _ in traceback.walk_stack(frame)]
    frame = next((frame for frame in stack if not frame.f_code.co_filename.startswith(_LIBRARIES)), stack[0])
    line = f'File "{frame.f_code.co_filename}", line {frame.f_lineno}, in {frame.f_code.co_name}'
    line += f"\n    {_source_line(frame)}".rstrip()
    try:
        wait, counts = _find_wait(stack), operation_counts()
    except _GROUPS_CHANGING:
        wait, counts = None, {}
    return Position(f"waits in {wait.name}" if wait else "is running", line, wait, counts)


def _source_line(frame: FrameType) -> str:
    return linecache.getline(frame.f_code.co_filename, frame.f_lineno or 0).strip()


def _find_wait(stack: list[FrameType]) -> Wait | None:
    c10d, innermost = dist.distributed_c10d.__file__, stack[0].f_code
    calls = [f for f in stack if f.f_code.co_filename == c10d and _BLOCKING_CALL.match(f.f_code.co_name)]
    called = calls[-1].f_code.co_name if calls else None
    if unfinished := collective_status()[1]:
        return replace(unfinished[0], name=called or unfinished[0].name)
    # The recorder misses sends, receives and the making of groups, so those are read off the stack.
    if not innermost.co_filename.startswith(_LIBRARIES) and ".wait()" in _source_line(stack[0]):
        return Wait("recv or send", frozenset(range(dist.get_world_size())) - {dist.get_rank()})
    if called is None or innermost.co_filename != c10d or "object" in innermost.co_name:
        return None  # Inside a call such as `broadcast_object_list`, the rank may only be pickling.
    arguments = calls[-1].f_locals
    members = dist.get_process_group_ranks(arguments.get("group") or dist.group.WORLD)
    if called.startswith(("send", "recv")):
        index = arguments.get("group_src", arguments.get("group_dst"))
        peer = arguments.get("src", arguments.get("dst")) if index is None else members[index]
        members = members if peer is None else [peer]
    return Wait(called, frozenset(arguments.get("ranks") or members) - {dist.get_rank()})


def collective_status() -> tuple[dict[str, int], list[Wait]]:
    """On a rank: how many collectives it has begun in each group, and those unfinished, oldest first."""
    # These counts include sends and receives, so they are used only for groups that the recorder has dropped.
    begun = operation_counts()
    counts, unfinished = dict(begun), []
    for name, group, number, members, finished in recent_collectives():
        counts[group] = min(number, begun.get(group, 0))  # A destroyed group may have had this name.
        if not finished:
            unfinished.append(Wait(name, frozenset(members) - {dist.get_rank()}, group, number))
    return counts, unfinished


def has_sent_or_received() -> bool:
    """On a rank: whether it has used send or recv, which gloo counts and the flight recorder doesn't."""
    recorded = list(recent_collectives())
    last = {group: number for _, group, number, _, _ in recorded}
    is_full = len(recorded) >= int(os.environ.get("TORCH_FR_BUFFER_SIZE", 0))
    return any(
        begun > last.get(group, begun if is_full else 0)
        for group, begun in operation_counts().items()
        if group.startswith("gloo")
    )


def is_abandoned(wait: Wait, ended: Mapping[int, Mapping[str, int]], *, overdue: bool) -> bool:
    """Whether it waits for a rank that has left the job. `ended` holds those ranks' collective counts."""
    gone = wait.peers & ended.keys()
    if wait.number:
        return any(ended[rank].get(wait.group, 0) < wait.number for rank in gone)
    # Without a count, the peer may have done its part, so only a long wait proves anything. A recv from any
    # rank is abandoned only when all of them have left.
    return overdue and bool(gone) and (gone == wait.peers or not wait.name.startswith("recv"))


def is_deadlock(waits: Mapping[int, Wait | None]) -> bool:
    """Whether every rank waits, and none of them in a call that its peers are in too."""

    def meet(one: Wait, other: Wait | None) -> bool:
        if other is None or one.name.startswith(("send", "recv")):
            return other is None or {one.name[:4], other.name[:4]} == {"send", "recv"}
        return (one.name, one.group, one.number) == (other.name, other.group, other.number)

    def can_finish(wait: Wait | None) -> bool:
        if wait is None:
            return True
        enough = any if wait.name.startswith("recv") else all
        return enough(peer in waits and meet(wait, waits[peer]) for peer in wait.peers)

    return not any(map(can_finish, waits.values()))


class PlainText(str):
    """Text that a notebook shows as it is, without quotes."""

    __repr__ = str.__str__


def describe(positions: Mapping[int, Position]) -> PlainText:
    """One line for each position, with the ranks that are there."""
    places: dict[tuple[str, str], list[int]] = {}
    for rank, position in sorted(positions.items()):
        places.setdefault((position.doing, position.line), []).append(rank)
    lines = []
    for (doing, line), ranks in places.items():
        verb, rest = doing.split(" ", 1)
        verb = _PLURALS[verb] if len(ranks) > 1 else verb
        lines.append(f"{name_ranks(ranks)} {verb} {rest}" + (f" at {line}" if line else ""))
    return PlainText(name_cells("\n".join(lines)))
