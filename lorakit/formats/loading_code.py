"""The Python in a model card, which loads an export into `model` without lorakit."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any

from lorakit.models.pipelines import PipelineParts, pipeline_index
from lorakit.models.pretrained import ModelFiles, Pretrained, class_for
from lorakit.models.processor import PROCESSOR_FILES, has_tokenizer
from lorakit.models.tokenizer import model_text

#: Stands for the export's folder, until `push_to_hub` puts the repository's name there.
HERE = '"path/to/this/folder"'
_LINE_LENGTH = 100


@dataclass(frozen=True)
class BaseBuild:
    """How a run built its pretrained base."""

    base: Pretrained
    #: The arguments that tell `from_pretrained` where the base is: its name, revision and subfolder.
    source: Mapping[str, str]
    auto_class: str
    dtype: str
    #: What the task sets on the config, and on the config of the language model.
    config: Mapping[str, Any] = field(default_factory=dict)
    text_config: Mapping[str, Any] = field(default_factory=dict)
    has_new_head: bool = False
    #: Whether the run's `weights=` replaced the base's.
    has_other_weights: bool = False


def loads_lora(pipeline: str | None) -> bool:
    """Whether this is the name of a diffusers pipeline that has `load_lora_weights`."""
    return bool(pipeline) and hasattr(getattr(import_module("diffusers"), str(pipeline)), "load_lora_weights")


def loading_code(folder: Path, build: BaseBuild | None, *, is_adapter: bool) -> str:
    """`build` is None for a model that came from a function, or whose base can't be read."""
    if build is None:
        lines = _own_model(is_adapter)
    elif pipeline_index(build.base):
        lines = _pipeline(build, is_adapter)
    elif hasattr(model_text(build.base).config, "diffusers"):
        lines = _diffusers_model(build, is_adapter)
    else:
        lines = _transformers_model(folder, build, is_adapter)
    libraries = ("diffusers", "lorakit", "peft", "torch", "transformers")
    imports = [f"import {name}" for name in libraries if any(f"{name}." in line for line in lines)]
    return "\n".join([*imports, "", *lines])


def _own_model(is_adapter: bool) -> list[str]:
    load = "load_adapter" if is_adapter else "load_weights"
    return ["model = build_model()  # Build it as the run did.", f"lorakit.{load}(model, {HERE})"]


def _transformers_model(folder: Path, build: BaseBuild, is_adapter: bool) -> list[str]:
    base, config = build.base, model_text(build.base).config
    kind = f"transformers.{class_for(config, build.auto_class, base.model_class)}"
    changes = dict(base.config)
    trust = {"trust_remote_code": "True"} if base.trust_remote_code else {}
    attention = changes.pop("attn_implementation", None)
    options = trust | ({"attn_implementation": _literal(attention)} if attention else {})
    if not is_adapter:
        lines = [_call(f"model = {kind}.from_pretrained", HERE, **options)]
    else:
        changes.pop("vocab_size", None)  # The embedding is resized once the base's rows are loaded.
        own = {name: getattr(config, name) for name in changes if hasattr(config, name)} | dict(build.config)
        of_text = {name: value for name, value in changes.items() if name not in own}
        of_text |= build.text_config
        lines = [f"config.{name} = {_literal(value)}" for name, value in own.items()]
        lines += [f"config.get_text_config().{name} = {_literal(value)}" for name, value in of_text.items()]
        if lines:
            lines.insert(0, _from_source("config = transformers.AutoConfig", build, **trust))
            options["config"] = "config"
        if build.has_new_head:
            options["ignore_mismatched_sizes"] = "True"
        if base.quantize:
            four_bits = {
                "bnb_4bit_quant_type": _literal(base.quantize),
                "bnb_4bit_compute_dtype": build.dtype,
            }
            lines.append(
                _call("four_bits = transformers.BitsAndBytesConfig", load_in_4bit="True", **four_bits)
            )
            options["quantization_config"] = "four_bits"
        lines.append(_from_source(f"base = {kind}", build, dtype=build.dtype, **options))
        if base.grows_vocabulary:
            lines.append(f"base.resize_token_embeddings({config.get_text_config().vocab_size})")
        if (folder / "generation_config.json").exists():
            lines.append(f"base.generation_config = transformers.GenerationConfig.from_pretrained({HERE})")
        lines += _with_adapter(build)
    if any((folder / name).exists() for name in PROCESSOR_FILES):
        lines.append(_call("processor = transformers.AutoProcessor.from_pretrained", HERE, **trust))
    elif (folder / "tokenizer_config.json").exists():
        lines.append(_call("tokenizer = transformers.AutoTokenizer.from_pretrained", HERE, **trust))
    elif has_tokenizer(base):
        lines.append(_from_source("tokenizer = transformers.AutoTokenizer", build, **trust))
    return lines


def _diffusers_model(build: BaseBuild, is_adapter: bool) -> list[str]:
    kind = f"diffusers.{model_text(build.base).config.diffusers['_class_name']}"
    if not is_adapter:
        return [f"model = {kind}.from_pretrained({HERE})"]
    changes = {name: _literal(value) for name, value in build.base.config.items()}
    return [_from_source(f"base = {kind}", build, **changes), *_with_adapter(build)]


def _pipeline(build: BaseBuild, is_adapter: bool) -> list[str]:
    parts, lines, given = PipelineParts(build.base), [], {}
    if not is_adapter:
        lines = [f"pipeline = diffusers.DiffusionPipeline.from_pretrained({HERE})"]
        return [*lines, f"model = pipeline.{parts.denoiser}"]
    if changes := {name: _literal(value) for name, value in build.base.config.items()}:
        if ModelFiles(build.base).find(f"{parts.denoiser}/config.json"):
            changes = {"subfolder": _literal(parts.denoiser)} | changes
        kind = model_text(build.base).config.diffusers["_class_name"]
        lines, given = [_from_source(f"base = diffusers.{kind}", build, **changes)], {parts.denoiser: "base"}
    lines.append(_from_source("pipeline = diffusers.DiffusionPipeline", build, **given))
    denoiser = f"pipeline.{parts.denoiser}"
    if loads_lora(parts.index["_class_name"]):
        lines.append(f"pipeline.load_lora_weights({HERE})")
    else:
        lines.append(f"{denoiser} = peft.PeftModel.from_pretrained({denoiser}, {HERE}).merge_and_unload()")
    return [*lines, f"model = {denoiser}"]


def _with_adapter(build: BaseBuild) -> list[str]:
    other = ['lorakit.load_weights(base, "path/to/the/weights")  # The run had weights of its own.']
    return [*other * build.has_other_weights, f"model = peft.PeftModel.from_pretrained(base, {HERE})"]


def _from_source(start: str, build: BaseBuild, /, **options: str) -> str:
    source = {name: _literal(value) for name, value in build.source.items()}
    return _call(f"{start}.from_pretrained", source.pop("name"), **source | options)


def _call(start: str, /, *arguments: str, **options: str) -> str:
    listed = [*arguments, *(f"{name}={value}" for name, value in options.items())]
    line = f"{start}({', '.join(listed)})"
    if len(line) <= _LINE_LENGTH:
        return line
    return "\n".join([f"{start}(", *(f"    {each}," for each in listed), ")"])


def _literal(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else repr(value)
