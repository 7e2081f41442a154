"""Measure what this rank holds of each block after every event of a step, for the replay.

Every number is the size of tensors that exist at that moment. An event looks only at the blocks that it can
have changed, and all blocks are looked at again between the phases of the step.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lorakit.compat.fsdp import FSDPUnit, fsdp_units
from lorakit.compat.observing import after_recomputing
from lorakit.compat.tensors import after_backward, is_between_nodes, running_node_number
from lorakit.parallel.blocks import find_blocks
from lorakit.parallel.model_tensors import ModelTensor, bare_name, nested_tensors, unwrap
from lorakit.parallel.state import parallel_state
from lorakit.recording import memory

HOLDS = ("base", "adapters", "gathered", "activations", "gradients", "optimizer", "ema")
# A user's checkpoint saves a block's inputs before the block begins. They have this owner until it has run.
_NEXT_BLOCK = -1


@dataclass(eq=False)
class _Block:
    """A block, or the root with all that is in no block."""

    index: int
    name: str
    parameters: list[ModelTensor] = field(default_factory=list)
    units: list[FSDPUnit] = field(default_factory=list)


class Holdings:
    """Lists the events of one step, as `[kind, block, changes]`.

    A change is `[block, holds, bytes]`, with an index into `HOLDS`. The event of a collective also has its
    purpose, the number of calls and their bytes.
    """

    _sent: dict[tuple[str, str], tuple[int, int]]

    def __init__(
        self,
        model: nn.Module,
        parameters: list[ModelTensor],
        optimizer: torch.optim.Optimizer,
        ema: Any,
        activations: memory.Activations,
    ) -> None:
        self._optimizer, self._ema, self._activations = optimizer, ema, activations
        self._adapters = memory.adapter_parameters(parameters)
        self._block_of = _blocks_by_module(model, parameters)
        self._blocks, self._root = list(dict.fromkeys(self._block_of.values())), self._block_of[model]
        self._backward_hooks = ExitStack()
        self._restart()

    def _restart(self) -> None:
        self._backward_hooks.close()  # A model that keeps one of its outputs would keep this object too.
        #: Whether to follow the step that begins with the next training forward.
        self.wanted = False
        self._events: list[list[Any]] = []
        self._held: Counter[tuple[int, str]] = Counter()
        self._changes: dict[tuple[int, str], int] = {}
        self._sent = {}
        self._phase = self._purpose = ""
        # The blocks that are computing, with the innermost last.
        self._running: list[_Block] = []
        # How many of the open forwards are evaluations or recomputations.
        self._ignored_calls = 0
        # The blocks that FSDP2 gathered or freed during those.
        self._unread: set[_Block] = set()

    def attach(self, hooks: ExitStack) -> None:
        """Add the hooks until `hooks` closes. They do nothing in a step that isn't `wanted`."""
        # If the user has compiled the model, these must still run at every call.
        enter, computed, leave = map(torch.compiler.disable, (self._enter, self._computed, self._leave))
        for module, block in self._block_of.items():
            # FSDP2 gathers after the first of these hooks, and frees between the other two.
            hooks.enter_context(module.register_forward_pre_hook(partial(enter, block), prepend=True))
            hooks.enter_context(module.register_forward_hook(partial(computed, block), prepend=True))
            hooks.enter_context(module.register_forward_hook(leave, always_call=True))
        for block in self._blocks:
            for unit in block.units:
                around = (partial(each, block) for each in (self._gather, self._free, self._reduce))
                hooks.enter_context(unit.intercepted(*around))
        hooks.enter_context(after_recomputing(self._recomputed))
        hooks.callback(self._restart)

    def end_step(self) -> list[list[Any]]:
        """Return the step's events, or none if it wasn't `wanted`."""
        self.catch_up()
        events = self._events
        self._restart()
        return events

    def description(self) -> dict[str, Any]:
        """Return the names of the blocks, and the bytes of their whole weights and trainable weights."""
        sizes = [[(each.tensor, _whole_bytes(each)) for each in block.parameters] for block in self._blocks]
        return {
            "holds": HOLDS,
            "modules": [block.name for block in self._blocks],
            "weights": [sum(size for _, size in block) for block in sizes],
            "trainable": [sum(size for tensor, size in block if tensor.requires_grad) for block in sizes],
        }

    def collective(self, kind: str, size: int) -> None:
        """Count a collective. Its event follows that of the work during which it began."""
        if not self._is_following() or kind == "barrier":
            return
        if self._purpose:
            purpose = self._purpose
        elif self._running:
            is_from_hook = self._phase == "backward" and is_between_nodes()
            purpose = "gradients" if is_from_hook else "activations"
        elif self._phase == "backward":
            purpose = "gradients"
        else:
            return
        calls, total = self._sent.get((kind, purpose), (0, 0))
        self._sent[kind, purpose] = calls + 1, total + size

    def catch_up(self) -> None:
        """Add an event for whatever has happened outside the model since the last one."""
        if not self._events:
            return
        self._read_gathered(self._unread)
        self._unread = set()
        self._add_if_changed("free", None)
        before = self._total("gradients")
        self._read_gradients(self._blocks)
        # The step's small exchanges, such as of its count and its norm, are left to the timeline.
        self._sent = {key: sent for key, sent in self._sent.items() if 2 * sent[1] >= before > 0}
        self._add_collectives(None)
        self._add_if_changed("zero_grad" if self._total("gradients") < before else "backward", None)

    def updated(self, kind: str) -> None:
        """Add the event of an optimizer's step, of a skipped one, or of the EMA's update."""
        if self._events:
            self._read_state(*{kind} & set(HOLDS))  # An optimizer makes its state in its first step.
            self._add(kind, None)
            self._phase = ""

    def _is_following(self) -> bool:
        return bool(self._events) and (bool(self._running) or not self._ignored_calls)

    def _enter(self, block: _Block, _module: nn.Module, args: Any) -> None:
        if not self.wanted:
            return
        if self._ignored_calls or not torch.is_grad_enabled() or running_node_number() is not None:
            self._ignored_calls += 1
            return
        if not self._events:
            self._read_state("base", "adapters", "optimizer", "ema")
            self._read_gathered(self._blocks)
            self._read_gradients(self._blocks)
            self._add("start", None)
        elif self._phase != "forward":
            self._running = []  # A backward that failed never ended.
        self._activations.reassign(nested_tensors(args), self._root.index, _NEXT_BLOCK)
        self._finish_work()
        if self._phase == "backward":
            self._add("micro-batch", None)
        self._phase = "forward"
        self._run([*self._running, block])

    def _computed(self, block: _Block, _module: nn.Module, args: Any, output: Any) -> None:
        if self._ignored_calls or not self._running:
            return
        self._activations.reassign(nested_tensors(args), _NEXT_BLOCK, block.index)
        self._add("forward", block)
        self._add_collectives(block)
        outputs = [tensor for tensor in nested_tensors(output) if tensor.grad_fn is not None]
        for tensor in outputs if block is self._root else outputs[:1]:
            self._backward_hooks.enter_context(tensor.register_hook(partial(self._backward_reaches, block)))

    def _leave(self, *_: Any) -> None:
        if not self.wanted:
            return
        if self._ignored_calls:
            self._ignored_calls -= 1
        else:
            self._run(self._running[:-1])

    def _backward_reaches(self, block: _Block, _: Tensor) -> None:
        if self._running and block is self._root:
            return
        if not self._running:
            # Queue the end from inside a callback, so that it runs after DDP's and FSDP2's own callbacks.
            after_backward(partial(after_backward, self._backward_ends))
        self._finish_work()
        self._phase = "backward"
        self._run([block])

    def _backward_ends(self) -> None:
        self._read_gradients(self._blocks)
        self._finish_work()
        self._run([])

    def _recomputed(self, saved: Iterable[Tensor]) -> None:
        if self._running:
            self._finish_work()
            for tensor in saved:
                self._activations.count(tensor)
            self._read_activations()
            self._add_if_changed("recompute", self._running[-1])

    def _gather(self, block: _Block, gather: Callable[[], None]) -> None:
        if not self._is_following():
            self._unread.add(block)
            return gather()
        self._finish_work()
        self._call(gather, "weights")
        for unit in block.units:
            self._activations.leave_out(unit.gathered())
        self._read_gathered([block])
        self._add_collectives(block)
        return self._add_if_changed("all-gather", block)

    def _free(self, block: _Block, free: Callable[[], None]) -> None:
        free()
        if self._is_following():
            self._read_gathered([block])
            self._add_if_changed("free", block)
        else:
            self._unread.add(block)

    def _reduce(self, block: _Block, reduce: Callable[[], None]) -> None:
        if not self._is_following():
            return reduce()
        self._finish_work()
        self._call(reduce, "gradients")
        self._read_gradients([block])
        self._add_collectives(block)
        return self._add_if_changed("backward", block)

    def _call(self, action: Callable[[], None], purpose: str) -> None:
        self._purpose = purpose
        try:
            action()
        finally:
            self._purpose = ""

    def _run(self, blocks: list[_Block]) -> None:
        self._running = blocks
        self._activations.owner = (blocks[-1] if blocks else self._root).index

    def _finish_work(self) -> None:
        """Add an event for what was computed since the last one, before something else begins."""
        if not self._running:
            return self.catch_up()
        block = self._running[-1]
        if self._phase == "backward":
            self._read_gradients({block, self._root})
        self._read_activations()
        changed = {index for index, _ in self._changes}
        if changed:
            self._add(self._phase, self._root if changed == {self._root.index} else block)
        return self._add_collectives(block, spans_model="gradients")

    def _add_collectives(self, block: _Block | None, spans_model: str = "") -> None:
        """Add an event for each kind of collective. DDP's buckets belong to no single block."""
        sent, self._sent = self._sent, {}
        for (kind, purpose), (calls, size) in sent.items():
            self._add(kind, None if purpose == spans_model else block, purpose, calls, size)

    def _add_if_changed(self, kind: str, block: _Block | None) -> None:
        if self._changes:
            self._add(kind, block)

    def _add(self, kind: str, block: _Block | None, *collective: Any) -> None:
        self._read_activations()
        changes = [[index, HOLDS.index(holds), size] for (index, holds), size in self._changes.items()]
        self._events.append([kind, block and block.index, changes, *collective])
        self._changes = {}

    def _total(self, holds: str) -> int:
        return sum(self._held[block.index, holds] for block in self._blocks)

    def _note(self, index: int, holds: str, size: int) -> None:
        if self._held[index, holds] != size:
            self._held[index, holds] = self._changes[index, holds] = size

    def _read_activations(self) -> None:
        held = self._activations.held
        for index in held.keys() - {_NEXT_BLOCK}:
            self._note(index, "activations", held[index])

    def _read_gathered(self, blocks: Iterable[_Block]) -> None:
        for block in blocks:
            self._note(block.index, "gathered", sum(unit.gathered_bytes() for unit in block.units))

    def _read_gradients(self, blocks: Iterable[_Block]) -> None:
        for block in blocks:
            gradients = [each.tensor.grad for each in block.parameters if each.tensor.grad is not None]
            gradients += [gradient for unit in block.units for gradient in unit.unreduced_gradients()]
            self._note(block.index, "gradients", memory.local_bytes(gradients))

    def _read_state(self, *kinds: str) -> None:
        for block in self._blocks:
            for holds in kinds:
                tensors = [tensor for each in block.parameters for tensor in self._state_of(each, holds)]
                self._note(block.index, holds, memory.local_bytes(tensors))

    def _state_of(self, parameter: ModelTensor, holds: str) -> list[Tensor]:
        if holds == "optimizer":
            return memory.moments_of(parameter, self._optimizer)
        if holds == "ema":
            shadow = memory.shadow_of(parameter, self._ema)
            return [] if shadow is None else [shadow]
        return [parameter.tensor] if (parameter in self._adapters) == (holds == "adapters") else []


def _blocks_by_module(model: nn.Module, parameters: list[ModelTensor]) -> dict[nn.Module, _Block]:
    """Under FSDP2 the blocks are its units, since it gathers nothing smaller. The root comes first."""
    inner = unwrap(model)
    units, parallel = fsdp_units(inner), parallel_state(inner)
    chosen = set(units or find_blocks(inner, parallel.layout.blocks if parallel else None)) - {inner}
    by_parameter = {id(each.tensor): each for each in parameters}
    blocks = {model: _Block(0, "(model)", units=units.get(inner, []))}
    by_path, by_units = {"": blocks[model]}, dict[object, _Block]()
    for path, module in inner.named_modules():
        by_path[path] = by_path[path.rpartition(".")[0]]
        if module in chosen:
            own = units.get(module, [])
            block = _Block(1 + len(by_units), bare_name(path), units=own)
            # Modules that were sharded together have the same units, and are one block.
            blocks[module] = by_path[path] = by_units.setdefault(tuple(own) or module, block)
        for parameter in module.parameters(recurse=False):
            if each := by_parameter.pop(id(parameter), None):
                by_path[path].parameters.append(each)
    return blocks


def _whole_bytes(parameter: ModelTensor) -> int:
    return parameter.tensor.numel() * parameter.tensor.element_size()
