"""One step as a lane per rank: what it computed, what it sent, and for whom it waited."""

from collections import Counter, defaultdict
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from lorakit.runs.folder import RunFolder
from lorakit.views import style
from lorakit.views.controls import Control
from lorakit.views.tables import NO_STEPS
from lorakit.views.view import View

_COLUMNS = ["step", "rank", "kind", "module", "start", "seconds", "bytes", "waited", "waited_for"]
_PHASES = {"forward": 0.35, "backward": 0.65, "optimizer": 1.0}  # How strongly each takes the rank's colour.
_TRAFFIC = {"all-gather": "#332288", "reduce-scatter": "#aa3377", "all-reduce": "#1c1c1c"}
_OTHER, _WAITING = "#999933", "#c4c7cc"
_WHOLE, _EVERY = "whole step", "every module"
_MOST_LANES, _LANE, _INCHES = 16, 0.72, 8.9


class Timeline(View):
    """Phases and collectives of a step. Choose a `step=`, a phase to `show=`, and a `module=` to mark."""

    def __init__(self, folder: RunFolder) -> None:
        self._samples = folder.log("timeline")
        self._tables: dict[int, pd.DataFrame] = {}
        self.nothing = "" if self._samples.steps() else NO_STEPS

    def table(self) -> pd.DataFrame:
        tables = [self._at(step) for step in self._samples.steps()]
        return pd.concat(tables, ignore_index=True) if tables else pd.DataFrame(columns=_COLUMNS)

    def controls(self) -> list[Control]:
        steps = self._samples.steps()
        modules = [module for module in self._at(steps[-1])["module"].unique() if module]
        return [
            Control("step", steps, steps[-1], "slider"),
            Control("show", [_WHOLE, *_PHASES], _WHOLE, "buttons"),
            Control("module", [_EVERY, *modules], _EVERY),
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
                for row in mine[mine["module"] == module].head(6).itertuples()
            ]
        if spans["rank"].max() >= _MOST_LANES:
            notes.append(f"The first {_MOST_LANES} ranks are drawn; `.data` has all.")
        return notes

    def height(self, **choices: Any) -> float:
        return 1.5 + self._lanes(choices["step"]) * _LANE

    def draw(self, figure: Figure, **choices: Any) -> None:
        spans, lanes = self._at(choices["step"]), self._lanes(choices["step"])
        if spans.empty:
            return
        unit, scale = ("seconds", 1) if spans["start"].max() > 10 else ("milliseconds", 1000)
        spans = spans.assign(**{key: spans[key] * scale for key in ("start", "seconds", "waited")})
        window = spans[spans["kind"] == choices["show"]]
        window = spans if window.empty else window
        first, last = window["start"].min(), (window["start"] + window["seconds"]).max()
        axes = style.panel(figure, (0.85, 0.9, _INCHES, lanes * _LANE), x=f"{unit} since the step began")
        axes.grid(False)
        axes.set(xlim=(first, max(last, first + 1e-3)), ylim=(lanes, 0))
        axes.set_yticks([lane + 0.45 for lane in range(lanes)], [f"rank {lane}" for lane in range(lanes)])
        axes.locator_params(axis="x", nbins=9)
        _draw_spans(axes, spans[spans["rank"] < lanes], choices["module"])
        kinds = [kind for kind in spans["kind"].unique() if kind not in _PHASES]
        colours = {phase: style.tint(style.rank_colour(0), strength) for phase, strength in _PHASES.items()}
        colours |= {kind: colour for kind, colour in _TRAFFIC.items() if kind in kinds}
        if others := [kind for kind in kinds if kind not in _TRAFFIC]:
            colours[others[0] if len(others) == 1 else "other"] = _OTHER
        if kinds:
            colours["waiting"] = _WAITING
        style.legend(figure, 0.2, 0.55, [Patch(facecolor=c, label=label) for label, c in colours.items()])

    def _lanes(self, step: int) -> int:
        ranks = self._at(step)["rank"]
        return min(int(ranks.max()) + 1, _MOST_LANES) if len(ranks) else 1

    def _at(self, step: int) -> pd.DataFrame:
        if step not in self._tables:
            self._tables[step] = pd.DataFrame(
                _rows(step, self._samples.at(step).get("ranks", [])), columns=_COLUMNS
            )
        return self._tables[step]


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


def _draw_spans(axes: Axes, spans: pd.DataFrame, marked: str) -> None:
    first, last = axes.get_xlim()
    inch = (last - first) / _INCHES
    bars: list[tuple[float, float, float, float, str]] = []
    for span in spans.itertuples():
        start, end = span.start + span.waited, span.start + span.seconds
        if span.kind in _PHASES:
            colour = style.tint(style.rank_colour(span.rank), _PHASES[span.kind])
            top, bottom, label = span.rank + 0.08, span.rank + 0.5, span.kind
        else:
            strength = 1 if marked in (_EVERY, span.module) else 0.15
            colour = style.tint(_TRAFFIC.get(span.kind, _OTHER), strength)
            top, bottom, label = span.rank + 0.54, span.rank + 0.84, ".".join(span.module.split(".")[-2:])
            bars.insert(0, (span.start, start, top, bottom, style.tint(_WAITING, strength)))
        # The shortest collective still gets a hairline.
        bars.append((start, max(end, start + inch / 100), top, bottom, colour))
        left, right = max(start, first), min(end, last)
        if label and right - left > inch * (0.07 * len(label) + 0.05):
            look = {"size": 9 if span.kind in _PHASES else 8, "color": style.text_colour_on(colour)}
            axes.text((left + right) / 2, (top + bottom) / 2, label, look, ha="center", va="center")
    corners = [
        [(left, top), (right, top), (right, bottom), (left, bottom)] for left, right, top, bottom, _ in bars
    ]
    axes.add_collection(
        PolyCollection(corners, facecolors=[bar[-1] for bar in bars], linewidths=0), autolim=False
    )


def _rows(step: int, by_rank: list[list[list[Any]]]) -> list[list[Any]]:
    """A collective can't go on before its last rank arrives, so until then the others wait for that one."""
    rows: list[list[Any]] = []
    meetings = defaultdict(list)
    for rank, spans in enumerate(by_rank):
        seen: Counter[tuple[str, str]] = Counter()
        for kind, module, start, seconds, size, group in spans:
            rows.append([step, rank, kind, module, start, seconds, size, 0.0, float("nan")])
            if group:
                seen[group, kind] += 1
                meetings[group, kind, seen[group, kind]].append(rows[-1])
    for meeting in meetings.values():
        last = max(meeting, key=lambda row: row[4])
        for row in meeting:
            if row is not last:
                row[7:] = min(last[4] - row[4], row[5]), last[1]
    return rows
