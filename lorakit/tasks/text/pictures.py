"""Pictures among a decoder's tokens, through the model's own processor.

An example holds the tokens that the processor makes of its text and pictures, and references to the files.
The pixels are computed when a batch is made.
"""

import copy
import json
from collections.abc import Mapping, Sequence
from difflib import SequenceMatcher
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lorakit.errors import DataError
from lorakit.files import known_sha256
from lorakit.kernels.padding import IGNORE, Batch
from lorakit.models.pretrained import Pretrained
from lorakit.models.processor import has_processor, load_processor
from lorakit.models.tokenizer import ModelText
from lorakit.tasks.encoder import Example
from lorakit.tasks.media import MediaFile, read_picture

#: `pictures` has the files' digests. `_processor_input` has the text and the files' paths, as JSON.
NO_PICTURES: Example = dict.fromkeys(("pictures", "_processor_input"), np.zeros(0, np.uint8))
NO_PLACE = (
    "the chat template has no place for a picture. Name another with lk.Pretrained(..., chat_template=)."
)
_REMEMBERED_SIZES = 4
#: For each reason, the families that it applies to.
_REFUSED = {
    "takes one picture with every text": "blip blip-2 git instructblip instructblipvideo kosmos-2 kosmos-2.5",
    "lets a token attend to those after it": "diffusion_gemma paligemma pi0 pi05",
    "gives a row another loss in a batch than alone": "emu3 hunyuan_vl minicpmv4_6 minicpmv4_7 mllama",
    "has a processor that writes prompts of its own": "pp_chart2table shieldgemma2",
    "takes its pictures in a form that lorakit can't batch": "idefics molmo3 perception_lm",
}


class PicturePrompt(list[int]):
    """A prompt's tokens, with the `arrays` that refer to its pictures."""

    def __init__(self, ids: Sequence[int], arrays: Example) -> None:
        super().__init__(ids)
        self.arrays = arrays


class Expansion(NamedTuple):
    """A text's tokens after the processor has replaced each picture's placeholder with many."""

    ids: list[int]
    arrays: Example
    #: The runs of tokens that stayed, each as its earlier start, its start in `ids`, and its length.
    kept: list[tuple[int, int, int]]

    @property
    def end_of_pictures(self) -> int:
        return self.kept[-1][1]

    def labels(self, earlier: list[int]) -> list[int]:
        """The labels of the tokens before the expansion, moved to their new places."""
        labels = [IGNORE] * len(self.ids)
        for source, start, length in self.kept:
            labels[start : start + length] = earlier[source : source + length]
        if len(labels) - labels.count(IGNORE) != len(earlier) - earlier.count(IGNORE):
            raise DataError("the model's processor changes an answer. Take any picture's token out of it.")
        return labels


def why_no_pictures(text: ModelText) -> str:
    """Why the model can't be trained on pictures among its tokens, or "" if it can."""
    config = text.config
    if not (text.supports("AutoModelForImageTextToText") or hasattr(config, "vision_config")):
        return "it reads only text"
    if config.is_encoder_decoder:
        return f"{config.model_type} is an encoder-decoder model"
    for reason, families in _REFUSED.items():
        if config.model_type in families.split():
            return f"{config.model_type} {reason}"
    return "" if has_processor(text.model) else "it has no processor"


def expand(model: Pretrained, text: str, ids: list[int], pictures: Sequence[MediaFile]) -> Expansion:
    """`ids` are the tokens of `text`, which has the chat template's placeholder for each picture."""
    files = [each.path for each in pictures]
    inputs = _process(_remembering_sizes(load_processor(model)), [text], [files])
    expanded = inputs["input_ids"][0].tolist()
    placeholder = getattr(load_processor(model), "image_token_id", None)
    if expanded == ids and placeholder not in ids:
        raise DataError(NO_PLACE)
    kept = SequenceMatcher(None, ids, expanded, autojunk=False).get_matching_blocks()[:-1]
    contents = (
        b"".join(bytes.fromhex(known_sha256(file)) for file in files),
        json.dumps([text, [str(file.absolute()) for file in files]]).encode(),
    )
    arrays = {name: np.frombuffer(each, np.uint8) for name, each in zip(NO_PICTURES, contents, strict=True)}
    return Expansion(expanded, arrays, list(kept))


def arrays_of(prompt: list[int]) -> Example:
    """What an example that starts with this prompt needs for its pictures."""
    return getattr(prompt, "arrays", {})


def has_pictures(example: Mapping[str, Any]) -> bool:
    return len(example.get("pictures", ())) > 0


def picture_files(example: Example) -> list[Path]:
    return _processor_input(example)[1] if has_pictures(example) else []


def picture_inputs(model: Pretrained, examples: Sequence[Example], padded: Batch) -> dict[str, Any]:
    """The model's other inputs for a batch of tokens, which may be padded on either side."""
    rows = [row for row, example in enumerate(examples) if has_pictures(example)]
    if not rows:
        return {}
    processor = load_processor(model)
    inputs = _process(processor, *zip(*(_processor_input(examples[row]) for row in rows), strict=True))
    ids, mask = inputs.pop("input_ids"), inputs.pop("attention_mask")
    # Where each of the batch's tokens is in the processor's rows. A sampled answer goes on past their end.
    last = mask.sum(1, keepdim=True) - 1
    is_token, places = padded["attention_mask"][rows].bool(), padded["attention_mask"][rows].cumsum(1) - 1
    sources = (torch.arange(len(rows))[:, None], places.clamp(min=0).minimum(last))
    differs = ((ids[sources] != padded["input_ids"][rows]) & is_token & (places <= last)).any(1)
    if differs.any():
        changed = picture_files(examples[rows[int(differs.int().argmax())]])[0]
        raise DataError(f"{changed} or a picture beside it has changed since it was read. Run again.")
    of_pictures = processor.image_processor.model_input_names
    for name, values in inputs.items():
        if name not in of_pictures and isinstance(values, Tensor) and values.shape[:2] == ids.shape:
            # It has a value for each token, such as its type. Padding and rows without pictures get zeros.
            whole = values.new_zeros(*padded["input_ids"].shape, *values.shape[2:])
            whole[rows] = values[sources]
            whole[padded["attention_mask"] == 0] = 0
            inputs[name] = whole
    return inputs


def _processor_input(example: Example) -> tuple[str, list[Path]]:
    text, names = json.loads(example["_processor_input"].tobytes())
    return text, list(map(Path, names))


def _process(processor: Any, texts: Sequence[str], files: Sequence[Sequence[Path]]) -> dict[str, Any]:
    pictures, start = [list(map(read_picture, each)) for each in files], processor.tokenizer.bos_token
    # As in the processor's own `apply_chat_template`, a start token is added unless the template wrote it.
    options = {"add_special_tokens": False} if start and texts[0].startswith(start) else {}
    padding = {"padding": len(texts) > 1, "padding_side": "right"}
    try:
        inputs = processor(text=list(texts), images=pictures, return_tensors="pt", **padding, **options)
    except ValueError as error:
        raise DataError(
            f"the model's processor refuses these messages and pictures: {str(error).rstrip('.')}. "
            "Check that the text has none of the model's own picture tokens."
        ) from error
    return dict(inputs.to(torch.float32))  # Llama 4's pixels come in bf16. Only floats are cast.


@lru_cache(maxsize=1)
def _remembering_sizes(processor: Any) -> Any:
    """A processor for counting tokens. They follow from the pictures' sizes, and resizing is slow."""
    counting = copy.copy(processor)
    counting.image_processor = _BySize(processor.image_processor)
    return counting


class _BySize:
    """An image processor that gives its earlier result again for pictures of the same sizes."""

    def __init__(self, image_processor: Any) -> None:
        self._inner, self._results = image_processor, dict[str, Any]()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def __call__(self, images: Any, *args: Any, **options: Any) -> Any:
        key = repr((_sizes(images), args, options))
        result = self._results.pop(key, None) or self._inner(images, *args, **options)
        self._results = dict(list(self._results.items())[1 - _REMEMBERED_SIZES :]) | {key: result}
        return copy.copy(result)


def _sizes(images: Any) -> Any:
    return list(map(_sizes, images)) if isinstance(images, list | tuple) else images.size
