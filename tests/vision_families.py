"""Each of transformers' image-text-to-text models at a tiny size, with its own kind of processor."""

import copy
import inspect
import re
import sys
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from causal_families import SPECIAL as SPECIAL_DECODERS
from causal_families import tiny_settings
from PIL import Image
from tiny_models import byte_tokenizer
from transformers.models.auto.feature_extraction_auto import FEATURE_EXTRACTOR_MAPPING_NAMES
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES
from transformers.models.auto.video_processing_auto import VIDEO_PROCESSOR_MAPPING_NAMES
from transformers.utils import is_torchvision_available

from lorakit.compat.video_processor import optional_video_processor, stored_video_settings

ALL = tuple(MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)
_MOST_PARAMETERS = 20_000_000
_VOCABULARY = 384  # every byte, and room for any family's special tokens

_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{% if part.type == 'image' %}PICTURE{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

#: A tile has 32 by 32 pixels, in 16 patches. These apply to a config and to a processor alike.
_SIZES = {
    _VOCABULARY: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
    2048: "max_position_embeddings",
    64: "projection_dim projector_hidden_size text_hidden_size encoder_hidden_size image_text_hidden_size "
    "alignment_intermediate_size projection_intermediate_size projection_hidden_size projection_hidden_dim "
    "adapter_in_dim adapter_out_dim adapter_input_size moe_hidden_size mlp_dim image_token_embed_dim "
    "vision_hidden_size num_embeddings codebook_size position_embedding_size",
    32: "image_size img_size tile_size scale_resolution base_channels latent_channels output_channels "
    "resolution",
    16: "num_position_embeddings num_patches image_seq_length num_image_tokens resampler_head_dim",
    8: "patch_size encoder_patch_size",
    4: "image_seq_len num_query_tokens resampler_n_latents resampler_n_heads latent_query_num max_patches "
    "pos_emb_height pos_emb_width posemb_grid_size max_slice_nums max_tiles max_crops",
    1: "resampler_depth num_res_blocks num_global_layers",
}
_SIZE_OF = {name: size for size, names in _SIZES.items() for name in names.split()}
_SIZE_OF["image_grid_pinpoints"] = [[32, 64], [64, 32], [64, 64]]
_TILE = {"height": 32, "width": 32}
_PIXELS = {"shortest_edge": 16 * 16, "longest_edge": 64 * 64}


class Recipe(NamedTuple):
    """What the general rules can't guess about a family."""

    #: The family whose processor it uses, if transformers lists none or the wrong one.
    like: str | None = None
    #: Settings of the config, of the image processor and of the processor.
    config: dict[str, Any] | None = None
    pictures: dict[str, Any] | None = None
    processor: dict[str, Any] | None = None
    #: What the chat template writes for a picture.
    placeholder: str | None = None
    #: The token that each id in the config stands for, by the id's name without "_token_id".
    tokens: dict[str, str] | None = None


_CLIP = {"num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"}
_WINDOWS = Recipe(config={"vision_config": {"window_size": 32, "fullatt_block_indexes": [1, 3]}})
_ONE_FRAME = {"temporal_patch_size": 1}
_SAM = {"image_size": 1024, "patch_size": 16, "num_hidden_layers": 1, "downsample_channels": [32, 64]}
_WHOLE_PAGE = {"tile_size": 768, "size": {"height": 1024, "width": 1024}}
_OMNI = "<vision_bos><image><vision_eos>"
_IDEFICS3 = Recipe(pictures={"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}})
_GEMMA3 = Recipe(config={"mm_tokens_per_image": 4}, processor={"image_seq_length": 4})
_GEMMA4 = Recipe(
    config={"vision_config": {"pooling_kernel_size": 2}},
    pictures={"max_soft_tokens": 70, "pooling_kernel_size": 2},
)
_PIXTRAL = Recipe(pictures={"size": {"longest_edge": 64}}, processor={"spatial_merge_size": 2})
_INTERNVL = Recipe(processor={"image_seq_length": 4}, tokens={"image": "<context_image>"})
_INKLING = Recipe(pictures={"size": {"height": 16, "width": 16}})
_MOLMO = Recipe(
    config={"adapter_config": {"vision_feature_layer": [3, 1]}},
    pictures={"overlap_margins": [1, 1]},
    tokens={"image_patch": "<im_patch>", "image_start": "<im_start>", "image_end": "<im_end>"},
)
_MUSE = Recipe(config={"out_hidden_size": 256})
_QUERIES = Recipe(placeholder="")
_RECIPES = {
    "apertus1p5": Recipe(
        config={
            "audio_config": {"codebook_dim": 64, "codebook_size": 4},
            "vision_config": {"codebook_size": 60},
            "image_token_offset": 320,
            "audio_token_offset": 380,
        },
        pictures={"size": {"min_pixels": 32 * 32, "max_pixels": 64 * 64}},
    ),
    "aria": Recipe(
        config={
            "vision_config": {"image_size": 980, "patch_size": 196},
            "projector_patch_to_query_dict": {25: 4},
        },
        processor={"size_conversion": {980: 4}},
    ),
    "aya_vision": Recipe(processor={"downsample_factor": 2}, tokens={"image": "<|IMG_PATCH|>"}),
    "blip-2": _QUERIES,
    "chameleon": Recipe(config={"vq_config": {"channel_multiplier": [1] * 4, "embed_dim": 32}}),
    "cohere2_vision": Recipe(pictures={"patch_size": 2}),
    "cohere_compass": Recipe(
        config={
            "text_config": {
                "rope_parameters": {
                    "full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]}
                }
            }
        },
    ),
    "cosmos3_omni": Recipe(like="qwen3_vl"),
    "deepseek_ocr2": Recipe(
        config={
            "text_config": {"mlp_layer_types": ["dense", "sparse"] * 2},
            "vision_config": {"sam_config": _SAM},
        },
        pictures=_WHOLE_PAGE,
        processor={"patch_size": 16},
    ),
    "deepseek_vl_hybrid": Recipe(pictures={"high_res_size": {"height": 32, "width": 32}}),
    "diffusion_gemma": _GEMMA4._replace(like="gemma4"),
    "dots3_note": Recipe(
        config={
            "vision_config": {"mlp_layer_types": ["dense"] * 4},
            "text_config": {"per_layer_config": {}, "head_dim": 16},
        },
        pictures=_ONE_FRAME,
    ),
    "emu3": Recipe(
        config={"vq_config": {"channel_multiplier": [2] * 4}},
        pictures={"min_pixels": 16 * 16, "max_pixels": 32 * 32},
        tokens={"row_end": "<|extra_200|>"},
    ),
    "ernie4_5_vl_moe": Recipe(config={"text_config": {"moe_intermediate_size": [64, 32]}}),
    "exaone4_5": _WINDOWS,
    "fast_vlm": Recipe(
        like="llava",
        config={
            "vision_config": {
                "architecture": "fastvit_mci3",
                "model_args": {"layers": [1] * 5, "embed_dims": [32] * 5, "inference_mode": True},
                "hidden_size": 64,
            }
        },
        pictures={"size": {"shortest_edge": 128}, "crop_size": 128},
        processor={"patch_size": 64},
    ),
    "florence2": Recipe(config={"vision_config": {"embed_dim": [32] * 4, "depths": [1] * 4}}),
    "fuyu": Recipe(tokens={"image": "|SPEAKER|", "newline": "|NEWLINE|"}, placeholder=""),
    "gemma3": _GEMMA3,
    "gemma3n": Recipe(
        config={
            "vision_config": {"model_args": {"channel_multiplier": 0.05}, "hidden_size": 2048}
            | {"vocab_offset": 261, "vocab_size": 100},
            "audio_config": {"conf_num_hidden_layers": 1, "vocab_offset": 361, "vocab_size": 23},
            "text_config": {"intermediate_size": 64},
        },
        processor={"image_seq_length": 256},
    ),
    "gemma4": _GEMMA4,
    "gemma4_unified": _GEMMA4,
    "glm4v_moe": Recipe(like="glm4v"),
    "glm5_next": Recipe(config={"text_config": {"qk_rope_head_dim": 0}}),
    "glm_ocr": Recipe(like="glm46v"),
    "glmga": Recipe(like="glm46v"),
    "granite4_vision": Recipe(
        config={"downsample_rate": "1/2", "deepstack_layer_map": [[-1, 0]], "spatial_target_layers": [1, 2]},
        processor=_CLIP | {"downsample_rate": "1/2"},
    ),
    "granite_docling": Recipe(processor={"image_seq_len": 1}),
    "hunyuan_vl": Recipe(placeholder="<image_start><image><image_end>"),
    "hy_v4_vl": Recipe(config={"text_config": {"rope_parameters": {"mrope_section": [2, 1, 1]}}}),
    "hyperclovax_vision_v2": _WINDOWS,
    "idefics2": Recipe(pictures={"size": {"shortest_edge": 16, "longest_edge": 32}}),
    "idefics3": _IDEFICS3,
    "inkling2": _INKLING,
    "inkling2_loop": _INKLING,
    "instructblip": _QUERIES,
    "internvl": _INTERNVL,
    "lighton_ocr": _PIXTRAL,
    "llama4": Recipe(
        config={
            "vision_config": {
                "intermediate_size": 256,
                "vision_output_dim": 64,
                "projector_input_dim": 64,
                "projector_output_dim": 64,
            }
        },
        tokens={"image": "<|patch|>"},
    ),
    "llava": Recipe(processor=_CLIP),
    "llava_next": Recipe(processor=_CLIP),
    "llava_next_video": Recipe(processor=_CLIP),
    "llava_onevision": Recipe(processor={"vision_feature_select_strategy": "full"}),
    "llava_onevision1_5": Recipe(pictures=_ONE_FRAME),
    "minimax_m3_vl": Recipe(
        tokens={
            "image": "]<]image[>[",
            "video": "]<]video[>[",
            "vision_start": "]<]start of image[>[",
            "vision_end": "]<]end of image[>[",
        },
        config={"merged_hidden_size": 256},
    ),
    "mistral3": _PIXTRAL,
    "mistral_large4": _PIXTRAL,
    "mllama": Recipe(
        config={
            "vision_config": {"intermediate_layers_indices": [1], "vision_output_dim": 128},
            "text_config": {"cross_attention_layers": [1, 3]},
        }
    ),
    "molmo2": _MOLMO,
    "molmo3": _MOLMO._replace(tokens=None),
    "muse_glimmer": _MUSE,
    "muse_spark": Recipe(config={"out_hidden_size": 256, "audio_config": {"hidden_sizes": [16] * 4}}),
    "nemotron_h_omni": Recipe(
        config={"vision_config": {"video_temporal_patch_size": 2, "max_img_size": 128}},
        pictures={"min_num_patches": 4, "max_num_patches": 64},
    ),
    "ovis2": Recipe(tokens={"image": "<IMG_ATOM>"}),
    "paligemma": Recipe(pictures={"image_seq_length": 16}),
    "perception_lm": Recipe(
        config={
            "vision_config": {
                "architecture": "vit_pe_core_large_patch14_336",
                "model_args": {"embed_dim": 64, "img_size": [32, 32], "patch_size": 8, "depth": 2}
                | {"num_heads": 4, "global_pool": "", "use_post_transformer_norm": False},
            },
            "projector_pooling_ratio": 2,
        },
        pictures={"max_num_tiles": 4},
    ),
    "pp_chart2table": Recipe(placeholder="<imgpad>", tokens={"image": "<imgpad>"}),
    "qianfan_ocr": _INTERNVL._replace(placeholder="<image>"),
    "qwen2_5_omni_thinker": Recipe(like="qwen2_5_omni", config=_WINDOWS.config, placeholder=_OMNI),
    "qwen2_5_vl": _WINDOWS,
    "qwen3_omni_moe_thinker": Recipe(like="qwen3_omni_moe", placeholder=_OMNI),
    "qwen3_vl_moe": Recipe(like="qwen3_vl"),
    "qwen4_exp": Recipe(
        config={
            "text_config": {
                "indexer_n_heads": 2,
                "indexer_kv_heads": 1,
                "indexer_head_dim": 16,
                "indexer_budget": 16,
                "indexer_compress_ratio": 2,
            }
        }
    ),
    "shieldgemma2": _GEMMA3,
    "smolvlm": _IDEFICS3,
    "step3p7": Recipe(
        config={
            "vision_config": {"image_size": 112, "patch_size": 14},
            "text_config": {"sliding_window": 16},
        },
        pictures={"size": {"height": 112, "width": 112}, "patch_size": 56},
    ),
    "unlimited_ocr": Recipe(
        config={"vision_config": {"sam_config": _SAM}}, pictures=_WHOLE_PAGE, processor={"patch_size": 16}
    ),
    "video_llava": Recipe(processor=_CLIP),
    "vipllava": Recipe(config={"vision_feature_layer": [-2, 1]}, processor=_CLIP),
}


class Saved(NamedTuple):
    model: Any
    processor: Any


def picture(width, height, seed=0):
    """Random blocks of colour, which still differ from one another after they are scaled down."""
    colours = np.random.default_rng([seed, width, height]).integers(0, 256, (4, 4, 3), dtype=np.uint8)
    return Image.fromarray(colours).resize((width, height), Image.Resampling.NEAREST)


def save_family(family, folder):
    """Save a tiny model and its processor, and return both. If transformers can't run them, say why."""
    try:
        with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]), torch.no_grad():
            return _save(family, folder)
    except Exception as error:
        print(f"{family}: {type(error).__name__}: {' '.join(str(error).split()):.200}")
        return None


def _save(family, folder):
    auto = transformers.AutoModelForImageTextToText
    processor = tiny_processor(family)
    config = tiny_config(family, processor)
    with torch.device("meta"):
        if auto.from_config(copy.deepcopy(config)).num_parameters() > _MOST_PARAMETERS:
            raise ValueError("it doesn't shrink")
    torch.manual_seed(0)
    model = auto.from_config(config, dtype=torch.float32)
    for parameter in model.parameters():  # A gate that starts at zero would hide the pictures.
        parameter += 0.05 * torch.randn_like(parameter)
    for name, parameter in model.named_parameters():
        if family.startswith("gemma4") and name.endswith("q_norm.weight"):
            parameter *= 0.2  # Its scores aren't scaled, and so sharp a softmax would magnify rounding.
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    model = auto.from_pretrained(folder)
    if not config.is_encoder_decoder:
        one, other = (_last_logits(model, processor, picture(70, 40, seed)) for seed in range(2))
        if not (one - other).abs().max() > 1e-5:
            raise ValueError("its logits don't depend on the picture")
    return Saved(model, processor)


def their_inputs(processor, chat, **options):
    """What transformers makes of one conversation, whose pictures are in its messages."""
    return processor.apply_chat_template(
        chat, tokenize=True, return_dict=True, return_tensors="pt", **options
    )


def _last_logits(model, processor, image):
    chat = [{"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": "Hi"}]}]
    inputs = their_inputs(processor, chat)
    return model(**inputs.to(model.dtype), use_cache=False).logits[0, -1]


def tiny_processor(family):
    recipe = _RECIPES.get(family, Recipe())
    like = recipe.like or family
    if like not in PROCESSOR_MAPPING_NAMES:
        raise ValueError("transformers lists no processor for it")
    kind = getattr(transformers, PROCESSOR_MAPPING_NAMES[like])
    if "image_processor" not in kind.get_attributes():
        raise ValueError("its processor takes no pictures")
    tokenizer = _tokenizer(kind, recipe)
    parts = {
        name: tokenizer if "tokenizer" in name else _processor_part(name, like, recipe)
        for name in kind.get_attributes()
    }
    settings = {name: _SIZE_OF[name] for name in inspect.signature(kind).parameters if name in _SIZE_OF}
    with optional_video_processor():
        processor = kind(**parts, **settings | (recipe.processor or {}))
    processor.chat_template = _TEMPLATE.replace("PICTURE", _placeholder(family, processor))
    return processor


def _tokenizer(kind, recipe):
    """Bytes, the tokens that the processor's source spells out, and those that it asks a tokenizer for."""
    source = inspect.getsource(sys.modules[kind.__module__])
    asked = set(re.findall(r'tokenizer(?:\.|, ")(\w+)_token(?:_id)?\b', source))
    optional = set(re.findall(r'attr\(\s*(?:self\.)?tokenizer, "(\w+)_token(?:"(?!, None)|_id")', source))
    named = {f"{name}_token": f"<{name}>" for name in sorted(asked - optional - {"bos", "eos", "pad"})}
    named = {name: token for name, token in named.items() if not name.startswith("add_")}
    spelt = re.findall(r"""["'](<[^"'<>{}\s]+>|\[[A-Z_]+\])["']""", source)
    wrappers = ["<|vision_start|>", "<|vision_end|>", *(recipe.tokens or {}).values()]
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=byte_tokenizer("llama").backend_tokenizer,
        bos_token="<s>",
        eos_token="<|im_end|>",
        pad_token="<pad>",
        model_max_length=_SIZE_OF["max_position_embeddings"],
        extra_special_tokens=named,
    )
    tokenizer.add_tokens(list(dict.fromkeys(spelt + wrappers)), special_tokens=True)
    return tokenizer


def _processor_part(name, family, recipe):
    if name in ("feature_extractor", "audio_processor"):
        return getattr(transformers, FEATURE_EXTRACTOR_MAPPING_NAMES.get(family, "WhisperFeatureExtractor"))()
    if name == "video_processor":
        return _video_processor(family)
    backends = IMAGE_PROCESSOR_MAPPING_NAMES[family]
    if not (best := (is_torchvision_available() and backends.get("torchvision")) or backends.get("pil")):
        raise ImportError("its image processor needs torchvision")
    kind = getattr(transformers, best)
    defaults = kind().to_dict()
    settings = _smaller(defaults)
    for key in {"size", "crop_size"} & defaults.keys():
        sides = dict(defaults[key] or {})
        counts_pixels = sides.get("longest_edge", 0) > 10_000
        settings[key] = _PIXELS if counts_pixels else dict.fromkeys(sides, 32) or None
    return kind(**copy.deepcopy(settings | (recipe.pictures or {})))


def _video_processor(family):
    if not is_torchvision_available():
        return stored_video_settings()()
    kind = getattr(transformers, VIDEO_PROCESSOR_MAPPING_NAMES[family]["torchvision"])
    return kind(**{"draw_on_frames": False} if family == "ernie4_5_vl_moe" else {})


def _placeholder(family, processor):
    if (placeholder := _RECIPES.get(family, Recipe()).placeholder) is not None:
        return placeholder
    token = str(getattr(processor, "image_token", None) or "")
    # Families that give pictures positions in a grid tell one from the next by the tokens around them.
    has_grid = "image_grid_thw" in processor.image_processor.model_input_names
    return f"<|vision_start|>{token}<|vision_end|>" if has_grid else token


def tiny_config(family, processor):
    recipe = _RECIPES.get(family, Recipe())
    default = transformers.AutoConfig.for_model(family)
    settings = _merged(_config_settings(default, processor, recipe), recipe.config or {})
    if family.endswith("_thinker"):  # Their checkpoints have this setting, and their config class lacks it.
        settings["vision_start_token_id"] = processor.tokenizer.vision_bos_token_id
    return type(default)(**copy.deepcopy(settings))


def _config_settings(config, processor, recipe):
    defaults = config.to_dict()
    special = SPECIAL_DECODERS.get(config.model_type)
    settings = tiny_settings(config, special) | _smaller(defaults) | _rotary_sections(config)
    settings.pop("is_decoder", None)
    for name, value in defaults.items():
        if name in config.sub_configs and (value or name == "vision_config"):
            part = getattr(config, name) or transformers.AutoConfig.for_model(f"{config.model_type}_vision")
            settings[name] = {"model_type": part.model_type, **_config_settings(part, processor, recipe)}
        elif match := re.fullmatch(r"([a-z]\w+?)(_token_id|_token_index|_id)", name):
            settings[name] = _token_id(match[1], processor, recipe)
        elif name == "vocabulary_map":  # These families turn a picture into tokens of their vocabulary.
            codes = {_code_name(config.model_type, code): _VOCABULARY - 64 + code for code in range(64)}
            settings[name] = processor.tokenizer.get_added_vocab() | codes
    return settings


def _code_name(family, code):
    if family == "emu3":
        return f"<|visual token {code:06}|>"
    return f"IMGIMG{''.join(chr(ord('A') + int(digit)) for digit in str(code))}Z"


def _smaller(defaults):
    """The small value of each size among these settings, in the form that the default has."""
    settings = {}
    for name in defaults.keys() & _SIZE_OF.keys():
        size, default = _SIZE_OF[name], defaults[name]
        if isinstance(default, dict):
            size = dict.fromkeys(default, size)
        elif isinstance(default, list | tuple) and isinstance(size, int):
            size = [size] * len(default)
        settings[name] = size
    return settings


def _rotary_sections(config):
    """How a head's rotary frequencies are divided among time, height and width."""
    rope = getattr(config, "rope_parameters", None) or {}
    is_language_model = hasattr(config, "vocab_size") and "rope_type" in rope
    modeling = inspect.getfile(type(config)).replace("configuration_", "modeling_")
    if not is_language_model or "mrope_section" not in Path(modeling).read_text():
        return {}
    if rope.get("partial_rotary_factor", 1) < 1:
        return {"rope_parameters": rope | {"partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}}
    return {"rope_parameters": rope | {"mrope_section": [3, 3, 2]}}


def _token_id(name, processor, recipe):
    tokenizer = processor.tokenizer
    wrapper = {"vision_start": "<|vision_start|>", "vision_end": "<|vision_end|>"}.get(name)
    token = (
        (recipe.tokens or {}).get(name)
        or getattr(tokenizer, f"{name}_token", None)
        or getattr(processor, f"{name}_token", None)
        or wrapper
    )
    return tokenizer.convert_tokens_to_ids(str(token)) if token else _VOCABULARY - 1


def _merged(settings, changes):
    nested = {
        name: _merged(settings[name], value)
        for name, value in changes.items()
        if isinstance(value, dict) and isinstance(settings.get(name), dict)
    }
    return settings | changes | nested
