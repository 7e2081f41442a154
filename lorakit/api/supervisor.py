"""The caller's side of a run: taking its folder, deciding where it starts, and showing its progress."""

import platform
import warnings
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from contextvars import ContextVar
from importlib import metadata
from typing import Any

import lorakit
from lorakit.api.calls import follow, lorakit_errors_as_themselves
from lorakit.api.jobs import Start
from lorakit.api.reopen import identity_with_data
from lorakit.data.prepare import Prepared
from lorakit.engine.experiment import Experiment
from lorakit.errors import CheckpointError, ConfigError
from lorakit.files import StrPath
from lorakit.formats.model_card import lineage_in
from lorakit.ranks.job import Job
from lorakit.storage.checkpoints import last_good
from lorakit.storage.folder import RunFolder
from lorakit.storage.identity import RunIdentity, hub_revision, texts
from lorakit.storage.writer import RunWriter, new_folder
from lorakit.views.dashboard import Dashboard

Callback = Callable[[dict[str, Any]], object]
in_callback = ContextVar("in_callback", default=False)


class Supervisor:
    """It may follow its run from a background thread.

    `open` takes the folder and starts the display, and puts both on `resources`. `supervise` follows the
    ranks' job, turns signals into a request to stop, and closes `resources`, which records how the run ended.
    """

    def __init__(
        self, out: StrPath | None, resume: bool, overwrite: bool, callbacks: Sequence[Callback], quiet: bool
    ) -> None:
        self.quiet = quiet
        self.out, self.resume, self.overwrite, self.callbacks = out, resume, overwrite, callbacks
        self.resources = ExitStack()

    def open(
        self,
        experiment: Experiment,
        prepared: Prepared,
        ranks: int,
        device: str,
        *,
        may_pass_end: bool = False,
    ) -> tuple[RunFolder, Start]:
        """The run's folder, and where it starts."""
        identity = identity_with_data(experiment, prepared)
        notes = list(prepared.notes)
        if identity.gaps:
            notes.append(
                f"A resume can miss a change to this dataset: it doesn't check {'; or '.join(identity.gaps)}."
            )
        info = _run_info(experiment, prepared, identity) | {
            "ranks": ranks,
            "device": device,
            "notes": list(notes),
        }
        folder = RunFolder(new_folder() if self.out is None else self.out)
        # Entered first, so that the display's last update comes after the final status is written.
        closing = self.resources.enter_context(ExitStack())
        self.writer = RunWriter(folder, resume=self.resume, overwrite=self.overwrite, keep_empty=False)
        self.resources.enter_context(self.writer)
        start = Start(None, experiment.last_step(len(prepared.train)))
        if self.resume and folder.holds_run():
            start = _resume(folder, identity, start.last_step, notes, may_pass_end)
        self.writer.begin(info | {"steps": start.last_step}, after_step=start.step)
        for note in notes:
            print(note)
        self.progress = RunProgress(folder, self.callbacks, start.step, quiet=self.quiet)
        closing.callback(self.progress.close)
        return folder, start

    def supervise(self, job: Job, stop_signals: Sequence[int]) -> None:
        with self.resources:
            self.resources.callback(
                job.cancel
            )  # However this ends, no rank writes once the folder is released.
            follow(job, self.writer.folder, stop_signals, self.progress.refresh)
            with lorakit_errors_as_themselves():
                self.writer.outcome = job.result()[0]


def _run_info(experiment: Experiment, prepared: Prepared, identity: RunIdentity) -> dict[str, Any]:
    libraries = {name: metadata.version(name) for name in ("torch", "transformers", "safetensors", "numpy")}
    base = experiment.pretrained if experiment.weights is None else None
    return identity.entries(prepared.counts) | {
        "data_version": 1 if prepared.earlier else 2,
        "lora_from_adapter": experiment.takes_lora_from_adapter,
        "model_revision": base and hub_revision(base),
        "lineage": {
            "base": lineage_in(base.name if base else None),
            "adapter": lineage_in(experiment.adapter),
        },
        "task": prepared.task.describe(),
        "versions": {"lorakit": lorakit.__version__, "python": platform.python_version(), **libraries},
    }


def _resume(
    folder: RunFolder, identity: RunIdentity, last_step: int, notes: list[str], may_pass_end: bool
) -> Start:
    """Where the run in `folder` goes on from, if it may. `notes` gains what the user should know."""
    stored, settings = folder.info(), identity.settings
    if "experiment" not in stored and folder.rows("metrics"):
        raise ConfigError(f"{folder.path} was recorded from a loop of your own, so train can't resume it.")
    checkpoint, faults = last_good(folder.path)
    if checkpoint is None:
        if folder.status()[0] == "finished":
            raise CheckpointError(
                f"{folder.path} finished, but its checkpoints are gone. Restore them, or pass overwrite=True."
            )
        notes.append("The run has no checkpoint yet, so it starts again from step 1.")
        return Start(None, last_step)

    found = identity.differences_from(stored)
    changed = {difference.subject for difference in found}
    last_step = last_step if changed & {"steps", "epochs"} else stored["steps"]
    refused = texts(found, "resume", "refuse")
    if "training data" in changed:  # These settings may be the cause.
        refused += [each.text for each in found if each.subject.split(".")[0] in ("data", "model")]
    if settings["ema_snapshots"] and checkpoint.state["average_steps"] is None:
        refused.append("ema_snapshots has to be on from the first step")
    if last_step < checkpoint.step and not may_pass_end:
        refused.append(f"it has done {checkpoint.step} steps, more than the {last_step} asked for")
    if refused:
        raise ConfigError(
            f"can't resume {folder.path}: {'; '.join(dict.fromkeys(refused))}. Undo that, or start a new "
            "run. To go on from what this one has learnt, export it, and pass that folder as adapter=."
        )

    notes += [*faults, f"Resuming after step {checkpoint.step} of {last_step}."]
    notes += [f"Since the run began: {text}." for text in texts(found, "resume", "warn")]
    if missing := checkpoint.step - sum(step <= checkpoint.step for step in folder.log("metrics").steps()):
        notes.append(f"The metrics of {missing} earlier steps are missing from {folder.records}.")
    scheduler = checkpoint.state["scheduler"]
    if settings["schedule"] != "constant" and last_step != scheduler["steps"]:
        notes.append(f"The {settings['schedule']} schedule is recomputed for {last_step} steps.")
    if (held := scheduler.get("held_rate")) is not None and "lr" not in changed:
        notes.append(f"The learning rate stays at the {held:g} that a Trainer set. Another lr= replaces it.")
    return Start(checkpoint, last_step, drops_held_rate="lr" in changed)


class RunProgress:
    """Feeds the dashboard and the callbacks from the logs. Callbacks run here, and never on a rank."""

    def __init__(
        self, folder: RunFolder, callbacks: Sequence[Callback], after_step: int, *, quiet: bool = False
    ) -> None:
        self._callbacks, self._after_step = list(callbacks), after_step
        info = folder.info()
        self._folder, self._settings, self._last_step = folder, info["experiment"], info["steps"]
        self._dashboard = None if quiet else Dashboard(folder)
        self._metrics, self._evals = folder.log("metrics"), folder.log("evals")
        self._metrics_seen = self._evals_seen = 0
        self._waiting: deque[dict[str, Any]] = deque()
        self._evaluations: dict[int, dict[str, Any]] = defaultdict(dict)

    def refresh(self) -> None:
        if self._dashboard:
            self._dashboard.refresh()
        self._deliver(final=False)

    def close(self) -> None:
        self._deliver(final=True)
        if self._dashboard:
            self._dashboard.close()

    def _deliver(self, *, final: bool) -> None:
        if not self._callbacks:
            return
        self._read_new_rows()
        # A step's checkpoint and evaluation come after its row, and are complete once the next row is there.
        while self._waiting and (
            final or len(self._waiting) > 1 or not self._has_more_coming(self._waiting[0])
        ):
            row = self._waiting.popleft()
            row = row | self._evaluations.pop(row["step"], {})
            for callback in list(self._callbacks):
                inside = in_callback.set(True)
                try:
                    callback(dict(row))
                except Exception as error:
                    self._callbacks.remove(callback)
                    message = (
                        f"A callback raised {error!r} at step {row['step']}. The run goes on without it."
                    )
                    warnings.warn(message, stacklevel=2)
                finally:
                    in_callback.reset(inside)

    def _read_new_rows(self) -> None:
        metrics, evals = self._metrics.rows(), self._evals.rows()
        self._waiting += (row for row in metrics[self._metrics_seen :] if row["step"] > self._after_step)
        for found in evals[self._evals_seen :]:
            prefix = "eval_" if found["weights"] == "live" else "eval_ema_"
            numbers = {
                prefix + name: value for name, value in found.items() if name not in ("step", "weights")
            }
            self._evaluations[found["step"]] |= numbers
        self._metrics_seen, self._evals_seen = len(metrics), len(evals)

    def _has_more_coming(self, row: dict[str, Any]) -> bool:
        intervals = filter(None, (self._settings["eval_every"], self._settings["save_every"]))
        is_due = row["step"] == self._last_step or any(row["step"] % every == 0 for every in intervals)
        return is_due or self._folder.stop_requested()
