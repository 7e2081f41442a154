"""Time the phases, blocks and collectives of one step on this rank."""

import bisect
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lorakit.compat.distributed import Collective, fsdp_caller, intercept_collectives
from lorakit.compat.tensors import after_backward, next_node_number, running_node_number
from lorakit.parallel import events
from lorakit.parallel.compile import modules_inside_graphs
from lorakit.parallel.model_tensors import bare_name, nested_tensors

# A collective's kind, by the first of these substrings that occurs in the name of its c10d operator.
_KINDS = {
    "reduce_scatter": "reduce-scatter",
    "allgather": "all-gather",
    "allreduce": "all-reduce",
    "alltoall": "all-to-all",
    "broadcast": "broadcast",
    "barrier": "barrier",
}
_SHARED_MEMORY_KINDS = {"gathering": "all-gather", "scattering": "reduce-scatter"}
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
    """Collects the spans of one step. On a GPU it uses CUDA events, so that timing never blocks a stream."""

    def __init__(self, device: torch.device, on_collective: Callable[[str, int], None]) -> None:
        self._device, self._on_collective = device, on_collective
        self._module_stack = [""]
        self.restart()

    def restart(self) -> None:
        """Begin a new list of `spans`."""
        self.spans: list[Span] = []
        self._open: dict[str, Span] = {}
        # Pairs of an autograd node's number and the module that created the nodes from that number on.
        self._owners: list[tuple[int, str]] = [(-1, "")]

    def watch_collectives(self, hooks: ExitStack, model: nn.Module, *, name_layers: bool) -> None:
        """Time each collective. FSDP2 names its module; tensor parallelism needs `name_layers` for that."""
        if dist.is_initialized():
            hooks.enter_context(intercept_collectives(self._time_collective))
            hooks.enter_context(events.listen(self._time_shared_memory))
        if not name_layers:
            return
        compiled = modules_inside_graphs(model)  # A compiled block's collectives count as the block's.
        for name, module in model.named_modules():
            if module in compiled:
                continue
            hooks.enter_context(module.register_forward_pre_hook(partial(self._enter, name), prepend=True))
            hooks.enter_context(module.register_forward_hook(self._leave, always_call=True))

    def watch_blocks(self, hooks: ExitStack, blocks: Mapping[str, nn.Module]) -> None:
        """Time each block. A block's backward counts as running until the next block's backward begins."""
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

    def watch_backward(self, output: Any) -> None:
        for tensor in nested_tensors(output):
            if tensor.grad_fn is not None:
                tensor.register_hook(self._backward_starts)

    def rows(self, spans: list[Span], since: float) -> list[list[Any]]:
        """Return `[kind, module, start, seconds, bytes, group]` for each span, on the host's clock."""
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
            # Queue the end from inside a callback, so that it runs after DDP's and FSDP2's own callbacks.
            end = partial(after_backward, partial(self.end, "backward"))
            after_backward(end)

    def _block_starts(self, name: str, *_: Any) -> None:
        if "forward" in self._open:  # Skip evaluations and recomputations.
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
            module = "(model)"  # FSDP2's root module, or a DDP bucket.
        ranks = dist.get_process_group_ranks(group)
        span = Span(purpose or kind, self._now(), None, module, size, f"{ranks[0]}-{ranks[-1]}/{len(ranks)}")
        self.spans.append(span)
        self._on_collective(span.kind, size)
        return span

    def _time_shared_memory(self, event: events.Event, group: Any, size: float) -> None:
        if event in _SHARED_MEMORY_KINDS:
            self._open["shared"] = self._collective_starts(_SHARED_MEMORY_KINDS[event], int(size), group)
        elif event == "exchanged":
            self.end("shared")

    def _time_collective(self, call: Collective) -> None:
        if "shared" in self._open:  # These barriers are part of a collective through shared memory.
            call.start()
            return
        kind = next((kind for part, kind in _KINDS.items() if part in call.name), call.name.strip("_"))
        # Count the whole tensor: an all-gather's output, a reduce-scatter's input.
        size = max(sum(tensor.nbytes for tensor in nested_tensors(argument)) for argument in call.tensors)
        span = self._collective_starts(kind, 0 if kind == "barrier" else size, call.group)

        def finish(_: object = None) -> None:
            span.end = self._now()

        work = call.start()
        if work is not None and call.is_async:
            try:
                work.get_future().add_done_callback(finish)
            except RuntimeError:  # Some of gloo's operations have no future.
                finish()
        else:
            if work is not None:
                work.wait()  # The caller of a blocking collective would wait next anyway.
            finish()

    def _running_module(self) -> str:
        node = running_node_number()
        if node is None:
            return self._module_stack[-1]
        return self._owners[bisect.bisect_right(self._owners, node, key=lambda owner: owner[0]) - 1][1]

    def _enter(self, name: str, *_: Any) -> None:
        self._module_stack.append(name)
        self._note_owner()

    def _leave(self, *_: Any) -> None:
        self._module_stack = self._module_stack[:-1] or [""]
        self._note_owner()

    def _note_owner(self) -> None:
        if running_node_number() is None:  # Backward never runs the nodes of a recomputed forward.
            self._owners.append((next_node_number(), self._module_stack[-1]))


def align_clocks(by_rank: list[tuple[str, float, list[list[Any]]]]) -> list[list[list[Any]]]:
    """Express every rank's spans in seconds since the earliest one. Ranks on one machine share a clock."""
    synced_on = {host: moment for host, moment, _ in by_rank}
    first = min((span[2] - synced_on[host] for host, _, spans in by_rank for span in spans), default=0.0)
    return [
        [
            [kind, module, round(start - synced_on[host] - first, 6), round(seconds, 6), *rest]
            for kind, module, start, seconds, *rest in spans
        ]
        for host, _, spans in by_rank
    ]
