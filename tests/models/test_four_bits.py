"""4-bit bases, with bitsandbytes and a dense model of the rounded weights as the oracles."""

import copy

import causal_families
import four_bits
import pandas as pd
import peft
import pytest
import torch
import toy
import transformers
from tiers import large_only_in_full
from tiny_models import byte_tokenizer, tiny_model
from torch import nn

import lorakit as lk
from lorakit.models import four_bit
from lorakit.parallel import layer_weights

TEXTS = [{"text": text} for text in ("One, two.", "Three!", "Four by four.", "Five", "Six, or so.")]
DATA = lk.Data(TEXTS, eval=TEXTS[:3], text="text")
SETTINGS = {"steps": 3, "batch_size": 4, "optimizer": "sgd", "lr": 0.5}
TOKENS = torch.arange(5, 17)[None]


def load(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def in_bitsandbytes(folder, kind="nf4", **options):
    settings = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type=kind, **options)
    return load(folder, quantization_config=settings, device_map="cpu", dtype=torch.float32)


def logits(model):
    # In eval mode bitsandbytes may repack its weights for a bf16 kernel. These models have no dropout.
    with torch.no_grad():
        return model.train()(input_ids=TOKENS).logits


def save_rounded(base, folder):
    model = load(base)
    for name, weight in model.named_parameters():
        is_matrix = weight.ndim > 1 and any(word in name for word in ("proj", "c_attn", "c_fc"))
        if is_matrix and "bias" not in name:
            weight.data = four_bits.rounded(weight, transposed=model.config.model_type == "gpt2")
    model.save_pretrained(folder)
    byte_tokenizer("llama").save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    """A base whose widths are no multiples of a block, and the same with rounded weights."""
    folder = tmp_path_factory.mktemp("four")
    base = tiny_model("llama", folder / "base", hidden_size=96, intermediate_size=148)
    return base, save_rounded(base, folder / "rounded")


@pytest.mark.parametrize("kind", ["nf4", "fp4"])
@pytest.mark.parametrize("shape", [(64, 128), (7, 36), (3, 4), (576, 192)])
def test_values_are_bitsandbytes_own(kind, shape):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(*shape[::-1]))
    model[0].weight.data[0] = 0
    expected = four_bits.rounded(model[0].weight, kind)
    assert lk.quantize(model, kind) == 1
    toy.assert_equal(model[0].weight, expected)


def test_works_without_bitsandbytes(monkeypatch):
    monkeypatch.setattr(four_bit, "bitsandbytes_obstacle", lambda *_: "absent")
    model = nn.Sequential(nn.Linear(256, 256))
    expected = four_bits.rounded(model[0].weight)
    lk.quantize(model)
    toy.assert_equal(model[0].weight, expected)


def test_quantising_before_or_after_inject_or_on_meta_is_the_same(bases):
    lk.quantize(before := load(bases[0]))
    lk.inject(before, lk.LoRA(dora=True))
    lk.inject(after := load(bases[0]), lk.LoRA(dora=True))
    assert lk.quantize(after) == 14
    with lk.empty_model():
        streamed = transformers.AutoModelForCausalLM.from_config(after.config)
    lk.quantize(streamed)
    lk.inject(streamed, lk.LoRA(dora=True))
    lk.load_weights(streamed, bases[0], device="cpu")
    for model in (after, streamed, copy.deepcopy(after)):
        toy.assert_equal(model.state_dict(), before.state_dict())


def test_backward_keeps_no_dense_weight():
    model = nn.Sequential(nn.Linear(256, 256), nn.Linear(256, 256))
    lk.quantize(model)
    lk.inject(model, lk.LoRA(1))
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.nbytes) or t, lambda t: t):
        model(torch.ones(2, 256)).sum().backward()
    assert max(kept) == 256 * 256 // 2


LAYOUTS = [
    lk.Layout(replicate=2),
    lk.Layout(shard=2),
    lk.Layout(tensor=2),
    lk.Layout(shard=3, recompute=True),
    lk.Layout(shard=2, cpu_offload=True, adapters="replicated"),
    lk.Layout(replicate=2, shard=2),
    lk.Layout(shard=2, tensor=2),
]


def assert_trains_as_rounded(train, bases, tolerance=1e-5, **settings):
    experiment = lk.Experiment(bases[1], DATA, **SETTINGS | settings)
    dense, run = (
        train(experiment, "dense"),
        train(experiment.replace(model=lk.Pretrained(bases[0], quantize="nf4"))),
    )
    toy.assert_matches(run.adapter(), dense.adapter(), tolerance)
    toy.assert_matches(run.evaluate()["loss"], dense.evals.loss[0].item(), tolerance)
    return run, dense


@pytest.mark.parametrize("layout", large_only_in_full(LAYOUTS), ids=repr)
def test_three_steps_equal_a_dense_model_of_the_rounded_weights(layout, bases, train):
    run, dense = assert_trains_as_rounded(train, bases, layout=layout)
    assert run.generate("One", max_new_tokens=4) == dense.generate("One", max_new_tokens=4)


@pytest.mark.parametrize("precision", ["bf16", "fp16", "bf16-mixed"])
def test_every_precision(precision, bases, train):
    assert_trains_as_rounded(train, bases, 2e-3, layout=lk.Layout(shard=2), precision=precision)


@pytest.mark.parametrize("layout", LAYOUTS[1:3], ids=repr)
def test_dora(layout, bases, train):
    assert_trains_as_rounded(train, bases, layout=layout, lora=lk.LoRA(2, dora=True))


@pytest.mark.parametrize(
    ("family", "experts"),
    [("gpt2", False), ("qwen3_moe", True), pytest.param("qwen3_moe", False, marks=pytest.mark.full)],
)
def test_conv1d_and_fused_experts(family, experts, train, tmp_path):
    causal_families.save_family(family, tmp_path / "base")
    bases = tmp_path / "base", save_rounded(tmp_path / "base", tmp_path / "rounded")
    run, _ = assert_trains_as_rounded(
        train, bases, layout=lk.Layout(shard=2), lora=lk.LoRA(2, experts=experts)
    )
    toy.assert_matches(logits(load(run.export(tmp_path / "merged", merge=True))), logits(run.model()), 1e-5)


def test_resume_is_exact_and_verify_passes(bases, train):
    model = lk.Pretrained(bases[0], quantize="nf4")
    experiment = lk.Experiment(model, DATA, layout=lk.Layout(shard=2), lora=lk.LoRA(dropout=0.1), steps=4)
    train(experiment.replace(steps=2))
    toy.assert_equal(train(experiment, resume=True).adapter(), train(experiment, "whole").adapter())
    with pytest.raises(lk.ConfigError, match="quantize"):
        train(experiment.replace(model=bases[0], steps=5), resume=True)
    assert lk.verify(experiment, device="cpu")


@pytest.mark.parametrize("kind", ["nf4", "fp4"])
@pytest.mark.parametrize("double", [False, True])
def test_bitsandbytes_checkpoint_loads_with_no_setting(kind, double, train, tmp_path):
    base = tiny_model("llama", tmp_path / "base", hidden_size=64, head_dim=16)
    options = {"bnb_4bit_use_double_quant": double, "llm_int8_skip_modules": ["lm_head", "down_proj"]}
    theirs = in_bitsandbytes(base, kind, **options)
    theirs.save_pretrained(stored := tmp_path / "stored")
    run = train(
        lk.Experiment(lk.Pretrained(stored, tokenizer=base), DATA, layout=lk.Layout(shard=2), steps=1)
    )
    ours = run.model("base")
    assert len(layer_weights.packed_weights(ours)) == 12
    toy.assert_matches(logits(ours), logits(theirs), 1e-5)
    toy.assert_matches(logits(load(run.export(tmp_path / "merged", merge=True))), logits(run.model()), 1e-5)


def test_adapter_opens_in_peft_on_a_bitsandbytes_base(train, tmp_path):
    base = tiny_model("llama", tmp_path / "base", hidden_size=64, head_dim=16)
    run = train(lk.Experiment(lk.Pretrained(base, quantize="nf4"), DATA, **SETTINGS))
    theirs = peft.PeftModel.from_pretrained(in_bitsandbytes(base), run.export(tmp_path / "adapter"))
    toy.assert_matches(logits(theirs), logits(run.model()), 1e-5)


def test_views_and_plan_have_the_true_bytes(bases, train):
    model, layout = lk.Pretrained(bases[0], quantize="nf4"), lk.Layout(shard=2)
    run = train(lk.Experiment(model, DATA, layout=layout, steps=1, batch_size=4))
    held = sum(p.nbytes for p in run.model().parameters() if not p.requires_grad)
    plan = lk.plan(model, lk.LoRA(), layout, precision="fp32", batch_size=4)
    for table in (run.memory().data, plan.data):
        assert table[table.kind == "base"].bytes.sum() == held
    gathered = run.timeline().data.query("kind == 'all-gather' and rank == 0").bytes.sum()
    assert gathered == plan.traffic.query("kind == 'all-gather'").bytes.sum()
    assert "4-bit" in run.shards().text()


def test_layer_that_fits_no_block_stays_dense_with_a_note():
    model = nn.Sequential(nn.Linear(7, 8), nn.Linear(8, 8), nn.Linear(8, 8))
    with pytest.warns(UserWarning, match=r"stay dense.*0\.weight"):
        assert lk.quantize(model, exclude=["2"]) == 1


def test_plan_says_where_a_70b_llama_trains(tmp_path):
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "vocab_size": 128256}
    transformers.LlamaConfig(**sizes, num_attention_heads=64, num_key_value_heads=8).save_pretrained(tmp_path)
    model, layout = lk.Pretrained(tmp_path, quantize="nf4"), lk.Layout(shard=2, recompute=True)
    assert [lk.plan(model, lk.LoRA(), layout, gpu=size).fits for size in (24, 48)] == [False, True]


@pytest.mark.full
@pytest.mark.timeout(1800)
def test_twenty_steps_on_real_data_follow_peft_with_bitsandbytes(real_data, train, tmp_path):
    from lorakit.api.preflight import preflight

    name, rows = "HuggingFaceTB/SmolLM2-135M", pd.read_json(real_data / "gsm8k/train.jsonl", lines=True)[:80]
    data = lk.Data(rows, prompt="question", response="answer", max_length=256)
    settings = {"steps": 20, "batch_size": 4, "shuffle": False, "layout": lk.Layout(shard=2)}
    experiment = lk.Experiment(lk.Pretrained(name, quantize="nf4"), data, **settings)
    run, prepared = train(experiment), preflight(experiment)
    first = run.export(tmp_path / "first", "base")
    theirs = peft.PeftModel.from_pretrained(in_bitsandbytes(name), first, is_trainable=True).train()
    parameters = [parameter for parameter in theirs.parameters() if parameter.requires_grad]
    optimizer, losses = torch.optim.AdamW(parameters, experiment.lr, weight_decay=0), []
    for start in range(0, 80, 4):
        loss = theirs(
            **prepared.task.objective.collate([prepared.train[i] for i in range(start, start + 4)])
        ).loss
        loss.backward()
        nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    print("largest difference:", (run.metrics.loss - losses).abs().max())
    assert (run.metrics.loss - losses).abs().max() < 1e-3
