"""Each diffusion family's conventions: how it scales latents, reads a caption, and calls its denoiser.

Every family trains with the one objective in `objective.py`. A wrong convention still gives a falling loss,
so the tests compare each family's call of the denoiser with the call that its pipeline makes.
"""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import pixel_shuffle, pixel_unshuffle

from lorakit.errors import ConfigError

#: A batch of captions as tensors, under the names of the pipeline's own arguments.
Text = Mapping[str, Tensor]


class Family:
    """The defaults are those of a flow model on an `AutoencoderKL`."""

    #: The names of its pipeline classes.
    pipelines: ClassVar[tuple[str, ...]]
    #: A flow model predicts noise minus picture. Any other predicts what its scheduler's config says.
    is_flow = True
    #: The position of each needed tensor in the tuple that `encode_prompt` returns.
    text_outputs: ClassVar[Mapping[str, int]] = {"prompt_embeds": 0}
    #: Arguments of `encode_prompt` that the pipeline passes by default.
    text_options: ClassVar[Mapping[str, Any]] = {}
    #: The tokens of a caption, or the most that it may have, and the denoiser's setting for their width.
    text_size: ClassVar[tuple[int, str]] = (512, "joint_attention_dim")
    #: Whether all its captions have the same number of tokens.
    pads_captions = True
    #: Whether the pipeline guides away from the empty caption when it is given no negative prompt.
    guides_by_default = True
    #: Whether its VAE takes clips, and so takes a picture as one frame.
    vae_takes_clips = False
    #: How many positions of the latents make one of the denoiser's tokens.
    latents_in_a_token = 4
    #: The pipeline's default number of frames, if it makes video.
    frames: int | None = None

    def check(self, pipeline: Any) -> None:
        """Refuse a variant that these conventions don't describe."""

    def size_step(self, pipeline: Any) -> int:
        """Heights and widths are multiples of this."""
        return 2 * pipeline.vae_scale_factor

    def resolution(self, pipeline: Any) -> int:
        return pipeline.default_sample_size * pipeline.vae_scale_factor

    def encode_text(self, pipeline: Any, caption: str, options: Mapping[str, Any]) -> dict[str, Tensor]:
        """One caption's tensors, without a batch dimension."""
        outputs = pipeline.encode_prompt(prompt=[caption], **{**self.text_options, **options})
        return {name: outputs[at][0] for name, at in self.text_outputs.items() if outputs[at] is not None}

    def text_shapes(self, config: Any, max_length: int | None) -> dict[str, tuple[int, ...]]:
        """For plans, the shapes that `encode_text` gives, from the denoiser's config."""
        length, width = self.text_size
        shapes = {
            "prompt_embeds": (max_length or length, config.get(width)),
            "pooled_prompt_embeds": (config.get("pooled_projection_dim"),),
        }
        return {name: shapes[name] for name in self.text_outputs}

    def text_arguments(self, text: Text) -> dict[str, Any]:
        """One caption's tensors as the pipeline takes them."""
        return {name: tensor[None] for name, tensor in text.items()}

    def normalise(self, vae: Any, latents: Tensor) -> Tensor:
        """From the VAE's latents to the denoiser's. It must be an affine map."""
        return (latents - (vae.config.get("shift_factor") or 0)) * vae.config.scaling_factor

    def denoise(
        self, model: Any, latents: Tensor, timesteps: Tensor, text: Text, size: tuple[int, int]
    ) -> Tensor:
        """The prediction, in the shape of `latents`. Timesteps run from 0, which is clean, to 1,000."""
        raise NotImplementedError


class Unconditional(Family):
    """It has no VAE and no captions, and draws one size."""

    pipelines = ("DDPMPipeline", "DDIMPipeline")
    is_flow = False
    text_outputs: ClassVar = {}

    def size_step(self, pipeline: Any) -> int:
        return 2 ** (len(pipeline.unet.config.block_out_channels) - 1)

    def resolution(self, pipeline: Any) -> int:
        return pipeline.unet.config.sample_size

    def denoise(
        self, model: Any, latents: Tensor, timesteps: Tensor, text: Text, size: tuple[int, int]
    ) -> Tensor:
        # A model that also learnt its variance has those channels last.
        return model(latents, timestep=timesteps).sample[:, : latents.shape[1]]


class StableDiffusion(Family):
    pipelines: ClassVar[tuple[str, ...]] = ("StableDiffusionPipeline",)
    is_flow = False
    text_options: ClassVar = {"num_images_per_prompt": 1, "do_classifier_free_guidance": False}
    text_size = (77, "cross_attention_dim")

    def check(self, pipeline: Any) -> None:
        if pipeline.unet.config.time_cond_proj_dim is not None:
            raise ConfigError(
                "this is a latent consistency model. Train on the model that it was distilled from."
            )
        if not hasattr(pipeline.scheduler, "alphas_cumprod"):
            raise ConfigError(
                f"lorakit doesn't know the noise schedule of a {type(pipeline.scheduler).__name__}. "
                "Pick another model, or train its unet with a loss= of your own."
            )

    def size_step(self, pipeline: Any) -> int:
        return max(8, pipeline.vae_scale_factor * 2 ** (len(pipeline.unet.config.block_out_channels) - 1))

    def resolution(self, pipeline: Any) -> int:
        return pipeline.unet.config.sample_size * pipeline.vae_scale_factor

    def normalise(self, vae: Any, latents: Tensor) -> Tensor:
        return latents * vae.config.scaling_factor

    def denoise(
        self, model: Any, latents: Tensor, timesteps: Tensor, text: Text, size: tuple[int, int]
    ) -> Tensor:
        return model(latents, timestep=timesteps, encoder_hidden_states=text["prompt_embeds"]).sample


class StableDiffusionXL(StableDiffusion):
    pipelines = ("StableDiffusionXLPipeline",)
    text_outputs: ClassVar = {"prompt_embeds": 0, "pooled_prompt_embeds": 2}

    def encode_text(self, pipeline: Any, caption: str, options: Mapping[str, Any]) -> dict[str, Tensor]:
        text = super().encode_text(pipeline, caption, options)
        is_zero = not caption and pipeline.config.force_zeros_for_empty_prompt
        return {name: torch.zeros_like(tensor) for name, tensor in text.items()} if is_zero else text

    def text_shapes(self, config: Any, max_length: int | None) -> dict[str, tuple[int, ...]]:
        pooled = config.projection_class_embeddings_input_dim - 6 * config.addition_time_embed_dim
        return super().text_shapes(config, max_length) | {"pooled_prompt_embeds": (pooled,)}

    def normalise(self, vae: Any, latents: Tensor) -> Tensor:
        has_statistics = vae.config.get("latents_mean") and vae.config.get("latents_std")
        return super().normalise(vae, _standardised(vae, latents) if has_statistics else latents)

    def denoise(
        self, model: Any, latents: Tensor, timesteps: Tensor, text: Text, size: tuple[int, int]
    ) -> Tensor:
        # The original size, the crop's corner and the target size, as the pipeline gives them.
        sizes = torch.tensor(
            [[*size, 0, 0, *size]] * len(latents), dtype=torch.float32, device=latents.device
        )
        return model(
            latents,
            timestep=timesteps,
            encoder_hidden_states=text["prompt_embeds"],
            added_cond_kwargs={"text_embeds": text["pooled_prompt_embeds"], "time_ids": sizes},
        ).sample


class StableDiffusion3(Family):
    pipelines = ("StableDiffusion3Pipeline",)
    text_outputs: ClassVar = {"prompt_embeds": 0, "pooled_prompt_embeds": 2}
    text_options: ClassVar = {"prompt_2": None, "prompt_3": None, "do_classifier_free_guidance": False}

    def text_shapes(self, config: Any, max_length: int | None) -> dict[str, tuple[int, ...]]:
        return super().text_shapes(config, 77 + (max_length or 256))  # CLIP's tokens come before T5's.

    def size_step(self, pipeline: Any) -> int:
        return pipeline.vae_scale_factor * pipeline.patch_size

    def denoise(
        self, model: Any, latents: Tensor, timesteps: Tensor, text: Text, size: tuple[int, int]
    ) -> Tensor:
        return model(
            hidden_states=latents,
            timestep=timesteps,
            encoder_hidden_states=text["prompt_embeds"],
            pooled_projections=text["pooled_prompt_embeds"],
        ).sample


class Flux(Family):
    pipelines = ("FluxPipeline",)
    text_outputs: ClassVar = {"prompt_embeds": 0, "pooled_prompt_embeds": 1}
    guides_by_default = False

    def denoise(
        self, model: Any, latents: Tensor, timesteps: Tensor, text: Text, size: tuple[int, int]
    ) -> Tensor:
        patches, words = pixel_unshuffle(latents, 2), text["prompt_embeds"]
        output = model(
            hidden_states=_as_tokens(patches),
            timestep=timesteps / 1000,
            guidance=_no_guidance(model, timesteps),
            encoder_hidden_states=words,
            pooled_projections=text["pooled_prompt_embeds"],
            img_ids=_positions(latents, 1, *patches.shape[2:]),
            txt_ids=torch.zeros(words.shape[1], 3, device=latents.device),
        ).sample
        return pixel_shuffle(output.mT.reshape(patches.shape), 2)


class Flux2(Family):
    pipelines = ("Flux2Pipeline", "Flux2KleinPipeline")
    latents_in_a_token = 1

    def normalise(self, vae: Any, latents: Tensor) -> Tensor:
        """Its latents are patches already, standardised by a batch norm's statistics."""
        deviation = (vae.bn.running_var + vae.config.batch_norm_eps).sqrt()
        return (pixel_unshuffle(latents, 2) - vae.bn.running_mean[:, None, None]) / deviation[:, None, None]

    def denoise(
        self, model: Any, latents: Tensor, timesteps: Tensor, text: Text, size: tuple[int, int]
    ) -> Tensor:
        words = text["prompt_embeds"]
        output = model(
            hidden_states=_as_tokens(latents),
            timestep=timesteps / 1000,
            guidance=_no_guidance(model, timesteps),
            encoder_hidden_states=words,
            img_ids=_positions(latents, 1, *latents.shape[2:], 1).expand(len(latents), -1, -1),
            txt_ids=_positions(latents, 1, 1, 1, words.shape[1]).expand(len(latents), -1, -1),
        ).sample
        return output.mT.reshape(latents.shape)


class QwenImage(Family):
    pipelines = ("QwenImagePipeline",)
    text_options: ClassVar = {"max_sequence_length": 512}
    pads_captions = False
    guides_by_default = False
    vae_takes_clips = True

    def normalise(self, vae: Any, latents: Tensor) -> Tensor:
        return _standardised(vae, latents)[:, :, 0]

    def denoise(
        self, model: Any, latents: Tensor, timesteps: Tensor, text: Text, size: tuple[int, int]
    ) -> Tensor:
        patches = pixel_unshuffle(latents, 2)
        output = model(
            hidden_states=_as_tokens(patches),
            timestep=timesteps / 1000,
            guidance=_no_guidance(model, timesteps),
            # A batch's captions are equally long, so they need no mask.
            encoder_hidden_states=text["prompt_embeds"],
            img_shapes=[[(1, *patches.shape[2:])]] * len(latents),
        ).sample
        return pixel_shuffle(output.mT.reshape(patches.shape), 2)


class ZImage(Family):
    pipelines = ("ZImagePipeline",)
    text_options: ClassVar = {"do_classifier_free_guidance": False}
    text_size = (512, "cap_feat_dim")
    pads_captions = False

    def resolution(self, pipeline: Any) -> int:
        return 1024

    def text_arguments(self, text: Text) -> dict[str, Any]:
        return {name: [tensor] for name, tensor in text.items()}

    def denoise(
        self, model: Any, latents: Tensor, timesteps: Tensor, text: Text, size: tuple[int, int]
    ) -> Tensor:
        # Its time runs from noise at 0 to the picture at 1, so its velocity has the opposite sign.
        outputs = model(
            list(latents[:, :, None]), t=1 - timesteps / 1000, cap_feats=list(text["prompt_embeds"])
        )
        return -torch.stack(list(outputs[0]))[:, :, 0]


class Wan(Family):
    pipelines = ("WanPipeline",)
    text_options: ClassVar = {"do_classifier_free_guidance": False, "max_sequence_length": 512}
    text_size = (512, "text_dim")
    vae_takes_clips = True
    frames = 81

    def check(self, pipeline: Any) -> None:
        if pipeline.config.get("boundary_ratio") is not None:
            raise ConfigError(
                "this Wan pipeline has two denoisers, and lorakit trains one. Use Wan 2.1 or 2.2 5B."
            )

    def size_step(self, pipeline: Any) -> int:
        return pipeline.vae_scale_factor_spatial * pipeline.transformer.config.patch_size[1]

    def resolution(self, pipeline: Any) -> int:
        return 640  # It has about the area of the pipeline's 480 x 832.

    def normalise(self, vae: Any, latents: Tensor) -> Tensor:
        return _standardised(vae, latents)

    def denoise(
        self, model: Any, latents: Tensor, timesteps: Tensor, text: Text, size: tuple[int, int]
    ) -> Tensor:
        return model(
            hidden_states=latents, timestep=timesteps, encoder_hidden_states=text["prompt_embeds"]
        ).sample


FAMILIES = (
    StableDiffusion,
    StableDiffusionXL,
    StableDiffusion3,
    Flux,
    Flux2,
    QwenImage,
    ZImage,
    Wan,
    Unconditional,
)


def family_of(pipeline_class: str) -> Family:
    known = {name: family for family in FAMILIES for name in family.pipelines}
    if pipeline_class not in known:
        raise ConfigError(
            f"lorakit doesn't know the conventions of a {pipeline_class}. It knows {', '.join(known)}. "
            "Use one of those, or train its denoiser with a loss= of your own."
        )
    return known[pipeline_class]()


def _standardised(vae: Any, latents: Tensor) -> Tensor:
    shape = (-1, *[1] * (latents.ndim - 2))
    mean, deviation = (
        latents.new_tensor(vae.config[name]).view(shape) for name in ("latents_mean", "latents_std")
    )
    return (latents - mean) / deviation


def _as_tokens(patches: Tensor) -> Tensor:
    return patches.flatten(2).mT


def _positions(like: Tensor, *sizes: int) -> Tensor:
    """The coordinates of every point of a grid."""
    return torch.cartesian_prod(*(torch.arange(size, device=like.device) for size in sizes))


def _no_guidance(model: Any, timesteps: Tensor) -> Tensor | None:
    """A distilled model is told its guidance scale. The target is unguided, which is a scale of 1."""
    return torch.ones_like(timesteps) if model.config.get("guidance_embeds") else None
