"""From an experiment to a model: build on meta, adapt, parallelize, stream in.

`train`, `verify` and `plan` all build here, and `plan` stops once the model is adapted.

The adapters that an experiment asks for on its model, and what the user should know about them.

An experiment's base: what is held in 4 bits, what its checkpoint may lack, and what the user is told.
"""

import copy
import warnings
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lorakit.engine.experiment import Experiment
from lorakit.engine.objective import Task
from lorakit.errors import ConfigError, some
from lorakit.formats.peft_files import described_lora, load_adapter
from lorakit.formats.peft_format import AdapterFormat
from lorakit.lora.config import AdapterPlan, matches
from lorakit.lora.experts import fused_experts
from lorakit.lora.inject import inject, injection
from lorakit.models.account import LoadAccount, LoadReport, LoadTerms
from lorakit.models.meta import empty_model, init_weights
from lorakit.models.pretrained import (
    Pretrained,
    class_for,
    explaining,
    forget_quantisation,
    from_config,
    is_four_bit,
    is_multimodal,
    require_readable,
    stored_quantisation,
)
from lorakit.models.quantize import dense_notes, quantize_as_stored, quantize_what_fits
from lorakit.models.sources import generation_config, open_source
from lorakit.models.stored import StoredFourBit
from lorakit.models.streaming import stream, untie_what_differs
from lorakit.models.tokenizer import model_text
from lorakit.parallel import process
from lorakit.parallel.layer_weights import packed_weights
from lorakit.parallel.materialize import assign
from lorakit.parallel.model_tensors import bare_path, frozen
from lorakit.parallel.parallelize import parallelize
from lorakit.parallel.precision import resolve_precision, set_precision
from lorakit.parallel.randomness import seed_everything
from lorakit.tasks.text.base import TextTask
from lorakit.tasks.text.generating import GeneratingTask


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


#: Rows that pretraining never aimed at have all had the same updates, so they point the same way.
_SAME_DIRECTION = 0.999


def adapter_plan(
    experiment: Experiment, task: Task, model: Any, made_for: AdapterFormat | None
) -> AdapterPlan:
    """Its `lora` or its starting adapter's, with the task's new head and the added tokens' rows."""
    assert experiment.lora is not None
    plan = AdapterPlan.of(experiment.lora)
    if experiment.adapter:
        stored = described_lora(model, Path(experiment.adapter).expanduser())
        plan = stored if experiment.takes_lora_from_adapter else replace(plan, token_rows=stored.token_rows)
    if made_for is not None and experiment.pretrained and plan.targets == "all-linear":
        # Which layers that means can differ between releases, and a run keeps those that it trained.
        layers = [name.removesuffix(".lora_A") for name in made_for.keys if name.endswith(".lora_A")]
        if set(layers) <= {path for path, _ in model.named_modules()}:
            plan = replace(plan, targets=layers, whole_names=True)
    plan = replace(plan, also_train=(*plan.also_train, *new_modules(experiment, task, model)))
    if isinstance(task, TextTask) and is_multimodal(model.config):  # Text never reaches its towers.
        decoder = _path_of(model, model.get_decoder())
        plan = replace(plan, within=decoder and f"{decoder}.")
    if (pretrained := experiment.pretrained) and pretrained.add_tokens:
        ids = pretrained.added_token_ids(model_text(pretrained).tokenizer)
        plan = replace(plan, token_rows={**plan.token_rows, **_rows_for(model, plan, ids)})
    return plan


def _rows_for(model: Any, plan: AdapterPlan, ids: list[int]) -> dict[str, list[int]]:
    """A layer that trains whole has those rows already. A tied head follows its embedding."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    is_apart = head is not None and head.weight is not embedding.weight
    layers = [embedding] if head is None else [embedding, head]
    modules = model.named_modules()
    whole = {
        inner for path, m in modules if matches(bare_path(path), plan.also_train) for inner in m.modules()
    }
    if whole.issuperset(layers):
        return {}
    if is_apart and getattr(model.config, "tie_word_embeddings", False):
        raise ConfigError(
            "this model's config ties its head to its embedding while its weights keep them apart, so PEFT "
            "would tie the added tokens' rows. Name both layers in LoRA(also_train=), or drop add_tokens."
        )
    chosen = [layer for layer in layers if layer not in whole] if is_apart else [embedding]
    return {_path_of(model, layer): ids for layer in chosen}


def adapter_notes(experiment: Experiment, task: Task, model: nn.Module) -> list[str]:
    """What can't be learnt with these adapters."""
    if experiment.lora is None:
        return []
    notes = []
    owners = [name.rpartition(".")[0] for name in fused_experts(model)]
    trains = (any(p.requires_grad for p in model.get_submodule(path).parameters()) for path in owners)
    if owners and not any(trains):
        notes.append(
            "This model's experts aren't adapted: they are fused tensors, not linear layers. "
            "LoRA(experts=True) adapts them too."
        )
    if tokens := _untrained_tokens(experiment, task, model):
        notes.append(
            f"The data teaches {some(tokens)}, but the base's head has an untrained row there, the same as "
            "other tokens', and it is frozen. So no adapter can learn to write it. Train that row with "
            f"lk.Pretrained(..., add_tokens={tokens!r})."
        )
    return notes


def _untrained_tokens(experiment: Experiment, task: Any, model: Any) -> list[str]:
    """The special tokens that carry loss, and whose frozen rows the head can't tell from another's."""
    source = weight_source(experiment)
    if not getattr(task, "trained_tokens", None) or not isinstance(source, str | Pretrained | Mapping):
        return []
    head = model.get_output_embeddings()
    if head is None or head.weight.requires_grad or hasattr(head, "lora_A"):
        return []
    tokens = sorted(set(task.trained_tokens) - set(vars(head).get("lora_token_ids", ())))
    account = LoadAccount(model, load_terms(experiment, task, model))
    matched = account.match(open_source(source))  # type: ignore[arg-type]
    stored = next((value for name, value in matched if account.targets[name] is head.weight), None)
    if stored is None or not tokens or len(stored.shape) != 2:
        return []
    weight = stored[...]
    rows = _directions(weight[tokens])
    alike: Any = sum((_directions(piece) @ rows.T > _SAME_DIRECTION).sum(0) for piece in weight.split(4096))
    untrained = [token for token, count in zip(tokens, alike, strict=True) if count > 1]
    return task.text.tokenizer.convert_ids_to_tokens(untrained)


def _directions(rows: Tensor) -> Tensor:
    """Unit vectors. Rows of zeros all get the same one."""
    return torch.nn.functional.normalize(rows.float() + 1e-10, dim=1, eps=1e-30)


def _path_of(model: nn.Module, layer: nn.Module) -> str:
    return next(path for path, module in model.named_modules() if module is layer)


def precision_of(experiment: Experiment) -> str:
    return resolve_precision(experiment.precision, pretrained=experiment.pretrained is not None)


def adapted_model(
    experiment: Experiment, task: Task, *, shapes_only: bool = False, made_for: AdapterFormat | None = None
) -> nn.Module:
    """The model with its adapters. One that has weights to stream is on meta.

    With `shapes_only` all of it is on meta, and no weights are looked for. `made_for` is the format of a
    checkpoint that is to be loaded into it.
    """
    model = _bare_model(experiment, task, shapes_only)
    source = weight_source(experiment)
    if isinstance(source, str | Pretrained | Mapping) and not shapes_only:
        untie_what_differs(model, open_source(source))  # type: ignore[arg-type]
    if experiment.lora is not None:
        inject(model, adapter_plan(experiment, task, model, made_for))
    quantize_base(experiment, model, shapes_only=shapes_only)
    return model


def build_model(
    experiment: Experiment,
    task: Task,
    *,
    parallel: bool = True,
    untrained: bool = False,
    base: dict[str, Tensor] | None = None,
    made_for: AdapterFormat | None = None,
    after_each: Callable[[Tensor], None] | None = None,
) -> nn.Module:
    """The model before its first step. `base` has this rank's parts of frozen weights that are at hand.

    `untrained` leaves out the values of a starting adapter. `after_each` gets each tensor once it is loaded.
    """
    model = adapted_model(experiment, task, made_for=made_for)
    if parallel:
        parallelize(model, experiment.layout, precision=precision_of(experiment))
    else:
        set_precision(model.to(process.device()) if _is_real(model) else model, precision_of(experiment))
        # On the ranks, the task alone decides how to generate.
        if experiment.pretrained and hasattr(model, "generation_config"):
            model.generation_config = generation_config(experiment.pretrained) or model.generation_config
            if isinstance(task, GeneratingTask):
                task.add_stops(model.generation_config)
    source = weight_source(experiment)
    if source is None:
        init_weights(model, seed=experiment.seed)
    else:
        parameters = frozen(model)
        reused = base.keys() & parameters.keys() if base else set()
        while base:  # Emptied, so that a part which FSDP2 pads or pins anew isn't held twice.
            name = next(iter(base))
            if name in reused:
                assign(model, parameters[name], base[name], copy=False)
            del base[name]
        terms = replace(load_terms(experiment, task, model), filled=reused)
        report = stream(model, source, terms, seed=experiment.seed, after_each=after_each)
        if experiment.pretrained is None and process.rank() == 0:  # A pretrained model's come from preflight.
            for note in load_notes(experiment, task, model, report):
                warnings.warn(note, stacklevel=2)
    if experiment.adapter and not untrained:
        load_adapter(model, experiment.adapter)
    return model


def _is_real(model: nn.Module) -> bool:
    return not any(parameter.is_meta for parameter in model.parameters())


def _bare_model(experiment: Experiment, task: Task, shapes_only: bool) -> nn.Module:
    if pretrained := experiment.pretrained:
        config = copy.deepcopy(model_text(pretrained).config)
        task.configure(config)
        if not shapes_only and experiment.weights is None:
            require_readable(config, pretrained.name)
        forget_quantisation(config)
        class_name = class_for(config, task.auto_class, pretrained.model_class)
        on_meta = torch.device("meta") if shapes_only else empty_model()
        with on_meta, explaining(f"the model {pretrained.name!r}"):
            return from_config(config, class_name, trust_remote_code=pretrained.trust_remote_code)
    function: Any = experiment.model
    seed_everything(experiment.seed)
    with empty_model() if shapes_only or experiment.weights is not None else nullcontext():
        model = function()
    if not isinstance(model, nn.Module):
        raise ConfigError(f"the model function must return an nn.Module, but returned {model!r:.80}.")
    if not shapes_only:
        return model
    if not all(parameter.is_meta for parameter in model.parameters()):
        raise ConfigError("the model function returned a model that existed before. Build a new one in it.")
    return model.to("meta")
