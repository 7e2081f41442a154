"""A frame as HTML, the same in a widget, a saved notebook and a report. None of it needs a script.

Views without a kernel: a few frames to switch between, and a picture for where styles are dropped.
"""

import json
import re
from collections.abc import Mapping, Sequence
from html import escape
from itertools import zip_longest
from pathlib import Path
from typing import Any

from lorakit.views import page
from lorakit.views.parts import PANEL_WIDTH, Drawable, Frame, Key, Panel, Shortcut, Table
from lorakit.views.svg import paint, svg

#: How many choices a `switch` can have.
MOST_CHOICES = 12
_MARKS = {
    "box": "M5 0h10v10H5z",
    "o": "M7 5a3 3 0 1 0 6 0a3 3 0 1 0-6 0",
    ".": "M8.7 5a1.3 1.3 0 1 0 2.6 0a1.3 1.3 0 1 0-2.6 0",
    "s": "M7 2h6v6H7z",
    "^": "M10 1l4 7H6z",
    "v": "M10 9l4-7H6z",
    "<": "M6 5l7-4v8z",
    ">": "M14 5l-7-4v8z",
    "D": "M10 1l4 4l-4 4l-4-4z",
    "P": "M9 1h2v3h3v2h-3v3H9V6H6V4h3z",
    "*": "M10 0l1.2 3.6H15l-3 2.3l1.1 3.6L10 7.3L6.9 9.5L8 5.9L5 3.6h3.8z",
}
_DASHES = {"-": "none", "--": "5 2", ":": "1.5 2"}


def _stylesheet() -> str:
    rules = re.sub(r"/\*.*?\*/", "", Path(__file__).with_name("views.css").read_text(), flags=re.DOTALL)
    chosen = ",".join(
        f".lk-switch:has(>form>label:nth-of-type({n})>:checked)>div:nth-of-type({n})"
        for n in range(1, MOST_CHOICES + 1)
    )
    return f"<style>{' '.join(rules.split())}{chosen}{{display:block}}</style>"


STYLE = _stylesheet()


def html_of(frame: Frame) -> str:
    parts = "".join(_table(part) if isinstance(part, Table) else _panel(part) for part in frame.parts)
    head = f"<div class='lk-head'><b class='lk-title'>{escape(frame.title)}</b>{_key(frame.key)}</div>"
    return f"{head}<div class='lk-panels'>{parts}</div>{paragraphs(frame.notes)}"


def paragraphs(notes: Sequence[str]) -> str:
    return "".join(
        f"<div class='lk-note{' lk-warning' if note.startswith('Warning') else ''}'>{escape(note)}</div>"
        for note in notes
    )


def switch(choices: Sequence[tuple[str, str]], first: int = 0, *, tabs: bool = False) -> str:
    """Radio buttons with these labels, each of which shows its HTML. Their form keeps them a group apart."""
    if len(choices) == 1:
        return choices[0][1]
    buttons = "".join(
        f"<label><input type='radio' name='choice'{' checked' if at == first else ''}>{escape(label)}</label>"
        for at, (label, _) in enumerate(choices)
    )
    bodies = "".join(f"<div>{body}</div>" for _, body in choices)
    return f"<div class='lk-switch{' lk-tabs' if tabs else ''}'><form>{buttons}</form>{bodies}</div>"


def _panel(panel: Panel) -> str:
    if panel.draw is None:
        body = f"<div class='lk-note lk-faint'>{escape(panel.alt)}</div>"
    else:
        with page.drawing:
            figure = page.blank(PANEL_WIDTH, panel.height, "none")
            panel.draw(figure)
            body = svg(page.as_written(figure), panel.alt, panel.gutter)
    head = f"<div class='lk-head'><b>{escape(panel.heading)}</b>{_key(panel.key)}</div>"
    return f"<div class='lk-panel{' lk-wide' if panel.wide else ''}'>{head}{body}</div>"


def _table(table: Table) -> str:
    rows = []
    for index, cells in enumerate(table.rows):
        tag, texts = "td" if index else "th", [escape(cell) for cell in cells]
        if index in table.marks:
            texts[0] = _mark(table.marks[index]) + texts[0]
        row = "".join(f"<{tag}>{text}</{tag}>" for text in texts)
        rows.append(f"<tr class='lk-best'>{row}</tr>" if index == table.bold else f"<tr>{row}</tr>")
    head = f"<div class='lk-head'><b>{escape(table.heading)}</b></div>"
    return f"<div class='lk-panel lk-wide lk-table'>{head}<table>{''.join(rows)}</table></div>"


def _key(key: Sequence[Key]) -> str:
    entries = "".join(f"<span>{_mark(entry)}{escape(entry.label)}</span>" for entry in key)
    return f"<span class='lk-key'>{entries}</span>" if key else ""


def _mark(entry: Key) -> str:
    shapes = f"<path d='{_MARKS[entry.marker]}' style='{paint(entry.colour)}'/>" if entry.marker else ""
    if entry.line:
        look = f"{paint(entry.colour, 'stroke')};stroke-width:1.8;stroke-dasharray:{_DASHES[entry.line]}"
        shapes += f"<path d='M0 5h20' style='{look}'/>"
    box = "viewBox='0 0 20 10' width='20'" if entry.line else "viewBox='4 0 12 10' width='12'"
    return f"<svg class='lk-mark' aria-hidden='true' {box} height='10'>{shapes}</svg>"


#: For the frames of one output. With its picture, which is there twice, it stays under 1 MB.
NOTEBOOK_BYTES = 740_000
Bundle = tuple[dict[str, str], dict[str, Any]]


def switches(
    views: Sequence[tuple[Drawable, Mapping[str, Any]]],
    *,
    most_bytes: int,
    steps: int = 5,
    worst: bool = True,
) -> list[str]:
    """For each view and the choices that it opens with, HTML with as many frames as `most_bytes` allow."""
    wanted = [_worth_keeping(view, choices, steps, worst) for view, choices in views]
    kept: list[dict[int, tuple[str, str]]] = [{} for _ in views]
    sizes = [0] * len(views)  # Of each view's last frame, which foretells that of its next.
    for turn in zip_longest(*wanted):
        for index, ((view, _), frame) in enumerate(zip(views, turn, strict=True)):
            if frame is not None and sizes[index] <= most_bytes:
                place, (label, choices) = frame
                html = view.html(**choices)
                sizes[index] = len(json.dumps(html))
                if sizes[index] <= most_bytes:
                    kept[index][place] = label, html
                    most_bytes -= sizes[index]
    return [
        switch([frames[place] for place in sorted(frames)], sorted(frames).index(next(iter(frames))))
        if frames
        else paragraphs([*view.text(**choices).splitlines(), "Its drawing is too large to keep here."])
        for frames, (view, choices) in zip(kept, views, strict=True)
    ]


def with_picture(html: str, picture: Bundle, classes: str = "", above: str = "") -> Bundle:
    """An output that shows `html`, or where styles and SVG are dropped, the line `above` and the picture."""
    data, metadata = picture
    text = "\n".join(filter(None, [above, data["text/plain"]]))
    plain = f"<p class='lk-plain'>{escape(above if 'image/png' in data else text)}</p>" if text else ""
    if "image/png" in data:
        plain = plain if above else ""
        source, width = f"data:image/png;base64,{data['image/png']}", metadata["image/png"]["width"]
        plain += f'<img alt="{escape(data["text/plain"])}" width="{width}" src="{source}">'
    # Sanitisers differ in which of the two they keep.
    hidden = f"<div class='lk' hidden style='display:none'>{html}</div>"
    page = f"<div class='lk-lasting {classes}'>{hidden}{plain}</div>"
    return data | {"text/plain": text, "text/html": page}, metadata


def lasting_view(view: Drawable, choices: Mapping[str, Any], classes: str = "") -> Bundle:
    (html,) = switches([(view, choices)], most_bytes=NOTEBOOK_BYTES)
    return with_picture(html, view.picture(**choices), classes)


def _worth_keeping(
    view: Drawable, picked: Mapping[str, Any], steps: int, worst: bool
) -> list[tuple[int, Shortcut]]:
    """Frames with their places in the row of buttons, the most needed first. The first is what was picked."""
    if view.nothing:
        return [(0, Shortcut("", {}))]
    chosen, controls = view.choose(picked), view.controls()
    main = next((control for control in controls if control.kind != "menu"), None)
    if main is None:
        frames = [(0, Shortcut("overview", chosen))]
    else:
        options = list(main.options)
        last, label = len(options) - 1, "step {:,}" if main.kind == "slider" else "{}"
        if main.kind == "slider":
            places = [last, 0, *(round(last * at / (steps - 1)) for at in range(steps - 2, 0, -1))]
        else:
            places = list(range(len(options)))[:8]
        frames = [
            (at, Shortcut(label.format(options[at]), chosen | {main.name: options[at]}))
            for at in dict.fromkeys([options.index(chosen[main.name]), *places])
        ]
    after = 1 + max(place for place, _ in frames)
    shortcuts = view.shortcuts(**chosen) if worst else []
    more = [(after + at, Shortcut(label, chosen | dict(each))) for at, (label, each) in enumerate(shortcuts)]
    return (frames[:3] + more + frames[3:])[:MOST_CHOICES]
