"""A view in a notebook: a widget while the kernel lives, and after it an ordinary output that lasts.

Each hides the other by its style. A reloaded page gets its widgets back from the kernel, so they go on
working. A saved notebook has no widgets, but has the lasting output as it was last updated.
"""

import secrets
import threading
from collections.abc import Callable
from functools import cache
from typing import Any

import ipywidgets
from IPython import get_ipython
from IPython.display import DisplayHandle, display

from lorakit.views import markup
from lorakit.views.markup import Bundle
from lorakit.views.parts import Control, Drawable, Shortcut

_SECONDS_TO_SETTLE = 2.0
# A click on a box picks the option that the first line of its tip names.
_PICK = (
    "const name = event.target.textContent.split('\\n')[0];"
    "for (const menu of this.closest('.lk-view').querySelectorAll('select:enabled'))"
    " if (event.target.closest('.lk-tips') && [...menu.options].some(option => option.value == name)) {"
    "  menu.value = name; menu.dispatchEvent(new Event('change', {bubbles: true})) }"
)
_WIDGET_STYLE = """<style>
.lk-live { max-width: 1100px; margin: 0 !important }
.lk-live .widget-html { margin: 0; min-width: 0 }
.lk-live .widget-html-content { line-height: normal; min-width: 0 }
.lk-live .lk-shortcut { width: auto; height: 22px; line-height: 22px; font-size: 12px; padding: 0 8px }
.lk-live .lk-shortcut:disabled { opacity: 0.5 }
.lk-live :is(.lk-stop, .lk-interrupt) { width: 70px; flex: none }
.lk-live .widget-tab-contents { padding: 2px 6px 4px !important }
.lk-live .lm-TabBar-tab { flex: 0 1 84px !important }
</style>"""


class Kernel:
    """Knows whether a cell is running, in which case no control is heard."""

    def __init__(self) -> None:
        self.is_busy = True
        get_ipython().events.register("pre_run_cell", lambda _: setattr(self, "is_busy", True))
        get_ipython().events.register("post_run_cell", lambda _: setattr(self, "is_busy", False))


@cache
def kernel() -> Kernel:
    """The first call must come from a cell."""
    return Kernel()


class Outputs:
    """The two outputs of one widget, in the calling cell."""

    def __init__(self, children: list[Any]) -> None:
        self.name = f"lk-{secrets.token_hex(6)}"
        self.classes = f"lk-after-widget {self.name}"
        gone = f".jp-OutputArea:has(.lk-live.{self.name}.jupyter-widgets-disconnected)"
        mine = f".lk-lasting.{self.name}"
        hiding = (
            f"<style>{mine}, .jp-OutputArea-child:has({mine}) {{ display: none }}"
            f"{gone} {mine}, {gone} .jp-OutputArea-child:has({mine}) {{ display: revert }}</style>"
        )
        styles = ipywidgets.HTML(markup.STYLE + _WIDGET_STYLE + hiding, layout={"display": "none"})
        self.box = ipywidgets.VBox([styles, *children]).add_class("lk-live").add_class(self.name)
        # Where widgets can't be shown, as on GitHub, the lasting output is all that there is to see.
        display(self.box._repr_mimebundle_() | {"text/plain": ""}, raw=True)
        self._handle = DisplayHandle()
        self._is_shown = False

    def keep(self, bundle: Bundle) -> None:
        """Replace the lasting output. The first call must come from the cell, later ones from anywhere."""
        send = self._handle.update if self._is_shown else self._handle.display
        self._is_shown = True
        send(_styled(bundle[0]), metadata=bundle[1], raw=True)


class LiveView:
    """A view's controls and its drawing, in `box`. `choices` holds what the reader has picked."""

    def __init__(self, changed: Callable[[], None] = lambda: None) -> None:
        self.view: Drawable | None = None
        self.choices: dict[str, Any] = {}
        self._changed = changed
        self._widgets: dict[str, Any] = {}
        self._shortcuts: list[Shortcut] = []
        self._buttons: list[Any] = []
        self._is_adjusting = self._is_disabled = False
        self._lock = threading.RLock()
        wrapping = {"flex_flow": "row wrap", "align_items": "center", "grid_gap": "0 12px"}
        self._controls = ipywidgets.HBox(layout=wrapping)
        self._shortcut_row = ipywidgets.HBox(layout={"flex_flow": "row wrap"})
        self._drawing = ipywidgets.HTML().add_class("lk-drawing")
        self.box = ipywidgets.VBox([self._controls, self._drawing]).add_class("lk-view")

    def say(self, text: str) -> None:
        """Show a sentence in place of a view."""
        self.view, self._controls.children = None, []
        self._drawing.value = f"<div class='lk'>{markup.paragraphs([text])}</div>"

    def show(self, view: Drawable) -> None:
        """Draw `view`, which may be a later state of the last one. Picks stay."""
        with self._lock:
            self.view = view
            controls = [] if view.nothing else [c for c in view.controls() if len(c.options) > 1]
            options = {control.name: control.options for control in controls}
            self.choices = {name: v for name, v in self.choices.items() if v in options.get(name, ())}
            self._adjust(controls)
            self._offer([] if view.nothing else view.shortcuts(**view.choose(self.choices)))
            self._controls.children = [*(self._widgets[c.name] for c in controls), self._shortcut_row]
            self._drawing.value = f"<div class='lk' onclick=\"{_PICK}\">{view.html(**self.choices)}</div>"

    def disable(self, is_disabled: bool) -> None:
        """A control must not move while the kernel is too busy to redraw its picture."""
        self._is_disabled = is_disabled
        for widget in [*self._widgets.values(), *self._buttons]:
            widget.disabled = is_disabled

    def _adjust(self, controls: list[Control]) -> None:
        self._is_adjusting = True
        try:
            for control in controls:
                if control.name not in self._widgets:
                    self._widgets[control.name] = self._widget(control)
                widget = self._widgets[control.name]
                with widget.hold_sync():
                    if tuple(widget.options) != tuple(control.options):
                        widget.options = control.options
                    widget.value = self.choices.get(control.name, control.default)
        finally:
            self._is_adjusting = False

    def _offer(self, shortcuts: list[Shortcut]) -> None:
        self._shortcuts = shortcuts
        for at in range(len(self._buttons), len(shortcuts)):
            button = ipywidgets.Button(disabled=self._is_disabled).add_class("lk-shortcut")
            button.on_click(lambda _, at=at: self.pick(self._shortcuts[at].choices))
            self._buttons.append(button)
        for button, shortcut in zip(self._buttons, shortcuts, strict=False):
            button.description = shortcut.label
        self._shortcut_row.children = self._buttons[: len(shortcuts)]

    def pick(self, choices: Any) -> None:
        with self._lock:
            if self.view is not None and not self._is_adjusting:
                self.choices = self.choices | choices
                self.show(self.view)
                self._changed()

    def _widget(self, control: Control) -> Any:
        shared = {"options": control.options, "value": control.default, "description": control.name}
        shared["disabled"] = self._is_disabled
        fitted = {"description_width": "initial"}
        if control.kind == "slider":
            narrow = {"width": "250px"}
            widget = ipywidgets.SelectionSlider(
                **shared, continuous_update=False, style=fitted, layout=narrow
            )
        elif control.kind == "buttons":
            widget = ipywidgets.ToggleButtons(**shared | {"description": ""}, style={"button_width": "auto"})
        else:
            layout = {"width": "auto", "max_width": "min(380px, 98%)"}
            widget = ipywidgets.Dropdown(**shared, style=fitted, layout=layout)
        widget.observe(lambda change: self.pick({control.name: change.new}), names="value")
        return widget


def show(view: Drawable) -> None:
    if view.nothing:
        display({"text/plain": view.nothing}, raw=True)
    elif any(len(control.options) > 1 for control in view.controls()):
        _show_with_controls(view)
    else:
        data, metadata = markup.lasting_view(view, {})
        display(_styled(data), metadata=metadata, raw=True)


def _show_with_controls(view: Drawable) -> None:
    timers: list[threading.Timer] = []

    def keep() -> None:
        outputs.keep(markup.lasting_view(view, live.choices, outputs.classes))

    def keep_once_settled() -> None:
        if timers:
            timers.pop().cancel()
        timers.append(threading.Timer(_SECONDS_TO_SETTLE, keep))
        timers[0].daemon = True
        timers[0].start()

    live = LiveView(keep_once_settled)
    live.show(view)
    outputs = Outputs([live.box])
    keep()


def _styled(data: dict[str, str]) -> dict[str, str]:
    return data | {"text/html": markup.STYLE + data["text/html"]}
