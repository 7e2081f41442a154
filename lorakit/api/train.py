"""`train`: check an experiment, hand it to the ranks, and follow it through its run folder."""

import signal
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from typing import Any

from lorakit.api.calls import Callback, RunProgress, counting_signals
from lorakit.api.preflight import for_ranks, preflight, rank_count
from lorakit.api.run import Run, lorakit_errors_as_themselves, with_trained_class
from lorakit.engine.engine import TrainState
from lorakit.engine.experiment import Experiment
from lorakit.engine.loop import Loop, train_state
from lorakit.engine.objective import Prepared
from lorakit.errors import ConfigError, brief_interrupt
from lorakit.files import StrPath
from lorakit.parallel import process
from lorakit.planning.fit import advising_on_memory, micro_batch_size
from lorakit.ranks.job import Job
from lorakit.ranks.pool import Ranks, already_on_ranks, warm_ranks
from lorakit.ranks.process_state import keep_freed_memory
from lorakit.recording.recorder import LoopRecorder
from lorakit.storage.folder import RunFolder
from lorakit.storage.identity import ResumePoint, resume_point, run_info
from lorakit.storage.writer import RunWriter, check_writable, new_folder
from lorakit.views.progress import attending

_REFRESH_SECONDS = 0.1


def train(
    exp: Experiment,
    out: StrPath | None = None,
    *,
    device: str = "auto",
    ranks: Ranks | None = None,
    wait: bool = True,
    resume: bool = False,
    overwrite: bool = False,
    callbacks: Sequence[Callback] = (),
    quiet: bool = False,
) -> Run:
    """Train `exp` into the folder `out` (by default a new one under runs/), and return the `Run`.

    It uses the warm ranks on `device`, or the `ranks` given, or under torchrun the ranks that it is
    called on. With `wait=False` it returns at once. A folder that holds a run needs `resume=True` or
    `overwrite=True`. An interrupt finishes the step, saves and returns a stopped run; a second one
    stops at once. Each callback gets each step's metrics as a dict, with `eval_loss` and the like
    where the step was evaluated. `quiet` shows no progress.
    """
    check_arguments(exp, out, ranks, resume, callbacks)
    supervisor = Supervisor(out, resume, overwrite, callbacks, quiet)
    if already_on_ranks():
        return _train_in_place(_as_it_trained(exp, out, resume), supervisor, device)
    exp, prepared, count, device = ready_to_train(exp, out, ranks, device, resume, overwrite)
    with supervisor.resources:
        folder, start = supervisor.open(run_info(exp, prepared, count, device))
        job = (ranks or warm_ranks(count, device)).submit(
            _fit_on_rank, for_ranks(exp), prepared, folder, start
        )
        supervisor.resources = supervisor.resources.pop_all()
    run = Run(folder.path, experiment=exp, ranks=ranks, device=device)
    if wait:
        with attending(folder, "trains"), brief_interrupt():
            supervisor.supervise(job, [signal.SIGINT, signal.SIGTERM])
    else:
        run._writer = supervisor.writer
        run._outcome = _in_background(lambda: supervisor.supervise(job, []))
    return run


def ready_to_train(
    exp: Experiment, out: StrPath | None, ranks: Ranks | None, device: str, resume: bool, overwrite: bool
) -> tuple[Experiment, Prepared, int, str]:
    """The experiment, its examples, how many ranks it takes, and their device."""
    exp = _as_it_trained(exp, out, resume)
    count = ranks.size if ranks else rank_count(exp.layout, device)
    device = ranks.device if ranks else process.choose_device(device, count)
    if out is not None:
        check_writable(RunFolder(out), resume=resume, overwrite=overwrite)
    return exp, preflight(exp, count), count, device


def _as_it_trained(exp: Experiment, out: StrPath | None, resume: bool) -> Experiment:
    if resume and out is not None and RunFolder(out).holds_run():
        return with_trained_class(RunFolder(out).info(), exp)
    return exp


def fitted(experiment: Experiment, prepared: Prepared, folder: RunFolder) -> Experiment:
    """On every rank: the experiment with a number for its micro-batches, which later evaluations use too."""
    size = micro_batch_size(experiment, prepared)
    if experiment.micro_batch_size == "auto":
        process.on_first_rank(lambda: folder.update_info(micro_batch_size=size))
    return experiment.replace(micro_batch_size=size)


def recorder_from(
    start: ResumePoint, state: TrainState, folder: RunFolder, signals: Sequence[int] = ()
) -> LoopRecorder:
    """Give a restored state the schedule that `start` asks for, and make the recorder of its coming steps."""
    state.last_step = start.last_step
    if start.drops_held_rate:
        state.schedule.held_rate = None
    return LoopRecorder(
        folder,
        state.model,
        state.optimizer,
        ema=state.ema,
        first_step=start.step + 1,
        steps=state.last_step,
        signals=signals,
    )


def _fit_on_rank(experiment: Experiment, prepared: Prepared, folder: RunFolder, start: ResumePoint) -> str:
    """The job that every rank runs. Returns the run's outcome."""
    experiment = fitted(experiment, prepared, folder)
    # torchrun passes an interrupt on to its ranks; lorakit's own never see one.
    stop_signals = [signal.SIGTERM, signal.SIGINT] if process.under_torchrun() else [signal.SIGTERM]
    with (
        counting_signals(stop_signals, raise_at=2) as received,
        advising_on_memory(experiment, prepared),
        train_state(experiment, prepared, start.checkpoint) as state,
    ):
        log = recorder_from(start, state, folder, received)
        with log:
            loop = Loop(state, folder.path, log.step, log, prepared.questions)
            outcome = loop.run_until(state.last_step)
    if outcome == "out of patience" and process.rank() == 0:
        print(loop.patience_note())
    return "stopped" if outcome == "stopped" else "finished"


class Supervisor:
    """The caller's side of a run, which may go on in a background thread.

    `open` takes the folder and starts the display, and puts both on `resources`. `supervise` follows the
    ranks' job, turns signals into a request to stop, and closes `resources`, which records how the run ended.
    """

    def __init__(
        self, out: StrPath | None, resume: bool, overwrite: bool, callbacks: Sequence[Callback], quiet: bool
    ) -> None:
        self.quiet = quiet
        self.out, self.resume, self.overwrite, self.callbacks = out, resume, overwrite, callbacks
        self.resources = ExitStack()

    def open(self, info: dict[str, Any], *, may_pass_end: bool = False) -> tuple[RunFolder, ResumePoint]:
        """The folder, and where to start."""
        folder = RunFolder(new_folder() if self.out is None else self.out)
        # Entered first, so that the display's last look comes after the final status is written.
        closing = self.resources.enter_context(ExitStack())
        self.writer = RunWriter(folder, resume=self.resume, overwrite=self.overwrite, keep_empty=False)
        self.resources.enter_context(self.writer)
        start = ResumePoint(None, info["steps"], [])
        if self.resume and folder.holds_run():
            start = resume_point(folder, info, may_pass_end=may_pass_end)
        self.writer.begin(info | {"steps": start.last_step}, after_step=start.step)
        for note in (*info["notes"], *start.notes):
            print(note)
        self.progress = RunProgress(folder, self.callbacks, start.step, quiet=self.quiet)
        closing.callback(self.progress.close)
        return folder, start

    def supervise(self, job: Job, stop_signals: Sequence[int]) -> None:
        with self.resources, counting_signals(stop_signals) as received:
            # Whatever ends this, no rank writes once the folder is let go.
            self.resources.callback(job.cancel)
            acknowledged = False
            while not job.wait(_REFRESH_SECONDS):
                if received.count(signal.SIGINT) > 1:
                    job.interrupt()
                    raise KeyboardInterrupt
                if received and not acknowledged:
                    self.writer.folder.request_stop()
                    print(
                        "Stopping after this step, and saving. Interrupt again to stop at once.", flush=True
                    )
                    acknowledged = True
                self.progress.refresh()
            with lorakit_errors_as_themselves():
                self.writer.outcome = job.result()[0]


def _train_in_place(exp: Experiment, supervisor: Supervisor, device: str) -> Run:
    process.join_torchrun(device)
    keep_freed_memory()

    def fill_caches() -> None:
        preflight(exp)

    process.on_first_rank(fill_caches)  # The others then find the download and the tokens there.
    with process.outwaiting_the_slowest():  # A machine that shares no disk with rank 0 downloads for itself.
        prepared = preflight(exp)
    with supervisor.resources:
        info = run_info(exp, prepared, process.world_size(), process.device().type)
        folder, start = process.on_first_rank(lambda: supervisor.open(info))
        if process.rank() == 0:
            ended = threading.Event()

            def follow() -> None:
                while not ended.wait(_REFRESH_SECONDS):
                    supervisor.progress.refresh()

            supervisor.resources.callback(_in_background(follow).exception)
            supervisor.resources.callback(ended.set)
        outcome = _fit_on_rank(exp, prepared, folder, start)
        if process.rank() == 0:
            supervisor.writer.outcome = outcome
        process.on_first_rank(supervisor.resources.close)  # No rank returns before the folder is let go.
    return Run(folder.path, experiment=exp)


def _in_background(work: Callable[[], None]) -> Future[None]:
    outcome: Future[None] = Future()

    def report() -> None:
        try:
            work()
            outcome.set_result(None)
        except BaseException as error:
            outcome.set_exception(error)

    # A script waits for its run before it exits. A kernel that shuts down must not.
    threading.Thread(target=report, daemon="ipykernel.kernelapp" in sys.modules, name="lorakit-run").start()
    return outcome


def check_arguments(exp: object, out: object, ranks: object, resume: bool, callbacks: Any) -> None:
    if not isinstance(exp, Experiment):
        raise ConfigError(f"train takes an lk.Experiment, not {exp!r:.80}. Read a file with Experiment.load.")
    if not isinstance(ranks, Ranks | None):
        raise ConfigError(f"ranks must be an lk.Ranks, not {ranks!r}. The layout sets how many ranks train.")
    if resume and out is None:
        raise ConfigError("resume=True needs the run's folder. Pass out=.")
    if not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
        raise ConfigError(f"callbacks must be a list of functions of one row, not {callbacks!r:.80}.")
