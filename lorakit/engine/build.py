"""From an experiment to a model. Training, evaluation, exports and plans all build here."""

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
from lorakit.engine.objective import ModelSpec
from lorakit.errors import ConfigError, some
from lorakit.formats.peft_files import described_lora, load_adapter
from lorakit.formats.peft_format import AdapterFormat
from lorakit.lora.config import AdapterPlan, matches
from lorakit.lora.inject import add_adapters, injection
from lorakit.models.loading import LoadOptions, LoadReport, stream, untie_differing_weights
from lorakit.models.meta import empty_model, init_weights
from lorakit.models.pretrained import (
    ModelFiles,
    Pretrained,
    class_for,
    drop_quantisation_config,
    explain_load_errors,
    from_config,
    generation_config,
    is_four_bit,
    is_multimodal,
    require_supported_quantisation,
    stored_quantisation,
)
from lorakit.models.quantize import quantize_as_stored, quantize_supported
from lorakit.models.sources import StoredFourBit, open_source
from lorakit.models.tokenizer import model_text
from lorakit.parallel import process
from lorakit.parallel.model_tensors import allow_meta_forward, assign, bare_path, frozen
from lorakit.parallel.parallelize import apply_layout
from lorakit.parallel.precision import resolve_precision, set_precision
from lorakit.parallel.randomness import seed_everything


def build_model(
    experiment: Experiment,
    spec: ModelSpec,
    *,
    parallel: bool = True,
    base: dict[str, Tensor] | None = None,
    made_for: AdapterFormat | None = None,
    with_adapter: bool = True,
    after_each: Callable[[Tensor], None] | None = None,
) -> nn.Module:
    """The model before its first step, on the ranks or, without `parallel`, whole in this process.

    The stages: adapt, quantise, fast paths, tensor parallel, compile, recompute, data parallel, load.

    `base` holds this rank's parts of frozen weights that are already in memory, and is emptied. `made_for` is
    the format of a checkpoint that will be loaded into the model. Without `with_adapter`, the values of a
    starting adapter are left out. `after_each` is called with each tensor once it is loaded.
    """
    model = adapted_model(experiment, spec, made_for=made_for)  # Adapt and quantise.
    if parallel:
        if spec.fast_paths:
            spec.fast_paths(model)
        # Precision, tensor parallel, compile, recompute and data parallel.
        apply_layout(model, experiment.layout, precision_of(experiment), compile=experiment.compile)
    else:
        is_on_meta = any(parameter.is_meta for parameter in model.parameters())
        set_precision(model if is_on_meta else model.to(process.device()), precision_of(experiment))
    _load_base(experiment, spec, model, base or {}, after_each)
    if experiment.adapter and with_adapter:
        load_adapter(model, experiment.adapter)
    return model


def adapted_model(
    experiment: Experiment,
    spec: ModelSpec,
    *,
    shapes_only: bool = False,
    made_for: AdapterFormat | None = None,
) -> nn.Module:
    """The model with its adapters and 4-bit layers. If it has weights to load, it is still on meta.

    With `shapes_only` all of it is on meta, and no weight files are opened.
    """
    model = _bare_model(experiment, spec, shapes_only)
    allow_meta_forward(model)  # That check is for users' own loops. The build always loads the weights.
    if not shapes_only and (stored := stored_weights(experiment)):
        untie_differing_weights(model, stored)
    if experiment.lora is not None:
        add_adapters(model, _adapter_plan(experiment, spec, model, made_for))
    _quantize(experiment, model, shapes_only=shapes_only)
    return model


def precision_of(experiment: Experiment) -> str:
    return resolve_precision(
        experiment.precision, pretrained=experiment.pretrained is not None, scales_loss=True
    )


def stored_weights(experiment: Experiment) -> Any:
    """The base's tensors by name, not yet read. It is empty for an iterator, which can be read only once."""
    source = experiment.weight_source
    return open_source(source) if isinstance(source, str | Pretrained | Mapping) else {}


def stored_four_bit_kinds(experiment: Experiment) -> set[str]:
    return {each.kind for each in stored_weights(experiment).values() if isinstance(each, StoredFourBit)}


def _bare_model(experiment: Experiment, spec: ModelSpec, shapes_only: bool) -> nn.Module:
    if pretrained := experiment.pretrained:
        config = copy.deepcopy(model_text(pretrained).config)
        configure(config, spec)
        if not shapes_only and experiment.weights is None:
            require_supported_quantisation(config, pretrained.name)
        drop_quantisation_config(config)
        class_name = class_for(config, spec.auto_class, pretrained.model_class)
        on_meta = torch.device("meta") if shapes_only else empty_model()
        with on_meta, explain_load_errors(f"the model {pretrained.name!r}"):
            built: Any = from_config(config, class_name, **ModelFiles(pretrained).code_options("config.json"))
        if spec.keeps_generation_config and hasattr(built, "generation_config"):
            built.generation_config = generation_config(pretrained) or built.generation_config
        return built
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


def configure(config: Any, spec: ModelSpec) -> None:
    for target, settings in ((config, spec.config), (config.get_text_config(), spec.text_config)):
        for name, value in settings.items():
            setattr(target, name, value)


def _adapter_plan(
    experiment: Experiment, spec: ModelSpec, model: Any, made_for: AdapterFormat | None
) -> AdapterPlan:
    """The experiment's `lora` or its starting adapter's, with the new head and the added tokens' rows."""
    assert experiment.lora is not None
    plan = AdapterPlan.of(experiment.lora)
    if experiment.adapter:
        stored = described_lora(model, Path(experiment.adapter).expanduser())
        plan = stored if experiment.takes_lora_from_adapter else replace(plan, token_rows=stored.token_rows)
        if plan.experts is None and not stored.experts:
            plan = replace(plan, experts=False)
    if made_for is not None and experiment.pretrained and plan.targets == "all-linear":
        # Which layers that means can differ between releases, and a run keeps those that it trained.
        layers = [name.removesuffix(".lora_A") for name in made_for.keys if name.endswith(".lora_A")]
        if set(layers) <= {path for path, _ in model.named_modules()}:
            experts = [name.removesuffix("_lora_A") for name in made_for.keys if name.endswith("_lora_A")]
            plan = replace(plan, targets=layers, whole_names=True, parameters=experts)
    plan = replace(plan, also_train=(*plan.also_train, *_new_modules(experiment, spec, model)))
    if spec.decoder_only and is_multimodal(model.config):
        decoder = _path_of(model, model.get_decoder())
        plan = replace(plan, within=decoder and f"{decoder}.")
    ids = list(spec.untrained_tokens)
    if (pretrained := experiment.pretrained) and pretrained.add_tokens:
        ids = pretrained.added_token_ids(model_text(pretrained).tokenizer) + ids
    if set(ids).difference(*plan.token_rows.values()):  # A starting adapter may have these rows, and more.
        rows = {**plan.token_rows, **_token_rows(model, plan, ids)}
        plan = replace(plan, token_rows=rows, has_new_rows=bool(experiment.adapter) and not plan.token_rows)
    return plan


def _token_rows(model: Any, plan: AdapterPlan, ids: list[int]) -> dict[str, list[int]]:
    """The rows to train, by layer. A layer that trains whole needs none, and nor does a tied head."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    is_untied = head is not None and head.weight is not embedding.weight
    layers = [embedding] if head is None else [embedding, head]
    modules = model.named_modules()
    whole = {
        inner for path, m in modules if matches(bare_path(path), plan.also_train) for inner in m.modules()
    }
    if whole.issuperset(layers):
        return {}
    if is_untied and getattr(model.config, "tie_word_embeddings", False):
        raise ConfigError(
            "this model's config ties its head to its embedding while its weights keep them apart, so PEFT "
            "would tie the rows of added or untrained tokens. Name both layers in LoRA(also_train=)."
        )
    chosen = [layer for layer in layers if layer not in whole] if is_untied else [embedding]
    return {_path_of(model, layer): ids for layer in chosen}


def _new_modules(experiment: Experiment, spec: ModelSpec, model: nn.Module) -> list[str]:
    """The modules that the base has no weights for: a new head, and a pooler that pretraining left out."""
    head = [name for name, _ in model.named_children() if name in spec.head]
    poolers = [name for name, _ in model.named_modules() if name.endswith(".pooler")]
    if head and poolers and experiment.weights is None:
        has_pooler = any("pooler." in name for name in stored_weights(experiment))
        return head if has_pooler else head + poolers
    return head


def _quantize(experiment: Experiment, model: nn.Module, *, shapes_only: bool) -> None:
    """Hold in 4 bits the layers that are stored in 4 bits, or else those that `quantize=` asks for.

    With `shapes_only` no weight files are opened, and the config says which layers are stored in 4 bits.
    """
    pretrained = experiment.pretrained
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
            quantize_supported(model, kind, stored.get("llm_int8_skip_modules") or ())
            return
    elif kinds := stored_four_bit_kinds(experiment):
        if kind and kinds != {kind}:
            raise ConfigError(
                f"the checkpoint is stored as {some(sorted(kinds))}, which quantize={kind!r} would round "
                "again. Leave quantize out."
            )
        quantize_as_stored(model, stored_weights(experiment))
        return
    if kind:
        quantize_supported(model, kind)


def _load_base(
    experiment: Experiment,
    spec: ModelSpec,
    model: nn.Module,
    base: dict[str, Tensor],
    after_each: Callable[[Tensor], None] | None,
) -> None:
    if experiment.weight_source is None:
        init_weights(model, seed=experiment.seed)
        return
    parameters = frozen(model)
    reused = base.keys() & parameters.keys()
    for name in reused:  # Each is popped, so that a part which FSDP2 pads or pins anew isn't held twice.
        assign(model, parameters[name], base.pop(name), copy=False)
    base.clear()
    options = replace(load_options(experiment, spec, model), filled=reused)
    report = stream(model, experiment.weight_source, options, seed=experiment.seed, after_each=after_each)
    if experiment.pretrained is None and process.rank() == 0:  # Preflight prints a pretrained model's notes.
        for note in load_notes(experiment, spec, model, report):
            warnings.warn(note, stacklevel=2)


def load_options(experiment: Experiment, spec: ModelSpec, model: Any) -> LoadOptions:
    """What the checkpoint may lack: a head that trains whole, and the rows of added tokens."""
    injected, pretrained = injection(model), experiment.pretrained
    whole = injected.whole if injected else [name for name, _ in model.named_children() if pretrained]
    heads = [*_new_modules(experiment, spec, model), *(name for name in whole if _may_be_head(model, name))]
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
    replaced = spec.head if spec.replaces_head and experiment.weights is None else ()
    drop_head = (lambda key: None if key.partition(".")[0] in replaced else key) if replaced else None
    return LoadOptions(drop_head, optional=optional, vocabulary=vocabulary, advice=advice)


def load_notes(experiment: Experiment, spec: ModelSpec, model: Any, report: LoadReport) -> list[str]:
    """Notes on weights that are missing or unused, other than a new head and the one that it replaces."""
    made = tuple(f"{name}." for name in _new_modules(experiment, spec, model))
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


def _may_be_head(model: Any, name: str) -> bool:
    """In a transformers model, a head lies outside the pretrained body and doesn't predict tokens."""
    if not _is_transformers(model):
        return injection(model) is not None
    module = model.get_submodule(name)
    in_body = module in model.base_model.modules() and not name.endswith("pooler")
    return not in_body and model.get_output_embeddings() not in module.modules()


def _is_transformers(model: nn.Module) -> bool:
    return hasattr(model, "base_model_prefix")


def _path_of(model: nn.Module, layer: nn.Module) -> str:
    return next(path for path, module in model.named_modules() if module is layer)
