"""Where weights come from: a hub name, a folder, a file, a dict or an iterator."""

import os
import pickle
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from lorakit.errors import CheckpointError, ConfigError
from lorakit.files import StrPath, read_json
from lorakit.weights.bitsandbytes_files import with_four_bit_joined
from lorakit.weights.model_files import ModelFiles
from lorakit.weights.pretrained import Pretrained
from lorakit.weights.stored import FileTensor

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
        return with_four_bit_joined(source)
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
    for name in _WEIGHT_FILES:
        if file := files.find(name):
            return [file]
        if index := files.find(f"{name}.index.json"):
            return [files.require(part) for part in sorted(set(read_json(index)["weight_map"].values()))]
    if loose := sorted(path.glob("*.safetensors")):
        return loose
    files.require_reached()
    raise ConfigError(f"{source.name} has no weights: none of {', '.join(_WEIGHT_FILES)} is there.")


def _open_file(file: Path) -> Mapping[str, Any]:
    try:
        if file.suffix.lower() == ".safetensors":
            with safe_open(file, "pt") as opened:
                # These tensors are views of the mapped file, none of whose pages is touched.
                return {name: FileTensor(file, name, opened.get_tensor(name)) for name in opened.keys()}  # noqa: SIM118
        return torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    except (OSError, SafetensorError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
        reason = str(error).partition("\n")[0][:120]
        raise CheckpointError(
            f"can't read {file} as plain tensors: {reason}. Fetch or save it again."
        ) from error
