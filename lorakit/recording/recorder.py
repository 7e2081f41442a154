"""The views for any training loop: `record`, with one call a step, and `shards`.

The recorder of lorakit's own loop, which also reads its log back, and can pause.
"""

import math
import time
import warnings
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any, SupportsFloat

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from lorakit.checks import require_count
from lorakit.errors import CheckpointError, ConfigError
from lorakit.files import StrPath
from lorakit.parallel import process
from lorakit.parallel.gradients import sum_over_ranks
from lorakit.recording import shard_sizes
from lorakit.recording.step_hooks import MeasuredStep, StepHooks, learning_rate
from lorakit.storage.folder import RunFolder
from lorakit.storage.writer import EarlierRun, RunWriter

if TYPE_CHECKING:
    from lorakit.views.view import View

# Samples may take this share of a model's training time. Those of a small one are too quick to ration.
_SAMPLING_SHARE = 0.01
_SMALL_MODEL = 5_000_000
# Beside a step this long, capturing it costs little, and a stop needn't wait for another.
_SLOW_SECONDS = 10
_MOST_NUMBERS = 32


def sampling_gap(step: int) -> int:
    """Return the number of steps from a sample at `step` to the next one.

    Early steps change fastest, so the gap grows from 1 to 5. After step 50 it is a tenth of the run so far.
    """
    return max(1, min(step // 2, 5), step // 10)


class Recorder:
    """Writes the steps of a loop to a run folder. Every rank enters it, and calls it once a step.

    A call makes one all-reduce, of the step's numbers and of each rank's wish to stop. So the decision to
    stop is made here and nowhere else, and `stop_requested` turns true on all ranks in the same step. A wish
    comes from the folder's STOP file, from a signal in `signals`, or from `wants_stop = True` on any one
    rank.
    """

    def __init__(
        self,
        folder: RunFolder,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        *,
        ema: Any = None,
        first_step: int = 1,
        steps: int | None = None,
        every: int | None = None,
        signals: Sequence[int] = (),
    ) -> None:
        self.folder = folder
        self.step = first_step - 1
        self.wants_stop = self.stop_requested = False
        self._signals = signals
        self._was_captured = self._has_good_step = False
        self._steps, self._every = steps, every
        self._step_hooks = StepHooks(model, optimizer, ema)
        self._optimizer = optimizer
        self._hooks = ExitStack()
        self._failure: CheckpointError | None = None
        self._is_due = False
        self._unsampled: MeasuredStep | None = None
        self._sampled_step = 0
        self._last_cost = 0.0
        self._credit = 0.0  # Seconds that sampling may still take.

    def __enter__(self) -> "Recorder":
        if views_off := self._step_hooks.views_off:
            process.on_first_rank(lambda: self._announce(views_off))
        self._write_sample(None)
        self._step_hooks.attach(self._hooks)
        self.measure_next()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._hooks.close()
        if kind is None:  # After an error the other ranks may be anywhere, so nothing is sent.
            if self._unsampled is not None:
                self._write_sample(self._unsampled)
            process.on_first_rank(self._raise_failure)

    def __call__(
        self,
        *,
        loss: SupportsFloat,
        count: SupportsFloat | None = None,
        tokens: SupportsFloat | None = None,
        **numbers: SupportsFloat,
    ) -> dict[str, Any]:
        """End a step, after the optimizer and the EMA, and return its metrics, the same on every rank.

        `loss` is this rank's mean, or its sum over `count` items. `tokens` is how many this rank's batch
        held. Further `numbers` become columns of the metrics, as their means over the ranks.
        """
        if "step" in numbers or "seconds" in numbers or len(numbers) > _MOST_NUMBERS:
            raise ConfigError(
                f"log takes at most {_MOST_NUMBERS} more numbers, and none named step or seconds."
            )
        step, step_hooks = self._step_hooks.end_step(), self._step_hooks
        given = {"loss": loss, "count": 1 if count is None else count, "tokens": tokens or 0}
        sums, extra = self._add_up(step, given, numbers)
        self.step += 1
        self.stop_requested = self.stop_requested or sums["stop"] > 0
        ranks = process.world_size()
        row = {
            "step": self.step,
            "loss": sums["loss"] / sums["count"] if sums["count"] else 0.0,
            "grad_norm": math.sqrt(sums["norm"]) if sums["normed"] else math.nan,
            "lr": learning_rate(self._optimizer) if step.lr is None else step.lr,
            "tokens": None if tokens is None else round(sums["tokens"] / step_hooks.mesh["tensor"]),
            "seconds": round(sums["seconds"] / ranks, 6),
            **{name: total / ranks for name, total in extra.items()},
        }
        self._credit += (_SAMPLING_SHARE * sums["seconds"] - sums["cost"]) / ranks
        self._last_cost = 0.0
        step_hooks.products.catch_up_if_behind()
        self._was_captured = step.is_captured
        self._unsampled = step if step.is_captured and not self._is_due else None
        if self._is_due:
            self._write_sample(step)
        self._write("metrics", row)
        is_good = math.isfinite(sums["loss"]) and (step.was_skipped or math.isfinite(sums["norm"]))
        if is_good and not self._has_good_step:
            self._has_good_step = True
            process.on_first_rank(self._replace_earlier_run)
        self._prepare_next(is_slow=sums["seconds"] / ranks > _SLOW_SECONDS)
        return row

    def measure_next(self) -> None:
        """Sample the coming step for the views, whatever that costs. Call it on every rank."""
        self._is_due = True
        self._step_hooks.capture(activations=True)

    def evaluation(self, step: int, weights: str, metrics: Mapping[str, SupportsFloat]) -> None:
        """Log held-out `metrics`, such as `{"loss": 0.4}`, of the `"live"` or the `"ema"` weights."""
        numbers = {name: n if isinstance(n, int) else _number(name, n) for name, n in metrics.items()}
        self._write("evals", {"step": step, "weights": str(weights)} | numbers)
        self._step_hooks.restart_clock()

    @property
    def should_stop(self) -> bool:
        """Like `stop_requested`, but it may wait one quick step, so that the views have the last one."""
        return self.stop_requested and self._was_captured

    def poll_stop(self) -> bool:
        """Between steps: whether any rank wishes to stop. Call it on every rank."""
        return sum_over_ranks(float(self._wishes_to_stop())) > 0

    def _wishes_to_stop(self) -> bool:
        return (
            self.wants_stop or bool(self._signals) or (process.rank() == 0 and self.folder.stop_requested())
        )

    def _add_up(
        self, step: MeasuredStep, given: Mapping[str, SupportsFloat], numbers: Mapping[str, SupportsFloat]
    ) -> tuple[dict[str, float], dict[str, float]]:
        """The step's one collective. Its size is fixed, so ranks that log other names can be told so."""
        names = sorted(numbers)
        mine = {name: _number(name, value) for name, value in given.items()}
        extra = [_number(name, numbers[name]) for name in names]
        checksum = zlib.crc32(repr(names).encode())
        device = self._step_hooks.device
        if device.type == "cuda":  # The optimizer's kernels may still be running.
            torch.cuda.synchronize(device)
        mine |= {
            "seconds": time.perf_counter() - step.began,
            "norm": step.norm_term or 0.0,
            "normed": step.norm_term is not None,
            "cost": self._last_cost,
            "stop": self._wishes_to_stop(),
            "failed": self._failure is not None,
            "names": checksum,
        }
        totals = [float(value) for value in (*mine.values(), *extra, *[0] * (_MOST_NUMBERS - len(extra)))]
        if process.world_size() > 1:
            packed = torch.tensor(totals, dtype=torch.float64, device="cpu").to(device, non_blocking=True)
            dist.all_reduce(packed)
            totals = packed.tolist()
        step.synced_at = time.perf_counter()
        sums = dict(zip(mine, totals, strict=False))
        if sums["failed"]:
            process.on_first_rank(self._raise_failure)
        if sums["names"] != checksum * process.world_size():
            raise ConfigError(f"every rank must log the same names in a step, but not all logged {names}.")
        return sums, dict(zip(names, totals[len(mine) :], strict=False))

    def _prepare_next(self, *, is_slow: bool) -> None:
        coming = self.step + 1
        if self._every is not None:
            is_due = coming % self._every == 0
        else:
            is_due = coming >= self._sampled_step + sampling_gap(self._sampled_step)
            is_due = is_due and self._last_sample_is_paid()
        self._is_due = False
        if is_due or coming == self._steps:
            self.measure_next()
        elif self._steps is None or coming > self._steps or self.stop_requested or is_slow:
            # Any step may be the last. Capturing one is local and cheap; only the last is made a sample.
            self._step_hooks.capture(activations=False)
        else:
            self._step_hooks.stop_capturing()
        self._step_hooks.restart_clock()

    def _last_sample_is_paid(self) -> bool:
        # All ranks must sample the same steps, so the decision uses the cost that the last step all-reduced.
        return self._step_hooks.size <= _SMALL_MODEL or (self._sampled_step < self.step and self._credit >= 0)

    def _write_sample(self, step: MeasuredStep | None) -> None:
        began = time.perf_counter()
        for log, row in self._step_hooks.sample(step).items():
            self._write(log, {"step": self.step} | row)
        self._sampled_step = self.step
        self._last_cost += time.perf_counter() - began

    def _announce(self, views_off: Mapping[str, str]) -> None:
        self.folder.update_info(views_off=views_off)
        for reason in views_off.values():
            warnings.warn(reason, stacklevel=1)

    def _write(self, log: str, row: Mapping[str, Any]) -> None:
        if process.rank() == 0 and self._failure is None:
            try:
                self.folder.log(log).append([row])
            except CheckpointError as error:
                self._failure = error  # All ranks raise it together, at their next collective.

    def _replace_earlier_run(self) -> None:
        self._raise_failure()
        EarlierRun(self.folder).drop()

    def _raise_failure(self) -> None:
        if self._failure is not None:
            raise self._failure


@contextmanager
def record(
    path: StrPath,
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    *,
    ema: Any = None,
    overwrite: bool = False,
    resume_after: int | None = None,
    steps: int | None = None,
    every: int | None = None,
) -> Iterator[Recorder]:
    """Record your own training loop in the run folder `path`, so that `lk.Run(path)` has every view.

        with lk.record("runs/mine", model, optimizer, ema=ema) as log:
            for batch in batches:
                ...
                optimizer.step(); optimizer.zero_grad(); ema.update()
                log(loss=loss)

    Enter it on every rank, once the model is adapted, parallel and loaded; only rank 0 writes. The first
    and last steps are always sampled for the views, and others as their cost allows, or each `every` steps.
    Give `steps`, the planned last step, if you know it: other steps then need not be captured in case they
    are the last. `resume_after` goes on with the run in `path` after that step. `overwrite` replaces it.
    """
    _check_arguments(model, optimizer, ema, {"steps": steps, "every": every}, resume_after)
    folder, done = RunFolder(path), resume_after or 0
    log = Recorder(folder, model, optimizer, ema=ema, first_step=done + 1, steps=steps, every=every)
    writer = RunWriter(folder, resume=resume_after is not None, overwrite=overwrite)
    with ExitStack() as writing:

        def begin() -> None:
            writing.enter_context(writer)
            writer.begin({"steps": steps, "versions": {"torch": torch.__version__}}, after_step=done)

        process.on_first_rank(begin)
        with log:
            yield log
        if log.stop_requested and log.step != steps:
            writer.outcome = "stopped"
        process.on_first_rank(writing.close)


def _check_arguments(
    model: object, optimizer: object, ema: object, counts: Mapping[str, int | None], resume_after: int | None
) -> None:
    if not isinstance(model, nn.Module) or not isinstance(optimizer, torch.optim.Optimizer):
        found = f"{type(model).__name__} and {type(optimizer).__name__}"
        raise ConfigError(f"record takes a path, an nn.Module and a torch optimizer, but got {found}.")
    if ema is not None and not isinstance(getattr(ema, "shadow", None), dict):
        raise ConfigError(f"ema must be an lk.EMA of the model, not {type(ema).__name__}.")
    for name, count in counts.items():
        if count is not None:
            require_count(name, count)
    if resume_after is not None:
        require_count("resume_after", resume_after, 0)


def _number(name: str, value: Any) -> float:
    try:
        return float(value.detach() if isinstance(value, torch.Tensor) else value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ConfigError(f"can't log {name}: it must be one number, not {value!r:.80}.") from error


def shards(model: nn.Module, *, optimizer: Optimizer | None = None, ema: Any = None) -> "View":
    """What each rank holds of `model` now, as `Run.shards` shows it. Call it on every rank.

    Gradients are shown if there are any, and so is the state of an `optimizer` or an `ema` that is given.
    As the last line of a `%%ranks` cell, it is shown once, in the notebook.
    """
    from lorakit.views.shards import Shards

    if not isinstance(model, nn.Module):
        raise ConfigError(
            f"shards takes an nn.Module, not {type(model).__name__}. For a run, use run.shards()."
        )
    parameters = shard_sizes.measured_parameters(model)
    states = shard_sizes.local_sizes(parameters, optimizer, ema)
    return Shards(
        shard_sizes.shard_record(parameters, shard_sizes.mesh_sizes(model), process.all_gather(states))
    )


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
