"""Show views and the dashboard in a notebook.

Each is displayed twice: as a widget, and as static HTML that the widget's style hides. A reloaded page gets
its widgets back from the kernel. A saved notebook has no widgets, so it shows the static output instead.
"""

import secrets
import threading
import time
from collections.abc import Callable, Mapping
from functools import cache
from html import escape
from typing import TYPE_CHECKING, Any

import ipywidgets
from IPython import get_ipython
from IPython.display import DisplayHandle, display

from lorakit.storage.folder import RunFolder
from lorakit.views import markup
from lorakit.views.drawing import Control, Shortcut
from lorakit.views.markup import Bundle
from lorakit.views.progress import Progress, current_activity

if TYPE_CHECKING:
    from lorakit.views.view import View

_SAVE_DELAY = 2.0  # Seconds from the last change of a control until the static output is updated.
# A click on a box selects the menu option that the first line of its tooltip names.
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
.lk-live :is(.lm-TabBar-tab, .p-TabBar-tab) { flex: 0 1 84px !important }
</style>"""
# The dashboard may draw for this share of one core's time, since on a laptop the ranks need the cores.
_DRAWING_SHARE = 0.08
_MIN_PAUSE = 0.3
_SECONDS_BETWEEN_SAVES = 30
_SAVED_STEPS = 4
# The logs that a tab reads. Any other tab reads the log of its own name.
_LOGS = {"loss": ("metrics", "evals"), "drift": ("drift", "evals", "memory")}
# A busy kernel gets no clicks, but JupyterLab can interrupt it. The button then disables itself for a while,
# because a second interrupt would stop the run without saving.
_INTERRUPT = (
    "<button class='jupyter-button widget-button lk-interrupt' title='Finish the step, save, and stop' "
    "data-commandlinker-command='notebook:interrupt-kernel' "
    'onclick="{}setTimeout(() => this.disabled = true); setTimeout(() => this.disabled = false, 3000)">'
    "Stop</button>"
)
_CLICK_STOP = "this.closest('.lk-live').querySelector('.lk-stop').click();"
_HINTS = {
    "trains": "Outside JupyterLab, interrupt the kernel to stop and save.",
    "waits": "Outside JupyterLab, interrupt the kernel first, and then press Stop.",
    "busy": "Stop has to wait for the running cell. A file named STOP in the folder stops the run now.",
}


def show(view: "View") -> None:
    if view.empty_message:
        display({"text/plain": view.empty_message}, raw=True)
    elif any(len(control.options) > 1 for control in view.controls()):
        _show_with_controls(view)
    else:
        data, metadata = markup.static_output(view, {})
        display(_styled(data), metadata=metadata, raw=True)


def _show_with_controls(view: "View") -> None:
    timers: list[threading.Timer] = []

    def save() -> None:
        outputs.save(markup.static_output(view, live.choices, outputs.classes))

    def save_after_delay() -> None:
        if timers:
            timers.pop().cancel()
        timers.append(threading.Timer(_SAVE_DELAY, save))
        timers[0].daemon = True
        timers[0].start()

    live = LiveView(save_after_delay)
    live.show(view)
    outputs = Outputs([live.box])
    save()


def _styled(data: dict[str, str]) -> dict[str, str]:
    return data | {"text/html": markup.STYLE + data["text/html"]}


class Outputs:
    """A widget and its static output, both displayed in the calling cell."""

    def __init__(self, children: list[Any]) -> None:
        self.name = f"lk-{secrets.token_hex(6)}"
        self.classes = f"lk-after-widget {self.name}"
        gone = f".jp-OutputArea:has(.lk-live.{self.name}.jupyter-widgets-disconnected)"
        mine = f".lk-static.{self.name}"
        hiding = (
            f"<style>{mine}, .jp-OutputArea-child:has({mine}) {{ display: none }}"
            f"{gone} {mine}, {gone} .jp-OutputArea-child:has({mine}) {{ display: revert }}</style>"
        )
        styles = ipywidgets.HTML(markup.STYLE + _WIDGET_STYLE + hiding, layout={"display": "none"})
        self.box = ipywidgets.VBox([styles, *children]).add_class("lk-live").add_class(self.name)
        # Where widgets can't be shown, as on GitHub, only the static output is visible.
        widget = {"model_id": self.box.model_id, "version_major": 2, "version_minor": 0}
        display({"application/vnd.jupyter.widget-view+json": widget, "text/plain": ""}, raw=True)
        self._handle = DisplayHandle()
        self._is_shown = False

    def save(self, bundle: Bundle) -> None:
        """Replace the static output. The first call must come from the cell, later ones from anywhere."""
        send = self._handle.update if self._is_shown else self._handle.display
        self._is_shown = True
        send(_styled(bundle[0]), metadata=bundle[1], raw=True)


class LiveView:
    """A view's controls and its drawing, in `box`. `choices` holds what the reader has picked."""

    def __init__(self, changed: Callable[[], None] = lambda: None) -> None:
        self.view: View | None = None
        self.choices: dict[str, Any] = {}
        self._changed = changed
        self._widgets: dict[str, Any] = {}
        self._shortcuts: list[Shortcut] = []
        self._buttons: list[Any] = []
        self._is_updating = self._is_disabled = False
        self._lock = threading.RLock()
        wrapping = {"flex_flow": "row wrap", "align_items": "center", "grid_gap": "0 12px"}
        self._controls = ipywidgets.HBox(layout=wrapping)
        self._shortcut_row = ipywidgets.HBox(layout={"flex_flow": "row wrap"})
        self._drawing = ipywidgets.HTML().add_class("lk-drawing")
        self.box = ipywidgets.VBox([self._controls, self._drawing]).add_class("lk-view")

    def show_message(self, text: str) -> None:
        """Show a sentence in place of a view."""
        self.view, self._controls.children = None, []
        self._drawing.value = f"<div class='lk'>{markup.paragraphs([text])}</div>"

    def show(self, view: "View") -> None:
        """Draw `view`, which may be a newer version of the previous one. The reader's choices are kept."""
        with self._lock:
            self.view = view
            controls = [] if view.empty_message else [c for c in view.controls() if len(c.options) > 1]
            options = {control.name: control.options for control in controls}
            self.choices = {name: v for name, v in self.choices.items() if v in options.get(name, ())}
            self._update_controls(controls)
            self._update_shortcuts([] if view.empty_message else view.shortcuts(**view.choose(self.choices)))
            self._controls.children = [*(self._widgets[c.name] for c in controls), self._shortcut_row]
            self._drawing.value = f"<div class='lk' onclick=\"{_PICK}\">{view.html(**self.choices)}</div>"

    def disable(self, is_disabled: bool) -> None:
        """Disable the controls while the kernel is too busy to redraw, so that they match the picture."""
        self._is_disabled = is_disabled
        for widget in [*self._widgets.values(), *self._buttons]:
            widget.disabled = is_disabled

    def _update_controls(self, controls: list[Control]) -> None:
        self._is_updating = True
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
            self._is_updating = False

    def _update_shortcuts(self, shortcuts: list[Shortcut]) -> None:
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
            if self.view is not None and not self._is_updating:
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


class Kernel:
    """Tracks whether a cell is running. While one is, the kernel gets no messages from controls."""

    def __init__(self) -> None:
        self.is_busy = True
        get_ipython().events.register("pre_run_cell", lambda _: setattr(self, "is_busy", True))
        get_ipython().events.register("post_run_cell", lambda _: setattr(self, "is_busy", False))


@cache
def kernel() -> Kernel:
    """Return the one `Kernel`. The first call must come from a cell."""
    return Kernel()


class Tabs:
    """The dashboard in a notebook: a progress line, a Stop button, and a tab for each view.

    The browser switches tabs without the kernel, so all tabs are redrawn in turn, within a time budget.
    """

    def __init__(
        self, folder: RunFolder, progress: Progress, makers: Mapping[str, Callable[[RunFolder], "View"]]
    ) -> None:
        self._folder, self._progress, self._makers = folder, progress, makers
        self._lock = threading.RLock()
        self._is_closed = False
        self._next_drawing = self._next_save = 0.0
        self._drawn_log_sizes: dict[str, list[int]] = {}
        self._turns = [turn for name in list(self._makers)[1:] for turn in ("loss", name)]
        self._tabs = {name: LiveView() for name in self._makers}
        for tab in self._tabs.values():
            tab.show_message("This view is being drawn.")
        self._line = ipywidgets.HTML(layout={"flex": "1"})
        self._interrupt, self._hint = ipywidgets.HTML(layout={"flex": "none"}), ipywidgets.HTML()
        self._stop = ipywidgets.Button(description="Stop", tooltip="Finish the step, save, and stop")
        self._stop.add_class("lk-stop").on_click(self._ask_to_stop)
        top = ipywidgets.HBox([self._line, self._interrupt, self._stop], layout={"align_items": "center"})
        book = ipywidgets.Tab([tab.box for tab in self._tabs.values()])
        for index, name in enumerate(self._tabs):
            book.set_title(index, name)
        self._show_progress()
        self._draw("loss")
        self._outputs = Outputs([top, self._hint, book])
        self._save(["loss"])

    def update(self, progress: Progress) -> None:
        with self._lock:
            self._progress = progress
            # Draw a tab's first picture out of turn, or the tab would go on saying that there are no steps.
            for name in self._tabs:
                if self._is_blank(name) and self._is_stale(name):
                    self._draw(name)
            self._show_progress()
            began, spent = time.monotonic(), time.thread_time()
            if began >= self._next_drawing and self._update_next():
                self._next_drawing = began + max(_MIN_PAUSE, (time.thread_time() - spent) / _DRAWING_SHARE)

    def close(self, progress: Progress, *, may_read: bool) -> None:
        with self._lock:
            self._is_closed, self._progress = True, progress
            for name, tab in self._tabs.items():
                if may_read and self._is_stale(name):
                    self._draw(name)
                elif name not in self._drawn_log_sizes:
                    tab.show_message("The run ended before this view was drawn.")
            self._save(list(self._tabs))
            self._show_progress()

    def _update_next(self) -> bool:
        """Redraw the next stale tab, and update the static output if it is due. Return whether either ran."""
        stale = [name for name in self._turns if self._is_stale(name)]
        if stale:
            after = self._turns.index(stale[0]) + 1
            self._turns = self._turns[after:] + self._turns[:after]
            self._draw(stale[0])
        if not self._is_saved and (time.monotonic() >= self._next_save or self._progress.status == "idle"):
            # The user may save the notebook while a trainer is idle. During a run, the curve is enough.
            if self._progress.status != "idle":
                self._save(["loss"])
            elif not stale:
                self._save(list(self._tabs))
            return True
        return bool(stale)

    def _log_sizes(self, name: str) -> list[int]:
        files = (self._folder.log(log).file for log in _LOGS.get(name, (name,)))
        return [file.stat().st_size if file.exists() else 0 for file in files]

    def _is_blank(self, name: str) -> bool:
        view = self._tabs[name].view
        return name not in self._drawn_log_sizes or bool(view and view.empty_message)

    def _is_stale(self, name: str) -> bool:
        return self._log_sizes(name) != self._drawn_log_sizes.get(name)

    def _draw(self, name: str) -> None:
        self._drawn_log_sizes[name], self._is_saved = self._log_sizes(name), False
        try:
            self._tabs[name].show(self._makers[name](self._folder))
        except Exception as error:  # This runs beside the training, and must not end it.
            self._tabs[name].show_message(f"This view can't be drawn: {error!r}")

    def _save(self, names: list[str]) -> None:
        """Put these tabs in the static output."""
        views = {name: view for name in names if (view := self._tabs[name].view)}
        frames: list[tuple[View, dict]] = [(view, {}) for view in views.values()]
        bodies = markup.switches(frames, max_bytes=markup.NOTEBOOK_BYTES, steps=_SAVED_STEPS, worst=False)
        html = self._status_html() + markup.switch(list(zip(views, bodies, strict=True)), tabs=True)
        above = " · ".join([*self._status_parts(), str(self._folder.path)])
        picture = views["loss"].picture() if "loss" in views else ({"text/plain": ""}, {})
        self._outputs.save(markup.with_picture(html, picture, self._outputs.classes, above))
        self._is_saved = len(names) > 1 or self._progress.status != "idle"
        self._next_save = time.monotonic() + _SECONDS_BETWEEN_SAVES

    def _show_progress(self) -> None:
        self._line.value = f"<div class='lk'>{self._status_html()}</div>"
        can_stop = self._progress.status == "running" and not self._is_closed
        how = current_activity(self._folder) or ("busy" if kernel().is_busy else "")
        by_interrupt = can_stop and how in ("trains", "waits")
        self._interrupt.value = (
            _INTERRUPT.format(_CLICK_STOP if how == "waits" else "") if by_interrupt else ""
        )
        self._stop.layout.display = None if can_stop and not by_interrupt else "none"
        hint = _HINTS.get(how) if can_stop else None
        self._hint.value = f"<div class='lk'><span class='lk-faint'>{hint}</span></div>" if hint else ""
        self._hint.layout.display = None if hint else "none"
        for tab in self._tabs.values():
            tab.disable(kernel().is_busy and not self._is_closed)

    def _status_parts(self) -> list[str]:
        progress = self._progress
        status = "starting" if progress.status == "running" and not progress.recent else progress.status
        step = f"step {progress.step:,}" + (f" of {progress.steps:,}" if progress.steps else "")
        return [status, step, *progress.statistics(), *progress.reason.splitlines()[:1]]

    def _status_html(self) -> str:
        status, *words = map(escape, self._status_parts())
        share = min(1, self._progress.step / self._progress.steps) if self._progress.steps else 0
        bar = f"<div class='lk-bar'><div class='lk-{status}' style='width:{share:.1%}'></div></div>"
        folder = f"<span class='lk-faint'>{escape(str(self._folder.path))}</span>"
        return f"<div class='lk-status'>{bar}<span><b>{status}</b> · {' · '.join(words)}</span>{folder}</div>"

    def _ask_to_stop(self, _: object) -> None:
        # A busy kernel may get the click only after the run has ended.
        if not self._is_closed:
            self._folder.request_stop()
