"""Where weights come from: a hub name, a folder, a file, a dict or an iterator.

A pretrained model's files, in its folder or on the hub.
"""

import os
import pickle
import shutil
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from lorakit.errors import CheckpointError, ConfigError
from lorakit.files import StrPath, read_json
from lorakit.models.pretrained import Pretrained, explaining
from lorakit.models.stored import FileTensor, join_four_bit_parts

#: Each hub file's local path by model, revision and name, or None. This saves each job a round trip.
_hub_files: dict[tuple[str, str | None, str], Path | None] = {}


class ModelFiles:
    """Finds one model's files in its folder, or downloads them from the hub.

    If the hub is unreachable, `find` falls back on the local cache, which may have all that is needed. So the
    failure is raised only by `require` and `raise_if_unreachable`, and the next `ModelFiles` tries the hub
    again.
    """

    def __init__(self, model: Pretrained) -> None:
        self._model = model
        self._failure: BaseException | None = None
        self._is_offline = False

    def find(self, name: str) -> Path | None:
        if (folder := Path(self._model.name)).is_dir():
            return folder / name if (folder / name).is_file() else None
        key = (self._model.name, self._model.revision, name)
        if key in _hub_files and ((known := _hub_files[key]) is None or known.exists()):
            return known
        from huggingface_hub import errors, hf_hub_download

        with explaining(f"the weights of {self._model.name!r}"):
            try:
                file = hf_hub_download(key[0], name, revision=key[1], local_files_only=self._is_offline)
            except errors.RemoteEntryNotFoundError:
                file = None
            except errors.LocalEntryNotFoundError as error:
                response = getattr(error.__cause__, "response", None)
                # Some mirrors report a missing file as a plain 404.
                if response is None or response.status_code != 404:
                    self._failure = self._failure or error.__cause__ or error
                    self._is_offline = response is None
                    return None
                file = None
        _hub_files[key] = None if file is None else Path(file)
        return _hub_files[key]

    def require(self, name: str) -> Path:
        if file := self.find(name):
            return file
        self.raise_if_unreachable()
        raise CheckpointError(f"{self._model.name} lacks {name}, which its index lists. Download it again.")

    def raise_if_unreachable(self) -> None:
        if self._failure is not None:
            reason = str(self._failure).strip().partition("\n")[0].rstrip(".")
            raise ConfigError(
                f"can't reach the hub for the weights of {self._model.name!r}, which aren't on this machine: "
                f"{reason}. Check the connection and try again, or give a folder that has them."
            ) from self._failure


def generation_config(model: Pretrained) -> Any:
    """The model's published generation settings, or None if it has no such file."""
    from transformers import GenerationConfig

    if (file := ModelFiles(model).find("generation_config.json")) is None:
        return None
    with explaining(f"the generation settings of {model.name!r}"):
        return GenerationConfig.from_pretrained(file.parent)


def copy_processor_files(model: Pretrained, folder: Path) -> None:
    """Copy the image and audio settings, which a server needs to start a multimodal model."""
    for name in ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"):
        if file := ModelFiles(model).find(name):
            shutil.copyfile(file, folder / name)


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
    for name in _WEIGHT_FILES:
        if file := files.find(name):
            return [file]
        if index := files.find(f"{name}.index.json"):
            return [files.require(part) for part in sorted(set(read_json(index)["weight_map"].values()))]
    if loose := sorted(path.glob("*.safetensors")):
        return loose
    files.raise_if_unreachable()
    raise ConfigError(f"{source.name} has no weights: none of {', '.join(_WEIGHT_FILES)} is there.")


def _open_file(file: Path) -> Mapping[str, Any]:
    try:
        if file.suffix.lower() == ".safetensors":
            with safe_open(file, "pt") as opened:
                # These tensors are views of the mapped file, so no data is read.
                return {name: FileTensor(file, name, opened.get_tensor(name)) for name in opened.keys()}  # noqa: SIM118
        return torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    except (OSError, SafetensorError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
        reason = str(error).partition("\n")[0][:120]
        raise CheckpointError(
            f"can't read {file} as plain tensors: {reason}. Download or save it again."
        ) from error
