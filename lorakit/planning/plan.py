"""`lk.plan`: predict each rank's memory, traffic and step time from a model's config alone."""

import copy
import math
import os
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import pandas as pd
import torch
from torch import nn

from lorakit.checks import require_choice, require_count, require_number, require_optional_counts
from lorakit.engine.build import adapted_model
from lorakit.engine.experiment import Experiment
from lorakit.engine.objective import ModelSpec
from lorakit.errors import ConfigError
from lorakit.lora.config import LoRA
from lorakit.lora.layers import factor_names
from lorakit.models.pipelines import PipelineParts, pipeline_index
from lorakit.models.pretrained import Pretrained, from_config
from lorakit.models.processor import has_processor
from lorakit.models.tokenizer import model_text
from lorakit.parallel import process
from lorakit.parallel.layout import AXES, Layout, require_batch_fits
from lorakit.parallel.precision import PRECISIONS
from lorakit.parallel.randomness import own_random_state
from lorakit.planning.costs import (
    MOMENTS,
    USABLE,
    Costs,
    Workload,
    largest_micro_batch,
    tensor_styles,
    workload,
)
from lorakit.tasks.diffusion.encoder import Diffusion
from lorakit.tasks.picture_classes import picture_forward
from lorakit.tasks.speech import speech_forward
from lorakit.views.memory import PLANNED_KINDS, Plan


class Rates(NamedTuple):
    """One rank's FLOPs per second, and the bytes per second that it sends inside and between machines."""

    flops: float
    inside: float
    between: float


def _rates(tflops: Any, bandwidth: Any) -> Rates | None:
    if tflops is None and bandwidth is None:
        return None
    links = list(bandwidth) if isinstance(bandwidth, tuple | list) else [bandwidth] * 2
    if tflops is None or bandwidth is None or len(links) != 2:
        raise ConfigError(
            "seconds take both tflops= and bandwidth=, in GB/s: one number, or (inside a machine, between)."
        )
    for name, rate in (("tflops", tflops), ("bandwidth", links[0]), ("bandwidth", links[1])):
        require_number(name, rate, 1e-9, below=1e7)
    return Rates(tflops * 1e12, links[0] * 1e9, links[1] * 1e9)


def _step_flops(costs: Costs) -> float:
    """Return one rank's FLOPs. Backward repeats each product for its input and for a trained weight."""
    work = costs.work
    if work.trace is None:
        return math.nan
    trainable = work.trainable / work.parameters
    total = 0.0
    for segment in (work.trace.outside, *work.trace.blocks):
        forward = segment.flops + segment.attention_flops
        total += forward
        if segment.has_backward:
            total += segment.flops * (1 + trainable) + 2 * segment.attention_flops
            total += forward if costs.layout.recompute and segment.block is not None else 0
    return costs.rows * total / costs.tensor


#: Memory in GB, as the makers state it.
_GPUS_WITHOUT_BF16 = {"T4": 16, "V100": 16, "V100-32GB": 32}
_GPUS = {
    **_GPUS_WITHOUT_BF16,
    "L4": 24,
    "A10": 24,
    "A100-40GB": 40,
    "L40S": 48,
    "A100": 80,
    "H100": 80,
    "H200": 141,
}


def plan(
    model: Any,
    lora: LoRA | None,
    layout: Layout,
    *,
    gpu: str | float = "H100",
    ranks: int | None = None,
    per_machine: int = 8,
    batch_size: int | None = None,
    micro_batch_size: int | str | None = None,
    length: int | None = None,
    example: Any = None,
    resolution: int | None = None,
    frames: int | None = None,
    precision: str = "auto",
    optimizer: str = "adamw",
    ema: bool | float | None = False,
    tflops: float | None = None,
    bandwidth: float | tuple[float, float] | None = None,
) -> Plan:
    """Predict each rank's memory and traffic, and which layouts fit a GPU. Needs no weights and no ranks.

    - `model`: a hub name, a folder, an `lk.Pretrained`, a transformers config, or a function that returns
      an `nn.Module`. `lora=None` trains everything.
    - `gpu`: a name such as `"A100"`, or its memory in GB. There are `per_machine` in a machine.
      `ranks` is needed only where a size of `layout` is `"auto"`.
    - `batch_size` is global, one example per rank by default. `micro_batch_size` is per rank, or `"auto"`
      for the largest that fits.
    - `length`: tokens in an example, 2,048 or the model's limit by default. For a model that doesn't read
      tokens, `example` is its input for a batch of one: a tensor, a tuple or a dict of arguments. Whisper
      and a picture classifier need none.
    - `resolution` and `frames` are as in an `lk.Data`, for a diffusers pipeline. Its `length` is a caption's.
    - `precision`, `optimizer` and `ema` are as in an `Experiment` on that GPU.
    - `tflops` and `bandwidth` add a step's `.seconds`: a rank's TFLOP/s, and the GB/s that it sends. A pair
      gives the GB/s inside a machine and between machines.

    The result is a view, with the tables `.data` (memory), `.traffic` and `.layouts`, and `.fits`.
    """
    given_rows: Any = None if micro_batch_size == "auto" else micro_batch_size
    _check_settings(lora, layout, precision, optimizer)
    require_optional_counts(ranks=ranks, batch_size=batch_size, micro_batch_size=given_rows, length=length)
    require_count("per_machine", per_machine)
    gpu_bytes, gpu_name = _gpu(gpu)
    rates = _rates(tflops, bandwidth)
    layout = _resolved(layout, ranks, per_machine)
    replicate, shard, tensor = layout.sizes(layout.ranks)
    batch_size = batch_size or replicate * shard * tensor
    require_batch_fits(batch_size, replicate * shard)

    require_optional_counts(resolution=resolution, frames=frames)
    module = _meta_model(model, lora)
    example = _pipeline_forward(model, length, resolution, frames) if example is None else example
    example = _media_forward(model, module, length) if example is None else example
    if precision == "auto":
        narrow = "fp16" if gpu_name in _GPUS_WITHOUT_BF16 else "bf16"
        precision = "fp32" if callable(model) else narrow
    work, remark = workload(
        module,
        layout,
        precision=precision,
        example=example,
        length=length,
        adapted=lora is not None,
        optimizer=optimizer,
        ema=bool(ema),
        batch_size=batch_size,
        micro_batch_size=given_rows,
    )
    if micro_batch_size == "auto":
        work = replace(work, micro_batch_size=largest_micro_batch(work, layout, USABLE * gpu_bytes) or 1)

    costs = Costs(work, layout)
    others = [Costs(work, other) for other in _alternatives(work, layout, per_machine)]
    factors = factor_names(module)
    base = work.parameters - sum(p.numel() for name, p in module.named_parameters() if name in factors)
    return Plan(
        layout,
        memory=_memory(costs),
        traffic=_traffic(costs, per_machine),
        layouts=pd.DataFrame(_summary(other, per_machine, gpu_bytes, rates) for other in others),
        gpu=(gpu_name, gpu_bytes),
        usable=USABLE,
        remarks=[
            f"{base:,} parameters, {work.trainable:,} trainable, in {precision}. A step has {batch_size:,} "
            f"examples: {costs.rows:,} per data rank, {costs.rows_at_once:,} at a time.",
            remark,
        ],
    )


def _check_settings(lora: object, layout: object, precision: str, optimizer: str) -> None:
    if not isinstance(lora, LoRA | None) or not isinstance(layout, Layout):
        found = f"{type(lora).__name__} and {type(layout).__name__}"
        raise ConfigError(f"plan takes a model, an lk.LoRA or None, and an lk.Layout, but got {found}.")
    if lora is None and layout.adapters == "replicated":
        raise ConfigError("lora=None has no adapters, so it can't take adapters='replicated'.")
    require_choice("precision", precision, PRECISIONS)
    require_choice("optimizer", optimizer, tuple(MOMENTS))


def _gpu(gpu: str | float) -> tuple[int, str]:
    if isinstance(gpu, str):
        require_choice("gpu, unless it is a number of GB,", gpu.upper(), tuple(_GPUS))
        return _GPUS[gpu.upper()] * 10**9, gpu.upper()
    require_number("gpu, its memory in GB,", gpu, 1e-9, below=10_000)
    return round(gpu * 10**9), "GPU"


def _resolved(layout: Layout, ranks: int | None, per_machine: int) -> Layout:
    ranks = ranks or layout.ranks
    if ranks is None:
        raise ConfigError(f"{layout!r} takes as many ranks as there are. Say how many with ranks=.")
    if layout.tensor == "auto":
        fixed = math.prod(size for size in (layout.replicate, layout.shard) if size != "auto")
        layout = replace(layout, tensor=math.gcd(per_machine, max(1, ranks // fixed)))
    return layout.resolved(ranks)


def _meta_model(model: Any, lora: LoRA | None) -> nn.Module:
    """Build the model as `train` would, on meta and without loading weights."""
    if isinstance(model, nn.Module):
        raise ConfigError(
            "plan builds the model itself, on meta. Pass a function that returns it, or its name."
        )
    class_name = ModelSpec.auto_class
    if isinstance(model, str | os.PathLike | Pretrained):
        model = model if isinstance(model, Pretrained) else Pretrained(model)
        class_name = _class_name(model_text(model).config)
    elif hasattr(model, "model_type") and not callable(model):
        model = partial(_on_meta, copy.deepcopy(model))
    elif not callable(model):
        raise ConfigError(f"model must be a name, a transformers config or a function, not {model!r:.80}.")
    with process.using_device("cpu"), own_random_state(0):
        return adapted_model(Experiment(model, (), lora=lora), ModelSpec(class_name), shapes_only=True)


def _pipeline_forward(model: Any, length: int | None, resolution: int | None, frames: int | None) -> Any:
    """Return a function that calls the denoiser on one example, or None if the model isn't a pipeline."""
    model = Pretrained(model) if isinstance(model, str | os.PathLike) else model
    options = {name: size for name, size in (("resolution", resolution), ("frames", frames)) if size}
    if not (isinstance(model, Pretrained) and pipeline_index(model)):
        if options:
            raise ConfigError("resolution and frames are for a diffusers pipeline. Leave them out.")
        return None
    roles = ["video" if frames else "image", *(["caption"] if PipelineParts(model).text else [])]
    encoder = Diffusion(model, {role: role for role in roles}, length, options=options)
    encoder.check_model()
    return encoder.objective().meta_forward


def _media_forward(model: Any, module: nn.Module, length: int | None) -> Any:
    """Return a function that calls a picture classifier or Whisper on one example, or else None."""
    model = Pretrained(model) if isinstance(model, str | os.PathLike) else model
    if not isinstance(model, Pretrained):
        return None
    kind = type(module).__name__
    if "ForImageClassification" in kind and has_processor(model):
        return partial(picture_forward, model)
    return partial(speech_forward, length) if kind == "WhisperForConditionalGeneration" else None


def _on_meta(config: Any) -> nn.Module:
    with torch.device("meta"):
        return from_config(config, _class_name(config))


def _class_name(config: Any) -> str:
    """Return the class that the checkpoint names, or else the causal language model class if there is one."""
    import transformers

    if config.architectures and hasattr(transformers, config.architectures[0]):
        return config.architectures[0]
    own_classes = getattr(config, "auto_map", None) or ()
    is_causal = (
        type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or "AutoModelForCausalLM" in own_classes
    )
    return "AutoModelForCausalLM" if is_causal else "AutoModel"


def _alternatives(work: Workload, layout: Layout, per_machine: int) -> Iterator[Layout]:
    """Yield every layout with the same ranks and options whose tensor groups stay inside a machine."""
    ranks = layout.ranks or 1
    sizes = [size for size in range(1, ranks + 1) if ranks % size == 0]
    for tensor in sizes:
        possible = tensor == 1 or (per_machine % tensor == 0 and tensor_styles(work.model, layout, tensor))
        if tensor == layout.tensor or (possible and work.batch_size >= ranks // tensor):
            for shard in (size for size in sizes if ranks // tensor % size == 0):
                yield replace(layout, replicate=ranks // tensor // shard, shard=shard, tensor=tensor)


def _memory(costs: Costs) -> pd.DataFrame:
    replica = [costs.memory(rank) for rank in range(costs.shard * costs.tensor)]
    rows = [
        (rank, kind, held[kind, place], place)
        for rank, held in enumerate(replica * costs.replicate)
        for kind in PLANNED_KINDS
        for place in ("gpu", "host")
        if place == "gpu" or held[kind, place]
    ]
    return pd.DataFrame(rows, columns=["rank", "kind", "bytes", "place"])


def _traffic(costs: Costs, per_machine: int) -> pd.DataFrame:
    rows = [(*x, costs.sent(x), costs.leaves_machine(x.axis, per_machine)) for x in costs.traffic()]
    return pd.DataFrame(rows, columns=["purpose", "kind", "axis", "bytes", "sent", "between_machines"])


def _summary(costs: Costs, per_machine: int, gpu_bytes: int, rates: Rates | None) -> dict[str, Any]:
    """Return a layout's row of `Plan.layouts`."""
    memory, traffic = costs.peak(), costs.traffic()
    sent = sum(map(costs.sent, traffic))
    between = sum(costs.sent(x) for x in traffic if costs.leaves_machine(x.axis, per_machine))
    row = {axis: getattr(costs, axis) for axis in AXES}
    row |= {"memory": memory, "sent": sent, "between_machines": between, "fits": memory <= USABLE * gpu_bytes}
    if rates:
        row["compute_seconds"] = _step_flops(costs) / rates.flops
        # A ring is as slow as its slowest link, so a group that spans machines goes at that rate.
        row["traffic_seconds"] = (sent - between) / rates.inside + between / rates.between
    return row
