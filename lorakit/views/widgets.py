"""Show views and the dashboard in a notebook.

Each is displayed twice, in the same markup: as a static output, and as a widget that hides it and adds the
controls that need a kernel. A reloaded page gets its widgets back from a free kernel, but its static outputs
can't be updated any more. A saved notebook has only the static outputs.
"""

import json
import math
import secrets
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import ipywidgets
from IPython.display import DisplayHandle, display

from lorakit.storage.folder import RunFolder
from lorakit.views import markup, page
from lorakit.views.drawing import Control
from lorakit.views.progress import Progress

if TYPE_CHECKING:
    from lorakit.views.view import View

_SAVE_DELAY = 2.0  # Seconds from the reader's last choice, or a trainer's last call, until frames are saved.
# The dashboard may draw for this share of one core's time, since on a laptop the ranks need the cores.
_DRAWING_SHARE = 0.08
_SECONDS_BETWEEN_SNAPSHOTS = 15
_SAVED_FRAMES = 7  # Of each tab: four steps, and the worst three. Drawing them delays the end of the cell.
# The logs that a tab reads. Any other tab reads the log of its own name.
_LOGS = {"loss": ("metrics", "evals"), "drift": ("drift", "evals", "memory")}
_BEING_DRAWN = "This view is being drawn."
_STOP = "<button class='lk-stop' title='Finish the step, save, and stop'{}>Stop</button>"
# A busy kernel gets no clicks, but JupyterLab can interrupt it.
_INTERRUPTS = " data-commandlinker-command='notebook:interrupt-kernel'"
_STOP_HINTS = {
    "trains": ("lk-if-no-interrupts", "To stop and save, interrupt the kernel once."),
    "waits": ("lk-if-no-interrupts", "To stop and save, interrupt the kernel, and then press Stop."),
    None: ("lk-if-busy", "Stop has to wait for the kernel. A file named STOP in the folder works at once."),
}


def show(view: "View") -> None:
    if view.empty_message:
        display({"text/plain": view.empty_message}, raw=True)
    elif page.kernel_controls(view):
        _show_with_controls(view)
    else:
        (html,) = page.switches([(view, {})], max_bytes=page.NOTEBOOK_BYTES)
        data, metadata = page.static_output(html, view.picture())
        display(data, metadata=metadata, raw=True)


def _show_with_controls(view: "View") -> None:
    def save() -> None:
        (html,) = _add_saved_frames([live])
        outputs.save(html, view.picture(**live.choices))

    live = LiveView(_Delayed(save))
    live.show(view)
    outputs = Outputs([live.box])
    save()


class _Delayed:
    """Calls `action` in the background, once no further call has come for a moment."""

    def __init__(self, action: Callable[[], None]) -> None:
        self._action, self._timer = action, threading.Timer(0, action)

    def __call__(self) -> None:
        self._timer.cancel()
        self._timer = threading.Timer(_SAVE_DELAY, self._action)
        self._timer.daemon = True
        self._timer.start()


def _hidden_button(name: str, action: Callable[[], None]) -> Any:
    """Return a button that page.js presses."""
    button = ipywidgets.Button(layout={"display": "none"}).add_class(name)
    button.on_click(lambda _: action())
    return button


class Outputs:
    """A widget and its static output, both displayed in the calling cell."""

    def __init__(self, children: list[Any]) -> None:
        self._name = f"lk-{secrets.token_hex(6)}"
        hiding = f"<style>.lk-static.{self._name} {{ display: none }}</style>"
        head = ipywidgets.HTML(page.HEAD + hiding, layout={"display": "none"})
        self._mark = ipywidgets.HTML(layout={"display": "none"})
        self._answer()
        hidden = [head, self._mark, _hidden_button("lk-ask", self._answer)]
        self.box = ipywidgets.VBox([*hidden, *children]).add_class("lk-live")
        # Where widgets can't be shown, as on GitHub, only the static output is visible.
        widget = {"model_id": self.box.model_id, "version_major": 2, "version_minor": 0}
        display({"application/vnd.jupyter.widget-view+json": widget, "text/plain": ""}, raw=True)
        self._handle = DisplayHandle()
        self._is_shown = False

    def save(self, html: str, picture: page.Bundle, above: str = "") -> None:
        """Replace the static output. The first call must come from the cell, later ones from anywhere."""
        send = self._handle.update if self._is_shown else self._handle.display
        self._is_shown = True
        classes = f"lk-after-widget {self._name}"
        data, metadata = page.static_output(html, picture, classes=classes, above=above)
        send(data, metadata=metadata, raw=True)

    def _answer(self) -> None:
        """Show the page that the kernel is listening. If it isn't, the page hides the kernel's controls."""
        self._mark.value = f"<i class='lk-answer'>{secrets.token_hex(4)}</i>"


class LiveView:
    """A view's controls and its drawing, in `box`. `choices` holds what the reader has picked."""

    def __init__(self, changed: Callable[[], None] = lambda: None) -> None:
        self.view: View | None = None
        self.choices: dict[str, Any] = {}
        self.html = ""
        self.lock = threading.RLock()
        self._changed = changed
        self._widgets: dict[str, Any] = {}
        self._is_updating = False
        self._controls = ipywidgets.HBox().add_class("lk-controls")
        self._drawing = ipywidgets.HTML()
        # page.js writes the choices here that the reader has clicked on in the drawing.
        self._picked = ipywidgets.Text(layout={"display": "none"}).add_class("lk-picked")
        self._picked.observe(self._take_pick, names="value")
        self.box = ipywidgets.VBox([self._controls, self._drawing, self._picked]).add_class("lk-view")

    def show_message(self, text: str) -> None:
        """Show a sentence in place of a view."""
        with self.lock:
            self.view, self._controls.children = None, []
            self.show_html(markup.paragraphs([text]))

    def show(self, view: "View") -> None:
        """Draw `view`, which may be a newer version of the previous one. The reader's choices are kept."""
        with self.lock:
            self.view, controls = view, page.kernel_controls(view)
            self.choices = _offered(self.choices, controls)
            self._update_controls(controls)
            self.show_html(*page.switches([(view, self.choices)], max_bytes=math.inf, max_frames=1))

    def show_html(self, html: str) -> None:
        self.html, self._drawing.value = html, f"<div class='lk'>{html}</div>"

    def pick(self, choices: Mapping[str, Any]) -> None:
        with self.lock:
            if self.view is None or self._is_updating:
                return
            controls = page.kernel_controls(self.view)
            # A default is no choice, so a slider at the last step goes on following the run.
            defaults = {control.name: control.default for control in controls}
            picked = self.choices | _offered(choices, controls)
            picked = {name: value for name, value in picked.items() if value != defaults[name]}
            if picked != self.choices:
                self.choices = picked
                self.show(self.view)
                self._changed()

    def _take_pick(self, change: Any) -> None:
        if change.new:
            self._picked.value = ""  # The same click must count as a change again.
            self.pick(json.loads(change.new))

    def _update_controls(self, controls: Sequence[Control]) -> None:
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
        self._controls.children = [self._widgets[control.name] for control in controls]

    def _widget(self, control: Control) -> Any:
        shared = {"options": control.options, "value": control.default, "description": control.name}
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


def _offered(choices: Mapping[str, Any], controls: Sequence[Control]) -> dict[str, Any]:
    """Return those of the choices that the controls offer."""
    options = {control.name: control.options for control in controls}
    return {name: value for name, value in choices.items() if value in options.get(name, ())}


def _add_saved_frames(lives: Sequence[LiveView], max_frames: int = page.MAX_CHOICES) -> list[str]:
    """Return each view's HTML for the static output. Its widget gets the same frames, for a busy kernel."""
    shown = {live: (view, live.choices) for live in lives if (view := live.view)}
    drawn = page.switches(list(shown.values()), max_bytes=page.NOTEBOOK_BYTES, max_frames=max_frames)
    saved = dict(zip(shown, drawn, strict=True))
    for live, html in saved.items():
        with live.lock:  # The reader may have picked something else in the meantime.
            if (live.view, live.choices) == shown[live] and len(html) > len(live.html):
                live.show_html(html)
    return [saved.get(live, live.html) for live in lives]


class Tabs:
    """The dashboard in a notebook: a status line, a Stop button, and a tab for each view.

    The browser switches tabs without the kernel, so all tabs are redrawn in turn, within a time budget.
    """

    def __init__(
        self, folder: RunFolder, progress: Progress, makers: Mapping[str, Callable[[RunFolder], "View"]]
    ) -> None:
        self._folder, self._progress, self._makers = folder, progress, makers
        self._lock = threading.RLock()
        self._next_drawing = self._next_snapshot = 0.0
        self._has_saved_frames = False
        #: For each tab that has been drawn, the inode and size that each of its logs had.
        self._drawn: dict[str, list[tuple[int, int]]] = {}
        self._turns = [turn for name in list(makers)[1:] for turn in ("loss", name)]
        save_choices = _Delayed(self._save)
        self._tabs = {name: LiveView(save_choices) for name in makers}
        for tab in self._tabs.values():
            tab.show_message(_BEING_DRAWN)
        # Stop is apart from the line, since a button that is replaced while it is pressed gets no click.
        self._line, self._stop = ipywidgets.HTML(layout={"flex": "1"}), ipywidgets.HTML()
        top = ipywidgets.HBox([self._line, self._stop, _hidden_button("lk-ask-to-stop", self._ask_to_stop)])
        bar = ipywidgets.HTML(f"<div class='lk'>{page.tab_bar(list(makers))}</div>")
        book = ipywidgets.VBox([bar, *(tab.box for tab in self._tabs.values())]).add_class("lk-choice")
        self._show_progress(progress)
        self._draw("loss")
        self._outputs = Outputs([top, book])
        self._save()

    def update(self, progress: Progress) -> None:
        with self._lock:
            # An idle trainer's line stays as it is, or the kernel would never look idle to its server.
            if progress.status != "idle" or progress != self._progress:
                self._show_progress(progress)
            self._draw_out_of_turn()
            began, spent = time.monotonic(), time.thread_time()
            if self._is_at_rest():
                if not self._draw_next() and not self._has_saved_frames:
                    self._save()
            elif began >= self._next_drawing:
                self._draw_next()
                if began >= self._next_snapshot:
                    self._save()
                self._next_drawing = began + (time.thread_time() - spent) / _DRAWING_SHARE

    def close(self, progress: Progress, *, may_read: bool) -> None:
        with self._lock:
            self._stop.value = ""  # An interrupt would now only cut the drawing short.
            for name, tab in self._tabs.items():
                if may_read and self._is_stale(name):
                    self._draw(name)
                elif name not in self._drawn:
                    tab.show_message("The run ended before this view was drawn.")
            self._show_progress(progress)
            if not self._has_saved_frames:
                self._save()

    def _draw_out_of_turn(self) -> None:
        """Draw the tabs that are wrong and not just old: they show dropped steps, or say there are none."""
        for name in filter(self._has_lost_rows, self._tabs):
            del self._drawn[name]
            self._tabs[name].show_message(_BEING_DRAWN)
            self._next_drawing = self._next_snapshot = 0
        for name in self._tabs:
            if self._is_blank(name) and self._is_stale(name):
                self._draw(name)
                if not self._is_blank(name):
                    self._next_drawing = self._next_snapshot = 0

    def _is_at_rest(self) -> bool:
        """Whether the ranks have left the cores to the dashboard."""
        if self._progress.status == "idle":
            return time.time() - self._progress.read_at > _SAVE_DELAY
        return not self._progress.is_going

    def _draw_next(self) -> bool:
        """Redraw the next stale tab, and return whether there was one."""
        name = next(filter(self._is_stale, self._turns), None)
        if name:
            after = self._turns.index(name) + 1
            self._turns = self._turns[after:] + self._turns[:after]
            self._draw(name)
        return bool(name)

    def _logs(self, name: str) -> list[tuple[int, int]]:
        found = (self._folder.log(log).stat() for log in _LOGS.get(name, (name,)))
        return [(stat.st_ino, stat.st_size) if stat else (0, 0) for stat in found]

    def _is_blank(self, name: str) -> bool:
        view = self._tabs[name].view
        return name not in self._drawn or bool(view and view.empty_message)

    def _is_stale(self, name: str) -> bool:
        return self._logs(name) != self._drawn.get(name)

    def _has_lost_rows(self, name: str) -> bool:
        """Whether a log that the tab shows has been replaced. Otherwise logs only grow."""
        pairs = zip(self._drawn.get(name, ()), self._logs(name), strict=False)
        return any(size and (inode != now[0] or size > now[1]) for (inode, size), now in pairs)

    def _draw(self, name: str) -> None:
        self._drawn[name], self._has_saved_frames = self._logs(name), False
        try:
            self._tabs[name].show(self._makers[name](self._folder))
        except Exception as error:  # This runs beside the training, and must not end it.
            self._tabs[name].show_message(f"This view can't be drawn: {error!r}")

    def _save(self) -> None:
        """Update the static output. While the ranks work, it gets only the frames that are drawn already."""
        with self._lock:
            self._has_saved_frames = self._is_at_rest()
            frames = _SAVED_FRAMES if self._has_saved_frames else 1
            pages = _add_saved_frames(list(self._tabs.values()), frames)
            html = self._progress.html() + page.tabs(dict(zip(self._tabs, pages, strict=True)))
            loss = self._tabs["loss"].view
            above = " · ".join([*self._progress.words(), str(self._folder.path)])
            self._outputs.save(html, loss.picture() if loss else ({"text/plain": ""}, {}), above)
            self._next_snapshot = time.monotonic() + _SECONDS_BETWEEN_SNAPSHOTS

    def _show_progress(self, progress: Progress) -> None:
        self._has_saved_frames &= progress == self._progress
        self._progress, html, button = progress, progress.html(is_live=True), ""
        if progress.status == "running":
            condition, hint = _STOP_HINTS[progress.activity]
            html += f"<div class='lk-faint {condition}'>{hint}</div>"
            button = _STOP.format(_INTERRUPTS if progress.activity else "")
        if progress.is_going:
            # The page swaps the line for the snapshot as soon as it has lost touch with the kernel.
            pulse = "<i class='lk-resting'></i>" if progress.status == "idle" else "<lk-pulse></lk-pulse>"
            busy = " lk-busy" if progress.activity in ("trains", "waits") else ""
            html = f"<div class='lk-now{busy}'>{html}</div><div class='lk-then'>{progress.html()}</div>"
            html += pulse
        self._line.value = f"<div class='lk'>{html}</div>"
        self._stop.value = button and f"<div class='lk lk-now'>{button}</div>"

    def _ask_to_stop(self) -> None:
        # A busy kernel gets the click late, when the run or the trainer's call may be over.
        now = Progress.read(self._folder, self._folder.log("metrics"))
        if self._progress.is_going and now.status == "running":
            self._folder.request_stop()
