"""Show a run's progress while it trains: with widgets in a notebook, or a progress bar in a terminal."""

import math
import threading
import time
from dataclasses import replace
from typing import Any

from lorakit.storage.folder import RunFolder
from lorakit.views import run_views, tables
from lorakit.views.progress import Progress
from lorakit.views.view import in_notebook

_TEXT_SECONDS = 0.4


class Dashboard:
    """Follows the run in `folder`. Create it in the cell that should show it; any thread may refresh it."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._metrics = folder.log("metrics")
        self._run_id = tables.info(folder).get("id")
        self._display: Any = _ProgressBar()
        self._last = self._progress()
        if in_notebook():
            from lorakit.views.widgets import Tabs

            self._display = Tabs(folder, self._last, run_views.views_of(folder))
        self._refreshed = -math.inf
        self._is_closed = False
        self.refresh()

    def refresh(self) -> None:
        """Show the run's latest state. Calls that come too often return at once."""
        if not self._is_closed and time.monotonic() - self._refreshed >= _TEXT_SECONDS and self._run_exists():
            self._refreshed, self._last = time.monotonic(), self._progress()
            self._display.update(self._last)

    def close(self) -> None:
        """Show the final state. Later changes to the folder don't affect it."""
        if self._is_closed:
            return
        self._is_closed = True
        if self._run_exists():
            self._display.close(self._progress(), may_read=True)
        else:
            reason = "its folder no longer holds this run"
            self._display.close(replace(self._last, status="ended", reason=reason), may_read=False)

    def follow(self) -> None:
        """Refresh in the background until the run ends. If it has already ended, close at once."""

        def until_it_ends() -> None:
            while self._run_exists() and self._folder.status()[0] == "running":
                self.refresh()
                time.sleep(_TEXT_SECONDS)
            self.close()

        if self._folder.status()[0] == "running":
            threading.Thread(target=until_it_ends, name="lorakit-dashboard", daemon=True).start()
        else:
            self.close()

    def _run_exists(self) -> bool:
        return self._folder.holds_run() and tables.info(self._folder).get("id") == self._run_id

    def _progress(self) -> Progress:
        return Progress.read(self._folder, self._metrics)


class _ProgressBar:
    def __init__(self) -> None:
        self._bar: Any = None

    def update(self, progress: Progress) -> None:
        from tqdm import tqdm

        if not progress.recent:
            return
        if self._bar is None:
            self._bar = tqdm(dynamic_ncols=True, delay=1e-9)
            self._shown = -math.inf
        if self._bar.disable:  # The user set TQDM_DISABLE.
            return
        shape = "{percentage:3.0f}%|{bar}| step {n}/{total}" if progress.total else "step {n}"
        self._bar.n, self._bar.total = progress.step, progress.total
        self._bar.bar_format = shape + "{postfix}"
        self._bar.set_postfix_str(", ".join(progress.statistics()), refresh=False)
        # A log file keeps every redraw, so redraw rarely unless this is a terminal.
        is_terminal = getattr(self._bar.fp, "isatty", bool)()
        if (is_terminal and progress.status != "idle") or (
            progress.status == "running" and time.monotonic() - self._shown > 10
        ):
            self._shown = time.monotonic()
            self._bar.refresh()

    def close(self, progress: Progress, *, may_read: bool) -> None:
        self.update(progress)
        if self._bar is not None:
            self._bar.delay = 0
            self._bar.close()
