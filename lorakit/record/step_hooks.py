"""The hooks that follow a step, and the sample of the views that is made from a captured one."""

import math
import socket
import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from lorakit import torch_private
from lorakit.parallel import events, process
from lorakit.record import drift, memory, shard_sizes
from lorakit.record.gradients import GradientProbe, Gradients
from lorakit.record.timeline import Span, Timeline


@dataclass
class Step:
    """What this rank saw of one step. Only a captured step has spans and gradients."""

    began: float
    has_forward: bool = False
    lr: float | None = None
    # This rank's term of the squared gradient norm; the ranks' terms add up to the whole.
    norm_term: float | None = None
    # When all ranks left the collective that ends the step, which sets different machines' clocks alike.
    met: float = 0.0
    is_captured: bool = False
    spans: list[Span] = field(default_factory=list)
    gradients: Gradients = field(default_factory=Gradients)


class Watcher:
    """Follows the steps of one model and optimizer. It sends nothing, but in `sample` and `products`."""

    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer, ema: Any) -> None:
        self._model, self._optimizer, self._ema = model, optimizer, ema
        self._parameters = shard_sizes.held_parameters(model)
        self._trainable = [held for held in self._parameters if held.parameter.requires_grad]
        self.size = sum(held.parameter.numel() for held in self._parameters)
        self.mesh = shard_sizes.mesh_sizes(model)
        self.device = _compute_device(model)
        self.products = drift.ProductAverage(self._trainable, ema, self.device)
        self.step = Step(time.perf_counter())
        self._probe = GradientProbe(model, self._trainable, self.device)
        self._activations = memory.Activations(model)
        self._counts_activations = False
        self._timeline = Timeline(self.device)
        self._capture: ExitStack | None = None
        self._gradients_held: dict[str, Any] = {}
        self._states: list[dict[str, Any]] = [{} for _ in range(process.world_size())]

    def attach(self, hooks: ExitStack) -> None:
        memory.reset_peak(self.device)
        hooks.enter_context(self._model.register_forward_pre_hook(self._forward_starts, prepend=True))
        hooks.enter_context(
            self._model.register_forward_hook(self._forward_ends, prepend=True, always_call=True)
        )
        hooks.enter_context(self._optimizer.register_step_pre_hook(self._optimizer_starts))
        hooks.enter_context(self._optimizer.register_step_post_hook(self._optimizer_ends))
        hooks.enter_context(events.listen(self._hear))
        hooks.enter_context(torch_private.before_torch_clips(lambda _: self._gradients_are_final()))
        hooks.callback(self.rest)
        hooks.callback(self._activations.forward_ends)

    def capture(self, *, activations: bool) -> None:
        """Keep what a sample needs of the coming step."""
        self._counts_activations = activations
        self.step.is_captured = True
        if self._capture is None:
            self._capture = ExitStack()
            self._timeline.watch_collectives(self._capture, self._model, name_layers=self.mesh["tensor"] > 1)
            self._probe.attach(self._capture)

    def rest(self) -> None:
        """Take the costly hooks off. They stay on from one captured step to the next."""
        if self._capture is not None:
            self._capture.close()
            self._capture = None

    def end_step(self) -> Step:
        ended, self.step = self.step, Step(time.perf_counter())
        ended.spans, ended.gradients = self._timeline.spans, self._probe.current
        self._timeline.restart()
        self._probe.current, self._counts_activations = Gradients(), False
        return ended

    def restart_clock(self) -> None:
        """For a loop that never calls the model's own forward, a step is timed from here."""
        if not self.step.has_forward:
            self.step.began = time.perf_counter()

    def sample(self, step: Step | None = None) -> dict[str, dict[str, Any]]:
        """Rows by log, on rank 0: of what the ranks hold, and of a captured `step`. All ranks call it."""
        states = {
            "weights": shard_sizes.weights_held(self._parameters),
            "gradients": dict(self._gradients_held),
            "optimizer": shard_sizes.optimizer_held(self._parameters, self._optimizer),
            "ema": shard_sizes.ema_held(self._parameters, self._ema),
        }
        report: dict[str, Any] = {"states": None if states == self._states[process.rank()] else states}
        if step is not None:
            products = self.products.row()
            report |= {
                "memory": self._memory(states),
                "gradients": self._probe.measure(step.gradients),
                "drift": drift.distances(self._trainable, self._ema),
                "timeline": (socket.gethostname(), step.met, self._timeline.rows(step.spans, step.began)),
            }
        reports = process.gather(report)
        by_rank = {key: [each[key] for each in reports] for key in report}
        self._states = [new or old for new, old in zip(by_rank["states"], self._states, strict=True)]
        rows: dict[str, dict[str, Any]] = {}
        if process.rank() == 0 and any(by_rank["states"]):
            rows["shards"] = shard_sizes.shard_record(self._parameters, self.mesh, self._states)
        if process.rank() == 0 and "memory" in report:
            rows |= self._probe.rows(by_rank["gradients"], self.mesh["tensor"])
            rows["memory"] = {"device": self.device.type, "ranks": by_rank["memory"]}
            rows["timeline"] = {"ranks": _on_one_clock(by_rank["timeline"])}
            if report["drift"]:
                rows["drift"] = drift.drift_row(by_rank["drift"]) | products
        return rows

    def _memory(self, states: dict[str, Any]) -> dict[str, int]:
        totals = {state: sum(part["bytes"] for part in parts.values()) for state, parts in states.items()}
        adapted = any("lora_" in held.name for held in self._parameters)
        adapters = sum(held.part.nbytes for held in self._parameters if shard_sizes.is_adapter(held, adapted))
        weights = {"base": totals.pop("weights") - adapters, "adapters": adapters}
        return weights | totals | {"activations": self._activations.most, "peak": memory.peak(self.device)}

    def _forward_starts(self, *_: Any) -> None:
        if not _is_training_forward():
            return
        if not self.step.has_forward:
            self.step.began, self.step.has_forward = time.perf_counter(), True
        if self.step.is_captured:
            self._timeline.begin("forward")
        if self._counts_activations:
            self._activations.forward_starts()

    def _forward_ends(self, _module: nn.Module, _args: Any, output: Any) -> None:
        if self.step.is_captured and _is_training_forward():
            self._timeline.end("forward")
            self._timeline.await_backward(output)
            self._activations.forward_ends()

    def _optimizer_starts(self, *_: Any) -> None:
        self._gradients_are_final()
        self.step.lr = learning_rate(self._optimizer)
        if self.step.is_captured:
            self._timeline.begin("optimizer")

    def _optimizer_ends(self, *_: Any) -> None:
        if self.step.is_captured:
            self._timeline.end("optimizer")

    def _hear(self, event: events.Event, subject: Any, value: float) -> None:
        if event == "ema_updated" and subject is self._ema:
            self.products.updated(value)
        elif subject is self._model or subject is self._optimizer:
            if event == "rescaled":
                self._probe.current.scale *= value
            else:
                self._gradients_are_final(value if event == "clipping" else None)

    def _gradients_are_final(self, norm: float | None = None) -> None:
        """The first call of a step counts: it comes after the sync, and before any clipping."""
        if self.step.norm_term is not None:
            return
        graded = [held for held in self._trainable if held.parameter.grad is not None]
        if norm is None and not graded:
            return
        self.step.norm_term = _norm_term(graded) if norm is None else norm * norm / process.world_size()
        if self.step.is_captured:
            self._probe.keep_synced()
            self._gradients_held |= shard_sizes.gradients_held(
                h for h in graded if h.name not in self._gradients_held
            )


def learning_rate(optimizer: torch.optim.Optimizer) -> float:
    rate = optimizer.param_groups[0].get("lr")
    return math.nan if rate is None else float(rate)


def _is_training_forward() -> bool:
    """Neither an evaluation nor a recomputation."""
    return torch.is_grad_enabled() and torch_private.running_node_number() is None


def _norm_term(graded: list[shard_sizes.Holding]) -> float:
    gradients: list[Any] = [held.parameter.grad for held in graded]
    parts = [torch_private.local_tensor(gradient).to_dense() for gradient in gradients]
    norms = torch.stack(torch_private.foreach("norm", parts, 2, dtype=torch.float64)).tolist()
    return sum(norm * norm / held.copies for norm, held in zip(norms, graded, strict=True))


def _compute_device(model: nn.Module) -> torch.device:
    # Offloaded shards rest on the CPU, but their mesh is on the GPUs.
    types = {
        p.device_mesh.device_type if isinstance(p, DTensor) else p.device.type for p in model.parameters()
    }
    if "cuda" not in types:
        return torch.device("cpu")
    return next((p.device for p in model.parameters() if p.is_cuda), process.device())


def _on_one_clock(by_rank: list[tuple[str, float, list[list[Any]]]]) -> list[list[list[Any]]]:
    """Every rank's spans, in seconds since the first of them. Ranks on one machine share a clock already."""
    met_on = {host: met for host, met, _ in by_rank}
    first = min((span[2] - met_on[host] for host, _, spans in by_rank for span in spans), default=0.0)
    return [
        [
            [kind, module, round(start - met_on[host] - first, 6), round(seconds, 6), *rest]
            for kind, module, start, seconds, *rest in spans
        ]
        for host, _, spans in by_rank
    ]
