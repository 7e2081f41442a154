"""A causal task with no tokenizer, rows that share prefixes, and plain log-probabilities to compare with."""

import copy
import warnings
import weakref
from types import SimpleNamespace
from unittest import mock

import torch
import transformers
from causal_families import tiny_config
from torch.nn.functional import cross_entropy, pad

import lorakit as lk
from lorakit import kernels
from lorakit.tasks.text.causal import DecoderObjective, token_logprobs

TASK = object.__new__(DecoderObjective)
TASK.pad_id, TASK.encoder = 1, SimpleNamespace(model=None)
# Settings that are off, or too wide to matter, in a tiny model made from a family's defaults.
_STRICTER = {
    "sliding_window": 5,
    "use_sliding_window": True,
    "window_size": 5,
    "attention_chunk_size": 5,
    "attention_window_size": 5,
    "keep_window_size": 5,
    "index_topk": 5,
    "max_window_layers": 2,
    "floor_scale": 4,
    "num_key_value_heads": 2,
    "final_logit_softcapping": 2.0,
    "logits_scaling": 2.0,
    "logit_scale": 0.5,
}


def enable_every_fast_path(model):
    """Also those that a model as small as this would go without."""
    with mock.patch.object(kernels, "_SMALLEST_MODEL", 0):
        kernels.enable_fast_paths(model)


def branching_rows(scale=1):
    """A start common to most rows, two prompts with answers, a repeat, a row inside another, and a loner."""
    generator = torch.Generator().manual_seed(0)
    system, one, other, *ends = (
        torch.randint(5, 200, (scale * size,), generator=generator).tolist()
        for size in (6, 4, 3, 3, 9, 2, 14, 7)
    )
    pairs = [
        (system + one, ends[0]),
        (system + other, ends[2]),
        ([], ends[4]),
        (system + one, ends[1]),
        (system, other + ends[3]),
        (system + one, ends[0]),
        (system + one, ends[1][:2]),
    ]
    return [{"input_ids": prompt + end, "labels": [-100] * len(prompt) + end} for prompt, end in pairs]


def family_model(family, **settings):
    """A tiny model with narrow windows and capped logits where the family has them, and an equal copy."""
    config = tiny_config(family)
    text = config.get_text_config()
    stricter = {name: value for name, value in _STRICTER.items() if name in vars(text)}
    if "qk_rope_head_dim" in vars(text):
        stricter.pop("num_key_value_heads", None)
    if getattr(text, "attn_logit_softcapping", None):
        stricter["attn_logit_softcapping"] = 0.5
    if "sliding_window" in stricter and set(getattr(text, "layer_types", None) or ()) == {"full_attention"}:
        stricter["layer_types"] = ["full_attention", "sliding_attention"] * (len(text.layer_types) // 2)
    for name, value in (stricter | settings).items():
        setattr(text, name, value)
    with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        for name, parameter in model.named_parameters():
            parameter += 0.05 * torch.randn_like(parameter)
            if family.startswith("gemma4") and "q_norm" in name:
                parameter /= 4  # Its scores aren't scaled, and so sharp a softmax magnifies rounding.
    return model, copy.deepcopy(model)


def plain_logprobs(model, batch):
    output = model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"], use_cache=False)
    logits = output.logits[:, :-1].float().transpose(1, 2)
    return pad(-cross_entropy(logits, batch["labels"][:, 1:], reduction="none"), (1, 0))


def weighted_backward(logprobs):
    """With a weight of its own for each token, as in a policy gradient."""
    weights = torch.randn(logprobs.shape, generator=torch.Generator().manual_seed(0))
    (logprobs * weights.to(logprobs.device)).mean().backward()
    return logprobs.detach()


def assert_same_logprobs_and_gradients(model, oracle, batch):
    found = weighted_backward(token_logprobs(model, batch))
    torch.testing.assert_close(found, weighted_backward(plain_logprobs(oracle, batch)), rtol=1e-5, atol=1e-5)
    for (name, ours), theirs in zip(model.named_parameters(), oracle.parameters(), strict=True):
        gradient, expected = (torch.zeros_like(p) if p.grad is None else p.grad for p in (ours, theirs))
        # Rounding follows the largest terms of a sum.
        assert (gradient - expected).abs().max() <= 1e-7 + 5e-5 * expected.abs().max(), name


def with_adapters(model, **settings):
    """Adapters whose B isn't zero, and the same ones every time."""
    lk.inject(model, lk.LoRA(rank=4, **settings))
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data = 0.1 * torch.randn(parameter.shape, generator=generator)
    return model


def saved_bytes(model, forward):
    """Of all that `forward()` leaves for backward, but for the model's own tensors."""
    storages = weakref.WeakValueDictionary()

    def note(tensor):
        storages[id(tensor.untyped_storage())] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda kept: kept):
        output = forward()
    own = {id(tensor.untyped_storage()) for tensor in (*model.parameters(), *model.buffers(), output)}
    return sum(storage.nbytes() for key, storage in storages.items() if key not in own)
