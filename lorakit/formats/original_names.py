"""What a denoiser's layers are called in its authors' own code, whose names kohya and ComfyUI use.

A rule is a regex for the start of diffusers' name, and its replacement. The first rule that matches applies.
Layers that get the same name are one fused layer there, with their outputs in the order of the rules.
"""

import re
from collections import defaultdict
from typing import Any

_Rules = dict[str, str]

_DOUBLE, _SINGLE = r"transformer_blocks\.(\d+)\.", r"single_transformer_blocks\.(\d+)\."
_FINAL_LAYER = {"norm_out.linear": "final_layer.adaLN_modulation.1", "proj_out": "final_layer.linear"}


def _within(ours: str, theirs: str, rules: _Rules) -> _Rules:
    return {ours + name: theirs + original for name, original in rules.items()}


def _joint_attention(image: str, text: str) -> _Rules:
    return {
        **{f"attn.to_{part}": f"{image}.qkv" for part in "qkv"},
        **{f"attn.add_{part}_proj": f"{text}.qkv" for part in "qkv"},
        "attn.to_out.0": f"{image}.proj",
        "attn.to_add_out": f"{text}.proj",
    }


_FLUX_DOUBLE = {
    **_joint_attention("img_attn", "txt_attn"),
    "norm1.linear": "img_mod.lin",
    "norm1_context.linear": "txt_mod.lin",
    "ff.(?:net.0.proj|linear_in)": "img_mlp.0",
    "ff.(?:net.2|linear_out)": "img_mlp.2",
    "ff_context.(?:net.0.proj|linear_in)": "txt_mlp.0",
    "ff_context.(?:net.2|linear_out)": "txt_mlp.2",
}
_FLUX_SINGLE = {
    **dict.fromkeys(("attn.to_qkv_mlp_proj", "attn.to_q", "attn.to_k", "attn.to_v", "proj_mlp"), "linear1"),
    "(?:proj_out|attn.to_out)": "linear2",
    "norm.linear": "modulation.lin",
}
_FLUX = {
    **_within(_DOUBLE, r"double_blocks.\1.", _FLUX_DOUBLE),
    **_within(_SINGLE, r"single_blocks.\1.", _FLUX_SINGLE),
    **{
        rf"time_\w+\.{ours}_embedder.linear_{number}": f"{theirs}_in.{side}_layer"
        for ours, theirs in (("timestep", "time"), ("text", "vector"), ("guidance", "guidance"))
        for number, side in ((1, "in"), (2, "out"))
    },
    r"(\w+_stream_modulation\w*)\.linear": r"\1.lin",
    "x_embedder": "img_in",
    "context_embedder": "txt_in",
    **_FINAL_LAYER,
}
_SD3_BLOCK = {
    **_joint_attention("x_block.attn", "context_block.attn"),
    **{f"attn2.to_{part}": "x_block.attn2.qkv" for part in "qkv"},
    "attn2.to_out.0": "x_block.attn2.proj",
    "norm1.linear": "x_block.adaLN_modulation.1",
    "norm1_context.linear": "context_block.adaLN_modulation.1",
    "ff.net.0.proj": "x_block.mlp.fc1",
    "ff.net.2": "x_block.mlp.fc2",
    "ff_context.net.0.proj": "context_block.mlp.fc1",
    "ff_context.net.2": "context_block.mlp.fc2",
}
_SD3 = {
    **_within(_DOUBLE, r"joint_blocks.\1.", _SD3_BLOCK),
    **_within("time_text_embed.timestep_embedder.linear_", "t_embedder.mlp.", {"1": "0", "2": "2"}),
    **_within("time_text_embed.text_embedder.linear_", "y_embedder.mlp.", {"1": "0", "2": "2"}),
    "pos_embed.proj": "x_embedder.proj",
    **_FINAL_LAYER,
}
_WAN_ATTENTION = {"to_q": "q", "to_k": "k", "to_v": "v", "to_out.0": "o"}
_WAN_BLOCK = {
    **_within("attn1.", "self_attn.", _WAN_ATTENTION),
    **_within("attn2.", "cross_attn.", _WAN_ATTENTION | {"add_k_proj": "k_img", "add_v_proj": "v_img"}),
    "ffn.net.0.proj": "ffn.0",
    "ffn.net.2": "ffn.2",
}
_WAN = {
    **_within(r"blocks\.(\d+)\.", r"blocks.\1.", _WAN_BLOCK),
    **_within(r"condition_embedder.(time|text)_embedder.linear_", r"\1_embedding.", {"1": "0", "2": "2"}),
    **_within("condition_embedder.image_embedder.ff.net.", "img_emb.proj.", {"0.proj": "1", "2": "3"}),
    "condition_embedder.time_proj": "time_projection.1",
    "proj_out": "head.head",
}
_Z_IMAGE = {
    **{rf"(.*\.attention)\.to_{part}": r"\1.qkv" for part in "qkv"},
    r"(.*\.attention)\.to_out.0": r"\1.out",
    "all_(x_embedder|final_layer).2-1": r"\1",
}
_RESNET = {
    "conv1": "in_layers.2",
    "conv2": "out_layers.3",
    "time_emb_proj": "emb_layers.1",
    "conv_shortcut": "skip_connection",
}
_TRANSFORMERS = {
    "FluxTransformer2DModel": _FLUX,
    "Flux2Transformer2DModel": _FLUX,
    "SD3Transformer2DModel": _SD3,
    "QwenImageTransformer2DModel": {},
    "WanTransformer3DModel": _WAN,
    "ZImageTransformer2DModel": _Z_IMAGE,
}
UNET = "UNet2DConditionModel"
DENOISERS = (UNET, *_TRANSFORMERS)


def denoiser_class(model: Any) -> str | None:
    """Which of `DENOISERS` the model is, also if it is a subclass."""
    return next((kind.__name__ for kind in type(model).__mro__ if kind.__name__ in DENOISERS), None)


def original_layers(model: Any, layers: list[str]) -> dict[str, list[str]]:
    """For each original name, those of diffusers' `layers` that it stands for."""
    kind = denoiser_class(model)
    rules = _unet_rules(model) if kind == UNET else _TRANSFORMERS[str(kind)]
    found, left = defaultdict(list), dict.fromkeys(layers)
    for pattern, replacement in rules.items():
        for match in filter(None, map(re.compile(pattern).match, list(left))):
            found[match.expand(replacement) + match.string[match.end() :]].append(match.string)
            del left[match.string]
    return {name: [name] for name in left} | found


def _unet_rules(unet: Any) -> _Rules:
    """The original UNet numbers its stages in one sequence for each side."""
    rules = {"conv_in": "input_blocks.0.0", "conv_out": "out.2", "mid_block.attentions.0": "middle_block.1"}
    rules |= _within("time_embedding.linear_", "time_embed.", {"1": "0", "2": "2"})
    rules |= _within("add_embedding.linear_", "label_emb.0.", {"1": "0", "2": "2"})
    rules |= _within("mid_block.resnets.0.", "middle_block.0.", _RESNET)
    rules |= _within("mid_block.resnets.1.", "middle_block.2.", _RESNET)
    for side, theirs, stage in (("down", "input_blocks", 0), ("up", "output_blocks", -1)):
        for number, block in enumerate(getattr(unet, f"{side}_blocks")):
            ours = f"{side}_blocks.{number}"
            for layer in range(len(block.resnets)):
                stage += 1
                rules |= _within(f"{ours}.resnets.{layer}.", f"{theirs}.{stage}.0.", _RESNET)
                rules[rf"{ours}.attentions.{layer}\."] = f"{theirs}.{stage}.1."
            if side == "down":
                stage += 1
                rules[f"{ours}.downsamplers.0.conv"] = f"{theirs}.{stage}.0.op"
            else:
                rules[f"{ours}.upsamplers.0"] = f"{theirs}.{stage}.{1 + hasattr(block, 'attentions')}"
    return rules
