"""A pretrained model's processor, which turns pictures and sound into its inputs."""

import hashlib
import inspect
import json
from pathlib import Path
from typing import Any

from lorakit.checks import require_known
from lorakit.compat.video_processor import optional_video_processor
from lorakit.errors import ConfigError
from lorakit.files import known_sha256, read_json
from lorakit.models.pretrained import ModelFiles, Pretrained
from lorakit.models.tokenizer import cached

PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "vocab.json", "vocab.txt", "tokenizer.model")
#: The parts of a processor that `processor_options` reach.
_PARTS = ("image_processor", "video_processor", "feature_extractor", "audio_processor")


def load_processor(model: Pretrained) -> Any:
    """The model's processor with its `processor_options`. It is shared between callers, so don't change it.

    For a model with no tokenizer, this is its image processor or feature extractor.
    """
    return cached(_load, model)


def has_processor(model: Pretrained) -> bool:
    return any(map(ModelFiles(model).find, PROCESSOR_FILES))


def has_tokenizer(model: Pretrained) -> bool:
    return bool(model.tokenizer) or any(map(ModelFiles(model).find, _TOKENIZER_FILES))


def processor_digest(model: Pretrained) -> str:
    """A hash of the processor's settings and chat template, for an encoder's `cache_key`."""
    processor = load_processor(model)
    settings = (
        type(processor).__name__,
        processor.to_json_string(),
        getattr(processor, "chat_template", None),
    )
    return hashlib.sha256(json.dumps(settings).encode()).hexdigest()


def processor_files_digest(model: Pretrained) -> str:
    """Like `processor_digest`, but without `processor_options`, and with no need to load the processor."""
    found = map(ModelFiles(model).find, (*PROCESSOR_FILES, "chat_template.json"))
    return "".join(map(known_sha256, filter(None, found)))


def save_processor_settings(model: Pretrained, folder: Path) -> None:
    """Write all of the processor but its tokenizer and template. Some tools read only the parts' files."""
    processor = load_processor(model)
    for part in _parts(processor).values() or [processor]:
        part.save_pretrained(folder)
    if hasattr(processor, "get_attributes"):
        processor.to_json_file(folder / "processor_config.json")


def options_saved_in(folder: Path, model: Pretrained) -> dict[str, Any]:
    """The `processor_options` that turn the model's processor into the one that an export has."""
    saved_files = [folder / name for name in PROCESSOR_FILES if (folder / name).is_file()]
    pairs = ((file, ModelFiles(model).find(file.name)) for file in saved_files)
    if all(own and own.read_bytes() == file.read_bytes() for file, own in pairs) or not has_processor(model):
        return {}
    usual = _settings(load_processor(model))
    saved = _settings(load_processor(Pretrained(folder, trust_remote_code=model.trust_remote_code)))
    return {name: value for (role, name), value in saved.items() if usual.get((role, name)) != value}


def _settings(processor: Any) -> dict[tuple[str, str], Any]:
    """By part and name, each setting as JSON has it."""
    return {
        (role, name): value
        for role, part in (_parts(processor) | {"": processor}).items()
        for name, value in json.loads(part.to_json_string()).items()
        if name in _setting_names(part)
    }


@optional_video_processor()
def _load(model: Pretrained) -> Any:
    import transformers

    files = ModelFiles(model)
    if not (file := next(filter(None, map(files.find, PROCESSOR_FILES)), None)):
        files.raise_if_unreachable()
        raise ConfigError(
            f"{model.name} has no processor for pictures or sound, since it has no {PROCESSOR_FILES[0]}. "
            + ("Leave processor_options out." if model.processor_options else "Pick a model that has one.")
        )
    with files.explaining(f"the processor of {model.name!r}"):
        if has_tokenizer(model.changed(tokenizer=None)):
            kind: Any = transformers.AutoProcessor
        elif {"sampling_rate", "feature_extractor"} & read_json(file).keys():
            kind = transformers.AutoFeatureExtractor
        else:
            kind = transformers.AutoImageProcessor
        processor = kind.from_pretrained(files.folder(), **files.code_options(file.name))
    try:
        return _with_options(processor, model)
    except (TypeError, ValueError) as error:
        if isinstance(error, ConfigError):
            raise
        raise ConfigError(f"the processor of {model.name} refuses its processor_options: {error}") from error


def _with_options(processor: Any, model: Pretrained) -> Any:
    """Build each part again, since constructors check their settings and derive others from them."""
    options = model.processor_options or {}
    parts = _parts(processor)
    known = [name for each in (*parts.values(), processor) for name in _setting_names(each)]
    require_known(f"the processor of {model.name}", options, dict.fromkeys(known))
    if not hasattr(processor, "get_attributes"):
        return _changed_part(processor, options)
    changes = {name: _changed_part(part, options) for name, part in parts.items()}
    changes |= {name: options[name] for name in _setting_names(processor) if name in options}
    if model.tokenizer or model.add_tokens:
        changes["tokenizer"] = model.load_tokenizer()
    if model.chat_template:
        changes["chat_template"] = model.chat_template
    if all(value is parts.get(name) for name, value in changes.items()):
        return processor
    arguments = inspect.signature(type(processor)).parameters
    kept = {name: value for name, value in vars(processor).items() if name in arguments}
    # Some processors keep an argument in another form, and `to_dict` gives the one that they are built from.
    kept |= {name: value for name, value in processor.to_dict().items() if name in kept.keys() - parts.keys()}
    return type(processor)(**kept | changes)


def _parts(processor: Any) -> dict[str, Any]:
    names = processor.get_attributes() if hasattr(processor, "get_attributes") else ()
    return {name: getattr(processor, name) for name in names if name in _PARTS}


def _changed_part(part: Any, options: dict[str, Any]) -> Any:
    changes = {name: options[name] for name in _setting_names(part) if name in options}
    return type(part).from_dict(part.to_dict() | changes) if changes else part


def _setting_names(part: Any) -> list[str]:
    """What a processor, or one of its parts, can be built with. Derived settings would be overwritten."""
    arguments = inspect.signature(type(part)).parameters.values()
    names = [each.name for each in arguments if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
    if hasattr(part, "get_attributes"):
        return [name for name in names if name not in (*part.get_attributes(), "chat_template")]
    return [*names, *getattr(getattr(part, "valid_kwargs", None), "__annotations__", ())]
