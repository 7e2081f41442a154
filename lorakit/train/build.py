"""From an experiment to a model: build on meta, adapt, parallelize, stream in.

`train`, `verify` and `plan` all build here, and `plan` stops once the model is adapted.
"""

import copy
import warnings
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from lorakit.errors import ConfigError
from lorakit.lora.inject import inject
from lorakit.lora.peft_files import load_adapter
from lorakit.lora.peft_format import AdapterFormat
from lorakit.parallel import process
from lorakit.parallel.materialize import assign
from lorakit.parallel.model_tensors import frozen
from lorakit.parallel.parallelize import parallelize
from lorakit.parallel.precision import resolve_precision, set_precision
from lorakit.parallel.randomness import seed_everything
from lorakit.tasks.generating import GeneratingTask
from lorakit.tasks.task import Task
from lorakit.tasks.tokenizer import model_text
from lorakit.train.adapter_plan import adapter_plan
from lorakit.train.base_weights import load_notes, load_terms, quantize_base, weight_source
from lorakit.train.experiment import Experiment
from lorakit.weights.architecture import class_for, forget_quantisation, from_config, require_readable
from lorakit.weights.meta import empty_model, init_weights
from lorakit.weights.model_files import generation_config
from lorakit.weights.pretrained import Pretrained, explaining
from lorakit.weights.sources import open_source
from lorakit.weights.streaming import stream, untie_what_differs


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
