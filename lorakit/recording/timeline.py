"""When each phase and each collective of one step began and ended on this rank."""

import bisect
import time
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lorakit.compat.autograd import after_backward, next_node_number, running_node_number
from lorakit.compat.distributed import Collective, fsdp_caller, intercept_collectives
from lorakit.parallel import events
from lorakit.parallel.model_tensors import bare_name, nested_tensors

# By the first fragment that a c10d operator's name holds.
_KINDS = {
    "reduce_scatter": "reduce-scatter",
    "allgather": "all-gather",
    "allreduce": "all-reduce",
    "alltoall": "all-to-all",
    "broadcast": "broadcast",
    "barrier": "barrier",
}
Moment = Any  # Seconds on the host's clock, or a CUDA event.


@dataclass
class Span:
    kind: str
    start: Moment
    end: Moment = None
    module: str = ""
    bytes: int = 0
    group: str = ""


class SpanTimer:
    """The spans of one step. On a GPU they are timed by events, so that timing makes no stream wait."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._inside = [""]
        self.restart()

    def restart(self) -> None:
        """Begin a new list of `spans`."""
        self.spans: list[Span] = []
        self._open: dict[str, Span] = {}
        # From which autograd node on, which module was running.
        self._owners: list[tuple[int, str]] = [(-1, "")]

    def watch_collectives(self, hooks: ExitStack, model: nn.Module, *, name_layers: bool) -> None:
        """FSDP2 says which module it works for; `name_layers` finds that out for tensor parallelism too."""
        if dist.is_initialized():
            hooks.enter_context(intercept_collectives(self._time_collective))
            hooks.enter_context(events.listen(self._time_shared_gather))
        if not name_layers:
            return
        for name, module in model.named_modules():
            hooks.enter_context(module.register_forward_pre_hook(partial(self._enter, name), prepend=True))
            hooks.enter_context(module.register_forward_hook(self._leave, always_call=True))

    def watch_blocks(self, hooks: ExitStack, blocks: Mapping[str, nn.Module]) -> None:
        """A block's backward is taken to last until the next one's begins."""
        for name, block in blocks.items():
            hooks.enter_context(block.register_forward_pre_hook(partial(self._block_starts, name)))
            hooks.enter_context(block.register_forward_hook(partial(self._block_ends, name)))

    def begin(self, phase: str, module: str = "") -> None:
        if phase not in self._open:
            self._open[phase] = Span(phase, self._now(), module=module)
            self.spans.append(self._open[phase])

    def end(self, phase: str) -> None:
        if span := self._open.pop(phase, None):
            span.end = self._now()

    def await_backward(self, output: Any) -> None:
        for tensor in nested_tensors(output):
            if tensor.grad_fn is not None:
                tensor.register_hook(self._backward_starts)

    def rows(self, spans: list[Span], since: float) -> list[list[Any]]:
        """Rows of kind, module, start, seconds, bytes and group, with starts on the host's clock."""
        last = self._now()
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        now = time.perf_counter()

        def clock(moment: Moment) -> float:
            return moment if isinstance(moment, float) else now - moment.elapsed_time(last) / 1000

        rows = []
        for span in spans:
            start, end = clock(span.start), clock(span.start if span.end is None else span.end)
            if start >= since:
                rows.append([span.kind, bare_name(span.module), start, end - start, span.bytes, span.group])
        return rows

    def _now(self) -> Moment:
        if self._device.type != "cuda":
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event

    def _backward_starts(self, _: Tensor) -> None:
        if "backward" not in self._open:
            self.begin("backward")
            # Queued from a callback, the end comes after those in which DDP and FSDP2 finish reducing.
            end = partial(after_backward, partial(self.end, "backward"))
            after_backward(end)

    def _block_starts(self, name: str, *_: Any) -> None:
        if "forward" in self._open:  # Neither an evaluation nor a recomputation.
            self.begin("block forward", name)

    def _block_ends(self, name: str, _module: nn.Module, _args: Any, output: Any) -> None:
        if "block forward" in self._open:
            self.end("block forward")
            if outputs := [each for each in nested_tensors(output) if each.grad_fn is not None]:
                outputs[0].register_hook(partial(self._block_backward_starts, name))

    def _block_backward_starts(self, name: str, _: Tensor) -> None:
        if "block backward" not in self._open:
            after_backward(partial(self.end, "block backward"))
        self.end("block backward")
        self.begin("block backward", name)

    def _collective_starts(self, kind: str, size: int, group: Any) -> Span:
        module, purpose = fsdp_caller() or (self._running_module(), "")
        if not module and (purpose or self._open.keys() & {"forward", "backward"}):
            module = "(model)"  # FSDP2's root, or a bucket of DDP's.
        ranks = dist.get_process_group_ranks(group)
        span = Span(purpose or kind, self._now(), None, module, size, f"{ranks[0]}-{ranks[-1]}/{len(ranks)}")
        self.spans.append(span)
        return span

    def _time_shared_gather(self, event: events.Event, group: Any, size: float) -> None:
        if event == "gathering":
            self._open["gathering"] = self._collective_starts("all-gather", int(size), group)
        elif event == "gathered":
            self.end("gathering")

    def _time_collective(self, call: Collective) -> None:
        if "gathering" in self._open:  # Its barriers are part of it.
            call.start()
            return
        kind = next((kind for part, kind in _KINDS.items() if part in call.name), call.name.strip("_"))
        # The whole tensor: an all-gather's output, a reduce-scatter's input.
        size = max(sum(tensor.nbytes for tensor in nested_tensors(argument)) for argument in call.tensors)
        span = self._collective_starts(kind, 0 if kind == "barrier" else size, call.group)

        def finish(_: object = None) -> None:
            span.end = self._now()

        work = call.start()
        if work is not None and call.is_async:
            try:
                work.get_future().add_done_callback(finish)
            except RuntimeError:  # Some of gloo's operations can't say when they end.
                finish()
        else:
            if work is not None:
                work.wait()  # Its caller is about to.
            finish()

    def _running_module(self) -> str:
        node = running_node_number()
        if node is None:
            return self._inside[-1]
        return self._owners[bisect.bisect_right(self._owners, node, key=lambda owner: owner[0]) - 1][1]

    def _enter(self, name: str, *_: Any) -> None:
        self._inside.append(name)
        self._note_owner()

    def _leave(self, *_: Any) -> None:
        self._inside = self._inside[:-1] or [""]
        self._note_owner()

    def _note_owner(self) -> None:
        if running_node_number() is None:  # A recomputed forward leaves no nodes to run.
            self._owners.append((next_node_number(), self._inside[-1]))
