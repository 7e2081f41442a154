"""The markup around a view's frames, which is the same in a widget, a saved notebook and a report.

Radio buttons and page.css switch between tabs, and between a view's saved frames. page.js adds what needs a
script, such as playing. None of it needs a kernel.
"""

import json
import re
from collections.abc import Mapping, Sequence
from html import escape
from importlib import resources
from itertools import zip_longest
from typing import TYPE_CHECKING, Any

from lorakit.views import markup
from lorakit.views.drawing import Control, Shortcut

if TYPE_CHECKING:
    from lorakit.views.view import View

Bundle = tuple[dict[str, str], dict[str, Any]]
#: The size limit for the frames of one output. With two copies of its PNG, the output stays under 1 MB.
NOTEBOOK_BYTES = 740_000
#: The most tabs, or frames of a view. The stylesheet has a rule for each.
MAX_CHOICES = 12
_SAVED_STEPS, _SHORTCUTS = 5, 3
_DURING = re.compile(r"data-during='(\d+) (\d+)'")
# JupyterLab would otherwise take the arrow keys for itself.
_OWN_KEYS = "data-lm-suppress-shortcuts"


def _source(name: str) -> str:
    """Return a stylesheet or a script on one line, without its comments."""
    text = resources.files(__package__).joinpath(name).read_text(encoding="utf-8")
    return " ".join(re.sub(r"/\*.*?\*/", "", text, flags=re.DOTALL).split())


SCRIPT = _source("page.js")
_CHOSEN = ",".join(
    f".lk-choice:has(>:first-child [value='{at}']:checked)>div:nth-child({at + 2})"
    for at in range(MAX_CHOICES)
)
#: What each page or output starts with. A widget runs no <script>, but it does run an event handler.
HEAD = (
    f'{markup.STYLE}<style onload="{escape(SCRIPT)}">{_source("page.css")}{_CHOSEN}{{display:block}}</style>'
)


def tabs(pages: Mapping[str, str]) -> str:
    bodies = "".join(f"<div data-name='{escape(name)}'>{html}</div>" for name, html in pages.items())
    return f"<div class='lk-choice'>{tab_bar(list(pages))}{bodies}</div>"


def tab_bar(names: Sequence[str]) -> str:
    """Return the first child of an element of class lk-choice, whose other children are the tabs."""
    buttons = "".join(_radio(name, at, checked=at == 0) for at, name in enumerate(names))
    return f"<form class='lk-tabs' {_OWN_KEYS}>{buttons}</form>"


def _radio(label: str, at: int, *, checked: bool, more: str = "") -> str:
    """Return a radio button. Only its form separates it from other groups, so a copy of an output works."""
    button = f"<input type='radio' name='choice' value='{at}'{' checked' * checked}{more}>"
    return f"<label>{button}{escape(label)}</label>"


def during(first: int, last: int | None = None) -> str:
    """Return the attribute that shows an element of a `player` only from frame `first` to frame `last`."""
    return f"data-during='{first} {first if last is None else last}'"


def player(html: str, count: int, *, first: int = 0, seconds: float = 0.8) -> str:
    """Return `html` under buttons that step and play through `count` frames, for `seconds` each.

    Elements say with `during` which frames they are part of. The CSS variable --lk-at is the current frame.
    """
    html = _DURING.sub(lambda span: span[0] + " data-off" * (not int(span[1]) <= first <= int(span[2])), html)
    buttons = (
        "<button data-move='-1' aria-label='Previous'>&lsaquo;</button><button class='lk-play'>Play</button>"
        "<button data-move='1' aria-label='Next'>&rsaquo;</button>"
        f"<input type='range' aria-label='Position' max='{count - 1}' value='{first}'>"
        f"<output>{first + 1} / {count}</output>"
    )
    return (
        f"<lk-player data-seconds='{seconds}' style='--lk-at:{first}'>"
        f"<div class='lk-transport' {_OWN_KEYS}>{buttons}</div>{html}</lk-player>"
    )


def kernel_controls(view: "View") -> list[Control]:
    """Return the controls for which a view has to be drawn again."""
    controls = [] if view.empty_message else view.controls()
    return [control for control in controls if len(control.options) > 1 and control.kind != "player"]


def switches(
    views: Sequence[tuple["View", Mapping[str, Any]]], *, max_bytes: float, max_frames: int = MAX_CHOICES
) -> list[str]:
    """Return a switch for each (view, initial choices) pair, with as many frames as fit in `max_bytes`.

    If they won't all fit, only the initial frames keep their tooltips, which are most of a map's size.
    """
    wanted = [_frames_by_priority(view, choices)[:max_frames] for view, choices in views]
    # The size of each view's latest frame predicts that of its next.
    sizes = [len(view.html(**choices)) for view, choices in views]
    is_tight = (
        sum(size * len([*filter(None, each)]) for size, each in zip(sizes, wanted, strict=True)) > max_bytes
    )
    kept: list[dict[int, tuple[Shortcut, str]]] = [{} for _ in views]
    for turn, frames in enumerate(zip_longest(*wanted)):
        for index, ((view, _), frame) in enumerate(zip(views, frames, strict=True)):
            if frame is not None and sizes[index] <= max_bytes:
                place, button = frame
                html = view.html(**button.choices)
                html = markup.without_tips(html) if turn and is_tight else html
                sizes[index] = len(json.dumps(html))
                if sizes[index] <= max_bytes:
                    kept[index][place] = button, html
                    max_bytes -= sizes[index]
    return [
        _switch(frames, kernel_controls(view))
        if frames
        else markup.paragraphs([*view.text(**choices).splitlines(), "Its drawing is too large to keep here."])
        for frames, (view, choices) in zip(kept, views, strict=True)
    ]


def _switch(frames: Mapping[int, tuple[Shortcut, str]], controls: Sequence[Control]) -> str:
    """Return a radio button for each frame, in the order of their keys. The first one given is chosen."""
    first = next(iter(frames))
    if not controls:
        return frames[first][1]
    buttons = bodies = ""
    for at, (place, ((label, choices), html)) in enumerate(sorted(frames.items())):
        pick = f" data-pick='{escape(json.dumps(choices))}'"
        buttons += _radio(label, at, checked=place == first, more=pick)
        bodies += f"<div>{html}</div>"
    menu = next((control.name for control in controls if control.kind == "menu"), "")
    form = f"<form data-menu='{menu}' {_OWN_KEYS}>{buttons}</form>"
    return f"<div class='lk-choice lk-frames'>{form}{bodies}</div>"


def _frames_by_priority(view: "View", picked: Mapping[str, Any]) -> list[tuple[int, Shortcut] | None]:
    """Return the frames to save, each with its button's position: the picked one, the worst, and the rest.

    None stands for a missing shortcut, so that every view's shortcuts come before any view's other frames.
    """
    if view.empty_message:
        return [(0, Shortcut("", {}))]
    chosen = view.choose(picked)
    main = next((control for control in kernel_controls(view) if control.kind != "menu"), None)
    if main is None:
        frames = [(0, Shortcut("overview", chosen))]
    else:
        options = list(main.options)
        last, label = len(options) - 1, "step {:,}" if main.kind == "slider" else "{}"
        if main.kind == "slider":
            between = (round(last * at / (_SAVED_STEPS - 1)) for at in range(_SAVED_STEPS - 2, 0, -1))
            places = [last, 0, *between]
        else:
            places = list(range(len(options)))[:8]
        frames = [
            (at, Shortcut(label.format(options[at]), chosen | {main.name: options[at]}))
            for at in dict.fromkeys([options.index(chosen[main.name]), *places])
        ]
    after = 1 + max(place for place, _ in frames)
    worst = [
        (after + at, Shortcut(label, chosen | dict(choices)))
        for at, (label, choices) in enumerate(view.shortcuts(**chosen))
    ]
    return [frames[0], *worst, *[None] * (_SHORTCUTS - len(worst)), *frames[1:]]


def static_output(html: str, picture: Bundle, *, classes: str = "", above: str = "") -> Bundle:
    """Return an output that shows `html`. A viewer that drops styles shows `above` and the picture."""
    data, metadata = picture
    text = "\n".join(filter(None, [above, data["text/plain"]]))
    plain = f"<p class='lk-plain'>{escape(above if 'image/png' in data else text)}</p>" if text else ""
    if "image/png" in data:
        plain = plain if above else ""
        source, width = f"data:image/png;base64,{data['image/png']}", metadata["image/png"]["width"]
        plain += f'<img alt="{escape(data["text/plain"])}" width="{width}" src="{source}">'
    # Some sanitisers keep the hidden attribute, and others the inline style.
    hidden = f"<div class='lk' hidden style='display:none'>{html}</div>"
    whole = f"{HEAD}<div class='lk-static {classes}'>{hidden}{plain}</div>"
    return data | {"text/plain": text, "text/html": whole}, metadata
