"""Tiny random diffusers pipelines of each family, made with no network.

Each draws 32x32 pictures from 8x8 latents, except "ddpm", which has no VAE. Every scale, shift and statistic
is far from neutral, so that code which forgets one gets another result.
"""

from functools import partial
from pathlib import Path

import diffusers
import torch
import transformers
from tokenizers.processors import TemplateProcessing

import lorakit as lk

#: FLUX.2 gives a message's content as a list of parts, and the other families give a string.
CHAT_TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role }}\n"
    "{{ message.content if message.content is string else message.content[0].text }}</s>"
    "{% endfor %}{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
_TOKENS = {"vocab_size": 512, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 2}
_TEXT_WIDTH = 16
_TEXT_LAYERS = {**_TOKENS, "hidden_size": _TEXT_WIDTH, "intermediate_size": 32, "num_attention_heads": 2}
_CLIP_LENGTH = 16
_HEADS = {"num_attention_heads": 4, "attention_head_dim": 16}
_BETAS = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear", "steps_offset": 1}
_IMAGE_VAE = {
    "down_block_types": ("DownEncoderBlock2D",) * 3,
    "up_block_types": ("UpDecoderBlock2D",) * 3,
    "block_out_channels": (8, 16, 16),
    "layers_per_block": 1,
    "latent_channels": 4,
    "norm_num_groups": 4,
    "sample_size": 32,
}
_VIDEO_VAE = {
    "base_dim": 8,
    "z_dim": 4,
    "dim_mult": [1, 2, 2],
    "num_res_blocks": 1,
    "temperal_downsample": [True, True],
    "latents_mean": [0.3, -0.2, 0.1, -0.4],
    "latents_std": [0.3, 0.5, 0.4, 0.6],
}


def _tokenizer(length=512, template="<s> $A </s>"):
    """The bundled tokenizer. CLIP pools its output at the end token, so the default template adds one."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        lk.bundled("tiny-decoder"), model_max_length=length
    )
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        single=template, special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    return tokenizer


def _chat_tokenizer():
    tokenizer = _tokenizer(template="$A")
    tokenizer.chat_template = CHAT_TEMPLATE
    return tokenizer


def _clip(model_class=transformers.CLIPTextModel):
    config = transformers.CLIPTextConfig(
        **_TEXT_LAYERS, num_hidden_layers=2, max_position_embeddings=_CLIP_LENGTH, projection_dim=_TEXT_WIDTH
    )
    return model_class(config)


def _t5(model_class=transformers.T5EncoderModel):
    config = model_class.config_class(
        vocab_size=512, d_model=2 * _TEXT_WIDTH, d_kv=8, d_ff=32, num_layers=1, num_heads=2, dropout_rate=0.0
    )
    return model_class(config)


def _decoder_settings(layers):
    """The default initialisation is so small that a token's state would hardly depend on earlier tokens."""
    return {**_TEXT_LAYERS, "num_hidden_layers": layers, "num_key_value_heads": 1, "initializer_range": 0.2}


def _qwen3(model_class, layers):
    return model_class(transformers.Qwen3Config(**_decoder_settings(layers), head_dim=8))


def _narrow_posterior(vae):
    """Make the spread as small as a trained VAE's. A random VAE's spread of 1 hides the picture."""
    last_layer = vae.encoder.conv_out if vae.quant_conv is None else vae.quant_conv
    last_layer.bias.data[4:] -= 8
    return vae


def _vae(scaling_factor, shift_factor=None):
    """The families whose latents have a shift also have no convolutions around the latents."""
    quant_convs = shift_factor is None
    vae = diffusers.AutoencoderKL(
        **_IMAGE_VAE,
        scaling_factor=scaling_factor,
        shift_factor=shift_factor,
        use_quant_conv=quant_convs,
        use_post_quant_conv=quant_convs,
    )
    return _narrow_posterior(vae)


def _flux2_vae():
    vae = diffusers.AutoencoderKLFlux2(**_IMAGE_VAE)
    vae.bn.running_mean.uniform_(-0.4, 0.4)
    vae.bn.running_var.uniform_(0.1, 0.4)
    return _narrow_posterior(vae)


def _unet(**settings):
    return diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(32, 64),
        layers_per_block=1,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        attention_head_dim=2,
        norm_num_groups=8,
        **settings,
    )


def _scheduler_shifted_by_size(**settings):
    return diffusers.FlowMatchEulerDiscreteScheduler(
        use_dynamic_shifting=True, base_image_seq_len=4, max_image_seq_len=64, **settings
    )


def _sd(prediction_type):
    return diffusers.StableDiffusionPipeline(
        vae=_vae(2.5),
        text_encoder=_clip(),
        tokenizer=_tokenizer(_CLIP_LENGTH),
        unet=_unet(cross_attention_dim=_TEXT_WIDTH),
        scheduler=diffusers.DDIMScheduler(
            **_BETAS, prediction_type=prediction_type, clip_sample=False, set_alpha_to_one=False
        ),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )


def _sdxl():
    return diffusers.StableDiffusionXLPipeline(
        vae=_vae(3.0),
        text_encoder=_clip(),
        text_encoder_2=_clip(transformers.CLIPTextModelWithProjection),
        tokenizer=_tokenizer(_CLIP_LENGTH),
        tokenizer_2=_tokenizer(_CLIP_LENGTH),
        unet=_unet(
            cross_attention_dim=2 * _TEXT_WIDTH,
            use_linear_projection=True,
            addition_embed_type="text_time",
            addition_time_embed_dim=8,
            projection_class_embeddings_input_dim=6 * 8 + _TEXT_WIDTH,
        ),
        scheduler=diffusers.EulerDiscreteScheduler(**_BETAS, timestep_spacing="leading"),
    )


def _sd3():
    return diffusers.StableDiffusion3Pipeline(
        vae=_vae(1.8, 0.3),
        text_encoder=_clip(transformers.CLIPTextModelWithProjection),
        text_encoder_2=_clip(transformers.CLIPTextModelWithProjection),
        text_encoder_3=_t5(),
        tokenizer=_tokenizer(_CLIP_LENGTH),
        tokenizer_2=_tokenizer(_CLIP_LENGTH),
        tokenizer_3=_tokenizer(),
        transformer=diffusers.SD3Transformer2DModel(
            **_HEADS,
            sample_size=8,
            in_channels=4,
            out_channels=4,
            num_layers=2,
            joint_attention_dim=2 * _TEXT_WIDTH,
            caption_projection_dim=64,
            pooled_projection_dim=2 * _TEXT_WIDTH,
            pos_embed_max_size=16,
        ),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
    )


def _flux():
    return diffusers.FluxPipeline(
        vae=_vae(2.2, -0.25),
        text_encoder=_clip(),
        text_encoder_2=_t5(),
        tokenizer=_tokenizer(_CLIP_LENGTH),
        tokenizer_2=_tokenizer(),
        transformer=diffusers.FluxTransformer2DModel(
            **_HEADS,
            in_channels=16,
            num_layers=1,
            num_single_layers=1,
            joint_attention_dim=2 * _TEXT_WIDTH,
            pooled_projection_dim=_TEXT_WIDTH,
            guidance_embeds=True,
            axes_dims_rope=(4, 6, 6),
        ),
        scheduler=_scheduler_shifted_by_size(shift=3.0),
    )


def _flux2_parts(guidance_embeds):
    transformer = diffusers.Flux2Transformer2DModel(
        **_HEADS,
        in_channels=16,
        num_layers=1,
        num_single_layers=1,
        joint_attention_dim=3 * _TEXT_WIDTH,
        timestep_guidance_channels=32,
        axes_dims_rope=(4, 4, 4, 4),
        guidance_embeds=guidance_embeds,
    )
    return {
        "vae": _flux2_vae(),
        "tokenizer": _chat_tokenizer(),
        "transformer": transformer,
        "scheduler": _scheduler_shifted_by_size(shift=3.0),
    }


def _flux2():
    """A tokenizer stands in for the PixtralProcessor, which needs torchvision."""
    config = transformers.Mistral3Config(
        # The pipeline reads the states after layers 10, 20 and 30.
        text_config={"model_type": "mistral", **_decoder_settings(31), "head_dim": 8, "sliding_window": None},
        vision_config={
            "model_type": "pixtral",
            "hidden_size": 8,
            "intermediate_size": 8,
            "num_hidden_layers": 1,
            "num_attention_heads": 1,
            "image_size": 8,
            "patch_size": 4,
        },
    )
    text_encoder = transformers.Mistral3ForConditionalGeneration(config)
    return diffusers.Flux2Pipeline(text_encoder=text_encoder, **_flux2_parts(guidance_embeds=True))


def _flux2_klein():
    # The pipeline reads the states after layers 9, 18 and 27.
    text_encoder = _qwen3(transformers.Qwen3ForCausalLM, 28)
    return diffusers.Flux2KleinPipeline(text_encoder=text_encoder, **_flux2_parts(guidance_embeds=False))


def _qwen_image():
    config = transformers.Qwen2_5_VLConfig(
        text_config={
            **_decoder_settings(2),
            "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]},
        },
        vision_config={
            "depth": 1,
            "hidden_size": 8,
            "intermediate_size": 8,
            "num_heads": 1,
            "out_hidden_size": _TEXT_WIDTH,
            "patch_size": 2,
        },
    )
    return diffusers.QwenImagePipeline(
        vae=_narrow_posterior(diffusers.AutoencoderKLQwenImage(**_VIDEO_VAE)),
        text_encoder=transformers.Qwen2_5_VLForConditionalGeneration(config),
        tokenizer=_chat_tokenizer(),
        transformer=diffusers.QwenImageTransformer2DModel(
            **_HEADS,
            in_channels=16,
            out_channels=4,
            num_layers=2,
            joint_attention_dim=_TEXT_WIDTH,
            axes_dims_rope=(4, 6, 6),
        ),
        scheduler=_scheduler_shifted_by_size(max_shift=0.9, shift_terminal=0.02),
    )


def _z_image():
    transformer = diffusers.ZImageTransformer2DModel(
        in_channels=4,
        dim=64,
        n_layers=2,
        n_refiner_layers=1,
        n_heads=4,
        n_kv_heads=4,
        cap_feat_dim=_TEXT_WIDTH,
        axes_dims=[4, 6, 6],
        axes_lens=[1024, 64, 64],
    )
    # diffusers starts these at zero, which would hide a mistake in the padding.
    transformer.x_pad_token.data.normal_()
    transformer.cap_pad_token.data.normal_()
    return diffusers.ZImagePipeline(
        vae=_vae(2.0, 0.2),
        text_encoder=_qwen3(transformers.Qwen3Model, 2),
        tokenizer=_chat_tokenizer(),
        transformer=transformer,
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
    )


def _wan():
    return diffusers.WanPipeline(
        vae=_narrow_posterior(diffusers.AutoencoderKLWan(**_VIDEO_VAE, scale_factor_spatial=4)),
        text_encoder=_t5(transformers.UMT5EncoderModel),
        tokenizer=_tokenizer(),
        transformer=diffusers.WanTransformer3DModel(
            **_HEADS,
            in_channels=4,
            out_channels=4,
            text_dim=2 * _TEXT_WIDTH,
            freq_dim=32,
            ffn_dim=128,
            num_layers=2,
            rope_max_seq_len=64,
        ),
        scheduler=diffusers.UniPCMultistepScheduler(
            prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0
        ),
    )


def _ddpm():
    unet = diffusers.UNet2DModel(
        sample_size=32,
        block_out_channels=(32, 32),
        layers_per_block=1,
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
        attention_head_dim=32,
        norm_num_groups=8,
    )
    return diffusers.DDPMPipeline(unet=unet, scheduler=diffusers.DDPMScheduler(beta_end=0.015))


_BUILDERS = {
    "sd": partial(_sd, "epsilon"),
    "sd-v": partial(_sd, "v_prediction"),
    "sdxl": _sdxl,
    "sd3": _sd3,
    "flux": _flux,
    "flux2": _flux2,
    "flux2-klein": _flux2_klein,
    "qwen-image": _qwen_image,
    "z-image": _z_image,
    "wan": _wan,
    "ddpm": _ddpm,
}
PIPELINES = tuple(_BUILDERS)


def tiny_pipeline(name: str, folder: Path) -> Path:
    """Save the pipeline in the folder. Its weights are the same on every call."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        _BUILDERS[name]().save_pretrained(folder)
    return folder
