"""Open a source of weights: a hub name, a folder, a file, a dict or an iterator.

Opening reads only names and shapes. Each tensor in a safetensors file becomes a `StoredTensor`, from which a
rank later reads just its own shard.
"""

import json
import math
import os
import pickle
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from torch.nn import functional

from lorakit.errors import CheckpointError, ConfigError, first_line
from lorakit.files import StrPath, read_json
from lorakit.models.four_bit import LEVELS, decode
from lorakit.models.pretrained import DENOISER_FOLDERS, ModelFiles, Pretrained
from lorakit.parallel.shards import Region

_QUANT_STATE = ".quant_state.bitsandbytes__"

Source = StrPath | Pretrained | Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]
_WEIGHT_FILES = (
    "model.safetensors",
    "diffusion_pytorch_model.safetensors",
    "pytorch_model.bin",
    "diffusion_pytorch_model.bin",
)


def open_source(source: Source) -> Mapping[str, Any] | Iterator[tuple[str, Any]]:
    """The source's tensors by name. Files are opened, not read."""
    if isinstance(source, str | os.PathLike | Pretrained):
        source = {name: tensor for file in weight_files(source) for name, tensor in _open_file(file).items()}
    if isinstance(source, Mapping):
        return join_four_bit_parts(source)
    if not isinstance(source, Iterable):
        raise ConfigError(f"weights come from a hub name, folder, file, dict or iterator, not {source!r}.")
    return iter(source)


def weight_files(source: StrPath | Pretrained) -> list[Path]:
    """The source's weight files on this machine, downloaded if they are on the hub."""
    source = source if isinstance(source, Pretrained) else Pretrained(source)
    path = Path(source.name)
    if path.is_file():
        return [path]
    if not path.is_dir() and (path.is_absolute() or path.suffix in (".safetensors", ".bin", ".pt", ".pth")):
        raise ConfigError(f"there are no weights at {path}: it doesn't exist. Check the path.")
    files = ModelFiles(source)
    by_folder = (stored_in(files, folder) for folder in ("", *DENOISER_FOLDERS[:2]))
    found = next(filter(None, by_folder), None) or sorted(path.glob("*.safetensors"))
    if not found:
        files.raise_if_unreachable()
        raise ConfigError(f"{source.name} has no weights: none of {', '.join(_WEIGHT_FILES)} is there.")
    return found


def stored_in(files: ModelFiles, folder: str = "") -> list[Path]:
    """The weights in one of a repository's folders, in the best format that it has, or none."""
    for name in _WEIGHT_FILES:
        if file := files.find(folder + name):
            return [file]
        if index := files.find(f"{folder}{name}.index.json"):
            return [
                files.require(folder + part) for part in sorted(set(read_json(index)["weight_map"].values()))
            ]
    return []


def _open_file(file: Path) -> Mapping[str, Any]:
    try:
        if file.suffix.lower() == ".safetensors":
            with safe_open(file, "pt") as opened:
                # These tensors are views of the mapped file, so no data is read.
                return {name: FileTensor(file, name, opened.get_tensor(name)) for name in opened.keys()}  # noqa: SIM118
        return torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    except (OSError, SafetensorError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
        raise CheckpointError(
            f"can't read {file} as plain tensors: {first_line(error):.120}. Download or save it again."
        ) from error


class StoredTensor(ABC):
    """A tensor that isn't in memory. To read it, index it with `...` or with a slice for each dimension."""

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
        # Map the file again for each tensor, so that its pages don't pile up in this rank's memory.
        with safe_open(self.file, "pt") as opened:
            return opened.get_tensor(self.name)[region]


class StoredFourBit(StoredTensor):
    """A weight that bitsandbytes stored as several tensors.

    Reading it gives the values in fp32. A 4-bit layer copies `codes` and `scales` instead.
    """

    dtype = torch.float32

    def __init__(self, name: str, kind: str, tensors: dict[str, Any]) -> None:
        """Removes the parts of the weight `name` from `tensors`."""
        self.kind = kind
        try:
            self._state = json.loads(bytes(tensors.pop(name + _QUANT_STATE + kind)[...].tolist()))
            self.shape, self.block = torch.Size(self._state["shape"]), int(self._state["blocksize"])
            self._codes, self._scales = tensors.pop(name), tensors.pop(f"{name}.absmax")
            nested = ("nested_absmax", "nested_quant_map") if "nested_offset" in self._state else ()
            self._nested = [tensors.pop(f"{name}.{part}") for part in nested]
        except (KeyError, TypeError, ValueError) as error:
            found = f"{error.args[0]} is missing" if isinstance(error, KeyError) else "its state is damaged"
            raise CheckpointError(f"{name} is stored in 4 bits, but {found}. Download it again.") from error
        tensors.pop(f"{name}.quant_map", None)  # `kind` determines the levels, as it does in bitsandbytes.
        if kind not in LEVELS:
            raise CheckpointError(f"{name} is quantised as {kind}. lorakit reads {' and '.join(LEVELS)}.")
        sizes = (self._codes.shape.numel() * self._codes.dtype.itemsize, self._scales.shape.numel())
        if sizes != (math.ceil(self.shape.numel() / 2), math.ceil(self.shape.numel() / self.block)):
            raise CheckpointError(
                f"{name} is stored in 4 bits, but its codes and scales don't fill {tuple(self.shape)}. "
                "Download it again."
            )

    def codes(self) -> Tensor:
        return self._codes[...].flatten().view(torch.uint8)  # They may be stored as floats.

    def scales(self) -> Tensor:
        """One scale for each block. Double quantisation stores the scales in 8 bits, in their own blocks."""
        scales = self._scales[...]
        if not self._nested:
            return scales.float()
        outer, levels = (part[...].float() for part in self._nested)
        outer = outer.repeat_interleave(self._state["nested_blocksize"])[: len(scales)]
        return levels[scales.int()] * outer + self._state["nested_offset"]

    def read(self, region: Region) -> Tensor:
        codes, scales = self.codes(), self.scales()
        filled = functional.pad(codes, (0, len(scales) * self.block // 2 - len(codes)))
        return decode(filled, scales, self.kind, self.dtype)[: self.shape.numel()].view(self.shape)[region]


class TransposedFourBit(StoredTensor):
    """bitsandbytes stores (outputs, inputs) even for GPT-2's Conv1D, whose weight is the transpose."""

    def __init__(self, stored: StoredFourBit) -> None:
        self.stored, self.shape, self.dtype = stored, stored.shape[::-1], stored.dtype

    def read(self, region: Region) -> Tensor:
        return self.stored.read(region[::-1]).T


def join_four_bit_parts(tensors: Mapping[str, Any]) -> Mapping[str, Any]:
    """The same tensors, with the parts of each 4-bit weight joined into one `StoredFourBit`."""
    states = [key.split(_QUANT_STATE) for key in tensors if _QUANT_STATE in str(key)]
    if not states:
        return tensors
    joined = dict(tensors)
    for name, kind in states:
        joined[name] = StoredFourBit(name, kind, joined)
    return joined
