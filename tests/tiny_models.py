"""Tiny random models of each family, with a tokenizer, made with no network."""

from pathlib import Path

import torch

FAMILIES = ("llama", "qwen2", "qwen3", "gpt2", "bert", "roberta", "t5")

#: Like most templates on the hub, it has no `generation` tag.
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_SPECIAL = ["<s>", "<pad>", "</s>", "<|im_start|>", "<|im_end|>"]
_START, _PAD, _END = 0, 1, 2
_VOCABULARY = 264  # the special tokens and every byte, rounded up to split evenly over ranks

_LAYERS = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
_DECODER = {**_LAYERS, "num_key_value_heads": 2, "head_dim": 8, "max_position_embeddings": 512}
_ENCODER = {**_LAYERS, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "pad_token_id": _PAD}
_GPT2 = {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 512}
_T5 = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 4, "dropout_rate": 0.0}
_SETTINGS = {
    "llama": {**_DECODER, "tie_word_embeddings": True},
    "gpt2": {**_GPT2, "resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "bert": {**_ENCODER, "max_position_embeddings": 512},
    "roberta": {**_ENCODER, "max_position_embeddings": 514},
    "t5": {**_T5, "pad_token_id": _PAD, "decoder_start_token_id": _PAD},
}
_AUTO_CLASSES = {
    "bert": "AutoModelForPreTraining",
    "roberta": "AutoModelForMaskedLM",
    "t5": "AutoModelForSeq2SeqLM",
}
_WRAPPING = {"llama": "<s> $A", "bert": "<s> $A </s>", "roberta": "<s> $A </s>", "t5": "$A </s>"}


def tiny_model(family: str, folder: Path, *, chat_template: str | None = None, **settings) -> Path:
    """Save a model of `family` in `folder`, the same one every time, and return the folder.

    Tokens are bytes. As on the hub, llama and gpt2 have no pad token, and the Qwens have a chat template.
    Any other Llama-like model type works too, and `settings` change the config.
    """
    import transformers

    tokens = {"vocab_size": _VOCABULARY, "bos_token_id": _START, "eos_token_id": _END, "pad_token_id": None}
    config = transformers.AutoConfig.for_model(
        family, **{**tokens, **_SETTINGS.get(family, _DECODER), **settings}
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = getattr(transformers, _AUTO_CLASSES.get(family, "AutoModelForCausalLM")).from_config(config)
    model.save_pretrained(folder)
    tokenizer = byte_tokenizer(family)
    tokenizer.chat_template = chat_template or (CHAT_TEMPLATE if family.startswith("qwen") else None)
    tokenizer.save_pretrained(folder)
    return Path(folder)


def byte_tokenizer(family: str):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    tokens = _SPECIAL + sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(_SPECIAL)
    backend.post_processor = processors.TemplateProcessing(
        single=_WRAPPING.get(family, "$A"), special_tokens=[("<s>", _START), ("</s>", _END)]
    )
    pad = {} if family in ("llama", "gpt2") else {"pad_token": "<pad>"}
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", model_max_length=512, **pad
    )
