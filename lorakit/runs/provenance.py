"""What a run was made from beside its settings, and what has changed in that since."""

import json
from collections.abc import Iterable, Iterator, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any, Literal, NamedTuple

from lorakit.files import StrPath, known_sha256
from lorakit.runs.code_digest import code_digests
from lorakit.tasks.task import Prepared
from lorakit.tasks.tokenizer import model_text
from lorakit.train.build import weight_source
from lorakit.train.experiment import Experiment
from lorakit.train.settings import differences, function_name
from lorakit.weights.pretrained import Pretrained
from lorakit.weights.sources import weight_files

_TOKENIZER_FILES = ("*token*", "chat_template*", "vocab*", "merges*", "*.model")
_WITHOUT_EFFECT = ("transformers_version", "_name_or_path", "dtype", "torch_dtype", "use_cache")


class Change(NamedTuple):
    #: "config" is the base's. "start" is where its weights and a starting adapter came from.
    kind: Literal["config", "start", "tokenizer", "code", "optimizer"]
    text: str


def provenance(experiment: Experiment) -> dict[str, Any]:
    """The "made_from" entry of run.json. The ranks add a digest of the frozen weights to each checkpoint."""
    functions = {
        name: getattr(experiment, name) for name in ("model", "loss", "metrics", "optimizer", "grade")
    }
    functions["collate"] = getattr(experiment.data, "collate", None)
    pretrained = experiment.pretrained
    return {
        "code": {
            name: {"name": _name(value), "digests": code_digests(value)}
            for name, value in functions.items()
            if callable(value) or isinstance(value, Mapping)
        },
        "config": _config(pretrained) if pretrained else {},
        "tokenizer": _hashes(pretrained.tokenizer or pretrained.name, _TOKENIZER_FILES) if pretrained else {},
        "weights": _weights(weight_source(experiment)),
        "adapter": _hashes(experiment.adapter, ["adapter_*"]) if experiment.adapter else {},
    }


def changes_since(info: Mapping[str, Any], now: Mapping[str, Any]) -> list[Change]:
    """How a `provenance` differs from that in a run's `info`. The earliest runs have none to compare with."""
    before = info.get("made_from")
    if before is None:
        return []
    changes = list(_code_changes(before["code"], now["code"]))
    # Another release of transformers may spell the same config otherwise, so then it is only worth a word.
    is_comparable = info["versions"]["transformers"] == metadata.version("transformers")
    for name, (was, value) in differences(before["config"], now["config"]).items():
        if not name.endswith(_WITHOUT_EFFECT) and (is_comparable or None not in (was, value)):
            text = f"the base's {name} was {was!r:.60} and is now {value!r:.60}"
            changes.append(Change("config" if is_comparable else "code", text))
    if before["tokenizer"] and now["tokenizer"] and before["tokenizer"] != now["tokenizer"]:
        changes.append(Change("tokenizer", "the tokenizer's files have changed"))
    if before["weights"] != now["weights"]:
        changes.append(Change("start", "the base's weights were written anew, or come from elsewhere"))
    if before["adapter"] != now["adapter"]:
        changes.append(Change("start", "the starting adapter has changed"))
    return changes


def data_record(prepared: Prepared) -> dict[str, Any]:
    """The "data" entry of run.json. The earliest runs have only "fingerprint", of a sample of rows."""
    return {
        "fingerprint": prepared.sampled_fingerprint,
        "all_rows": prepared.fingerprint,
        "held_out": prepared.eval_fingerprint,
        "counts": prepared.counts,
    }


def is_same_training_data(before: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
    key = "all_rows" if "all_rows" in before else "fingerprint"
    return before[key] == now[key]


def is_same_held_out_data(before: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
    return before.get("held_out", now["held_out"]) == now["held_out"]


def _code_changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> Iterator[Change]:
    for setting in dict.fromkeys([*before, *now]):
        was, value = (side.get(setting, {"name": "lorakit's own", "digests": {}}) for side in (before, now))
        edited = [name for name, digest in value["digests"].items() if was["digests"].get(name) != digest]
        if was["name"] != value["name"]:
            text = f"{setting} was {was['name']} and is now {value['name']}"
        elif "" in edited:
            text = f"{setting} was edited"
        elif edited:
            text = f"{setting} reads {', '.join(edited)}, which changed"
        else:
            continue
        yield Change("optimizer" if setting == "optimizer" else "code", text)


def _name(value: Any) -> str:
    return ", ".join(value) if isinstance(value, Mapping) else function_name(value).partition(" #")[0]


def _config(pretrained: Pretrained) -> dict[str, Any]:
    config = model_text(pretrained).config
    return json.loads(config.to_json_string()) if hasattr(config, "to_json_string") else {}


def _weights(source: Any) -> Any:
    """Hashing a base's files would take long, so they count by their sizes and times, or their hub commit."""
    if not isinstance(source, str | Pretrained):
        return code_digests(source)[""] if isinstance(source, Mapping) else None
    files = weight_files(source)
    if files[0].parent.parent.name == "snapshots":
        return files[0].parent.name
    return {file.name: [file.stat().st_size, file.stat().st_mtime_ns] for file in files}


def _hashes(folder: StrPath, patterns: Iterable[str]) -> dict[str, str]:
    files = (file for pattern in patterns for file in Path(folder).expanduser().glob(pattern))
    return {file.name: known_sha256(file) for file in files if file.is_file()}
