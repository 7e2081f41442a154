"""`train`: check an experiment, hand it to the ranks, and follow it through its run folder."""

import signal
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

from lorakit.api.calls import POLL_SECONDS
from lorakit.api.jobs import for_ranks, train_to_end
from lorakit.api.preflight import preflight, rank_count, with_adapters_tokenizer
from lorakit.api.reopen import as_trained
from lorakit.api.run import Run
from lorakit.api.supervisor import Callback, Supervisor
from lorakit.data.prepare import EarlierTask, Prepared
from lorakit.engine.experiment import Experiment
from lorakit.errors import ConfigError, brief_interrupt
from lorakit.files import StrPath
from lorakit.models.hub import Snapshots
from lorakit.parallel import process
from lorakit.ranks import worker
from lorakit.ranks.pool import Ranks, already_on_ranks, warm_ranks
from lorakit.ranks.rank_state import keep_freed_memory
from lorakit.storage import migrations
from lorakit.storage.folder import RunFolder
from lorakit.storage.writer import check_writable
from lorakit.tasks.text.prompts import require_answers
from lorakit.views.progress import attending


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
        return _train_in_place(*_as_it_trained(exp, out, resume), supervisor, device)
    exp, prepared, count, device = ready_to_train(exp, out, ranks, device, resume, overwrite)
    require_answers(prepared.task.objective)
    with supervisor.resources:
        folder, start = supervisor.open(exp, prepared, count, device)
        job = (ranks or warm_ranks(count, device)).submit(
            train_to_end, for_ranks(exp), prepared, folder, start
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
    exp, earlier = _as_it_trained(exp, out, resume)
    count = ranks.size if ranks else rank_count(exp.layout, device)
    device = ranks.device if ranks else process.choose_device(device, count)
    if out is not None:
        check_writable(RunFolder(out), resume=resume, overwrite=overwrite)
    return exp, preflight(exp, count, earlier), count, device


def _as_it_trained(exp: Experiment, out: StrPath | None, resume: bool) -> tuple[Experiment, EarlierTask]:
    if resume and out is not None and RunFolder(out).holds_run():
        info = RunFolder(out).info()
        if "task" in info:  # A sweep's record of a run that never started has none.
            return as_trained(info, exp), migrations.earlier_task(info)
    return with_adapters_tokenizer(exp), None


def _train_in_place(exp: Experiment, earlier: EarlierTask, supervisor: Supervisor, device: str) -> Run:
    """Under torchrun or `%%ranks`, every rank calls `train`, and the first also acts as the caller."""
    process.join_torchrun(device)
    keep_freed_memory()

    def fill_caches() -> Snapshots:
        preflight(exp, earlier=earlier)
        return Snapshots()

    process.on_first_rank(fill_caches)  # The others then find the download and the tokens there.
    with process.waiting_for_all_ranks():  # A machine that shares no disk with rank 0 downloads for itself.
        prepared = preflight(exp, earlier=earlier)
    with supervisor.resources:
        ranks = (process.world_size(), process.device().type)
        folder, start = process.on_first_rank(lambda: supervisor.open(exp, prepared, *ranks))
        if process.rank() == 0:
            ended = threading.Event()

            def follow() -> None:
                while not ended.wait(POLL_SECONDS):
                    supervisor.progress.refresh()

            supervisor.resources.callback(_in_background(follow).exception)
            supervisor.resources.callback(ended.set)
        outcome = train_to_end(worker.state, exp, prepared, folder, start)
        if process.rank() == 0:
            supervisor.writer.outcome = outcome
        process.on_first_rank(supervisor.resources.close)  # No rank returns before the folder is released.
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
