"""The README.md of an export: how to load it, where it came from, its settings and its results.

Cards get shared, so a card names no local path, and quotes nothing from the training data but a classifier's
labels.
"""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any

from lorakit.files import StrPath, replacing
from lorakit.formats.loading_code import loads_lora

_MARK = "<!-- lorakit writes this file anew at each export, until this line is removed. -->"
_SETTINGS = (
    "lora.rank lora.alpha lora.targets lora.dora lora.rslora lora.experts lora.also_train model.quantize "
    "model.add_tokens batch_size lr schedule warmup optimizer weight_decay seed data.max_length"
)
_LINEAGE = "## Lineage"
#: A folder in the hub's cache, or one inside it.
_SNAPSHOT = re.compile(r".*/models--([^/]+)/snapshots/[^/]+(?:/(.+))?")


def write_model_card(
    folder: Path,
    info: Mapping[str, Any],
    settings: Mapping[str, Any],
    results: Mapping[str, Any],
    code: str,
    *,
    is_adapter: bool,
    notes: Sequence[str] = (),
) -> None:
    """A README.md that the user wrote stays as it is."""
    file = folder / "README.md"
    if file.exists() and not is_generated_card(file):
        return
    header, source = {}, base_source(info)
    if "revision" in source:
        header = {
            "base_model": source["name"],
            "base_model_relation": "adapter" if is_adapter else "finetune",
        }
    pipeline = info["task"].get("pipeline")
    if pipeline and (loads_lora(pipeline) or not is_adapter):
        header["library_name"] = "diffusers"
    elif is_adapter:
        header["library_name"] = "peft"
    base = source["name"].removeprefix("path/to/")
    facts: dict[str, Any] = {"base": base, "revision": source.get("revision")}
    facts |= {"task": info["task"]["kind"], "examples": info["data"]["counts"]["train"]["examples"]}
    facts |= {name: settings.get(name) for name in _SETTINGS.split()}
    # Text among these options may be a system prompt, or describe the user's tools.
    options = (info["task"].get("template_options") or {}).items()
    facts["template_options"] = {
        name: v if isinstance(v, int | float) else "not shown" for name, v in options
    }
    sections = [
        [
            "---",
            *(f"{name}: {json.dumps(value)}" for name, value in header.items()),
            "tags: [lorakit]",
            "---",
        ],
        [_MARK],
        [f"# {'A LoRA adapter' if is_adapter else 'A model'} trained with lorakit"],
        ["```python", code, "```"],
        *([note] for note in notes),
        [_LINEAGE],
        [f"- {entry}" for entry in _lineage(info, base, results.get("step", 0))],
        ["## Settings and results"],
        _table("setting", facts),
        _table("result", results),
    ]
    with replacing(file) as draft:
        draft.write_text("\n\n".join(map("\n".join, sections)) + "\n", encoding="utf-8")


def is_generated_card(file: Path) -> bool:
    return file.is_file() and _MARK.encode() in file.read_bytes()


def base_source(info: Mapping[str, Any]) -> dict[str, str]:
    """The `name` of a run's base, and its `revision` and `subfolder` if it is on the hub.

    A local folder is named by a placeholder, unless it lies in the hub's cache.
    """
    model = info["experiment"]["model"]
    name, subfolder = (model, None) if isinstance(model, str) else (model["name"], model.get("subfolder"))
    if name.startswith("<function"):
        return {"name": "a model of your own"}
    if PurePath(name).is_absolute():
        if not (info.get("model_revision") and (cached := _SNAPSHOT.fullmatch(name))):
            return {"name": f"path/to/{PurePath(name).name}"}
        name, subfolder = cached[1].replace("--", "/"), cached[2]
    source = {"name": name, "revision": info.get("model_revision"), "subfolder": subfolder}
    return {key: value for key, value in source.items() if value}


def lineage_in(folder: StrPath | None) -> list[str]:
    """The lineage in a folder's card, if lorakit exported that folder."""
    if not folder or not is_generated_card(card := Path(folder, "README.md").expanduser()):
        return []
    section = card.read_text("utf-8", "replace").partition(_LINEAGE)[2].partition("\n## ")[0]
    return re.findall(r"^- (.*?)\s*$", section, re.MULTILINE)


def _lineage(info: Mapping[str, Any], base: str, step: int) -> list[str]:
    """The base, and then each run that led from it to these weights."""
    run, revision = f"Run {info['id'][:8]}" if "id" in info else "A run", info.get("model_revision")
    inherited = info.get("lineage", {})
    # A resume may have read a card that this same run exported.
    earlier = [
        entry for entry in inherited.get("adapter") or inherited.get("base", ()) if not entry.startswith(run)
    ]
    entries = earlier or [f"The base is {_cell(base)}{f', at the commit {revision}' if revision else ''}."]
    if (adapter := info["experiment"].get("adapter")) and not inherited.get("adapter"):
        digests = info.get("made_from", {}).get("adapter", {})
        digest = next(
            (f", whose SHA-256 begins {v[:12]}" for name, v in digests.items() if "model" in name), ""
        )
        entries = [*entries, f"Training began from the adapter {_cell(PurePath(adapter).name)}{digest}."]
    what = "all its weights" if info["experiment"]["lora"] is None else "a LoRA adapter"
    return [
        *entries,
        f"{run} trained {what} up to step {step} with lorakit {info['versions']['lorakit']}, on data whose "
        f"digest begins {info['data']['fingerprint'][:12]}.",
    ]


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
