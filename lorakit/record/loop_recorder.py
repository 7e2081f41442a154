"""The recorder of lorakit's own loop, which also reads its log back, and can pause."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

from lorakit.parallel import process
from lorakit.record.recorder import Recorder


class LoopRecorder(Recorder):
    """The `StepLog` of `train/loop.py`. Every rank makes the same calls."""

    def start_step(self) -> None:
        step = self._step_hooks.step
        step.began, step.has_forward = time.perf_counter(), True

    def samples(self, step: int, rows: Sequence[Mapping[str, str]]) -> None:
        for row in rows:
            self._write("samples", {"step": step, **row})

    def evaluations(self) -> list[dict[str, Any]]:
        return process.on_first_rank(lambda: self.folder.rows("evals"))

    def pause(self) -> None:
        """Take all hooks off, so that other work on these ranks isn't measured."""
        self._hooks.close()

    def resume(self) -> None:
        """Go on after a `pause`. A request to stop that was heard before has been served."""
        self.stop_requested = False
        self._step_hooks.attach(self._hooks)
        if self._step_hooks.step.is_captured:
            self._step_hooks.capture(activations=self._is_due)
