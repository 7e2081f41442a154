"""Each of transformers' causal language models at a tiny size, by shrinking its default config."""

import copy
import warnings

import torch
import transformers
from tiny_models import byte_tokenizer
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

ALL = tuple(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
_MOST_PARAMETERS = 20_000_000

_SIZES = {
    264: "vocab_size vocab_size_per_layer_input decoder_vocab_size unpadded_vocab_size "
    "encoder_hash_byte_group_vocab",
    512: "max_position_embeddings n_positions max_seq_len max_target_positions context_length",
    64: "hidden_size n_embd d_model embed_dim emb_dim embedding_size word_embed_proj_dim embedding_dim "
    "lru_width input_embedding_size output_embedding_size out_hidden_size attention_hidden_size mm_embed_dim "
    "output_proj_dims intermediate_size n_inner ffn_dim d_ff dff dim_ff d_inner decoder_ffn_dim "
    "encoder_ffn_dim ffn_hidden_size moe_intermediate_size shared_expert_intermediate_size "
    "shared_intermediate_size intermediate_size_mlp expert_ffn_hidden_size dense_intermediate_size "
    "moe_shared_expert_intermediate_size",
    16: "head_dim dim_head d_head kv_channels global_head_dim swa_head_dim v_head_dim kv_lora_rank "
    "q_lora_rank o_lora_rank linear_key_head_dim linear_value_head_dim linear_head_dim index_head_dim "
    "hidden_size_per_layer_input mamba_chunk_size chunk_size",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_d_state state_size ssm_state_size laurel_rank",
    4: "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads "
    "encoder_attention_heads num_key_value_heads num_experts num_local_experts n_routed_experts "
    "moe_num_experts linear_num_key_heads linear_num_value_heads linear_num_heads index_n_heads "
    "swa_num_attention_heads swa_num_key_value_heads num_hidden_layers n_layer n_layers num_layers "
    "decoder_layers encoder_layers depth",
    2: "num_experts_per_tok num_experts_per_token moe_topk moe_k moe_top_k top_k_experts",
    1: "n_group num_expert_group topk_group n_groups mamba_n_groups first_k_dense_replace",
    0: "num_kv_shared_layers",
}
_SIZE_OF = {name: size for size, names in _SIZES.items() for name in names.split()}
_TOKENS = {"bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16}
_MIXED = {"layer_types": ["linear_attention", "full_attention"] * 2}
#: What the rules above can't guess.
SPECIAL = {
    "bamba": _MAMBA | {"attn_layer_indices": [1]},
    "dbrx": {"attn_config": {"kv_n_heads": 4, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "longcat_flash": {"head_dim": 8},
    "mimo_v2_flash": {"head_dim": 24, "num_key_value_heads": 2},
    "dots1": {"n_shared_experts": 1},
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 128},
    "granitemoehybrid": _MAMBA | _MIXED,
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "nemotron_h": {"mamba_num_heads": 8, "mamba_head_dim": 16},
    "phimoe": {"router_jitter_noise": 0.0},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 2},
    "xlm": {"causal": True},
    "zaya": {"num_experts_per_tok": 1},
    "xmod": {"default_language": "en_XX"},
    "zamba": {
        "attn_layer_period": 2,
        "attn_layer_offset": 0,
        "num_hidden_layers": 6,
        "attention_hidden_size": 128,
        "attention_head_dim": 32,
    },
    "zamba2": {
        "layers_block_type": ["linear_attention", "hybrid"] * 2,
        "attention_hidden_size": 128,
        "attention_head_dim": 32,
    },
}


def tiny_settings(config, special=None):
    """The arguments of a config's class that make it tiny, with no dropout."""
    settings = {}
    for name, value in config.to_dict().items():
        if name in config.sub_configs and isinstance(value, dict):
            part = getattr(config, name)
            settings[name] = {"model_type": part.model_type, **tiny_settings(part)}
        elif name in _SIZE_OF and not isinstance(value, list | dict):
            settings[name] = _SIZE_OF[name]
        elif name in _TOKENS:
            settings[name] = _TOKENS[name]
        elif "drop" in name and isinstance(value, float):
            settings[name] = 0.0
        elif name == "is_decoder":
            settings[name] = True
    if "qk_rope_head_dim" in settings:
        settings.pop("head_dim", None)
    return settings | (special or {})


def tiny_config(family):
    default = transformers.AutoConfig.for_model(family)
    return type(default)(**copy.deepcopy(tiny_settings(default, SPECIAL.get(family))))


def save_family(family, folder):
    """Save a tiny model, and return it as transformers loads it. None if transformers can't run one."""
    auto, tokens = transformers.AutoModelForCausalLM, torch.arange(5, 17)[None]
    try:
        with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
            with torch.device("meta"):
                if auto.from_config(tiny_config(family)).num_parameters() > _MOST_PARAMETERS:
                    raise ValueError("it doesn't shrink")
            torch.manual_seed(0)
            model = auto.from_config(tiny_config(family), dtype=torch.float32)
            with torch.no_grad():  # Tensors that start alike, such as norms, could be mixed up unseen.
                for parameter in model.parameters():
                    parameter += 0.05 * torch.randn_like(parameter)
                if family == "youtu":  # transformers zeroes this row whatever the checkpoint holds.
                    model.get_input_embeddings().weight[_TOKENS["pad_token_id"]] = 0
            model.save_pretrained(folder)
            loaded = auto.from_pretrained(folder)
            if not loaded(input_ids=tokens, use_cache=False).logits.isfinite().all():
                raise ValueError("its logits aren't finite")
    except Exception as error:
        print(f"{family}: {type(error).__name__}: {error!s:.200}")
        return None
    byte_tokenizer("llama").save_pretrained(folder)
    return loaded
