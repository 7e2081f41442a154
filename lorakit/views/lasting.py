"""Views without a kernel: a few frames to switch between, and a picture for where styles are dropped."""

import json
from collections.abc import Mapping, Sequence
from html import escape
from itertools import zip_longest
from typing import Any

from lorakit.views import markup
from lorakit.views.parts import Drawable, Shortcut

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
        markup.switch([frames[place] for place in sorted(frames)], sorted(frames).index(next(iter(frames))))
        if frames
        else markup.paragraphs([*view.text(**choices).splitlines(), "Its drawing is too large to keep here."])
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
    return (frames[:3] + more + frames[3:])[: markup.MOST_CHOICES]
