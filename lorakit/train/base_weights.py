"""An experiment's base: what is held in 4 bits, what its checkpoint may lack, and what the user is told."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from lorakit.errors import ConfigError, some
from lorakit.lora.inject import injection
from lorakit.parallel.layer_weights import packed_weights
from lorakit.tasks.task import Task
from lorakit.tasks.tokenizer import model_text
from lorakit.train.experiment import Experiment
from lorakit.weights.account import LoadReport, LoadTerms
from lorakit.weights.architecture import is_four_bit, stored_quantisation
from lorakit.weights.bitsandbytes_files import StoredFourBit
from lorakit.weights.pretrained import Pretrained
from lorakit.weights.quantize import dense_notes, quantize_as_stored, quantize_what_fits
from lorakit.weights.sources import open_source


def weight_source(experiment: Experiment) -> Any:
    return experiment.pretrained if experiment.weights is None else experiment.weights


def new_modules(experiment: Experiment, task: Task, model: nn.Module) -> list[str]:
    """What the base has no weights for: the task's head, and a pooler that masked pretraining left out."""
    head = task.new_head(model)
    poolers = [name for name, _ in model.named_modules() if name.endswith(".pooler")]
    if head and poolers and experiment.pretrained and experiment.weights is None:
        has_pooler = any("pooler." in str(name) for name in open_source(experiment.pretrained))
        return head if has_pooler else head + poolers
    return head


def quantize_base(experiment: Experiment, model: nn.Module, *, shapes_only: bool) -> None:
    """Hold in 4 bits what the checkpoint stores so, or else what `quantize=` asks for.

    With `shapes_only` no weights are looked for, and the config tells what is stored so.
    """
    pretrained, source = experiment.pretrained, weight_source(experiment)
    kind = pretrained.quantize if pretrained else None
    if experiment.lora is None:
        if kind:
            raise ConfigError(
                f"quantize={kind!r} is for a frozen base, and lora=None trains all of it. Drop one."
            )
        return
    if shapes_only:
        stored = stored_quantisation(model_text(pretrained).config) if pretrained else {}
        if is_four_bit(stored):
            kind = stored.get("bnb_4bit_quant_type", "fp4")
            quantize_what_fits(model, kind, stored.get("llm_int8_skip_modules") or ())
            return
    elif kinds := _stored_kinds(source):
        if kind and kinds != {kind}:
            raise ConfigError(
                f"the checkpoint is stored as {some(sorted(kinds))}, which quantize={kind!r} would round "
                "again. Leave quantize out."
            )
        quantize_as_stored(model, open_source(source))  # type: ignore[arg-type]
        return
    if kind:
        quantize_what_fits(model, kind)


def four_bit_notes(experiment: Experiment, model: nn.Module) -> list[str]:
    """What stays dense although the user asked for 4 bits, or the checkpoint has them."""
    is_stored = bool(_stored_kinds(weight_source(experiment)))
    if is_stored and experiment.lora is None:
        return [
            "The checkpoint is stored in 4 bits. With lora=None its values are held, and train, as floats."
        ]
    is_asked = experiment.pretrained is not None and experiment.pretrained.quantize is not None
    if (is_stored or is_asked) and not packed_weights(model):
        return [f"No layer of {type(model).__name__} is held in 4 bits.", *dense_notes(model)]
    return dense_notes(model) if is_stored or is_asked else []


def load_terms(experiment: Experiment, task: Task, model: Any) -> LoadTerms:
    """Only a head that trains whole may start anew, and only a vocabulary that was asked to may grow."""
    injected, pretrained = injection(model), experiment.pretrained
    whole = injected.whole if injected else [name for name, _ in model.named_children() if pretrained]
    heads = [*new_modules(experiment, task, model), *(name for name in whole if _may_be_head(model, name))]
    optional = {name for name in model.state_dict() if name.startswith(tuple(f"{head}." for head in heads))}
    vocabulary = None
    if _is_transformers(model) and (
        pretrained.grows_vocabulary if pretrained else injected and injected.whole
    ):
        vocabulary = getattr(model.config.get_text_config(), "vocab_size", None)
    advice = "A new head has to train whole: name it in LoRA(also_train=)."
    if pretrained:
        advice += " Otherwise name the checkpoint's own class in lk.Pretrained(..., model_class=)."
    else:
        advice += " Otherwise pass weights= a dict with the model's names."
    return LoadTerms(optional=optional, vocabulary=vocabulary, advice=advice)


def load_notes(experiment: Experiment, task: Task, model: Any, report: LoadReport) -> list[str]:
    """What a load leaves out on either side, other than the task's new head and the one that it replaces."""
    made = tuple(f"{name}." for name in new_modules(experiment, task, model))
    fresh = [name for name in report.missing if not name.startswith(made)]
    unused = report.unexpected
    if made and _is_transformers(model):
        prefix = f"{model.base_model_prefix}."
        if any(key.startswith(prefix) for key in report.source_names.values()):
            unused = [key for key in unused if key.startswith(prefix)]
    notes = []
    if fresh:
        notes.append(f"The checkpoint has nothing that fits {some(fresh)}, which start from new values.")
    if unused:
        notes.append(f"{type(model).__name__} has no place for the checkpoint's {some(unused)}.")
    return notes


def _stored_kinds(source: Any) -> set[str]:
    if not isinstance(source, str | Pretrained | Mapping):  # An iterator can be read only once.
        return set()
    tensors: Any = open_source(source)
    return {tensor.kind for tensor in tensors.values() if isinstance(tensor, StoredFourBit)}


def _may_be_head(model: Any, name: str) -> bool:
    """Of a transformers model, what lies outside the pretrained body and doesn't predict tokens."""
    if not _is_transformers(model):
        return injection(model) is not None
    module = model.get_submodule(name)
    in_body = module in model.base_model.modules() and not name.endswith("pooler")
    return not in_body and model.get_output_embeddings() not in module.modules()


def _is_transformers(model: nn.Module) -> bool:
    return hasattr(model, "base_model_prefix")
