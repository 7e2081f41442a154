"""The diffusion objective: add noise to a picture's latents, and predict that noise, or v, or the flow."""

import inspect
import math
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from statistics import NormalDist
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lorakit.engine.build import precision_of
from lorakit.engine.engine import Engine
from lorakit.engine.objective import Examples, Objective, Summed
from lorakit.errors import ConfigError, nearest
from lorakit.files import replacing
from lorakit.kernels.inference import on_data_ranks
from lorakit.lora.layers import seed_for
from lorakit.models.pipelines import PipelineParts
from lorakit.parallel import process
from lorakit.parallel.precision import FROZEN_DTYPE
from lorakit.tasks.diffusion.families import Family
from lorakit.tasks.diffusion.precompute import Item, Precomputed
from lorakit.tasks.encoder import Example

#: Each held-out picture is scored at these quantiles of the noise levels that training draws.
_HELD_OUT_QUANTILES = (0.125, 0.375, 0.625, 0.875)
_MILLISECONDS_A_FRAME = 62  # Wan's 16 frames a second


class DiffusionObjective(Objective):
    """An example's noise, timestep and caption dropout follow from the seed, the step and the example alone.

    So they are the same in every layout. A batch is a dict: `latents`, `noise`, `quantiles` of the noise
    level, the captions' `text` tensors, and the `size` in pixels.
    """

    shows_ema_samples = True
    has_meta_forward = True

    def __init__(
        self,
        family: Family,
        parts: PipelineParts,
        size: tuple[int, int, int],
        caption_dropout: float,
        prompt_options: Mapping[str, Any],
    ) -> None:
        """`size` is the frames, height and width of a sample. `prompt_options` go to `encode_prompt`."""
        self._prompt_options, self.varies_in_length = prompt_options, not family.pads_captions
        self._family, self._parts, self._size, self._caption_dropout = family, parts, size, caption_dropout
        self._precomputed = Precomputed(family, parts)
        #: The seed and the number of the step in progress. It is None in an evaluation.
        self._step: tuple[int, int] | None = None
        self._timesteps, self._dtype = "auto", torch.float32

    def precompute(
        self,
        sides: Sequence[Examples],
        prompts: Sequence[Any],
        options: Mapping[str, Any],
        make_room: Callable[[], object],
    ) -> None:
        text_options = self._text_options(prompts, options)
        items = [Item.of(side[at]) for side in sides for at in range(len(side))]
        texts = [(item.caption, self._prompt_options) for item in items]
        if items:
            texts.append(("", self._prompt_options))  # Caption dropout uses it.
        if prompts:
            texts += [(each, text_options) for each in (*prompts, options.get("negative_prompt") or "")]
        self._precomputed.compute(items, texts, make_room)

    def prepare(self, engine: Engine, examples: Examples, indices: Sequence[int], *, training: bool) -> None:
        experiment = engine.experiment
        self._step = (experiment.seed, engine.done + 1) if training else None
        self._timesteps, self._dtype = experiment.timesteps, FROZEN_DTYPE[precision_of(experiment)]
        # These may be new rows, and the cache may have been trimmed since the run began.
        self.precompute([[examples[index] for index in indices]], (), {}, lambda: None)

    def shapes(self, examples: Examples, indices: Sequence[int]) -> list[Hashable]:
        items = (Item.of(examples[index]) for index in indices)
        return [
            (item.size, self._precomputed.text_length(self._caption(item), self._prompt_options))
            for item in items
        ]

    def collate(self, examples: list[Example]) -> dict[str, Any]:
        items, rows = list(map(Item.of, examples)), []
        for item in items:
            stored, generator = self._precomputed.latents(item), self._generator(item, "noise")
            quantile = generator.uniform(1e-6, 1 - 1e-6)
            offset, noise = torch.from_numpy(
                generator.standard_normal((2, *stored["mean"].shape), np.float32)
            )
            rows.append((stored["mean"] + stored.get("spread", 0) * offset, noise, quantile))
        latents, noises, quantiles = zip(*rows, strict=True)
        texts = [self._precomputed.text(self._caption(item), self._prompt_options) for item in items]
        return {
            "latents": torch.stack(latents),
            "noise": torch.stack(noises),
            "quantiles": list(quantiles),
            "text": {name: torch.stack([text[name] for text in texts]).to(self._dtype) for name in texts[0]},
            "size": items[0].size[1:],
        }

    def loss(self, model: nn.Module, batch: dict[str, Any]) -> Summed:
        """Each picture counts once, with the mean squared error over its latents."""
        latents, noise = batch["latents"], batch["noise"]
        rows = [self._schedule(self._level(quantile, latents)) for quantile in batch["quantiles"]]
        timesteps, *weights = process.to_device(torch.tensor(rows, dtype=torch.float32).T, latents.device)
        signal, spread = (each.view(-1, *[1] * (latents.ndim - 1)) for each in weights)
        noisy = (signal * latents + spread * noise).to(self._dtype)
        predicted = self._family.denoise(model, noisy, timesteps, batch["text"], batch["size"])
        errors = (predicted.float() - self._target(latents, noise, signal, spread)).square()
        return errors.flatten(1).mean(1).sum(), len(latents)

    def metrics(self, model: nn.Module, batch: dict[str, Any]) -> dict[str, Summed]:
        rows = len(batch["latents"])
        losses = [self.loss(model, batch | {"quantiles": [each] * rows})[0] for each in _HELD_OUT_QUANTILES]
        return {"loss": (sum(losses) / len(losses), rows)}

    def answer(self, model: nn.Module, inputs: Sequence[Any], **options: Any) -> list[Any]:
        """A picture or a list of frames for each prompt, from the pipeline. Prompt `i` has `seed + i`."""
        seed, text_options = torch.initial_seed(), self._text_options(inputs, options)
        self.precompute((), inputs, options, lambda: None)
        pipeline = self._parts.load(self._parts.vae, denoiser=model)
        known = inspect.signature(pipeline.__call__).parameters
        dtype, negative = getattr(pipeline, self._parts.denoiser).dtype, options.pop("negative_prompt", None)
        defaults = dict(zip(("num_frames", "height", "width"), self._size, strict=True), output_type="pil")
        options = {name: value for name, value in defaults.items() if name in known} | options
        if self._parts.vae:
            # The VAE stays in fp32, and the pipeline gives it latents in the denoiser's dtype.
            pipeline.vae.decode = _decoding_in_fp32(weakref.ref(pipeline.vae))

        def embedded(caption: str, prefix: str = "") -> dict[str, Any]:
            text = self._precomputed.text(caption, text_options)
            arguments = self._family.text_arguments(
                {name: each.to(process.device(), dtype) for name, each in text.items()}
            )
            return {prefix + name: value for name, value in arguments.items() if prefix + name in known}

        def draw(indices: list[int]) -> list[Any]:
            (index,) = indices
            arguments = embedded(inputs[index])
            if negative is not None or self._family.guides_by_default:
                arguments |= embedded(negative or "", "negative_")
            try:
                drawn = pipeline(
                    **arguments, **options, generator=torch.Generator().manual_seed(seed + index)
                )[0][0]
            except ValueError as error:  # This is how diffusers refuses an option.
                raise ConfigError(f"can't generate: {error}") from error
            return [drawn[0] if isinstance(drawn, list) and len(drawn) == 1 else drawn]

        return on_data_ranks(model, [[index] for index in range(len(inputs))], draw)

    def meta_forward(self, model: Any) -> Any:
        family, outline, size = self._family, self._parts.outline, self._size
        with torch.device("meta"), torch.no_grad():
            pixels = torch.empty(1, 3, *(size if family.vae_takes_clips else size[1:]))
            latents = (
                family.normalise(outline.vae, outline.vae.encode(pixels).latent_dist.mean)
                if self._parts.vae
                else torch.empty(1, model.config.in_channels, *size[1:])
            )
            shapes = family.text_shapes(model.config, self._prompt_options.get("max_sequence_length"))
            text = {name: torch.empty(1, *shape, dtype=model.dtype) for name, shape in shapes.items()}
        return family.denoise(model, latents.to(model.dtype), latents.new_ones(1), text, size[1:])

    def sample_entry(self, answer: Any, run: Path, name: str) -> dict[str, str]:
        first, *later = answer if isinstance(answer, list) else [answer]
        file = f"samples/{name}.{'webp' if later else 'png'}"
        clip = {"save_all": True, "append_images": later, "duration": _MILLISECONDS_A_FRAME, "quality": 90}
        with replacing(run / file) as draft:
            first.save(draft, "WEBP" if later else "PNG", **(clip if later else {}))
        return {"file": file}

    def _text_options(self, prompts: Sequence[Any], options: Mapping[str, Any]) -> Mapping[str, Any]:
        """Check what `answer` is given, and return the options that change how its prompts are encoded."""
        known = inspect.signature(self._parts.outline.__call__).parameters.keys() - {"prompt", "generator"}
        if unknown := sorted(options.keys() - known):
            raise ConfigError(
                f"the pipeline has no option {unknown[0]!r}. Nearest: {nearest(unknown[0], known)}."
            )
        captions = [*prompts, options.get("negative_prompt") or ""]
        if not all(isinstance(caption, str) for caption in captions):
            raise ConfigError("a pipeline's prompt and negative_prompt must each be a string.")
        return self._parts.prompt_options({**self._prompt_options, **options})

    def _caption(self, item: Item) -> str:
        is_dropped = self._step and self._generator(item, "caption").random() < self._caption_dropout
        return "" if is_dropped else item.caption

    def _generator(self, item: Item, purpose: str) -> np.random.Generator:
        return np.random.default_rng(
            seed_for(*self._step or (0, 0), purpose, item.sha256, item.caption, item.copy)
        )

    def _schedule(self, level: float) -> tuple[float, float, float]:
        """For a noise level from 0 to 1: the timestep, and the weights of the picture and of the noise."""
        if self._family.is_flow:
            return 1000 * level, 1 - level, level
        timestep = min(int(level * len(self._signal_powers)), len(self._signal_powers) - 1)
        return (
            timestep,
            math.sqrt(self._signal_powers[timestep]),
            math.sqrt(1 - self._signal_powers[timestep]),
        )

    def _target(self, latents: Tensor, noise: Tensor, signal: Tensor, spread: Tensor) -> Tensor:
        if self._family.is_flow:
            return noise - latents
        kind = self._scheduler.get("prediction_type", "epsilon")
        if kind == "v_prediction":
            return signal * noise - spread * latents
        return {"epsilon": noise, "sample": latents}[kind]

    def _level(self, quantile: float, latents: Tensor) -> float:
        """The noise level at this quantile of the experiment's `timesteps`."""
        kind = self._timesteps
        if kind == "uniform" or (kind == "auto" and not self._family.is_flow):
            return quantile
        logit = NormalDist().inv_cdf(quantile) + (self._log_shift(latents) if kind == "auto" else 0)
        return 1 / (1 + math.exp(-logit))

    def _log_shift(self, latents: Tensor) -> float:
        """How far the scheduler's config moves steps towards noise, for latents of this size."""
        config = self._scheduler
        if not config.get("use_dynamic_shifting"):
            return math.log(config.get("flow_shift") or config.get("shift") or 1)
        tokens = latents.shape[-2] * latents.shape[-1] / self._family.latents_in_a_token
        lengths = (config["base_image_seq_len"], config["max_image_seq_len"])
        return float(np.interp(tokens, lengths, (config["base_shift"], config["max_shift"])))

    @cached_property
    def _scheduler(self) -> dict[str, Any]:
        return dict(self._parts.outline.scheduler.config)

    @cached_property
    def _signal_powers(self) -> list[float]:
        return self._parts.outline.scheduler.alphas_cumprod.tolist()


def _decoding_in_fp32(vae: Callable[[], Any]) -> Any:
    """`vae` is a weak reference, since a cycle would keep it on the device after sampling."""
    return lambda latents, *args, **options: type(vae()).decode(vae(), latents.float(), *args, **options)
