"""Tensors that backward makes again from others which it keeps anyway, so that they needn't be kept."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from lorakit.compat.autograd import current_saved_tensor_hooks
from lorakit.compat.tensors import version_of

#: What autograd holds in place of a saved tensor: a function that returns it.
Loader = Callable[[], Tensor]


class _Recipe:
    """Makes its tensor at the first call. That lives as long as a saved tensor still refers to the recipe."""

    def __init__(self, make: Callable[..., Tensor], inputs: list[Loader]) -> None:
        self._make, self._inputs = make, inputs
        self._made: Tensor | None = None

    def __call__(self) -> Tensor:
        if self._made is None:
            with torch.no_grad():
                self._made = self._make(*(load() for load in self._inputs))
            self._inputs = []
        return self._made


class _Saver:
    """The saved-tensor hook of one block's forward. What it can't rebuild goes to the hooks around it."""

    def __init__(self, outer: tuple[Callable[..., Any], Callable[..., Any]] | None) -> None:
        self._outer = outer
        #: By a storage's id: the tensor in it, the tensor's version then, and how to make it.
        self.rebuildable: dict[int, tuple[Tensor, int, Callable[..., Tensor], tuple[Tensor, ...]]] = {}
        self._recipes: dict[int, _Recipe] = {}

    def save(self, tensor: Tensor) -> Loader:
        key = id(tensor.untyped_storage()) if type(tensor) is Tensor and not tensor.is_sparse else 0
        if key in self.rebuildable:
            whole, version, make, inputs = self.rebuildable[key]
            if version_of(whole) == version and whole.dtype == tensor.dtype:
                if key not in self._recipes:
                    self._recipes[key] = _Recipe(make, [self.save(each) for each in inputs])
                recipe, view = self._recipes[key], (tensor.shape, tensor.stride(), tensor.storage_offset())
                return lambda: recipe().as_strided(*view)
        if self._outer is None:
            return _kept(tensor)
        pack, unpack = self._outer
        packed = pack(tensor)
        return lambda: unpack(packed)

    def close(self) -> None:
        # Autograd holds on to the hook for as long as it holds the tensors.
        self.rebuildable.clear()
        self._recipes.clear()


def _kept(tensor: Tensor) -> Loader:
    """Autograd leaves it to a hook to notice that a saved tensor has been overwritten."""
    kept, version = tensor.detach(), version_of(tensor)

    def load() -> Tensor:
        if version_of(kept) != version:
            raise RuntimeError(
                f"a tensor of shape {tuple(kept.shape)} that backward needs was changed in place."
            )
        return kept

    return load


_savers: list[_Saver] = []


@contextmanager
def rebuilding() -> Iterator[None]:
    """Inside the block, a result of `rebuilt_in_backward` is saved as its recipe, whoever saves it."""
    saver = _Saver(current_saved_tensor_hooks())
    _savers.append(saver)
    try:
        with torch.autograd.graph.saved_tensors_hooks(saver.save, _load):
            yield
    finally:
        _savers.pop().close()


def _load(loader: Loader) -> Tensor:
    return loader()


def rebuilt_in_backward(make: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """`make(*inputs)`, which must be a new tensor, and the same one each time."""
    return rebuildable(make(*inputs), make, *inputs)


def rebuildable(tensor: Tensor, make: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """Note that `tensor` is `make(*inputs)`."""
    if _savers and type(tensor) is Tensor:
        _savers[-1].rebuildable[id(tensor.untyped_storage())] = (tensor, version_of(tensor), make, inputs)
    return tensor
