"""The files of an export that turn text, pictures and sound into a model's inputs, or pool its outputs."""

import json
import shutil
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from lorakit.errors import ConfigError
from lorakit.models.pretrained import ModelFiles, Pretrained
from lorakit.models.processor import PROCESSOR_FILES, has_processor, has_tokenizer, save_processor_settings
from lorakit.models.tokenizer import model_text

_SENTENCE_FILES = ("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json")
#: What the folder of one of sentence-transformers' modules may have. A dense layer has weights.
_MODULE_FILES = ("config.json", "model.safetensors", "pytorch_model.bin")


def write_input_files(base: Pretrained, folder: Path, *, has_encoder: bool) -> None:
    """Add to what the task's encoder wrote: the processor, or all of these files if there is no encoder."""
    text = model_text(base)
    if hasattr(text.config, "diffusers"):
        return
    needs_tokenizer = has_processor(base) or not has_encoder
    if needs_tokenizer and not (folder / "tokenizer_config.json").exists() and has_tokenizer(base):
        try:
            text.tokenizer.save_pretrained(folder)
        except ConfigError as error:  # The run didn't need it, and it may need a package that is missing.
            print(f"The export goes without a tokenizer, since {error}")
        copy_sentencepiece_file(base, folder)
    if base.processor_options or _names_no_class(base):
        save_processor_settings(base, folder)
    else:  # Copying needs none of the packages that the processor may need, such as torchvision.
        _copy(base, PROCESSOR_FILES, folder)
    if has_processor(base) and not _has_new_template(base, folder):
        _copy(base, ["chat_template.json"], folder)  # The processor's template may not be its tokenizer's.
    if not has_encoder and (modules := ModelFiles(base).find("modules.json")):
        paths = [PurePosixPath(module["path"]) for module in json.loads(modules.read_bytes())]
        inside = [path for path in paths if path.parts and not path.is_absolute() and ".." not in path.parts]
        _copy(
            base, [*_SENTENCE_FILES, *(str(path / name) for path in inside for name in _MODULE_FILES)], folder
        )


def copy_sentencepiece_file(base: Pretrained, folder: Path) -> None:
    """transformers doesn't save this file again, and converters such as llama.cpp's read it."""
    _copy(base.tokenizer_source, ["tokenizer.model"], folder)


def _names_no_class(base: Pretrained) -> bool:
    """Such a processor, like ViT's, is known only by the model's config.json, which an adapter lacks."""
    file = ModelFiles(base).find(PROCESSOR_FILES[0])
    classes = {"image_processor_type", "feature_extractor_type", "processor_class", "auto_map"}
    return file is not None and not classes & json.loads(file.read_bytes()).keys()


def _has_new_template(base: Pretrained, folder: Path) -> bool:
    """Whether the run trained with a template that isn't the base's."""
    written = folder / "chat_template.jinja"
    return bool(base.chat_template) or (
        written.exists() and written.read_text(encoding="utf-8") != model_text(base).tokenizer.chat_template
    )


def _copy(base: Pretrained, names: Iterable[str], folder: Path) -> None:
    files = ModelFiles(base)
    for name in names:
        if file := files.find(name):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, folder / name)
