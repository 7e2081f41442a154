"""All that is needed only to open what earlier releases stored in format 1.

Four kinds of run differ from today's.
A run with no `made_from` in its run.json records less than later ones.
A run whose `made_from` has no `version` adapted experts only if it says so.
A run with no `digest_version` has digests of its data that were computed in another way.
A run whose `data_version` is 1, or absent, read and split its rows by other rules.
"""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from lorakit.formats.peft_format import PREFIX, AdapterFormat
from lorakit.models.pretrained import class_for, is_multimodal, saved_class
from lorakit.models.tokenizer import model_text
from lorakit.parallel import process
from lorakit.storage.digests import data_digest, stable_sample
from lorakit.storage.settings import flattened, leaves_lora_to_adapter

_NORM_STATISTICS = (".running_mean", ".running_var", ".num_batches_tracked")


def is_same_base(stored: str, digest: str) -> bool:
    """A checkpoint may have only the first half of `base_digest`."""
    return digest.startswith(stored)


def with_norm_statistics(
    checkpoint: Any, form: AdapterFormat, tensors: dict[str, Tensor]
) -> tuple[AdapterFormat, dict[str, Tensor]]:
    """Version 1 of an adapter left out the statistics of batch norms, which its checkpoint has."""
    if form.version != 1:
        return form, tensors
    moved = {
        name: each for name, each in checkpoint.tensors("buffers").items() if name.endswith(_NORM_STATISTICS)
    }
    return replace(form, keys={name: PREFIX + name for name in moved} | form.keys), moved | tensors


def takes_lora_from_adapter(info: Mapping[str, Any]) -> bool:
    """A run that doesn't say took its adapter's settings whenever its own were the default."""
    return info.get("lora_from_adapter", leaves_lora_to_adapter(info["experiment"]))


def trained_settings(info: Mapping[str, Any], now: Mapping[str, Any]) -> Mapping[str, Any]:
    """Such a run didn't record its adapter's settings either, so those count as unchanged."""
    if "lora_from_adapter" not in info and takes_lora_from_adapter(info):
        return {**info["experiment"], "lora": now["lora"]}
    if (now["lora"] or {}).get("experts") is False and left_out_experts(info):
        return {**info["experiment"], "lora": info["experiment"]["lora"] | {"experts": False}}
    return info["experiment"]


def left_out_experts(info: Mapping[str, Any]) -> bool:
    default = None if "version" in info.get("made_from", {}) else False
    lora = info.get("experiment", {}).get("lora")
    return bool(lora) and lora.get("experts", default) is False


def trained_class(info: Mapping[str, Any], pretrained: Any) -> str | None:
    """The class that a run built, where a new run would build another.

    A run with no `made_from` built only the language model of a multimodal checkpoint. A run with its own
    loss may have built a model without the checkpoint's head.
    """
    is_causal = "made_from" not in info and info["task"]["kind"] in ("text", "instruction", "chat")
    if is_causal and is_multimodal(model_text(pretrained).config):
        return "AutoModelForCausalLM"
    chosen = flattened(info["experiment"]).get("model.model_class")
    if chosen or info["task"]["kind"] != "own":
        return chosen
    config = model_text(pretrained).config
    if hasattr(config, "diffusers"):
        return None
    trained = class_for(config, info["task"]["auto_class"])
    return None if trained == class_for(config, saved_class(config)) else trained


def earlier_task(info: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """The stored task of a run with data version 1, which keeps that version when it is resumed.

    Such a run trained on every file of its source, and split its rows by position alone. Its task says how
    it read them: it cut long documents, and took its labels as they were spelt.
    """
    return info.get("task") if info.get("data_version", 1) == 1 else None


def may_have_same_rows(info: Mapping[str, Any], counts: Mapping[str, Mapping[str, int]]) -> bool:
    """A run with no `made_from` may have got other tokens from the same rows, so only their number tells."""
    rows = [[side["rows"] for side in each.values()] for each in (info["data"]["counts"], counts)]
    return "made_from" not in info and rows[0] == rows[1]


def training_digest(info: Mapping[str, Any], examples: Any, today: str) -> str:
    """The run's digest of its training data. It is `today`'s if the run was made from these examples."""
    stored, seed = info["data"], info["experiment"]["seed"]
    if "digest_version" in stored:
        return stored["fingerprint"]
    if hasattr(examples, "store"):
        as_stored = _token_digest(examples, info["task"].get("labels", []))
    elif "all_rows" in stored:
        as_stored = today
    else:
        with process.using_device("cpu"):
            sample = stable_sample(examples, np.arange(len(examples)), seed)
        as_stored = hashlib.sha256(repr((len(examples), sample)).encode()).hexdigest()
    digest = stored.get("all_rows", stored["fingerprint"])
    return today if as_stored == digest else digest


def knows_held_out_data(info: Mapping[str, Any]) -> bool:
    return "held_out" in info["data"]


def held_out_digest(info: Mapping[str, Any], examples: Any, today: str | None) -> str | None:
    """Like `training_digest`, for the held-out data. With no stored digest, it counts as unchanged."""
    stored = info["data"]
    if not knows_held_out_data(info):
        return today
    if "digest_version" not in stored and hasattr(examples, "store"):
        pairs = (_as_two_arrays(examples[index]) for index in range(len(examples)))
        wide = [
            {"input_ids": ids.astype(np.int64), "labels": labels.astype(np.int64)} for ids, labels in pairs
        ]
        if data_digest(wide, seed=0).digest == stored["held_out"]:
            return today
    return stored["held_out"]


def _token_digest(examples: Any, label_names: list[Any]) -> str:
    """A digest of every example of the source, and of which ones train."""
    digest, everything = hashlib.sha256(), range(len(examples.store))
    for ids, labels in (_as_two_arrays(examples.store[index]) for index in everything):
        digest.update(ids.tobytes() + labels.tobytes() + b"%d,%d;" % (len(ids), len(labels)))
    identity = json.dumps([digest.hexdigest(), list(map(str, label_names))]).encode()
    return hashlib.sha256(identity + np.isin(everything, examples.indices).tobytes()).hexdigest()


def _as_two_arrays(example: Mapping[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """An example was two arrays of int32: a score as its bits, and a pair's sides joined by a separator."""
    if "input_ids" in example:
        return example["input_ids"], example["labels"].view(np.int32)
    ids, labels = (
        np.concatenate([example[f"chosen_{name}"], [separator], example[f"rejected_{name}"]], dtype=np.int32)
        for name, separator in (("input_ids", -1), ("labels", -100))
    )
    return ids, labels
