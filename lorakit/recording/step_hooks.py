"""The hooks that measure a training step, and the log rows that are made from their measurements."""

import math
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from lorakit.compat.distributed import check_collectives
from lorakit.compat.fsdp import check_units
from lorakit.compat.observing import before_torch_clips, check_clipping, check_recomputing
from lorakit.compat.tensors import (
    check_node_numbers,
    is_dtensor,
    local_tensor,
    running_node_number,
    saved_tensors_are_hooked,
)
from lorakit.parallel import events, process
from lorakit.parallel.blocks import find_blocks
from lorakit.parallel.gradients import squared_norm
from lorakit.parallel.model_tensors import ModelTensor
from lorakit.recording import memory, tensors
from lorakit.recording.holdings import Holdings
from lorakit.recording.tensors import GradientProbe, StepGradients
from lorakit.recording.timeline import Span, SpanTimer, align_clocks


@dataclass
class MeasuredStep:
    """This rank's measurements of one step. Only a captured step has spans and gradients."""

    began: float
    has_forward: bool = False
    was_skipped: bool = False
    lr: float | None = None
    # This rank's term of the squared gradient norm; the ranks' terms add up to the whole.
    norm_term: float | None = None
    # When the step's last collective ended. The timeline uses it to align the clocks of different machines.
    synced_at: float = 0.0
    is_captured: bool = False
    spans: list[Span] = field(default_factory=list)
    gradients: StepGradients = field(default_factory=StepGradients)
    # The replay's events. A step has them only if its activations were counted.
    events: list[list[Any]] = field(default_factory=list)


class StepHooks:
    """Measures the steps of one model and optimizer.

    `attach` adds cheap hooks that time every step and take its gradient norm. `capture` adds the costly ones
    for a step that may be shown in the views, and `end_step` returns their measurements. The hooks never
    communicate. The ranks exchange measurements only in `sample` and in `products`.
    """

    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer, ema: Any) -> None:
        self._model, self._optimizer, self._ema = model, optimizer, ema
        #: The views that this version of torch doesn't support, each with the reason.
        self.views_off = _views_off()
        self._parameters = memory.measured_parameters(model)
        self._trainable = [each for each in self._parameters if each.tensor.requires_grad]
        self.size = sum(each.tensor.numel() for each in self._parameters)
        self.mesh = memory.mesh_sizes(model)
        self.device = _compute_device(model)
        self.products = tensors.ProductAverage(self._trainable, ema)
        self.step = MeasuredStep(time.perf_counter())
        self._probe = GradientProbe(model, self._trainable, self.device)
        self._activations = memory.Activations(model)
        self._counts_activations = False
        self._holdings = Holdings(model, self._parameters, optimizer, ema, self._activations)
        self._timeline = SpanTimer(self.device, self._holdings.collective)
        blocks = set(find_blocks(model))
        self._blocks = {name: module for name, module in model.named_modules() if name and module in blocks}
        self._capture: ExitStack | None = None
        self._gradient_sizes: dict[str, Any] = {}
        self._states: list[dict[str, Any]] = [{} for _ in range(process.world_size())]

    def attach(self, hooks: ExitStack) -> None:
        memory.reset_peak(self.device)
        hooks.enter_context(self._model.register_forward_pre_hook(self._forward_starts, prepend=True))
        hooks.enter_context(
            self._model.register_forward_hook(self._forward_ends, prepend=True, always_call=True)
        )
        hooks.enter_context(self._optimizer.register_step_pre_hook(self._optimizer_starts))
        hooks.enter_context(self._optimizer.register_step_post_hook(self._optimizer_ends))
        hooks.enter_context(events.listen(self._on_event))
        if "gradients" not in self.views_off:
            hooks.enter_context(before_torch_clips(lambda _: self._gradients_are_final()))
        hooks.callback(self.stop_capturing)
        hooks.callback(self._activations.forward_ends)

    def capture(self, *, activations: bool) -> None:
        """Capture the next step, so that it can become a sample."""
        self._counts_activations = activations and "memory" not in self.views_off
        self._holdings.wanted = activations
        self.step.is_captured = True
        if self._capture is None:
            self._capture = ExitStack()
            if "timeline" not in self.views_off:
                self._timeline.watch_collectives(
                    self._capture, self._model, name_layers=self.mesh["tensor"] > 1
                )
                self._timeline.watch_blocks(self._capture, self._blocks)
            self._probe.attach(self._capture)
            if "replay" not in self.views_off:
                self._holdings.attach(self._capture)

    def stop_capturing(self) -> None:
        """Remove the costly hooks. They stay in place between consecutive captured steps."""
        if self._capture is not None:
            self._capture.close()
            self._capture = None

    def end_step(self) -> MeasuredStep:
        ended, self.step = self.step, MeasuredStep(time.perf_counter())
        ended.spans, ended.gradients = self._timeline.spans, self._probe.current
        self._timeline.restart()
        ended.events = self._holdings.end_step()
        self._probe.current, self._counts_activations = StepGradients(), False
        return ended

    def restart_clock(self) -> None:
        """Time the step from now. The model's first training forward, if there is one, restarts the clock."""
        if not self.step.has_forward:
            self.step.began = time.perf_counter()

    def sample(self, step: MeasuredStep | None = None) -> dict[str, dict[str, Any]]:
        """Gather the shard sizes and a captured `step`. All ranks call it, and rank 0 gets a row per log."""
        states = memory.local_sizes(self._parameters, self._optimizer, self._ema)
        states["gradients"] = dict(self._gradient_sizes)  # The loop has freed the gradients by now.
        report: dict[str, Any] = {"states": None if states == self._states[process.rank()] else states}
        if step is not None:
            products = self.products.row()
            report |= {
                "memory": self._memory(states),
                "gradients": self._probe.measure(step.gradients),
                "drift": tensors.distances(self._trainable, self._ema),
                "replay": step.events,
                "timeline": (
                    socket.gethostname(),
                    step.synced_at,
                    self._timeline.rows(step.spans, step.began),
                ),
            }
        reports = process.all_gather(report)
        by_rank = {key: [each[key] for each in reports] for key in report}
        self._states = [new or old for new, old in zip(by_rank["states"], self._states, strict=True)]
        rows: dict[str, dict[str, Any]] = {}
        if process.rank() == 0 and any(by_rank["states"]):
            rows["shards"] = memory.shard_record(self._parameters, self.mesh, self._states)
        if process.rank() == 0 and "memory" in report:
            rows |= self._probe.rows(by_rank["gradients"], self.mesh["tensor"])
            rows["memory"] = {"device": self.device.type, "ranks": by_rank["memory"]}
            rows["timeline"] = {"ranks": align_clocks(by_rank["timeline"])}
            if all(by_rank["replay"]):
                rows["replay"] = {
                    "mesh": self.mesh,
                    **self._holdings.description(),
                    "ranks": by_rank["replay"],
                }
            if report["drift"]:
                rows["drift"] = tensors.drift_row(by_rank["drift"]) | products
        return {log: row for log, row in rows.items() if log not in self.views_off}

    def _memory(self, states: dict[str, Any]) -> dict[str, int]:
        totals = {state: sum(part["bytes"] for part in parts.values()) for state, parts in states.items()}
        adapters = sum(each.local.nbytes for each in memory.adapter_parameters(self._parameters))
        weights = {"base": totals.pop("weights") - adapters, "adapters": adapters}
        return weights | totals | {"activations": self._activations.most, "peak": memory.peak(self.device)}

    def _is_training_forward(self) -> bool:
        """Return whether the running forward is neither an evaluation nor a recomputation."""
        return torch.is_grad_enabled() and ("timeline" in self.views_off or running_node_number() is None)

    def _forward_starts(self, *_: Any) -> None:
        if not self._is_training_forward():
            return
        if not self.step.has_forward:
            self.step.began, self.step.has_forward = time.perf_counter(), True
        if self.step.is_captured:
            self._timeline.begin("forward")
        if self._counts_activations:
            self._activations.forward_starts()

    def _forward_ends(self, _module: nn.Module, _args: Any, output: Any) -> None:
        if self.step.is_captured and self._is_training_forward():
            self._timeline.end("forward")
            if "timeline" not in self.views_off:
                self._timeline.watch_backward(output)
            self._activations.forward_ends()

    def _optimizer_starts(self, *_: Any) -> None:
        self._gradients_are_final()
        self._holdings.catch_up()
        self.step.lr = learning_rate(self._optimizer)
        if self.step.is_captured:
            self._timeline.begin("optimizer")

    def _optimizer_ends(self, *_: Any) -> None:
        if self.step.is_captured:
            self._timeline.end("optimizer")
            self._holdings.updated("optimizer")

    def _on_event(self, event: events.Event, subject: Any, value: float) -> None:
        if event == "ema_updated" and subject is self._ema:
            self.products.updated(value)
            self._holdings.catch_up()
            self._holdings.updated("ema")
        elif subject is self._model or subject is self._optimizer:
            if event == "rescaled":
                self._probe.current.scale *= value
            else:
                self.step.was_skipped |= event == "skipped"
                self._gradients_are_final(value if event == "clipping" else None)
            if event == "skipped":
                self._holdings.catch_up()
                self._holdings.updated("skip")

    def _gradients_are_final(self, norm: float | None = None) -> None:
        """Measure the gradients after the sync and before clipping. Later calls in a step do nothing."""
        if self.step.norm_term is not None:
            return
        with_gradient = [each for each in self._trainable if each.tensor.grad is not None]
        # Without the hook on torch's clipping, these gradients may have been clipped already.
        if norm is None and (not with_gradient or "gradients" in self.views_off):
            return
        self.step.norm_term = (
            _norm_term(with_gradient) if norm is None else norm * norm / process.world_size()
        )
        if self.step.is_captured:
            self._probe.keep_synced()
            self._gradient_sizes |= memory.gradient_sizes(
                each for each in with_gradient if each.name not in self._gradient_sizes
            )


def learning_rate(optimizer: torch.optim.Optimizer) -> float:
    rate = optimizer.param_groups[0].get("lr")
    return math.nan if rate is None else float(rate)


def _views_off() -> dict[str, str]:
    checks: dict[str, list[Callable[[], object]]] = {
        "timeline": [check_node_numbers, check_collectives],
        "memory": [saved_tensors_are_hooked],
        "gradients": [check_clipping],
    }
    checks["replay"] = [*checks["timeline"], *checks["memory"], check_units, check_recomputing]
    reasons = {}
    for view, needed in checks.items():
        try:
            for check in needed:
                check()
        except Exception as error:  # A changed private name can raise anything.
            reasons[view] = f"The {view} view is off: its hooks don't fit torch {torch.__version__} ({error})"
    return reasons


def _norm_term(with_gradient: list[ModelTensor]) -> float:
    gradients: list[Any] = [each.tensor.grad for each in with_gradient]
    parts = [local_tensor(gradient).to_dense() for gradient in gradients]
    return float(squared_norm(parts, [each.shard.copies for each in with_gradient]))


def _compute_device(model: nn.Module) -> torch.device:
    # Offloaded shards are stored on the CPU, but their mesh is on the GPUs.
    types = {p.device_mesh.device_type if is_dtensor(p) else p.device.type for p in model.parameters()}
    if "cuda" not in types:
        return torch.device("cpu")
    return next((p.device for p in model.parameters() if p.is_cuda), process.device())
