"""The dashboard in a notebook: a line of progress, a way to stop, and a tab for each view."""

import threading
import time
from html import escape

import ipywidgets

from lorakit.storage.folder import RunFolder
from lorakit.views import markup, run_views, widgets
from lorakit.views.parts import Drawable
from lorakit.views.progress import Progress, attention

_DRAWING_SHARE = 0.08  # Of one core. On a laptop the kernel shares its cores with the ranks.
_LEAST_PAUSE = 0.3
_SECONDS_BETWEEN_KEEPS = 30
_STEPS_KEPT = 4
# The logs that a tab reads. Any other tab reads the log of its own name.
_LOGS = {"loss": ("metrics", "evals"), "drift": ("drift", "evals", "memory")}
# A busy kernel hears no click, but JupyterLab can interrupt it. A second interrupt would stop without saving.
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


class Tabs:
    """The browser switches tabs by itself, so each is kept drawn, in turns and within a share of the time.

    A tab draws from the view that it last read, and `close` reads them for the last time.
    """

    def __init__(self, folder: RunFolder, progress: Progress) -> None:
        self._folder, self._progress = folder, progress
        self._makers = run_views.views_of(folder)
        self._lock = threading.RLock()
        self._is_closed = False
        self._next_drawing = self._next_keep = 0.0
        self._read_at: dict[str, list[int]] = {}
        self._turns = [turn for name in list(self._makers)[1:] for turn in ("loss", name)]
        self._tabs = {name: widgets.LiveView() for name in self._makers}
        for tab in self._tabs.values():
            tab.say("This view is being drawn.")
        self._line = ipywidgets.HTML(layout={"flex": "1"})
        self._interrupt, self._hint = ipywidgets.HTML(layout={"flex": "none"}), ipywidgets.HTML()
        self._stop = ipywidgets.Button(description="Stop", tooltip="Finish the step, save, and stop")
        self._stop.add_class("lk-stop").on_click(self._ask_to_stop)
        top = ipywidgets.HBox([self._line, self._interrupt, self._stop], layout={"align_items": "center"})
        book = ipywidgets.Tab([tab.box for tab in self._tabs.values()], titles=list(self._tabs))
        self._show_progress()
        self._draw("loss")
        self._outputs = widgets.Outputs([top, self._hint, book])
        self._keep(["loss"])

    def update(self, progress: Progress) -> None:
        with self._lock:
            self._progress = progress
            # A tab's first picture waits for no turn, or it would still say that there is no step.
            for name in self._tabs:
                if self._is_blank(name) and self._is_stale(name):
                    self._draw(name)
            self._show_progress()
            began, spent = time.monotonic(), time.thread_time()
            if began >= self._next_drawing and self._take_a_turn():
                self._next_drawing = began + max(_LEAST_PAUSE, (time.thread_time() - spent) / _DRAWING_SHARE)

    def close(self, progress: Progress, *, may_read: bool) -> None:
        with self._lock:
            self._is_closed, self._progress = True, progress
            for name, tab in self._tabs.items():
                if may_read and self._is_stale(name):
                    self._draw(name)
                elif name not in self._read_at:
                    tab.say("The run ended before this view was drawn.")
            self._keep(list(self._tabs))
            self._show_progress()

    def _take_a_turn(self) -> bool:
        """Draw one thing, if any is out of date."""
        stale = [name for name in self._turns if self._is_stale(name)]
        if stale:
            after = self._turns.index(stale[0]) + 1
            self._turns = self._turns[after:] + self._turns[:after]
            self._draw(stale[0])
        if not self._is_kept and (time.monotonic() >= self._next_keep or self._progress.status == "idle"):
            # An idle trainer's notebook may be saved as it is. During a run, the curve is enough.
            if self._progress.status != "idle":
                self._keep(["loss"])
            elif not stale:
                self._keep(list(self._tabs))
            return True
        return bool(stale)

    def _log_sizes(self, name: str) -> list[int]:
        files = (self._folder.log(log).file for log in _LOGS.get(name, (name,)))
        return [file.stat().st_size if file.exists() else 0 for file in files]

    def _is_blank(self, name: str) -> bool:
        view = self._tabs[name].view
        return name not in self._read_at or bool(view and view.nothing)

    def _is_stale(self, name: str) -> bool:
        return self._log_sizes(name) != self._read_at.get(name)

    def _draw(self, name: str) -> None:
        self._read_at[name], self._is_kept = self._log_sizes(name), False
        try:
            self._tabs[name].show(self._makers[name](self._folder))
        except Exception as error:  # This runs beside the training, and must not end it.
            self._tabs[name].say(f"This view can't be drawn: {error!r}")

    def _keep(self, names: list[str]) -> None:
        """Update the output that a saved notebook has."""
        views = {name: view for name in names if (view := self._tabs[name].view)}
        frames: list[tuple[Drawable, dict]] = [(view, {}) for view in views.values()]
        bodies = markup.switches(frames, most_bytes=markup.NOTEBOOK_BYTES, steps=_STEPS_KEPT, worst=False)
        html = self._status_html() + markup.switch(list(zip(views, bodies, strict=True)), tabs=True)
        above = " · ".join([*self._words(), str(self._folder.path)])
        picture = views["loss"].picture() if "loss" in views else ({"text/plain": ""}, {})
        self._outputs.keep(markup.with_picture(html, picture, self._outputs.classes, above))
        self._is_kept = len(names) > 1 or self._progress.status != "idle"
        self._next_keep = time.monotonic() + _SECONDS_BETWEEN_KEEPS

    def _show_progress(self) -> None:
        self._line.value = f"<div class='lk'>{self._status_html()}</div>"
        can_stop = self._progress.status == "running" and not self._is_closed
        how = attention(self._folder) or ("busy" if widgets.kernel().is_busy else "")
        by_interrupt = can_stop and how in ("trains", "waits")
        self._interrupt.value = (
            _INTERRUPT.format(_CLICK_STOP if how == "waits" else "") if by_interrupt else ""
        )
        self._stop.layout.display = None if can_stop and not by_interrupt else "none"
        hint = _HINTS.get(how) if can_stop else None
        self._hint.value = f"<div class='lk'><span class='lk-faint'>{hint}</span></div>" if hint else ""
        self._hint.layout.display = None if hint else "none"
        for tab in self._tabs.values():
            tab.disable(widgets.kernel().is_busy and not self._is_closed)

    def _words(self) -> list[str]:
        progress = self._progress
        status = "starting" if progress.status == "running" and not progress.recent else progress.status
        step = f"step {progress.step:,}" + (f" of {progress.steps:,}" if progress.steps else "")
        return [status, step, *progress.figures(), *progress.reason.splitlines()[:1]]

    def _status_html(self) -> str:
        status, *words = map(escape, self._words())
        share = min(1, self._progress.step / self._progress.steps) if self._progress.steps else 0
        bar = f"<div class='lk-bar'><div class='lk-{status}' style='width:{share:.1%}'></div></div>"
        folder = f"<span class='lk-faint'>{escape(str(self._folder.path))}</span>"
        return f"<div class='lk-status'>{bar}<span><b>{status}</b> · {' · '.join(words)}</span>{folder}</div>"

    def _ask_to_stop(self, _: object) -> None:
        # A click may have waited for a busy kernel until the run was over.
        if not self._is_closed:
            self._folder.request_stop()
