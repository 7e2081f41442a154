"""Pictures and clips with their captions, as references to files and the sizes to crop them to."""

import math
from collections import Counter
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from lorakit.engine.evaluation import EvalPrompt
from lorakit.errors import ConfigError, DataError
from lorakit.files import known_sha256
from lorakit.models.pipelines import PipelineParts, pipeline_index
from lorakit.models.pretrained import Pretrained
from lorakit.tasks import media
from lorakit.tasks.columns import Template
from lorakit.tasks.diffusion.families import family_of
from lorakit.tasks.diffusion.objective import DiffusionObjective
from lorakit.tasks.diffusion.precompute import Item, frames_of
from lorakit.tasks.encoder import Encoded, Encoder, Example, Picture, Token

_WIDEST = 4  # the most extreme aspect ratio of a bucket
_PREVIEW_PIXELS = 192


class Diffusion(Encoder):
    """An example is an `Item`. The ranks decode it, and compute and cache its latents."""

    kind = "diffusion"
    takes = (("image",), ("video",))
    optional = ("caption",)
    readers: ClassVar = {"image": media.as_media, "video": media.as_media}
    takes_options = ("resolution", "frames", "default_caption", "caption_dropout")
    answers = "generate"
    takes_user_loss = False
    model: Pretrained

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.parts = PipelineParts(self.model)
        self.family = family_of(self.parts.index["_class_name"])
        self.is_video = "video" in self.roles
        self.resolution = self.options.get("resolution") or self.family.resolution(self.parts.outline)
        self.frames = self.options.get("frames") or self.family.frames if self.is_video else 1

    @classmethod
    def suits(cls, roles: Mapping[str, str], model: Pretrained | None) -> bool:
        return pipeline_index(model) is not None

    def check_model(self) -> None:
        name, has_captions = self.model.name, "caption" in self.roles or "default_caption" in self.options
        self.family.check(self.parts.outline)
        if self.is_video and not self.family.frames:
            raise ConfigError(f"{name} makes pictures, not video. Use image=, or a Wan pipeline.")
        if has_captions and not self.parts.text:
            raise ConfigError(f"{name} reads no captions. Leave caption= and default_caption= out.")
        if self.parts.text and not has_captions:
            raise ConfigError(f"{name} needs captions. Pass caption='caption', or default_caption=.")
        if self.parts.prompt_options(self._prompt_options) != self._prompt_options:
            raise ConfigError(f"{name} reads captions of one fixed length. Leave max_length out.")
        if "frames" in self.options and not self.is_video:
            raise ConfigError("frames is for video=. Leave it out.")
        if self.resolution % self._size_step:
            raise ConfigError(
                f"resolution must be a multiple of {self._size_step} for {name}, not {self.resolution}."
            )

    def encode(self, rows: list[dict[str, Any]]) -> list[Encoded]:
        seen, encoded = Counter[tuple[str, str]](), []
        for item in map(self._item, rows):
            encoded.append(Encoded([item._replace(copy=seen[item.sha256, item.caption]).as_example()]))
            seen[item.sha256, item.caption] += 1
        return encoded

    def objective(self) -> DiffusionObjective:
        size = (self.frames or 1, self.resolution, self.resolution)
        dropout = self.options.get("caption_dropout", 0)
        return DiffusionObjective(self.family, self.parts, size, dropout, self._prompt_options)

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"pipeline": self.parts.index["_class_name"]}

    def cache_key(self) -> Any:
        return self.resolution, self._size_step, self.frames, self._frame_step

    def show(self, example: Example) -> list[Token]:
        item = Item.of(example)
        count, height, width = item.size
        first, *later = frames_of(item)
        shown = [first, *later[-1:]]
        for frame in shown:
            frame.thumbnail((_PREVIEW_PIXELS, _PREVIEW_PIXELS))
        label = f"[{item.path.name}: {width} x {height}{f', {count} frames' * item.is_clip}] "
        return [*(Picture.of(media.jpeg(frame)) for frame in shown), Token(label + item.caption, False)]

    def eval_prompt(self, row: Mapping[str, Any], cells: Mapping[str, Any]) -> EvalPrompt:
        return EvalPrompt(caption := self._caption(row), caption, "")

    def _item(self, row: Mapping[str, Any]) -> Item:
        path = Path(row["video" if self.is_video else "image"]).absolute()
        if self.is_video:
            count, height, width = media.clip_size(path, self.frames or 1)
        else:
            count, (height, width) = 1, media.picture_size(path)
        count -= (count - 1) % self._frame_step  # A video VAE takes one frame, and then groups of them.
        return Item(
            path, known_sha256(path), self.is_video, (count, *self._bucket(height, width)), self._caption(row)
        )

    def _caption(self, row: Mapping[str, Any]) -> str:
        caption = (row.get("caption") or "").strip() or self._default_caption
        if caption is None and self.parts.text:
            path = Path(row["video" if self.is_video else "image"])
            raise DataError(f"{path} has no caption. Give it one, or pass default_caption=.")
        return caption or ""

    def _bucket(self, height: int, width: int) -> tuple[int, int]:
        """The size with about this aspect ratio and the area of a square of side `resolution`."""
        if not self.parts.text:  # An unconditional pipeline draws only squares.
            return self.resolution, self.resolution
        step = self._size_step * max(self.resolution // 8 // self._size_step, 1)
        stretch = math.sqrt(min(max(width / height, 1 / _WIDEST), _WIDEST))
        sides = (self.resolution / stretch, self.resolution * stretch)
        height, width = (self.resolution + step * round((side - self.resolution) / step) for side in sides)
        return max(height, self._size_step), max(width, self._size_step)

    @cached_property
    def _default_caption(self) -> str | None:
        """In a template of one column it stands for that column, so that a trigger word is kept."""
        default, template = (
            self.options.get("default_caption"),
            Template(self.roles.get("caption", "caption")),
        )
        return (
            template.fill({template.columns[0]: default})
            if default and len(template.columns) == 1
            else default
        )

    @property
    def _prompt_options(self) -> dict[str, Any]:
        return {"max_sequence_length": self.max_length} if self.max_length else {}

    @cached_property
    def _size_step(self) -> int:
        return self.family.size_step(self.parts.outline)

    @cached_property
    def _frame_step(self) -> int:
        return getattr(self.parts.outline, "vae_scale_factor_temporal", 1)
