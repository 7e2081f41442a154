"""The README.md of an export: its base, its settings and its results."""

import json
import os
import re
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

from lorakit.files import replacing

_MARK = "<!-- lorakit writes this file anew at each export, until this line is removed. -->"
_SETTINGS = (
    "lora.rank lora.alpha lora.targets lora.dora lora.rslora lora.experts lora.also_train model.quantize "
    "model.add_tokens batch_size lr schedule warmup optimizer weight_decay seed data.max_length"
)


def write_model_card(
    folder: Path,
    info: Mapping[str, Any],
    settings: Mapping[str, Any],
    results: Mapping[str, Any],
    *,
    is_adapter: bool,
) -> None:
    """A README.md that the user wrote stays as it is. Local paths are left out, since cards get shared."""
    file = folder / "README.md"
    if file.exists() and _MARK.encode() not in file.read_bytes():
        return
    base = settings.get("model") or settings["model.name"]
    header = {"base_model": base} if info.get("model_revision") else {}
    pipeline = info["task"].get("pipeline")
    if pipeline and (loads_lora(pipeline) or not is_adapter):
        header["library_name"] = "diffusers"
    elif is_adapter:
        header["library_name"] = "peft"
    facts = {
        "base": os.path.basename(base) if os.path.isabs(base) else base,
        "revision": info.get("model_revision"),
    }
    facts |= {"task": info["task"]["kind"], "examples": info["data"]["counts"]["train"]["examples"]}
    facts |= {name: settings.get(name) for name in _SETTINGS.split()}
    facts |= {"template_options": info["task"].get("template_options")}
    lines = [
        "---",
        *(f"{name}: {json.dumps(value)}" for name, value in header.items()),
        "tags: [lorakit]",
        "---",
    ]
    lines += [_MARK, "", f"# {'A LoRA adapter' if is_adapter else 'A model'} trained with lorakit", ""]
    if pipeline:
        lines += ["```python", *_loading_code(pipeline, facts["base"], is_adapter), "```", ""]
    lines += [*_table("setting", facts), "", *_table("result", results)]
    with replacing(file) as draft:
        draft.write_text("\n".join(lines) + "\n", encoding="utf-8")


def loads_lora(pipeline: str | None) -> bool:
    """Whether this is the name of a diffusers pipeline that has `load_lora_weights`."""
    return bool(pipeline) and hasattr(getattr(import_module("diffusers"), str(pipeline)), "load_lora_weights")


def _loading_code(pipeline: str, base: str, is_adapter: bool) -> list[str]:
    imports, here = ["from diffusers import DiffusionPipeline"], '"path/to/this/folder"'
    lines = [f"pipeline = DiffusionPipeline.from_pretrained({json.dumps(base) if is_adapter else here})"]
    if is_adapter and loads_lora(pipeline):
        lines.append(f"pipeline.load_lora_weights({here})")
    elif is_adapter:
        imports.append("from peft import PeftModel")
        lines.append(f"pipeline.unet = PeftModel.from_pretrained(pipeline.unet, {here}).merge_and_unload()")
    return [*imports, "", *lines]


def _table(title: str, entries: Mapping[str, Any]) -> list[str]:
    filled = {
        name: value for name, value in entries.items() if value is not False and value not in (None, [], {})
    }
    return [
        f"| {title} | value |",
        "| --- | --- |",
        *(f"| {_cell(k)} | {_cell(v)} |" for k, v in filled.items()),
    ]


def _cell(value: Any) -> str:
    text = f"{value:.4g}" if isinstance(value, float) else " ".join(str(value).split())
    return re.sub(r"[\\|<>\[\]*`&]", r"\\\g<0>", text)
