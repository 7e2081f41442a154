from functools import partial

import numpy as np
import pytest
import torch
from causal_families import ALL
from packed_families import (
    TASK,
    assert_same_logprobs_and_gradients,
    branching_rows,
    family_model,
    with_adapters,
)
from prepared_data import prepare, with_fast_paths
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

import lorakit as lk
from lorakit.engine.objective import batch_loss
from lorakit.kernels.attention import PackedRows
from lorakit.kernels.head import DeferredLogits, summed_cross_entropy
from lorakit.kernels.packing import PACKABLE, takes_packed
from lorakit.parallel.blocks import find_blocks
from lorakit.tasks.text.causal import token_logprobs

ROWS = [{"q": "abcdefghij"[:size], "a": "xyz" * (size % 3 + 1)} for size in (9, 2, 5, 2, 1, 7)]
COMMON = (
    "llama",
    "qwen3",
    "gemma2",
    "gemma3",
    "gemma4_text",
    "gpt2",
    "gpt_oss",
    "granite",
    "phi3",
    "mixtral",
)
COMMON += ("smollm3", "deepseek_v3", "cohere", "olmo2", "mamba", "qwen3_next", "inkling_text", "bloom")
# Their tiny models can't be built, draw noise with no dropout, or let a token see later ones.
UNTRIED = """
    bailing_hybrid blt cohere_compass_text cpmant dbrx dots1 dots3_note dots3_note_text gemma3n
    gemma4_assistant gemma4_unified_assistant kimi_linear kolibri1_1 longcat_flash musicgen musicgen_melody
    phimoe prophetnet qwen4_exp qwen4_exp_text reformer xlnet zamba zamba2 zaya
""".split()  # noqa: SIM905
FAMILIES = [pytest.param(f, marks=() if f in COMMON else pytest.mark.full) for f in ALL if f not in UNTRIED]


@pytest.fixture
def setup(build):
    """A task, its batch, an attached model and an untouched one."""

    def make(pretrained):
        prepared = prepare(lk.Data(ROWS, prompt="q", response="a"), model=pretrained)
        task = prepared.task
        model, oracle = build(task, pretrained), build(task, pretrained)
        with_fast_paths(task, model)
        return task, task.objective.collate(list(prepared.train)), model, oracle

    return make


def tokens_computed(model, batch):
    seen = []
    with model.get_input_embeddings().register_forward_pre_hook(lambda _, args: seen.append(args[0].numel())):
        token_logprobs(model, batch)
    return sum(seen)


@pytest.mark.parametrize("family", FAMILIES)
def test_family_gives_the_padded_answer_and_never_makes_whole_logits(family, monkeypatch):
    monkeypatch.delattr(DeferredLogits, "whole")
    model, oracle = family_model(family)
    TASK.spec.fast_paths(model)
    assert takes_packed(model) == (model.config.model_type in PACKABLE)
    batch = TASK.collate(branching_rows())
    assert_same_logprobs_and_gradients(model, oracle, batch)
    inputs = {"input_ids": batch["input_ids"], "attention_mask": batch["attention_mask"], "use_cache": False}
    assert torch.equal(model(**inputs).logits, oracle(**inputs).logits)


@pytest.mark.parametrize("family", [each for each in FAMILIES if each.values[0] in PACKABLE])
def test_family_gives_the_padded_answer_with_adapters_on_long_rows(family):
    model, oracle = (with_adapters(each, exclude=["out_proj"]) for each in family_model(family))
    TASK.spec.fast_paths(model)
    assert_same_logprobs_and_gradients(model, oracle, TASK.collate(branching_rows(scale=9)))


def test_each_packable_name_is_a_family_that_is_tried():
    import transformers

    configs = [transformers.AutoConfig.for_model(family) for family in ALL if family not in UNTRIED]
    assert {each.model_type for config in configs for each in (config, config.get_text_config())} >= PACKABLE


@pytest.mark.parametrize(
    ("family", "attention"), [("mistral", "sdpa"), ("mistral", "eager"), ("gemma2", "eager")]
)
def test_recomputed_blocks_give_the_padded_answer(family, attention):
    model, oracle = map(with_adapters, family_model(family))
    for each in (model, oracle):
        each.set_attn_implementation(attention)
    for block in find_blocks(model):
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    TASK.spec.fast_paths(model)
    assert takes_packed(model)
    assert_same_logprobs_and_gradients(model, oracle, TASK.collate(branching_rows(scale=9)))


def test_rotary_embedding_that_follows_the_length_sees_the_longest_row():
    rope = {"rope_type": "dynamic", "factor": 8.0, "rope_theta": 100.0}
    model, oracle = family_model("llama", rope_parameters=rope, max_position_embeddings=8)
    TASK.spec.fast_paths(model)
    assert_same_logprobs_and_gradients(model, oracle, TASK.collate(branching_rows()))


def test_common_start_and_each_prompt_are_computed_once():
    model, _ = family_model("llama")
    TASK.spec.fast_paths(model)
    system, prompts = list(range(10, 40)), [[50] * 7, [51] * 9]
    rows = [
        {"input_ids": system + prompt + [answer] * 5, "labels": [-100] * (30 + len(prompt)) + [answer] * 5}
        for answer in (60, 61, 62)
        for prompt in prompts
    ]
    # An answer's last token predicts nothing. Only the longest row keeps it.
    assert tokens_computed(model, TASK.collate(rows)) == 30 + 7 + 9 + 6 * 4 + 1


@pytest.mark.parametrize(
    ("family", "settings", "lora"),
    [("llama", {}, 0.1), ("llama", {"attention_dropout": 0.1}, 0), ("gpt2", {"resid_pdrop": 0.1}, 0)],
)
def test_rows_share_nothing_while_dropout_is_on(family, settings, lora):
    model = with_adapters(family_model(family, **settings)[0], dropout=lora)
    TASK.spec.fast_paths(model)
    batch = TASK.collate([{"input_ids": list(range(10, 20)), "labels": list(range(10, 20))}] * 2)
    assert tokens_computed(model.train(), batch) == 19
    assert not torch.equal(*token_logprobs(model, batch))
    assert tokens_computed(model.eval(), batch) == 10


@pytest.mark.parametrize("seed", range(20))
def test_each_packed_token_sees_exactly_the_tokens_before_it_in_its_row(seed):
    random = np.random.default_rng(seed)
    rows = [random.integers(3, size=random.integers(1, 90))]
    for _ in range(12):
        start = rows[random.integers(len(rows))][: random.integers(120)]
        rows.append(np.r_[start, random.integers(3, size=random.choice([0, 2, 100]))])
    packed, window = PackedRows(rows, torch.device("cpu"), share=True), random.choice([None, 7])
    sees = {}
    for stretch in packed.stretches:
        for query, visible in enumerate(
            packed.mask(stretch, window, torch.float32).numpy() == 0, stretch.start
        ):
            sees[query] = stretch.key_places()[visible].tolist()
    assert sorted(sees) == list(range(len(packed.tokens)))
    for row, places in zip(rows, packed.places, strict=True):
        assert packed.tokens[places].tolist() == row.tolist()
        for position, place in enumerate(places):
            assert packed.positions[place] == position
            assert sees[place] == places[: position + 1][-(window or 0) :].tolist()


def test_model_with_a_layer_that_is_not_attention_takes_the_padded_path():
    model, _ = family_model("llama")
    model.config.layer_types = ["full_attention", "linear_attention"] * 2
    TASK.spec.fast_paths(model)
    assert not takes_packed(model)


@pytest.mark.parametrize("family", ["llama", "gemma2", "t5"])
def test_batch_with_no_label_gives_a_zero_with_gradients(tiny, setup, family):
    task, batch, model, _ = setup(tiny(family))
    batch["labels"].fill_(-100)
    total, count = batch_loss(task.objective, model, batch, len(ROWS))
    total.backward()
    assert (total.item(), count) == (0, 0)
    assert all(not parameter.grad.any() for parameter in model.parameters())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_low_precision_model_has_an_fp32_loss(tiny, setup, dtype):
    task, batch, model, oracle = setup(tiny("llama"))
    total, count = batch_loss(task.objective, model.to(dtype), batch, len(ROWS))
    total.backward()
    assert total.dtype == torch.float32
    assert total.item() / count == pytest.approx(oracle(**batch).loss.item(), rel=torch.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_cross_entropy_matches_torchs_and_its_gradient_takes_no_new_memory(dtype):
    generator = torch.Generator().manual_seed(0)
    leaf = (4 * torch.randn(23, 50_000, generator=generator)).to(dtype).requires_grad_()
    labels = torch.randint(50_000, (23,), generator=generator).index_fill(0, torch.tensor([0, 7]), -100)
    expected = cross_entropy(leaf.float(), labels, reduction="sum")
    logits = leaf.clone()
    total, count = summed_cross_entropy(logits, labels)
    (gradient,) = torch.autograd.grad(1024 * total, logits)
    assert count == 21 and gradient.data_ptr() == logits.data_ptr()
    torch.testing.assert_close(total, expected)
    torch.testing.assert_close(gradient, torch.autograd.grad(1024 * expected, leaf)[0])
