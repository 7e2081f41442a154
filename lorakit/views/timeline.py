"""The timeline view: what each rank computed and sent in one step, and which rank it waited for."""

import json
import re
from collections import Counter, defaultdict
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import FigureBase

from lorakit.errors import ConfigError
from lorakit.files import StrPath, replacing
from lorakit.storage.folder import RunFolder
from lorakit.views import drawing, style
from lorakit.views.drawing import PANEL_WIDTH, Box, Boxes, Control, Key, Panel, Table
from lorakit.views.markup import IF_WIDE
from lorakit.views.tables import FrozenLog, why_empty
from lorakit.views.view import View

#: The opacity of the rank's colour in each phase.
_PHASES = {"forward": 0.3, "backward": 0.55, "optimizer": 1.0}
_BLOCK_KINDS = ("block forward", "block backward")
_MAX_LANES, _LEFT = 16, 0.62
_TRAFFIC = {"all-gather": style.INDIGO, "reduce-scatter": style.ROSE, "all-reduce": style.INK}
_WAITING = style.tint(style.GREY, 0.45)
_UPPER, _LOWER = (0.06, 0.46), (0.55, 0.33)  # Top and height, in lanes.
_RULER = 0.2  # Inches.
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
        return f"{took}; rank {rank} waited {style.duration(waits[rank, other])} of it for rank {other:.0f}"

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
            notes = [f"Rank 0 took part in {', '.join(totals)}.", f"The longest: {_described(longest)}."]
        else:
            notes = [
                f"On rank 0: {_described(row)}."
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
            draw = partial(_draw_lanes, spans, first, last, "" if module == _ALL_MODULES else module)
            shape: Any = {"wide": len(windows) == 1, "gutter": _LEFT}
            panels.append(
                Panel(heading, f"{alt}{self.title(**choices)}.", draw, _lanes_height(spans), **shape)
            )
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
    what = f"{span.kind} of {style.size(span.bytes)}" + (f" for {span.module}" if span.module else "")
    waiting = (
        f", {style.duration(span.waited)} of it waiting for rank {span.waited_for:.0f}" if span.waited else ""
    )
    return f"{what} at {style.duration(span.start)}, which took {style.duration(span.seconds)}{waiting}"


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
    kinds = [kind for kind in spans["kind"].unique() if kind not in _PHASES]
    entries = [Key(phase, style.tint(style.rank_colour(0), strength)) for phase, strength in _PHASES.items()]
    entries += [Key(kind, colour) for kind, colour in _TRAFFIC.items() if kind in kinds]
    if others := [kind for kind in kinds if kind not in _TRAFFIC]:
        entries.append(Key(others[0] if len(others) == 1 else "other", style.OLIVE))
    return [*entries, Key("waiting", _WAITING)] if kinds else entries


def _lanes_height(spans: pd.DataFrame) -> float:
    count = _lane_count(spans)
    return _RULER + 0.4 + count * (0.75 if count <= 4 else 0.48)


def _draw_lanes(spans: pd.DataFrame, first: float, last: float, marked: str, figure: FigureBase) -> None:
    """Draw a lane per rank, with its phases and blocks above and its collectives below.

    The window is from `first` to `last` seconds. If a module is `marked`, the others are pale.
    """
    count = _lane_count(spans)
    unit, scale = ("seconds", 1) if last > 10 else ("milliseconds", 1000)
    axes = drawing.axes(figure, f"{unit} since the step began", left=_LEFT, top=_RULER)
    axes.grid(False)
    axes.set(xlim=(first * scale, last * scale), ylim=(count, 0), yticks=[])
    lane = (drawing.inches(figure)[1] - _RULER - 0.38) / count
    for rank in range(count):
        drawing.write(figure, _LEFT - 0.07, _RULER + (rank + 0.45) * lane, f"rank {rank}", ha="right")
    shown = spans[
        (spans["rank"] < count) & (spans["start"] + spans["seconds"] > first) & (spans["start"] < last)
    ]
    is_marked = _in_module(shown, marked) if marked else [True] * len(shown)
    painter = _Painter(axes, scale, is_zoomed=bool(marked))
    for span, highlighted in zip(shown.itertuples(), is_marked, strict=True):
        painter.add(span, highlighted)
    painter.finish()
    blocks = shown[(shown["rank"] == 0) & shown["module"].str.contains(r"\d")]
    # The first release stored no block spans. Without them, the collectives give the blocks' numbers.
    if blocks["kind"].isin(_BLOCK_KINDS).any():
        blocks = blocks[blocks["kind"].isin(_BLOCK_KINDS)]
    if len(blocks):
        drawing.write(figure, _LEFT - 0.07, _RULER / 2, "block", ha="right", color=style.FAINT)
        painter.number_blocks(blocks)


def _lane_count(spans: pd.DataFrame) -> int:
    return min(int(spans["rank"].max()) + 1, _MAX_LANES)


class _Painter:
    """Turns spans into boxes, and labels those that have room. A wide page has room for more labels."""

    def __init__(self, axes: Axes, scale: float, *, is_zoomed: bool) -> None:
        self._axes, self._scale = axes, scale
        self._first, self._last = axes.get_xlim()
        self._inch = (self._last - self._first) / (PANEL_WIDTH - _LEFT - 0.25)
        self._wide_inch = self._inch if is_zoomed else self._inch / 2.1
        self._layers: tuple[list[Box], ...] = ([], [], [], [])  # Phases, blocks, waiting and collectives.
        self._is_zoomed = is_zoomed

    def add(self, span: Any, highlighted: bool) -> None:
        start, end, took = span.start, span.start + span.seconds, style.duration(span.seconds)
        if span.kind in _PHASES:
            colour = style.tint(style.rank_colour(span.rank), _PHASES[span.kind])
            box = self._box(0, span, start, end, colour, f"{span.kind} on rank {span.rank}: {took}")
            if not self._is_zoomed:
                self._label(box, span.kind)
        elif span.kind in _BLOCK_KINDS:
            colour = style.tint(style.rank_colour(span.rank), 0.4 if highlighted else 0.12)
            box = self._box(1, span, start, end, colour, f"{span.module}\n{span.kind[6:]}: {took}")
            if self._is_zoomed and highlighted:
                self._label(box, took)
        else:
            tip = f"{span.module}\n{span.kind} of {style.size(span.bytes)}: {took}".lstrip()
            if span.waited:
                tip += f", {style.duration(span.waited)} waiting for rank {span.waited_for:.0f}"
                is_long = span.waited * self._scale > self._wide_inch / 20
                pale = _WAITING if highlighted else style.tint(style.GREY, 0.15)
                self._box(2, span, start, start + span.waited, pale, tip if is_long else "")
            colour = _TRAFFIC.get(span.kind, style.OLIVE)
            box = self._box(
                3, span, start + span.waited, end, colour if highlighted else style.tint(colour, 0.2), tip
            )
            if highlighted:
                self._label(box, style.size(span.bytes))

    def finish(self) -> None:
        for boxes in self._layers:
            self._axes.add_artist(Boxes(boxes, self._axes.transData))

    def number_blocks(self, spans: pd.DataFrame) -> None:
        """Write the numbers of rank 0's blocks above the lanes, as many as fit."""
        placed = dict.fromkeys((self._inch, self._wide_inch), self._first - self._inch)
        last_number = ""
        for span in spans.sort_values("start").itertuples():
            start, end = span.start * self._scale, (span.start + span.seconds) * self._scale
            middle = (max(start, self._first) + min(end, self._last)) / 2
            number = re.findall(r"\d+", span.module)[0]
            if middle - placed[self._wide_inch] < 0.24 * self._wide_inch:
                continue
            if number == last_number and span.kind not in _BLOCK_KINDS:
                continue
            fits_narrow_page = middle - placed[self._inch] >= 0.24 * self._inch
            placed[self._wide_inch], last_number = middle, number
            if fits_narrow_page:
                placed[self._inch] = middle
            self._text(middle, 0, number, style.INK, "bottom", fits_narrow_page)

    def _box(self, layer: int, span: Any, start: float, end: float, colour: str, tip: str) -> Box:
        left, right = (min(max(time * self._scale, self._first), self._last) for time in (start, end))
        top, height = _UPPER if layer < 2 else _LOWER
        width = right - left
        if layer == 1:  # A gap shows where one block ends and the next begins.
            width = max(width - self._wide_inch / 90, width / 2)
        elif layer == 3 and width:  # The shortest collective still gets a hairline.
            width = max(width, self._wide_inch / 90)
        box = Box(left, span.rank + top, width, height, colour, tip)
        if width:
            self._layers[layer].append(box)
        return box

    def _label(self, box: Box, text: str) -> None:
        needed = style.CHARACTER * len(text) + 0.08
        if box.width > needed * self._wide_inch:
            x, y = box.left + box.width / 2, box.top + box.height / 2
            colour = style.text_colour_on(box.colour)
            self._text(x, y, text, colour, "center_baseline", box.width > needed * self._inch)

    def _text(self, x: float, y: float, text: str, colour: str, align: str, fits_narrow_page: bool) -> None:
        look: dict[str, Any] = {"size": style.TEXT_SIZE, "color": colour, "ha": "center", "va": align}
        self._axes.text(x, y, text, gid=None if fits_narrow_page else IF_WIDE, **look)
