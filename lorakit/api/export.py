"""A run's weights as one whole model, and as files that other programs load."""

import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lorakit.checks import require_choice
from lorakit.compat.transformers_internals import kept_in_fp32
from lorakit.engine.build import adapted_model, build_model, precision_of, stored_weights
from lorakit.engine.experiment import Experiment
from lorakit.errors import ConfigError, some
from lorakit.files import read_tensors, write_tensors, writing
from lorakit.formats.export_folder import MANIFEST, replacing_export
from lorakit.formats.input_files import write_input_files
from lorakit.formats.kohya import single_file
from lorakit.formats.loading_code import BaseBuild, loading_code, loads_lora
from lorakit.formats.model_card import base_source, write_model_card
from lorakit.formats.peft_format import (
    CONFIG_FILE,
    PREFIX,
    AdapterFormat,
    adapter_format,
    require_no_checkpoint,
    require_safe_adapter_folder,
)
from lorakit.lora.merge import MAX_LOST, lost_in_merge, lost_in_rounding, merge
from lorakit.models.pipelines import PipelineParts, pipeline_index
from lorakit.models.pretrained import ModelFiles, Pretrained, generation_config, is_multimodal
from lorakit.models.sources import StoredFourBit, weight_files
from lorakit.models.tokenizer import model_text
from lorakit.parallel import process
from lorakit.parallel.layer_weights import packed_weights
from lorakit.parallel.model_tensors import tensors_by_name, trainable
from lorakit.parallel.precision import FROZEN_DTYPE
from lorakit.parallel.randomness import own_random_state
from lorakit.ranks.rank_state import trim_heap
from lorakit.storage.checkpoints import SavedWeights
from lorakit.storage.digests import base_digest
from lorakit.storage.folder import RunFolder
from lorakit.storage.settings import flattened
from lorakit.tasks.encoder import Encoder
from lorakit.tasks.table import Task

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_DTYPES |= {str(dtype).removeprefix("torch."): dtype for dtype in _DTYPES.values()}
#: Settings of a config that don't change what a server computes.
_ONLY_FOR_TRAINING = re.compile("drop|use_cache|attn_implementation|output_|loss")
_SMALL_BYTES = 1 << 16
_SHARD_SIZE = "2GB"


def whole_model(
    experiment: Experiment,
    task: Task,
    saved: SavedWeights | None,
    after_each: Callable[[Tensor], None] | None = None,
    *,
    start: bool = False,
) -> nn.Module:
    """The model in this process: with the `saved` weights, as at the run's `start`, or else as the base."""
    made_for = saved.checkpoint.adapter_format if saved else None
    with own_random_state(experiment.seed):
        model = build_model(
            experiment,
            task.objective.spec,
            parallel=False,
            with_adapter=start or saved is not None,
            made_for=made_for,
            after_each=after_each,
        )
    if experiment.pretrained and hasattr(model, "generation_config"):
        model.generation_config = generation_config(experiment.pretrained) or model.generation_config
        if task.encoder is not None:
            task.encoder.finish_model(model)
    if saved is not None:
        saved.load_into(model, base_digest(model))
    return model.eval()


def untrained_adapter(
    experiment: Experiment, task: Task, start: bool
) -> tuple[AdapterFormat, dict[str, Tensor]]:
    with process.using_device("cpu"):
        model = whole_model(experiment, task, None, start=start)
    return adapter_format(model), tensors_by_name(model)


def export_adapter(
    form: AdapterFormat,
    tensors: Mapping[str, Tensor],
    folder: Path,
    base: Pretrained | None,
    task: Task | None,
    info: Mapping[str, Any],
) -> list[str]:
    """Write the adapter, with the files that make the model's inputs. Returns what its user should know."""
    encoder = task.encoder if task else None
    pipeline, source = info["task"].get("pipeline"), base_source(info)
    if "revision" in source:  # Otherwise PEFT would load the adapter on whatever the main branch has by then.
        pinned = {"base_model_name_or_path": source["name"], "revision": source["revision"]}
        form = replace(form, config=form.config | pinned)
    notes = [*form.caveats(), *_serving_notes(form, base, task)]
    whole = [key.removeprefix(PREFIX) for key in form.keys.values() if ".lora_" not in key]
    if whole and loads_lora(pipeline):
        raise ConfigError(
            f"diffusers loads only LoRA factors, and this adapter also has {some(whole)}, from also_train. "
            "Export a whole pipeline with merge=True, or write a folder for PEFT with "
            "lk.save_adapter(run.model(), folder)."
        )

    def write() -> None:
        require_safe_adapter_folder(folder)
        with replacing_export(folder) as draft:
            form.write(draft, tensors, uniform=True)
            if encoder is not None:
                encoder.export(draft, whole_model=False)
            if base is not None:
                write_input_files(base, draft, has_encoder=encoder is not None)
        for note in notes:
            print(note)

    process.on_first_rank(write)
    return notes


def _serving_notes(form: AdapterFormat, base: Pretrained | None, task: Task | None) -> list[str]:
    config = model_text(base).config if base else None
    is_decoder = form.config["task_type"] == "CAUSAL_LM" or (
        base and task and task.encoder and task.encoder.answers == "generate" and is_multimodal(config)
    )
    if not is_decoder:
        return []
    obstacles = form.obstacles_to_serving(is_tied=bool(getattr(config, "tie_word_embeddings", False)))
    if changed := [name for name in (base.config if base else ()) if not _ONLY_FOR_TRAINING.search(name)]:
        obstacles.append(f"a base with a changed config ({some(changed)})")
    note = (
        f"vLLM or llama.cpp can't take this adapter as it is, since it has {' and '.join(obstacles)}. "
        "To serve it with those or with Ollama, export it with merge=True."
    )
    return [note] if obstacles else []


def export_file(
    experiment: Experiment, task: Task, saved: SavedWeights | None, path: Path, format: str, start: bool
) -> Path:
    """Write the adapter for kohya or ComfyUI. A `path` that is no safetensors file is the file's folder."""
    file = path if path.suffix == ".safetensors" else path / f"{format}.safetensors"
    form, tensors = saved.as_adapter() if saved else untrained_adapter(experiment, task, start)
    model = adapted_model(experiment, task.objective.spec, shapes_only=True, made_for=form)
    contents = single_file(model, form, tensors, format)

    def write() -> None:
        require_no_checkpoint(file.parent)
        if file.exists() and not any("lora" in key for key in read_tensors(file)):
            raise ConfigError(f"{file} holds weights that aren't an adapter. Pick another name.")
        write_tensors(file, contents)

    process.on_first_rank(write)
    return file


def export_model(
    experiment: Experiment, task: Task, saved: SavedWeights | None, folder: Path, dtype: Any, start: bool
) -> None:
    """Merge on the CPU. Each tensor goes to a file once it is made, so the model needn't fit in memory."""
    _require_room_for_model(experiment, folder)
    dtype = _resolved_dtype(dtype, experiment)
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    spill = partial(_spill, folder)
    with process.using_device("cpu"):
        model = whole_model(experiment, task, saved, spill, start=start)
        for weight in packed_weights(model).values():
            weight.make_dense()
            spill(getattr(weight.layer, weight.name))
        held = FROZEN_DTYPE[precision_of(experiment)]
        dtype = _dtype_that_keeps_update(experiment, model, dtype, held) if saved or start else dtype
        if dtype not in (None, held):  # Before the merge, so that its sums are rounded only once.
            _cast(model, torch.float32, spill)
        if experiment.lora is not None:
            merge(model)
        if dtype is not None:
            _cast(model, dtype, spill)

    def write() -> None:
        base = experiment.pretrained
        with replacing_export(folder) as draft:
            denoiser = _copy_pipeline(base, draft) if base and pipeline_index(base) else ""
            _write_model(model, task.encoder, draft / denoiser)
            if base is not None:
                write_input_files(base, draft, has_encoder=task.encoder is not None)

    process.on_first_rank(write)


def _dtype_that_keeps_update(
    experiment: Experiment, model: nn.Module, asked: torch.dtype | None, held: torch.dtype
) -> torch.dtype | None:
    """The dtype that was `asked` for. With none, it is fp32 if the base's, `held`, would lose too much."""
    dtype = asked or (held if experiment.lora else torch.float32)
    if dtype == torch.float32:
        return asked
    stored = stored_weights(experiment)
    trained_in_full = (
        (stored[name][...], weight, dtype)
        for name, weight in trainable(model).items()
        if name in stored and stored[name].shape == weight.shape
    )
    if (lost := max(lost_in_merge(model, dtype), lost_in_rounding(trained_in_full))) <= MAX_LOST:
        return asked
    found = f"update is so small that {str(dtype).removeprefix('torch.')} would round away {lost:.0%} of it"
    if asked:
        raise ConfigError(f'the {found}. Pass dtype="fp32", or export the adapter and serve it unmerged.')
    print(f"The {found}, so the model is written in fp32. Load it in fp32 too.")
    return torch.float32


def _spill(folder: Path, tensor: Tensor) -> None:
    """Back a tensor by a nameless file, whose pages the system can drop when memory runs short."""
    if tensor.nbytes < _SMALL_BYTES:
        return
    with writing(folder), tempfile.TemporaryFile(dir=folder) as file:
        file.write(tensor.detach().contiguous().flatten().view(torch.uint8).numpy().data)
        file.flush()
        tensor.data = torch.from_numpy(np.memmap(file, mode="r+")).view(tensor.dtype).view(tensor.shape)
    trim_heap()


def _cast(model: nn.Module, dtype: torch.dtype, spill: Callable[[Tensor], None]) -> None:
    kept = kept_in_fp32(model, dtype)
    for parameter in model.parameters():
        if parameter.is_floating_point() and parameter.dtype != dtype and parameter not in kept:
            parameter.data = parameter.data.to(dtype)
            spill(parameter)


def _resolved_dtype(dtype: Any, experiment: Experiment) -> torch.dtype | None:
    if dtype is None or dtype in _DTYPES.values():
        return dtype
    require_choice("dtype", dtype, (None, "base", *_DTYPES))
    if dtype != "base":
        return _DTYPES[dtype]
    if not (weights := stored_weights(experiment)):
        raise ConfigError('dtype="base" needs a base with stored weights. Name a dtype, such as "bf16".')
    sizes: Counter[torch.dtype] = Counter()
    for tensor in weights.values():
        if tensor.dtype in _DTYPES.values() and not isinstance(tensor, StoredFourBit):
            sizes[tensor.dtype] += tensor.shape.numel()
    return max(sizes, key=sizes.__getitem__, default=None)


def _require_room_for_model(experiment: Experiment, folder: Path) -> None:
    source = experiment.weight_source
    base_files = weight_files(source) if isinstance(source, str | Pretrained) else []
    base_folders = {file.parent.resolve() for file in base_files}
    if (base := experiment.pretrained) and pipeline_index(base):
        base_folders.add(Path(base.name).resolve())
    if folder.resolve() in base_folders:
        raise ConfigError(f"{folder} holds the base model, which the run needs. Export to another folder.")
    if (folder / "model_index.json").exists() and not (folder / MANIFEST).exists():
        raise ConfigError(f"{folder} holds a pipeline that lorakit didn't export. Pick another folder.")
    if (folder / "adapter_config.json").exists():
        raise ConfigError(f"{folder} holds an adapter, which would be loaded on top. Pick another folder.")
    require_no_checkpoint(folder)


def _copy_pipeline(base: Pretrained, folder: Path) -> str:
    """Copy all of a pipeline's files except the denoiser's. Returns the name of the denoiser's folder."""
    parts, source = PipelineParts(base), ModelFiles(base).folder()
    parts.download(parts.names)
    if not all((source / name).is_dir() for name in parts.names if name not in ("scheduler", parts.denoiser)):
        ModelFiles(base).raise_if_unreachable()
    others = [part for part in source.iterdir() if part.name in parts.index and part.name != parts.denoiser]
    # The oldest pipelines keep their scheduler's settings beside the index.
    files = [source / "model_index.json", source / "scheduler_config.json"]
    for file in filter(Path.is_file, files + [file for part in others for file in part.rglob("*")]):
        copy = folder / file.relative_to(source)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)
    return parts.denoiser


def _write_model(model: Any, encoder: Encoder | None, folder: Path) -> None:
    if not hasattr(model, "save_pretrained"):
        tensors = {name: tensor.clone() for name, tensor in model.state_dict().items()}
        write_tensors(folder / "model.safetensors", tensors)
        return
    settings = getattr(model, "generation_config", None)
    if settings is not None:  # transformers refuses to save some settings that it loads.
        model.generation_config = type(settings)()
    model.save_pretrained(folder, max_shard_size=_SHARD_SIZE)
    if settings is not None and model.can_generate():
        settings.to_json_file(folder / "generation_config.json", use_diff=True)
    if encoder is not None:
        encoder.export(folder, whole_model=True)


def write_card(
    folder: Path,
    run: RunFolder,
    saved: SavedWeights | None,
    base: Pretrained | None,
    task: Task | None,
    notes: Sequence[str],
) -> None:
    info, results, build = run.info(), _results(run, saved), None
    is_adapter = (folder / CONFIG_FILE).exists()
    if base is not None and task is not None:
        spec, dtype = task.objective.spec, FROZEN_DTYPE[results.get("precision", "fp32")]
        build = BaseBuild(
            base,
            base_source(info),
            spec.auto_class,
            str(dtype),
            spec.config,
            spec.text_config,
            has_new_head=bool(spec.head),
            has_other_weights=info["experiment"]["weights"] is not None,
        )
    code, settings = loading_code(folder, build, is_adapter=is_adapter), flattened(info["experiment"])
    write_model_card(folder, info, settings, results, code, is_adapter=is_adapter, notes=notes)


def _results(run: RunFolder, saved: SavedWeights | None) -> dict[str, Any]:
    if saved is None:
        return {"weights": "untrained"}
    step = saved.checkpoint.step
    results = {"step": step, "weights": str(saved.which), "precision": saved.checkpoint.state["precision"]}
    if saved.rank:  # The run's metrics don't describe weights that were cut to a lower rank.
        return results | {"cut to rank": saved.rank}
    if saved.which == "live":
        results["training loss"] = run.log("metrics").at(step).get("loss")
    for row in run.rows("evals"):
        if (row["step"], row["weights"]) == (step, saved.which):
            results |= {f"held-out {name}": value for name, value in row.items() if name not in results}
    return results
