"""For the lessons on costs: counts of operations, bytes and ticks, which are the same on every machine."""

import weakref

import pandas as pd
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_MATMULS = {torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.addmm_}
TICKS = {"forward": 1, "backward": 2}


class Costs(TorchDispatchMode):
    """Counts what PyTorch does inside a `with` block, in forward and in backward.

    `flops` counts the products of two matrices, which leaves out attention. `moved` is the bytes that all
    operations read and wrote. `memory` has an entry for each operation: the bytes of the tensors that were
    made inside the block and were still alive after that operation. Views, which move nothing, don't count.
    """

    def __init__(self):
        super().__init__()
        self.flops, self.moved, self.memory = 0, 0, []
        self._alive = weakref.WeakSet()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        if operation.is_view:
            return result
        read, written = _tensors((args, kwargs)), _tensors(result)
        if operation.overloadpacket in _MATMULS:
            self.flops += 2 * result.numel() * len(args[-1])
        self.moved += sum(tensor.nbytes for tensor in read + written)
        self._alive.update(_storages(written) - _storages(read))
        self.memory.append(sum(storage.nbytes() for storage in self._alive))
        return result

    def megabytes(self):
        return [size / 1e6 for size in self.memory]


class TrainingMemory:
    """Watches the weights, gradients and optimizer state that one process holds. Make it before training.

    `gradients` has the megabytes of all gradients, at each moment when backward has finished another one.
    """

    def __init__(self, model, optimizer):
        self._weights, self._optimizer, self._seen = list(model.parameters()), optimizer, []
        for weight in self._weights:
            weight.register_post_accumulate_grad_hook(self._note_gradients)

    @property
    def gradients(self):
        return self._seen[-len(self._weights) :]

    def most(self):
        """The most megabytes of each kind."""
        state = [tensor for tensor in _tensors(list(self._optimizer.state.values())) if tensor.ndim]
        return {
            "weights": _megabytes(self._weights),
            "gradients": max(self.gradients),
            "optimizer state": _megabytes(state),
        }

    def _note_gradients(self, _):
        owners = self._weights + self._optimizer.param_groups[0]["params"]
        self._seen.append(_megabytes(owner.grad for owner in owners if owner.grad is not None))


def timetable(orders):
    """When each piece of a pipeline's work starts and ends, in ticks, if it starts as early as it can.

    `orders[rank]` lists that rank's work as (kind, micro-batch). A piece waits until its rank is free, and
    until the neighbour that sends its input has finished the same piece.
    """
    waiting, free, ends, rows = [list(order) for order in orders], [0] * len(orders), {}, []
    for _ in range(sum(map(len, orders))):
        for rank, order in enumerate(waiting):
            if not order:
                continue
            kind, micro_batch = order[0]
            sender = rank - 1 if kind == "forward" else rank + 1
            ready = ends.get((sender, kind, micro_batch)) if 0 <= sender < len(orders) else 0
            if ready is not None:
                start = max(free[rank], ready)
                free[rank] = ends[rank, kind, micro_batch] = start + TICKS[kind]
                rows.append((rank, *order.pop(0), start, free[rank]))
    if any(waiting):
        raise ValueError("In this order the ranks would wait for each other for ever.")
    return pd.DataFrame(rows, columns=["rank", "kind", "micro_batch", "start", "end"])


def idle_share(table):
    """The share of the ranks' time in a `timetable` in which they have nothing to do."""
    return 1 - (table["end"] - table["start"]).sum() / (table["end"].max() * table["rank"].nunique())


def _tensors(nested):
    return [leaf for leaf in tree_leaves(nested) if torch.is_tensor(leaf)]


def _storages(tensors):
    return {tensor.untyped_storage() for tensor in tensors}


def _megabytes(tensors):
    return sum(storage.nbytes() for storage in _storages(tensors)) / 1e6
