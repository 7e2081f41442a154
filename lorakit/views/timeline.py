"""The timeline view: what each rank computed and sent in one step, and which rank it waited for."""

import json
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import FigureBase

from lorakit.errors import ConfigError
from lorakit.files import StrPath, replacing
from lorakit.storage.folder import RunFolder
from lorakit.views import drawing, grid, style
from lorakit.views.drawing import PANEL_WIDTH, Box, Boxes, Control, Key, Panel, Table
from lorakit.views.markup import IF_WIDE
from lorakit.views.tables import FrozenLog, why_empty
from lorakit.views.view import View

_PHASES = style.PHASES
_BLOCK_KINDS = ("block forward", "block backward")
_MAX_LANES, _LEFT = 16, 0.62
_WAITING = Key("waiting for another rank", style.GREY, "", "-")
_RULER, _WORK, _TRACK, _GAP = 0.2, 0.24, 0.16, 0.14  # Inches.
#: More collectives than this in a row of the whole step would look like a barcode, so they become bands.
_CROWD = 20
_MAX_NUMBERED = 12  # With more blocks than this in sight, only every fifth has its number.
_COLUMNS = ["step", "rank", "kind", "module", "start", "seconds", "bytes", "waited", "waited_for"]
_WHOLE_STEP, _ALL_MODULES = "whole step", "every module"


class Timeline(View):
    """Phases, blocks and collectives of a step. Choose a `step=`, a phase to `show=`, or a `module=`."""

    def __init__(self, folder: RunFolder) -> None:
        self._samples = FrozenLog(folder.log("timeline").file)
        self._steps = self._samples.steps()
        self._tables: dict[int, pd.DataFrame] = {}
        self.empty_message = "" if self._steps else why_empty(folder, "timeline")

    def table(self) -> pd.DataFrame:
        tables = [self._at(step) for step in self._steps]
        return pd.concat(tables, ignore_index=True) if tables else pd.DataFrame(columns=_COLUMNS)

    def controls(self) -> list[Control]:
        steps = self._steps
        modules = [module for module in self._with_blocks(steps[-1])["module"].unique() if module]
        return [
            Control("step", steps, steps[-1], "slider"),
            Control("show", [_WHOLE_STEP, *_PHASES], _WHOLE_STEP, "buttons"),
            Control("module", [_ALL_MODULES, *modules], _ALL_MODULES),
        ]

    def title(self, **choices: Any) -> str:
        spans = self._at(choices["step"])
        if spans.empty:
            return f"Step {choices['step']:,}: neither the model nor the optimizer was called"
        took = f"Step {choices['step']:,} took {style.duration((spans['start'] + spans['seconds']).max())}"
        traffic = spans[~spans["kind"].isin(_PHASES)]
        if traffic.empty:
            return f"{took}, and nothing was sent"
        waiting = traffic[traffic["waited"] > 0].groupby(["rank", "waited_for"])
        waits = {pair: _covered(rows["start"], rows["waited"]) for pair, rows in waiting}
        if not waits:
            return took
        rank, other = max(waits, key=waits.__getitem__)
        return (
            f"{took}, of which rank {rank} waited {style.duration(waits[rank, other])} for rank {other:.0f}"
        )

    def notes(self, **choices: Any) -> list[str]:
        spans, module = self._at(choices["step"]), choices["module"]
        mine = spans[~spans["kind"].isin(_PHASES) & (spans["rank"] == 0)]
        if mine.empty:
            return []
        if module == _ALL_MODULES:
            totals = [
                f"{style.counted(len(rows), str(kind))} ({style.size(rows['bytes'].sum())})"
                for kind, rows in mine.groupby("kind", sort=False)
            ]
            longest = next(mine.nlargest(1, "seconds").itertuples())
            notes = [
                "A rank's top row is what it computed, block by block. The rows below are its collectives.",
                f"Rank 0 took part in {style.listed(totals)}.",
                f"The longest was the {longest.kind} {_described(longest)}.",
            ]
        else:
            notes = [
                f"Rank 0 joined the {row.kind} {_described(row)}."
                for row in mine[_in_module(mine, module)].head(6).itertuples()
            ]
        if spans["rank"].max() >= _MAX_LANES:
            notes.append(f"The first {_MAX_LANES} ranks are drawn; `.data` has all.")
        return notes

    def key(self, **choices: Any) -> list[Key]:
        return _lanes_key(self._at(choices["step"]))

    def panels(self, **choices: Any) -> list[Panel | Table]:
        spans, module = self._with_blocks(choices["step"]), choices["module"]
        if spans.empty:
            return []
        phase = spans[spans["kind"] == choices["show"]]
        windows = {"": _window(spans if phase.empty else phase)}
        if module != _ALL_MODULES:
            windows = _module_windows(spans, module, choices["show"]) or windows
        panels: list[Panel | Table] = []
        for heading, (first, last) in windows.items():
            alt = f"A lane for each rank, from {style.duration(first)} to {style.duration(last)}. "
            lanes = _Lanes(spans, first, last, "" if module == _ALL_MODULES else module, len(windows) == 1)
            alt += f"{self.title(**choices)}."
            panels.append(Panel(heading, alt, lanes.draw, lanes.height, wide=len(windows) == 1, gutter=_LEFT))
        return panels

    def chrome_trace(self, file: StrPath, *, step: int | None = None) -> Path:
        """Write a sampled step, by default the last, as a Chrome trace, which Perfetto opens."""
        if self.empty_message:
            raise ConfigError(self.empty_message)
        spans = self._with_blocks(self.choose({} if step is None else {"step": step})["step"])
        events = [event for rank, own in spans.groupby("rank") for event in _trace_events(int(rank), own)]
        path = Path(file).expanduser().absolute()
        with replacing(path) as draft:
            draft.write_text(json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}))
        return path

    def _at(self, step: int) -> pd.DataFrame:
        spans = self._with_blocks(step)
        return spans[~spans["kind"].isin(_BLOCK_KINDS)]

    def _with_blocks(self, step: int) -> pd.DataFrame:
        if step not in self._tables:
            rows = _rows(step, self._samples.at(step).get("ranks", []))
            self._tables[step] = pd.DataFrame(rows, columns=_COLUMNS)
        return self._tables[step]


def _rows(step: int, by_rank: list[list[list[Any]]]) -> list[dict[str, Any]]:
    """Return a row per span. In a collective, each rank waits until the last rank has joined."""
    rows: list[dict[str, Any]] = []
    collectives = defaultdict(list)
    for rank, spans in enumerate(by_rank):
        seen: Counter[tuple[str, str]] = Counter()
        for kind, module, start, seconds, size, group in spans:
            values = (step, rank, kind, module, start, seconds, size, 0.0, float("nan"))
            rows.append(dict(zip(_COLUMNS, values, strict=True)))
            if group:
                seen[group, kind] += 1
                collectives[group, kind, seen[group, kind]].append(rows[-1])
    for participants in collectives.values():
        last = max(participants, key=lambda row: row["start"])
        for row in participants:
            if row is not last:
                row.update(waited=min(last["start"] - row["start"], row["seconds"]), waited_for=last["rank"])
    return rows


def _in_module(spans: pd.DataFrame, module: str) -> pd.Series:
    """Return a mask of the spans that belong to this module or to one inside it."""
    return (spans["module"] == module) | spans["module"].str.startswith(f"{module}.")


def _window(spans: pd.DataFrame, margin: float = 0.0) -> tuple[float, float]:
    first, last = spans["start"].min(), (spans["start"] + spans["seconds"]).max()
    extra = max(margin * (last - first), 1e-6)
    return max(0.0, first - extra), last + extra


def _module_windows(spans: pd.DataFrame, module: str, show: str) -> dict[str, tuple[float, float]]:
    """Return a window around a module's spans in each phase of the last micro-batch, which syncs."""
    mine, windows = spans[_in_module(spans, module)], {}
    phases = list(_PHASES) if show == _WHOLE_STEP else [show]
    for phase in phases:
        bounds = spans[spans["kind"] == phase].groupby("rank").last()
        begins = mine["rank"].map(bounds["start"])
        inside = mine[mine["start"].between(begins, begins + mine["rank"].map(bounds["seconds"]))]
        if len(inside):
            windows[f"{style.shorten(module, 36)} in {phase}"] = _window(inside, margin=0.15)
    return windows or ({module: _window(mine, margin=0.15)} if len(mine) and show == _WHOLE_STEP else {})


def _covered(starts: pd.Series, lengths: pd.Series) -> float:
    """Return the length of the union of these intervals, since collectives may overlap."""
    total = reached = 0.0
    for start, length in sorted(zip(starts, lengths, strict=True)):
        total += max(0.0, start + length - max(start, reached))
        reached = max(reached, start + length)
    return total


def _described(span: Any) -> str:
    """Return what follows a collective's kind in a sentence."""
    owner = f" for {span.module}" if span.module not in ("", "(model)") else ""
    start, took = style.duration(span.start), style.duration(span.seconds)
    words = f"of {style.size(span.bytes)}{owner} at {start}. It took {took}"
    if span.waited:
        words += f", including {style.duration(span.waited)} of waiting for rank {span.waited_for:.0f}"
    return words


def _trace_events(rank: int, spans: pd.DataFrame) -> list[dict[str, Any]]:
    """Return a rank's Chrome trace events. A thread's spans can't overlap, so overlaps get more threads."""
    events: list[dict[str, Any]] = [
        {"ph": "M", "name": "process_name", "pid": rank, "args": {"name": f"rank {rank}"}}
    ]
    free_from: dict[tuple[int, str], int] = {}
    for span in spans.sort_values("start").itertuples():
        start, length = round(span.start * 1e6), round(span.seconds * 1e6)
        if span.kind in _PHASES:
            track, thread = "phases", 1
        elif span.kind in _BLOCK_KINDS:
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


def _lanes_key(spans: pd.DataFrame) -> list[Key]:
    kinds = list(spans["kind"].unique())
    entries = [Key(kind, colour) for kind, colour in (_PHASES | style.COLLECTIVES).items() if kind in kinds]
    if others := [kind for kind in kinds if kind not in _PHASES | style.COLLECTIVES]:
        entries.append(Key(others[0] if len(others) == 1 else "other collectives", style.OLIVE))
    return [*entries, _WAITING] if spans["waited"].any() else entries


class _Lanes:
    """Draws a lane per rank: a row for its phases and blocks, and below it a row for each kind of collective.

    The window is from `first` to `last` seconds. If a module is `marked`, the others are pale. Boxes are
    labelled if they have room, and there is more of that if the panel `is_wide` and the page is too.
    """

    def __init__(self, spans: pd.DataFrame, first: float, last: float, marked: str, is_wide: bool) -> None:
        self._ranks = min(int(spans["rank"].max()) + 1, _MAX_LANES)
        self._tracks = [kind for kind in style.COLLECTIVES if kind in set(spans["kind"])] or ["other"]
        self._blocks = grid.block_labels(spans["module"][spans["kind"].isin(_BLOCK_KINDS)])
        inside = (spans["start"] + spans["seconds"] > first) & (spans["start"] < last)
        shown = spans[inside & (spans["rank"] < self._ranks)].sort_values("start")
        self._spans = shown.assign(is_marked=_in_module(shown, marked) if marked else True)
        self._first, self._last, self._is_zoomed = first, last, bool(marked)
        self._inch = (last - first) / (PANEL_WIDTH - _LEFT - 0.25)  # In seconds.
        self._wide_inch = self._inch / 2.1 if is_wide else self._inch
        self._crowd = _CROWD * _window(spans)[1] / (last - first)
        self._stride = 5 if shown["module"][shown["kind"].isin(_BLOCK_KINDS)].nunique() > _MAX_NUMBERED else 1
        self._track = _TRACK if self._ranks <= 4 else _TRACK / 2
        self._lane = _WORK + self._track * len(self._tracks) + _GAP
        self.height = _RULER + self._ranks * self._lane + 0.38

    def draw(self, figure: FigureBase) -> None:
        unit, self._scale = ("seconds", 1) if self._last > 2 else ("milliseconds", 1000)
        self._axes = drawing.axes(figure, f"{unit} since the step began", left=_LEFT, top=_RULER)
        self._axes.grid(False)
        across, down = (self._first * self._scale, self._last * self._scale), (self._ranks * self._lane, 0)
        self._axes.set(xlim=across, ylim=down, yticks=[])
        self._layers: tuple[list[Box], ...] = ([], [])
        for rank, spans in self._spans.groupby("rank"):
            top = rank * self._lane
            drawing.write(figure, _LEFT - 0.07, _RULER + top + _WORK / 2, f"rank {rank}", ha="right")
            if rank:
                self._axes.axhline(top - _GAP / 2, color=style.GRID, linewidth=0.8)
            is_work = spans["kind"].isin([*_PHASES, *_BLOCK_KINDS])
            for span in spans[is_work].itertuples():
                self._add_work(span, top)
            phases = spans[spans["kind"].isin(_PHASES)]
            edges = np.sort([*phases["start"], *(phases["start"] + phases["seconds"])])
            for kind, alike in spans[~is_work].groupby("kind"):
                track = self._tracks.index(kind) if kind in self._tracks else len(self._tracks) - 1
                for _, in_phase in alike.groupby(np.searchsorted(edges, alike["start"], "right")):
                    as_band = len(alike) > self._crowd and len(in_phase) > 3
                    self._add_collectives(in_phase, top + _WORK + 0.02 + track * self._track, as_band)
        for boxes in self._layers:
            self._axes.add_artist(Boxes(boxes, self._axes.transData))

    def _add_work(self, span: Any, top: float) -> None:
        phase, took, end = (
            span.kind.removeprefix("block "),
            style.duration(span.seconds),
            span.start + span.seconds,
        )
        colour = _PHASES[phase]
        if span.kind in _PHASES:  # It is pale where blocks are drawn over it.
            colour = style.tint(colour, 0.35) if self._blocks and phase != "optimizer" else colour
            box = self._box(0, span.start, end, top, _WORK, colour, f"{phase} on rank {span.rank}: {took}")
            if span.rank == 0:
                self._label(box._replace(top=-_RULER, height=_RULER, colour=style.PAPER), phase)
            return
        end -= min(self._wide_inch / 60, span.seconds / 3)  # A gap shows where the next block begins.
        colour = colour if span.is_marked else style.tint(colour, 0.3)
        box = self._box(1, span.start, end, top, _WORK, colour, f"{span.module}\n{phase}: {took}")
        stack, number = self._blocks[span.module]
        if self._is_zoomed and span.is_marked:
            self._label(box, took)
        elif int(number or 0) % self._stride == 0:
            spare = box.width * (self._stride - 1) / 4  # The label may reach over the blocks that have none.
            self._label(
                box._replace(left=box.left - spare, width=box.width + 2 * spare), f"{stack} {number}".strip()
            )

    def _add_collectives(self, spans: pd.DataFrame, top: float, as_band: bool) -> None:
        """Add collectives of one kind. A band says how many it covers, and has each along its lower edge."""
        kind = spans["kind"].iloc[0]
        colour, height = style.COLLECTIVES.get(kind, style.OLIVE), self._track - 0.02
        if as_band:
            count, size = style.counted(len(spans), kind), style.size(spans["bytes"].sum())
            band = self._box(0, *_window(spans), top, height, style.tint(colour, 0.3), f"{count}: {size}")
            self._label(band._replace(height=height - 0.02), count)
            top, height = top + height - 0.01, 0.025
        for span in spans.itertuples():
            joined, end = span.start + span.waited, span.start + span.seconds
            tip = (
                f"{span.module}\n{kind} of {style.size(span.bytes)}: {style.duration(span.seconds)}".lstrip()
            )
            if span.waited:
                tip += f", {style.duration(span.waited)} waiting for rank {span.waited_for:.0f}"
                self._box(1, span.start, joined, top + height / 2 - 0.008, 0.016, _WAITING.colour, "")
            box = self._box(
                1, joined, end, top, height, colour if span.is_marked else style.tint(colour, 0.25), tip
            )
            if span.is_marked:
                self._label(box, style.size(span.bytes))

    def _box(
        self, layer: int, start: float, end: float, top: float, height: float, colour: str, tip: str
    ) -> Box:
        left, right = (min(max(time, self._first), self._last) for time in (start, end))
        # The shortest span that has a tooltip is still wide enough to see.
        width = max(
            right - left, self._wide_inch / 50 if tip and end > self._first and start < self._last else 0
        )
        box = Box(left * self._scale, top, width * self._scale, height, colour, tip)
        if width:
            self._layers[layer].append(box)
        return box

    def _label(self, box: Box, text: str) -> None:
        """Write `text` in the box if it fits, which it may do only on a wide page."""
        needed = (style.CHARACTER * len(text) + 0.06) * self._scale
        if box.height > 0.1 and box.width > needed * self._wide_inch:
            look: Any = {"size": style.TEXT_SIZE, "color": style.text_colour_on(box.colour), "ha": "center"}
            look["gid"] = None if box.width > needed * self._inch else IF_WIDE
            self._axes.text(
                box.left + box.width / 2, box.top + box.height / 2, text, va="center_baseline", **look
            )
