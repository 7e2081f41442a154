"""The bytes that autograd keeps for a backward, and the most that a rank ever used."""

import re
import resource
import sys
import weakref
from contextlib import ExitStack, suppress
from itertools import chain
from pathlib import Path

import torch
from torch import Tensor, nn

from lorakit.compat.autograd import saved_tensors_are_hooked
from lorakit.compat.tensors import local_tensor


class Activations:
    """`most` is the largest number of bytes that one forward left saved for its backward."""

    def __init__(self, model: nn.Module) -> None:
        self.most = 0
        self._model = model
        self._saved: weakref.WeakValueDictionary[int, torch.UntypedStorage] = weakref.WeakValueDictionary()
        self._counting = ExitStack()

    def forward_starts(self) -> None:
        # Only the innermost hooks run, so ours would switch off the user's, such as offloading.
        if not saved_tensors_are_hooked():
            self._counting.enter_context(
                torch.autograd.graph.saved_tensors_hooks(self._note, lambda kept: kept)
            )

    def forward_ends(self) -> None:
        self._counting.close()
        if self._saved:
            weights = chain(self._model.parameters(), self._model.buffers())
            others = {id(local_tensor(weight).untyped_storage()) for weight in weights}
            saved = sum(storage.nbytes() for key, storage in self._saved.items() if key not in others)
            self.most = max(self.most, saved)
            self._saved.clear()

    def _note(self, tensor: Tensor) -> Tensor:
        with suppress(RuntimeError):  # Sparse tensors have no one storage.
            storage = local_tensor(tensor).untyped_storage()
            self._saved[id(storage)] = storage
        return tensor.detach()  # An output that is saved as itself would keep its own graph alive.


def reset_peak(device: torch.device) -> None:
    """Forget the peaks of earlier jobs in this process, where the system allows that."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    else:
        with suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")


def peak(device: torch.device) -> int:
    """On a GPU, the most that torch had allocated; on a CPU, the most that the whole process had resident."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    with suppress(OSError):
        if found := re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text()):
            return int(found[1]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
