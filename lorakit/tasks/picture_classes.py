"""Picture classification: a new head on a vision model, which reads pictures through its own processor."""

import copy
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from PIL import Image
from torch import nn

from lorakit.engine.build import configure
from lorakit.engine.objective import ModelSpec
from lorakit.errors import ConfigError
from lorakit.kernels.inference import INFERENCE_BATCH_SIZE, batch_size_for_all, on_data_ranks
from lorakit.kernels.padding import Batch
from lorakit.models.pretrained import Pretrained
from lorakit.models.processor import load_processor
from lorakit.models.tokenizer import model_text
from lorakit.tasks import media
from lorakit.tasks.classification import ClassEncoder, HeadObjective
from lorakit.tasks.encoder import Encoded, Example, Picture, Token

_AUTO_CLASS = "AutoModelForImageClassification"
_HEADS = (
    *("classifier", "fc", "head"),
    *("cls_classifier", "distillation_classifier", "classifier_distill", "dist_head"),  # in distilled models
)
#: Their head is buried in the model, or they don't read plain pixels.
_UNSUPPORTED = ("imagegpt", "perceiver", "shieldgemma2", "timm_wrapper")
_PREVIEW_PIXELS = 192


class PictureClassification(ClassEncoder):
    """An example refers to its picture, which the ranks decode when they make a batch."""

    kind = "picture classification"
    takes = (("image", "label"),)
    readers: ClassVar = {**ClassEncoder.readers, "image": media.as_media}

    @classmethod
    def suits(cls, roles: Mapping[str, str], model: Pretrained | None) -> bool:
        return model is not None

    def check_model(self) -> None:
        text = model_text(self.model)
        if not text.supports(_AUTO_CLASS) or text.config.model_type in _UNSUPPORTED:
            raise ConfigError(
                f"{self.model.name} is a {text.config.model_type or 'diffusers'} model, which lorakit can't "
                "train as a classifier of pictures. Pick one such as ViT, DINOv2, Swin, ConvNeXt or ResNet."
            )
        if self.max_length:
            raise ConfigError("max_length counts tokens, and a picture has none. Leave it out.")
        load_processor(self.model)

    def cache_key(self) -> list[str]:
        return self.model_labels()

    def encode_inputs(self, rows: list[dict[str, Any]]) -> list[Encoded]:
        for row in rows:  # A damaged file would otherwise end the run at some later step.
            media.read_picture(row["image"].path)
        return [Encoded([row["image"].reference()]) for row in rows]

    def show_inputs(self, example: Example) -> list[Token]:
        file = media.MediaFile.of(example)
        picture = media.read_picture(file.path)
        caption = Token(f"[{file.name}: {picture.width} x {picture.height}]", False)
        picture.thumbnail((_PREVIEW_PIXELS, _PREVIEW_PIXELS))
        return [Picture.of(media.jpeg(picture)), caption]

    def is_one_input(self, given: Any) -> bool:
        return media.is_one_cell(given, (2, 3))

    def objective(self) -> "PictureObjective":
        return PictureObjective(self)

    def export(self, folder: Path, *, whole_model: bool) -> None:
        """An adapter gets the config with its labels. As config.json, that would pass for a whole model's."""
        if not whole_model:
            config = copy.deepcopy(model_text(self.model).config)
            configure(config, self.objective().spec)
            config.to_json_file(folder / "classifier_config.json")


class PictureObjective(HeadObjective):
    """Batches are what the processor gives, such as `pixel_values`, and `labels`."""

    has_meta_forward = True

    def __init__(self, encoder: PictureClassification) -> None:
        self.encoder, self.head = encoder, encoder.head()
        has_other_labels = list(map(str, encoder.labels)) != encoder.model_labels()
        self.spec = ModelSpec(_AUTO_CLASS, self.head.config(), head=_HEADS, replaces_head=has_other_labels)

    def collate(self, examples: list[Example]) -> Batch:
        pictures = [media.read_picture(media.MediaFile.of(example).path) for example in examples]
        labels = self.head.collate([example["labels"] for example in examples])
        return _inputs(self.encoder.model, pictures) | {"labels": labels}

    def answer(self, model: nn.Module, inputs: Sequence[Any], **options: Any) -> list[Any]:
        cell_of = partial(media.cell_of, column=self.encoder.roles["image"])

        def predict_batch(indices: range) -> list[Any]:
            pictures = [media.picture_of(cell_of(inputs[index])) for index in indices]
            return self.predict(model, _inputs(self.encoder.model, pictures))

        indices, size = range(len(inputs)), batch_size_for_all(model, len(inputs), INFERENCE_BATCH_SIZE)
        return on_data_ranks(
            model, [indices[start : start + size] for start in indices[::size]], predict_batch
        )

    def meta_forward(self, model: nn.Module) -> Any:
        return picture_forward(self.encoder.model, model)


def picture_forward(pretrained: Pretrained, model: nn.Module) -> Any:
    """Call a model on meta with one picture, at the size that its processor gives."""
    inputs = _inputs(pretrained, [Image.new("RGB", (224, 224))])
    return model(**{name: tensor.to("meta") for name, tensor in inputs.items()})


def _inputs(model: Pretrained, pictures: list[Image.Image]) -> Batch:
    processor = load_processor(model)
    processor = getattr(processor, "image_processor", processor)  # CLIP's processor also has a tokenizer.
    if getattr(model_text(model).config, "num_channels", 3) == 1:
        pictures = [picture.convert("L") for picture in pictures]
    try:
        return dict(processor(pictures, return_tensors="pt"))
    except ValueError as error:
        raise ConfigError(
            f"the processor of {model.name} can't make one batch of these pictures: {error} "
            "Check that its processor_options bring all pictures to one size."
        ) from error
