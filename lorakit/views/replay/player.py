"""A scene as HTML that steps and plays with no kernel.

Each bar is written once, with the frames in which it shows, so the page grows only with the number of events.
"""

import re
from collections.abc import Iterable, Sequence
from html import escape
from importlib import resources
from itertools import groupby

import numpy as np

from lorakit.views import page, style
from lorakit.views.replay.scene import COLUMN, CURVE_HEIGHT, INSIDE, LANES, PAINTS, TRACK, Extent, Scene

_CSS = " ".join(resources.files(__package__).joinpath("player.css").read_text(encoding="utf-8").split())
_UNIT = re.compile(r"(?<=\d) (?=[kMGT]?B\b)")
#: The frames at which a curve moves, each with its new distance from the top.
Edge = Sequence[tuple[int, float]]


def player_html(scene: Scene, first: int) -> str:
    """Return a grid with the labels in its first column, and the ranks side by side in its second."""
    ranks, count, labels = range(scene.ranks), len(scene.frames), scene.labels()
    seconds = round(min(1.2, max(0.12, 60 / count)), 2)  # A deep model's step takes about a minute.
    lanes = "".join(
        f"<span style='left:{left / INSIDE:.1%}'>{LANES[lane].heading}</span>"
        for lane, (left, _) in scene.lanes.items()
    )
    phases = "".join(
        f"<div style='flex:{frames};border-color:{style.PHASES[name]}'><span>{name}</span></div>"
        for name, frames in scene.phases()
    )
    names = "".join(f"<span style='top:{y:g}px'>{escape(label)}</span>" for y, label in labels.items())
    scale = "".join(f"<span>{text}</span>" for text in (style.size(scene.total.max()), "memory", "0"))
    cells = [
        "<div></div>",
        _columns(f"<b>rank {rank}</b><div class='lk-lanes'>{lanes}</div>" for rank in ranks),
        f"<div class='lk-labels'>{names}</div>",
        _blocks(scene),
        f"<div class='lk-said' aria-live='polite'>{_sentences(scene)}</div>",
        f"<div class='lk-scale'>{scale}</div>",
        _columns(f"{_curve(scene, rank)}<div class='lk-phases'>{phases}</div>" for rank in ranks),
    ]
    look = f"--ranks:{scene.ranks};--frames:{count};--move:{min(0.5, seconds)}s"
    look += f";--labels:{max(7, *map(len, labels.values()))}ch"
    grid = f"<div class='lk-replay' style='{look}'>{''.join(cells)}</div>"
    return f"<style>{_CSS}</style>{page.player(grid, count, first=first, seconds=seconds)}"


def _columns(cells: Iterable[str]) -> str:
    return f"<div class='lk-ranks'>{''.join(f'<div>{cell}</div>' for cell in cells)}</div>"


def _sentences(scene: Scene) -> str:
    said = (scene.step.sentences[at] for at in scene.frames)
    html = "".join(
        f"<div {page.during(frame)}><b>{escape(name)}:</b> {escape(rest)}</div>"
        for frame, (name, rest) in enumerate(said)
    )
    return _UNIT.sub("\N{NO-BREAK SPACE}", html)


def _blocks(scene: Scene) -> str:
    """Return the rows as shapes that stretch with the page, under arrows that don't."""
    height, width = scene.rows * scene.pitch, (scene.ranks - 1) * COLUMN + INSIDE
    outlines, arrows = [], []
    for focus, alike in groupby(range(len(scene.frames)), scene.focus):
        frames = list(alike)
        when = page.during(frames[0], frames[-1])
        shape = "".join(f"M{x:.0f} {y}h{w:.0f}v{h}h-{w:.0f}z" for x, y, w, h in focus.outlines)
        outlines.append(f"<path {when} stroke='{focus.colour}' d='{shape}'/>")
        if focus.arrows:
            signs = "".join(f"<text x='{x / width:.1%}' y='{y:g}'>⇄</text>" for x, y in focus.arrows)
            arrows.append(f"<g {when} fill='{focus.colour}'>{signs}</g>")
    return (
        f"<svg role='img' aria-label='What each rank holds of each block' height='{height}'>"
        f"<svg viewBox='0 0 {width} {height}' preserveAspectRatio='none'>{_tracks(scene)}{_bars(scene)}"
        f"<g class='lk-focus' stroke-width='{1 if scene.is_thin else 2}'>{''.join(outlines)}</g></svg>"
        f"<g class='lk-arrows'>{''.join(arrows)}</g></svg>"
    )


def _tracks(scene: Scene) -> str:
    """Draw a lane's empty bars as one dashed line down all the rows."""
    gap, height = scene.pitch - scene.thickness, scene.rows * scene.pitch
    lines = "".join(
        f"<path stroke-width='{right - left:.1f}' d='M{(left + right) / 2:.1f} {gap / 2}v{height}'/>"
        for left, _, right in scene.tracks()
    )
    return f"<g stroke='{TRACK}' stroke-dasharray='{scene.thickness} {gap}'>{lines}</g>"


def _bars(scene: Scene) -> str:
    """Draw a bar as thick lines that leave its origin, so that a growing dash can fill it from there."""
    groups = []
    for paint, alike in groupby(scene.bars, lambda bars: bars.paint):
        paths = []
        for first, last, row, _, extents in alike:
            is_lasting = (first, last) == (0, len(scene.frames) - 1)
            when = "" if is_lasting else page.during(first, last)
            if is_lasting or scene.is_thin:  # One line is half the size of two.
                extents = tuple(Extent(left, left, right) for left, _, right in extents)
            ends = [
                (origin, end) for left, origin, right in extents for end in (left, right) if end != origin
            ]
            lines = "".join(f"M{round(x, 1):g} {scene.middle(row):g}H{round(end, 1):g}" for x, end in ends)
            paths.append(f"<path {when} d='{lines}'/>")
        groups.append(f"<g stroke='{PAINTS[paint].colour}'>{''.join(paths)}</g>")
    return f"<g class='lk-bars' stroke-width='{scene.thickness}'>{''.join(groups)}</g>"


def _curve(scene: Scene, rank: int) -> str:
    """Return a rank's memory after each event, as stacked areas. What is still to come is grey."""
    frames = len(scene.frames)
    tops = np.cumsum([layer[:, rank] for layer in scene.layers.values()], 0) / scene.total.max()
    outlines = [
        f"M0 {CURVE_HEIGHT}{''.join(f'H{frame}V{y:g}' for frame, y in _edge(top))}H{frames}V{CURVE_HEIGHT}z"
        for top in tops
    ]
    areas = [
        f"<path fill='{PAINTS[holds].colour}' d='{outline}'/>"
        for holds, outline in zip(scene.layers, outlines, strict=True)
    ]
    box = f"height='{CURVE_HEIGHT}' viewBox='0 0 {frames} {CURVE_HEIGHT}' preserveAspectRatio='none'"
    # A column of every frame's total slides behind a window of one line.
    totals = "\n".join(map(style.size, scene.total[:, rank].tolist()))
    return (
        f"<div class='lk-total' aria-hidden='true'><div>{totals}</div></div><div class='lk-curve'>"
        f"<svg {box} aria-hidden='true'><path d='{outlines[-1]}'/></svg>"
        f"<svg {box} role='img' aria-label='Memory of rank {rank}'>{''.join(reversed(areas))}</svg></div>"
    )


def _edge(shares: np.ndarray) -> Edge:
    """Round to half pixels, so that a long step's small changes take no room in the page."""
    pixels = np.round(2 * CURVE_HEIGHT * (1 - shares)) / 2
    return [(frame, pixels[frame].item()) for frame in np.flatnonzero(np.diff(pixels, prepend=-1)).tolist()]
