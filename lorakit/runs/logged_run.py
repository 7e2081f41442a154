"""The part of `Run` that needs only the logs: tables, views, the report and the dashboard."""

from pathlib import Path
from typing import TYPE_CHECKING

from lorakit.files import StrPath
from lorakit.runs.folder import RunFolder
from lorakit.views import run_views
from lorakit.views.dashboard import Dashboard

if TYPE_CHECKING:
    import pandas as pd

    from lorakit.views.view import View


class LoggedRun:
    @property
    def metrics(self) -> "pd.DataFrame":
        """A row per finished step: step, loss, grad_norm (before clipping), lr, tokens, seconds."""
        return run_views.metrics(self._existing())

    @property
    def evals(self) -> "pd.DataFrame":
        """A row per evaluation during training: step, weights, loss and the other metrics."""
        return run_views.evals(self._existing())

    @property
    def samples(self) -> "pd.DataFrame":
        """A row per answer that `Experiment(samples=)` asked for: step, prompt, answer, expected."""
        return run_views.samples(self._existing())

    def dashboard(self) -> None:
        """Show the run's dashboard here, from any cell or kernel. It follows a live run until that ends."""
        Dashboard(self._existing()).follow()

    def report(self, file: StrPath) -> Path:
        """Write the settings, the curves and every view as one HTML file."""
        from lorakit.views.report import write_report

        return write_report(self._existing(), Path(file).expanduser())

    def shards(self) -> "View":
        """Which part of each parameter each rank holds."""
        return run_views.shards(self._existing())

    def gradients(self) -> "View":
        """Each rank's own gradient before the sync, and the common one after."""
        return run_views.gradients(self._existing())

    def drift(self) -> "View":
        """How far the EMA is from the live weights."""
        return run_views.drift(self._existing())

    def timeline(self) -> "View":
        """One step, a lane per rank, with each collective."""
        return run_views.timeline(self._existing())

    def memory(self) -> "View":
        """What takes each rank's memory."""
        return run_views.memory(self._existing())

    def _existing(self) -> RunFolder:
        raise NotImplementedError
