"""A diffusers pipeline, assembled from only those of its parts that a job needs."""

import inspect
import os
from collections.abc import Collection, Mapping
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lorakit.compat.transformers_internals import quiet_transformers
from lorakit.errors import ConfigError
from lorakit.files import read_json
from lorakit.models.pretrained import ModelFiles, Pretrained, from_config
from lorakit.models.sources import stored_in
from lorakit.models.tokenizer import model_text
from lorakit.parallel import process

_MOST_OF_FREE_MEMORY = 0.8  # The rest is left for activations.
_TEXT_PARTS = ("text_encoder", "tokenizer")
_PROMPT_OPTIONS = ("max_sequence_length", "clip_skip", "text_encoder_out_layers")


def pipeline_index(model: Pretrained | None) -> dict[str, Any] | None:
    """The contents of model_index.json, or None if the model isn't a pipeline."""
    return getattr(model_text(model).config, "pipeline", None) if model else None


class PipelineParts:
    """Knows a pipeline's parts by name, and loads those that are asked for."""

    def __init__(self, model: Pretrained) -> None:
        self._model, self.index = model, pipeline_index(model) or {}
        #: By name, each part's library and class.
        self._classes = {
            name: entry for name, entry in self.index.items() if isinstance(entry, list) and entry[0]
        }
        self.names = list(self._classes)
        self.denoiser = "transformer" if "transformer" in self._classes else "unet"
        self.text = [name for name in self._classes if name.startswith(_TEXT_PARTS)]
        self.vae = ["vae"] if "vae" in self._classes else []

    def __reduce__(self) -> Any:
        return PipelineParts, (self._model,)

    @cached_property
    def outline(self) -> Any:
        """The pipeline with its scheduler, and its denoiser and VAE on meta. It knows their sizes."""
        with torch.device("meta"):
            parts = {self.denoiser: from_config(model_text(self._model).config, "")}
            parts |= {name: self._class(name).from_config(self._config(name)) for name in self.vae}
        return self._assemble(parts)

    def prompt_options(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """Those of the pipeline's options that change how it encodes a prompt."""
        known = inspect.signature(self.outline.encode_prompt).parameters if self.text else ()
        return {name: options[name] for name in _PROMPT_OPTIONS if name in options and name in known}

    def load(self, names: Collection[str], denoiser: nn.Module | None = None) -> Any:
        """The pipeline with these parts, around `denoiser` or one on meta.

        They go to this rank's device, except for text encoders that it has no room for.
        """
        parts = {name: getattr(self.outline, name) for name in (self.denoiser, *self.vae)}
        parts |= {name: self._load_part(name) for name in names}
        modules = nn.ModuleList(parts[name] for name in names if isinstance(parts[name], nn.Module))
        if "vae" in names or _has_room_for(modules):
            modules.to(process.device())
        pipeline = self._assemble(parts | ({} if denoiser is None else {self.denoiser: denoiser}))
        pipeline.set_progress_bar_config(disable=True)
        return pipeline

    def download(self, names: Collection[str]) -> None:
        """Download the files of these parts, if the pipeline is on the hub and they aren't cached."""
        files = ModelFiles(self._model)
        for name in names:
            files.folder(name)
            stored_in(files, f"{name}/")

    def text_device(self, pipeline: Any) -> torch.device:
        """Where `load` put the pipeline's text encoders."""
        return getattr(pipeline, next(name for name in self.text if name.startswith("text_encoder"))).device

    def _load_part(self, name: str) -> Any:
        kind, device = self._class(name), process.device()
        files = ModelFiles(self._model)
        self.download([name])
        with files.explaining(f"the {name} of {self._model.name!r}"), quiet_transformers():
            if not issubclass(kind, nn.Module):
                return kind.from_pretrained(files.root / name)
            # Some VAEs overflow in 16 bits. Text encoders are large, and were mostly trained in bf16.
            is_narrow = name != "vae" and device.type == "cuda" and torch.cuda.is_bf16_supported(False)
            keyword = "torch_dtype" if self._classes[name][0] == "diffusers" else "dtype"
            dtype = torch.bfloat16 if is_narrow else torch.float32
            return kind.from_pretrained(files.root / name, **{keyword: dtype}).eval()

    def stamp(self, names: Collection[str]) -> Any:
        """JSON that changes with the files of these parts: a hub commit, or their sizes and times."""
        root = ModelFiles(self._model).require("model_index.json").parent
        if not os.path.isdir(self._model.name):
            return [self._model.name, *root.parts[-2:], *names]
        files = sorted(file for name in names for file in Path(root, name).glob("*"))
        return [(str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns) for file in files]

    def _assemble(self, parts: dict[str, Any]) -> Any:
        import diffusers

        with quiet_transformers():
            kind = getattr(diffusers, self.index["_class_name"], None)
        if kind is None:
            raise ConfigError(
                f"diffusers {diffusers.__version__} has no {self.index['_class_name']}. Upgrade it."
            )
        parts["scheduler"] = self._class("scheduler").from_config(
            self._config("scheduler", "scheduler_config.json")
        )
        settings = {name: value for name, value in self.index.items() if not isinstance(value, list)}
        settings |= {"requires_safety_checker": False, "add_watermarker": False} | parts
        parameters = inspect.signature(kind).parameters
        needed = {name: None for name, each in parameters.items() if each.default is each.empty}
        return kind(**needed | {name: value for name, value in settings.items() if name in parameters})

    def _class(self, name: str) -> Any:
        library, class_name = self._classes[name]
        kind = (
            getattr(import_module(library), class_name, None)
            if library in ("diffusers", "transformers")
            else None
        )
        if kind is None:
            raise ConfigError(f"the pipeline's {name} is a {library}.{class_name}, which isn't installed.")
        return kind

    def _config(self, name: str, file: str = "config.json") -> dict[str, Any]:
        files = ModelFiles(self._model)
        return read_json(files.find(f"{name}/{file}") or files.require(file))  # The oldest have no folders.


def _has_room_for(module: nn.Module) -> bool:
    needed = sum(parameter.nbytes for parameter in module.parameters())
    return process.device().type == "cpu" or needed < _MOST_OF_FREE_MEMORY * torch.cuda.mem_get_info()[0]
