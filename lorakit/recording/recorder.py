"""Record a training loop in a run folder: metrics at every step, and samples for the views at some steps.

`lk.record` serves users' own loops, and `LoopRecorder` serves lorakit's.
"""

import math
import time
import warnings
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any, SupportsFloat

import torch
from torch import nn
from torch.optim import Optimizer

from lorakit.checks import require_count, require_optional_counts
from lorakit.errors import CheckpointError, ConfigError
from lorakit.files import StrPath, place_to_write
from lorakit.parallel import process
from lorakit.parallel.gradients import sum_over_ranks
from lorakit.recording import memory
from lorakit.recording.step_hooks import MeasuredStep, StepHooks, learning_rate
from lorakit.storage.folder import RunFolder
from lorakit.storage.writer import EarlierRun, RunWriter

if TYPE_CHECKING:
    from lorakit.views.view import View

# Writing samples may take this share of the training time. Their hooks, which aren't timed, take about as
# much again. A small model is exempt, since its samples are quick.
_SAMPLING_SHARE = 0.005
_SMALL_MODEL = 5_000_000
# Steps longer than this are always captured. It costs little, and a stop then needs no extra step.
_SLOW_SECONDS = 10
_MAX_EXTRA_METRICS = 32


def sampling_gap(step: int) -> int:
    """Return the number of steps from a sample at `step` to the next one.

    Early steps change fastest, so the gap grows from 1 to 5. After step 50 it is a tenth of the run so far.
    """
    return max(1, min(step // 2, 5), step // 10)


class Recorder:
    """Writes the steps of a loop to a run folder. Every rank enters it, and calls it once a step.

    Each call all-reduces the step's metrics together with each rank's request to stop, so `stop_requested`
    turns true on all ranks in the same step. A request comes from the folder's STOP file, from a signal in
    `signals`, or from setting `wants_stop = True` on any rank.

    A step is *captured* when each rank keeps its own gradients and timings of it. A captured step becomes a
    *sample* when the ranks exchange those measurements and rank 0 writes them to the logs.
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
        #: The seconds from here to the end of the last step. It is the same on every rank.
        self.clock, self._began = 0.0, time.monotonic()
        self._signals = signals
        self._was_captured = self._has_finite_step = False
        self._steps, self._every = steps, every
        self._step_hooks = StepHooks(model, optimizer, ema)
        self._optimizer = optimizer
        self._hooks = ExitStack()
        self._write_error: CheckpointError | None = None
        self._sample_is_due = False
        self._unsampled: MeasuredStep | None = None
        self._sampled_step = 0
        self._sampling_seconds = 0.0
        self._sampling_budget = 0.0  # Seconds that sampling may still take.

    def __enter__(self) -> "Recorder":
        if views_off := self._step_hooks.views_off:
            process.on_first_rank(lambda: self._report_views_off(views_off))
        self._write_sample(None)
        self._step_hooks.attach(self._hooks)
        self.measure_next()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._hooks.close()
        if kind is None:  # After an error the other ranks may not join a collective.
            if self._unsampled is not None:
                self._write_sample(self._unsampled)
            process.on_first_rank(self._raise_write_error)

    def __call__(
        self,
        *,
        loss: SupportsFloat,
        count: SupportsFloat | None = None,
        tokens: SupportsFloat | None = None,
        **numbers: SupportsFloat,
    ) -> dict[str, Any]:
        """End a step, after the optimizer and the EMA, and return its metrics, the same on every rank.

        `loss` is this rank's mean, or its sum over `count` items. `tokens` counts the tokens in this
        rank's batch. Other `numbers` are averaged over the ranks, and become columns of the metrics.
        """
        if "step" in numbers or "seconds" in numbers or len(numbers) > _MAX_EXTRA_METRICS:
            raise ConfigError(
                f"log takes at most {_MAX_EXTRA_METRICS} extra numbers, and none named step or seconds."
            )
        step, step_hooks = self._step_hooks.end_step(), self._step_hooks
        given = {"loss": loss, "count": 1 if count is None else count, "tokens": tokens or 0}
        sums, extra = self._reduce_metrics(step, given, numbers)
        self.step += 1
        self.stop_requested = self.stop_requested or sums["stop"] > 0
        self.clock = sums["clock"] / process.world_size()
        ranks = process.world_size()
        row = {
            "step": self.step,
            "loss": sums["loss"] / sums["count"] if sums["count"] else 0.0,
            "grad_norm": math.sqrt(sums["norm"]) if sums["has_norm"] else math.nan,
            "lr": learning_rate(self._optimizer) if step.lr is None else step.lr,
            "tokens": None if tokens is None else round(sums["tokens"] / step_hooks.mesh["tensor"]),
            "seconds": round(sums["seconds"] / ranks, 6),
            **{name: total / ranks for name, total in extra.items()},
        }
        self._sampling_budget += (_SAMPLING_SHARE * sums["seconds"] - sums["cost"]) / ranks
        self._sampling_seconds = 0.0
        step_hooks.products.catch_up_if_behind()
        self._was_captured = step.is_captured
        self._unsampled = step if step.is_captured and not self._sample_is_due else None
        if self._sample_is_due:
            self._write_sample(step)
        self._write("metrics", row)
        is_finite = math.isfinite(sums["loss"]) and (step.was_skipped or math.isfinite(sums["norm"]))
        if is_finite and not self._has_finite_step:
            self._has_finite_step = True
            process.on_first_rank(self._replace_earlier_run)
        self._prepare_next(is_slow=sums["seconds"] / ranks > _SLOW_SECONDS)
        return row

    def measure_next(self) -> None:
        """Sample the next step for the views, regardless of the cost. Call it on every rank."""
        self._sample_is_due = True
        self._step_hooks.capture(activations=True)

    def evaluation(self, step: int, weights: str, metrics: Mapping[str, SupportsFloat]) -> None:
        """Log held-out `metrics`, such as `{"loss": 0.4}`, of the `"live"` or the `"ema"` weights."""
        numbers = {name: n if isinstance(n, int) else _number(name, n) for name, n in metrics.items()}
        self._write("evals", {"step": step, "weights": str(weights)} | numbers)
        self._step_hooks.restart_clock()

    @property
    def should_stop(self) -> bool:
        """Whether to stop now. It may lag `stop_requested` by a step, so that the last step is captured."""
        return self.stop_requested and self._was_captured

    def poll_stop(self) -> bool:
        """Return whether any rank requests a stop. Call it between steps, on every rank."""
        return sum_over_ranks(float(self._rank_requests_stop())) > 0

    def _rank_requests_stop(self) -> bool:
        has_stop_file = process.rank() == 0 and self.folder.stop_requested()
        return self.wants_stop or bool(self._signals) or has_stop_file

    def _reduce_metrics(
        self, step: MeasuredStep, given: Mapping[str, SupportsFloat], numbers: Mapping[str, SupportsFloat]
    ) -> tuple[dict[str, float], dict[str, float]]:
        """Sum the step's metrics over the ranks.

        The buffer has a fixed size, so ranks that log different names get an error instead of a hang.
        """
        names = sorted(numbers)
        local = {name: _number(name, value) for name, value in given.items()}
        extra = [_number(name, numbers[name]) for name in names]
        checksum = zlib.crc32(repr(names).encode())
        device = self._step_hooks.device
        if device.type == "cuda":  # The optimizer's kernels may still be running.
            torch.cuda.synchronize(device)
        local |= {
            "seconds": time.perf_counter() - step.began,
            "norm": step.norm_term or 0.0,
            "has_norm": step.norm_term is not None,
            "cost": self._sampling_seconds,
            "clock": time.monotonic() - self._began,
            "stop": self._rank_requests_stop(),
            "failed": self._write_error is not None,
            "names": checksum,
        }
        totals = [*map(float, local.values()), *extra] + [0.0] * (_MAX_EXTRA_METRICS - len(extra))
        if process.world_size() > 1:
            totals = process.all_reduce_numbers(totals, dtype=torch.float64)
        step.synced_at = time.perf_counter()
        sums = dict(zip(local, totals, strict=False))
        if sums["failed"]:
            process.on_first_rank(self._raise_write_error)
        if sums["names"] != checksum * process.world_size():
            raise ConfigError(f"every rank must log the same names in a step, but not all logged {names}.")
        return sums, dict(zip(names, totals[len(local) :], strict=False))

    def _prepare_next(self, *, is_slow: bool) -> None:
        next_step = self.step + 1
        if self._every is not None:
            is_due = next_step % self._every == 0
        else:
            is_due = next_step >= self._sampled_step + sampling_gap(self._sampled_step)
            is_due = is_due and self._can_afford_sample()
        self._sample_is_due = False
        if is_due or next_step == self._steps:
            self.measure_next()
        elif self._steps is None or next_step > self._steps or self.stop_requested or is_slow:
            # The next step may be the last. Capture it, and sample it on exit if it was.
            self._step_hooks.capture(activations=False)
        else:
            self._step_hooks.stop_capturing()
        self._step_hooks.restart_clock()

    def _can_afford_sample(self) -> bool:
        # All ranks must sample the same steps, so the decision uses the cost that the last step all-reduced.
        within_budget = self._sampled_step < self.step and self._sampling_budget >= 0
        return within_budget or self._step_hooks.size <= _SMALL_MODEL

    def _write_sample(self, step: MeasuredStep | None) -> None:
        began = time.perf_counter()
        for log, row in self._step_hooks.sample(step).items():
            self._write(log, {"step": self.step} | row)
        self._sampled_step = self.step
        self._sampling_seconds += time.perf_counter() - began

    def _report_views_off(self, views_off: Mapping[str, str]) -> None:
        self.folder.update_info(views_off=views_off)
        for reason in views_off.values():
            warnings.warn(reason, stacklevel=1)

    def _write(self, log: str, row: Mapping[str, Any]) -> None:
        if process.rank() == 0 and self._write_error is None:
            try:
                self.folder.log(log).append([row])
            except CheckpointError as error:
                self._write_error = error  # All ranks raise it together, at their next collective.

    def _replace_earlier_run(self) -> None:
        self._raise_write_error()
        EarlierRun(self.folder).drop()

    def _raise_write_error(self) -> None:
        if self._write_error is not None:
            raise self._write_error


class LoopRecorder(Recorder):
    """The recorder of lorakit's own loop. It also logs sample answers, reads evaluations back, and pauses."""

    _is_paused = False

    def start_step(self) -> None:
        step = self._step_hooks.step
        step.began, step.has_forward = time.perf_counter(), True

    def discard_step(self) -> None:
        if self._step_hooks.end_step().is_captured:
            self._step_hooks.capture(activations=self._sample_is_due)

    @contextmanager
    def following(self, engine: Any) -> Iterator[None]:
        was_paused = self._is_paused
        self.pause()
        del self._step_hooks, self._optimizer
        self._unsampled = None
        yield
        self._step_hooks = StepHooks(engine.model, engine.optimizer, engine.ema)
        self._optimizer = engine.optimizer
        # A new sample makes the views show the new model's sizes.
        self._sample_is_due = self._step_hooks.step.is_captured = True
        if not was_paused:
            self.resume()

    def samples(self, step: int, rows: Sequence[Mapping[str, str]]) -> None:
        for row in rows:
            self._write("samples", {"step": step, **row})

    def rows(self, log: str) -> list[dict[str, Any]]:
        return process.on_first_rank(lambda: self.folder.rows(log))

    def pause(self) -> None:
        """Remove all hooks, so that other work on these ranks isn't measured."""
        self._hooks.close()
        self._is_paused = True

    def resume(self) -> None:
        """Continue after a `pause`, and clear any earlier request to stop."""
        self.stop_requested = self._is_paused = False
        self._step_hooks.attach(self._hooks)
        if self._step_hooks.step.is_captured:
            self._step_hooks.capture(activations=self._sample_is_due)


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
    Give `steps`, the planned last step, if you know it: otherwise every step is captured, in case it is the
    last. `resume_after` continues the run in `path` after that step. `overwrite` replaces that run.
    """
    _check_objects(model, optimizer, ema)
    require_optional_counts(steps=steps, every=every)
    if resume_after is not None:
        require_count("resume_after", resume_after, 0)
    folder, done = RunFolder(place_to_write(path)), resume_after or 0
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


def _check_objects(model: object, optimizer: object, ema: object) -> None:
    if not isinstance(model, nn.Module) or not isinstance(optimizer, torch.optim.Optimizer):
        found = f"{type(model).__name__} and {type(optimizer).__name__}"
        raise ConfigError(f"record takes a path, an nn.Module and a torch optimizer, but got {found}.")
    if ema is not None and not isinstance(getattr(ema, "shadow", None), dict):
        raise ConfigError(f"ema must be an lk.EMA of the model, not {type(ema).__name__}.")


def _number(name: str, value: Any) -> float:
    try:
        return float(value.detach() if isinstance(value, torch.Tensor) else value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ConfigError(f"can't log {name}: it must be one number, not {value!r:.80}.") from error


def shards(model: nn.Module, *, optimizer: Optimizer | None = None, ema: Any = None) -> "View":
    """Show which part of `model` each rank holds now, like `Run.shards`. Call it on every rank.

    Gradients are shown if there are any, and so is the state of an `optimizer` or an `ema` that is given.
    As the last line of a `%%ranks` cell, it is shown once, in the notebook.
    """
    from lorakit.views.shards import Shards

    if not isinstance(model, nn.Module):
        raise ConfigError(
            f"shards takes an nn.Module, not {type(model).__name__}. For a run, use run.shards()."
        )
    parameters = memory.measured_parameters(model)
    states = memory.local_sizes(parameters, optimizer, ema)
    return Shards(memory.shard_record(parameters, memory.mesh_sizes(model), process.all_gather(states)))
