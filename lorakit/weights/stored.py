"""Tensors that have a shape and a dtype, and are read only when their values are needed."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from lorakit.parallel.shards import Region


class StoredTensor(ABC):
    """A tensor that isn't in memory. Index it with `...`, or a slice for each dimension, to read it."""

    shape: torch.Size
    dtype: torch.dtype

    @abstractmethod
    def read(self, region: Region) -> Tensor: ...

    def __getitem__(self, region: Any) -> Tensor:
        return self.read(tuple(slice(0, size) for size in self.shape) if region is ... else region)


class FileTensor(StoredTensor):
    """A tensor in a safetensors file."""

    def __init__(self, file: Path, name: str, mapped: Tensor) -> None:
        self.file, self.name, self.shape, self.dtype = file, name, mapped.shape, mapped.dtype

    def read(self, region: Region) -> Tensor:
        # Mapping the file anew for each tensor keeps its pages from piling up in this rank's memory.
        with safe_open(self.file, "pt") as opened:
            return opened.get_tensor(self.name)[region]
