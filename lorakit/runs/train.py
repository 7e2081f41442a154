"""`train`: check an experiment, hand it to the ranks, and follow it through its run folder."""

import signal
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from typing import Any

from lorakit.checkpoint.run_checkpoint import Checkpoint
from lorakit.errors import ConfigError
from lorakit.files import StrPath
from lorakit.parallel import process
from lorakit.ranks.job import Job
from lorakit.ranks.pool import Ranks, already_on_ranks
from lorakit.ranks.process_state import keep_freed_memory
from lorakit.ranks.warm import warm_ranks
from lorakit.runs.folder import RunFolder
from lorakit.runs.preflight import for_ranks, preflight, rank_count
from lorakit.runs.progress import Callback, Follower
from lorakit.runs.run import Run, lorakit_errors_as_themselves
from lorakit.runs.signals import counting_signals
from lorakit.runs.writer import new_folder, run_info, writing_run
from lorakit.train.experiment import Experiment
from lorakit.train.loop import fit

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
) -> Run:
    """Train `exp` into the folder `out` (by default a new one under runs/), and return the `Run`.

    It uses the warm ranks on `device`, or the `ranks` given, or under torchrun the ranks that it is
    called on. With `wait=False` it returns at once. A folder that holds a run needs `resume=True` or
    `overwrite=True`. An interrupt finishes the step, saves and returns a stopped run; a second one
    stops at once. Each callback gets each step's metrics as a dict, with `eval_loss` and the like
    where the step was evaluated.
    """
    _check_arguments(exp, out, ranks, resume, callbacks)
    session = _Session(out, resume, overwrite, callbacks)
    if already_on_ranks():
        return _train_in_place(exp, session, device)
    count = ranks.size if ranks else rank_count(exp.layout, device)
    device = ranks.device if ranks else process.choose_device(device, count)
    if out is not None:
        RunFolder(out).check_writable(resume=resume, overwrite=overwrite)
    prepared = preflight(exp, count)
    with session.held:
        folder, start = session.open(run_info(exp, prepared, count, device))
        job = (ranks or warm_ranks(count, device)).submit(fit, for_ranks(exp), prepared, folder.path, start)
        session.held = session.held.pop_all()
    run = Run(folder.path, experiment=exp, ranks=ranks, device=device)
    if wait:
        session.supervise(job, [signal.SIGINT, signal.SIGTERM])
    else:
        run._outcome = _in_background(lambda: session.supervise(job, []))
    return run


class _Session:
    """The caller's side of a run: it holds the folder, shows progress and records how the run ended."""

    def __init__(
        self, out: StrPath | None, resume: bool, overwrite: bool, callbacks: Sequence[Callback]
    ) -> None:
        self.out, self.resume, self.overwrite, self.callbacks = out, resume, overwrite, callbacks
        self.held = ExitStack()

    def open(self, info: dict[str, Any]) -> tuple[RunFolder, Checkpoint | None]:
        self.folder = RunFolder(new_folder() if self.out is None else self.out)
        # Entered first, so that the follower's last look comes after the final status is written.
        closing = self.held.enter_context(ExitStack())
        start, notes = self.held.enter_context(
            writing_run(self.folder, info, resume=self.resume, overwrite=self.overwrite)
        )
        for note in notes:
            print(note)
        self.follower = Follower(self.folder, self.callbacks, start.step if start else 0)
        closing.callback(self.follower.close)
        return self.folder, start

    def supervise(self, job: Job, stop_signals: Sequence[int]) -> None:
        with self.held, counting_signals(stop_signals) as received:
            self.held.callback(job.cancel)  # Whatever ends this, no rank writes once the folder is let go.
            acknowledged = False
            while not job.wait(_REFRESH_SECONDS):
                if received.count(signal.SIGINT) > 1:
                    raise KeyboardInterrupt
                if received and not acknowledged:
                    self.folder.request_stop()
                    print(
                        "Stopping after this step, and saving. Interrupt again to stop at once.", flush=True
                    )
                    acknowledged = True
                self.follower.refresh()
            with lorakit_errors_as_themselves():
                self.folder.set_status(job.result()[0])


def _train_in_place(exp: Experiment, session: _Session, device: str) -> Run:
    process.join_torchrun(device)
    keep_freed_memory()
    # Rank 0 goes first, so that the others find the download and the tokens in the cache.
    process.on_first_rank(lambda: preflight(exp) and None)
    prepared = preflight(exp)
    with session.held:
        info = run_info(exp, prepared, process.world_size(), process.device().type)
        folder, start = process.on_first_rank(lambda: session.open(info))
        if process.rank() == 0:
            ended = threading.Event()

            def follow() -> None:
                while not ended.wait(_REFRESH_SECONDS):
                    session.follower.refresh()

            session.held.callback(_in_background(follow).exception)
            session.held.callback(ended.set)
        status = fit(exp, prepared, folder.path, start)
        process.on_first_rank(lambda: folder.set_status(status))
    process.gather(None)  # No rank returns before the folder is let go.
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


def _check_arguments(exp: object, out: object, ranks: object, resume: bool, callbacks: Any) -> None:
    if not isinstance(exp, Experiment):
        raise ConfigError(f"train takes an lk.Experiment, not {exp!r:.80}. Read a file with Experiment.load.")
    if not isinstance(ranks, Ranks | None):
        raise ConfigError(f"ranks must be an lk.Ranks, not {ranks!r}. The layout sets how many ranks train.")
    if resume and out is None:
        raise ConfigError("resume=True needs the run's folder. Pass out=.")
    if not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
        raise ConfigError(f"callbacks must be a list of functions of one row, not {callbacks!r:.80}.")
