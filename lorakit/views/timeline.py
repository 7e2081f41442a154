"""One step as a lane per rank: what it computed, what it sent, and for whom it waited."""

import json
from collections import Counter, defaultdict
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from lorakit.errors import ConfigError
from lorakit.files import StrPath, replacing
from lorakit.storage.folder import RunFolder
from lorakit.views import lanes, style
from lorakit.views.lanes import BLOCK_KINDS, PHASES
from lorakit.views.parts import Control, Key, Panel, Table
from lorakit.views.tables import NO_STEPS, FrozenLog
from lorakit.views.view import View

_COLUMNS = ["step", "rank", "kind", "module", "start", "seconds", "bytes", "waited", "waited_for"]
_WHOLE, _EVERY = "whole step", "every module"


class Timeline(View):
    """Phases, blocks and collectives of a step. Choose a `step=`, a phase to `show=`, or a `module=`."""

    def __init__(self, folder: RunFolder) -> None:
        self._samples = FrozenLog(folder.log("timeline").file)
        self._steps = self._samples.steps()
        self._tables: dict[int, pd.DataFrame] = {}
        self.nothing = "" if self._steps else NO_STEPS

    def table(self) -> pd.DataFrame:
        tables = [self._at(step) for step in self._steps]
        return pd.concat(tables, ignore_index=True) if tables else pd.DataFrame(columns=_COLUMNS)

    def controls(self) -> list[Control]:
        steps = self._steps
        modules = [module for module in self._with_blocks(steps[-1])["module"].unique() if module]
        return [
            Control("step", steps, steps[-1], "slider"),
            Control("show", [_WHOLE, *PHASES], _WHOLE, "buttons"),
            Control("module", [_EVERY, *modules], _EVERY),
        ]

    def title(self, **choices: Any) -> str:
        spans = self._at(choices["step"])
        if spans.empty:
            return f"Step {choices['step']:,}: neither the model nor the optimizer was called"
        took = f"Step {choices['step']:,} took {style.duration((spans['start'] + spans['seconds']).max())}"
        traffic = spans[~spans["kind"].isin(PHASES)]
        if traffic.empty:
            return f"{took}, and nothing was sent"
        waiting = traffic[traffic["waited"] > 0].groupby(["rank", "waited_for"])
        waits = {pair: _covered(rows["start"], rows["waited"]) for pair, rows in waiting}
        if not waits:
            return took
        rank, other = max(waits, key=waits.__getitem__)
        return f"{took}; rank {rank} waited {style.duration(waits[rank, other])} of it for rank {other:.0f}"

    def notes(self, **choices: Any) -> list[str]:
        spans, module = self._at(choices["step"]), choices["module"]
        mine = spans[~spans["kind"].isin(PHASES) & (spans["rank"] == 0)]
        if mine.empty:
            return []
        if module == _EVERY:
            totals = [
                f"{style.counted(len(rows), str(kind))} ({style.size(rows['bytes'].sum())})"
                for kind, rows in mine.groupby("kind", sort=False)
            ]
            longest = next(mine.nlargest(1, "seconds").itertuples())
            notes = [f"Rank 0 took part in {', '.join(totals)}.", f"The longest: {_described(longest)}."]
        else:
            notes = [
                f"On rank 0: {_described(row)}."
                for row in mine[lanes.belongs(mine, module)].head(6).itertuples()
            ]
        if spans["rank"].max() >= lanes.MOST:
            notes.append(f"The first {lanes.MOST} ranks are drawn; `.data` has all.")
        return notes

    def key(self, **choices: Any) -> list[Key]:
        return lanes.key(self._at(choices["step"]))

    def panels(self, **choices: Any) -> list[Panel | Table]:
        spans, module = self._with_blocks(choices["step"]), choices["module"]
        if spans.empty:
            return []
        phase = spans[spans["kind"] == choices["show"]]
        windows = {"": _window(spans if phase.empty else phase)}
        if module != _EVERY:
            windows = _visits(spans, module, choices["show"]) or windows
        panels: list[Panel | Table] = []
        for heading, (first, last) in windows.items():
            alt = f"A lane for each rank, from {style.duration(first)} to {style.duration(last)}. "
            draw = partial(lanes.draw, spans, first, last, "" if module == _EVERY else module)
            shape: Any = {"wide": len(windows) == 1, "gutter": lanes.LEFT}
            panels.append(
                Panel(heading, f"{alt}{self.title(**choices)}.", draw, lanes.height(spans), **shape)
            )
        return panels

    def chrome_trace(self, file: StrPath, *, step: int | None = None) -> Path:
        """Write a sampled step, by default the last, as a Chrome trace, which Perfetto opens."""
        if self.nothing:
            raise ConfigError(self.nothing)
        spans = self._with_blocks(self.choose({} if step is None else {"step": step})["step"])
        events = [event for rank, own in spans.groupby("rank") for event in _trace_events(int(rank), own)]
        path = Path(file).expanduser().absolute()
        with replacing(path) as draft:
            draft.write_text(json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}))
        return path

    def _at(self, step: int) -> pd.DataFrame:
        spans = self._with_blocks(step)
        return spans[~spans["kind"].isin(BLOCK_KINDS)]

    def _with_blocks(self, step: int) -> pd.DataFrame:
        if step not in self._tables:
            rows = _rows(step, self._samples.at(step).get("ranks", []))
            self._tables[step] = pd.DataFrame(rows, columns=_COLUMNS)
        return self._tables[step]


def _window(spans: pd.DataFrame, margin: float = 0.0) -> tuple[float, float]:
    first, last = spans["start"].min(), (spans["start"] + spans["seconds"]).max()
    extra = max(margin * (last - first), 1e-6)
    return max(0.0, first - extra), last + extra


def _visits(spans: pd.DataFrame, module: str, show: str) -> dict[str, tuple[float, float]]:
    """Windows around a module's spans: in each phase, of the last micro-batch, which has the sync."""
    mine, windows = spans[lanes.belongs(spans, module)], {}
    phases = list(PHASES) if show == _WHOLE else [show]
    for phase in phases:
        bounds = spans[spans["kind"] == phase].groupby("rank").last()
        begins = mine["rank"].map(bounds["start"])
        inside = mine[mine["start"].between(begins, begins + mine["rank"].map(bounds["seconds"]))]
        if len(inside):
            windows[f"{style.shorten(module, 36)} in {phase}"] = _window(inside, margin=0.15)
    return windows or ({module: _window(mine, margin=0.15)} if len(mine) and show == _WHOLE else {})


def _trace_events(rank: int, spans: pd.DataFrame) -> list[dict[str, Any]]:
    """A process for the rank. Spans of one thread may not overlap, so those that do get more threads."""
    events: list[dict[str, Any]] = [
        {"ph": "M", "name": "process_name", "pid": rank, "args": {"name": f"rank {rank}"}}
    ]
    free_from: dict[tuple[int, str], int] = {}
    for span in spans.sort_values("start").itertuples():
        start, length = round(span.start * 1e6), round(span.seconds * 1e6)
        if span.kind in PHASES:
            track, thread = "phases", 1
        elif span.kind in BLOCK_KINDS:
            track, thread = "blocks", 1001
        else:
            track, thread = "collectives", 2001
        while free_from.get((thread, track), 0) > start:
            thread += 1
        free_from[thread, track] = start + length
        details = {"module": span.module, "bytes": span.bytes}
        if span.waited:
            details |= {"waited_seconds": span.waited, "waited_for_rank": int(span.waited_for)}
        name = f"{span.kind.removeprefix('block ')} {span.module}".strip()
        place = {"pid": rank, "tid": thread, "ts": start, "dur": length}
        events.append({"ph": "X", "name": name, "cat": track, **place, "args": details})
    for thread, track in free_from:
        events.append({"ph": "M", "name": "thread_name", "pid": rank, "tid": thread, "args": {"name": track}})
    return events


def _covered(starts: pd.Series, lengths: pd.Series) -> float:
    """How long these intervals last together. Several collectives may be under way at once."""
    total = reached = 0.0
    for start, length in sorted(zip(starts, lengths, strict=True)):
        total += max(0.0, start + length - max(start, reached))
        reached = max(reached, start + length)
    return total


def _described(span: Any) -> str:
    what = f"{span.kind} of {style.size(span.bytes)}" + (f" for {span.module}" if span.module else "")
    waiting = (
        f", {style.duration(span.waited)} of it waiting for rank {span.waited_for:.0f}" if span.waited else ""
    )
    return f"{what} at {style.duration(span.start)}, which took {style.duration(span.seconds)}{waiting}"


def _rows(step: int, by_rank: list[list[list[Any]]]) -> list[dict[str, Any]]:
    """A collective can't go on before its last rank arrives, so until then the others wait for that one."""
    rows: list[dict[str, Any]] = []
    meetings = defaultdict(list)
    for rank, spans in enumerate(by_rank):
        seen: Counter[tuple[str, str]] = Counter()
        for kind, module, start, seconds, size, group in spans:
            values = (step, rank, kind, module, start, seconds, size, 0.0, float("nan"))
            rows.append(dict(zip(_COLUMNS, values, strict=True)))
            if group:
                seen[group, kind] += 1
                meetings[group, kind, seen[group, kind]].append(rows[-1])
    for meeting in meetings.values():
        last = max(meeting, key=lambda row: row["start"])
        for row in meeting:
            if row is not last:
                row.update(waited=min(last["start"] - row["start"], row["seconds"]), waited_for=last["rank"])
    return rows
