"""What `verify` runs on one process and on the ranks."""

from collections.abc import Callable
from typing import Any

from lorakit.parallel import process
from lorakit.parallel.randomness import seed_everything
from lorakit.parallel.scaler import GradScaler
from lorakit.tasks.task import Prepared
from lorakit.train.experiment import Experiment
from lorakit.train.loop import train_state
from lorakit.verify.observed_models import Guide
from lorakit.verify.observer import Observer, Trace

# At the usual scale the first steps overflow, and not the same ones in every layout.
_LOSS_SCALE = 2.0**8


def observe_function(fn: Callable[..., Any], args: tuple[Any, ...], steps: int, guide: Guide | None) -> Trace:
    # Unseeded, real ranks all draw different numbers. Rank 0 draws what the one process does.
    seed_everything(process.rank())
    with Observer(steps, guide).watching() as observer:
        fn(*args)
    return observer.trace


def observe_experiment(experiment: Experiment, prepared: Prepared, steps: int, guide: Guide | None) -> Trace:
    with Observer(steps, guide).watching() as observer, train_state(experiment, prepared) as state:
        state.last_step = max(state.last_step, steps)
        state.scaler = GradScaler(init_scale=_LOSS_SCALE, enabled=state.scaler.enabled)
        observer.models.notice(state.model)
        for number in range(1, steps + 1):
            done = state.step(number)
            if done.updated:
                seen = observer.trace.steps[-1]
                seen.rows, seen.loss, seen.count = [b"%d" % i for i in done.indices], done.loss, done.count
    return observer.trace
