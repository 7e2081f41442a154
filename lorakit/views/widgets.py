"""Controls in one output, and in another the picture that they redraw.

A saved notebook has no widgets, so the picture is an ordinary output, which a display id keeps current.
"""

from collections.abc import Callable, Mapping
from typing import Any

import ipywidgets
from IPython.display import DisplayHandle, display

from lorakit.views.controls import Control, Controlled


class Picture:
    """An output in the calling cell, which any thread can replace later."""

    def __init__(self, view: Controlled) -> None:
        self._handle = DisplayHandle()
        bundle, metadata = view.picture()
        self._handle.display(bundle, metadata=metadata, raw=True)

    def show(self, view: Controlled, choices: Mapping[str, Any]) -> None:
        bundle, metadata = view.picture(**choices)
        self._handle.update(bundle, metadata=metadata, raw=True)


class Controls:
    """The widgets of a view's controls, in `box`. `choices` holds what the reader has picked."""

    def __init__(self, changed: Callable[[], None]) -> None:
        self.box = ipywidgets.HBox(layout={"flex_flow": "row wrap", "grid_gap": "2px 16px"})
        self.choices: dict[str, Any] = {}
        self._changed = changed
        self._widgets: dict[str, Any] = {}
        self._is_adjusting = False

    def offer(self, view: Controlled) -> None:
        """Show the options of `view`, which may be a later state of the last one. Picks stay."""
        self._is_adjusting = True
        try:
            controls = [] if view.nothing else [c for c in view.controls() if len(c.options) > 1]
            options = {control.name: control.options for control in controls}
            self.choices = {name: v for name, v in self.choices.items() if v in options.get(name, ())}
            for control in controls:
                if control.name not in self._widgets:
                    self._widgets[control.name] = self._widget(control)
                widget = self._widgets[control.name]
                if tuple(widget.options) != tuple(control.options):
                    widget.options = control.options
                widget.value = self.choices.get(control.name, control.default)
            self.box.children = [self._widgets[control.name] for control in controls]
        finally:
            self._is_adjusting = False

    def _widget(self, control: Control) -> Any:
        shared = {"options": control.options, "value": control.default, "description": control.name}
        fitted = {"description_width": "initial"}
        if control.kind == "slider":
            widget = ipywidgets.SelectionSlider(**shared, continuous_update=False, style=fitted)
        elif control.kind == "buttons":
            widget = ipywidgets.ToggleButtons(**shared | {"description": ""}, style={"button_width": "auto"})
        else:
            widget = ipywidgets.Dropdown(
                **shared, style=fitted, layout={"width": "auto", "max_width": "100%"}
            )

        def picked(change: Any) -> None:
            if not self._is_adjusting:
                self.choices[control.name] = change.new
                self._changed()

        widget.observe(picked, names="value")
        return widget


def show(view: Controlled) -> None:
    controls = Controls(lambda: picture.show(view, controls.choices))
    controls.offer(view)
    if controls.box.children:
        show_widget(controls.box)
    picture = Picture(view)


def show_widget(widget: Any) -> None:
    # Where widgets can't be shown, as on GitHub, this text stands in for their long repr.
    display(widget._repr_mimebundle_() | {"text/plain": "(Run this cell to get its controls.)"}, raw=True)
