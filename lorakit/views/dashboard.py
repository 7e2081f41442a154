"""What a run shows while it trains: widgets in a notebook, a progress bar in a terminal."""

import html
import math
import threading
import time
from dataclasses import dataclass
from typing import Any

from lorakit.runs.folder import RunFolder
from lorakit.views import run_views, style, tables
from lorakit.views.curves import Curves
from lorakit.views.view import View, in_notebook

_TEXT_SECONDS = 0.4
_PICTURE_SECONDS = 1.0
_DRAWING_SHARE = 0.1  # On a laptop the kernel shares its cores with the ranks.
_RECENT_STEPS = 30


@dataclass(frozen=True)
class Progress:
    status: str
    reason: str
    steps: int | None
    recent: list[dict[str, Any]]
    unit: str = "tokens"

    @property
    def step(self) -> int:
        return self.recent[-1]["step"] if self.recent else 0

    def figures(self) -> list[str]:
        """Loss, speed and time left, as far as they are known."""
        if not self.recent:
            return []
        timed = self.recent[1:] or self.recent  # The first step is slow: it warms everything up.
        seconds, tokens = (sum(row.get(key) or 0 for row in timed) for key in ("seconds", "tokens"))
        seconds = max(seconds, 1e-9)
        done, unit = (tokens, self.unit) if tokens else (len(timed), "steps")
        speed = f"{style.number(done / seconds)} {unit}/s"
        figures = [f"loss {style.number(self.recent[-1]['loss'], digits=4)}", speed]
        if self.status == "running" and self.steps and self.step < self.steps:
            left = (self.steps - self.step) * seconds / len(timed)
            figures.append(f"{style.duration(math.ceil(left))} left")
        return figures


class Dashboard:
    """Follows the run in `folder`. Make it in the cell that is to show it; any thread may refresh it."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._metrics = folder.log("metrics")
        self._display = _Widgets(folder) if in_notebook() else _Bar()
        self._refreshed = -math.inf
        self._is_closed = False
        self.refresh()

    def refresh(self) -> None:
        """Catch up with the run. Calls that come too often return at once."""
        if not self._is_closed and time.monotonic() - self._refreshed >= _TEXT_SECONDS:
            self._refreshed = time.monotonic()
            self._display.update(self._progress())

    def close(self) -> None:
        """Show the final state. In a notebook the tabs go on working, and the picture is saved with it."""
        if not self._is_closed:
            self._is_closed = True
            self._display.close(self._progress())

    def _progress(self) -> Progress:
        recent = self._metrics.rows()[-_RECENT_STEPS:]
        if not self._folder.holds_run():
            return Progress("failed" if self._is_closed else "running", "", None, recent)
        status, reason = self._folder.status()
        if status == "running" and self._is_closed:  # The caller still holds the claim.
            status = "stopped" if self._folder.stop_requested() else "ended"
        elif status == "running" and self._folder.stop_requested():
            status = "stopping"
        return Progress(status, reason, self._folder.info().get("steps"), recent, tables.unit(self._folder))


class _Bar:
    def __init__(self) -> None:
        self._bar: Any = None

    def update(self, progress: Progress) -> None:
        from tqdm import tqdm

        if not progress.recent:
            return
        if self._bar is None:
            shape = "{percentage:3.0f}%|{bar}| step {n}/{total}" if progress.steps else "step {n}"
            self._bar = tqdm(
                total=progress.steps, bar_format=shape + "{postfix}", dynamic_ncols=True, delay=1e-9
            )
            self._shown = -math.inf
        if self._bar.disable:  # By TQDM_DISABLE.
            return
        self._bar.n = progress.step
        self._bar.set_postfix_str(", ".join(progress.figures()), refresh=False)
        # A log file keeps every redraw, so it gets few.
        is_terminal = getattr(self._bar.fp, "isatty", bool)()
        if is_terminal or (progress.status == "running" and time.monotonic() - self._shown > 10):
            self._shown = time.monotonic()
            self._bar.refresh()

    def close(self, progress: Progress) -> None:
        self.update(progress)
        if self._bar is not None:
            self._bar.delay = 0
            self._bar.close()


class _Widgets:
    def __init__(self, folder: RunFolder) -> None:
        import ipywidgets

        from lorakit.views import widgets

        # A reader of its own, since tabs draw from other threads.
        self._folder, self._metrics = folder, folder.log("metrics")
        self._views = run_views.views_of(folder)
        self._lock = threading.RLock()
        self._steps: int | None = None
        self._cell_thread = threading.current_thread()
        self._bar = ipywidgets.FloatProgress(max=1, layout={"width": "160px", "flex": "none"})
        self._line = ipywidgets.HTML(layout={"flex": "1"})
        self._stop = ipywidgets.Button(
            description="Stop",
            icon="stop",
            tooltip="Finish the step, save, and stop",
            layout={"width": "90px"},
        )
        self._hint = ipywidgets.Label("Interrupt the kernel to stop and save")
        self._stop.on_click(self._ask_to_stop)
        self._tabs = ipywidgets.ToggleButtons(options=["loss", *self._views], style={"button_width": "auto"})
        self._tabs.observe(lambda _: self._draw(), names="value")
        self._controls = {tab: widgets.Controls(self._redraw) for tab in self._tabs.options}
        top = ipywidgets.HBox([self._bar, self._line, self._hint, self._stop], layout={"grid_gap": "8px"})
        self._box = ipywidgets.VBox([top, self._tabs], layout={"max_width": "920px"})
        self._next_picture, self._drawn_at, self._view = 0.0, self._written(), self._read_view()
        widgets.show_widget(self._box)
        self._picture = widgets.Picture(self._view)

    def update(self, progress: Progress) -> None:
        # A kernel that waits for the run in a cell hears no click until it is over.
        is_busy = threading.current_thread() is self._cell_thread
        self._offer(self._hint if is_busy else self._stop)
        self._show_progress(progress)
        if time.monotonic() >= self._next_picture and self._written() != self._drawn_at:
            self._draw()

    def close(self, progress: Progress) -> None:
        self._stop.disabled = True
        self._offer(None)
        self._show_progress(progress)
        self._draw()

    def _offer(self, way_to_stop: Any) -> None:
        for widget in (self._hint, self._stop):
            widget.layout.display = None if widget is way_to_stop else "none"
        self._tabs.disabled = way_to_stop is self._hint

    def _show_progress(self, progress: Progress) -> None:
        self._steps = progress.steps
        step = f"step {progress.step:,}" + (f" of {progress.steps:,}" if progress.steps else "")
        status = "starting" if progress.status == "running" and not progress.recent else progress.status
        words = [step, *progress.figures(), *progress.reason.splitlines()[:1]]
        self._line.value = f"<b>{html.escape(status)}</b> · {html.escape(' · '.join(words))}"
        self._bar.value = progress.step / progress.steps if progress.steps else 0
        self._bar.bar_style = {"finished": "success", "failed": "danger", "stopped": "warning"}.get(
            status, ""
        )

    def _ask_to_stop(self, _: object) -> None:
        # A click may wait for a busy kernel until the run is over.
        if not self._stop.disabled:
            self._stop.disabled = True
            self._folder.request_stop()

    def _written(self) -> list[int]:
        """How far the logs are that the open tab shows."""
        tab = self._tabs.value
        files = (
            self._folder.records / f"{log}.jsonl" for log in ("metrics" if tab == "loss" else tab, "evals")
        )
        return [file.stat().st_size if file.exists() else 0 for file in files]

    def _read_view(self) -> View:
        if self._tabs.value == "loss":
            metrics = tables.metrics_table(self._metrics.rows())
            return Curves(metrics, tables.evals(self._folder), self._steps, tables.unit(self._folder))
        return self._views[self._tabs.value](self._folder)

    def _draw(self) -> None:
        with self._lock:
            began = time.monotonic()
            self._drawn_at, self._view = self._written(), self._read_view()
            controls = self._controls[self._tabs.value]
            controls.offer(self._view)
            self._box.children = [*self._box.children[:2], controls.box]
            self._redraw()
            self._next_picture = began + max(_PICTURE_SECONDS, (time.monotonic() - began) / _DRAWING_SHARE)

    def _redraw(self) -> None:
        with self._lock:
            self._picture.show(self._view, self._controls[self._tabs.value].choices)
