"""Latents and text embeddings, computed once by the ranks together and found again by their content."""

import hashlib
import os
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from safetensors import safe_open
from torch import Tensor
from tqdm import tqdm

from lorakit.files import read_tensors, write_tensors
from lorakit.models.pipelines import PipelineParts
from lorakit.parallel import process
from lorakit.parallel.randomness import own_random_state
from lorakit.storage.cache import cache_folder, mark_used
from lorakit.tasks import media
from lorakit.tasks.diffusion.families import Family
from lorakit.tasks.encoder import Example

#: Raise it when the same picture or caption would be encoded differently.
FORMAT = 1


class Item(NamedTuple):
    """A picture or a clip, the frames, height and width that it trains at, and its caption."""

    path: Path
    sha256: str
    is_clip: bool
    size: tuple[int, int, int]
    caption: str
    #: Tells the copies of a repeated row apart, so that each gets its own noise.
    copy: int = 0

    def as_example(self) -> Example:
        texts = {
            "_path": os.fsencode(self.path),
            "sha256": self.sha256.encode(),
            "caption": self.caption.encode(),
        }
        arrays = {name: np.frombuffer(text, np.uint8) for name, text in texts.items()}
        numbers = {"is_clip": self.is_clip, "size": self.size, "copy": self.copy}
        return arrays | {name: np.array(value, np.int32) for name, value in numbers.items()}

    @classmethod
    def of(cls, example: Example) -> "Item":
        path, sha256, caption = (example[name].tobytes() for name in ("_path", "sha256", "caption"))
        is_clip, size, copy = (example[name].tolist() for name in ("is_clip", "size", "copy"))
        return cls(
            Path(os.fsdecode(path)), sha256.decode(), bool(is_clip), tuple(size), caption.decode(), copy
        )


def frames_of(item: Item) -> list[Image.Image]:
    count, height, width = item.size
    frames = media.read_frames(item.path, count) if item.is_clip else [media.read_picture(item.path)]
    return [media.cropped(frame, height, width) for frame in frames]


class Precomputed:
    """A file in the cache for each crop and each caption. The encoders are loaded only to fill in gaps."""

    def __init__(self, family: Family, parts: PipelineParts) -> None:
        self._family, self._parts = family, parts

    def compute(
        self,
        items: Iterable[Item],
        texts: Iterable[tuple[str, Mapping[str, Any]]],
        make_room: Callable[[], object],
    ) -> None:
        """Encode crops, and captions with their options for `encode_prompt`. Call it on every rank."""
        crops = {self._latents_file(item): item for item in items}
        self._fill(crops, self._parts.vae, self._encode_crop, make_room)
        if self._parts.text:
            captions = {self._text_file(*text): text for text in texts}
            self._fill(captions, self._parts.text, self._encode_text, make_room)

    def latents(self, item: Item) -> dict[str, Tensor]:
        """The `mean` and the `spread` of the VAE's distribution, scaled for the denoiser."""
        return read_tensors(self._latents_file(item))

    def text(self, caption: str, options: Mapping[str, Any]) -> dict[str, Tensor]:
        return read_tensors(self._text_file(caption, options)) if self._parts.text else {}

    def text_length(self, caption: str, options: Mapping[str, Any]) -> int:
        if not self._parts.text:
            return 0
        with safe_open(self._text_file(caption, options), "pt") as file:
            return file.get_slice("prompt_embeds").get_shape()[0]

    def _fill(
        self,
        wanted: Mapping[Path, Any],
        parts: list[str],
        encode: Callable[..., dict[str, Tensor]],
        make_room: Callable[[], object],
    ) -> None:
        """Each rank encodes its share of the missing files, and then any that its own disk still lacks."""
        files = list(wanted)
        lacking = process.all_gather([at for at, file in enumerate(files) if not mark_used(file)])
        missing = [files[at] for at in sorted(set().union(*lacking))]
        if not missing:
            return
        make_room()

        def write(share: list[Path]) -> None:
            with torch.no_grad(), own_random_state(0):
                pipeline = self._parts.load(parts) if share else None
                for file in tqdm(share, desc="Encoding", delay=5, leave=False, disable=process.rank() > 0):
                    write_tensors(
                        file, {name: each.cpu() for name, each in encode(pipeline, wanted[file]).items()}
                    )

        process.on_all_ranks(lambda: write(missing[process.rank() :: process.world_size()]))
        process.on_all_ranks(lambda: write([file for file in missing if not file.exists()]))
        process.return_freed_memory()

    def _encode_text(self, pipeline: Any, text: tuple[str, Mapping[str, Any]]) -> dict[str, Tensor]:
        caption, options = text
        return self._family.encode_text(
            pipeline, caption, {**options, "device": self._parts.text_device(pipeline)}
        )

    def _encode_crop(self, pipeline: Any, item: Item) -> dict[str, Tensor]:
        frames = np.stack([np.asarray(frame) for frame in frames_of(item)])
        pixels = torch.from_numpy(frames).permute(3, 0, 1, 2)[None].to(process.device()) / 127.5 - 1
        pixels = pixels if self._family.vae_takes_clips else pixels[:, :, 0]
        if not self._parts.vae:
            is_grey = pipeline.unet.config.in_channels == 1
            return {"mean": pixels[0].mean(0, keepdim=True) if is_grey else pixels[0]}
        found = pipeline.vae.encode(pixels).latent_dist
        mean, above = (
            self._family.normalise(pipeline.vae, each)[0] for each in (found.mean, found.mean + found.std)
        )
        return {"mean": mean, "spread": above - mean}

    def _latents_file(self, item: Item) -> Path:
        return self._folder / f"{_digest(self._vae_key, item.sha256, item.size)}.latents"

    def _text_file(self, caption: str, options: Mapping[str, Any]) -> Path:
        return self._folder / f"{_digest(self._text_key, caption, sorted(options.items()))}.text"

    @cached_property
    def _folder(self) -> Path:
        return cache_folder()

    @cached_property
    def _vae_key(self) -> str:
        return _digest(
            FORMAT, self._parts.index, self._parts.stamp(self._parts.vae or [self._parts.denoiser])
        )

    @cached_property
    def _text_key(self) -> str:
        return _digest(FORMAT, self._parts.index, self._parts.stamp(self._parts.text))


def _digest(*values: Any) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:32]
