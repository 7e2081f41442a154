"""What a run was made from, and what resuming, reopening and sweeping do when that has changed."""

import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from lorakit.files import names_files
from lorakit.formats.peft_format import read_lora
from lorakit.models.pretrained import Pretrained
from lorakit.models.processor import PROCESSOR_FILES
from lorakit.models.sources import weight_files
from lorakit.models.tokenizer import model_text
from lorakit.storage import migrations
from lorakit.storage.code_digest import code_digests, function_label, function_name
from lorakit.storage.digests import adapter_digests, data_digest, file_digests
from lorakit.storage.settings import IN_MEMORY, differences, is_placeholder, to_plain

if TYPE_CHECKING:
    from lorakit.engine.experiment import Experiment

Action = Literal["allow", "warn", "refuse"]
Use = Literal["resume", "reopen", "reopen base", "sweep"]
_USES = ("resume", "reopen", "reopen base", "sweep")

#: What each use does about a difference. A setting follows its own row, or its table's, or "other settings".
#: The ranks also compare the values of the base's weights, whenever they load a checkpoint.
POLICY: dict[str, tuple[str, ...]] = {
    subject: actions
    for subjects, actions in [
        # subjects                                           resume    reopen    its base  sweep
        ("lora, batch_size, seed, shuffle, optimizer",      ("refuse", "allow",  "allow",  "refuse")),
        ("model.config, model.add_tokens, model.quantize",  ("refuse", "allow",  "allow",  "refuse")),
        ("model.processor_options",                         ("refuse", "allow",  "allow",  "refuse")),
        ("lr, lr_scales, warmup, schedule, weight_decay",   ("warn",   "allow",  "allow",  "refuse")),
        ("max_grad_norm, ema, precision, lora.dropout",     ("warn",   "allow",  "allow",  "refuse")),
        ("timesteps, data.caption_dropout",                 ("warn",   "allow",  "allow",  "refuse")),
        ("beta, best, patience, optimizer code",            ("warn",   "allow",  "allow",  "refuse")),
        ("steps, epochs, data.train, metadata",             ("allow",  "allow",  "allow",  "allow")),
        ("layout, compile",                                 ("allow",  "allow",  "allow",  "allow")),
        ("eval_every, save_every, save_minutes, keep",      ("allow",  "allow",  "allow",  "allow")),
        ("other settings, lora.seed, unrecorded code",      ("allow",  "allow",  "allow",  "refuse")),
        ("base config",                                     ("refuse", "refuse", "refuse", "refuse")),
        ("code, config of another transformers",            ("warn",   "warn",   "warn",   "refuse")),
        ("tokenizer, processor",                            ("warn",   "warn",   "warn",   "refuse")),
        ("base files, starting adapter",                    ("allow",  "allow",  "warn",   "refuse")),
        ("reference adapter",                               ("refuse", "warn",   "warn",   "refuse")),
        ("training data",                                   ("refuse", "warn",   "warn",   "refuse")),
        ("held-out data",                                   ("warn",   "warn",   "warn",   "refuse")),
        ("held-out data that picks the best",               ("refuse", "warn",   "warn",   "refuse")),
    ]
    for subject in subjects.split(", ")
}  # fmt: skip

_TOKENIZER_FILES = ("*token*", "chat_template*", "vocab*", "merges*", "*.model")
_CONFIG_WITHOUT_EFFECT = ("transformers_version", "_name_or_path", "dtype", "torch_dtype", "use_cache")


class Difference(NamedTuple):
    #: A setting's dotted name, or another subject of `POLICY`.
    subject: str
    text: str

    def action(self, use: Use) -> str:
        subject = self.subject
        while subject not in POLICY:
            subject = subject.rpartition(".")[0] or "other settings"
        return POLICY[subject][_USES.index(use)]


def texts(found: list[Difference], use: Use, action: Action) -> list[str]:
    return [difference.text for difference in found if difference.action(use) == action]


@dataclass(frozen=True)
class RunIdentity:
    """An experiment's settings, with digests of its code, its base's files and, once given, its data."""

    settings: dict[str, Any]
    made_from: dict[str, Any]
    #: Whether the objective compares the model with its starting weights.
    needs_start_weights: bool = False
    train: Any = None
    held_out: Any = None
    #: The names of the classes that the examples' numbers stand for.
    labels: tuple[str, ...] = ()
    train_digest: str | None = None
    held_out_digest: str | None = None
    #: A clause for each thing in the training data that its digest doesn't cover.
    gaps: tuple[str, ...] = ()

    @classmethod
    def of(cls, experiment: "Experiment") -> "RunIdentity":
        """With `adapter=` and no `lora=`, the settings are those of that adapter."""
        if experiment.adapter and experiment.takes_lora_from_adapter:
            experiment = experiment.replace(lora=read_lora(Path(experiment.adapter).expanduser()))
        return cls(describe(experiment), _made_from(experiment))

    def with_data(self, task: Any, train: Any, held_out: Any) -> "RunIdentity":
        """The same identity with a task and its examples. Either side may be None."""
        seed = self.settings["seed"]
        digest, gaps = (None, []) if train is None else data_digest(train, seed)
        return replace(
            self,
            needs_start_weights=task.objective.needs_start_weights,
            train=train,
            held_out=held_out,
            labels=tuple(map(str, task.describe().get("labels", ()))),
            train_digest=digest,
            held_out_digest=None if held_out is None else data_digest(held_out, seed).digest,
            gaps=tuple(gaps),
        )

    def entries(self, counts: Mapping[str, Any]) -> dict[str, Any]:
        """Its part of run.json."""
        data = {"fingerprint": self.train_digest, "held_out": self.held_out_digest, "counts": counts}
        return {
            "experiment": self.settings,
            "made_from": self.made_from,
            "data": data | {"digest_version": 2},
        }

    def differences_from(self, info: Mapping[str, Any]) -> list[Difference]:
        """All that has changed since the run that `info`, its run.json, describes."""
        return [
            *self._in_settings(info),
            *self._in_code(info),
            *self._in_base(info),
            *self.data_differences_from(info),
        ]

    def _in_settings(self, info: Mapping[str, Any]) -> Iterator[Difference]:
        changed = differences(migrations.trained_settings(info, self.settings), self.settings)
        for name, (was, now) in sorted(changed.items()):
            if _without_digest(was) != _without_digest(now):  # `_in_code` finds a function that was edited.
                yield Difference(name, f"{name} was {was!r} and is now {now!r}")

    def _in_code(self, info: Mapping[str, Any]) -> Iterator[Difference]:
        now = self.made_from["code"]
        if "made_from" not in info:
            yield from (Difference("unrecorded code", f"{name} may have been edited") for name in now)
            return
        before, absent = info["made_from"]["code"], {"name": "lorakit's own", "digests": {}}
        for setting in dict.fromkeys([*before, *now]):
            was, value = before.get(setting, absent), now.get(setting, absent)
            kind = "with_private" if "with_private" in was.keys() & value.keys() else "digests"
            edited = [name for name, digest in value[kind].items() if was[kind].get(name) != digest]
            if was["name"] != value["name"]:
                text = f"{setting} was {was['name']} and is now {value['name']}"
            elif "" in edited:
                text = f"{setting} was edited"
            elif edited:
                text = f"{setting} reads {', '.join(edited)}, which changed"
            else:
                continue
            yield Difference("optimizer code" if setting == "optimizer" else "code", text)

    def _in_base(self, info: Mapping[str, Any]) -> Iterator[Difference]:
        now = self.made_from
        before = info.get("made_from", now)
        # Another release of transformers may spell the same config differently.
        is_comparable = info["versions"]["transformers"] == metadata.version("transformers")
        for name, (was, value) in differences(before["config"], now["config"]).items():
            if not name.endswith(_CONFIG_WITHOUT_EFFECT) and (is_comparable or None not in (was, value)):
                subject = "base config" if is_comparable else "config of another transformers"
                yield Difference(subject, f"the base's {name} was {was!r:.60} and is now {value!r:.60}")
        if before["tokenizer"] and now["tokenizer"] and before["tokenizer"] != now["tokenizer"]:
            yield Difference("tokenizer", "the tokenizer's files have changed")
        if before.get("processor") and now.get("processor") and before["processor"] != now["processor"]:
            yield Difference("processor", "the processor's files have changed")
        if before["weights"] != now["weights"]:
            yield Difference("base files", "the base's weights were written anew, or come from elsewhere")
        # Older runs have no digest of an adapter that is a single file, or a diffusers folder.
        is_unrecorded = not before["adapter"] and info["experiment"].get("adapter")
        is_changed = before["adapter"] != now["adapter"] and not (is_unrecorded and now["adapter"])
        if is_changed and self.needs_start_weights:
            yield Difference("reference adapter", "the starting adapter has changed, and it is the reference")
        elif is_changed:
            yield Difference("starting adapter", "the starting adapter has changed")

    def data_differences_from(self, info: Mapping[str, Any]) -> Iterator[Difference]:
        if self.train_digest is not None:
            is_same = migrations.training_digest(info, self.train, self.train_digest) == self.train_digest
            if not is_same or self.labels != tuple(map(str, info["task"].get("labels", ()))):
                yield Difference("training data", "the training data has changed")
        elif self.held_out is None:  # `with_data` wasn't called.
            return
        if migrations.held_out_digest(info, self.held_out, self.held_out_digest) != self.held_out_digest:
            text = "the held-out data has changed"
            if self.settings.get("best") or self.settings.get("patience"):
                yield Difference(
                    "held-out data that picks the best",
                    f"{text}, so best and patience can't compare evaluations",
                )
            else:
                yield Difference("held-out data", text)


def describe(experiment: "Experiment") -> dict[str, Any]:
    """The settings as JSON. What JSON can't hold is only named, in angle brackets."""

    def special(field: str, value: Any) -> str:
        if isinstance(value, str):
            path = os.path.expanduser(value)
            return os.path.abspath(path) if names_files(path) else value
        return f"<function {function_label(value)}>" if callable(value) else IN_MEMORY

    return to_plain(experiment, special)


def hub_revision(source: str | Pretrained) -> str | None:
    """The commit of a hub model, which names the folder that its files were downloaded to."""
    folders = weight_files(source)[0].absolute().parents[:3]  # A pipeline's denoiser is in a subfolder.
    return next((folder.name for folder in folders if folder.parent.name == "snapshots"), None)


def _made_from(experiment: "Experiment") -> dict[str, Any]:
    functions = {
        name: getattr(experiment, name) for name in ("model", "loss", "metrics", "optimizer", "grade")
    }
    functions["collate"] = getattr(experiment.data, "collate", None)
    code = {
        name: {
            "name": ", ".join(value) if isinstance(value, Mapping) else function_name(value),
            "digests": code_digests(value),
            "with_private": code_digests(value, private=True),
        }
        for name, value in functions.items()
        if callable(value) or isinstance(value, Mapping)
    }
    base = experiment.pretrained
    config = model_text(base).config if base else None
    processor = file_digests(base.name, PROCESSOR_FILES) if base else {}
    return ({"processor": processor} if processor else {}) | {
        "version": 2,
        "code": code,
        "config": json.loads(config.to_json_string()) if hasattr(config, "to_json_string") else {},  # type: ignore[union-attr]
        "tokenizer": file_digests(base.tokenizer or base.name, _TOKENIZER_FILES) if base else {},
        "weights": _weights_stamp(experiment.weight_source),
        "adapter": adapter_digests(experiment.adapter) if experiment.adapter else {},
    }


def _weights_stamp(source: Any) -> Any:
    """Hashing a base's files would take long, so they count by their hub commit, or their sizes and times."""
    if not isinstance(source, str | Pretrained):
        return code_digests(source)[""] if isinstance(source, Mapping) else None
    stamps = {file.name: [file.stat().st_size, file.stat().st_mtime_ns] for file in weight_files(source)}
    return hub_revision(source) or stamps


def _without_digest(setting: Any) -> Any:
    return setting.partition(" #")[0].rstrip(">") if is_placeholder(setting) else setting
