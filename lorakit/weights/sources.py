"""Where weights come from: a hub name, a folder, a file, a dict or an iterator."""

import functools
import os
import pickle
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from lorakit.compat.transformers_loading import download_if_present
from lorakit.errors import CheckpointError, ConfigError
from lorakit.files import StrPath, read_json
from lorakit.weights.pretrained import Pretrained, explaining

Source = StrPath | Pretrained | Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]
_WEIGHT_FILES = ("model.safetensors", "diffusion_pytorch_model.safetensors", "pytorch_model.bin")


@dataclass
class FileTensor:
    """A tensor in a safetensors file, of which only the slices asked for are read."""

    file: Path
    name: str
    shape: torch.Size

    def __getitem__(self, region: tuple[slice, ...]) -> Tensor:
        # Mapping the file anew for each tensor keeps its pages from piling up in this rank's memory.
        with safe_open(self.file, "pt") as opened:
            return opened.get_tensor(self.name)[region]


def open_source(source: Source) -> Mapping[str, Any] | Iterator[tuple[str, Any]]:
    """The source's tensors by name. Files are opened, not read."""
    if isinstance(source, str | os.PathLike | Pretrained):
        return {name: tensor for file in weight_files(source) for name, tensor in _open_file(file).items()}
    if isinstance(source, Mapping):
        return source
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
    for name in _WEIGHT_FILES:
        if file := _fetch(source, name):
            return [file]
        if index := _fetch(source, f"{name}.index.json"):
            parts = sorted(set(read_json(index)["weight_map"].values()))
            return [_fetch(source, part) or index.with_name(part) for part in parts]
    if loose := sorted(path.glob("*.safetensors")):
        return loose
    raise ConfigError(f"{source.name} has no weights: none of {', '.join(_WEIGHT_FILES)} is there.")


def _fetch(source: Pretrained, name: str) -> Path | None:
    if Path(source.name).is_dir():
        return Path(source.name, name) if Path(source.name, name).is_file() else None
    return _download(source.name, name, source.revision)


@functools.lru_cache(maxsize=256)  # Asking the hub again would cost each job a round trip.
def _download(model: str, name: str, revision: str | None) -> Path | None:
    with explaining(f"the weights of {model!r}"):
        return download_if_present(model, name, revision)


def _open_file(file: Path) -> Mapping[str, Any]:
    try:
        if file.suffix.lower() == ".safetensors":
            with safe_open(file, "pt") as opened:
                shapes = {name: opened.get_slice(name).get_shape() for name in opened.keys()}  # noqa: SIM118
            return {name: FileTensor(file, name, torch.Size(shape)) for name, shape in shapes.items()}
        return torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    except (OSError, SafetensorError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
        reason = str(error).partition("\n")[0][:120]
        raise CheckpointError(
            f"can't read {file} as plain tensors: {reason}. Fetch or save it again."
        ) from error
